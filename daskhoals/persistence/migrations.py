"""Conversion of the scoring mechanisms of formats 1 and 2 to signals and their weights."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from daskhoals.data.ids import has_legacy_labels
from daskhoals.data.partitions import PartitionedCollection
from daskhoals.execution.local_executor import LocalExecutor
from daskhoals.kernels.mips_index import scale_norms
from daskhoals.kernels.patched_rows import PatchedRows
from daskhoals.model.actions import Actions, ActionWeights, Head, Heads
from daskhoals.model.construction import add_signals, build_vectors
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.imputation import create_attribute_arrays
from daskhoals.persistence import model_format
from daskhoals.persistence.consistency import check_consistency
from daskhoals.signals.activity import COLUMN_SCALE, Activity
from daskhoals.signals.attributes import Attributes, compute_reference_mean
from daskhoals.signals.baseline import WeightedHistory, add_baseline
from daskhoals.signals.counts import Counts
from daskhoals.signals.factors import Factors, add_decomposition_signals
from daskhoals.signals.history import CELL_FEATURES, SHARED_FEATURES, History
from daskhoals.signals.network import NetworkSignal
from daskhoals.signals.recency import Recency
from daskhoals.signals.trend import ITEM_FEATURES, Trend

# In format 2, the factor of the time weights, and the weight of a lift relative to the forecast's.
SCORE_SCALE, LIFT_WEIGHT = 0.1, 0.5
BLEND_CELL_FEATURE_COUNT = 9  # A blend has the first of `CELL_FEATURES`.


def migrate_tree(tree: dict[str, Any], format_version: int) -> None:
    """Change the tree of a file of `format_version` into that of the current one, in place."""
    old = tree["model"]
    if format_version == 1:
        old.update(dict.fromkeys(["user_features", "item_features", "user_regression"]))
        old.update(dict.fromkeys(["item_content", "trends", "batch_digests"]))
        if old["blend"] is not None:
            old["blend"] |= {"networks": {}, "next_item": None}
        old["schema"]["legacy_id_modes"] = tuple(
            mode for mode, labels in old["labels"].items() if has_legacy_labels(labels)
        )
    if format_version <= 2:
        model = _read_format_2(old)
        tree["model"] = model_format.to_tree(model)
        if old["blend"] is not None and "heads" in old["blend"]:
            tree["more"]["_task"]["blend"] = _tabulate_blend(model, old["blend"])


def _read_format_2(old: dict[str, Any]) -> FittedModel:
    trends, blend, content = old["trends"], old["blend"], old["item_content"]
    if old["cells"] is not None:
        old["cells"]["visits"] = None
    summaries = trends and trends["history_summaries"]
    model = model_format.from_tree(
        model_format.NO_SIGNALS
        | old
        | {"item_regression": content and content["regression"]}
        | {"recent_vectors": None if summaries is None else scale_norms(summaries[:, :-1])}
    )
    no_cells = model.user_store.first.users.cells is None
    events = PartitionedCollection(LocalExecutor(), [] if no_cells else [model.cells])
    if blend is not None and "recency" in blend:
        return add_baseline(model, WeightedHistory(**blend), events)
    if blend is not None:
        model = replace(model, actions=Actions(blend["mode"], blend["actions"]))
    model = _convert_trends(model, trends) if trends else add_decomposition_signals(model)
    if blend is not None:
        model = _convert_blend(model, blend, events)
    if content and content["mix"]:
        model = _convert_attributes(model, content, has_own_bias=bool(trends))
    return build_vectors(model)


def _convert_trends(model: FittedModel, trends: dict[str, Any]) -> FittedModel:
    """The old score had six signals, each with a weight for light users and one for heavy users."""
    clock, old_weights, index = trends["clock"], trends["time_weights"], model.action_index
    trend = Trend(clock["half_lives"], clock["unit"], np.ones((index.count, 1)))
    items = replace(model.items, statistics={trend.name: trends["counts"][:, None]})
    model = replace(model, items=items, signals=(Factors(True), Recency(), trend, Activity()))
    check_consistency(model)
    features, means = trend.get_item_features(model, 0)
    # The old item signals were the forecast, the cell count, a share and the factor norm.
    basis = np.eye(len(ITEM_FEATURES))[[0, 8, 3, 9]]
    basis[0, :8] = old_weights["forecast"]
    light, heavy = SCORE_SCALE * old_weights["signals"]
    weights, lift = (light + heavy)[2:] / 2 @ basis, LIFT_WEIGHT * (light + heavy)[2] / 2
    slopes, forecast = (heavy - light)[2:] @ basis @ features / COLUMN_SCALE, basis[0] @ features
    slopes -= np.average(slopes, weights=np.exp(forecast - forecast.max()))
    slopes[model.item_counts == 0] = compute_reference_mean(model, slopes)
    known = {
        Factors.name: [light[0], heavy[0]],
        Recency.name: [light[1], heavy[1]],
        Trend.name: [*weights, lift, lift, weights @ means],
        Activity.name: [1],
    }
    cold = {Trend.name: np.pad(old_weights["cold_forecast"], (0, len(known[Trend.name]) - 8))}
    heads: Heads = {("period", ()): Head({n: np.array(w, np.float32) for n, w in known.items()})}
    heads |= {("cold", index.get_key(action)): Head(cold) for action in range(index.count)}
    items = replace(items, arrays={Activity.name: slopes.astype(np.float32)})
    return replace(model, items=items, heads=heads)


def _convert_blend(
    model: FittedModel, blend: dict[str, Any], events: PartitionedCollection
) -> FittedModel:
    """A blend scored a mix of the actions, and added counts, own items and a network."""
    base = next(head.weights for (task, _), head in model.heads.items() if task == "period")
    signals: list = [Counts(blend["n_users"]), *[History()] * model.keeps_history]
    if networks := blend["networks"]:
        state = {"networks": list(networks.values()), "next_item": blend["next_item"]}
        signals.append(NetworkSignal.from_state(state))
    model, index = add_signals(model, signals, events), model.action_index
    single_keys = [] if index.axis is None else [((a, 1.0),) for a in range(-1, index.count)]
    heads: Heads = {key: head for key, head in model.heads.items() if key[0] == "cold"}
    heads |= {("period", key): Head(base) for key in [(), *single_keys]}
    for key, (scores, count_weights, history) in blend["heads"].items():
        levels = None if index.axis is None else _mix_levels(model, key, scores)
        weights = {name: values * scores[0] for name, values in base.items()}
        if levels is not None:
            # The mix scales the terms that depend on the context, and its total scales the others.
            weights = {name: values.copy() for name, values in base.items()}
            for name in weights.keys() & {Recency.name, Activity.name}:
                weights[name] *= levels.sum()
            if Trend.name in weights:
                weights[Trend.name][[*range(len(ITEM_FEATURES)), -1]] *= levels.sum()
        weights[Counts.name] = count_weights
        if model.keeps_history:
            columns = np.split(history, [BLEND_CELL_FEATURE_COUNT], axis=1)
            gap = np.zeros((len(history), len(CELL_FEATURES) + 2 - BLEND_CELL_FEATURE_COUNT))
            blocks = np.pad(
                np.hstack([columns[0], gap, columns[1]]), ((int(len(history) > 1), 0), (0, 0))
            )
            weights[History.name] = np.pad(blocks.ravel(), (0, len(SHARED_FEATURES))).astype(
                np.float32
            )
        if key in networks:
            weights[NetworkSignal.name] = np.array([other == key for other in networks], np.float32)
        heads["period", key] = Head(weights, levels)
    return replace(model, heads=heads)


def _mix_levels(model: FittedModel, key: ActionWeights, scores: np.ndarray) -> pd.Series:
    """Return the weight of each level. `scores` are those of the request and of each action."""
    index = model.action_index
    assert index.axis is not None
    actions = index.level_actions
    requested: Any = model.contexts.level_fractions[index.axis]
    if key:
        requested = sum((actions == action) * weight for action, weight in key)
    weights = scores[0] * requested + scores[1:][actions] * (actions >= 0)
    return pd.Series(weights, model.contexts.levels[index.axis].labels, float)


def _convert_attributes(
    model: FittedModel, content: dict[str, Any], has_own_bias: bool
) -> FittedModel:
    """The rows of items without events were stored in the factor, scaled to ``stored_norm``."""
    exposure, regression, features = content["exposure"], model.item_regression, model.item_features
    assert regression and features
    offsets, scale = (
        exposure["context_offsets"] or {},
        exposure["gain"] * content["mix"]["profile_weight"],
    )
    if not scale:
        model = replace(
            model, item_regression=regression._replace(projection=regression.projection[:, :0])
        )
    model, is_new = create_attribute_arrays(model), features.has_row & (model.item_counts == 0)
    rows = model.items.factor.array[is_new] / np.float32(content["stored_norm"])
    predicted_rows: PatchedRows = model.items.arrays["predicted_rows"]
    arrays = {
        "is_new": is_new,
        "predicted_rows": predicted_rows.assign_rows(np.flatnonzero(is_new), rows),
    }
    rare_scale = 0.0 if has_own_bias or offsets else scale * content["reliability"]
    signal = Attributes(True, exposure["gain"], scale, rare_scale, 0.0, exposure["item_count"])
    heads = dict(model.heads)
    for (task, key), head in model.heads.items():
        if task == "period":
            pairs = tuple((str(model.actions.levels[a]), weight) for a, weight in key if a >= 0)
            offset = offsets.get(((model.actions.mode, pairs),) if key else (), exposure["offset"])
            weights = np.array([0, offset * (sum(weight for _, weight in key) or 1)], np.float32)
            heads[task, key] = head._replace(weights=head.weights | {signal.name: weights})
    items = replace(model.items, arrays=model.items.arrays | arrays)
    return replace(model, signals=(*model.signals, signal), heads=heads, items=items)


def _tabulate_blend(model: FittedModel, blend: dict[str, Any]) -> pd.DataFrame:
    """Return the ``blend_`` that the file's version showed."""
    actions, counts = blend["actions"], Counts(0).list_count_names(model)
    own_names = *list(CELL_FEATURES)[:BLEND_CELL_FEATURE_COUNT], *counts
    names = ["score", *(f"{action} score" for action in actions), *counts, "lift in the context"]
    names += [f"own {action}: {name}" for action in list(actions) or ["item"] for name in own_names]
    columns = {
        " + ".join(str(actions[action]) for action, _ in key) or "any": np.concatenate(head, None)
        for key, head in blend["heads"].items()
    }
    frame = pd.DataFrame(columns, pd.Index(names, name="feature"))
    return frame[frame.any(axis=1)]
