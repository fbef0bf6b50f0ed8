"""Fit time, CPU seconds and traffic by the number of workers, as in the HOALS paper's Figure 2."""

import argparse
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import dask

import daskhoals as dh
from benchmarks.common import MarkdownTable, describe_hardware
from benchmarks.execution.clusters import (
    GB,
    PAPER_RANKS,
    make_paper_log,
    measure_usage,
    start_local_cluster,
    warm_up,
)

METHODS = ["parallel", "direct"]


def measure_fits(args):
    """``Usage`` by (method, users, workers); no workers stands for threads."""
    usages, cells = {}, {}
    for n_workers in [None, *args.workers]:
        with ExitStack() as stack:
            client = None
            if n_workers:
                client = stack.enter_context(start_local_cluster(n_workers))
            else:
                stack.enter_context(dask.config.set(num_workers=max(args.workers)))
            models = [
                dh.HOALS(rank=PAPER_RANKS, method=method, n_iter=args.sweeps, tol=0)
                for method in args.methods
            ]
            warm_up(*models)
            for n_users in args.users:
                tensor = dh.from_dataframe(make_paper_log(n_users), context="action")
                cells[n_users] = tensor.nnz
                for model in models:
                    fit = partial(model.fit, tensor)
                    usages[model.method, n_users, n_workers] = min(
                        measure_usage(fit, client) for _ in range(args.repeats)
                    )
    return usages, cells


def print_usages(usages):
    table = MarkdownTable(
        "method", "users", "workers", "seconds", "user CPU (s)", "system CPU (s)", "GB sent"
    )
    for (method, n_users, n_workers), (*durations, sent_bytes) in usages.items():
        table.add_row(method, n_users, n_workers or "threads", *durations, sent_bytes / GB)


def plot_fit_times(times, cells, args):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(
        1, len(args.methods), figsize=(9, 3.6), sharey=True, squeeze=False, layout="constrained"
    )
    for ax, method in zip(axes[0], args.methods):
        for n_users in args.users[::-1]:
            label = f"{n_users:,} users, {cells[n_users] / 1e6:.1f}M cells"
            durations = [times[method, n_users, n] for n in args.workers]
            (line,) = ax.plot(args.workers, durations, "o-", label=label)
            ax.plot(max(args.workers), times[method, n_users, None], "x", color=line.get_color())
        ax.set(title=f"{method.title()}-HOALS", xlabel="workers of one thread", xticks=args.workers)
        ax.set(yscale="log")
        ax.yaxis.set_major_formatter("{x:g}")
        ax.yaxis.set_major_locator(plt.LogLocator(subs=(1, 2, 5)))
        ax.yaxis.set_minor_formatter(plt.NullFormatter())
        ax.grid(alpha=0.3)
    axes[0, 0].set_ylabel(f"seconds for {args.sweeps} sweeps")
    axes[0, 0].plot([], [], "kx", label=f"{max(args.workers)} threads, no cluster")
    figure.legend(
        *axes[0, 0].get_legend_handles_labels(), loc="outside right center", frameon=False
    )
    figure.savefig(args.plot, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, nargs="+", default=[1000, 2000, 3000, 19_000])
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=[*METHODS, "auto"])
    parser.add_argument("--sweeps", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=1, help="the best time counts")
    parser.add_argument("--plot", type=Path, help="an image to write")
    args = parser.parse_args()
    print(describe_hardware("distributed"))
    usages, cells = measure_fits(args)
    print_usages(usages)
    times = {key: usage.seconds for key, usage in usages.items()}
    min_workers, max_workers = min(args.workers), max(args.workers)
    counts = [f"{n} worker{'s' * (n > 1)} (s)" for n in args.workers]
    table = MarkdownTable(
        "method", "users", "cells", *counts, f"{max_workers} threads (s)", "speedup", "over threads"
    )
    for method in args.methods:
        for n_users in args.users:
            durations = {n: times[method, n_users, n] for n in [*args.workers, None]}
            ratios = (
                durations[min_workers] / durations[max_workers],
                durations[max_workers] / durations[None],
            )
            table.add_row(method, n_users, cells[n_users], *durations.values(), *ratios)
    if args.plot:
        plot_fit_times(times, cells, args)


if __name__ == "__main__":
    main()
