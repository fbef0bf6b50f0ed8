"""The work of ``Tensor.with_features``: reading the tables, and adding their IDs to the labels."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Protocol

import numpy as np
import pandas as pd
import pyarrow as pa

from daskhoals.data.feature_ids import match_table_ids
from daskhoals.data.feature_rows import read_feature_rows
from daskhoals.data.feature_table import Features, FeatureTable
from daskhoals.data.feature_types import find_name
from daskhoals.data.ids import TEXT
from daskhoals.data.label_extension import ExtendedLabels, recode_items, recode_users
from daskhoals.data.partitions import PartitionedCollection
from daskhoals.data.schema import Schema
from daskhoals.data.vocabulary import Vocabulary
from daskhoals.errors import InputError


class TensorParts(Protocol):
    """The attributes of a ``Tensor`` that attaching features reads."""

    schema: Schema
    labels: dict[str, pd.Index]
    bounds: np.ndarray
    events: PartitionedCollection
    features: Features


def attach_features(
    tensor: TensorParts, users: object, items: object, text: list[str], tags: object
) -> tuple[dict[str, pd.Index], np.ndarray, PartitionedCollection, Features]:
    """Return the labels, bounds, events and features of `tensor` with the tables attached."""
    if users is None and items is None:
        raise InputError("with_features needs a table. Pass items=, users= or both.")
    schema, labels, bounds, events = (
        tensor.schema,
        dict(tensor.labels),
        tensor.bounds,
        tensor.events,
    )
    user_features, item_features = tensor.features
    if items is not None:
        item_features, extended = _merge_table(tensor, schema.item, item_features, items, "items")
        if len(extended.labels) > len(extended.label_codes):
            events = events.map(recode_items, extended.label_codes)
        labels[schema.item] = extended.labels
    if users is not None:
        user_features, extended = _merge_table(tensor, schema.user, user_features, users, "users")
        if len(extended.labels) > len(extended.label_codes):
            events, bounds = recode_users(
                events, bounds, extended.label_codes, len(extended.labels)
            )
        labels[schema.user] = extended.labels
    tables = _mark_text(_declare_tags(Features(user_features, item_features), tags), text)
    user_features, item_features = (
        old
        if old and new and old.table is new.table and old.text == new.text
        else new and new.fit_encoders()
        for old, new in zip(tensor.features, tables)
    )
    return labels, bounds, events, Features(user_features, item_features)


def _merge_table(
    tensor: TensorParts, mode: str, old: FeatureTable | None, table: object, parameter: str
) -> tuple[FeatureTable, ExtendedLabels]:
    """Merge `table` into the attributes `old` of `mode`, and extend the labels by its IDs."""
    labels, legacy = tensor.labels[mode], mode in tensor.schema.legacy_id_modes
    rows = read_feature_rows(table, mode, parameter, legacy)
    extended = match_table_ids(Vocabulary(labels, legacy), rows.ids, parameter, old is None)
    old = old or replace(
        FeatureTable.create_empty(len(labels)), is_added=np.zeros(len(labels), bool)
    )
    features = old.reindex_rows(extended.label_codes, len(extended.labels))
    return features.assign_rows(extended.id_codes, rows.table), extended


def _declare_tags(features: Features, tags: object) -> Features:
    """Split each column that `tags` names at its separator, in the tables that have it."""
    if tags is None:
        return features
    if not isinstance(tags, Mapping) or not all(
        isinstance(separator, str) and separator for separator in tags.values()
    ):
        raise InputError(
            f"tags is {tags!r}. Pass the separator of each column, as in {{'genres': '|'}}."
        )
    for name, separator in tags.items():
        names: list[list[str]] = [table.table.column_names if table else [] for table in features]
        if not any(find_name(table_names, name) for table_names in names):
            raise InputError(
                f"tags names {name!r}, which is not a column. Choose from "
                f"{[*names[0], *names[1]][:50]}."
            )
        features = Features(
            *(
                table.declare_tags(name, separator)
                if table and find_name(table_names, name)
                else table
                for table, table_names in zip(features, names)
            )
        )
    return features


def _mark_text(features: Features, text: list[str]) -> Features:
    """Add each name in `text` to the text columns of the tables that have it as strings."""
    names = [_list_string_columns(table.table) if table else [] for table in features]
    for name in text:
        if not any(find_name(table_names, name) for table_names in names):
            raise InputError(
                f"text names {name!r}, which is not a column of strings. Choose from "
                f"{[*names[0], *names[1]][:50]}."
            )
    tables = []
    for table, table_names in zip(features, names):
        if table:
            marked = {*table.text, *(find_name(table_names, name) for name in text)}
            table = replace(table, text=tuple(name for name in table_names if name in marked))
        tables.append(table)
    return Features(*tables)


def _list_string_columns(table: pa.Table) -> list[str]:
    """Return the names of the columns that hold strings, or no value yet."""
    return [
        name
        for name, column in zip(table.column_names, table.columns)
        if column.type == TEXT or column.null_count == len(column)
    ]
