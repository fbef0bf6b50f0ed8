"""The meta level of the study, which turns its measurements into tables."""

from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd

from daskhoals.meta.rankers import KNeighborsRanker, kendall_tau, to_ranks
from daskhoals.meta.study import METRICS
from daskhoals.meta.validation import (
    RANKERS,
    assign_group_folds,
    compare_rankers,
    compute_feature_importance,
    cross_validate_rankers,
)

TENSOR_KEY = ["source", "family", "bins"]
KNN_RANKERS = {f"k={k}": KNeighborsRanker(k) for k in range(1, 11)}
N_IMPORTANT = 24  # The number of metafeatures reported, whose labels fit on one figure.


class StudyResults(NamedTuple):
    """The study's tables. The "held out" unit is a family, a source or, as in the paper, a tensor.

    Attributes
    ----------
    scores : DataFrame
        A row per tensor, and a column per (metric, algorithm).
    tau : DataFrame
        A row per (held out, metric, fold), and a column per ranker.
    impact : DataFrame
        A row per (held out, metric, number of algorithms tried), and a column per ranker.
    importance : DataFrame
        A row per metafeature, as returned by `compute_feature_importance`.
    """

    scores: pd.DataFrame
    tau: pd.DataFrame
    impact: pd.DataFrame
    importance: pd.DataFrame

    def compute_mean_tau(self) -> pd.DataFrame:
        """Return `tau` averaged over the folds."""
        return self.tau.groupby(level=["held out", "metric"], sort=False).mean()


def analyze_results(features: pd.DataFrame, fits: pd.DataFrame, seed: int = 0) -> StudyResults:
    """Cross-validate the rankers.

    `features` has a row per tensor and `fits` a row per fit. Both have the `TENSOR_KEY` columns.
    """
    indexed_features = features.set_index(TENSOR_KEY).sort_index()
    means = fits.pivot_table(list(METRICS), TENSOR_KEY, "algorithm", sort=False)
    scores = means.loc[indexed_features.index]
    groups = {
        "family": indexed_features.index.get_level_values("family"),
        "source": indexed_features.index.get_level_values("source"),
        "tensor": np.arange(len(indexed_features)),
    }
    validations = {
        (held_out, metric): cross_validate_rankers(
            indexed_features,
            scores[metric],
            assign_group_folds(group_labels, seed=seed),
            RANKERS | KNN_RANKERS,
        )
        for held_out, group_labels in groups.items()
        for metric in METRICS
    }
    levels = ["held out", "metric"]
    return StudyResults(
        scores,
        pd.concat(
            {key: result.tau for key, result in validations.items()}, names=[*levels, "fold"]
        ),
        pd.concat(
            {key: result.impact for key, result in validations.items()}, names=[*levels, "tried"]
        ),
        compute_feature_importance(indexed_features, [scores[metric] for metric in METRICS]),
    )


def compute_stability(fits: pd.DataFrame) -> pd.DataFrame:
    """Measure how well the folds of each tensor agree on the order of the algorithms.

    The result has a row per (tensor, metric), and none for a tensor with one fold. ``two folds`` is
    the mean tau over all pairs of folds. ``two halves`` is the tau between the mean scores of the
    even and of the odd folds, and ``same winner`` is whether those have the same best algorithm.
    """
    rows = []
    for key, tensor_fits in fits.groupby(TENSOR_KEY):
        for metric in METRICS if tensor_fits["fold"].nunique() > 1 else ():
            scores = tensor_fits.pivot_table(metric, "fold", "algorithm").to_numpy()
            first, second = zip(*combinations(to_ranks(scores), 2))
            even, odd = to_ranks([scores[::2].mean(axis=0), scores[1::2].mean(axis=0)])
            taus = kendall_tau(first, second).mean(), float(kendall_tau(even, odd))
            rows.append((*key, metric, *taus, even.argmin() == odd.argmin()))
    columns = [*TENSOR_KEY, "metric", "two folds", "two halves", "same winner"]
    return pd.DataFrame(rows, columns=columns).set_index([*TENSOR_KEY, "metric"])


def format_report(results: StudyResults, fits: pd.DataFrame) -> str:
    """Return the study's report in Markdown."""
    rankers, mean_tau = list(RANKERS), results.compute_mean_tau()
    feature_importance = results.importance.rename_axis("metafeature")
    kinds = feature_importance.index.str.split(".").str[0]
    sections = {
        "Base level: means over the fits, with mean ranks in parentheses": _tabulate_algorithms(
            results.scores, fits
        ),
        "Stability of the algorithms' order: Kendall's tau between folds": _tabulate_stability(
            compute_stability(fits)
        ),
        "Kendall's tau (holding out tensors is the paper's protocol)": mean_tau[rankers],
        "Kendall's tau of kNN": mean_tau[list(KNN_RANKERS)],
        "Mean ranks over folds and metrics, 1 being best": _tabulate_significance(
            results.tau[rankers]
        ),
        "Base-level impact: the best score among those tried": results.impact[rankers],
        "Most used metafeatures": feature_importance.head(N_IMPORTANT),
        "Splits by group": feature_importance.groupby(kinds.rename("group")).sum(),
    }
    return "\n".join(
        f"## {title}\n\n{format_markdown_table(table)}\n" for title, table in sections.items()
    )


def _tabulate_algorithms(scores: pd.DataFrame, fits: pd.DataFrame) -> pd.DataFrame:
    """Tabulate each algorithm's mean score, mean rank, cost and convergence."""
    table = pd.DataFrame(index=scores[METRICS[0]].columns)
    for metric in METRICS:
        means, ranks = scores[metric].mean(), to_ranks(scores[metric]).mean(axis=0)
        table[metric] = [f"{mean:.4f} ({rank:.1f})" for mean, rank in zip(means, ranks)]
    # A failed fit has none of these columns, and the popularity baseline has only the first.
    statistics = fits.reindex(columns=["cpu_seconds", "iterations", "converged"]).astype(float)
    failures = fits["failure"].notna().groupby(fits["algorithm"]).sum()
    return table.join(statistics.groupby(fits["algorithm"]).mean()).assign(failures=failures)


def _tabulate_stability(stability: pd.DataFrame) -> pd.DataFrame:
    """Average `stability` by metric, over all tensors and over those of each source."""
    overall = pd.concat({"all": stability.groupby("metric", sort=False).mean()}, names=["source"])
    return pd.concat([overall, stability.groupby(["source", "metric"], sort=False).mean()])


def _tabulate_significance(tau: pd.DataFrame) -> pd.DataFrame:
    """Tabulate the Friedman and Nemenyi tests for each held-out unit."""
    rows = {}
    for held_out, blocks in tau.groupby(level="held out", sort=False):
        ranks, p_value, critical = compare_rankers(blocks)
        rows[held_out] = {**ranks, "critical difference": critical, "Friedman's p": p_value}
    return pd.DataFrame(rows).T.rename_axis("held out")


def format_markdown_table(table: pd.DataFrame) -> str:
    """Format `table`, including its index, as a Markdown table."""
    table = table.reset_index()
    rows = [table.columns, ["---"] * table.shape[1], *table.itertuples(index=False)]
    cells = [
        [f"{value:.3g}" if isinstance(value, float) else str(value) for value in row]
        for row in rows
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)
