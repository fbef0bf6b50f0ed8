"""The positions of relevant items in a ranking, and the metrics computed from them.

A position consists of two counts: the candidates that score ``above`` the item, and those ``tied``
with it, itself included. Every metric is its exact expectation over random orders of tied items, so
a model that gives all items the same score gets the metrics of a random list.
"""

from typing import NamedTuple

import numpy as np

from daskhoals.kernels.csr import expand_indptr
from daskhoals.kernels.jit import compile_kernel

CUTOFF_METRICS = ("hit_rate", "precision", "recall", "ndcg", "map", "mrr")

# With more relevant items than this, sorting a row costs less than one pass for each.
_SORT_THRESHOLD = 48


class RankPositions(NamedTuple):
    """The positions of each query's relevant items, in CSR order.

    Attributes
    ----------
    indptr : (n_queries + 1,) int64
    above, tied : (n_relevant,) int64
        The counts of candidates with a higher and an equal score. `tied` is 0 for an unranked item.
    """

    indptr: np.ndarray
    above: np.ndarray
    tied: np.ndarray


def find_ranks_in_scores(
    scores: np.ndarray, indptr: np.ndarray, items: np.ndarray
) -> tuple[RankPositions, np.ndarray]:
    """Return the positions of `items` (-1 if unknown), and each query's candidate count.

    `scores` is (n_queries, n_items) float32, with -inf where an item is not a candidate. Its rows
    may be sorted in place.
    """
    item_scores = np.where(items >= 0, scores[expand_indptr(indptr), items], np.float32(-np.inf))
    for row in np.flatnonzero(np.diff(indptr) > _SORT_THRESHOLD):
        scores[row].sort()
    above, tied, n_candidates = _count_positions(scores, indptr, item_scores)
    return RankPositions(indptr, above, tied), n_candidates


