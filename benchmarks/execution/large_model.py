"""A user factor larger than any worker: the default method on workers with a memory limit."""

import argparse
import os
import sys
import tempfile

import daskhoals as dh
from benchmarks.common import MarkdownTable, describe_hardware
from benchmarks.execution.clusters import GB, read_peak_memory, start_subprocess_cluster, time_call


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=5_500_000)
    parser.add_argument("--items", type=int, default=25_000)
    parser.add_argument("--events", type=float, default=8, help="per user")
    parser.add_argument("--rank", type=int, default=128)
    parser.add_argument("--sweeps", type=int, default=dh.HOALS().n_iter)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--memory", default="2.5GB", help="per worker")
    parser.add_argument("--recommend", action="store_true", help="also the top 10 for every user")
    args = parser.parse_args()
    print(describe_hardware("distributed"))
    with (
        start_subprocess_cluster(args.workers, args.memory) as client,
        tempfile.TemporaryDirectory() as directory,
    ):
        processes = client.run(os.getpid)
        dh.shop_log(args.users, args.items, args.events).drop(columns="time").to_parquet(directory)
        table = MarkdownTable(
            "step", "seconds", "largest worker (GB)", "scheduler (GB)", "client (GB)"
        )

        def run_step(name, call):
            (
                client.run(read_peak_memory),
                client.run_on_scheduler(read_peak_memory),
                read_peak_memory(),
            )
            elapsed, result = time_call(call)
            workers = max(client.run(read_peak_memory).values())
            peaks = workers, client.run_on_scheduler(read_peak_memory), read_peak_memory()
            table.add_row(name, elapsed, *(peak / GB for peak in peaks))
            return result

        tensor = run_step("read", lambda: dh.read_parquet(directory, context="action"))
        model = run_step("fit", lambda: dh.HOALS(rank=args.rank, n_iter=args.sweeps).fit(tensor))
        if args.recommend:
            run_step("recommend_all", lambda: len(model.recommend_all(n=10)))
        restarts = len(processes.items() - client.run(os.getpid).items())
    print(
        f"\n{tensor.shape[0]:,} users, {tensor.nnz:,} cells, {len(model.history_)} sweeps, a user "
        f"factor of {model.factors_['user'].nbytes / GB:.2f} GB; "
        f"{args.workers} workers of {args.memory}, {restarts} restarts"
    )
    sys.exit(restarts)


if __name__ == "__main__":
    main()
