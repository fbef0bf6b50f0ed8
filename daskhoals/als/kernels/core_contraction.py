"""Products with the matrices ``M(c)``, which couple user and item components in context ``c``.

With ``v(c)`` the Kronecker (Tucker) or elementwise (CP) product of the context factors' rows::

    Tucker:  M(c) = sum over r of v(c)[r] * core[:, r, :]
    CP:      M(c) = diag(v(c))

``core[:, r, :]`` is a core slice. A fiber is a (row, context combination) pair, and ``fiber_index``
is the sparsity pattern of those pairs. ``apply_context_matrices`` computes ``row @ M(c)`` for each
fiber, and builds ``M(c)`` only where that is cheaper. The three ``apply_*_adjoint`` functions are
its adjoints with respect to the rows, the core and the vectors ``v(c)``.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from daskhoals.als.kernels.explicit_contraction import (
    apply_explicit_matrices,
    apply_explicit_row_adjoint,
    is_explicit_form_cheaper,
    sum_outer_products,
)
from daskhoals.kernels.csr import CsrMatrix
from daskhoals.kernels.decomposition import combine_context_rows
from daskhoals.kernels.jit import compile_kernel, require_contiguous
from daskhoals.kernels.simd import (
    LANES,
    allocate_aligned,
    disable_loop_unrolling,
    get_pointer,
    load_masked,
    reduce_sum,
    splat_scalar,
    store_masked,
)

# Elements of the product of one chunk of rows with the core: 1 MiB, so that it stays in cache.
CHUNK_ELEMENT_COUNT = 2**18
# At high ranks, this minimum amortizes the Python overhead of a chunk.
MIN_CHUNK_ROW_COUNT = 256

# The first arguments of the compiled kernels: indptr, combinations, vectors and is_diagonal.
type FiberArguments = tuple[np.ndarray, np.ndarray, np.ndarray, bool]


class ContextOperator(NamedTuple):
    """The matrices ``M(c)`` of all context combinations, in factored form.

    ``M(c)`` is ``sum(vectors[c, r] * core[:, r])``, or ``before @ diag(vectors[c]) @ after`` if
    ``core`` is None. A missing ``before`` or ``after`` is the identity.
    """

    vectors: np.ndarray
    core: np.ndarray | None
    before: np.ndarray | None = None
    after: np.ndarray | None = None

    def transpose_matrices(self) -> ContextOperator:
        """Return the operator of ``M(c).T``."""
        before, after = (None if side is None else side.T for side in (self.after, self.before))
        core = None if self.core is None else np.ascontiguousarray(self.core.transpose(2, 1, 0))
        return ContextOperator(self.vectors, core, before, after)

    def change_basis(self, before: np.ndarray | None, after: np.ndarray | None) -> ContextOperator:
        """Return the operator of ``before @ M(c) @ after``, if its basis is still unchanged."""
        if self.core is None:
            return ContextOperator(self.vectors, None, before, after)
        row_rank, slice_count, column_rank = self.core.shape
        core = _multiply_optional(self.core.reshape(-1, column_rank), after).reshape(row_rank, -1)
        return ContextOperator(
            self.vectors, _multiply_optional(before, core).reshape(-1, slice_count, column_rank)
        )

    def transform_gram(self, gram: np.ndarray, moments: np.ndarray) -> np.ndarray:
        """Return the fiber rows' Gram matrix from those of the rows and the context vectors."""
        if self.core is None:
            return gram * moments
        weighted = np.tensordot(gram.astype(np.float32), moments.astype(np.float32) @ self.core, 1)
        return np.tensordot(self.core, weighted, ([0, 1], [0, 1])).astype(float)


def build_context_operator(
    core: np.ndarray | None, contexts: Sequence[np.ndarray], combinations: np.ndarray
) -> ContextOperator:
    """Build ``M(c)`` for each row of level codes in ``combinations``.

    ``core`` has shape (user rank, product of the context ranks, item rank), or is None for CP.
    """
    rows = [factor[levels] for factor, levels in zip(contexts, combinations.T)]
    return ContextOperator(
        require_contiguous(combine_context_rows(rows, core is not None), np.float32), core
    )


