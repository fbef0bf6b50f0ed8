"""The metrics of a candidate on the validation folds, and the test of a gain."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from daskhoals.automl.folds import ValidationFold
from daskhoals.estimators.base import Recommender
from daskhoals.evaluation.rank_kernels import (
    CUTOFF_METRICS,
    RankPositions,
    compute_cutoff_metrics,
    find_ranks_in_lists,
)
from daskhoals.execution.deadline import check_deadline
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.prediction import predict_pairs
from daskhoals.model.user_data import UserData
from daskhoals.serving.retrieval import Ranker

# The leaderboard reports the usual list length. The score also includes the NDCG of longer lists,
# which has less variance on few queries.
REPORTED_CUTOFF, SELECTION_CUTOFF = 10, 50
# A result replaces another only if its gain exceeds both this fraction of the score and this many
# standard errors. Otherwise the search would select noise on small logs.
MIN_RELATIVE_GAIN, MIN_STANDARD_ERRORS = 0.002, 1.65


class Metrics(NamedTuple):
    """The means by name, and each query's term of the mean ``"score"``, where higher is better."""

    means: dict[str, float]
    query_scores: np.ndarray

    @classmethod
    def from_values(cls, values: Sequence[np.ndarray], is_implicit: bool) -> Metrics:
        """Average the results of `score_queries` for several folds. Without any, they are NaN."""
        names = ("score", "hit_rate", "ndcg") if is_implicit else ("score", "rmse", "mae")
        if not values:
            return cls(dict.fromkeys(names, np.nan), np.zeros(0))
        rows = np.concatenate(values)
        if is_implicit:
            return cls(dict(zip(names, rows.mean(axis=0).tolist())), rows[:, 0])
        rmse = float(np.sqrt(np.mean(rows**2)))
        means = dict(zip(names, (-rmse, rmse, float(np.abs(rows).mean()))))
        # The first-order expansion of the square root turns squared errors into terms of the RMSE.
        return cls(means, -(rows**2 + rmse**2) / max(2 * rmse, 1e-12))


class TrialResult(NamedTuple):
    """An unfitted estimator, its metrics, and the duration of its fits on the folds."""

    name: str
    estimator: Recommender
    metrics: Metrics
    seconds: float = np.nan
    is_blended: bool = False
    has_network: bool = False

    @property
    def score(self) -> float:
        return self.metrics.means["score"]

    def is_better_than(self, other: TrialResult) -> bool:
        """Whether the gain over `other` is significant, by a paired test over the queries."""
        scores, other_scores = self.metrics.query_scores, other.metrics.query_scores
        if scores.shape != other_scores.shape:  # One of them has skipped folds.
            return False
        is_large = self.score - other.score > MIN_RELATIVE_GAIN * abs(other.score)
        return is_large and is_significant(scores - other_scores)

    def describe_model(self) -> str:
        """Name the model for a message."""
        name = f"{self.name} with a blend" if self.is_blended else self.name
        return name if np.isnan(self.score) else f"{name} (validation score {self.score:.3g})"


def is_significant(gains: np.ndarray, standard_errors: float = MIN_STANDARD_ERRORS) -> bool:
    """Return whether the mean of `gains` exceeds that many `standard_errors`."""
    return bool(gains.mean() > standard_errors * gains.std() / np.sqrt(len(gains)))


def get_query_users(model: FittedModel, fold: ValidationFold) -> UserData:
    """Return the user of each query, with cells even if `model` keeps no history."""
    users = model.take_users(fold.users)
    return users if model.keeps_history else users._replace(cells=fold.history)


def score_queries(
    model: FittedModel, fold: ValidationFold, rows: np.ndarray | None = None
) -> np.ndarray:
    """Return the score, the hit rate and the NDCG of the queries `rows`, or each rating's error."""
    check_deadline()
    users, future = get_query_users(model, fold), fold.future
    if not fold.train.implicit:
        levels = model.combinations[future.contexts]
        predictions = predict_pairs(
            model, users, future.compute_row_indices(), future.items, levels
        )
        return predictions.astype(float) - future.values
    rows = np.arange(len(fold.users)) if rows is None else rows
    ranker = Ranker.from_model(model, fold.context, fold.exclude)
    lists = ranker.find_top_items(users, rows, SELECTION_CUTOFF, threads=True)[0]
    relevant = fold.relevant_items.take_rows(rows)
    distinct_scores = np.tile(-np.arange(lists.shape[1], dtype=np.float32), (len(lists), 1))
    counts = find_ranks_in_lists(
        lists, distinct_scores, relevant.indptr, relevant.indices, model.n_items
    )
    positions = RankPositions(relevant.indptr, *counts)
    reported, longer = (
        dict(zip(CUTOFF_METRICS, compute_cutoff_metrics(positions, cutoff).T))
        for cutoff in (REPORTED_CUTOFF, SELECTION_CUTOFF)
    )
    scores = (reported["ndcg"] + longer["ndcg"]) / 2
    return np.column_stack([scores, reported["hit_rate"], reported["ndcg"]])
