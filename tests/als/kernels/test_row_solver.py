"""The row solver against dense normal equations."""

from itertools import pairwise

import numpy as np
import pytest

from daskhoals.als.kernels import row_tiling
from daskhoals.als.kernels.row_matvec import CURVATURE, MAX_RUN_LENGTH, PRODUCT, RESIDUAL
from daskhoals.als.kernels.row_solver import (
    MAX_CACHED_ELEMENT_COUNT,
    compute_row_partial_sums,
    solve_rows,
)
from daskhoals.als.kernels.row_woodbury import MAX_DIRECT_SOLVE_NNZ
from daskhoals.kernels.csr import CsrMatrix
from daskhoals.kernels.objective import Objective

OBJECTIVES = {
    "implicit": Objective("implicit", alpha=3.0, regularization=0.7, exponent=0.5),
    "shares": Objective("shares", alpha=2.0, regularization=0.7),
    "observed": Objective("observed", regularization=0.4, exponent=1.0),
    "complete": Objective("complete", regularization=0.4),
}
ROW_LENGTHS = [*range(14), 16, 17, 30, 63, 64, 65, 0, 1]
parametrize_objectives = pytest.mark.parametrize("kind", OBJECTIVES)


class RowProblem:
    """A sparse problem and its dense float64 equivalent."""

    def __init__(self, objective, rank, counts=ROW_LENGTHS, weighted=False, seed=0):
        rng, n_columns = np.random.default_rng(seed), max(counts) + 20
        fixed = rng.normal(size=(n_columns, rank)) * rng.uniform(0.2, 1, rank)
        fixed = fixed @ np.linalg.eigh(fixed.T @ fixed)[1] / np.sqrt(rank)
        self.objective, self.fixed = objective, fixed.astype(np.float32)
        self.design = self.fixed.astype(float)
        self.eigenvalues = (self.design**2).sum(axis=0)
        self.start = rng.normal(size=(len(counts), rank)).astype(np.float32)

        self.observed = np.array([rng.permutation(n_columns) < count for count in counts])
        values = rng.choice([-2, 0, 0.5, 1, 1, 4], self.observed.shape).astype(np.float32)
        entry_weights = rng.choice([0.25, 1, 3] if weighted else [1], self.observed.shape).astype(
            np.float32
        )
        self.cells = CsrMatrix(
            np.r_[0, np.cumsum(counts)],
            self.observed.nonzero()[1].astype(np.int32),
            values[self.observed],
            entry_weights[self.observed] if weighted else np.empty(0, np.float32),
        )

        kind = objective.kind
        self.targets = self.observed * (values > 0 if kind in ("implicit", "shares") else values)
        self.weights = (
            self.observed * (1 + objective.alpha * np.abs(values.astype(float))) * entry_weights
        )
        # The weight with which a cell counts as a zero: under "shares", stored cells do too.
        counts_as_zero = {"observed": False, "shares": True}.get(kind, ~self.observed)
        self.counts_as_zero = np.broadcast_to(counts_as_zero, self.observed.shape)
        self.ridges = objective.regularization * np.maximum(counts, 1.0) ** objective.exponent

    def build_matrices(self):
        grams = (self.design.T * (self.weights + self.counts_as_zero)[:, None, :]) @ self.design
        return grams + self.ridges[:, None, None] * np.eye(self.design.shape[1])

    def build_right_hand_sides(self):
        return (self.weights * self.targets) @ self.design

    def solve_dense(self, rhs_offset=0):
        return np.linalg.solve(
            self.build_matrices(), (self.build_right_hand_sides() + rhs_offset)[..., None]
        )[..., 0]

    def compute_penalties(self, rows):
        return self.ridges * (rows.astype(float) ** 2).sum(axis=1)

    def compute_losses(self, rows):
        scores = rows @ self.design.T
        errors = self.weights * (self.targets - scores) ** 2 + self.counts_as_zero * scores**2
        return errors.sum(axis=1) + self.compute_penalties(rows)

    def run_solver(self, **options):
        start = self.start.copy()
        return solve_rows(
            self.cells, self.fixed, self.eigenvalues, start, self.objective, **options
        )


def assert_close(actual, expected, tolerance=2e-4):
    np.testing.assert_allclose(actual, expected, atol=tolerance * max(np.abs(expected).max(), 1))


@parametrize_objectives
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("rank", [1, 3, 16, 17, 47])
def test_cg_converges_to_dense_solution(kind, weighted, rank):
    case = RowProblem(OBJECTIVES[kind], rank, weighted=weighted)
    assert_close(case.run_solver(step_count=60).rows, case.solve_dense())


