"""The time range of a log, whose end is the current time of decay, trends, bins and splits.

Two rules exclude outliers, and neither reads the system clock. A short period that is a decade away
from the log is a placeholder, however many users have it. A user's latest time must be *confirmed*:
another user's latest time must precede it by no more than a tolerance, which the log determines.
Summaries merge exactly, so the result does not depend on the partitioning.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from daskhoals.errors import warn_caller
from daskhoals.kernels.block_construction import NO_TIME

HOUR, DAY, YEAR = 3600, 86_400, 31_557_600
MAX_GAP = 10 * YEAR  # A longer gap separates two periods.
PLAUSIBLE_TIMES = YEAR, 128 * YEAR  # 1971 to 2097. The usual placeholders are outside.
MIN_PERIOD_HOURS = 24  # A period with events in this many distinct hours is not a placeholder.
MIN_USER_COUNT = 8  # With fewer users, a long gap between two of them is normal.
MAX_UNCONFIRMED_USERS = 3  # If more users are ahead of the rest, the log has become sparse.
LATEST_USER_COUNT = 20  # The number of users whose latest times a summary holds.
# The tolerance is the larger of two multiples: of the interval that holds those latest times, and
# of the longest gap in the latest hours with events, which include nights and weekends.
INTERVAL_FACTOR, GAP_FACTOR, RECENT_HOUR_COUNT = 5, 1.5, 336
ALL_TIMES = NO_TIME + 1, np.iinfo(np.int64).max

type LatestTimes = list[tuple[Hashable, int]]  # (user, Unix seconds), the latest first.


class TimeSummary(NamedTuple):
    """The first time, the start of each hour with events, and the latest users of some events."""

    first: int
    hours: np.ndarray
    latest: LatestTimes

    @property
    def extremes(self) -> tuple[int, ...]:
        """The first and last time, or () if there are no times."""
        return (self.first, self.latest[0][1]) if self.latest else ()


NO_TIMES = TimeSummary(ALL_TIMES[1], np.empty(0, np.int64), [])


def summarize_times(
    times: np.ndarray,
    users: np.ndarray,
    get_user_key: Callable[[int], Hashable],
    bounds: tuple[int, ...] = ALL_TIMES,
) -> TimeSummary:
    """Summarize the `times` within `bounds`, inclusive.

    `users` has a code for each time, and `get_user_key` converts it to a key that identifies the
    user in every partition.
    """
    if not (is_inside := mask_range(times, bounds)).all():
        times, users = times[is_inside], users[is_inside]
    if not len(times):
        return NO_TIMES
    last_times = np.full(users.max() + 1, NO_TIME)
    np.maximum.at(last_times, users, times)
    codes = np.argpartition(last_times, -min(LATEST_USER_COUNT, len(last_times)))
    codes = codes[-LATEST_USER_COUNT:]
    codes = codes[last_times[codes] != NO_TIME]
    latest = merge_latest_times(zip(map(get_user_key, codes.tolist()), last_times[codes].tolist()))
    return TimeSummary(int(times.min()), np.sort(pd.unique(times // HOUR)) * HOUR, latest)


def merge_summaries(summaries: Iterable[TimeSummary]) -> TimeSummary:
    """Return the summary of the union of several partitions' events."""
    firsts, hours, latest = zip(NO_TIMES, *summaries)
    pairs = (pair for partition in latest for pair in partition)
    return TimeSummary(min(firsts), np.unique(np.concatenate(hours)), merge_latest_times(pairs))


def merge_latest_times(pairs: Iterable[tuple[Hashable, int]]) -> LatestTimes:
    """Return the latest time of each of the latest users, given (user, time) `pairs`."""
    last_times = dict(sorted(pairs, key=lambda pair: pair[1]))
    return sorted(last_times.items(), key=lambda pair: -pair[1])[:LATEST_USER_COUNT]


