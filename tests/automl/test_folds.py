"""Validation on later periods, on next events and on the caller's splits, against pandas."""

import pandas as pd
import pytest

import daskhoals as dh
from daskhoals.automl.folds import ValidationTask, check_task, create_folds, read_splits

BUY = {"action": "buy"}
LOG = dh.shop_log(200, 60, 30).compute().reset_index(drop=True)
LOG["time"] = pd.to_datetime(LOG["time"], utc=True).dt.floor("s")
TENSOR = dh.from_dataframe(LOG, context="action", time="time", npartitions=3)
CUT = LOG["time"].quantile(0.8)
PAST, LATER = LOG[LOG["time"] < CUT], LOG[LOG["time"] >= CUT]


def get_folds(target=BUY, exclude="context", horizon="auto", validation=None, max_size=3800):
    task = ValidationTask(target, exclude, horizon, read_splits(validation, TENSOR), seed=0)
    check_task(TENSOR, task)
    return create_folds(TENSOR, task, max_size)


def get_pairs(frame):
    return set(zip(frame["user"], frame["item"]))


def get_relevant_pairs(fold):
    users = fold.users[fold.relevant_items.get_row_indices()]
    labels = fold.train.labels
    return set(zip(labels["user"][users], labels["item"][fold.relevant_items.indices]))


def get_expected_pairs(past, later, excluded_actions):
    later = later[later["user"].isin(past["user"]) & later["item"].isin(past["item"])]
    excluded = past[past["action"].isin(excluded_actions)]
    return get_pairs(later.query("action == 'buy'")) - get_pairs(excluded)


@pytest.mark.parametrize(
    ("exclude", "excluded_actions"),
    [("context", ["buy"]), ("all", ["view", "cart", "buy"]), (None, [])],
)
def test_each_period_is_predicted_from_all_earlier_events(exclude, excluded_actions):
    folds = get_folds(exclude=exclude)
    ends = [pd.Timestamp(fold.train.time_range[1], unit="s", tz="UTC") for fold in folds]
    assert len(folds) >= 3
    for fold, start, end in zip(folds, ends, [*ends[1:], LOG["time"].max()]):
        past, later = LOG[LOG["time"] <= start], LOG[LOG["time"].between(start, end, "right")]
        assert get_pairs(fold.train.to_pandas()) == get_pairs(past)
        assert get_relevant_pairs(fold) == get_expected_pairs(past, later, excluded_actions)


def test_horizon_sets_the_length_of_the_last_period():
    last_fold = get_folds(horizon="20D")[-1]
    assert 19 < (TENSOR.time_range[1] - last_fold.train.time_range[1]) / 86_400 < 21


def test_query_count_is_limited():
    assert [len(fold.users) for fold in get_folds(None, max_size=120)] == [20] * 3


@pytest.mark.parametrize("exclude", ["context", "all", None])
def test_split_without_times_holds_out_what_the_request_can_list(exclude):
    tensor = dh.from_dataframe(LOG, context="action", npartitions=3)
    (fold,) = create_folds(tensor, ValidationTask(BUY, exclude, "auto", [], 0), 1000)
    train, pairs = fold.train.to_pandas(), get_relevant_pairs(fold)
    assert len(pairs) > 50
    assert pairs <= get_pairs(LOG.query("action == 'buy'"))
    assert bool(pairs & get_pairs(train)) == (exclude != "all")
    assert bool(pairs & get_pairs(train.query("action == 'buy'"))) == (exclude is None)


def test_next_event_folds_hold_out_one_latest_event_of_each_user():
    *earlier_folds, fold = get_folds({"action": "view"}, None, "next")
    views = LOG.query("action == 'view'")
    latest = views[views["time"] == views.groupby("user")["time"].transform("max")]
    pairs = get_relevant_pairs(fold)
    assert pairs <= get_pairs(latest)
    assert len(pairs) == len({user for user, _ in pairs}) > 190
    assert all(earlier.train.nnz < fold.train.nnz for earlier in earlier_folds)


def test_a_split_of_separate_tables_is_matched_by_labels():
    past = PAST[PAST["user"] % 3 > 0]
    (fold,) = get_folds(validation=(past, LATER[LATER["item"] > 4]))
    expected = get_expected_pairs(past, LATER[LATER["item"] > 4], ["buy"])
    assert get_relevant_pairs(fold) == expected
    assert len(get_folds(validation=dh.data.time_folds(TENSOR, 2))) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"horizon": "9999D"}, "leaves no training data"),
        ({"validation": TENSOR}, "not made of pairs"),
        ({"validation": []}, "not made of pairs"),
        ({"validation": (PAST, PAST)}, "no test cell to predict"),
        ({"validation": (PAST.drop(columns="time"), LATER)}, "same options"),
        ({"validation": (dh.from_dataframe(PAST), TENSOR)}, "same options"),
    ],
)
def test_invalid_splits_raise(arguments, message):
    with pytest.raises(dh.InputError, match=message):
        get_folds(**arguments)
