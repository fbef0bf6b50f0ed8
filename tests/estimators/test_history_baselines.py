"""``ItemKNN`` and ``UserHistory`` against pandas, before and after changes to the history."""

import numpy as np
import pytest

import daskhoals as dh

EVENTS = dh.shop_log(40, 25, 10).compute().sort_values("time")


def read_events(events):
    return dh.from_dataframe(events, context="action", time="time", npartitions=2)


def compute_history(events):
    cells = events.groupby(["user", "item", "action"])["time"].agg(["max", "size"])
    positions = cells.groupby("user")["max"].rank(method="min", ascending=False)
    weights = np.log2(1 + cells["size"]) / positions**0.7
    return weights.groupby(["user", "item"]).sum().unstack(fill_value=0)


def compute_cosines(events):
    has_item = compute_history(events) > 0
    unit_columns = has_item / np.sqrt(has_item.sum())
    return unit_columns.T @ unit_columns * (1 - np.eye(has_item.shape[1]))


def assert_scores_match(model, events, cosines):
    expected = compute_history(events)
    if isinstance(model, dh.ItemKNN):
        expected @= cosines.reindex(index=expected.columns, columns=expected.columns).fillna(0)
    lists = model.recommend(expected.index, 100, exclude=None)
    actual = lists.pivot(index="user", columns="item", values="score")
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("estimator_class", [dh.ItemKNN, dh.UserHistory])
def test_scores_follow_fit_update_and_forget(estimator_class):
    model, cosines = estimator_class(recency=0.7), compute_cosines(EVENTS[:200])
    assert_scores_match(model.fit(read_events(EVENTS[:200])), EVENTS[:200], cosines)
    assert_scores_match(model.update(EVENTS[200:]), EVENTS, cosines)
    remaining = EVENTS[EVENTS["user"] >= 25]
    supported = cosines.where(compute_cosines(remaining) > 0, 0)
    assert (supported != cosines).any(axis=None)
    assert_scores_match(model.forget(range(25)), remaining, supported)


def test_item_knn_fits_and_evaluates_on_a_cluster(client):
    model = dh.ItemKNN(recency=0.7).fit(read_events(EVENTS))
    assert_scores_match(model, EVENTS, compute_cosines(EVENTS))
    test = EVENTS[["user", "item"]].assign(user=EVENTS["user"] // 2, action="buy")
    lists = model.recommend_all(25, {"action": "buy"}).compute().drop(columns="rank")
    expected = dh.evaluate(lists, test, train=read_events(EVENTS))["ndcg"]
    assert dh.evaluate(model, test)["ndcg"] == pytest.approx(expected)


@pytest.mark.parametrize("options", [{"n_neighbors": 0}, {"n_neighbors": None}, {"recency": -1}])
def test_invalid_parameters_raise_input_error(options):
    with pytest.raises(dh.InputError, match=next(iter(options))):
        dh.ItemKNN(**options).fit(read_events(EVENTS))
