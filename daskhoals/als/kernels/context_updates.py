"""The computations of one user block in a fit with contexts.

The score of user ``u`` and item ``i`` in context combination ``c`` is::

    users[u] @ M(c) @ items[i]

It is linear in each of the user factor, the item factor, the core and every context factor, so each
update is a least-squares problem. Users are solved within their block (``solve_users``). Items are
solved against the fiber rows ``users[u] @ M(c)`` (``compute_fiber_factor``). For the core and the
context factors, the block supplies partial sums (``compute_parameter_partial_sum``).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from daskhoals.als.kernels.core_contraction import (
    ContextOperator,
    apply_context_adjoint,
    apply_context_matrices,
    apply_core_adjoint,
    apply_row_adjoint,
    build_context_operator,
    compute_context_moments,
)
from daskhoals.als.kernels.factors import (
    FactorBlock,
    FixedFactor,
    eigendecompose_gram,
    get_gram_and_penalty,
    make_factor_block,
)
from daskhoals.als.kernels.row_matvec import CURVATURE, RESIDUAL
from daskhoals.als.kernels.row_solver import compute_row_partial_sums, solve_rows
from daskhoals.kernels.csr import CsrMatrix
from daskhoals.kernels.decomposition import combine_context_rows
from daskhoals.kernels.objective import Objective
from daskhoals.kernels.unfoldings import Fibers


class ContextProblem(NamedTuple):
    """The values that are constant during a fit.

    ``level_weights`` holds, per context mode, the weight of each level's missing entries. It is
    exact only if all weights are 1. Otherwise it is an average over users that preconditions the
    solvers.
    """

    objective: Objective
    combinations: np.ndarray
    level_weights: tuple[np.ndarray, ...]


def count_by_level(
    combinations: np.ndarray, counts: np.ndarray, sizes: Sequence[int]
) -> list[np.ndarray]:
    """Sum the ``counts`` of the combinations by level, for each context mode."""
    return [np.bincount(levels, counts, size) for levels, size in zip(combinations.T, sizes)]


def make_context_problem(
    objective: Objective, combinations: np.ndarray, counts: Sequence[np.ndarray]
) -> ContextProblem:
    """Derive the level weights from ``counts``, the observed entries per level of each mode."""
    weights = [np.ones(len(count)) if objective.baseline_weight else count for count in counts]
    if objective.level_weights:
        weights = [
            count * level_weights for count, level_weights in zip(counts, objective.level_weights)
        ]
    return ContextProblem(
        objective,
        combinations,
        tuple(weight if objective.baseline_weight else weight / weight.sum() for weight in weights),
    )


class ContextParameters(NamedTuple):
    """The core, in the layout of ``ContextOperator`` or None for CP, and the context factors."""

    core: np.ndarray | None
    contexts: tuple[np.ndarray, ...]

    def build_operator(self, problem: ContextProblem) -> ContextOperator:
        """Return the matrices ``M(c)`` of the combinations that occur."""
        return build_context_operator(self.core, self.contexts, problem.combinations)

    def compute_moments(self, problem: ContextProblem) -> np.ndarray:
        """Return the weighted Gram matrix of the context vectors."""
        return compute_context_moments(self.contexts, problem.level_weights, self.core is not None)

    def replace_factor(self, mode: int | None, value: np.ndarray) -> ContextParameters:
        """Return a copy with ``value`` as context factor ``mode``, or as the core if it is None."""
        if mode is None:
            return ContextParameters(value, self.contexts)
        return ContextParameters(
            self.core, (*self.contexts[:mode], value, *self.contexts[mode + 1 :])
        )


class UserSolveCache(NamedTuple):
    """The item side of the user update, in the eigenbasis of its Gram matrix over all contexts.

    ``design_operator`` maps item rows to rows of the design matrix. ``gram_root`` maps a user row
    to fiber rows whose squared norms are the sums of the fibers' squared scores.
    """

    basis: np.ndarray
    eigenvalues: np.ndarray
    design_operator: ContextOperator
    gram_root: ContextOperator


def make_user_solve_cache(
    items: FixedFactor, model: ContextParameters, problem: ContextProblem
) -> UserSolveCache:
    """Compute the part of the user update that is the same for all blocks."""
    operator = model.build_operator(problem)
    transposed_operator = operator.transpose_matrices()
    eigenvalues, basis = eigendecompose_gram(
        transposed_operator.transform_gram(items.gram, model.compute_moments(problem))
    )
    gram_root = operator.change_basis(basis.T, items.basis * np.sqrt(items.eigenvalues))
    return UserSolveCache(
        basis, eigenvalues, transposed_operator.change_basis(items.basis.T, basis), gram_root
    )


def solve_users(
    fibers: Fibers,
    items: FixedFactor,
    cache: UserSolveCache,
    start: FactorBlock | None,
    objective: Objective,
    step_count: int = 0,
) -> FactorBlock:
    """Solve the block's user rows from ``start`` or from zero, with everything else fixed."""
    basis, eigenvalues = cache.basis, cache.eigenvalues
    design = apply_context_matrices(
        items.matrix[fibers.items, : len(items.basis)], fibers.columns, cache.design_operator
    )
    shape = fibers.user_unfolding.n_rows, len(basis)
    rows = np.zeros(shape, np.float32) if start is None else start.change_basis(basis)
    if objective.kind != "shares":
        solve_rows(fibers.user_unfolding, design, eigenvalues, rows, objective, step_count)
    else:
        # Each user has a different Gram matrix. Compute a step from the exact gradient and the
        # average Gram matrix, then scale it by a line search with the user's exact curvature.
        fiber_rows = apply_context_matrices(rows, fibers.fiber_index, cache.gram_root)
        fiber_rows *= fibers.context_weights
        rhs_offset = eigenvalues * rows - apply_row_adjoint(
            fiber_rows, fibers.fiber_index, cache.gram_root
        )
        solved = solve_rows(
            fibers.user_unfolding,
            design,
            eigenvalues,
            rows.copy(),
            objective,
            step_count,
            rhs_offset,
        )
        step = np.subtract(solved.rows, rows, out=solved.rows)
        fiber_rows = apply_context_matrices(step, fibers.fiber_index, cache.gram_root)
        user_indices = fibers.fiber_index.get_row_indices()
        exact_curvature = np.bincount(
            user_indices,
            _compute_squared_norms(fiber_rows) * fibers.context_weights[:, 0],
            len(rows),
        )
        average_curvature = np.einsum("ij,ij,j->i", step, step, eigenvalues)
        curvature = np.maximum(
            solved.loss_reductions + exact_curvature - average_curvature,
            0.5 * solved.loss_reductions + 1e-30,
        )
        step *= (solved.loss_reductions / curvature).astype(np.float32)[:, None]
        rows += step
    penalties = objective.compute_penalties(np.diff(fibers.user_unfolding.indptr))
    return make_factor_block(
        rows @ basis.T, penalty=float(penalties.astype(float) @ _compute_squared_norms(rows))
    )


