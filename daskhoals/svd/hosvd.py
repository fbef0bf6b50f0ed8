"""Truncated higher-order SVD: Algorithm 3 of Warlop, Lazaric and Mary (2017)."""

from collections.abc import Sequence

import numpy as np

from daskhoals.data.block_passes import compute_mean_and_squared_norm
from daskhoals.execution.map_reduce import PartitionMapper
from daskhoals.execution.progress import create_progress_bar
from daskhoals.kernels.decomposition import Decomposition, build_decomposition, combine_context_rows
from daskhoals.svd.gram_operators import build_unfolding_operator, compute_partial_core
from daskhoals.svd.lanczos import find_leading_eigenvectors


def fit_hosvd(
    mapper: PartitionMapper,
    shape: Sequence[int],
    combinations: np.ndarray,
    ranks: Sequence[int],
    fill_with_mean: bool,
    seed: int,
) -> tuple[Decomposition, float]:
    """Return the decomposition, and half its squared error over observed and missing entries."""
    mean, squared_norm = compute_mean_and_squared_norm(mapper, fill_with_mean)
    factors, core = truncate_tensor(mapper, shape, combinations, mean, ranks, seed)
    loss = max(squared_norm - float(np.vdot(core, core)), 0.0) / 2
    return build_decomposition(factors, core, mean if fill_with_mean else None), loss


def truncate_tensor(
    mapper: PartitionMapper,
    shape: Sequence[int],
    combinations: np.ndarray,
    mean: float,
    ranks: Sequence[int],
    seed: int,
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return each unfolding's leading left singular vectors, and the core for those factors."""
    factors = []
    with create_progress_bar(len(shape), "HOSVD") as progress_bar:
        for mode, (size, rank) in enumerate(zip(shape, ranks)):
            operator = build_unfolding_operator(mapper, shape, combinations, mean, mode)
            _, factor = find_leading_eigenvectors(operator, size, rank, seed)
            factors.append(factor)
            progress_bar.update()
    users, items, *contexts = factors
    context_products = combine_context_rows(
        [factor[levels] for factor, levels in zip(contexts, combinations.T)], tucker=True
    )
    _, core = mapper.map_reduce(
        compute_partial_core,
        mapper.split_by_user(users),
        items,
        context_products.astype(float),
        mean,
    )
    core = core.reshape(users.shape[1], *(factor.shape[1] for factor in contexts), items.shape[1])
    return factors, np.ascontiguousarray(np.moveaxis(core, -1, 1))
