"""CSR operations, compared with the same operations on dense arrays."""

from itertools import groupby, pairwise

import numpy as np
import pytest

from daskhoals.kernels import csr
from daskhoals.kernels.csr import CsrMatrix


def to_csr(dense, weighted):
    """Convert `dense`, where NaN is a missing entry. An entry's weight is its value plus 10."""
    is_observed = ~np.isnan(dense)
    values = dense[is_observed].astype(np.float32)
    indptr, columns = (
        np.r_[0, is_observed.sum(axis=1).cumsum()],
        is_observed.nonzero()[1].astype(np.int32),
    )
    return CsrMatrix(indptr, columns, values, (values + 10)[: None if weighted else 0])


def assert_matrices_equal(actual, expected):
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual_array, expected_array, strict=True)


@pytest.fixture(params=[0.0, 0.3, 1.0], ids="density {}".format)
def dense(request):
    rng = np.random.default_rng(0)
    values = rng.integers(-2, 3, (9, 7)).astype(float)
    values[rng.random(values.shape) >= request.param] = np.nan
    values[[0, 4, -1]] = values[:, -1] = np.nan
    return values


@pytest.fixture(params=[False, True], ids=["plain", "weighted"])
def weighted(request):
    return request.param


def test_transpose_offsets_indices_by_first_row(dense, weighted):
    shifted = np.vstack([np.full((5, 7), np.nan), dense])
    assert_matrices_equal(
        csr.transpose_matrix(to_csr(dense, weighted), 7, 5), to_csr(shifted.T, weighted)
    )


@pytest.mark.parametrize(("start", "stop"), [(0, 9), (2, 6), (4, 5), (3, 3)])
def test_slice_rows_matches_dense(dense, weighted, start, stop):
    actual = csr.slice_rows(to_csr(dense, weighted), start, stop)
    assert_matrices_equal(actual, to_csr(dense[start:stop], weighted))


@pytest.mark.parametrize("rows", [[7, 0, 2, 2, 8], []])
def test_take_rows_matches_dense(dense, weighted, rows):
    actual = to_csr(dense, weighted).take_rows(np.array(rows, int))
    assert_matrices_equal(actual, to_csr(dense[rows], weighted))


@pytest.mark.parametrize("divisions", [[0, 7], [0, 0, 3, 6, 7]])
def test_join_columns_with_empty_parts(dense, weighted, divisions):
    columns = np.arange(7)
    parts = [
        np.where((a <= columns) & (columns < b), dense, np.nan) for a, b in pairwise(divisions)
    ]
    actual = csr.join_columns([to_csr(part, weighted) for part in parts])
    assert_matrices_equal(actual, to_csr(dense, weighted))


def test_split_rows_splits_at_row_and_key_changes(dense):
    matrix = to_csr(dense, False)
    keys = matrix.indices // 3
    cells = zip(np.nonzero(~np.isnan(dense))[0], keys)
    expected = [(row, len(list(run))) for (row, _), run in groupby(cells)]
    boundaries, rows = csr.split_rows(matrix.indptr, keys)
    assert boundaries[0] == 0
    assert list(zip(rows, np.diff(boundaries), strict=True)) == expected


@pytest.mark.parametrize("n_keys", [1, 30, 2**62])
@pytest.mark.parametrize("size", [0, 40])
def test_renumber_returns_sorted_keys_and_inverse(n_keys, size):
    keys = np.random.default_rng(0).integers(n_keys, size=size)
    distinct, codes = csr.renumber_keys(keys, n_keys)
    assert distinct.tolist() == sorted(set(keys))
    assert codes.dtype == np.int32
    np.testing.assert_array_equal(distinct[codes], keys)


@pytest.mark.parametrize("n_partitions", [1, 2, 5, 100])
@pytest.mark.parametrize("seed", range(3))
def test_partition_cost_exceeds_mean_by_at_most_one_row(n_partitions, seed):
    costs = np.random.default_rng(seed).pareto(1.0, 40).round()
    boundaries = csr.compute_divisions(costs, n_partitions)
    assert (boundaries[0], boundaries[-1]) == (0, 40)
    assert len(boundaries) == min(n_partitions, 40) + 1 and (np.diff(boundaries) > 0).all()
    assert np.add.reduceat(costs, boundaries[:-1]).max() <= costs.sum() / n_partitions + costs.max()


def test_stack_rows_matches_dense(dense, weighted):
    parts = [to_csr(part, weighted) for part in np.split(dense, [1, 1, 5])]
    assert_matrices_equal(csr.stack_rows(parts), to_csr(dense, weighted))


def test_join_and_take_support_matrices_without_values():
    left = csr.build_from_pairs(np.array([2, 0, 2]), np.array([5, 1, 3]), 3)
    right = csr.build_from_pairs(np.array([1, 2]), np.array([4, 5]), 3)
    joined = csr.join_columns([left, csr.build_empty_matrix(3), right])
    selected = joined.take_rows(np.array([2, -1, 1]))
    assert [array.tolist() for array in selected] == [[0, 3, 3, 4], [5, 3, 5, 4], [], []]
