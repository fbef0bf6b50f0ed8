"""Preconditioned conjugate gradients (CG), one iteration per call.

This solves a factor or a core whose observed entries are in several blocks. The system matrix is::

    A = sum of the blocks' data terms + Kronecker product of the Gram matrices + ridge

The caller supplies the first term, as a sum of partial products. ``NormalEquations`` holds the
other two and the preconditioner, which is diagonal in the eigenbases of the Gram matrices.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from daskhoals.als.kernels.factors import eigendecompose_gram

# Eigenvalues below this fraction of the largest are float32 rounding error.
NULL_EIGENVALUE_RATIO = 1e-6

type ScalarOrArray = float | np.ndarray


class Shrinkage(NamedTuple):
    """A ridge penalty on the distance from ``prior``.

    Its strength is ``absolute + relative * mean eigenvalue``. The first ``frozen_count`` indices of
    axis 1 keep their values. For a core, both strengths may be column vectors with one entry per
    remaining slice.
    """

    absolute: ScalarOrArray = 0.0
    relative: ScalarOrArray = 0.0
    prior: ScalarOrArray = 0.0
    frozen_count: int = 0


class NormalEquations(NamedTuple):
    """The terms of the system that need no observed entries, and its preconditioner.

    The preconditioner is ``inverse_diagonal`` in the eigenbases ``bases`` of ``grams``.
    """

    grams: tuple[np.ndarray, ...]
    includes_gram_term: bool
    bases: tuple[np.ndarray, ...]
    inverse_diagonal: np.ndarray
    ridge: np.ndarray
    shrinkage: Shrinkage


class CGState(NamedTuple):
    """The state between two CG iterations.

    ``residual_dot`` is the residual times the preconditioned residual. Updates stop when it falls
    to ``tolerance``. ``loss`` includes ``penalty``, as does ``initial_loss``.
    """

    solution: np.ndarray
    residual: np.ndarray
    direction: np.ndarray
    residual_dot: np.ndarray
    tolerance: np.ndarray
    loss: float
    penalty: float
    initial_loss: float

    @property
    def loss_change(self) -> float:
        """The change of the loss since the first state, which is never positive."""
        return self.loss - self.initial_loss


def build_normal_equations(
    grams: Sequence[np.ndarray],
    scale: ScalarOrArray,
    includes_gram_term: bool,
    shrinkage: Shrinkage,
) -> NormalEquations:
    """Build a system whose matrix is about ``scale * kron(*grams) + ridge``.

    One Gram matrix describes a factor, whose rows are independent problems with one ``scale`` each.
    Three describe a core. If ``includes_gram_term``, the Kronecker product is also the exact term
    of the missing entries; otherwise it only preconditions.
    """
    frozen_count, frozen_axis = shrinkage.frozen_count, len(grams) // 2
    free_grams = [
        gram[frozen_count:, frozen_count:] if axis == frozen_axis else gram
        for axis, gram in enumerate(grams)
    ]
    eigenvalues, bases = map(list, zip(*map(eigendecompose_gram, free_grams)))
    per_slice = np.ndim(shrinkage.relative) > 0
    # Slices with different penalties must not be mixed by a change of basis.
    if per_slice:
        eigenvalues[1], bases[1] = (
            free_grams[1].diagonal(),
            np.eye(len(free_grams[1]), dtype=np.float32),
        )
    eigenvalues = [
        np.where(values > NULL_EIGENVALUE_RATIO * values.max(initial=0), values, 0).astype(float)
        for values in eigenvalues
    ]
    curvature = np.asarray(scale * reduce(np.multiply.outer, eigenvalues))
    mean = curvature.mean(axis=(0, 2))[:, None] if per_slice else curvature.mean()
    ridge = shrinkage.absolute + shrinkage.relative * mean
    diagonal = curvature + ridge
    if per_slice:
        ridge = np.pad(ridge, [(frozen_count, 0), (0, 0)])
    inverse_diagonal = np.divide(1, diagonal, out=np.zeros_like(diagonal), where=diagonal > 1e-30)
    float32_grams = tuple(gram.astype(np.float32) for gram in grams)
    return NormalEquations(
        float32_grams,
        includes_gram_term,
        tuple(bases),
        inverse_diagonal.astype(np.float32),
        np.asarray(ridge, np.float32),
        shrinkage,
    )


def initialize_cg(
    system: NormalEquations, start: np.ndarray, data_term: tuple[np.ndarray, float]
) -> CGState:
    """Return the first state. ``data_term`` is the entries' residual and loss at ``start``."""
    residual, loss = data_term
    if system.includes_gram_term:
        product = _multiply_along_axes(start, system.grams)
        residual, loss = residual - product, loss + _compute_dots(start, product).sum()
    offset = _zero_frozen_entries(system, start - np.float32(1) * system.shrinkage.prior)
    residual = residual - system.ridge * offset
    direction = _apply_preconditioner(system, residual)
    residual_dot, penalty = _compute_dots(residual, direction), _compute_penalty(system, start)
    tolerance, loss = 1e-12 * residual_dot, loss + penalty
    return CGState(start, residual, direction, residual_dot, tolerance, loss, penalty, loss)


