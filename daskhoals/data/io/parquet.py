"""Tensors from Parquet files."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import BinaryIO, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from daskhoals.data.encoded_batch import EncodedBatch
from daskhoals.data.io.column_checks import build_checked_tensor
from daskhoals.data.io.files import File, Paths, find_files
from daskhoals.data.io.nested import Field, find_fields, select_arrow_field
from daskhoals.data.io.parameter_docs import document_reader
from daskhoals.data.io.parquet_filters import (
    Filters,
    apply_filter,
    convert_partition,
    create_expression,
    get_partition_values,
    may_match_partition,
    select_row_groups,
)
from daskhoals.data.io.parsing import BATCH_ROWS, parse_batch
from daskhoals.data.schema import ColumnKeys, Schema, make_schema
from daskhoals.data.shuffle import MAX_PARTITION_EVENTS
from daskhoals.data.tensor import Tensor
from daskhoals.errors import InputError
from daskhoals.execution.factory import create_executor
from daskhoals.execution.scheduler import get_thread_count
from daskhoals.urls import redact_errors, redact_url

# Small row groups are read together up to this size, to amortize opening the file and encoding.
SPAN_ROWS = BATCH_ROWS // 4

# This conversion registers pandas' period type, without which Arrow reads periods as integers.
pa.array(pd.array([], "period[D]"))


class Span(NamedTuple):
    """Adjacent row groups of one file."""

    file: File
    fields: dict[str, Field]  # The source of each of the schema's columns.
    row_groups: list[int]
    first_row: int
    row_count: int
    partition: dict[str, pa.Scalar]  # The columns that only the file's path supplies.
    expression: pc.Expression | None
    filter_values: dict[str, pa.Scalar]  # The partition, in the types that the filter needs.


@document_reader
def read_parquet(
    path: Paths,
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
    storage_options: dict | None = None,
    filters: Filters | None = None,
) -> Tensor:
    """Read a tensor from Parquet files.

    Hive partition directories such as ``action=buy/`` supply columns that the files lack. A
    dotted name such as ``"items.sku"`` selects a nested field, and a list gives one event for
    each element.

    Parameters
    ----------
    $path $user $item $context $value $rating $time $wide $timezone $time_format $npartitions
    $storage_options
    filters : list of tuples, list of lists of tuples, or pyarrow.compute.Expression, optional
        The rows to read, in pyarrow's form: ``[("action", "=", "buy"), ("year", ">=", 2024)]``.
        Partitions and row groups that cannot match are skipped.

    Returns
    -------
    Tensor
        The events, aggregated into cells.

    Raises
    ------
    InputError
        If no file matches, a file is corrupt, or an option, column or value is invalid.

    Examples
    --------
    >>> import pandas as pd
    >>> events = pd.DataFrame({"user": [1, 1, 2], "item": ["a", "b", "a"]})
    >>> events.to_parquet("events.parquet")
    >>> dh.read_parquet("events.parquet", filters=[("user", "=", 1)]).shape
    (1, 2)
    """
    schema, column_indices = make_schema(
        user, item, context, value, rating, time, wide, timezone, time_format
    )
    executor = create_executor()
    files = find_files(path, storage_options, executor)
    expression = create_expression(filters)
    partitions = get_partition_values([redact_url(file.path) for file in files])
    sources = [
        (file, partition)
        for file, partition in zip(files, partitions)
        if may_match_partition(filters, _select_keys_below_root(file, partition))
    ]
    if not sources:
        raise InputError(f"No partition matches filters={filters!r}. Check their values.")
    by_file = executor.gather(
        executor.map(list_row_groups, sources, schema, column_indices, expression)
    )
    tasks = _group_spans([span for spans in by_file for span in spans])
    return build_checked_tensor(
        lambda executor, schema: executor.map(read_row_groups, tasks, schema),
        schema,
        npartitions,
        executor,
    )


def _select_keys_below_root(file: File, partition: dict[str, pa.Scalar]) -> dict[str, pa.Scalar]:
    """Omit the directories above the requested path, which say nothing about a file's columns."""
    [keys] = get_partition_values([file.path.removeprefix(file.root)])
    return {key: value for key, value in partition.items() if key in keys}


def _group_spans(spans: list[Span]) -> list[list[Span]]:
    """Group spans into a few tasks per thread.

    The number of shuffle messages is the number of tasks times the number of partitions.
    """
    balanced_row_count = sum(span.row_count for span in spans) // (4 * get_thread_count())
    target_row_count = min(max(balanced_row_count, SPAN_ROWS), MAX_PARTITION_EVENTS)
    tasks: list[list[Span]] = []
    row_count = target_row_count
    for span in spans:
        if row_count >= target_row_count:
            tasks.append([])
            row_count = 0
        tasks[-1].append(span)
        row_count += span.row_count
    return tasks


