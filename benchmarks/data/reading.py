"""From a file or a DataFrame to a tensor, against pandas, ``factorize`` and a SciPy matrix.

python -m benchmarks.data.reading [--rows 100000 5000000] [--sources frame csv json parquet]
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import scipy.sparse

import daskhoals as dh
from benchmarks.common import MarkdownTable, describe_hardware

EVENTS_PER_USER = 50


def make_log(n_rows, ids):
    """A generated log in the order of time, as logs are written."""
    n_users = n_rows // EVENTS_PER_USER
    log = dh.shop_log(n_users, min(n_users, 25_000), EVENTS_PER_USER).compute()
    log = log.sort_values("time").drop(columns="time").reset_index(drop=True)
    if ids == "text":
        log["user"] = "customer-" + log["user"].astype("str")
        log["item"] = "sku-" + log["item"].astype("str")
    return log


def to_scipy(log):
    """The same cells, as the user unfolding."""
    (users, user_ids), (items, item_ids), (actions, levels) = (
        pd.factorize(log[name]) for name in ("user", "item", "action")
    )
    entries = np.ones(len(log), np.float32), (users, actions * len(item_ids) + items)
    return scipy.sparse.csr_array(entries, (len(user_ids), len(item_ids) * len(levels)))


def make_calls(source, log, directory):
    """Our call and the peer's."""
    path = directory / f"log.{source}"
    if source == "csv":
        pa.csv.write_csv(pa.table(log), path, pa.csv.WriteOptions(quoting_style="none"))
        daskhoals_side, load = partial(dh.read_csv, path), partial(pd.read_csv, path)
    elif source == "quoted-csv":
        pa.csv.write_csv(pa.table(log), path)
        daskhoals_side, load = partial(dh.read_csv, path), partial(pd.read_csv, path)
    elif source == "json":
        log.to_json(path, orient="records", lines=True)
        daskhoals_side = partial(dh.read_json, path)
        load = partial(pd.read_json, path, lines=True, engine="pyarrow")
    elif source == "parquet":
        log.to_parquet(path)
        daskhoals_side, load = partial(dh.read_parquet, path), partial(pd.read_parquet, path)
    else:
        daskhoals_side, load = partial(dh.from_dataframe, log), lambda: log
    return partial(daskhoals_side, context="action"), lambda: to_scipy(load())


def measure_best_times(calls, repeats, clock):
    """The calls are interleaved, so that varying machine load affects them equally."""
    best = [np.inf] * len(calls)
    for _ in range(repeats):
        for position, call in enumerate(calls):
            started = clock()
            call()
            best[position] = min(best[position], clock() - started)
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000, 5_000_000])
    parser.add_argument("--sources", nargs="+", default=["frame", "csv", "json", "parquet"])
    parser.add_argument("--ids", nargs="+", default=["integer", "text"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpu", action="store_true", help="report CPU time, not elapsed time")
    args = parser.parse_args()
    clock = time.process_time if args.cpu else time.perf_counter

    print(describe_hardware("numba", "pandas", "pyarrow"))
    table = MarkdownTable("source", "ids", "rows", "daskhoals (s)", "pandas + SciPy (s)", "speedup")
    with tempfile.TemporaryDirectory() as directory:
        for n_rows in args.rows:
            for ids in args.ids:
                log = make_log(n_rows, ids)
                for source in args.sources:
                    calls = make_calls(source, log, Path(directory))
                    assert calls[0]().nnz == calls[1]().nnz  # Also compiles and warms up.
                    daskhoals_side, peer = measure_best_times(calls, args.repeats, clock)
                    table.add_row(
                        source, ids, len(log), daskhoals_side, peer, peer / daskhoals_side
                    )


if __name__ == "__main__":
    main()
