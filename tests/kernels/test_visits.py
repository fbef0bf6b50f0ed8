"""The decayed visit counts of a model's cells, against pandas."""

import numpy as np
import pandas as pd
import pytest

import daskhoals as dh
from daskhoals.kernels.visits import VISIT_SECONDS

CELL = ["user", "action", "item"]


def make_log(seed):
    """Return repeated events in the order of time, from seconds to weeks apart."""
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "user": rng.integers(12, size=1500),
            "item": rng.integers(6, size=1500),
            "action": rng.choice(["buy", "view"], 1500),
            "value": rng.choice([1.0, 4.0, -1.0], 1500, p=[0.8, 0.1, 0.1]),
            "time": 1_700_000_000 + rng.choice([0, 10, 9000], 1500).cumsum(),
        }
    )


def compute_expected_visits(log, half_lives):
    """Decay each positive event's fraction of a visit to the time of its cell."""
    ages = log.groupby(CELL)["time"].transform("max") - log["time"]
    gaps = log[log["value"] > 0].groupby(CELL)["time"].diff()
    gains = (gaps / VISIT_SECONDS).clip(upper=1).fillna(1).reindex(log.index, fill_value=0)
    columns = pd.concat([gains * 0.5 ** (ages / half_life) for half_life in half_lives], axis=1)
    return columns.groupby([log[name] for name in CELL]).sum()


def fit_model(log):
    tensor = dh.from_dataframe(log, context="action", value="value", time="time", npartitions=3)
    return dh.HOALS(rank=2, n_iter=1).fit(tensor)


@pytest.mark.parametrize("seed", range(2))
def test_visits_of_a_fit_match_pandas(seed):
    log = make_log(seed)
    model = fit_model(log).model_
    expected = compute_expected_visits(log, model.visit_half_lives)
    np.testing.assert_allclose(model.cells.visits, expected, rtol=1e-4, atol=1e-6)


def test_updates_continue_the_visits_of_the_fit():
    log = make_log(2).assign(value=1.0)
    model = fit_model(log[:700].query("user > 1 and item != 3"))
    for batch in log[:700].query("user <= 1 or item == 3"), log[700:1490], log[1490:]:
        model.update(batch)
    expected = compute_expected_visits(log, model.model_.visit_half_lives)
    np.testing.assert_allclose(model.model_.cells.visits, expected, rtol=1e-4, atol=1e-6)
