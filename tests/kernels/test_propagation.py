"""Propagation over item graphs, against dense products."""

import numpy as np
import pytest
from scipy.sparse import csr_array

from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import CsrMatrix
from daskhoals.kernels.propagation import ItemGraphs

ITEM_COUNT, CHANNEL_GRAPHS = 40, [0, 0, 1]


@pytest.mark.parametrize("neighbor_count", [0, 5, 100, None])
def test_candidates_and_signals_match_dense_products(neighbor_count):
    rng = np.random.default_rng(neighbor_count)
    shape = 2, ITEM_COUNT, ITEM_COUNT
    dense = (rng.random(shape) * (rng.random(shape) < 0.15)).astype(np.float32)
    matrices = [CsrMatrix(m.indptr.astype("i8"), m.indices, m.data) for m in map(csr_array, dense)]
    graphs = ItemGraphs.from_matrices(matrices)
    indptr = np.cumsum([0, 3, 0, 12, 1, 6])
    items = rng.integers(ITEM_COUNT, size=indptr[-1], dtype=np.int32)  # With repeats.
    cells = Cells(0, indptr, np.zeros_like(items), items, np.ones(len(items), np.float32))
    weights = rng.random((len(items), 3)) * (rng.random((len(items), 3)) < 0.8)
    required_items = np.column_stack([rng.integers(ITEM_COUNT, size=5), np.full(5, -1)])

    candidates, signals, cell_entries = graphs.propagate_weights(
        cells, weights, CHANNEL_GRAPHS, neighbor_count, required_items
    )

    np.testing.assert_array_equal(candidates.indices[cell_entries], items)
    np.testing.assert_array_equal(
        candidates.get_row_indices()[cell_entries], cells.compute_row_indices()
    )
    for user in range(cells.n_users):
        user_cells, entries = (
            slice(*ends[user : user + 2]) for ends in (indptr, candidates.indptr)
        )
        edges = dense[CHANNEL_GRAPHS][:, items[user_cells]]
        expected = np.einsum("nc,cni->ic", weights[user_cells], edges)
        required = np.union1d(items[user_cells], required_items[user, :1])
        others = np.setdiff1d(np.flatnonzero(expected.any(axis=1)), required)
        priorities = (expected[others] / expected[others].max(axis=0, initial=1e-30)).sum(axis=1)
        expected_items = np.union1d(required, others[np.argsort(-priorities)[:neighbor_count]])
        np.testing.assert_array_equal(candidates.indices[entries], expected_items)
        np.testing.assert_allclose(signals[entries], expected[expected_items], atol=1e-5)
    np.testing.assert_allclose(
        graphs.get_edge_weights(items, 7, CHANNEL_GRAPHS), dense[CHANNEL_GRAPHS][:, items, 7].T
    )
