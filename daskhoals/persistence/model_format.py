"""Conversion between a ``FittedModel`` and the nested dicts of the model file."""

from typing import Any

from daskhoals.data import Schema, Vocabulary
from daskhoals.errors import InputError
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import CsrMatrix
from daskhoals.kernels.decomposition import Biases, Decomposition
from daskhoals.kernels.objective import Objective
from daskhoals.kernels.patched_rows import PatchedRows
from daskhoals.kernels.propagation import ItemGraphs
from daskhoals.model.actions import Actions, Head
from daskhoals.model.attribute_regression import AttributeRegression
from daskhoals.model.construction import remove_rows
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.item_table import ItemArray, ItemTable
from daskhoals.model.user_data import UserData
from daskhoals.model.user_store import UserStore
from daskhoals.persistence.consistency import check_consistency
from daskhoals.persistence.feature_format import decode_feature_table, encode_feature_table
from daskhoals.signals.registry import SIGNALS

# The keys of the model file that are fields of ``FittedModel`` of the same name.
FIELD_KEYS = (
    "schema",
    "combinations",
    "combination_counts",
    "objective",
    "time_range",
    "half_life",
    "visit_half_lives",
    "user_regression",
    "item_regression",
    "batch_digests",
    "clock_state",
    "update_count",
)
# The values of the keys that format 3 introduced, in a model without signals.
NO_SIGNALS: dict[str, Any] = {
    "signals": {},
    "heads": {},
    "actions": tuple(Actions()),
    "statistics": {},
    "arrays": {},
    "vectors": None,
    "visit_half_lives": (),
    "clock_state": None,
    "update_count": 0,
}
# Each table maps a key of the model file to the attribute that holds it in memory. The keys are
# part of the file format: after renaming an attribute, change only the right-hand side.
RECORD_KEYS: dict[type, dict[str, str]] = {
    Schema: {
        "user": "user",
        "item": "item",
        "context": "context",
        "implicit": "implicit",
        "value_name": "value_name",
        "time": "time",
        "wide": "wide",
        "wide_columns": "wide_columns",
        "derived": "derived",
        "timezone": "timezone",
        "time_format": "time_format",
        "n_bins": "n_bins",
        "bin_range": "bin_range",
        "legacy_id_modes": "legacy_id_modes",
    },
    Decomposition: {
        "users": "users",
        "items": "items",
        "contexts": "contexts",
        "core": "core",
        "biases": "biases",
    },
    Biases: {
        "mean": "mean",
        "users": "users",
        "items": "items",
        "contexts": "contexts",
    },
    Objective: {
        "kind": "kind",
        "alpha": "alpha",
        "regularization": "regularization",
        "exponent": "exponent",
        "unit": "log_scale",
        "lifts": "level_weights",
        "bias_damping": "bias_damping",
        "per_pair": "per_pair",
        "prior": "prior",
    },
    Cells: {
        "start": "start",
        "indptr": "indptr",
        "contexts": "contexts",
        "items": "items",
        "values": "values",
        "weights": "weights",
        "times": "times",
        "visits": "visits",
    },
    AttributeRegression: {
        "feature_scales": "feature_scales",
        "projection": "projection",
        "center": "center",
        "coefficients": "coefficients",
        "mean": "mean",
    },
    CsrMatrix: {
        "indptr": "indptr",
        "items": "indices",
        "totals": "values",
        "counts": "weights",
    },
}
# The record type of each key whose value is a nested record or None.
NESTED_TYPES: dict[str, type] = {
    "schema": Schema,
    "decomposition": Decomposition,
    "biases": Biases,
    "objective": Objective,
    "cells": Cells,
    "counted": CsrMatrix,
    "user_regression": AttributeRegression,
    "item_regression": AttributeRegression,
}


