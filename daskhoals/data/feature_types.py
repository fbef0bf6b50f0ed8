"""The declared type of an attribute, and the one conversion of values to it.

An attribute is declared by an Arrow field: its name, its type, and the separator of its tags in
the metadata. The first table with values declares it. Later tables and filters are converted.
"""

import ast
import re
import unicodedata
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from daskhoals.data.ids import TEXT, normalize_id
from daskhoals.errors import InputError

TAGS = pa.large_list(TEXT)
VECTOR = pa.large_list(pa.float32())
TIME = pa.timestamp("us")
DURATION = pa.duration("us")
SEPARATOR_KEY = b"separator"
BOOLEAN_WORDS = dict.fromkeys(["true", "t", "yes", "y"], True) | dict.fromkeys(
    ["false", "f", "no", "n"], False
)
# These mean a missing value only in an attribute that does not hold strings.
MISSING_WORDS = {"", "nan", "nat", "none", "null", "na", "n/a", "#n/a", "<na>", "\\n"}
# A list as Dask and CSV writers format it: the repr of a Python or NumPy collection, or JSON.
LIST_ELEMENT = re.compile(
    r"""(?:np\.\w+\()?('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|"""
    r"-?\d++\.?\d*+(?:[eE][-+]?\d++)?|None|null|nan)\)?"
)
LIST_TEXT = re.compile(
    rf"set\(\)|(?:[\[{{]|\((?=\)|.*,))\s*(?:{LIST_ELEMENT.pattern}[\s,]*)*[\]}})]"
)
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:$|[T ])")
# The strings that a conversion between libraries can have respelled. All others are literal.
RESPELLED_PATTERN = rf"(?i)\.0$|^{ISO_DATE.pattern}|^\s*({'|'.join(BOOLEAN_WORDS)})\s*$"
DAY_AND_MONTH = re.compile(r"(\d\d?)[./-](\d\d?)[./-]")


def normalize_name(name: object) -> str:
    """Return the key under which ``in_stock``, ``In Stock`` and ``inStock`` are one attribute."""
    text = unicodedata.normalize("NFKC", str(name)).strip().strip("\ufeff").casefold()
    return re.sub(r"(?<=[^\W\d_])[\s_-]+(?=[^\W_])", "", text)


def find_name(names: Sequence[str], name: str) -> str | None:
    """Return the one of `names` that `name` refers to, or None. An exact match has priority."""
    if name in names:
        return name
    key = normalize_name(name)
    return next((candidate for candidate in names if normalize_name(candidate) == key), None)


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)


def infer_column(column: pa.Array) -> pa.Array:
    """Restore the Booleans and lists that arrived as strings, and float32 that was widened."""
    if column.type not in (TEXT, pa.float64()) or not len(values := column.drop_null()):
        return column
    if column.type == pa.float64():
        narrow = values.cast(pa.float32())
        # Whole numbers and fractions such as 0.5 are exact in float32 without having been widened.
        is_widened = narrow.cast(pa.float64()).equals(values) and any(
            number % 1 and float(str(np.float32(number))) != number
            for number in values[:100].to_pylist()
        )
        return column.cast(pa.float32()) if is_widened else column
    kind = None
    if all(text.as_py().strip().lower() in ("true", "false", "0", "1") for text in values):
        kind = None if all(text.as_py().strip().isdigit() for text in values) else pa.bool_()
    elif all(LIST_TEXT.fullmatch(text.as_py()) for text in values):
        first_list = next(filter(None, (_parse_list(text.as_py()) for text in values)), [])
        kind = VECTOR if any(isinstance(element, float) for element in first_list) else TAGS
    if kind is None:
        return column
    return Attribute(pa.field("", kind), pa.nulls(0, kind)).convert_column(column)


