"""Tables 1 and 2 of Warlop, Lazaric and Mary (2017), rebuilt under the authors' protocol.

Each row has the paper's figure, ours, and popularity's on the same folds. Lower is better.
"""

import math
from pathlib import Path

import optuna
import pandas as pd

import daskhoals as dh
from benchmarks.common import MarkdownTable, create_parser

# Spark's ALS as the authors' code calls it.
AUTHORS = {"alpha": 0.01, "regularization": 0.01, "reg_exponent": 1, "n_iter": 20, "tol": 0}
PARALLEL = {"method": "parallel", "core": "projection", **AUTHORS}
MODELS = {
    "imp Tucker-HOALS": lambda *ranks: dh.HOALS((*ranks, 2), implicit=True, **PARALLEL),
    "Tucker-HOALS": lambda *ranks: dh.HOALS((*ranks, 2), implicit=False, **PARALLEL),
    "imp CP-HOALS": lambda rank: dh.HOALS(rank, "cp", implicit=True, **PARALLEL),
    "CP-HOALS": lambda rank: dh.HOALS(rank, "cp", implicit=False, **PARALLEL),
    "CP-ALS-R": lambda rank: dh.CPD(rank, absent="zero", regularization=0.01, n_iter=20),
    "imp MI-ALS": lambda rank: dh.SliceALS(rank, implicit=True, **AUTHORS),
    "MI-ALS": lambda rank: dh.SliceALS(rank, implicit=False, **AUTHORS),
    "HOSVD v0": lambda *ranks: dh.HOSVD((*ranks, 2), absent="zero"),
    "HOSVD vMean": lambda *ranks: dh.HOSVD((*ranks, 2), absent="mean"),
    "MI-SVD": dh.SliceSVD,
}

# The choice of ``--search 150``.
SEARCHED = {
    "rank": 64,
    "amounts": "raw",
    "alpha": 4.6,
    "regularization": 1.7,
    "shrinkage": 0.15,
    "reg_exponent": 0.75,
    "balance": 0.0,
}


def make_paper_folds(tensor):
    return list(dh.data.user_folds(tensor, n_folds=5, test_size=0.3))


def cross_validate_estimator(estimator, folds):
    return dh.cross_validate(estimator, folds, protocol="paper")


def read_shop(directory):
    tensor = dh.read_parquet(directory / "hoals_ecommerce.parquet", context="action", value="value")
    caps = {"action": {"click": 50, "cart": 20, "buy": 10}}
    return dh.data.scale_values(dh.data.cap_values(dh.data.drop_rare_items(tensor, 5), caps))


def read_listens(directory):
    path = directory / "timestamped" / "twitter_lastfm.parquet"
    tensor = dh.read_parquet(path, context="time.time_of_day", time="time")
    return dh.data.scale_values(dh.data.drop_rare_items(tensor, 5), by="time_of_day")


def tune_hoals(tensor, n_trials):
    """Tune HOALS on folds of those pairs that none of the five test sets holds."""
    tested = pd.concat([test.to_pandas() for _, test in make_paper_folds(tensor)])
    untested = tensor.to_pandas().merge(tested, how="left", indicator="side")
    untested = dh.from_dataframe(
        untested[untested.side == "left_only"], context="action", value="value"
    )
    folds = list(dh.data.user_folds(untested, n_folds=2, test_size=0.2, seed=1))

    def compute_validation_rank(estimator):
        # With ties averaged: the authors' measure would reward a model that collapses.
        return cross_validate_estimator(estimator, folds).by()["rank_averaged"].mean()

    def run_trial(trial):
        trial.suggest_categorical("rank", [8, 16, 32, 64])
        trial.suggest_categorical("amounts", ["raw", "log"])
        scales = {"alpha": (0.3, 300), "regularization": (0.3, 300), "shrinkage": (0.03, 30)}
        for name, bounds in scales.items():
            trial.suggest_float(name, *bounds, log=True)
        for name in "reg_exponent", "balance":
            trial.suggest_float(name, 0, 1, step=0.25)
        return compute_validation_rank(dh.HOALS(**round_settings(trial.params)))

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(run_trial, n_trials)
    best, margin = (
        round_settings(study.best_params),
        compute_validation_rank(dh.MostPopular()) - study.best_value,
    )
    print(f"\nThe search chose {best}, {margin:.2f} below popularity on validation data.")
    return best


def round_settings(settings):
    return {k: float(f"{v:.2g}") if isinstance(v, float) else v for k, v in settings.items()}


def rebuild_table(tensor, published, extra_estimators):
    """The published rows, then ``extra_estimators``, for each context level."""
    folds = make_paper_folds(tensor)
    estimators = {"popularity": dh.MostPopular(), **extra_estimators}
    for model, ranks in zip(published.model, published.ranks):
        estimators[f"{model} {ranks}"] = MODELS[model](*map(int, ranks.split("/")))
    results = {
        name: cross_validate_estimator(estimator, folds) for name, estimator in estimators.items()
    }
    metrics_by_name = {name: result.by() for name, result in results.items()}

    print(f"\n{' x '.join(f'{size:,}' for size in tensor.shape)}, {tensor.nnz:,} cells")
    columns = "paper", "ours", "popularity", "below popularity", "ours, ties averaged"
    table = MarkdownTable(tensor.dims[2], "model and ranks", *columns)
    for level, rows in published.groupby("level", sort=False):
        paper_values = dict(zip(rows.model + " " + rows.ranks, rows.paper))
        paper_values |= dict.fromkeys(["popularity", *extra_estimators], math.nan)
        popular = metrics_by_name["popularity"].loc[level, "rank"]
        for name, paper in paper_values.items():
            measured, averaged = metrics_by_name[name].loc[level]
            numbers = paper, measured, popular, popular - measured, averaged
            table.add_row(level, name, *("" if math.isnan(x) else f"{x:.2f}" for x in numbers))

    table = MarkdownTable("all levels, ties averaged", "below popularity", "95% interval")
    for name in [f"{published.model.iloc[0]} {published.ranks.iloc[0]}", *extra_estimators]:
        gap = results["popularity"].intervals(relative_to=results[name]).loc["rank_averaged"]
        table.add_row(name, f"{gap.value:.2f}", f"{gap.low:.2f} to {gap.high:.2f}")


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--tables", type=int, nargs="+", choices=[1, 2], default=[1, 2])
    parser.add_argument("--search", type=int, metavar="TRIALS", help="tune HOALS again for Table 1")
    args = parser.parse_args()
    if args.data is None:
        parser.error("--data is needed: the directory that holds hoals_ecommerce.parquet")
    published = pd.read_csv(Path(__file__).with_name("paper_figures.csv"), comment="#")
    default = {"HOALS()": dh.HOALS()}
    if 1 in args.tables:
        print("\nTable 1: the authors' shop log")
        shop = read_shop(args.data)
        searched = dh.HOALS(**tune_hoals(shop, args.search) if args.search else SEARCHED)
        rebuild_table(
            shop, published[published.table == 1], default | {"HOALS, searched": searched}
        )
    if 2 in args.tables:
        print("\nTable 2: another listening log than the paper's, so compare only the order")
        rebuild_table(read_listens(args.data), published[published.table == 2], default)


if __name__ == "__main__":
    main()
