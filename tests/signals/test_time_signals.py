"""The time-aware default of HOALS, against a pandas oracle and on logs with planted effects."""

import copy

import numpy as np
import pandas as pd
import pytest
from daskhoals.ranking.training import PRIOR
from daskhoals.ranking.trends import TrendClock

import daskhoals as dh
from daskhoals.data import small_tensors
from daskhoals.ranking import periods

START = pd.Timestamp("2024-01-01", tz="UTC")
USERS, ITEM_COUNT, BUY = list(range(12)), 120, {"action": "buy"}


def make_log(user_count=300, event_count=6000, trend_fraction=0.4, seed=0):
    """Return 100 days of events. Some are on that day's trending items, the rest follow tastes."""
    rng = np.random.default_rng(seed)
    users, days = rng.integers(user_count, size=event_count), rng.integers(100, size=event_count)
    items = np.where(
        rng.random(event_count) < trend_fraction,
        days + rng.integers(20, size=event_count),
        users % 6 + 6 * rng.integers(ITEM_COUNT // 6, size=event_count),
    )
    return pd.DataFrame(
        {
            "user": users,
            "item": items,
            "action": rng.choice(["view", "buy"], event_count, p=[0.7, 0.3]),
            "value": rng.choice([1.0, -1.0], event_count, p=[0.97, 0.03]),
            "time": START + pd.to_timedelta(days, unit="D"),
        }
    )


def read_log(log, **options):
    return dh.from_dataframe(log, context="action", value="value", time="time", **options)


def fit_model(log, npartitions=None, **parameters):
    return dh.HOALS(rank=6, n_iter=6, **parameters).fit(read_log(log, npartitions=npartitions))


LOG = make_log()


@pytest.fixture(scope="module")
def fitted():
    return fit_model(LOG)


@pytest.fixture
def model(fitted):
    return copy.copy(fitted)


def get_scores(model, context=None, users=USERS):
    lists = model.recommend(users, 1000, context, exclude=None)
    return lists.pivot(index="user", columns="item", values="score")


def merge_cells(log):
    return log.groupby(["user", "action", "item"], as_index=False).agg(
        value=("value", "sum"), time=("time", "max")
    )


def compute_expected_counts(log, clock):
    cells = merge_cells(log)
    weights = clock.unit * cells.groupby("user")["item"].transform("size") ** -0.3
    ages = clock.now - (cells["time"] - pd.Timestamp(0, tz="UTC")).dt.total_seconds()
    columns = [0.5 ** (ages / half_life) for half_life in (*clock.half_lives, np.inf)]
    counts = pd.concat(columns, axis=1).mul(weights * (cells["value"] > 0), axis=0)
    return counts.groupby(cells["item"]).sum()


def compute_expected_scores(model, log, user):
    """Compute the documented score in the average context, up to an offset for the user."""
    trends, cells = model.model_.trends, merge_cells(log)
    counts = compute_expected_counts(log, trends.clock).to_numpy()
    features = np.hstack(
        [
            np.log1p(counts[:, 3:] / 0.3),
            counts[:, 1:4] / (counts[:, 4:] + 1),
            counts[:, :3] / (counts[:, 3:4] + 1),
        ]
    )
    factor = model.factors_["item"].to_pandas().astype(float)
    norms = np.linalg.norm(factor, axis=1)
    directions, row = factor.div(norms, axis=0), model.factors_["user"].sel(user=user).to_numpy()
    history = cells[cells["user"] == user]
    positive = history[history["value"] > 0]
    positive = positive[positive["time"].rank(method="min", ascending=False) <= 32]
    latest = (1 / positive["time"].rank(ascending=False)) @ directions.loc[positive["item"]].values
    level = cells["action"].value_counts(normalize=True) @ model.factors_["action"].to_pandas()
    signals = [
        directions @ (row @ (model.core_.to_numpy() @ level.to_numpy())) / np.linalg.norm(row),
        directions @ latest / np.linalg.norm(latest),
        features @ trends.weights.forecast,
        np.log(cells.groupby("item").size()),
        features[:, 3],
        np.log1p(norms / (0.3 * norms.mean())),
    ]
    activity = len(history) / (len(history) + 10)
    return 0.1 * np.array([1 - activity, activity]) @ trends.weights.signals @ np.array(signals)


def assert_matches_oracle(model, log):
    trends = model.model_.trends
    np.testing.assert_allclose(trends.counts, compute_expected_counts(log, trends.clock), atol=1e-6)
    for user, scores in get_scores(model).iterrows():
        assert np.ptp(scores - compute_expected_scores(model, log, user)) < 1e-4


def test_scores_match_the_oracle(model):
    assert_matches_oracle(model, LOG)


def test_factors_are_those_of_a_fit_without_time(model):
    plain = fit_model(LOG, use_time=False)
    assert plain.model_.trends is None
    for mode, factor in plain.factors_.items():
        np.testing.assert_array_equal(model.factors_[mode], factor)


@pytest.mark.parametrize(
    "parameters", [{"method": "direct"}, {"core": "projection"}, {"implicit": False}], ids=str
)
def test_other_methods_and_ratings_ignore_time(parameters):
    assert fit_model(LOG[:500], **parameters).model_.trends is None


def test_use_time_must_be_boolean():
    with pytest.raises(dh.InputError, match="use_time"):
        fit_model(LOG, use_time="yes")


@pytest.mark.parametrize("context", [None, BUY, {"action": {"buy": 2, "view": -0.5}}], ids=str)
def test_all_calls_give_the_same_scores(model, context):
    expected = get_scores(model, context)
    products = model.query_vectors(USERS, context) @ model.item_vectors().T
    np.testing.assert_allclose(products, expected, atol=1e-5)
    pairs = expected.stack().rename("expected").reset_index()
    np.testing.assert_allclose(model.predict(pairs, context), pairs["expected"], atol=1e-5)
    top_scores = model.recommend(USERS, 3, context, exclude=None)["score"].to_numpy()
    np.testing.assert_allclose(top_scores, -np.sort(-products)[:, :3].ravel(), atol=1e-5)
    explanation = model.explain(3, 50, context)
    assert explanation["contribution"].sum() == pytest.approx(expected.loc[3, 50], abs=1e-5)
    assert set(explanation["source"]) == {"event", "trend"}


def test_scores_are_linear_in_the_level_weights(model):
    fractions = merge_cells(LOG)["action"].value_counts(normalize=True)
    expected = sum(
        fraction * get_scores(model, {"action": level}) for level, fraction in fractions.items()
    )
    np.testing.assert_allclose(get_scores(model), expected, atol=1e-5)


def test_recommend_from_a_stored_history_is_close_to_recommend(model):
    lists = model.recommend_from(LOG[LOG["user"] == 3], 1000, exclude=None, join=False)
    actual = lists.set_index("item")["score"].sort_index()
    np.testing.assert_allclose(actual, get_scores(model).loc[3], atol=0.03)


def test_update_moves_the_trends(model):
    burst = pd.DataFrame({"user": range(0, 600, 6), "item": -1, "action": "view", "value": 1.0})
    repeated = LOG[LOG["user"] < 3]
    events = pd.concat([burst, repeated]).assign(time=START + pd.Timedelta("101D"))
    late_events = make_log(event_count=50, seed=1)
    model.update(events).update(late_events)
    assert model.model_.trends.clock.now == events["time"].max().timestamp()
    assert_matches_oracle(model, pd.concat([LOG, events, late_events], ignore_index=True))
    lists = model.recommend([-5, 7], 3, {"action": "view"})
    assert lists["item"][lists["cold"]].iloc[0] == -1
    assert -1 in lists["item"][~lists["cold"]].tolist()


def test_forget_removes_users_from_the_trends(model):
    model.forget(range(100, 200))
    assert_matches_oracle(model, LOG[~LOG["user"].between(100, 199)].reset_index())
    assert not model.forget(range(300)).model_.trends.counts.any()


@pytest.mark.parametrize("keep_history", [True, False])
def test_saved_model_has_the_same_scores(fitted, keep_history, tmp_path):
    model = fitted if keep_history else fit_model(LOG, keep_history=False)
    model.save(tmp_path / "model.zip")
    loaded, users = dh.load(tmp_path / "model.zip"), [-5, *USERS]
    np.testing.assert_allclose(get_scores(loaded, BUY, users), get_scores(fitted, BUY, users), 1e-5)
    remaining = get_scores(loaded.forget([0]), users=USERS[1:])
    np.testing.assert_allclose(remaining, get_scores(fitted, users=USERS[1:]), atol=0.03)


def test_a_cluster_learns_the_same_weights_and_serves_the_same_lists(fitted, client, monkeypatch):
    monkeypatch.setattr(small_tensors, "MIN_DISTRIBUTED_NNZ", 0)
    model = fit_model(LOG, npartitions=3)
    for actual, expected in zip(model.model_.trends.weights, fitted.model_.trends.weights):
        np.testing.assert_allclose(actual, expected, atol=0.05)
    lists = model.recommend_all(3, exclude=None).compute().reset_index(drop=True)
    expected_lists = model.recommend(range(300), 3, exclude=None)
    pd.testing.assert_frame_equal(lists, expected_lists, check_dtype=False)
    test = read_log(make_log(seed=1).query("action == 'buy' and value > 0"))
    actual = dh.evaluate(model, test, 3, "ndcg", context=BUY, exclude=None, allow_overlap=True)
    expected = dh.evaluate(model.recommend(range(300), 3, BUY, exclude=None), test, 3, "ndcg")
    assert actual["ndcg"] == pytest.approx(expected["ndcg"])


def test_a_period_holds_only_the_past_and_new_items():
    log = make_log(event_count=500)
    cut, end = START + pd.Timedelta("40D"), START + pd.Timedelta("70D")
    clock, tensor = TrendClock(int(cut.timestamp()), (1e5, 1e6), 1.0), read_log(log, npartitions=3)
    period = periods.summarize_period(tensor, clock, int(end.timestamp()), 20, seed=0)
    past = log[log["time"] <= cut]
    future = log[(log["time"] > cut) & (log["time"] <= end) & (log["value"] > 0)]
    pairs = (
        future[["user", "item"]].drop_duplicates().merge(past[["user", "item"]], how="left_anti")
    )
    weights, items = 1 / pairs.groupby("user")["item"].transform("size"), tensor.labels["item"]
    is_known = pairs["user"].isin(past["user"])
    for actual, mask in (period.known_targets, is_known), (period.cold_targets, ~is_known):
        expected = (weights * mask).groupby(pairs["item"]).sum().reindex(items, fill_value=0)
        np.testing.assert_allclose(actual, expected)
    expected_counts = compute_expected_counts(past, clock).reindex(items, fill_value=0)
    np.testing.assert_allclose(period.counts, expected_counts, atol=1e-6)
    assert period.sample.past.n_users == 20
    assert period.sample.past.times.max() <= clock.now < period.sample.future.times.min()


@pytest.mark.parametrize(("trend_fraction", "min_ratio"), [(0.6, 1.5), (0.0, 0.95)])
def test_next_period_gains_from_a_trend_and_does_not_lose_without_one(trend_fraction, min_ratio):
    log = make_log(600, 10_000, trend_fraction)
    is_past = log["time"] < START + pd.Timedelta("90D")
    ndcg = [
        dh.evaluate(fit_model(log[is_past], use_time=flag), read_log(log[~is_past]))["ndcg"]
        for flag in (True, False)
    ]
    assert ndcg[0] > min_ratio * ndcg[1]


def test_cold_users_get_what_is_popular_now(model):
    assert model.recommend([-5], 5)["item"].min() >= 95


def test_a_tiny_log_has_the_prior_weights_and_equal_times_have_no_trends():
    trends = fit_model(LOG[:30]).model_.trends
    np.testing.assert_array_equal(trends.weights.signals, PRIOR.signals)
    assert fit_model(LOG.assign(time=START)).model_.trends is None


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_missing_and_outlying_times_do_not_distort_the_trends(model):
    times = LOG["time"].mask(LOG.index % 50 == 1).mask(LOG.index == 0, START.replace(year=2099))
    distorted = fit_model(LOG.assign(time=times))
    assert distorted.model_.trends.clock[:2] == model.model_.trends.clock[:2]
    assert distorted.recommend([-5], 5)["item"].min() >= 95


def test_checkpoint_outlives_a_failure_while_the_time_weights_are_learned(tmp_path, monkeypatch):
    def raise_memory_error(*_):
        raise MemoryError

    parameters = {"checkpoint": tmp_path / "checkpoint.zip", "tol": 0}
    with monkeypatch.context() as patch:
        patch.setattr(periods, "summarize_period", raise_memory_error)
        with pytest.raises(MemoryError):
            fit_model(LOG[:500], **parameters)
    assert parameters["checkpoint"].exists()
    assert fit_model(LOG[:500], **parameters).model_.trends is not None
    assert not parameters["checkpoint"].exists()


def test_a_bot_does_not_set_the_trends_or_the_validation_periods():
    end = LOG["time"].max()
    bot = pd.DataFrame({"user": -1, "item": np.arange(100_000) % 60, "action": "view", "value": 1})
    distorted = fit_model(
        pd.concat([LOG, bot.assign(time=end + pd.to_timedelta(bot.index // 60, unit="s"))])
    )
    assert distorted.recommend([-5], 5)["item"].min() >= 95
    assert not np.allclose(distorted.model_.trends.weights.forecast, PRIOR.forecast)
