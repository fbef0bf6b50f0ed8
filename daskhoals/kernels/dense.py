"""Dense building blocks of kernels: a register-blocked matrix product and a row update."""

import numpy as np

from daskhoals.kernels.jit import compile_inline
from daskhoals.kernels.simd import (
    HAS_AVX512,
    LANES,
    Pointer,
    Vector,
    load_vector,
    splat_scalar,
)

TILE_WIDTH = (
    2 * LANES
)  # Items per tile: two vectors, so each broadcast query element is used twice.
QUERY_GROUP_SIZE = (
    6  # Queries per product: 12 independent accumulators saturate two multiply-add units.
)


@compile_inline
def multiply_tile(
    queries: Pointer[float],
    row_offsets: tuple[int, ...],
    stride: int,
    rank: int,
    tiles: Pointer[float],
    start: int,
) -> tuple[Vector, ...]:
    """Multiply `QUERY_GROUP_SIZE` queries with the tile at offset `start` of `tiles`.

    The queries begin at `row_offsets`, and their elements are `stride` apart. The result has two
    consecutive vectors per query, for the low and the high half of the tile.
    """
    if HAS_AVX512:
        return _accumulate_products(queries, row_offsets, stride, rank, tiles, start, start + LANES)
    # Without AVX-512, 12 accumulators do not fit in the registers. Each call here uses only the six
    # at even indices, and LLVM eliminates the others.
    low = _accumulate_products(queries, row_offsets, stride, rank, tiles, start, start)
    high = _accumulate_products(
        queries, row_offsets, stride, rank, tiles, start + LANES, start + LANES
    )
    return (
        low[0],
        high[0],
        low[2],
        high[2],
        low[4],
        high[4],
        low[6],
        high[6],
        low[8],
        high[8],
        low[10],
        high[10],
    )


@compile_inline
def _accumulate_products(
    queries: Pointer[float],
    row_offsets: tuple[int, ...],
    stride: int,
    rank: int,
    tiles: Pointer[float],
    low_start: int,
    high_start: int,
) -> tuple[Vector, ...]:
    """Accumulate query ``i`` times the low and the high half in ``a<i>`` and ``b<i>``."""
    r0, r1, r2, r3, r4, r5 = row_offsets
    a0 = a1 = a2 = a3 = a4 = a5 = b0 = b1 = b2 = b3 = b4 = b5 = splat_scalar(np.float32(0))
    for k in range(rank):
        low, high = (
            load_vector(tiles, low_start + k * TILE_WIDTH),
            load_vector(tiles, high_start + k * TILE_WIDTH),
        )
        element = splat_scalar(queries[r0 + k * stride])
        a0, b0 = a0 + element * low, b0 + element * high
        element = splat_scalar(queries[r1 + k * stride])
        a1, b1 = a1 + element * low, b1 + element * high
        element = splat_scalar(queries[r2 + k * stride])
        a2, b2 = a2 + element * low, b2 + element * high
        element = splat_scalar(queries[r3 + k * stride])
        a3, b3 = a3 + element * low, b3 + element * high
        element = splat_scalar(queries[r4 + k * stride])
        a4, b4 = a4 + element * low, b4 + element * high
        element = splat_scalar(queries[r5 + k * stride])
        a5, b5 = a5 + element * low, b5 + element * high
    return a0, b0, a1, b1, a2, b2, a3, b3, a4, b4, a5, b5


@compile_inline
def add_row(out: np.ndarray, row: int, scale: float, source: np.ndarray, source_row: int) -> None:
    """Compute ``out[row] += scale * source[source_row]`` inside a kernel."""
    for column in range(out.shape[1]):  # Unsigned indices skip numba's negative-index check.
        out[np.uint64(row), column] += scale * source[np.uint64(source_row), column]
