"""Tensors from arrays: xarray, ``sparse``, SciPy and NumPy."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd
import pyarrow as pa
from dask import delayed, is_dask_collection

from daskhoals.data.encoded_batch import EncodedBatch
from daskhoals.data.ids import normalize_ids
from daskhoals.data.io.dataframe import to_arrow
from daskhoals.data.io.parameter_docs import document_reader
from daskhoals.data.io.parsing import read_numbers
from daskhoals.data.label_encoding import Column, combine_chunks, encode_labels
from daskhoals.data.schema import Schema, make_schema
from daskhoals.data.shuffle import build_tensor
from daskhoals.data.tensor import Tensor
from daskhoals.errors import InputError
from daskhoals.execution.executor import Executor
from daskhoals.execution.factory import create_executor
from daskhoals.execution.local_executor import LocalExecutor

if TYPE_CHECKING:
    import xarray as xr

# Every index gets a label even if it has no cell, which takes 800 MB at this length.
MAX_AXIS_LENGTH = 100_000_000


@document_reader
def from_sparse(
    array: Any,
    dims: Sequence[str] | None = None,
    labels: Mapping[str, Any] | None = None,
    *,
    implicit: bool | None = None,
    npartitions: int | None = None,
) -> Tensor:
    """Create a tensor from an array whose axes are user, item and any contexts.

    Parameters
    ----------
    array : sparse.SparseArray, scipy.sparse array, numpy.ndarray or dask.array.Array
        The values. Every stored entry of a sparse array is a cell, even if it is zero.
    dims : sequence of str, optional
        The axis names. The default is user, item and context (or context1, context2 and so on).
    labels : mapping of str to array-like, optional
        The IDs along some axes, by axis name. The other axes are numbered from 0.
    $implicit
    $npartitions

    Returns
    -------
    Tensor
        A tensor with a label for every index of every axis.

    Raises
    ------
    InputError
        If `dims` or `labels` does not match the shape, or the values are not real numbers.

    Examples
    --------
    >>> import numpy as np
    >>> dh.from_sparse(np.eye(3)).nnz
    3
    """
    shape = getattr(array, "shape", ())
    if len(shape) < 2 or not hasattr(array, "dtype") or hasattr(array, "dims"):
        raise InputError(
            f"Expected an array with user and item axes, not {type(array).__name__} of shape "
            f"{shape}. For a table of events use from_dataframe; for a DataArray, from_xarray."
        )
    if dims is None:
        contexts = [f"context{axis}" for axis in range(1, len(shape) - 1)]
        dims = ["user", "item", *(["context"] if len(contexts) == 1 else contexts)]
    labels = {} if labels is None else labels
    if len(dims) != len(shape) or not isinstance(labels, Mapping) or not set(labels) <= set(dims):
        raise InputError(
            f"dims={list(dims)} must name the {len(shape)} axes, and labels= must map some of "
            "those names to ids."
        )
    if not max(shape) <= MAX_AXIS_LENGTH:
        raise InputError(
            f"The array's shape is {shape}, and an axis may be at most {MAX_AXIS_LENGTH:,} long. "
            f"Pass its entries to from_dataframe, which labels only the ids that occur."
        )
    if implicit is None:
        implicit = not _has_nan_fill_value(array)
    schema, _ = make_schema(dims[0], dims[1], dims[2:])
    name = "value" if implicit else "rating"
    schema = schema._replace(implicit=bool(implicit), value_name=schema.unused_name(name))
    axes = [_encode_axis(dim, labels.get(dim), size, schema) for dim, size in zip(dims, shape)]

    if not is_dask_collection(array):
        batch_group = read_chunk(array, (0,) * len(shape), axes, schema)
        return build_tensor(lambda _: [batch_group], schema, npartitions, LocalExecutor())

    def read_chunks(executor: Executor) -> list:
        starts = [np.cumsum([0, *sizes]) for sizes in array.chunks]
        shared = [delayed(value, traverse=False) for value in (axes, schema)]
        return executor.persist_delayed(
            [
                delayed(read_chunk)(chunk, [edges[i] for edges, i in zip(starts, index)], *shared)
                for index, chunk in np.ndenumerate(array.to_delayed())
            ]
        )

    return build_tensor(read_chunks, schema, npartitions, create_executor())


@document_reader
def from_xarray(
    array: "xr.DataArray",
    user: str | None = None,
    item: str | None = None,
    *,
    implicit: bool | None = None,
    npartitions: int | None = None,
) -> Tensor:
    """Create a tensor from a dense or sparse ``DataArray``, in memory or backed by Dask.

    Parameters
    ----------
    array : xarray.DataArray
        The values. Its coordinates become labels.
    user, item : str, optional
        The user and item dimensions. They default to the dimensions with those names, or else to
        the first ones. The other dimensions become context modes.
    $implicit
    $npartitions

    Returns
    -------
    Tensor
        A tensor with a label for every index of every axis.

    Raises
    ------
    InputError
        If `array` is not a ``DataArray``, or `user` or `item` is not one of its dimensions.

    Examples
    --------
    >>> import xarray as xr
    >>> array = xr.DataArray([[1, 0], [0, 2]], dims=["customer", "product"])
    >>> dh.from_xarray(array).dims
    ('customer', 'product')
    """
    if not hasattr(array, "dims") or not hasattr(array, "dtype") or array.ndim < 2:
        raise InputError(
            f"Expected a DataArray with user and item dimensions, not this {type(array).__name__}. "
            "From a Dataset, pass one variable."
        )
    user = user or ("user" if "user" in array.dims and item != "user" else None)
    item = item or ("item" if "item" in array.dims and user != "item" else None)
    others = (dim for dim in cast(tuple[str, ...], array.dims) if dim not in (user, item))
    dims = [user or next(others), item or next(others), *others]
    if len(dims) != array.ndim:
        raise InputError(f"user= and item= must name two of the dimensions {list(array.dims)}.")
    labels = {dim: array.indexes[dim] for dim in dims if dim in array.indexes}
    data = array.transpose(*dims).data
    return from_sparse(data, dims, labels, implicit=implicit, npartitions=npartitions)


def _has_nan_fill_value(array: Any) -> bool:
    """Return whether the missing entries of ``array`` are NaN or masked, rather than zero."""
    sample = array._meta if is_dask_collection(array) else array
    if isinstance(sample, np.ma.MaskedArray):
        return True
    if isinstance(sample, np.ndarray):
        return array.dtype.kind == "f" and bool(np.isnan(array).any())
    return bool(np.isnan(getattr(sample, "fill_value", 0)))


def _encode_axis(dim: str, ids: Any, size: int, schema: Schema) -> Column:
    """Encode the IDs along one axis, which must be distinct. They default to the indices."""
    if ids is None:
        return encode_labels(pa.array(np.arange(size)))
    ids = combine_chunks(to_arrow(pd.Series(ids), dim, schema))
    ids = normalize_ids(ids, dim, lambda position: f"position {position}")
    axis = encode_labels(ids)
    if not len(ids) == len(axis.labels) == size or (ids.null_count and dim in schema.dims[:2]):
        raise InputError(
            f"Axis {dim!r} has {size:,} positions but {len(ids.drop_null().unique()):,} distinct "
            f"ids among its {len(ids):,} labels. Pass a distinct ID for each index."
        )
    return axis


def _find_entries(array: Any, implicit: bool) -> tuple[Sequence[np.ndarray], np.ndarray]:
    """Return the coordinates and values of the observed entries of an in-memory array."""
    if isinstance(array, np.ndarray):
        is_observed = ~np.ma.getmaskarray(array)
        array = np.asarray(array)
        is_observed &= array != 0 if implicit else True
        is_observed &= ~pd.isna(array)
        return np.nonzero(is_observed), array[is_observed]
    fill_value = getattr(array, "fill_value", 0)
    if fill_value != 0 and not np.isnan(fill_value):
        raise InputError(f"The array's fill value is {fill_value}. Make absent cells 0 or NaN.")
    entries = array.asformat("coo")
    is_observed = ~pd.isna(entries.data)
    rows = slice(None) if is_observed.all() else is_observed
    return [codes[rows] for codes in entries.coords], entries.data[rows]


def read_chunk(
    array: Any, starts: Sequence, axes: list[Column], schema: Schema
) -> list[EncodedBatch]:
    """Convert the chunk whose first entry is at the indices ``starts`` to a batch of events."""
    if array.dtype.kind not in "biuf":
        raise InputError(f"The array holds {array.dtype}. Convert it to real numbers.")
    coordinates, data = _find_entries(array, schema.implicit)
    modes = {}
    for dim, indices, start, size, axis in zip(schema.dims, coordinates, starts, array.shape, axes):
        chunk_labels = axis.labels.take(axis.codes[start : start + size])
        modes[dim] = Column(indices.astype(np.int32), chunk_labels)

    def describe_cell(row: int) -> str:
        return f"cell {tuple(labels[codes[row]].as_py() for codes, labels in modes.values())}"

    return [
        EncodedBatch(
            modes, read_numbers(str(schema.value_name), pa.array(data), describe_cell), None, 0
        )
    ]
