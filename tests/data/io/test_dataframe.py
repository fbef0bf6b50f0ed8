import pickle
import warnings

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers.event_data import (
    compute_expected_cells,
    create_event_frame,
    get_cells,
    make_random_log,
)

import daskhoals as dh
from daskhoals.data.shuffle import partition_users

SOURCES = {
    "pandas": lambda log: log,
    "categories": lambda log: log.astype(dict.fromkeys(["user", "item", "action"], "category")),
    "objects": lambda log: log.astype(object),
    "nullable": lambda log: log.convert_dtypes(),
    "arrow-backed": lambda log: log.convert_dtypes(dtype_backend="pyarrow"),
    "dask": lambda log: dd.from_pandas(log, npartitions=5),
    "polars": pl.from_pandas,
    "lazy polars": lambda log: pl.from_pandas(log).lazy(),
    "arrow": pa.table,
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("text", [False, True])
def test_every_kind_of_table_gives_the_cells_of_a_groupby(source, text):
    log = make_random_log(text=text)
    frame = SOURCES[source](log)
    amounts = dh.from_dataframe(frame, context="action", value="value", npartitions=3)
    ratings = dh.from_dataframe(frame, context="action", rating="value", time="time")
    assert get_cells(amounts) == compute_expected_cells(log)
    assert get_cells(ratings) == pytest.approx(compute_expected_cells(log, "mean"))
    assert get_cells(dh.from_dataframe(frame, context="action")) == compute_expected_cells(
        log, "size"
    )
    assert amounts.labels["user"].tolist() == sorted(set(log.user))


@pytest.mark.parametrize("text", [False, True])
def test_a_log_of_several_batches_matches_a_groupby(text):
    rng = np.random.default_rng(0)
    log = make_random_log(n_rows=210_000, text=text).assign(
        item=rng.integers(9, size=210_000) << 40
    )
    with dask.config.set(num_workers=2):
        tensor = dh.from_dataframe(log, context="action", value="value")
    assert tensor.npartitions == 2
    assert get_cells(tensor) == compute_expected_cells(log)


@pytest.mark.parametrize("npartitions", [1, 3, 16, 1000])
def test_cells_are_independent_of_npartitions(npartitions):
    log = make_random_log()
    tensor = dh.from_dataframe(log, context="action", value="value", npartitions=npartitions)
    assert tensor.npartitions == min(npartitions, log.user.nunique())
    assert get_cells(tensor) == compute_expected_cells(log)
    items = log.drop_duplicates(["user", "item", "action"]).groupby("item").size()
    assert tensor.item_counts.tolist() == items.tolist()


@pytest.mark.parametrize(
    "users",
    [
        [-5, 2147483648, 9007199254740992, 9007199254740993],
        [2147483647, 2147483648, 2147483650],
        [-(2**63), 2**63 - 1],
        np.array([2**64 - 2, 2**64 - 1], np.uint64),
        np.array([-128, 127], np.int8),
        [0.5, 2.0],
        [False, True],
        ["007", "07", "7", "NA", "null", "é"],
    ],
)
def test_ids_round_trip_exactly(users):
    frame = pd.DataFrame({"user": users, "item": "a"})
    assert dh.from_dataframe(frame).to_pandas().user.tolist() == list(users)


@pytest.mark.parametrize("cut", [None, [0, 2]])
def test_repeats_are_summed_or_averaged_across_partitions(cut):
    frame = create_event_frame([("u", "a", "buy", value) for value in (1, 2, 6)])
    frame = dd.from_pandas(frame).repartition(divisions=[*cut, 2]) if cut else frame
    assert get_cells(dh.from_dataframe(frame, value="value")) == {("u", "a"): 9}
    assert get_cells(dh.from_dataframe(frame, rating="value")) == {("u", "a"): 3}


def test_zero_and_negative_values_stay_observed():
    frame = create_event_frame(
        [("u", "a", 0), ("u", "b", 2), ("u", "b", -2), ("u", "c", -5)], "user item v"
    )
    assert list(get_cells(dh.from_dataframe(frame, value="v")).values()) == [0, 0, -5]
    frame = create_event_frame([("u", "a", 0), ("u", "a", 4)], "user item v")
    assert get_cells(dh.from_dataframe(frame, rating="v")) == {("u", "a"): 2}


@pytest.mark.parametrize("source", SOURCES)
def test_incomplete_rows_are_dropped_with_one_warning(source):
    frame = create_event_frame([(f"u{i}", i, "buy", 1.0) for i in range(10)]).astype(
        {"item": float}
    )
    for row, column in enumerate(frame.columns):
        frame.loc[row, column] = None
    with pytest.warns(UserWarning, match="Dropped 3 rows") as caught:
        tensor = dh.from_dataframe(SOURCES[source](frame), context="action", value="value")
    assert [warning.filename for warning in caught] == [__file__]
    assert tensor.shape == (7, 7, 2)
    assert get_cells(tensor)["u2", 2, "(missing)"] == 1


@pytest.mark.parametrize("bad", [np.inf, -np.inf, "five", "inf", 1e300])
def test_a_bad_value_is_named_with_its_column_and_row(bad):
    frame = pd.DataFrame({"user": [1, 2], "item": [1, 2], "plays": [1, bad]}, index=["p", "q"])
    with pytest.raises(dh.InputError, match=r"'plays' holds '?(-?inf|five|1e\+300)'? in row q"):
        dh.from_dataframe(frame, value="plays")


def test_unused_categories_are_not_labels():
    frame = pd.DataFrame(
        {"user": pd.Categorical(["u"], ["ghost", "u"]), "item": pd.Categorical(["a"], ["a", "z"])}
    )
    assert dh.from_dataframe(frame).shape == (1, 1)


def test_empty_partitions_are_ignored_unless_all_are_empty():
    log = make_random_log(n_rows=80, text=True).assign(part=np.arange(80) // 10)
    lazy = dd.from_pandas(log, npartitions=8)
    tensor = dh.from_dataframe(lazy[lazy.part.isin([2, 5])], context="action", value="value")
    assert get_cells(tensor) == compute_expected_cells(log[log.part.isin([2, 5])])
    for nothing in (lazy[lazy.part > 9], log[:0]):
        with pytest.raises(dh.InputError, match="no rows"):
            dh.from_dataframe(nothing, context=["action", "time.bins(3)"], value="value")


def test_a_wide_table_drops_zero_counts_but_keeps_zero_ratings():
    frame = create_event_frame([("u", "a", 2, 0), ("v", "a", None, 1)], "user item views buys")
    counts = dh.from_dataframe(frame, value=["views", "buys"])
    assert counts.dims == ("user", "item", "action")
    assert get_cells(counts) == {("u", "a", "views"): 2, ("v", "a", "buys"): 1}
    ratings = dh.from_dataframe(frame, rating=["views", "buys"], wide="criterion")
    assert get_cells(ratings) == get_cells(counts) | {("u", "a", "buys"): 0}


def test_shape_beyond_64_bits_does_not_overflow():
    frame = pd.DataFrame(dict.fromkeys("abcd", np.arange(70_000))).assign(v=np.arange(70_000))
    tensor = dh.from_dataframe(frame, "a", "b", ["c", "d"], value="v", npartitions=1)
    assert tensor.nnz == 70_000
    assert 0 < tensor.density < 1e-14
    assert (tensor.to_pandas().to_numpy() == frame.to_numpy()).all()
    with pytest.raises(dh.InputError, match="to_dataframe"):
        tensor.to_xarray()


def test_the_callers_frame_is_neither_changed_nor_shared():
    columns = {name: np.arange(5, dtype=np.int32) for name in ("user", "item")}
    columns |= {"value": np.ones(5, np.float32), "time": np.arange(5)}
    for column in columns.values():
        column.flags.writeable = False
    frame = pd.DataFrame(columns, copy=False)
    tensor = dh.from_dataframe(frame, value="value", time="time")
    before = tensor.to_pandas()
    for column in columns.values():
        column.flags.writeable = True
        column[:] = 9
    pd.testing.assert_frame_equal(tensor.to_pandas(), before)
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(tensor)).to_pandas(), before)


