"""The linear blend: more signals for a model of factors, with weights for the caller's target."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from daskhoals.automl.folds import ValidationFold, match_target_combinations
from daskhoals.automl.scoring import get_query_users
from daskhoals.data import Tensor
from daskhoals.kernels.hashing import compute_pair_keys
from daskhoals.model.actions import Actions, Head, Heads
from daskhoals.model.construction import add_signals
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.signal import Signal
from daskhoals.ranking.candidates import Queries
from daskhoals.ranking.weights import Fold, fit_weights, get_default_weights
from daskhoals.signals.attributes import Attributes
from daskhoals.signals.counts import Counts
from daskhoals.signals.history import History
from daskhoals.signals.trend import Trend


def select_signals(model: FittedModel, folds: Sequence[ValidationFold]) -> list[Signal]:
    """Return the signals that the blend adds to `model`. One with time signals needs no more."""
    if model.get_signal(Trend):
        return []
    # Without a held-out item that its user has, the history would only learn to hide such items.
    has_own_items = any(
        np.isin(compute_pair_keys(fold.future), compute_pair_keys(fold.history)).any()
        for fold in folds
    )
    counts = Counts(model.user_store.active_count)
    return [counts, History()] if model.keeps_history and has_own_items else [counts]


def extend_model(
    model: FittedModel, tensor: Tensor, signals: Sequence[Signal], actions: Actions
) -> FittedModel:
    """Add `signals` without weights, so the scores stay the same, and a head for each action."""
    if not signals:
        return model
    extended = add_signals(replace(model, actions=actions), signals, tensor.events)
    heads, index = model.heads, extended.action_index
    if model.actions.mode != actions.mode:
        heads = {("period", index.get_key(a)): heads["period", ()] for a in range(index.count)}
    if history := model.get_signal(History):  # `Counts` gives it more features.
        heads = {
            (task, key): _align_weights(
                head, *(history.list_features(source, task) for source in (model, extended))
            )
            for (task, key), head in heads.items()
        }
    # The bias of a new item depends on the biases of all other signals.
    ordered = sorted(extended.signals, key=lambda signal: isinstance(signal, Attributes))
    return replace(extended, signals=tuple(ordered), heads=heads)


def _align_weights(head: Head, old_features: dict, features: dict) -> Head:
    if History.name not in head.weights:
        return head
    by_name = dict(zip(old_features, head.weights[History.name].tolist()))
    weights = np.array([by_name.get(name, 0) for name in features], np.float32)
    return head._replace(weights=head.weights | {History.name: weights})


def list_target_actions(model: FittedModel, fold: ValidationFold) -> list[int]:
    """Return the actions that occur in the target of `fold`, on which `model` was fitted."""
    is_target = match_target_combinations(model.contexts, fold.context)
    actions = np.unique(model.action_index.combination_actions[is_target])
    return actions[actions >= 0].tolist()


def build_queries(model: FittedModel, fold: ValidationFold) -> Queries:
    """Return the queries of `fold` for the weight learner."""
    return Queries(get_query_users(model, fold), fold.future)


def fit_blend(
    models: Sequence[FittedModel], folds: Sequence[ValidationFold], signals: Sequence[Signal]
) -> Heads:
    """Return the heads of the target's actions, for `models` that are extended by `signals`."""
    model = models[-1]
    added = {signal.name: get_default_weights(model, signal, "period") for signal in signals}
    heads = {
        key: head._replace(weights=head.weights | added)
        for key, head in model.heads.items()
        if key[0] == "period"
    }
    weight_folds = []
    for fold_model, fold in zip(models, folds, strict=True):
        # These folds are fitted in full, so every weight of the history can be learned on them.
        learned = tuple(History() if isinstance(s, History) else s for s in fold_model.signals)
        queries = build_queries(fold_model, fold)
        weight_folds.append(Fold(fold_model.replace_weights(signals=learned), {"period": queries}))
    heads = fit_weights(weight_folds, heads, "period")
    keys = map(model.action_index.get_key, list_target_actions(model, folds[-1]))
    return {("period", key): heads["period", key] for key in keys}


def set_heads(model: FittedModel, heads: Heads) -> FittedModel:
    """Return `model` with the weights in `heads`, and with its own for other heads and signals."""
    merged = {
        key: head._replace(weights=head.weights | heads[key].weights) if key in heads else head
        for key, head in model.heads.items()
    }
    return model.replace_weights(heads=merged)
