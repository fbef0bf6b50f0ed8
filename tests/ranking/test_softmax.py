"""The linear ranker against a general-purpose optimizer."""

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import log_softmax

from daskhoals.ranking.softmax import CandidateLists, fit_softmax

TRUE_WEIGHTS = np.array([2.0, -1.0, 0.5])


def draw_lists(list_count, seed=0):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 9, list_count)
    features = rng.normal(size=(sizes.sum(), 3)).astype(np.float32)
    utilities = np.split(
        features @ TRUE_WEIGHTS + rng.gumbel(size=sizes.sum()), sizes.cumsum()[:-1]
    )
    targets = [(values == values.max()) * rng.uniform(0.5, 1.5) for values in utilities]
    offsets = rng.normal(0, 0.3, sizes.sum()).astype(np.float32)
    return CandidateLists(sizes, features, np.concatenate(targets), offsets)


@pytest.mark.parametrize("nonnegative", [None, np.array([False, True, True])])
@pytest.mark.parametrize("prior", [np.array([0.5, 0.2, 0.0]), np.array([-6.0, 5.0, 0.0])])
def test_weights_match_a_general_optimizer(nonnegative, prior):
    lists = draw_lists(80)
    starts = lists.sizes.cumsum()[:-1]

    def compute_loss(weights):
        logits = np.split(lists.features @ weights + lists.offsets, starts)
        log_probabilities = np.concatenate([log_softmax(values) for values in logits])
        return -lists.targets @ log_probabilities + 1.5 * np.sum((weights - prior) ** 2)

    bounds = None if nonnegative is None else [(0 if flag else None, None) for flag in nonnegative]
    expected = minimize(compute_loss, prior, bounds=bounds).x
    actual = fit_softmax(lists, prior, 3.0, nonnegative=nonnegative)
    np.testing.assert_allclose(actual, expected, atol=0.03)


def test_prior_strength_does_not_depend_on_the_scale_of_the_features():
    lists, scales = draw_lists(60), np.array([100, 1, 0.01], np.float32)
    scaled_lists = lists._replace(features=lists.features * scales)
    expected = fit_softmax(lists, np.zeros(3), 1e-9, prior_strength=30)
    actual = fit_softmax(scaled_lists, np.zeros(3), 1e-9, prior_strength=30)
    np.testing.assert_allclose(actual * scales, expected, atol=1e-3)
    assert 0 < expected[0] < 0.7 * fit_softmax(lists, np.zeros(3), 1e-9)[0]


def test_lists_without_targets_return_the_prior():
    lists = draw_lists(5)
    lists = lists._replace(targets=0 * lists.targets)
    np.testing.assert_array_equal(fit_softmax(lists, TRUE_WEIGHTS, 1.0), TRUE_WEIGHTS)
