import numpy as np
import pytest
import scipy.sparse
import sparse
import xarray as xr
from helpers.event_data import compute_expected_cells, get_cells, make_random_log

import daskhoals as dh


@pytest.mark.parametrize("role", ["value", "rating"])
def test_round_trips_keep_labels_zeros_and_the_kind_of_feedback(role):
    tensor = dh.from_dataframe(
        make_random_log(text=True), context="action", npartitions=3, **{role: "value"}
    )
    cells, array = get_cells(tensor), tensor.to_xarray()
    assert 0 in cells.values()
    assert len(array.chunks[0]) == 3
    entries = array.compute().data
    ids = (array[dim].values[codes].tolist() for dim, codes in zip(array.dims, entries.coords))
    assert dict(zip(zip(*ids), entries.data)) == cells
    for again in (
        dh.from_xarray(array),
        dh.from_xarray(array.compute().transpose("action", "item", "user")),
        dh.from_sparse(tensor.to_sparse(), tensor.dims, tensor.labels),
        dh.from_dataframe(tensor.to_dataframe(), context="action", **{role: "value"}),
    ):
        assert (again.dims, again.implicit) == (tensor.dims, tensor.implicit)
        assert get_cells(again) == cells


@pytest.mark.parametrize("kind", [scipy.sparse.csr_matrix, scipy.sparse.coo_array, sparse.GCXS])
def test_a_matrix_keeps_its_empty_rows_and_columns(kind):
    dense = np.array([[0, 2, 0], [0, 0, 0], [3, 1, 0]])
    tensor = dh.from_sparse(kind(dense), npartitions=2)
    assert get_cells(tensor) == {(0, 1): 2, (2, 0): 3, (2, 1): 1}
    np.testing.assert_array_equal(tensor.to_scipy().toarray(), dense)


def test_the_scipy_matrix_is_a_flattened_copy():
    log = make_random_log()
    tensor = dh.from_dataframe(log, context="action", value="value")
    dense = log.pivot_table("value", "user", "item", "sum", fill_value=0)
    np.testing.assert_array_equal(tensor.to_scipy().toarray(), dense)
    flat = tensor.flatten()
    flat.to_scipy().data[:] = -1
    assert get_cells(flat) == compute_expected_cells(log, dims=["user", "item"])


@pytest.mark.parametrize("chunks", [None, 1])
def test_a_dense_array_with_nan_holds_ratings(chunks):
    coords = {"film": ["b", "a"], "viewer": [9, 3]}
    array = xr.DataArray([[0, np.nan], [4, 5]], coords)
    tensor = dh.from_xarray(array.chunk(chunks) if chunks else array, user="viewer")
    assert not tensor.implicit
    assert get_cells(tensor) == {(9, "b"): 0, (9, "a"): 4, (3, "a"): 5}
    assert dh.from_xarray(array.fillna(0)).nnz == 2


@pytest.mark.parametrize(
    ("array", "options", "message"),
    [
        (np.ones(3), {}, "user and item axes"),
        (np.ones((2, 2)), {"dims": ["user"]}, "the 2 axes"),
        (np.ones((2, 2)), {"labels": {"user": ["a", "a"]}}, "a distinct ID for each index"),
        (np.ones((2, 2)), {"labels": {"user": ["a"]}}, "a distinct ID for each index"),
        (np.zeros((2, 2)), {}, "no rows"),
        (np.array([[1, np.inf]]), {}, r"inf in cell \(0, 1\)"),
        (np.ones((2, 2), complex), {}, "real numbers"),
        (sparse.full((2, 2), 3.0), {}, "fill value"),
        (scipy.sparse.coo_array((10**10, 2)), {}, "from_dataframe"),
    ],
)
def test_invalid_arrays_are_rejected(array, options, message):
    with pytest.raises(dh.InputError, match=message):
        dh.from_sparse(array, **options)
