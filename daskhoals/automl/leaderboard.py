"""The tables of the validation results."""

import pandas as pd

from daskhoals.automl.scoring import TrialResult
from daskhoals.model.fitted_model import FittedModel
from daskhoals.serving.summary import tabulate_weights
from daskhoals.signals.history import History


def tabulate_trials(results: list[TrialResult], chosen: TrialResult) -> pd.DataFrame:
    """Return a row for each of `results`, in order."""
    rows = [
        {
            "name": result.name,
            "blended": result.is_blended,
            "network": result.has_network,
            **result.metrics.means,
            "fit_seconds": result.seconds,
            "chosen": result is chosen,
            "estimator": " ".join(repr(result.estimator).split()),
        }
        for result in results
    ]
    return pd.DataFrame(rows)


def build_leaderboard(trials: pd.DataFrame) -> pd.DataFrame:
    """Return the chosen row, named ``"blend"`` if it is one, then each candidate's best row."""
    rows = trials[trials["chosen"] | ~trials["blended"]]
    rows = rows.assign(name=rows["name"].mask(rows["blended"], "blend"))
    rows = rows.sort_values(["chosen", "score"], ascending=False, kind="stable")
    columns = rows.columns.difference(["blended", "network"], sort=False)
    return rows[columns].drop_duplicates("name").set_index("name")


def tabulate_blend(model: FittedModel) -> pd.DataFrame:
    """Return the nonzero weights for known users, by feature and requested action."""
    weights = tabulate_weights(model)["period"].rename_axis(columns=None)
    names = [
        feature if signal == History.name else f"{signal}: {feature}"
        for signal, feature in weights.index
    ]
    weights = weights.set_axis(pd.Index(names, name="feature"))
    return weights[weights.any(axis=1)]
