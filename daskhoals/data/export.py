"""Conversion of a tensor's cells to DataFrames and sparse arrays."""

import math
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from dask import delayed
from dask.delayed import Delayed

from daskhoals.data.schema import Schema
from daskhoals.errors import InputError
from daskhoals.kernels.cells import Cells

if TYPE_CHECKING:
    import dask.dataframe as dd
    import scipy.sparse
    import sparse
    import xarray as xr


def _get_coordinates(cells: Cells, combinations: np.ndarray) -> list[np.ndarray]:
    """Return the codes of the cells in each mode. User codes are relative to the block."""
    return [
        cells.compute_row_indices(),
        cells.items,
        *(mode[cells.contexts] for mode in combinations.T),
    ]


def _get_value_name(schema: Schema) -> str:
    return schema.unused_name(schema.value_name or "value")


def to_frame(
    cells: Cells, schema: Schema, labels: dict[str, pd.Index], combinations: np.ndarray
) -> pd.DataFrame:
    """Convert one block to a DataFrame with a row per cell and labels instead of codes."""
    codes = _get_coordinates(cells, combinations)
    codes[0] += cells.start
    columns = {
        dim: labels[dim].array.take(mode_codes) for dim, mode_codes in zip(schema.dims, codes)
    }
    columns[_get_value_name(schema)] = cells.values
    if schema.time and cells.times is not None:
        times = pd.DatetimeIndex(cells.times.view("M8[s]"), tz="UTC")
        columns[schema.time] = times.tz_convert(schema.timezone)
    return pd.DataFrame(columns)


def to_dataframe(
    partitions: list[Delayed], schema: Schema, labels: dict[str, pd.Index], combinations: np.ndarray
) -> "dd.DataFrame":
    """Build a Dask DataFrame that applies ``to_frame`` to each partition."""
    import dask.dataframe as dd

    metadata = (schema, labels, combinations)
    codes, times = np.empty(0, np.int32), np.empty(0, np.int64)
    empty_cells = Cells(
        0, np.zeros(1, np.int64), codes, codes, np.empty(0, np.float32), None, times
    )
    nodes = [delayed(value, traverse=False) for value in metadata]
    frames = [delayed(to_frame)(block, *nodes) for block in partitions]
    return dd.from_delayed(frames, meta=to_frame(empty_cells, *metadata), verify_meta=False)


def to_coo(
    cells: Cells, combinations: np.ndarray, shape: tuple[int, ...], implicit: bool
) -> "sparse.COO":
    """Convert one block to a sorted COO array with a row for each of its users."""
    import sparse

    coordinates = np.array(_get_coordinates(cells, combinations), np.int64)
    # The combinations are already sorted, and a linear index could overflow.
    order = np.argsort(coordinates[0] << 32 | coordinates[1], kind="stable")
    return sparse.COO(
        coordinates[:, order],
        cells.values[order],
        (cells.n_users, *shape[1:]),
        has_duplicates=False,
        sorted=True,
        fill_value=np.float32(0 if implicit else np.nan),
    )


def check_linear_index(shape: tuple[int, ...]) -> None:
    """Raise ``InputError`` if a linear index into ``shape`` would overflow int64."""
    if math.prod(shape) >= 2**63:
        raise InputError(
            f"`sparse` cannot index the {math.prod(shape):.3g} possible cells of this "
            "tensor. Use to_dataframe(), or flatten() some modes first."
        )


def to_scipy(cells: Cells, shape: tuple[int, ...]) -> "scipy.sparse.csr_array":
    """Copy the cells of a tensor without context modes into a CSR matrix."""
    import scipy.sparse

    # Compiled libraries expect 32-bit indices, and SciPy widens both arrays if one is 64-bit.
    indptr = cells.indptr.astype(np.int32 if len(cells.items) < 2**31 else np.int64)
    return scipy.sparse.csr_array((cells.values, cells.items, indptr), shape, copy=True)


def to_xarray(
    partitions: list[Delayed],
    bounds: np.ndarray,
    schema: Schema,
    labels: dict[str, pd.Index],
    combinations: np.ndarray,
) -> "xr.DataArray":
    """Build a labeled Dask array that applies ``to_coo`` to each partition."""
    import dask.array as da
    import sparse
    import xarray as xr

    shape = tuple(len(labels[dim]) for dim in schema.dims)
    fill_value = np.float32(0 if schema.implicit else np.nan)
    meta = sparse.full((0,) * len(schema.dims), fill_value, np.float32)
    combinations_node = delayed(combinations)
    chunks = [
        da.from_delayed(
            delayed(to_coo)(block, combinations_node, shape, schema.implicit),
            (int(user_count), *shape[1:]),
            meta=meta,
        )
        for block, user_count in zip(partitions, np.diff(bounds))
    ]
    name = _get_value_name(schema)
    return xr.DataArray(da.concatenate(chunks), labels, schema.dims, name)
