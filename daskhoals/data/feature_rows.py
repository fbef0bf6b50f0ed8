"""Reading a table of attributes from any supported library into IDs and typed Arrow columns."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from daskhoals.data.feature_types import DURATION, TAGS, VECTOR, normalize_name
from daskhoals.data.ids import TEXT, convert_losslessly, is_text, normalize_id, normalize_ids
from daskhoals.data.label_encoding import as_text, combine_chunks, encode_labels, to_index
from daskhoals.data.schema import find_columns, has_column
from daskhoals.errors import InputError

COLLECTION_TYPES = (list, tuple, set, frozenset, np.ndarray)


class FeatureRows(NamedTuple):
    """Distinct, normalized IDs, and one row of attributes for each."""

    ids: pd.Index
    table: pa.Table


def read_feature_rows(table: Any, mode: str, parameter: str, legacy: bool = False) -> FeatureRows:
    """Read `table`, whose IDs are in the column or the index named `mode`.

    `parameter` names the table in error messages. `legacy` is as in ``normalize_ids``.
    """
    names, columns = _list_columns(table, mode, parameter)
    if not has_column(names, mode):
        raise InputError(
            f"{parameter} has no column or index named {mode!r}; its columns are "
            f"{str(names)[:500]}. Give its ID column or its index the name {mode!r}."
        )
    id_index = find_columns([mode], {}, names, parameter)[mode]
    del names[id_index]
    id_column = _convert_column(columns.pop(id_index))
    names_by_key: dict[str, str] = {}
    for name in names:
        if (key := normalize_name(name)) in names_by_key:
            raise InputError(
                f"{parameter} has several columns named {names_by_key[key]!r} or {name!r}, which "
                "is one attribute. Rename or drop one of them."
            )
        names_by_key[key] = name
    ids = normalize_ids(id_column, mode, "row {}".format, legacy)
    if ids.null_count:
        row = pc.index(ids.is_null(), True).as_py()
        raise InputError(f"Row {row} of {parameter} has no {mode!r}. Drop the rows without an ID.")
    codes, labels = encode_labels(ids)
    arrays = dict(zip(names, map(_normalize_column, names, map(_convert_column, columns))))
    if len(labels) == len(ids):
        return FeatureRows(to_index(labels.take(codes), mode), pa.table(arrays))
    index = to_index(labels, mode)
    merged = {
        name: _merge_rows(name, column, codes, index, parameter) for name, column in arrays.items()
    }
    return FeatureRows(index, pa.table(merged))


def _merge_rows(
    name: str, column: pa.Array, codes: np.ndarray, ids: pd.Index, parameter: str
) -> pa.Array:
    """Return the one value that `column` has for each of `ids`. `codes` gives each row's ID."""
    is_list = pa.types.is_nested(column.type)
    has_value = pc.greater(pc.list_value_length(column), 0) if is_list else column.is_valid()
    rows = np.flatnonzero(has_value.fill_null(False).to_numpy(zero_copy_only=False))
    sources = np.full(len(ids), -1)
    sources[codes[rows]] = rows
    merged = column.take(pa.array(sources, mask=sources < 0))
    rows = rows[rows != sources[codes[rows]]]
    values, kept_values = column.take(rows), merged.take(codes[rows])
    if not values.equals(kept_values):
        for row, value, kept in zip(rows, values.to_pylist(), kept_values.to_pylist()):
            if set(value) != set(kept) if column.type == TAGS else value != kept:
                raise InputError(
                    f"{parameter} has several rows for the {ids.name!r} "
                    f"{ids[codes[[row]]].item()!r}, with different values of {name!r}: "
                    f"{value!r:.60} and {kept!r:.60}. Keep one value per ID, collect the values "
                    "in a list, or drop the column."
                )
    return merged


def _list_columns(table: Any, mode: str, parameter: str) -> tuple[list[str], list[Any]]:
    """Return the names and the columns of `table`, including a pandas index of IDs."""
    if hasattr(table, "compute"):
        table = table.compute()
    if hasattr(table, "collect_schema"):
        table = table.lazy().collect()
        return table.columns, table.get_columns()
    if isinstance(table, pa.Table | pa.RecordBatch):
        return table.schema.names, table.columns
    if isinstance(table, pd.Series):
        table = table.to_frame()
    if not isinstance(table, pd.DataFrame):
        raise InputError(
            f"{parameter} takes a pandas, Dask, polars or Arrow table with one row per {mode!r}, "
            f"not a {type(table).__name__}."
        )
    names, columns = list(map(str, table.columns)), [column for _, column in table.items()]
    if not has_column(names, mode):
        # Unnamed integers are more likely the row numbers of a table whose IDs have another name.
        if table.index.names == [None] and table.index.dtype.kind != "i":
            table = table.rename_axis(mode)
        for level, name in enumerate(table.index.names):
            if name is not None:
                names.append(str(name))
                columns.append(pd.Series(table.index.get_level_values(level)))
    return names, columns


