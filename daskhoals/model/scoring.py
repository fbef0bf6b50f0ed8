"""The sum of a request's terms: ``query @ item_vector + item_bias + sparse_adjustment``."""

from dataclasses import dataclass, fields, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np

from daskhoals.kernels.block_construction import filter_cells
from daskhoals.kernels.csr import CsrMatrix, add_matrices, look_up_values
from daskhoals.kernels.jit import compile_kernel, require_contiguous
from daskhoals.kernels.patched_rows import PatchedRows
from daskhoals.model.signal import ScoreTerm
from daskhoals.model.user_data import UserData

# The number of users whose queries and adjustments `score_pairs` holds at once.
USERS_PER_CHUNK = 2048


@dataclass(frozen=True, eq=False)
class Scorer:
    """Computes the scores of one request. It stores no user data.

    Attributes
    ----------
    terms
        The term of each signal, by its name.
    items
        The vectors that queries are multiplied by.
    item_bias
        The sum of the terms' item biases.
    reads_cells, has_adjustments
        Whether any of the terms does.
    combination_mask
        The combinations whose cells the terms receive, or None for all. An action that the fit did
        not see says nothing about the others.
    """

    terms: dict[str, ScoreTerm]
    items: PatchedRows
    item_bias: np.ndarray
    reads_cells: bool = False
    has_adjustments: bool = False
    combination_mask: np.ndarray | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def bias_cache(self) -> dict[str, np.ndarray]:
        """Cache of the item bias in tile order, which single-user requests reuse."""
        return {}

    @cached_property
    def _query_terms(self) -> list[ScoreTerm]:
        return [term for term in self.terms.values() if term.has_queries]

    @property
    def unknown_item_bias(self) -> float:
        """The bias of an item that the model does not know."""
        return sum(term.unknown_item_bias for term in self.terms.values())

    def select_terms(self, terms: dict[str, ScoreTerm]) -> Scorer:
        """Return the scorer of some of the `terms`."""
        biases = (term.item_bias for term in terms.values() if term.item_bias is not None)
        return replace(self, terms=terms, item_bias=sum(biases, np.zeros_like(self.item_bias)))

    def select_users(self, users: UserData, codes: np.ndarray) -> UserData:
        """Return the users `codes` as the terms receive them."""
        if not len(codes) == len(users.counts) == 1 or codes[0] < 0:
            users = (users if self.reads_cells else users._replace(cells=None)).take_users(codes)
        if self.combination_mask is None or users.cells is None:
            return users
        cells = filter_cells(users.cells, self.combination_mask[users.cells.contexts])
        return users._replace(cells=cells)

    def compute_queries(self, users: UserData, codes: np.ndarray) -> np.ndarray:
        """Return the query of each user in `codes`. It has no columns if no term has one."""
        if not self._query_terms:
            return np.zeros((len(codes), 0), np.float32)
        return self._sum_queries(self.select_users(users, codes))

    def _sum_queries(self, users: UserData) -> np.ndarray:
        queries = np.zeros((len(users.counts), self.items.shape[1]), np.float32)
        for term in self._query_terms:
            term.add_queries(users, queries)
        return queries

    def compute_user_offsets(self, users: UserData, codes: np.ndarray) -> np.ndarray:
        """Return the term that is added to all scores of each user in `codes`."""
        offsets = np.zeros(len(codes), np.float32)
        for term in self.terms.values():
            if (term_offsets := term.compute_offsets(users, codes)) is not None:
                offsets += term_offsets
        return offsets

    def compute_adjustments(self, users: UserData, codes: np.ndarray) -> CsrMatrix | None:
        """Return the sparse (users, items) adjustments of the scores, or None."""
        if not self.has_adjustments or users.cells is None:
            return None
        selected = self.select_users(users, codes)
        matrices = [term.compute_adjustments(selected) for term in self.terms.values()]
        present = [matrix for matrix in matrices if matrix is not None]
        return reduce(add_matrices, present) if present else None

    def compute_score_matrix(self, users: UserData, codes: np.ndarray) -> np.ndarray:
        """Return the dense (users, items) matrix of scores."""
        if not self._query_terms:
            score_matrix = np.tile(self.item_bias, (len(codes), 1))
        else:
            score_matrix = self.compute_queries(users, codes) @ self.items.array.T
            if self.item_bias.any():
                score_matrix += self.item_bias
        if (offsets := self.compute_user_offsets(users, codes)).any():
            score_matrix += offsets[:, None]
        if adjustments := self.compute_adjustments(users, codes):
            score_matrix[adjustments.get_row_indices(), adjustments.indices] += adjustments.values
        return score_matrix

    def score_rows(self, users: UserData, pairs: CsrMatrix) -> np.ndarray:
        """Return the scores without adjustments of `pairs`, for users from `select_users`."""
        scores = self.item_bias[pairs.indices]
        if self._query_terms:
            queries = self._sum_queries(users)
            scores += self._multiply_items(queries, pairs.get_row_indices(), pairs.indices)
        return scores

    def _multiply_items(
        self, queries: np.ndarray, rows: np.ndarray, items: np.ndarray
    ) -> np.ndarray:
        """Return the product of each of ``queries[rows]`` and the vector of its item in `items`."""
        arguments = queries, rows, self.items.base, self.items.patch, self.items.sources[items]
        return _multiply_pairs(*map(require_contiguous, arguments))

    def score_pairs(self, users: UserData, codes: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return the score of each (user, item) pair. An unknown item has the code -1."""
        scores = np.where(items >= 0, self.item_bias[items], np.float32(self.unknown_item_bias))
        scores += self.compute_user_offsets(users, codes)
        if not (self._query_terms or self.has_adjustments):
            return scores
        order = np.flatnonzero(items >= 0)
        order = order[np.argsort(codes[order], kind="stable")]  # One query serves many pairs.
        sorted_codes = codes[order]
        starts = np.append(np.flatnonzero(np.diff(sorted_codes, prepend=-2)), len(order))
        for first in range(0, len(starts) - 1, USERS_PER_CHUNK):
            bounds = starts[first : first + USERS_PER_CHUNK + 1]
            pairs, chunk_codes = order[bounds[0] : bounds[-1]], sorted_codes[bounds[:-1]]
            rows, chunk_items = np.arange(len(chunk_codes)).repeat(np.diff(bounds)), items[pairs]
            if self._query_terms:
                queries = self.compute_queries(users, chunk_codes)
                scores[pairs] += self._multiply_items(queries, rows, chunk_items)
            if adjustments := self.compute_adjustments(users, chunk_codes):
                scores[pairs] += look_up_values(adjustments, rows, chunk_items)
        return scores


@compile_kernel
def _multiply_pairs(
    queries: np.ndarray, rows: np.ndarray, base: np.ndarray, patch: np.ndarray, sources: np.ndarray
) -> np.ndarray:
    """Return the product of each of ``queries[rows]`` and a row of ``PatchedRows``."""
    products = np.empty(len(rows), np.float32)
    for pair in range(len(rows)):
        query, source, total = queries[rows[pair]], sources[pair], np.float32(0)
        vector = base[source] if source >= 0 else patch[~source]
        for component in range(len(query)):
            total += query[component] * vector[component]
        products[pair] = total
    return products
