"""The exact solution of a row with very few observed entries."""

import numpy as np

from daskhoals.als.kernels.row_matvec import Entries, Pointer, Vector, load_weights_and_targets
from daskhoals.als.kernels.row_workspace import Workspace, get_row_vectors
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

# Rows with at most this many entries are solved exactly, which for them is faster than CG.
MAX_DIRECT_SOLVE_NNZ = 4
# A short row prefetches the fixed vectors this many entries ahead, as it loads too few at once.
PREFETCH_DISTANCE = 8


@compile_inline
def solve_row_woodbury(
    entries: Entries,
    start: int,
    count: int,
    fixed: Pointer,
    width: int,
    ridge: Vector,
    workspace: Workspace,
    system: Pointer,
) -> tuple[float, float]:
    """Solve a short row exactly, in slot 0. Return the final loss and its reduction.

    By the Woodbury identity, ``system`` has one unknown per entry. It is solved by Gaussian
    elimination. Its last column is the right-hand side, and its last row holds the coefficients of
    the loss.
    """
    disable_loop_unrolling()
    x, scaled, _, inverse_diagonal, targets = get_row_vectors(workspace, 0)
    missing_term, rank_mask, weights = (
        workspace.missing_term,
        workspace.rank_mask,
        workspace.coefficients,
    )
    _, baseline, _ = entries.weighting
    last, stride, zero = MAX_DIRECT_SOLVE_NNZ, MAX_DIRECT_SOLVE_NNZ + 1, splat_scalar(np.float32(0))
    weight_lanes, _, target_lanes = load_weights_and_targets(entries, start, count)
    store_vector(weights, 0, weight_lanes)
    store_vector(targets, 0, target_lanes)
    dot_lanes = zero
    for lane in range(0, width, LANES):
        diagonal = load_vector(missing_term, lane) + ridge + splat_scalar(np.float32(1e-20))
        store_vector(inverse_diagonal, lane, load_vector(rank_mask, lane) / diagonal)
        dot_lanes = dot_lanes + diagonal * load_vector(x, lane) * load_vector(x, lane)
    initial_loss, loss = np.float64(reduce_sum(dot_lanes)), 0.0
    for i in range(count):
        row_offset, dot_lanes = entries.columns[start + i] * width, zero
        next_offset = entries.columns[min(start + i + PREFETCH_DISTANCE, entries.nnz - 1)] * width
        for lane in range(0, width, LANES):
            prefetch_address(fixed, next_offset + lane)
            lanes = load_vector(fixed, row_offset + lane)
            dot_lanes = dot_lanes + load_vector(x, lane) * lanes
            store_vector(scaled, lane, load_vector(inverse_diagonal, lane) * lanes)
        score = reduce_sum(dot_lanes)
        error = targets[i] - score
        initial_loss += weights[i] * error * error - baseline * score * score
        for j in range(i + 1):
            row_offset, dot_lanes = entries.columns[start + j] * width, zero
            for lane in range(0, width, LANES):
                lanes = load_vector(fixed, row_offset + lane)
                dot_lanes = dot_lanes + load_vector(scaled, lane) * lanes
            system[i * stride + j] = system[j * stride + i] = reduce_sum(dot_lanes)
    for i in range(count):
        # The optimal loss is the loss at zero minus the right-hand side times the solution.
        loss += weights[i] * targets[i] * targets[i]
        overlap = 0.0
        for j in range(count):
            overlap += system[i * stride + j] * weights[j] * targets[j]
            system[i * stride + j] *= weights[i] - baseline
        system[i * stride + i] += 1
        system[i * stride + last], system[last * stride + i] = weights[i] * targets[i], overlap
    for pivot in range(count):
        reciprocal = 1 / system[pivot * stride + pivot]
        system[pivot * stride + pivot] = reciprocal
        for i in range(pivot + 1, count):
            ratio = system[i * stride + pivot] * reciprocal
            for j in range(pivot + 1, count):
                system[i * stride + j] -= ratio * system[pivot * stride + j]
            system[i * stride + last] -= ratio * system[pivot * stride + last]
    for lane in range(0, width, LANES):
        store_vector(x, lane, zero)
    for i in range(count - 1, -1, -1):
        unknown = system[i * stride + last] * system[i * stride + i]
        for j in range(i):
            system[j * stride + last] -= unknown * system[j * stride + i]
        loss -= unknown * system[last * stride + i]
        row_offset, scale = entries.columns[start + i] * width, splat_scalar(np.float32(unknown))
        for lane in range(0, width, LANES):
            lanes = load_vector(inverse_diagonal, lane) * load_vector(fixed, row_offset + lane)
            store_vector(x, lane, load_vector(x, lane) + scale * lanes)
    return loss, initial_loss - loss
