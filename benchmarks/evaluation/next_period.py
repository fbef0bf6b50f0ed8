"""NDCG@10 on the last 10% of each real log by time, against the best of four simple baselines.

All items of the training period are ranked. The task "new" counts the items that are new to a known
user, "repeats" counts all of a known user's items, and "unknown" has the users without training
events. Each baseline gets the setting that is best on the test period itself. Ratings are read as
implicit feedback. To tune anything, use ``--period validation``, which ends before the test period.
"""

import json
import time
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import pandas as pd

import daskhoals as dh
from benchmarks.common import MarkdownTable, create_parser, describe_hardware
from benchmarks.evaluation.next_period_baselines import BASELINES, TrainingPairs
from daskhoals.kernels.top_k import find_top_k_in_scores

LOGS = {
    "deskdrop": "shops",
    "rees46_electronics": "shops",
    "online_retail": "shops",
    "movietweetings_100k": "timestamped",
    "ml_latest_small": "timestamped",
    "amazon_toys": "timestamped",
    "amazon_grocery": "timestamped",
    "amazon_digital_music": "timestamped",
    "ciaodvd": "timestamped",
    "twitter_lastfm": "timestamped",
    "xmarket_ca": "timestamped",
    "xmarket_uk": "timestamped",
    "bitcoin_otc": "timestamped",
}
LOGS_WITH_REPEATS = ("deskdrop", "rees46_electronics", "online_retail", "twitter_lastfm")
TASKS = ("new", "repeats", "unknown")
PERIODS = {"test": (0.9, 1), "validation": (0.81, 0.9)}  # Quantiles of the event times.
MODELS = {
    "HOALS": lambda exclude, budget: dh.HOALS(),
    "HOALS-without-time": lambda exclude, budget: dh.HOALS(use_time=False),
    "ItemKNN": lambda exclude, budget: dh.ItemKNN(),
    "UserHistory": lambda exclude, budget: dh.UserHistory(),
    "AutoRecommender": lambda exclude, budget: dh.AutoRecommender(exclude=exclude, **budget),
}
LIST_LENGTH = 10
USERS_PER_CHUNK = 250


def load_period(directory, log, period):
    """Return the training events, and the later events on their items, with codes as IDs."""
    events = pd.read_parquet(next(directory.glob(f"*/{log}.parquet")))
    if log == "online_retail":
        events = events[events["action"] == "buy"].drop(columns="action")
    events = events.filter(["user", "item", "action", "time"])
    start, end = events["time"].quantile(PERIODS[period], interpolation="higher")
    train = events[events["time"] < start]
    later = events[events["time"].between(start, end, "both" if period == "test" else "left")]
    users = pd.Index(pd.concat([train["user"], later["user"]]).unique())
    items = pd.Index(train["item"].unique()).sort_values()
    train, later = (
        side.assign(user=users.get_indexer(side["user"]), item=items.get_indexer(side["item"]))
        for side in (train, later)
    )
    return train, later[later["item"] >= 0]


def select_test_pairs(train, later, task, max_users):
    """Return the relevant (user, item) pairs of a sample of the task's users."""
    pairs = later[["user", "item"]].drop_duplicates()
    pairs = pairs[pairs["user"].isin(train["user"]) != (task == "unknown")]
    if task == "new":
        pairs = pairs.merge(train[["user", "item"]].drop_duplicates(), how="left_anti")
    users = np.random.default_rng(0).permutation(np.unique(pairs["user"]))[:max_users]
    return pairs[pairs["user"].isin(users)]


def compute_ndcg(lists, test_pairs):
    return dh.evaluate(lists, test_pairs, LIST_LENGTH, "ndcg")["ndcg"]


def build_lists(compute_scores, users, seen):
    """Return the top items of `users` as a table, without those in the matrix `seen`."""
    top_items = []
    for chunk in np.split(users, range(USERS_PER_CHUNK, len(users), USERS_PER_CHUNK)):
        scores = compute_scores(chunk)
        if seen is not None:
            scores[seen[chunk].nonzero()] = -np.inf
        top_items.append(find_top_k_in_scores(scores, LIST_LENGTH)[0].ravel())
    ranks = np.tile(np.arange(LIST_LENGTH), len(users))
    return pd.DataFrame(
        {"user": users.repeat(LIST_LENGTH), "item": np.concatenate(top_items), "rank": ranks}
    )


