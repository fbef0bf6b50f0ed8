"""ID normalization: the one definition of which values are the same ID.

Readers, requests, filters, ``update``, ``forget`` and ``evaluate`` all use it. Two values are the
same ID if `normalize_id` returns the same text. `normalize_ids` is its vectorized form, which
keeps numbers and Booleans in their Arrow types.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from daskhoals.errors import InputError

TEXT = pa.large_string()
BINARY_TYPES = (bytes, bytearray, memoryview)
# The size of a UUID or an MD5 digest. Shorter binary IDs get HEX_PREFIX, because their
# hexadecimal digits alone could equal an integer or an ordinary text ID.
MIN_DIGEST_BYTES = 16
HEX_PREFIX = "\\x"
CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f]")
# The results of pandas' infer_dtype for which Arrow's conversion changes no value. For other
# mixtures it can turn True into 1.0, or a datetime into a date.
LOSSLESS_OBJECT_KINDS = {
    "boolean",
    "bytes",
    "decimal",
    "empty",
    "floating",
    "integer",
    "mixed-integer-float",
    "string",
}


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), TEXT, pa.string_view())


def normalize_id(value: object, legacy: bool = False) -> str | None:
    """Return the canonical text of one ID, or None if it is missing or empty.

    With ``legacy``, bytes, decimals and intervals have the text that version 0.1.0 stored.
    Raises ``InputError`` for a float that is too large to represent every integer.
    """
    if isinstance(value, str):
        return value or None
    if isinstance(value, int | np.integer) and not isinstance(value, np.timedelta64):
        return str(value)
    if isinstance(value, pa.Scalar):
        return normalize_id(value.as_py(), legacy)
    if isinstance(value, BINARY_TYPES):
        return (value.hex() if legacy else _decode_bytes(bytes(value))) or None
    if pd.isna(value) is True:
        return None
    if isinstance(value, float | np.floating):
        number = float(value)
        if abs(number) >= _get_exact_limit(value.dtype if hasattr(value, "dtype") else float):
            raise _make_rounding_error(f"The ID {number} is")
        return str(int(number) if number.is_integer() else number)
    if isinstance(value, Decimal) and not legacy:
        digits = format(value or Decimal(0), "f")
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    if isinstance(value, np.datetime64):
        return str(value if value.dtype == "datetime64[D]" else pd.Timestamp(value))
    if isinstance(value, timedelta | np.timedelta64):
        duration = pd.Timedelta(value)
        return str(duration if duration.nanoseconds else duration.to_pytimedelta())
    if isinstance(value, pd.Interval) and legacy:
        left, right = np.array([value.left, value.right]).tolist()
        return str({"left": left, "right": right})
    return str(value)


def _decode_bytes(value: bytes) -> str:
    """Decode UTF-8 text, and format other bytes as hexadecimal."""
    with suppress(UnicodeDecodeError):
        text = value.decode()
        if not (CONTROL_CHARACTER.search(text) or text.startswith(HEX_PREFIX)):
            return text
    return value.hex() if len(value) >= MIN_DIGEST_BYTES else HEX_PREFIX + value.hex()


def _get_exact_limit(dtype: np.dtype | type) -> float:
    return 2.0 ** (np.finfo(dtype).nmant + 1)


def _make_rounding_error(subject: str) -> InputError:
    return InputError(
        f"{subject} a float so large that it cannot tell ids apart. Load and pass the IDs as "
        "integers or as text."
    )


def get_alternative_text(value: object) -> str | None:
    """Return the other text under which a label can store `value`, if there is one.

    Conversions between table libraries turn dates into midnight timestamps and back. The other
    cases are the labels that version 0.1.0 stored.
    """
    if pd.isna(value) is True:
        return None
    if isinstance(value, date | np.datetime64):
        timestamp = pd.Timestamp(value)
        if timestamp.tzinfo is None and timestamp == timestamp.normalize():
            day = timestamp.date()
            return str(datetime.combine(day, time()) if normalize_id(value) == str(day) else day)
    if isinstance(value, timedelta | np.timedelta64):
        return str(pd.Timedelta(value))
    if isinstance(value, pd.Period):
        return str(value.ordinal)
    return None


def normalize_ids(
    ids: pa.Array, name: str, describe_row: Callable[[int], str], legacy: bool = False
) -> pa.Array:
    """Convert a column to integers, float64, Booleans or text, possibly dictionary-encoded.

    Missing and empty IDs become null. `name` and `describe_row` locate an error.
    """
    kind = ids.type
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind) or pa.types.is_null(kind):
        return ids
    if pa.types.is_nested(kind):
        raise InputError(
            f"Column {name!r} holds {kind}, not IDs. Select a field with a dotted name."
        )
    if pa.types.is_dictionary(kind):
        categories = normalize_ids(ids.dictionary, name, lambda _: "its categories", legacy)
        if categories.null_count or pa.types.is_dictionary(categories.type):
            return categories.take(ids.indices)
        return pa.DictionaryArray.from_arrays(ids.indices, categories, safe=False)
    if pa.types.is_floating(kind):
        numbers = ids.to_numpy(zero_copy_only=False)
        if len(rounded := np.flatnonzero(np.abs(numbers) >= _get_exact_limit(numbers.dtype))):
            row = int(rounded[0])
            raise _make_rounding_error(
                f"Column {name!r} holds {numbers[row]} in {describe_row(row)}:"
            )
        return pa.array(numbers.astype(np.float64) + 0.0, from_pandas=True)  # -0.0 becomes 0.0.
    if is_text(kind):
        ids = ids.cast(TEXT)
        if len(ids):
            offsets = get_text_offsets(ids)
            if (offsets[1:] == offsets[:-1]).any():
                return pc.if_else(pc.equal(ids, ""), None, ids)
        return ids
    if isinstance(kind, pa.BaseExtensionType):
        is_pandas_type = kind.extension_name.startswith("pandas.")
        return _normalize_each(list(ids.to_pandas()) if is_pandas_type else ids.to_pylist(), legacy)
    encoded = pc.dictionary_encode(ids)
    if pa.types.is_decimal(kind) and not legacy:
        with suppress(pa.ArrowInvalid):
            return encoded.dictionary.cast(pa.int64()).take(encoded.indices)
    encoded = pa.DictionaryArray.from_arrays(
        encoded.indices, _normalize_each(encoded.dictionary.to_pylist(), legacy), safe=False
    )
    return normalize_ids(encoded, name, describe_row)


def _normalize_each(values: Sequence[object], legacy: bool) -> pa.Array:
    return pa.array([normalize_id(value, legacy) for value in values], TEXT)


def get_text_offsets(text: pa.Array) -> np.ndarray:
    """Return the byte offset of each string of a ``TEXT`` array, and the end of the last."""
    return np.frombuffer(text.buffers()[1], np.int64, len(text) + 1, 8 * text.offset)


def convert_losslessly(column: pd.Series) -> pa.Array | pa.ChunkedArray | None:
    """Convert a pandas column to Arrow, or return None if that could change an ID."""
    if column.dtype.kind == "S":  # Arrow truncates fixed-width bytes at the first zero byte.
        column = column.astype(object)
    values = column.cat.categories if isinstance(column.dtype, pd.CategoricalDtype) else column
    if values.dtype == object and pd.api.types.infer_dtype(values) not in LOSSLESS_OBJECT_KINDS:
        return None
    try:
        return pa.array(column)
    except pa.ArrowException, OverflowError, TypeError:
        return None


def has_legacy_labels(labels: pd.Index) -> bool:
    """Infer whether version 0.1.0 made `labels` from bytes, intervals or scaled decimals.

    Its model files do not record the type. It stored bytes as hexadecimal, which is told from
    text made of decimal digits by a letter, or else by every label decoding to printable text.
    """
    if labels.dtype.kind in "iufb":
        return False
    labels = labels[labels != "(missing)"]
    if not len(labels):
        return False
    if labels.str.startswith("{'left': ").all():
        return True
    if labels.str.fullmatch(r"-?\d+\.\d+").all():
        return bool(labels.str.endswith("0").any())
    if not labels.str.fullmatch(r"([0-9a-f]{2})+").all():
        return False
    return bool(labels.str.contains("[a-f]").any() or labels.str.fullmatch(r"([2-7]\d)+").all())
