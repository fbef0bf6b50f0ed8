"""Changes to the attributes of a fitted model, including new items and users without events."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from daskhoals.data import Tensor
from daskhoals.data.feature_ids import match_table_ids
from daskhoals.data.feature_rows import read_feature_rows
from daskhoals.data.feature_table import FeatureTable
from daskhoals.data.label_extension import ExtendedLabels
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.imputation import impute_items
from daskhoals.model.label_growth import add_items, add_users
from daskhoals.model.type_aliases import Table


def attach_feature_tables(model: FittedModel, tensor: Tensor) -> FittedModel:
    """Give the tables of `tensor` and their labels to a model of ``remove_features(tensor)``."""
    if not any(tensor.features):
        return model
    for mode, table, add_labels in zip(tensor.dims, tensor.features, (add_users, add_items)):
        if table and table.is_added is not None and table.is_added.any():
            codes = np.flatnonzero(~table.is_added).astype(np.int32)
            model = add_labels(model, ExtendedLabels(tensor.labels[mode], codes, codes[:0]))
    users, items = (table and replace(table, is_added=None) for table in tensor.features)
    store = replace(model.user_store.merged, features=users)
    return replace(
        model, user_store=store, items=replace(model.items, features=items).merge_patches(0)
    )


def assign_item_features(model: FittedModel, table: Table) -> FittedModel:
    """Return a model with the item attributes in `table`, and with any new items."""
    rows = read_feature_rows(table, model.schema.item, "item_features", model.item_ids.legacy)
    is_first = model.item_features is None
    extended = match_table_ids(model.item_ids, rows.ids, "item_features", is_first, is_update=True)
    model, codes = add_items(model, extended), extended.id_codes
    # An item with events keeps its scores, unless it gets its first attributes.
    is_changed = model.item_counts[codes] == 0
    if model.item_features and model.objective.has_preferences:
        is_changed |= ~model.item_features.has_row[codes]
    features = _assign_rows(model.item_features, extended, rows.table)
    return impute_items(
        replace(model, items=replace(model.items, features=features)), codes[is_changed]
    )


def assign_user_features(model: FittedModel, table: Table) -> FittedModel:
    """Return a model with the user attributes in `table`, and with any new users."""
    rows = read_feature_rows(table, model.schema.user, "user_features", model.user_ids.legacy)
    is_first = model.user_features is None
    extended = match_table_ids(model.user_ids, rows.ids, "user_features", is_first, is_update=True)
    store = add_users(model, extended).user_store
    features = _assign_rows(store.features, extended, rows.table)
    return replace(model, user_store=replace(store, features=features))


def _assign_rows(
    features: FeatureTable | None, extended: ExtendedLabels, rows: pa.Table
) -> FeatureTable:
    """Write `rows` into `features`. Only a first table gets new encoders."""
    if features is not None:
        return features.assign_rows(extended.id_codes, rows)
    empty_table = FeatureTable.create_empty(len(extended.labels))
    return empty_table.assign_rows(extended.id_codes, rows).fit_encoders()
