"""The users who are most likely to act on an item: by their scores and their recent activity."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from daskhoals.execution.task_graph import add_terms
from daskhoals.kernels.block_construction import filter_cells
from daskhoals.kernels.csr import CsrMatrix, build_empty_matrix, stack_rows
from daskhoals.kernels.item_lists import sum_by_item
from daskhoals.model.contexts import Context
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.inputs import get_known_codes
from daskhoals.model.type_aliases import ContextSpec, ExcludeSpec, Ids
from daskhoals.model.user_batches import map_user_batches
from daskhoals.serving.recommend import check_exclusion_history
from daskhoals.serving.results import build_result_frame
from daskhoals.serving.retrieval import MAX_SCORE_MATRIX_SIZE, MAX_USERS_PER_CHUNK, counts_zeros
from daskhoals.serving.similarity import build_candidate_mask, select_top
from daskhoals.serving.user_limits import DEPTH_GROWTH, select_audiences
from daskhoals.validation import check_choice, check_integer

# The queries that are built at once, so that no copy of the user factor is needed.
QUERY_CHUNK_USERS = 2**14
BATCH_USER_COUNT = 2**16  # The users of one task of a sharded model: about 64 MB at rank 64.
# A cell adds 1 / (age + this) to its user's activity, with ages as fractions of the log's span. On
# four logs, this sum found more later users than the age of the latest cell alone.
AGE_OFFSET = 0.01
# Scores whose standard deviation is below this fraction of their mean differ only by rounding.
MIN_RELATIVE_DEVIATION = 1e-6


class Request(NamedTuple):
    """The items `codes`, and how to score their users.

    For a batch of users, `mean_activity` and each item's activity `weights` are those of all users.
    """

    codes: np.ndarray
    context: Context
    exclude: ExcludeSpec
    favors_active: bool
    mean_activity: float = 0.0
    weights: np.ndarray | None = None


def find_likeliest_users(
    model: FittedModel,
    items: Ids,
    n: int,
    context: ContextSpec,
    exclude: ExcludeSpec,
    among: Ids | None,
    favor_active: bool,
    max_per_user: int | None = None,
) -> pd.DataFrame:
    """Return the `n` users with the highest scores for each of `items`."""
    check_exclusion_history(model, exclude)
    check_choice("favor_active", favor_active, [True, False])
    ids, codes = get_known_codes(model.item_ids, model.known_items, items, model.schema.item)
    first, last = model.time_range or (0, 0)
    cells = model.user_store.first.empty_users.cells
    has_activity = bool(cells and cells.times is not None and first < last)
    request = Request(
        codes,
        model.contexts.parse_context(context),
        exclude,
        favor_active and has_activity and model.user_store.active_count > 0,
    )
    candidates = build_candidate_mask(model.user_ids, model.user_counts > 0, among)
    if model.user_store.merged.first.is_sharded and candidates.any() and len(codes):
        top = _select_in_batches(model, request, candidates, n, max_per_user)
    else:
        compute_scores = _build_score_function(model, request)
        top = select_audiences(compute_scores, np.arange(len(codes)), candidates, n, max_per_user)
    return build_result_frame(
        {model.schema.item: ids}, model.schema.user, model.user_ids.labels, top
    )


def _select_in_batches(
    model: FittedModel, request: Request, candidates: np.ndarray, n: int, max_per_user: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the result of ``select_audiences`` from the best users of each batch.

    If `max_per_user` exhausts the best users of an item, the search is repeated for more of them.
    """
    n = depth = check_integer("n", n, minimum=1)
    if max_per_user is not None and check_integer("max_per_user", max_per_user, 1):
        depth *= DEPTH_GROWTH
    model.contexts.get_excluded_combinations(request.exclude, request.context)  # It validates.
    starts, rows = range(0, model.n_users, BATCH_USER_COUNT), np.arange(len(request.codes))

    def map_batches(function: Callable, shared: object, combine: Callable) -> Any:
        masks = ((start, candidates[start : start + BATCH_USER_COUNT]) for start in starts)
        batches = ((start + np.arange(len(mask)), (start, mask)) for start, mask in masks)
        return map_user_batches(model, function, batches, shared, combine)

    if request.favors_active:
        count, total, sums, squares = map_batches(_sum_moments, request, _add_moments)
        deviations = np.sqrt((squares / count - (sums / count) ** 2).clip(0))
        request = request._replace(
            mean_activity=total / count, weights=_choose_weights(deviations, sums / count)
        )
    while True:
        users, scores = map_batches(_select_best, (request, depth), partial(_merge_best, depth))
        if max_per_user is None:
            return users, scores
        distinct = np.unique(np.append(users[users >= 0], 0))
        get_scores = partial(_scatter_scores, users, scores, distinct)
        indices, selected_scores = select_audiences(
            get_scores, rows, np.ones(len(distinct), bool), n, max_per_user
        )
        is_exhausted = ((indices >= 0).sum(axis=1) < n) & ((users >= 0).sum(axis=1) == depth)
        if not is_exhausted.any():
            return np.where(indices < 0, -1, distinct[indices]), selected_scores
        depth *= DEPTH_GROWTH


