"""Recommendations from events that are not in the model (fold-in). The model is unchanged."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import pandas as pd

from daskhoals.data import Tensor, Vocabulary
from daskhoals.data.io.dataframe import get_column_names
from daskhoals.data.label_encoding import IndexMapping
from daskhoals.data.label_extension import invert_codes
from daskhoals.data.reindexing import recode_cells
from daskhoals.data.schema import has_column
from daskhoals.errors import InputError
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.item_lists import take_users
from daskhoals.model.attribute_regression import shrink_users
from daskhoals.model.event_batch import EventBatch, read_event_batch
from daskhoals.model.fitted_model import ITEM_CACHES, FittedModel
from daskhoals.model.inputs import as_column, as_frame, as_ids, collect_columns, is_table
from daskhoals.model.type_aliases import ContextSpec, IdArray, Ids, Records, Table
from daskhoals.model.updates import extend_history
from daskhoals.model.user_data import UserData
from daskhoals.serving.filters import Filters
from daskhoals.serving.recommend import recommend_for_codes
from daskhoals.serving.session import Columns, read_session

# The placeholder ID for events without a user column. It never appears in a result.
ANONYMOUS_USER_ID = "(visitor)"
_ANONYMOUS_IDS = as_column([ANONYMOUS_USER_ID])


def recommend_from(
    model: FittedModel,
    events: Table | Tensor | Records | Ids,
    n: int,
    context: ContextSpec,
    filters: Filters,
    join: bool,
) -> pd.DataFrame:
    """Solve user factors from `events`, and return the top `n` items for those users."""
    name, model = model.schema.user, model.for_sessions
    table = _to_event_table(model, events)
    session = read_session(model, table, join) if isinstance(table, pd.DataFrame | dict) else None
    if session is not None:
        anonymous = session.user is None
    else:
        if isinstance(table, dict):
            table = pd.DataFrame({key: as_column(values) for key, values in table.items()})
        anonymous = not isinstance(table, Tensor) and not has_column(get_column_names(table), name)
    if anonymous and filters.candidate_pairs is not None:
        raise InputError(
            f"items holds user-item pairs, but events has no column {name!r}. Pass a list of "
            "item IDs as items, or add that column to events."
        )
    if session is None:
        model, users, ids, codes = _fold_in_table(model, cast(Table, table), anonymous, join)
    else:
        ids, codes = _to_id_column(session.user), np.zeros(1, int)
        users = _solve_users(model, session.cells, None if anonymous else ids)
    return recommend_for_codes(
        model, users, codes, {name: ids}, None, n, context, filters, returns_ids=not anonymous
    )


def _to_id_column(user: Hashable | None) -> IdArray:
    """Return the ID of a session as a column. For an integer, ``as_column`` is far slower."""
    if user is None:
        return _ANONYMOUS_IDS
    return as_column([user]) if isinstance(user, str) else np.array([user], np.int64)


def _fold_in_table(
    model: FittedModel, table: Table | Tensor, anonymous: bool, join: bool
) -> tuple[FittedModel, UserData, IdArray, np.ndarray]:
    """Solve the users of any table. Return the extended model, the users, their IDs and codes."""
    name = model.schema.user
    if anonymous:
        table = as_frame(model, table, "events", [model.schema.item]).assign(
            **{name: ANONYMOUS_USER_ID}
        )
    if isinstance(table, pd.DataFrame) and table.empty:
        ids = as_column([ANONYMOUS_USER_ID] * anonymous)
        return model, model.get_users([ANONYMOUS_USER_ID])[0], ids, np.full(len(ids), -1)
    batch = read_event_batch(model, table, is_request=True)
    if model.schema.time and not batch.tensor.schema.time and isinstance(table, pd.DataFrame):
        batch = _order_by_row(model, batch, table)
    labels, codes = batch.tensor.labels[name].array, np.flatnonzero(batch.tensor.user_counts)
    model, cells = _build_cells(model, batch, join and not anonymous)
    return (
        model,
        _solve_users(model, cells, None if anonymous else labels),
        labels.take(codes),
        codes,
    )


def _order_by_row(model: FittedModel, batch: EventBatch, table: pd.DataFrame) -> EventBatch:
    """Give the cells of a `table` without times the times of their rows, as `read_session` does."""
    if not model.scores_need_cells:
        return batch
    frame, cells, modes = as_frame(model, table, "events", []), batch.events, model.dims[:2]
    users, items = (Vocabulary(batch.tensor.labels[mode]).get_codes(frame[mode]) for mode in modes)
    steps = pd.Series(users).groupby(users).cumcount() + 1
    last_steps = steps.groupby(users << 32 | items).max()
    keys = cells.compute_row_indices().astype(np.int64) << 32 | cells.items
    times = cells.times + last_steps.reindex(keys, fill_value=0).to_numpy()
    return batch._replace(events=cells._replace(times=times))


def _to_event_table(
    model: FittedModel, events: Table | Tensor | Records | Ids
) -> Table | Tensor | Columns:
    """Convert dicts or item IDs to columns of events. Return a table or a tensor unchanged."""
    if is_table(events):
        return events
    if isinstance(events, Tensor):
        return events
    if isinstance(events, Iterator):
        events = list(events)
    if isinstance(events, Mapping) or (
        isinstance(events, Sequence) and any(isinstance(event, Mapping) for event in events)
    ):
        return collect_columns(events, "events")
    return {model.schema.item: as_ids(events, "events")}


def _build_cells(model: FittedModel, batch: EventBatch, join: bool) -> tuple[FittedModel, Cells]:
    """Return the model extended by any new combinations, and the batch's cells in its codes."""
    labels = batch.tensor.labels
    user_codes = np.arange(batch.tensor.shape[0], dtype=np.int32)
    items = model.item_ids.get_codes(labels[model.schema.item])
    items = np.where(model.known_items[items], items, -1)
    model, combinations = _map_combinations(model, batch.tensor)
    mapping = IndexMapping([user_codes, items], combinations)
    events, history = recode_cells([(batch.events, mapping)], len(user_codes)), None
    if join and model.keeps_history:
        known_users, codes = model.get_users(labels[model.schema.user].array)
        assert known_users.cells is not None
        history = batch.apply_decay(take_users(known_users.cells, codes))
    return model, extend_history(model, history, events)


