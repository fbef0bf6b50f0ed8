"""Tensors from JSON Lines files."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import chain, islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from daskhoals.data.encoded_batch import EncodedBatch
from daskhoals.data.ids import TEXT, normalize_id
from daskhoals.data.io.column_checks import build_checked_tensor, check_missing_markers
from daskhoals.data.io.files import File, Paths, find_files, get_threads_per_file
from daskhoals.data.io.nested import (
    Field,
    find_fields,
    find_key,
    is_list,
    list_object_fields,
    select_arrow_field,
    select_object_field,
)
from daskhoals.data.io.parameter_docs import document_reader
from daskhoals.data.io.parsing import create_empty_batch, parse_batch
from daskhoals.data.io.text_chunks import (
    LINE,
    Chunk,
    check_encoding,
    create_line_error,
    read_chunks,
)
from daskhoals.data.schema import ColumnKeys, Schema, as_list, has_column, make_schema
from daskhoals.data.tensor import Tensor
from daskhoals.errors import InputError
from daskhoals.execution.factory import create_executor
from daskhoals.execution.threads import map_stream

SAMPLE_LINES = 100  # The lines of a chunk from which the types of its fields are inferred.
ARROW_TYPES = {str: TEXT, bool: pa.bool_(), int: pa.int64(), float: pa.float64()}


@document_reader
def read_json(
    path: Paths,
    user: str = "user",
    item: str = "item",
    context: ColumnKeys = (),
    *,
    value: ColumnKeys | None = None,
    rating: ColumnKeys | None = None,
    time: str | None = None,
    wide: str = "action",
    timezone: str = "UTC",
    time_format: str | None = None,
    npartitions: int | None = None,
    storage_options: dict | None = None,
    encoding: str = "utf-8",
    na_values: str | Sequence[str] | None = None,
) -> Tensor:
    """Read a tensor from JSON Lines files, which have one object on each line.

    Columns are given by name. A dotted name such as ``"properties.products.sku"`` selects a nested
    field, and a list gives one event for each element. A field that a line lacks is missing.

    Parameters
    ----------
    $path $user $item $context $value $rating $time $wide $timezone $time_format $npartitions
    $storage_options $encoding $na_values

    Returns
    -------
    Tensor
        The events, aggregated into cells.

    Raises
    ------
    InputError
        If an option is invalid, no line has a field, or a line is malformed.

    Examples
    --------
    >>> from pathlib import Path
    >>> _ = Path("events.jsonl").write_text('{"user": 1, "cart": [{"sku": "a"}, {"sku": "b"}]}')
    >>> dh.read_json("events.jsonl", item="cart.sku").shape
    (1, 2)
    """
    schema, column_indices = make_schema(
        user, item, context, value, rating, time, wide, timezone, time_format
    )
    if column_indices:
        raise InputError(
            f"JSON fields have no order, so pass names, not {list(column_indices.values())}."
        )
    check_encoding(encoding)
    executor = create_executor()
    files = find_files(path, storage_options, executor)
    options = encoding, list(map(str, as_list(na_values))), get_threads_per_file(files, executor)
    tensor = build_checked_tensor(
        lambda executor, schema: executor.map(read_json_file, files, schema, *options),
        schema,
        npartitions,
        executor,
        partial(_check_fields_occur, schema),
    )
    check_missing_markers(tensor, na_values)
    return tensor


def _check_fields_occur(schema: Schema, examples: dict[str, str]) -> None:
    for name in schema.columns:
        if "fields" in examples and f"field:{name}" not in examples:
            raise InputError(
                f"No line has a value for {name!r}; the first lines have {examples['fields']}. "
                "Name yours with user=, item=, context=, value=, rating= and time=."
            )


def read_json_file(
    file: File, schema: Schema, encoding: str, na_values: list[str], thread_count: int
) -> list[EncodedBatch]:
    """Read a file as one batch for each chunk."""
    with closing(read_chunks(file, encoding)) as chunks:
        parse = partial(_parse_chunk, file=file, schema=schema, na_values=na_values)
        return map_stream(parse, chunks, thread_count) or [create_empty_batch(schema)]


def _parse_chunk(chunk: Chunk, file: File, schema: Schema, na_values: list[str]) -> EncodedBatch:
    """Parse a chunk with Arrow, or line by line if a line is malformed or a field changes type."""
    sample = [_parse_line(file, *line) for line in islice(_iterate_lines(chunk), SAMPLE_LINES)]
    if not sample:
        return create_empty_batch(schema)
    sample += _sample_rare_fields(chunk.text, schema.columns)
    try:
        columns = _read_with_arrow(chunk.text, sample, schema)
    except pa.ArrowException, UnicodeEncodeError:
        records = [_parse_line(file, *line) for line in _iterate_lines(chunk)]
        columns = {
            name: select_object_field(
                records, [field.column, *field.path], name, partial(_convert_scalars, name, file)
            )
            for name, field in _find_json_fields(records, schema).items()
        }

    def describe_row(row: int) -> str:
        return f"line {next(islice(_iterate_lines(chunk), row, None))[0]} of {file!r}"

    names = [name[1:] for name in dict.fromkeys(list_object_fields("", sample))]
    examples = {f"field:{name}": "" for name, column in columns.items() if _has_value(column)}
    examples["fields"] = str(names)[:1000]
    return parse_batch(columns, schema, describe_row, examples, na_values)


def _iterate_lines(chunk: Chunk) -> Iterator[tuple[int, str]]:
    """Yield the number and the text of each nonblank line."""
    for number, line in enumerate(LINE.finditer(chunk.text), chunk.first_line):
        if text := line[0].strip(" \t\r\n\ufeff"):
            yield number, text


def _parse_line(file: File, number: int, text: str) -> dict:
    try:
        if isinstance(record := json.loads(text), dict):
            return record
        reason = f"it is a {type(record).__name__}"
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", str(error))
    raise create_line_error(
        file,
        number,
        text,
        f"is not a JSON object ({reason}). Write one object on each line, as "
        "to_json(orient='records', lines=True) does, and check encoding=.",
    )


def _sample_rare_fields(text: str, names: list[str]) -> Iterator[dict]:
    """Yield, for each of `names`, the first record in which its last key has a value."""
    for name in names:
        pattern = rf'"(?i:{re.escape(name.rpartition(".")[2])})"\s*+:\s*+(?!null|\[\])'
        if match := re.search(pattern, text):
            line = text[text.rfind("\n", 0, match.start()) + 1 : text.find("\n", match.end())]
            with suppress(ValueError, RecursionError):
                if isinstance(record := json.loads(line), dict):
                    yield record


def _find_json_fields(records: list[dict], schema: Schema) -> dict[str, Field]:
    """Resolve the schema's columns, including those that none of `records` has."""
    keys = list(dict.fromkeys(chain.from_iterable(records)))
    roots = {name.partition(".")[0] for name in schema.columns}
    keys += [root for root in roots if not has_column(keys, root)]
    return find_fields(schema.columns, {}, keys, "The file")


