"""Outliers must not stretch a log's time range, and valid events must extend it."""

import numpy as np
import pandas as pd
import pytest
from helpers.event_data import create_event_frame, get_cells, make_random_log

import daskhoals as dh
from daskhoals.data.time_range import TimeCluster, find_clusters, find_time_range, merge_clusters
from daskhoals.kernels.block_construction import NO_TIME

DAY, YEAR = 86_400, 365 * 86_400
OUTLIER_DATES = ["2099-01-01", "9999-12-31", "1970-01-01", "1900-01-01"]


def to_seconds(date):
    return int(np.datetime64(date, "s").astype(np.int64))


def make_times(start, day_count=100, event_count=500):
    return np.linspace(0, day_count * DAY, event_count).astype(np.int64) + to_seconds(start)


def read_log(log, **options):
    log = log.assign(time=log.time.to_numpy().astype("M8[s]"))
    return dh.from_dataframe(log, time="time", **options)


@pytest.mark.parametrize("date", OUTLIER_DATES)
@pytest.mark.parametrize("outlier_count", [1, 100, 2000])
@pytest.mark.parametrize("day_count", [1, 10_000])
def test_outliers_do_not_extend_the_range(date, outlier_count, day_count):
    times = make_times("1996-01-01", day_count)
    clusters = find_clusters(np.r_[times, [to_seconds(date)] * outlier_count, NO_TIME])
    assert find_time_range(clusters) == (times[0], times[-1])


@pytest.mark.parametrize(
    "times",
    [
        make_times("2150-01-01"),
        make_times("1970-01-01"),
        make_times("2000-01-01", 60 * 365, 61),
        np.r_[make_times("2005-01-01"), make_times("2020-01-01", event_count=200)],
        np.r_[make_times("2150-01-01"), make_times("2153-01-01", event_count=2)],
    ],
)
def test_pauses_and_simulated_dates_are_not_outliers(times):
    assert find_time_range(find_clusters(times)) == (times[0], times[-1])


def test_a_rare_isolated_past_event_is_an_outlier_except_in_an_update():
    times, late = make_times("2014-01-01", event_count=5000), to_seconds("2024-01-01")
    assert find_time_range(find_clusters(np.r_[times, late])) == (times[0], times[-1])
    history = TimeCluster(times[0], times[-1], len(times))
    assert find_time_range(find_clusters(np.array([late])), history) == (times[0], late)


def test_clusters_do_not_depend_on_the_partitioning():
    rng = np.random.default_rng(0)
    times = rng.choice(rng.integers(-YEAR, 30 * YEAR, 300), 50_000)
    times[::100] = NO_TIME
    ordered = np.sort(times[times != NO_TIME])
    groups = np.split(ordered, np.flatnonzero(np.diff(ordered) > 30 * DAY) + 1)
    expected = [(group[0], group[-1], len(group)) for group in groups]
    for partition_count in (1, 2, 7):
        partitions = np.array_split(times, partition_count)
        assert merge_clusters(map(find_clusters, partitions)) == expected


@pytest.mark.parametrize("date", OUTLIER_DATES)
@pytest.mark.parametrize(
    "operation",
    [
        lambda log: read_log(log, npartitions=3).decayed("5D"),
        lambda log: read_log(log, context="time.bins(5)"),
        lambda log: dh.data.split_by_time(read_log(log))[1],
        lambda log: dh.data.leave_last_out(read_log(log))[1],
    ],
)
def test_other_events_are_treated_as_without_the_outlier(date, operation):
    log = make_random_log()
    outlier = log[:1].assign(item=99, time=to_seconds(date))
    with pytest.warns(UserWarning, match=date):
        cells = get_cells(operation(pd.concat([log, outlier])))
    assert {key: cells[key] for key in cells if key[1] != 99} == get_cells(operation(log))


@pytest.mark.parametrize(
    "times", [[202403], [202401, 202412], [20240301, 0], [-1, 20240301, 99999999], ["202403", "0"]]
)
def test_dates_without_dashes_need_a_time_format(times):
    with pytest.raises(dh.InputError, match="time_format='%Y%m"):
        dh.from_dataframe(pd.DataFrame({"user": 1, "item": 1, "time": times}), time="time")


def test_years_need_a_time_format():
    frame = pd.DataFrame({"user": 1, "item": 1, "time": [2019, 2024]})
    with pytest.raises(dh.InputError, match="time_format='%Y'"):
        dh.from_dataframe(frame, time="time")
    tensor = dh.from_dataframe(frame, time="time", time_format="%Y")
    assert tensor.time_range[1] == pd.Timestamp("2024-01-01").timestamp()


@pytest.mark.parametrize("convert", [str, pd.Timestamp])
def test_a_datetime_whose_unix_time_resembles_a_date_is_accepted(convert):
    time = convert(np.datetime64(2024030112, "s"))
    tensor = dh.from_dataframe(create_event_frame([(1, 1, time)], "user item time"), time="time")
    assert tensor.time_range == (2024030112, 2024030112)


def test_leave_last_out_trains_on_earlier_purchases_of_the_item():
    months = {"01": "milk", "02": "milk", "03": "bread", "04": "milk"}
    log = create_event_frame(
        [(1, item, f"2024-{m}-01", 4) for m, item in months.items()], "user item time stars"
    )
    tensor = dh.from_dataframe(log, time="time")
    train, test = map(get_cells, dh.data.leave_last_out(tensor))
    assert (train, test) == ({(1, "milk"): 2, (1, "bread"): 1}, {(1, "milk"): 1})
    train, test = map(get_cells, dh.data.leave_last_out(tensor, whole_pair=True))
    assert (train, test) == ({(1, "bread"): 1}, {(1, "milk"): 3})
    ratings = dh.from_dataframe(log, time="time", rating="stars")
    assert get_cells(dh.data.leave_last_out(ratings)[0]) == {(1, "bread"): 4}