@dataclass(frozen=True, eq=False)
class Attribute:
    """The declaration `field` of an attribute, and the `column` of values that it has so far."""

    field: pa.Field
    column: pa.Array

    @cached_property
    def kind(self) -> pa.DataType:
        return self.field.type

    @cached_property
    def separator(self) -> str | None:
        return (self.field.metadata or {}).get(SEPARATOR_KEY, b"").decode() or None

    @cached_property
    def is_text(self) -> bool:
        return self.kind in (TEXT, TAGS)

    @cached_property
    def _known_values(self) -> dict[Any, None]:
        """The distinct values or tags, as an ordered set."""
        values = self.column.flatten() if self.column.type == TAGS else self.column
        return dict.fromkeys(values.drop_null().unique().to_pylist())

    @cached_property
    def _spellings(self) -> dict[Callable, dict[Hashable, list[str]]]:
        """A cache of the known strings, grouped by their result for each parser."""
        return {}

    def convert_column(self, column: pa.Array) -> pa.Array:
        """Apply `convert_value` to `column`. Fractions in an integer attribute give float64."""
        if column.null_count == len(column):
            return pa.nulls(len(column), self.kind)
        if column.type == self.kind and not self.separator:
            is_literal = (
                self.kind != TEXT
                or not pc.match_substring_regex(column, RESPELLED_PATTERN).true_count
            )
            if is_literal:
                return column
        if column.type == pa.float32():
            column = column.cast(TEXT).cast(pa.float64())  # The shortest decimal, such as 19.99.
        if is_number(column.type) and is_number(self.kind):
            with suppress(pa.ArrowInvalid):
                return column.cast(self.kind)
        indices = None
        if not pa.types.is_nested(column.type):
            encoded = column.dictionary_encode()
            column, indices = encoded.dictionary, encoded.indices
        convert = self.convert_list if self.kind in (TAGS, VECTOR) else self.convert_value
        values = list(map(convert, column.to_pylist()))
        is_float = is_number(self.kind) and any(isinstance(value, float) for value in values)
        kind = pa.float64() if is_float and self.kind != pa.float32() else self.kind
        try:
            converted = pa.array(values, kind)
        except pa.ArrowException, OverflowError:
            largest = max(filter(None, values), key=abs)  # type: ignore[arg-type]
            raise self._make_error(largest, f"a number that fits in {kind}") from None
        return converted if indices is None else converted.take(indices)

    def convert_list(self, value: object) -> list | None:
        """Convert a list, its string form or one value to a list of tags or to a vector."""
        if value is None:
            return None
        if isinstance(value, str) and LIST_TEXT.fullmatch(value):
            value = _parse_list(value)
        if self.kind == VECTOR:
            if not isinstance(value, list):
                raise self._make_error(value, "a list of numbers")
            return list(map(self.convert_value, value))
        tags: list = list(map(self.convert_value, value if isinstance(value, list) else [value]))
        if self.separator:
            tags = [part.strip() for tag in tags if tag for part in tag.split(self.separator)]
        return list(filter(None, tags))

    def convert_value(self, value: object) -> Hashable:
        """Convert one value or tag to the declared type, or to None if it is missing.

        Times and durations become microseconds. Raise ``InputError`` if `value` has no equivalent.
        """
        value = _unwrap_scalar(value)
        if pd.isna(value) is True:
            return None
        if self.is_text or pa.types.is_null(self.kind):
            return self.find_spellings(value)[0]
        if isinstance(value, str) and value.strip().lower() in MISSING_WORDS:
            return None
        if pa.types.is_timestamp(self.kind):
            if (time := _parse_time(value, self.kind.tz)) is None:
                raise self._make_error(value, "a time, as in '2025-01-31'")
            return time
        if self.kind == DURATION:
            if isinstance(value, str | timedelta | np.timedelta64) and _parse_number(value) is None:
                with suppress(ValueError):
                    return int(pd.Timedelta(value).as_unit("us").asm8.astype(np.int64))
            raise self._make_error(value, "a duration, as in '90min'")
        if self.kind == pa.bool_():
            if (boolean := _parse_boolean(value)) is None:
                raise self._make_error(value, "True or False")
            return boolean
        if (number := _parse_number(value)) is None:
            number = _parse_boolean(value)
        # On a count, True would mean exactly 1.
        if number is None or (isinstance(number, bool) and not self._known_values.keys() <= {0, 1}):
            raise self._make_error(value, "a number, or in a filter a range as in slice(1, None)")
        if self.kind == pa.float32():
            return float(np.float32(number))  # The column holds 19.99 rounded like this.
        return int(number) if isinstance(number, bool) else number

    def find_spellings(self, value: object) -> Sequence[str | None]:
        """Return the known strings that mean `value`, such as "007" for 7 or "yes" for True.

        Its own string is first if it is known, and is the only result if no other is.
        """
        value = _unwrap_scalar(value)
        if isinstance(value, list):
            raise self._make_error(value, "one string, or declare the attribute with tags=")
        text = normalize_id(value)
        if text is None or (parse := self._select_parser(value)) is None:
            return [text]
        is_known = text in self._known_values
        spellings = (
            self._group_strings(parse).get(key, []) if (key := parse(value)) is not None else []
        )
        if isinstance(value, bool) and self._group_strings(parse).keys() == {None}:
            raise self._make_error(value, "a string")
        if is_known:  # A column that has both "7" and "007" distinguishes them.
            return [text, *(known for known in spellings if not re.match(r"0\d", known))]
        return spellings or [text]

    def _select_parser(self, value: object) -> Callable[[object], Hashable] | None:
        """Return the parser under which known strings can equal `value`, or None if none can."""
        if isinstance(value, bool):
            return _parse_boolean
        if isinstance(value, Real | Decimal):
            # Among other strings, the size "N" is not a spelling of the number 0.
            return _parse_boolean if value in (0, 1) and self._is_boolean else _parse_number
        if not isinstance(value, str):
            return _parse_time if isinstance(value, date | np.datetime64) else None
        if value.strip().lower() in BOOLEAN_WORDS and self._is_boolean:
            return _parse_boolean
        if value in self._known_values:
            return None
        # Integers get this suffix when a missing value makes them floats.
        return (
            _parse_number
            if value.endswith(".0")
            else _parse_time
            if ISO_DATE.match(value)
            else None
        )

    @cached_property
    def _is_boolean(self) -> bool:
        return all(_parse_boolean(known) is not None for known in self._known_values)

    def _group_strings(self, parse: Callable[[object], Hashable]) -> dict[Hashable, list[str]]:
        """Group the known strings by the result of `parse`."""
        if parse not in self._spellings:
            groups: dict[Hashable, list[str]] = {}
            for known in self._known_values:
                groups.setdefault(parse(known), []).append(known)
            self._spellings[parse] = groups
        return self._spellings[parse]

    def _make_error(self, value: object, expected: str) -> InputError:
        examples = self.column.drop_null()[:1].to_pylist()
        description = f"values such as {examples[0]!r:.60}" if examples else f"{self.kind} values"
        return InputError(
            f"The attribute {self.field.name!r} holds {description}, and {value!r:.60} cannot be "
            f"converted to that type. Pass {expected}."
        )


