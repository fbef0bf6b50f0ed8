"""Tasks and bytes per sweep, and peak memory, by the number of workers."""

import argparse
import math
from typing import NamedTuple

import numpy as np
from distributed import Client

import daskhoals as dh
from benchmarks.common import MarkdownTable, describe_hardware
from benchmarks.execution.clusters import GB, read_peak_memory, start_local_cluster
from daskhoals.als import partitioning, unfolding
from daskhoals.als.training_loop import SNAPSHOT_INTERVAL_SWEEPS

MB = 1e6
PROJECTED_WORKERS, PROJECTED_CELLS = 100, 10**9


class Cost(NamedTuple):
    """``tasks`` and ``moved`` are a sweep's. ``idle`` and ``peak`` are the fullest worker's."""

    workers: int
    tasks: float
    moved: float
    idle: int
    peak: int


def read_counters(dask_worker):
    return dask_worker.state.executed_count, dask_worker.transfer_outgoing_bytes_total


def measure_sweep_cost(client, tensor, args):
    """Subtract a fit of half as many sweeps, which removes the setup and leaves one snapshot."""
    totals = []
    for n_iter in (SNAPSHOT_INTERVAL_SWEEPS, 2 * SNAPSHOT_INTERVAL_SWEEPS):
        before = np.sum(list(client.run(read_counters).values()), axis=0)
        dh.HOALS(rank=args.rank, method=args.method, n_iter=n_iter, tol=0).fit(tensor)
        totals.append(np.sum(list(client.run(read_counters).values()), axis=0) - before)
    return ((totals[1] - totals[0]) / SNAPSHOT_INTERVAL_SWEEPS).tolist()


def measure_layouts(client, args):
    n_workers = len(client.nthreads())
    small = dh.from_dataframe(dh.shop_log(), context="action", npartitions=n_workers)
    dh.HOALS(rank=8, method=args.method, n_iter=2).fit(small)
    client.run(read_peak_memory)
    idle = max(client.run(read_peak_memory).values())
    log = dh.shop_log(args.users, args.items, args.events).drop(columns="time")
    tensor = dh.from_dataframe(log, context="action", npartitions=sum(client.nthreads().values()))
    costs, default = {}, unfolding.MAX_BROADCAST_BYTES
    # A user factor of a billion cells is too large to copy, so that layout is forced here too.
    for layout, limit in {"partitioned": 0, "broadcast": math.inf}.items():
        unfolding.MAX_BROADCAST_BYTES = limit
        client.run(read_peak_memory)
        tasks, moved = measure_sweep_cost(client, tensor, args)
        costs[layout] = Cost(
            n_workers, tasks, moved, idle, max(client.run(read_peak_memory).values())
        )
    unfolding.MAX_BROADCAST_BYTES = default
    return costs, tensor


def extrapolate_cost(costs, tensor, rank):
    """More users with the same cells each, over the same items."""
    largest, growth = max(costs), PROJECTED_CELLS / tensor.nnz
    snapshot = 4 * rank * tensor.shape[0] / SNAPSHOT_INTERVAL_SWEEPS
    rows = np.minimum(tensor.user_counts, len(tensor.combinations)).sum() * growth
    n_blocks = 4 * rank * rows / partitioning.MAX_BLOCK_BYTES
    rounds = math.ceil(n_blocks / PROJECTED_WORKERS)
    tasks = (
        largest.tasks / largest.workers * PROJECTED_WORKERS * rounds
    )  # At most: fusion merges some.

    moved = (largest.moved - snapshot) / max(largest.workers - 1, 1) * (PROJECTED_WORKERS - 1)
    # A worker's peak is a constant plus its share of what grows with the cells.
    shared, constant = (largest.peak - largest.idle) * largest.workers, largest.idle
    if len(costs) > 1:
        shared, constant = np.polyfit([1 / c.workers for c in costs], [c.peak for c in costs], 1)
    return tasks, moved + snapshot * growth, constant + shared * growth / PROJECTED_WORKERS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scheduler", help="measure this cluster, instead of starting some")
    parser.add_argument("--workers", type=int, nargs="+", default=[4, 8, 16])
    parser.add_argument("--users", type=int, default=100_000)
    parser.add_argument("--items", type=int, default=10_000)
    parser.add_argument("--events", type=float, default=25, help="per user")
    parser.add_argument("--rank", type=int, default=64)
    parser.add_argument("--method", default="auto", choices=["auto", "parallel", "direct"])
    args = parser.parse_args()
    print(describe_hardware("distributed"))
    table = MarkdownTable(
        "user factor", "workers", "tasks a sweep", "MB a sweep", "peak GB a worker"
    )
    partitioned_costs = []
    for n_workers in [None] if args.scheduler else args.workers:
        with Client(args.scheduler) if args.scheduler else start_local_cluster(n_workers) as client:
            costs, tensor = measure_layouts(client, args)
        for layout, cost in costs.items():
            table.add_row(layout, cost.workers, round(cost.tasks), cost.moved / MB, cost.peak / GB)
        partitioned_costs.append(costs["partitioned"])
    tasks, moved, peak = extrapolate_cost(partitioned_costs, tensor, args.rank)
    label = f"PROJECTION, partitioned, {PROJECTED_CELLS:,} cells"
    table.add_row(label, PROJECTED_WORKERS, round(tasks), moved / MB, peak / GB)
    print(f"\nMeasured on {tensor.nnz:,} cells of shape {tensor.shape}, at rank {args.rank}.")


if __name__ == "__main__":
    main()
