"""The row solver: a small weighted ridge regression for each row of a sparse matrix.

With ``s = x @ fixed[column]``, a row ``x`` minimizes::

    sum over its observed entries of (weight * (target - s)**2 - baseline * s**2)
        + sum(eigenvalues * x**2) + penalty * x @ x

The eigenvalue term covers all missing entries at once. The caller has rotated ``fixed`` to the
eigenbasis of its Gram matrix, so that this matrix is diagonal and no step costs ``rank**2``.
``baseline`` is the weight with which that term has already counted the observed entries.

Short rows are solved exactly (``row_woodbury``), and all others by conjugate gradients
(``row_cg``).
"""

from typing import NamedTuple

import numpy as np

from daskhoals.als.kernels.row_cg import solve_batch_cg
from daskhoals.als.kernels.row_matvec import (
    CURVATURE,
    Accumulators,
    Entries,
    Pointer,
    Weighting,
    load_weights_and_targets,
    run_row_pass,
)
from daskhoals.als.kernels.row_tiling import Tiling, plan_tiling
from daskhoals.als.kernels.row_woodbury import MAX_DIRECT_SOLVE_NNZ, solve_row_woodbury
from daskhoals.als.kernels.row_workspace import (
    SLOT_DTYPE,
    allocate_scratch,
    get_row_vectors,
    make_workspace,
)
from daskhoals.kernels.csr import CsrMatrix
from daskhoals.kernels.jit import compile_inline, compile_kernel, require_contiguous
from daskhoals.kernels.objective import Objective
from daskhoals.kernels.simd import (
    LANES,
    abs_vector,
    compare_greater,
    disable_loop_unrolling,
    get_pointer,
    load_masked,
    load_vector,
    reduce_sum,
    require_aligned,
    splat_scalar,
    store_masked,
    store_vector,
)

# The minimum curvature, as a fraction of the largest. It keeps float32 rounding error out of the
# solution of a singular system.
MIN_CURVATURE_RATIO = 1e-6
# Penalties are precomputed for rows shorter than this, for which the power is a significant cost.
PENALTY_TABLE_SIZE = 64
# Up to this many elements of ``fixed`` (256 KiB) stay in cache between two passes over a row.
MAX_CACHED_ELEMENT_COUNT = 2**16
# A relaxation this large suits only nearly converged factors. One CG step is then enough for a row
# that exceeds both the cache and the rank, and it saves a third of the row's memory traffic.
MIN_SINGLE_STEP_RELAXATION = 1.5
_NO_OFFSET = np.zeros((0, 0), np.float32)


class RowSolution(NamedTuple):
    """The result of ``solve_rows``.

    ``loss`` includes ``penalty``. ``loss_reductions`` is per row.
    """

    rows: np.ndarray
    loss: float
    penalty: float
    loss_reductions: np.ndarray


def solve_rows(
    cells: CsrMatrix,
    fixed: np.ndarray,
    eigenvalues: np.ndarray,
    rows: np.ndarray,
    objective: Objective,
    step_count: int = 0,
    rhs_offset: np.ndarray = _NO_OFFSET,
    relaxation: float = 1.0,
    group_bounds: np.ndarray | None = None,
) -> RowSolution:
    """Improve ``rows`` in place by preconditioned conjugate gradients.

    Parameters
    ----------
    cells : CsrMatrix
        The observed entries of each row.
    fixed : ndarray of shape (n_columns, rank)
        The fixed factor, optionally padded with zero columns to a multiple of ``LANES``. It may be
        float16 if ``HAS_FLOAT16``.
    eigenvalues : ndarray of shape (rank,)
        The diagonal Gram matrix of ``fixed``. If the loss excludes missing entries, only the
        preconditioner uses it.
    rows : ndarray of shape (n_rows, rank)
        The initial values, as C-contiguous float32.
    objective : Objective
        The weights, targets and penalties.
    step_count : int, default 0
        The number of CG steps; 0 selects ``objective.cg_step_count``.
    rhs_offset : ndarray of shape (n_rows, rank), optional
        Added to the right-hand sides.
    relaxation : float, default 1.0
        The multiple of its update by which each row moves. Any value below 2 lowers the loss.
        From ``MIN_SINGLE_STEP_RELAXATION``, long rows take only one step.
    group_bounds : ndarray of shape (n_groups + 1,), optional
        The row indices that delimit independent problems. ``eigenvalues`` then has a row for each.
    """
    loss_reductions = np.zeros(len(rows), np.float32)
    is_exact = objective.includes_missing_entries and not rhs_offset.size
    tiling = plan_tiling(cells, fixed, is_enabled=group_bounds is None)
    loss, penalty = _solve_all_rows(
        *_get_kernel_arguments(cells, fixed, objective),
        require_contiguous(eigenvalues, np.float32).reshape(-1, rows.shape[1]),
        np.array([0, len(rows)]) if group_bounds is None else require_contiguous(group_bounds),
        objective.includes_missing_entries,
        float(objective.regularization),
        float(objective.exponent),
        step_count or objective.cg_step_count,
        MAX_DIRECT_SOLVE_NNZ if is_exact else 0,
        float(relaxation),
        require_contiguous(rhs_offset, np.float32),
        rows,
        loss_reductions,
        tiling,
        np.empty(tiling.batch_size, SLOT_DTYPE),
        allocate_scratch(rows.shape[1], tiling.batch_size),
        np.empty((MAX_DIRECT_SOLVE_NNZ + 1) ** 2 + PENALTY_TABLE_SIZE),
    )
    return RowSolution(rows, loss, penalty, loss_reductions)


