"""The noise-to-signal ratio of each core slice, which scales that slice's penalty.

Each user adds a term ``g_u`` to the gradient of a core slice at ``M(c) = I``. If the context has no
effect, the terms are uncorrelated, and ``|sum(g_u)|**2`` is about ``sum(|g_u|**2)``. So::

    noise = sum(|g_u|**2)
    signal = |sum(g_u)|**2 - (1 + NOISE_MARGIN) * noise
"""

import numpy as np

from daskhoals.als.kernels.context_updates import (
    ContextParameters,
    ContextProblem,
    compute_fiber_partial_sums,
)
from daskhoals.als.kernels.core_contraction import accumulate_by_row
from daskhoals.als.kernels.factors import FactorBlock, FixedFactor, eigendecompose_gram
from daskhoals.als.kernels.row_matvec import RESIDUAL
from daskhoals.kernels.unfoldings import Fibers

# A signal below this fraction of the noise is ignored. If it were fitted, the next sweep would
# measure the fitted noise as additional signal.
NOISE_MARGIN = 0.15
# Bounds of the ratio. The lower keeps some penalty on every slice; the upper in effect sets it to
# 0.
MIN_NOISE_RATIO, MAX_NOISE_RATIO = 0.5, 1e4


def compute_gradient_statistics(
    fibers: Fibers,
    users: FactorBlock,
    user_gram_and_penalty: tuple[np.ndarray, float],
    items: FixedFactor,
    model: ContextParameters,
    problem: ContextProblem,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sum of the block's gradient terms, and their squared norms per core slice."""
    assert model.core is not None
    shared_rows = users.change_basis(model.core[:, 0] @ items.basis)
    fiber_rows = np.repeat(shared_rows, np.diff(fibers.fiber_index.indptr), axis=0)
    residuals, _ = compute_fiber_partial_sums(
        fibers, fiber_rows, items, problem.objective, RESIDUAL
    )
    gram, _ = user_gram_and_penalty
    eigenvalues, basis = eigendecompose_gram(gram)
    rows = users.change_basis(basis * _compute_whitening_scales(eigenvalues))
    residuals *= _compute_whitening_scales(items.eigenvalues)
    gradient, squared_norms = np.zeros(model.core.shape), np.zeros(model.core.shape[1])
    for chunk, slice_sums in accumulate_by_row(
        residuals, fibers.fiber_index, model.build_operator(problem)
    ):
        gradient += (rows[chunk].T @ slice_sums).reshape(gradient.shape)
        slice_sums = slice_sums.reshape(-1, *gradient.shape[1:])
        squared_norms += np.einsum("uk,uk->u", rows[chunk], rows[chunk]) @ np.einsum(
            "urk,urk->ur", slice_sums, slice_sums
        )
    return gradient, squared_norms


def estimate_noise_ratios(statistics: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """Return noise / signal for each core slice except the first, as a column vector."""
    gradient, noise = statistics
    signal = (gradient**2).sum(axis=(0, 2)) - (1 + NOISE_MARGIN) * noise
    ratios = np.divide(noise, signal, out=np.full(len(noise), MAX_NOISE_RATIO), where=signal > 0)
    return ratios.clip(MIN_NOISE_RATIO, MAX_NOISE_RATIO)[1:, None]


def _compute_whitening_scales(eigenvalues: np.ndarray) -> np.ndarray:
    """Return scales that prevent the largest components from dominating the statistics."""
    return 1 / np.sqrt(eigenvalues + eigenvalues.mean() + np.float32(1e-12))
