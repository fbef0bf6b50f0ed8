import numpy as np
import pytest

from daskhoals.kernels.csr import CsrMatrix, build_from_pairs
from daskhoals.kernels.mips_index import build_mips_index
from daskhoals.kernels.top_k import find_top_k, find_top_k_in_scores


def find_top_k_by_sorting(score_matrix, n):
    order = np.argsort(-score_matrix, axis=1, kind="stable")[:, :n]
    return np.where(np.take_along_axis(score_matrix, order, 1) > -np.inf, order, -1)


@pytest.mark.parametrize("seed", range(40))
def test_top_k_matches_full_sort(seed):
    """Small integers make every product exact, and ties common."""
    rng = np.random.default_rng(seed)
    n_queries, n_items = rng.choice([1, 5, 7, 193, 400]), rng.choice([1, 31, 32, 33, 500])
    rank, n = rng.choice([0, 1, 3, 17]), min(rng.choice([1, 2, 10, 1000]), n_items)
    queries = rng.integers(-3, 4, (n_queries, rank)).astype(np.float32)
    vectors = rng.integers(-2, 3, (n_items, rank)) * rng.choice([0, 1, 1, 30], (n_items, 1))
    bias = rng.choice([0, 0, 5, -7, -np.inf], n_items) if seed % 2 else np.zeros(n_items)
    excluded_mask, adjusted_mask = rng.random((2, n_queries, n_items)) < rng.choice(
        [0, 0.1, 0.9], (2, 1, 1)
    )
    adjustment_values = rng.integers(-200, 200, adjusted_mask.sum()).astype(np.float32)
    eligible_mask = rng.random((n_queries, n_items)) < 0.5 if seed % 3 == 0 else None

    score_matrix = queries @ vectors.T + bias
    score_matrix[adjusted_mask] += adjustment_values
    score_matrix[
        excluded_mask if eligible_mask is None else excluded_mask | ~eligible_mask
    ] = -np.inf
    index = build_mips_index(vectors, np.zeros(n_items))
    excluded = build_from_pairs(*np.tile(excluded_mask.nonzero(), 2), n_queries)
    adjustments = CsrMatrix(
        *build_from_pairs(*adjusted_mask.nonzero(), n_queries)[:2], adjustment_values
    )

    fused = find_top_k(
        queries, index, index.to_tile_order(bias), n, excluded, adjustments, eligible_mask
    )
    for items, scores in fused, find_top_k_in_scores(score_matrix, n):
        np.testing.assert_array_equal(items, find_top_k_by_sorting(score_matrix, n))
        is_valid = items >= 0
        np.testing.assert_array_equal(
            scores[is_valid], np.take_along_axis(score_matrix, items, 1)[is_valid]
        )


def test_pruning_keeps_an_item_that_meets_its_bound():
    rng = np.random.default_rng(0)
    direction = rng.normal(size=64).astype(np.float32)
    vectors = np.tile(direction, (200, 1))
    index = build_mips_index(vectors, np.arange(200))
    queries = rng.uniform(0.1, 9, (50, 1)).astype(np.float32) * direction
    items, _ = find_top_k(queries, index, index.to_tile_order(np.zeros(200)), 3)
    assert (items == [0, 1, 2]).all()


@pytest.mark.parametrize("scale", [1e-15, 1, 1e15])
def test_single_query_matches_batch_for_differences_below_quantization_step(scale):
    rng = np.random.default_rng(0)
    vectors = scale * (rng.normal(size=20) + 1e-3 * rng.normal(size=(900, 20)))
    index, queries = (
        build_mips_index(vectors, np.zeros(900)),
        rng.normal(size=(30, 20)).astype(np.float32),
    )
    bias = index.to_tile_order(scale * 1e-3 * rng.normal(size=900))
    single_results = [find_top_k(query[None], index, bias, 5) for query in queries]
    for single_arrays, batch_array in zip(
        zip(*single_results), find_top_k(queries, index, bias, 5)
    ):
        np.testing.assert_array_equal(np.concatenate(single_arrays), batch_array)
