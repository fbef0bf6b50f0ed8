"""HOALS against `implicit` and `irspack`: a matrix, the three unfoldings, and the default model.

Every side starts from the same DataFrame and uses all cores. The peers run as their docs advise:
one BLAS thread, float32, three conjugate-gradient steps. Where the objectives are the same, each
side makes the fewest sweeps that bring it within 0.2% of the loss of 10 sweeps of `implicit`.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import math
import time
from functools import cache, partial
from statistics import geometric_mean
from typing import NamedTuple

import pandas as pd

import daskhoals as dh
from benchmarks.als.peers import OBJECTIVE, PEERS, build_flat_matrix, build_unfoldings, compute_loss
from benchmarks.common import MarkdownTable, create_parser, describe_hardware

REAL_LOGS = {
    "MovieLens": "timestamped/ml_latest_small.parquet",
    "Amazon toys": "timestamped/amazon_toys.parquet",
    "e-commerce": "hoals_ecommerce.parquet",
    "Taobao": "taobao.parquet",
    "Online Retail": "shops/online_retail.parquet",
    "Tmall": "shops/tmall.parquet",
    "REES46": "shops/rees46_electronics.parquet",
}
# Users, items, events per user and actions.
GENERATED_LOGS = {
    "small shop": (4_000, 2_000, 40, 3),
    "shop": (25_000, 10_000, 60, 4),
}
REFERENCE_SWEEP_COUNT, LOSS_TOLERANCE = 10, 0.002
MAX_SWEEP_COUNT = 20  # A side that has not reached the loss by then is reported as "never".
MAX_REPEAT_COUNT, REPEAT_SECONDS = 9, 0.7


class Measurement(NamedTuple):
    """The best wall time and CPU time of a fit, and its number of sweeps."""

    seconds: float = math.inf
    cpu_seconds: float = math.inf
    sweep_count: int = 0

    def __str__(self):
        if not self.sweep_count:
            return "never"
        return f"{self.seconds:.3g} ({self.cpu_seconds:.3g}; {self.sweep_count})"


def time_fit(fit, sweep_count):
    """Return one measurement of ``fit()``, and its result."""
    start, cpu_start = time.perf_counter(), time.process_time()
    result = fit()
    durations = time.perf_counter() - start, time.process_time() - cpu_start
    return Measurement(*durations, sweep_count), result


def repeat_fit(fit, first):
    """Return the best times of the measurement ``first`` and, for a short fit, of repeats."""
    runs = [first]
    while len(runs) < MAX_REPEAT_COUNT and sum(run.seconds for run in runs) < REPEAT_SECONDS:
        runs.append(time_fit(fit, first.sweep_count)[0])
    return Measurement(*map(min, zip(*runs)))


@cache
def read_log(name, directory):
    if name in GENERATED_LOGS:
        *sizes, n_actions = GENERATED_LOGS[name]
        return dh.shop_log(*sizes, n_actions=n_actions)[["user", "item", "action"]].compute()
    frame = pd.read_parquet(directory / REAL_LOGS[name])
    frame = frame[frame["split"] == "train"] if "split" in frame else frame
    return frame.filter(["user", "item", "action", "value"])


def fit_hoals(frame, context, **parameters):
    value = "value" if "value" in frame else None
    return dh.HOALS(**parameters).fit(dh.from_dataframe(frame, context=context, value=value))


class MatrixWorkload:
    title = "Implicit ALS on a matrix, to the loss of `implicit`"
    cases = (
        ("MovieLens", 32),
        ("MovieLens", 256),
        ("e-commerce", 64),
        ("Amazon toys", 64),
        ("small shop", 128),
        ("Taobao", 64),
        ("shop", 128),
        ("Tmall", 32),
        ("REES46", 32),
    )

    def fit_daskhoals(self, frame, rank, sweep_count):
        model = fit_hoals(frame, [], rank=rank, n_iter=sweep_count, **OBJECTIVE)
        return list(model.factors_.values())

    def fit_peer(self, peer, frame, rank, sweep_count):
        return peer(build_flat_matrix(frame), rank, sweep_count)

    def build_loss_function(self, frame):
        matrix = build_flat_matrix(frame)
        return lambda factors: compute_loss(matrix, *factors)

    def measure_sides(self, frame, rank):
        """Return the measurements of daskhoals and of each peer, at their fewest sweeps."""
        get_loss = self.build_loss_function(frame)
        sides = {"daskhoals": self.fit_daskhoals}
        sides |= {name: partial(self.fit_peer, peer) for name, peer in PEERS.items()}

        @cache
        def run_side(name, sweep_count):
            fit = partial(sides[name], frame, rank, sweep_count)
            measurement, factors = time_fit(fit, sweep_count)
            return get_loss(factors), fit, measurement

        target = (1 + LOSS_TOLERANCE) * run_side("implicit", REFERENCE_SWEEP_COUNT)[0]

        def measure_side(name):
            sweep_count = 3 if name == "daskhoals" else REFERENCE_SWEEP_COUNT - 1  # A first guess.
            while run_side(name, sweep_count)[0] > target:
                if (sweep_count := sweep_count + 1) > MAX_SWEEP_COUNT:
                    return Measurement()
            while sweep_count > 1 and run_side(name, sweep_count - 1)[0] <= target:
                sweep_count -= 1
            return repeat_fit(*run_side(name, sweep_count)[1:])

        return list(map(measure_side, sides))


class ParallelWorkload(MatrixWorkload):
    title = "Parallel-HOALS with its core, against the three unfoldings alone; ranks (k, k, 2)"
    cases = (("e-commerce", 64), ("small shop", 128))

    def fit_daskhoals(self, frame, rank, sweep_count):
        parameters = {"rank": (rank, rank, 2), "method": "parallel", "n_iter": sweep_count}
        return list(fit_hoals(frame, ["action"], **parameters, **OBJECTIVE).factors_.values())

    def fit_peer(self, peer, frame, rank, sweep_count):
        pairs = zip(build_unfoldings(frame), (rank, rank, 2))
        return [peer(matrix, mode_rank, sweep_count)[0] for matrix, mode_rank in pairs]

    def build_loss_function(self, frame):
        matrices = list(build_unfoldings(frame))
        return lambda factors: sum(map(compute_loss, matrices, factors))


class DefaultWorkload(MatrixWorkload):
    title = "`HOALS(rank)` with its actions, against 15 sweeps on the flattened log"
    cases = (
        ("e-commerce", 32),
        ("small shop", 128),
        ("Online Retail", 64),
        ("Taobao", 64),
        ("shop", 64),
        ("REES46", 32),
    )
    peer_sweep_count = 15

    def measure_sides(self, frame, rank):
        fit = partial(fit_hoals, frame, ["action"], rank=rank)
        first, model = time_fit(fit, 0)
        measurements = [repeat_fit(fit, first._replace(sweep_count=len(model.history_)))]
        for peer in PEERS.values():
            fit = partial(self.fit_peer, peer, frame, rank, self.peer_sweep_count)
            measurements.append(repeat_fit(fit, time_fit(fit, self.peer_sweep_count)[0]))
        return measurements


WORKLOADS = {
    "matrix": MatrixWorkload(),
    "parallel": ParallelWorkload(),
    "default": DefaultWorkload(),
}


def warm_up():
    """Compile or load every kernel that the workloads use."""
    frame = read_log("small shop", None)
    for method in ("auto", "parallel"):
        fit_hoals(frame, ["action"], rank=64, method=method, n_iter=3)
    for peer in PEERS.values():
        peer(build_flat_matrix(frame), 8, 1)


def report_workload(workload, args):
    print(f"\n### {workload.title}\n\nEach side: seconds (CPU seconds; sweeps).")
    table = MarkdownTable("log", "events", "rank", "daskhoals", *PEERS, "speedup", "in CPU time")
    speedups = []
    for name, rank in workload.cases:
        if (name in REAL_LOGS and not args.data) or (args.logs and name not in args.logs):
            continue
        frame = read_log(name, args.data)
        ours, *peers = workload.measure_sides(frame, rank)
        peer = min(peers)
        speedups.append((peer.seconds / ours.seconds, peer.cpu_seconds / ours.cpu_seconds))
        table.add_row(name, len(frame), rank, ours, *peers, *speedups[-1])
    for label, values in zip(("Wall time", "CPU time"), zip(*speedups)):
        print(f"\n{label}: geometric mean {geometric_mean(values):.2f}x", end=" ")
        print(f"over the faster peer, minimum {min(values):.2f}x.")


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--work", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--logs", nargs="+", choices=[*REAL_LOGS, *GENERATED_LOGS], help="default: all"
    )
    args = parser.parse_args()
    print(describe_hardware("numba", *PEERS))
    warm_up()
    for name in args.work:
        report_workload(WORKLOADS[name], args)


if __name__ == "__main__":
    main()
