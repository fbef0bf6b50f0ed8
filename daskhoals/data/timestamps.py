"""The conversion of times to Unix seconds, and the context modes that derive from them."""

import datetime
import numbers
import re
import zoneinfo
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from daskhoals.errors import InputError
from daskhoals.kernels.block_construction import NO_TIME

TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
MONTH_FIRST = "month first"  # As None, but 01/02/2024 is in January. See resolve_date_order.
NUMERIC_FORMATS = (None, MONTH_FIRST, "excel", *TICKS_PER_SECOND)
EXCEL_EPOCH = 25_569  # A spreadsheet's number for 1970-01-01.
SERIAL_DATES = range(30_000, 60_000)  # A spreadsheet's days from 1982 to 2064.
# A spreadsheet's display of a long number, which keeps too few digits for the seconds.
ROUNDED_TIME_PATTERN = r"^\d([.,]\d{1,8})?E\+\d+$"
ZONE_RANGE = (-(2**35), 2**37)  # The years 881 to 6325. Time zones fail near years 1 and 9999.
MAX_UNIX_SECONDS = (
    9 * 10**9
)  # In 2255. A larger number is more likely a date written without dashes.
ALL_NINES = (999_999, 99_999_999, 999_999_999)  # Placeholders among dates without dashes.
# By digit count. Twelve digits were taken for milliseconds, and have lost their last three.
UNDASHED_FORMATS = {4: "%Y", 6: "%Y%m", 8: "%Y%m%d", 9: "%Y%m%d%H%M", 10: "%Y%m%d%H"}

type Time = str | float | datetime.date | np.datetime64
type Duration = str | float | datetime.timedelta | np.timedelta64


class CalendarMode(NamedTuple):
    """The levels of a derived mode, and the function from local seconds to level indices."""

    levels: list[str] | list[int]
    compute_codes: Callable[[np.ndarray], np.ndarray]


