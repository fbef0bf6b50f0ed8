"""Removing users from a model."""

import logging
import warnings
from dataclasses import replace

import numpy as np

from daskhoals.data import Vocabulary
from daskhoals.data.feature_erasure import erase_other_rows
from daskhoals.kernels.block_construction import count_codes
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.propagation import ItemGraphs
from daskhoals.model.construction import count_statistics
from daskhoals.model.cooccurrence import remove_unsupported_edges
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.imputation import impute_items
from daskhoals.model.inputs import as_ids, build_id_mask
from daskhoals.model.label_growth import remove_unused_levels
from daskhoals.model.type_aliases import Ids
from daskhoals.model.user_store import UserStore

logger = logging.getLogger("daskhoals")


def remove_users(model: FittedModel, users: Ids) -> FittedModel:
    """Return a model without the IDs, factor rows, attributes and cells of `users`.

    The arrays are copied, so that no view keeps the removed data in memory.
    """
    users, store = as_ids(users, "users"), model.user_store.compacted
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
    remaining, erased = map(store.gather_users, (codes, np.flatnonzero(drop_mask)))
    ids = Vocabulary(ids.labels.take(codes), ids.legacy)
    had_cells, had_events = model.combination_counts > 0, model.item_counts > 0
    features = store.features and erase_other_rows(store.features, codes)
    model = replace(
        model, user_store=UserStore.from_users(remaining, ids, features), clock_state=None
    )
    if remaining.cells is None or erased.cells is None:
        return model
    model = _count_again(model, remaining.cells, erased.cells)
    model = impute_items(model, np.flatnonzero(had_events & (model.item_counts == 0)))
    return remove_unused_levels(model, had_cells)


def _count_again(model: FittedModel, cells: Cells, erased: Cells) -> FittedModel:
    """Count the remaining `cells`, because a subtraction would leave traces of `erased`."""
    arrays = {
        name: remove_unsupported_edges(array, cells, np.unique(erased.items))
        if isinstance(array, ItemGraphs)
        else array
        for name, array in model.items.arrays.items()
    }
    items = replace(
        model.items,
        counts=count_codes(cells.items, model.n_items),
        popularity=None,
        statistics=count_statistics(cells, model.signals, model.scope),
        arrays=arrays,
    )
    counts = count_codes(cells.contexts, len(model.combinations))
    return replace(model, items=items, combination_counts=counts)
