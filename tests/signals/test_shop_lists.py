"""The lists of the default model on generated logs, as a shop's user would judge them."""

import copy
import json

import numpy as np
import pandas as pd
import pytest

import daskhoals as dh

START, BUY = pd.Timestamp("2024-01-01", tz="UTC"), {"action": "buy"}
USER_COUNT, ITEM_COUNT, GROUP_COUNT = 600, 300, 6
USERS, NEW_ITEMS = np.arange(USER_COUNT), ITEM_COUNT + np.arange(30)


def to_times(days):
    return START + pd.to_timedelta(np.round(days * 86_400), unit="s")


def fit_model(log, catalog=None, **options):
    tensor = dh.from_dataframe(log, **{"time": "time"} | options)
    return dh.HOALS(rank=8).fit(tensor if catalog is None else tensor.with_features(catalog))


def make_shop_log(actions=("view", "buy"), probabilities=(0.7, 0.3)):
    """Return 100 days in which each user prefers one group of items. Low items are popular."""
    rng, count = np.random.default_rng(0), 12_000
    users = rng.integers(USER_COUNT, size=count)
    groups = np.where(rng.random(count) < 0.8, users, rng.permutation(users)) % GROUP_COUNT
    positions = (ITEM_COUNT // GROUP_COUNT * rng.random(count) ** 2).astype(int)
    log = pd.DataFrame({"user": users, "item": GROUP_COUNT * positions + groups})
    log["action"] = rng.choice(actions, count, p=probabilities)
    # A cancellation says nothing about what is bought next.
    log.loc[log["action"] == "cancel", "item"] = rng.integers(
        ITEM_COUNT, size=(log["action"] == "cancel").sum()
    )
    return log.assign(time=to_times(100 * rng.random(count)))


@pytest.fixture(scope="module")
def shop_model():
    return fit_model(make_shop_log(), context="action")


def test_repeats_are_ranked_by_the_habits_of_the_user():
    rng, weeks = np.random.default_rng(0), np.arange(20)
    # Each user's items are bought in most weeks, in some, in most until week 8, and only once.
    chances = np.array([[0.9] * 20, [0.35] * 20, 0.9 * (weeks < 8), *(np.eye(20)[2::3])])
    own_items = np.array([rng.permutation(ITEM_COUNT)[: len(chances)] for _ in USERS])
    users, habits, weeks = np.nonzero(rng.random((USER_COUNT, *chances.shape)) < chances)
    times = to_times(7 * (weeks + rng.random(len(weeks))))
    model = fit_model(
        pd.DataFrame({"user": users, "item": own_items[users, habits], "time": times})
    )

    pairs = pd.DataFrame({"user": USERS.repeat(len(chances)), "item": own_items.ravel()})
    scores = model.predict(pairs).to_numpy().reshape(own_items.shape)
    assert (scores[:, 0] > scores[:, 1]).mean() > 0.75
    assert (scores[:, 1] > scores[:, 2]).mean() > 0.85
    assert (scores[:, 1] > scores[:, 3]).mean() > 0.9
    top_items = model.recommend(USERS, 1, exclude=None)["item"]
    assert (top_items == own_items[:, 0]).mean() > 0.75


def test_a_session_follows_the_transitions_from_its_last_item():
    rng, session_count = np.random.default_rng(0), 3000
    successors, items = rng.permutation(ITEM_COUNT), [rng.integers(ITEM_COUNT, size=session_count)]
    for _ in range(4):
        random_items = rng.integers(ITEM_COUNT, size=session_count)
        items.append(np.where(rng.random(session_count) < 0.7, successors[items[-1]], random_items))
    days = 100 * rng.random(session_count) + np.arange(5)[:, None] / 1440
    users = np.tile(rng.integers(USER_COUNT, size=session_count), 5)
    log = pd.DataFrame({"user": users, "item": np.ravel(items), "time": to_times(days.ravel())})
    model = fit_model(log)

    sessions = [rng.permutation(ITEM_COUNT)[:3].tolist() for _ in range(100)]
    top_items = [model.recommend_from(session, 1)["item"].item() for session in sessions]
    assert np.mean(top_items == successors[[session[-1] for session in sessions]]) > 0.85


@pytest.mark.parametrize("is_in_fit", [True, False])
def test_cancellations_do_not_put_an_item_in_more_purchase_lists(shop_model, is_in_fit):
    model = copy.copy(shop_model)
    if is_in_fit:
        log = make_shop_log(("view", "buy", "cancel"), (0.65, 0.3, 0.05))
        model = fit_model(log, context="action")

    def count_lists(model, item, exclude="context"):
        return (model.recommend(USERS, 10, BUY, exclude=exclude)["item"] == item).sum()

    for item in 20, 100, 250:
        events = pd.DataFrame({"user": USERS[::6] + USERS[:100] % 6, "item": item})
        events["time"] = to_times(100 + events.index / 1000)
        canceled, bought = (
            copy.copy(model).update(events.assign(action=action)) for action in ("cancel", "buy")
        )
        assert count_lists(canceled, item, "all") <= count_lists(model, item, "all") + 3
        assert count_lists(canceled, item) <= count_lists(model, item) + 3
        assert count_lists(bought, item) > count_lists(model, item)


@pytest.mark.parametrize("time", ["time", None])
def test_new_items_stay_listed_after_their_first_events_and_rise_with_more(time):
    items = np.r_[np.arange(ITEM_COUNT), NEW_ITEMS]
    catalog = pd.DataFrame({"item": items, "category": [f"c{i % GROUP_COUNT}" for i in items]})
    model = fit_model(make_shop_log(), catalog, context="action", time=time)
    rng = np.random.default_rng(0)

    def count_entries(n):
        return model.recommend(USERS, n, BUY, exclude="all")["item"].isin(NEW_ITEMS).sum()

    def add_purchases(count):
        items = NEW_ITEMS.repeat(count)
        users = GROUP_COUNT * rng.integers(100, size=len(items)) + items % GROUP_COUNT
        events = pd.DataFrame({"user": users, "item": items, "action": "buy"})
        model.update(events.assign(time=to_times(np.full(len(items), 100))))

    initial_count, entry_counts = count_entries(10), [count_entries(20)]
    for count in 1, 1, 7, 1, 1:
        add_purchases(count)
        entry_counts.append(count_entries(20))
    assert min(entry_counts) > 0.7 * entry_counts[0] > 0
    add_purchases(40)
    assert count_entries(10) > 2 * initial_count


def test_explanations_sum_to_the_score_and_show_no_trend_in_random_times(shop_model):
    lists = shop_model.recommend(USERS[:10], 3, BUY, exclude=None)
    totals = pd.DataFrame(
        shop_model.explain(user, item, BUY).groupby("source")["contribution"].sum()
        for user, item in zip(lists["user"], lists["item"])
    )
    np.testing.assert_allclose(totals.sum(axis=1), lists["score"], atol=1e-4)
    shares = totals.abs().sum() / totals.abs().sum().sum()
    assert shares.get("trend", 0) < 0.1
    assert shares["event"] > shares.get("trend", 0)


def test_summary_follows_updates_and_erasures(shop_model):
    model, log = copy.copy(shop_model), make_shop_log()
    event = log[:1].assign(user=-1, item=-1, time=log["time"].max() + pd.Timedelta("1s"))
    weights = model.summary()["signal_weights"]

    summary = model.update(event).forget(0).summary()

    log = pd.concat([log, event]).query("user != 0")
    assert summary.pop("signal_weights") == weights
    assert summary == {
        "latest_event_time": log["time"].max(),
        "user_count": log["user"].nunique(),
        "item_count": log["item"].nunique(),
        "cell_count": len(log.drop_duplicates(["user", "item", "action"])),
        "update_count": 1,
    }
    assert {"period: buy", "session: view", "cold: buy"} <= set(weights)
    assert {"factors", "trend", "history"} <= set(weights["period: buy"])
    assert json.loads(json.dumps(weights, allow_nan=False)) == weights


def test_summary_of_a_model_without_times_has_no_latest_event_time():
    summary = dh.MostPopular().fit(dh.from_dataframe(make_shop_log())).summary()
    assert summary["latest_event_time"] is None
    assert summary["update_count"] == 0
