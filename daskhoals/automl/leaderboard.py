"""The tables of the validation results."""

import pandas as pd

from daskhoals.automl.trials import TrialResult


def tabulate_trials(results: list[TrialResult], chosen: TrialResult) -> pd.DataFrame:
    """Return a row for each of `results`, in order."""
    rows = [
        {
            "name": result.name,
            "blended": result.reranker is not None,
            "network": bool(result.reranker and result.reranker.networks),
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
