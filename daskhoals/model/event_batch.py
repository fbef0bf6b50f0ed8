"""New events, read into cells that can be merged with a model's history."""

import zlib
from typing import NamedTuple

import numpy as np
import pandas as pd

from daskhoals.data import Tensor
from daskhoals.data.reindexing import read_with_schema
from daskhoals.data.tensor import decay_events
from daskhoals.data.time_range import (
    GAP_FACTOR,
    HOUR,
    LATEST_USER_COUNT,
    MAX_GAP,
    MIN_USER_COUNT,
    PLAUSIBLE_TIMES,
    find_confirmed_time,
    is_followed_by_gap,
    mask_range,
    merge_latest_times,
    summarize_times,
    warn_about_outliers,
)
from daskhoals.kernels.block_construction import NO_TIME, concatenate_blocks
from daskhoals.kernels.cells import Cells
from daskhoals.model.construction import clip_times
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.type_aliases import Table
from daskhoals.model.user_data import decay_cells

# A user's key is a hash of the ID with so few bits that it does not identify the user.
USER_KEY_MASK = 0xFFFF
# This many of a batch's latest unconfirmed times keep their order, one second apart.
MAX_ORDERED_TIMES = 64


class ClockState(NamedTuple):
    """The fields of ``FittedModel.clock_state``, which is a plain tuple.

    `latest` has the (key, time) of the latest users of updates, including unconfirmed times.
    `offset` is the number of seconds after the model's time that unconfirmed events have taken.
    """

    latest: tuple
    offset: int


class EventBatch(NamedTuple):
    """New events in the codes of their tensor.

    `decay_factor` is the time decay of the model's cells between its latest time and the batch's.
    `time_range` and `clock_state` are those of the model after an update with the batch.
    """

    tensor: Tensor
    events: Cells
    time_range: tuple[int, ...] | None
    decay_factor: float
    clock_state: tuple | None

    def apply_decay(self, cells: Cells) -> Cells:
        """Decay `cells` of the model to the end of this batch."""
        return decay_cells(cells, self.decay_factor)


def get_latest_time(time_range: tuple[int, ...] | None) -> int:
    """Return the time that an event without one is given."""
    return time_range[1] if time_range else NO_TIME


def read_event_batch(
    model: FittedModel, events: Table | Tensor, is_request: bool = False
) -> EventBatch:
    """Read `events` with the model's schema. Events without a time get the model's latest time.

    With `is_request`, the events will not be stored, so each user's times are kept as they are.
    """
    tensor = read_with_schema(model.schema, events)
    time_range, decay_factor, state = model.time_range, 1.0, model.clock_state
    if not (model.schema.time and tensor.schema.time):
        cells = tensor.gather_cells()
        times = np.full(len(cells.items), get_latest_time(time_range))
        cells = cells._replace(times=times if model.schema.time else None)
        return EventBatch(tensor, cells, time_range, decay_factor, state)
    cells = concatenate_blocks(tensor.events.gather_values())
    if model.time_range is None:
        time_range = tensor.time_range
        cells = clip_times(cells, time_range)
    elif is_request and np.count_nonzero(tensor.user_counts) == 1:
        cells, decay_factor = apply_session_clock(model, cells)
    else:
        cells, time_range, state = _apply_shared_clock(model, tensor, cells, is_request)
        decay_factor = _compute_decay_factor(model, time_range[1])
    return EventBatch(tensor, cells, time_range, decay_factor, state)


def apply_session_clock(model: FittedModel, events: Cells) -> tuple[Cells, float]:
    """Decay one user's `events` to their own end, and return the decay factor of the history.

    The times need no confirmation, because they affect no other user.
    """
    assert events.times is not None
    if model.time_range is None:
        return events, 1.0
    first, now = _extend_range(model.time_range, events.times)[1]
    if (start := int(events.times.min())) > now:  # The user's clock is wrong by decades.
        times = events.times - (start - now - 1)
        events, (first, now) = events._replace(times=times), _extend_range((first, now), times)[1]
    if model.half_life:
        events = decay_events(events, model.half_life, first, now)
    return clip_times(events, (first, now)), _compute_decay_factor(model, now)


