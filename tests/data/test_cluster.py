import os
import time

import dask.dataframe as dd
import pytest
from distributed import Client, Future, LocalCluster
from helpers.event_data import compute_expected_cells, get_cells, make_random_log

import daskhoals as dh
from daskhoals.data import drop_rare_items, leave_last_out, shuffle
from daskhoals.data.io import parquet, parsing

OPTIONS = {"context": "action", "value": "value", "time": "time", "npartitions": 3}


@pytest.fixture
def log(tmp_path):
    log = make_random_log(text=True)
    for part in range(3):
        log[part::3].to_csv(tmp_path / f"{part}.csv", index=False)
        log[part::3].to_parquet(tmp_path / f"{part}.parquet")
    return log


def test_events_are_read_and_stored_on_workers(client, log, tmp_path, monkeypatch):
    local = dh.from_dataframe(log, **OPTIONS)
    expected = get_cells(leave_last_out(drop_rare_items(local, 12))[0])
    monkeypatch.setattr(parquet, "SPAN_ROWS", 1)
    # Only the client is patched, so it fails if it handles any events.
    monkeypatch.setattr(parsing, "encode_labels", None)
    monkeypatch.setattr(shuffle.block_construction, "sort_events_into_block", None)
    for tensor in (
        dh.read_csv(tmp_path / "*.csv", **OPTIONS),
        dh.read_parquet(tmp_path / "*.parquet", **OPTIONS),
        dh.from_dataframe(dd.from_pandas(log, npartitions=10), **OPTIONS),
    ):
        assert all(isinstance(part, Future) for part in tensor.get_partitions())
        assert get_cells(tensor) == compute_expected_cells(log)
    assert get_cells(leave_last_out(drop_rare_items(tensor, 12))[0]) == expected
    assert get_cells(dh.from_xarray(tensor.to_xarray())) == compute_expected_cells(log)
    with pytest.raises(dh.InputError, match="not a finite number"):
        dh.read_csv(tmp_path / "*.csv", value="action")


def test_tensor_is_recomputed_after_client_closes_unless_files_changed(cluster, log, tmp_path):
    with Client(cluster):
        unchanged = dh.read_parquet(tmp_path / "*.parquet", **OPTIONS)
        changed = dh.read_csv(tmp_path / "*.csv", **OPTIONS)
    assert get_cells(unchanged) == compute_expected_cells(log)
    log[:5].to_csv(tmp_path / "0.csv", index=False)
    with pytest.raises(dh.InputError, match="has changed"):
        changed.gather_cells()


def test_read_recovers_from_worker_failure(log, tmp_path):
    marker = tmp_path / "died"

    def exit_once(rows):
        if rows.index[0] == 400 and not marker.exists():
            marker.touch()
            os._exit(1)
        return rows

    frame = dd.from_pandas(log, npartitions=6).map_partitions(exit_once, meta=log[:0])
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as local_cluster,
        Client(local_cluster) as client,
    ):
        tensor = dh.from_dataframe(frame, **OPTIONS)
        assert marker.exists()
        assert get_cells(tensor) == compute_expected_cells(log)

        del tensor
        deadline = time.monotonic() + 20
        while any(client.has_what().values()) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not any(client.has_what().values())