def compute_fiber_factor(
    fibers: Fibers, users: FactorBlock, model: ContextParameters, problem: ContextProblem
) -> FactorBlock:
    """Return the fiber rows, which are the fixed factor of the item update."""
    operator = model.build_operator(problem)
    fiber_rows = apply_context_matrices(users.change_basis(), fibers.fiber_index, operator)
    if problem.objective.kind == "shares":
        gram = make_factor_block(fiber_rows * np.sqrt(fibers.context_weights)).gram
    else:
        gram = operator.transform_gram(users.gram, model.compute_moments(problem))
    return FactorBlock(fiber_rows, gram, penalty=users.penalty)


def compute_fiber_gram_and_penalty(
    fibers: Fibers, users: FactorBlock, model: ContextParameters, problem: ContextProblem
) -> tuple[np.ndarray, float]:
    """Return the Gram matrix and penalty of ``compute_fiber_factor``, without its rows."""
    return get_gram_and_penalty(compute_fiber_factor(fibers, users, model, problem))


def compute_item_partial_sum(
    columns: CsrMatrix,
    items: np.ndarray,
    operation: int,
    fibers: Fibers,
    users: FactorBlock,
    model: ContextParameters,
    problem: ContextProblem,
) -> tuple[np.ndarray, float]:
    """Return the block's partial sum for the item factor.

    The fiber rows are recomputed for each product, because they can be much larger than the user
    factor.
    """
    fiber_rows = apply_context_matrices(
        users.change_basis(), fibers.fiber_index, model.build_operator(problem)
    )
    return compute_row_partial_sums(columns, fiber_rows, items, problem.objective, operation)


