"""The two searches for the top items of a chunk of users: in the catalog, or in given pairs.

The method ``find_top_items`` of each is a ``Search``, which list rules call repeatedly.
"""

from typing import NamedTuple

import numpy as np

from daskhoals.kernels.csr import CsrMatrix, build_indptr
from daskhoals.kernels.mips_index import MipsIndex
from daskhoals.kernels.patched_index import search_index
from daskhoals.kernels.top_k import allocate_heaps


class CatalogSearch(NamedTuple):
    """The arguments of ``find_top_k``, except for the list length."""

    queries: np.ndarray
    mips_index: MipsIndex
    bias: np.ndarray
    excluded: CsrMatrix
    adjustments: CsrMatrix | None
    eligible_mask: np.ndarray | None

    def find_top_items(
        self, rows: np.ndarray | None, depth: int, mask: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the best `depth` items and scores of `rows`, among those that `mask` allows."""
        queries, index, bias, excluded, adjustments, eligible_mask = self
        if rows is not None and len(rows) < len(queries):
            queries, excluded = queries[rows], excluded.take_rows(rows)
            adjustments = adjustments and adjustments.take_rows(rows)
            eligible_mask = None if eligible_mask is None else eligible_mask[rows]
        if mask is not None:
            eligible_mask = mask if eligible_mask is None else eligible_mask & mask
        return search_index(queries, index, bias, depth, excluded, adjustments, eligible_mask)

    def mask_scores(self, score_matrix: np.ndarray) -> None:
        """Set the elements of the (users, items) scores that a user's filters reject to -inf."""
        score_matrix[self.excluded.get_row_indices(), self.excluded.indices] = -np.inf
        if self.eligible_mask is not None:
            score_matrix[~self.eligible_mask] = -np.inf


class PairSearch(NamedTuple):
    """Each user's eligible items, with their scores as values, in the order of the ranking."""

    rankings: CsrMatrix

    @classmethod
    def from_pairs(
        cls, rows: np.ndarray, items: np.ndarray, scores: np.ndarray, n_rows: int
    ) -> PairSearch:
        """Rank distinct (row, item) pairs. As in ``find_top_k``, the lower code wins a tie."""
        order = np.lexsort((items, -scores, rows))
        indptr = build_indptr(np.bincount(rows, minlength=n_rows))
        return cls(CsrMatrix(indptr, items[order], scores[order]))

    def find_top_items(
        self, rows: np.ndarray | None, depth: int, mask: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the best `depth` items and scores of `rows`, among those that `mask` allows."""
        rankings = self.rankings if rows is None else self.rankings.take_rows(rows)
        if mask is not None:
            entries = np.flatnonzero(mask[rankings.get_row_indices(), rankings.indices])
            rankings = rankings.take_entries(np.searchsorted(entries, rankings.indptr), entries)
        row_indices = rankings.get_row_indices()
        positions = np.arange(len(row_indices)) - rankings.indptr[row_indices]
        is_top = positions < depth
        items, scores = allocate_heaps(rankings.n_rows, depth)
        items[row_indices[is_top], positions[is_top]] = rankings.indices[is_top]
        scores[row_indices[is_top], positions[is_top]] = rankings.values[is_top]
        return items, scores

    def build_score_matrix(self, n_items: int) -> np.ndarray:
        """Return the (users, items) scores, with -inf for an item that is not in a ranking."""
        score_matrix = np.full((self.rankings.n_rows, n_items), -np.inf, np.float32)
        score_matrix[self.rankings.get_row_indices(), self.rankings.indices] = self.rankings.values
        return score_matrix
