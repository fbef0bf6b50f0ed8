"""One partition's part of an unfolding, as a SciPy matrix without the empty columns.

Partitions are ranges of users, so only the columns of the user unfolding span several partitions.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import CsrMatrix
from daskhoals.kernels.dense import add_row
from daskhoals.kernels.jit import compile_kernel, require_contiguous
from daskhoals.kernels.unfoldings import (
    unfold_context_mode,
    unfold_fiber_by_item,
    unfold_user_by_item,
)

PROJECTION_CHUNK_ELEMENTS = 1 << 21  # Limits the temporary array of `project_core` to 16 MiB.


class UserUnfolding(NamedTuple):
    """A users x non-empty columns `matrix`, and `keys` that identify columns across partitions."""

    matrix: csr_array
    keys: np.ndarray


def build_user_unfolding(cells: Cells, n_items: int, mean: float) -> UserUnfolding:
    """Return the partition's rows of the user unfolding of ``values - mean``."""
    columns, keys = pd.factorize(cells.contexts.astype(np.int64) * n_items + cells.items)
    matrix = CsrMatrix(cells.indptr, columns, cells.values)
    return UserUnfolding(_convert_to_scipy(matrix, mean, len(keys)), keys)


def build_item_unfolding(cells: Cells, n_items: int, mean: float) -> csr_array:
    """Return the transposed item unfolding, with one row per (user, combination) fiber."""
    return _convert_to_scipy(unfold_fiber_by_item(cells), mean, n_items)


def build_context_unfolding(
    cells: Cells, levels: np.ndarray, other_mode_codes: np.ndarray, n_levels: int, mean: float
) -> csr_array:
    """Return the result of `unfold_context_mode` as a SciPy matrix of ``values - mean``."""
    return _convert_to_scipy(unfold_context_mode(cells, levels, other_mode_codes), mean, n_levels)


def build_slice_matrices(cells: Cells, n_items: int, n_slices: int) -> tuple[csr_array, ...]:
    """Return the user x item matrix of each combination."""
    order = np.argsort(cells.contexts, kind="stable")
    boundaries = np.searchsorted(cells.contexts[order], np.arange(1, n_slices))
    matrix = unfold_user_by_item(cells)
    return tuple(
        _convert_to_scipy(
            matrix.take_entries(entries.searchsorted(cells.indptr), entries), 0.0, n_items
        )
        for entries in np.split(order, boundaries)
    )


def project_core(
    cells: Cells, users: np.ndarray, items: np.ndarray, context_products: np.ndarray, mean: float
) -> np.ndarray:
    """Return the partition's term of the tensor multiplied by the transpose of every factor.

    `context_products` is the Kronecker product of each combination's context rows. The result has
    shape (user rank, product of context ranks * item rank), with the item axis varying fastest.
    """
    items, context_products = require_contiguous(items), require_contiguous(context_products)
    width = items.shape[1] * context_products.shape[1]
    core, chunk_size = np.zeros((users.shape[1], width)), max(1, PROJECTION_CHUNK_ELEMENTS // width)
    indptr, *arrays = map(
        require_contiguous, (cells.indptr, cells.contexts, cells.items, cells.values)
    )
    for start in range(0, cells.n_users, chunk_size):
        rows = _project_rows(
            indptr[start : start + chunk_size + 1], *arrays, mean, items, context_products
        )
        core += users[start : start + chunk_size].T @ rows.reshape(-1, width)
    return core


def _convert_to_scipy(matrix: CsrMatrix, mean: float, n_columns: int) -> csr_array:
    """Return `matrix` in float64, with `mean` subtracted from its stored values."""
    centered = np.subtract(matrix.values, mean, dtype=np.float64)
    index_dtype = np.int32 if len(centered) < 2**31 else np.int64
    arrays = centered, matrix.indices.astype(index_dtype), matrix.indptr.astype(index_dtype)
    return csr_array(arrays, shape=(matrix.n_rows, n_columns))


@compile_kernel
def _project_rows(
    indptr: np.ndarray,
    contexts: np.ndarray,
    item_codes: np.ndarray,
    values: np.ndarray,
    mean: float,
    items: np.ndarray,
    context_products: np.ndarray,
) -> np.ndarray:
    """Contract each user's entries with `items` and `context_products`, one fiber at a time."""
    rank, width = items.shape[1], context_products.shape[1]
    rows, fiber = np.zeros(((len(indptr) - 1) * width, rank)), np.zeros((1, rank))
    for user in range(len(indptr) - 1):
        for cell in range(indptr[user], indptr[user + 1]):
            context = contexts[cell]
            add_row(fiber, 0, values[cell] - mean, items, item_codes[cell])
            if cell + 1 == indptr[user + 1] or contexts[cell + 1] != context:
                for s in range(width):
                    add_row(rows, user * width + s, context_products[context, s], fiber, 0)
                for r in range(rank):
                    fiber[0, r] = 0.0
    return rows
