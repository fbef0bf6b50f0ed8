"""Products with the Gram matrix of an unfolding or a slice, with one task per partition."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from daskhoals.execution.map_reduce import PartitionMapper
from daskhoals.kernels.cells import Cells
from daskhoals.svd import unfoldings
from daskhoals.svd.unfoldings import UserUnfolding

type GramOperator = Callable[[np.ndarray], np.ndarray]
NO_ROWS = np.empty(0)  # The per-user part of a `map_reduce` result that has only a sum.


def build_unfolding_operator(
    mapper: PartitionMapper, shape: Sequence[int], combinations: np.ndarray, mean: float, mode: int
) -> GramOperator:
    """Return ``vectors -> X @ X.T @ vectors`` for the unfolding ``X`` of ``values - mean``."""
    if mode == 0:
        return _build_user_operator(
            mapper.map_and_persist(unfoldings.build_user_unfolding, shape[1], mean)
        )
    if mode == 1:
        columns = mapper.map_and_persist(unfoldings.build_item_unfolding, shape[1], mean)
    else:
        other_levels = np.delete(combinations, mode - 2, axis=1)
        _, other_mode_codes = np.unique(other_levels, axis=0, return_inverse=True)
        levels = combinations[:, mode - 2]
        columns = mapper.map_and_persist(
            unfoldings.build_context_unfolding, levels, other_mode_codes, shape[mode], mean
        )

    def apply_operator(vectors: np.ndarray) -> np.ndarray:
        _, products = columns.map_reduce(multiply_gram, [], vectors)
        return products

    return apply_operator


def build_slice_operator(
    slices: PartitionMapper, index: int, n_items: int
) -> tuple[np.ndarray, GramOperator]:
    """Return the item codes in slice `index`, and ``vectors -> X.T @ X @ vectors`` on them."""
    item_codes = np.unique(np.concatenate(slices.map(find_slice_items, [], index)))

    def apply_operator(vectors: np.ndarray) -> np.ndarray:
        padded_vectors = np.zeros((n_items, vectors.shape[1]))
        padded_vectors[item_codes] = vectors
        _, products = slices.map_reduce(multiply_slice_gram, [], index, padded_vectors)
        return products[item_codes]

    return item_codes, apply_operator


def _build_user_operator(unfolding: PartitionMapper) -> GramOperator:
    """Return the Gram operator of the user unfolding.

    A column can span several partitions, so a product takes two passes. Each partition transfers
    values only for its non-empty columns.
    """
    if len(unfolding.partitions) == 1 and unfolding.executor is None:
        matrix = unfolding.partitions[0].matrix
        return lambda vectors: matrix @ (matrix.T @ vectors)
    keys = unfolding.map(get_column_keys, [])
    codes, distinct_keys = pd.factorize(np.concatenate(keys))
    positions = np.split(
        codes, np.cumsum([len(partition_keys) for partition_keys in keys[:-1]], dtype=int)
    )
    summation_matrix = csr_array(
        (np.ones(len(codes)), (codes, np.arange(len(codes)))), (len(distinct_keys), len(codes))
    )

    def apply_operator(vectors: np.ndarray) -> np.ndarray:
        sums = summation_matrix @ np.concatenate(
            unfolding.map(multiply_transposed_unfolding, unfolding.split_by_user(vectors))
        )
        return np.concatenate(
            unfolding.map(
                multiply_unfolding, [(sums.take(indices, axis=0),) for indices in positions]
            )
        )

    return apply_operator


def multiply_gram(columns: csr_array, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return one partition's term of the Gram product, given its transposed unfolding."""
    return NO_ROWS, columns.T @ (columns @ vectors)


def multiply_slice_gram(
    slices: Sequence[csr_array], index: int, vectors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    return multiply_gram(slices[index], vectors)


def find_slice_items(slices: Sequence[csr_array], index: int) -> np.ndarray:
    """Return the sorted codes of the items that occur in one partition of slice `index`."""
    return np.flatnonzero(np.bincount(slices[index].indices))


def multiply_slice(slices: Sequence[csr_array], index: int, vectors: np.ndarray) -> np.ndarray:
    return slices[index] @ vectors


def get_column_keys(unfolding: UserUnfolding) -> np.ndarray:
    return unfolding.keys


def multiply_transposed_unfolding(unfolding: UserUnfolding, vectors: np.ndarray) -> np.ndarray:
    return unfolding.matrix.T @ vectors


def multiply_unfolding(unfolding: UserUnfolding, vectors: np.ndarray) -> np.ndarray:
    return unfolding.matrix @ vectors


def compute_partial_core(
    cells: Cells, users: np.ndarray, items: np.ndarray, context_products: np.ndarray, mean: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the result of `project_core` in the form that `map_reduce` sums."""
    return NO_ROWS, unfoldings.project_core(cells, users, items, context_products, mean)