def _map_combinations(model: FittedModel, tensor: Tensor) -> tuple[FittedModel, np.ndarray]:
    """Return the extended model, and its code for each combination of `tensor` (-1 if unused)."""
    contexts, used = model.contexts, tensor.combination_counts > 0
    levels = np.empty((used.sum(), len(contexts.modes)), np.int32)
    for axis, (mode, batch_codes) in enumerate(zip(contexts.modes, tensor.combinations[used].T)):
        codes = contexts.get_level_codes(axis, tensor.labels[mode].take(batch_codes))
        # A time-derived level that is not in the training data maps to the most frequent level.
        levels[:, axis] = np.where(codes < 0, contexts.level_fractions[axis].argmax(), codes)

    if len(new_combinations := np.unique(levels[contexts.find_combinations(levels) < 0], axis=0)):
        count = len(model.combinations) + len(new_combinations)
        codes = np.arange(len(model.combinations), dtype=np.int32)
        popularity = model.popularity.take_rows(invert_codes(codes, count))
        model = replace(
            model,
            combinations=np.r_[model.combinations, new_combinations],
            combination_counts=np.pad(model.combination_counts, (0, len(new_combinations))),
            items=replace(model.items, popularity=popularity),
        ).reuse_caches(model, *ITEM_CACHES)
    combination_codes = np.full(len(used), -1)
    combination_codes[used] = model.contexts.find_combinations(levels)
    return model, combination_codes


def _solve_users(model: FittedModel, cells: Cells, ids: IdArray | None) -> UserData:
    """Solve the factor rows and biases of the users in `cells`, with all other factors fixed."""
    rows, biases = np.zeros((cells.n_users, 0), np.float32), None
    if model.has_factors:
        rows, biases = model.fold_in.solve_users(cells)
    users = model.mark_cold_users(
        UserData(rows, biases, cells.indptr[1:] - cells.indptr[:-1], cells)
    )
    if model.user_regression and ids is not None:
        features = model.user_store.gather_features(model.user_store.get_keys(ids))
        shrink_users(users, features, model.user_regression, np.arange(cells.n_users))
    return users
