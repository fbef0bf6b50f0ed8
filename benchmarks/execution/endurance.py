"""Two things that could stall a cluster: one user or item with a tenth of the cells; 500 sweeps."""

import argparse
import threading

import numpy as np
import pandas as pd
import psutil

import daskhoals as dh
from benchmarks.common import MarkdownTable, describe_hardware
from benchmarks.execution.clusters import (
    start_local_cluster,
    start_subprocess_cluster,
    time_call,
    warm_up,
)

METHODS = ["auto", "parallel", "direct"]


def generate_skewed_logs(n_cells):
    """The same users, items and number of cells; only the last tenth is distributed differently."""
    rng, tenth = np.random.default_rng(0), n_cells // 10
    size = -(-tenth // 4)
    even = pd.DataFrame(rng.integers([size, size, 4], size=(n_cells, 3)))
    even.columns = "user", "item", "action"
    yield "none", even
    for skewed, other in (("user", "item"), ("item", "user")):
        cells = np.arange(tenth)
        heavy = pd.DataFrame({skewed: 0, other: cells // 4, "action": cells % 4})
        yield f"one {skewed}", pd.concat([even[tenth:], heavy], ignore_index=True)


def report_skew(args):
    table = MarkdownTable(
        "a tenth of the cells in", "cells", *(f"{method} (s)" for method in METHODS)
    )
    models = [dh.HOALS(rank=64, method=method, n_iter=5, tol=0) for method in METHODS]
    with start_local_cluster(args.workers):
        warm_up(*models)
        for name, log in generate_skewed_logs(args.cells):
            tensor = dh.from_dataframe(log, context="action")
            table.add_row(name, tensor.nnz, *(time_call(model.fit, tensor)[0] for model in models))


def get_scheduler_load(dask_scheduler):
    return len(dask_scheduler.tasks), psutil.Process().memory_info().rss


def report_long_fit(args):
    samples, done = [], threading.Event()

    def sample_load():
        while not done.wait(0.1):
            samples.append(client.run_on_scheduler(get_scheduler_load))

    with start_subprocess_cluster(args.workers) as client:
        model = dh.HOALS(rank=16, n_iter=args.sweeps, tol=0)
        tensor = dh.from_dataframe(dh.shop_log(), npartitions=args.workers)
        dh.HOALS(rank=16, n_iter=6).fit(tensor)
        sampler = threading.Thread(target=sample_load, daemon=True)
        sampler.start()
        times = model.fit(tensor).history_.seconds.to_numpy()
        done.set()
        sampler.join()
    table = MarkdownTable(
        f"fifth of {args.sweeps} sweeps", "ms a sweep", "maximum tasks", "scheduler (MB)"
    )
    fifths = zip(np.array_split(times, 5), np.array_split(np.array(samples), 5))
    for number, (sweep_seconds, sampled) in enumerate(fifths, 1):
        tasks, memory = sampled.max(axis=0).tolist()
        table.add_row(number, 1e3 * float(np.median(sweep_seconds)), tasks, memory / 1e6)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=2_000_000)
    parser.add_argument("--sweeps", type=int, default=500)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    print(describe_hardware("distributed"))
    report_skew(args)
    report_long_fit(args)


if __name__ == "__main__":
    main()
