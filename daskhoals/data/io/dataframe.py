"""Tensors from tables: pandas, Dask, polars and Arrow."""

import math
import sys
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from dask import delayed

from daskhoals.data.encoded_batch import EncodedBatch
from daskhoals.data.ids import BINARY_TYPES, TEXT, convert_losslessly, normalize_id
from daskhoals.data.io.column_checks import build_checked_tensor
from daskhoals.data.io.nested import (
    LIST_CLASSES,
    Field,
    find_fields,
    list_arrow_fields,
    list_object_fields,
    select_arrow_field,
    select_object_field,
)
from daskhoals.data.io.parameter_docs import document_reader
from daskhoals.data.io.parsing import BATCH_ROWS, parse_batch
from daskhoals.data.schema import ColumnKeys, Schema, has_column, make_schema
from daskhoals.data.tensor import Tensor
from daskhoals.errors import InputError
from daskhoals.execution.executor import Executor
from daskhoals.execution.factory import create_executor
from daskhoals.execution.local_executor import LocalExecutor
from daskhoals.execution.scheduler import get_local_thread_count

# For fewer rows, the overhead of a thread outweighs the work in a batch.
MIN_BATCH_ROWS = 100_000
# The text of a Python list, NumPy array or dict, and the rows that are tested for it.
STRINGIFIED_PATTERN = r"(?s)\[(['{\[\d\s-].*)?\]|\{('.*)?\}"
STRINGIFIED_SAMPLE_ROWS = 100


@document_reader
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

    A dotted name such as ``"items.sku"`` selects a nested field, and a list gives one event for
    each element.

    Parameters
    ----------
    frame : DataFrame or pyarrow.Table
        A pandas, Dask, polars or Arrow table.
    $user $item $context $value $rating $time $wide $timezone $time_format $npartitions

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
    return read_frame(frame, schema, column_indices, npartitions, is_whole_log=True)


def get_column_names(frame: Any) -> list:
    """Return the names of a table's columns, followed by the dotted names of its nested fields."""
    names = _get_top_level_names(frame)
    if isinstance(frame, pd.DataFrame) or _is_dask(frame):
        dtypes = frame.dtypes.tolist()
        types = [getattr(dtype, "pyarrow_dtype", pa.null()) for dtype in dtypes]
        for index in (index for index, dtype in enumerate(dtypes) if dtype == np.dtype(object)):
            column = frame.iloc[:, index]
            if _is_nested(column := column.partitions[0].compute() if _is_dask(frame) else column):
                names += dict.fromkeys(list_object_fields(names[index], column))
    elif hasattr(frame, "collect_schema"):
        types = [
            frame.lazy().select(name).clear().collect().to_arrow().schema.types[0]
            if dtype.is_nested()
            else pa.null()
            for name, dtype in frame.collect_schema().items()
        ]
    else:
        types = frame.schema.types
    return names + [field for pair in zip(names, types) for field in list_arrow_fields(*pair)]


def _is_nested(column: pd.Series) -> bool:
    """Return whether a pandas column holds any Python list or dict."""
    return (
        column.dtype == object
        and pd.api.types.infer_dtype(column).startswith("mixed")
        and any(isinstance(value, (dict, *LIST_CLASSES)) for value in column)
    )


def _get_top_level_names(frame: Any) -> list:
    """Return the column names of a supported table, or raise ``InputError`` for another type."""
    if hasattr(frame, "collect_schema"):
        return frame.collect_schema().names()
    if isinstance(frame, pa.Table | pa.RecordBatch):
        return frame.schema.names
    if isinstance(frame, pd.DataFrame) or _is_dask(frame):
        return list(frame.columns)
    raise InputError(
        f"Expected a pandas, Dask, polars or Arrow table of events, not {type(frame).__name__}. "
        "For files use read_csv, read_json or read_parquet; for arrays, from_sparse or from_xarray."
    )


def _is_dask(frame: Any) -> bool:
    dd = sys.modules.get("dask.dataframe")
    return dd is not None and isinstance(frame, dd.DataFrame)


