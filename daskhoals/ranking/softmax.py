"""The linear ranker: a softmax over each list of candidates, fitted by Newton's method."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from daskhoals.kernels.csr import build_indptr

# Newton's method converges in about five steps; the limits only end a degenerate problem. After a
# step that saturates the softmax, the curvature vanishes and the next step is far too long.
MAX_NEWTON_STEPS, MAX_STEP_HALVINGS = 30, 30
# A step that promises less than this decrease of the loss per unit of target is not taken.
TOLERANCE = 1e-4
# Lower logits would give denormal probabilities, whose products are slow.
MIN_LOGIT = -40


class CandidateLists(NamedTuple):
    """Training data of the ranker, with one row for each candidate.

    Attributes
    ----------
    sizes : (n_lists,) int, the candidate count of each list; none is 0
    features : (n_rows, n_features) float32
    targets : (n_rows,) the weight of each row as a relevant item of its list; 0 for the others
    offsets : (n_rows,) float32, the part of each logit that is not learned
    """

    sizes: np.ndarray
    features: np.ndarray
    targets: np.ndarray
    offsets: np.ndarray


def concatenate_lists(parts: Sequence[CandidateLists]) -> CandidateLists:
    """Join the lists of several validation periods."""
    return CandidateLists(*map(np.concatenate, zip(*parts)))


def fit_softmax(
    lists: CandidateLists,
    prior: np.ndarray,
    penalty: float,
    prior_strength: float = 0.0,
    nonnegative: np.ndarray | None = None,
) -> np.ndarray:
    """Find the weights that maximize the penalized likelihood of each list's relevant items.

    Parameters
    ----------
    lists : CandidateLists
    prior : (n_features,) array
        The weights to return when there is no data.
    penalty : float
        Coefficient of half the squared distance between the weights and `prior`. Positive.
    prior_strength : float, default 0
        How many relevant items `prior` counts as. This adds the curvature of that much data to
        the penalty, so unlike `penalty` it does not depend on the scale of the features.
    nonnegative : (n_features,) bool array, optional
        The weights that must not be negative. `prior` must satisfy this too.

    Returns
    -------
    (n_features,) float64 array
    """
    from scipy.sparse import csr_array  # Slow to import, and serving does not need it.

    (sizes, features, targets, offsets), prior = lists, np.asarray(prior, float)
    if not targets.any():
        return prior
    indptr, row_indices = build_indptr(sizes), np.arange(len(features))
    starts = indptr[:-1]
    list_targets = np.add.reduceat(targets, starts, dtype=float)
    row_targets = np.repeat(list_targets, sizes).astype(np.float32)
    target_sums = targets.astype(np.float32) @ features

    def compute_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = features @ weights.astype(np.float32) + offsets
        logits -= np.repeat(np.maximum.reduceat(logits, starts), sizes)
        odds = np.exp(logits.clip(MIN_LOGIT))
        sums = np.add.reduceat(odds, starts)
        loss = list_targets @ np.log(sums, dtype=float) - targets @ logits.astype(float)
        return loss, odds / np.repeat(sums, sizes)

    def compute_derivatives(probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        means = csr_array((probabilities, row_indices, indptr)) @ features
        deviations = features - np.repeat(means, sizes, axis=0)
        deviations *= np.sqrt(probabilities * row_targets)[:, None]
        return list_targets @ means - target_sums, (deviations.T @ deviations).astype(float)

    def compute_penalty(weights: np.ndarray) -> float:
        return float((weights - prior) @ precision @ (weights - prior)) / 2

    weights = prior
    loss, probabilities = compute_loss(weights)
    gradient, hessian = compute_derivatives(probabilities)
    precision = penalty * np.eye(len(prior)) + prior_strength / list_targets.sum() * hessian
    loss += compute_penalty(weights)
    for _ in range(MAX_NEWTON_STEPS):
        gradient += precision @ (weights - prior)
        step = _solve_step(hessian + precision, gradient, weights, nonnegative)
        if gradient @ step < TOLERANCE * list_targets.sum():
            break
        for _ in range(MAX_STEP_HALVINGS):
            trial_loss, probabilities = compute_loss(weights - step)
            trial_loss += compute_penalty(weights - step)
            if trial_loss < loss:
                break
            step /= 2
        else:
            break
        weights, loss = weights - step, trial_loss
        gradient, hessian = compute_derivatives(probabilities)
    return weights


def _solve_step(
    hessian: np.ndarray, gradient: np.ndarray, weights: np.ndarray, nonnegative: np.ndarray | None
) -> np.ndarray:
    """Return the Newton step to subtract from `weights`, within the sign constraints."""
    step = np.linalg.solve(hessian, gradient)
    if nonnegative is None or (step <= weights)[nonnegative].all():
        return step
    from scipy.optimize import lsq_linear

    root = np.linalg.cholesky(hessian).T
    bounds = -np.inf, np.where(nonnegative, weights, np.inf)
    return lsq_linear(root, root @ step, bounds, method="bvls").x
