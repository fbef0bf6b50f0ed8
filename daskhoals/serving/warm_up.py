"""Sample requests that compile the kernels and fill the caches of a model before it serves."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from daskhoals.data import Vocabulary
from daskhoals.data.feature_types import VECTOR
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.user_store import UserStore
from daskhoals.serving import related, similarity
from daskhoals.serving.attributes import get_attribute
from daskhoals.serving.list_rules import compile_selection

# A mode with more levels than this is not warmed level by level. Scorers of that many contexts
# would evict each other from the cache, and a later one costs only a pass over the items.
MAX_WARMED_LEVEL_COUNT = 24
# The indexes of the item neighbors take about 60 bytes of private memory per cell, so they are
# built in advance only up to this many cells.
MAX_INDEXED_CELL_COUNT = 100_000
# An ID that is unknown to any realistic model, which selects the code path of cold users.
COLD_USER_ID = "\0warm_up"


def list_sample_contexts(model: FittedModel) -> Iterator[dict[str, Any] | None]:
    """Yield the default context, and each level of the logged modes that have few levels."""
    yield None
    for mode in model.schema.context:
        levels = model.levels[mode]
        if mode not in model.schema.derived and len(levels) <= MAX_WARMED_LEVEL_COUNT:
            yield from ({mode: level} for level in levels.tolist())


def prepare_rules(model: FittedModel) -> None:
    """Compile the kernels of ``max_per`` and ``diversity``, and index the item attributes."""
    compile_selection()
    if (features := model.item_features) is not None:
        for field in features.table.schema:
            if field.type != VECTOR and field.name not in features.text:
                get_attribute(model, field.name, "warm_up")


def prepare_updates(model: FittedModel) -> None:
    """Make the passes over all users that a first update would, and mark `model` as warm."""
    if model.keeps_history:
        _ = model.popularity, model.items.gram, model.user_store.with_gram(model.objective)
    model.cache["is_warm"] = True


def prepare_item_neighbors(model: FittedModel, item: Hashable, is_required: bool) -> None:
    """Compile the kernels of the item neighbors, and build their indexes if small or required."""
    if not (is_required or model.combination_counts.sum() <= MAX_INDEXED_CELL_COUNT):
        store = model.user_store
        ids = Vocabulary(store.first.new_ids.labels[:1])
        model = replace(
            model, user_store=UserStore.from_users(store.gather_users(np.zeros(1, int)), ids)
        )
    if model.keeps_history:
        for context in islice(list_sample_contexts(model), related.MAX_CACHED_INDEXES):
            related.find_related_items(model, [item], 1, context, None)
    if model.has_factors:
        similarity.find_similar_items(model, [item], 1, None, shrink=True)


def keep_warm(updated: FittedModel, previous: FittedModel) -> None:
    """If `previous` was warm, build what all requests to `updated` share, before it serves any."""
    if updated is previous or "is_warm" not in previous.cache or not updated.item_counts.any():
        return
    prepare_updates(updated)
    _ = updated.mips_index, updated.has_factors and updated.fold_in.single_user_solver
    updated.get_users([COLD_USER_ID])
    updated.item_ids.get_code(COLD_USER_ID)
    updated.get_scorer(updated.contexts.average)


def make_sample_event(model: FittedModel) -> pd.DataFrame:
    """Return one event of a known user and item, with the columns of the training log."""
    schema = model.schema
    level_codes = model.combinations[model.combination_counts.argmax()]
    first = model.user_store.first
    labels = model.levels | {schema.user: first.new_ids.labels, schema.item: model.item_ids.labels}
    user_code = int(first.counts.argmax())
    codes = user_code, model.item_counts.argmax(), *level_codes
    columns: dict[str, Any] = {
        mode: labels[mode][[code]]
        for mode, code in zip(model.dims, codes)
        if mode not in schema.derived
    }
    if schema.value_name and schema.value_name not in columns:
        columns[schema.value_name] = [1.0]
    if schema.time:
        seconds = model.time_range[1] if model.time_range else 0
        columns[schema.time] = pd.to_datetime(np.array([seconds]), unit="s", utc=True)
    return pd.DataFrame(columns)
