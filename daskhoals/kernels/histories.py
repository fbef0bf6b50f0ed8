"""The users' histories in the order of time, and the recency of each cell."""

from typing import NamedTuple

import numpy as np

from daskhoals.kernels.block_construction import NO_TIME, filter_cells
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import build_indptr, find_run_boundaries
from daskhoals.kernels.hashing import compute_pair_keys, draw_uniform
from daskhoals.kernels.jit import compile_kernel, require_contiguous

# The number of a user's latest items that co-occurrence counts. A history of n items has n**2
# pairs, so this bounds the work at 1,000 pairs per cell, even for a bot with a million items.
MAX_HISTORY_LENGTH = 1000


class Histories(NamedTuple):
    """The distinct items of each user, from the earliest to the latest.

    Attributes
    ----------
    indptr : (n_users + 1,) int64
    items : (nnz,) int32
    times : (nnz,) float64
        The Unix time of the user's latest event with the item. It is 0 without a time column.
    """

    indptr: np.ndarray
    items: np.ndarray
    times: np.ndarray


def mask_interactions(cells: Cells) -> np.ndarray:
    """Mask the cells that show interest: every rating, and every positive implicit amount."""
    return (cells.values > 0) | (cells.weights is not None)


def order_histories(cells: Cells, max_length: int = MAX_HISTORY_LENGTH) -> Histories:
    """Return the latest `max_length` distinct items that each user has interacted with.

    Items with equal times are in a pseudorandom order that does not depend on the user's code, so
    a long history without times is sampled uniformly.
    """
    cells = filter_cells(cells, mask_interactions(cells))
    pairs, pair_indices = np.unique(compute_pair_keys(cells), return_inverse=True)
    users, items = (pairs >> 32) - cells.start, pairs.astype(np.int32)
    times = np.zeros(len(pairs), np.int64)
    if cells.times is not None:
        times[:] = NO_TIME
        np.maximum.at(times, pair_indices, cells.times)
    lengths = np.bincount(users, minlength=cells.n_users)
    order = np.lexsort([draw_uniform(0, items, lengths[users]), times, users])
    order = order[lengths.cumsum()[users] - np.arange(len(users)) <= max_length]
    indptr = build_indptr(np.minimum(lengths, max_length))
    return Histories(indptr, items[order], times[order].astype(np.float64))


def order_events(events: Cells) -> Histories:
    """Return the items of each user's positive `events` by time, without immediate repeats.

    Items with equal times are in a pseudorandom order that does not depend on the user's code.
    """
    assert events.times is not None
    lengths = np.diff(events.indptr)
    keys = events.times + 0.5 * draw_uniform(0, events.items, np.repeat(lengths, lengths))
    indptr, order = np.zeros_like(events.indptr), np.empty(len(keys), np.int64)
    _sort_events(
        *map(require_contiguous, (events.indptr, events.items, events.values, keys)), indptr, order
    )
    order = order[: indptr[-1]]
    return Histories(indptr, events.items[order], events.times[order].astype(np.float64))


@compile_kernel
def _sort_events(
    indptr: np.ndarray,
    items: np.ndarray,
    values: np.ndarray,
    keys: np.ndarray,
    sorted_indptr: np.ndarray,
    order: np.ndarray,
) -> None:
    count = 0
    for user in range(len(indptr) - 1):
        previous, start = -1, indptr[user]
        for event in start + np.argsort(keys[start : indptr[user + 1]]):
            if values[event] > 0 and items[event] != previous:
                order[count], previous = event, items[event]
                count += 1
        sorted_indptr[user + 1] = count


def count_later_cells(cells: Cells) -> np.ndarray:
    """Return, for each cell, the number of its user's cells with a later time (0 without times)."""
    later_counts = np.zeros(len(cells.items), np.int64)
    if cells.times is not None and len(later_counts):
        users = cells.compute_row_indices()
        order = np.lexsort([cells.times, users])
        runs = find_run_boundaries(users, cells.times[order])
        later_counts[order] = cells.indptr[users + 1] - np.repeat(runs[1:], np.diff(runs))
    return later_counts


def compute_history_weights(cells: Cells, recency: float) -> np.ndarray:
    """Weight each cell by ``log2(1 + amount) / (1 + later_cell_count) ** recency``.

    A rating has the amount 1, and a negative amount counts as 0.
    """
    amounts = np.log2(1 + cells.values.clip(0).astype(np.float64)) if cells.weights is None else 1
    return (amounts * (1.0 + count_later_cells(cells)) ** -recency).astype(np.float32)