@compile_kernel
def _count_positions(
    scores: np.ndarray, indptr: np.ndarray, item_scores: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Count the scores above and equal to `item_scores`, and each query's candidates."""
    above, tied = np.zeros(len(item_scores), np.int64), np.zeros(len(item_scores), np.int64)
    n_candidates = np.zeros(len(scores), np.int64)
    for query in range(len(scores)):
        row = scores[query]
        n_candidates[query] = _count_higher_and_equal(row, np.float32(-np.inf))[0]
        is_sorted = indptr[query + 1] - indptr[query] > _SORT_THRESHOLD
        for entry in range(indptr[query], indptr[query + 1]):
            if item_scores[entry] == -np.inf:
                continue
            if is_sorted:
                end = np.searchsorted(row, item_scores[entry], side="right")
                above[entry], tied[entry] = (
                    len(row) - end,
                    end - np.searchsorted(row, item_scores[entry]),
                )
            else:
                above[entry], tied[entry] = _count_higher_and_equal(row, item_scores[entry])
    return above, tied, n_candidates


@compile_kernel
def _count_higher_and_equal(row: np.ndarray, score: np.float32) -> tuple[np.int32, np.int32]:
    """Count the elements of `row` that are greater than `score`, and those equal to it."""
    higher, equal = np.int32(0), np.int32(0)  # 32-bit counters fill a vector of float32 lanes.
    for item in range(len(row)):
        higher = np.int32(higher + (row[item] > score))
        equal = np.int32(equal + (row[item] == score))
    return higher, equal


@compile_kernel
def find_ranks_in_lists(
    top_items: np.ndarray, scores: np.ndarray, indptr: np.ndarray, items: np.ndarray, n_items: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `above` and `tied` counts of `items` within top-n lists.

    `top_items` and `scores` are (n_queries, n), best first, and `top_items` is padded with -1. The
    counts are exact unless a tie continues past the end of its list.
    """
    above, tied = np.zeros(len(items), np.int64), np.zeros(len(items), np.int64)
    # One more than the index of each item's latest entry. The extra element is for item -1.
    entry_stops = np.zeros(n_items + 1, np.int64)
    for query in range(len(top_items)):
        for entry in range(indptr[query], indptr[query + 1]):
            entry_stops[items[entry]] = entry + 1
        start, length = 0, 0
        while length < top_items.shape[1] and top_items[query, length] >= 0:
            length += 1
        while start < length:
            stop = start + 1
            while stop < length and scores[query, stop] == scores[query, start]:
                stop += 1
            for position in range(start, stop):
                entry = entry_stops[top_items[query, position]] - 1
                if entry >= indptr[query]:
                    above[entry], tied[entry] = start, stop - start
            start = stop
    return above, tied


@compile_kernel
def mark_common_items(
    indptr: np.ndarray,
    items: np.ndarray,
    other_indptr: np.ndarray,
    other_items: np.ndarray,
    n_items: int,
) -> np.ndarray:
    """Return a mask of the `items` (-1 if unknown) that are in their query's `other_items`."""
    is_common, last_query = np.zeros(len(items), np.bool_), np.zeros(n_items + 1, np.int64)
    for query in range(len(indptr) - 1):
        for entry in range(other_indptr[query], other_indptr[query + 1]):
            last_query[other_items[entry]] = query + 1
        for entry in range(indptr[query], indptr[query + 1]):
            is_common[entry] = last_query[items[entry]] == query + 1
    return is_common


class _TieGroups(NamedTuple):
    """Groups of relevant items with equal scores, ordered by query and then by descending score."""

    queries: np.ndarray
    above: np.ndarray  # The count of candidates with a higher score.
    tied: np.ndarray  # The count of candidates with the group's score.
    relevant_tied: np.ndarray  # The count of relevant items among `tied`.
    relevant_above: np.ndarray  # The count of relevant items among `above`.


def _find_tie_groups(positions: RankPositions) -> _TieGroups:
    """Group the ranked relevant items by query and score."""
    ranked = np.flatnonzero(positions.tied)
    queries = expand_indptr(positions.indptr)[ranked]
    stride = positions.above.max(initial=0) + 1
    keys, first, relevant_tied = np.unique(
        queries * stride + positions.above[ranked], return_index=True, return_counts=True
    )
    queries, relevant_above = keys // stride, relevant_tied.cumsum() - relevant_tied
    relevant_above -= relevant_above[np.searchsorted(queries, queries)]
    return _TieGroups(
        queries, keys % stride, positions.tied[ranked[first]], relevant_tied, relevant_above
    )


def compute_cutoff_metrics(positions: RankPositions, k: int) -> np.ndarray:
    """Return the (n_queries, 6) values of `CUTOFF_METRICS`. Each query needs a relevant item."""
    sums = _compute_expected_sums(*_find_tie_groups(positions), len(positions.indptr) - 1, k)
    hit_rate, hit_count, dcg, precision_sum, reciprocal_rank = sums.T
    n_relevant = np.diff(positions.indptr)
    max_hits = np.minimum(n_relevant, k)
    ideal_dcg = np.cumsum(1 / np.log2(np.arange(max_hits.max(initial=0)) + 2))[max_hits - 1]
    metrics = [
        hit_rate,
        hit_count / k,
        hit_count / n_relevant,
        dcg / ideal_dcg,
        precision_sum / max_hits,
        reciprocal_rank,
    ]
    return np.minimum(np.column_stack(metrics), 1)  # Rounding errors can exceed 1.


@compile_kernel
def _compute_expected_sums(
    queries: np.ndarray,
    above: np.ndarray,
    tied: np.ndarray,
    relevant_tied: np.ndarray,
    relevant_above: np.ndarray,
    n_queries: int,
    k: int,
) -> np.ndarray:
    """Return five expectations over the first `k` positions of each query.

    The columns are hit rate, hit count, DCG, sum of precisions at the hits, and reciprocal rank.
    """
    sums = np.zeros((n_queries, 5))
    for group in range(len(queries)):
        query, size, relevant = queries[group], tied[group], relevant_tied[group]
        probability = relevant / size
        # The probability that a tied position is relevant, given that another one is.
        pair_probability = (relevant - 1) / max(size - 1, 1)
        no_hit_probability = 1.0 if relevant_above[group] == 0 else 0.0
        for offset in range(min(size, k - above[group])):
            position = above[group] + offset + 1
            first_hit_probability = no_hit_probability * relevant / (size - offset)
            no_hit_probability -= first_hit_probability
            sums[query, 0] += first_hit_probability
            sums[query, 1] += probability
            sums[query, 2] += probability / np.log2(position + 1.0)
            sums[query, 3] += (
                probability * (relevant_above[group] + 1 + offset * pair_probability) / position
            )
            sums[query, 4] += first_hit_probability / position
    return sums


def compute_auc(positions: RankPositions, n_candidates: np.ndarray) -> np.ndarray:
    """Return each query's fraction of correctly ordered (relevant, irrelevant) pairs.

    The result is 0.5 for a query that has no such pair.
    """
    queries, above, tied, relevant_tied, relevant_above = _find_tie_groups(positions)
    n_irrelevant = n_candidates - np.bincount(queries, relevant_tied, len(n_candidates))
    irrelevant_below = n_irrelevant[queries] - (above - relevant_above) - (tied - relevant_tied) / 2
    n_pairs = np.diff(positions.indptr) * n_irrelevant
    n_concordant = np.bincount(queries, relevant_tied * irrelevant_below, len(n_candidates))
    return np.divide(n_concordant, n_pairs, out=np.full(len(n_pairs), 0.5), where=n_pairs > 0)


def compute_percentiles(positions: RankPositions, n_candidates: np.ndarray) -> np.ndarray:
    """Return each relevant item's percentile: 0 at the top, 1 at the bottom or if unranked."""
    last_position = np.maximum(n_candidates - 1, 1)[expand_indptr(positions.indptr)]
    return np.where(
        positions.tied > 0, (positions.above + (positions.tied - 1) / 2) / last_position, 1.0
    )


def compute_group_percentiles(groups: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return (2, n) percentiles of `scores` within `groups`.

    Row 0 is the HOALS paper's percentile: the fraction of the group with a higher score. Row 1
    gives tied entries their average position instead.
    """
    order = np.lexsort((-scores, groups))
    groups, scores = groups[order], scores[order]
    is_run_start = np.r_[True, (groups[1:] != groups[:-1]) | (scores[1:] != scores[:-1])]
    run_lengths = np.diff(np.r_[np.flatnonzero(is_run_start[: len(order)]), len(order)])
    run_starts, tied = (
        np.repeat(run_lengths.cumsum() - run_lengths, run_lengths),
        np.repeat(run_lengths, run_lengths),
    )
    start, stop = np.searchsorted(groups, groups), np.searchsorted(groups, groups, "right")
    percentiles = np.empty((2, len(order)))
    percentiles[:, order] = (np.array([run_starts, run_starts + (tied - 1) / 2]) - start) / (
        stop - start
    )
    return percentiles
