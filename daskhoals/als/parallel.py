"""Parallel-HOALS (Algorithm 2 of the paper): independent ALS on each unfolding, then the core.

The factor of mode ``n`` comes from the factorization of the mode-``n`` unfolding. With all factors
fixed, the core is then the solution of one least-squares problem. For CP, the core is decomposed
further, and its factors are multiplied into those of the modes.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from itertools import permutations

import numpy as np

from daskhoals.als import matrix
from daskhoals.als.kernels import duplicate_rows
from daskhoals.als.kernels.conjugate_gradient import NULL_EIGENVALUE_RATIO, Shrinkage
from daskhoals.als.kernels.context_updates import ContextParameters
from daskhoals.als.kernels.core_contraction import from_core_slices
from daskhoals.als.kernels.factors import eigendecompose_gram, make_factor_block
from daskhoals.als.partitioning import UserBlocks
from daskhoals.als.regularization_schedule import Schedule
from daskhoals.als.scratch import collect_user_factor
from daskhoals.als.state_serialization import gather_factor
from daskhoals.als.tensor_updates import TensorUpdates
from daskhoals.als.training_loop import TrainingPlan
from daskhoals.als.unfolding import Unfolding, build_unfolding
from daskhoals.data import Tensor
from daskhoals.data.label_encoding import encode_combinations
from daskhoals.execution.executor import Executor
from daskhoals.execution.task_graph import create_task
from daskhoals.execution.worker_groups import ALL_WORKERS, WorkerGroup, use_worker_group
from daskhoals.kernels import unfoldings
from daskhoals.kernels.decomposition import Decomposition
from daskhoals.kernels.objective import Objective

# CG steps for the core. It is solved once and from zero, so it needs more than a sweep's two or
# three.
CORE_STEP_COUNT, SMALL_PROBLEM_CORE_STEP_COUNT = 10, 40
# Below this product of entries and rank, the cost of the additional steps is negligible.
SMALL_PROBLEM_WORK = 10**6
# The cost of sending a factor row to another worker and changing its basis there, as the number of
# entries that the row solver processes in that time. It is a rough estimate for loopback transfers.
ROW_TRANSFER_COST = 10

# Has the signature of ``cp.compression.decompose_core``, which the estimator supplies.
type CoreSolver = Callable[..., list[np.ndarray]]


def plan_parallel(
    executor: Executor,
    tensor: Tensor,
    raw_blocks: UserBlocks,
    objective: Objective,
    ranks: tuple[int, ...],
    schedule: Schedule,
    projection: bool,
    tucker: bool,
    decompose_core: CoreSolver,
) -> TrainingPlan:
    """Return the training plan of ``method="parallel"``."""
    blocks = raw_blocks.apply_weights(objective, tensor).persist_cells(executor)

    def solve_core_and_gather(pairs: list[matrix.FactorPair]) -> Decomposition:
        """Solve the core for the fitted factors, and transfer the model to the client."""
        # The user unfolding has its mode in the rows, and all others in the columns.
        (users, _), (_, items) = pairs[:2]
        contexts = tuple(gather_factor(executor, column_factor) for _, column_factor in pairs[2:])
        pairs.clear()
        # The product with the pseudoinverses is the least-squares core if missing entries are 0.
        if projection:
            updates = TensorUpdates(
                executor,
                tensor,
                raw_blocks.apply_weights(PROJECTION_OBJECTIVE, tensor),
                PROJECTION_OBJECTIVE,
                False,
            )
        else:
            updates = TensorUpdates(executor, tensor, blocks, objective, False)
        step_count = (
            SMALL_PROBLEM_CORE_STEP_COUNT
            if tensor.nnz * ranks[0] < SMALL_PROBLEM_WORK
            else CORE_STEP_COUNT
        )
        start = ContextParameters(
            np.zeros((ranks[0], math.prod(ranks[2:]), ranks[1]), np.float32), contexts
        )
        arguments = (
            users,
            updates.sum_user_grams(users),
            updates.broadcast_items(items),
            create_task("core", ContextParameters, *start),
        )
        # Missing ratings leave parts of the core undetermined, so a ridge must bound them.
        ridge = Shrinkage(
            0.0 if updates.objective.includes_missing_entries else objective.regularization
        )
        model, _ = updates.solve_parameters(
            None, *arguments, ridge, 2 if projection else step_count
        )
        core = from_core_slices(executor.compute(model).core, contexts)
        collect_users = collect_user_factor if tucker else gather_factor
        decomposition = Decomposition(
            collect_users(executor, users), gather_factor(executor, items), contexts, core
        )
        if tucker:
            return decomposition
        decomposition = convert_to_cp(decomposition, ranks[0], schedule.seed, decompose_core)
        return (
            decomposition
            if updates.objective.includes_missing_entries
            else refit_first_context_factor(updates, blocks.bounds, decomposition)
        )

    starts: list[matrix.InitialFactors] = []
    # The context factors of a CP model differ in rank from their unfoldings, and are not reused.
    if initial_factors := schedule.initial_factors:
        starts = [(initial_factors.users, None), (None, initial_factors.items)]
        starts += [(None, factor) for factor in initial_factors.contexts if tucker]
    groups = assign_worker_groups(tensor, ranks, executor.worker_count)
    matrices = [
        unfold_mode(executor, tensor, blocks, objective, mode, rank, group)
        for mode, (rank, group) in enumerate(zip(ranks, groups))
    ]
    return matrix.plan_independent_factorizations(matrices, schedule, solve_core_and_gather, starts)


# The objective of ``core="projection"``: raw values, with missing entries as zeros.
PROJECTION_OBJECTIVE = Objective("complete")


def assign_worker_groups(
    tensor: Tensor, ranks: tuple[int, ...], worker_count: int
) -> list[WorkerGroup]:
    """Return the workers of each mode's unfolding.

    The user and item unfoldings get half of the workers each, unless one half would wait longer for
    the other than sharing all workers would spend on transfers. The context unfoldings cost little.
    """
    row_counts = [
        # An upper bound on the rows of both factors: the mode's labels and the other mode's fibers.
        len(counts) + int(np.minimum(other_counts, len(tensor.combinations)).sum())
        for counts, other_counts in permutations([tensor.user_counts, tensor.item_counts])
    ]
    costs = [rank * (tensor.nnz + rows * rank / 16) for rank, rows in zip(ranks, row_counts)]
    transfer_cost = ROW_TRANSFER_COST * sum(rank * rows for rank, rows in zip(ranks, row_counts))
    groups = [ALL_WORKERS] * len(ranks)
    if worker_count % 2 == 0 and max(costs) <= sum(costs) / 2 + transfer_cost:
        groups[:2] = WorkerGroup(0, 2), WorkerGroup(1, 2)
    return groups


def unfold_mode(
    executor: Executor,
    tensor: Tensor,
    blocks: UserBlocks,
    objective: Objective,
    mode: int,
    rank: int,
    worker_group: WorkerGroup = ALL_WORKERS,
) -> Unfolding:
    """Return the unfolding of ``mode``, restricted to index combinations with an observed entry."""
    name, column_count, combinations = (
        f"{tensor.dims[mode]}-unfolding",
        tensor.shape[mode],
        tensor.combinations,
    )
    if mode == 0:
        keys = blocks.map_cells(
            name, unfoldings.find_distinct_columns, tensor.shape[1], len(combinations)
        ).cells
        union = create_task(name, _merge_unique_keys, keys)
        columns, column_count = executor.persist_and_compute(union, create_task(name, len, union))
        matrices = blocks.map_cells(name, unfoldings.unfold_user_mode, tensor.shape[1], columns)
    elif mode == 1:
        matrices = blocks.map_cells(name, unfoldings.unfold_fiber_by_item)
    else:
        other_level_codes, _ = encode_combinations(
            list(np.delete(combinations, mode - 2, axis=1).T), len(combinations)
        )
        matrices = blocks.map_cells(
            name,
            unfoldings.unfold_context_mode,
            combinations[:, mode - 2].copy(),
            other_level_codes,
        )
        if merged := _merge_duplicate_rows(executor, name, matrices, column_count, rank, objective):
            return merged
    with use_worker_group(worker_group):
        if worker_group != ALL_WORKERS:
            # The group must own its blocks, because Dask deletes replicas between sweeps.
            matrices = matrices.map_cells(f"{name}-move", copy.copy)
        return build_unfolding(executor, name, matrices.cells, column_count, rank, objective)


def _merge_duplicate_rows(
    executor: Executor,
    name: str,
    matrices: UserBlocks,
    column_count: int,
    rank: int,
    objective: Objective,
) -> Unfolding | None:
    """Return an equivalent unfolding of the distinct rows, or None if there are too many."""
    parts = matrices.map_cells(name, duplicate_rows.find_distinct_rows).cells
    rows = create_task(name, duplicate_rows.merge_distinct_rows, parts, partition_index=0)
    counts = create_task(
        name, duplicate_rows.count_source_entries, rows, column_count, partition_index=0
    )
    rows, source_counts = executor.persist_and_compute(rows, counts)
    if source_counts is None:
        return None
    merged = create_task(
        name, duplicate_rows.build_merged_matrix, rows, objective, partition_index=0
    )
    # Only distributed CG takes the columns' penalties from `column_nnz` rather than the matrix.
    unfolding = build_unfolding(
        executor,
        name,
        [merged],
        column_count,
        rank,
        duplicate_rows.get_merged_objective(objective),
        uses_distributed_cg=True,
    )
    row_count, column_nnz = source_counts
    return replace(unfolding, row_count=row_count, column_nnz=column_nnz)


def convert_to_cp(
    tucker: Decomposition, rank: int, seed: int, decompose_core: CoreSolver
) -> Decomposition:
    """Convert ``tucker`` to a CP model by decomposing its core.

    The factors of the unfoldings have unrelated rotations, which this aligns. The core is first
    transformed to orthonormal factors, so that its approximation error equals that of the tensor.
    """
    core, factors, inverses = tucker.core, (tucker.users, tucker.items, *tucker.contexts), []
    assert core is not None
    for factor in factors:
        eigenvalues, basis = eigendecompose_gram((factor.T @ factor).astype(float))
        roots = np.sqrt(eigenvalues.astype(float)) * (
            eigenvalues > NULL_EIGENVALUE_RATIO * eigenvalues.max()
        )
        core = np.tensordot(core, basis * roots, (0, 0))
        inverses.append(basis * np.divide(1, roots, out=np.zeros_like(roots), where=roots > 0))
    core_factors = decompose_core(core, rank, n_iter=max(10, 2000 // rank), seed=seed, penalty=1e-5)
    users, items, *contexts = (
        f @ (i @ s).astype(np.float32) for f, i, s in zip(factors, inverses, core_factors)
    )
    return Decomposition(users, items, tuple(contexts))


def refit_first_context_factor(
    updates: TensorUpdates, user_bounds: np.ndarray, cp: Decomposition
) -> Decomposition:
    """Fit the first context factor to the observed ratings.

    ``convert_to_cp`` weights missing and observed entries equally, so its error on the few observed
    ones can be large.
    """
    users = matrix.split_factor("core", cp.users, user_bounds)
    items = updates.broadcast_items([create_task("core", make_factor_block, cp.items)])
    start = create_task(
        "core", ContextParameters, None, (np.zeros_like(cp.contexts[0]), *cp.contexts[1:])
    )
    arguments = users, updates.sum_user_grams(users), items, start, Shrinkage()
    model, _ = updates.solve_parameters(0, *arguments, CORE_STEP_COUNT)
    return cp._replace(contexts=updates.executor.compute(model).contexts)


def _merge_unique_keys(keys: list[np.ndarray]) -> np.ndarray:
    merged = np.sort(np.concatenate(keys), kind="stable")
    return merged[np.r_[True, merged[1:] != merged[:-1]]]
