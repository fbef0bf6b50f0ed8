"""AutoRecommender through its public calls."""

import copy

import dask
import numpy as np
import pandas as pd
import pytest
from distributed import Future, get_task_stream
from sklearn.base import clone

import daskhoals as dh
from daskhoals.data import small_tensors

BUY = {"action": "buy"}
BASELINES = {"hoals", "most_popular", "own_history", "flattened_als"}
RANKING_BASELINES = BASELINES | {"recent_popularity", "item_knn"}
LOG = dh.shop_log(300, 120, 25).compute().reset_index(drop=True)
TRAIN, TEST = dh.data.leave_last_out(dh.from_dataframe(LOG, context="action", time="time"), BUY)
USERS = list(range(40))


def create_automatic(max_trials=0, **parameters):
    """The trials end the search, so that no result depends on this machine's speed."""
    return dh.AutoRecommender(time_budget=10_000, max_trials=max_trials, **parameters)


@pytest.fixture(scope="module")
def fitted():
    return create_automatic(2, target=BUY, horizon="next").fit(TRAIN)


def test_the_blend_leads_the_leaderboard_and_wins_on_unseen_purchases(fitted):
    board = fitted.leaderboard_
    assert set(board.index) > RANKING_BASELINES
    assert board.index[board["chosen"]].tolist() == [board.index[0]] == ["blend"]
    assert board["score"][1:].is_monotonic_decreasing
    assert board["score"].iloc[0] > board.loc["hoals", "score"]
    assert (~fitted.trials_["blended"]).sum() == len(RANKING_BASELINES) + 2
    assert any(name.startswith("own cart") for name in fitted.blend_.index)
    blended, plain = (
        dh.evaluate(model, TEST, allow_overlap=True)["ndcg"]
        for model in (fitted, dh.HOALS().fit(TRAIN))
    )
    assert blended > plain


def test_leaderboard_estimates_the_next_period():
    """Each purchase comes a minute after its view, which a split by user would keep."""
    rng = np.random.default_rng(0)
    views = pd.DataFrame(
        {"user": rng.integers(150, size=1500), "item": rng.integers(300, size=1500)}
    )
    views["time"] = pd.to_datetime(1_700_000_000 + rng.integers(10**7, size=1500), unit="s")
    buys = views.assign(time=views["time"] + pd.Timedelta("1min"))
    log = pd.concat([views.assign(action="view"), buys.assign(action="buy")])
    model = create_automatic(target=BUY).fit(dh.from_dataframe(log, context="action", time="time"))
    assert set(model.leaderboard_.index) >= RANKING_BASELINES
    assert model.leaderboard_["hit_rate"].max() < 0.15


def test_leaderboard_on_the_callers_split_agrees_with_evaluate():
    tensor = dh.from_dataframe(LOG, context="action", time="time")
    train, test = dh.data.split_by_time(tensor)
    model = create_automatic(target=BUY, exclude="all").fit(tensor, validation=(train, test))
    test = test.to_pandas().query("action == 'buy'")
    test = test[test["user"].isin(train.to_pandas()["user"])]
    for name, estimator in {"item_knn": dh.ItemKNN(), "hoals": dh.HOALS()}.items():
        expected = dh.evaluate(estimator.fit(train), test, exclude="all")["ndcg"]
        assert model.leaderboard_.loc[name, "ndcg"] == pytest.approx(expected, abs=1e-3)
    assert len(model.model_.cells.items) == tensor.nnz


def test_horizon_needs_times():
    with pytest.raises(dh.InputError, match="horizon='next'"):
        dh.AutoRecommender(horizon="next").fit(dh.from_dataframe(LOG))


def test_the_winner_is_fitted_on_everything(fitted):
    assert len(fitted.model_.cells.items) == TRAIN.nnz
    winner = eval(fitted.leaderboard_["estimator"].iloc[0], {n: getattr(dh, n) for n in dir(dh)})
    np.testing.assert_allclose(
        fitted.factors_["user"], winner.fit(TRAIN).factors_["user"], atol=1e-4
    )


def test_calls_default_to_the_target_and_the_exclusion():
    tensor = dh.from_dataframe(LOG, context=["action", "time.weekend"])
    model, same = (
        create_automatic(target=BUY, exclude="all").fit(tensor),
        pd.testing.assert_frame_equal,
    )
    lists = model.recommend(USERS)
    same(lists, model.recommend(USERS, 10, BUY, "all"))
    assert lists.merge(LOG).empty
    assert not model.recommend(USERS, exclude=None).merge(LOG).empty
    assert not lists.equals(model.recommend(USERS, context={}))
    weekend = {"weekend": tensor.labels["weekend"][0]}
    same(model.recommend(USERS, context=weekend), model.recommend(USERS, context=weekend | BUY))
    all_lists = model.recommend_all().compute()
    assert all_lists["item"].tolist()[: len(lists)] == lists["item"].tolist()
    np.testing.assert_allclose(model.predict(lists), lists["score"], atol=1e-4)
    pd.testing.assert_frame_equal(model.query_vectors([0]), model.query_vectors([0], BUY))
    same(model.set_params(target=None, exclude=None).recommend(USERS), lists)


def test_an_explanation_adds_up(fitted):
    best = fitted.recommend([3], n=1).iloc[0]
    parts = fitted.explain(3, best["item"])
    assert parts["contribution"].sum() == pytest.approx(best["score"], abs=1e-3)


