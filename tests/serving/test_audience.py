"""`likeliest_users` favors the users who are still active."""

import numpy as np
import pandas as pd
import pytest

import daskhoals as dh

LOG = dh.shop_log(200, 60, 30).compute()
# The users from 100 on leave after the first third of the log.
LOG = LOG[(LOG["user"] < 100) | (LOG["time"] < "2024-03-01")]


@pytest.mark.parametrize("estimator", [dh.HOALS(rank=8, n_iter=3), dh.ItemKNN(), dh.MostPopular()])
def test_scores_add_the_activity_in_standard_deviations(estimator):
    model = estimator.fit(dh.from_dataframe(LOG, context="action", time="time"))
    times = LOG.groupby(["user", "item", "action"])["time"].max()
    ages = (LOG["time"].max() - times) / (LOG["time"].max() - LOG["time"].min())
    log_activity = np.log((1 / (ages + 0.01)).groupby("user").sum())
    scores = model.predict(pd.DataFrame({"user": log_activity.index, "item": 16})).to_numpy(float)
    deviation = scores.std() if np.ptp(scores) else 1
    expected = scores + deviation * (log_activity - log_activity.mean())
    expected = expected.drop(LOG.query("item == 16")["user"].unique()).nlargest(20)

    actual = model.likeliest_users([3, 16], 20).query("item == 16")
    plain = model.likeliest_users(16, 1, exclude=None, favor_active=False)

    assert actual["user"].tolist() == expected.index.tolist()
    np.testing.assert_allclose(actual["score"], expected, atol=1e-4)
    assert (actual["user"] < 100).mean() >= 0.9
    assert plain["score"].item() == pytest.approx(scores.max(), abs=1e-5)


def test_activity_follows_updates():
    model = dh.MostPopular().fit(dh.from_dataframe(LOG, time="time"))
    assert 150 not in model.likeliest_users(16, 20, exclude=None)["user"].tolist()

    model.update(pd.DataFrame({"user": 150, "item": range(20), "time": "2024-08-01"}))

    assert model.likeliest_users(16, 1, exclude=None)["user"].tolist() == [150]
