"""Fold-in of one short history, by the iteration of ``context_updates.solve_users``.

That function applies the context matrices in factored form, which pays off for many users. For a
few entries its time is all call overhead, so this module caches the dense matrices instead. The
products use ``einsum``, because BLAS could start its threads.
"""

from typing import NamedTuple

import numpy as np

from daskhoals.als.kernels.context_updates import UserSolveCache
from daskhoals.als.kernels.core_contraction import apply_context_matrices
from daskhoals.als.kernels.factors import FixedFactor
from daskhoals.als.kernels.row_solver import solve_rows
from daskhoals.execution.blas_threads import limit_blas_threads
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import CsrMatrix
from daskhoals.kernels.objective import Objective
from daskhoals.kernels.simd import allocate_aligned
from daskhoals.kernels.unfoldings import unfold_user_by_item

# The size limit of the matrix cache, which bounds its memory in a model with many combinations.
MAX_CACHE_BYTES = 2**24


class CombinationMatrices(NamedTuple):
    """The dense matrices of one context combination, in the basis of the solve.

    ``design`` maps an item's factor row to a row of the design matrix. ``gram`` is the Gram matrix
    of those rows over all items, or None if the objective does not weight it per user.
    """

    design: np.ndarray
    gram: np.ndarray | None


class SingleUserSolver:
    """Solves one user from zero. ``cache`` is None for a model without contexts."""

    def __init__(
        self, items: FixedFactor, cache: UserSolveCache | None, objective: Objective
    ) -> None:
        self.items, self.cache, self.objective = items, cache, objective
        self._matrices: dict[int, CombinationMatrices] = {}

    def solve_row(
        self, cells: Cells, item_rows: np.ndarray, step_count: int, round_count: int
    ) -> np.ndarray:
        """Return the (1, rank) factor row. ``item_rows`` has one row per entry of ``cells``."""
        solved_side = self.cache or self.items
        basis, eigenvalues = solved_side.basis, solved_side.eigenvalues
        design, gram = self._build_system(cells, item_rows, len(basis))
        matrix = unfold_user_by_item(cells._replace(items=np.arange(len(design), dtype=np.int32)))
        row = np.zeros((1, len(basis)), np.float32)
        if self.cache is None:
            step_count, round_count = step_count * round_count, 1
        for _ in range(round_count):
            if gram is None:
                solve_rows(matrix, design, eigenvalues, row, self.objective, step_count)
                continue
            offset = -np.einsum("nj,jk->nk", row, gram)
            solved = solve_rows(
                matrix, design, eigenvalues, row.copy(), self.objective, step_count, offset
            )
            step, reduction = solved.rows[0] - row[0], float(solved.loss_reductions[0])
            curvature = reduction + float(np.einsum("jk,k->j", gram, step) @ step)
            row += step * (reduction / max(curvature, 0.5 * reduction + 1e-30))
        return np.einsum("nk,jk->nj", row, basis)

    def _build_system(
        self, cells: Cells, item_rows: np.ndarray, rank: int
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the design matrix, and any excess of the user's Gram matrix over the average."""
        design = allocate_aligned(len(item_rows), rank)
        if self.cache is None:
            return np.einsum("nj,jk->nk", item_rows, self.items.basis, out=design), None
        combinations, grams, start = cells.contexts.tolist(), [], 0
        while start < len(combinations):  # The entries are sorted by combination.
            stop = start + combinations.count(combinations[start])
            matrices = self._get_matrices(self.cache, combinations[start])
            np.einsum("nj,jk->nk", item_rows[start:stop], matrices.design, out=design[start:stop])
            if matrices.gram is not None:
                weight = 1.0 if cells.weights is None else float(cells.weights[start])
                grams.append(((stop - start) * weight, matrices.gram))
            start = stop
        if not grams:
            return design, None
        total = max(sum(weight for weight, _ in grams), 1e-30)
        excess = np.diag(-self.cache.eigenvalues)
        for weight, gram in grams:
            excess += weight / total * gram
        return design, excess

    def _get_matrices(self, cache: UserSolveCache, combination: int) -> CombinationMatrices:
        """Return the cached matrices of ``combination``."""
        if (matrices := self._matrices.get(combination)) is not None:
            return matrices

        def build_fiber_index(row_count: int) -> CsrMatrix:
            return CsrMatrix(np.arange(row_count + 1), np.full(row_count, combination, np.int32))

        basis, identity, gram = self.items.basis, np.eye(len(cache.basis), dtype=np.float32), None
        with limit_blas_threads():
            design = apply_context_matrices(
                basis, build_fiber_index(len(basis)), cache.design_operator
            )
            if self.objective.kind == "shares":
                root = apply_context_matrices(
                    identity, build_fiber_index(len(identity)), cache.gram_root
                )
                gram = root @ root.T
        if len(self._matrices) * (design.nbytes + identity.nbytes) > MAX_CACHE_BYTES:
            self._matrices.clear()
        matrices = self._matrices[combination] = CombinationMatrices(design, gram)
        return matrices
