"""A matrix made of the user blocks, laid out so that both of its factors can be solved.

Each row belongs to one block: it is a user, or a user in a context. The columns, such as items or
levels, are shared by all blocks. The row factor is always solved locally, against a broadcast
column factor. The column factor is solved in the same way on the transposed matrix, unless the row
factor is too large to broadcast, in which case it is solved by distributed conjugate gradients
(CG).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from daskhoals.als.distributed_cg import broadcast_factor, solve_distributed_cg
from daskhoals.als.kernels.conjugate_gradient import (
    CGState,
    NormalEquations,
    Shrinkage,
    build_normal_equations,
    relax_solution,
)
from daskhoals.als.kernels.factors import (
    FactorBlock,
    FixedFactor,
    compute_block_partial_sum,
    get_gram_and_penalty,
    make_factor_block,
    solve_block,
)
from daskhoals.als.partitioning import estimate_row_costs
from daskhoals.execution.executor import Executor
from daskhoals.execution.task_graph import (
    Handle,
    PerPartition,
    TaskNode,
    create_task,
    map_partitions,
)
from daskhoals.execution.worker_groups import ALL_WORKERS, WorkerGroup, get_worker_group
from daskhoals.kernels.csr import (
    CsrMatrix,
    build_indptr,
    compute_divisions,
    join_columns,
    slice_rows,
    transpose_matrix,
)
from daskhoals.kernels.objective import Objective
from daskhoals.kernels.simd import allocate_aligned

# The size limit of a row factor that is broadcast (512 MiB), because every worker stores a copy.
MAX_BROADCAST_BYTES = 2**29
# A matrix with so few columns and so many rows uses distributed CG, because its columns cannot be
# divided evenly among tasks.
MAX_NARROW_COLUMN_COUNT, MIN_TALL_ROW_COUNT = 16, 100_000


@dataclass
class Unfolding:
    """A partitioned sparse matrix and its transpose.

    ``column_blocks`` holds the transpose of each row block if ``uses_distributed_cg``, and
    otherwise ranges of whole columns. The bounds delimit the blocks of the two factors, and
    ``column_nnz`` counts the observed entries of each column. It and ``row_count`` include rows
    that were merged with identical ones. Each solve moves a factor by
    ``relaxation`` times its update. The blocks are stored on the workers of ``worker_group``.
    """

    executor: Executor
    name: str
    objective: Objective
    rank: int
    row_blocks: list[Handle]
    column_blocks: list[Handle]
    row_bounds: np.ndarray
    column_bounds: np.ndarray
    column_nnz: np.ndarray
    uses_distributed_cg: bool
    row_count: int
    relaxation: float = 1.0
    worker_group: WorkerGroup = ALL_WORKERS

    def solve_row_factor(self, column_factor: list[Handle], starts: list[Handle]) -> list[TaskNode]:
        """Return the blocks of the row factor, solved from ``starts``."""
        fixed = PerPartition(self._broadcast_factor(column_factor, len(self.row_blocks)))
        # Rotate the rows back once. Distributed CG would otherwise rotate the whole column factor
        # for each block and each product.
        solve = (
            _solve_in_model_basis
            if self.uses_distributed_cg and len(self.column_nnz) > MAX_NARROW_COLUMN_COUNT
            else solve_block
        )
        return map_partitions(
            f"{self.name}-solve",
            solve,
            self.row_blocks,
            fixed,
            PerPartition(starts),
            self.objective,
            self.objective.cg_step_count,
            self.relaxation,
        )

    def solve_column_factor(
        self, row_factor: list[Handle], starts: list[Handle]
    ) -> tuple[list[TaskNode], TaskNode]:
        """Return the blocks of the column factor and the loss, with both factors' penalties."""
        if self.uses_distributed_cg:
            grams_and_penalties = map_partitions(
                f"{self.name}-gram", get_gram_and_penalty, row_factor
            )
            return self.solve_distributed_cg(
                grams_and_penalties,
                starts,
                compute_block_partial_sum,
                PerPartition(row_factor),
                self.objective,
            )
        fixed = self._broadcast_factor(row_factor, len(self.column_blocks))
        arguments = PerPartition(fixed), PerPartition(starts), self.objective
        options = self.objective.cg_step_count, self.relaxation
        blocks = map_partitions(
            f"{self.name}-solve", solve_block, self.column_blocks, *arguments, *options
        )
        return blocks, create_task(
            f"{self.name}-loss", _sum_broadcast_losses, blocks, fixed[0], partition_index=0
        )

    def solve_distributed_cg(
        self,
        grams_and_penalties: list[TaskNode],
        starts: list[Handle],
        compute_partial_sum: Callable[..., object],
        *args: object,
    ) -> tuple[list[TaskNode], TaskNode]:
        """Do the work of ``solve_column_factor`` without transferring the row factor."""
        name, row_totals = (
            f"{self.name}-step",
            self.executor.tree_sum(f"{self.name}-sum", grams_and_penalties),
        )
        arguments = self.column_nnz, self.row_count, self.objective
        system = create_task(name, _build_column_system, row_totals, *arguments, partition_index=0)
        start = create_task(name, FactorBlock.change_basis, starts[0], partition_index=0)
        is_small, step_count = (
            len(self.column_nnz) <= MAX_NARROW_COLUMN_COUNT,
            self.objective.cg_step_count,
        )
        cg_state = solve_distributed_cg(
            self.executor,
            self.name,
            system,
            start,
            compute_partial_sum,
            self.column_blocks,
            *args,
            step_count=step_count,
            is_small=is_small,
        )
        block = create_task(
            name, _wrap_solution, system, cg_state, start, self.relaxation, partition_index=0
        )
        return [block], create_task(
            f"{self.name}-loss", _get_distributed_loss, block, row_totals, partition_index=0
        )

    def _broadcast_factor(self, blocks: list[Handle], partition_count: int) -> list[TaskNode]:
        """Allow float16 only for preferences, whose errors are far above its rounding error."""
        allows_float16 = self.objective.has_preferences
        return broadcast_factor(self.executor, self.name, blocks, partition_count, allows_float16)


