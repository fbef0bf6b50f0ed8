"""The Gauss-Newton systems of a CP model, and the Gramians that precondition them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from daskhoals.kernels.jit import compile_kernel

# Eigenvalues below this fraction of the largest are treated as 0. It leaves a margin of about four
# digits over float64 rounding.
RCOND = 1e-12
RANK_TOLERANCE = 1e-13  # The same cutoff for a Gram matrix that is scaled to a unit diagonal.
MIN_DIVISOR = 1e-300  # The reciprocal of a much smaller number overflows float64.
MIN_NORM = 1e-150  # The square root of MIN_DIVISOR.
# The ridge, relative to the trace, that replaces a pseudo-inverse for a row with fewer entries than
# the rank. A smaller one would amplify rounding errors in the null space of the row's Gramian.
MIN_RELATIVE_RIDGE = 1e-10


class Linearization(NamedTuple):
    """The Gauss-Newton system ``J.T @ J @ step = -gradient`` on flat vectors.

    Attributes
    ----------
    gradient : array
        The gradient of the loss, in the coordinates of the system.
    matvec, precondition : callable
        The products with the regularized ``J.T @ J`` and with the inverse of its block diagonal.
    expand_step : callable
        Converts a flat vector to a step with the shape of the stacked factors.
    """

    gradient: np.ndarray
    matvec: Callable[[np.ndarray], np.ndarray]
    precondition: Callable[[np.ndarray], np.ndarray]
    expand_step: Callable[[np.ndarray], np.ndarray]


def multiply_all_but_one(arrays: np.ndarray) -> np.ndarray:
    """Return, for each index of the first axis, the elementwise product of all the others."""
    products = np.ones_like(arrays)
    np.cumprod(arrays[:-1], axis=0, out=products[1:])
    products[:-1] *= np.cumprod(arrays[:0:-1], axis=0)[::-1]
    return products


def compute_pseudo_inverse(gramians: np.ndarray) -> np.ndarray:
    """Pseudo-invert stacked positive semi-definite matrices, with less overhead than ``pinv``."""
    eigenvalues, eigenvectors = np.linalg.eigh(gramians)
    keep_mask = eigenvalues > np.maximum(RCOND * eigenvalues[..., -1:], MIN_DIVISOR)
    inverse = np.divide(1.0, eigenvalues, out=np.zeros_like(eigenvalues), where=keep_mask)
    return (eigenvectors * inverse[..., None, :]) @ eigenvectors.mT


def linearize_complete(
    factors: Sequence[np.ndarray], gradients: Sequence[np.ndarray], penalties: np.ndarray
) -> Linearization:
    """Build the system of a complete tensor, whose `matvec` cost is independent of its shape.

    In each mode, every conjugate gradient iterate is in the span of the columns of the factor and
    of the gradient. The system is expressed in an orthonormal basis of those ``2 * rank`` columns.
    """
    order, rank = len(factors), factors[0].shape[1]
    spans = [np.hstack(pair) for pair in zip(factors, gradients)]
    coordinates = np.zeros((order, 2 * rank, 2 * rank))
    basis_transforms = {}
    for mode, span in enumerate(spans):
        if len(span) > 2 * rank:
            coordinates[mode], basis_transforms[mode] = _compute_orthonormal_coordinates(span)
        else:
            coordinates[mode, : len(span)] = span
    point, gradient = coordinates[:, :, :rank].copy(), coordinates[:, :, rank:]

    grams = point.mT @ point
    diagonal = multiply_all_but_one(grams) + penalties[:, None, None] * np.eye(rank)
    inverse = compute_pseudo_inverse(diagonal)
    pairs = np.repeat(grams[:, None], order, axis=1)
    modes = np.arange(order)
    pairs[modes, modes] = 1.0
    coupling = multiply_all_but_one(pairs)
    coupling[modes, modes] = 0.0

    def matvec(flat: np.ndarray) -> np.ndarray:
        step = flat.reshape(point.shape)
        cross = np.einsum("mnrs,mrs->nrs", coupling, step.mT @ point)
        return (step @ diagonal + point @ cross).ravel()

    def expand_step(flat: np.ndarray) -> np.ndarray:
        steps = flat.reshape(point.shape)
        return np.concatenate(
            [
                span @ (basis_transforms[mode] @ step)
                if mode in basis_transforms
                else step[: len(span)]
                for mode, (span, step) in enumerate(zip(spans, steps))
            ]
        )

    return Linearization(
        gradient.ravel(),
        matvec,
        lambda flat: (flat.reshape(point.shape) @ inverse).ravel(),
        expand_step,
    )


def _compute_orthonormal_coordinates(span: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return ``(T, W)`` with ``span @ W @ T == span`` and orthonormal or zero ``span @ W``."""
    gram = span.T @ span
    norms = np.sqrt(gram.diagonal())
    norms[norms < MIN_NORM] = 1.0
    eigenvalues, eigenvectors = np.linalg.eigh(gram / norms / norms[:, None])
    keep_mask = eigenvalues > RANK_TOLERANCE
    roots = np.sqrt(np.where(keep_mask, eigenvalues, 1.0))
    return (eigenvectors * (roots * keep_mask)).T * norms, eigenvectors * (
        keep_mask / roots
    ) / norms[:, None]


def factorize_cholesky(gramians: np.ndarray, penalties: np.ndarray | float) -> np.ndarray:
    """Add a ridge in place to (n_rows, rank, rank) `gramians`, and return the Cholesky factors."""
    diagonals = np.einsum("nrr->nr", gramians)
    ridge = np.maximum(penalties, MIN_RELATIVE_RIDGE * diagonals.sum(axis=1))
    diagonals += np.where(ridge > MIN_DIVISOR, ridge, 1.0)[:, None]
    return np.linalg.cholesky(gramians)


@compile_kernel
def solve_cholesky(lower: np.ndarray, right_hand_sides: np.ndarray) -> np.ndarray:
    """Solve ``lower[n] @ lower[n].T @ x[n] = right_hand_sides[n]`` for every ``n``."""
    solutions = right_hand_sides.copy()
    rank = right_hand_sides.shape[1]
    for n in range(len(right_hand_sides)):
        for r in range(rank):
            total = solutions[n, r]
            for s in range(r):
                total -= lower[n, r, s] * solutions[n, s]
            solutions[n, r] = total / lower[n, r, r]
        for r in range(rank - 1, -1, -1):
            value = solutions[n, r] / lower[n, r, r]
            solutions[n, r] = value
            for s in range(r):
                solutions[n, s] -= lower[n, r, s] * value
    return solutions
