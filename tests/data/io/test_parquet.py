import pandas as pd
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
