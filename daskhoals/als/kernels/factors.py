"""Row blocks of a factor, and the update of one block against a fixed factor.

A half-sweep of ALS calls ``diagonalize_factor`` on all blocks of one factor, which rotates it to
the eigenbasis of its Gram matrix. It then calls ``solve_block``, and through it the row solver, on
each block of the other factor.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

from daskhoals.als.kernels.float16 import is_float16_suitable, multiply_to_float16
from daskhoals.als.kernels.row_matvec import CURVATURE
from daskhoals.als.kernels.row_solver import compute_row_partial_sums, solve_rows
from daskhoals.errors import InputError
from daskhoals.execution.threads import map_on_threads
from daskhoals.kernels.csr import CsrMatrix, build_indptr
from daskhoals.kernels.objective import Objective
from daskhoals.kernels.simd import LANES, allocate_aligned

# Rows drawn from one random generator, so that initial values do not depend on the partitioning.
ROWS_PER_GENERATOR = 4096
# The number of multiplications that amortizes the start of a thread.
MIN_MULTIPLICATIONS_PER_THREAD = 3e7
# The time to read an element and to write one to a new array, in multiplications.
ELEMENT_ACCESS_COST = 32
# Longer rows of a fixed factor are padded to whole cache lines. Shorter ones would grow too much.
MAX_UNPADDED_RANK = 2 * LANES


class FactorBlock(NamedTuple):
    """Consecutive rows of a factor, in the ``basis`` in which they were solved.

    Not rotating them back saves a matrix product. ``gram`` is in the model's basis, as are ``rows``
    if ``basis`` is None. In the model's basis, the rows are ``rows @ basis.T``.
    ``loss`` is that of the solve, and includes the ``penalty`` of these rows.
    """

    rows: np.ndarray
    gram: np.ndarray
    basis: np.ndarray | None = None
    loss: float = 0.0
    penalty: float = 0.0

    def change_basis(
        self, basis: np.ndarray | None = None, out: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the rows in ``basis``, by default in the model's basis."""
        if self.basis is not None:
            basis = self.basis.T if basis is None else self.basis.T @ basis
        if basis is None:
            return self.rows
        if out is None or out.dtype != np.float16:
            return np.matmul(self.rows, basis, out=out)
        multiply_to_float16(self.rows, basis, out)
        return out


class FixedFactor(NamedTuple):
    """A whole factor in the eigenbasis of its Gram matrix, as the row solver requires.

    ``matrix`` may be float16, and may be padded with zero columns beyond the rank.
    """

    matrix: np.ndarray
    basis: np.ndarray
    eigenvalues: np.ndarray
    penalty: float

    @property
    def gram(self) -> np.ndarray:
        """The Gram matrix in the model's basis."""
        return (self.basis * self.eigenvalues.astype(float)) @ self.basis.T


def make_factor_block(
    rows: np.ndarray, basis: np.ndarray | None = None, loss: float = 0.0, penalty: float = 0.0
) -> FactorBlock:
    """Wrap ``rows``, which are expressed in ``basis``, and compute their Gram matrix."""
    gram = rows.T @ rows
    if basis is not None:
        gram = basis @ gram @ basis.T
    return FactorBlock(rows, gram.astype(float), basis, loss, penalty)


def draw_random_rows(start: int, stop: int, rank: int, seed: Sequence[int]) -> np.ndarray:
    """Return rows ``start:stop`` of a matrix that is uniformly distributed from -0.5 to 0.5."""
    aligned_start = start - start % ROWS_PER_GENERATOR
    rows = np.empty((stop - aligned_start, rank), np.float32)
    for row in range(aligned_start, stop, ROWS_PER_GENERATOR):
        np.random.default_rng([*seed, row]).random(
            dtype=np.float32, out=rows[row - aligned_start :][:ROWS_PER_GENERATOR]
        )
    rows -= np.float32(0.5)
    return rows[start - aligned_start :]


