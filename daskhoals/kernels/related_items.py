"""The items that co-occur most with an item, in time that is linear in the number of item pairs."""

from typing import NamedTuple

import numpy as np

from daskhoals.kernels.jit import compile_inline, compile_kernel
from daskhoals.kernels.simd import get_pointer
from daskhoals.kernels.top_k import push_if_better, sort_heap


class PairSource(NamedTuple):
    """Histories in which two items of a user add a weight to the score of the second.

    That weight is ``item_weights[item] * (1 / (1 + time_difference) + repeat_rates[item])``.

    Attributes
    ----------
    history_indptr, items, times
        The items of each user in CSR form, with their times in units of the time scale.
    occurrence_indptr, entries, users
        The occurrences of each item in CSR form: their indices in `items`, and their users.
    item_weights, repeat_rates : (n_items,) float64
    """

    history_indptr: np.ndarray
    items: np.ndarray
    times: np.ndarray
    occurrence_indptr: np.ndarray
    entries: np.ndarray
    users: np.ndarray
    item_weights: np.ndarray
    repeat_rates: np.ndarray


@compile_inline
def _add_pairs(
    source: PairSource,
    query: int,
    source_weight: float,
    sums: np.ndarray,
    nonzero_items: np.ndarray,
    nonzero_count: int,
) -> int:
    """Add the pairs of the item `query` to `sums`, and return the new `nonzero_count`."""
    for occurrence in range(source.occurrence_indptr[query], source.occurrence_indptr[query + 1]):
        user, time = source.users[occurrence], source.times[source.entries[occurrence]]
        for entry in range(source.history_indptr[user], source.history_indptr[user + 1]):
            item = source.items[entry]
            weight = 1 / (1 + abs(source.times[entry] - time)) + source.repeat_rates[item]
            nonzero_items[nonzero_count] = item
            nonzero_count += sums[item] == 0
            sums[item] += source_weight * source.item_weights[item] * weight
    return nonzero_count


@compile_kernel
def _count_common_users(indptr: np.ndarray, users: np.ndarray, item: int, other: int) -> int:
    """Search each user of the rarer item among the sorted users of the other item."""
    shorter, longer = (
        users[indptr[item] : indptr[item + 1]],
        users[indptr[other] : indptr[other + 1]],
    )
    if len(shorter) > len(longer):
        shorter, longer = longer, shorter
    count = 0
    for user in shorter:
        index = np.searchsorted(longer, user)
        count += int(index < len(longer) and longer[index] == user)
    return count


@compile_kernel
def select_related_items(
    queries: np.ndarray,
    source: PairSource,
    fallback: PairSource,
    fallback_weight: float,
    user_indptr: np.ndarray,
    users: np.ndarray,
    min_users: int,
    allowed: np.ndarray,
    related: np.ndarray,
    scores: np.ndarray,
    supports: np.ndarray,
) -> None:
    """Fill the heaps `related` and `scores` of the items `queries`, and sort them.

    The score of a pair is its sum in `source` plus `fallback_weight` times its sum in `fallback`.
    Its support is its number of common users in `user_indptr` and `users`, which are the sorted
    users of each item in CSR form. A listed item is `allowed`, and has a support of `min_users`.
    """
    sums, nonzero_items = np.zeros(len(allowed)), np.empty(len(allowed) + 1, np.int32)
    heap_items, heap_scores, n = get_pointer(related), get_pointer(scores), related.shape[1]
    for row, query in enumerate(queries):
        count = _add_pairs(source, query, 1.0, sums, nonzero_items, np.int64(0))
        if fallback_weight:
            count = _add_pairs(fallback, query, fallback_weight, sums, nonzero_items, count)
        for item in nonzero_items[:count]:
            score, sums[item] = np.float32(sums[item]), 0
            if item == query or not allowed[item] or score < scores[row, 0]:
                continue
            if not min_users or _count_common_users(user_indptr, users, query, item) >= min_users:
                push_if_better(heap_items, heap_scores, row * n, n, np.int64(item), score)
        sort_heap(heap_items, heap_scores, row * n, n)
        for position, item in enumerate(related[row]):
            if item >= 0:
                supports[row, position] = _count_common_users(user_indptr, users, query, item)
