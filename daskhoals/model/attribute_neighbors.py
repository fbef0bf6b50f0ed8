"""The approximate nearest neighbors of sparse attribute vectors, from an inverted index."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from daskhoals.kernels.csr import expand_indptr
from daskhoals.kernels.jit import compile_inline, compile_kernel, require_contiguous

NEIGHBOR_COUNT = 64
# For each neighbor, a search reads this many entries of each posting list, and keeps at most this
# many candidates. Its time is then independent of the size of the catalog.
POSTINGS_PER_NEIGHBOR = 4
# The index proposes as many candidates as have this many entries in all. Their similarities are
# then computed exactly.
CANDIDATE_ENTRY_COUNT = 4096


class AttributeIndex(NamedTuple):
    """The indexed `rows`, and as `postings` their columns, each by descending magnitude."""

    rows: sparse.csr_array
    postings: sparse.csr_array


def build_attribute_index(rows: sparse.csr_array) -> AttributeIndex:
    """Index `rows`. Of rows with equal values, the first ones come first in a posting list."""
    columns = rows.T.tocsr()
    features = expand_indptr(columns.indptr, np.int64)
    # Nonnegative floats have the order of their bits, so one integer key sorts by both.
    order = np.argsort((features << 32) - np.abs(columns.data).view(np.int32), kind="stable")
    postings = columns.data[order], columns.indices[order], columns.indptr
    return AttributeIndex(rows, sparse.csr_array(postings, columns.shape))


def find_neighbors(
    index: AttributeIndex,
    queries: sparse.csr_array,
    excluded_rows: np.ndarray,
    neighbor_count: int = NEIGHBOR_COUNT,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of `index` with the largest positive inner products, and those products.

    Both arrays have the shape (queries, `neighbor_count`), are unsorted, and are padded with the
    product 0. `excluded_rows` has the row of `index` that each query must not find, or -1.
    """
    shape = queries.shape[0], neighbor_count
    neighbors, similarities = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
    candidate_count = CANDIDATE_ENTRY_COUNT * index.rows.shape[0] // max(index.rows.nnz, 1)
    _search_index(
        *map(_get_arrays, (queries, index.postings, index.rows)),
        require_contiguous(excluded_rows, np.int64),
        int(np.clip(candidate_count, neighbor_count, POSTINGS_PER_NEIGHBOR * neighbor_count)),
        neighbors,
        similarities,
    )
    return neighbors, similarities


type CsrArrays = tuple[np.ndarray, np.ndarray, np.ndarray]


def _get_arrays(matrix: sparse.csr_array) -> CsrArrays:
    return (
        require_contiguous(matrix.indptr, np.int64),
        require_contiguous(matrix.indices, np.int32).view(np.uint32),
        require_contiguous(matrix.data, np.float32),
    )


@compile_inline
def _replace_minimum(rows: np.ndarray, scores: np.ndarray, row: int, score: float) -> None:
    """Replace the root of the min-heap `scores`, and the corresponding element of `rows`."""
    parent, child = 0, 1
    while child < len(scores):
        child += child + 1 < len(scores) and scores[child + 1] < scores[child]
        if scores[child] >= score:
            break
        rows[parent], scores[parent] = rows[child], scores[child]
        parent, child = child, 2 * child + 1
    rows[parent], scores[parent] = row, score


@compile_kernel
def _search_index(
    queries: CsrArrays,
    postings: CsrArrays,
    rows: CsrArrays,
    excluded_rows: np.ndarray,
    candidate_count: int,
    neighbors: np.ndarray,
    similarities: np.ndarray,
) -> None:
    (query_indptr, query_features, query_values), (indptr, features, values) = queries, rows
    posting_indptr, posting_rows, posting_values = postings
    dense_query = np.zeros(len(posting_indptr) - 1, np.float32)
    partial_sums = np.zeros(len(indptr) - 1, np.float32)
    posting_count = POSTINGS_PER_NEIGHBOR * neighbors.shape[1]
    candidates = np.zeros(candidate_count, np.int32)
    candidate_sums = np.zeros(candidate_count, np.float32)
    for query in range(len(excluded_rows)):
        entries = range(query_indptr[query], query_indptr[query + 1])
        for entry in entries:
            feature = query_features[entry]
            start = posting_indptr[feature]
            dense_query[feature] = value = query_values[entry]
            for posting in range(start, min(start + posting_count, posting_indptr[feature + 1])):
                partial_sums[posting_rows[posting]] += value * posting_values[posting]
        candidate_sums[:] = 0
        for entry in entries:
            feature = query_features[entry]
            start = posting_indptr[feature]
            for posting in range(start, min(start + posting_count, posting_indptr[feature + 1])):
                row = posting_rows[posting]
                if partial_sums[row] > candidate_sums[0] and row != excluded_rows[query]:
                    _replace_minimum(candidates, candidate_sums, row, partial_sums[row])
                partial_sums[row] = 0
        top_rows, top_similarities = neighbors[query], similarities[query]
        for slot in range(candidate_count):
            if candidate_sums[slot] > 0:
                candidate, similarity = candidates[slot], np.float32(0)
                for entry in range(indptr[candidate], indptr[candidate + 1]):
                    similarity += dense_query[features[entry]] * values[entry]
                if similarity > top_similarities[0]:
                    _replace_minimum(top_rows, top_similarities, candidate, similarity)
        for entry in entries:
            dense_query[query_features[entry]] = 0
