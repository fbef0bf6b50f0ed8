"""The bias model of ratings: ``value = mean + b_user + b_item + sum(b_level) + residual``.

Each bias is a ridge estimate, ``sum(weight * residual) / (sum(weight) + damping)``. The damping of
a mode is the noise variance divided by the variance of that mode's biases. Both variances are
estimated from the data by MacKay's evidence update.
"""

from typing import NamedTuple

import numpy as np

from daskhoals.kernels.cells import Cells
from daskhoals.kernels.decomposition import Biases
from daskhoals.kernels.unfoldings import subtract_biases, sum_by_pair

# The damping of the first pass, in observations. Later passes estimate it from the data.
INITIAL_DAMPING = 5.0
# Bounds that keep the estimate positive and finite when either variance is near 0.
DAMPING_RANGE = (0.1, 1e6)


class BiasEstimate(NamedTuple):
    """The current biases, the damping of each mode and the noise variance.

    ``biases.users`` is empty, because each block solves the biases of its users.
    """

    biases: Biases
    dampings: tuple[float, ...]
    noise_variance: float


def initialize_bias_estimate(totals: tuple[float, float], shape: tuple[int, ...]) -> BiasEstimate:
    """Return the weighted mean with zero biases. ``totals`` is from ``sum_weighted_values``."""
    users, items, *contexts = (np.zeros(size, np.float32) for size in (0, *shape[1:]))
    value_sum, weight_sum = totals
    mean = value_sum / max(weight_sum, 1e-30)
    return BiasEstimate(
        Biases(mean, users, items, tuple(contexts)), (INITIAL_DAMPING,) * len(shape), 1
    )


def sum_weighted_values(cells: Cells) -> tuple[float, float]:
    """Return the weighted sum of the values and the sum of the weights."""
    weights = _get_weights(cells)
    return float(cells.values @ weights), float(weights.sum())


def solve_user_biases(
    cells: Cells, biases: Biases, combinations: np.ndarray, damping: float
) -> np.ndarray:
    """Return the biases of the users in ``cells``, with all other biases fixed."""
    residuals = subtract_biases(cells, biases, combinations, np.zeros(cells.n_users, np.float32))
    sums, weight_sums = _sum_by_code(
        cells.compute_row_indices(), residuals.values, _get_weights(cells), cells.n_users
    )
    return (sums / (weight_sums + damping)).astype(np.float32)


def solve_item_biases(
    cells: Cells, biases: Biases, combinations: np.ndarray, damping: float
) -> np.ndarray:
    """Return the item biases, with all others fixed. ``cells`` must cover all users."""
    residuals = subtract_biases(cells, biases, combinations, biases.users)
    sums, weight_sums = _sum_by_code(
        cells.items, residuals.values, _get_weights(cells), len(biases.items)
    )
    return ((sums + weight_sums * biases.items) / (weight_sums + damping)).astype(np.float32)


def compute_residuals(
    cells: Cells, user_biases: np.ndarray, estimate: BiasEstimate, combinations: np.ndarray
) -> Cells:
    """Return ``cells`` with the mean and all biases subtracted from the values."""
    return subtract_biases(cells, estimate.biases, combinations, user_biases)


def solve_block_user_biases(
    cells: Cells, estimate: BiasEstimate, combinations: np.ndarray
) -> np.ndarray:
    """Return the block's user biases at the estimated damping."""
    return solve_user_biases(cells, estimate.biases, combinations, estimate.dampings[0])


def sum_residuals(
    cells: Cells, estimate: BiasEstimate, combinations: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Solve the block's user biases, and return its input to ``update_bias_estimate``.

    The result holds the residual and weight sums per item, the same per context combination, the
    variance statistics of the user biases, and the squared error.
    """
    users, weights = solve_block_user_biases(cells, estimate, combinations), _get_weights(cells)
    residuals = compute_residuals(cells, users, estimate, combinations).values
    weight_sums = np.bincount(cells.compute_row_indices(), weights, cells.n_users)
    # Variation within a (user, item) pair averages out before it affects either bias.
    pair_residuals = (
        sum_by_pair(cells, residuals * weights) / sum_by_pair(cells, weights)
        if combinations.size
        else residuals
    )
    return (
        _sum_by_code(cells.items, residuals, weights, len(estimate.biases.items)),
        _sum_by_code(cells.contexts, residuals, weights, len(combinations)),
        _compute_variance_statistics(users, weight_sums, estimate.dampings[0]),
        np.array([(residuals * weights) @ pair_residuals]),
    )


def update_bias_estimate(
    estimate: BiasEstimate,
    sums: tuple[np.ndarray, ...],
    combinations: np.ndarray,
    update_items: bool,
) -> BiasEstimate:
    """Solve the item biases if ``update_items``, else the context biases; update the dampings."""
    (item_sums, item_weights), (residuals, weight_sums), user_statistics, (squared_error,) = sums
    (mean, users, items, contexts), dampings = estimate.biases, estimate.dampings
    if update_items:
        items = (item_sums + item_weights * items) / (item_weights + dampings[1])
    statistics, solved = (
        [user_statistics, _compute_variance_statistics(items, item_weights, dampings[1])],
        [],
    )
    for bias, levels, damping in zip(contexts, combinations.T, dampings[2:]):
        level_sums, level_weights = (
            np.bincount(levels, terms, len(bias)) for terms in (residuals, weight_sums)
        )
        if not update_items:
            change = (level_sums - damping * bias) / (level_weights + damping)
            bias, residuals = bias + change, residuals - weight_sums * change[levels]
        solved.append(bias.astype(np.float32))
        statistics.append(_compute_variance_statistics(bias, level_weights, damping))
    degrees_of_freedom, squared_norms = np.transpose(statistics)
    noise_variance = squared_error / max(
        weight_sums.sum() - degrees_of_freedom.sum(), 0.1 * weight_sums.sum(), 1e-30
    )
    estimated = np.clip(
        noise_variance * degrees_of_freedom / (squared_norms + 1e-30), *DAMPING_RANGE
    )
    dampings = tuple(np.where(squared_norms > 0, estimated, dampings).tolist())
    return BiasEstimate(
        Biases(mean, users, items.astype(np.float32), tuple(solved)),
        dampings,
        float(noise_variance),
    )


def _get_weights(cells: Cells) -> np.ndarray:
    return np.ones(len(cells.values)) if cells.weights is None else cells.weights.astype(float)


def _sum_by_code(
    codes: np.ndarray, values: np.ndarray, weights: np.ndarray, size: int
) -> np.ndarray:
    """Return the weighted sum of ``values`` and the sum of ``weights`` per code, as two rows."""
    return np.array([np.bincount(codes, terms, size) for terms in (values * weights, weights)])


def _compute_variance_statistics(
    biases: np.ndarray, weight_sums: np.ndarray, damping: float
) -> np.ndarray:
    """Return the effective degrees of freedom of ``biases`` and their squared norm."""
    return np.array([(weight_sums / (weight_sums + damping)).sum(), biases.astype(float) @ biases])
