"""Milliseconds for every public call, on threads and on workers, and the time to start up."""

import contextlib
import copy
import os
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np

import daskhoals as dh
from benchmarks.common import MarkdownTable, create_parser, describe_hardware, measure_time
from benchmarks.execution.clusters import start_local_cluster

RANK, BUY = 32, {"action": "buy"}
FIRST_FIT = "dh.HOALS().fit(dh.from_dataframe(dh.shop_log(), context='action')).recommend([0])"


LOGS = ["small", "large", "five-modes", "300-levels", "sparse", "skewed", "ratings"]
WARM_UP_EVENT_COUNT = 50_000  # Enough for a partition on each of two workers.


def generate_shop_log(n_events, per_user=40, per_item=100):
    return dh.shop_log(n_events // per_user, n_events // per_item, per_user).compute()


def generate_log(name, n_events):
    """Return the log ``name``, which has text IDs, its item table, and its read options."""
    rng, read_options = np.random.default_rng(0), {"context": ["action"], "time": "time"}
    log = generate_shop_log(
        *{"large": [10 * n_events], "sparse": [n_events, 2, 4]}.get(name, [n_events])
    )
    if name == "skewed":
        log = log.assign(
            **{side: log[side].mask(rng.random(len(log)) < 0.3, 0) for side in ("user", "item")}
        )
    elif name == "ratings":
        log, read_options["rating"] = log.assign(stars=rng.integers(1, 6, len(log))), "stars"
    elif name == "five-modes":
        read_options["context"] += ["time.weekday", "time.month"]
    elif name == "300-levels":
        read_options["context"] += ["time.bins(300)"]
    catalog = dh.shop_catalog(int(log.item.max()) + 1)
    log = log.assign(user="u" + log.user.astype(str), item="i" + log.item.astype(str))
    return log, catalog.assign(item="i" + catalog.item.astype(str)), read_options


def create_estimators():
    estimators = {"HOALS()": dh.HOALS()}
    for method in ("auto", "direct", "parallel"):
        for form in ("tucker", "cp"):
            estimators[f"HOALS, {method}, {form}"] = dh.HOALS(RANK, form, method)
    for solver in ("als", "nls", "minf", "rbs", "compressed"):
        estimators[f"CPD, {solver}"] = dh.CPD(10, solver, regularization=1, n_iter=10)
    others = dh.HOSVD(10), dh.SliceSVD(5), dh.SliceALS(5), dh.MostPopular()
    others += dh.ItemKNN(), dh.UserHistory()
    return estimators | {type(other).__name__: other for other in others}


def make_data_calls(log, catalog, read_options, directory):
    csv_path, parquet_path = directory / "log.csv", directory / "log.parquet"
    log.to_csv(csv_path, index=False)
    log.to_parquet(parquet_path)
    tensor = dh.read_parquet(parquet_path, **read_options)
    return tensor, {
        "from_dataframe": partial(dh.from_dataframe, log, **read_options),
        "read_csv": partial(dh.read_csv, csv_path, **read_options),
        "read_parquet": partial(dh.read_parquet, parquet_path, **read_options),
        "with_features": partial(tensor.with_features, catalog, text="title"),
        "select": partial(tensor.select, BUY),
        "between": partial(tensor.between, end=log.time.median()),
        "flatten": tensor.flatten,
        "to_pandas": tensor.to_pandas,
        "drop_rare_items": partial(dh.data.drop_rare_items, tensor, 2),
        "split_pairs": partial(dh.data.split_pairs, tensor),
        "leave_last_out": partial(dh.data.leave_last_out, tensor, BUY, whole_pair=True),
        "split_by_time": partial(dh.data.split_by_time, tensor),
        "3 time_folds": lambda: list(dh.data.time_folds(tensor)),
        "5 user_folds": lambda: list(dh.data.user_folds(tensor)),
        "metafeatures": partial(dh.meta.metafeatures, tensor),
    }


def make_fit_calls(tensor, catalog):
    described = tensor.with_features(catalog, text="title")
    return {
        **{name: partial(entry.fit, tensor) for name, entry in create_estimators().items()},
        "HOALS with attributes": partial(dh.HOALS(RANK).fit, described),
        "cross_validate, 3 folds": partial(dh.cross_validate, dh.HOALS(RANK), tensor, cv=3),
        "AutoRecommender, 5 s": partial(dh.AutoRecommender(BUY, time_budget=5).fit, tensor),
    }


def make_model_calls(tensor, log, catalog, path):
    train, test = dh.data.split_by_time(tensor.with_features(catalog, text="title"))
    model, sample = dh.HOALS(RANK).fit(train), log.sample(1000, random_state=0)
    model.save(path)
    user, item = train.to_pandas().iloc[-1][["user", "item"]]
    rules = {"where": {"in_stock": True}, "max_per": {"brand": 2}, "diversity": 0.3}
    return {
        "evaluate": partial(dh.evaluate, model, test),
        "recommend_all": lambda: model.recommend_all(context=BUY).compute(),
        "recommend_all with rules": lambda: model.recommend_all(context=BUY, **rules).compute(),
        "recommend, one user": partial(model.recommend, [user], context=BUY),
        "recommend with rules": partial(model.recommend, [user], context=BUY, **rules),
        "recommend, 1,000 contexts": partial(model.recommend, sample),
        "recommend_from": partial(model.recommend_from, sample[:5].drop(columns="user")),
        "predict, every row": partial(model.predict, log),
        "explain": partial(model.explain, user, item, BUY),
        "similar_items, one": partial(model.similar_items, [item]),
        "similar_users, one": partial(model.similar_users, [user]),
        "related_items, one": partial(model.related_items, [item]),
        "likeliest_users, one": partial(model.likeliest_users, [item], context=BUY),
        "update, 1,000 events": lambda: copy.copy(model).update(sample),
        "forget, one user": lambda: copy.copy(model).forget([user]),
        "save": partial(model.save, path),
        "load": partial(dh.load, path),
        "load and warm_up": lambda: dh.load(path, mmap=True).warm_up(),
    }


def time_calls(log_name, n_events, words):
    """Return the best milliseconds of each call whose name contains one of ``words``."""
    log, catalog, read_options = generate_log(log_name, n_events)
    with tempfile.TemporaryDirectory() as directory:
        tensor, calls = make_data_calls(log, catalog, read_options, Path(directory))
        calls |= make_fit_calls(tensor, catalog)
        calls |= make_model_calls(tensor, log, catalog, Path(directory) / "model.zip")
        return {
            name: 1e3 * measure_time(call, budget=0.3).seconds
            for name, call in calls.items()
            if any(word in name for word in words)
        }


def report_calls(args):
    columns = {}
    for worker_count in args.workers:
        with start_local_cluster(worker_count) if worker_count else contextlib.nullcontext():
            time_calls(args.logs[0], WARM_UP_EVENT_COUNT, args.calls)  # Loads the kernels.
            for log_name in args.logs:
                title = f"{log_name}, {f'{worker_count} workers' if worker_count else 'threads'}"
                columns[title] = time_calls(log_name, args.events, args.calls)
    table = MarkdownTable("call", *columns)
    for name in next(iter(columns.values())):
        table.add_row(name, *(column[name] for column in columns.values()))


def report_start_up():
    def time_process(code, cache):
        start_time, environment = time.perf_counter(), os.environ | {"NUMBA_CACHE_DIR": cache}
        command = [sys.executable, "-c", f"import daskhoals as dh; {code}"]
        subprocess.run(command, env=environment, check=True)
        return time.perf_counter() - start_time

    table = MarkdownTable("a new process", "seconds")
    with tempfile.TemporaryDirectory() as cache:
        table.add_row("`import daskhoals`", time_process("", cache))
        table.add_row(
            "and `dh.HOALS`, which imports the dependencies", time_process("dh.HOALS", cache)
        )
        table.add_row("a small fit and a list, compiling", time_process(FIRST_FIT, cache))
        table.add_row("the same with the compiled cache", time_process(FIRST_FIT, cache))


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--events", type=int, default=100_000, help="large has ten times as many")
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 2], help="0 is threads")
    parser.add_argument("--logs", nargs="+", choices=LOGS, default=LOGS[:2])
    parser.add_argument("--calls", nargs="+", default=[""], help="words of the rows to run")
    parser.add_argument("--start-up", action="store_true", help="time only that")
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    print(describe_hardware())
    report_start_up() if args.start_up else report_calls(args)