def _read_with_arrow(text: str, sample: list[dict], schema: Schema) -> dict[str, pa.Array]:
    """Read only the schema's fields. Arrow's own inference fails on any field with two types."""
    fields = _find_json_fields(sample, schema)
    record_type = _infer_type(sample, [(field.column, *field.path) for field in fields.values()])
    data = text.encode()
    table = pyarrow.json.read_json(
        pa.BufferReader(data),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(data)),
        pyarrow.json.ParseOptions(pa.schema(record_type), unexpected_field_behavior="ignore"),
    )
    return {
        name: select_arrow_field(table[field.column], field.path, name)
        for name, field in fields.items()
    }


def _infer_type(values: list, paths: list[tuple[str, ...]]) -> pa.DataType:
    """Return the Arrow type of `values`, with only the nested fields on `paths`."""
    values = [value for value in values if value is not None]
    if lists := [value for value in values if isinstance(value, list)]:
        return pa.list_(_infer_type(list(chain.from_iterable(lists)), paths))
    if (records := [value for value in values if isinstance(value, dict)]) and all(paths):
        keys = dict.fromkeys(chain.from_iterable(records))
        child_paths: dict[str, list] = {}
        for path in paths:
            child_paths.setdefault(find_key(keys, path[0]), []).append(path[1:])
        return pa.struct(
            (key, _infer_type([record.get(key) for record in records], children))
            for key, children in child_paths.items()
        )
    classes = set() if any(paths) else set(map(type, values))
    return next(
        (ARROW_TYPES[kind] for kind in (str, float, int, bool) if kind in classes), pa.null()
    )


def _convert_scalars(name: str, file: File, values: list) -> pa.Array:
    """Convert JSON scalars to Arrow, as text if they have several types or exceed int64."""
    try:
        if len(set(map(type, values)) - {type(None)}) <= 1:
            with suppress(OverflowError):
                return pa.array(values)
        return pa.array(list(map(normalize_id, values)), TEXT)
    except UnicodeEncodeError as error:
        raise InputError(
            f"Column {name!r} of {file!r} holds {error.object[:200]!r}, which is not valid text. "
            "Pass the file's codec as encoding=, such as 'cp1252' or 'utf-16'."
        ) from None


def _has_value(column: pa.Array | pa.ChunkedArray) -> bool:
    if is_list(column.type):
        return _has_value(pc.list_flatten(column))
    return column.null_count < len(column)