@parametrize_objectives
@pytest.mark.parametrize(("step_count", "relaxation"), [(1, 1), (3, 1), (2, 1.5)])
@pytest.mark.parametrize("rank", [5, 33])
def test_loss_penalty_and_reductions_match_returned_rows(kind, step_count, relaxation, rank):
    case = RowProblem(OBJECTIVES[kind], rank, weighted=True)
    solution = case.run_solver(step_count=step_count, relaxation=relaxation)
    reductions = case.compute_losses(case.start) - case.compute_losses(solution.rows)
    assert solution.loss == pytest.approx(case.compute_losses(solution.rows).sum(), rel=1e-4)
    assert solution.penalty == pytest.approx(case.compute_penalties(solution.rows).sum(), rel=1e-4)
    assert (reductions > 0).all()
    nonempty = np.array(ROW_LENGTHS) > 0
    np.testing.assert_allclose(solution.loss_reductions[nonempty], reductions[nonempty], rtol=1e-3)


@parametrize_objectives
def test_relaxation_scales_the_update_and_empty_rows_become_zero(kind):
    case = RowProblem(OBJECTIVES[kind], 18)
    expected = case.start + 1.4 * (case.run_solver().rows - case.start)
    expected[np.array(ROW_LENGTHS) == 0] = 0
    assert_close(case.run_solver(relaxation=1.4).rows, expected, 1e-6)


