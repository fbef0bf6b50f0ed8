"""Events reach ``update``, ``recommend_from``, ``predict`` and ``evaluate`` as they reach a fit."""

import numpy as np
import pandas as pd
import pytest
from helpers.event_data import create_event_frame, get_cells, make_random_log

import daskhoals as dh
from daskhoals.data.export import to_frame

TIMEZONES = ["UTC", "Asia/Tokyo", "America/Los_Angeles"]


def get_history(estimator):
    model = estimator.model_
    return to_frame(model.cells, model.schema, model.labels, model.combinations)


def fit_popularity(log, half_life=None, **options):
    return dh.MostPopular(half_life).fit(dh.from_dataframe(log, time="time", **options))


@pytest.mark.parametrize("seed", range(24))
def test_fit_then_update_stores_the_history_of_one_fit(seed):
    rng = np.random.default_rng(seed)
    log = make_random_log(seed, 200, text=seed % 2).assign(weekday=rng.integers(0, 7, 200))
    log = log.sort_values("time") if rng.random() < 0.7 else log
    moments = pd.to_datetime(log.time, unit="s")
    log["time"] = [log.time, moments, moments.astype(str), moments.dt.tz_localize("CET")][seed % 4]
    options = {
        "half_life": [None, "2D", "30D"][rng.integers(3)],
        "timezone": TIMEZONES[seed % 3],
        "context": [[], ["action", "time.weekday"], ["time.hour"]][rng.integers(3)],
        **[{}, {"value": "value"}, {"rating": "value"}][rng.integers(3)],
    }
    first_cut, second_cut = np.sort(rng.choice(np.arange(20, 200), 2, replace=False))
    model = fit_popularity(log[:first_cut], **options)
    model.update(log[first_cut:second_cut]).update(log[second_cut:])
    expected = fit_popularity(log, **options)
    pd.testing.assert_frame_equal(get_history(model), get_history(expected), rtol=1e-5, atol=0)
    assert model.model_.time_range == expected.model_.time_range


@pytest.mark.parametrize("timezone", TIMEZONES)
def test_update_weights_events_by_age_in_any_timezone(timezone):
    times = pd.date_range("2024-03-01", periods=4, freq="6h")
    log = pd.DataFrame({"user": 1, "item": range(4), "time": times})
    model = fit_popularity(log[:2], "6h", timezone=timezone).update(log[2:])
    assert model.model_.cells.values.tolist() == [0.125, 0.25, 0.5, 1]


def test_recommend_from_does_not_depend_on_the_timezone():
    log = make_random_log()
    expected, actual = (
        dh.HOALS(rank=4, half_life="6h")
        .fit(dh.from_dataframe(log, time="time", timezone=timezone))
        .recommend_from(log.nlargest(5, "time").assign(user=1000))
        for timezone in TIMEZONES[:2]
    )
    pd.testing.assert_frame_equal(actual, expected)


def test_update_with_only_a_time_outlier_applies_no_decay():
    log = make_random_log()
    model, expected = fit_popularity(log, "5D"), fit_popularity(log, "5D")
    with pytest.warns(UserWarning, match="2099-01-01"):
        model.update(create_event_frame([(1000, 1, "2099-01-01")], "user item time"))
    for estimator in (model, expected):
        estimator.update(log[:5].assign(time=log.time.max() + 86_400))
    pd.testing.assert_frame_equal(get_history(model)[:-1], get_history(expected))
    assert get_history(model).time.max() == get_history(expected).time.max()


