import numpy as np

from daskhoals.kernels.csr import CsrMatrix
from daskhoals.kernels.mips_index import build_mips_index
from daskhoals.kernels.patched_index import PatchedIndex
from daskhoals.kernels.patched_rows import PatchedRows


def test_a_patched_index_matches_dense_scores():
    rng = np.random.default_rng(0)
    base, queries = (rng.normal(size=(size, 5)).astype(np.float32) for size in (70, 4))
    codes, changed = np.sort(rng.permutation(80)[:70]), rng.permutation(80)[:9]
    dense = np.zeros((80, 5), np.float32)
    dense[codes], dense[changed] = base, rng.normal(size=(9, 5))
    rows = PatchedRows.from_array(base).reindex_rows(codes, 80).assign_rows(changed, dense[changed])
    assert np.array_equal(rows, dense)

    bias, mask = rng.normal(size=80).astype(np.float32), rng.random((4, 80)) < 0.8
    indptr, indices = np.arange(0, 41, 10), rng.permutation(80).astype(np.int32)
    excluded = CsrMatrix(indptr, indices[:40])
    adjustments = CsrMatrix(indptr, indices[40:], np.full(40, 2, np.float32))
    expected = np.where(mask, queries @ dense.T + bias, -np.inf)
    expected[excluded.get_row_indices(), excluded.indices] = -np.inf
    expected[adjustments.get_row_indices(), adjustments.indices] += 2
    index = PatchedIndex.from_base(build_mips_index(base, np.zeros(70)), rows)
    items, scores = index.find_top_k(
        queries, index.to_tile_order(bias), 12, excluded, adjustments, mask
    )
    assert np.array_equal(items, np.argsort(-expected)[:, :12])
    assert np.allclose(scores, np.take_along_axis(expected, items, 1), atol=1e-5)
