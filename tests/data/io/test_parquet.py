import datetime

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from helpers.event_data import compute_expected_cells, get_cells, make_random_log

import daskhoals as dh
from daskhoals.data.io import parquet

OPTIONS = {"context": "action", "value": "value"}


@pytest.mark.parametrize("batch_rows", [20, 1 << 20])
def test_cells_are_independent_of_row_group_and_batch_size(tmp_path, monkeypatch, batch_rows):
    monkeypatch.setattr(parquet, "BATCH_ROWS", batch_rows)
    monkeypatch.setattr(parquet, "SPAN_ROWS", batch_rows)
    log, path = make_random_log(text=True), tmp_path / "log.parquet"
    log.to_parquet(path, row_group_size=70)
    assert get_cells(dh.read_parquet(path, **OPTIONS)) == compute_expected_cells(log)

    log.loc[500, "value"] = float("inf")
    log.to_parquet(path, row_group_size=70)
    with pytest.raises(dh.InputError, match=r"row 500 of .*log\.parquet"):
        dh.read_parquet(path, **OPTIONS)


@pytest.mark.parametrize("protocol", ["", "memory://"])
def test_partition_directories_supply_missing_columns(tmp_path, protocol):
    log, url = make_random_log(), f"{protocol}{tmp_path}/log"
    log.to_parquet(url, partition_cols=["action"])
    assert get_cells(dh.read_parquet(url, **OPTIONS)) == compute_expected_cells(log)


def test_files_with_different_types_or_no_rows_are_read(tmp_path):
    pd.DataFrame({"user": [7], "item": [1]}).to_parquet(tmp_path / "a.parquet")
    pd.DataFrame({"Item": [1.0, 2.0], "user": ["7", "x"]}).to_parquet(tmp_path / "b.parquet")
    pd.DataFrame({"user": [], "item": []}).to_parquet(tmp_path / "c.parquet")
    assert get_cells(dh.read_parquet(tmp_path / "*.parquet")) == {("7", 1): 2, ("x", 2): 1}
    with pytest.raises(dh.InputError, match="no rows"):
        dh.read_parquet(tmp_path / "c.parquet")


def test_truncated_file_or_missing_column_is_rejected(tmp_path):
    path = tmp_path / "log.parquet"
    make_random_log().to_parquet(path)
    with pytest.raises(dh.InputError, match="no column 'sku'"):
        dh.read_parquet(path, item="sku")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(dh.InputError, match="file is complete"):
        dh.read_parquet(path)


def test_a_real_log_with_fourteen_sparse_contexts(shared_data):
    log = pd.read_parquet(shared_data / "sts_travel.parquet")
    context = list(log.columns[2:-2])
    tensor = dh.read_parquet(
        shared_data / "sts_travel.parquet", context=context, rating="value", time="time"
    )
    assert tensor.nnz == len(log.drop_duplicates(["user", "item", *context]))
    pairs = compute_expected_cells(log, "mean", ["user", "item"])
    assert get_cells(tensor.flatten()) == pytest.approx(pairs)


def test_int96_timestamps_are_utc(tmp_path):
    table = pa.table({"user": [1], "item": [2], "time": [pd.Timestamp("2024-03-01 23:30")]})
    pq.write_table(
        table, tmp_path / "log", use_deprecated_int96_timestamps=True, store_schema=False
    )
    options = {"context": ["time.weekday", "time.hour"], "timezone": "Asia/Tokyo"}
    for filters in None, [("time", ">", pd.Timestamp("2024-03-01 23:00Z"))]:
        tensor = dh.read_parquet(tmp_path / "log", filters=filters, **options)
        assert list(get_cells(tensor)) == [(1, 2, "Saturday", 8)]


def test_partition_keys_are_decoded(tmp_path):
    (directory := tmp_path / "my%20action=add%2Fcart").mkdir()
    pd.DataFrame({"user": [1], "item": [2]}).to_parquet(directory / "0.parquet")
    assert get_cells(dh.read_parquet(tmp_path, context="my action")) == {(1, 2, "add/cart"): 1}


@pytest.mark.parametrize(
    ("filters", "query"),
    [
        ([("action", "=", "buy")], "action == 'buy'"),
        ([("action", "!=", "buy"), ("row", "<", 100)], "action != 'buy' and row < 100"),
        ([[("action", "in", ["buy"])], [("row", ">", 500)]], "action == 'buy' or row > 500"),
        ((pc.field("action") == "buy") & (pc.field("row") > 9), "action == 'buy' and row > 9"),
    ],
)
def test_filters_select_the_rows_that_pandas_does(tmp_path, filters, query):
    log = make_random_log(text=True).rename_axis("row").reset_index()
    log.to_parquet(tmp_path, partition_cols=["action"], row_group_size=30)
    tensor = dh.read_parquet(tmp_path, filters=filters, **OPTIONS)
    assert get_cells(tensor) == compute_expected_cells(log.query(query))


