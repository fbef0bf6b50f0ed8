"""``ItemKNN`` and ``UserHistory`` against pandas, before and after changes to the history."""

import numpy as np
import pytest

import daskhoals as dh

EVENTS = dh.shop_log(40, 25, 10).compute().sort_values("time")


def read_events(events):
    return dh.from_dataframe(events, context="action", time="time", npartitions=2)


def compute_expected_scores(events, use_neighbors):
    cells = events.groupby(["user", "item", "action"])["time"].agg(["max", "size"])
    positions = cells.groupby("user")["max"].rank(method="min", ascending=False)
    weights = np.log2(1 + cells["size"]) / positions**0.7
    history = weights.groupby(["user", "item"]).sum().unstack(fill_value=0)
    if not use_neighbors:
        return history
    unit_columns = (history > 0) / np.sqrt((history > 0).sum())
    return history @ (unit_columns.T @ unit_columns * (1 - np.eye(history.shape[1])))


def assert_scores_match(model, events):
    expected = compute_expected_scores(events, isinstance(model, dh.ItemKNN))
    lists = model.recommend(expected.index, 100, exclude=None)
    actual = lists.pivot(index="user", columns="item", values="score")
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("estimator_class", [dh.ItemKNN, dh.UserHistory])
def test_scores_follow_fit_update_and_forget(estimator_class):
    model = estimator_class(recency=0.7).fit(read_events(EVENTS[:200]))
    assert_scores_match(model, EVENTS[:200])
    assert_scores_match(model.update(EVENTS[200:]), EVENTS)
    assert_scores_match(model.forget([0, 1, 2]), EVENTS[EVENTS["user"] > 2])


def test_item_knn_fits_and_evaluates_on_a_cluster(client):
    model = dh.ItemKNN(recency=0.7).fit(read_events(EVENTS))
    assert_scores_match(model, EVENTS)
    test = EVENTS[["user", "item"]].assign(user=EVENTS["user"] // 2, action="buy")
    lists = model.recommend_all(25, {"action": "buy"}).compute().drop(columns="rank")
    expected = dh.evaluate(lists, test, train=read_events(EVENTS))["ndcg"]
    assert dh.evaluate(model, test)["ndcg"] == pytest.approx(expected)


@pytest.mark.parametrize("options", [{"n_neighbors": 0}, {"n_neighbors": None}, {"recency": -1}])
def test_invalid_parameters_raise_input_error(options):
    with pytest.raises(dh.InputError, match=next(iter(options))):
        dh.ItemKNN(**options).fit(read_events(EVENTS))
