import datetime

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
