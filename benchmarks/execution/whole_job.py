"""The cost of a job whose model stays on the cluster: CPU, traffic and the client's memory.

The job reads a log with actions and times, fits with ``output_directory``, and writes every user's
list. Each run has a new client process, and the scheduler and each worker have their own (Linux).
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import dask
import numpy as np
import pandas as pd

import daskhoals as dh
from benchmarks.common import MarkdownTable, describe_hardware
from benchmarks.execution.clusters import GB, read_peak_memory, start_subprocess_cluster

JOB_STEPS = "read", "fit", "recommend_all"
PROJECTED_WORKER_COUNT = 100
TEST_USER_COUNT, UPDATE_EVENT_COUNT, REQUEST_COUNT = 50_000, 1000, 200


class Cost(NamedTuple):
    """CPU seconds by process, the part of them in the kernel, and bytes."""

    seconds: float
    client_cpu: float
    scheduler_cpu: float
    worker_cpu: float
    system_cpu: float
    sent_bytes: float
    client_peak_bytes: float

    @property
    def total_cpu(self):
        return self.client_cpu + self.scheduler_cpu + self.worker_cpu


def measure_cost(call, client):
    """Return the ``Cost`` of ``call``, and its result."""

    def read_counters(dask_worker=None):  # A closure is pickled by value.
        times = os.times()
        sent_bytes = getattr(dask_worker, "transfer_outgoing_bytes_total", 0)
        return times.user + times.system, times.system, sent_bytes

    def read_all_counters():
        counters = np.zeros((3, 3))
        counters[0] = read_counters()
        if client:
            counters[1] = client.run_on_scheduler(read_counters)
            counters[2] = np.sum(list(client.run(read_counters).values()), axis=0)
        return counters

    before, _, start = read_all_counters(), read_peak_memory(), time.perf_counter()
    result = call()
    seconds, counters = time.perf_counter() - start, read_all_counters() - before
    totals = counters[:, 1:].sum(axis=0).tolist()
    return Cost(seconds, *counters[:, 0].tolist(), *totals, read_peak_memory()), result


def run_steps(args, log_path, user_count, client):
    """Return the cost of each step."""
    costs = {}

    def run_step(name, call):
        costs[name], result = measure_cost(call, client)
        return result

    with tempfile.TemporaryDirectory(dir=args.directory) as root:
        directory = None if args.in_memory else Path(root, "model")
        model = dh.HOALS(rank=args.rank) if args.estimator == "HOALS" else dh.ItemKNN()
        tensor = run_step("read", lambda: dh.read_parquet(log_path, context="action", time="time"))
        run_step("fit", lambda: model.fit(tensor, output_directory=directory))
        tensor = None
        run_step("recommend_all", lambda: model.recommend_all().to_parquet(Path(root, "lists")))
        if not args.all_calls or args.in_memory:
            return costs
        events = dh.shop_log(min(TEST_USER_COUNT, user_count), args.items, 2, seed=1).compute()
        events["user"] *= max(user_count // TEST_USER_COUNT, 1)
        events["time"] = model.summary()["latest_event_time"].tz_localize(None) + pd.Timedelta("1h")
        users = events["user"].sample(REQUEST_COUNT, random_state=0).tolist()
        run_step("evaluate", lambda: dh.evaluate(model, events))
        run_step(
            "likeliest_users", lambda: model.likeliest_users(model.recommend(users[0])["item"])
        )
        run_step("update", lambda: model.update(events.sample(UPDATE_EVENT_COUNT, random_state=0)))
        run_step("save", lambda: model.save(directory))
        run_step("forget", lambda: model.forget(users[:3]))
        model = None
        model = run_step("load", lambda: dh.load(directory))
        run_step(f"{REQUEST_COUNT} requests", lambda: [model.recommend(user) for user in users])
    return costs


def run_job(args, log_paths, user_count, worker_count):
    """Run a small job, which loads the kernels in every process, and then the measured one."""
    with ExitStack() as stack:
        client = None
        if worker_count:
            client = stack.enter_context(start_subprocess_cluster(worker_count))
        else:
            stack.enter_context(dask.config.set(num_workers=max(args.workers) or None))
        run_steps(args, log_paths["warm-up"], args.warm_up_users, client)
        return run_steps(args, log_paths[user_count], user_count, client)


def write_log(path, user_count, args):
    partition_count = max(2 * max(args.workers), round(user_count * args.events / 1e6), 1)
    dh.shop_log(user_count, args.items, args.events, npartitions=partition_count).to_parquet(path)
    return path


def sum_job_steps(costs):
    steps = np.array([costs[step] for step in JOB_STEPS])
    return Cost(*steps[:, :-1].sum(axis=0).tolist(), float(steps[:, -1].max()))


def print_summary(jobs, args):
    table = MarkdownTable(
        "users", "workers", "CPU (s)", "over threads", "client and scheduler (%)", "GB sent"
    )
    for (user_count, worker_count), cost in jobs.items():
        threads = jobs.get((user_count, 0))
        ratio = cost.total_cpu / threads.total_cpu if threads else ""
        share = 100 * (1 - cost.worker_cpu / cost.total_cpu) if worker_count else ""
        row = cost.total_cpu, ratio, share, cost.sent_bytes / GB
        table.add_row(user_count, worker_count or "threads", *row)
    worker_counts, largest = [count for count in args.workers if count], max(args.users)
    if len(worker_counts) > 1:
        costs = np.array([jobs[largest, count] for count in worker_counts])
        slopes, constants = np.polyfit(worker_counts, costs, 1)
        cost = Cost(*(constants + slopes.clip(0) * PROJECTED_WORKER_COUNT).tolist())
        row = cost.total_cpu, "", 100 * (1 - cost.worker_cpu / cost.total_cpu), cost.sent_bytes / GB
        table.add_row(largest, f"{PROJECTED_WORKER_COUNT} (linear PROJECTION)", *row)
    for worker_count in worker_counts if len(args.users) > 1 else []:
        peaks = [jobs[user_count, worker_count].client_peak_bytes for user_count in args.users]
        growth = np.polyfit(args.users, peaks, 1)[0]
        print(f"\nOn {worker_count} workers, the job's client grows by {growth:.0f} bytes a user.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, nargs="+", default=[1_000_000])
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 4], help="0 means threads")
    parser.add_argument("--items", type=int, default=20_000)
    parser.add_argument("--events", type=float, default=10, help="per user")
    parser.add_argument("--rank", type=int, default=64)
    parser.add_argument("--estimator", default="HOALS", choices=["HOALS", "ItemKNN"])
    parser.add_argument("--warm-up-users", type=int, default=30_000)
    parser.add_argument("--directory", type=Path, help="for the log, the model and the lists")
    parser.add_argument("--in-memory", action="store_true", help="fit without output_directory")
    parser.add_argument("--all-calls", action="store_true", help="also evaluate, change and serve")
    parser.add_argument("--client-memory", type=float, help="GB; a higher peak fails the run")
    args = parser.parse_args()
    print(describe_hardware("distributed"))
    table = MarkdownTable(
        *("users", "workers", "step", "seconds", "client CPU (s)", "scheduler CPU (s)"),
        *("worker CPU (s)", "in the kernel (s)", "GB sent", "client's peak (GB)"),
    )
    jobs, peak, context = {}, 0.0, multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory(dir=args.directory) as root:
        sizes = {"warm-up": args.warm_up_users} | {count: count for count in args.users}
        paths = {name: write_log(Path(root, str(name)), size, args) for name, size in sizes.items()}
        for key in ((users, workers) for users in args.users for workers in args.workers):
            with ProcessPoolExecutor(1, context) as pool:
                costs = pool.submit(run_job, args, paths, *key).result()
            for step, (*durations, sent_bytes, peak_bytes) in costs.items():
                row = *durations, sent_bytes / GB, peak_bytes / GB
                table.add_row(key[0], key[1] or "threads", step, *row)
                peak = max(peak, peak_bytes / GB if key[1] else 0)
            jobs[key] = sum_job_steps(costs)
    print_summary(jobs, args)
    if args.client_memory and peak > args.client_memory:
        sys.exit(f"The client's peak of {peak:.2f} GB exceeds {args.client_memory} GB.")


if __name__ == "__main__":
    main()
