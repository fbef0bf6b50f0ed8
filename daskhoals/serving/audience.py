"""The users who are most likely to act on an item: by their scores and their recent activity."""

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from daskhoals.kernels.block_construction import filter_cells
from daskhoals.kernels.csr import CsrMatrix, build_empty_matrix, stack_rows
from daskhoals.kernels.item_lists import sum_by_item
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.inputs import get_known_codes
from daskhoals.model.type_aliases import ContextSpec, ExcludeSpec, Ids
from daskhoals.serving.recommend import check_exclusion_history
from daskhoals.serving.results import build_result_frame
from daskhoals.serving.retrieval import MAX_USERS_PER_CHUNK, counts_zeros
from daskhoals.serving.similarity import build_candidate_mask
from daskhoals.serving.user_limits import select_audiences
from daskhoals.validation import check_choice

# The queries that are built at once, so that no copy of the user factor is needed.
QUERY_CHUNK_USERS = 2**14
# A cell adds 1 / (age + this) to its user's activity, with ages as fractions of the log's span. On
# four logs, this sum found more later users than the age of the latest cell alone.
AGE_OFFSET = 0.01
# Scores whose standard deviation is below this fraction of their mean differ only by rounding.
MIN_RELATIVE_DEVIATION = 1e-6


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
    log_activity = _get_log_activity(model) if favor_active else None
    ids, codes = get_known_codes(model.item_ids, model.known_items, items, model.schema.item)
    parsed_context = model.contexts.parse_context(context)
    scorer = model.get_scorer(parsed_context)
    excluded_combinations = model.contexts.get_excluded_combinations(exclude, parsed_context)
    users, offsets = model.users, scorer.compute_user_offsets(model.users, np.arange(model.n_users))

    # Sparse adjustments of the items' scores: those of the signals, and -inf for seen items.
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

    def compute_scores(query_codes: np.ndarray) -> np.ndarray:
        score_matrix = scorer.item_bias[query_codes, None] + offsets
        vectors = scorer.items.take(query_codes)
        for start in range(0, model.n_users * model.has_factors, QUERY_CHUNK_USERS):
            stop = min(start + QUERY_CHUNK_USERS, model.n_users)
            score_matrix[:, start:stop] += (
                vectors @ scorer.compute_queries(users, np.arange(start, stop)).T
            )
        _add_rows(score_matrix, adjustments, query_codes)
        if log_activity is not None:
            _add_activity(score_matrix, log_activity, users.has_interactions)
        _add_rows(score_matrix, seen, query_codes)
        return score_matrix

    top = select_audiences(
        compute_scores,
        codes,
        build_candidate_mask(model.user_ids, users.has_interactions, among),
        n,
        max_per_user,
    )
    return build_result_frame(
        {model.schema.item: ids}, model.schema.user, model.user_ids.labels, top
    )


def _add_rows(score_matrix: np.ndarray, matrix: csr_array | None, rows: np.ndarray) -> None:
    """Add ``matrix[rows]`` to `score_matrix`, unless `matrix` is None."""
    if matrix is not None:
        entries = matrix[rows].tocoo()
        score_matrix[entries.row, entries.col] += entries.data


def _transpose_to_items(matrix: CsrMatrix, n_items: int) -> csr_array:
    shape = (len(matrix.indptr) - 1, n_items)
    return csr_array((matrix.values, matrix.indices, matrix.indptr), shape).T.tocsr()


def _get_log_activity(model: FittedModel) -> np.ndarray | None:
    """Return the logarithm of each user's activity minus its mean, or None without times."""
    cells, (first, last) = model.cells, model.time_range or (0, 0)
    if cells is None or cells.times is None or first == last or not model.user_counts.any():
        return None
    if "log_activity" not in model.cache:
        ages = (last - cells.times.clip(first, last)) / (last - first)
        activity = np.bincount(cells.compute_row_indices(), 1 / (ages + AGE_OFFSET), model.n_users)
        log_activity = np.log(activity, out=np.zeros_like(activity), where=activity > 0)
        log_activity -= log_activity.mean(where=activity > 0)
        model.cache["log_activity"] = log_activity.astype(np.float32)
    return model.cache["log_activity"]


def _add_activity(score_matrix: np.ndarray, log_activity: np.ndarray, is_known: np.ndarray) -> None:
    """Add `log_activity` to each row, in units of the standard deviation of its known users.

    The unit makes the trade-off independent of a model's score scale. A weight of one deviation was
    the best of 0.5, 1 and 2 on four logs.
    """
    for scores in score_matrix:
        known_scores = scores[is_known]
        deviation = known_scores.std()
        is_constant = deviation <= MIN_RELATIVE_DEVIATION * abs(known_scores[0])
        scores += log_activity if is_constant else deviation * log_activity
