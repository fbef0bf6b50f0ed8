"""The time-aware default of HOALS, against a pandas oracle and on logs with planted effects."""

import copy

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import daskhoals as dh
from daskhoals.data import small_tensors
from daskhoals.ranking import periods, time_signals
from daskhoals.ranking.weights import create_default_heads
from daskhoals.signals.trend import ACTIVITY_EXPONENT, Trend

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


def get_trend(model):
    return model.model_.get_signal(Trend)


def get_weights(model):
    """Return the weights by task, action, signal and feature."""
    return pd.json_normalize(model.summary()["signal_weights"]).iloc[0]


def get_term_scores(model, names, context=None):
    """Return the users' scores from the signals `names` alone."""
    fitted = model.model_
    scorer = fitted.get_scorer(fitted.contexts.parse_context(context))
    scorer = scorer.select_terms({name: scorer.terms[name] for name in names})
    scores = scorer.compute_score_matrix(*fitted.get_users(USERS))
    return pd.DataFrame(scores, USERS, fitted.item_ids.labels)


def compute_expected_counts(log, trend, now):
    """Return the decayed counts, with a row for each item and action."""
    cells = merge_cells(log)
    weights = trend.unit * cells.groupby("user")["item"].transform("size") ** -ACTIVITY_EXPONENT
    ages = now - (cells["time"] - pd.Timestamp(0, tz="UTC")).dt.total_seconds()
    columns = [0.5 ** (ages / half_life) for half_life in (*trend.half_lives, np.inf)]
    counts = pd.concat(columns, axis=1).mul(weights * (cells["value"] > 0), axis=0)
    counts = counts.groupby([cells["item"], cells["action"]]).sum()
    return counts.reindex(pd.MultiIndex.from_product(counts.index.levels), fill_value=0)


def compute_expected_cosines(model, log, user):
    """Return each item's cosine with the user's query for purchases, and with the latest items."""
    factor = model.factors_["item"].to_pandas().astype(float)
    directions = factor.div(np.linalg.norm(factor, axis=1), axis=0)
    row, level = model.factors_["user"].sel(user=user), model.factors_["action"].sel(action="buy")
    query = row.to_numpy() @ (model.core_.to_numpy() @ level.to_numpy()) / np.linalg.norm(row)
    positive = merge_cells(log).query("user == @user and value > 0")
    positive = positive[positive["time"].rank(method="min", ascending=False) <= 32]
    latest = (1 / positive["time"].rank(ascending=False)) @ directions.loc[positive["item"]].values
    return {"factors": directions @ query, "recency": directions @ latest / np.linalg.norm(latest)}


def assert_matches_oracle(model, log):
    expected = compute_expected_counts(log, get_trend(model), model.model_.now)
    counts = model.model_.items.statistics["trend"]
    np.testing.assert_allclose(counts.reshape(expected.shape), expected, atol=1e-6)
    weights, cell_counts = model.summary()["signal_weights"], merge_cells(log).value_counts("user")
    for name in "factors", "recency":
        light, heavy = (
            weights["period: buy"].get(name, {}).get(f"{kind} user", 0)
            for kind in ("light", "heavy")
        )
        for user, scores in get_term_scores(model, [name], BUY)[::3].iterrows():
            weight = light + (heavy - light) * cell_counts[user] / (cell_counts[user] + 10)
            cosines = compute_expected_cosines(model, log, user)[name]
            np.testing.assert_allclose(scores, weight * cosines, atol=1e-5)


def test_scores_match_the_oracle(model):
    assert_matches_oracle(model, LOG)


def test_factors_are_those_of_a_fit_without_time(model):
    plain = fit_model(LOG, use_time=False)
    assert get_trend(plain) is None
    for mode, factor in plain.factors_.items():
        np.testing.assert_array_equal(model.factors_[mode], factor)


@pytest.mark.parametrize(
    "parameters", [{"method": "direct"}, {"core": "projection"}, {"implicit": False}], ids=str
)
def test_other_methods_and_ratings_ignore_time(parameters):
    assert get_trend(fit_model(LOG[:500], **parameters)) is None


