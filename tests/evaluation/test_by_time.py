"""Evaluation on later events: folds, the overlap warning, cold users, and external lists."""

import warnings

import numpy as np
import pandas as pd
import pytest

import daskhoals as dh

BUY = {"action": "buy"}
EVENTS = dh.shop_log(80, 40, 12).compute()


@pytest.fixture(scope="module")
def tensor():
    is_early = EVENTS["time"] < EVENTS["time"].quantile(0.85)
    is_hidden = is_early & ((EVENTS["user"] < 20) | (EVENTS["item"] < 3))
    return dh.from_dataframe(EVENTS[~is_hidden], context="action", time="time")


@pytest.fixture(scope="module")
def split(tensor):
    return dh.data.split_by_time(tensor, test_size=0.25)


@pytest.fixture(scope="module")
def model(split):
    return dh.ItemKNN().fit(split[0])


def test_cross_validation_splits_by_time_without_a_warning(tensor):
    with warnings.catch_warnings(action="error"):
        actual = dh.cross_validate(dh.MostPopular(), tensor, cv=2)
    assert dict(actual) == dict(dh.cross_validate(dh.MostPopular(), dh.data.time_folds(tensor, 2)))


def test_a_constant_time_gives_random_folds():
    tensor = dh.from_dataframe(EVENTS.assign(time="2024-01-01"), time="time")
    expected = dh.cross_validate(dh.MostPopular(), dh.data.k_folds(tensor, 2))
    assert dict(dh.cross_validate(dh.MostPopular(), tensor, cv=2)) == dict(expected)


def test_overlap_in_time_warns_unless_allowed(tensor):
    train, test = dh.data.split_pairs(tensor)
    model = dh.MostPopular().fit(train)
    with pytest.warns(UserWarning, match="overlaps the training history"):
        dh.evaluate(model, test)
    with warnings.catch_warnings(action="error"):
        dh.evaluate(model, test, allow_overlap=True)


def test_compare_adds_the_missing_baselines(split):
    estimators = {"mine": dh.ItemKNN(5)}
    table = dh.compare(estimators, split, metrics="ndcg")
    assert table.index.tolist() == ["mine", "popularity", "recent popularity", "user history"]
    assert table["ndcg"].nunique() == 4
    assert dh.compare(estimators, split, baselines=None).index.tolist() == ["mine"]
    assert dh.compare(estimators, split, metrics="mae").index.tolist() == ["mine", "popularity"]


def test_metrics_by_cold_user_match_the_means_per_user(split, model):
    result = dh.evaluate(model, split[1], context=BUY)
    is_cold = ~result.per_user.index.isin(split[0].to_pandas()["user"])
    expected = result.per_user.groupby(is_cold).mean().rename_axis("cold")
    assert len(expected) == 2
    pd.testing.assert_frame_equal(result.by("cold"), expected)
    assert dh.evaluate(model, split[1]).by("action", "cold").index.names == ["action", "cold"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"context": BUY},
        {"context": BUY, "exclude": "all", "unseen": "skip", "sample": 20},
        {"exclude": None, "items": range(30), "banned": [4, 5]},
        {"banned": EVENTS.query("item >= 3")[::3], "threshold": 1},
    ],
    ids=["default", "context", "new items", "item filters", "banned pairs"],
)
def test_the_lists_of_a_model_have_the_metrics_of_the_model(split, model, options):
    requests = pd.DataFrame({"user": range(80)}).merge(
        EVENTS[["action"]].drop_duplicates(), how="cross"
    )
    lists = model.recommend(requests, 100, exclude=None).drop(columns="rank")
    metrics = ["hit_rate", "precision", "recall", "ndcg@3", "map", "mrr", "coverage"]

    actual = dh.evaluate(lists[::-1], split[1], 5, metrics, train=split[0], **options)

    expected = dh.evaluate(model, split[1], 5, metrics, **options)
    assert actual.counts == expected.counts
    assert actual["coverage"] == pytest.approx(expected["coverage"], abs=0.06)  # Ties may differ.
    pd.testing.assert_frame_equal(actual.per_user, expected.per_user)
    pd.testing.assert_frame_equal(actual.by("cold"), expected.by("cold"))


def test_unlisted_users_are_misses_and_new_items_can_be_hits():
    train = pd.DataFrame({"user": [1, 2], "item": ["seen", "other"]})
    test = pd.DataFrame({"user": [1, 2, 3], "item": ["new", "seen", "other"]})
    items = ["seen", "absent", "absent", "new", "other"]
    lists = pd.DataFrame({"user": [1, 1, 1, 1, 3], "item": items, "rank": [1, 2, 3, 9, 1]})

    assert dh.evaluate(lists, test, train=train).per_user["mrr"].tolist() == [1 / 2, 0, 1]
    assert dh.evaluate(lists, test).per_user["mrr"].tolist() == [1 / 3, 0, 1]
    assert dh.evaluate(lists, test).by("cold")["hit_rate"].to_dict() == {False: 1, True: 0}


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({}, {}, "no column 'rank' or 'score'"),
        ({"score": np.nan}, {}, "a number in every row"),
        ({"rank": 1, "user": "nobody"}, {}, "no user of the test set"),
        ({"rank": 1}, {"metrics": "auc"}, "need a model"),
        ({"rank": 1}, {"exclude": "all"}, "train="),
    ],
)
def test_invalid_lists_raise_input_error(columns, options, message):
    test = pd.DataFrame({"user": [1], "item": ["a"]})
    with pytest.raises(dh.InputError, match=message):
        dh.evaluate(test.assign(**columns), test, **options)
