"""Find the header and the separator of a CSV file."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from daskhoals.data.io.csv_tokenizer import NO_QUOTE, Buffer, Dialect, create_buffer, split_record
from daskhoals.data.schema import Schema, find_columns, has_column
from daskhoals.errors import InputError

SEPARATORS = ("\t", ";", "|", ",")  # In a tie the first wins: commas also occur within values.
MAX_TITLE_LINES = 50  # More lines than this above a header are data, unless skip= says otherwise.
SAMPLE_LINES = 20  # The lines that decide the separator of a file without column names.
LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")
ENCODING_HINT = "Pass the file's codec as encoding=, such as 'cp1252' or 'utf-16'."


class CsvOptions(NamedTuple):
    """The validated options of ``read_csv``."""

    separator: str | None
    has_header: bool
    names: list[str]
    column_indices: dict[str, int]  # The columns that were given by position.
    skip: int
    encoding: str
    quote: str | None
    multiline: bool
    decimal: str | None
    thousands: str | None
    na_values: list[str]


class Header(NamedTuple):
    """The structure of one file."""

    dialect: Dialect
    field_count: int
    columns: dict[str, int]  # The field index of each of the schema's columns.
    names: list[str]  # As a repeated header would spell them; empty if they are unknown.


class Line(NamedTuple):
    """One line, split with one dialect."""

    fields: list[str]
    start: int
    end: int
    dialect: Dialect


def find_header(
    text: bytes, schema: Schema, options: CsvOptions, path: str
) -> tuple[Header, int] | None:
    """Return the header in ``text`` and the position of the data, or None if ``text`` is blank."""
    buffer = create_buffer([text])
    quote = NO_QUOTE if options.quote is None else ord(options.quote)
    dialects = [
        Dialect(np.frombuffer(bytearray(separator.encode()), np.uint8), quote, options.multiline)
        for separator in ([options.separator] if options.separator else SEPARATORS)
    ]
    lines = list(islice(_split_lines(text, buffer, dialects), MAX_TITLE_LINES + 1))
    if not lines:
        return None
    is_positional = options.names or options.column_indices or not options.has_header
    line = _select_first_line(lines) if is_positional else _select_named_line(lines, schema, path)

    names = line.fields if options.has_header else options.names
    present = options.names or names or [f"column{index}" for index in range(len(line.fields))]
    hint = (
        "If those are not its columns, pass sep= (the separator), skip= (the number of lines above "
        f"the header), or header=False with names=. {ENCODING_HINT if _is_binary(line) else ''}"
    ).strip()
    if len(present) != len(line.fields):
        raise InputError(
            f"names= has {len(present)} names, but the first line of {path!r} has "
            f"{len(line.fields)} fields: {str(line.fields)[:500]}. {hint}"
        )
    try:
        columns = find_columns(schema.columns, options.column_indices, present, repr(path))
    except InputError as error:
        raise InputError(f"{error} {hint}") from None
    if any(re.fullmatch(r"[\d.]*", names[columns[dim]]) for dim in schema.dims[:2] if names):
        names = []  # Numeric names cannot be told from IDs.
    header = Header(line.dialect, len(present), columns, names)
    return header, line.end if options.has_header else line.start


def _split_lines(text: bytes, buffer: Buffer, dialects: list[Dialect]) -> Iterator[list[Line]]:
    """Yield each nonblank line, split with each dialect."""
    for match in LINE.finditer(text):
        splits = [(*split_record(buffer, match.start(), dialect), dialect) for dialect in dialects]
        if match[0].removeprefix(b"\xef\xbb\xbf").strip(b" \t\r\n,;|"):
            yield [Line(fields, match.start(), end, dialect) for fields, end, dialect in splits]


def _select_first_line(lines: list[list[Line]]) -> Line:
    """Split the first line with the separator that gives the sample a constant field count."""

    def score_dialect(sample: tuple[Line, ...]) -> tuple[bool, int]:
        count = len(sample[0].fields)
        return count > 1, sum(len(line.fields) == count for line in sample)

    return max(zip(*lines[:SAMPLE_LINES]), key=score_dialect)[0]


def _select_named_line(lines: list[list[Line]], schema: Schema, path: str) -> Line:
    """Return the first line that names the user and item columns, or else the closest match."""

    def score_line(line: Line) -> tuple[int, bool]:
        return sum(has_column(line.fields, dim) for dim in schema.dims[:2]), len(line.fields) > 1

    candidates = [(row, index) for row, splits in enumerate(lines) for index in range(len(splits))]
    row, index = max(candidates, key=lambda pair: score_line(lines[pair[0]][pair[1]]))
    header = lines[row][index]
    if score_line(header)[0] == 2:
        for splits in lines[:row]:
            if sum(map(bool, splits[index].fields)) >= sum(map(bool, header.fields)):
                raise InputError(
                    f"{path!r} has the row {str(splits[index].fields)[:500]} above its header "
                    f"{str(header.fields)[:500]}. If that is no event, pass skip= (the number of "
                    "lines above the header)."
                )
    return header


def _is_binary(line: Line) -> bool:
    return any("\0" in field or "\ufffd" in field for field in line.fields)