def read_frame(
    frame: Any,
    schema: Schema,
    column_indices: dict[str, int],
    npartitions: int | None,
    is_whole_log: bool = False,
) -> Tensor:
    """Build a tensor from a table. ``column_indices`` has the columns that were given by index."""
    fields = find_fields(schema.columns, column_indices, _get_top_level_names(frame), "The table")
    source_names = list(dict.fromkeys(field.column for field in fields.values()))

    def read_batches(executor: Executor, schema: Schema) -> list:
        if not _is_dask(frame):
            return _read_local(frame, source_names, fields, schema)
        task, options = delayed(read_partition), delayed((fields, schema), traverse=False)
        partitions = frame[source_names].to_delayed()
        return executor.persist_delayed(
            [task(rows, i, options) for i, rows in enumerate(partitions)]
        )

    # The rows of a table in memory are in this process already, and their cells are smaller.
    executor = create_executor() if _is_dask(frame) else LocalExecutor()
    return build_checked_tensor(
        read_batches, schema, npartitions, executor, is_whole_log=is_whole_log
    )


def read_partition(frame: pd.DataFrame, partition_index: int, options: tuple) -> list[EncodedBatch]:
    """Encode one partition of a Dask DataFrame. ``options`` is (fields, schema)."""
    fields, schema = options
    for field in fields.values():
        _check_not_stringified(frame[field.column])
    columns = _convert_fields(frame, fields, schema)
    return [
        parse_batch(
            columns, schema, lambda row: f"row {frame.index[row]} of partition {partition_index}"
        )
    ]


def _check_not_stringified(column: pd.Series) -> None:
    """Raise ``InputError`` if Dask has converted a column of lists or dicts to their text."""
    if isinstance(column.dtype, pd.StringDtype):
        sample = column.iloc[:STRINGIFIED_SAMPLE_ROWS].dropna()
        if len(sample) and sample.str.fullmatch(STRINGIFIED_PATTERN).all():
            raise InputError(
                f"Column {column.name!r} holds the text {sample.iloc[0][:200]!r}, to which Dask "
                "converts lists and dicts. Create the DataFrame under "
                "dask.config.set({'dataframe.convert-string': False}), or use dh.read_parquet."
            )


def _convert_fields(
    table: Any, fields: dict[str, Field], schema: Schema
) -> dict[str, pa.Array | pa.ChunkedArray]:
    """Convert the ``fields`` of a pandas, polars or Arrow table to Arrow."""

    def convert_objects(name: str, values: list) -> pa.Array:
        return to_arrow(pd.Series(values, dtype=object), name, schema)

    columns = {}
    for name, (source_name, path) in fields.items():
        column = table[source_name]
        if isinstance(column, pd.Series):
            if _is_nested(column):
                convert = partial(convert_objects, name)
                columns[name] = select_object_field(column.tolist(), path, name, convert)
                continue
            column = to_arrow(column, name, schema)
        elif hasattr(column, "to_arrow"):
            column = _convert_polars_column(column, name, schema)
        is_empty = path and column.null_count == len(column) and not column.type.num_fields
        columns[name] = column if is_empty else select_arrow_field(column, path, name)
    return columns


def _read_local(frame: Any, source_names: list, fields: dict[str, Field], schema: Schema) -> list:
    """Encode an in-memory table in parallel batches and return a batch group for each."""
    if not isinstance(frame, pd.DataFrame):
        frame = frame.select(source_names)
        frame = frame.collect() if hasattr(frame, "collect") else frame
    index = frame.index if isinstance(frame, pd.DataFrame) else range(len(frame))
    for name, (source_name, path) in fields.items():
        if path and isinstance(frame, pd.DataFrame) and _is_nested(frame[source_name]):
            _check_field_occurs(frame[source_name], name)
    columns = _convert_fields(frame, fields, schema)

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


def _check_field_occurs(column: pd.Series, name: str) -> None:
    """Raise ``InputError`` unless a row of a nested column has the field with the dotted `name`."""
    if not any(has_column([field], name) for field in list_object_fields(column.name, column)):
        names = list(dict.fromkeys(list_object_fields(column.name, column)))
        raise InputError(
            f"The table has no field {name!r}; column {column.name!r} has {str(names)[:500]}."
        )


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
        labels = [label.start_time if isinstance(label, pd.Period) else label for label in labels]
        return pa.array([str(label) for label in labels], TEXT, mask=missing_mask)
    legacy = name in schema.legacy_id_modes
    return pa.array([normalize_id(label, legacy) for label in labels], TEXT)
