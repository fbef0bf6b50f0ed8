"""The steps of subspace iteration on a matrix of preferences.

``A`` is 1 where an entry is positive, and is divided by the fourth roots of the entry counts of its
row and of its column. That scaling reduces the influence of long rows and columns about as much
as the saturating confidence weights of ALS do.
"""

from collections.abc import Sequence
from itertools import pairwise, starmap

import numpy as np
from scipy.linalg import cholesky
from scipy.linalg.lapack import dtrtri

from daskhoals.als.kernels.factors import limit_thread_count
from daskhoals.als.kernels.row_gather import accumulate_rows
from daskhoals.execution.threads import map_on_threads
from daskhoals.kernels.csr import CsrMatrix
from daskhoals.kernels.jit import compile_kernel, require_contiguous
from daskhoals.kernels.simd import (
    LANES,
    allocate_aligned,
    compare_greater,
    disable_loop_unrolling,
    get_pointer,
    load_masked,
    load_vector,
    make_lane_mask,
    prefetch_address,
    require_aligned,
    splat_scalar,
    store_vector,
)

# Added to a Gram matrix, as a fraction of its trace. It exceeds the rounding error of float32, so
# that linearly dependent columns do not break the Cholesky factorization.
GRAM_JITTER = 1e-6
# The shift as a fraction of the smallest Rayleigh quotient. At 0.5, the null space would decay no
# faster than the last component.
SHIFT_FRACTION = 0.42
PREFETCH_DISTANCE = 8  # In entries, which covers the latency of main memory.


def compute_cholesky_pair(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower Cholesky factor of a semidefinite ``gram``, and the factor's inverse."""
    jitter = GRAM_JITTER * float(np.trace(gram)) + 1e-30
    lower = cholesky(gram + jitter * np.eye(len(gram)), lower=True, check_finite=False)
    return lower, dtrtri(lower, lower=True)[0]


def multiply_normal_matrix(matrices: Sequence[CsrMatrix], vectors: np.ndarray) -> np.ndarray:
    """Return ``A.T @ A @ vectors`` for the rows in ``matrices``, without the column scaling.

    The width of ``vectors`` must be a multiple of ``LANES``.
    """
    vectors, product = require_aligned(vectors), allocate_aligned(*vectors.shape)
    product[:] = 0
    scratch = allocate_aligned(2, vectors.shape[1])
    for matrix in matrices:
        arrays = map(require_contiguous, (matrix.indptr, matrix.indices, matrix.values))
        _accumulate_normal_product(*arrays, vectors, product, scratch)
    return product


def update_subspace(
    vectors: np.ndarray,
    product: np.ndarray,
    column_nnz: np.ndarray,
    rank: int,
    is_shifted: bool,
    is_last: bool,
    thread_count: int = 1,
) -> np.ndarray:
    """Return the next iterate from ``product = multiply_normal_matrix(..., vectors)``.

    An iterate is an orthonormal basis times the column scaling, padded with zero columns. The last
    one is divided by the scaling instead, which gives the scale of a factor, and is not padded.
    ``is_shifted`` subtracts a constant from the eigenvalues, which about doubles the rate of
    convergence. It requires that ``vectors`` is an iterate. Every product waits for this task, so
    it may use ``thread_count`` otherwise idle threads.
    """
    roots = np.sqrt(np.maximum(column_nnz, 1), dtype=np.float32)[:, None]
    shift = np.einsum("ij,ij->j", vectors, product)[:rank].min() * SHIFT_FRACTION * is_shifted
    basis = np.empty_like(product)
    result = allocate_aligned(len(basis), rank if is_last else basis.shape[1])
    thread_count = limit_thread_count(thread_count, basis)
    bounds = np.linspace(0, len(basis), thread_count + 1, dtype=int).tolist()
    chunks = list(starmap(slice, pairwise(bounds)))

    def compute_basis_gram(chunk: slice) -> np.ndarray:
        rows = np.multiply(vectors[chunk], -shift * roots[chunk], out=basis[chunk])
        rows += product[chunk]
        rows *= 1 / np.sqrt(roots[chunk])
        return rows.T @ rows

    def orthonormalize_rows(chunk: slice) -> None:
        rows = np.matmul(basis[chunk], transform, out=result[chunk])
        rows *= np.sqrt(roots[chunk]) if is_last else 1 / np.sqrt(roots[chunk])

    gram = np.sum(map_on_threads(compute_basis_gram, chunks, thread_count), axis=0)
    transform = np.zeros((basis.shape[1], result.shape[1]), np.float32)
    transform[:rank, :rank] = compute_cholesky_pair(gram[:rank, :rank])[1].T
    map_on_threads(orthonormalize_rows, chunks, thread_count)
    return result


@compile_kernel
def _accumulate_normal_product(
    indptr: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    vectors: np.ndarray,
    product: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Sum the vectors of each row's columns, and add that sum to the same columns' products."""
    disable_loop_unrolling()
    width, zero = vectors.shape[1], splat_scalar(np.float32(0))
    source, out, indices = get_pointer(vectors), get_pointer(product), get_pointer(columns)
    row_sum, scales = get_pointer(scratch[0]), get_pointer(scratch[1])
    for row in range(len(indptr) - 1):
        start, stop = indptr[row], indptr[row + 1]
        scale = splat_scalar(np.float32(1 / np.sqrt(np.float32(stop - start))))
        for lane in range(0, width, LANES):
            store_vector(row_sum, lane, zero)
        for entry in range(start, stop, LANES):
            count = min(stop - entry, LANES)
            value = load_masked(get_pointer(values), entry, len(values) - entry)
            store_vector(scales, 0, compare_greater(value * make_lane_mask(count), zero) * scale)
            accumulate_rows(source, width, indices, entry, count, scales, row_sum)
        for entry in range(start, stop):
            offset = indices[entry] * width
            next_offset = indices[min(entry + PREFETCH_DISTANCE, len(values) - 1)] * width
            for lane in range(0, width if values[entry] > 0 else 0, LANES):
                prefetch_address(out, next_offset + lane)
                total = load_vector(out, offset + lane) + load_vector(row_sum, lane)
                store_vector(out, offset + lane, total)
