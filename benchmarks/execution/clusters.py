"""What the scale benchmarks share: the paper's log, loopback clusters and peak memory (Linux)."""

import logging
import os
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from distributed import Client, LocalCluster, SubprocessCluster

import daskhoals as dh

PAPER_ITEMS, PAPER_RANKS = 25_000, (200, 200, 2)
PAPER_EVENTS = 615  # Per user; they merge into the paper's 530 cells.
GB = 1e9


def make_paper_log(n_users):
    """Lazy, and shaped like the paper's large log."""
    return dh.shop_log(n_users, PAPER_ITEMS, PAPER_EVENTS, n_actions=4).drop(columns="time")


@contextmanager
def start_local_cluster(n_workers):
    """Yield a client of ``n_workers`` worker processes with one thread each."""
    with (
        LocalCluster(
            n_workers=n_workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            silence_logs=logging.ERROR,
            memory_limit=None,
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


@contextmanager
def start_subprocess_cluster(n_workers, memory_limit=None):
    """The scheduler too is a process of its own, and relays data as it does between hosts."""
    with (
        SubprocessCluster(
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            n_workers=n_workers,
            threads_per_worker=1,
            worker_kwargs={"memory_limit": memory_limit},
        ) as cluster,
        Client(cluster) as client,
    ):
        client.wait_for_workers(n_workers)
        yield client


def time_call(call, *args):
    """The call's wall time, and its result."""
    start = time.perf_counter()
    result = call(*args)
    return time.perf_counter() - start, result


class Usage(NamedTuple):
    """Wall time, the CPU seconds of all processes, and the bytes that the workers sent."""

    seconds: float
    user_seconds: float
    system_seconds: float
    sent_bytes: float


def measure_usage(call, client=None):
    """Return the ``Usage`` of ``call``. The scheduler must run in this process."""

    def read_counters(dask_worker=None):  # A closure is pickled by value.
        times = os.times()
        sent_bytes = dask_worker.transfer_outgoing_bytes_total if dask_worker else 0
        return times.user, times.system, sent_bytes

    def sum_counters():
        workers = client.run(read_counters).values() if client else []
        return np.sum([read_counters(), *workers], axis=0)

    before = sum_counters()
    seconds, _ = time_call(call)
    return Usage(seconds, *(sum_counters() - before).tolist())


def warm_up(*models):
    """Load the kernels in every process."""
    tensor = dh.from_dataframe(make_paper_log(100), context="action", npartitions=16)
    for model in models:
        type(model)(**model.get_params() | {"n_iter": 2, "rank": 16}).fit(tensor)


def _create_peak_memory_reader():
    def read_peak_memory():  # Closures are pickled by value, so workers need not import this.
        """This process's highest resident bytes since the last call."""
        status = Path("/proc/self/status").read_text()
        Path("/proc/self/clear_refs").write_text("5")
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])

    return read_peak_memory


read_peak_memory = _create_peak_memory_reader()
