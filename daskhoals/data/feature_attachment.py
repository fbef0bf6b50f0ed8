"""The work of ``Tensor.with_features``: reading the tables, and adding their IDs to the labels."""

import warnings
from dataclasses import replace
from typing import Protocol

import numpy as np
import pandas as pd
import pyarrow as pa

from daskhoals.data.feature_rows import read_feature_rows
from daskhoals.data.feature_table import Features, FeatureTable
from daskhoals.data.ids import TEXT
from daskhoals.data.label_extension import ExtendedLabels, extend_labels, recode_items, recode_users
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
    tensor: TensorParts, users: object, items: object, text: list[str]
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
    tables = _mark_text(Features(user_features, item_features), text)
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
    extended = extend_labels(Vocabulary(labels, legacy), rows.ids)
    if old is None and len(rows.ids) and len(extended.labels) == len(labels) + len(rows.ids):
        warnings.warn(
            f"No ID of {parameter} occurs in the events, so no model can learn from the table. Its "
            f"IDs look like {rows.ids[:1].item()!r}, and the events' like {labels[:1].item()!r}.",
            stacklevel=4,
        )
    old = old or replace(
        FeatureTable.create_empty(len(labels)), is_added=np.zeros(len(labels), bool)
    )
    features = old.reindex_rows(extended.label_codes, len(extended.labels))
    return features.assign_rows(extended.id_codes, rows.table), extended


def _mark_text(features: Features, text: list[str]) -> Features:
    """Add each name in `text` to the text columns of the tables that have it as strings."""
    tables = [
        table
        and replace(
            table,
            text=tuple(
                field.name
                for field in table.table.schema
                if field.name in (*table.text, *text) and field.type in (TEXT, pa.null())
            ),
        )
        for table in features
    ]
    for name in text:
        if not any(table and name in table.text for table in tables):
            fields = [field for table in tables if table for field in table.table.schema]
            raise InputError(
                f"text names {name!r}, which is not a column of strings. Choose from "
                f"{[field.name for field in fields if field.type == TEXT][:50]}."
            )
    return Features(*tables)
