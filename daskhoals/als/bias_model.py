"""The Dask graph that fits the bias model of ratings. ``kernels.biases`` has the equations."""

import math
from typing import NamedTuple

from daskhoals.als.kernels import biases
from daskhoals.als.kernels.biases import BiasEstimate
from daskhoals.als.partitioning import UserBlocks
from daskhoals.data import Tensor
from daskhoals.execution.executor import Executor
from daskhoals.execution.task_graph import Handle, PerPartition, create_task

# Passes over the data. Each is cheap, so the count is fixed and the fit is a single graph.
BIAS_PASS_COUNT = 10
# With contexts, passes alternate between item and context biases, so more are needed.
EXTRA_CONTEXT_PASS_COUNT = 4


class BiasResiduals(NamedTuple):
    """The ratings minus the biases, the bias estimate, and each block's user biases."""

    blocks: UserBlocks
    estimate: BiasEstimate
    user_biases: list[Handle]

    @property
    def noise_std(self) -> float:
        """The noise's standard deviation, bounded below so that the penalty is positive."""
        return max(
            math.sqrt(self.estimate.noise_variance), 1e-3 * abs(self.estimate.biases.mean), 1e-12
        )


def fit_biases(executor: Executor, tensor: Tensor, blocks: UserBlocks) -> BiasResiduals:
    """Fit the mean and the biases to the weighted ``blocks``, and persist the residuals."""
    combinations, blocks = tensor.combinations, blocks.persist_cells(executor)
    totals = executor.tree_sum(
        "biases", blocks.map_cells("biases", biases.sum_weighted_values).cells
    )
    estimate = create_task(
        "biases", biases.initialize_bias_estimate, totals, tensor.shape, partition_index=0
    )
    for iteration in range(BIAS_PASS_COUNT + EXTRA_CONTEXT_PASS_COUNT * bool(combinations.size)):
        sums = executor.tree_sum(
            "biases", blocks.map_cells("biases", biases.sum_residuals, estimate, combinations).cells
        )
        update_items = not combinations.size or iteration % 2 == 1
        estimate = create_task(
            "biases",
            biases.update_bias_estimate,
            estimate,
            sums,
            combinations,
            update_items,
            partition_index=0,
        )
    user_biases = blocks.map_cells(
        "biases", biases.solve_block_user_biases, estimate, combinations
    ).cells
    residuals = blocks.map_cells(
        "biases", biases.compute_residuals, PerPartition(user_biases), estimate, combinations
    ).cells
    (residuals, user_biases), estimate = executor.persist_and_compute(
        [residuals, user_biases], estimate
    )
    return BiasResiduals(UserBlocks(residuals, blocks.bounds), estimate, user_biases)
