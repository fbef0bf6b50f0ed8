"""The time range of a log, without the outliers that wrong clocks and placeholder dates cause.

Times are grouped into clusters wherever two consecutive ones are more than ``CLUSTER_GAP`` apart.
The range starts as the largest cluster and grows in both directions until a gap marks the clusters
beyond it as outliers. Clusters merge exactly, so the result does not depend on the partitioning.
"""

import time
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from daskhoals.data.time_buckets import summarize_buckets
from daskhoals.errors import warn_caller
from daskhoals.kernels.block_construction import NO_TIME

DAY = 86_400
CLUSTER_GAP = 30 * DAY  # A shorter pause never makes an outlier. It must exceed a bucket's width.
LONG_GAP = 400 * DAY  # Longer than the pause between yearly events.
EXTREME_GAP = 3653 * DAY  # Ten years: longer than any pause in a log that is still in use.
PLACEHOLDER_END = 365 * DAY  # Placeholders for a missing date (0, 1900-01-01) precede 1971.
RARE_SHARE = 0.001  # So small a share of the events is not a period of the log.
MINOR_SHARE = 0.05  # The same, where the gap or the current date is further evidence.


class TimeCluster(NamedTuple):
    """Events with no long pause between them. ``first`` and ``last`` are Unix seconds."""

    first: int
    last: int
    event_count: int


def find_clusters(seconds: np.ndarray | None) -> list[TimeCluster]:
    """Return the clusters of Unix times in ascending order, ignoring ``NO_TIME``."""
    if seconds is None:
        return []
    return merge_clusters([map(TimeCluster._make, summarize_buckets(seconds).tolist())])


def merge_clusters(partitions: Iterable[Iterable[TimeCluster]]) -> list[TimeCluster]:
    """Return the clusters of the union of several partitions' events."""
    merged: list[TimeCluster] = []
    for cluster in sorted(cluster for partition in partitions for cluster in partition):
        if merged and cluster.first - merged[-1].last <= CLUSTER_GAP:
            merged[-1] = _join_clusters(merged[-1], cluster)
        else:
            merged.append(cluster)
    return merged


def find_time_range(
    clusters: list[TimeCluster], accepted: TimeCluster | None = None
) -> tuple[int, ...]:
    """Return the first and last time that is not an outlier, or () if there are no times.

    Parameters
    ----------
    clusters : the result of ``find_clusters`` or ``merge_clusters``
    accepted : the range and size of a model's history, if ``clusters`` are events added to it
    """
    if not clusters and accepted is None:
        return ()
    present = int(time.time()) + DAY  # The margin covers local times that were read as UTC.
    if accepted is None:
        core = max(clusters, key=lambda c: (not _is_placeholder(c, present), c.event_count))
    else:
        clusters = merge_clusters([clusters, [accepted]])
        core = next(c for c in clusters if c.first <= accepted.first <= c.last)
    total_count, index = sum(c.event_count for c in clusters), clusters.index(core)

    earlier, later = clusters[:index][::-1], clusters[index + 1 :]
    remaining_count = sum(c.event_count for c in earlier)
    for cluster in earlier:
        if _is_too_early(cluster, core, remaining_count / total_count):
            break
        core, remaining_count = _join_clusters(core, cluster), remaining_count - cluster.event_count
    remaining_count = sum(c.event_count for c in later)
    for cluster in later:
        # However old the model is, an update with events that have already happened is valid.
        is_valid_update = accepted is not None and cluster.first <= present
        share = remaining_count / total_count
        if not is_valid_update and _is_too_late(cluster, core, share, present):
            break
        core, remaining_count = _join_clusters(core, cluster), remaining_count - cluster.event_count
    return core.first, core.last


def warn_about_outliers(clusters: list[TimeCluster], time_range: tuple[int, ...]) -> None:
    """Warn with the dates of the clusters that lie outside ``time_range``, if there are any."""
    outliers = [c for c in clusters if not time_range[0] <= c.first <= time_range[1]]
    if outliers:
        dates = dict.fromkeys(map(_format_date, (outliers[0].first, outliers[-1].last)))
        warn_caller(
            f"{sum(c.event_count for c in outliers):,} event(s), dated {' and '.join(dates)}"
            f"{' among others' * (len(outliers) > 2)}, lie far outside the log's time range, "
            f"{' to '.join(map(_format_date, time_range))} (UTC), and do not extend it. "
            "Correct their times or drop their rows."
        )


def mask_outliers(seconds: np.ndarray, time_range: tuple[int, ...]) -> np.ndarray:
    """Return ``seconds`` with ``NO_TIME`` in place of the times outside ``time_range``."""
    return np.where((time_range[0] <= seconds) & (seconds <= time_range[1]), seconds, NO_TIME)


def _join_clusters(left: TimeCluster, right: TimeCluster) -> TimeCluster:
    first, last = min(left.first, right.first), max(left.last, right.last)
    return TimeCluster(first, last, left.event_count + right.event_count)


def _is_placeholder(cluster: TimeCluster, present: int) -> bool:
    """Whether all events have one implausible time. Such a cluster can be the largest."""
    return cluster.first == cluster.last and not PLACEHOLDER_END < cluster.first <= present


def _is_too_early(cluster: TimeCluster, core: TimeCluster, share: float) -> bool:
    gap, span = core.first - cluster.last, core.last - core.first
    if gap > EXTREME_GAP and cluster.last < PLACEHOLDER_END:
        return True
    return gap > max(span, LONG_GAP) and share <= (MINOR_SHARE if gap > EXTREME_GAP else RARE_SHARE)


def _is_too_late(cluster: TimeCluster, core: TimeCluster, share: float, present: int) -> bool:
    gap, span = cluster.first - core.last, core.last - core.first
    if cluster.first <= present:
        return gap > max(span, LONG_GAP) and share <= RARE_SHARE
    if core.last <= present:  # The log is real, and these events cannot have happened yet.
        return gap > LONG_GAP or share <= MINOR_SHARE
    return gap > max(span, EXTREME_GAP)  # A simulated log, which the current date cannot judge.


def _format_date(seconds: int) -> str:
    return str(np.datetime64(seconds // DAY, "D"))
