"""Selection of a list from a ranking, under limits per group and a similarity penalty.

A greedy step adds the item with the top ``(1 - diversity) * relevance - diversity * similarity``
among those whose groups are all below their limits. This is maximal marginal relevance (Carbonell
and Goldstein, 1998). The similarity is the largest cosine to a selected item, and at least 0, so
an item's relevance bounds the value of all later items. A prefix of the ranking therefore often
determines the result, and the kernel reports when it does not.
"""

import numpy as np

from daskhoals.kernels.jit import compile_inline, compile_kernel

# The item at a position of a ranking that only a deeper search can determine. The padding is -1.
UNDETERMINED = -2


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


@compile_inline
def _compute_cosine(vectors: np.ndarray, item: int, other: int) -> np.float32:
    cosine = np.float32(0)
    for k in range(vectors.shape[1]):
        cosine += vectors[item, k] * vectors[other, k]
    return cosine


@compile_kernel
def extend_lists(
    rows: np.ndarray,
    ranked_items: np.ndarray,
    ranked_scores: np.ndarray,
    relevances: np.ndarray,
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
    relevances : (len(rows), depth) float32
        The descending score that stands for each position. Without boosts it is `ranked_scores`.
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
                    np.float64(relevances[index, position]) - relevances[index, 0]
                )
                if item < 0 or bound <= best_value:
                    is_determined = item != UNDETERMINED or bound <= best_value
                    break
                if _has_full_group(counts, limits, group_indptr, groups, item):
                    compared_counts[position] = -1
                if compared_counts[position] < 0:
                    first += position == first
                    continue
                for selected in range(compared_counts[position], length * (diversity > 0)):
                    if bound - diversity * similarities[position] <= best_value:
                        break
                    cosine = _compute_cosine(vectors, item, items[row, selected])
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
def draw_lists(
    rows: np.ndarray,
    ranked_items: np.ndarray,
    ranked_scores: np.ndarray,
    relevances: np.ndarray,
    is_full_ranking: bool,
    group_indptr: np.ndarray,
    groups: np.ndarray,
    limits: np.ndarray,
    diversity: float,
    vectors: np.ndarray,
    score_weights: np.ndarray,
    items: np.ndarray,
    scores: np.ndarray,
    propensities: np.ndarray,
    log_ranks: np.ndarray,
    temperature: float,
    pool_size: int,
    uniforms: np.ndarray,
) -> np.ndarray:
    """Draw the lists of `rows` from their start. Return a mask of the unfinished ones.

    The pool is the first `pool_size` selectable items, and is refilled only when it is empty. Its
    positions have the weights ``rank ** (-1 / temperature)``. With `diversity`, its items take
    these positions in descending order of their marginal relevance. The parameters up to `scores`
    are those of `extend_lists`.

    Parameters
    ----------
    propensities : (n_lists, n) float64
        Receives the probability of each draw.
    log_ranks : (len(rows), depth) float64
        The ascending logarithm of ``rank / boost`` at each position.
    uniforms : (n_lists, n) float64
        A random number in [0, 1) for each draw.
    """
    depth, n = ranked_items.shape[1], items.shape[1]
    counts, is_unfinished = np.zeros(len(limits), np.int32), np.zeros(len(rows), np.bool_)
    pool, order = np.empty(pool_size, np.int64), np.empty(pool_size, np.int64)
    weights, values, similarities = np.empty(depth), np.empty(depth), np.empty(depth, np.float32)
    for index, row in enumerate(rows):
        ranking, length, size, end = ranked_items[index], 0, 0, 0
        while length < n:
            compared_count = length - 1  # The selected items that `similarities` covers.
            if size == 0:
                compared_count = 0
                while size < pool_size and end < depth and ranking[end] >= 0:
                    if not _has_full_group(counts, limits, group_indptr, groups, ranking[end]):
                        pool[size], order[size], weights[end], similarities[end] = end, end, 0, 0
                        size += 1
                    end += 1
                if size < pool_size:
                    is_last = is_full_ranking if end == depth else ranking[end] != UNDETERMINED
                    is_unfinished[index] = not is_last
                    if size == 0 or not is_last:
                        break
            if weights[pool[0]] < 1e-100:  # The weights are new, or are close to an underflow.
                for position in pool[:size]:
                    log_ratio = log_ranks[index, pool[0]] - log_ranks[index, position]
                    weights[position] = np.exp(log_ratio / temperature)
            total = 0.0
            for position in pool[:size]:
                total += weights[position]
            slot, remainder = 0, uniforms[row, length] * total
            while slot + 1 < size and remainder >= weights[pool[slot]] and weights[pool[slot + 1]]:
                remainder -= weights[pool[slot]]
                slot += 1
            drawn = pool[slot]
            if diversity > 0:
                for position in pool[:size]:
                    for other in items[row, compared_count:length]:
                        cosine = _compute_cosine(vectors, ranking[position], other)
                        similarities[position] = max(similarities[position], cosine)
                    relevance = np.float64(relevances[index, position]) - relevances[index, 0]
                    values[position] = (
                        score_weights[row] * relevance - diversity * similarities[position]
                    )
                _sort_positions(order[:size], values)
                drawn = order[slot]
            items[row, length], scores[row, length] = ranking[drawn], ranked_scores[index, drawn]
            propensities[row, length] = weights[pool[slot]] / total
            _count_groups(counts, group_indptr, groups, ranking[drawn], 1)
            length += 1
            weights[drawn] = -1
            if len(groups):
                for position in pool[:size]:
                    if _has_full_group(counts, limits, group_indptr, groups, ranking[position]):
                        weights[position] = -1
            if diversity > 0:
                _remove_positions(order[:size], weights)
            size = _remove_positions(pool[:size], weights)
        for position in range(length):
            _count_groups(counts, group_indptr, groups, items[row, position], -1)
    return is_unfinished


@compile_inline
def _sort_positions(positions: np.ndarray, values: np.ndarray) -> None:
    """Sort nearly sorted `positions` by insertion: by descending value, and then ascending."""
    for stop in range(1, len(positions)):
        slot, position = stop, positions[stop]
        while slot and (-values[position], position) < (
            -values[positions[slot - 1]],
            positions[slot - 1],
        ):
            positions[slot] = positions[slot - 1]
            slot -= 1
        positions[slot] = position


@compile_inline
def _remove_positions(positions: np.ndarray, weights: np.ndarray) -> int:
    """Move the `positions` whose weight is not negative to the front, and return their count."""
    count = 0
    for position in positions:
        positions[count] = position
        count += weights[position] >= 0
    return count


@compile_kernel
def count_ranks(score_matrix: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Return the rank, from 1, of each of `items` in each row. The lower code wins a tie."""
    ranks = np.empty((len(score_matrix), len(items)), np.int64)
    for row in range(len(score_matrix)):
        for column, item in enumerate(items):
            earlier, later = score_matrix[row, :item], score_matrix[row, item:]
            score, rank = later[0], 1
            for other in range(len(earlier)):
                rank += earlier[other] >= score
            for other in range(len(later)):
                rank += later[other] > score
            ranks[row, column] = rank
    return ranks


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
