"""Tensors from tables: pandas, Dask, polars and Arrow."""

import math
import sys
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from dask import delayed

from daskhoals.data.encoded_batch import EncodedBatch
from daskhoals.data.ids import BINARY_TYPES, TEXT, convert_losslessly, normalize_id
from daskhoals.data.io.parsing import BATCH_ROWS, parse_batch
from daskhoals.data.schema import ColumnKeys, Schema, find_columns, make_schema
from daskhoals.data.shuffle import build_tensor
from daskhoals.data.tensor import Tensor
from daskhoals.errors import InputError
from daskhoals.execution.executor import Executor
from daskhoals.execution.factory import create_executor
from daskhoals.execution.local_executor import LocalExecutor
from daskhoals.execution.scheduler import get_local_thread_count

# For fewer rows, the overhead of a thread outweighs the work in a batch.
MIN_BATCH_ROWS = 100_000


def from_dataframe(
    frame: Any,
    user: str | int = "user",
    item: str | int = "item",
    context: ColumnKeys = (),
    *,
    value: ColumnKeys | None = None,
    rating: ColumnKeys | None = None,
    time: str | int | None = None,
    wide: str = "action",
    timezone: str = "UTC",
    time_format: str | None = None,
    npartitions: int | None = None,
) -> Tensor:
    """Create a tensor from a table that has one event per row.

    Parameters
    ----------
    frame : DataFrame or pyarrow.Table
        A pandas, Dask, polars or Arrow table.
    user, item : str or int, default "user" and "item"
        The name or index of each ID column. Rows that lack either ID are dropped with a warning.
    context : str, int or list, default ()
        The columns that become context modes. A missing value is the level ``"(missing)"``.
        ``"time.time_of_day"``, ``"time.hour"``, ``"time.weekday"``, ``"time.weekend"``,
        ``"time.month"``, ``"time.season"`` and ``"time.bins(10)"`` derive a mode from the time.
    value : str, int or list, optional
        A column of implicit amounts, which are summed within a cell. By default each row counts
        as 1.
    rating : str, int or list, optional
        A column of explicit ratings, which are averaged within a cell. It excludes `value`.
    time : str or int, optional
        A column of datetimes, ISO 8601 strings or Unix times.
    wide : str, default "action"
        If `value` or `rating` is a list of columns, the name of the mode whose levels they
        become.
    timezone : str, default "UTC"
        The time zone of derived contexts and of times without an offset.
    time_format : str, optional
        A ``strptime`` format, the unit of Unix times ("s", "ms", "us" or "ns"), or "excel".
    npartitions : int, optional
        The number of user ranges. By default it depends on the data size and the thread count.

    Returns
    -------
    Tensor
        The events, aggregated into cells.

    Raises
    ------
    InputError
        If an option is invalid, a column is missing, a value cannot be parsed or no row remains.

    Examples
    --------
    >>> import pandas as pd
    >>> events = pd.DataFrame({"user": [1, 1, 2], "item": ["a", "b", "a"]})
    >>> dh.from_dataframe(events).shape
    (2, 2)
    """
    schema, column_indices = make_schema(
        user, item, context, value, rating, time, wide, timezone, time_format
    )
    return read_frame(frame, schema, column_indices, npartitions)


def get_column_names(frame: Any) -> list:
    """Return the column names of a supported table, or raise ``InputError`` for another type."""
    if hasattr(frame, "collect_schema"):
        return frame.collect_schema().names()
    if isinstance(frame, pa.Table | pa.RecordBatch):
        return frame.schema.names
    if isinstance(frame, pd.DataFrame) or _is_dask(frame):
        return list(frame.columns)
    raise InputError(
        f"Expected a pandas, Dask, polars or Arrow table of events, not {type(frame).__name__}. "
        "For files use read_csv or read_parquet; for arrays, from_sparse or from_xarray."
    )


def _is_dask(frame: Any) -> bool:
    dd = sys.modules.get("dask.dataframe")
    return dd is not None and isinstance(frame, dd.DataFrame)