def make_random_block(
    start: int, stop: int, rank: int, seed: Sequence[int], norm: float
) -> FactorBlock:
    """Return uniform random rows ``start:stop`` of a factor, each with a norm of about ``norm``."""
    scale = np.float32(norm * (12 / rank) ** 0.5)
    return make_factor_block(draw_random_rows(start, stop, rank, seed) * scale)


def check_finite(value: float | np.ndarray) -> None:
    """Raise ``InputError`` if ``value`` contains NaN or infinity."""
    if not np.isfinite(value).all():
        raise InputError(
            "The fit overflowed. Raise the regularization, lower alpha, or scale the values down."
        )


def eigendecompose_gram(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues, clipped at 0, and the eigenvectors of ``gram`` as float32."""
    check_finite(gram)
    eigenvalues, basis = eigh(gram, driver="evd", check_finite=False)
    return eigenvalues.clip(0).astype(np.float32), basis.astype(np.float32)


def limit_thread_count(thread_count: int, rows: np.ndarray) -> int:
    """Return how many of ``thread_count`` threads a change of basis of ``rows`` can occupy."""
    multiplication_count = rows.size * (rows.shape[1] + ELEMENT_ACCESS_COST)
    return max(min(thread_count, int(multiplication_count / MIN_MULTIPLICATIONS_PER_THREAD)), 1)


def diagonalize_factor(
    blocks: Sequence[FactorBlock], thread_count: int = 1, allows_float16: bool = False
) -> FixedFactor:
    """Concatenate all blocks of a factor in the eigenbasis of its Gram matrix.

    Every solve waits for this task, so it may use ``thread_count`` otherwise idle threads.
    ``allows_float16`` permits rounding a large factor that only the row solver will read.
    """
    eigenvalues, basis = eigendecompose_gram(
        np.sum([block.gram for block in blocks], axis=0).astype(np.float32)
    )
    bounds = build_indptr([len(block.rows) for block in blocks])
    padded_basis = (
        np.pad(basis, [(0, 0), (0, -len(basis) % LANES)])
        if len(basis) > MAX_UNPADDED_RANK
        else basis
    )
    is_float16 = allows_float16 and is_float16_suitable(bounds[-1], eigenvalues)
    dtype = np.float16 if is_float16 else np.float32
    matrix = allocate_aligned(bounds[-1], padded_basis.shape[1], dtype)

    def rotate_block(index: int) -> None:
        blocks[index].change_basis(padded_basis, matrix[bounds[index] : bounds[index + 1]])

    thread_count = limit_thread_count(thread_count, matrix)
    map_on_threads(rotate_block, range(len(blocks)), thread_count)
    return FixedFactor(matrix, basis, eigenvalues, sum(block.penalty for block in blocks))


def solve_block(
    cells: CsrMatrix,
    fixed: FixedFactor,
    start: FactorBlock | None,
    objective: Objective,
    step_count: int = 0,
    relaxation: float = 1.0,
) -> FactorBlock:
    """Solve one factor row per row of ``cells`` against ``fixed``, from ``start`` or from zero."""
    rows = allocate_aligned(cells.n_rows, len(fixed.basis))
    if start is None:
        rows[:] = 0
    else:
        start.change_basis(fixed.basis, rows)
    solution = solve_rows(
        cells, fixed.matrix, fixed.eigenvalues, rows, objective, step_count, relaxation=relaxation
    )
    return make_factor_block(rows, fixed.basis, solution.loss, solution.penalty)


def compute_block_partial_sum(
    columns: CsrMatrix, value: np.ndarray, operation: int, block: FactorBlock, objective: Objective
) -> tuple[np.ndarray, float]:
    """Return the block's partial sum for a factor that is solved by distributed CG."""
    if block.basis is None:
        return compute_row_partial_sums(columns, block.rows, value, objective, operation)
    partial_sums, loss = compute_row_partial_sums(
        columns, block.rows, value @ block.basis, objective, operation
    )
    return partial_sums if operation == CURVATURE else partial_sums @ block.basis.T, loss


def get_gram_and_penalty(block: FactorBlock) -> tuple[np.ndarray, float]:
    """Return the fields of ``block`` that are summed over all blocks."""
    return block.gram, block.penalty
