"""Parse the chunks of a CSV file with ``pyarrow.csv``, in parallel."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from daskhoals.data.encoded_batch import EncodedBatch
from daskhoals.data.io.csv_header import ENCODING_HINT, CsvOptions, Header, find_header
from daskhoals.data.io.csv_numbers import normalize_numbers
from daskhoals.data.io.files import File
from daskhoals.data.io.parsing import RowDescriber, create_empty_batch, parse_batch, replace_missing
from daskhoals.data.io.text_chunks import (
    LINE,
    MAX_LINE_LENGTH,
    Chunk,
    count_lines,
    create_line_error,
    read_chunks,
)
from daskhoals.data.label_encoding import (
    TEXT,
    as_integers,
    combine_chunks,
    encode_labels,
)
from daskhoals.data.schema import Schema
from daskhoals.errors import InputError
from daskhoals.execution.threads import map_stream


class Record(NamedTuple):
    """The text of one row, and the number of its first line."""

    text: str
    line: int


def read_csv_file(
    file: File, schema: Schema, options: CsvOptions, thread_count: int
) -> list[EncodedBatch]:
    """Read a file as one batch for each chunk. The batches do not depend on `thread_count`."""
    with closing(read_chunks(file, options.encoding, options.skip)) as chunks:
        headers = (find_header(chunk, schema, options, file) for chunk in chunks)
        if (found := next(filter(None, headers), None)) is None:
            return [create_empty_batch(schema)]  # Spark writes empty files for empty partitions.
        header, first_chunk = found
        parser = ChunkParser(file, schema, options, header)
        standard_chunks = parser.standardize_chunks(chain([first_chunk], chunks))
        return map_stream(parser.parse_chunk, standard_chunks, thread_count)


@dataclass(frozen=True)
class ChunkParser:
    """Convert the chunks of one file to batches."""

    file: File
    schema: Schema
    options: CsvOptions
    header: Header

    def standardize_chunks(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Yield chunks of whole RFC 4180 records, with unchanged line numbers."""
        remainder, line = "", 0
        for text, first_line in chunks:
            first_line -= count_lines(remainder)
            text = remainder + self.header.dialect.substitute_separator(text)
            text, remainder = self._standardize_records(text, first_line)
            line = first_line + count_lines(text) if remainder else 0
            yield Chunk(text, first_line)
            if len(remainder) > MAX_LINE_LENGTH:
                break
        if remainder:
            raise self._create_error(
                Record(remainder, line),
                "has a quote that is not closed at the end of its field. Correct the quotes, or "
                "pass quotechar=None if quotes are ordinary text in this file.",
            )

    def _standardize_records(self, text: str, first_line: int) -> tuple[str, str]:
        """Return the leading well-formed records as RFC 4180, and the text after them."""
        dialect = self.header.dialect
        simple_records = f"(?:{dialect.simple_record_pattern})*"
        if (
            not dialect.quote
            or dialect.quote not in text
            or _has_match(text, f"^{simple_records}$")
        ):
            return text, ""
        pieces = []
        for match in re.finditer(f"({simple_records}+)({dialect.record_regex.pattern})?", text):
            pieces.append(match[1])
            if not (record := match[2]):
                break
            if not self.options.multiline and self._has_row_on_each_line(record):
                raise self._create_error(
                    Record(record, first_line + count_lines(text[: match.start(2)])),
                    "opens a quote that spans lines that look like rows. Pass quotechar=None if "
                    "they are rows, or multiline=True if they are one field.",
                )
            pieces.append(dialect.rewrite_record(record))
        return "".join(pieces), text[match.end() :]

    def _has_row_on_each_line(self, record: str) -> bool:
        """Test whether two stray quotes may have joined several rows into `record`."""
        delimiter, count = self.header.dialect.delimiter, self.header.field_count - 1
        lines = [line for line in LINE.findall(record) if line.strip("\r\n")]
        if len(lines) < 2 or any(line.count(delimiter) != count for line in lines):
            return False
        # A comma before a space is punctuation, unless the first line is written so too.
        is_prose = [line.count(f"{delimiter} ") == count for line in lines]
        return is_prose[0] or not any(is_prose)

    def parse_chunk(self, chunk: Chunk) -> EncodedBatch:
        """Parse a chunk. It is split into records in Python only if a line is not an event."""
        columns = None
        with suppress(pa.ArrowInvalid):
            columns = self._read_columns(chunk.text)
        if columns is None or self._may_have_blank_or_header_row(chunk.text, columns):
            columns = self._read_records(list(self._select_records(chunk)))

        def describe_row(row: int) -> str:
            record = next(islice(self._select_records(chunk), row, None))
            return f"line {record.line} of {self.file!r}"

        if not chunk.text.isascii():
            self._check_encoding(chunk.text, columns, describe_row)
        options, examples = self.options, dict[str, str]()
        for name, column in columns.items():
            columns[name] = replace_missing(column, ["", *options.na_values])
        for name in self.schema.value_columns:
            columns[name] = normalize_numbers(
                name, columns[name], options.decimal, options.thousands, describe_row, examples
            )
        return parse_batch(columns, self.schema, describe_row, examples, from_text_file=True)

    def _read_columns(
        self, text: str, invalid_row_handler: Callable | None = None
    ) -> dict[str, pa.Array]:
        """Parse RFC 4180 records, and return the schema's columns without padding."""
        header, dialect = self.header, self.header.dialect
        data = (text or "\n").encode(errors="backslashreplace")
        keys = [str(index) for index in header.columns.values()]
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=len(data),
                column_names=[str(index) for index in range(header.field_count)],
            ),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.delimiter,
                quote_char=dialect.quote or False,
                newlines_in_values=True,
                invalid_row_handler=invalid_row_handler,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(keys, TEXT), include_columns=keys
            ),
        )
        return {
            name: self._clean_column(name, combine_chunks(column))
            for name, column in zip(header.columns, table.columns)
        }

    def _clean_column(self, name: str, text: pa.Array) -> pa.Array:
        """Return integers, or else trimmed text, which is dictionary-encoded if it is IDs."""
        is_id, dialect = name in self.schema.id_columns, self.header.dialect
        if name != self.schema.time and (integers := as_integers(text)).type != TEXT:
            return integers
        codes, text = encode_labels(text) if is_id else (None, text)
        if dialect.delimiter != dialect.separator:
            text = pc.replace_substring(text, dialect.delimiter, dialect.separator)
        text = pc.utf8_trim(text, " \t\ufeff") if is_id else pc.ascii_trim(text, " \t")
        return pa.DictionaryArray.from_arrays(codes, text, safe=False) if is_id else text

    def _may_have_blank_or_header_row(self, text: str, columns: dict[str, pa.Array]) -> bool:
        """Test whether an ID is a column's name, or a line has only separators."""
        ids, dialect = [columns[dim] for dim in self.schema.dims[:2]], self.header.dialect
        labels = [column.dictionary for column in ids if pa.types.is_dictionary(column.type)]
        names = pa.array([name for name in self.header.names if name and name.isprintable()], TEXT)
        blank_line = (
            rf"(^|[\r\n])[{dialect.padding}{re.escape(dialect.delimiter + dialect.quote)}]+[\r\n]"
        )
        return any(pc.is_in(pc.utf8_lower(distinct), names).true_count for distinct in labels) or (
            sum(pc.index(distinct, "").as_py() >= 0 for distinct in labels) == 2
            and _has_match(text, blank_line)
        )

    def _select_records(self, chunk: Chunk) -> Iterator[Record]:
        """Yield the records of `chunk`, except blank ones and repeats of the header."""
        dialect, line = replace(self.header.dialect, escape=""), chunk.first_line
        blank_characters = f"{dialect.padding}{dialect.delimiter}{dialect.quote}\r\n"
        user_name = self.header.names and self.header.names[self.header.columns[self.schema.user]]
        for text in dialect.record_regex.findall(chunk.text):
            record, line = Record(text, line), line + count_lines(text)
            if not text.strip(blank_characters) or (user_name and user_name in text.casefold()):
                fields = [field.casefold() for field in dialect.split_fields(text)]
                if not any(fields) or fields == self.header.names:
                    continue
                self._check_not_header(record, fields)
            yield record

    def _check_not_header(self, record: Record, fields: list[str]) -> None:
        """Raise ``InputError`` if `record` names the ID columns, and cannot be an event."""
        names = self.header.names
        id_indices = [self.header.columns[dim] for dim in self.schema.dims[:2]]
        if (
            names
            and all(names[index] in fields for index in id_indices)
            and (len(fields) != len(names) or any(fields[index] in names for index in id_indices))
        ):
            raise self._create_error(
                record,
                f"is a header that differs from {names}. Save each export as a separate file, "
                "and pass the list of files.",
            )

    def _read_records(self, records: list[Record]) -> dict[str, pa.Array]:
        """Parse `records`, or raise ``InputError`` for the first with a wrong field count."""
        invalid_rows = []

        def record_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
            invalid_rows.append(row)
            return "error"

        text = "".join(record.text for record in records)
        try:
            return self._read_columns(text, record_invalid_row)
        except pa.ArrowInvalid:
            if not invalid_rows:
                raise
        raise self._create_error(
            records[invalid_rows[0].number - 1],
            f"does not have {self.header.field_count} fields, as the first row has. Correct or "
            "remove the line, and quote any field that contains the separator.",
        )

    def _check_encoding(
        self, text: str, columns: dict[str, pa.Array], describe_row: RowDescriber
    ) -> None:
        """Raise ``InputError`` for an undecodable byte of `text` in one of `columns`."""
        with suppress(UnicodeEncodeError):
            text.encode()
            return
        for name, column in columns.items():
            values = column.cast(TEXT)
            if (row := pc.index(pc.match_substring(values, r"\udc"), True).as_py()) >= 0:
                value = values[row].as_py()[:200].replace(r"\udc", r"\x")
                raise InputError(
                    f"Column {name!r} holds '{value}' in {describe_row(row)}, which is not "
                    f"{self.options.encoding} text. {ENCODING_HINT}"
                )

    def _create_error(self, record: Record, problem: str) -> InputError:
        dialect = self.header.dialect
        text = record.text[:MAX_LINE_LENGTH].replace(dialect.delimiter, dialect.separator)
        if dialect.quote and not dialect.escape and "\\" + dialect.quote in text:
            problem += r" If a backslash escapes quotes, as in Spark's files, pass escapechar='\\'."
        return create_line_error(self.file, record.line, text, problem)


def _has_match(text: str, pattern: str) -> bool:
    """Search with RE2, which is many times faster than ``re`` and releases the GIL."""
    data = pa.scalar(text.encode(errors="replace"), TEXT)
    return pc.match_substring_regex(data, pattern).as_py()