def test_filters_skip_partitions_and_row_groups(tmp_path, monkeypatch):
    log = pd.DataFrame({"user": range(100), "item": 1, "value": 1.0, "year": 2024})
    log.loc[97, "value"] = float("inf")
    log.to_parquet(tmp_path, partition_cols=["year"], row_group_size=10)
    (tmp_path / "year=2023").mkdir()
    (tmp_path / "year=2023" / "0.parquet").write_text("never opened")
    row_groups, read_span = [], parquet._read_span

    def record_span(span, schema):
        row_groups.extend(span.row_groups)
        return read_span(span, schema)

    monkeypatch.setattr(parquet, "_read_span", record_span)
    recent = ("year", ">", 2023)
    assert dh.read_parquet(tmp_path, filters=[recent, ("user", ">=", 85)]).nnz == 15
    assert row_groups == [8, 9]
    for filters, message in [
        ([recent, ("user", ">=", 85)], "row 97 of"),
        ([recent, ("user", ">", 100)], "no rows"),
        ([("year", ">", 2024)], "No partition matches"),
        ([recent, ("shop", "=", 1)], "shop"),
        ([("year", "~", 1)], "filters=.*invalid"),
    ]:
        with pytest.raises(dh.InputError, match=message):
            dh.read_parquet(tmp_path, value="value", filters=filters)


@pytest.mark.parametrize("is_key_stored", [True, False])
def test_date_partitions_take_a_date_filter(tmp_path, is_key_stored):
    days = [datetime.date(2024, 3, day) for day in (1, 2, 3)]
    log = {"user": [1, 2, 3], "item": [7, 7, 7], "date": days}
    if is_key_stored:
        pl.DataFrame(log).write_parquet(tmp_path, partition_by="date")
    else:
        pq.write_to_dataset(pa.table(log), tmp_path, partition_cols=["date"])
    for filters in (
        [("date", ">=", days[1])],
        [("date", "in", days[1:])],
        pc.field("date") > days[0],
    ):
        assert dh.read_parquet(tmp_path, filters=filters).labels["user"].tolist() == [2, 3]


def test_zero_padded_partitions_take_integer_and_text_filters(tmp_path):
    log = pd.DataFrame({"user": [1, 2, 3], "item": 7, "month": ["08", "09", "10"]})
    log.to_parquet(tmp_path, partition_cols=["month"])
    for filters in [("month", ">=", 9)], [("month", "in", [9, 10])], pc.field("month") > 8:
        expected = pq.read_table(tmp_path, filters=filters)["user"].to_pylist()
        assert dh.read_parquet(tmp_path, filters=filters).labels["user"].tolist() == expected
    for filters in [("month", "=", "09")], [("month", "in", ["09"])]:
        tensor = dh.read_parquet(tmp_path, context="month", filters=filters)
        assert get_cells(tensor) == {(2, 7, "09"): 1}


def test_a_key_above_the_root_does_not_filter_a_stored_column(tmp_path):
    (root := tmp_path / "date=2024-01-01" / "export").mkdir(parents=True)
    log = pd.DataFrame({"user": [1, 2], "item": 7, "date": ["2024-01-01", "2024-03-01"]})
    log.to_parquet(root / "0.parquet")
    for path in root, root / "*.parquet", root / "0.parquet":
        assert get_cells(dh.read_parquet(path, filters=[("date", ">", "2024-02")])) == {(2, 7): 1}


def test_page_checksums_are_verified(tmp_path):
    path, options = tmp_path / "log.parquet", {"compression": "none", "use_dictionary": False}
    table = pa.table({"user": range(1000, 1100), "item": [7] * 100})
    pq.write_table(table, path, write_page_checksum=True, **options)
    content = bytearray(path.read_bytes())
    content[content.index((1050).to_bytes(8, "little")) + 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(dh.InputError, match="checksum"):
        dh.read_parquet(path)


def test_periods_are_read_as_their_start_times(tmp_path):
    log = pd.DataFrame({"user": [1], "item": [2], "time": pd.period_range("2024-03-01", periods=1)})
    log.to_parquet(tmp_path / "log")
    assert dh.read_parquet(tmp_path / "log", time="time").time_range[0] == 1709251200