def to_core_slices(core: np.ndarray | None) -> np.ndarray | None:
    """Convert a core from the layout of ``Decomposition`` to that of ``ContextOperator``."""
    return (
        None
        if core is None
        else require_contiguous(core.reshape(*core.shape[:2], -1).transpose(0, 2, 1), np.float32)
    )


def from_core_slices(core: np.ndarray | None, contexts: Sequence[np.ndarray]) -> np.ndarray | None:
    """Convert a core from the layout of ``ContextOperator`` to that of ``Decomposition``."""
    if core is None:
        return None
    ranks = [factor.shape[1] for factor in contexts]
    return np.ascontiguousarray(core.transpose(0, 2, 1)).reshape(len(core), -1, *ranks)


def compute_context_moments(
    contexts: Sequence[np.ndarray], level_weights: Sequence[np.ndarray], is_tucker: bool
) -> np.ndarray:
    """Return the weighted Gram matrix of ``v(c)`` over all combinations, occurring or not."""
    grams = [
        (factor.T * weights.astype(float)) @ factor
        for factor, weights in zip(contexts, level_weights)
    ]
    return reduce(np.kron if is_tucker else np.multiply, grams)


def apply_context_matrices(
    rows: np.ndarray, fiber_index: CsrMatrix, operator: ContextOperator
) -> np.ndarray:
    """Return ``rows[i] @ M(c)`` for each fiber (i, c), as float32 of shape (fibers, rank)."""
    if (core := _get_explicit_core(fiber_index, operator)) is not None:
        return apply_explicit_matrices(rows, fiber_index, operator.vectors, core)
    rank = operator.vectors.shape[1] if operator.core is None else operator.core.shape[2]
    fiber_rows = allocate_aligned(len(fiber_index.indices), rank)
    for chunk, fiber_arguments, slice_rows in _iterate_chunks(fiber_index, operator):
        _expand_to_fibers(
            *fiber_arguments, _multiply_by_slices(rows[chunk], operator, slice_rows), fiber_rows
        )
    return _multiply_optional(fiber_rows, operator.after)


def apply_row_adjoint(
    fiber_rows: np.ndarray, fiber_index: CsrMatrix, operator: ContextOperator
) -> np.ndarray:
    """Return, for each row, the sum of ``fiber_row @ M(c).T`` over its fibers."""
    if (core := _get_explicit_core(fiber_index, operator)) is not None:
        return apply_explicit_row_adjoint(fiber_rows, fiber_index, operator.vectors, core)
    projection = (
        operator.before if operator.core is None else operator.core.reshape(len(operator.core), -1)
    )
    rows = np.empty(
        (
            len(fiber_index.indptr) - 1,
            _get_slice_row_width(operator) if projection is None else len(projection),
        ),
        np.float32,
    )
    for chunk, slice_rows in accumulate_by_row(fiber_rows, fiber_index, operator):
        rows[chunk] = _multiply_optional(slice_rows, _transpose_optional(projection))
    return rows


def apply_core_adjoint(
    fiber_rows: np.ndarray, fiber_index: CsrMatrix, operator: ContextOperator, rows: np.ndarray
) -> np.ndarray:
    """Return the gradient of ``sum(fiber_row * (row @ M(c)))`` with respect to the core."""
    assert operator.core is not None
    if _get_explicit_core(fiber_index, operator) is not None:
        gradients = sum_outer_products(rows, fiber_rows, fiber_index, len(operator.vectors))
        return np.ascontiguousarray(
            np.tensordot(operator.vectors, gradients, (0, 0)).swapaxes(0, 1)
        )
    sums = np.zeros((len(operator.core), operator.core[0].size))
    for chunk, slice_rows in accumulate_by_row(fiber_rows, fiber_index, operator):
        sums += rows[chunk].T @ slice_rows
    return sums.reshape(operator.core.shape).astype(np.float32)


