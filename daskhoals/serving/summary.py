"""The figures by which a fitted model is monitored."""

from typing import Any

import pandas as pd

from daskhoals.model.actions import ActionWeights
from daskhoals.model.fitted_model import FittedModel


def summarize_model(model: FittedModel) -> dict[str, Any]:
    """Return the result of ``Recommender.summary``, without a pass over the users."""
    weights: dict[str, dict[str, dict[str, float]]] = {}
    for (task, request), column in tabulate_weights(model).items():
        for (signal, feature), weight in column[column != 0].items():
            weights.setdefault(f"{task}: {request}", {}).setdefault(signal, {})[feature] = weight
    return {
        "latest_event_time": model.time_range and pd.Timestamp(model.now, unit="s", tz="UTC"),
        "user_count": model.n_users,
        "item_count": model.n_items,
        "cell_count": int(model.combination_counts.sum()),
        "update_count": model.update_count,
        "signal_weights": weights,
    }


def tabulate_weights(model: FittedModel) -> pd.DataFrame:
    """Return the nonzero weights, by (signal, feature) and by (task, requested action)."""
    columns = {
        (task, _name_request(model, key)): {
            (signal.name, feature): weight
            for signal in model.signals
            if signal.name in head.weights
            for feature, weight in zip(
                signal.list_features(model, task), head.weights[signal.name].tolist()
            )
        }
        for (task, key), head in model.heads.items()
        if all(action >= 0 for action, _ in key)
    }
    frame = pd.DataFrame(columns).fillna(0).rename_axis(index=["signal", "feature"])
    return frame[frame.any(axis=1)].rename_axis(columns=["task", "action"])


def _name_request(model: FittedModel, key: ActionWeights) -> str:
    return " + ".join(str(model.actions.levels[action]) for action, _ in key) or "any"
