"""The syntax of a CSV file, for what ``pyarrow.csv`` does not check or report.

Arrow accepts malformed quotes, has no line numbers, and takes one-byte separators only.
"""

import re
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

UNIT_SEPARATOR = "\x1f"  # Substituted for a separator of more than one byte.


class Dialect(NamedTuple):
    """A separator, a quote and an escape character. The last two can be empty."""

    separator: str
    quote: str
    escape: str

    @property
    def delimiter(self) -> str:
        """The separator in the result of `substitute_separator`, which other methods take."""
        return self.separator if len(self.separator.encode()) == 1 else UNIT_SEPARATOR

    @property
    def padding(self) -> str:
        """The characters that are removed from both ends of a field."""
        return " \t\ufeff".replace(self.separator, "")

    def substitute_separator(self, text: str) -> str:
        return text.replace(self.separator, self.delimiter)

    def has_simple_quotes(self, text: str) -> bool:
        """Test quickly whether each quoted field is on one line, with no padding or escape."""
        if not self.quote or self.quote not in text:
            return True
        quote, escape, delimiter = map(re.escape, (self.quote, self.escape, self.delimiter))
        quoted = rf"{quote}(?:[^{quote}{escape}\r\n]|{quote}{quote})*{quote}"
        end, padding = rf"{delimiter}\r\n", self.padding
        unquoted = rf"[{padding}]*(?:[^{quote}{padding}{end}][^{end}]*)?"
        pattern = rf"^(?:(?:{quoted}|{unquoted})[{end}])*$"
        return pc.match_substring_regex(pa.scalar(text.encode(errors="replace")), pattern).as_py()

    def compile_record_pattern(self) -> re.Pattern[str]:
        """Return the pattern of a well-formed record with its line break."""
        field = self._get_field_pattern()
        return re.compile(rf"{field}(?:{re.escape(self.delimiter)}{field})*+(?:\r\n?|\n)")

    def split_records(self, text: str) -> tuple[list[str], str]:
        """Return the leading well-formed records of `text`, and the text after them."""
        records = re.findall(rf"{self.compile_record_pattern().pattern}|(?s:.+)", text)
        is_complete = not records or self.compile_record_pattern().fullmatch(records[-1])
        return (records, "") if is_complete else (records[:-1], records[-1])

    def split_fields(self, record: str) -> list[str]:
        """Return the values of one well-formed record."""
        pattern = rf"({self._get_field_pattern()})(?:{re.escape(self.delimiter)}|\r\n?|\n)"
        fields = [field.strip(self.padding) for field in re.findall(pattern, record)]
        if quote := self.quote:
            fields = [
                self.standardize_quotes(field)[1:-1].replace(2 * quote, quote)
                if field.startswith(quote)
                else field
                for field in fields
            ]
        return [field.replace(self.delimiter, self.separator) for field in fields]

    def standardize_quotes(self, text: str) -> str:
        """Rewrite well-formed records as RFC 4180: no padding around quotes, and no escapes.

        Arrow's own ``escape_char`` also applies to unquoted fields, which Spark does not escape.
        """
        if not self.quote:
            return text
        escaped = {self.escape + self.quote: 2 * self.quote, 2 * self.escape: self.escape}
        escaped_pattern = re.compile("|".join(map(re.escape, escaped)))

        def rewrite_field(match: re.Match[str]) -> str:
            if not self.escape:
                return match[1]
            return escaped_pattern.sub(lambda pair: escaped[pair[0]], match[1])

        field_start = rf"(?<![^{re.escape(self.delimiter)}\r\n])"
        padding = f"[{self.padding}]*+"
        return re.sub(
            f"{field_start}{padding}({self._get_quoted_pattern()}){padding}", rewrite_field, text
        )

    def _get_quoted_pattern(self) -> str:
        quote, escape = re.escape(self.quote), re.escape(self.escape)
        escaped = f"|{escape}(?s:.)" if escape else ""
        return f"{quote}(?:[^{quote}{escape}]++|{quote}{quote}{escaped})*+{quote}"

    def _get_field_pattern(self) -> str:
        unquoted, padding = rf"[^{re.escape(self.delimiter)}\r\n]*+", f"[{self.padding}]*+"
        if not self.quote:
            return unquoted
        quoted = self._get_quoted_pattern()
        return f"{padding}(?:{quoted}{padding}|(?!{re.escape(self.quote)}){unquoted})"
