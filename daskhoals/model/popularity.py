"""Item popularity in each context, by which items are ranked for cold users.

Popularity is a combination x item ``CsrMatrix`` of sums over users. Its ``values`` are the number
of users with a positive value, or the sum of the ratings. Its ``weights`` are the number of users
with an observed entry.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import CsrMatrix, locate_rows, renumber_keys

# The number of pseudo-ratings at the global mean that are added to each item's ratings, so that an
# item with one high rating does not get the highest mean.
RATING_DAMPING = 5.0


def sum_over_contexts(
    popularity: CsrMatrix, field: np.ndarray, weights: np.ndarray, n_items: int
) -> np.ndarray:
    """Sum `field`, a per-entry array of `popularity`, over combinations weighted by `weights`."""
    used = np.flatnonzero(weights)
    indptr, entries = locate_rows(popularity.indptr, used)
    values = field[entries] * np.repeat(weights[used], np.diff(indptr))
    return np.bincount(popularity.indices[entries], values, n_items).astype(np.float32)


def compute_mean_ratings(
    popularity: CsrMatrix, weights: np.ndarray, n_items: int
) -> tuple[np.ndarray, float]:
    """Return each item's damped mean rating in the weighted combinations, and the global mean."""
    weights = np.abs(weights) / np.abs(weights).max(initial=1e-30)
    totals = sum_over_contexts(popularity, popularity.values, weights, n_items)
    counts = sum_over_contexts(popularity, popularity.weights, weights, n_items)
    mean = float(totals.sum(dtype=np.float64) / max(counts.sum(dtype=np.float64), 1e-30))
    return (totals + RATING_DAMPING * mean) / (counts + RATING_DAMPING), mean


def count_popularity(cells: Cells, n_combinations: int, n_items: int, decayed: bool) -> CsrMatrix:
    """Compute the popularity in `cells`. An entry counts as 1, or less if it has decayed."""
    counts = None
    if cells.weights is None:
        totals = cells.values.clip(0, 1) if decayed else cells.values > 0
    elif decayed:
        counts = cells.weights.clip(0, 1)
        totals = cells.values * counts
    else:
        totals = cells.values
    return _sum_duplicates(cells.contexts, cells.items, totals, counts, n_combinations, n_items)


def add_popularity(matrices: Iterable[CsrMatrix], n_items: int) -> CsrMatrix:
    """Sum the popularity matrices of disjoint users, holding few of them at a time."""
    pending: list[CsrMatrix] = []
    for matrix in matrices:
        pending.append(matrix)
        if sum(len(part.indices) for part in pending) > 4 * len(pending[0].indices):
            pending = [_add_matrices(pending, n_items)]
    return pending[0] if len(pending) == 1 else _add_matrices(pending, n_items)


def _add_matrices(matrices: Sequence[CsrMatrix], n_items: int) -> CsrMatrix:
    n_combinations = len(matrices[0].indptr) - 1
    rows = [matrix.get_row_indices() for matrix in matrices]
    items = np.concatenate([matrix.indices for matrix in matrices])
    totals = np.concatenate([matrix.values for matrix in matrices])
    counts = np.concatenate([matrix.weights for matrix in matrices])
    return _sum_duplicates(np.concatenate(rows), items, totals, counts, n_combinations, n_items)


def replace_popularity(popularity: CsrMatrix, removed: CsrMatrix, added: CsrMatrix) -> CsrMatrix:
    """Return ``popularity - removed + added``, where `added` has every entry of `removed`."""
    keys, added_keys = popularity.compute_keys(), added.compute_keys()
    positions = keys.searchsorted(added_keys)
    is_new = np.append(keys, -1)[positions] != added_keys
    new_positions = positions + is_new.cumsum() - is_new
    removed_entries = added_keys.searchsorted(removed.compute_keys())
    sums = []
    for total, before, after in zip(popularity[2:], removed[2:], added[2:]):
        change = after.copy()
        change[removed_entries] -= before
        sums.append(np.insert(total, positions[is_new], 0))
        sums[-1][new_positions] += change
    indices = np.insert(popularity.indices, positions[is_new], added.indices[is_new])
    indptr = popularity.indptr + np.flatnonzero(is_new).searchsorted(added.indptr)
    return CsrMatrix(indptr, indices, *sums)


def _sum_duplicates(
    rows: np.ndarray,
    items: np.ndarray,
    totals: np.ndarray,
    counts: np.ndarray | None,
    n_rows: int,
    n_items: int,
) -> CsrMatrix:
    """Build a CSR matrix that sums `totals` and `counts` (1 if None) by row and item."""
    keys, inverse_indices = renumber_keys(rows * np.int64(n_items) + items, n_rows * n_items)
    sums = (
        np.bincount(inverse_indices, field, len(keys)).astype(np.float32)
        for field in (totals, counts)
    )
    indptr = np.searchsorted(keys, np.arange(n_rows + 1) * n_items)
    return CsrMatrix(indptr, (keys % n_items).astype(np.int32), *sums)
