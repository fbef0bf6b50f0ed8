"""The two communication patterns of a factor update.

``broadcast_factor`` copies the fixed factor to every worker, which then solves whole rows locally.
``solve_distributed_cg`` leaves the fixed factor partitioned, and sums the blocks' partial products
in each iteration of conjugate gradients (CG).
"""

from collections.abc import Callable, Sequence

from daskhoals.als.kernels.conjugate_gradient import (
    CGState,
    initialize_cg,
    run_cg_iteration,
    run_last_cg_iteration,
)
from daskhoals.als.kernels.factors import diagonalize_factor
from daskhoals.als.kernels.row_matvec import CURVATURE, PRODUCT, RESIDUAL
from daskhoals.execution.executor import Executor
from daskhoals.execution.task_graph import (
    Handle,
    PerPartition,
    TaskNode,
    create_task,
    get_field,
    map_partitions,
)


def broadcast_factor(
    executor: Executor,
    name: str,
    blocks: Sequence[Handle],
    partition_count: int,
    allows_float16: bool = False,
) -> list[TaskNode]:
    """Return the whole ``FixedFactor`` for each partition. Each worker receives it once."""
    worker_count = executor.worker_count
    copies = [
        create_task(
            f"{name}-gather",
            diagonalize_factor,
            list(blocks),
            executor.threads_per_worker,
            allows_float16,
            partition_index=partition_index,
        )
        for partition_index in range(min(worker_count, partition_count))
    ]
    return [copies[partition_index % worker_count] for partition_index in range(partition_count)]


def compute_per_worker(
    name: str, function: Callable[..., object], fixed: list[TaskNode], *args: object
) -> PerPartition:
    """Return ``function(fixed, *args)`` for each partition, computed once per worker."""
    results = {
        node: create_task(name, function, node, *args, partition_index=node.partition_index)
        for node in set(fixed)
    }
    return PerPartition([results[node] for node in fixed])


def solve_distributed_cg(
    executor: Executor,
    name: str,
    system: TaskNode,
    start: Handle,
    compute_partial_sum: Callable[..., object],
    blocks: Sequence[Handle],
    *args: object,
    step_count: int,
    is_small: bool = False,
) -> TaskNode:
    """Build ``step_count`` CG iterations from ``start``, and return the final ``CGState``.

    Each product is the sum of ``compute_partial_sum(block, value, operation, *args)`` over
    ``blocks``, so only the unknown and the partial sums are transferred. If ``is_small``, the whole
    state is sent in place of its direction, which saves one task per iteration.
    """

    def sum_over_blocks(value: Handle, operation: int) -> Handle:
        partial_sums = map_partitions(
            f"{name}-partial-sum",
            _call_with_direction,
            blocks,
            compute_partial_sum,
            value,
            operation,
            *args,
        )
        return executor.tree_sum(f"{name}-sum", partial_sums)

    state = create_task(
        f"{name}-step",
        initialize_cg,
        system,
        start,
        sum_over_blocks(start, RESIDUAL),
        partition_index=0,
    )
    iterations = [(run_cg_iteration, PRODUCT)] * (step_count - 1)
    for run_iteration, operation in [*iterations, (run_last_cg_iteration, CURVATURE)]:
        direction = state if is_small else get_field(state, "direction")
        state = create_task(
            f"{name}-step",
            run_iteration,
            system,
            state,
            sum_over_blocks(direction, operation),
            partition_index=0,
        )
    return state


def _call_with_direction(
    block: object, compute_partial_sum: Callable[..., object], value: object, *args: object
) -> object:
    """Call ``compute_partial_sum`` on ``value``, or on its direction if it is a ``CGState``."""
    return compute_partial_sum(
        block, value.direction if isinstance(value, CGState) else value, *args
    )