def test_near_duplicate_levels_emit_a_warning():
    with pytest.warns(UserWarning, match="both 'Buy' and 'buy'"):
        dh.from_dataframe(
            create_event_frame([(1, 1, "buy", 1), (1, 1, "Buy", 1)]), context="action"
        )
    with warnings.catch_warnings(action="error"):
        dh.from_dataframe(create_event_frame([(1, 1, "a", 1), (1, 1, "A", 1)]), context="action")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"user": "customer"}, "no column 'customer'.*'action'"),
        ({"value": "value", "rating": "value"}, "not both"),
        ({"context": ["user"]}, "used twice"),
        ({"value": []}, "empty list"),
        ({"value": "action"}, "not a finite number"),
        ({"context": [f"c{i}" for i in range(31)]}, "at most 32 modes"),
        ({"npartitions": 0}, "npartitions is 0"),
        ({"npartitions": 10**6}, "10,000"),
        ({"timezone": "Mars/Olympus"}, "not a time zone"),
        ({"context": "time.decade"}, "time.weekday"),
        ({"context": "time.bins(0)"}, "number of bins"),
        ({"time": "action"}, "time_format="),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(dh.InputError, match=message):
        dh.from_dataframe(make_random_log(), **options)


@pytest.mark.parametrize(
    ("users", "message"),
    [([1, "1"], "mixes ids"), ([2.0**53, 1], "cannot tell ids apart")],
)
def test_ids_that_could_be_confused_are_rejected(users, message):
    frame = pd.DataFrame({"user": users, "item": 1})
    with pytest.raises(dh.InputError, match=message):
        dh.from_dataframe(frame)


def test_default_partitions_follow_the_size_and_isolate_a_huge_user():
    with dask.config.set(num_workers=4):
        assert len(partition_users(np.full(100, 10), None)) - 1 == 1
        assert len(partition_users(np.full(10_000, 100), None)) - 1 == 4
        assert np.diff(partition_users(np.full(100_000, 530), None)).max() * 530 <= 4_000_000
        assert np.diff(partition_users(np.full(2_000_000, 2), None)).max() <= 250_001
    assert partition_users(np.array([1000, *[1] * 30]), 4).tolist() == [0, 1, 11, 21, 31]