def _compute_decay_factor(model: FittedModel, now: int) -> float:
    return 0.5 ** ((now - get_latest_time(model.time_range)) / (model.half_life or np.inf))


def _extend_range(
    time_range: tuple[int, ...], times: np.ndarray
) -> tuple[np.ndarray, tuple[int, int]]:
    """Mask the `times` that are not placeholders, and extend `time_range` by them."""
    first, last = time_range
    is_valid = mask_range(times, (first - MAX_GAP, last + MAX_GAP))
    if not is_valid.any():  # The model may be over ten years old.
        is_valid = mask_range(times, (last, PLAUSIBLE_TIMES[1]))
    valid_times = times[is_valid]
    extended = int(valid_times.min(initial=first)), int(valid_times.max(initial=last))
    if len(outliers := times[~is_valid & (times != NO_TIME)]):
        warn_about_outliers((int(outliers.min()), int(outliers.max())), extended)
    return is_valid, extended


def _apply_shared_clock(
    model: FittedModel, tensor: Tensor, events: Cells, is_request: bool
) -> tuple[Cells, tuple[int, int], tuple]:
    """Return the `events` of `tensor` decayed to the confirmed time, the range and the state."""
    assert model.time_range is not None and events.times is not None
    is_valid, (first, _) = _extend_range(model.time_range, events.times)
    users, ids = events.compute_row_indices(), tensor.labels[model.schema.user]
    now, state = _advance_clock(model, events.times[is_valid], users[is_valid], ids)
    times, is_unconfirmed = np.minimum(events.times, now), is_valid & (events.times > now)
    leads = np.zeros(events.n_users, np.int64)  # How far each user's own clock is ahead of `now`.
    if is_request:
        times[is_unconfirmed] = events.times[is_unconfirmed]
        np.maximum.at(leads, users[is_unconfirmed], times[is_unconfirmed] - now)
    elif is_unconfirmed.any():
        distinct, ranks = np.unique(events.times[is_unconfirmed], return_inverse=True)
        steps = 1 + np.maximum(ranks - max(len(distinct) - MAX_ORDERED_TIMES, 0), 0)
        times[is_unconfirmed] += state.offset + steps
        state = state._replace(offset=state.offset + int(steps.max()))
    if model.half_life:
        shifted = events._replace(times=np.maximum(times, first) - leads[users])
        events = decay_events(shifted, model.half_life, NO_TIME, now)
    return events._replace(times=times), (first, now), tuple(state)


def _advance_clock(
    model: FittedModel, times: np.ndarray, users: np.ndarray, ids: pd.Index
) -> tuple[int, ClockState]:
    """Return the model's time and state after events at `times`, whose `users` index `ids`."""
    assert model.time_range is not None
    first, previous = model.time_range
    state = ClockState(*model.clock_state or (((-1, previous), (-2, previous)), 0))
    new_latest = summarize_times(
        times, users, lambda code: zlib.crc32(str(ids[code]).encode()) & USER_KEY_MASK
    ).latest
    latest = merge_latest_times([*state.latest, *new_latest])
    latest_times = [time for _, time in latest]
    mean_gap = (previous - first) / max(model.combination_counts.sum(), 1)
    tolerance = int(max(LATEST_USER_COUNT * mean_gap, GAP_FACTOR * HOUR))
    now = find_confirmed_time(latest_times, tolerance)
    if model.n_users < MIN_USER_COUNT:
        now = latest_times[0]
    elif is_followed_by_gap(now + tolerance, times, tolerance):
        now = int(times[times <= now + tolerance].max(initial=now))
    now = max(now, previous)
    if mask_range(times, (previous, now)).any():
        # Events still arrive at the model's time, so later times must not confirm a future one.
        latest = [(key, time) for key, time in latest if time <= now]
    elif len(latest) > 2:
        # The stream is sparser than the log: two users suffice, and their gap is the tolerance.
        last, second, third = latest_times[:3]
        is_regular = latest[0] in new_latest and last - second <= GAP_FACTOR * (second - third)
        now = max(now, last if is_regular else second)
    return now, ClockState(tuple(latest), state.offset if now == previous else 0)
