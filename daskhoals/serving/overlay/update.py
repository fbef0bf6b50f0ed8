"""Adding events to an ``OverlayModel``, in time that does not depend on its number of users."""

from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from daskhoals.als.incremental_update import Remainder, compute_user_gram, refit_affected_rows
from daskhoals.als.kernels.fold_in import compute_gram
from daskhoals.data import Tensor, Vocabulary
from daskhoals.data.label_encoding import IndexMapping
from daskhoals.data.label_extension import extend_labels
from daskhoals.data.reindexing import merge_cells
from daskhoals.kernels.block_construction import count_codes
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import renumber_keys
from daskhoals.serving.content_rows import apply_item_attributes
from daskhoals.serving.event_batch import EventBatch
from daskhoals.serving.feature_updates import add_items
from daskhoals.serving.model import FittedModel
from daskhoals.serving.overlay.model import OverlayModel
from daskhoals.serving.overlay.user_store import UserRows, UserStore
from daskhoals.serving.popularity import count_popularity, replace_popularity

# A model with fewer cells is copied about as fast as an overlay is updated, and then serves faster.
MIN_OVERLAY_CELL_COUNT = 100_000
# An update that leaves more than this fraction of the users changed rebuilds the whole model. That
# bounds the overlay's memory, and amortizes to a constant time per changed user.
MAX_CHANGED_USER_FRACTION = 0.125
# The same for the item factor, whose patch is copied and indexed by every update.
MAX_PATCHED_ITEM_FRACTION = 0.0625
# An item is solved again once it has gained one cell per this many, and so after every event while
# it has fewer. That bounds the amortized work per event, and leaves under 1% of its cells unused.
CELLS_PER_ITEM_SOLVE = 128
# Solving an item copies the rows and cells of its users. If a batch's items have more cells than
# both of these limits, a rebuild takes less memory.
MAX_SOLVED_CELLS_PER_USER = 0.25
MIN_REBUILD_CELL_COUNT = 100_000


class BatchKeys(NamedTuple):
    """The key of each user of a batch, the IDs that are new, and their keys."""

    keys: np.ndarray
    new_ids: Vocabulary
    new_keys: np.ndarray


def supports_overlay(model: FittedModel) -> bool:
    """Return whether `model` is large, and an event changes only its own user and item.

    A time decay changes every cell, a reranker derives its terms from all cells, and a user
    regression predicts rows that are not stored.
    """
    return (
        model.cells is not None
        and model.combination_counts.sum() >= MIN_OVERLAY_CELL_COUNT
        and model.reranker is None
        and model.user_regression is None
        and not (model.half_life and np.isfinite(model.half_life))
        and all(model.labels[mode].dtype.kind in "iuO" for mode in model.dims[:2])
    )


def add_to_overlay(model: FittedModel, batch: EventBatch) -> OverlayModel | None:
    """Return `model` with the events of `batch`, or None if they need a rebuild of the model.

    A rebuild is needed for many users, a new context combination, or IDs of another type.
    """
    tensor = batch.tensor
    changed_count, user_count = tensor.shape[0], model.n_users
    if isinstance(model, OverlayModel):
        changed_count += model.user_store.changed_count
        user_count = len(model.user_store.segments[0])
    if changed_count > MAX_CHANGED_USER_FRACTION * user_count:
        return None
    if (combinations := _find_combinations(model, tensor)) is None:
        return None
    overlay = OverlayModel.from_model(model)
    items = extend_labels(overlay.item_ids, tensor.labels[model.schema.item])
    batch_keys = _assign_keys(overlay.user_store, tensor)
    if batch_keys is None or items.labels.dtype != overlay.item_ids.labels.dtype:
        return None
    overlay = overlay.patch_items()
    if len(items.labels) > overlay.n_items:
        overlay = cast(OverlayModel, add_items(overlay, items))

    keys, user_codes = np.unique(batch_keys.keys, return_inverse=True)
    old = overlay.user_store.gather_users(keys)
    codes = np.arange(len(keys)), np.arange(overlay.n_items), np.arange(len(model.combinations))
    sources = [
        (old.cells, IndexMapping([codes[0], codes[1]], codes[2])),
        (batch.cells, IndexMapping([user_codes, items.id_codes], combinations)),
    ]
    users = old._replace(cells=merge_cells(sources, len(keys)))
    updated = _count_cells(overlay, old.cells, users.cells, batch)
    solved_items = _select_items(
        items.id_codes, tensor.item_counts, overlay.item_counts, updated.item_counts
    )
    if overlay.is_personalized:
        solved_cell_count = min(
            updated.item_counts[solved_items].sum(), CELLS_PER_ITEM_SOLVE * len(batch.cells.items)
        )
        if solved_cell_count > max(MAX_SOLVED_CELLS_PER_USER * user_count, MIN_REBUILD_CELL_COUNT):
            return None
        solved_users = np.sort(user_codes[tensor.user_counts > 0])
        updated, users = _refit_rows(updated, keys, users, solved_users, solved_items)
    store = _store_users(overlay, keys, old, users, batch_keys)
    updated = replace(updated, user_store=store)
    if updated.item_content is not None:  # Its search vectors derive from all rows of the factor.
        updated = cast(OverlayModel, apply_item_attributes(updated.flatten_items(), solved_items))
    elif len(updated.item_rows.patch) > MAX_PATCHED_ITEM_FRACTION * updated.n_items:
        updated = updated.flatten_items()
    return updated.reuse_caches(overlay, "item_ids")