@contextmanager
def _open_stream(file: File) -> Iterator[pa.NativeFile | BinaryIO]:
    with redact_errors(file.path):
        try:
            with pa.OSFile(file.path) if file.is_local else file.system.open(file.path) as stream:
                yield stream
        except InputError, MemoryError:
            raise
        except Exception as error:  # Each file system raises different exception types.
            raise InputError(
                f"Cannot read {file!r} as Parquet: {error} Check that the file is complete; "
                "for text files use read_csv or read_json."
            ) from None


def list_row_groups(
    source: tuple[File, dict[str, pa.Scalar]],
    schema: Schema,
    column_indices: dict[str, int],
    expression: pc.Expression | None,
) -> list[Span]:
    """Return the spans of a file that may match ``expression``; at least one, if only empty."""
    file, partition = source
    with _open_stream(file) as stream:
        parquet = pq.ParquetFile(stream)
        column_names, metadata = parquet.schema_arrow.names, parquet.metadata
        partition = {name: value for name, value in partition.items() if name not in column_names}
        selected = set(range(metadata.num_row_groups))
        filter_values = {}
        if expression is not None:
            filter_values = convert_partition(partition, expression, list(parquet.schema_arrow))
            selected = select_row_groups(stream, expression, filter_values)
    column_names += list(partition)
    fields = find_fields(schema.columns, column_indices, column_names, repr(file))
    spans: list[Span] = []
    empty, first_row = Span(file, fields, [], 0, 0, partition, expression, filter_values), 0
    for group in range(metadata.num_row_groups):
        row_count = metadata.row_group(group).num_rows
        if group in selected:
            if not spans or group - 1 not in selected or spans[-1].row_count >= SPAN_ROWS:
                spans.append(empty._replace(first_row=first_row))
            last = spans[-1]
            spans[-1] = last._replace(
                row_groups=[*last.row_groups, group], row_count=last.row_count + row_count
            )
        first_row += row_count
    return spans or [empty]


def read_row_groups(spans: list[Span], schema: Schema) -> list[EncodedBatch]:
    """Read and encode the spans of one task."""
    return [batch for span in spans for batch in _read_span(span, schema)]


def _read_span(span: Span, schema: Schema) -> Iterator[EncodedBatch]:
    """Yield the encoded batches of the rows in ``span`` that match its filter."""
    first_row = span.first_row
    for table in _read_tables(span, schema):
        rows: range | np.ndarray = range(first_row, first_row + len(table))
        first_row += len(table)
        if span.expression is not None:
            table, indices = apply_filter(table, span.expression)
            rows = rows[0] + indices if len(rows) else rows
        columns = {
            name: pa.repeat(span.partition[source], len(table))
            if source in span.partition and not path
            else select_arrow_field(table[source], path, name)
            for name, (source, path) in span.fields.items()
        }
        yield parse_batch(columns, schema, partial(_describe_row, span.file, rows))


def _describe_row(file: File, rows: range | np.ndarray, index: int) -> str:
    return f"row {rows[index]} of {file!r}"


def _read_tables(span: Span, schema: Schema) -> Iterator[pa.Table]:
    """Yield the columns that the schema or the filter uses, including partition columns."""
    with _open_stream(span.file) as stream:
        metadata = pq.read_metadata(stream)
        stored = metadata.schema.to_arrow_schema().names
        # An expression does not list its fields, so take every name that occurs in its text.
        filter_text = "" if span.expression is None else str(span.expression)
        needed = {
            *(field.column for field in span.fields.values()),
            *(name for name in (*stored, *span.partition) if name in filter_text),
        }
        names = [name for name in stored if name in needed]
        flat_names = {column.path for column in metadata.schema}.intersection(names)
        ids = flat_names.intersection(span.fields[name].column for name in schema.id_columns)
        parquet = pq.ParquetFile(
            stream,
            metadata=metadata,
            # The file's dictionaries avoid decoding each text ID and hashing it again.
            read_dictionary=[name for name in ids if name not in filter_text],
            coerce_int96_timestamp_unit="us",  # Nanoseconds overflow outside 1677 to 2262.
            page_checksum_verification=True,
        )
        int96_names = {column.path for column in metadata.schema if column.physical_type == "INT96"}
        if span.row_count <= 2 * BATCH_ROWS:
            batches = [parquet.read_row_groups(span.row_groups, names, use_threads=False)]
        else:
            batches = parquet.iter_batches(BATCH_ROWS, span.row_groups, names)
        for batch in batches:
            columns = {name: batch[name] for name in names}
            for name in int96_names & needed:  # Spark and Hive write INT96 in UTC, with no zone.
                columns[name] = columns[name].cast(pa.timestamp("us", "UTC"))
            for name in needed & span.partition.keys():
                columns[name] = pa.repeat((span.partition | span.filter_values)[name], len(batch))
            yield pa.table(columns)