def _convert_column(column: Any) -> pa.Array:
    """Convert a pandas, polars or Arrow column to Arrow. Mixed Python objects become strings."""
    if hasattr(column, "to_arrow"):
        # Polars exports Python objects as memory addresses, and Arrow has no 128-bit integers.
        is_exportable = str(column.dtype) not in ("Object", "Int128", "UInt128")
        column = column.to_arrow() if is_exportable else pd.Series(column.to_list(), dtype=object)
    if not isinstance(column, pd.Series):
        return combine_chunks(column)
    if isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    if (converted := convert_losslessly(column)) is not None:
        return combine_chunks(converted)
    values = [None if missing else value for value, missing in zip(column.tolist(), column.isna())]
    if any(isinstance(value, COLLECTION_TYPES) for value in values):
        return _convert_collections(values)
    with suppress(pa.ArrowException, OverflowError, TypeError):
        converted = pa.array(values)
        if converted.type == pa.bool_() or pa.types.is_temporal(converted.type):
            return converted
    return pa.array(list(map(normalize_id, values)), TEXT)


def _convert_collections(values: list) -> pa.Array:
    """Convert Python collections to a list array. A scalar among them is a list of one."""
    lists = [
        value if value is None or isinstance(value, list | np.ndarray)
        else list(value) if isinstance(value, COLLECTION_TYPES)
        else [value]
        for value in values
    ]  # fmt: skip
    with suppress(pa.ArrowException, OverflowError, TypeError):
        return pa.array(lists)
    return pa.array(
        [tags if tags is None else list(map(normalize_id, tags)) for tags in lists], TAGS
    )


def _normalize_column(name: str, column: pa.Array) -> pa.Array:
    """Convert `column` to one of the types of a ``FeatureTable``."""
    kind = column.type
    if pa.types.is_null(kind) or pa.types.is_boolean(kind) or kind == pa.uint64():
        return column
    if pa.types.is_integer(kind):
        return column.cast(pa.int64())
    if pa.types.is_duration(kind):
        return column.cast(DURATION, safe=False)
    if pa.types.is_decimal(kind):  # A direct cast does not always give the nearest float.
        return column.cast(TEXT).cast(pa.float64())
    if pa.types.is_floating(kind):
        numbers = column if kind == pa.float32() else column.cast(pa.float64())
        return pc.if_else(pc.is_nan(numbers), None, numbers)
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return column.cast(pa.timestamp("us", getattr(kind, "tz", None)), safe=False)
    if pa.types.is_dictionary(kind):
        categories = _normalize_column(name, column.dictionary)
        if categories.type == pa.float32():
            categories = categories.cast(TEXT).cast(pa.float64())
        if categories.type != pa.bool_():
            categories = as_text(categories)
        return categories.take(column.indices)
    if not pa.types.is_nested(kind):
        return _normalize_categories(name, column)
    if (
        pa.types.is_map(kind)
        or not hasattr(kind, "value_type")
        or pa.types.is_nested(kind.value_type)
    ):
        raise InputError(
            f"The attribute {name!r} holds {kind}. Give each of its fields a separate column."
        )
    if pa.types.is_floating(kind.value_type):
        return column.cast(VECTOR)
    offsets = np.r_[0, np.cumsum(pc.list_value_length(column).fill_null(0).to_numpy())]
    tags = _normalize_categories(name, column.flatten())
    return pa.LargeListArray.from_arrays(offsets, tags, TAGS, mask=column.is_null())


def _normalize_categories(name: str, column: pa.Array) -> pa.Array:
    """Convert `column` to the canonical strings of its values, with null for an empty string."""
    normalized = normalize_ids(column, name, "row {}".format)
    if pa.types.is_dictionary(normalized.type):
        normalized = normalized.dictionary_decode()
    return normalized.cast(TEXT) if is_text(normalized.type) else as_text(normalized)
