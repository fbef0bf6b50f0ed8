"""MI-ALS: independent ALS on the user x item matrix of each context combination."""

import math
from itertools import pairwise

import numpy as np

from daskhoals.als import matrix
from daskhoals.als.kernels import slice_batches
from daskhoals.als.partitioning import MIN_WORK_PER_THREAD, UserBlocks, partition_user_blocks
from daskhoals.als.planning import HoalsConfig, make_schedule, resolve_objective
from daskhoals.als.regularization_schedule import Schedule
from daskhoals.als.state_serialization import State, gather_factor
from daskhoals.als.training_loop import TrainingPlan
from daskhoals.als.unfolding import build_unfolding
from daskhoals.data import Tensor
from daskhoals.data.slice_stacking import stack_slices
from daskhoals.execution.executor import Executor
from daskhoals.execution.task_graph import (
    Handle,
    PerPartition,
    TaskNode,
    create_task,
    get_item,
    map_partitions,
)
from daskhoals.kernels.csr import build_indptr, compute_divisions
from daskhoals.kernels.decomposition import Decomposition
from daskhoals.kernels.objective import Objective
from daskhoals.kernels.unfoldings import extract_slice

# With fewer slices, each is fitted by its own tasks, whose overhead is then negligible.
MIN_BATCHED_SLICE_COUNT = 8
# Up to this product of a mean slice's entries and the squared rank, that overhead exceeds what
# BLAS saves over the loops of a batch.
MAX_BATCHED_SLICE_WORK = 2e7
# The product of entries and rank per batch. It limits each factor of a batch to 64 MiB.
MAX_BATCH_WORK = 2**24


def plan_slices(
    executor: Executor, tensor: Tensor, config: HoalsConfig
) -> tuple[TrainingPlan, Objective]:
    """Return the training plan of ``SliceALS`` and the objective that it minimizes."""
    rank = config.ranks[0]
    slice_work = rank * (tensor.nnz / len(tensor.combinations) + sum(tensor.shape[:2]))
    # On small slices, threads would only contend for the GIL, so use a single block.
    if slice_work < MIN_WORK_PER_THREAD and not executor.is_distributed:
        raw_blocks = UserBlocks([tensor.gather_cells()], np.array([0, tensor.shape[0]]))
    else:
        raw_blocks = partition_user_blocks(executor, tensor, rank)
    objective = resolve_objective(executor, tensor, raw_blocks, config)
    blocks = raw_blocks.apply_weights(objective, tensor).persist_cells(executor)
    slice_count = len(tensor.combinations)
    if (
        slice_count >= MIN_BATCHED_SLICE_COUNT
        and tensor.nnz / slice_count * rank**2 <= MAX_BATCHED_SLICE_WORK
        and tensor.combination_counts.max() * rank <= MAX_BATCH_WORK
    ):
        schedule = make_schedule(tensor, config)
        return _plan_batches(executor, tensor, blocks, objective, rank, schedule), objective
    slices = [
        blocks.map_cells("slice", extract_slice, combination).cells
        for combination in range(slice_count)
    ]
    matrices = [
        build_unfolding(executor, "slice", cells, tensor.shape[1], rank, objective)
        for cells in slices
    ]

    def gather_decomposition(pairs: list[matrix.FactorPair]) -> Decomposition:
        return stack_slices(
            tensor,
            [
                (gather_factor(executor, users), gather_factor(executor, items))
                for users, items in pairs
            ],
        )

    return matrix.plan_independent_factorizations(
        matrices, make_schedule(tensor, config), gather_decomposition
    ), objective


def _plan_batches(
    executor: Executor,
    tensor: Tensor,
    blocks: UserBlocks,
    objective: Objective,
    rank: int,
    schedule: Schedule,
) -> TrainingPlan:
    """Return a plan in which one task sweeps over a whole range of slices."""
    work = tensor.nnz * rank
    batch_count = max(
        math.ceil(work / MAX_BATCH_WORK),
        min(executor.thread_count, int(work / MIN_WORK_PER_THREAD)),
    )
    batches: list[Handle] = [
        create_task(
            "slice-batch",
            slice_batches.build_slice_batch,
            blocks.map_cells("slice", slice_batches.select_slices, start, stop).cells,
            start,
            stop,
            tensor.shape[1],
            partition_index=index,
        )
        for index, (start, stop) in enumerate(
            pairwise(compute_divisions(tensor.combination_counts, batch_count).tolist())
        )
    ]
    batches, labels = executor.persist_and_compute(
        batches, map_partitions("slice-batch", slice_batches.get_row_labels, batches)
    )
    labels_by_side = dict(zip(("users", "items"), zip(*labels)))

    def build_sweep(
        objective: Objective, state: State, balance: bool = False, relaxation: float = 1.0
    ) -> tuple[State, TaskNode]:
        factors = PerPartition(state["users"]), PerPartition(state["items"])
        results = map_partitions(
            "slice-solve",
            slice_batches.sweep_batch,
            batches,
            *factors,
            objective,
            balance,
            relaxation,
        )
        users, items, losses = (
            [get_item(result, field) for result in results] for field in range(3)
        )
        return {"users": users, "items": items}, executor.tree_sum("loss", losses)

    def gather_decomposition(state: State) -> Decomposition:
        factors = []
        for size, (side, parts) in zip(tensor.shape, labels_by_side.items()):
            codes, slices = map(np.concatenate, zip(*parts))
            factor = np.zeros((len(tensor.combinations), size, rank), np.float32)
            factor[slices, codes] = gather_factor(executor, state[side])
            factors.append(factor)
        return stack_slices(tensor, list(zip(*factors)))

    start: State = {
        "users": [None] * len(batches),
        "items": map_partitions(
            "slice-start", slice_batches.initialize_items, batches, rank, schedule.seed
        ),
    }
    bounds = {
        side: build_indptr([len(codes) for codes, _ in parts])
        for side, parts in labels_by_side.items()
    }
    stages = schedule.build_stages("matrices", build_sweep, objective)
    if objective.includes_missing_entries:
        stages = matrix.accelerate_stage(stages[0], schedule)
    return TrainingPlan(start, bounds, stages, gather_decomposition)
