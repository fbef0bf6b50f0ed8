"""Short fits on growing prefixes of a log, which stand in for the final model in validation."""

import math

import numpy as np

from daskhoals.als import matrix
from daskhoals.als.partitioning import partition_user_blocks
from daskhoals.als.regularization_schedule import Schedule
from daskhoals.als.state_serialization import gather_factor
from daskhoals.als.training_loop import run_training_loop
from daskhoals.data import Tensor
from daskhoals.data.feature_removal import remove_features
from daskhoals.execution.factory import open_executor
from daskhoals.kernels.decomposition import Decomposition
from daskhoals.kernels.objective import Objective
from daskhoals.kernels.simd import LANES

# The sweeps of the first fit, and of each fit that continues it. The weights that are learned from
# the factors lost 3% in NDCG with 1 sweep each, and gained less than 1% with 15 each.
FIRST_SWEEP_COUNT, LATER_SWEEP_COUNT = 2, 1


class RollingFactorizer:
    """Fits users by items, ignoring contexts. Each fit starts from the previous item factor.

    The fits have about half of the final model's `rank`. At the full rank they would take longer
    than that model's fit, and at a quarter the learned weights lost 5% in NDCG.
    """

    def __init__(self, objective: Objective, rank: int, seed: int) -> None:
        self.objective, self.seed = objective._replace(prior=()), seed
        self.rank = min(rank, LANES * math.ceil(rank / 2 / LANES))
        self.previous: Decomposition | None = None

    def fit_factors(self, tensor: Tensor) -> Decomposition:
        """Fit `tensor`, and return the item factor alone: the users' never leaves the workers."""
        added_items = tensor.item_features.is_added if tensor.item_features else None
        item_count, tensor = tensor.shape[1], remove_features(tensor)
        previous, objective = self.previous, self.objective
        sweep_count = FIRST_SWEEP_COUNT if previous is None else LATER_SWEEP_COUNT
        with open_executor() as executor:

            def gather_items(pairs: list[matrix.FactorPair]) -> Decomposition:
                items = gather_factor(executor, pairs[0][1])
                return Decomposition(items[:0], items)

            blocks = partition_user_blocks(executor, tensor, self.rank)
            blocks = blocks.apply_weights(objective, tensor)
            plan = matrix.plan_independent_factorizations(
                [matrix.unfold_flat(executor, tensor, blocks, self.rank, objective)],
                Schedule(sweep_count, self.seed, previous),
                gather_items,
                [(None, previous.items)] if previous else [],
            )
            self.previous = fitted = run_training_loop(executor, plan, 0)[0]
        if added_items is None:
            return fitted
        items = np.zeros((item_count, self.rank), np.float32)
        items[~added_items] = fitted.items
        return fitted._replace(items=items)
