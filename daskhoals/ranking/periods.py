"""Rolling validation periods: what was known at a cut in time, and what happened after it."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from daskhoals.data import Tensor
from daskhoals.kernels.block_construction import NO_TIME, concatenate_blocks, filter_cells
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.hashing import compute_pair_keys, draw_uniform
from daskhoals.kernels.item_lists import take_users
from daskhoals.model.construction import reduce_blocks
from daskhoals.model.signal import Scope

# The validation periods begin at these quantiles of the event times.
CUT_QUANTILES = (0.86, 0.93)
# Quantiles of the event times come from a sample of about this size, in which the shortest
# half-life still has 100 events.
TIME_SAMPLE_SIZE = 50_000
# In that sample, a user weighs at most as much as this fraction of the cells, within these bounds.
# Otherwise a bot's burst would hold the latest quantiles, and so set the half-lives and the cuts.
MAX_USER_FRACTION, MAX_USER_EVENTS_RANGE = 0.005, (50, 1000)


class Period(NamedTuple):
    """A sample of the users who are active in a period, and the counts of all of them.

    Attributes
    ----------
    priorities : (n_users,) float64 array
        A hash of each user, so that the sample does not depend on the partitions.
    groups : (n_users, 2 * n_actions) bool array
        The actions that each user took in the period: first for known users, then for new ones.
    past, future : Cells
        The users' events before the period, and their positive events in it.
    counts : (2, n_items, n_actions) float64 array
        How often known users, and new users, took each item. Each user's events sum to 1.
    """

    priorities: np.ndarray
    groups: np.ndarray
    past: Cells
    future: Cells
    counts: np.ndarray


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


def list_periods(times: np.ndarray, now: int) -> list[tuple[int, int]]:
    """Return the time before each period, and its last time, given a sample of event `times`."""
    cuts = np.unique(np.quantile(times, CUT_QUANTILES, method="lower"))
    return list(pairwise([*cuts[cuts < now].tolist(), now]))


def select_past(events: Cells, cut: int) -> Cells:
    """Keep the events up to and including the time `cut`, and those with no time."""
    assert events.times is not None
    return filter_cells(events, events.times <= cut)


def sample_period(
    tensor: Tensor, scope: Scope, bounds: tuple[int, int], size: int, seed: int
) -> Period:
    """Sample up to `size` users for each of the groups of a period."""
    combine = partial(_merge_samples, size=size)
    return reduce_blocks(tensor.events, _sample_block, combine, scope, bounds, size, seed)


def _sample_block(
    events: Cells, scope: Scope, bounds: tuple[int, int], size: int, seed: int
) -> Period:
    assert events.times is not None
    (cut, end), shape = bounds, (2, scope.item_count, scope.action_count)
    future = filter_cells(
        events, (cut < events.times) & (events.times <= end) & (events.values > 0)
    )
    is_new = np.diff(np.flatnonzero(events.times <= cut).searchsorted(events.indptr)) == 0
    users, actions = future.compute_row_indices(), scope.combination_actions[future.contexts]
    groups = np.zeros((events.n_users, 2 * scope.action_count), bool)
    groups[users, is_new[users] * scope.action_count + actions] = True
    keys = np.ravel_multi_index((is_new[users].astype(int), future.items, actions), shape)
    counts = np.bincount(keys, 1 / np.diff(future.indptr)[users], np.prod(shape)).reshape(shape)
    priorities = draw_uniform(seed, np.arange(events.start, events.stop))
    sample = _take_sample(Period(priorities, groups, events, future, counts), size)
    return sample._replace(past=select_past(sample.past, cut))


def _merge_samples(samples: Sequence[Period], size: int) -> Period:
    priorities, groups, past, future, counts = zip(*samples, strict=True)
    merged = Period(
        np.concatenate(priorities),
        np.concatenate(groups),
        concatenate_blocks(past),
        concatenate_blocks(future),
        sum(counts[1:], counts[0]),
    )
    return _take_sample(merged, size)


def _take_sample(period: Period, size: int) -> Period:
    order = np.flatnonzero(period.groups.any(axis=1))
    order = order[np.argsort(period.priorities[order])]
    groups = period.groups[order]
    groups &= groups.cumsum(axis=0) <= size
    users, groups = order[groups.any(axis=1)], groups[groups.any(axis=1)]
    past, future = take_users(period.past, users), take_users(period.future, users)
    return Period(period.priorities[users], groups, past, future, period.counts)