def apply_context_adjoint(
    fiber_rows: np.ndarray, fiber_index: CsrMatrix, operator: ContextOperator, rows: np.ndarray
) -> np.ndarray:
    """Return the gradient of ``sum(fiber_row * (row @ M(c)))`` with respect to each ``v(c)``."""
    if (core := _get_explicit_core(fiber_index, operator)) is not None:
        gradients = sum_outer_products(rows, fiber_rows, fiber_index, len(operator.vectors))
        return np.tensordot(gradients, core, ([1, 2], [0, 2])).astype(float)
    fiber_rows = require_contiguous(
        _multiply_optional(fiber_rows, _transpose_optional(operator.after)), np.float32
    )
    sums = np.zeros(operator.vectors.shape)
    for chunk, (indptr, combinations, _, is_diagonal), slice_rows in _iterate_chunks(
        fiber_index, operator
    ):
        _accumulate_vector_gradients(
            indptr,
            combinations,
            sums,
            is_diagonal,
            _multiply_by_slices(rows[chunk], operator, slice_rows),
            fiber_rows,
        )
    return sums


def accumulate_by_row(
    fiber_rows: np.ndarray, fiber_index: CsrMatrix, operator: ContextOperator
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield chunks of rows with the sums of ``v(c)[r] * fiber_row`` per row and core slice r.

    The sums have shape (rows, slices * rank). Each chunk overwrites the sums of the previous one.
    """
    fiber_rows = require_contiguous(
        _multiply_optional(fiber_rows, _transpose_optional(operator.after)), np.float32
    )
    for chunk, fiber_arguments, slice_rows in _iterate_chunks(fiber_index, operator):
        _sum_over_fibers(*fiber_arguments, slice_rows, fiber_rows)
        yield chunk, slice_rows


def _get_explicit_core(fiber_index: CsrMatrix, operator: ContextOperator) -> np.ndarray | None:
    """Return the core if the product should build each ``M(c)``, and otherwise None."""
    if operator.core is None or not is_explicit_form_cheaper(
        fiber_index, operator.vectors, operator.core
    ):
        return None
    return operator.core


def _multiply_optional(left: np.ndarray | None, right: np.ndarray | None) -> np.ndarray:
    """Return ``left @ right``, where None on one side is the identity."""
    if left is None:
        assert right is not None
        return right
    return left if right is None else left @ right


def _transpose_optional(matrix: np.ndarray | None) -> np.ndarray | None:
    return None if matrix is None else matrix.T


def _get_slice_row_width(operator: ContextOperator) -> int:
    return operator.vectors.shape[1] if operator.core is None else operator.core[0].size


def _iterate_chunks(
    fiber_index: CsrMatrix, operator: ContextOperator
) -> Iterator[tuple[slice, FiberArguments, np.ndarray]]:
    """Yield chunks of rows, their kernel arguments and a scratch buffer.

    The buffer is reused, because Dask workers return freed memory to the operating system.
    """
    indptr, combinations, vectors = map(
        require_contiguous, (fiber_index.indptr, fiber_index.indices, operator.vectors)
    )
    chunk_size = max(CHUNK_ELEMENT_COUNT // _get_slice_row_width(operator), MIN_CHUNK_ROW_COUNT)
    slice_rows = allocate_aligned(min(chunk_size, len(indptr) - 1), _get_slice_row_width(operator))
    for start in range(0, max(len(indptr) - 1, 1), chunk_size):
        chunk_indptr = indptr[start : start + chunk_size + 1]
        fiber_arguments = chunk_indptr, combinations, vectors, operator.core is None
        yield slice(start, start + chunk_size), fiber_arguments, slice_rows[: len(chunk_indptr) - 1]


def _multiply_by_slices(rows: np.ndarray, operator: ContextOperator, out: np.ndarray) -> np.ndarray:
    """Return the products of ``rows`` with all core slices, concatenated along axis 1."""
    if operator.core is None:
        return require_contiguous(_multiply_optional(rows, operator.before), np.float32)
    return np.matmul(rows, operator.core.reshape(len(operator.core), -1), out=out)


@compile_kernel
def _expand_to_fibers(
    indptr: np.ndarray,
    combinations: np.ndarray,
    vectors: np.ndarray,
    is_diagonal: bool,
    slice_rows: np.ndarray,
    fiber_rows: np.ndarray,
) -> None:
    """Set each fiber row to the ``v(c)``-weighted sum of its row's ``slice_rows``."""
    disable_loop_unrolling()
    rank, width, vector_size = fiber_rows.shape[1], slice_rows.shape[1], vectors.shape[1]
    source, coefficients, out = (
        get_pointer(slice_rows),
        get_pointer(vectors),
        get_pointer(fiber_rows),
    )
    for row in range(len(slice_rows)):
        for fiber in range(indptr[row], indptr[row + 1]):
            vector_offset = combinations[fiber] * vector_size
            for lane in range(0, rank, LANES):
                count, offset, accumulator = rank - lane, row * width + lane, splat_scalar(0)
                if is_diagonal:
                    accumulator = load_masked(
                        coefficients, vector_offset + lane, count
                    ) * load_masked(source, offset, count)
                for r in range(0 if is_diagonal else vector_size):
                    accumulator = accumulator + splat_scalar(
                        coefficients[vector_offset + r]
                    ) * load_masked(source, offset + r * rank, count)
                store_masked(out, fiber * rank + lane, count, accumulator)


@compile_kernel
def _sum_over_fibers(
    indptr: np.ndarray,
    combinations: np.ndarray,
    vectors: np.ndarray,
    is_diagonal: bool,
    slice_rows: np.ndarray,
    fiber_rows: np.ndarray,
) -> None:
    """Overwrite ``slice_rows`` with the adjoint of ``_expand_to_fibers`` for them."""
    disable_loop_unrolling()
    rank, width, vector_size = fiber_rows.shape[1], slice_rows.shape[1], vectors.shape[1]
    source, coefficients, out = (
        get_pointer(fiber_rows),
        get_pointer(vectors),
        get_pointer(slice_rows),
    )
    for row in range(len(slice_rows)):
        for r in range(width // rank):
            for lane in range(0, rank, LANES):
                count, accumulator = rank - lane, splat_scalar(0)
                for fiber in range(indptr[row], indptr[row + 1]):
                    vector_offset = combinations[fiber] * vector_size
                    scale = (
                        load_masked(coefficients, vector_offset + lane, count)
                        if is_diagonal
                        else splat_scalar(coefficients[vector_offset + r])
                    )
                    accumulator = accumulator + scale * load_masked(
                        source, fiber * rank + lane, count
                    )
                store_masked(out, row * width + r * rank + lane, count, accumulator)


@compile_kernel
def _accumulate_vector_gradients(
    indptr: np.ndarray,
    combinations: np.ndarray,
    gradients: np.ndarray,
    is_diagonal: bool,
    slice_rows: np.ndarray,
    fiber_rows: np.ndarray,
) -> None:
    """Add to ``gradients`` the adjoint of ``_expand_to_fibers`` for the context vectors."""
    rank, width = fiber_rows.shape[1], slice_rows.shape[1]
    for row in range(len(slice_rows)):
        for fiber in range(indptr[row], indptr[row + 1]):
            combination = combinations[fiber]
            for j in range(rank if is_diagonal else 0):
                gradients[combination, j] += slice_rows[row, j] * fiber_rows[fiber, j]
            for r in range(0 if is_diagonal else gradients.shape[1]):
                dot = splat_scalar(0)
                for lane in range(0, rank, LANES):
                    slice_values = load_masked(
                        get_pointer(slice_rows), row * width + r * rank + lane, rank - lane
                    )
                    dot = dot + slice_values * load_masked(
                        get_pointer(fiber_rows), fiber * rank + lane, rank - lane
                    )
                gradients[combination, r] += reduce_sum(dot)
