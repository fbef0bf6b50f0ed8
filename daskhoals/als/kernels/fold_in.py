"""Fold-in: solve user rows by the training equation, with the rest of the model fixed."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np

from daskhoals.als.kernels import context_updates
from daskhoals.als.kernels.biases import solve_user_biases
from daskhoals.als.kernels.context_updates import ContextParameters, ContextProblem, UserSolveCache
from daskhoals.als.kernels.core_contraction import apply_context_matrices, to_core_slices
from daskhoals.als.kernels.factors import (
    FactorBlock,
    FixedFactor,
    eigendecompose_gram,
    solve_block,
)
from daskhoals.als.kernels.row_solver import compute_weights_and_targets
from daskhoals.als.kernels.single_user import SingleUserSolver
from daskhoals.execution.blas_threads import limit_blas_threads
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import CsrMatrix, compute_divisions, renumber_keys
from daskhoals.kernels.decomposition import Decomposition, compute_queries
from daskhoals.kernels.item_lists import slice_users
from daskhoals.kernels.objective import Objective
from daskhoals.kernels.unfoldings import (
    apply_objective_weights,
    make_fibers,
    subtract_biases,
    unfold_user_by_item,
)

# Fold-in starts from zero, so it needs more CG steps than the two or three of a training sweep.
CG_STEP_COUNT = 5
# How often those steps are repeated for a user without an initial row.
COLD_START_ROUND_COUNT = 3
# Elements of the dense rows built for one batch of users, which bounds them to 64 MiB.
MAX_BATCH_ELEMENT_COUNT = 2**24
# Up to this many entries, `SingleUserSolver` is faster than the solve of a batch.
MAX_SINGLE_USER_NNZ = 512
# A placeholder for initial blocks, whose Gram matrix is never read.
EMPTY_GRAM = np.zeros((0, 0))


class FoldInSolver:
    """Solves users against one fitted model, and caches what all such solves have in common.

    ``item_gram`` is the Gram matrix of all items. If it is given, ``decomposition`` needs only the
    items of the users to solve.
    """

    def __init__(
        self,
        decomposition: Decomposition,
        objective: Objective,
        combinations: np.ndarray,
        item_gram: np.ndarray | None = None,
    ) -> None:
        self.item_gram = compute_gram(decomposition.items) if item_gram is None else item_gram
        self.decomposition, self.objective, self.combinations = (
            decomposition,
            objective,
            combinations,
        )
        self.model = ContextParameters(to_core_slices(decomposition.core), decomposition.contexts)

    @cached_property
    def problem(self) -> ContextProblem:
        """The problem with uniform level weights, which are exact or else only precondition."""
        sizes = [len(factor) for factor in self.model.contexts]
        weights = (
            np.full(size, 1 if self.objective.baseline_weight else 1 / size) for size in sizes
        )
        return ContextProblem(self.objective, self.combinations, tuple(weights))

    @cached_property
    def items(self) -> FixedFactor:
        """The eigenbasis of ``item_gram``, without rows: each solve rotates only its own items."""
        with limit_blas_threads():
            eigenvalues, basis = eigendecompose_gram(self.item_gram.astype(np.float32))
        return FixedFactor(np.zeros((0, len(basis)), np.float32), basis, eigenvalues, 0.0)

    @cached_property
    def user_solve_cache(self) -> UserSolveCache:
        """The item side of the user update, for a model with contexts."""
        with limit_blas_threads():
            return context_updates.make_user_solve_cache(self.items, self.model, self.problem)

    @cached_property
    def single_user_solver(self) -> SingleUserSolver:
        """The solver of one short history."""
        cache = self.user_solve_cache if self.model.contexts else None
        return SingleUserSolver(self.items, cache, self.objective)

    def compute_targets(self, cells: Cells) -> tuple[Cells, np.ndarray | None]:
        """Return ``cells`` with training weights and without biases, and the user biases if any."""
        cells = apply_objective_weights(cells, self.objective, self.combinations)
        biases = self.decomposition.biases
        if biases is None:
            return cells, None
        user_biases, damping = np.zeros(cells.n_users, np.float32), self.objective.bias_damping[0]
        user_biases = (
            solve_user_biases(cells, biases, self.combinations, damping) if damping else user_biases
        )
        return subtract_biases(cells, biases, self.combinations, user_biases), user_biases

    def solve_users(
        self, cells: Cells, start: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the factor rows of the users in ``cells``, and their biases or None."""
        cells, biases = self.compute_targets(cells)
        shape = cells.n_users, self.decomposition.users.shape[1]
        rows, round_count = (
            (np.zeros(shape, np.float32), COLD_START_ROUND_COUNT)
            if start is None
            else (start.copy(), 1)
        )
        if start is None and cells.n_users == 1 and 0 < len(cells.items) <= MAX_SINGLE_USER_NNZ:
            item_rows = self.decomposition.items.take(cells.items, axis=0)
            rows = self.single_user_solver.solve_row(cells, item_rows, CG_STEP_COUNT, round_count)
        elif rows.size:
            with limit_blas_threads():
                for first, last in _split_user_batches(cells, shape[1]):
                    batch = slice_users(cells, first, last)
                    block = FactorBlock(rows[first:last], EMPTY_GRAM)
                    rows[first:last] = self._solve_batch(batch, block, round_count).change_basis()
        if self.objective.prior:
            self.objective.add_prior(rows, np.diff(cells.indptr))
        return rows, biases

    def _solve_batch(self, cells: Cells, block: FactorBlock, round_count: int) -> FactorBlock:
        """Improve ``block`` by ``round_count`` rounds of ``CG_STEP_COUNT`` steps."""
        codes, indices = renumber_keys(cells.items, len(self.decomposition.items))
        cells, item_rows = cells._replace(items=indices), self.decomposition.items[codes]
        items = self.items._replace(matrix=item_rows @ self.items.basis)
        if not self.model.contexts:
            step_count = CG_STEP_COUNT * round_count
            return solve_block(unfold_user_by_item(cells), items, block, self.objective, step_count)
        fibers = make_fibers(cells, len(codes), len(self.combinations))
        for _ in range(round_count):
            block = context_updates.solve_users(
                fibers, items, self.user_solve_cache, block, self.objective, CG_STEP_COUNT
            )
        return block

    def compute_contributions(
        self, cells: Cells, row: np.ndarray, item: int, vectors: Sequence[np.ndarray]
    ) -> np.ndarray:
        """Return what each of one user's entries adds to the score of ``item``.

        The exact solution is a sum over the entries. The user's ``row`` only approximates it, so
        the difference in score is distributed in proportion to the magnitudes of the contributions.
        """
        if not len(cells.items) or not len(row):
            return np.zeros(len(cells.items))
        cells, _ = self.compute_targets(cells)
        objective, core = self.objective, self.decomposition.core
        factor = self.decomposition.items
        query = compute_queries(
            factor[item, None], vectors, None if core is None else core.swapaxes(0, 1)
        )
        design, gram = factor[cells.items], self.items.gram
        if self.model.contexts:
            transposed_operator = self.model.build_operator(self.problem).transpose_matrices()
            moments = self._compute_user_moments(cells)
            design = apply_context_matrices(
                design, CsrMatrix(np.arange(len(design) + 1), cells.contexts), transposed_operator
            )
            gram = transposed_operator.transform_gram(gram, moments)
        weights, targets = compute_weights_and_targets(unfold_user_by_item(cells), objective)
        system = (
            design.T * (weights - objective.baseline_weight)
        ) @ design + objective.includes_missing_entries * gram
        ridge = (
            objective.compute_penalties(np.array(len(weights))) + 1e-7 * np.trace(system) + 1e-30
        )
        solution = np.linalg.solve(system + ridge * np.eye(len(system)), query[0])
        contributions = weights * targets * (design @ solution)
        magnitudes = np.abs(contributions) + 1e-30
        return (
            contributions
            + (float(row @ query[0]) - contributions.sum()) * magnitudes / magnitudes.sum()
        )

    def _compute_user_moments(self, cells: Cells) -> np.ndarray:
        """Return the Gram matrix of the context vectors, weighted for the one user in ``cells``."""
        if self.objective.kind != "shares":
            return self.model.compute_moments(self.problem)
        vectors = self.model.build_operator(self.problem).vectors[cells.contexts]
        weights = np.ones(len(vectors)) if cells.weights is None else cells.weights
        return (vectors.T * weights / weights.sum()) @ vectors


def compute_gram(rows: np.ndarray) -> np.ndarray:
    """Return the float64 Gram matrix of ``rows``, without waiting for the threads of BLAS."""
    with limit_blas_threads():
        return (rows.T @ rows).astype(float)


def _split_user_batches(cells: Cells, rank: int) -> list[tuple[int, int]]:
    """Split the users into index ranges of about ``MAX_BATCH_ELEMENT_COUNT`` elements or fewer."""
    batch_count = 1 + len(cells.items) * rank // MAX_BATCH_ELEMENT_COUNT
    bounds = compute_divisions(np.diff(cells.indptr) + 1, batch_count).tolist()
    return list(pairwise(bounds))
