"""Initial values for implicit ALS from the leading singular subspace of the preferences.

From random values, the first sweeps of ALS mostly search for that subspace. Subspace iteration
finds it with one pass over the entries per iteration, where a sweep makes six.
"""

import math
from collections.abc import Sequence

import numpy as np

from daskhoals.als.kernels.factors import FactorBlock, draw_random_rows, make_factor_block
from daskhoals.als.kernels.subspace_iteration import multiply_normal_matrix, update_subspace
from daskhoals.als.unfolding import Unfolding
from daskhoals.execution.task_graph import Handle, TaskNode, create_task, get_item, map_partitions
from daskhoals.kernels.simd import LANES, allocate_aligned

# On the benchmark logs, further iterations lower the loss less than sweeps of the same cost.
ITERATION_COUNT = 3


def supports_spectral_initialization(unfolding: Unfolding) -> bool:
    """Return whether the targets are preferences, and the rank is low for the matrix's shape."""
    size = min(unfolding.row_count, int(np.count_nonzero(unfolding.column_nnz)))
    return unfolding.objective.has_preferences and size > 2 * unfolding.rank


def initialize_spectrally(unfolding: Unfolding, seed: Sequence[int]) -> list[Handle]:
    """Return the tasks of the column factor's initial blocks."""
    name, executor, rank = f"{unfolding.name}-start", unfolding.executor, unfolding.rank
    # Each task returns a whole factor, so there is one per thread rather than one per block.
    task_count = min(executor.thread_count, len(unfolding.row_blocks))
    groups = [unfolding.row_blocks[index::task_count] for index in range(task_count)]
    counts = unfolding.column_nnz
    vectors = create_task(name, _draw_vectors, len(counts), rank, tuple(seed), partition_index=0)
    for iteration in range(ITERATION_COUNT):
        products = map_partitions(name, multiply_normal_matrix, groups, vectors)
        vectors = create_task(
            name,
            update_subspace,
            vectors,
            executor.tree_sum(name, products),
            counts,
            rank,
            iteration > 0,
            iteration == ITERATION_COUNT - 1,
            executor.threads_per_worker,
            partition_index=0,
        )
    # At a minimum, a factor's squared norm is the nuclear norm of the scores, which is about this.
    squared_norm = math.sqrt(rank * int(counts.sum()))
    blocks: TaskNode = create_task(
        name, _split_into_blocks, vectors, squared_norm, unfolding.column_bounds, partition_index=0
    )
    return [get_item(blocks, index) for index in range(len(unfolding.column_bounds) - 1)]


def _draw_vectors(column_count: int, rank: int, seed: Sequence[int]) -> np.ndarray:
    """Return ``rank`` random columns, padded with zero columns to a multiple of ``LANES``."""
    vectors = allocate_aligned(column_count, rank + -rank % LANES)
    vectors[:, :rank], vectors[:, rank:] = draw_random_rows(0, column_count, rank, seed), 0
    return vectors


def _split_into_blocks(
    factor: np.ndarray, squared_norm: float, bounds: np.ndarray
) -> list[FactorBlock]:
    """Scale ``factor`` to the squared Frobenius norm ``squared_norm``, and split its rows."""
    scale = np.float32(math.sqrt(squared_norm / max(float(np.vdot(factor, factor)), 1e-30)))
    return [make_factor_block(rows * scale) for rows in np.split(factor, bounds[1:-1])]
