"""Memory, first requests, sessions and updates of a serving process, for two numbers of users.

Each model is fitted with one sweep and cached in --cache-directory. It is then loaded with
``mmap=True`` and measured in a process of its own. Private memory is resident memory that no file
backs, beyond that of a process that serves a tiny model, so the script needs Linux.
"""

import multiprocessing
import tempfile
import time
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

import daskhoals as dh
from benchmarks.common import MarkdownTable, create_parser, describe_hardware
from daskhoals.data import Vocabulary
from daskhoals.model.user_store import UserStore

CONTEXT = {"action": "buy"}
REQUEST_COUNT = 200
UPDATE_COUNT = 60
TINY_USER_COUNT = 20_000  # Enough for updates to run every kernel that those of a large model run.


def format_ids(ids, has_text_ids):
    """Return integer `ids` unchanged, or as strings that sort in the same order."""
    return pd.Index([f"id-{label:09d}" for label in ids], dtype="str") if has_text_ids else ids


def build_model_file(args, user_count, item_count, has_times, has_text_ids):
    """Return the path of a cached model. One with text IDs is a relabeled one with integers."""
    shape = f"{user_count}x{item_count}x{args.events_per_user}-rank{args.rank}"
    path = args.cache_directory / f"{shape}-times{has_times:d}-text{has_text_ids:d}.zip"
    if path.exists():
        return path
    if has_text_ids:
        model = dh.load(build_model_file(args, user_count, item_count, has_times, False))
        fitted = model.model_
        user_ids, item_ids = (
            Vocabulary(format_ids(fitted.labels[mode], True).rename(mode))
            for mode in ("user", "item")
        )
        store = UserStore.from_users(fitted.user_store.first.users, user_ids)
        model.model_ = replace(fitted, user_store=store, items=replace(fitted.items, ids=item_ids))
    else:
        log = dh.shop_log(user_count, item_count, args.events_per_user)
        tensor = dh.from_dataframe(log, context="action", time="time" if has_times else None)
        model = dh.HOALS(rank=args.rank, n_iter=1, regularization=10.0).fit(tensor)
    model.save(path)
    return path


def get_private_megabytes():
    memory = psutil.Process().memory_info()
    return (memory.rss - memory.shared) / 1e6


def make_batches(fitted, count):
    """Return batches of five events. Each has a new user, a new item, and items by popularity."""
    rng, (users, items) = np.random.default_rng(0), (fitted.labels[m] for m in ("user", "item"))
    start = pd.Timestamp(fitted.time_range[1] if fitted.time_range else 0, unit="s", tz="UTC")
    batches = []
    for index in range(count):
        new_id = format_ids([10**8 + index], users.dtype.kind != "i")[0]
        item_codes = fitted.cells.items[rng.integers(len(fitted.cells.items), size=4)]
        columns = {
            "user": [*users[rng.integers(len(users), size=4)].tolist(), new_id],
            "item": [new_id, *items[item_codes].tolist()],
            "action": ["view", "view", "cart", "buy", "view"],
            "time": start + pd.Timedelta(seconds=index),
        }
        batches.append(pd.DataFrame(columns))
    return batches


def measure_serving(path, tiny_path, clock_name):
    """Return the figures of one model, by their row titles."""
    clock = getattr(time, clock_name)

    def measure_milliseconds(call, *arguments):
        start = clock()
        call(*arguments)
        return 1000 * (clock() - start)

    tiny = dh.load(tiny_path).warm_up()
    for batch in make_batches(tiny.model_, 20):  # Loads the kernels that updates use.
        tiny.update(batch).recommend(batch["user"][0])
    baseline = get_private_megabytes()
    model = dh.load(path, mmap=True).warm_up()
    private, size = get_private_megabytes() - baseline, path.stat().st_size / 1e6
    figures = {"file, MB": size, "private memory, MB": private, "private / file": private / size}
    batches = make_batches(model.model_, REQUEST_COUNT)
    requests = [(batch["user"][0], batch[1:].drop(columns="user")) for batch in batches]

    def recommend_for_user(user, _):
        model.recommend([user], context=CONTEXT)

    def recommend_for_session(_, session):
        model.recommend_from(session, context=CONTEXT)

    def measure_both(request):
        calls = recommend_for_user, recommend_for_session
        return [measure_milliseconds(call, *request) for call in calls]

    def add_request_figures(suffix):
        known, session = np.median([measure_both(request) for request in requests], axis=0)
        figures[f"recommend{suffix}, ms"] = known
        figures[f"recommend_from / recommend{suffix}"] = session / known

    figures["first recommend and recommend_from, ms"] = sum(measure_both(requests[0]))
    add_request_figures("")
    update_times, request_times = [], []
    for index in range(UPDATE_COUNT):
        update_times.append(measure_milliseconds(model.update, batches[index], None, None, index))
        request_times.append(measure_both(requests[index]))
    totals = np.array(update_times) + np.array(request_times)[:, 0]
    figures["update and next request, first, ms"] = totals[0]
    figures["update and next request, median, ms"] = np.median(totals)
    figures["update and next request, mean, ms"] = totals.mean()
    figures["first two requests after an update, median, ms"] = np.median(np.sum(request_times, 1))
    add_request_figures(" after updates")
    figures["private memory after updates, MB"] = get_private_megabytes() - baseline
    tracemalloc.start()
    model.update(batches[-1])
    figures["peak allocation of an update, MB"] = tracemalloc.get_traced_memory()[1] / 1e6
    return figures


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--users", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--items", type=int, default=50_000)
    parser.add_argument("--events-per-user", type=int, default=12)
    parser.add_argument("--rank", type=int, default=64)
    parser.add_argument(
        "--ids", nargs="+", choices=["integer", "text"], default=["integer", "text"]
    )
    parser.add_argument("--cache-directory", type=Path, help="by default a temporary directory")
    parser.add_argument("--clock", choices=["perf_counter", "process_time"], default="perf_counter")
    args = parser.parse_args()
    print(describe_hardware())
    with tempfile.TemporaryDirectory() as temporary_directory:
        args.cache_directory = args.cache_directory or Path(temporary_directory)
        args.cache_directory.mkdir(parents=True, exist_ok=True)
        for has_times in False, True:
            columns = {}
            for id_type in args.ids:
                variant = has_times, id_type == "text"
                tiny_path = build_model_file(args, TINY_USER_COUNT, 500, *variant)
                for user_count in args.users:
                    path = build_model_file(args, user_count, args.items, *variant)
                    with multiprocessing.get_context("spawn").Pool(1) as pool:
                        figures = pool.apply(measure_serving, (path, tiny_path, args.clock))
                    columns[f"{user_count:,} {id_type} IDs"] = figures
            table = MarkdownTable("with times" if has_times else "without times", *columns)
            for title in figures:
                table.add_row(title, *(column[title] for column in columns.values()))


if __name__ == "__main__":
    main()
