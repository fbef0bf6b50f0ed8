"""A blend with networks and a next-item model, through the public calls."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import daskhoals as dh
from daskhoals.automl.scoring import TrialResult

ITEM_COUNT, USERS = 60, list(range(30))


def create_session_log(user_count=300, length=6):
    """Each session takes consecutive items, so only the order tells which end it continues at."""
    rng = np.random.default_rng(0)
    items = rng.integers(ITEM_COUNT, size=(user_count, 1)) + np.arange(length)
    seconds = 1_700_000_000 + rng.integers(10**6, size=(user_count, 1)) + 60 * np.arange(length)
    columns = {"user": np.arange(user_count).repeat(length), "item": items.ravel() % ITEM_COUNT}
    return pd.DataFrame(columns | {"time": pd.to_datetime(seconds.ravel(), unit="s")})


LOG = create_session_log()


def has_more_parts(result, other):
    return (result.is_blended, result.has_network) > (other.is_blended, other.has_network)


@pytest.fixture(scope="module")
def always_use_networks():
    """The linear blend alone is exact on this log, so a network could not gain."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(TrialResult, "is_better_than", has_more_parts)
        monkeypatch.setattr("daskhoals.automl.networks.is_significant", lambda _: True)
        yield


@pytest.fixture(scope="module")
def fitted(always_use_networks):
    model = dh.AutoRecommender(horizon="next", time_budget=10_000, max_trials=0)
    return model.fit(dh.from_dataframe(LOG, time="time"))


def test_next_item_follows_the_last_one(fitted):
    assert fitted.trials_.query("chosen")["network"].item()
    expected = (LOG.groupby("user")["item"].last()[USERS] + 1) % ITEM_COUNT
    assert fitted.recommend(USERS, n=1)["item"].tolist() == expected.tolist()


def test_recommend_from_uses_the_order_of_the_events(fitted):
    for items, expected in ([10, 11, 30, 31], 32), ([30, 31, 10, 11], 12):
        session = pd.DataFrame(
            {"item": items, "time": pd.date_range("2024", periods=4, freq="min")}
        )
        for events in session, session[::-1], session[["item"]], items:
            assert fitted.recommend_from(events, n=1)["item"].item() == expected


def test_lists_predictions_and_audiences_agree(fitted):
    pairs = pd.MultiIndex.from_product([range(300), range(ITEM_COUNT)], names=["user", "item"])
    pairs = pairs.to_frame(index=False)
    scores = pairs.assign(score=fitted.predict(pairs)).sort_values("score", ascending=False)
    lists = fitted.recommend(range(300), n=5, exclude=None)
    expected = scores.groupby("user").head(5).sort_values("user", kind="stable")
    np.testing.assert_allclose(lists["score"], expected["score"], rtol=1e-3, atol=1e-4)
    audience = fitted.likeliest_users([7], n=5, exclude=None, favor_active=False)
    expected = scores.query("item == 7").head(5)
    np.testing.assert_allclose(audience["score"], expected["score"], rtol=1e-3, atol=1e-4)


def test_explanation_sums_to_the_score_and_names_the_last_item(fitted):
    best = fitted.recommend([3], n=1).iloc[0]
    parts = fitted.explain(3, best["item"])
    assert parts["contribution"].sum() == pytest.approx(best["score"], rel=1e-3)
    assert "rest" not in set(parts["source"])
    assert parts["item"].iloc[0] == LOG.query("user == 3")["item"].iloc[-1]


def test_loaded_model_gives_the_same_lists_and_follows_updates(fitted, tmp_path):
    fitted.save(tmp_path / "auto.zip")
    model = dh.load(tmp_path / "auto.zip", mmap=True)
    pd.testing.assert_frame_equal(model.recommend(USERS), fitted.recommend(USERS))
    times = LOG["time"].max() + pd.to_timedelta([1, 2, 3], "min")
    model.update(pd.DataFrame({"user": -1, "item": [-5, 40, 41], "time": times}))
    assert model.recommend(-1, n=1)["item"].item() == 42


def test_forget_removes_the_transitions_of_a_user(always_use_networks):
    def get_edge_weights(model):
        graphs = model.model_.items.arrays["network_graphs"]
        return graphs.get_edge_weights(np.array([5]), 35, [0, 1, 2])

    times = LOG["time"].max() + pd.to_timedelta([1, 2], "min")
    log = pd.concat([LOG, pd.DataFrame({"user": 999, "item": [5, 35], "time": times})])
    model = dh.AutoRecommender(horizon="next", time_budget=10_000, max_trials=0)
    assert get_edge_weights(model.fit(dh.from_dataframe(log, time="time"))).any()
    assert not get_edge_weights(model.forget([999])).any()


def test_model_in_a_directory_gives_the_same_lists(fitted, tmp_path):
    model = clone(fitted).fit(dh.from_dataframe(LOG, time="time"), output_directory=tmp_path / "m")
    for other in model, dh.load(tmp_path / "m"):
        pd.testing.assert_frame_equal(other.recommend(USERS), fitted.recommend(USERS), atol=1e-4)


def test_workers_serve_the_same_lists(fitted, client):
    lists = fitted.recommend_all(n=3).compute()
    np.testing.assert_allclose(lists["score"], fitted.recommend(range(300), 3)["score"], atol=1e-4)
