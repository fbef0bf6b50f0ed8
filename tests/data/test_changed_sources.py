"""A partition that is read again equals the original, or using it raises InputError."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client
from helpers.fault_injection import start_monitored_cluster, wait_until

import daskhoals as dh
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.checksum import compute_checksum

EVENTS = pd.DataFrame(
    {
        "user": ["ann", "ann", "bob", "bob", "bob"],
        "item": ["milk", "tea", "tea", "tea", "wine"],
        "amount": [1.0, 2.0, 3.0, 4.0, 5.0],
        "time": pd.date_range("2024-03-01", periods=5),
    }
)
EDITS = {
    "known_item": lambda frame: frame.assign(item=["wine", "tea", "tea", "tea", "milk"]),
    "new_item": lambda frame: frame.assign(item=["zest", "tea", "tea", "tea", "wine"]),
    "renamed_user": lambda frame: frame.replace({"user": {"bob": "cy"}}),
    "swapped_values": lambda frame: frame.assign(amount=[1.0, 2.0, 4.0, 3.0, 5.0]),
    "time": lambda frame: frame.assign(time=frame.time + pd.Timedelta("1s")),
    "appended_row": lambda frame: pd.concat([frame, frame[:1].assign(user="zoe", item="zest")]),
    "reordered_rows": lambda frame: frame[::-1],
}


def read_events(path):
    source = dd.from_map(pd.read_parquet, [path], meta=EVENTS[:0])
    return dh.from_dataframe(source, value="amount", time="time", npartitions=2)


def assert_original_or_error(tensor, edit_name):
    expected = dh.from_dataframe(EVENTS, value="amount", time="time").to_pandas()
    try:
        actual = tensor.to_pandas()
    except dh.InputError as error:
        assert "has changed" in str(error)
        assert edit_name != "reordered_rows"
    else:
        pd.testing.assert_frame_equal(actual, expected)


def write_and_read_sources(directory):
    tensors = {}
    for name, edit in EDITS.items():
        EVENTS.to_parquet(directory / name)
        tensors[name] = read_events(directory / name)
        edit(EVENTS).to_parquet(directory / name)
    return tensors


def test_partitions_of_a_lost_worker_are_verified(tmp_path):
    with start_monitored_cluster(1) as (client, _):
        tensors = write_and_read_sources(tmp_path)
        [worker] = client.nthreads()
        client.sync(client.cluster.scheduler.remove_worker, worker, stimulus_id="test")
        client.cluster.scale(2)
        wait_until(lambda: client.nthreads())
        for name, tensor in tensors.items():
            assert_original_or_error(tensor, name)
        with pytest.raises(dh.InputError, match="has changed"):
            dh.HOALS(rank=2).fit(tensors["known_item"])


def test_partitions_of_a_closed_client_are_verified(tmp_path):
    with start_monitored_cluster(1) as (client, _):
        with Client(client.cluster):
            tensors = write_and_read_sources(tmp_path)
        for name in "swapped_values", "new_item":
            with pytest.raises(dh.InputError, match="has changed"):
                tensors[name].to_pandas()
    for name, tensor in tensors.items():
        assert_original_or_error(tensor, name)


@pytest.mark.parametrize("field", Cells._fields[:-1])  # A tensor has no visits.
def test_the_checksum_covers_every_field_but_not_the_order_in_a_row(field):
    rng = np.random.default_rng(0)
    codes, floats = rng.integers(9, size=(2, 6), dtype=np.int32), rng.random((2, 6), np.float32)
    cells = Cells(3, np.array([0, 4, 6]), *codes, *floats, rng.integers(2**40, size=6))
    reordered = Cells(*cells[:2], *(array[[3, 1, 0, 2, 5, 4]] for array in cells[2:-1]))
    assert compute_checksum(reordered) == compute_checksum(cells)
    changed = np.array(getattr(cells, field))
    changed.flat[changed.size // 2] += 1
    assert compute_checksum(cells._replace(**{field: changed[()]})) != compute_checksum(cells)
