"""Adding events to a model, in time that does not depend on its number of users."""

from dataclasses import replace

import numpy as np

from daskhoals.als.incremental_update import Remainder, compute_user_gram, refit_affected_rows
from daskhoals.als.kernels.fold_in import compute_gram
from daskhoals.data import Tensor
from daskhoals.data.label_encoding import IndexMapping
from daskhoals.data.label_extension import check_id_type, extend_labels
from daskhoals.data.reindexing import merge_cells, recode_cells
from daskhoals.kernels.block_construction import (
    concatenate_blocks,
    count_codes,
    merge_repeated_cells,
    take_array_rows,
)
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import renumber_keys
from daskhoals.kernels.visits import count_visits
from daskhoals.model.attribute_regression import add_deviations, shrink_users, weight_features
from daskhoals.model.construction import build_vectors, count_statistics
from daskhoals.model.event_batch import EventBatch, read_event_batch
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.label_growth import add_combinations, add_items
from daskhoals.model.popularity import count_popularity, replace_popularity
from daskhoals.model.type_aliases import Table
from daskhoals.model.user_data import UserData

# The user store is compacted once this fraction of the users has changed. That bounds its memory,
# and amortizes to a constant time per changed user.
MAX_CHANGED_USER_FRACTION = 0.125
# An item is solved again once it has gained one cell per this many, and so after every event while
# it has fewer. That bounds the amortized work per event, and leaves under 1% of its cells unused.
CELLS_PER_ITEM_SOLVE = 128
MIN_STATISTIC = 1e-9  # Below this, a statistic is the rounding error of a subtraction.


def add_events(model: FittedModel, events: Table | Tensor) -> FittedModel:
    """Return a model that includes `events`, with their users' and items' rows solved again."""
    model.check_history("An update")
    batch = read_event_batch(model, events)
    tensor, (user_mode, item_mode) = batch.tensor, model.dims[:2]
    check_id_type(model.user_store.first.new_ids, tensor.labels[user_mode], "events")
    check_id_type(model.item_ids, tensor.labels[item_mode], "events")
    items = extend_labels(model.item_ids, tensor.labels[item_mode])
    added = model.user_store.assign_keys(tensor.labels[user_mode])
    model, combinations = add_combinations(add_items(_advance_time(model, batch), items), tensor)
    model = replace(model, user_store=model.user_store.with_gram(model.objective))

    keys, user_codes = np.unique(added.keys, return_inverse=True)
    old, old_counts = model.user_store.gather_users(keys), model.item_counts
    assert old.cells is not None
    mapping = IndexMapping([user_codes, items.id_codes], combinations)
    cells = extend_history(model, old.cells, recode_cells([(batch.events, mapping)], len(keys)))
    users = old._replace(cells=cells, counts=np.diff(cells.indptr))
    model = _replace_cells(model, old.cells, cells)
    if model.has_factors:
        due_items = _select_due_items(items.id_codes, tensor.item_counts, old_counts, model)
        solved_users = np.sort(user_codes[tensor.user_counts > 0])
        model, users = _solve_rows(model, keys, users, old.counts, solved_users, due_items)
    store = model.user_store.assign_users(keys, users, added, model.objective)
    if store.changed_count > MAX_CHANGED_USER_FRACTION * len(store.first):
        store = store.merged
    return replace(model, user_store=store, items=model.items.merge_patches())


def extend_history(model: FittedModel, history: Cells | None, events: Cells) -> Cells:
    """Merge sorted `events` into the `history` of the same users, in the codes of `model`."""
    if history is None or not len(history.items):
        cells, history = merge_repeated_cells(events), None
    elif events.n_users == 1:  # This is several times faster for a session.
        cells = merge_repeated_cells(sort_user_events(concatenate_blocks([history, events])))
    else:
        users, items, combinations = map(
            np.arange, (events.n_users, model.n_items, len(model.combinations))
        )
        identity = IndexMapping([users, items], combinations)
        cells = merge_cells([(history, identity), (events, identity)], events.n_users)
    if not model.visit_half_lives:
        return cells
    return cells._replace(visits=count_visits(cells, events, model.visit_half_lives, history))


def sort_user_events(events: Cells) -> Cells:
    """Sort all entries of `events` as those of one user."""
    order = np.lexsort((events.items, events.contexts))
    return Cells(0, np.array([0, len(order)]), *take_array_rows(events.entry_arrays, order))


def _advance_time(model: FittedModel, batch: EventBatch) -> FittedModel:
    """Decay the statistics, and the cells if they have a half-life, to the end of `batch`."""
    advanced, items = (
        replace(model, time_range=batch.time_range, clock_state=batch.clock_state),
        model.items,
    )
    if batch.decay_factor != 1:
        # A cell's popularity is capped, so it does not decay in proportion and is counted again.
        store = model.user_store.decay(batch.decay_factor)
        advanced = replace(advanced, user_store=store, items=replace(items, popularity=None))
    statistics = {
        signal.name: signal.decay_statistics(
            items.statistics[signal.name], advanced.now - model.now
        )
        for signal in model.signals
        if signal.name in items.statistics
    }
    popularity = (model if batch.decay_factor == 1 else advanced).popularity
    return replace(advanced, items=replace(items, popularity=popularity, statistics=statistics))