def to_tree(model: FittedModel, stores_popularity: bool = False) -> dict[str, Any]:
    """Convert a compact `model` to nested dicts with the keys of the model file."""
    items, users = model.items, model.user_store.compacted.first.users
    tree = {key: getattr(model, key) for key in FIELD_KEYS} | {
        "labels": model.labels,
        "decomposition": model.decomposition,
        "user_counts": users.counts,
        "cells": users.cells,
        "recent_vectors": users.recent_vectors,
        "user_features": encode_feature_table(model.user_features),
        "item_counts": items.counts,
        "counted": items.popularity if stores_popularity or not model.keeps_history else None,
        "vectors": None if items.search_vectors is None else items.search_vectors.array,
        "item_features": encode_feature_table(items.features),
        "statistics": items.statistics,
        "arrays": {name: _encode_array(array) for name, array in items.arrays.items()},
        "signals": {signal.name: signal.get_state() for signal in model.signals},
        "heads": {key: tuple(head) for key, head in model.heads.items()},
        "actions": tuple(model.actions),
    }
    return _encode_nested_records(tree)


def from_tree(tree: dict[str, Any]) -> FittedModel:
    """Rebuild a model from the result of `to_tree`, and check that its arrays are consistent."""
    if unknown_names := [name for name in tree["signals"] if name not in SIGNALS]:
        raise InputError(
            f"The file has the signal {unknown_names[0]!r:.100}, which is not in "
            "daskhoals.signals.registry.SIGNALS. Register its class before you load the file."
        )
    tree = _decode_nested_records(tree)
    schema, decomposition, biases = (
        tree["schema"],
        tree["decomposition"],
        tree["decomposition"].biases,
    )
    user_ids, item_ids = (
        Vocabulary(tree["labels"][mode], mode in schema.legacy_id_modes) for mode in schema.dims[:2]
    )
    users = UserData(
        decomposition.users,
        biases and biases.users,
        *(tree[key] for key in ("user_counts", "cells", "recent_vectors")),
    )
    items = ItemTable(
        item_ids,
        tree["item_counts"],
        PatchedRows.from_array(decomposition.items),
        biases and biases.items,
        None if tree["vectors"] is None else PatchedRows.from_array(tree["vectors"]),
        decode_feature_table(tree["item_features"]),
        tree["counted"],
        tree["statistics"],
        {name: _decode_array(array) for name, array in tree["arrays"].items()},
    )
    model = FittedModel(
        **{key: tree[key] for key in FIELD_KEYS},
        levels={mode: tree["labels"][mode] for mode in schema.context},
        shared=remove_rows(decomposition),
        user_store=UserStore.from_users(
            users, user_ids, decode_feature_table(tree["user_features"])
        ),
        items=items,
        signals=tuple(SIGNALS[name].from_state(state) for name, state in tree["signals"].items()),
        heads={key: Head(*head) for key, head in tree["heads"].items()},
        actions=Actions(*tree["actions"]),
    )
    check_consistency(model)
    return model


def _encode_array(array: ItemArray) -> Any:
    if isinstance(array, PatchedRows):
        return {"base": array.base, "patch": array.patch, "sources": array.sources}
    if isinstance(array, ItemGraphs):
        return {"edges": array.edges[:3], "codes": array.codes, "nodes": array.nodes}
    return array


def _decode_array(tree: Any) -> ItemArray:
    if not isinstance(tree, dict):
        return tree
    if "edges" in tree:
        return ItemGraphs(CsrMatrix(*tree["edges"]), tree["codes"], tree["nodes"])
    return PatchedRows(tree["base"], tree["patch"], tree["sources"])


def _encode_nested_records(tree: dict[str, Any]) -> dict[str, Any]:
    encoded = dict(tree)
    for key, record_type in NESTED_TYPES.items():
        if (record := tree.get(key)) is not None:
            fields = {
                name: getattr(record, field) for name, field in RECORD_KEYS[record_type].items()
            }
            encoded[key] = _encode_nested_records(fields)
    return encoded


def _decode_nested_records(tree: dict[str, Any]) -> dict[str, Any]:
    decoded = dict(tree)
    for key, record_type in NESTED_TYPES.items():
        if tree.get(key) is not None:
            values, keys = _decode_nested_records(tree[key]), RECORD_KEYS[record_type]
            decoded[key] = record_type(**{field: values[name] for name, field in keys.items()})
    return decoded
