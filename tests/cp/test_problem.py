"""The CP problems, compared with dense arithmetic and finite differences."""

import numpy as np
import pytest
from helpers.dense_reference import build_tensor, make_random_tensor, reconstruct_cp

from daskhoals.cp.block_sampling import _generate_blocks
from daskhoals.cp.gauss_newton import Dogleg
from daskhoals.cp.gramians import Linearization
from daskhoals.cp.problem import CompleteProblem, ObservedProblem
from daskhoals.execution.map_reduce import PartitionMapper

RANK, PENALTY, MEAN = 2, 0.3, 0.5
SHAPES = [(7, 5), (9, 6, 3), (6, 3, 2, 5), (5, 4, 2, 3, 2)]


class DenseReference:
    def __init__(self, problem_class, shape, penalty=PENALTY, density=0.5):
        dense, self.mask = make_random_tensor(shape, density)
        tensor = build_tensor(dense, self.mask)
        self.target, self.penalty = (dense - MEAN) * self.mask, penalty
        self.loss_mask = self.mask | (problem_class is CompleteProblem)
        mapper, squared_norm = (
            PartitionMapper.from_cells(tensor.gather_cells()),
            (self.target**2).sum(),
        )
        penalties = np.full(len(shape), penalty)
        self.problem = problem_class(
            mapper, shape, tensor.combinations, MEAN, squared_norm, penalties
        )
        self.point = np.random.default_rng(1).normal(size=(sum(shape), RANK))

    def compute_errors(self, point):
        return (reconstruct_cp(self.problem.split_factors(point)) - self.target)[self.loss_mask]

    def compute_loss(self, point):
        return ((self.compute_errors(point) ** 2).sum() + self.penalty * (point**2).sum()) / 2

    def compute_finite_differences(self, function, point):
        steps = 1e-5 * np.eye(point.size).reshape(-1, *point.shape)
        return np.array([function(point + step) - function(point - step) for step in steps]) / 2e-5


@pytest.fixture(
    params=[
        (problem_class, shape)
        for problem_class in (CompleteProblem, ObservedProblem)
        for shape in SHAPES
    ],
    ids=str,
)
def reference(request):
    return DenseReference(*request.param)


def test_loss_and_gradient_match_dense_reference(reference):
    loss, gradient = reference.problem.compute_loss_and_gradient(reference.point)
    assert loss == pytest.approx(reference.compute_loss(reference.point))
    assert reference.problem.compute_loss(reference.point) == pytest.approx(loss)
    np.testing.assert_allclose(
        gradient.ravel(),
        reference.compute_finite_differences(reference.compute_loss, reference.point),
        atol=1e-5,
    )


def test_gauss_newton_products_match_dense_jacobian(reference):
    """Only Krylov directions are compared, since the reduced basis represents only those."""
    gradient = reference.problem.compute_loss_and_gradient(reference.point)[1]
    jacobian = reference.compute_finite_differences(reference.compute_errors, reference.point).T
    matrix = jacobian.T @ jacobian + PENALTY * np.eye(reference.point.size)
    blocks = matrix * np.kron(np.eye(len(reference.point)), np.ones((RANK, RANK)))
    system = reference.problem.build_linearization(reference.point, gradient)
    actual, expected = system.gradient, gradient.ravel()
    for _ in range(3):
        actual = system.matvec(system.precondition(actual))
        expected = matrix @ np.linalg.solve(blocks, expected)
        np.testing.assert_allclose(
            system.expand_step(actual).ravel(), expected, rtol=1e-5, atol=1e-5
        )
        assert np.linalg.norm(actual) == pytest.approx(np.linalg.norm(expected))


@pytest.mark.parametrize("penalty", [0.0, PENALTY])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("problem_class", [CompleteProblem, ObservedProblem])
def test_sweep_matches_least_squares_for_each_mode(problem_class, shape, penalty):
    reference = DenseReference(problem_class, shape, penalty, density=0.3)
    expected = reference.point.copy()
    for factor in reference.problem.split_factors(expected):
        factor[:] = 0
        rows = np.flatnonzero(expected.ravel() == 0)
        design = reference.compute_finite_differences(reference.compute_errors, expected)[rows].T
        design = np.vstack([design, np.sqrt(penalty) * np.eye(len(rows))])
        targets = np.r_[reference.target[reference.loss_mask], np.zeros(len(rows))]
        factor[:] = np.linalg.lstsq(design, targets, rcond=1e-8)[0].reshape(factor.shape)

    loss = reference.problem.run_sweep(reference.point)

    np.testing.assert_allclose(reference.point, expected, rtol=1e-3, atol=1e-3)
    assert loss == pytest.approx(reference.compute_loss(reference.point))


def test_initial_model_norm_equals_tensor_norm(reference):
    model = reconstruct_cp(
        reference.problem.split_factors(reference.problem.draw_initial_point(RANK, seed=0))
    )
    assert (model[reference.loss_mask] ** 2).sum() == pytest.approx(
        (reference.target**2).sum(), rel=1e-5
    )


def test_random_blocks_are_subtensors_and_cover_every_row(reference):
    seen, offsets = set(), reference.problem.offsets
    for rows, block in _generate_blocks(
        reference.problem, [min(4, size) for size in reference.problem.shape], 30, seed=0
    ):
        seen.update(rows)
        codes = [mode_rows - start for mode_rows, start in zip(block.split_factors(rows), offsets)]
        errors = (
            reconstruct_cp(reference.problem.split_factors(reference.point)) - reference.target
        ) * reference.loss_mask
        expected = (errors[np.ix_(*codes)] ** 2).sum() / 2
        expected += block.row_penalties @ (reference.point[rows] ** 2).sum(axis=1) / 2
        assert block.compute_loss(reference.point[rows]) == pytest.approx(expected)
    assert len(seen) == len(reference.point)


@pytest.mark.parametrize("radius", [0.01, 0.6, 100.0])
def test_dogleg_step_respects_radius_and_predicts_reduction(radius):
    curvatures, gradient = np.array([1.0, 10.0]), np.array([1.0, 1.0])
    system = Linearization(gradient, curvatures.__mul__, np.copy, np.copy)
    step, predicted_reduction = Dogleg(system).compute_step(radius)
    assert np.linalg.norm(step) == pytest.approx(min(radius, np.hypot(1, 0.1)))
    assert predicted_reduction == pytest.approx(-gradient @ step - curvatures @ step**2 / 2)
    assert predicted_reduction > 0