def score_baselines(train, pairs_by_task):
    """Return the best NDCG of each baseline, by task."""
    pairs = TrainingPairs(train, (train["user"].max() + 1, train["item"].max() + 1))
    results = {task: {} for task in pairs_by_task}
    for name, iterate_scorers in BASELINES.items():
        tasks = {"recent popularity": TASKS, "own items": ["repeats"]}.get(name, TASKS[:2])
        for compute_scores in iterate_scorers(pairs):
            for task in pairs_by_task.keys() & tasks:
                users = pairs_by_task[task]["user"].unique()
                lists = build_lists(compute_scores, users, pairs.seen if task == "new" else None)
                ndcg = compute_ndcg(lists, pairs_by_task[task])
                results[task][name] = max(ndcg, results[task].get(name, 0))
    return results


def get_baseline_scores(train, pairs_by_task, cache_path):
    """Return the result of `score_baselines`, from the JSON file `cache_path` if it exists."""
    if cache_path is not None and cache_path.exists():
        return json.loads(cache_path.read_text())
    results = score_baselines(train, pairs_by_task)
    if cache_path is not None:
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        cache_path.write_text(json.dumps(results))
    return results


def score_model(name, tensor, pairs_by_task, budget):
    """Return the NDCG and the CPU seconds of the fit, by task. Equal estimators share a fit."""
    fits, results = {}, {}
    for task, test_pairs in pairs_by_task.items():
        exclude = None if task == "repeats" else "all"
        estimator = MODELS[name](exclude, budget)
        if (key := repr(estimator)) not in fits:
            start = time.process_time()
            fits[key] = estimator.fit(tensor), time.process_time() - start
        model, seconds = fits[key]
        lists = model.recommend(test_pairs["user"].unique(), LIST_LENGTH, exclude=exclude)
        results[task] = compute_ndcg(lists, test_pairs), seconds
    return results


def report_logs(args):
    budget = {"time_budget": args.budget, "max_trials": args.trials}
    budget = {name: value for name, value in budget.items() if value is not None}
    model_columns = [column for name in args.models for column in (name, "ratio", "CPU s")]
    table = MarkdownTable("log", "task", "users", *BASELINES, *model_columns)
    ratios = defaultdict(list)
    for log in args.logs:
        train, later = load_period(args.data, log, args.period)
        tasks = [task for task in TASKS if task != "repeats" or log in LOGS_WITH_REPEATS]
        pairs_by_task = {task: select_test_pairs(train, later, task, args.users) for task in tasks}
        pairs_by_task = {task: pairs for task, pairs in pairs_by_task.items() if len(pairs)}
        cache_path = args.cache and args.cache / f"{log}-{args.period}-{args.users}.json"
        baselines = get_baseline_scores(train, pairs_by_task, cache_path)
        pairs_by_task = {task: pairs for task, pairs in pairs_by_task.items() if task in args.tasks}
        tensor = dh.from_dataframe(
            train, context=train.columns.intersection(["action"]), time="time"
        )
        results = {name: score_model(name, tensor, pairs_by_task, budget) for name in args.models}
        for task, pairs in pairs_by_task.items():
            row = [baselines[task].get(name, "") for name in BASELINES]
            for name in args.models:
                ndcg, seconds = results[name][task]
                ratios[name, task].append(ndcg / max(*baselines[task].values(), 1e-9))
                row += [ndcg, ratios[name, task][-1], seconds]
            table.add_row(log, task, pairs["user"].nunique(), *row)

    table = MarkdownTable("model", "task", "logs", "geometric mean of the ratios", "lowest ratio")
    for (name, task), values in ratios.items():
        table.add_row(name, task, len(values), geometric_mean(values), min(values))


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--logs", nargs="*", default=list(LOGS), choices=list(LOGS))
    parser.add_argument("--tasks", nargs="+", default=TASKS, choices=TASKS)
    parser.add_argument(
        "--models", nargs="*", default=["HOALS", "AutoRecommender"], choices=list(MODELS)
    )
    parser.add_argument("--period", default="test", choices=list(PERIODS))
    parser.add_argument("--users", type=int, default=3000, help="maximum test users of a task")
    parser.add_argument("--budget", type=float, help="time_budget of AutoRecommender")
    parser.add_argument("--trials", type=int, help="max_trials of AutoRecommender")
    parser.add_argument("--cache", type=Path, help="a directory that keeps the baselines' scores")
    args = parser.parse_args()
    if args.data is None:
        parser.error("this benchmark needs --data")
    print(describe_hardware("implicit"))
    report_logs(args)
