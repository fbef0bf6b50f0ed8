"""Nested fields, which dotted names select, and lists, which hold one event per element."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daskhoals.data.label_encoding import combine_chunks
from daskhoals.data.schema import find_columns, has_column
from daskhoals.errors import InputError

LIST_CLASSES = (list, np.ndarray, set, frozenset)  # A tuple is one composite ID.


class Field(NamedTuple):
    """A column of the source, and the keys that lead from it to a nested field."""

    column: Any
    path: tuple[str, ...] = ()


def find_fields(
    names: Sequence[str], column_indices: dict[str, int], columns: Sequence, source: str
) -> dict[str, Field]:
    """Resolve `names` as ``find_columns`` does. A dotted name can also start with a column."""
    fields = {}
    for name in names:
        if "." in name and not has_column(columns, name):
            keys = name.split(".")
            for depth in range(1, len(keys)):
                if has_column(columns, prefix := ".".join(keys[:depth])):
                    index = find_columns([prefix], {}, columns, source)[prefix]
                    fields[name] = Field(columns[index], tuple(keys[depth:]))
    flat_names = [name for name in names if name not in fields]
    indices = find_columns(flat_names, column_indices, columns, source)
    return {name: fields.get(name) or Field(columns[indices[name]]) for name in names}


def is_list(arrow_type: pa.DataType) -> bool:
    return (
        pa.types.is_nested(arrow_type)
        and hasattr(arrow_type, "value_type")
        and not pa.types.is_map(arrow_type)
    )


def list_arrow_fields(name: str, arrow_type: pa.DataType) -> Iterator[str]:
    """Yield the dotted names of the fields in a column of the type `arrow_type`."""
    if is_list(arrow_type):
        yield from list_arrow_fields(name, arrow_type.value_type)
    elif pa.types.is_struct(arrow_type):
        for field in arrow_type:
            yield f"{name}.{field.name}"
            yield from list_arrow_fields(f"{name}.{field.name}", field.type)


def list_object_fields(name: str, values: Iterable) -> Iterator[str]:
    """Yield the dotted names of the fields in a column of Python dicts or lists, with repeats."""
    for value in values:
        if isinstance(value, LIST_CLASSES):
            yield from list_object_fields(name, value)
        elif isinstance(value, dict):
            for key, child in value.items():
                yield f"{name}.{key}"
                yield from list_object_fields(f"{name}.{key}", [child])


def select_arrow_field(
    column: pa.Array | pa.ChunkedArray, path: Sequence[str], name: str
) -> pa.Array | pa.ChunkedArray:
    """Follow `path` through structs, maps and lists. `name` is the field's name in errors."""
    if not path or pa.types.is_null(column.type):
        return column
    column = combine_chunks(column)
    if is_list(column.type):
        elements = select_arrow_field(column.flatten(), path, name)
        return _create_lists(_get_lengths(column), elements)
    if pa.types.is_map(column.type):
        child = pc.map_lookup(column, pa.scalar(path[0], column.type.key_type), "first")
    elif pa.types.is_struct(column.type):
        keys = column.type.names
        child = pc.struct_field(
            column, find_columns(path[:1], {}, keys, f"The parent of {name!r}")[path[0]]
        )
    else:
        raise _create_field_error(name, path[0], column.type)
    return select_arrow_field(child, path[1:], name)


def select_object_field(
    values: list, path: Sequence[str], name: str, convert: Callable[[list], pa.Array]
) -> pa.Array | pa.ChunkedArray:
    """Follow `path` through Python dicts and lists, and `convert` the scalars at its end."""
    if any(isinstance(value, LIST_CLASSES) for value in values):
        lists = [value if isinstance(value, LIST_CLASSES) else [value] for value in values]
        elements = select_object_field(list(chain.from_iterable(lists)), path, name, convert)
        return _create_lists(np.fromiter(map(len, lists), np.int64), elements)
    if not path:
        if record := next((value for value in values if isinstance(value, dict)), None):
            raise create_record_error(name, list(record))
        return convert([None if isinstance(value, dict) else value for value in values])
    children = [
        value.get(find_key(value, path[0])) if isinstance(value, dict) else None for value in values
    ]
    return select_object_field(children, path[1:], name, convert)


def find_key(keys: Iterable, name: str) -> Any:
    """Return the key that equals `name`, ignoring case if none does exactly; or else `name`."""
    return name if name in keys else next((key for key in keys if has_column([key], name)), name)


def _create_field_error(name: str, key: str, arrow_type: pa.DataType) -> InputError:
    return InputError(
        f"Cannot select {name!r}: its parent holds {arrow_type}, which has no field {key!r}. "
        "Name a column, or a field of a column of records."
    )


def create_record_error(name: str, keys: list) -> InputError:
    """Create the error for a column that holds records with the fields `keys`."""
    return InputError(
        f"Column {name!r} holds records with the fields {str(keys)[:500]}. Select one with a "
        f"dotted name, such as '{name}.{keys[0]}'."
    )


def _get_lengths(lists: pa.Array) -> np.ndarray:
    return pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)


def _create_lists(lengths: np.ndarray, elements: pa.Array | pa.ChunkedArray) -> pa.Array:
    return pa.LargeListArray.from_arrays(np.r_[0, lengths.cumsum()], combine_chunks(elements))


def explode_lists(
    columns: dict[str, pa.Array], describe_row: Callable[[int], str]
) -> tuple[dict[str, pa.Array], Callable[[int], str]]:
    """Give each list element a row, and return the columns and a describer of their rows.

    The lists of one row are paired by index. An empty list is a missing value.
    """
    lengths = {
        name: _get_lengths(column) for name, column in columns.items() if is_list(column.type)
    }
    if not lengths:
        for name, column in columns.items():
            if pa.types.is_struct(column.type) and column.type.names:
                raise create_record_error(name, column.type.names)
        return columns, describe_row
    counts = np.maximum.reduce(list(lengths.values())).clip(1)
    rows = np.repeat(np.arange(len(counts)), counts)
    element_indices = np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
    exploded = {}
    for name, column in columns.items():
        if (length := lengths.get(name)) is None:
            exploded[name] = _take_rows(column, rows)
            continue
        if len(mismatches := np.flatnonzero((length > 0) & (length != counts))):
            row = int(mismatches[0])
            found = {other: int(other_length[row]) for other, other_length in lengths.items()}
            raise InputError(
                f"The lists in {describe_row(row)} have different lengths, {found}, so their "
                "elements cannot be paired. Select fields of one list."
            )
        indices = (length.cumsum() - length)[rows] + element_indices
        exploded[name] = _take_rows(column.flatten(), pa.array(indices, mask=length[rows] == 0))
    return explode_lists(exploded, lambda row: describe_row(int(rows[row])))


def _take_rows(column: pa.Array, rows: np.ndarray | pa.Array) -> pa.Array:
    """Take `rows` of a column, also of the view types that Arrow's ``take`` lacks."""
    types = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    return (column.cast(types[column.type]) if column.type in types else column).take(rows)
