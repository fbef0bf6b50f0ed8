"""One SIMD pass over the observed entries of a row, which is where a fit spends its time.

With the weight ``w``, ``y = fixed[column]`` and ``s = x @ y`` for each entry, ``run_row_pass``
computes these sums::

    operation  vector                                 scalar
    RESIDUAL   (w * (target - s) + baseline * s) * y  w * (target - s)**2 - baseline * s**2
    PRODUCT    (w - baseline) * s * y                 (w - baseline) * s**2
    CURVATURE  none                                   (w - baseline) * s**2
"""

from typing import Any, NamedTuple

import numpy as np

from daskhoals.als.kernels.row_gather import accumulate_rows, multiply_rows
from daskhoals.kernels.jit import compile_inline
from daskhoals.kernels.simd import (
    LANES,
    abs_vector,
    compare_greater,
    disable_loop_unrolling,
    load_masked,
    load_vector,
    make_lane_mask,
    reduce_sum,
    splat_scalar,
    store_vector,
)

# Entries summed separately before they are added to a row's total, to bound float32 rounding error.
MAX_RUN_LENGTH = 2048
RESIDUAL, PRODUCT, CURVATURE = range(3)

# These exist only in compiled code: a raw array pointer, and a SIMD vector of LANES float32 values.
type Pointer = Any
type Vector = Any
# The objective's alpha, baseline_weight and has_preferences.
type Weighting = tuple[np.float32, np.float32, bool]


class Entries(NamedTuple):
    """The observed entries of a CSR matrix, as compiled code reads them."""

    columns: Pointer
    values: Pointer
    weights: Pointer
    has_weights: bool
    weighting: Weighting
    nnz: int


class Accumulators(NamedTuple):
    """The vector result of a pass, its sum over the current run, and one SIMD vector."""

    product: Pointer
    run_product: Pointer
    coefficients: Pointer


@compile_inline
def load_weights_and_targets(
    entries: Entries, entry: int, count: int
) -> tuple[Vector, Vector, Vector]:
    """Return the weights, baseline weights and targets of up to LANES entries.

    Both weights are 0 past ``count``. The loads continue into the next row, because masking them
    at the end of each row is slower.
    """
    alpha, baseline, has_preferences = entries.weighting
    value, lane_mask = (
        load_masked(entries.values, entry, entries.nnz - entry),
        make_lane_mask(count),
    )
    value = value * lane_mask
    weight = lane_mask + splat_scalar(alpha) * abs_vector(value)
    if entries.has_weights:
        weight = weight * load_masked(entries.weights, entry, entries.nnz - entry)
    return (
        weight,
        lane_mask * splat_scalar(baseline),
        compare_greater(value, splat_scalar(np.float32(0))) if has_preferences else value,
    )


@compile_inline
def run_row_pass(
    entries: Entries,
    row_start: int,
    start: int,
    stop: int,
    fixed: Pointer,
    width: int,
    x: Pointer,
    operation: int,
    accumulators: Accumulators,
) -> tuple[float, Vector]:
    """Sum over entries ``start:stop`` of the row that begins at entry ``row_start``.

    The vector goes to ``accumulators.product``, where it is added to that of the earlier entries.
    Returns the scalar and, for ``RESIDUAL``, a vector whose lanes sum to that of ``w - baseline``.
    Vector loads run past ``width`` into the next row of ``fixed``. That is harmless, because ``x``
    is zero in those lanes and their sums are never read.
    """
    disable_loop_unrolling()
    product, run_product, coefficients = accumulators
    scalar, zero = 0.0, splat_scalar(np.float32(0))
    excess_weight = zero
    for lane in range(0, width if start == row_start else 0, LANES):
        store_vector(product, lane, zero)
    for run_start in range(start, stop, MAX_RUN_LENGTH):
        run_stop, run_scalar = min(run_start + MAX_RUN_LENGTH, stop), zero
        is_first_run = run_start - row_start < MAX_RUN_LENGTH
        out = product if is_first_run else run_product
        for entry in range(run_start, run_stop, LANES):
            count = min(run_stop - entry, LANES)
            score = multiply_rows(fixed, width, entries.columns, entry, count, x)
            weight, baseline, target = load_weights_and_targets(entries, entry, count)
            if operation == RESIDUAL:
                error = target - score
                store_vector(coefficients, 0, weight * error + baseline * score)
                run_scalar = run_scalar + weight * error * error - baseline * score * score
                excess_weight = excess_weight + weight - baseline
            else:
                store_vector(coefficients, 0, (weight - baseline) * score)
                run_scalar = run_scalar + (weight - baseline) * score * score
            if operation != CURVATURE:
                accumulate_rows(fixed, width, entries.columns, entry, count, coefficients, out)
        scalar += reduce_sum(run_scalar)
        if not is_first_run and operation != CURVATURE:
            for lane in range(0, width, LANES):
                total = load_vector(product, lane) + load_vector(run_product, lane)
                store_vector(product, lane, total)
                store_vector(run_product, lane, zero)
    return scalar, excess_weight
