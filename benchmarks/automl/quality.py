"""AutoRecommender's hit rate at 10 on real logs, beside simple rules and tuned `implicit`.

``purchases`` has the published splits of three shops, which have no times. ``next`` holds out each
user's last item. ``new`` has the logs, the splits and the peer of ``als.quality``. The search sees
only the training set. For the period after the training set, see ``evaluation.next_period``.
"""

import time
from pathlib import Path

import pandas as pd

import daskhoals as dh
from benchmarks.als.quality import BUY, LOGS, evaluate_new_items, get_tuned_peer, load_splits
from benchmarks.common import MarkdownTable, create_parser, describe_hardware

PARTS = ("purchases", "next", "new")
SHOPS = ("taobao", "shops/tmall", "shops/beibei")
SEQUENCE_LOGS = ("ml_latest_small", "ml_latest_small_2016", "amazon_digital_music", "amazon_toys")
SEARCH_COLUMNS = ("auto", "seconds", "CPU seconds", "trials")


def fit_automatic(train, args, **task):
    """Return the fitted model, and the last three of `SEARCH_COLUMNS`."""
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    model = dh.AutoRecommender(time_budget=args.budget, max_trials=args.trials, **task).fit(train)
    durations = time.perf_counter() - start_time, time.process_time() - start_cpu_time
    return model, (*durations, int((~model.trials_["blended"]).sum()))


def compute_hit_rate(lists, test):
    """Return the fraction of the test users with a hit in `lists`."""
    return test[["user", "item"]].merge(lists)["user"].nunique() / test["user"].nunique()


def apply_funnel_rule(train):
    """List each user's unbought carts, then views, then popular items, by purchase popularity."""
    purchases = train[train["action"] == "buy"]
    popularity = purchases["item"].value_counts()
    popular = train[["user"]].drop_duplicates().merge(popularity[:50].index.to_frame(), how="cross")
    seen = train[["user", "item"]].assign(tier=1 + (train["action"] == "cart"))
    lists = pd.concat([seen, popular.assign(tier=0)])
    lists = lists.merge(purchases[["user", "item"]], how="left_anti")
    lists["popularity"] = lists["item"].map(popularity).fillna(0)
    lists = lists.sort_values(["tier", "popularity"], ascending=False, kind="stable")
    return lists.drop_duplicates(["user", "item"]).groupby("user").head(10)


def report_purchases(args):
    """Rank all items that a user has not bought, as the published figures do."""
    table = MarkdownTable("log", "carts, then views", *SEARCH_COLUMNS)
    for name in SHOPS:
        events = pd.read_parquet(args.data / f"{name}.parquet")
        train, test = (events[events["split"] == side] for side in ("train", "test"))
        model, search = fit_automatic(dh.from_dataframe(train, context="action"), args, target=BUY)
        all_lists = apply_funnel_rule(train), model.recommend(test["user"].unique())
        hit_rates = [compute_hit_rate(lists, test) for lists in all_lists]
        table.add_row(Path(name).name, *hit_rates, *search)


def report_next_items(args):
    """Rank all items that a user has not seen, for the user's last one."""
    table = MarkdownTable("log", "HOALS", "ItemKNN", *SEARCH_COLUMNS)
    for name in SEQUENCE_LOGS:
        events = pd.read_parquet(args.data / "timestamped" / f"{name}.parquet")
        tensor = dh.from_dataframe(events[["user", "item", "time"]], time="time")
        train, test = dh.data.leave_last_out(tensor)
        model, search = fit_automatic(train, args, horizon="next")
        models = dh.HOALS().fit(train), dh.ItemKNN(recency=1).fit(train), model
        test = test.to_pandas()
        hit_rates = [compute_hit_rate(fitted.recommend(test["user"]), test) for fitted in models]
        table.add_row(name, *hit_rates, *search)


def report_new_items(args):
    table = MarkdownTable("log", "implicit, tuned", *SEARCH_COLUMNS, "ratio")
    for name in args.logs:
        (train, test), inner = load_splits(args.data, name)
        task = {"target": LOGS[name][2], "horizon": "next" if train.time_range else "auto"}
        model, search = fit_automatic(train, args, exclude="all", **task)
        peer = get_tuned_peer(name, inner, args.cache).fit(train.flatten())
        peer_score, score = evaluate_new_items(peer, test), evaluate_new_items(model, test)
        table.add_row(name, peer_score, score, *search, score / peer_score)


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("--budget", type=float, default=120, help="time_budget of each search")
    parser.add_argument("--trials", type=int, help="max_trials of each search")
    parser.add_argument("--logs", nargs="*", default=list(LOGS), choices=list(LOGS))
    parser.add_argument("--cache", type=Path, help="a file that keeps the peer's tuning")
    args = parser.parse_args()
    if args.data is None:
        parser.error("this benchmark needs --data")
    print(describe_hardware("implicit"))
    reports = dict(zip(PARTS, (report_purchases, report_next_items, report_new_items)))
    for part in args.parts:
        reports[part](args)
