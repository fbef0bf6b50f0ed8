"""The execution of a solver that makes map-reduce passes over a tensor's cells."""

from collections.abc import Callable

import numpy as np

from daskhoals.data.tensor import Tensor
from daskhoals.execution.factory import open_executor
from daskhoals.execution.map_reduce import PartitionMapper
from daskhoals.execution.task_graph import create_task
from daskhoals.kernels.block_construction import concatenate_blocks
from daskhoals.kernels.cells import Cells

# Below this many cells, a pass takes about as long as dispatching it to threads.
SINGLE_TASK_MAX_NNZ = 300_000


def run_block_passes[Result](tensor: Tensor, fit: Callable[..., Result], *args: object) -> Result:
    """Return ``fit(mapper, *args)``, where ``mapper`` maps functions over the partitions.

    A small tensor is fitted in a single task, so the result does not depend on its partitioning.
    """
    with open_executor() as executor:
        blocks = tensor.get_partitions()
        if tensor.npartitions > 1 and tensor.nnz >= SINGLE_TASK_MAX_NNZ:
            return fit(PartitionMapper(blocks, list(tensor.bounds), tensor.nnz, executor), *args)
        return executor.compute(create_task(fit.__name__, _fit_in_single_task, blocks, fit, args))


def _fit_in_single_task[Result](
    blocks: list[Cells], fit: Callable[..., Result], args: tuple
) -> Result:
    return fit(PartitionMapper.from_cells(concatenate_blocks(blocks)), *args)


def compute_mean_and_squared_norm(mapper: PartitionMapper, centered: bool) -> tuple[float, float]:
    """Return the mean value (0 without centering) and the squared norm after subtracting it."""
    # The model stores the mean as float32, so it is rounded before it is subtracted.
    mean = float(np.float32(sum(mapper.map(_sum_values, [])) / mapper.nnz)) if centered else 0.0
    return mean, sum(mapper.map(_sum_squared_deviations, [], mean))


def _sum_values(cells: Cells) -> float:
    return float(cells.values.sum(dtype=np.float64))


def _sum_squared_deviations(cells: Cells, mean: float) -> float:
    return float(np.square(np.subtract(cells.values, mean, dtype=np.float64)).sum())