def _sum_moments(model: FittedModel, _: object, request: Request) -> tuple:
    """Sum over the known users: 1, the log activity, and each item's scores and their squares."""
    is_known, rows = model.users.has_interactions, np.arange(len(request.codes))
    compute_scores = _build_score_function(
        model, request._replace(exclude=None, favors_active=False)
    )
    moments = []
    for chunk in np.array_split(rows, len(rows) * model.n_users // MAX_SCORE_MATRIX_SIZE + 1):
        scores = compute_scores(chunk)[:, is_known].astype(float)
        moments.append([scores.sum(axis=1), np.einsum("ij,ij->i", scores, scores)])
    return is_known.sum(), _get_log_activity(model).sum(dtype=float), *np.hstack(moments)


def _add_moments(parts: list[tuple]) -> tuple:
    return add_terms(*parts)


def _select_best(
    model: FittedModel, batch: tuple[int, np.ndarray], shared: tuple[Request, int]
) -> tuple[np.ndarray, np.ndarray]:
    (start, candidates), (request, depth) = batch, shared
    compute_scores, rows = _build_score_function(model, request), np.arange(len(request.codes))
    users, scores = select_top(compute_scores, rows, candidates, depth)
    return np.where(users < 0, -1, users + start), np.where(users < 0, -np.inf, scores)


def _merge_best(depth: int, parts: list[tuple]) -> tuple[np.ndarray, np.ndarray]:
    """Keep the `depth` best of consecutive batches, so that the lower user code wins a tie."""
    users, scores = map(np.hstack, zip(*parts))
    order = (-scores).argsort(axis=1, kind="stable")[:, :depth]
    return np.take_along_axis(users, order, 1), np.take_along_axis(scores, order, 1)


def _scatter_scores(
    users: np.ndarray, scores: np.ndarray, distinct: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """Return the `rows` of `scores` with a column for each of `distinct`, and -inf elsewhere."""
    matrix, is_filled = np.full((len(rows), len(distinct)), -np.inf, np.float32), users[rows] >= 0
    columns = distinct.searchsorted(users[rows][is_filled])
    matrix[is_filled.nonzero()[0], columns] = scores[rows][is_filled]
    return matrix


def _build_score_function(
    model: FittedModel, request: Request
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from indices of ``request.codes`` to the scores of all users of `model`."""
    codes, exclude, scorer = request.codes, request.exclude, model.get_scorer(request.context)
    excluded_combinations = model.contexts.get_excluded_combinations(exclude, request.context)
    log_activity = None
    if request.favors_active:
        log_activity, is_known = _get_log_activity(model), model.user_counts > 0
        mean = (
            log_activity.mean(where=is_known) if request.weights is None else request.mean_activity
        )
        log_activity = (log_activity - mean).astype(np.float32)
    users, offsets = model.users, scorer.compute_user_offsets(model.users, np.arange(model.n_users))

    # Sparse adjustments of the requested items' scores: the signals', and -inf for seen items.
    adjustments = seen = None
    is_requested = np.bincount(codes, minlength=model.n_items).astype(bool)
    if users.cells is not None and scorer.has_adjustments and model.n_users:
        chunks = []
        for start in range(0, model.n_users, MAX_USERS_PER_CHUNK):
            chunk_codes = np.arange(start, min(start + MAX_USERS_PER_CHUNK, model.n_users))
            chunk = scorer.compute_adjustments(users, chunk_codes) or build_empty_matrix(
                len(chunk_codes)
            )
            entries = np.flatnonzero(is_requested[chunk.indices])
            chunks.append(chunk.take_entries(np.searchsorted(entries, chunk.indptr), entries))
        adjustments = _transpose_to_items(stack_rows(chunks), model.n_items)
    if users.cells is not None and excluded_combinations is not None:
        cells = filter_cells(users.cells, is_requested[users.cells.items])
        is_seen = excluded_combinations[cells.contexts] & (
            counts_zeros(model, exclude) | (cells.values != 0)
        )
        seen = _transpose_to_items(sum_by_item(cells, np.where(is_seen, -np.inf, 0)), model.n_items)

    def compute_scores(rows: np.ndarray) -> np.ndarray:
        query_codes = codes[rows]
        score_matrix = scorer.item_bias[query_codes, None] + offsets
        vectors = scorer.items.take(query_codes)
        for start in range(0, model.n_users * model.has_factors, QUERY_CHUNK_USERS):
            stop = min(start + QUERY_CHUNK_USERS, model.n_users)
            score_matrix[:, start:stop] += (
                vectors @ scorer.compute_queries(users, np.arange(start, stop)).T
            )
        _add_rows(score_matrix, adjustments, query_codes)
        if log_activity is not None:
            for row, scores in zip(rows, score_matrix):
                if request.weights is None:
                    weight = _choose_weights(scores[is_known].std(), scores[is_known].mean())
                else:
                    weight = request.weights[row]
                scores += weight * log_activity
        _add_rows(score_matrix, seen, query_codes)
        return score_matrix

    return compute_scores


def _add_rows(score_matrix: np.ndarray, matrix: csr_array | None, rows: np.ndarray) -> None:
    """Add ``matrix[rows]`` to `score_matrix`, unless `matrix` is None."""
    if matrix is not None:
        entries = matrix[rows].tocoo()
        score_matrix[entries.row, entries.col] += entries.data


def _transpose_to_items(matrix: CsrMatrix, n_items: int) -> csr_array:
    shape = (len(matrix.indptr) - 1, n_items)
    return csr_array((matrix.values, matrix.indices, matrix.indptr), shape).T.tocsr()


def _get_log_activity(model: FittedModel) -> np.ndarray:
    """Return the logarithm of each user's activity, or 0 for a user without cells."""
    if "log_activity" not in model.cache:
        cells = model.cells
        assert cells is not None and cells.times is not None and model.time_range
        first, last = model.time_range
        ages = (last - cells.times.clip(first, last)) / (last - first)
        activity = np.bincount(cells.compute_row_indices(), 1 / (ages + AGE_OFFSET), model.n_users)
        log_activity = np.log(activity, out=np.zeros(len(activity)), where=activity > 0)
        model.cache["log_activity"] = log_activity.astype(np.float32)
    return model.cache["log_activity"]


def _choose_weights(deviations: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Return the weight of the log activity, given the moments of the known users' scores.

    The unit makes the trade-off independent of a model's score scale. A weight of one deviation was
    the best of 0.5, 1 and 2 on four logs.
    """
    is_constant = deviations <= MIN_RELATIVE_DEVIATION * np.abs(means)
    return np.where(is_constant, 1, deviations).astype(np.float32)