def build_unfolding(
    executor: Executor,
    name: str,
    matrices: Sequence[Handle],
    column_count: int,
    rank: int,
    objective: Objective,
    uses_distributed_cg: bool | None = None,
) -> Unfolding:
    """Persist one ``CsrMatrix`` per user block, together with the transposed layout.

    By default, ``uses_distributed_cg`` is chosen from the shape and the rank, never from the
    cluster.
    """
    sizes = map_partitions(f"{name}-count", _count_rows, matrices)
    counts = executor.tree_sum(
        f"{name}-count", map_partitions(f"{name}-count", _count_columns, matrices, column_count)
    )
    row_blocks, (sizes, column_nnz) = executor.persist_and_compute(list(matrices), [sizes, counts])
    row_bounds = build_indptr(sizes)
    row_count = int(row_bounds[-1])
    if uses_distributed_cg is None:
        is_large = 4 * row_count * rank > MAX_BROADCAST_BYTES and row_count > 4 * column_count
        uses_distributed_cg = is_large or (
            column_count <= MAX_NARROW_COLUMN_COUNT and row_count > MIN_TALL_ROW_COUNT
        )
    row_offsets = PerPartition(
        [0] * len(row_blocks) if uses_distributed_cg else row_bounds.tolist()
    )
    column_blocks = map_partitions(
        f"{name}-transpose", transpose_matrix, row_blocks, column_count, row_offsets
    )
    column_bounds = np.array([0, column_count])
    if not uses_distributed_cg:
        column_bounds = compute_divisions(
            estimate_row_costs(column_nnz, rank), min(len(row_blocks), 2 * executor.thread_count)
        )
        column_blocks = [
            create_task(
                f"{name}-shuffle",
                join_columns,
                map_partitions(f"{name}-slice", slice_rows, column_blocks, *column_range),
                partition_index=partition_index,
            )
            for partition_index, column_range in enumerate(pairwise(column_bounds))
        ]
    layout = (
        row_blocks,
        executor.persist(column_blocks),
        row_bounds,
        column_bounds,
        column_nnz,
        uses_distributed_cg,
        row_count,
    )
    return Unfolding(executor, name, objective, rank, *layout, worker_group=get_worker_group())


def estimate_excess_weight(objective: Objective) -> float:
    """Return about how much more weight an observed entry has than a missing one."""
    return 1 + objective.alpha - objective.baseline_weight


def _solve_in_model_basis(
    cells: CsrMatrix,
    fixed: FixedFactor,
    start: FactorBlock | None,
    objective: Objective,
    step_count: int,
    relaxation: float,
) -> FactorBlock:
    """Run ``solve_block``, and rotate the rows back to the model's basis."""
    block = solve_block(cells, fixed, start, objective, step_count, relaxation)
    return block._replace(
        rows=block.change_basis(out=allocate_aligned(*block.rows.shape)), basis=None
    )


def _count_rows(matrix: CsrMatrix) -> int:
    return matrix.n_rows


def _count_columns(matrix: CsrMatrix, n_columns: int) -> np.ndarray:
    return np.bincount(matrix.indices, minlength=n_columns)


def _build_column_system(
    row_totals: tuple[np.ndarray, float], counts: np.ndarray, row_count: int, objective: Objective
) -> NormalEquations:
    """Return the column factor's normal equations from the row factor's Gram matrix."""
    scale = (
        objective.includes_missing_entries
        + estimate_excess_weight(objective) * counts[:, None] / row_count
    )
    shrinkage = Shrinkage(objective.compute_penalties(counts)[:, None])
    gram, _ = row_totals
    return build_normal_equations([gram], scale, objective.includes_missing_entries, shrinkage)


def _wrap_solution(
    system: NormalEquations, cg_state: CGState, start: np.ndarray, relaxation: float
) -> FactorBlock:
    solution, loss, penalty = relax_solution(system, cg_state, start, relaxation)
    return make_factor_block(solution, None, loss, penalty)


def _sum_broadcast_losses(column_factor: list[FactorBlock], row_factor: FixedFactor) -> float:
    """Return the loss after a broadcast solve, including the penalty of the row factor."""
    return sum(block.loss for block in column_factor) + row_factor.penalty


def _get_distributed_loss(block: FactorBlock, row_totals: tuple[np.ndarray, float]) -> float:
    _, row_penalty = row_totals
    return block.loss + row_penalty
