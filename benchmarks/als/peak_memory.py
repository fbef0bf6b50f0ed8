"""Compare the size check's estimate with the measured peak memory of a local fit. Linux only."""

import ctypes
import gc
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

import daskhoals as dh

HOALS_OPTIONS = {"n_iter": 6, "tol": 0}  # Enough sweeps to include a snapshot.
ESTIMATORS = {
    "HOALS": lambda rank: dh.HOALS(rank, **HOALS_OPTIONS),
    "HOALS direct": lambda rank: dh.HOALS(rank, method="direct", **HOALS_OPTIONS),
    "HOALS parallel": lambda rank: dh.HOALS(rank, method="parallel", **HOALS_OPTIONS),
    "HOALS CP": lambda rank: dh.HOALS(rank, decomposition="cp", **HOALS_OPTIONS),
    "SliceALS": lambda rank: dh.SliceALS(rank // 3, n_iter=2),
    "SliceSVD": lambda rank: dh.SliceSVD(rank // 6),
    "HOSVD": lambda rank: dh.HOSVD(rank // 4),
    "CPD": lambda rank: dh.CPD(rank // 2, n_iter=2),
}
# Users, items, events and rank, chosen so that one term of the estimate dominates each case.
CASES = {
    "many users": (150_000, 500, 200_000, 48),
    "many items": (500, 150_000, 200_000, 48),
    "many cells": (10_000, 2_000, 2_000_000, 8),
}


def make_tensor(user_count, item_count, event_count):
    random = np.random.default_rng(0)
    events = {
        "user": np.arange(event_count) % user_count,
        "item": random.permutation(event_count) % item_count,
        "action": random.integers(0, 3, event_count),
    }
    return dh.from_dataframe(pd.DataFrame(events), context="action")


def read_status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure_fit(estimator, tensor):
    """Return the estimated and the measured growth of the resident set, in bytes."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = read_status_bytes("VmRSS")
    with mock.patch(f"{type(estimator).__module__}.check_memory") as check:
        estimator.fit(tensor)
    return check.call_args.args[0], read_status_bytes("VmHWM") - before


def main():
    print("| estimator | case | estimate (MiB) | peak (MiB) |\n|---|---|---|---|")
    for case, (*shape, rank) in CASES.items():
        tensor = make_tensor(*shape)
        for name, create in ESTIMATORS.items():
            create(8).fit(make_tensor(200, 100, 2000))  # Compiles the kernels.
            estimate, peak = measure_fit(create(rank), tensor)
            print(f"| {name} | {case} | {estimate / 2**20:.0f} | {peak / 2**20:.0f} |", flush=True)


if __name__ == "__main__":
    main()