def _find_combinations(model: FittedModel, tensor: Tensor) -> np.ndarray | None:
    """Return the model's code of each combination of `tensor`, or None if one is new."""
    levels = np.empty(tensor.combinations.shape, np.int32)
    for axis, (mode, vocabulary) in enumerate(zip(model.schema.context, model.contexts.levels)):
        codes = vocabulary.get_codes(tensor.labels[mode])
        if codes.min(initial=0) < 0:
            return None
        levels[:, axis] = codes[tensor.combinations[:, axis]]
    combinations = model.contexts.find_combinations(levels)
    return None if combinations.min(initial=0) < 0 else combinations


def _assign_keys(store: UserStore, tensor: Tensor) -> BatchKeys | None:
    """Look up the users of `tensor`, or return None if a new ID changes the type of the labels."""
    known_ids, labels = store.segments[0].new_ids, tensor.labels[tensor.schema.user]
    keys = store.get_keys(labels)
    is_new = keys < 0
    extended = extend_labels(Vocabulary(known_ids.labels[:0], known_ids.legacy), labels[is_new])
    if extended.labels.dtype != known_ids.labels.dtype:
        return None
    new_keys = store.user_count + np.arange(len(extended.labels))
    keys[is_new] = new_keys[extended.id_codes]
    return BatchKeys(keys, Vocabulary(extended.labels, known_ids.legacy), new_keys)


def _count_cells(
    model: OverlayModel, removed: Cells, added: Cells, batch: EventBatch
) -> OverlayModel:
    """Adjust the sums over all users, given some users' cells before and after `batch`."""
    item_count, combination_count = model.n_items, len(model.combinations)
    item_counts, combination_counts = model.item_counts.copy(), model.combination_counts.copy()
    for cells, sign in (removed, -1), (added, 1):
        np.add.at(item_counts, cells.items, sign)
        np.add.at(combination_counts, cells.contexts, sign)
    before, after = (
        count_popularity(cells, combination_count, item_count, bool(model.half_life))
        for cells in (removed, added)
    )
    trends = model.trends
    if trends is not None:
        assert batch.time_range is not None
        trends = trends.replace_cells(removed, added, batch.time_range[1])
    return replace(
        model,
        item_counts=item_counts,
        combination_counts=combination_counts,
        stored_popularity=replace_popularity(model.popularity, before, after),
        time_range=batch.time_range,
        clock_state=batch.clock_state,
        trends=trends,
    )


def _select_items(
    items: np.ndarray, batch_counts: np.ndarray, old_counts: np.ndarray, new_counts: np.ndarray
) -> np.ndarray:
    """Return those `items`, with `batch_counts` cells in the batch, that are due to be solved.

    The rule needs no state: an item is due when its count crosses a point of a geometric series.
    """
    old_steps, new_steps = (
        np.floor(CELLS_PER_ITEM_SOLVE * np.log1p(counts[items]))
        for counts in (old_counts, new_counts)
    )
    is_due = (new_counts[items] <= CELLS_PER_ITEM_SOLVE * batch_counts) | (new_steps > old_steps)
    return np.sort(items[is_due & (batch_counts > 0)])


def _refit_rows(
    model: OverlayModel, keys: np.ndarray, users: UserRows, solved: np.ndarray, items: np.ndarray
) -> tuple[OverlayModel, UserRows]:
    """Solve `items`, and the indices `solved` of `users`, whose new cells are not yet stored.

    The problem holds only `users`, the other users of `items`, and the items of them all.
    """
    store, decomposition, objective = model.user_store, model.decomposition, model.objective
    assert model.item_gram is not None
    old_counts = np.diff(store.gather_users(keys).cells.indptr)
    others = store.gather_users(np.setdiff1d(store.find_item_users(items), keys))
    rows, user_biases, cells = UserRows.from_parts([users, others])
    codes, indices = renumber_keys(cells.items, model.n_items)
    item_rows, biases = model.item_rows.take(codes), decomposition.biases
    local = decomposition._replace(users=rows, items=item_rows)
    if biases and user_biases is not None:
        local = local._replace(biases=biases._replace(users=user_biases, items=biases.items[codes]))
    stored_counts = np.concatenate([old_counts, np.diff(others.cells.indptr)])
    remainder = Remainder(
        store.gram - compute_user_gram(rows, stored_counts, objective),
        model.item_gram - compute_gram(item_rows),
        model.combination_counts - count_codes(cells.contexts, len(model.combinations)),
    )
    local_items, cells = codes.searchsorted(items), cells._replace(items=indices)
    local = refit_affected_rows(
        local, objective, model.combinations, cells, solved, local_items, remainder
    )

    new_rows, user_count = local.items[local_items], len(keys)
    users = users._replace(rows=local.users[:user_count].copy())
    if biases and local.biases:
        users = users._replace(biases=local.biases.users[:user_count].copy())
        biases = biases._replace(items=biases.items.copy())
        biases.items[codes] = local.biases.items
    factor = cast(np.ndarray, model.item_rows.assign_rows(items, new_rows))
    item_gram = model.item_gram + compute_gram(new_rows) - compute_gram(item_rows[local_items])
    decomposition = decomposition._replace(items=factor, biases=biases)
    return replace(model, decomposition=decomposition, item_gram=item_gram), users


def _store_users(
    model: OverlayModel, keys: np.ndarray, old: UserRows, new: UserRows, batch_keys: BatchKeys
) -> UserStore:
    """Return the user store of `model` with `new` in place of `old`."""
    store = model.user_store.assign_users(keys, new, batch_keys.new_ids, batch_keys.new_keys)
    for users, sign in (old, -1), (new, 1):
        counts = np.diff(users.cells.indptr)
        store = store._replace(
            gram=store.gram + sign * compute_user_gram(users.rows, counts, model.objective),
            active_count=store.active_count + sign * int(np.count_nonzero(counts)),
        )
    return store
