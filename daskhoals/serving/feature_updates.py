"""Changes to the attributes of a fitted model, including new items and users without events."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from daskhoals.data import Tensor
from daskhoals.data.feature_ids import match_table_ids
from daskhoals.data.feature_rows import read_feature_rows
from daskhoals.data.feature_table import FeatureTable
from daskhoals.data.label_extension import ExtendedLabels, invert_codes, recode_items
from daskhoals.kernels.block_construction import translate_codes
from daskhoals.kernels.item_lists import take_users
from daskhoals.serving.content_exposure import limit_exposure
from daskhoals.serving.content_rows import apply_item_attributes
from daskhoals.serving.model import FittedModel
from daskhoals.serving.type_aliases import Table


def attach_feature_tables(model: FittedModel, tensor: Tensor) -> FittedModel:
    """Give the tables of `tensor` and their labels to a model of ``remove_features(tensor)``."""
    if not any(tensor.features):
        return model
    for mode, table, add_labels in zip(tensor.dims, tensor.features, (_add_users, add_items)):
        if table and table.is_added is not None and table.is_added.any():
            codes = np.flatnonzero(~table.is_added).astype(np.int32)
            model = add_labels(model, ExtendedLabels(tensor.labels[mode], codes, codes[:0]))
    users, items = (table and replace(table, is_added=None) for table in tensor.features)
    return replace(model, user_features=users, item_features=items)


def assign_item_features(model: FittedModel, table: Table) -> FittedModel:
    """Return a model with the item attributes in `table`, and with any new items."""
    rows = read_feature_rows(table, model.schema.item, "item_features", model.item_ids.legacy)
    is_first = model.item_features is None
    extended = match_table_ids(model.item_ids, rows.ids, "item_features", is_first, is_update=True)
    if len(extended.labels) > model.n_items:
        model = add_items(model, extended)
    model = replace(model, item_features=_assign_rows(model.item_features, extended, rows.table))
    new_items = extended.id_codes[model.item_counts[extended.id_codes] == 0]
    return limit_exposure(apply_item_attributes(model, new_items))


def assign_user_features(model: FittedModel, table: Table) -> FittedModel:
    """Return a model with the user attributes in `table`, and with any new users."""
    rows = read_feature_rows(table, model.schema.user, "user_features", model.user_ids.legacy)
    is_first = model.user_features is None
    extended = match_table_ids(model.user_ids, rows.ids, "user_features", is_first, is_update=True)
    if len(extended.labels) > model.n_users:
        model = _add_users(model, extended)
    return replace(model, user_features=_assign_rows(model.user_features, extended, rows.table))


def _assign_rows(
    features: FeatureTable | None, extended: ExtendedLabels, rows: pa.Table
) -> FeatureTable:
    """Write `rows` into `features`. Only a first table gets new encoders."""
    if features is not None:
        return features.assign_rows(extended.id_codes, rows)
    empty_table = FeatureTable.create_empty(len(extended.labels))
    return empty_table.assign_rows(extended.id_codes, rows).fit_encoders()


def add_items(model: FittedModel, extended: ExtendedLabels) -> FittedModel:
    """Move the model to the extended item codes. The new items have no events."""
    codes, item_count = extended.label_codes, len(extended.labels)
    model = model.extend_item_factor(extended)
    decomposition, biases = model.decomposition, model.decomposition.biases
    popularity, trends = model.stored_popularity, model.trends
    if popularity is not None:
        popularity = popularity._replace(indices=translate_codes(codes, popularity.indices))
        if (np.diff(codes) < 0).any():  # Integer IDs became strings, which sort differently.
            order = popularity.compute_keys().argsort()
            popularity = popularity.take_entries(popularity.indptr, order)
    return replace(
        model,
        labels=model.labels | {model.schema.item: extended.labels},
        item_counts=extended.reindex_rows(model.item_counts),
        decomposition=decomposition._replace(
            biases=biases and biases._replace(items=extended.reindex_rows(biases.items)),
        ),
        cells=model.cells and recode_items(model.cells, codes),
        stored_popularity=popularity,
        trends=trends and trends._replace(counts=extended.reindex_rows(trends.counts)),
        item_features=model.item_features and model.item_features.reindex_rows(codes, item_count),
    )


def _add_users(model: FittedModel, extended: ExtendedLabels) -> FittedModel:
    """Move the model to the extended user codes. The new users have no events."""
    sources, trends = invert_codes(extended.label_codes, len(extended.labels)), model.trends
    if trends and trends.history_summaries is not None:
        trends = trends._replace(history_summaries=extended.reindex_rows(trends.history_summaries))
    decomposition, biases = model.decomposition, model.decomposition.biases
    return replace(
        model,
        labels=model.labels | {model.schema.user: extended.labels},
        user_counts=extended.reindex_rows(model.user_counts),
        decomposition=decomposition._replace(
            users=extended.reindex_rows(decomposition.users),
            biases=biases and biases._replace(users=extended.reindex_rows(biases.users)),
        ),
        cells=model.cells and take_users(model.cells, sources),
        trends=trends,
        user_features=model.user_features and model.user_features.take_rows(sources),
    )
