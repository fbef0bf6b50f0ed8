"""Preconditioned conjugate gradients (CG) on a batch of rows, whose passes share cache tiles.

The diagonal preconditioner assumes that a row's observed entries contribute a multiple of the Gram
matrix. It converges as fast as the exact diagonal, which would cost a third more per entry.
"""

from typing import Any

import numpy as np

from daskhoals.als.kernels.row_matvec import (
    CURVATURE,
    PRODUCT,
    RESIDUAL,
    Accumulators,
    Entries,
    Pointer,
    run_row_pass,
)
from daskhoals.als.kernels.row_workspace import RowVectors, Workspace, get_row_vectors
from daskhoals.kernels.jit import compile_inline
from daskhoals.kernels.simd import (
    LANES,
    disable_loop_unrolling,
    load_vector,
    prefetch_address,
    reduce_sum,
    splat_scalar,
    store_vector,
)

# The entries of a row from which the preconditioner estimates the norm of the row's fixed vectors.
NORM_SAMPLE_COUNT = 4

type Slot = Any  # A record of `SLOT_DTYPE`.


@compile_inline
def solve_batch_cg(
    entries: Entries,
    fixed: Pointer,
    width: int,
    min_squared_norm: float,
    step_count: int,
    tile_count: int,
    tile_size: int,
    workspace: Workspace,
    slots: np.ndarray,
    slot_count: int,
) -> None:
    """Run CG on the ``x`` of the first ``slot_count`` slots, and store their losses.

    On entry, ``residual`` holds the offset of the right-hand side. Step 0 computes the residual, so
    that ``run_row_pass`` is inlined only once. Each pass reads ``tile_size`` rows of ``fixed`` at a
    time, for all slots. The last tile takes all remaining entries.
    """
    disable_loop_unrolling()
    for step in range(step_count + 1):
        for tile in range(1, tile_count + 1):
            for slot_index in range(slot_count):
                slot = slots[slot_index]
                if step > slot.last_step:
                    continue
                if slot_index + 1 < slot_count:
                    next_vectors = get_row_vectors(workspace, slot_index + 1)
                    _prefetch_slot(entries, step, width, slots[slot_index + 1], next_vectors)
                start = slot.cursor
                stop = slot.stop if tile == tile_count else start
                while stop < slot.stop and entries.columns[stop] < tile * tile_size:
                    stop = min(stop + LANES, slot.stop)
                vectors = get_row_vectors(workspace, slot_index)
                if start < stop or tile == tile_count:
                    scalar, excess_weight = run_row_pass(
                        entries,
                        slot.start,
                        start,
                        stop,
                        fixed,
                        width,
                        vectors.direction if step else vectors.x,
                        RESIDUAL if step == 0 else CURVATURE if step == slot.last_step else PRODUCT,
                        Accumulators(
                            vectors.product, workspace.run_product, workspace.coefficients
                        ),
                    )
                    slot.cursor = stop
                    slot.scalar += scalar
                    if step == 0:
                        slot.excess_weight += reduce_sum(excess_weight)
                if tile == tile_count:
                    if step == 0:
                        _build_preconditioner(
                            entries, fixed, width, min_squared_norm, workspace, slot, vectors
                        )
                    _take_step(step, width, workspace, slot, vectors)
                    slot.cursor, slot.scalar = slot.start, 0.0


@compile_inline
def _prefetch_slot(
    entries: Entries, step: int, width: int, slot: Slot, vectors: RowVectors
) -> None:
    """Prefetch the slot's next entries and the two vectors of its pass."""
    disable_loop_unrolling()
    for lane in range(0, width, LANES):
        prefetch_address(vectors.direction if step else vectors.x, lane)
        prefetch_address(vectors.product, lane)
    for lane in range(0, 2 * LANES, LANES):
        prefetch_address(entries.columns, slot.cursor + lane)
        prefetch_address(entries.values, slot.cursor + lane)


@compile_inline
def _build_preconditioner(
    entries: Entries,
    fixed: Pointer,
    width: int,
    min_squared_norm: float,
    workspace: Workspace,
    slot: Slot,
    vectors: RowVectors,
) -> None:
    """Fill ``vectors.inverse_diagonal``, and set ``vectors.direction`` to zero."""
    disable_loop_unrolling()
    dot_lanes = zero = splat_scalar(np.float32(0))
    for sample in range(NORM_SAMPLE_COUNT if slot.start < slot.stop else 0):
        entry = slot.start + (slot.stop - slot.start) * (2 * sample + 1) // (2 * NORM_SAMPLE_COUNT)
        row_offset = entries.columns[entry] * width
        for lane in range(0, width, LANES):
            lanes = load_vector(fixed, row_offset + lane) * load_vector(workspace.rank_mask, lane)
            dot_lanes = dot_lanes + lanes * lanes
    squared_norm = reduce_sum(dot_lanes) / NORM_SAMPLE_COUNT + min_squared_norm
    data_trace = splat_scalar(np.float32(abs(slot.excess_weight) * squared_norm))
    ridge = splat_scalar(np.float32(slot.penalty + 1e-20))
    for lane in range(0, width, LANES):
        diagonal = load_vector(workspace.missing_term, lane) + ridge
        diagonal = diagonal + data_trace * load_vector(workspace.spectrum, lane)
        inverse = load_vector(workspace.rank_mask, lane) / diagonal
        store_vector(vectors.inverse_diagonal, lane, inverse)
        store_vector(vectors.direction, lane, zero)


@compile_inline
def _take_step(
    step: int, width: int, workspace: Workspace, slot: Slot, vectors: RowVectors
) -> None:
    """Add the missing entries and the ridge to the sums of a pass, and update the CG state."""
    disable_loop_unrolling()
    x, residual, direction, inverse_diagonal, product = vectors
    vector, ridge = direction if step else x, splat_scalar(np.float32(slot.penalty))
    dot_lanes = zero = splat_scalar(np.float32(0))
    for lane in range(0, width, LANES):
        term = (load_vector(workspace.missing_term, lane) + ridge) * load_vector(vector, lane)
        dot_lanes = dot_lanes + term * load_vector(vector, lane)
        data_term = load_vector(product, lane)
        store_vector(product, lane, term + data_term if step else term - data_term)
    scalar, previous_dot = slot.scalar + reduce_sum(dot_lanes), slot.residual_dot
    if step == 0:
        slot.loss, slot.loss_reduction, step_size = scalar, 0.0, np.float32(1)
    elif previous_dot > slot.tolerance and scalar > 0:
        step_size = np.float32(previous_dot / scalar)
        slot.loss -= previous_dot * step_size
        slot.loss_reduction += previous_dot * step_size
    else:
        slot.last_step = step
        return
    step_lanes, dot_lanes = splat_scalar(step_size), zero
    for lane in range(0, width, LANES):
        store_vector(x, lane, load_vector(x, lane) + step_lanes * load_vector(direction, lane))
        lanes = load_vector(residual, lane) - step_lanes * load_vector(product, lane)
        store_vector(residual, lane, lanes)
        dot_lanes = dot_lanes + load_vector(inverse_diagonal, lane) * lanes * lanes
    if step == slot.last_step:
        return
    slot.residual_dot = reduce_sum(dot_lanes)
    if step == 0:
        slot.tolerance = np.float32(1e-12) * slot.residual_dot + np.float32(1e-30)
    beta = splat_scalar(slot.residual_dot / previous_dot) if step else zero
    for lane in range(0, width, LANES):
        lanes = load_vector(inverse_diagonal, lane) * load_vector(residual, lane)
        store_vector(direction, lane, lanes + beta * load_vector(direction, lane))
