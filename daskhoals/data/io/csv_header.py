"""Find the header and the separator of a CSV file."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from daskhoals.data.io.csv_dialect import Dialect
from daskhoals.data.io.files import File
from daskhoals.data.io.text_chunks import LINE, Chunk, count_lines
from daskhoals.data.schema import Schema, find_columns, has_column
from daskhoals.errors import InputError

SEPARATORS = ("\t", ";", "|", ",")  # In a tie the first wins: commas also occur within values.
MAX_TITLE_LINES = 50  # More lines than this above a header are data, unless skip= says otherwise.
SAMPLE_LINES = 20  # The lines that decide the separator of a file without column names.
ENCODING_HINT = "Pass the file's codec as encoding=, such as 'cp1252' or 'utf-16'."


class CsvOptions(NamedTuple):
    """The validated options of ``read_csv``."""

    dialects: list[Dialect]  # One for each candidate separator.
    has_header: bool
    names: list[str]
    column_indices: dict[str, int]  # The columns that were given by position.
    skip: int
    encoding: str
    multiline: bool
    decimal: str | None
    thousands: str | None
    na_values: list[str]


class Header(NamedTuple):
    """The structure of one file."""

    dialect: Dialect
    field_count: int
    columns: dict[str, int]  # The field index of each of the schema's columns.
    names: list[str]  # In lower case, to recognize a repeated header; empty if they are unknown.


class Line(NamedTuple):
    """The record that starts on one line, split with one dialect."""

    fields: list[str]
    start: int
    end: int
    dialect: Dialect


def find_header(
    chunk: Chunk, schema: Schema, options: CsvOptions, file: File
) -> tuple[Header, Chunk] | None:
    """Return the header in `chunk` and the data after it, or None if `chunk` is blank."""
    dialects = options.dialects
    text = dialects[0].substitute_separator(chunk.text)
    lines = list(islice(_split_lines(text, dialects), MAX_TITLE_LINES + 1))
    if not lines:
        return None
    is_positional = options.names or options.column_indices or not options.has_header
    line = _select_first_line(lines) if is_positional else _select_named_line(lines, schema)

    names = line.fields if options.has_header else options.names
    present = options.names or names or [f"column{index}" for index in range(len(line.fields))]
    if len(present) != len(line.fields):
        raise InputError(
            f"names= has {len(present)} names, but the first line of {file!r} has "
            f"{len(line.fields)} fields: {str(line.fields)[:500]}. {_suggest_fix(text)}"
        )
    try:
        columns = find_columns(schema.columns, options.column_indices, present, repr(file))
    except InputError as error:
        raise InputError(f"{error} {_suggest_fix(text)}") from None
    _check_title_lines(lines, line, columns, file)
    if any(re.fullmatch(r"[\d.]*", names[columns[dim]]) for dim in schema.dims[:2] if names):
        names = []  # Numeric names cannot be told from IDs.
    header = Header(line.dialect, len(present), columns, [name.casefold() for name in names])
    start = line.end if options.has_header else line.start
    return header, Chunk(text[start:], chunk.first_line + count_lines(text[:start]))


def _split_lines(text: str, dialects: list[Dialect]) -> Iterator[list[Line]]:
    """Yield each nonblank line, split with each dialect. A malformed record has no fields."""

    def split_line(line: re.Match[str], dialect: Dialect) -> Line:
        record = dialect.record_regex.match(text, line.start())
        fields = dialect.split_fields(record[0]) if record else []
        fields = [field.replace(dialect.delimiter, dialect.separator) for field in fields]
        return Line(fields, line.start(), (record or line).end(), dialect)

    for line in LINE.finditer(text):
        if line[0].strip(" \t\r\n,;|"):
            yield [split_line(line, dialect) for dialect in dialects]


def _select_first_line(lines: list[list[Line]]) -> Line:
    """Split the first line with the separator that gives the sample a constant field count."""

    def score_dialect(sample: tuple[Line, ...]) -> tuple[bool, int]:
        count = len(sample[0].fields)
        return count > 1, sum(len(line.fields) == count for line in sample)

    return max(zip(*lines[:SAMPLE_LINES]), key=score_dialect)[0]


def _select_named_line(lines: list[list[Line]], schema: Schema) -> Line:
    """Return the first line that names the user and item columns, or else the closest match."""

    def score_line(line: Line) -> tuple[int, bool]:
        return sum(has_column(line.fields, dim) for dim in schema.dims[:2]), len(line.fields) > 1

    return max((line for splits in lines for line in splits), key=score_line)


def _check_title_lines(
    lines: list[list[Line]], header: Line, columns: dict[str, int], file: File
) -> None:
    """Raise ``InputError`` if a line above `header` could be a row of data."""
    for fields, start, _, dialect in (line for splits in lines for line in splits):
        if start >= header.start or dialect != header.dialect:
            continue
        value_count = sum(map(bool, fields))
        is_row = len(fields) == len(header.fields) and (
            2 * value_count > len(fields) or all(fields[index] for index in columns.values())
        )
        if is_row or value_count >= sum(map(bool, header.fields)):
            raise InputError(
                f"{file!r} has the row {str(fields)[:500]} above its header "
                f"{str(header.fields)[:500]}. If that is no event, pass skip= (the number of "
                "lines above the header)."
            )


def _suggest_fix(text: str) -> str:
    """Return advice for a file that starts with `text` and lacks the expected columns."""
    if re.match(r'[\s\[]*\{\s*"', text):
        return "The file is JSON, so use dh.read_json."
    if text.startswith("PAR1"):
        return "The file is Parquet, so use dh.read_parquet."
    is_binary = re.search("[\0\udc80-\udcff]", text[:1000])
    return (
        "If those are not its columns, pass sep= (the separator), skip= (the number of lines above "
        f"the header), or header=False with names=. {ENCODING_HINT if is_binary else ''}"
    ).strip()