def test_the_time_overrides_a_column_named_as_a_derived_mode():
    log = make_random_log()
    log["weekday"] = pd.to_datetime(log.time, unit="s").dt.day_of_week
    model, plain = fit_popularity(log, context="time.weekday"), log.drop(columns="weekday")
    np.testing.assert_array_equal(model.predict(log), model.predict(plain))
    pd.testing.assert_frame_equal(model.recommend_from(log[:9]), model.recommend_from(plain[:9]))
    assert (
        dh.evaluate(model, log, exclude=None)["ndcg"]
        == dh.evaluate(model, plain, exclude=None)["ndcg"]
    )
    with pytest.raises(dh.InputError, match="not a level of 'weekday'"):
        model.update(log.drop(columns="time"))
    model.update(log).update(log.drop(columns="time").assign(weekday="Monday"))
    assert len(model.model_.labels["weekday"]) == 7


def test_new_events_get_the_validation_and_warnings_of_a_reader():
    log = make_random_log()
    model = fit_popularity(log, context=["action", "time.weekday"])
    with pytest.warns(UserWarning, match="'Buy' and 'buy'"):
        model.update(log[:1].assign(action="Buy"))
    with pytest.warns(UserWarning, match="Dropped 1 rows"):
        model.update(log[:2].assign(item=[1, None]))
    for method in (model.update, model.recommend_from, model.predict):
        with pytest.raises(dh.InputError, match="time_format"):
            method(log[:1].assign(time=20240301))


def test_a_refund_cancels_its_purchases_exactly():
    prices = np.random.default_rng(0).integers(1, 50_000, (200, 5)) / 100
    purchases = pd.DataFrame({"user": np.arange(200).repeat(5), "value": prices.ravel()})
    refunds = pd.DataFrame({"user": range(200), "value": -prices.sum(axis=1)})
    purchases, refunds = (log.assign(item=1, time=10**9) for log in (purchases, refunds))
    tensor = dh.from_dataframe(pd.concat([purchases, refunds]), value="value")
    assert not tensor.gather_cells().values.any()
    assert not fit_popularity(purchases, value="value").update(refunds).model_.cells.values.any()


@pytest.mark.parametrize(("amounts", "expected"), [([1e7, 1 - 1e7], 1), ([999.99, -999.98], 0.01)])
def test_a_small_balance_is_not_a_rounding_error(amounts, expected):
    tensor = dh.from_dataframe(
        pd.DataFrame({"user": 1, "item": 1, "value": amounts}), value="value"
    )
    assert get_cells(tensor)[1, 1] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("amount", [0, -5])
@pytest.mark.parametrize("options", [{"method": "direct"}, {}])
def test_a_user_with_no_positive_amount_gets_the_popular_items(amount, options):
    refund = create_event_frame([(1000, 3, "buy", amount)])
    tensor = dh.from_dataframe(pd.concat([make_random_log(), refund]), value="value")
    model = dh.HOALS(rank=4, **options).fit(tensor)
    expected = [item for item in model.recommend([2000], n=6).item if item != 3][:5]
    all_lists = model.recommend_all(n=5).compute()
    assert all_lists[all_lists.user == 1000].item.tolist() == expected
    assert model.recommend([1000], n=5).item.tolist() == expected
    assert model.recommend_from(refund.assign(user=3000), n=5).item.tolist() == expected
    dh.evaluate(model, refund.assign(item=1, value=1))


@pytest.mark.parametrize("estimator", [dh.HOALS, dh.MostPopular, dh.AutoRecommender])
def test_a_log_with_no_positive_amount_is_rejected(estimator):
    log = make_random_log()
    with pytest.raises(dh.InputError, match="positive 'value'"):
        estimator().fit(dh.from_dataframe(log.assign(value=-log.value), value="value"))


@pytest.mark.parametrize("keep_history", [True, False])
def test_popularity_follows_a_decayed_tensor(keep_history, tmp_path):
    tensor = dh.from_dataframe(make_random_log(), context="action", time="time")
    expected = dh.MostPopular("1D").fit(tensor.flatten()).recommend([1000], exclude=None)
    dh.MostPopular(None, keep_history).fit(tensor.decayed("1D").flatten()).save(tmp_path / "model")
    actual = dh.load(tmp_path / "model").recommend([1000], exclude=None)
    pd.testing.assert_frame_equal(actual, expected)