def _unwrap_scalar(value: object) -> object:
    """Convert an Arrow or NumPy number to Python. A float32 gives its shortest decimal."""
    if isinstance(value, pa.Scalar):
        return value.as_py()
    if isinstance(value, np.floating):
        return float(str(value))
    is_integer = isinstance(value, np.integer | np.bool_) and not isinstance(value, np.timedelta64)
    return value.item() if is_integer else value  # type: ignore[attr-defined]


def _parse_boolean(value: object) -> bool | None:
    if (number := _parse_number(value)) is not None:
        return bool(number) if number in (0, 1) else None
    return BOOLEAN_WORDS.get(value.strip().lower()) if isinstance(value, str) else None


def _parse_number(value: object) -> float | None:
    """Return the number that `value` represents, or None. Integers and Booleans are unchanged."""
    if isinstance(value, str):
        try:
            value = Decimal(value)
        except ArithmeticError:
            return None
    if isinstance(value, int):
        return value
    if not isinstance(value, Real | Decimal) or (isinstance(value, Decimal) and value.is_nan()):
        return None
    number = float(value)
    return int(value) if number.is_integer() and abs(number) < 2**64 else number  # type: ignore


def _parse_time(value: object, timezone: str | None = None) -> int | None:
    """Return Unix microseconds, or None. A time without a zone is in `timezone`, or else UTC."""
    if isinstance(value, str):
        match = DAY_AND_MONTH.match(value.strip())
        day, month = map(int, match.groups()) if match else (0, 0)
        if (day != month and max(day, month) <= 12) or not value.strip():
            return None
    elif not isinstance(value, date | np.datetime64):
        return None
    try:
        time = pd.Timestamp(value).as_unit("us")
    except ValueError, OverflowError:
        return None
    if time.tzinfo is None:
        time = time.tz_localize(timezone, True, "shift_forward")
    return int(time.asm8.astype(np.int64))


def _parse_list(text: str) -> list:
    """Return the elements of a string that matches ``LIST_TEXT``."""
    return list(map(_parse_element, LIST_ELEMENT.findall(text)))


def _parse_element(text: str) -> str | float | None:
    if text[0] not in "'\"":
        return None if text.isalpha() else int(text) if text.lstrip("-").isdigit() else float(text)
    if "\\" in text:
        with suppress(SyntaxError, ValueError):  # JSON escapes "/" and splits surrogate pairs.
            decoded = ast.literal_eval(text.replace("\\/", "/"))
            return decoded.encode("utf-16", "surrogatepass").decode("utf-16")
    return text[1:-1]
