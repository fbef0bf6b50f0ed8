"""The paper's large tensor from Parquet files, and a tenth of it: time and peak memory."""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor

import daskhoals as dh
from benchmarks.common import MarkdownTable, describe_hardware
from benchmarks.execution.clusters import (
    PAPER_RANKS,
    make_paper_log,
    read_peak_memory,
    time_call,
    warm_up,
)


def measure_fit(directory, method, sweeps):
    model = dh.HOALS(rank=PAPER_RANKS, method=method, n_iter=sweeps, tol=0)
    warm_up(model)
    reading, tensor = time_call(lambda: dh.read_parquet(directory, context="action"))
    return tensor.nnz, reading, time_call(model.fit, tensor)[0], read_peak_memory() / 2**30


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, nargs="+", default=[1_000, 10_000, 100_000])
    parser.add_argument("--method", default="parallel", choices=["parallel", "direct", "auto"])
    parser.add_argument("--sweeps", type=int, default=20)
    args = parser.parse_args()
    print(describe_hardware("numba"))
    print("The paper took 780 s for 1,000 users, on four workers of 2 cores.")
    table = MarkdownTable("users", "cells", "read (s)", "fit (s)", "total (s)", "peak memory (GiB)")
    for n_users in args.users:
        # A fresh process, so that the peak belongs to this run alone.
        subprocess_pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory() as directory, subprocess_pool:
            make_paper_log(n_users).to_parquet(directory)
            cells, read, fit, peak = subprocess_pool.submit(
                measure_fit, directory, args.method, args.sweeps
            ).result()
        table.add_row(n_users, cells, read, fit, read + fit, peak)


if __name__ == "__main__":
    main()
