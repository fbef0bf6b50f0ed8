"""Outliers must not stretch a log's time range, and valid events must extend it."""

import numpy as np
import pandas as pd
import pytest
from helpers.event_data import create_event_frame, get_cells, make_random_log

import daskhoals as dh

DAY, YEAR = 86_400, 365 * 86_400
OUTLIER_DATES = ["2099-01-01", "9999-12-31", "1970-01-01", "1900-01-01"]


def to_seconds(date):
    return int(np.datetime64(date, "s").astype(np.int64))


def make_times(start, day_count=100, event_count=500):
    return np.linspace(0, day_count * DAY, event_count).astype(np.int64) + to_seconds(start)


def read_log(log, **options):
    log = log.assign(time=log.time.to_numpy().astype("M8[s]"))
    return dh.from_dataframe(log, time="time", **options)


def create_log(times, user_count=200, first_user=0, seed=0):
    rng = np.random.default_rng(seed)
    users, items = rng.integers(0, [[user_count], [30]], (2, len(times)))
    return pd.DataFrame({"user": first_user + users, "item": items, "time": times})


DENSE_LOG = create_log(make_times("2024-03-01", 30, 20_000))
START, END = DENSE_LOG.time.min(), DENSE_LOG.time.max()


@pytest.mark.parametrize("date", [*OUTLIER_DATES, "2038-01-19"])
@pytest.mark.parametrize("outlier_count", [1, 2000])
@pytest.mark.parametrize("day_count", [1, 10_000])
def test_placeholders_do_not_extend_the_range(date, outlier_count, day_count):
    times = make_times("1996-01-01", day_count)
    log = create_log(np.r_[times, [to_seconds(date)] * outlier_count])
    assert read_log(log).time_range == (times[0], times[-1])


@pytest.mark.parametrize("user_count", [1, 3, 200])
@pytest.mark.parametrize(
    "times",
    [
        make_times("2150-01-01"),
        make_times("1970-01-01"),
        make_times("2000-01-01", 60 * 365, 61),
        np.r_[make_times("2005-01-01"), make_times("2020-01-01", event_count=200)],
        np.r_[DENSE_LOG.time[:-1] // DAY * DAY, END],
        np.r_[DENSE_LOG.time[(DENSE_LOG.time % DAY).between(32_400, 61_200)], END + 32_400],
        START + np.array([0, 1, 2, YEAR]),
    ],
)
def test_a_clean_log_ends_with_its_latest_event(times, user_count):
    assert read_log(create_log(times, user_count)).time_range == (times[0], times[-1])


@pytest.mark.parametrize("seed", range(20))
def test_a_log_whose_users_leave_gradually_ends_with_its_latest_event(seed):
    rng = np.random.default_rng(seed)
    times = START + rng.exponential(DAY, (rng.integers(2, 300), 10)).cumsum(axis=1).astype(int)
    log = create_log(times.ravel()).assign(user=np.arange(times.size) // 10)
    assert read_log(log).time_range == (times.min(), times.max())


@pytest.mark.parametrize("npartitions", [1, 7])
@pytest.mark.parametrize(
    ("users", "offsets"),
    [
        (1000, [DAY]),
        (DENSE_LOG.user.iloc[-1], [7 * DAY]),
        (1000, [YEAR]),
        (1000, [-3 * YEAR]),
        (5, np.arange(1, 30_000) * 60),
        (1000, 75 * YEAR + np.arange(30_000) * 3600),
        ([1, 2, 3], [DAY, 7 * DAY, 29 * DAY]),
    ],
)
def test_wrong_clocks_do_not_extend_the_range(users, offsets, npartitions):
    wrong = create_log(END + np.array(offsets)).assign(user=users)
    log = pd.concat([DENSE_LOG, wrong]).sample(frac=1, random_state=0)
    with pytest.warns(UserWarning, match="outside the log's time range"):
        tensor = read_log(log, npartitions=npartitions, context="time.bins(4)")
        *_, (_, last_period) = dh.data.time_folds(tensor, 1, "1D")
    assert tensor.time_range == tensor.schema.bin_range == (START, END)
    assert last_period.to_pandas()["value"].sum() == (DENSE_LOG.time > END - DAY).sum()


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