WEEKDAY_NAMES = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
CALENDAR = {
    "time_of_day": CalendarMode(
        ["morning", "afternoon", "night"], lambda seconds: (seconds // 3600 - 6) % 24 // 8
    ),
    "hour": CalendarMode(list(range(24)), lambda seconds: seconds // 3600 % 24),
    "weekday": CalendarMode(WEEKDAY_NAMES, lambda seconds: (seconds // 86400 + 3) % 7),
    "weekend": CalendarMode(
        ["weekday", "weekend"], lambda seconds: (seconds // 86400 + 3) % 7 // 5
    ),
    "month": CalendarMode(list(range(1, 13)), lambda seconds: _count_months(seconds) % 12),
    "season": CalendarMode(
        ["winter", "spring", "summer", "autumn"],
        lambda seconds: (_count_months(seconds) + 1) % 12 // 3,
    ),
}


def _count_months(seconds: np.ndarray) -> np.ndarray:
    """Return the number of months since January 1970."""
    return seconds.view("M8[s]").astype("M8[M]").view(np.int64)


def check_timezone(timezone: object) -> str:
    """Return the IANA name of ``timezone``, or raise ``InputError``."""
    try:
        return zoneinfo.ZoneInfo(str(timezone)).key
    except KeyError, ValueError, OSError:
        raise InputError(
            f"timezone={timezone!r} is not a time zone. Use a name such as 'Europe/Paris' or 'UTC'."
        ) from None


def compute_calendar_codes(mode: str, seconds: np.ndarray, timezone: str) -> np.ndarray:
    """Return the index of each time in the levels of the calendar ``mode`` in ``timezone``."""
    if timezone != "UTC":
        utc = seconds.clip(*ZONE_RANGE)
        local = pd.DatetimeIndex(utc.view("M8[s]"), tz="UTC").tz_convert(timezone)
        seconds = seconds + (local.tz_localize(None).asi8 - utc)
    return CALENDAR[mode].compute_codes(seconds)


def compute_bin_codes(seconds: np.ndarray, n_bins: int, first: int, last: int) -> np.ndarray:
    """Assign times to bins of equal width. Times outside the range go to the nearest bin."""
    elapsed = np.clip(seconds, first, last) - first
    return np.minimum(elapsed * n_bins // max(last - first, 1), n_bins - 1)


def find_time_extremes(column: pa.Array, seconds: np.ndarray) -> tuple[int, ...]:
    """Return the smallest and largest of ``seconds`` for ``check_unix_times``.

    Placeholders such as 0 are ignored. The result is () unless ``column`` holds plain numbers,
    which its first time decides, because a datetime or an ISO 8601 date is never ambiguous.
    """
    column = _decode_times(column)
    if not len(seconds) or pa.types.is_temporal(column.type):
        return ()
    first_time = column[int(np.argmax(seconds != NO_TIME)) :][:1].cast(pa.large_string())
    if not re.fullmatch(r"\s*\d*\.?\d*([eE][+-]?\d+)?\s*", str(first_time[0].as_py()).lstrip("-")):
        return ()
    return _find_extremes(seconds)


def _find_extremes(seconds: np.ndarray) -> tuple[int, ...]:
    """Return the minimum and maximum without placeholders, or () if no time remains."""
    if not len(seconds):
        return ()
    first, last = int(seconds.min()), int(seconds.max())
    if first <= 1 or last in ALL_NINES:
        return _find_extremes(seconds[(seconds > 1) & ~np.isin(seconds, ALL_NINES)])
    return first, last


def merge_time_ranges(ranges: list[tuple[int, ...]]) -> tuple[int, ...]:
    """Return the smallest range that contains all ``ranges``, or () if all are empty."""
    ends = [end for ends in ranges for end in ends]
    return (min(ends), max(ends)) if ends else ()


def check_unix_times(extremes: tuple[int, ...], column: str | None) -> None:
    """Raise ``InputError`` if both ``extremes`` could be dates such as 20240131 or 202401."""
    digits = [str(extreme) for extreme in extremes]
    if len(set(map(len, digits))) != 1 or len(digits[0]) not in UNDASHED_FORMATS:
        return
    date_pattern = r"(19|20)\d\d((0[1-9]|1[0-2])((0[1-9]|[12]\d|3[01])([0-2]|[01]\d|2[0-3])?)?)?"
    if all(re.fullmatch(date_pattern, number) for number in digits):
        raise InputError(
            f"The numbers in column {column!r}, such as {digits[0]}, could be dates or Unix times. "
            f"Pass time_format={UNDASHED_FORMATS[len(digits[0])]!r}, or their unit, as in "
            "time_format='s'."
        )


def check_serial_dates(extremes: tuple[int, ...], column: str | None) -> None:
    """Raise ``InputError`` if both ``extremes`` could be a spreadsheet's day numbers."""
    if extremes and all(extreme in SERIAL_DATES for extreme in extremes):
        raise InputError(
            f"The numbers in column {column!r}, such as {extremes[0]}, could be a spreadsheet's "
            "dates or seconds in 1970. Pass time_format='excel' or time_format='s'."
        )


def resolve_date_order(examples: dict[str, str], column: str | None) -> str | None:
    """Return the ``time_format`` with which to read a column again, if its dates need one.

    ``examples`` are those that ``to_seconds`` recorded for all the batches of the column.
    """
    day_first, month_first = examples.get("day first"), examples.get(MONTH_FIRST)
    ambiguous = examples.get("ambiguous date")
    if day_first and month_first:
        problem = f"{day_first!r}, with the day first, and {month_first!r}, with the month first"
    elif ambiguous and not (day_first or month_first):
        problem = f"{ambiguous!r}, and no date that shows whether the day or the month is first"
    else:
        return MONTH_FIRST if ambiguous and month_first else None
    raise InputError(
        f"Column {column!r} holds {problem}. Write the dates in one format and pass it, as in "
        "time_format='%d/%m/%Y %H:%M'."
    )


def create_time_error(
    column: str | None, value: object, row: str, time_format: str | None
) -> InputError:
    """Create the error for a ``value`` that ``to_seconds`` could not convert."""
    subject = f"Column {column!r} holds {value!r} in {row}"
    if re.match(ROUNDED_TIME_PATTERN, str(value).strip()):
        return InputError(
            f"{subject}: a spreadsheet has rounded this time. Export the column again with all "
            "its digits."
        )
    expected = "an unambiguous date or a Unix time"
    return InputError(
        f"{subject}, which is not {expected if time_format in (None, MONTH_FIRST) else time_format}"
        ". Correct it, or pass its format, as in time_format='%d/%m/%Y %H:%M'."
    )


def _decode_times(column: pa.Array) -> pa.Array:
    """Decode a dictionary-encoded column, and replace pandas periods by their start times."""
    if pa.types.is_dictionary(column.type):
        return _decode_times(column.dictionary).take(column.indices)
    if getattr(column.type, "extension_name", None) == "pandas.period":
        return pa.array(column.to_pandas().dt.start_time)
    return column


def to_seconds(
    column: pa.Array, timezone: str, time_format: str | None, examples: dict[str, str] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return Unix seconds, with ``NO_TIME`` for missing values, and the unparsable rows.

    A date such as 01/02/2024 is unparsable unless another shows the order of day and month. With
    ``examples``, the column is one batch: the date is read provisionally, and is recorded there
    for ``resolve_date_order``.
    """
    column = _decode_times(column)
    arrow_type = column.type
    if pa.types.is_temporal(arrow_type) and not (
        pa.types.is_time(arrow_type) or pa.types.is_duration(arrow_type)
    ):
        return _convert_timestamps(column, timezone), np.empty(0, np.int64)
    if pa.types.is_nested(arrow_type):
        raise InputError(
            f"The time column holds {arrow_type}. Give each event its own row and time."
        )
    is_number = pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type)
    if is_number and time_format in NUMERIC_FORMATS:
        seconds = _convert_numbers(column, timezone, time_format)
        is_missing = pc.is_null(column, nan_is_null=True)
    else:
        text = pc.utf8_trim_whitespace(column.cast(pa.large_string()))
        is_missing = pc.equal(text, "").fill_null(True)
        seconds = _convert_strings(
            pc.if_else(is_missing, None, text), timezone, time_format, examples
        )
    return seconds, np.flatnonzero((seconds == NO_TIME) & ~np.asarray(is_missing))


def _convert_timestamps(column: pa.Array, timezone: str) -> np.ndarray:
    """Convert Arrow dates or timestamps to Unix seconds. Naive times are in ``timezone``."""
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("s"))
    ticks = column.cast(pa.int64()).fill_null(NO_TIME).to_numpy()
    seconds = ticks // TICKS_PER_SECOND[column.type.unit]
    if column.type.tz is None and timezone != "UTC":
        # Arrow's own time zones ignore the rules for future years, and the tzdata package.
        local = seconds.clip(*ZONE_RANGE)
        aware = pd.DatetimeIndex(local.view("M8[s]")).tz_localize(
            timezone, ambiguous=np.ones(len(local), bool), nonexistent="shift_forward"
        )
        seconds += aware.as_unit("s").asi8 - local
    seconds[ticks == NO_TIME] = NO_TIME
    return seconds


def _convert_numbers(column: pa.Array, timezone: str, unit: str | None) -> np.ndarray:
    """Convert numeric times to Unix seconds.

    Without a ``unit``, it is inferred from the magnitude of each number, so that the result does
    not depend on the partitioning.
    """
    ticks = column.to_numpy(zero_copy_only=False)
    ticks = ticks.astype(np.int64 if ticks.dtype.kind == "i" else np.float64, copy=False)
    unit = None if unit == MONTH_FIRST else unit
    if unit == "excel":  # Serial days in local time.
        local_times = _convert_numbers(
            pa.array(np.round((ticks - EXCEL_EPOCH) * 86400.0)), "UTC", "s"
        )
        return _convert_timestamps(pa.array(local_times.view("M8[s]")), timezone)
    ticks_per_second: int | np.ndarray = TICKS_PER_SECOND[unit or "s"]
    if unit is None and not (np.abs(ticks) < 10**11).all():
        ticks_per_second = 1000 ** np.searchsorted([10**11, 10**14, 10**17], np.abs(ticks), "right")
    with np.errstate(invalid="ignore"):
        seconds = ticks // ticks_per_second
        return np.where(np.abs(seconds) < MAX_UNIX_SECONDS, seconds, NO_TIME).astype(np.int64)


def _convert_strings(
    text: pa.Array, timezone: str, time_format: str | None, examples: dict[str, str] | None
) -> np.ndarray:
    """Convert strings that contain numeric times or formatted dates to Unix seconds."""
    if time_format not in NUMERIC_FORMATS:
        return _parse_formatted_times(text, timezone, time_format)
    # Arrow's casts are fast, but require the same format in every row.
    for arrow_type in (pa.int64(), pa.timestamp("us"), pa.timestamp("us", "UTC"), pa.float64()):
        try:
            text[:100].cast(arrow_type)
            converted = text.cast(arrow_type)
            if arrow_type == pa.float64():
                converted = pc.if_else(_is_rounded(text), None, converted)
            return to_seconds(converted, timezone, time_format)[0]
        except pa.ArrowInvalid:
            continue
    is_number = pc.match_substring_regex(text, r"^-?\d+(\.\d*)?([eE][+-]?\d+)?$")
    numbers = pc.if_else(pc.and_not(is_number, _is_rounded(text)), text, None).cast(pa.float64())
    dates = pc.if_else(is_number, None, text)
    seconds = np.maximum(
        _convert_numbers(numbers, timezone, time_format),
        _parse_formatted_times(dates, timezone, None),
    )
    rows = np.flatnonzero((seconds == NO_TIME) & np.asarray(dates.is_valid()))
    if len(rows):
        seconds[rows] = _infer_dates(dates.take(rows), timezone, time_format, examples)
    return seconds


def _is_rounded(text: pa.Array) -> pa.Array:
    return pc.match_substring_regex(text, ROUNDED_TIME_PATTERN)


def _infer_dates(
    text: pa.Array, timezone: str, time_format: str | None, examples: dict[str, str] | None
) -> np.ndarray:
    """Parse dates in the formats that pandas infers, with one order of day and month for all."""
    encoded = text.dictionary_encode()
    dates = encoded.dictionary
    seconds = np.full((2, len(dates)), NO_TIME)  # With the day first, and with the month first.
    while len(rows := np.flatnonzero(seconds.max(axis=0) == NO_TIME)):
        for order, date_format in enumerate(_infer_formats(dates[rows[0]].as_py())):
            seconds[order, rows] = _parse_formatted_times(dates.take(rows), timezone, date_format)
        if seconds[:, rows[0]].max() == NO_TIME:
            return seconds.max(axis=0)[encoded.indices]  # The caller reports this row.
    is_valid = seconds != NO_TIME
    masks = {
        "day first": ~is_valid[1],
        MONTH_FIRST: ~is_valid[0],
        "ambiguous date": is_valid.all(axis=0) & (seconds[0] != seconds[1]),
    }
    found = {kind: dates[mask.argmax()].as_py() for kind, mask in masks.items() if mask.any()}
    if MONTH_FIRST in found and "day first" not in found:
        time_format = MONTH_FIRST
        found.pop("ambiguous date", None)  # These dates need no second read.
    if examples is not None:
        examples |= found
    elif "ambiguous date" in found and "day first" not in found:
        seconds[:, masks["ambiguous date"]] = NO_TIME
    return seconds[int(time_format == MONTH_FIRST)][encoded.indices]


def _infer_formats(date: str) -> list[str]:
    """Return the day-first and the month-first format of `date`, or none if it is incomplete."""
    # pandas recognizes a 12-hour clock only where it agrees with the 24-hour clock.
    date = re.sub(r"(?i)\d+(:[\d:.]+ ?)[AP]M", r"11\1AM", date)
    # pandas warns if it finds another order of day and month than `dayfirst`.
    leading_number = re.match(r"\D*(\d\d?)\D", date)
    dayfirst = bool(leading_number and int(leading_number[1]) > 12)
    inferred = guess_datetime_format(date, dayfirst=dayfirst) or ""
    has_date = "%Y" in inferred and "%d" in inferred and re.search("%[mbB]", inferred)
    # A word that pandas takes for a literal can be a time zone or "pm".
    if not has_date or re.search("[A-Za-z]{2}", re.sub("%.", " ", inferred)):
        return []
    if "%m" not in inferred or inferred.index("%Y") < inferred.index("%d"):
        return [inferred, inferred]
    prefix, middle, suffix = re.split("%[dm]", inferred)
    return [f"{prefix}%d{middle}%m{suffix}", f"{prefix}%m{middle}%d{suffix}"]


def _parse_formatted_times(text: pa.Array, timezone: str, time_format: str | None) -> np.ndarray:
    """Parse strings in ``time_format``, or in ISO 8601 if it is None, as Unix seconds."""
    if time_format is None:
        text = pc.replace_substring_regex(text, r" ?(UTC|GMT)$", "Z")
        has_offset = pc.match_substring_regex(text, r"[T ]\d\d.*(Z|[+-]\d\d(:?\d\d)?)$")
        has_offset = np.asarray(has_offset.fill_null(False))
    else:
        has_offset = np.full(len(text), "%z" in time_format.lower())
    try:
        parsed = pd.to_datetime(
            text.to_pandas(), format=time_format or "ISO8601", utc=True, errors="coerce"
        )
    except (ValueError, TypeError) as error:
        raise InputError(f"time_format={time_format!r} is not a strptime format: {error}") from None
    local_times = pa.array(parsed.dt.tz_localize(None))
    return np.where(
        has_offset,
        _convert_timestamps(local_times, "UTC"),
        _convert_timestamps(local_times, timezone),
    )


def parse_timestamp(name: str, value: Time, timezone: str, time_format: str | None = None) -> int:
    """Convert the argument ``name`` to Unix seconds by the rules for a time column."""
    if isinstance(value, pd.Period):
        value = value.start_time
    if isinstance(value, np.datetime64):
        value = pd.Timestamp(value)
    if isinstance(value, str | numbers.Real | datetime.date) and not isinstance(value, bool):
        for candidate_format in (time_format, None):
            seconds = int(
                to_seconds(pa.array([value], from_pandas=True), timezone, candidate_format)[0][0]
            )
            if seconds != NO_TIME:
                return seconds
    raise InputError(f"{name}={value!r} is not a time. Pass one such as '2024-03-01 12:00'.")


def parse_duration(name: str, value: Duration) -> float:
    """Convert a positive number, timedelta or string such as ``"30D"`` to seconds."""
    try:
        if isinstance(value, numbers.Real) and not isinstance(value, np.timedelta64):
            seconds = float(value)
        else:
            seconds = pd.Timedelta(value).total_seconds()
    except ValueError, TypeError:
        seconds = 0
    # pandas reads "30" as nanoseconds.
    if not seconds > 1e-3 or isinstance(value, bool):
        raise InputError(
            f"{name}={value!r} is not a positive duration. Pass text with a unit, such as '30D', "
            "a timedelta, or a number of seconds."
        )
    return seconds