def find_time_range(
    summary: TimeSummary, summarize: Callable[[tuple[int, ...]], TimeSummary]
) -> tuple[int, ...]:
    """Return the first and last time that is not an outlier, or () if there are no times.

    `summary` describes all events. ``summarize(bounds)`` describes those within the bounds, and is
    called only if there are outliers.
    """
    if not summary.latest:
        return ()
    bounds = _find_period_bounds(summary.hours)
    if not mask_range(np.array(summary.extremes), bounds).all():
        summary = summarize(bounds)
    times = [time for _, time in summary.latest]
    if len(times) < MIN_USER_COUNT:
        return summary.extremes
    tolerance = _compute_tolerance(times[MAX_UNCONFIRMED_USERS:], summary.hours)
    end = find_confirmed_time(times, tolerance)
    if end < times[0] and is_followed_by_gap(end + tolerance, summary.hours, tolerance):
        return summarize((summary.first, end + tolerance)).extremes
    return summary.first, end


def find_confirmed_time(latest_times: Sequence[int], tolerance: int) -> int:
    """Return the first of the users' descending `latest_times` that the next one confirms."""
    candidates = latest_times[: MAX_UNCONFIRMED_USERS + 1]
    pairs = pairwise(candidates)
    return next((time for time, earlier in pairs if time - earlier <= tolerance), candidates[-1])


def is_followed_by_gap(limit: int, times: np.ndarray, tolerance: int) -> bool:
    """Return whether none of `times` is within `tolerance` after `limit`.

    An unconfirmed user's events up to `limit` are then valid, and not the start of a wrong series.
    """
    return not mask_range(times, (limit + 1, limit + tolerance)).any()


def mask_range(times: np.ndarray, bounds: tuple[int, ...]) -> np.ndarray:
    """Mask the `times` within `bounds`, inclusive."""
    return (bounds[0] <= times) & (times <= bounds[1])


def warn_about_outliers(extremes: tuple[int, ...], time_range: tuple[int, ...]) -> None:
    """Warn with the dates of those `extremes` that are outside `time_range`, if there are any."""
    if outliers := [time for time in extremes if not time_range[0] <= time <= time_range[1]]:
        warn_caller(
            f"Events dated {' and '.join(dict.fromkeys(map(_format_date, outliers)))} lie far "
            f"outside the log's time range, {' to '.join(map(_format_date, time_range))} (UTC), "
            "and do not extend it. Correct their times or drop their rows."
        )


def _find_period_bounds(hours: np.ndarray) -> tuple[int, int]:
    """Return bounds that exclude the placeholders, given the start of each hour with events."""
    periods = np.split(hours, np.flatnonzero(np.diff(hours) > MAX_GAP) + 1)
    ranks = [
        (bool(mask_range(period, PLAUSIBLE_TIMES).any()), min(len(period), MIN_PERIOD_HOURS))
        for period in periods
    ]
    hours = np.concatenate([period for period, rank in zip(periods, ranks) if rank == max(ranks)])
    # A few early events are outliers too, if the gap after them exceeds the rest of the log.
    starts = hours[:-MIN_PERIOD_HOURS][:MIN_PERIOD_HOURS]
    is_start = np.diff(starts) > np.maximum(hours[-1] - starts[1:], YEAR)
    return int(starts[1:][is_start].max(initial=hours[0])), int(hours[-1]) + HOUR - 1


def _compute_tolerance(latest_times: Sequence[int], hours: np.ndarray) -> int:
    """Return the longest normal gap after the descending, confirmed `latest_times`."""
    hours = hours[hours <= latest_times[0]]
    gaps = np.diff(hours[len(hours) // 10 :][-RECENT_HOUR_COUNT:])  # A log often starts sparsely.
    longest_gap = gaps.max() if len(gaps) else DAY
    interval = latest_times[0] - latest_times[-1]
    return int(max(INTERVAL_FACTOR * interval, GAP_FACTOR * longest_gap))


def _format_date(seconds: int) -> str:
    return str(np.datetime64(seconds // DAY, "D"))
