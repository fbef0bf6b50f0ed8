"""Removing users from a model."""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from daskhoals.data import Vocabulary
from daskhoals.data.feature_erasure import erase_other_rows
from daskhoals.kernels.block_construction import count_codes
from daskhoals.kernels.propagation import ItemGraphs
from daskhoals.model.construction import add_statistics, count_statistics
from daskhoals.model.cooccurrence import find_edges, mask_supported_pairs, remove_edges
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.imputation import impute_items
from daskhoals.model.inputs import as_ids, build_id_mask
from daskhoals.model.label_growth import remove_unused_levels
from daskhoals.model.signal import Scope, Signal
from daskhoals.model.type_aliases import Ids
from daskhoals.model.user_data import UserData

logger = logging.getLogger("daskhoals")


def remove_users(model: FittedModel, users: Ids) -> FittedModel:
    """Return a model without the IDs, factor rows, attributes and cells of `users`.

    The arrays are copied, so that no view keeps the removed data in memory.
    """
    users, store = as_ids(users, "users"), model.user_store.merged
    drop_mask = build_id_mask(store.first.new_ids, users, "users")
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
    codes, ids = np.flatnonzero(~drop_mask), store.first.new_ids
    erased = store.gather_users(np.flatnonzero(drop_mask))
    ids = Vocabulary(ids.labels.take(codes), ids.legacy)
    had_cells, had_events = model.combination_counts > 0, model.item_counts > 0
    features = store.features and erase_other_rows(store.features, codes)
    store = replace(replace(store, features=None).select_users(codes, ids), features=features)
    model = replace(model, user_store=store, clock_state=None)
    if erased.cells is None:
        return model
    model = _count_again(model, np.unique(erased.cells.items))
    model = impute_items(model, np.flatnonzero(had_events & (model.item_counts == 0)))
    return remove_unused_levels(model, had_cells)


def _count_again(model: FittedModel, erased_items: np.ndarray) -> FittedModel:
    """Count the remaining cells, because a subtraction would leave traces of the erased ones."""
    graphs = {k: array for k, array in model.items.arrays.items() if isinstance(array, ItemGraphs)}
    edges = {name: find_edges(graph, erased_items) for name, graph in graphs.items()}
    pairs = {name: pair for name, (_, pair) in edges.items()}
    arguments = model.signals, model.scope, len(model.combinations), erased_items, pairs
    counts, statistics, supports = model.user_store.reduce_users(
        _count_users, _add_counts, *arguments
    )
    for name, (entries, _) in edges.items():
        graphs[name] = remove_edges(graphs[name], entries[supports[name] == 0])
    items = replace(
        model.items,
        counts=counts["items"],
        popularity=None,
        statistics=statistics,
        arrays=model.items.arrays | graphs,
    )
    return replace(model, items=items, combination_counts=counts["combinations"])


def _count_users(
    users: UserData,
    signals: Sequence[Signal],
    scope: Scope,
    combination_count: int,
    erased_items: np.ndarray,
    pairs: dict[str, np.ndarray],
) -> tuple[dict[str, np.ndarray], ...]:
    cells = users.cells
    assert cells is not None
    counts = {
        "items": count_codes(cells.items, scope.item_count),
        "combinations": count_codes(cells.contexts, combination_count),
    }
    supports = {
        name: mask_supported_pairs(pair, cells, erased_items, scope.item_count)
        for name, pair in pairs.items()
    }
    return counts, count_statistics(cells, signals, scope), supports


def _add_counts(parts: list[Any]) -> tuple[dict[str, np.ndarray], ...]:
    return tuple(map(add_statistics, zip(*parts)))
