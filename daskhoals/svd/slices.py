"""MI-SVD: a truncated SVD of each user x item slice, with missing entries as 0."""

import numpy as np

from daskhoals.data import Tensor
from daskhoals.data.block_passes import compute_mean_and_squared_norm, run_block_passes
from daskhoals.data.slice_stacking import stack_slices
from daskhoals.execution.map_reduce import PartitionMapper
from daskhoals.execution.progress import create_progress_bar
from daskhoals.kernels.decomposition import Decomposition, cast_to_float32
from daskhoals.svd.gram_operators import build_slice_operator, multiply_slice
from daskhoals.svd.lanczos import ZERO_EIGENVALUE_RATIO, find_leading_eigenvectors
from daskhoals.svd.unfoldings import build_slice_matrices


def fit_slice_svd(tensor: Tensor, rank: int, seed: int) -> tuple[Decomposition, float]:
    """Return the decomposition, and half its squared error over observed and missing entries."""
    sizes = tensor.shape[1], len(tensor.combinations)
    factor_pairs, loss = run_block_passes(tensor, truncate_slices, *sizes, rank, seed)
    return stack_slices(tensor, factor_pairs), loss


def truncate_slices(
    mapper: PartitionMapper, n_items: int, n_slices: int, rank: int, seed: int
) -> tuple[list[tuple[np.ndarray, np.ndarray]], float]:
    """Return the (user, item) factors of each slice, and half the total squared error."""
    factor_pairs = []
    with create_progress_bar(n_slices, "SliceSVD") as progress_bar:
        _, squared_norm = compute_mean_and_squared_norm(mapper, centered=False)
        slices = mapper.map_and_persist(build_slice_matrices, n_items, n_slices)
        for index in range(n_slices):
            eigenvalues, items = _compute_item_factor(slices, index, n_items, rank, seed)
            users = np.concatenate(slices.map(multiply_slice, [], index, items))
            factor_pairs.append((cast_to_float32(users), cast_to_float32(items)))
            squared_norm -= eigenvalues.sum()
            progress_bar.update()
    return factor_pairs, max(float(squared_norm), 0.0) / 2


def _compute_item_factor(
    slices: PartitionMapper, index: int, n_items: int, rank: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the squared singular values and right singular vectors of slice `index`.

    An empty slice gives one zero column.
    """
    item_codes, operator = build_slice_operator(slices, index, n_items)
    if not len(item_codes):
        return np.zeros(1), np.zeros((n_items, 1))
    eigenvalues, vectors = find_leading_eigenvectors(operator, len(item_codes), rank, seed)
    # Vectors beyond the slice's numerical rank are arbitrary, and would affect fold-in.
    numerical_rank = int((eigenvalues > ZERO_EIGENVALUE_RATIO * eigenvalues[0]).sum())
    items = np.zeros((n_items, max(numerical_rank, 1)))
    items[item_codes, :numerical_rank] = vectors[:, :numerical_rank]
    return eigenvalues, items
