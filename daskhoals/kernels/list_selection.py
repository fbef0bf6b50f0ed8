"""Greedy selection of a list from a ranking, under limits per group and a similarity penalty.

Each step adds the item with the highest ``(1 - diversity) * relevance - diversity * similarity``
among those whose groups are all below their limits. This is maximal marginal relevance (Carbonell
and Goldstein, 1998). The similarity is the largest cosine to a selected item, and at least 0, so
an item's relevance bounds the value of all later items. A prefix of the ranking therefore often
determines the result, and the kernel reports when it does not.
"""

import numpy as np

from daskhoals.kernels.jit import compile_inline, compile_kernel


@compile_inline
def _count_groups(
    counts: np.ndarray, indptr: np.ndarray, groups: np.ndarray, item: int, change: int
) -> None:
    """Add `change` to the count of each group of `item`."""
    if len(groups):
        for entry in range(indptr[item], indptr[item + 1]):
            counts[groups[entry]] += change


@compile_inline
def _has_full_group(
    counts: np.ndarray, limits: np.ndarray, indptr: np.ndarray, groups: np.ndarray, item: int
) -> bool:
    is_full = False
    if len(groups):
        for entry in range(indptr[item], indptr[item + 1]):
            is_full |= counts[groups[entry]] >= limits[groups[entry]]
    return is_full


@compile_kernel
def extend_lists(
    rows: np.ndarray,
    ranked_items: np.ndarray,
    ranked_scores: np.ndarray,
    is_full_ranking: bool,
    group_indptr: np.ndarray,
    groups: np.ndarray,
    limits: np.ndarray,
    diversity: float,
    vectors: np.ndarray,
    score_weights: np.ndarray,
    items: np.ndarray,
    scores: np.ndarray,
) -> np.ndarray:
    """Extend the lists ``items[rows]`` and ``scores[rows]``. Return a mask of the unfinished ones.

    Parameters
    ----------
    ranked_items, ranked_scores : (len(rows), depth) arrays
        A prefix of the ranking of each row's unselected items. The padding -1 marks its end.
    is_full_ranking
        Whether no ranking continues past `depth`.
    group_indptr, groups, limits
        The groups of each item in CSR form, which may be empty, and the limit of each group.
    diversity, vectors
        The weight of the similarity, and the unit item vectors. With 0, no vector is read.
    score_weights : (n_lists,) float64
        For each list, ``1 - diversity`` divided by the score difference of one unit of relevance.
    items, scores : (n_lists, n) arrays
        The lists, padded with the item -1.
    """
    depth, n = ranked_items.shape[1], items.shape[1]
    counts, is_unfinished = np.zeros(len(limits), np.int32), np.zeros(len(rows), np.bool_)
    # For each position of the ranking: how many selected items its similarity covers, or -1 if it
    # cannot be selected. A similarity only grows, so it is updated only if the item could win.
    compared_counts, similarities = np.empty(depth, np.int64), np.empty(depth, np.float32)
    for index, row in enumerate(rows):
        length = first = 0
        while length < n and items[row, length] >= 0:
            _count_groups(counts, group_indptr, groups, items[row, length], 1)
            length += 1
        compared_counts.fill(0)
        similarities.fill(0)
        while length < n:
            best, best_value, is_determined = -1, -np.inf, is_full_ranking
            for position in range(first, depth):
                item = ranked_items[index, position]
                bound = score_weights[row] * (
                    np.float64(ranked_scores[index, position]) - ranked_scores[index, 0]
                )
                if item < 0 or bound <= best_value:
                    is_determined = True
                    break
                if _has_full_group(counts, limits, group_indptr, groups, item):
                    compared_counts[position] = -1
                if compared_counts[position] < 0:
                    first += position == first
                    continue
                for selected in range(compared_counts[position], length * (diversity > 0)):
                    if bound - diversity * similarities[position] <= best_value:
                        break
                    other, cosine = items[row, selected], np.float32(0)
                    for k in range(vectors.shape[1]):
                        cosine += vectors[item, k] * vectors[other, k]
                    similarities[position] = max(similarities[position], cosine)
                    compared_counts[position] += 1
                value = bound - diversity * similarities[position]
                if value > best_value:
                    best, best_value = position, value
            is_unfinished[index] = not is_determined
            if best < 0 or not is_determined:
                break
            items[row, length] = ranked_items[index, best]
            scores[row, length] = ranked_scores[index, best]
            _count_groups(counts, group_indptr, groups, items[row, length], 1)
            compared_counts[best] = -1
            length += 1
        for position in range(length):
            _count_groups(counts, group_indptr, groups, items[row, position], -1)
    return is_unfinished


@compile_kernel
def mask_selectable_items(
    lists: np.ndarray,
    group_indptr: np.ndarray,
    groups: np.ndarray,
    limits: np.ndarray,
    member_indptr: np.ndarray,
    members: np.ndarray,
    n_items: int,
) -> np.ndarray:
    """Return a (n_lists, n_items) mask that is false for a list's items and its full groups.

    `member_indptr` and `members` are the items of each group in CSR form.
    """
    mask, counts = np.ones((len(lists), n_items), np.bool_), np.zeros(len(limits), np.int32)
    for row in range(len(lists)):
        selected = lists[row][lists[row] >= 0]
        for item in selected:
            mask[row, item] = False
            _count_groups(counts, group_indptr, groups, item, 1)
        for item in selected if len(groups) else selected[:0]:
            for group in groups[group_indptr[item] : group_indptr[item + 1]]:
                if counts[group] >= limits[group]:
                    for entry in range(member_indptr[group], member_indptr[group + 1]):
                        mask[row, members[entry]] = False
                counts[group] = 0
    return mask
