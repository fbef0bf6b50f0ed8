"""The client holds one copy of what it gathers, and one batch of blocks beside it."""

import tracemalloc

import numpy as np
import pytest

import daskhoals as dh
from daskhoals.als.kernels.factors import make_random_block
from daskhoals.als.state_serialization import gather_factor
from daskhoals.execution import transfer
from daskhoals.execution.factory import open_executor
from daskhoals.execution.task_graph import create_task
from daskhoals.kernels.block_construction import concatenate_blocks

BLOCK_COUNT = 16


@pytest.fixture(autouse=True)
def use_single_block_batches(monkeypatch):
    monkeypatch.setattr(transfer, "BATCH_BYTES", 1)


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_gather_factor_allocates_one_copy(client):
    arguments = [(index * 8192, (index + 1) * 8192, 64, (0,), 1.0) for index in range(BLOCK_COUNT)]
    with open_executor() as executor:
        blocks = executor.persist([create_task("block", make_random_block, *a) for a in arguments])
        factor, peak_bytes = measure_peak_bytes(lambda: gather_factor(executor, blocks))
    np.testing.assert_array_equal(factor, make_random_block(0, len(factor), 64, (0,), 1.0).rows)
    assert len(factor) == BLOCK_COUNT * 8192
    assert peak_bytes < 1.4 * factor.nbytes


def test_gather_cells_allocates_one_copy(client):
    tensor = dh.from_dataframe(dh.shop_log(4000, 5000, 120), npartitions=BLOCK_COUNT)
    cells, peak_bytes = measure_peak_bytes(tensor.gather_cells)
    expected_cells = concatenate_blocks(client.gather(tensor.get_partitions()))
    np.testing.assert_equal(cells._asdict(), expected_cells._asdict())
    assert peak_bytes < 1.6 * sum(array.nbytes for array in cells.entry_arrays if array is not None)
