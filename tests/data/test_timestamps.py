import datetime
import zoneinfo

import numpy as np
import pandas as pd
import pytest
from helpers.event_data import get_cells, make_random_log

import daskhoals as dh


def read_times(times, **options):
    frame = pd.DataFrame({"user": range(len(times)), "item": 0, "time": times})
    return dh.from_dataframe(frame, time="time", **options)


@pytest.mark.parametrize(
    "times",
    [
        [1700000000, 1700000000000, 1700000000000000, 1700000000000000000],
        [1700000000.5, 1.7e12],
        ["1700000000", "2023-11-14 22:13:20", "2023-11-14T23:13:20+01:00"],
        ["2023-11-14 22:13:20 UTC", "2023-11-14T22:13:20.250Z"],
        [datetime.datetime(2023, 11, 14, 22, 13, 20), pd.Timestamp("2023-11-15 07:13:20+09:00")],
        pd.to_datetime(["2023-11-14 17:13:20"]).tz_localize("America/New_York"),
        pd.Categorical(["2023-11-14 22:13:20"]),
    ],
)
def test_all_time_formats_give_the_same_timestamp(times):
    tensor = read_times(times, context="time.weekday")
    assert tensor.time_range == (1700000000, 1700000000)
    assert set(tensor.to_pandas().weekday) == {"Tuesday"}


def test_offsets_order_the_repeated_hour():
    first, second = (
        read_times(["2024-10-27T02:45+02:00", "2024-10-27T02:15+01:00"]).to_pandas().time
    )
    assert second - first == pd.Timedelta("30min")


def test_naive_times_use_the_timezone_parameter():
    tensor = read_times(["14/11/2023 23:13"], time_format="%d/%m/%Y %H:%M", timezone="Europe/Paris")
    assert tensor.time_range[0] == 1700000000 - 20


def test_ambiguous_times_are_rejected():
    for times in (["01/02/2024"], [20240102], [2024010210], [202401021030], [20240102103000]):
        with pytest.raises(dh.InputError, match="time_format="):
            read_times(times)
    assert read_times([20240102], time_format="%Y%m%d").time_range[0] == 1704153600


@pytest.mark.parametrize("zone", ["UTC", "Asia/Kolkata", "America/Los_Angeles"])
def test_derived_contexts_match_pandas(zone):
    seconds = np.random.default_rng(0).integers(-(10**8), 2 * 10**9, 300)
    local = pd.to_datetime(seconds, unit="s", utc=True).tz_convert(zone)
    periods = ["night"] * 6 + ["morning"] * 8 + ["afternoon"] * 8 + ["night"] * 2
    seasons = np.roll(np.repeat(["winter", "spring", "summer", "autumn"], 3), -1)
    expected = {
        "hour": local.hour,
        "time_of_day": np.take(periods, local.hour),
        "weekday": local.day_name(),
        "weekend": np.where(local.day_of_week > 4, "weekend", "weekday"),
        "month": local.month,
        "season": seasons[local.month - 1],
    }
    frame = read_times(
        seconds, context=[f"time.{mode}" for mode in expected], timezone=zone
    ).to_pandas()
    for mode, levels in expected.items():
        assert frame[mode].tolist() == list(levels)


def test_bins_have_equal_widths_and_no_time_is_a_level():
    bins = read_times([0, 24, 25, 99, 100], context="time.bins(4)").to_pandas()["bin"]
    assert bins.tolist() == [0, 0, 1, 3, 3]
    seasons = read_times([0, None], context="time.season").to_pandas().season
    assert seasons.tolist() == ["winter", "(missing)"]


def test_decay_is_applied_per_event():
    log = make_random_log()
    log["weight"] = 0.5 ** ((log.time.max() - log.time) / (5 * 86400))
    log["weighted_value"] = log.weight * log.value
    sums = log.groupby(["user", "item"])[["weighted_value", "weight"]].sum()
    amounts = dh.from_dataframe(log, value="value", time="time", npartitions=3)
    ratings = dh.from_dataframe(log, rating="value", time="time")
    assert get_cells(amounts.decayed("5D")) == pytest.approx(sums.weighted_value.to_dict(), 1e-5)
    means = (sums.weighted_value / sums.weight).to_dict()
    assert get_cells(ratings.decayed(5 * 86400)) == pytest.approx(means, 1e-5)
    with pytest.raises(dh.InputError, match="positive duration"):
        amounts.decayed("30")
    with pytest.raises(dh.InputError, match="time="):
        dh.from_dataframe(log).decayed("5D")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (["1 Mar 2024 10:00", "5 May 2024 10:00"], ["2024-03-01 10:00", "2024-05-05 10:00"]),
        (
            ["May 5, 2024", "March 1, 2024", "Mar 2, 2024"],
            ["2024-05-05", "2024-03-01", "2024-03-02"],
        ),
        (["01.03.2024", "25.03.2024 10:00"], ["2024-03-01", "2024-03-25 10:00"]),
        (["3/1/2024 1:05 PM", "3/25/2024 9:00 AM"], ["2024-03-01 13:05", "2024-03-25 09:00"]),
        (["Fri, 01 Mar 2024 10:00:00 +0100"], ["2024-03-01 09:00"]),
        (["25.03.2024", "01.03.2024"], ["2024-03-25", "2024-03-01"]),
        (["March 25, 2024 12:30 am", "25-Mar-2024"], ["2024-03-25 00:30", "2024-03-25"]),
        (["01/01/2024"], ["2024-01-01"]),
        (pd.period_range("2024-03", periods=2, freq="M"), ["2024-03-01", "2024-04-01"]),
        (pd.Categorical(pd.period_range("2024-03-05", periods=1)), ["2024-03-05"]),
        ([pd.Period("2024Q2"), pd.Period("2024-03-05")], ["2024-04-01", "2024-03-05"]),
    ],
)
def test_unambiguous_dates_and_periods_are_read(times, expected):
    actual = read_times(times).to_pandas().time.tolist()
    assert actual == [pd.Timestamp(time, tz="UTC") for time in expected]


@pytest.mark.parametrize(
    "times",
    [
        ["01.03.2024", "02.03.2024"],
        ["25/03/2024", "03/25/2024"],
        ["25/03/24"],
        ["10:00"],
        ["1 Mar"],
        ["1 Mar 2024 10:00 CET"],
        ["1.70929E+12"],
        ["1.70929E+12", "2024-03-01"],
        [45352.5, 0],
    ],
)
def test_incomplete_rounded_or_ambiguous_times_are_rejected(times):
    with pytest.raises(dh.InputError, match=r"time_format=|rounded"):
        read_times(times)


def test_local_times_follow_the_zone_rules_in_any_year():
    times = ["2040-07-01 12:00", "2024-10-27 02:30", "2024-03-31 02:30"]
    frame = read_times(times, timezone="Europe/Paris", context="time.hour").to_pandas()
    assert frame.hour.tolist() == [12, 2, 3]
    expected = ["2040-07-01 10:00Z", "2024-10-27 00:30Z", "2024-03-31 01:00Z"]
    assert frame.time.tolist() == list(map(pd.Timestamp, expected))


def test_time_zones_need_no_system_database(monkeypatch, tmp_path):
    monkeypatch.setenv("TZDIR", str(tmp_path))
    zoneinfo.reset_tzpath([])
    try:
        tensor = read_times(["2024-07-01 12:00"], timezone="Europe/Monaco")
    finally:
        zoneinfo.reset_tzpath()
    assert tensor.time_range[0] == pd.Timestamp("2024-07-01 10:00Z").timestamp()
