"""Refit on the latest days of a log, and publish the model and the lists if they pass the checks.

EVENTS is a Parquet directory with one partition per day, such as ``date=2024-06-30``, and the
columns user, item, action and time. OUTPUT receives ``model.zip``, ``lists``, ``day.txt`` and
``skipped_days.txt``. Both can be local paths or fsspec URLs:

    python examples/nightly_job.py s3://shop/events s3://shop/serving --day 2024-06-30

The exit status is 0 if OUTPUT is up to date, and 1 if the day or the new model was rejected.
"""

import argparse
import logging
import sys
from datetime import date, timedelta

import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import daskhoals as dh

TARGET = {"action": "buy"}
SAMPLE_USER_COUNT = 2000
logger = logging.getLogger("nightly_job")


def parse_arguments(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("events")
    parser.add_argument("output")
    parser.add_argument("--day", type=date.fromisoformat, required=True, help="the newest day")
    parser.add_argument("--training-days", type=int, default=90, help="default: 90")
    parser.add_argument("--erased-users", help="a file of user IDs to leave out, one per line")
    parser.add_argument("--catalog", help="a Parquet table of item attributes")
    parser.add_argument(
        "--max-unknown-share",
        type=float,
        default=0.5,
        help="the limit on unknown item IDs among a day's events and in the lists; default: 0.5",
    )
    return parser.parse_args(arguments)


class OutputDirectory:
    """The published files. Each one is replaced atomically."""

    def __init__(self, url):
        self.url = url
        self.system, self.path = fsspec.url_to_fs(url, use_listings_cache=False)

    def load_model(self):
        exists = self.system.exists(f"{self.path}/model.zip")
        return dh.load(f"{self.url}/model.zip") if exists else None

    def read_days(self, name):
        path = f"{self.path}/{name}"
        return self.system.read_text(path).split() if self.system.exists(path) else []

    def write_days(self, name, days):
        self.system.write_text(f"{self.path}/days.tmp", "\n".join(days))
        self.system.mv(f"{self.path}/days.tmp", f"{self.path}/{name}")

    def publish_model(self, model):
        """Write the lists as a single file, so that a reader never sees two versions mixed."""
        self.system.makedirs(f"{self.path}/lists", exist_ok=True)
        lists = model.recommend_all(n=10, context=TARGET).compute()
        with self.system.open(f"{self.path}/lists.tmp", "wb") as file:
            lists.to_parquet(file, index=False)
        model.save(f"{self.url}/model.zip")
        self.system.mv(f"{self.path}/lists.tmp", f"{self.path}/lists/part.0.parquet")
        for path in self.system.glob(f"{self.path}/lists/part.[1-9]*.parquet"):
            self.system.rm(path)  # Further parts would hold stale lists.


def read_parquet_table(url, columns=None):
    system, path = fsspec.url_to_fs(url, use_listings_cache=False)
    return pq.read_table(path, filesystem=system, columns=columns, partitioning=None)


def count_items(events_url, day):
    """Return the number of events of each item ID on `day`, or None if it cannot be read."""
    try:
        items = read_parquet_table(f"{events_url}/date={day}", ["item"])["item"]
    except FileNotFoundError:
        items = pa.array([])
    except (pa.ArrowException, OSError) as error:
        logger.warning("Cannot read the events of %s: %s", day, error)
        return None
    return pc.cast(items, pa.string()).to_pandas().value_counts(dropna=False)


def select_days(args, unchecked_days, known_items):
    """Return the days with usable events, and the corrupt days, in chronological order.

    One of the `unchecked_days` is corrupt if too many of its events are on items that are neither
    among the `known_items` nor on a usable day.
    """
    usable_days, corrupt_days, known_items = [], [], set(known_items)
    for day in sorted(list_training_days(args), key=lambda day: day in unchecked_days):
        counts = count_items(args.events, day)
        if counts is None:
            corrupt_days.append(day)
        elif len(counts):
            unknown_share = counts[~counts.index.isin(known_items)].sum() / counts.sum()
            if usable_days and day in unchecked_days and unknown_share > args.max_unknown_share:
                logger.warning(
                    "On %s, %.0f%% of the item IDs are unknown.", day, 100 * unknown_share
                )
                corrupt_days.append(day)
            else:
                usable_days.append(day)
                known_items.update(counts.index)
    return sorted(usable_days), sorted(corrupt_days)


def list_training_days(args):
    return [str(args.day - timedelta(age)) for age in range(args.training_days, -1, -1)]


def read_events(args, days):
    filters = [("date", "in", days)]
    return dh.read_parquet(args.events, context="action", time="time", filters=filters)


def fit_model(events, serving_model, catalog):
    """Fit with the attributes of the serving model, which `catalog` overwrites."""
    features = {} if serving_model is None else serving_model.get_features()
    if features.get("items") or features.get("users"):
        events = events.with_features(**features)
    if catalog is not None:
        events = events.with_features(items=catalog)
    return dh.HOALS().fit(events)


def predicts_worse(args, days, serving_model, catalog):
    """Return whether a fit without the newest day predicts it significantly worse than a reference.

    The reference is the serving model, or popularity if the serving model has seen that day.
    """
    train, test = read_events(args, days[:-1]), read_events(args, days[-1:])
    latest_time = serving_model.summary()["latest_event_time"]
    has_seen_day = latest_time is None or latest_time.timestamp() >= test.time_range[0]
    models = [
        fit_model(train, serving_model, catalog),
        dh.MostPopular().fit(train) if has_seen_day else serving_model,
    ]
    try:
        results = [dh.evaluate(model, test, metrics="ndcg", context=TARGET) for model in models]
    except dh.InputError as error:  # For example, the day has no orders.
        logger.warning("NDCG cannot be checked on %s: %s", days[-1], error)
        return False
    values = [result["ndcg"] for result in results]
    logger.info("NDCG is %.4f for the candidate and %.4f for the reference.", *values)
    return results[0].intervals(relative_to=results[1]).loc["ndcg", "high"] < 0


def lists_unknown_items(args, model, serving_model, events):
    """Return whether too many list entries of `model` are items that no old list has."""
    users = pd.Series(events.labels["user"]).sample(frac=1, random_state=0)[:SAMPLE_USER_COUNT]
    # Longer old lists keep an ordinary change of the order from counting as unknown items.
    old_lists = serving_model.recommend(users, 100, TARGET, exclude=None)
    changes = dh.compare_lists(old_lists, model.recommend(users, 10, TARGET))
    logger.info(
        "%.0f%% of the list entries are unknown items. The top item is in %.0f%% of the lists.",
        *(100 * changes[name] for name in ("unknown_item_share", "top_item_share")),
    )
    return changes["unknown_item_share"] > args.max_unknown_share


def erase_users(model, url):
    with fsspec.open(url, "rt", encoding="utf-8-sig") as file:
        return model.forget([line.strip() for line in file if line.strip()])


def run_job(args):
    """Return whether the output is up to date."""
    output, day = OutputDirectory(args.output), str(args.day)
    serving_model = output.load_model()
    if args.erased_users and serving_model is not None:  # Whatever becomes of the new model.
        output.publish_model(erase_users(serving_model, args.erased_users))
    published_day = max(output.read_days("day.txt"), default="")
    if published_day >= day and serving_model is not None:
        logger.info("The model of %s is already published.", published_day)
        return True

    catalog = read_parquet_table(args.catalog) if args.catalog else None
    window = list_training_days(args)
    new_days = [other for other in window if other > published_day] if published_day else [day]
    unchecked_days = {*new_days, *output.read_days("skipped_days.txt")}
    catalog_items = [] if catalog is None else map(str, catalog["item"].to_pylist())
    days, corrupt_days = select_days(args, unchecked_days, catalog_items)
    if day in corrupt_days or not days:
        logger.error("The events up to %s are corrupt or missing, so nothing is published.", day)
        return False
    can_test = serving_model is not None and len(days) > 1 and days[-1] in unchecked_days
    if can_test and predicts_worse(args, days, serving_model, catalog):
        logger.error("The candidate predicts %s worse, so nothing is published.", days[-1])
        return False
    events = read_events(args, days)
    model = fit_model(events, serving_model, catalog)
    if serving_model is not None:
        if lists_unknown_items(args, model, serving_model, events):
            logger.error("The new lists have too many unknown items, so nothing is published.")
            return False
        # The stock may have changed during the fits.
        if catalog is None and (items := output.load_model().get_features()["items"]) is not None:
            model.update(item_features=items)
    if args.erased_users:
        erase_users(model, args.erased_users)
    output.publish_model(model)
    output.write_days("skipped_days.txt", sorted(set(window) - set(days)))
    output.write_days("day.txt", [day])  # Last, so that the next run repeats an interrupted job.
    logger.info("Published the model of %s.", day)
    return True


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(name)s %(message)s")
    sys.exit(0 if run_job(parse_arguments()) else 1)
