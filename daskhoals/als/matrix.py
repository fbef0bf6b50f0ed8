"""Plain ALS on one matrix, or on several independent matrices in one graph.

With a row factor ``X`` and a column factor ``Y``, the loss is::

    sum(weight * (target - X @ Y.T)**2) + penalties

One sweep solves ``X`` with ``Y`` fixed, and then ``Y`` with ``X`` fixed. On implicit feedback,
the fit starts from a spectral estimate of ``Y``, and uses successive over-relaxation (SOR).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from daskhoals.als.kernels.balancing import (
    compute_balancing_transforms,
    compute_penalty_gram,
    transform_block,
)
from daskhoals.als.kernels.factors import make_factor_block, make_random_block
from daskhoals.als.partitioning import UserBlocks
from daskhoals.als.regularization_schedule import Schedule
from daskhoals.als.scratch import collect_user_factor
from daskhoals.als.spectral_initialization import (
    initialize_spectrally,
    supports_spectral_initialization,
)
from daskhoals.als.state_serialization import Bounds, State, gather_factor
from daskhoals.als.training_loop import Stage, TrainingPlan
from daskhoals.als.unfolding import Unfolding, build_unfolding
from daskhoals.data import Tensor
from daskhoals.execution.executor import Executor
from daskhoals.execution.task_graph import (
    Handle,
    PerPartition,
    TaskNode,
    add_terms,
    create_task,
    map_partitions,
)
from daskhoals.execution.worker_groups import use_worker_group
from daskhoals.kernels.decomposition import Decomposition
from daskhoals.kernels.objective import Objective
from daskhoals.kernels.unfoldings import unfold_user_by_item

# The SOR factors of successive sweeps; the last one repeats. They start low, because the first
# updates are large and not yet aligned with the directions in which ALS converges slowly.
RELAXATIONS = (1.25, 1.45, 1.5)
# Once a sweep lowers the loss by less than this fraction, ranking quality no longer improves.
EARLY_STOPPING_TOL = 5e-3
INTERMEDIATE_STOPPING_TOL = 1e-2  # The sweeps of a later stage continue to improve the factors.

# Warm-start values of the row factor and the column factor.
type InitialFactors = tuple[np.ndarray | None, np.ndarray | None]
# The blocks of the row factor and of the column factor.
type FactorPair = tuple[list[Handle], list[Handle]]


def build_sweep(
    unfolding: Unfolding,
    row_factor: list[Handle],
    column_factor: list[Handle],
    balance: bool = False,
    relaxation: float = 1.0,
) -> tuple[list[Handle], list[Handle], TaskNode]:
    """Build the tasks of one sweep, and return both factors' blocks and the loss.

    ``balance`` then transforms the factors to the least penalty. The loss is that before it.
    """
    unfolding = replace(unfolding, relaxation=relaxation)
    row_factor = unfolding.solve_row_factor(column_factor, row_factor)
    column_factor, loss = unfolding.solve_column_factor(row_factor, column_factor)
    if balance:
        row_factor, column_factor = _balance_factors(unfolding, row_factor, column_factor)
    return row_factor, column_factor, loss


def _balance_factors(
    unfolding: Unfolding, row_factor: list[Handle], column_factor: list[Handle]
) -> FactorPair:
    name, exponent = f"{unfolding.name}-balance", unfolding.objective.exponent
    column_counts = np.split(unfolding.column_nnz, unfolding.column_bounds[1:-1])
    grams = [
        unfolding.executor.tree_sum(
            name, map_partitions(name, compute_penalty_gram, blocks, PerPartition(cells), exponent)
        )
        for blocks, cells in ((row_factor, unfolding.row_blocks), (column_factor, column_counts))
    ]
    transforms = create_task(name, compute_balancing_transforms, *grams, partition_index=0)
    return (
        map_partitions(name, transform_block, row_factor, transforms, 0),
        map_partitions(name, transform_block, column_factor, transforms, 1),
    )


def initialize_factors(
    unfolding: Unfolding,
    seed: Sequence[int],
    initial_factors: InitialFactors = (None, None),
    spectral: bool = False,
) -> list[list[Handle]]:
    """Return the initial blocks of the row factor and the column factor.

    Without ``initial_factors``, the row blocks are None and the column blocks are random, or a
    spectral estimate if ``spectral`` is true and the matrix supports it.
    """
    name, bounds = f"{unfolding.name}-start", unfolding.column_bounds.tolist()
    # A few column-factor rows against very many rows converge to large norms, which would take
    # dozens of sweeps to reach from small initial values.
    norm = 1.0 if unfolding.row_count > 100 * bounds[-1] else 0.1
    row_factor: list[Handle] = [None] * len(unfolding.row_blocks)
    column_factor = [
        create_task(
            name,
            make_random_block,
            *row_range,
            unfolding.rank,
            tuple(seed),
            norm,
            partition_index=partition_index,
        )
        for partition_index, row_range in enumerate(pairwise(bounds))
    ]
    initial_rows, initial_columns = initial_factors
    if initial_rows is not None:
        row_factor = split_factor(name, initial_rows, unfolding.row_bounds)
    if initial_columns is not None:
        column_factor = split_factor(name, initial_columns, unfolding.column_bounds)
    elif initial_rows is not None:
        column_factor, _ = unfolding.solve_column_factor(row_factor, column_factor)
    elif spectral and supports_spectral_initialization(unfolding):
        column_factor = initialize_spectrally(unfolding, seed)
    return [row_factor, column_factor]


def split_factor(name: str, factor: np.ndarray, bounds: np.ndarray) -> list[TaskNode]:
    """Split ``factor`` at the row indices ``bounds`` into one ``FactorBlock`` task per block."""
    return map_partitions(name, make_factor_block, np.split(factor, bounds[1:-1]))


def plan_independent_factorizations(
    unfoldings: Sequence[Unfolding],
    schedule: Schedule,
    finish: Callable[[list[FactorPair]], Decomposition],
    initial_factors: Sequence[InitialFactors] = (),
) -> TrainingPlan:
    """Return one plan for all ``unfoldings``. ``finish`` receives the factor blocks of each."""
    names = [(f"rows {index}", f"columns {index}") for index in range(len(unfoldings))]
    initial_state: State = {}
    bounds: Bounds = {}
    for index, (unfolding, pair) in enumerate(zip(unfoldings, names)):
        with use_worker_group(unfolding.worker_group):
            factors = initialize_factors(
                unfolding,
                (schedule.seed, index),
                initial_factors[index] if index < len(initial_factors) else (None, None),
                spectral=True,
            )
        initial_state |= zip(pair, factors)
        bounds |= zip(pair, (unfolding.row_bounds, unfolding.column_bounds))

    def build_joint_sweep(
        objective: Objective, state: State, balance: bool = False, relaxation: float = 1.0
    ) -> tuple[State, TaskNode]:
        state, losses = dict(state), []
        for unfolding, (row_key, column_key) in zip(unfoldings, names):
            penalized = unfolding.objective._replace(regularization=objective.regularization)
            matrix = replace(unfolding, objective=penalized)
            with use_worker_group(unfolding.worker_group):
                state[row_key], state[column_key], loss = build_sweep(
                    matrix, state[row_key], state[column_key], balance, relaxation
                )
            losses.append(loss)
        return state, losses[0] if len(losses) == 1 else create_task(
            "loss", add_terms, *losses, partition_index=0
        )

    def finish_pairs(state: State) -> Decomposition:
        return finish([(state[row_key], state[column_key]) for row_key, column_key in names])

    objective = unfoldings[0].objective
    stages = schedule.build_stages("matrices", build_joint_sweep, objective)
    if objective.includes_missing_entries:
        stages = accelerate_stage(stages[0], schedule)
    return TrainingPlan(initial_state, bounds, stages, finish_pairs)


def accelerate_stage(stage: Stage, schedule: Schedule, is_final: bool = True) -> list[Stage]:
    """Return ``stage`` with SOR, and with a first sweep that balances the factors.

    ``stage.sweep`` must accept the keywords ``balance`` and ``relaxation``. If the stage
    ``is_final``, its last sweep is not over-relaxed, so that it ends with optimal rows.
    """
    stages = []
    if not schedule.initial_factors:
        if stage.n_sweeps < 2:
            return [stage]
        stages.append(Stage("start", partial(stage.sweep, balance=True), 1))
    sweep_count = stage.n_sweeps - len(stages)

    def build_relaxed_sweep(state: State, index: int) -> tuple[State, TaskNode]:
        if is_final and index == sweep_count - 1:
            return stage.sweep(state)
        if index == 0 and schedule.initial_factors:
            return stage.sweep(state, balance=True)
        return stage.sweep(state, relaxation=RELAXATIONS[min(index, len(RELAXATIONS) - 1)])

    tol = 0.0
    if schedule.stops_early and not schedule.initial_factors:
        tol = EARLY_STOPPING_TOL if is_final else INTERMEDIATE_STOPPING_TOL
    return [*stages, Stage(stage.name, build_relaxed_sweep, sweep_count, True, tol)]


def unfold_flat(
    executor: Executor,
    tensor: Tensor,
    blocks: UserBlocks,
    rank: int,
    objective: Objective,
    uses_distributed_cg: bool | None = None,
) -> Unfolding:
    """Return the user x item matrix of the entries of all contexts."""
    matrices = blocks.map_cells("matrix", unfold_user_by_item).cells
    return build_unfolding(
        executor, "matrix", matrices, tensor.shape[1], rank, objective, uses_distributed_cg
    )


def plan_matrix(
    executor: Executor,
    tensor: Tensor,
    blocks: UserBlocks,
    objective: Objective,
    rank: int,
    schedule: Schedule,
) -> TrainingPlan:
    """Return the training plan for a tensor without contexts, which is the same for all methods."""

    def gather_decomposition(pairs: list[FactorPair]) -> Decomposition:
        [(users, items)] = pairs
        return Decomposition(collect_user_factor(executor, users), gather_factor(executor, items))

    matrix = unfold_flat(executor, tensor, blocks, rank, objective)
    warm_start = schedule.initial_factors
    initial_factors = [(warm_start.users, warm_start.items)] if warm_start else []
    return plan_independent_factorizations(
        [matrix], schedule, gather_decomposition, initial_factors
    )
