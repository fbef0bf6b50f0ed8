"""Adding items, users and context levels without events to a model, and removing levels."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from daskhoals.data import Tensor, Vocabulary
from daskhoals.data.label_extension import ExtendedLabels, invert_codes
from daskhoals.data.reindexing import merge_labels
from daskhoals.kernels.block_construction import renumber_kept_codes
from daskhoals.model.actions import Actions
from daskhoals.model.fitted_model import FittedModel


def add_items(model: FittedModel, extended: ExtendedLabels) -> FittedModel:
    """Move the model to the extended item codes."""
    codes, item_count = extended.label_codes, len(extended.labels)
    if item_count == model.n_items:
        return model
    store = (
        model.user_store.add_items(codes, item_count) if model.keeps_history else model.user_store
    )
    return replace(model, items=model.items.add_items(extended), user_store=store)


def add_users(model: FittedModel, extended: ExtendedLabels) -> FittedModel:
    """Move the compacted users of the model to the extended codes."""
    store = model.user_store.merged
    if len(extended.labels) > store.user_count:
        keys = invert_codes(extended.label_codes, len(extended.labels))
        ids = Vocabulary(extended.labels, store.first.new_ids.legacy)
        store = store.select_users(keys, ids)
    return replace(model, user_store=store)


def add_combinations(model: FittedModel, tensor: Tensor) -> tuple[FittedModel, np.ndarray]:
    """Add the levels and combinations of `tensor`, and return the model's code of each of those.

    A new level starts as the average of the others.
    """
    levels = np.empty(tensor.combinations.shape, np.int32)
    for axis, (mode, vocabulary) in enumerate(zip(model.schema.context, model.contexts.levels)):
        levels[:, axis] = vocabulary.get_codes(tensor.labels[mode])[tensor.combinations[:, axis]]
    if levels.min(initial=0) >= 0:
        combinations = model.contexts.find_combinations(levels)
        if combinations.min(initial=0) >= 0:
            return model, combinations

    merged = merge_labels(tensor.labels | model.levels, model.combinations, tensor)
    sizes = [len(merged.labels[mode]) for mode in model.schema.context]

    def reindex_levels(arrays: Sequence[np.ndarray], fills: Sequence) -> tuple[np.ndarray, ...]:
        return tuple(map(_reindex_rows, arrays, merged.old.modes[2:], sizes, fills))

    def reindex_with_averages(arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        averages = model.contexts.sum_weighted_levels(model.contexts.average, arrays)
        return reindex_levels(arrays, averages)

    shared, objective, biases = model.shared, model.objective, model.shared.biases
    biases = biases and biases._replace(contexts=reindex_with_averages(biases.contexts))
    weights = reindex_levels(list(map(np.array, objective.level_weights)), [1.0] * len(sizes))
    codes, count = merged.old.combinations, len(merged.combinations)
    return replace(
        model,
        levels={mode: merged.labels[mode] for mode in model.schema.context},
        combinations=merged.combinations,
        combination_counts=_reindex_rows(model.combination_counts, codes, count, 0),
        shared=shared._replace(contexts=reindex_with_averages(shared.contexts), biases=biases),
        objective=objective._replace(level_weights=tuple(tuple(w.tolist()) for w in weights)),
        user_store=model.user_store.add_combinations(codes, count),
        items=replace(
            model.items, popularity=model.popularity.take_rows(invert_codes(codes, count))
        ),
    ), merged.new.combinations


def remove_unused_levels(model: FittedModel, had_cells: np.ndarray) -> FittedModel:
    """Remove from a compact `model` the logged levels that have just lost their last cell.

    `had_cells` masks the combinations that had any. A mode without any cell left keeps its levels.
    """
    level_masks, has_cells = [], model.combination_counts > 0
    for (mode, labels), codes in zip(model.levels.items(), model.combinations.T):
        before, after = (
            np.bincount(codes, mask, len(labels)) > 0 for mask in (had_cells, has_cells)
        )
        level_masks.append(after | ~before | (mode in model.schema.derived or not after.any()))
    if all(mask.all() for mask in level_masks):
        return model
    level_codes = [renumber_kept_codes(m)[c] for m, c in zip(level_masks, model.combinations.T)]
    is_kept = np.min(level_codes, axis=0) >= 0

    def select_levels(arrays: Sequence) -> tuple:
        return tuple(np.asarray(array)[mask] for array, mask in zip(arrays, level_masks))

    store, shared, biases = model.user_store, model.shared, model.shared.biases
    biases = biases and biases._replace(contexts=select_levels(biases.contexts))
    weights = tuple(tuple(w.tolist()) for w in select_levels(model.objective.level_weights))
    levels = {mode: labels[mask] for (mode, labels), mask in zip(model.levels.items(), level_masks)}
    actions, heads = model.actions, model.heads
    if actions.mode is not None:  # An action keeps its index, which the weights refer to.
        is_listed = Vocabulary(levels[actions.mode]).get_codes(actions.levels) >= 0
        actions = Actions(actions.mode, actions.levels.astype(object).where(is_listed, None))
        for key, head in heads.items():
            if head.levels is not None:
                is_listed = Vocabulary(levels[str(actions.mode)]).get_codes(head.levels.index) >= 0
                heads = heads | {key: head._replace(levels=head.levels[is_listed])}
    return replace(
        model,
        levels=levels,
        combinations=np.column_stack(level_codes)[is_kept],
        combination_counts=model.combination_counts[is_kept],
        shared=shared._replace(contexts=select_levels(shared.contexts), biases=biases),
        objective=model.objective._replace(level_weights=weights),
        user_store=store.add_combinations(renumber_kept_codes(is_kept), int(is_kept.sum())).merged,
        actions=actions,
        heads=heads,
    )


def _reindex_rows(
    rows: np.ndarray, codes: np.ndarray, size: int, fill: float | np.ndarray
) -> np.ndarray:
    """Return an array of `size` rows that has `rows` at `codes`, and `fill` elsewhere."""
    reindexed = np.empty((size, *rows.shape[1:]), rows.dtype)
    reindexed[:] = fill
    reindexed[codes] = rows
    return reindexed
