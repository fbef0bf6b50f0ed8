"""``related_items`` against pandas, and the shrinkage of ``similar_items``."""

import numpy as np
import pandas as pd
import pytest
from helpers.reference_scores import assert_top_n

import daskhoals as dh

EVENTS = dh.shop_log(40, 25, 12).compute()
ITEMS = sorted(set(EVENTS["item"]))


def fit_popularity(events, **options):
    return dh.MostPopular().fit(dh.from_dataframe(events, context="action", **options))


def count_pairs(events, use_time):
    latest = events.groupby(["user", "item"], as_index=False)["time"].max()
    latest["weight"] = latest.groupby("user")["item"].transform("size") ** -0.25
    pairs = latest.merge(latest, on=["user", "weight"]).query("item_x != item_y")
    times = EVENTS.groupby(["user", "item"])["time"].max().sort_values()
    time_scale = max(pd.Timedelta("1D"), 100 * times.groupby("user").diff().quantile(0.25))
    distances = (pairs["time_x"] - pairs["time_y"]).abs() / time_scale
    counts = (pairs["weight"] / (1 + use_time * distances)).groupby([pairs.item_x, pairs.item_y])
    return counts.sum().unstack().reindex(index=ITEMS, columns=ITEMS)


@pytest.mark.parametrize("time", ["time", None])
def test_related_items_match_weighted_pair_counts(time):
    model, overall = fit_popularity(EVENTS, time=time), count_pairs(EVENTS, bool(time))
    purchases = count_pairs(EVENTS.query("action != 'view'"), bool(time))
    shares = ((1 + purchases) / (1 + overall)).clip(upper=1)
    expected = (purchases * shares**0.4).fillna(0) + 0.002 * overall

    assert_top_n(model.related_items(ITEMS, 4), overall, 4, "item", "related")
    for n in 3, 10**9:
        lists = model.related_items([*ITEMS, -1], n, {"action": ["cart", "buy"]}, ITEMS[::2])
        assert_top_n(lists, expected[ITEMS[::2]], n, "item", "related")


def test_related_items_follow_update_and_forget():
    events = pd.DataFrame({"user": 1, "item": ["cpu", "other cpu"], "action": "view"})
    model = fit_popularity(events)
    assert model.related_items("cpu")["related"].tolist() == ["other cpu"]
    model.update(pd.DataFrame({"user": 2, "item": ["cpu", "board"], "action": "cart"}))
    lists = model.related_items("cpu", context={"action": "cart"})
    assert lists["related"].tolist() == ["board", "other cpu"]
    assert model.forget(2).related_items("cpu")["related"].tolist() == ["other cpu"]
    assert model.related_items([]).empty


def test_related_items_need_the_history_and_a_known_item():
    tensor = dh.from_dataframe(EVENTS)
    with pytest.raises(dh.InputError, match="keep_history=True"):
        dh.MostPopular(keep_history=False).fit(tensor).related_items(ITEMS)
    with pytest.raises(dh.InputError, match="'nothing'"):
        dh.MostPopular().fit(tensor).related_items("nothing")


@pytest.mark.parametrize("keep_history", [True, False])
def test_items_with_one_user_are_not_the_most_similar(keep_history):
    rng = np.random.default_rng(0)
    users = np.arange(300).repeat(3)
    common = pd.DataFrame({"user": users, "item": users % 3 * 10 + rng.integers(6, size=900)})
    rare = pd.DataFrame({"user": range(300), "item": range(1000, 1300)})
    tensor = dh.from_dataframe(pd.concat([common, rare]))
    model = dh.HOALS(rank=8, n_iter=5, keep_history=keep_history).fit(tensor)

    shrunk, plain = (model.similar_items([0, 10, 20], 3, shrink=flag) for flag in (True, False))

    assert (plain["similar"] >= 1000).mean() > 0.5
    assert (shrunk["similar"] // 10 == shrunk["item"] // 10).all()
    assert shrunk["score"].between(0, 1).all()


def test_log_without_baskets_lists_items_of_the_same_category():
    tensor = dh.from_dataframe(dh.shop_log(), context="action", time="time")
    categories = dh.shop_catalog().set_index("item")["category"]
    lists = dh.MostPopular().fit(tensor).related_items(range(500), 5, {"action": ["cart", "buy"]})
    assert (lists["item"].map(categories) == lists["related"].map(categories)).mean() > 0.85
