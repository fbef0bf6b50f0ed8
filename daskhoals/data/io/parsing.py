"""The validation and dictionary encoding of one batch of rows."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daskhoals.data.encoded_batch import EncodedBatch
from daskhoals.data.ids import TEXT, is_text, normalize_ids
from daskhoals.data.io.nested import explode_lists
from daskhoals.data.label_encoding import (
    Column,
    as_integers,
    combine_chunks,
    encode_labels,
    encode_text_file_ids,
)
from daskhoals.data.schema import Schema
from daskhoals.data.timestamps import (
    create_time_error,
    find_time_extremes,
    to_seconds,
)
from daskhoals.errors import InputError
from daskhoals.kernels.block_construction import take_array_rows

# The rows per batch: enough to amortize the cost of each call, with temporary arrays of a few
# megabytes.
BATCH_ROWS = 1 << 20
# The largest absolute value, so that the sum of a cell's events fits in float32.
MAX_VALUE = 1e30
MISSING_VALUE_STRINGS = ["", "na", "n/a", "nan", "null"]
# What a text file holds for an ID that was rounded: scientific notation, or a float of 16 digits
# or more (compared with 2**53 afterwards).
ROUNDED_ID_PATTERN = r"^-?(\d([.,]\d+)?[eE]\+\d+|\d{16,}\.0)$"

type RowDescriber = Callable[[int], str]  # Describes a row index of the batch for an error message.


def parse_batch(
    table: Mapping[str, pa.Array | pa.ChunkedArray],
    schema: Schema,
    describe_row: RowDescriber,
    examples: dict[str, str] | None = None,
    na_values: Sequence[str] = (),
    from_text_file: bool = False,
) -> EncodedBatch:
    """Validate and encode the schema's columns, dropping rows without a user, item or value."""
    columns = {name: combine_chunks(column) for name, column in table.items()}
    columns, describe_row = explode_lists(columns, describe_row)
    if na_values:
        columns = {name: replace_missing(column, na_values) for name, column in columns.items()}
    examples = dict(examples or {})
    ids = {
        name: normalize_ids(columns[name], name, describe_row, name in schema.legacy_id_modes)
        for name in schema.id_columns
    }
    value_arrays = [
        read_numbers(name, columns[name], describe_row) for name in schema.value_columns
    ]
    values = value_arrays[0] if value_arrays and not schema.wide else None
    times = (
        read_times(columns[schema.time], schema, describe_row, examples) if schema.time else None
    )
    time_extremes = () if times is None else find_time_extremes(columns[str(schema.time)], times)

    missing_masks = [
        np.asarray(ids[dim].is_null()) for dim in schema.dims[:2] if ids[dim].null_count
    ]
    if values is not None and np.isnan(values).any():
        missing_masks.append(np.isnan(values))
    n_dropped = 0
    if missing_masks:
        drop_mask = np.logical_or.reduce(missing_masks)
        n_dropped = int(drop_mask.sum())
        kept_rows = np.flatnonzero(~drop_mask)
        ids = {name: column.take(kept_rows) for name, column in ids.items()}
        values, times, *value_arrays = take_array_rows([values, times, *value_arrays], kept_rows)

    encode_ids = encode_text_file_ids if from_text_file else encode_labels
    modes = {name: encode_ids(column) for name, column in ids.items()}
    if from_text_file:
        for name in schema.dims[:2]:
            _check_unrounded_ids(name, modes[name].labels, columns[name], describe_row)
    if schema.wide:
        value_matrix = np.column_stack(value_arrays)
        # A count of 0 in a wide table is not an event, but a rating of 0 is an observation.
        rows, levels = np.nonzero(
            np.abs(value_matrix) > 0 if schema.implicit else ~np.isnan(value_matrix)
        )
        modes = {name: Column(codes[rows], labels) for name, (codes, labels) in modes.items()}
        modes[schema.wide] = Column(levels.astype(np.int32), pa.array(schema.wide_columns, TEXT))
        values, (times,) = value_matrix[rows, levels], take_array_rows([times], rows)
    return EncodedBatch(modes, values, times, n_dropped, time_extremes, examples)


def create_empty_batch(schema: Schema) -> EncodedBatch:
    """Return the batch of a file without rows."""
    return parse_batch(dict.fromkeys(schema.columns, pa.array([], TEXT)), schema, str)


