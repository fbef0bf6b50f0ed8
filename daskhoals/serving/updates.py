"""Incremental changes to a fitted model: adding events and removing users."""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from daskhoals.als.incremental_update import refit_affected_rows
from daskhoals.data import Tensor
from daskhoals.data.feature_erasure import erase_other_rows
from daskhoals.data.label_extension import check_id_type
from daskhoals.data.reindexing import MergedLabels, merge_cells, merge_labels
from daskhoals.kernels.block_construction import count_codes, filter_cells, translate_codes
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import build_indptr
from daskhoals.kernels.decomposition import Biases, Decomposition
from daskhoals.kernels.item_lists import take_users
from daskhoals.ranking.time_model import Trends
from daskhoals.serving.content_rows import apply_item_attributes, apply_user_attributes
from daskhoals.serving.event_batch import EventBatch, read_event_batch
from daskhoals.serving.inputs import as_ids, build_id_mask
from daskhoals.serving.model import FittedModel
from daskhoals.serving.overlay.model import OverlayModel
from daskhoals.serving.overlay.update import add_to_overlay, supports_overlay
from daskhoals.serving.type_aliases import Ids, Table

logger = logging.getLogger("daskhoals")


def add_events(model: FittedModel, events: Table | Tensor) -> FittedModel:
    """Return a model that includes `events`, with their users' and items' rows solved again."""
    model.require_history("An update")
    batch = read_event_batch(model, events)
    overlay = add_to_overlay(model, batch) if supports_overlay(model) else None
    if overlay is not None:
        return overlay
    logger.debug("update: rebuilding the model with %d new cells.", len(batch.cells.items))
    return _rebuild_model(model.to_compact_model(), batch)


def prepare_item_features(model: FittedModel) -> FittedModel:
    """Return `model` in the form in which new item attributes copy the least of it."""
    if model.item_features is None or not supports_overlay(model):
        return model.to_compact_model()
    overlay = OverlayModel.from_model(model)
    return overlay if overlay.item_content else overlay.patch_items()


def _rebuild_model(model: FittedModel, batch: EventBatch) -> FittedModel:
    """Return a copy of `model` that includes `batch`."""
    old = model.require_history("An update")
    for mode, vocabulary in zip(model.dims, (model.user_ids, model.item_ids)):
        check_id_type(vocabulary, batch.tensor.labels[mode], "events")
    merged = merge_labels(model.labels, model.combinations, batch.tensor)
    sizes = [len(labels) for labels in merged.labels.values()]
    cells = _merge_history(batch.apply_decay(old), batch.cells, merged, sizes[0])
    decomposition, objective = _resize_factors(model, merged, sizes), model.objective
    if objective.level_weights:
        modes = zip(objective.level_weights, merged.old.modes[2:], sizes[2:])
        level_weights = tuple(
            tuple(_reindex_rows(np.array(weights), codes, size, 1.0).tolist())
            for weights, codes, size in modes
        )
        objective = objective._replace(level_weights=level_weights)
    if model.is_personalized:
        users = merged.new.modes[0][batch.tensor.user_counts > 0]
        items = merged.new.modes[1][batch.tensor.item_counts > 0]
        users, items = np.sort(users), np.sort(items)
        decomposition = refit_affected_rows(
            decomposition, objective, merged.combinations, cells, users, items
        )
    model = replace(
        model,
        labels=merged.labels,
        combinations=merged.combinations,
        user_counts=np.diff(cells.indptr),
        item_counts=count_codes(cells.items, sizes[1]),
        combination_counts=count_codes(cells.contexts, len(merged.combinations)),
        decomposition=decomposition,
        objective=objective,
        cells=cells,
        time_range=batch.time_range,
        clock_state=batch.clock_state,
        user_features=model.user_features
        and model.user_features.reindex_rows(merged.old.modes[0], sizes[0]),
        item_features=model.item_features
        and model.item_features.reindex_rows(merged.old.modes[1], sizes[1]),
        trends=model.trends and _update_trends(model.trends, old, cells, merged, batch),
    )
    if model.is_personalized:
        model = apply_user_attributes(apply_item_attributes(model, items), users)
    return model


def _update_trends(
    trends: Trends, old: Cells, cells: Cells, merged: MergedLabels, batch: EventBatch
) -> Trends:
    """Count the cells of the users in `batch` again, and advance the clock to its end."""
    old_users, old_items = merged.old.modes[:2]
    users = merged.new.modes[0][batch.tensor.user_counts > 0]
    removed = take_users(old, np.flatnonzero(np.isin(old_users, users)))
    removed = removed._replace(items=translate_codes(old_items, removed.items))
    item_count = len(merged.labels[batch.tensor.schema.item])
    trends = trends._replace(counts=_reindex_rows(trends.counts, old_items, item_count, 0))
    assert batch.time_range is not None
    return trends.replace_cells(removed, take_users(cells, users), batch.time_range[1])


