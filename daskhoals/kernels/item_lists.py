"""Selection of users from a block of `Cells`, and of each user's items."""

import numpy as np

from daskhoals.kernels.block_construction import take_array_rows
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import CsrMatrix, locate_row_range, locate_rows
from daskhoals.kernels.jit import compile_kernel, require_contiguous


def sum_by_item(cells: Cells, values: np.ndarray) -> CsrMatrix:
    """Sum the per-entry `values` over contexts into a user x item matrix with sorted indices."""
    keys, inverse_indices = np.unique(
        cells.compute_row_indices().astype(np.int64) << 32 | cells.items, return_inverse=True
    )
    indptr = np.searchsorted(keys >> 32, np.arange(cells.n_users + 1))
    return CsrMatrix(
        indptr, keys.astype(np.int32), np.bincount(inverse_indices, values).astype(np.float32)
    )


def take_users(cells: Cells, users: np.ndarray) -> Cells:
    """Copy the entries of `users`, renumbered from 0. A user index of -1 gives an empty row."""
    indptr, entries = locate_rows(cells.indptr, users)
    return Cells(0, indptr, *take_array_rows(cells.entry_arrays, entries))


def slice_users(cells: Cells, start: int, stop: int) -> Cells:
    """Return the users ``start:stop``, renumbered from 0, without copying their entries."""
    indptr, entries = locate_row_range(cells.indptr, start, stop)
    fields: list = [None if field is None else field[entries] for field in cells.entry_arrays]
    return Cells(0, indptr, *fields)


def get_seen_items(
    cells: Cells, users: np.ndarray, combination_mask: np.ndarray, include_zeros: bool
) -> CsrMatrix:
    """Return the items of each of `users` in the combinations where `combination_mask` is true.

    An item occurs once per entry. Entries with the value 0 are skipped unless `include_zeros`.
    """
    counts = (cells.indptr[users + 1] - cells.indptr[users])[users >= 0]
    indptr, items = np.zeros(len(users) + 1, np.int64), np.empty(counts.sum(), np.int32)
    _collect_seen_items(
        *map(require_contiguous, (cells.indptr, cells.contexts, cells.items, cells.values)),
        require_contiguous(users, np.int64),
        require_contiguous(combination_mask),
        include_zeros,
        indptr,
        items,
    )
    return CsrMatrix(indptr, items[: indptr[-1]])


@compile_kernel
def _collect_seen_items(
    indptr: np.ndarray,
    contexts: np.ndarray,
    items: np.ndarray,
    values: np.ndarray,
    users: np.ndarray,
    combination_mask: np.ndarray,
    include_zeros: bool,
    seen_indptr: np.ndarray,
    seen_items: np.ndarray,
) -> None:
    """Write every item, but advance only past the selected ones, which avoids a branch."""
    count = 0
    for row in range(len(users)):
        if users[row] >= 0:
            for cell in range(indptr[users[row]], indptr[users[row] + 1]):
                seen_items[count] = items[cell]
                count += combination_mask[contexts[cell]] and (include_zeros or values[cell] != 0)
        seen_indptr[row + 1] = count
