"""Task builders for the updates of tensor ALS: the core, a context factor, the users, the items.

``kernels.context_updates`` states the model and has the computation of each task.
"""

import math
import operator
from dataclasses import replace

import numpy as np

from daskhoals.als.distributed_cg import broadcast_factor, compute_per_worker, solve_distributed_cg
from daskhoals.als.kernels import context_updates
from daskhoals.als.kernels.conjugate_gradient import (
    CGState,
    NormalEquations,
    ScalarOrArray,
    Shrinkage,
    build_normal_equations,
)
from daskhoals.als.kernels.context_updates import (
    ContextParameters,
    ContextProblem,
    count_by_level,
    make_context_problem,
)
from daskhoals.als.kernels.factors import FixedFactor, get_gram_and_penalty
from daskhoals.als.partitioning import UserBlocks
from daskhoals.als.unfolding import Unfolding, build_unfolding, estimate_excess_weight
from daskhoals.data import Tensor
from daskhoals.execution.executor import Executor
from daskhoals.execution.task_graph import (
    Handle,
    PerPartition,
    TaskNode,
    create_task,
    map_partitions,
)
from daskhoals.kernels.objective import Objective
from daskhoals.kernels.unfoldings import make_fibers


class TensorUpdates:
    """Builds the tasks of each update, from ``blocks`` that already have their training weights.

    The constructor groups each block's entries into fibers and persists them.
    """

    def __init__(
        self,
        executor: Executor,
        tensor: Tensor,
        blocks: UserBlocks,
        objective: Objective,
        builds_design: bool = True,
    ) -> None:
        self.executor, self.tensor, self.objective = executor, tensor, objective
        self.level_counts = count_by_level(
            tensor.combinations, tensor.combination_counts, tensor.shape[2:]
        )
        problem = make_context_problem(objective, tensor.combinations, self.level_counts)
        sizes = tensor.shape[1], len(tensor.combinations), builds_design
        fibers = blocks.map_cells("fibers", make_fibers, *sizes).cells
        self.fibers, self.problem = executor.persist(
            [fibers, create_task("fibers", _return_value, problem)]
        )
        self.level_weights = problem.level_weights

    def unfold_items(self, rank: int) -> Unfolding:
        """Return the fiber x item matrix, whose column factor is the item factor."""
        name = self.tensor.dims[1]
        matrices = map_partitions(name, operator.attrgetter("cells"), self.fibers)
        unfolding = build_unfolding(
            self.executor, name, matrices, self.tensor.shape[1], rank, self.objective
        )
        # Users are solved from the fibers. If the row blocks were kept too, Dask would count their
        # memory twice and spill it.
        return replace(unfolding, row_blocks=[None] * len(matrices))

    def broadcast_items(self, items: list[Handle]) -> list[TaskNode]:
        """Return the whole item factor for each user block."""
        return broadcast_factor(self.executor, self.tensor.dims[1], items, len(self.fibers))

    def sum_user_grams(self, users: list[Handle]) -> Handle:
        """Return the Gram matrix and the penalty of the whole user factor."""
        name = f"{self.tensor.dims[0]}-gram"
        return self.executor.tree_sum(name, map_partitions(name, get_gram_and_penalty, users))

    def solve_parameters(
        self,
        mode: int | None,
        users: list[Handle],
        user_gram: Handle,
        items: list[TaskNode],
        model: Handle,
        shrinkage: Shrinkage | TaskNode,
        step_count: int = 0,
    ) -> tuple[TaskNode, TaskNode]:
        """Update context factor ``mode``, or the core if it is None, by distributed CG.

        Return the new ``ContextParameters`` and the final ``CGState``.
        """
        name = "core" if mode is None else self.tensor.dims[mode + 2]
        system_arguments = (
            user_gram,
            items[0],
            model,
            mode,
            self._estimate_system_scale(mode),
            shrinkage,
            self.problem,
        )
        system = create_task(
            f"{name}-step", _build_parameter_system, *system_arguments, partition_index=0
        )
        start = create_task(f"{name}-step", _get_parameter, model, mode, partition_index=0)
        partial_sum_arguments = (
            context_updates.compute_parameter_partial_sum,
            self.fibers,
            mode,
            PerPartition(users),
            PerPartition(items),
            model,
        )
        step_count = step_count or self.objective.cg_step_count
        cg_state = solve_distributed_cg(
            self.executor,
            name,
            system,
            start,
            *partial_sum_arguments,
            self.problem,
            step_count=step_count,
            is_small=True,
        )
        solved = create_task(
            f"{name}-step", _store_solution, model, mode, cg_state, partition_index=0
        )
        return solved, cg_state

    def solve_users(
        self, items: list[TaskNode], model: Handle, starts: list[Handle]
    ) -> list[TaskNode]:
        """Return the updated user blocks."""
        name = self.tensor.dims[0]
        caches = compute_per_worker(
            f"{name}-solve-cache", context_updates.make_user_solve_cache, items, model, self.problem
        )
        arguments = PerPartition(items), caches, PerPartition(starts), self.objective
        return map_partitions(f"{name}-solve", context_updates.solve_users, self.fibers, *arguments)

    def solve_items(
        self, unfolding: Unfolding, users: list[Handle], model: Handle, starts: list[Handle]
    ) -> tuple[list[TaskNode], TaskNode]:
        """Return the updated item blocks and the loss, including the user and item penalties."""
        name, arguments = f"{unfolding.name}-fiber-rows", (PerPartition(users), model, self.problem)
        if unfolding.uses_distributed_cg:
            grams = map_partitions(
                name, context_updates.compute_fiber_gram_and_penalty, self.fibers, *arguments
            )
            compute_partial_sum = context_updates.compute_item_partial_sum
            return unfolding.solve_distributed_cg(
                grams, starts, compute_partial_sum, PerPartition(self.fibers), *arguments
            )
        return unfolding.solve_column_factor(
            map_partitions(name, context_updates.compute_fiber_factor, self.fibers, *arguments),
            starts,
        )

    def _estimate_system_scale(self, mode: int | None) -> ScalarOrArray:
        """Return the approximate ratio of the system matrix to the product of the Gram matrices."""
        totals = [weights.sum() for weights in self.level_weights]
        total_weight = math.prod(self.tensor.shape[:2]) * math.prod(totals)
        observed_weight = estimate_excess_weight(self.objective) / total_weight
        if mode is None:
            return self.objective.includes_missing_entries + observed_weight * self.tensor.nnz
        missing_weight = self.objective.includes_missing_entries * self.level_weights[mode]
        return (missing_weight + observed_weight * totals[mode] * self.level_counts[mode])[:, None]


def _return_value[Value](value: Value) -> Value:
    """Return ``value``, so that a task places it on a worker."""
    return value


def _get_parameter(model: ContextParameters, mode: int | None) -> np.ndarray | None:
    return model.core if mode is None else model.contexts[mode]


def _store_solution(
    model: ContextParameters, mode: int | None, cg_state: CGState
) -> ContextParameters:
    return model.replace_factor(mode, cg_state.solution)


def _build_parameter_system(
    user_gram_and_penalty: tuple[np.ndarray, float],
    items: FixedFactor,
    model: ContextParameters,
    mode: int | None,
    scale: ScalarOrArray,
    shrinkage: Shrinkage,
    problem: ContextProblem,
) -> NormalEquations:
    """Return the normal equations of context factor ``mode``, or of the core if it is None."""
    user_gram, _ = user_gram_and_penalty
    if mode is None:
        grams = [user_gram, model.compute_moments(problem), items.gram]
    else:
        grams = [context_updates.compute_level_gram(user_gram, items.gram, model, mode, problem)]
    return build_normal_equations(grams, scale, bool(problem.objective.baseline_weight), shrinkage)
