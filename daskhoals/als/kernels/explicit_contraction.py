"""Products with Tucker matrices ``M(c)`` that are built explicitly, one per context combination.

``core_contraction`` multiplies each row by every core slice. If the core has many slices and each
combination has many fibers, building ``M(c)`` once and applying it to those fibers is far cheaper.
"""

from collections.abc import Iterator

import numpy as np

from daskhoals.kernels.csr import CsrMatrix, build_indptr
from daskhoals.kernels.simd import allocate_aligned

# The size limit of all matrices together (64 MiB), which equals that of a block's dense rows.
MAX_ELEMENT_COUNT = 2**24
# Approximate costs, in multiply-adds of a large matrix product: one multiply-add of the fiber
# kernels, gathering or scattering one element, and the Python overhead of one combination.
FIBER_KERNEL_COST, INDEXING_COST, COMBINATION_COST = 3, 40, 400_000


def is_explicit_form_cheaper(fiber_index: CsrMatrix, vectors: np.ndarray, core: np.ndarray) -> bool:
    """Return whether building ``M(c)`` takes less time than the factored products."""
    row_rank, slice_count, column_rank = core.shape
    matrix_size, fiber_count = row_rank * column_rank, len(fiber_index.indices)
    factored_cost = (
        fiber_index.n_rows * core.size + FIBER_KERNEL_COST * fiber_count * slice_count * column_rank
    )
    explicit_cost = len(vectors) * (core.size + COMBINATION_COST) + fiber_count * (
        matrix_size + INDEXING_COST * (row_rank + column_rank)
    )
    return explicit_cost < factored_cost and len(vectors) * matrix_size <= MAX_ELEMENT_COUNT


def apply_explicit_matrices(
    rows: np.ndarray, fiber_index: CsrMatrix, vectors: np.ndarray, core: np.ndarray
) -> np.ndarray:
    """Return ``rows[i] @ M(c)`` for each fiber (i, c)."""
    matrices = _build_matrices(vectors, core)
    fiber_rows = allocate_aligned(len(fiber_index.indices), core.shape[2])
    # NumPy scatters whole rows several times faster as single elements of a void type.
    row_type = np.dtype((np.void, fiber_rows.itemsize * core.shape[2]))
    out = fiber_rows.view(row_type).ravel()
    for combination, fibers, row_indices in _group_by_combination(fiber_index, len(vectors)):
        products = np.matmul(rows.take(row_indices, 0), matrices[combination], dtype=np.float32)
        out.put(fibers, products.view(row_type))
    return fiber_rows


def apply_explicit_row_adjoint(
    fiber_rows: np.ndarray, fiber_index: CsrMatrix, vectors: np.ndarray, core: np.ndarray
) -> np.ndarray:
    """Return, for each row, the sum of ``fiber_row @ M(c).T`` over its fibers."""
    matrices = _build_matrices(vectors, core)
    rows = np.zeros((fiber_index.n_rows, len(core)), np.float32)
    for combination, fibers, row_indices in _group_by_combination(fiber_index, len(vectors)):
        rows[row_indices] += fiber_rows.take(fibers, 0) @ matrices[combination].T
    return rows


def sum_outer_products(
    rows: np.ndarray, fiber_rows: np.ndarray, fiber_index: CsrMatrix, combination_count: int
) -> np.ndarray:
    """Return the gradient of ``sum(fiber_row * (row @ M(c)))`` with respect to each ``M(c)``."""
    sums = np.zeros((combination_count, rows.shape[1], fiber_rows.shape[1]), np.float32)
    for combination, fibers, row_indices in _group_by_combination(fiber_index, combination_count):
        sums[combination] = rows.take(row_indices, 0).T @ fiber_rows.take(fibers, 0)
    return sums


def _build_matrices(vectors: np.ndarray, core: np.ndarray) -> np.ndarray:
    return np.tensordot(vectors, core, (1, 1))


def _group_by_combination(
    fiber_index: CsrMatrix, combination_count: int
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yield each combination that has fibers, their indices, and their distinct row indices."""
    # NumPy sorts integers of up to 16 bits in linear time.
    keys = fiber_index.indices.astype(np.min_scalar_type(combination_count))
    order, counts = keys.argsort(kind="stable"), np.bincount(keys, minlength=combination_count)
    row_indices, bounds = fiber_index.get_row_indices()[order], build_indptr(counts).tolist()
    for combination in np.flatnonzero(counts).tolist():
        fibers = slice(bounds[combination], bounds[combination + 1])
        yield combination, order[fibers], row_indices[fibers]