def compute_fiber_partial_sums(
    fibers: Fibers, fiber_rows: np.ndarray, items: FixedFactor, objective: Objective, operation: int
) -> tuple[np.ndarray, float]:
    """Extend ``compute_row_partial_sums`` by each fiber's weighted missing entries.

    ``fiber_rows`` is overwritten.
    """
    partial_sums, loss = compute_row_partial_sums(
        fibers.cells, items.matrix, fiber_rows, objective, operation
    )
    if objective.kind == "shares" and operation == CURVATURE:
        squared_scores = np.square(fiber_rows, out=fiber_rows) @ items.eigenvalues
        partial_sums += fibers.context_weights * squared_scores[:, None]
    elif objective.kind == "shares":
        fiber_rows *= items.eigenvalues
        fiber_rows *= fibers.context_weights
        (np.subtract if operation == RESIDUAL else np.add)(
            partial_sums, fiber_rows, out=partial_sums
        )
    return partial_sums, loss


def compute_parameter_partial_sum(
    fibers: Fibers,
    value: np.ndarray,
    operation: int,
    mode: int | None,
    users: FactorBlock,
    items: FixedFactor,
    model: ContextParameters,
    problem: ContextProblem,
) -> tuple[np.ndarray, float]:
    """Return the block's partial sum for context factor ``mode``, or for the core if it is None."""
    rows, model = users.change_basis(), model.replace_factor(mode, value)
    operator = model.build_operator(problem).change_basis(None, items.basis)
    fiber_rows = apply_context_matrices(rows, fibers.fiber_index, operator)
    partial_sums, loss = compute_fiber_partial_sums(
        fibers, fiber_rows, items, problem.objective, operation
    )
    if operation == CURVATURE:
        if mode is None:
            return np.array(partial_sums.sum(dtype=float)), loss
        levels = problem.combinations[fibers.fiber_index.indices, mode]
        return np.bincount(levels, partial_sums[:, 0], len(value))[:, None], loss
    if mode is None:
        core = apply_core_adjoint(partial_sums, fibers.fiber_index, operator, rows)
        return (core.reshape(-1, core.shape[2]) @ items.basis.T).reshape(core.shape), loss
    by_combination = apply_context_adjoint(partial_sums, fibers.fiber_index, operator, rows)
    return _backpropagate_to_levels(by_combination, model, mode, problem.combinations), loss


def compute_level_gram(
    user_gram: np.ndarray,
    item_gram: np.ndarray,
    model: ContextParameters,
    mode: int,
    problem: ContextProblem,
) -> np.ndarray:
    """Return the Gram matrix of one context level's regression over all entries of the tensor."""
    level_grams = [
        compute_context_moments([factor], [weights], True)
        for factor, weights in zip(model.contexts, problem.level_weights)
    ]
    if model.core is None:
        return np.prod(
            [user_gram, item_gram, *level_grams[:mode], *level_grams[mode + 1 :]], axis=0
        )
    core, ranks = model.core.astype(float), [len(gram) for gram in level_grams]
    weighted = np.tensordot(user_gram, core @ item_gram, 1).reshape(len(core), *ranks, -1)
    for axis, gram in enumerate(level_grams, 1):
        if axis != mode + 1:
            weighted = np.moveaxis(np.tensordot(gram, weighted, (1, axis)), 0, axis)
    summed_axes = [axis for axis in range(weighted.ndim) if axis != mode + 1]
    return np.tensordot(core.reshape(weighted.shape), weighted, (summed_axes, summed_axes))


def _backpropagate_to_levels(
    by_combination: np.ndarray, model: ContextParameters, mode: int, combinations: np.ndarray
) -> np.ndarray:
    """Convert a gradient for the context vectors into the gradient for context factor ``mode``."""
    rows = [factor[levels] for factor, levels in zip(model.contexts, combinations.T)]
    if model.core is None:
        by_level = by_combination * combine_context_rows(rows[:mode] + rows[mode + 1 :], False)
    else:
        before, after = (
            _compute_kronecker_rows(rows[:mode], len(combinations)),
            _compute_kronecker_rows(rows[mode + 1 :], len(combinations)),
        )
        split = by_combination.reshape(len(combinations), before.shape[1], -1, after.shape[1])
        by_level = np.einsum("cbra,cb,ca->cr", split, before, after)
    total = np.zeros(model.contexts[mode].shape)
    np.add.at(total, combinations[:, mode], by_level)
    return total.astype(np.float32)


def _compute_kronecker_rows(rows: Sequence[np.ndarray], combination_count: int) -> np.ndarray:
    """Return the row-wise Kronecker product of ``rows``, which is a column of ones for no input."""
    return combine_context_rows([np.ones((combination_count, 1), np.float32), *rows], True)


def _compute_squared_norms(rows: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", rows, rows)
