"""Lists for the last 10% of each real log by time, against tuned peers.

All items of the training period are ranked. "new" counts the items that are new to a known user,
and "repeats" all of the user's items. "buy_again" ranks only the user's own items. "session" asks
for the next new item after one to five events of an anonymous session. "unknown" has the users
without training events. The metric is the hit rate at 10 for "session", and otherwise NDCG@10. CPU
seconds run from the table of events to the lists, and include a peer's tuning. To tune the product,
use ``--logs tuning``.
"""

import json
import time
from collections import defaultdict
from functools import cache
from pathlib import Path
from statistics import geometric_mean

import daskhoals as dh
from benchmarks.common import MarkdownTable, create_parser, describe_hardware
from benchmarks.evaluation import peers, two_stage_ranker
from benchmarks.evaluation.logs import (
    HELD_OUT_LOGS,
    PERIODS,
    TUNING_LOGS,
    load_period,
    split_events,
)
from benchmarks.evaluation.tasks import (
    MAX_USERS,
    TASKS,
    build_task,
    build_tensor,
    list_tasks,
    score_estimator,
    score_lists,
)

# Each peer has a function from the training events and a task to lists, and the tasks it serves.
PEERS = {
    "LightGBM": (two_stage_ranker.fit_and_recommend, ("new", "repeats")),
    "EASE": (peers.TimeWeightedEase.tune_and_recommend, ("new", "repeats")),
    "TIFU-KNN": (peers.TifuKnn.tune_and_recommend, ("new", "repeats")),
    "co-visitation": (peers.Covisitation.tune_and_recommend, ("session",)),
    "counts": (peers.PurchaseCounts.tune_and_recommend, ("buy_again",)),
    "popularity": (peers.RecentPopularity.tune_and_recommend, ("unknown",)),
}
ESTIMATORS = {
    "HOALS": lambda task, budget: dh.HOALS(),
    "HOALS-without-time": lambda task, budget: dh.HOALS(use_time=False),
    "ItemKNN": lambda task, budget: dh.ItemKNN(),
    "UserHistory": lambda task, budget: dh.UserHistory(),
    "AutoRecommender": lambda task, budget: dh.AutoRecommender(
        exclude=task.exclude, horizon="next" if task.name == "session" else "auto", **budget
    ),
}
LOG_GROUPS = {"held_out": HELD_OUT_LOGS, "tuning": TUNING_LOGS}


def run_peer(name, train, task):
    start = time.process_time()
    lists = PEERS[name][0](train, task)
    return {"cpu_seconds": time.process_time() - start} | score_lists(lists, task)


def run_estimator(estimator, train, task, fits):
    """Score `estimator`. `fits` keeps the models of one log, so equal estimators share a fit."""
    if (key := repr(estimator)) not in fits:
        start = time.process_time()
        fits[key] = estimator.fit(build_tensor(train)), time.process_time() - start
    model, fit_seconds = fits[key]
    start = time.process_time()
    return score_estimator(model, task) | {"cpu_seconds": fit_seconds + time.process_time() - start}


@cache
def load_kernels():
    """Run each task on a generated log, so that the timings omit most of the compilation."""
    train, later = split_events(dh.shop_log(500, 200).compute())
    model = dh.HOALS().fit(build_tensor(train))
    for name in ("new", "repeats", "buy_again"):
        score_estimator(model, build_task(name, train, later))


def get_result(system, log, train, task, fits, args):
    """Return the figures of `system`, or None if it is neither cached nor among those to run."""

    def get_cache_path(name):
        return args.cache / f"{log}-{args.period}-{args.users}" / f"{task.name}-{name}.json"

    if system in ESTIMATORS:
        load_kernels()
        budget = {"time_budget": args.budget, "max_trials": args.trials}
        budget = {name: value for name, value in budget.items() if value is not None}
        result = run_estimator(ESTIMATORS[system](task, budget), train, task, fits)
        cache_name = args.save_as
    elif get_cache_path(system).exists():
        return json.loads(get_cache_path(system).read_text())
    elif system in PEERS and {system, "peers"} & set(args.systems):
        result, cache_name = run_peer(system, train, task), system
    else:
        return None
    if cache_name is not None:
        get_cache_path(cache_name).parent.mkdir(parents=True, exist_ok=True)
        get_cache_path(cache_name).write_text(json.dumps(result))
    return result


