"""The index for exact maximum inner product search (MIPS), which `top_k` queries."""

from typing import NamedTuple

import numpy as np

from daskhoals.kernels.dense import TILE_WIDTH
from daskhoals.kernels.jit import compile_kernel, require_contiguous
from daskhoals.kernels.simd import allocate_aligned

# The relative margin of score bounds. A float32 dot product can exceed its exact bound by about
# rank * 2**-24, which this covers up to rank 1,600.
BOUND_TOLERANCE = 1e-4
QUANTIZATION_CHUNK_TILES = 128  # Limits each temporary array to 1 MiB at rank 64.


class MipsIndex(NamedTuple):
    """Item vectors, in their original order and in tiles sorted by descending norm.

    Attributes
    ----------
    vectors : (n_items, rank) float32
        The vectors in item code order.
    tiles : (n_tiles, rank, TILE_WIDTH) float32
        The sorted vectors as columns. The last tile is padded with zeros.
    order, inverse_order : (n_items,) int32
        The item at each position in the tiles, and the position of each item.
    max_norms : (n_tiles,) float32
        The largest vector norm in each tile.
    min_item_codes : (n_tiles,) int32
        The lowest item code in each tile, for breaking ties.
    quantized_tiles : (n_tiles, rank, TILE_WIDTH) int8
        Each tile divided by its quantization step, and rounded.
    quantization_steps, quantization_errors : (n_tiles,) float32
        Each tile's step, and a bound on the norm of the quantization error of its vectors.
    """

    vectors: np.ndarray
    tiles: np.ndarray
    order: np.ndarray
    inverse_order: np.ndarray
    max_norms: np.ndarray
    min_item_codes: np.ndarray
    quantized_tiles: np.ndarray
    quantization_steps: np.ndarray
    quantization_errors: np.ndarray

    def to_tile_order(self, bias: np.ndarray) -> np.ndarray:
        """Reorder one value per item to shape (n_tiles, TILE_WIDTH), padded with -inf."""
        tiled_bias = np.full(len(self.tiles) * TILE_WIDTH, -np.inf, np.float32)
        tiled_bias[: len(bias)] = bias.take(self.order)
        return tiled_bias.reshape(-1, TILE_WIDTH)


def build_mips_index(
    vectors: np.ndarray, priority: np.ndarray, *, by_priority: bool = False
) -> MipsIndex:
    """Build the index of the (n_items, rank) `vectors`.

    Items of equal norm are sorted by descending `priority`. It affects only speed, and should be
    high for the items that are likely to be recommended. With `by_priority`, all items are sorted
    by it, which suits vectors of similar norms whose scores differ by a bias.
    """
    vectors = require_contiguous(vectors, np.float32)
    n_items, norms = len(vectors), compute_row_norms(vectors)
    order = np.lexsort((-priority,) if by_priority else (-priority, -norms)).astype(np.int32)
    inverse_order = np.empty(n_items, np.int32)
    inverse_order[order] = np.arange(n_items)
    tiles, tile_starts = to_tiles(vectors, order), np.arange(0, n_items, TILE_WIDTH)
    max_norms = np.maximum.reduceat(norms[order], tile_starts)
    min_item_codes = np.minimum.reduceat(order, tile_starts)
    quantization = _quantize_tiles(tiles, max_norms)
    return MipsIndex(vectors, tiles, order, inverse_order, max_norms, min_item_codes, *quantization)


def _quantize_tiles(
    tiles: np.ndarray, max_norms: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the int8 tiles, and the quantization step and error bound of each tile."""
    quantized_tiles = np.empty(tiles.shape, np.int8)
    steps, error_bounds = np.empty((2, len(tiles)), np.float32)
    for start in range(0, len(tiles), QUANTIZATION_CHUNK_TILES):
        chunk = slice(start, start + QUANTIZATION_CHUNK_TILES)
        # The initial value keeps the step of an all-zero tile positive.
        max_magnitudes = np.abs(tiles[chunk]).max(axis=(1, 2), initial=1e-30, keepdims=True)
        chunk_steps = max_magnitudes / np.iinfo(np.int8).max
        quantized_tiles[chunk] = np.rint(tiles[chunk] / chunk_steps)
        errors = np.linalg.norm(tiles[chunk] - quantized_tiles[chunk] * chunk_steps, axis=1)
        steps[chunk] = chunk_steps.ravel()
        error_bounds[chunk] = errors.max(axis=1) + BOUND_TOLERANCE * max_norms[chunk]
    return quantized_tiles, steps, error_bounds


def to_tiles(vectors: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Copy ``vectors[order]`` into zero-padded tiles of shape (n_tiles, rank, TILE_WIDTH)."""
    n_tiles, rank = -(-len(order) // TILE_WIDTH), vectors.shape[1]
    tiles = allocate_aligned(n_tiles, rank * TILE_WIDTH).reshape(n_tiles, rank, TILE_WIDTH)
    tiles[-1:] = 0
    _fill_tiles(require_contiguous(vectors, np.float32), require_contiguous(order, np.int32), tiles)
    return tiles


def compute_row_norms(vectors: np.ndarray) -> np.ndarray:
    """Return the float32 Euclidean norm of each row, accumulated in float64."""
    return np.sqrt(np.einsum("nk,nk->n", vectors, vectors, dtype=np.float64)).astype(np.float32)


def invert_norms(norms: np.ndarray) -> np.ndarray:
    """Return ``1 / norms``, with 0 for a vector that has no direction."""
    return np.divide(1, norms, out=np.zeros_like(norms), where=norms > 1e-20)


def scale_norms(rows: np.ndarray, exponent: float = 0) -> np.ndarray:
    """Scale each nonzero row so that its norm is raised to `exponent`."""
    norms = compute_row_norms(rows)
    return rows * (invert_norms(norms) * norms**exponent)[:, None]


@compile_kernel
def _fill_tiles(vectors: np.ndarray, order: np.ndarray, tiles: np.ndarray) -> None:
    for position in range(len(order)):
        for k in range(vectors.shape[1]):
            tiles[position // TILE_WIDTH, k, position % TILE_WIDTH] = vectors[order[position], k]
