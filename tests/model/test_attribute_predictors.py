"""The neighbor search and the ridge regression on attributes, against dense computations."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.linear_model import Ridge

from daskhoals.model import attribute_neighbors, attribute_regression


@pytest.mark.parametrize("seed", range(3))
def test_neighbors_have_the_largest_inner_products(seed):
    rows = sparse.random_array((300, 40), density=0.15, format="csr", dtype=np.float32, rng=seed)
    index = attribute_neighbors.build_attribute_index(rows)
    neighbors, similarities = attribute_neighbors.find_neighbors(index, rows[:50], np.arange(50))
    products = (rows[:50] @ rows.T).toarray()
    np.fill_diagonal(products, 0)
    expected = np.sort(products)[:, -attribute_neighbors.NEIGHBOR_COUNT :]
    np.testing.assert_allclose(np.sort(similarities), expected, rtol=1e-5)
    actual = np.take_along_axis(products, neighbors, axis=1) * (similarities > 0)
    np.testing.assert_allclose(actual, similarities, rtol=1e-5)


def test_a_long_posting_list_is_read_from_its_largest_entries():
    values = np.random.default_rng(0).permutation(1000).astype(np.float32) + 1
    rows = sparse.csr_array(values[:, None])
    index = attribute_neighbors.build_attribute_index(rows)
    neighbors, _ = attribute_neighbors.find_neighbors(index, rows[:1], np.array([-1]), 3)
    assert sorted(values[neighbors[0]]) == [998, 999, 1000]


def test_ridge_equals_that_of_scikit_learn_and_ignores_noise():
    rng = np.random.default_rng(0)
    inputs, noise = rng.standard_normal((2, 200, 5), np.float32)
    targets, weights = inputs @ rng.standard_normal((5, 5), np.float32) + noise, rng.random(200)
    center, coefficients, mean = attribute_regression.fit_ridge(inputs, targets, weights)
    errors = [
        abs(
            Ridge(penalty).fit(inputs, targets, weights / weights.mean()).predict(inputs)
            - (mean + (inputs - center) @ coefficients)
        ).max()
        for penalty in attribute_regression.PENALTIES
    ]
    assert min(errors) < 1e-4
    assert abs(attribute_regression.fit_ridge(inputs, noise, np.ones(200))[1]).mean() < 0.03
