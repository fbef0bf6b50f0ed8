"""Task defaults, other systems' lists, periods, user segments and list comparisons."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import daskhoals as dh

BUY = {"action": "buy"}


@pytest.fixture(scope="module")
def tensor():
    return dh.from_dataframe(dh.shop_log(80, 40, 15).compute(), context="action", time="time")


@pytest.fixture(scope="module")
def split(tensor):
    return dh.data.split_by_time(tensor, test_size=0.2)


def make_lists(train):
    return dh.ItemKNN().fit(train).recommend(range(80), 40, BUY)


def test_target_and_exclude_are_the_defaults_of_every_row(split):
    estimator = dh.AutoRecommender(target=BUY, exclude=None, max_trials=0)
    model, task = estimator.fit(split[0]), {"context": BUY, "exclude": None}
    assert dict(dh.evaluate(model, split[1])) == dict(dh.evaluate(model, split[1], **task))
    assert dh.evaluate(model, split[1], exclude="context").counts["excluded_rows"] > 0
    table = dh.compare({"auto": estimator}, split, baselines="popularity")
    expected = dh.evaluate(dh.MostPopular().fit(split[0]), split[1], **task)
    assert table.loc["popularity", "ndcg"] == pytest.approx(expected["ndcg"])
    with pytest.raises(dh.InputError, match="same task"):
        dh.compare([estimator, dh.AutoRecommender()], split)


@pytest.mark.parametrize(
    ("change_lists", "message"),
    [
        (lambda x: pd.concat([x, x.assign(item=39 - x["item"])]), "two items at one rank"),
        (lambda x: pd.concat([x, x.assign(score=-1.0)]).drop(columns="rank"), "two scores"),
        (lambda x: x.assign(item=x["item"] + 1000), "no item of the training or test"),
        (lambda x: x.groupby("user", as_index=False).agg(list), "one row per item"),
        (lambda x: x.groupby("user", as_index=False).agg(tuple), "one row per item"),
        (lambda x: x.assign(item=x["item"].astype(str) + ",7"), "one row per item"),
    ],
)
def test_malformed_lists_are_refused(split, change_lists, message):
    with pytest.raises(dh.InputError, match=message):
        dh.evaluate(change_lists(make_lists(split[0])), split[1], train=split[0], context=BUY)


def test_compare_reports_a_function_in_each_period(tensor):
    folds = list(dh.data.time_folds(tensor, 2))
    table = dh.compare([make_lists], folds, baselines="popularity", by_period=True, context=BUY)
    for train, test in folds:
        period = pd.Timestamp(test.time_range[0], unit="s", tz="UTC")
        expected = dh.evaluate(make_lists(train), test, train=train, context=BUY)["ndcg"]
        assert table.loc[("make_lists", period), "ndcg"] == pytest.approx(expected)
    ax = dh.evaluation.plot_comparison(table, "ndcg", Figure().subplots())
    np.testing.assert_allclose(ax.lines[0].get_ydata(), table.loc["make_lists", "ndcg"])
    for systems in (lists := make_lists(tensor), {"current": lists}):
        with pytest.raises(dh.InputError, match=r"^A DataFrame of lists .* Pass a function"):
            dh.compare(systems, folds)


def test_segments_average_their_users(tensor, split):
    result = dh.cross_validate(dh.MostPopular(), tensor, cv=2, context=BUY)
    per_user = result.per_user[["ndcg"]]
    assert not per_user.index.is_monotonic_increasing
    own_segments = result.by(per_user.index.to_series())
    pd.testing.assert_frame_equal(own_segments[["ndcg"]], per_user.sort_index())

    result = dh.evaluate(dh.MostPopular().fit(split[0]), split[1], context=BUY)
    segments = pd.Series(["even", "odd"] * 30, name="parity")
    expected = result.per_user.groupby(segments.reindex(result.per_user.index), dropna=False).mean()
    pd.testing.assert_frame_equal(result.by(segments.rename(index=str)), expected)
    with pytest.raises(dh.InputError, match="IDs of evaluated users"):
        result.by(segments.add_prefix("user"))


def test_weekdays_are_in_calendar_order():
    events = dh.shop_log(60, 30, 15).compute()
    events["day"] = events["time"].dt.day_name()
    train, test = dh.data.split_pairs(dh.from_dataframe(events, context="day"))
    model, expected = dh.HOSVD(2).fit(train), pd.date_range("2024-01-01", periods=7).day_name()
    ax = dh.evaluation.plot_contexts(model, ax=Figure().subplots())
    assert [label.get_text() for label in ax.get_yticklabels()] == expected.tolist()
    assert dh.evaluate(model, test).by("day").index.tolist() == expected.tolist()


def test_list_comparison_and_exposure_match_a_worked_example():
    old = pd.DataFrame({"user": [3, 2, 2, 1, 1], "item": [5, 4, 3, 2, 1]})
    new = pd.DataFrame({"user": list("112244"), "item": [1, 2, 1, 8, 1, 9]})
    assert dh.compare_lists(old, new) == pytest.approx(
        {
            "overlap": 0.5,
            "coverage": 4 / 7,
            "old_coverage": 5 / 7,
            "top_item_share": 1,
            "old_top_item_share": 1 / 3,
            "unknown_item_share": 2 / 6,
        }
    )
    ax = dh.evaluation.plot_exposure(new, ax=Figure().subplots())
    np.testing.assert_allclose(ax.lines[0].get_ydata(), np.array([3, 4, 5, 6]) / 6)
    with pytest.raises(dh.InputError, match="new_lists has no rows"):
        dh.compare_lists(old, new[:0])
