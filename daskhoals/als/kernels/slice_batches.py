"""ALS on many small independent slices at once, as one block-diagonal matrix.

The matrix has a row per (slice, user) pair and a column per (slice, item) pair that has an entry.
Each slice keeps its own Gram matrices and eigenbases.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from daskhoals.als.kernels.factors import FactorBlock, check_finite, make_factor_block
from daskhoals.als.kernels.row_solver import RowSolution, solve_rows
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import CsrMatrix, find_run_boundaries, renumber_keys, transpose_matrix
from daskhoals.kernels.hashing import draw_uniform
from daskhoals.kernels.jit import compile_kernel, require_contiguous
from daskhoals.kernels.objective import Objective
from daskhoals.kernels.simd import allocate_aligned

INITIAL_ROW_NORM = 0.1  # As for a slice that is fitted on its own.


class SliceEntries(NamedTuple):
    """The coordinates, values and weights of entries."""

    slices: np.ndarray
    users: np.ndarray
    items: np.ndarray
    values: np.ndarray
    weights: np.ndarray


class BatchSide(NamedTuple):
    """The rows of one factor: their entries, slices, user or item codes, and bounds by slice."""

    matrix: CsrMatrix
    slices: np.ndarray
    codes: np.ndarray
    bounds: np.ndarray


class SliceBatch(NamedTuple):
    """The block-diagonal matrix by users, and its transpose."""

    users: BatchSide
    items: BatchSide


def select_slices(cells: Cells, start: int, stop: int) -> SliceEntries:
    """Return the entries of the slices ``start:stop``."""
    entries = np.flatnonzero((cells.contexts >= start) & (cells.contexts < stop))
    users = cells.compute_row_indices()[entries].astype(np.int64) + cells.start
    weights = np.ones(len(entries), np.float32) if cells.weights is None else cells.weights[entries]
    return SliceEntries(
        cells.contexts[entries], users, cells.items[entries], cells.values[entries], weights
    )


def build_slice_batch(
    parts: Sequence[SliceEntries], start: int, stop: int, item_count: int
) -> SliceBatch:
    """Join the entries of the slices ``start:stop`` from all user blocks, given in order."""
    entries = SliceEntries(*map(np.concatenate, zip(*parts)))
    order = entries.slices.argsort(kind="stable")
    slices, users, items, values, weights = (array[order] for array in entries)
    indptr = find_run_boundaries(slices, users)
    keys, columns = renumber_keys(slices.astype(np.int64) * item_count + items, stop * item_count)
    matrix = CsrMatrix(indptr, columns, values, weights)

    def build_side(matrix: CsrMatrix, slices: np.ndarray, codes: np.ndarray) -> BatchSide:
        return BatchSide(matrix, slices, codes, slices.searchsorted(np.arange(start, stop + 1)))

    return SliceBatch(
        build_side(matrix, slices[indptr[:-1]], users[indptr[:-1]]),
        build_side(transpose_matrix(matrix, len(keys)), *np.divmod(keys, item_count)),
    )


def get_row_labels(batch: SliceBatch) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the codes and the slices of the user rows, and those of the item rows."""
    return [(side.codes, side.slices) for side in batch]


def initialize_items(batch: SliceBatch, rank: int, seed: int) -> FactorBlock:
    """Return random item rows, which do not depend on how the slices are batched."""
    items = batch.items
    columns = [
        draw_uniform(seed, items.slices, items.codes, np.array([component])) - 0.5
        for component in range(rank)
    ]
    scale = np.float32(INITIAL_ROW_NORM * (12 / rank) ** 0.5)
    return make_factor_block(np.stack(columns, axis=1, dtype=np.float32) * scale)