def test_only_long_rows_take_a_single_step_at_a_high_relaxation():
    case = RowProblem(OBJECTIVES["implicit"], 64, [30, MAX_CACHED_ELEMENT_COUNT // 64 + 1])
    solutions = [case.run_solver(step_count=2).rows[0], case.run_solver(step_count=1).rows[1]]
    expected = case.start + 1.5 * (solutions - case.start)
    assert_close(case.run_solver(step_count=2, relaxation=1.5).rows, expected, 1e-6)


@parametrize_objectives
def test_three_steps_match_preconditioned_cg(kind):
    """CG reaches the minimum over the Krylov subspace."""
    case = RowProblem(OBJECTIVES[kind], 20, counts=[12, 40, 90])
    actual = case.run_solver(step_count=3).rows
    matrices, right_hand_sides = case.build_matrices(), case.build_right_hand_sides()
    for index, (row, start, matrix) in enumerate(zip(actual, case.start, matrices)):
        residual, vectors = (
            right_hand_sides[index] - matrix @ start,
            case.design[case.observed[index]],
        )
        sample = vectors[len(vectors) * np.array([1, 3, 5, 7]) // 8]
        excess_weight = case.weights[index].sum() - case.objective.baseline_weight * len(vectors)
        scale = excess_weight * (sample**2).sum(axis=1).mean() / case.eigenvalues.sum()
        diagonal = (scale + (kind != "observed")) * case.eigenvalues + case.ridges[index]
        space = [residual / diagonal]
        for _ in range(2):
            space.append(matrix @ space[-1] / diagonal)
        basis = np.linalg.qr(np.column_stack(space))[0]
        step = np.linalg.solve(basis.T @ matrix @ basis, basis.T @ residual)
        assert_close(row, start + basis @ step)


@pytest.mark.parametrize("kind", ["implicit", "shares", "complete"])
@pytest.mark.parametrize("rank", [2, 16, 35])
def test_short_rows_are_solved_exactly_in_one_step(kind, rank):
    case = RowProblem(
        OBJECTIVES[kind], rank, counts=list(range(MAX_DIRECT_SOLVE_NNZ + 1)) * 3, weighted=True
    )
    solution = case.run_solver(step_count=1)
    assert_close(solution.rows, case.solve_dense(), 1e-5)
    assert solution.loss == pytest.approx(case.compute_losses(case.solve_dense()).sum(), rel=1e-5)


@parametrize_objectives
def test_rhs_offset_is_added_to_right_hand_side(kind):
    case = RowProblem(OBJECTIVES[kind], 19, counts=[1, 2, MAX_DIRECT_SOLVE_NNZ, 30])
    rhs_offset = np.random.default_rng(1).normal(size=case.start.shape).astype(np.float32)
    assert_close(
        case.run_solver(step_count=60, rhs_offset=rhs_offset).rows, case.solve_dense(rhs_offset)
    )


@parametrize_objectives
def test_long_rows_are_summed_in_runs(kind):
    case = RowProblem(
        OBJECTIVES[kind],
        7,
        [MAX_RUN_LENGTH - 1, MAX_RUN_LENGTH, MAX_RUN_LENGTH + 1, 3, 3 * MAX_RUN_LENGTH + 2, 10],
        weighted=True,
    )
    solution = case.run_solver(step_count=20)
    assert_close(solution.rows, case.solve_dense())
    assert solution.loss == pytest.approx(case.compute_losses(solution.rows).sum(), rel=1e-4)


@parametrize_objectives
@pytest.mark.parametrize(("step_count", "relaxation"), [(2, 1.5), (20, 1)])
def test_tiled_batches_equal_single_rows(kind, step_count, relaxation, monkeypatch):
    counts = [900, 0, 3, 3 * MAX_RUN_LENGTH, 200, 30, 2 * MAX_RUN_LENGTH + 1, 500, 1000, 400]
    case = RowProblem(OBJECTIVES[kind], 19, counts, weighted=True)
    expected = case.run_solver(step_count=step_count, relaxation=relaxation)
    monkeypatch.setattr(row_tiling, "TILE_BYTES", 4 * 19 * 600)
    monkeypatch.setattr(row_tiling, "BATCH_VECTOR_BYTES", 4 * 19 * 3)
    tiling = row_tiling.plan_tiling(case.cells, case.fixed)
    assert (tiling.first_batched, tiling.batch_size, tiling.tile_count) == (3, 3, 11)

    actual = case.run_solver(step_count=step_count, relaxation=relaxation)

    assert_close(actual.rows, expected.rows, 1e-5)
    assert actual.loss == pytest.approx(case.compute_losses(actual.rows).sum(), rel=1e-4)
    np.testing.assert_allclose(actual.loss_reductions, expected.loss_reductions, rtol=1e-4)


def test_only_rows_with_sorted_columns_are_batched(monkeypatch):
    monkeypatch.setattr(row_tiling, "TILE_BYTES", 4 * 16)
    columns = np.arange(256, dtype=np.int32)
    cells = CsrMatrix(np.array([0, 256, 256, 512, 768]), np.r_[columns, columns[::-1], columns])
    tiling = row_tiling.plan_tiling(cells, np.zeros((256, 1), np.float32))
    assert tiling.row_order[tiling.first_batched :].tolist() == [0, 3]


@parametrize_objectives
def test_row_solution_is_independent_of_other_rows(kind):
    case = RowProblem(OBJECTIVES[kind], 21, weighted=True)
    batch_rows, (indptr, *arrays) = case.run_solver().rows, case.cells
    for row, (first, last) in enumerate(pairwise(indptr)):
        cells = CsrMatrix(np.array([0, last - first]), *(array[first:last] for array in arrays))
        start = case.start[row : row + 1].copy()
        single_row = solve_rows(cells, case.fixed, case.eigenvalues, start, case.objective).rows
        np.testing.assert_array_equal(single_row[0], batch_rows[row])


@parametrize_objectives
@pytest.mark.parametrize("step_count", [3, 60])
@pytest.mark.parametrize("rank", [6, 40])
def test_singular_systems_stay_finite_and_do_not_increase_loss(kind, step_count, rank):
    """No penalty, and at rank 40 fewer columns than components."""
    case = RowProblem(
        OBJECTIVES[kind]._replace(regularization=0.0), rank, counts=[0, 1, 2, 5, 9, 12]
    )
    rows = case.run_solver(step_count=step_count).rows
    assert (case.compute_losses(rows) <= case.compute_losses(case.start) + 1e-4).all()


@parametrize_objectives
def test_read_only_inputs_give_the_same_rows(kind):
    case = RowProblem(OBJECTIVES[kind], 9, weighted=True)
    expected = case.run_solver().rows
    for array in (*case.cells, case.fixed, case.eigenvalues):
        array.flags.writeable = False
    np.testing.assert_array_equal(case.run_solver().rows, expected)


@parametrize_objectives
@pytest.mark.parametrize("rank", [3, 16, 21])
def test_partial_sums_equal_system_minus_gram_term_and_penalty(kind, rank):
    case = RowProblem(OBJECTIVES[kind], rank, [*ROW_LENGTHS, 2 * MAX_RUN_LENGTH + 1], weighted=True)
    problem, rows = (case.cells, case.fixed, case.start, case.objective), case.start.astype(float)
    diagonal_terms = case.eigenvalues * (kind != "observed") + case.ridges[:, None]
    matrices = case.build_matrices() - diagonal_terms[:, :, None] * np.eye(rank)
    products = np.einsum("nrs,ns->nr", matrices, rows)

    residuals, loss = compute_row_partial_sums(*problem, RESIDUAL)
    actual, curvature = compute_row_partial_sums(*problem, PRODUCT)

    tolerances = {"rtol": 1e-3, "atol": 1e-3}
    np.testing.assert_allclose(residuals, case.build_right_hand_sides() - products, **tolerances)
    np.testing.assert_allclose(actual, products, **tolerances)
    assert loss == pytest.approx(
        case.compute_losses(rows).sum() - (diagonal_terms * rows**2).sum(), rel=1e-4
    )
    assert curvature == pytest.approx((products * rows).sum(), rel=1e-4)
    row_curvatures, total = compute_row_partial_sums(*problem, CURVATURE)
    np.testing.assert_allclose(row_curvatures[:, 0], (products * rows).sum(axis=1), **tolerances)
    assert total == pytest.approx(curvature)
