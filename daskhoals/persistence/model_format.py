"""Conversion between a ``FittedModel`` and the nested dicts of the model file."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from daskhoals.data import Schema
from daskhoals.data.ids import has_legacy_labels
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import CsrMatrix
from daskhoals.kernels.decomposition import Biases, Decomposition
from daskhoals.kernels.objective import Objective
from daskhoals.persistence.feature_format import decode_feature_table, encode_feature_table
from daskhoals.ranking.attribute_regression import AttributeRegression
from daskhoals.ranking.item_content import Exposure, ItemContent, Mix
from daskhoals.ranking.time_model import TimeWeights, Trends
from daskhoals.ranking.trends import TrendClock
from daskhoals.serving.model import FittedModel, Reranker

# Each table maps a key of the model file to the attribute that holds it in memory. The keys are
# part of the file format: after renaming an attribute, change only the right-hand side.
MODEL_KEYS = {
    "schema": "schema",
    "labels": "labels",
    "combinations": "combinations",
    "user_counts": "user_counts",
    "item_counts": "item_counts",
    "combination_counts": "combination_counts",
    "decomposition": "decomposition",
    "objective": "objective",
    "cells": "cells",
    "counted": "stored_popularity",
    "time_range": "time_range",
    "half_life": "half_life",
    "blend": "reranker",
    "user_features": "user_features",
    "item_features": "item_features",
    "user_regression": "user_regression",
    "item_content": "item_content",
    "trends": "trends",
    "batch_digests": "batch_digests",
    "clock_state": "clock_state",
}
FEATURE_KEYS = ("user_features", "item_features")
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
    },
    Trends: {
        "clock": "clock",
        "counts": "counts",
        "time_weights": "weights",
        "history_summaries": "history_summaries",
    },
    TrendClock: {"now": "now", "half_lives": "half_lives", "unit": "unit"},
    TimeWeights: {"forecast": "forecast", "cold_forecast": "cold_forecast", "signals": "signals"},
    AttributeRegression: {
        "feature_scales": "feature_scales",
        "projection": "projection",
        "center": "center",
        "coefficients": "coefficients",
        "mean": "mean",
    },
    ItemContent: {
        "regression": "regression",
        "mix": "mix",
        "mean_norm": "mean_norm",
        "stored_norm": "stored_norm",
        "reliability": "reliability",
        "exposure": "exposure",
    },
    Mix: {
        "temperature": "temperature",
        "ridge_fraction": "ridge_fraction",
        "norm_exponent": "norm_exponent",
        "profile_weight": "profile_weight",
    },
    Exposure: {
        "gain": "gain",
        "offset": "offset",
        "item_count": "item_count",
        "context_offsets": "context_offsets",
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
    "item_content": ItemContent,
    "regression": AttributeRegression,
    "mix": Mix,
    "exposure": Exposure,
    "trends": Trends,
    "clock": TrendClock,
    "time_weights": TimeWeights,
}


def to_tree(model: FittedModel) -> dict[str, Any]:
    """Convert `model` to nested dicts with the keys of the model file."""
    return _encode_record(model, MODEL_KEYS) | {
        "blend": model.reranker and model.reranker.get_state(),
        **{key: encode_feature_table(getattr(model, key)) for key in FEATURE_KEYS},
    }


def from_tree(tree: dict[str, Any], reranker: Reranker | None) -> FittedModel:
    """Rebuild a model from the result of `to_tree`, and check that its arrays are consistent."""
    features = {key: decode_feature_table(tree[key]) for key in FEATURE_KEYS}
    tree = {"clock_state": None} | tree  # Formats 1 and 2 do not have the key.
    model = FittedModel(**_decode_fields(tree | {"blend": reranker} | features, MODEL_KEYS))
    _check_consistency(model)
    return model


def migrate_format_1(tree: dict[str, Any]) -> None:
    """Add to the tree of a format 1 file, in place, the keys that format 2 introduced."""
    model = tree["model"]
    model.update(dict.fromkeys([*FEATURE_KEYS, "user_regression", "item_content"]))
    model["trends"] = model["batch_digests"] = None
    if model["blend"] is not None:
        model["blend"] |= {"networks": {}, "next_item": None}
    model["schema"]["legacy_id_modes"] = tuple(
        mode for mode, labels in model["labels"].items() if has_legacy_labels(labels)
    )


def _encode_record(record: object, keys: dict[str, str]) -> dict[str, Any]:
    tree = {key: getattr(record, attribute) for key, attribute in keys.items()}
    for key, record_type in NESTED_TYPES.items():
        if tree.get(key) is not None:
            tree[key] = _encode_record(tree[key], RECORD_KEYS[record_type])
    return tree


def _decode_fields(tree: dict[str, Any], keys: dict[str, str]) -> dict[str, Any]:
    fields = {attribute: tree[key] for key, attribute in keys.items()}
    for key, record_type in NESTED_TYPES.items():
        if tree.get(key) is not None:
            fields[keys[key]] = record_type(**_decode_fields(tree[key], RECORD_KEYS[record_type]))
    return fields


def _check_consistency(model: FittedModel) -> None:
    """Raise ``ValueError`` on inconsistent shapes or codes; the kernels check no bounds."""
    users, items, contexts, core, biases = model.decomposition
    factors, shape = (users, items, *contexts), [len(model.labels[dim]) for dim in model.dims]
    ranks, n_combinations = tuple(factor.shape[1] for factor in factors), len(model.combinations)
    conditions = [
        [len(factor) for factor in factors] == shape,
        [model.n_users, model.n_items] == shape[:2],
        len(model.combination_counts) == n_combinations,
        len(set(ranks)) == 1 if core is None else core.shape == ranks,
        not biases or [len(biases.users), len(biases.items), *map(len, biases.contexts)] == shape,
        model.combinations.shape[1] == len(contexts),
        all(map(_are_valid_codes, model.combinations.T, shape[2:])),
        model.cells or model.stored_popularity,
        not model.user_features or len(model.user_features.has_row) == shape[0],
        not model.item_features or len(model.item_features.has_row) == shape[1],
    ]
    if cells := model.cells:
        entry_arrays = cells.contexts, cells.items, cells.values, cells.weights, cells.times
        conditions.append(_is_csr(cells.indptr, shape[0], entry_arrays))
        conditions.append(
            _are_valid_codes(cells.items, shape[1])
            and _are_valid_codes(cells.contexts, n_combinations)
        )
    if popularity := model.stored_popularity:
        popularity_arrays = popularity.indices, popularity.values, popularity.weights
        conditions.append(_is_csr(popularity.indptr, n_combinations, popularity_arrays))
        conditions.append(_are_valid_codes(popularity.indices, shape[1]))
    if model.trends:
        conditions.append(model.trends.is_consistent(shape[0], items.shape, model.cells))
    if not all(conditions):
        raise ValueError("the shapes or indices of its arrays are inconsistent")


def _are_valid_codes(codes: np.ndarray, size: int) -> bool:
    return codes.dtype.kind == "i" and (not len(codes) or (codes.min() >= 0 and codes.max() < size))


def _is_csr(indptr: np.ndarray, n_rows: int, fields: Iterable[np.ndarray | None]) -> bool:
    """Return whether `indptr` is a valid row pointer for `n_rows` rows and all of `fields`."""
    lengths = {len(field) for field in fields if field is not None}
    has_valid_indptr = len(indptr) == n_rows + 1 and indptr[0] == 0 and (np.diff(indptr) >= 0).all()
    return bool(has_valid_indptr) and lengths == {indptr[-1]}