def test_use_time_must_be_boolean():
    with pytest.raises(dh.InputError, match="use_time"):
        fit_model(LOG, use_time="yes")


@pytest.mark.parametrize("context", [None, BUY, {"action": {"buy": 2, "view": -0.5}}], ids=str)
def test_all_calls_give_the_same_scores(model, context):
    expected = get_scores(model, context)
    products = model.query_vectors(USERS, context) @ model.item_vectors().T
    omitted = get_term_scores(model, ["history", "neighbors"], context)
    np.testing.assert_allclose(products + omitted, expected, atol=1e-5)
    pairs = expected.stack().rename("expected").reset_index()
    np.testing.assert_allclose(model.predict(pairs, context), pairs["expected"], atol=1e-5)
    top_scores = model.recommend(USERS, 3, context, exclude=None)["score"].to_numpy()
    np.testing.assert_allclose(top_scores, -np.sort(-expected)[:, :3].ravel(), atol=1e-5)
    explanation = model.explain(3, 50, context)
    assert explanation["contribution"].sum() == pytest.approx(expected.loc[3, 50], abs=1e-5)
    totals = explanation.groupby("source")["contribution"].sum()
    assert {"event", "trend"} <= set(totals.index)
    for name in "recency", "neighbors":
        term_score = get_term_scores(model, [name], context).loc[3, 50]
        assert totals.get(name, 0) == pytest.approx(term_score, abs=1e-5)


def test_scores_are_linear_in_the_level_weights(model):
    fractions = merge_cells(LOG)["action"].value_counts(normalize=True)
    expected = sum(
        fraction * get_scores(model, {"action": level}) for level, fraction in fractions.items()
    )
    np.testing.assert_allclose(get_scores(model), expected, atol=1e-5)


def test_recommend_from_a_stored_history_scores_it_with_the_session_weights(model):
    lists = model.recommend_from(LOG[LOG["user"] == 3], 1000, exclude=None, join=False)
    actual = lists.set_index("item")["score"].sort_index()
    model.model_ = model.model_.replace_weights(task="session")
    np.testing.assert_allclose(actual, get_scores(model).loc[3], atol=0.03)


def test_update_moves_the_trends(model):
    burst = pd.DataFrame({"user": range(0, 600, 6), "item": -1, "action": "view", "value": 1.0})
    repeated = LOG[LOG["user"] < 3]
    events = pd.concat([burst, repeated]).assign(time=START + pd.Timedelta("101D"))
    late_events = make_log(event_count=50, seed=1)
    model.update(events).update(late_events)
    assert model.summary()["latest_event_time"] == events["time"].max()
    assert_matches_oracle(model, pd.concat([LOG, events, late_events], ignore_index=True))
    lists = model.recommend([-5, 7], 3, {"action": "view"})
    assert lists["item"][lists["cold"]].iloc[0] == -1
    assert -1 in lists["item"][~lists["cold"]].tolist()


def test_forget_removes_users_from_the_trends(model):
    model.forget(range(100, 200))
    assert_matches_oracle(model, LOG[~LOG["user"].between(100, 199)].reset_index())
    assert not model.forget(range(300)).model_.items.statistics["trend"].any()


@pytest.mark.parametrize("keep_history", [True, False])
def test_saved_model_has_the_same_scores(fitted, keep_history, tmp_path):
    model = fitted if keep_history else fit_model(LOG, keep_history=False)
    model.save(tmp_path / "model.zip")
    loaded, users = dh.load(tmp_path / "model.zip"), [-5, *USERS]
    np.testing.assert_allclose(get_scores(loaded, BUY, users), get_scores(model, BUY, users), 1e-5)
    remaining = get_scores(loaded.forget([0]), users=USERS[1:])
    differences = (remaining - get_scores(model, users=USERS[1:])).abs()
    assert differences.stack().quantile(0.99) < 0.03


