"""Run the study of Cunha, Soares and de Carvalho (2017) on a directory of timestamped ratings.

The fits run on Dask and their results are cached, so the same command resumes an interrupted run.
"""

import argparse
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from daskhoals.errors import InputError
from daskhoals.meta.report import StudyResults, analyze_results, compute_stability, format_report
from daskhoals.meta.result_cache import ResultCache
from daskhoals.meta.study import (
    ALGORITHMS,
    N_FOLDS,
    READERS,
    RatingFile,
    StudySettings,
    find_sources,
    measure_sources,
)
from daskhoals.validation import check_number

COLUMNS = {"user": "user", "item": "item", "rating": "value", "time": "time"}


def make_parser() -> argparse.ArgumentParser:
    """Return the command-line parser, with the defaults of `StudySettings`."""
    parser = argparse.ArgumentParser(
        "python -m daskhoals.meta",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add_argument = parser.add_argument
    add_argument("directory", type=Path, help="a directory with one Parquet or CSV file per source")
    add_argument("--out", type=Path, default=Path("study"), help="the output directory")
    for role, column in COLUMNS.items():
        add_argument(f"--{role}", default=column, metavar="COLUMN", help=f"the {role} column")
    add_argument(
        "--family",
        action="append",
        default=[],
        metavar="PATTERN=FAMILY",
        help="assign files to a family, instead of by their name up to the first underscore",
    )
    add_argument("--max-sources", type=int, help="use only this many sources, the smallest first")
    add_argument("--scheduler", metavar="ADDRESS", help="a Dask cluster to use instead of threads")
    add_argument(
        "--bins", type=int, nargs="+", help="the numbers of time bins; each gives one tensor"
    )
    add_argument("--algorithms", nargs="+", choices=ALGORITHMS, help="the algorithms to rank")
    add_argument("--rank", type=int, help="the rank of the CP decompositions")
    add_argument(
        "--folds", type=int, choices=range(1, N_FOLDS + 1), help="the number of folds to run"
    )
    add_argument("--test-cells", type=int, help="run more folds until this many cells are tested")
    add_argument("--tol", type=float, help="the relative loss reduction at which a solver stops")
    add_argument("--effort", type=float, help="the multiple of each solver's default n_iter")
    add_argument("--seed", type=int, help="the random seed of the folds, samples and solvers")
    parser.set_defaults(**StudySettings()._asdict())
    return parser


def read_settings(options: argparse.Namespace) -> StudySettings:
    """Validate the parsed `options` and convert them to settings."""
    for n_bins in options.bins:
        check_number("--bins", n_bins, minimum=1)
    check_number("--rank", options.rank, minimum=1)
    check_number("--tol", options.tol)
    check_number("--effort", options.effort, minimum=1e-6)
    check_number("--seed", options.seed)
    algorithms = [name for name in ALGORITHMS if name in options.algorithms]
    if len(algorithms) < 2:
        raise InputError("A ranking needs two algorithms. Name more in --algorithms.")
    settings = StudySettings(*(getattr(options, name) for name in StudySettings._fields))
    return settings._replace(bins=sorted(set(options.bins)), algorithms=algorithms)


def read_sources(options: argparse.Namespace) -> list[RatingFile]:
    """Find and check the rating files, and return them in ascending order of cell count."""
    families = dict(rule.partition("=")[::2] for rule in options.family)
    if not all(families.values()):
        raise InputError("Write --family as PATTERN=FAMILY, for instance 'ml_*=movielens'.")
    columns = {role: getattr(options, role) for role in COLUMNS}
    sources = find_sources(options.directory, columns, families)
    # Reading every file here also makes an invalid one raise before hours of fitting.
    sources.sort(key=lambda source: source.read_tensor(max(options.bins)).nnz)
    if options.max_sources is not None:
        check_number("--max-sources", options.max_sources, minimum=2)
        sources = sources[: options.max_sources]
    if len(family_names := sorted({source.family for source in sources})) < 2:
        raise InputError(
            f"The study holds out whole families, so it needs two, and the {len(sources)} sources "
            f"used from {options.directory} have {family_names}. Add files ({', '.join(READERS)}), "
            "or change --family or --max-sources."
        )
    return sources


def connect_scheduler(address: str | None) -> AbstractContextManager:
    """Return a client of the cluster at `address` or, without one, an empty context manager."""
    if address is None:
        return nullcontext()
    from distributed import Client

    return Client(address)


def run_study(
    sources: Sequence[RatingFile], settings: StudySettings, output_directory: Path
) -> None:
    """Measure all `sources`, and write the tables, the report and the figures."""
    output_directory.mkdir(parents=True, exist_ok=True)
    cache = ResultCache(output_directory / "journal.sqlite")
    features, fits = measure_sources(sources, settings, cache)
    features.to_csv(output_directory / "metafeatures.csv", index=False)
    fits.to_csv(output_directory / "fits.csv", index=False)
    compute_stability(fits).to_csv(output_directory / "stability.csv")

    results = analyze_results(features, fits, settings.seed)
    report = f"{len(features)} tensors, {settings}\n\n{format_report(results, fits)}"
    (output_directory / "report.md").write_text(report)
    print(report)
    save_figures(results, output_directory)


def save_figures(results: StudyResults, output_directory: Path) -> None:
    """Save the figures as PNG files, if the plotting dependencies are installed."""
    try:
        from daskhoals.meta.plots import create_figures
    except ImportError:
        print("For the figures, install daskhoals[plot] and run this again.", file=sys.stderr)
        return
    for name, figure in create_figures(results).items():
        figure.savefig(output_directory / f"{name}.png", dpi=90)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the study. Exit with status 2 on invalid input."""
    parser = make_parser()
    options = parser.parse_args(arguments)
    try:
        settings, sources = read_settings(options), read_sources(options)
        with connect_scheduler(options.scheduler):
            run_study(sources, settings, options.out)
    except (InputError, OSError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
