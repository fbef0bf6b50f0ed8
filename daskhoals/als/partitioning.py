"""The blocks of consecutive users into which a fit divides the tensor."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from daskhoals.data import Tensor
from daskhoals.execution.executor import Executor
from daskhoals.execution.task_graph import Handle, create_task, map_partitions
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import compute_divisions
from daskhoals.kernels.item_lists import slice_users
from daskhoals.kernels.objective import Objective
from daskhoals.kernels.unfoldings import apply_objective_weights

# The size limit of the dense rows that one task builds (64 MiB), which bounds memory per thread.
MAX_BLOCK_BYTES = 2**26
# The product of entries and rank that amortizes the overhead of one more thread.
MIN_WORK_PER_THREAD = 2e6


class UserBlocks(NamedTuple):
    """A task or handle of ``Cells`` per block, and the user codes that delimit the blocks."""

    cells: list[Handle]
    bounds: np.ndarray

    def map_cells(self, name: str, function: Callable[..., object], *args: object) -> UserBlocks:
        """Defer ``function(cells, *args)`` for each block, in tasks named ``name``."""
        return UserBlocks(map_partitions(name, function, self.cells, *args), self.bounds)

    def persist_cells(self, executor: Executor) -> UserBlocks:
        """Compute the blocks and keep them in the executor's memory."""
        return UserBlocks(executor.persist(self.cells), self.bounds)

    def apply_weights(self, objective: Objective, tensor: Tensor) -> UserBlocks:
        """Defer the transformation of the values and weights that ``objective`` specifies."""
        return self.map_cells(
            "apply-weights", apply_objective_weights, objective, tensor.combinations
        )


def partition_user_blocks(
    executor: Executor, tensor: Tensor, rank: int, builds_design: bool = False
) -> UserBlocks:
    """Split the tensor's partitions further, to occupy all threads and respect ``MAX_BLOCK_BYTES``.

    A task builds one dense row per fiber and, if ``builds_design``, one per (item, combination)
    pair.
    """
    combination_count, max_row_count = (
        len(tensor.combinations),
        max(MAX_BLOCK_BYTES // (4 * rank), 1),
    )
    design_is_bounded = (
        not builds_design or tensor.shape[1] * combination_count <= 2 * max_row_count
    )
    counts = tensor.user_counts
    row_counts = np.minimum(counts, combination_count) if design_is_bounded else counts
    # Each context mode is updated by its own passes over the entries.
    work = tensor.nnz * rank * (len(tensor.dims) - 2 if builds_design else 1)
    blocks_per_partition = (
        min(executor.thread_count, int(work / MIN_WORK_PER_THREAD)) / tensor.npartitions
    )
    cells: list[Handle] = []
    bounds = [0]
    for partition, start, stop in zip(
        tensor.get_partitions(), tensor.bounds[:-1], tensor.bounds[1:]
    ):
        if start == stop:
            continue
        min_block_count = math.ceil(row_counts[start:stop].sum() / max_row_count)
        costs = (
            row_counts[start:stop]
            if min_block_count > blocks_per_partition
            else estimate_row_costs(counts[start:stop], rank)
        )
        divisions = start + compute_divisions(
            costs, max(min_block_count, math.ceil(blocks_per_partition), 1)
        )
        for first, last in zip(divisions[:-1].tolist(), divisions[1:].tolist()):
            # Slice a partition on the worker that stores it, so that only the slice is transferred.
            partition_index = None if executor.is_distributed and len(divisions) > 2 else len(cells)
            cells.append(
                create_task(
                    "users",
                    _slice_user_range,
                    partition,
                    first,
                    last,
                    partition_index=partition_index,
                )
            )
            bounds.append(last)
    return UserBlocks(cells, np.array(bounds))


def estimate_row_costs(entry_counts: np.ndarray, rank: int) -> np.ndarray:
    """Return the time to solve each row, in entries. A row's changes of basis cost ``rank**2``."""
    return entry_counts + 8 + rank / 5


def _slice_user_range(cells: Cells, start: int, stop: int) -> Cells:
    """Return the users with the global codes ``start:stop``."""
    return slice_users(cells, start - cells.start, stop - cells.start)._replace(start=start)
