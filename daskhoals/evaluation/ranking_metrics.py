"""The evaluation task, which ranks the items for a batch of queries and computes its metrics."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from daskhoals.evaluation import rank_kernels
from daskhoals.evaluation.batches import QueryBatch
from daskhoals.evaluation.list_metrics import get_list_length
from daskhoals.evaluation.metrics import FULL_RANKING_METRICS, LIST_METRICS, Metric
from daskhoals.kernels.csr import CsrMatrix, locate_rows
from daskhoals.kernels.jit import require_contiguous

# These bound a task's memory: the entries of top-n lists (2 MB with their scores), and the
# elements of a score matrix (16 MB), that it stores at a time.
MAX_LIST_ENTRIES = 2**18
MAX_SCORE_ENTRIES = 2**22
# A list that ends within a tie is recomputed at twice the cutoff plus this margin. Most ties are
# short, and a longer list costs less than scoring all items.
TIE_MARGIN = 32


class BatchMetrics(NamedTuple):
    """The result of one task.

    Attributes
    ----------
    sums : (2, n_metrics, n_queries) float64
        The numerators and denominators of the metrics.
    is_recommended : (n_metrics, n_items) bool
        For each coverage metric, the items that occur in a list.
    n_excluded : int
        The number of relevant items that the filters exclude.
    lists : (n_queries, list length) int32
        The items of each evaluated query, padded with -1, if a metric describes the lists.
    """

    sums: np.ndarray
    is_recommended: np.ndarray
    n_excluded: int
    lists: np.ndarray


def compute_ranking_metrics(full_batch: QueryBatch, metrics: Sequence[Metric]) -> BatchMetrics:
    """Compute the `metrics` of a batch of queries, in chunks of bounded size."""
    cutoff = max(metric.k for metric in metrics)
    sums, n_excluded = np.zeros((2, len(metrics), len(full_batch.user_codes))), 0
    is_recommended = np.zeros(
        (len(metrics), full_batch.n_items + 1), bool
    )  # The last column is for the padding, -1.
    list_length = min(get_list_length(metrics), full_batch.n_items)
    lists = np.full((len(full_batch.user_codes), list_length), -1, np.int32)
    for rows in _split_into_chunks(
        np.arange(len(full_batch.user_codes)),
        MAX_LIST_ENTRIES // min(cutoff + 1, full_batch.n_items),
    ):
        batch, n_removed = _remove_excluded_items(full_batch.take_queries(rows))
        nonempty_rows = np.flatnonzero(np.diff(batch.relevant.indptr))
        if len(nonempty_rows):
            sums[..., rows[nonempty_rows]], items = _compute_metric_sums(
                batch.take_queries(nonempty_rows), metrics, is_recommended
            )
            lists[rows[nonempty_rows], : items.shape[1]] = items[:, :list_length]
        n_excluded += n_removed
    return BatchMetrics(sums, is_recommended[:, :-1], n_excluded, lists)


def _split_into_chunks(rows: np.ndarray, size: int) -> list[np.ndarray]:
    size = max(size, 1)
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _remove_excluded_items(batch: QueryBatch) -> tuple[QueryBatch, int]:
    """Remove the relevant items that the model may not recommend, and count them."""
    indptr, items = batch.relevant.indptr, batch.relevant.indices

    def mark_items(lists: CsrMatrix) -> np.ndarray:
        arrays = map(require_contiguous, (indptr, items, lists.indptr, lists.indices))
        return rank_kernels.mark_common_items(*arrays, batch.n_items)

    is_excluded = mark_items(batch.get_seen_items()) != batch.first_ranker.inverts_exclusion
    if batch.banned is not None:
        is_excluded |= mark_items(batch.banned)
    entries = np.flatnonzero(~is_excluded)
    relevant = batch.relevant.take_entries(np.searchsorted(entries, indptr), entries)
    return batch._replace(relevant=relevant), len(items) - len(entries)


def _compute_metric_sums(
    batch: QueryBatch, metrics: Sequence[Metric], is_recommended: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (2, n_metrics, n_queries) metric sums and the lists. Update `is_recommended`."""
    cutoff, relevant = max(metric.k for metric in metrics), batch.relevant
    positions = rank_kernels.RankPositions(
        relevant.indptr, *np.zeros((2, len(relevant.indices)), np.int64)
    )
    unresolved_rows = all_rows = np.arange(len(batch.user_codes))
    items = np.zeros((len(all_rows), 0), np.int32)
    if cutoff:
        items, unresolved_rows = _find_positions_in_lists(
            batch, all_rows, cutoff, cutoff + 1, positions
        )
    if any(metric.kind in FULL_RANKING_METRICS for metric in metrics):
        unresolved_rows = all_rows
    elif len(unresolved_rows):
        _, unresolved_rows = _find_positions_in_lists(
            batch, unresolved_rows, cutoff, 2 * cutoff + TIE_MARGIN, positions
        )
    n_candidates = _find_positions_in_catalog(batch, unresolved_rows, positions)

    sums = np.ones((2, len(metrics), len(all_rows)))
    values_by_cutoff = {
        k: rank_kernels.compute_cutoff_metrics(positions, k)
        for k in {metric.k for metric in metrics}
        if k
    }
    for row, metric in enumerate(metrics):
        kind, k = metric.kind, metric.k
        if kind == "coverage":
            is_recommended[row, items[:, :k]] = True
        elif kind == "auc":
            sums[0, row] = rank_kernels.compute_auc(positions, n_candidates)
        elif kind == "rank":
            weighted = (
                100 * rank_kernels.compute_percentiles(positions, n_candidates) * relevant.values
            )
            sums[:, row] = [
                np.bincount(relevant.get_row_indices(), weights)
                for weights in (weighted, relevant.values)
            ]
        elif kind not in LIST_METRICS:
            sums[0, row] = values_by_cutoff[k][:, rank_kernels.CUTOFF_METRICS.index(kind)]
    return sums, items