def test_a_loaded_model_is_the_same_and_follows_new_events(fitted, tmp_path):
    fitted.save(tmp_path / "auto.zip")
    model = dh.load(tmp_path / "auto.zip")
    assert model.get_params() == fitted.get_params()
    for read in lambda m: m.leaderboard_, lambda m: m.blend_, lambda m: m.recommend(USERS):
        pd.testing.assert_frame_equal(read(model), read(fitted))

    # A new user, item and action, each sorting before the old ones.
    events = {"user": -1, "item": [77, 77, -5], "action": ["view", "cart", "ask"]}
    events = pd.DataFrame(events | {"time": LOG["time"].max()})
    assert model.recommend_from(events[:2])["item"][0] == 77
    assert model.update(events).recommend(-1)["item"][0] == 77
    before, after = fitted.recommend(USERS, n=1), model.recommend(USERS, n=1)
    assert (before["item"] == after["item"]).mean() > 0.9
    assert model.forget([-1]).recommend(-1)["cold"].all()


def test_a_small_tensor_is_searched_in_the_client_and_stays_on_its_workers(client, tmp_path):
    LOG[:3000].to_parquet(tmp_path / "log.parquet")
    tensor = dh.read_parquet(tmp_path / "log.parquet", context="action", time="time")
    (tmp_path / "log.parquet").unlink()  # Reading the source again would fail.
    with get_task_stream(client) as stream:
        model = dh.AutoRecommender(BUY, max_trials=0).fit(tensor)
    assert not any("solve" in str(task["key"]) for task in stream.data)
    assert model.fallback_ is None
    assert all(isinstance(partition, Future) for partition in tensor.get_partitions())


def test_a_clone_on_a_cluster_gives_the_same_model(client, monkeypatch):
    monkeypatch.setattr(small_tensors, "MIN_DISTRIBUTED_NNZ", 0)
    tensor = dh.from_dataframe(LOG[:3000], context="action", npartitions=2)
    model = create_automatic(target=BUY).fit(tensor)
    lists = model.recommend_all().compute().reset_index(drop=True)
    with dask.config.set(scheduler="threads"):
        local = clone(model).fit(tensor).predict(lists)
    np.testing.assert_allclose(local, lists["score"], rtol=0.02, atol=0.02)


def test_ratings_are_compared_by_their_errors():
    rng = np.random.default_rng(0)
    table = 3 + rng.normal(size=(60, 2)) @ rng.normal(size=(2, 40))
    frame = pd.DataFrame(np.argwhere(table)[rng.permutation(2400)], columns=["user", "item"])
    frame = frame.assign(stars=table[frame["user"], frame["item"]], location=frame.index % 2)
    model = create_automatic(2).fit(
        dh.from_dataframe(frame[:1500], context="location", rating="stars")
    )
    assert set(model.leaderboard_.index) >= BASELINES
    assert model.leaderboard_["rmse"][1:].is_monotonic_increasing
    assert model.blend_.empty
    assert dh.evaluate(model, frame[1500:])["rmse"] < 0.5 * table.std()


@pytest.mark.parametrize(
    "reading",
    [
        {},
        {"context": "action", "rating": "stars"},
        {"context": ["action", "time.weekday", "time.season"]},
    ],
    ids=["matrix", "ratings", "five modes"],
)
@pytest.mark.parametrize("rows", [1, 5, 60])
def test_defaults_work_on_a_few_rows(reading, rows):
    log = LOG[:rows].assign(stars=lambda frame: frame.index % 5)
    model = dh.AutoRecommender().fit(dh.from_dataframe(log, **reading))
    assert set(model.leaderboard_.index) >= BASELINES
    assert model.leaderboard_.index[0] == "hoals"
    assert np.isfinite(model.predict(log)).all()
    assert len(model.recommend(log["user"][:1], exclude=None))


def test_contexts_are_kept_where_they_decide():
    rng = np.random.default_rng(0)
    users, locations = rng.integers(100, size=5000), rng.integers(2, size=5000)
    items = 30 * ((users + locations) % 2) + rng.integers(30, size=5000)
    log = pd.DataFrame({"user": users, "item": items, "location": locations})
    lists = (
        create_automatic(12)
        .fit(dh.from_dataframe(log, context="location"))
        .recommend(USERS, 3, {"location": 1})
    )
    assert (lists["item"] // 30 == (lists["user"] + 1) % 2).mean() > 0.9


def test_without_the_history_the_blend_uses_none():
    model = create_automatic(target=BUY, keep_history=False, horizon="next").fit(TRAIN)
    assert model.model_.cells is None
    assert not model.blend_.index.str.contains("own|latest").any()
    assert len(model.recommend([0], exclude=None)) == 10


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"target": {"action": "gift"}}, "not a level"),
        ({"target": {"mood": "buy"}}, "not a context mode"),
        ({"target": "buy"}, "levels by mode"),
        ({"target": {"action": {"buy": -1}}}, "no rows in the target"),
        ({"exclude": "seen"}, "exclude is"),
        ({"exclude": {"action": "gift"}}, "not a level"),
        *(({"time_budget": bad}, "time_budget is") for bad in (0, -1, "5m", None, float("nan"))),
        ({"max_trials": 1.5}, "max_trials is"),
        ({"seed": -1}, "seed is"),
        *(({"horizon": bad}, "horizon") for bad in ("soon", -1, None)),
        ({"keep_history": "yes"}, "keep_history is"),
    ],
)
def test_bad_parameters_raise_before_the_search(parameters, message, fitted, monkeypatch):
    monkeypatch.delattr("daskhoals.automl.estimator.run_search")
    model = copy.copy(fitted).set_params(**parameters)
    with pytest.raises(dh.InputError, match=message):
        model.fit(TRAIN)
    assert model.model_ is fitted.model_