def _replace_cells(model: FittedModel, removed: Cells, added: Cells) -> FittedModel:
    """Adjust every sum over users, given all cells of some users before and after a change."""
    item_counts, combination_counts = model.item_counts.copy(), model.combination_counts.copy()
    for cells, sign in (removed, -1), (added, 1):
        np.add.at(item_counts, cells.items, sign)
        np.add.at(combination_counts, cells.contexts, sign)
    before, after = (
        count_popularity(cells, len(model.combinations), model.n_items, bool(model.half_life))
        for cells in (removed, added)
    )
    popularity = replace_popularity(model.popularity, before, after)

    # The items are renumbered, so that the statistics of a few users have few rows.
    codes, indices = renumber_keys(np.concatenate([removed.items, added.items]), model.n_items)
    scope, statistics = model.scope._replace(item_count=len(codes)), {}
    old_counts, new_counts = (
        count_statistics(cells._replace(items=items), model.signals, scope)
        for cells, items in zip((removed, added), np.split(indices, [len(removed.items)]))
    )
    for name, totals in model.items.statistics.items():
        rows = totals[codes] - old_counts[name] + new_counts[name]
        statistics[name] = totals.copy()
        statistics[name][codes] = np.where(np.abs(rows) < MIN_STATISTIC, 0, rows)
    items = replace(model.items, counts=item_counts, popularity=popularity, statistics=statistics)
    return replace(model, combination_counts=combination_counts, items=items)


def _select_due_items(
    items: np.ndarray, batch_counts: np.ndarray, old_counts: np.ndarray, model: FittedModel
) -> np.ndarray:
    """Return those `items`, with `batch_counts` cells in the batch, that are due to be solved.

    The rule needs no state: an item is due when its count crosses a point of a geometric series.
    """
    new_counts = model.item_counts[items]
    old_steps, new_steps = np.floor(
        CELLS_PER_ITEM_SOLVE * np.log1p([old_counts[items], new_counts])
    )
    is_due = (new_counts <= CELLS_PER_ITEM_SOLVE * batch_counts) | (new_steps > old_steps)
    return np.sort(items[is_due & (batch_counts > 0)])


def _solve_rows(
    model: FittedModel,
    keys: np.ndarray,
    users: UserData,
    old_counts: np.ndarray,
    solved: np.ndarray,
    items: np.ndarray,
) -> tuple[FittedModel, UserData]:
    """Solve `items`, and the indices `solved` of `users`, whose new cells are not yet stored.

    The problem holds only `users`, the other users of `items`, and the items of them all.
    """
    store, table, objective = model.user_store, model.items, model.objective
    others = store.gather_users(np.setdiff1d(store.find_item_users(items, len(table)), keys))
    joined = UserData.from_parts([users, others])
    assert joined.cells is not None and store.gram is not None
    codes, indices = renumber_keys(joined.cells.items, len(table))
    item_rows, biases = table.factor.take(codes), table.biases
    local = model.build_decomposition(joined, item_rows, None if biases is None else biases[codes])
    stored_counts = np.concatenate([old_counts, others.counts])
    remainder = Remainder(
        store.gram - compute_user_gram(joined.rows, stored_counts, objective),
        table.gram - compute_gram(item_rows),
        model.combination_counts - count_codes(joined.cells.contexts, len(model.combinations)),
    )
    local_items, cells = codes.searchsorted(items), joined.cells._replace(items=indices)
    local = refit_affected_rows(
        local, objective, model.combinations, cells, solved, local_items, remainder
    )

    local_biases = local.biases and local.biases.items
    if model.item_regression and table.features and not objective.has_preferences:
        described = local_items[table.features.has_row[items]]
        encoded = table.features.encoding.matrix[codes[described]]
        weighted = weight_features(encoded, model.item_regression.feature_scales)
        arrays = table.counts[codes], local.items, local_biases
        add_deviations(model.item_regression, weighted, described, *arrays)
    users = users._replace(rows=local.users[: len(keys)].copy())
    if biases is not None and local.biases:
        users = users._replace(biases=local.biases.users[: len(keys)].copy())
        biases = biases.copy()
        biases[codes] = local.biases.items
    if model.user_regression:
        features = store.gather_features(keys)
        shrink_users(model.mark_cold_users(users), features, model.user_regression, solved)
    factor = table.factor.assign_rows(items, local.items[local_items])
    model = replace(model, items=replace(table, factor=factor, biases=biases))
    return build_vectors(model, items), users
