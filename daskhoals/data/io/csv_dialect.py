"""The syntax of a CSV file, for what ``pyarrow.csv`` does not check or report.

Arrow accepts malformed quotes, has no line numbers, and takes one-byte separators only. Its
``escape_char`` also applies to unquoted fields, which Spark does not escape.
"""

import re
from dataclasses import dataclass
from functools import cached_property

UNIT_SEPARATOR = "\x1f"  # Substituted for a separator of more than one byte.
LINE_BREAK = r"(?:\r\n?|\n)"


@dataclass(frozen=True)
class Dialect:
    """A separator, a quote and an escape character. The last two can be empty."""

    separator: str
    quote: str
    escape: str

    @cached_property
    def delimiter(self) -> str:
        """The separator in the result of `substitute_separator`, to which the patterns apply."""
        return self.separator if len(self.separator.encode()) == 1 else UNIT_SEPARATOR

    @cached_property
    def padding(self) -> str:
        """The characters that are removed from both ends of a field."""
        return " \t\ufeff".replace(self.separator, "")

    @cached_property
    def simple_record_pattern(self) -> str:
        """A one-line record with no escape or padded quote, in the syntax of both RE2 and re."""
        quote, escape, delimiter = map(re.escape, (self.quote, self.escape, self.delimiter))
        text, padding = rf"[^{quote}{escape}\r\n]*", self.padding
        quoted = f"{quote}{text}(?:{quote}{quote}{text})*{quote}"
        unquoted = rf"[{padding}]*(?:[^{quote}{padding}{delimiter}\r\n][^{delimiter}\r\n]*)?"
        field = f"(?:{quoted}|{unquoted})"
        return rf"(?:[^{quote}\r\n]*|{field}(?:{delimiter}{field})*){LINE_BREAK}"

    @cached_property
    def record_regex(self) -> re.Pattern[str]:
        """Any well-formed record, with its line break."""
        field = self._field_pattern
        return re.compile(f"{field}(?:{re.escape(self.delimiter)}{field})*+{LINE_BREAK}")

    @cached_property
    def _field_pattern(self) -> str:
        quote, escape, delimiter = map(re.escape, (self.quote, self.escape, self.delimiter))
        unquoted, padding = rf"[^{delimiter}\r\n]*+", f"[{self.padding}]*+"
        escaped = f"|{escape}(?s:.)" if escape else ""
        quoted = f"{quote}(?:[^{quote}{escape}]++|{quote}{quote}{escaped})*+{quote}"
        return f"{padding}(?:{quoted}{padding}|(?!{quote}){unquoted})" if quote else unquoted

    @cached_property
    def _field_regex(self) -> re.Pattern[str]:
        return re.compile(f"({self._field_pattern})(?:{re.escape(self.delimiter)}|{LINE_BREAK})")

    @cached_property
    def _escape_regex(self) -> re.Pattern[str]:
        """A character that escapes the next one, which is the group."""
        quote, escape = re.escape(self.quote), re.escape(self.escape)
        return re.compile(f"(?:{quote}|{escape or quote})([{quote}{escape}])")

    def substitute_separator(self, text: str) -> str:
        return text.replace(self.separator, self.delimiter)

    def split_fields(self, record: str) -> list[str]:
        """Return the values of one well-formed record."""
        fields = [field.strip(self.padding) for field in self._field_regex.findall(record)]
        return [
            self._escape_regex.sub(r"\1", field[1:-1])
            if self.quote and field.startswith(self.quote)
            else field
            for field in fields
        ]

    def rewrite_record(self, record: str) -> str:
        """Rewrite one well-formed record as RFC 4180, which Arrow reads."""
        quote = self.quote
        fields = [
            quote + value.replace(quote, 2 * quote) + quote for value in self.split_fields(record)
        ]
        return self.delimiter.join(fields) + "\n"
