"""Cross-validation and statistical comparison of label rankers."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.stats import friedmanchisquare, studentized_range
from sklearn.base import clone
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from daskhoals.errors import InputError
from daskhoals.meta.rankers import (
    AverageRanker,
    KNeighborsRanker,
    LabelRanker,
    NaiveBayesRanker,
    RankingTree,
    kendall_tau,
    to_ranks,
)

RANKERS: dict[str, LabelRanker] = {
    "average": AverageRanker(),
    "kNN": KNeighborsRanker(),
    "naive Bayes": NaiveBayesRanker(),
    "tree": RankingTree(),
}


class CrossValidationResult(NamedTuple):
    """Cross-validation results, with one column per ranker.

    Attributes
    ----------
    tau : DataFrame
        For each fold, the mean tau between the predicted and the true rankings.
    impact : DataFrame
        For each t from 1, the mean of the best score among the first t predicted algorithms.
    """

    tau: pd.DataFrame
    impact: pd.DataFrame


class RankComparison(NamedTuple):
    """Mean ranks (1 is best), Friedman's p-value, and Nemenyi's critical difference at 5%."""

    mean_ranks: pd.Series
    p_value: float
    critical: float


def assign_group_folds(groups: ArrayLike, n_folds: int = 10, seed: int = 0) -> np.ndarray:
    """Return each sample's fold. The `groups` are shuffled and assigned round-robin."""
    names, codes = np.unique(np.asarray(groups), return_inverse=True)
    if len(names) < 2:
        raise InputError(
            f"Validation holds out whole families, and there is only {names.tolist()}. "
            "Add data of another family."
        )
    return (np.argsort(np.random.default_rng(seed).permutation(len(names))) % n_folds)[codes]


def cross_validate_rankers(
    features: ArrayLike,
    scores: ArrayLike,
    folds: np.ndarray,
    rankers: Mapping[str, LabelRanker] = RANKERS,
) -> CrossValidationResult:
    """Cross-validate `rankers` on (n_samples, n_algorithms) `scores`, where higher is better."""
    features, scores = np.asarray(features), np.asarray(scores)
    ranks, tau, impact = to_ranks(scores), {}, {}
    for name, ranker in rankers.items():
        predicted = cross_val_predict(clone(ranker), features, ranks, cv=PredefinedSplit(folds))
        tau[name] = pd.Series(kendall_tau(predicted, ranks)).groupby(folds).mean()
        ordered_scores = np.take_along_axis(
            scores, np.argsort(predicted, axis=1, kind="stable"), axis=1
        )
        impact[name] = np.maximum.accumulate(ordered_scores, axis=1).mean(axis=0)
    return CrossValidationResult(
        pd.DataFrame(tau), pd.DataFrame(impact, np.arange(scores.shape[1]) + 1)
    )


def compare_rankers(tau: pd.DataFrame) -> RankComparison:
    """Compare the columns of `tau` by Friedman's and Nemenyi's tests, as in Demšar (2006)."""
    n_blocks, n_rankers = tau.shape
    ranks = pd.DataFrame(to_ranks(tau), columns=tau.columns)
    all_tied = not np.ptp(ranks.to_numpy())
    p_value = 1.0 if all_tied else friedmanchisquare(*ranks.to_numpy().T).pvalue
    critical_value = studentized_range.ppf(0.95, n_rankers, np.inf) / np.sqrt(2)
    critical = critical_value * np.sqrt(n_rankers * (n_rankers + 1) / (6 * n_blocks))
    return RankComparison(ranks.mean(), float(p_value), float(critical))


def compute_feature_importance(
    features: pd.DataFrame, targets: Sequence[ArrayLike]
) -> pd.DataFrame:
    """Fit a ranking tree to each of `targets`, and total the splits by feature.

    The columns ``splits`` and ``share`` sum the trees' ``split_counts_`` and ``split_shares_``.
    """
    trees = [RankingTree().fit(features, to_ranks(scores)) for scores in targets]
    columns = {
        "share": sum(tree.split_shares_ for tree in trees),
        "splits": sum(tree.split_counts_ for tree in trees),
    }
    return pd.DataFrame(columns, features.columns).sort_values(
        "share", ascending=False, kind="stable"
    )