def sweep_batch(
    batch: SliceBatch,
    users: FactorBlock | None,
    items: FactorBlock,
    objective: Objective,
    balance: bool,
    relaxation: float,
) -> tuple[FactorBlock, FactorBlock, float]:
    """Solve the users and then the items, and return both and the loss.

    ``balance`` then scales each slice's two factors to equal penalties.
    """
    start = None if users is None else users.rows
    user_solution = _solve_side(batch.users, start, batch.items, items.rows, objective, relaxation)
    item_solution = _solve_side(
        batch.items, items.rows, batch.users, user_solution.rows, objective, relaxation
    )
    user_rows, item_rows = user_solution.rows, item_solution.rows
    if balance:
        user_penalties = _sum_penalties(batch.users, user_rows, objective)
        item_penalties = _sum_penalties(batch.items, item_rows, objective)
        scales = ((item_penalties / user_penalties) ** 0.25).astype(np.float32)
        user_rows *= np.repeat(scales, np.diff(batch.users.bounds))[:, None]
        item_rows /= np.repeat(scales, np.diff(batch.items.bounds))[:, None]
    loss = item_solution.loss + user_solution.penalty
    return make_factor_block(user_rows), make_factor_block(item_rows), loss


def _solve_side(
    side: BatchSide,
    start: np.ndarray | None,
    fixed_side: BatchSide,
    fixed: np.ndarray,
    objective: Objective,
    relaxation: float,
) -> RowSolution:
    """Solve the rows of ``side`` in each slice's eigenbasis, and rotate them back."""
    rank = fixed.shape[1]
    grams = np.zeros((len(side.bounds) - 1, rank, rank))
    _accumulate_grams(require_contiguous(fixed), require_contiguous(fixed_side.bounds), grams)
    check_finite(grams)
    eigenvalues, bases = np.linalg.eigh(grams)
    if start is None:
        rows = np.zeros((side.matrix.n_rows, rank), np.float32)
    else:
        rows = _rotate_rows(start, side.bounds, bases)
    solution = solve_rows(
        side.matrix,
        _rotate_rows(fixed, fixed_side.bounds, bases),
        eigenvalues.clip(0),
        rows,
        objective,
        relaxation=relaxation,
        group_bounds=side.bounds,
    )
    return solution._replace(rows=_rotate_rows(rows, side.bounds, bases.mT))


def _sum_penalties(side: BatchSide, rows: np.ndarray, objective: Objective) -> np.ndarray:
    """Return each slice's penalty per unit of regularization. It is positive, to be a divisor."""
    weights = np.diff(side.matrix.indptr).astype(float) ** objective.exponent
    slice_indices = np.repeat(np.arange(len(side.bounds) - 1), np.diff(side.bounds))
    squared_norms = np.einsum("ij,ij->i", rows, rows)
    return np.bincount(slice_indices, weights * squared_norms, len(side.bounds) - 1) + 1e-30


def _rotate_rows(rows: np.ndarray, bounds: np.ndarray, bases: np.ndarray) -> np.ndarray:
    """Return each slice's rows times its basis."""
    result = allocate_aligned(*rows.shape)
    transposed_bases = require_contiguous(bases.mT, np.float32)
    _multiply_by_slice(
        require_contiguous(rows), require_contiguous(bounds), transposed_bases, result
    )
    return result


@compile_kernel
def _accumulate_grams(rows: np.ndarray, bounds: np.ndarray, grams: np.ndarray) -> None:
    """Add to the lower triangle of each slice's Gram matrix, which is all that ``eigh`` reads."""
    for index in range(len(grams)):
        for row in range(bounds[index], bounds[index + 1]):
            for i in range(rows.shape[1]):
                value = np.float64(rows[row, i])
                for j in range(i + 1):
                    grams[index, i, j] += value * rows[row, j]


@compile_kernel
def _multiply_by_slice(
    rows: np.ndarray, bounds: np.ndarray, transposed_bases: np.ndarray, out: np.ndarray
) -> None:
    for index in range(len(transposed_bases)):
        for row in range(bounds[index], bounds[index + 1]):
            for i in range(rows.shape[1]):
                total = np.float32(0)
                for j in range(rows.shape[1]):
                    total += transposed_bases[index, i, j] * rows[row, j]
                out[row, i] = total
