"""Refit on the latest days of a log, and publish the model and the lists unless they are worse.

EVENTS is a Parquet directory with one partition per day, such as ``date=2024-06-30``, and the
columns user, item, action and time. OUTPUT receives ``model.zip``, ``lists`` and ``day.txt``. Both
can be local paths or fsspec URLs:

    python examples/nightly_job.py s3://shop/events s3://shop/serving --day 2024-06-30

The exit status is 0 if OUTPUT is up to date, and 1 if the new model was rejected.
"""

import argparse
import logging
import sys
from datetime import date, timedelta

import fsspec

import daskhoals as dh

TARGET = {"action": "buy"}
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
    return parser.parse_args(arguments)


def read_days(events_url, first_day, last_day):
    """Read only the partitions from `first_day` to `last_day`."""
    filters = [("date", ">=", first_day.isoformat()), ("date", "<=", last_day.isoformat())]
    return dh.read_parquet(events_url, context="action", time="time", filters=filters)


def read_text(url):
    """Return the content of a text file, or None if it does not exist."""
    try:
        with fsspec.open(url, "rt") as file:
            return file.read()
    except FileNotFoundError:
        return None


def is_worse(candidate, serving_model, test):
    """Return whether the candidate's NDCG is below the serving model's by more than noise."""
    options = {"metrics": "ndcg", "context": TARGET}
    results = [dh.evaluate(model, test, **options) for model in (candidate, serving_model)]
    difference = results[0].intervals(relative_to=results[1]).loc["ndcg"]
    logger.info(
        "NDCG is %.4f for the candidate and %.4f for the serving model.",
        *(result["ndcg"] for result in results),
    )
    return not (difference["value"] >= 0 or difference["high"] >= 0)


def publish_model(model, output_url, day):
    """Write the day last, so that an interrupted job is repeated by the next run."""
    system, directory = fsspec.url_to_fs(output_url)
    system.makedirs(directory, exist_ok=True)
    model.recommend_all(n=10, context=TARGET).to_parquet(f"{output_url}/lists", overwrite=True)
    model.save(f"{output_url}/model.zip")
    system.pipe_file(f"{directory}/day.txt", day.isoformat().encode())
    logger.info("Published the model of %s.", day)


def run_job(args):
    """Return whether the output is up to date."""
    first_day = args.day - timedelta(args.training_days)
    published_day = read_text(f"{args.output}/day.txt")
    model = dh.HOALS()
    if published_day:
        published_day = date.fromisoformat(published_day)
        if published_day >= args.day:
            logger.info("The model of %s is already published.", published_day)
            return True
        serving_model = dh.load(f"{args.output}/model.zip")
        model = dh.load(f"{args.output}/model.zip")
        model.set_params(warm_start=True, rank=model.rank_)
        # Neither model has seen the newest day, so it is a fair test set for both.
        model.fit(read_days(args.events, first_day, args.day - timedelta(1)))
        if is_worse(model, serving_model, read_days(args.events, args.day, args.day)):
            logger.error("The candidate is worse, so the model of %s stays.", published_day)
            return False
    model.fit(read_days(args.events, first_day, args.day))
    if args.erased_users:
        with fsspec.open(args.erased_users, "rt") as file:
            model.forget(file.read().splitlines())
    publish_model(model, args.output, args.day)
    return True


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(name)s %(message)s")
    sys.exit(0 if run_job(parse_arguments()) else 1)
