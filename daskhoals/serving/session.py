"""A short session of one user, read directly into a model's codes.

Building a ``Tensor`` takes ten times as long as a request. This reader accepts only plain, valid
values, and returns None for anything else, so that every conversion, warning and error remains
that of the general reader.
"""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from daskhoals.data import Schema
from daskhoals.data.io.dataframe import to_arrow
from daskhoals.data.io.parsing import MAX_VALUE
from daskhoals.data.label_encoding import combine_chunks
from daskhoals.data.schema import has_column
from daskhoals.data.timestamps import (
    CALENDAR,
    check_unix_times,
    compute_bin_codes,
    compute_calendar_codes,
    find_time_extremes,
    to_seconds,
)
from daskhoals.kernels.block_construction import (
    NO_TIME,
    filter_cells,
)
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.item_lists import take_users
from daskhoals.model.event_batch import apply_session_clock, decay_cells, get_latest_time
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.inputs import as_column
from daskhoals.model.type_aliases import IdArray
from daskhoals.model.updates import extend_history, sort_user_events

# The loops of this reader take about 3 microseconds per event, so beyond this many events the
# general reader is as fast.
MAX_SESSION_LENGTH = 512
MAX_INTEGER_ID = np.iinfo(np.int64).max

type Columns = dict[str, list[Hashable] | IdArray]


class Session(NamedTuple):
    """The cells of one user, whose ID is None if the events have no user column."""

    user: Hashable | None
    cells: Cells


def read_session(model: FittedModel, table: pd.DataFrame | Columns, join: bool) -> Session | None:
    """Read the events of one user, or return None if they need the general reader.

    With `join`, the result includes the user's stored history.
    """
    schema = model.schema
    names = tuple(table.columns.tolist() if isinstance(table, pd.DataFrame) else table)
    if not _has_exact_columns(schema, names):
        return None
    if not 0 < len(item_column := table[schema.item]) <= MAX_SESSION_LENGTH:
        return None
    item_ids, user = _to_list(item_column), None
    if schema.user in names:
        user_ids = _to_list(table[schema.user])
        if not _are_plain_ids(user_ids) or len(set(user_ids)) > 1:
            return None
        user = user_ids[0]
    values = [1.0] * len(item_ids)
    if schema.value_name and schema.value_name in names:
        values = _to_list(table[schema.value_name])
        if not all(type(value) in (int, float) and abs(value) < MAX_VALUE for value in values):
            return None
    times = None
    has_times = schema.time is not None and schema.time in names
    if not _are_plain_ids(item_ids) or (
        has_times and (times := _read_times(schema, table)) is None
    ):
        return None
    if (contexts := _read_combinations(model, table, times, len(item_ids))) is None:
        return None

    items = model.item_ids.get_codes(item_ids).astype(np.int32)
    weights = None if schema.implicit else np.ones(len(items), np.float32)
    indptr = np.array([0, len(items)])
    events = Cells(0, indptr, contexts, items, np.array(values, np.float32), weights, times)
    events, decay_factor = _apply_clock(model, events)
    if not (is_known := model.known_items[items] & (items >= 0)).all():
        events = filter_cells(events, is_known)
    history = None
    if join and user is not None and model.keeps_history:
        users, codes = model.get_users([user])
        assert users.cells is not None
        history = decay_cells(take_users(users.cells, codes), decay_factor)
    return Session(user, extend_history(model, history, sort_user_events(events)))


@lru_cache
def _has_exact_columns(schema: Schema, names: tuple[Hashable, ...]) -> bool:
    """Return whether the required columns exist, and no column matches only approximately."""
    optional = [schema.user, schema.time, schema.value_name]
    required = [schema.item, *([] if schema.implicit else [schema.value_name])]
    required += [
        mode for mode in schema.context if mode not in schema.derived or schema.time not in names
    ]
    return (
        len(set(names)) == len(names)
        and all(name in names for name in required)
        and all(name in names for name in optional if has_column(names, name))
        # An optional field of a nested column needs the general reader.
        and all(name in names or name.partition(".")[0] not in names for name in optional if name)
    )


def _to_list(column: pd.Series | IdArray | list) -> list:
    if isinstance(column, np.ndarray) and column.dtype.kind in "mM":
        return list(column)  # `tolist` would turn nanoseconds into integers.
    return column if isinstance(column, list) else column.tolist()


def _are_plain_ids(ids: list[Any]) -> bool:
    """Return whether `ids` are all non-empty strings or all 64-bit integers."""
    if type(ids[0]) is str:
        return all(type(label) is str and label for label in ids)
    return all(
        (type(label) is int or type(label) is np.int64) and -MAX_INTEGER_ID < label < MAX_INTEGER_ID
        for label in ids
    )


def _read_times(schema: Schema, table: pd.DataFrame | Columns) -> np.ndarray | None:
    """Return the Unix seconds of the events, or None if a time is missing or invalid."""
    name = str(schema.time)
    series = table[name]
    series = series if isinstance(series, pd.Series) else pd.Series(as_column(series), copy=False)
    is_naive = isinstance(series.dtype, np.dtype) and series.dtype.kind == "M"
    if isinstance(series.dtype, pd.DatetimeTZDtype) or (is_naive and schema.timezone == "UTC"):
        seconds = np.asarray(series.array, "M8[s]").view(np.int64)
        return None if seconds.min() == NO_TIME else seconds
    column = combine_chunks(to_arrow(series, name, schema))
    seconds, _ = to_seconds(column, schema.timezone, schema.time_format)
    if seconds.min() == NO_TIME:
        return None
    if schema.time_format is None:
        check_unix_times(find_time_extremes(column, seconds), name)
    return seconds


def _read_combinations(
    model: FittedModel, table: pd.DataFrame | Columns, times: np.ndarray | None, event_count: int
) -> np.ndarray | None:
    """Return each event's combination, or None if a level or a combination is not in the model."""
    schema, columns = model.schema, []
    for mode, vocabulary in zip(schema.context, model.contexts.levels):
        if times is None or mode not in schema.derived:
            levels = _to_list(table[mode])
            if not (_are_plain_ids(levels) or set(map(type, levels)) == {bool}):
                return None
        elif mode in CALENDAR:
            indices = compute_calendar_codes(mode, times, schema.timezone)
            levels = [CALENDAR[mode].levels[index] for index in indices.tolist()]
        else:
            levels = compute_bin_codes(times, schema.n_bins, *schema.bin_range or (0, 0)).tolist()
        codes = {level: vocabulary.get_code(str(level)) for level in set(levels)}
        columns.append([codes[level] for level in levels])
    rows = zip(*columns) if columns else [()] * event_count
    combinations = [model.contexts.code_by_levels.get(row, -1) for row in rows]
    return None if -1 in combinations else np.array(combinations, np.int32)


def _apply_clock(model: FittedModel, events: Cells) -> tuple[Cells, float]:
    """Return `events` with their final times and decay, and the decay factor of the history."""
    if not model.schema.time:
        return events, 1.0
    if events.times is None:
        items = events.items.tolist()
        last_rows = dict(zip(items, range(len(items))))
        steps = np.array([last_rows[item] + 1 for item in items]) * model.scores_need_cells
        return events._replace(times=get_latest_time(model.time_range) + steps), 1.0
    return apply_session_clock(model, events)
