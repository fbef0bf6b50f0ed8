"""Rolling folds and periods, against pandas."""

import numpy as np
import pandas as pd
import pytest

import daskhoals as dh

START = pd.Timestamp("2024-01-01", tz="UTC")


def make_events(days):
    """Event ``i`` has the item ``i``, so an item identifies its event."""
    items = np.arange(len(days))
    times = START + pd.to_timedelta(days, "D")
    return pd.DataFrame({"user": items % 7, "item": items, "time": times})


def read_events(events, **options):
    return dh.from_dataframe(events, time="time", npartitions=3, **options)


def get_items(tensor):
    return sorted(tensor.to_pandas()["item"])


def list_folds(tensor, *args):
    return [tuple(map(get_items, fold)) for fold in dh.data.time_folds(tensor, *args)]


@pytest.mark.parametrize(
    ("n_folds", "horizon", "cuts"),
    [
        (3, None, [70, 80, 90]),
        (1, None, [90]),
        (10, None, list(range(50, 100, 5))),
        (2, "7D", [86, 93]),
    ],
)
def test_each_fold_tests_the_period_after_its_past(n_folds, horizon, cuts):
    folds = list_folds(read_events(make_events(np.arange(100))), n_folds, horizon)
    periods = zip(cuts, [*cuts[1:], 100])
    assert folds == [([*range(start)], [*range(start, end)]) for start, end in periods]


def test_pauses_and_equal_times_leave_no_period_empty():
    paused = read_events(make_events([0, 1, 2, 20]))
    assert list_folds(paused, 2, "1D") == [([0, 1], [2]), ([0, 1, 2], [3])]
    for days, expected in ([0] * 97 + [1, 2, 3], [1, 1, 1]), ([0, 1, 2] + [3] * 97, [1, 1, 97]):
        assert [len(test) for _, test in list_folds(read_events(make_events(days)))] == expected


def test_outlying_and_missing_times_are_never_tested():
    events = make_events([*range(100), -19_723, np.nan, 27_000])
    with pytest.warns(UserWarning, match="outside the log's time range"):
        tensor = read_events(events)
        assert list_folds(tensor, 1, "10D") == [([*range(90), 100, 101], [*range(90, 100)])]
        assert get_items(tensor.between()) == [*range(100)]
        assert get_items(tensor.between("2090-01-01", "2100-01-01")) == [102]


@pytest.mark.parametrize(
    "options", [{"n_folds": 0}, {"horizon": "soon"}, {"horizon": "40D"}, {"horizon": np.inf}]
)
def test_invalid_folds_raise_before_iteration(options):
    with pytest.raises(dh.InputError, match=next(iter(options))):
        dh.data.time_folds(read_events(make_events(np.arange(100))), **options)


def test_between_selects_events_in_the_time_zone_of_the_tensor():
    events = make_events(np.arange(10)).assign(user=0, item=0)
    tensor = read_events(events, timezone="America/New_York")
    assert tensor.between("2024-01-02", "2024-01-05").to_pandas()["value"].tolist() == [3]
    assert tensor.between(end=START + pd.Timedelta("1D")).to_pandas()["value"].tolist() == [1]
    assert tensor.between("2024-01-09").time_range[0] == events["time"].max().timestamp()
    with pytest.raises(dh.InputError, match="no event between"):
        tensor.between("2024-01-05", "2024-01-02")
    with pytest.raises(dh.InputError, match="time="):
        dh.from_dataframe(events).between("2024-01-02")
