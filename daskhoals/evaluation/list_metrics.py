"""Novelty and intra-list diversity, which describe the lists and ignore the test events.

Both are defined by the training history alone, so their values are comparable between models.
"""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from daskhoals.evaluation.metrics import LIST_METRICS, Metric
from daskhoals.kernels.jit import compile_kernel
from daskhoals.model.fitted_model import FittedModel


def get_list_length(metrics: Sequence[Metric]) -> int:
    """Return the number of items per list that `fill_list_metrics` needs, which may be 0."""
    return max((metric.k for metric in metrics if metric.kind in LIST_METRICS), default=0)


def fill_list_metrics(
    model: FittedModel, lists: np.ndarray, metrics: Sequence[Metric], sums: np.ndarray
) -> None:
    """Write the novelty and diversity of `lists` into their rows of `sums`.

    `lists` holds item codes, padded with -1. A code past the model's is an item without users.
    `sums` has the shape (2, n_metrics, n_lists). An empty list has the denominator 0, and a model
    without history gives NaN.
    """
    users_by_item = _build_users_by_item(model)
    lists = lists.clip(max=model.n_items)
    for row, metric in enumerate(metrics):
        if metric.kind in LIST_METRICS:
            compute = compute_novelty if metric.kind == "novelty" else compute_diversity
            is_filled = (lists[:, 0] >= 0).astype(float)
            sums[0, row] = (
                np.nan
                if users_by_item is None
                else compute(lists[:, : metric.k], users_by_item) * is_filled
            )
            sums[1, row] = is_filled


def _build_users_by_item(model: FittedModel) -> csr_array | None:
    """Return a Boolean matrix of each item's users, with an empty last row for unknown items."""
    if (cells := model.cells) is None:
        return None
    is_event = (cells.values != 0) | (not model.schema.implicit)
    entries = cells.items[is_event], cells.compute_row_indices()[is_event]
    return csr_array((is_event[is_event], entries), (model.n_items + 1, cells.n_users))


def compute_novelty(lists: np.ndarray, users_by_item: csr_array) -> np.ndarray:
    """Return each list's mean of ``-log2(fraction of the users who have the item)``.

    An item without users counts as having one.
    """
    user_count = max(np.count_nonzero(np.bincount(users_by_item.indices)), 1)
    information = np.log2(user_count / np.diff(users_by_item.indptr).clip(1))
    is_filled = lists >= 0
    return (information[lists] * is_filled).sum(axis=1) / is_filled.sum(axis=1).clip(1)


def compute_diversity(lists: np.ndarray, users_by_item: csr_array) -> np.ndarray:
    """Return each list's mean of ``1 - cosine`` over its pairs of items, or 0 without a pair.

    The cosine of two items is that of their sets of users.
    """
    lengths = (lists >= 0).sum(axis=1)
    totals = _sum_distances(
        np.ascontiguousarray(lists, np.int64),
        np.argsort(lists, axis=None, kind="stable"),
        users_by_item.indptr.astype(np.int64),
        users_by_item.indices.astype(np.int32, copy=False),
        users_by_item.shape[1],
    )
    return totals / (lengths * (lengths - 1) / 2).clip(1)


@compile_kernel
def _sum_distances(
    lists: np.ndarray, order: np.ndarray, indptr: np.ndarray, users: np.ndarray, n_users: int
) -> np.ndarray:
    """Sum the distances within each list, visiting the flat positions in `order`, by item.

    Each distinct pair costs one pass over the users of its less popular item.
    """
    totals, distances = np.zeros(len(lists)), np.zeros(len(indptr) - 1)
    # The latest item that each user has, and the latest item whose distance `distances` holds.
    user_marks, distance_marks = np.full(n_users, -1, np.int32), np.full(len(distances), -1)
    marked_item = -1
    for position in order:
        row, column = divmod(position, lists.shape[1])
        item = lists[row, column]
        if item < 0:
            continue
        if item != marked_item:
            marked_item = item
            for entry in range(indptr[item], indptr[item + 1]):
                user_marks[users[entry]] = item
        size = indptr[item + 1] - indptr[item]
        for other_column in range(lists.shape[1]):
            other = lists[row, other_column]
            if other < 0:
                break
            other_size = indptr[other + 1] - indptr[other]
            if other_size > size or (other_size == size and other_column >= column):
                continue
            if distance_marks[other] != item:
                common_count = 0
                for entry in range(indptr[other], indptr[other + 1]):
                    common_count += user_marks[users[entry]] == item
                distances[other] = 1 - common_count / np.sqrt(max(size * other_size, 1))
                distance_marks[other] = item
            totals[row] += distances[other]
    return totals
