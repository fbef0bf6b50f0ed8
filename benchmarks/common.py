"""What the benchmarks share: options, timing and Markdown tables."""

import argparse
import platform
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import dask.system
import psutil


def create_parser(description):
    """A parser with ``--data``, to which a script adds its specific options."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--data",
        type=Path,
        help="directory of the real logs; without it, only generated ones are run",
    )
    return parser


class Timing(NamedTuple):
    """The best wall time, what the warm-up took (mostly compilation), and the last result."""

    seconds: float
    warm_up: float
    result: Any


def measure_time(call, warm_up=None, repeats=3, budget=3.0):
    """Call ``warm_up`` once, then ``call`` up to ``repeats`` times or until ``budget`` seconds."""
    start = time.perf_counter()
    if warm_up is not None:
        warm_up()
    warm_up_seconds, durations = time.perf_counter() - start, []
    while len(durations) < repeats and (not durations or sum(durations) < budget):
        result = None  # Two results at once would double the peak memory.
        start = time.perf_counter()
        result = call()
        durations.append(time.perf_counter() - start)
    return Timing(min(durations), warm_up_seconds, result)


class MarkdownTable:
    """Prints each row immediately, so that an interrupted run still shows its results."""

    def __init__(self, *columns):
        print()
        self.add_row(*columns)
        print("|---" * len(columns) + "|")

    def add_row(self, *values):
        print("|", " | ".join(map(_format_value, values)), "|", flush=True)


def _format_value(value):
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def describe_hardware(*packages):
    """One line that names the machine, and the versions of Python, Dask and ``packages``."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    versions = ", ".join(f"{name} {version(name)}" for name in ("dask", *packages))
    return (
        f"{names[0] if names else platform.machine()}, {dask.system.CPU_COUNT} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB; "
        f"Python {platform.python_version()}, {versions}"
    )