def test_a_cluster_learns_the_same_weights_and_serves_the_same_lists(fitted, client, monkeypatch):
    monkeypatch.setattr(small_tensors, "MIN_DISTRIBUTED_NNZ", 0)
    model = fit_model(dd.from_pandas(LOG, npartitions=2), npartitions=3)
    assert get_weights(model).sub(get_weights(fitted), fill_value=0).abs().max() < 0.05
    lists = model.recommend_all(3, exclude=None).compute().reset_index(drop=True)
    expected_lists = model.recommend(range(300), 3, exclude=None)
    pd.testing.assert_frame_equal(lists, expected_lists, check_dtype=False)
    test = read_log(make_log(seed=1).query("action == 'buy' and value > 0"))
    actual = dh.evaluate(model, test, 3, "ndcg", context=BUY, exclude=None, allow_overlap=True)
    expected = dh.evaluate(model.recommend(range(300), 3, BUY, exclude=None), test, 3, "ndcg")
    assert actual["ndcg"] == pytest.approx(expected["ndcg"])


def test_a_period_separates_the_past_from_the_future(fitted):
    cut, end = START + pd.Timedelta("3D"), START + pd.Timedelta("70D")
    tensor, bounds = read_log(LOG, npartitions=3), (int(cut.timestamp()), int(end.timestamp()))
    period = periods.sample_period(tensor, fitted.model_.scope, bounds, 20, seed=0)
    future = LOG[(LOG["time"] > cut) & (LOG["time"] <= end) & (LOG["value"] > 0)]
    weights = 1 / future.groupby("user")["item"].transform("size")
    is_known = future["user"].isin(LOG["user"][LOG["time"] <= cut])
    for actual, mask in zip(period.counts, (is_known, ~is_known)):
        expected = (weights * mask).groupby([future["item"], future["action"]]).sum().unstack()
        np.testing.assert_allclose(actual, expected.reindex(tensor.labels["item"]).fillna(0))
    assert period.groups.sum(axis=0).tolist() == [20] * 4
    assert period.past.times.max() <= bounds[0] < period.future.times.min()
    assert period.future.times.max() <= bounds[1]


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


def measure_learned_change(model, task):
    """Return the largest distance of the weights for `task` from their defaults."""
    defaults = copy.copy(model)
    heads = create_default_heads(model.model_, time_signals.TASKS)
    defaults.model_ = model.model_.replace_weights(heads=heads)
    return get_weights(model).sub(get_weights(defaults), fill_value=0).filter(like=task).abs().max()


def test_a_tiny_log_has_about_the_default_weights_and_equal_times_have_no_trends():
    assert measure_learned_change(fit_model(LOG[:30]), "period") < 0.02
    assert get_trend(fit_model(LOG.assign(time=START))) is None


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_missing_and_outlying_times_do_not_distort_the_trends(model):
    times = LOG["time"].mask(LOG.index % 50 == 1).mask(LOG.index == 0, START.replace(year=2099))
    distorted = fit_model(LOG.assign(time=times))
    assert distorted.model_.now == model.model_.now
    assert get_trend(distorted).half_lives == get_trend(model).half_lives
    assert distorted.recommend([-5], 5)["item"].min() >= 95


def test_checkpoint_outlives_a_failure_while_the_time_weights_are_learned(tmp_path, monkeypatch):
    def raise_memory_error(*_):
        raise MemoryError

    parameters = {"checkpoint": tmp_path / "checkpoint.zip", "tol": 0}
    with monkeypatch.context() as patch:
        patch.setattr(periods, "sample_period", raise_memory_error)
        with pytest.raises(MemoryError):
            fit_model(LOG[:500], **parameters)
    assert parameters["checkpoint"].exists()
    assert get_trend(fit_model(LOG[:500], **parameters)) is not None
    assert not parameters["checkpoint"].exists()


def test_a_bot_does_not_set_the_trends_or_the_validation_periods():
    end = LOG["time"].max()
    bot = pd.DataFrame({"user": -1, "item": np.arange(100_000) % 60, "action": "view", "value": 1})
    distorted = fit_model(
        pd.concat([LOG, bot.assign(time=end + pd.to_timedelta(bot.index // 60, unit="s"))])
    )
    assert distorted.recommend([-5], 5)["item"].min() >= 95
    assert measure_learned_change(distorted, "period") > 0.05