def run_cg_iteration(
    system: NormalEquations, state: CGState, data_term: tuple[np.ndarray, float]
) -> CGState:
    """Return the next state. ``data_term`` holds the entries' product with the direction."""
    data_product, _ = data_term
    product = data_product + _multiply_without_entries(system, state.direction)
    state, step_size = _move_along_direction(system, state, _compute_dots(state.direction, product))
    residual = state.residual - step_size * product
    preconditioned_residual = _apply_preconditioner(system, residual)
    residual_dot = _compute_dots(residual, preconditioned_residual)
    direction = (
        preconditioned_residual
        + _divide_or_zero(residual_dot * (step_size > 0), state.residual_dot) * state.direction
    )
    return state._replace(residual=residual, direction=direction, residual_dot=residual_dot)


def run_last_cg_iteration(
    system: NormalEquations, state: CGState, data_term: tuple[np.ndarray, float]
) -> CGState:
    """Update only the solution, its loss and its penalty, which needs no product with the entries.

    ``data_term`` holds the entries' curvature along the direction, per row of a factor.
    """
    data_curvature, _ = data_term
    product = _multiply_without_entries(system, state.direction)
    curvature = data_curvature + _compute_dots(state.direction, product)
    return _move_along_direction(system, state, curvature)[0]


def _multiply_without_entries(system: NormalEquations, direction: np.ndarray) -> np.ndarray:
    """Multiply ``direction`` by the ridge and, if the system includes it, the Gram term."""
    product = system.ridge * direction
    if system.includes_gram_term:
        product += _multiply_along_axes(direction, system.grams)
    return product


def _move_along_direction(
    system: NormalEquations, state: CGState, curvature: np.ndarray
) -> tuple[CGState, np.ndarray]:
    """Return the state at the minimum along its direction, and the step size."""
    is_active = state.residual_dot > state.tolerance
    step_size = _divide_or_zero(state.residual_dot * is_active, curvature)
    solution = state.solution + step_size * state.direction
    loss = state.loss - float((step_size * state.residual_dot).sum())
    penalty = _compute_penalty(system, solution)
    return state._replace(solution=solution, loss=loss, penalty=penalty), step_size


def relax_solution(
    system: NormalEquations, state: CGState, start: np.ndarray, relaxation: float
) -> tuple[np.ndarray, float, float]:
    """Move from ``start`` by ``relaxation`` times the update. Return that, its loss and penalty."""
    if relaxation == 1:
        return state.solution, state.loss, state.penalty
    solution = start + np.float32(relaxation) * (state.solution - start)
    loss = state.loss - (relaxation - 1) ** 2 * state.loss_change
    return solution, loss, _compute_penalty(system, solution)


def _multiply_along_axes(array: np.ndarray, matrices: Sequence[np.ndarray]) -> np.ndarray:
    """Multiply the last axis of a factor, or all three axes of a core, by ``matrices``."""
    array = array @ matrices[-1]
    return array if len(matrices) == 1 else np.tensordot(matrices[0].T, matrices[1].T @ array, 1)


def _zero_frozen_entries(system: NormalEquations, array: np.ndarray) -> np.ndarray:
    array[:, : system.shrinkage.frozen_count] = 0
    return array


def _compute_penalty(system: NormalEquations, solution: np.ndarray) -> float:
    offset = _zero_frozen_entries(system, solution - np.float32(1) * system.shrinkage.prior)
    return float(_compute_dots(offset, system.ridge * offset).sum())


def _apply_preconditioner(system: NormalEquations, residual: np.ndarray) -> np.ndarray:
    frozen_count, result = system.shrinkage.frozen_count, np.zeros_like(residual)
    scaled = (
        _multiply_along_axes(residual[:, frozen_count:], system.bases) * system.inverse_diagonal
    )
    result[:, frozen_count:] = _multiply_along_axes(scaled, [basis.T for basis in system.bases])
    return result


def _compute_dots(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the inner product per row of a factor, or a single one for a core."""
    dots = np.einsum("...i,...i->...", left, right).astype(float)
    return dots[:, None] if left.ndim == 2 else dots.sum(keepdims=True)


def _divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.divide(
        numerator, denominator, out=np.zeros_like(numerator), where=denominator > 1e-30
    ).astype(np.float32)