def _merge_history(old: Cells, new: Cells, merged: MergedLabels, n_users: int) -> Cells:
    """Merge two sets of cells in the merged codes, sorting only the users with new events."""
    (users, items, *_), contexts = merged.old
    is_affected_user = np.zeros(n_users, bool)
    is_affected_user[merged.new.modes[0][np.diff(new.indptr) > 0]] = True
    if not all((np.diff(codes) > 0).all() for codes in (users, items, contexts)):
        is_affected_user[:] = True  # Integer ids became strings, which sort differently.
    is_affected_entry = np.repeat(is_affected_user[users], np.diff(old.indptr))
    resorted = merge_cells(
        [(filter_cells(old, is_affected_entry), merged.old), (new, merged.new)], n_users
    )
    counts = np.diff(resorted.indptr)
    counts[users] += np.diff(old.indptr) * ~is_affected_user[users]

    old = old._replace(
        contexts=translate_codes(contexts, old.contexts), items=translate_codes(items, old.items)
    )
    keep_mask, is_resorted = ~is_affected_entry, np.repeat(is_affected_user, counts)
    arrays: dict[str, Any] = {}
    for name in "contexts", "items", "values", "weights", "times":
        if (old_array := getattr(old, name)) is None:
            arrays[name] = None
            continue
        array = arrays[name] = np.empty(len(is_resorted), old_array.dtype)
        array[is_resorted], array[~is_resorted] = (
            getattr(resorted, name),
            np.asarray(old_array)[keep_mask],
        )
    return Cells(start=0, indptr=build_indptr(counts), **arrays)


def _resize_factors(model: FittedModel, merged: MergedLabels, sizes: list[int]) -> Decomposition:
    """Copy the decomposition into the merged codes.

    New users and items are initialized to zero, and new context levels to the average row.
    """
    users, items, contexts, core, biases = model.decomposition

    def reindex_modes(
        users: np.ndarray, items: np.ndarray, contexts: Sequence[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray, tuple[np.ndarray, ...]]:
        fills: list[float | np.ndarray] = [
            0,
            0,
            *model.contexts.sum_weighted_levels(model.contexts.average, contexts),
        ]
        reindexed = list(
            map(_reindex_rows, [users, items, *contexts], merged.old.modes, sizes, fills)
        )
        return reindexed[0], reindexed[1], tuple(reindexed[2:])

    biases = biases and Biases(
        biases.mean, *reindex_modes(biases.users, biases.items, biases.contexts)
    )
    users, items, contexts = reindex_modes(users, items, contexts)
    return Decomposition(users, items, contexts, core, biases)


def _reindex_rows(
    rows: np.ndarray, codes: np.ndarray, size: int, fill: float | np.ndarray
) -> np.ndarray:
    """Return an array of `size` rows that has `rows` at `codes`, and `fill` elsewhere."""
    reindexed = np.empty((size, *rows.shape[1:]), rows.dtype)
    reindexed[np.bincount(codes, minlength=size) == 0] = fill
    reindexed[codes] = rows
    return reindexed


def remove_users(model: FittedModel, users: Ids) -> FittedModel:
    """Return a model without the IDs, factor rows, attributes and cells of `users`.

    The arrays are copied, so that no view keeps the removed data in memory.
    """
    users = as_ids(users, "users")
    drop_mask = build_id_mask(model.user_ids, users, "users")
    # Neither message contains an ID, because logs outlive the erasure.
    logger.info("forget: erasing %d users, of %d IDs passed.", drop_mask.sum(), len(users))
    if not drop_mask.any():
        if len(users):
            warnings.warn(
                f"forget erased no user: the model knows none of the {len(users):,} IDs passed. "
                "Unless they were erased earlier, check their format against the training data.",
                stacklevel=3,
            )
        return model
    remaining_codes, decomposition = np.flatnonzero(~drop_mask), model.decomposition
    biases = decomposition.biases
    model = replace(
        model,
        clock_state=None,
        trends=model.trends and model.trends.remove_users(model.cells, drop_mask),
        labels=model.labels | {model.schema.user: model.user_ids.labels.take(remaining_codes)},
        user_counts=model.user_counts[remaining_codes],
        user_features=model.user_features
        and erase_other_rows(model.user_features, remaining_codes),
        decomposition=decomposition._replace(
            users=decomposition.users.take(remaining_codes, axis=0),
            biases=biases and biases._replace(users=biases.users[remaining_codes]),
        ),
    )
    if model.cells is None:
        return model
    cells = take_users(model.cells, remaining_codes)
    had_events = model.item_counts > 0
    model = replace(
        model,
        cells=cells,
        item_counts=count_codes(cells.items, model.n_items),
        combination_counts=count_codes(cells.contexts, len(model.combinations)),
    )
    return apply_item_attributes(model, np.flatnonzero(had_events & (model.item_counts == 0)))