def compute_row_partial_sums(
    cells: CsrMatrix, fixed: np.ndarray, rows: np.ndarray, objective: Objective, operation: int
) -> tuple[np.ndarray, float]:
    """Return the observed entries' term of each row's system, for solves that span blocks.

    ``RESIDUAL`` returns the residual at ``rows`` and the loss. ``PRODUCT`` returns the system
    matrix times ``rows`` and the curvature along ``rows``. ``CURVATURE`` returns each row's
    curvature as a column vector, and their sum.
    """
    partial_sums = np.empty((len(rows), 1) if operation == CURVATURE else rows.shape, np.float32)
    arguments = (
        *_get_kernel_arguments(cells, fixed, objective),
        require_contiguous(rows, np.float32),
        operation,
    )
    return partial_sums, _sum_all_rows(*arguments, partial_sums, allocate_scratch(rows.shape[1]))


def compute_weights_and_targets(
    cells: CsrMatrix, objective: Objective
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weight and the target that the row solver gives each entry, in float64."""
    weights, targets = np.empty((2, len(cells.values)), np.float32)
    _store_weights_and_targets(
        require_contiguous(cells.values, np.float32),
        require_contiguous(cells.weights, np.float32),
        _get_weighting(objective),
        weights,
        targets,
    )
    return weights.astype(float), targets.astype(float)


@compile_kernel
def _store_weights_and_targets(
    values: np.ndarray,
    weights: np.ndarray,
    weighting: Weighting,
    out_weights: np.ndarray,
    out_targets: np.ndarray,
) -> None:
    entries = Entries(
        0, get_pointer(values), get_pointer(weights), len(weights) > 0, weighting, len(values)
    )
    for start in range(0, len(values), LANES):
        count = min(len(values) - start, LANES)
        weight, _, target = load_weights_and_targets(entries, start, count)
        store_masked(get_pointer(out_weights), start, count, weight)
        store_masked(get_pointer(out_targets), start, count, target)


def _get_weighting(objective: Objective) -> Weighting:
    return (
        np.float32(objective.alpha),
        np.float32(objective.baseline_weight),
        objective.has_preferences,
    )


def _get_kernel_arguments(
    cells: CsrMatrix, fixed: np.ndarray, objective: Objective
) -> tuple[np.ndarray | Weighting, ...]:
    """Return the arguments with which both row kernels begin."""
    fixed = require_aligned(fixed)
    fixed = fixed.view(np.uint16) if fixed.dtype == np.float16 else fixed
    return *map(require_contiguous, cells), fixed, _get_weighting(objective)


@compile_kernel
def _solve_all_rows(
    indptr: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    fixed: np.ndarray,
    weighting: Weighting,
    eigenvalues: np.ndarray,
    group_bounds: np.ndarray,
    includes_missing_entries: bool,
    regularization: float,
    exponent: float,
    step_count: int,
    direct_solve_limit: int,
    relaxation: float,
    rhs_offset: np.ndarray,
    rows: np.ndarray,
    loss_reductions: np.ndarray,
    tiling: Tiling,
    slots: np.ndarray,
    scratch: np.ndarray,
    scalar_scratch: np.ndarray,
) -> tuple[float, float]:
    """Solve each row in place, and return the total loss and the total penalty."""
    disable_loop_unrolling()
    rank, width, nnz = rows.shape[1], fixed.shape[1], len(columns)
    entries = Entries(
        get_pointer(columns),
        get_pointer(values),
        get_pointer(weights),
        len(weights) > 0,
        weighting,
        nnz,
    )
    workspace, row_order = make_workspace(scratch), get_pointer(tiling.row_order)
    penalties, system = (
        get_pointer(scalar_scratch),
        get_pointer(scalar_scratch[PENALTY_TABLE_SIZE:]),
    )
    for count in range(PENALTY_TABLE_SIZE):
        penalties[count] = regularization * np.float64(count) ** exponent
    fixed_pointer, row_pointer = get_pointer(fixed), get_pointer(rows)
    zero = splat_scalar(np.float32(0))
    loss = total_penalty = 0.0
    for group in range(len(eigenvalues)):
        trace, largest = 1e-30, 0.0
        for component in range(rank):
            trace += eigenvalues[group, component]
            largest = max(largest, np.float64(eigenvalues[group, component]))
        for component in range(rank):
            eigenvalue = np.float64(eigenvalues[group, component])
            bounded = max(eigenvalue, MIN_CURVATURE_RATIO * largest - regularization)
            workspace.missing_term[component] = bounded if includes_missing_entries else 0.0
            workspace.spectrum[component] = eigenvalue / trace + MIN_CURVATURE_RATIO
            workspace.rank_mask[component] = 1.0
        position, group_stop = group_bounds[group], group_bounds[group + 1]
        while position < group_stop:
            is_batched = position >= tiling.first_batched
            slot_count = min(tiling.batch_size, group_stop - position) if is_batched else 1
            for slot_index in range(slot_count):
                slot, row = slots[slot_index], row_order[position + slot_index]
                slot.start = slot.cursor = indptr[row]
                slot.stop, slot.scalar, slot.excess_weight = indptr[row + 1], 0.0, 0.0
                count = slot.stop - slot.start
                slot.penalty = (
                    penalties[count]
                    if count < PENALTY_TABLE_SIZE
                    else regularization * np.float64(count) ** exponent
                )
                is_long = count * width > MAX_CACHED_ELEMENT_COUNT and count > rank
                takes_one_step = is_long and relaxation >= MIN_SINGLE_STEP_RELAXATION
                slot.last_step = 1 if takes_one_step else step_count
                vectors = get_row_vectors(workspace, slot_index)
                for lane in range(0, rank, LANES):
                    offset, rhs = row * rank + lane, zero
                    store_vector(vectors.x, lane, load_masked(row_pointer, offset, rank - lane))
                    if len(rhs_offset):
                        rhs = load_masked(get_pointer(rhs_offset), offset, rank - lane)
                    store_vector(vectors.residual, lane, rhs)
            slot = slots[0]
            count = slot.stop - slot.start
            if count <= direct_solve_limit and not is_batched:
                ridge = splat_scalar(np.float32(slot.penalty))
                slot.loss, slot.loss_reduction = solve_row_woodbury(
                    entries, slot.start, count, fixed_pointer, width, ridge, workspace, system
                )
            else:
                solve_batch_cg(
                    entries,
                    fixed_pointer,
                    width,
                    1e-9 * trace,  # Keeps the preconditioner finite if its samples are all zero.
                    step_count,
                    tiling.tile_count if is_batched else 1,
                    tiling.tile_size,
                    workspace,
                    slots,
                    slot_count,
                )
            for slot_index in range(slot_count):
                slot, row = slots[slot_index], row_order[position + slot_index]
                # The loss is quadratic along the update, with its minimum at a relaxation of 1.
                overshoot = relaxation - 1 if slot.start < slot.stop else 0.0
                excess_loss = overshoot * overshoot * slot.loss_reduction
                loss += slot.loss + excess_loss
                loss_reductions[row] = slot.loss_reduction - excess_loss
                x = get_row_vectors(workspace, slot_index).x
                total_penalty += slot.penalty * _store_row(x, overshoot, row_pointer, row, rank)
            position += slot_count
    return loss, total_penalty


@compile_inline
def _store_row(x: Pointer, overshoot: float, rows: Pointer, row: int, rank: int) -> float:
    """Move a row to ``x`` and ``overshoot`` times its update further. Return its squared norm."""
    disable_loop_unrolling()
    dot_lanes = splat_scalar(np.float32(0))
    for lane in range(0, rank, LANES):
        offset, lanes = row * rank + lane, load_vector(x, lane)
        update = lanes - load_masked(rows, offset, rank - lane)
        lanes = lanes + splat_scalar(np.float32(overshoot)) * update
        # Flush tiny components to zero before they become subnormal, which is slow.
        lanes = lanes * compare_greater(abs_vector(lanes), splat_scalar(np.float32(1e-12)))
        store_masked(rows, offset, rank - lane, lanes)
        dot_lanes = dot_lanes + lanes * lanes
    return reduce_sum(dot_lanes)


@compile_kernel
def _sum_all_rows(
    indptr: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    fixed: np.ndarray,
    weighting: Weighting,
    rows: np.ndarray,
    operation: int,
    partial_sums: np.ndarray,
    scratch: np.ndarray,
) -> float:
    """Write each row's result to ``partial_sums``, and return the sum of the scalars."""
    disable_loop_unrolling()
    entries = Entries(
        get_pointer(columns),
        get_pointer(values),
        get_pointer(weights),
        len(weights) > 0,
        weighting,
        len(columns),
    )
    workspace = make_workspace(scratch)
    x, _, _, _, product = get_row_vectors(workspace, 0)
    accumulators = Accumulators(product, workspace.run_product, workspace.coefficients)
    rank, width, total = rows.shape[1], fixed.shape[1], 0.0
    fixed_pointer = get_pointer(fixed)
    for row in range(len(rows)):
        for lane in range(0, rank, LANES):
            store_vector(x, lane, load_masked(get_pointer(rows), row * rank + lane, rank - lane))
        start, stop = indptr[row], indptr[row + 1]
        scalar, _ = run_row_pass(
            entries, start, start, stop, fixed_pointer, width, x, operation, accumulators
        )
        total += scalar
        if operation == CURVATURE:
            get_pointer(partial_sums)[row] = scalar
            continue
        for lane in range(0, rank, LANES):
            lanes = load_vector(product, lane)
            store_masked(get_pointer(partial_sums), row * rank + lane, rank - lane, lanes)
    return total
