"""Exact top-n search over ``PatchedRows``, which reuses the index of their base."""

from typing import NamedTuple

import numpy as np

from daskhoals.kernels.csr import CsrMatrix
from daskhoals.kernels.mips_index import MipsIndex, build_mips_index
from daskhoals.kernels.patched_rows import PatchedRows
from daskhoals.kernels.top_k import allocate_heaps, find_top_k


class IndexPart(NamedTuple):
    """An index of some items. Its rows are in ascending order of their item codes.

    Attributes
    ----------
    mips_index : MipsIndex
    codes : (n_rows + 1,) int32
        The item code of each row, or -1 if the row is outdated. The last element is -1.
    rows : (n_items,) int32
        The row of each item, or -1.
    tiled_codes : (n_tiles, TILE_WIDTH) int32
        `codes` in tile order, padded with -1.
    """

    mips_index: MipsIndex
    codes: np.ndarray
    rows: np.ndarray
    tiled_codes: np.ndarray

    @classmethod
    def from_rows(cls, index: MipsIndex, rows: np.ndarray) -> IndexPart:
        """Describe `index`, which holds item ``i`` at ``rows[i]`` unless that is -1."""
        codes = np.full(len(index.order) + 1, -1, np.int32)
        codes[rows] = np.arange(len(rows))
        codes[-1] = -1
        tiled_codes = np.full((len(index.tiles), index.tiles.shape[2]), -1, np.int32)
        tiled_codes.ravel()[: len(index.order)] = codes.take(index.order)
        return cls(index, codes, rows, tiled_codes)

    def select_entries(self, matrix: CsrMatrix | None) -> CsrMatrix | None:
        """Restrict a query x item `matrix` to this part, and number its columns by row."""
        if matrix is None:
            return None
        matrix = matrix._replace(indices=self.rows.take(matrix.indices))
        entries = np.flatnonzero(matrix.indices >= 0)
        return matrix.take_entries(entries.searchsorted(matrix.indptr), entries)


class PatchedIndex(NamedTuple):
    """A substitute for the ``MipsIndex`` of `vectors`: the base's index and one of the patch."""

    vectors: PatchedRows
    parts: tuple[IndexPart, ...]

    @classmethod
    def from_base(cls, base_index: MipsIndex, vectors: PatchedRows) -> PatchedIndex:
        """Index `vectors`, given the index of ``vectors.base``."""
        base = IndexPart.from_rows(base_index, np.maximum(vectors.sources, -1))
        patched = np.flatnonzero(vectors.sources < 0)
        if not len(patched):
            return cls(vectors, (base,))
        rows = np.full(len(vectors), -1, np.int32)
        rows[patched] = np.arange(len(patched))
        patch_index = build_mips_index(vectors.take(patched), np.zeros(len(patched)))
        return cls(vectors, (base, IndexPart.from_rows(patch_index, rows)))

    def to_tile_order(self, bias: np.ndarray) -> np.ndarray:
        """Reorder one value per item to the tiles of all parts, with -inf for outdated rows."""
        padded = np.append(bias.astype(np.float32, copy=False), np.float32(-np.inf))
        return np.concatenate([padded.take(part.tiled_codes) for part in self.parts])

    def find_top_k(
        self,
        queries: np.ndarray,
        bias: np.ndarray,
        n: int,
        excluded: CsrMatrix | None = None,
        adjustments: CsrMatrix | None = None,
        eligible_mask: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Search each part as ``find_top_k`` does, and merge the results."""
        (items, scores), first_tile = allocate_heaps(len(queries), n * len(self.parts)), 0
        for part_index, part in enumerate(self.parts):
            part_bias = bias[first_tile : first_tile + len(part.tiled_codes)]
            first_tile += len(part_bias)
            columns = slice(part_index * n, (part_index + 1) * n)
            rows, scores[:, columns] = find_top_k(
                queries,
                part.mips_index,
                part_bias,
                n,
                part.select_entries(excluded),
                part.select_entries(adjustments),
                None if eligible_mask is None else eligible_mask.take(part.codes[:-1], axis=1),
            )
            items[:, columns] = part.codes.take(rows)
        order = np.arange(len(queries))[:, None], np.lexsort((items, -scores))[:, :n]
        return items[order], scores[order]


def search_index(
    queries: np.ndarray,
    index: MipsIndex | PatchedIndex,
    bias: np.ndarray,
    n: int,
    excluded: CsrMatrix | None = None,
    adjustments: CsrMatrix | None = None,
    eligible_mask: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the result of ``find_top_k`` for either kind of `index`."""
    if isinstance(index, PatchedIndex):
        return index.find_top_k(queries, bias, n, excluded, adjustments, eligible_mask)
    return find_top_k(queries, index, bias, n, excluded, adjustments, eligible_mask)
