"""Rolling validation periods: what was known at a cut in time, and what happened after it."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from daskhoals.data import Tensor
from daskhoals.kernels.block_construction import (
    NO_TIME,
    concatenate_blocks,
    filter_cells,
    merge_repeated_cells,
)
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.hashing import compute_pair_keys, draw_uniform
from daskhoals.kernels.item_lists import take_users
from daskhoals.kernels.jit import compile_kernel, require_contiguous
from daskhoals.ranking.trends import TrendClock, count_trends

# Quantiles of the event times come from a sample of about this size, in which the shortest
# half-life still has 100 events.
TIME_SAMPLE_SIZE = 50_000
# In that sample, a user weighs at most as much as this fraction of the cells, within these bounds.
# Otherwise a bot's burst would hold the latest quantiles, and so set the half-lives and the cuts.
MAX_USER_FRACTION, MAX_USER_EVENTS_RANGE = 0.005, (50, 1000)


class UserSample(NamedTuple):
    """Users with cells before a cut and a new item after it, in the order of their `priorities`.

    Attributes
    ----------
    priorities : (n_users,) float64 array
        A hash of each user, so that the sample does not depend on the partitions.
    past, future : Cells
        The cells before the cut, and one cell for each item that is new to the user after it.
    """

    priorities: np.ndarray
    past: Cells
    future: Cells


class Period(NamedTuple):
    """The summary of a log at one cut.

    Attributes
    ----------
    counts : array
        The result of `count_trends` at the cut.
    known_targets, cold_targets : (n_items,) float64 arrays
        How often each item is new to a user after the cut, among users with and without earlier
        cells. Each user's items sum to 1.
    sample : UserSample
    """

    counts: np.ndarray
    known_targets: np.ndarray
    cold_targets: np.ndarray
    sample: UserSample


def sample_event_times(tensor: Tensor) -> np.ndarray:
    """Return a sorted sample of the event times, clipped to `tensor.time_range`."""
    max_user_events = np.clip(MAX_USER_FRACTION * tensor.nnz, *MAX_USER_EVENTS_RANGE)
    fraction = min(TIME_SAMPLE_SIZE / tensor.nnz, 1)
    parts = tensor.events.map(_sample_times, fraction, float(max_user_events)).gather_values()
    first, last = tensor.require_times("A trend")
    return np.sort(np.concatenate(parts)).clip(first, last)


def _sample_times(events: Cells, fraction: float, max_user_events: float) -> np.ndarray:
    assert events.times is not None
    event_counts = np.diff(events.indptr)
    probabilities = fraction * max_user_events / np.maximum(event_counts, max_user_events)
    draws = draw_uniform(0, compute_pair_keys(events), events.times)
    is_sampled = draws < np.repeat(probabilities, event_counts)
    return events.times[is_sampled & (events.times != NO_TIME)]


def count_tensor_trends(tensor: Tensor, clock: TrendClock) -> np.ndarray:
    """Compute `count_trends` over all partitions of `tensor`."""
    return _map_reduce(tensor, _count_block, _add_arrays, tensor.shape[1], clock)


def _count_block(events: Cells, item_count: int, clock: TrendClock) -> np.ndarray:
    return count_trends(merge_repeated_cells(events), item_count, clock)


def select_past(events: Cells, cut: int) -> Cells:
    """Keep the events up to and including the time `cut`, and those with no time."""
    assert events.times is not None
    return filter_cells(events, events.times <= cut)


def summarize_period(
    tensor: Tensor, clock: TrendClock, end: int, sample_size: int, seed: int
) -> Period:
    """Summarize the events up to `clock.now`, and those from then until `end` inclusive."""

    def merge_periods(periods: Sequence[Period]) -> Period:
        *sums, samples = zip(*periods, strict=True)
        priorities, past, future = zip(*samples, strict=True)
        joined = UserSample(np.concatenate(priorities), *map(concatenate_blocks, (past, future)))
        sample = _take_sample(joined, np.arange(len(joined.priorities)), sample_size)
        counts, known_targets, cold_targets = map(_add_arrays, sums)
        return Period(counts, known_targets, cold_targets, sample)

    arguments = tensor.shape[1], clock, end, sample_size, seed
    return _map_reduce(tensor, _summarize_block, merge_periods, *arguments)


def _summarize_block(
    events: Cells, item_count: int, clock: TrendClock, end: int, sample_size: int, seed: int
) -> Period:
    assert events.times is not None
    is_new, is_known = np.zeros(len(events.items), bool), np.zeros(events.n_users, bool)
    arrays = map(require_contiguous, (events.indptr, events.items, events.values, events.times))
    _mark_new_pairs(*arrays, clock.now, end, np.full(item_count, -1, np.int32), is_new, is_known)
    future = filter_cells(events, is_new)
    future_counts = np.diff(future.indptr)
    known_targets, cold_targets = (
        np.bincount(
            future.items, np.repeat(mask / future_counts.clip(1), future_counts), item_count
        )
        for mask in (is_known, ~is_known)
    )
    priorities = draw_uniform(seed, np.arange(events.start, events.stop))
    eligible = np.flatnonzero(is_known & (future_counts > 0))
    sample = _take_sample(UserSample(priorities, events, future), eligible, sample_size)
    sample = sample._replace(past=merge_repeated_cells(select_past(sample.past, clock.now)))
    counts = count_trends(events, item_count, clock, cut=clock.now)
    return Period(counts, known_targets, cold_targets, sample)


@compile_kernel
def _mark_new_pairs(
    indptr: np.ndarray,
    items: np.ndarray,
    values: np.ndarray,
    times: np.ndarray,
    cut: int,
    end: int,
    last_user_by_item: np.ndarray,
    is_new: np.ndarray,
    is_known: np.ndarray,
) -> None:
    """Mark one positive event in (`cut`, `end`] of each (user, item) pair that has none before.

    `is_known` is set for the users who have an event up to `cut`.
    """
    for user in range(len(indptr) - 1):
        for event in range(indptr[user], indptr[user + 1]):
            if times[event] <= cut:
                is_known[user], last_user_by_item[items[event]] = True, user
        for event in range(indptr[user], indptr[user + 1]):
            if (
                times[event] <= end
                and values[event] > 0
                and last_user_by_item[items[event]] != user
            ):
                is_new[event], last_user_by_item[items[event]] = True, user


def _take_sample(sample: UserSample, eligible: np.ndarray, size: int) -> UserSample:
    users = eligible[np.argsort(sample.priorities[eligible])[:size]]
    past, future = take_users(sample.past, users), take_users(sample.future, users)
    return UserSample(sample.priorities[users], past, future)


def _add_arrays(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return reduce(np.add, arrays)


def _map_reduce[Result](
    tensor: Tensor,
    function: Callable[..., Result],
    combine: Callable[[list[Result]], Result],
    *arguments: object,
) -> Result:
    """Combine `function(events, *arguments)` of all partitions on the workers that hold them."""
    executor, blocks = tensor.events.get_location()
    results = executor.map(function, blocks, *arguments)
    return executor.gather(executor.tree_reduce(combine, results))
