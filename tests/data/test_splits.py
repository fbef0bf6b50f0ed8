from collections import Counter

import numpy as np
import pandas as pd
import pytest
from helpers.event_data import (
    compute_expected_cells,
    create_event_frame,
    get_cells,
    make_random_log,
)

import daskhoals as dh
from daskhoals import data

SPLITS = {
    "cells": data.split_cells,
    "pairs": data.split_pairs,
    "time": data.split_by_time,
    "last": lambda tensor: data.leave_last_out(tensor, keep_later=True),
    "k folds": lambda tensor: next(data.k_folds(tensor)),
    "user folds": lambda tensor: next(data.user_folds(tensor)),
}


def read_log(log, **options):
    return dh.from_dataframe(log, context="action", time="time", **options)


def get_pairs(tensor):
    return {key[:2] for key in get_cells(tensor)}


@pytest.mark.parametrize("name", SPLITS)
def test_split_is_complete_and_independent_of_partitioning_and_row_order(name):
    log = make_random_log()
    train, test = map(get_cells, SPLITS[name](read_log(log, npartitions=1)))
    assert train and test
    assert Counter(train) + Counter(test) == compute_expected_cells(log, "size")
    assert [*map(get_cells, SPLITS[name](read_log(log[::-1], npartitions=7)))] == [train, test]


def test_a_repeated_cell_never_leaks():
    log = pd.DataFrame({"user": np.arange(300) % 100, "item": 0, "action": "a", "time": range(300)})
    train, test = map(get_cells, data.split_cells(read_log(log), 0.3))
    assert len(train) + len(test) == len(train | test) == 100
    assert 15 < len(test) < 45
    assert get_cells(data.split_cells(read_log(log), 0.3, seed=1)[1]) != test


def test_k_folds_test_each_pair_once():
    tensor, tested = read_log(make_random_log()), Counter()
    for train, test in data.k_folds(tensor, 4):
        assert not get_pairs(train) & get_pairs(test)
        tested.update(get_pairs(test))
    assert tested == dict.fromkeys(get_pairs(tensor), 1)


def test_user_folds_hold_out_a_fraction_of_each_user_once():
    tensor, held_out = read_log(make_random_log()), Counter()
    for train, test in data.user_folds(tensor):
        assert not get_pairs(train) & get_pairs(test)
        counts = Counter(user for user, _ in get_pairs(test))
        assert len(counts) == 8
        held_out.update(counts)
    sizes = Counter(user for user, _ in get_pairs(tensor))
    assert held_out == {user: int(0.3 * size + 0.5) for user, size in sizes.items()}


def test_a_cut_divides_events_and_not_cells():
    rows = [("u", "a", "buy", t) for t in (1, 2, 3)] + [("v", "a", "buy", t) for t in (7, 8, 9)]
    tensor = read_log(create_event_frame(rows, "user item action time"))
    train, test = data.split_by_time(tensor, 5)
    assert (train.time_range, test.time_range) == ((1, 3), (7, 9))
    assert train.user_counts.tolist() == [1, 0]
    assert get_cells(data.split_by_time(tensor, 3)[0]) == {("u", "a", "buy"): 2}
    with pytest.raises(dh.InputError, match="one side empty"):
        data.split_by_time(tensor, "2030-01-01")


def test_the_default_cut_is_the_exact_quantile():
    log = make_random_log()
    test = data.split_by_time(read_log(log, npartitions=3), test_size=0.25)[1]
    assert get_cells(test) == compute_expected_cells(log.nlargest(150, "time"), "size")


@pytest.mark.parametrize("whole_pair", [False, True])
def test_leave_last_out_trains_only_on_the_past(whole_pair):
    log = make_random_log()
    train, test = data.leave_last_out(read_log(log), {"action": "buy"}, whole_pair=whole_pair)
    training_events, held_out = [], []
    for _, user_events in log.sort_values("time").groupby("user"):
        buys = user_events[user_events.action == "buy"]
        if len(buys):
            pair = user_events.item == buys.item.iloc[-1]
            tested = (
                pair
                & (user_events.action == "buy")
                & (whole_pair | (user_events.time == buys.time.max()))
            )
            before = user_events[
                (user_events.time < buys.time.iloc[-1]) & ~(pair if whole_pair else tested)
            ]
            if len(before):
                held_out.append(user_events[tested])
                user_events = before
        training_events.append(user_events)
    assert get_cells(train) == compute_expected_cells(pd.concat(training_events), "size")
    assert get_cells(test) == compute_expected_cells(pd.concat(held_out), "size")


def test_seed_determines_held_out_items_without_times():
    tensor = dh.from_dataframe(make_random_log())
    tests = [data.leave_last_out(tensor, n=2, seed=seed)[1] for seed in (0, 1)]
    assert (tests[0].user_counts == np.where(tensor.user_counts > 2, 2, 0)).all()
    assert get_pairs(tests[0]) != get_pairs(tests[1])


@pytest.mark.parametrize(
    ("split", "options"),
    [
        (data.split_cells, {"test_size": 20}),
        (data.split_pairs, {"seed": None}),
        (data.k_folds, {"n_folds": 1}),
        (data.k_folds, {"by": "user"}),
        (data.leave_last_out, {"n": 0}),
        (data.split_by_time, {"cut": "soon"}),
    ],
)
def test_error_names_the_invalid_option(split, options):
    with pytest.raises(dh.InputError, match=f"^{next(iter(options))}(=| is )"):
        split(read_log(make_random_log()), **options)
