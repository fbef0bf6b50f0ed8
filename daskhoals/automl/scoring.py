"""Metrics of a candidate on the validation folds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from daskhoals.automl.holdout import ValidationQueries, ValidationSplit
from daskhoals.evaluation.rank_kernels import (
    CUTOFF_METRICS,
    RankPositions,
    compute_cutoff_metrics,
    find_ranks_in_lists,
    mark_common_items,
)
from daskhoals.kernels.csr import CsrMatrix
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.prediction import predict_pairs
from daskhoals.serving.retrieval import Ranker

# The leaderboard reports the usual list length. The score also includes the NDCG of longer lists,
# which has less variance on few queries.
REPORTED_CUTOFF, SELECTION_CUTOFF = 10, 50
# The cached properties of a model that do not depend on its reranker.
SHARED_CACHES = ("cache", "mips_index", "popularity", "time_scores", "contexts")


class Metrics(NamedTuple):
    """The means by name, and each query's term of the mean ``"score"``, where higher is better."""

    means: dict[str, float]
    query_scores: np.ndarray


class Request(NamedTuple):
    """Validation queries, with the model of their fold and the index of that fold."""

    model: FittedModel
    queries: ValidationQueries
    fold: int

    def create_ranker(self) -> Ranker:
        """Return the ranker that serves these queries."""
        return Ranker.from_model(self.model, self.queries.context, self.queries.exclude, cold=True)

    def compute_top_items(self) -> np.ndarray:
        """Return the best items of each user, with shape (users, at most SELECTION_CUTOFF)."""
        users, codes = self.model.users, self.queries.users
        return self.create_ranker().find_top_items(users, codes, SELECTION_CUTOFF, threads=True)[0]

    def take_users(self, rows: np.ndarray) -> Request:
        """Return the request for the queries at the indices `rows`."""
        users, relevant_items = (
            self.queries.users[rows],
            self.queries.relevant_items.take_rows(rows),
        )
        return self._replace(
            queries=self.queries._replace(users=users, relevant_items=relevant_items)
        )


def list_requests(models: Sequence[FittedModel], folds: Sequence[ValidationSplit]) -> list[Request]:
    """Pair the queries of each fold with that fold's model."""
    return [
        Request(model, queries, index)
        for index, (model, fold) in enumerate(zip(models, folds, strict=True))
        for queries in fold.requests
    ]


def compute_top_lists(requests: Sequence[Request]) -> list[np.ndarray]:
    """Return the result of ``compute_top_items`` for each request."""
    return [request.compute_top_items() for request in requests]


def mark_entries_in(lists: CsrMatrix, others: CsrMatrix, n_items: int) -> np.ndarray:
    """Mask the entries of `lists` that are also in the same row of `others`."""
    return mark_common_items(lists.indptr, lists.indices, others.indptr, others.indices, n_items)


def _compute_list_metrics(request: Request, lists: np.ndarray) -> np.ndarray:
    """Return the score, the hit rate and the NDCG of each list, in its served order."""
    relevant = request.queries.relevant_items
    distinct_scores = np.tile(-np.arange(lists.shape[1], dtype=np.float32), (len(lists), 1))
    counts = find_ranks_in_lists(
        lists, distinct_scores, relevant.indptr, relevant.indices, request.model.n_items
    )
    positions = RankPositions(relevant.indptr, *counts)
    reported, longer = (
        dict(zip(CUTOFF_METRICS, compute_cutoff_metrics(positions, cutoff).T))
        for cutoff in (REPORTED_CUTOFF, SELECTION_CUTOFF)
    )
    scores = (reported["ndcg"] + longer["ndcg"]) / 2
    return np.column_stack([scores, reported["hit_rate"], reported["ndcg"]])


def compute_ranking_metrics(requests: Sequence[Request], lists: Sequence[np.ndarray]) -> Metrics:
    """Return the metrics of `lists`, which has the top items of each request."""
    values = np.concatenate([*map(_compute_list_metrics, requests, lists)])
    means = dict(zip(("score", "hit_rate", "ndcg"), values.mean(axis=0).tolist()))
    return Metrics(means, values[:, 0])


def compute_rating_metrics(
    models: Sequence[FittedModel], folds: Sequence[ValidationSplit]
) -> Metrics:
    """Return the errors of each fold's model on that fold's held-out ratings."""
    parts = []
    for model, (_, holdout, _) in zip(models, folds, strict=True):
        levels = model.combinations[holdout.contexts]
        predictions = predict_pairs(
            model, model.users, holdout.compute_row_indices(), holdout.items, levels
        )
        parts.append(predictions.astype(float) - holdout.values)
    errors = np.concatenate(parts)
    rmse = float(np.sqrt(np.mean(errors**2)))
    means = {"score": -rmse, "rmse": rmse, "mae": float(np.abs(errors).mean())}
    # The first-order expansion of the square root turns squared errors into terms of the RMSE.
    return Metrics(means, -(errors**2 + rmse**2) / max(2 * rmse, 1e-12))
