"""Cache tiling: which rows the row solver processes in batches, and against how many tiles.

If the fixed factor exceeds the cache, each entry waits for main memory, which takes three times as
long as its arithmetic. A batch of rows therefore visits the factor one tile at a time, so that
each fixed row is loaded once for the whole batch.
"""

from typing import NamedTuple

import numpy as np

from daskhoals.kernels.csr import CsrMatrix

# The size of a tile (4 MiB), and that of one vector for each row of a batch (1 MiB). The tile and
# two such vectors fit in one core's part of a typical last-level cache.
TILE_BYTES, BATCH_VECTOR_BYTES = 2**22, 2**20
# With fewer tiles, the frequently used rows of the factor stay in that cache anyway.
MIN_TILE_COUNT = 8
# A row is batched from this many entries per tile. With fewer, loading the row's own vectors for
# each tile costs more than the tile saves.
MIN_ENTRIES_PER_TILE = 16


class Tiling(NamedTuple):
    """The order of the rows. Those from position ``first_batched`` on are solved in batches."""

    row_order: np.ndarray
    first_batched: int
    batch_size: int
    tile_count: int
    tile_size: int


def plan_tiling(cells: CsrMatrix, fixed: np.ndarray, is_enabled: bool = True) -> Tiling:
    """Batch the long rows whose column indices are sorted, if ``fixed`` is large."""
    row_bytes, row_order = fixed.itemsize * fixed.shape[1], np.arange(cells.n_rows)
    tile_size = max(TILE_BYTES // row_bytes, 1)
    tile_count = -(-len(fixed) // tile_size)
    if not is_enabled or tile_count < MIN_TILE_COUNT:
        return Tiling(row_order, cells.n_rows, 1, 1, 0)
    is_batched = np.diff(cells.indptr) >= MIN_ENTRIES_PER_TILE * tile_count
    if is_batched.any():
        descents = np.flatnonzero(cells.indices[1:] < cells.indices[:-1]) + 1
        descent_rows = cells.indptr.searchsorted(descents, "right") - 1
        is_batched[descent_rows[cells.indptr[descent_rows] != descents]] = False
        row_order = np.concatenate([row_order[~is_batched], row_order[is_batched]])
    batched_count = int(np.count_nonzero(is_batched))
    batch_size = max(min(BATCH_VECTOR_BYTES // row_bytes, batched_count), 1)
    return Tiling(row_order, cells.n_rows - batched_count, batch_size, tile_count, tile_size)