def replace_missing(column: pa.Array, markers: Sequence[str]) -> pa.Array:
    """Replace the strings or integers of ``column`` that equal one of ``markers`` by null."""
    if pa.types.is_dictionary(column.type):
        labels = replace_missing(column.dictionary, markers)
        return labels.take(column.indices) if labels.null_count else column
    if is_text(column.type):
        missing = pa.array(markers, column.type)
    elif column.type == pa.int64():
        parsed = [as_integers(pa.array([marker], TEXT)) for marker in markers]
        missing = pa.array([array[0] for array in parsed if array.type != TEXT], pa.int64())
    else:
        return column
    if len(missing) and (is_missing := pc.is_in(column, missing)).true_count:
        return pc.if_else(is_missing, None, column)
    return column


def _check_unrounded_ids(
    name: str, labels: pa.Array, column: pa.Array, describe_row: RowDescriber
) -> None:
    """Reject the distinct `labels` of a text file's `column` if a program has rounded one."""
    if not is_text(labels.type):
        return
    for label in labels.filter(pc.match_substring_regex(labels, ROUNDED_ID_PATTERN)).to_pylist():
        if "+" in label or abs(float(label)) >= 2**53:
            row = describe_row(pc.index(column.cast(TEXT), label).as_py())
            raise InputError(
                f"Column {name!r} holds {label!r} in {row}: the program that wrote the file, such "
                "as Excel, rounded this ID as a float, and rounding merges distinct IDs. Export "
                "the column again as text or as integers."
            )


def read_numbers(name: str, column: pa.Array, describe_row: RowDescriber) -> np.ndarray:
    """Convert a value column to float32, with NaN for missing values."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if is_text(column.type):
        column = _parse_number_strings(name, column, describe_row)
    if pa.types.is_temporal(column.type) or pa.types.is_nested(column.type):
        raise InputError(f"Column {name!r} holds {column.type}. Convert it to numbers.")
    if not pa.types.is_floating(column.type) and (
        column.null_count or not pa.types.is_integer(column.type)
    ):
        column = column.cast(pa.float64(), safe=False)
    with np.errstate(over="ignore"):
        numbers = column.to_numpy(zero_copy_only=False).astype(np.float32)
    if len(numbers) and max(np.fmax.reduce(numbers), -np.fmin.reduce(numbers)) > MAX_VALUE:
        row = int(np.argmax(np.abs(numbers) > MAX_VALUE))
        raise create_number_error(name, column[row].as_py(), describe_row(row))
    return numbers


def _parse_number_strings(name: str, text: pa.Array, describe_row: RowDescriber) -> pa.Array:
    """Parse a string column as float64, or raise ``InputError`` for its first invalid row."""
    with suppress(pa.ArrowInvalid):
        text[:100].cast(pa.float64())  # Fail early: a failing cast still scans every row.
        return text.cast(pa.float64())
    text = pc.utf8_trim_whitespace(text.cast(TEXT))
    text = pc.if_else(pc.is_in(pc.utf8_lower(text), pa.array(MISSING_VALUE_STRINGS)), None, text)
    number_pattern = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
    if (row := pc.index(pc.match_substring_regex(text, number_pattern), False).as_py()) >= 0:
        raise create_number_error(name, text[row].as_py(), describe_row(row))
    return text.cast(pa.float64())


def create_number_error(name: str, value: object, row: str) -> InputError:
    """Create the error for an invalid ``value`` in the column ``name``."""
    return InputError(
        f"Column {name!r} holds {value!r} in {row}, which is not a finite number (up to "
        f"{MAX_VALUE:g}). Write it in plain digits, or empty it to drop the row."
        + (" For decimal commas in a CSV file, pass decimal=','." if "," in str(value) else "")
    )


def read_times(
    column: pa.Array,
    schema: Schema,
    describe_row: RowDescriber,
    examples: dict[str, str] | None = None,
) -> np.ndarray:
    """Convert the time column to Unix seconds, or raise ``InputError`` for an invalid row.

    See ``to_seconds`` for ``examples``.
    """
    seconds, invalid_rows = to_seconds(column, schema.timezone, schema.time_format, examples)
    if len(invalid_rows):
        value, row = column[invalid_rows[0]].as_py(), describe_row(int(invalid_rows[0]))
        raise create_time_error(schema.time, value, row, schema.time_format)
    return seconds