def report_logs(args):
    systems = [name for name in args.systems if name not in (*PEERS, "peers")]
    columns = [column for name in systems for column in (name, "ratio", "CPU s")]
    table = MarkdownTable("log", "task", "users", "peers (CPU s)", *columns)
    ratios, speedups = defaultdict(list), defaultdict(list)
    for log in (log for name in args.logs for log in LOG_GROUPS.get(name, [name])):
        (train, later), fits = load_period(args.data, log, args.period), {}
        for task_name in (name for name in list_tasks(log) if name in args.tasks):
            task = build_task(task_name, train, later, args.users)
            if not len(task.users):
                continue
            metric = "hit_rate" if task_name == "session" else "ndcg"
            task_peers = [name for name, (_, tasks) in PEERS.items() if task_name in tasks]
            results = {
                name: result
                for name in task_peers + systems
                if (result := get_result(name, log, train, task, fits, args))
            }
            peer_results = {name: results[name] for name in task_peers if name in results}
            best_score = max((result[metric] for result in peer_results.values()), default=0)
            row = []
            for name in systems:
                if name not in results:
                    row += ["", "", ""]
                    continue
                score, seconds = results[name][metric], results[name]["cpu_seconds"]
                if best_score:
                    ratios[name, task_name].append(max(score / best_score, 1e-9))
                if "LightGBM" in results:
                    speedups[name, task_name].append(results["LightGBM"]["cpu_seconds"] / seconds)
                row += [score, score / best_score if best_score else "", seconds]
            peer_summary = ", ".join(
                f"{name} {result[metric]:.3g} ({result['cpu_seconds']:.0f})"
                for name, result in peer_results.items()
            )
            table.add_row(log, task_name, len(task.users), peer_summary, *row)

    table = MarkdownTable(
        "system", "task", "logs", "geometric mean ratio", "lowest ratio", "CPU: LightGBM / system"
    )
    for key, values in ratios.items():
        speedup = geometric_mean(speedups[key]) if speedups[key] else ""
        table.add_row(*key, len(values), geometric_mean(values), min(values), speedup)


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument(
        "--logs",
        nargs="+",
        default=["held_out"],
        choices=[*LOG_GROUPS, *HELD_OUT_LOGS, *TUNING_LOGS],
    )
    parser.add_argument("--tasks", nargs="+", default=TASKS, choices=TASKS)
    parser.add_argument(
        "--systems",
        nargs="+",
        default=["peers", "HOALS"],
        help=f"any of {[*ESTIMATORS, *PEERS]}, 'peers' for all peers, or a name of --save-as; "
        "cached peers are always shown",
    )
    parser.add_argument("--period", default="test", choices=PERIODS)
    parser.add_argument("--users", type=int, default=MAX_USERS, help="maximum users of a task")
    parser.add_argument("--budget", type=float, help="time_budget of AutoRecommender")
    parser.add_argument("--trials", type=int, help="max_trials of AutoRecommender")
    parser.add_argument(
        "--cache", type=Path, default=Path(".tmp/next_period"), help="directory of peers' results"
    )
    parser.add_argument("--save-as", help="cache the results of the one estimator under this name")
    args = parser.parse_args()
    if args.data is None:
        parser.error("this benchmark needs --data")
    if args.save_as and len(ESTIMATORS.keys() & args.systems) != 1:
        parser.error("--save-as needs exactly one estimator in --systems")
    print(describe_hardware("implicit", "lightgbm"))
    report_logs(args)
