"""Hold-out search for the regularization and the context shrinkage of a model of ratings.

Short fits are scored on two hold-out sets. Whole (user, item) pairs measure the prediction of
unrated items, and single entries measure the prediction of a rated item in another context.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from daskhoals.als.bias_model import BiasResiduals, fit_biases
from daskhoals.als.distributed_cg import broadcast_factor
from daskhoals.als.kernels import biases
from daskhoals.als.kernels.context_updates import ContextParameters
from daskhoals.als.kernels.core_contraction import apply_context_matrices, build_context_operator
from daskhoals.als.kernels.factors import FactorBlock, FixedFactor
from daskhoals.als.kernels.row_matvec import RESIDUAL
from daskhoals.als.kernels.row_solver import compute_row_partial_sums
from daskhoals.als.partitioning import UserBlocks
from daskhoals.als.state_serialization import State
from daskhoals.als.training_loop import TrainingPlan, run_training_loop
from daskhoals.data import Tensor
from daskhoals.data.small_tensors import MIN_DISTRIBUTED_NNZ
from daskhoals.execution.executor import Executor
from daskhoals.execution.local_executor import LocalExecutor
from daskhoals.execution.task_graph import PerPartition, map_partitions
from daskhoals.kernels.block_construction import filter_cells
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.hashing import compute_pair_keys, hash_integers
from daskhoals.kernels.objective import Objective
from daskhoals.kernels.unfoldings import make_fibers, unfold_user_by_item

# A geometric grid, in standard deviations of the noise. At about 2, every component of pure noise
# shrinks to zero.
REGULARIZATION_GRID = tuple(2.6 * 0.75**grid_index for grid_index in range(16))
# The grid index at which the search starts, and the stronger one for data too small to search on.
START_INDEX, DEFAULT_INDEX = 2, 1
# Multipliers of the context shrinkage. The second in effect removes the contexts from the factors.
MODERATE_MULTIPLIER, STRONG_MULTIPLIER = 2.0, 1e4
# Each fold holds out a tenth. Up to half of the folds are used, until the hold-out has enough
# entries for a stable error.
FOLD_COUNT, TARGET_HOLDOUT_NNZ = 10, 2000
# With fewer entries, the hold-out error is too noisy to compare candidates.
MIN_SEARCH_NNZ = 300
# Relative errors within this tolerance are a tie, which the stronger regularization wins.
TIE_TOLERANCE = 5e-4
# On unrated items, a relative error above this limit is penalized with this steep slope, so that no
# gain on rated items compensates for being worse than the biases alone.
MAX_PAIR_ERROR, PAIR_ERROR_WEIGHT = 1.005, 20
TRAIN, PAIRS, CELLS = range(3)

type Planner = Callable[[Executor, BiasResiduals, float, float], TrainingPlan]


def choose_shrinkage(
    executor: Executor,
    tensor: Tensor,
    raw_blocks: UserBlocks,
    objective: Objective,
    seed: int,
    plan_trial: Planner,
) -> tuple[float, float]:
    """Return the best regularization, in noise standard deviations, and shrinkage multiplier.

    ``plan_trial(executor, ratings, regularization, multiplier)`` plans the fit of one candidate.
    """
    if tensor.nnz < MIN_SEARCH_NNZ:
        return REGULARIZATION_GRID[DEFAULT_INDEX], MODERATE_MULTIPLIER
    if executor.is_distributed and tensor.nnz < MIN_DISTRIBUTED_NNZ:
        executor, raw_blocks = (
            LocalExecutor(),
            UserBlocks(executor.compute(raw_blocks.cells), raw_blocks.bounds),
        )
    fold_count = min(math.ceil(TARGET_HOLDOUT_NNZ * FOLD_COUNT / tensor.nnz), FOLD_COUNT // 2)
    folds = [
        Fold(executor, tensor, raw_blocks, objective, seed, fold_index)
        for fold_index in range(fold_count)
    ]
    baseline_errors = sum(fold.baseline_errors for fold in folds) + 1e-30

    @cache
    def score_candidate(grid_index: int, multiplier: float) -> float:
        """Return the hold-out error relative to that of the biases alone."""
        plans = [
            plan_trial(executor, fold.train, REGULARIZATION_GRID[grid_index], multiplier)
            for fold in folds
        ]
        errors = np.sum(list(map(Fold.compute_errors, folds, plans)), axis=0) / baseline_errors
        pair_error = errors[0]
        return errors.mean() + PAIR_ERROR_WEIGHT * max(pair_error - MAX_PAIR_ERROR, 0)

    def search_grid(multiplier: float) -> tuple[int, float]:
        """Step along the grid in both directions for as long as the error improves."""
        grid_index = START_INDEX
        for step in (1, -1):
            while 0 <= grid_index + step < len(REGULARIZATION_GRID):
                # Toward weaker penalties, a tie may only mean that all components are still zero.
                tolerance = (
                    TIE_TOLERANCE
                    if step == -1 or score_candidate(grid_index, multiplier) > 1 - TIE_TOLERANCE
                    else -TIE_TOLERANCE
                )
                if (
                    score_candidate(grid_index + step, multiplier)
                    > score_candidate(grid_index, multiplier) + tolerance
                ):
                    break
                grid_index += step
        return grid_index, multiplier

    best = search_grid(MODERATE_MULTIPLIER)
    if (
        tensor.combinations.size
        and score_candidate(*(strong := search_grid(STRONG_MULTIPLIER)))
        <= score_candidate(*best) + TIE_TOLERANCE
    ):
        best = strong
    grid_index, multiplier = best
    return REGULARIZATION_GRID[grid_index], multiplier


class Fold:
    """A training set with its biases, and the hold-out sets with those biases subtracted."""

    def __init__(
        self,
        executor: Executor,
        tensor: Tensor,
        raw_blocks: UserBlocks,
        objective: Objective,
        seed: int,
        fold_index: int,
    ) -> None:
        self.executor, self.combinations = executor, tensor.combinations
        has_contexts = bool(self.combinations.size)
        train, *holdouts = (
            raw_blocks.map_cells(
                "validation", _select_subset, seed, fold_index, has_contexts, subset
            )
            for subset in (TRAIN, PAIRS, CELLS)[: 2 + has_contexts]
        )
        self.train = fit_biases(executor, tensor, train.apply_weights(objective, tensor))
        residual_arguments = (
            biases.compute_residuals,
            PerPartition(self.train.user_biases),
            self.train.estimate,
            self.combinations,
        )
        self.holdouts = executor.persist(
            [subset.map_cells("validation", *residual_arguments).cells for subset in holdouts]
        )
        self.baseline_errors = self._sum_over_holdouts(_sum_squared_values)

    def compute_errors(self, plan: TrainingPlan) -> np.ndarray:
        """Run ``plan``, and return its squared error on each hold-out set."""

        def score_state(state: State) -> np.ndarray:
            users, items, *model = state.values()
            fixed = broadcast_factor(self.executor, "validation", items, len(users))
            return self._sum_over_holdouts(
                _compute_squared_error,
                PerPartition(users),
                PerPartition(fixed),
                self.combinations,
                *model,
            )

        return run_training_loop(self.executor, plan._replace(finish=score_state), tol=0)[0]

    def _sum_over_holdouts(self, function: Callable[..., float], *args: object) -> np.ndarray:
        """Return the sum of ``function(cells, *args)`` over the blocks of each hold-out set."""
        subsets = [
            map_partitions("validation", function, subset, *args) for subset in self.holdouts
        ]
        return np.array(
            self.executor.compute(
                [self.executor.tree_sum("validation", subset) for subset in subsets]
            )
        )


def _select_subset(
    cells: Cells, seed: int, fold_index: int, has_contexts: bool, subset: int
) -> Cells:
    """Return the entries of ``subset`` (TRAIN, PAIRS or CELLS) in fold ``fold_index``."""
    # The hash differs from that of data.splits. With the same seed, a fold would otherwise coincide
    # with the caller's test set.
    pair_hashes = hash_integers(compute_pair_keys(cells))
    pair_hashes = hash_integers(pair_hashes + np.uint64(seed % 2**32))
    subsets = np.where(pair_hashes % FOLD_COUNT == fold_index, PAIRS, TRAIN)
    if has_contexts:
        is_held_out_entry = (
            hash_integers(pair_hashes + cells.contexts.astype(np.uint64)) % FOLD_COUNT == fold_index
        )
        subsets[is_held_out_entry & (subsets == TRAIN)] = CELLS
    selected = filter_cells(cells, subsets == subset)
    return selected if subset == TRAIN else selected._replace(weights=None)


def _sum_squared_values(cells: Cells) -> float:
    return float(cells.values.astype(float) @ cells.values)


def _compute_squared_error(
    cells: Cells,
    users: FactorBlock,
    items: FixedFactor,
    combinations: np.ndarray,
    model: ContextParameters | None = None,
) -> float:
    """Return the squared error of the factor model on the residuals in ``cells``."""
    if model is None:
        matrix, rows = unfold_user_by_item(cells), users.change_basis(items.basis)
    else:
        fibers, operator = (
            make_fibers(cells, 0, 0, False),
            build_context_operator(*model, combinations),
        )
        matrix = fibers.cells
        rows = apply_context_matrices(
            users.change_basis(), fibers.fiber_index, operator.change_basis(None, items.basis)
        )
    return compute_row_partial_sums(matrix, items.matrix, rows, Objective("observed"), RESIDUAL)[1]
