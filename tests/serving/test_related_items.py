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


def count_common_users(events):
    incidence = pd.crosstab(events["item"], events["user"]).clip(upper=1)
    return (incidence @ incidence.T).reindex(index=ITEMS, columns=ITEMS).fillna(0)


def compute_scores(events, use_time):
    times = EVENTS.groupby(["user", "item"])["time"].max().sort_values()
    time_scale = max(pd.Timedelta("1D"), 100 * times.groupby("user").diff().quantile(0.25))
    latest = events.groupby(["user", "item"], as_index=False)["time"].max()
    latest["age"] = (latest.groupby("user")["time"].transform("max") - latest["time"]) / time_scale
    latest["age"] *= use_time
    latest["is_last"] = latest["age"] < 1
    baskets = (latest["age"] // 1).groupby(latest["user"]).transform("nunique")
    excess = (latest["is_last"] - 1 / baskets).groupby(latest["item"]).agg(["sum", "size"])
    repeats = excess["sum"].clip(0) / (excess["size"] + 100)
    shares = latest.groupby("item")["is_last"].sum() / (latest["user"].nunique() + 1)
    pairs = latest.merge(latest, on="user").query("item_x != item_y")
    weights = 1 / (1 + (pairs["age_x"] - pairs["age_y"]).abs()) + pairs["item_y"].map(repeats)
    sums = weights.groupby([pairs["item_x"], pairs["item_y"]]).sum().unstack()
    return (sums * (1 - shares**2) ** 6).reindex(index=ITEMS, columns=ITEMS)


@pytest.mark.parametrize("time", ["time", None])
def test_related_items_match_weighted_pair_counts(time):
    model, overall = fit_popularity(EVENTS, time=time), compute_scores(EVENTS, bool(time))
    purchases = EVENTS.query("action != 'view'")
    expected = compute_scores(purchases, bool(time)).fillna(0) + 0.002 * overall
    supports = count_common_users(purchases)

    assert_top_n(model.related_items(ITEMS, 4), overall, 4, "item", "related")
    for n, min_users in (3, 0), (10**9, 0), (10, 1), (3, 2):
        lists = model.related_items(
            [*ITEMS, -1], n, {"action": ["cart", "buy"]}, ITEMS[::2], min_users=min_users
        )
        assert_top_n(lists, expected[supports >= min_users][ITEMS[::2]], n, "item", "related")
        assert (
            lists["support"].tolist() == supports.stack()[zip(lists.item, lists.related)].tolist()
        )


def test_support_counts_users_with_long_histories():
    events = pd.DataFrame({"user": [1, 1, *[2] * 3000], "item": [0, 1, *range(3000)]})
    events["time"] = pd.date_range("2025", periods=len(events), freq="min")
    model = dh.MostPopular().fit(dh.from_dataframe(events, time="time"))
    assert model.related_items(0, min_users=2)[["related", "support"]].values.tolist() == [[1, 2]]


@pytest.mark.parametrize("time", ["time", None])
@pytest.mark.parametrize("baskets_per_user", [1, 3, 12])
def test_accessory_ranks_above_a_bag_that_is_in_most_baskets(baskets_per_user, time):
    rng, count = np.random.default_rng(0), 4800
    devices = rng.integers(20, size=count)
    baskets = pd.DataFrame({"user": np.arange(count) // baskets_per_user})
    baskets["time"] = pd.Timestamp("2025") + pd.to_timedelta(rng.integers(300, size=count), "D")
    parts = [(devices, 1), (devices + 100, 0.3), (999, 0.7), (rng.integers(200, 300, count), 1)]
    events = pd.concat(baskets.assign(item=item)[rng.random(count) < rate] for item, rate in parts)

    lists = dh.MostPopular().fit(dh.from_dataframe(events, time=time)).related_items(range(20), 200)

    ranks = lists.set_index(["item", "related"])["rank"]
    assert all(ranks[device, device + 100] < ranks.get((device, 999), 201) for device in range(20))
    if time:
        assert all(ranks[device, device + 100] == 1 for device in range(20))


def test_related_items_for_a_large_catalog_need_no_dense_rows():
    items = np.arange(100_000)  # Dense rows would take 10**10 operations.
    model = dh.MostPopular().fit(
        dh.from_dataframe(pd.DataFrame({"user": items // 2, "item": items}))
    )
    np.testing.assert_array_equal(model.related_items(items)["related"], items ^ 1)


def test_automatic_model_finds_related_items_in_its_target():
    tensor, buy = dh.from_dataframe(EVENTS, context="action"), {"action": "buy"}
    lists = dh.AutoRecommender(target=buy, max_trials=0).fit(tensor).related_items(ITEMS)
    assert lists.equals(fit_popularity(EVENTS).related_items(ITEMS, context=buy))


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
    for items in 9999, np.array([9999]), [np.int64(9999), "x"]:
        with pytest.raises(dh.InputError, match=r"no events of item \[9999\b"):
            dh.MostPopular().fit(tensor).related_items(items)
    with pytest.raises(dh.InputError, match="min_users is -1"):
        dh.MostPopular().fit(tensor).related_items(ITEMS, min_users=-1)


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