def read_frame(
    frame: Any, schema: Schema, column_indices: dict[str, int], npartitions: int | None
) -> Tensor:
    """Build a tensor from a table. ``column_indices`` has the columns that were given by index."""
    column_names = get_column_names(frame)
    indices_by_name = find_columns(schema.columns, column_indices, column_names, "The table")
    source_columns = {name: column_names[position] for name, position in indices_by_name.items()}
    if not _is_dask(frame):
        # The rows are in this process already, and their cells are smaller to send.
        return build_tensor(
            lambda _: _read_local(frame, source_columns, schema),
            schema,
            npartitions,
            LocalExecutor(),
        )

    def read_partitions(executor: Executor) -> list:
        partitions = frame[list(source_columns.values())].to_delayed()
        task = delayed(read_partition)
        options = delayed((source_columns, schema), traverse=False)
        return executor.persist_delayed(
            [task(rows, i, options) for i, rows in enumerate(partitions)]
        )

    return build_tensor(read_partitions, schema, npartitions, create_executor())


def read_partition(frame: pd.DataFrame, partition_index: int, options: tuple) -> list[EncodedBatch]:
    """Encode one partition of a Dask DataFrame. ``options`` is (source columns, schema)."""
    source_columns, schema = options
    columns = {
        name: to_arrow(frame[source], name, schema) for name, source in source_columns.items()
    }
    return [
        parse_batch(
            columns, schema, lambda row: f"row {frame.index[row]} of partition {partition_index}"
        )
    ]


def _read_local(frame: Any, source_columns: dict[str, Any], schema: Schema) -> list:
    """Encode an in-memory table in parallel batches and return a batch group for each."""
    index: pd.Index | range
    if isinstance(frame, pd.DataFrame):
        columns = {
            name: to_arrow(frame[source], name, schema) for name, source in source_columns.items()
        }
        index = frame.index
    else:
        table = frame.select(list(source_columns.values()))
        table = table.collect() if hasattr(table, "collect") else table
        index = range(len(table))
        columns = {
            name: _convert_polars_column(column, name, schema)
            if hasattr(column, "to_arrow")
            else column
            for name, column in ((name, table[source]) for name, source in source_columns.items())
        }

    thread_count = get_local_thread_count()
    batch_count = math.ceil(len(index) / BATCH_ROWS / thread_count) * thread_count
    divisions = np.linspace(
        0, len(index), max(min(batch_count, len(index) // MIN_BATCH_ROWS), 1) + 1, dtype=int
    )

    def read_batch(row_range: tuple[int, int]) -> list[EncodedBatch]:
        start, stop = row_range
        batch = {name: column[start:stop] for name, column in columns.items()}
        return [parse_batch(batch, schema, lambda row: f"row {index[start + row]}")]

    return LocalExecutor().map(read_batch, pairwise(divisions))


def _convert_polars_column(column: Any, name: str, schema: Schema) -> pa.Array | pa.ChunkedArray:
    # Polars exports Python objects as their memory addresses, and Arrow has no 128-bit integers.
    if str(column.dtype) in ("Object", "Int128", "UInt128"):
        return to_arrow(pd.Series(column.to_list(), dtype=object), name, schema)
    return column.to_arrow()


def to_arrow(column: pd.Series, name: str, schema: Schema) -> pa.Array | pa.ChunkedArray:
    """Convert a pandas column to Arrow without changing or merging any ID."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iuf":
        return pa.array(column.to_numpy())
    if isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    # Arrow would give every datetime the zone of the first, even those that have none.
    if name in schema.dims and name != schema.time:
        if (converted := convert_losslessly(column)) is not None:
            return converted
    elif name != schema.time or column.dtype != object:
        with suppress(pa.ArrowException, OverflowError, TypeError):
            converted = pa.array(column)
            if not pa.types.is_nested(converted.type) or column.dtype != object:
                return converted
    # Python objects of several types, or of one that Arrow lacks.
    labels, missing_mask = column.tolist(), column.isna().to_numpy()
    if name in (schema.user, schema.item):
        present_labels = [
            label for label, is_missing in zip(labels, missing_mask) if not is_missing
        ]
        other = next(
            (label for label in present_labels if not isinstance(label, (str, *BINARY_TYPES))), None
        )
        text = next((label for label in present_labels if isinstance(label, str)), None)
        if other is not None and text is not None:
            raise InputError(
                f"Column {name!r} mixes ids such as {other!r} with text such as {text!r}. "
                "Give it one type, for instance with astype(str)."
            )
    if name not in schema.dims:
        return pa.array([str(label) for label in labels], TEXT, mask=missing_mask)
    legacy = name in schema.legacy_id_modes
    return pa.array([normalize_id(label, legacy) for label in labels], TEXT)