def _find_positions_in_lists(
    batch: QueryBatch,
    rows: np.ndarray,
    cutoff: int,
    length: int,
    positions: rank_kernels.RankPositions,
) -> tuple[np.ndarray, np.ndarray]:
    """Write into `positions` the positions found in top-n lists of `length` items.

    Returns the lists, and the `rows` in which a tie at `cutoff` may continue past the list's end.
    """
    subset = batch.take_queries(rows)
    # A list that rules select has no ties, and its draws can depend on its length.
    items, scores = subset.find_top_items(cutoff if batch.first_ranker.rules else length)
    entries = locate_rows(positions.indptr, rows)[1]
    counts = rank_kernels.find_ranks_in_lists(
        items, scores, subset.relevant.indptr, subset.relevant.indices, batch.n_items
    )
    positions.above[entries], positions.tied[entries] = counts
    if items.shape[1] < length:
        return items, rows[:0]
    return items, rows[(items[:, -1] >= 0) & (scores[:, -1] == scores[:, cutoff - 1])]


def _find_positions_in_catalog(
    batch: QueryBatch, rows: np.ndarray, positions: rank_kernels.RankPositions
) -> np.ndarray:
    """Write into `positions` the positions among all items. Return the candidate counts."""
    n_candidates = np.zeros(len(batch.user_codes), np.int64)
    for chunk_rows in _split_into_chunks(rows, MAX_SCORE_ENTRIES // batch.n_items):
        chunk = batch.take_queries(chunk_rows)
        chunk_positions, n_candidates[chunk_rows] = rank_kernels.find_ranks_in_scores(
            chunk.compute_score_matrix(), chunk.relevant.indptr, chunk.relevant.indices
        )
        entries = locate_rows(positions.indptr, chunk_rows)[1]
        positions.above[entries], positions.tied[entries] = (
            chunk_positions.above,
            chunk_positions.tied,
        )
    return n_candidates
