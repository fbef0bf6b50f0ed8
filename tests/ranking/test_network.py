"""The nonlinear ranker and its optimizer, against finite differences and plain NumPy."""

import numpy as np
import pytest

from daskhoals.ranking.adam import MEAN_DECAY, VARIANCE_DECAY, Adam
from daskhoals.ranking.network_fitting import (
    compute_gradients,
    compute_likelihood_gains,
    compute_loss,
    fit_network,
)
from daskhoals.ranking.softmax import CandidateLists
from daskhoals.signals.network import Network, add_networks


def create_lists(rng, list_count, compute_effect):
    """The last three of each list's 12 rows are outside the network. Half lack the last."""
    features = rng.normal(3, 2, (list_count, 12, 3)).astype(np.float32)
    features[:, :, 0], features[:, -3:] = 1, 0
    base_scores = rng.normal(0, 0.1, (list_count, 12)).astype(np.float32)
    logits = 10 * base_scores + compute_effect((features - 3) / 2) * features[:, :, 0]
    is_valid = np.arange(12) < np.resize([11, 12], (list_count, 1))
    choices = np.where(is_valid, logits + rng.gumbel(size=logits.shape), -np.inf).argmax(axis=1)
    arrays = features, np.eye(12, dtype=np.float32)[choices], base_scores
    return CandidateLists(is_valid.sum(axis=1), *(array[is_valid] for array in arrays))


def create_network(rng):
    return Network(*(rng.normal(0, 0.3, shape) for shape in [3, (3, 4), 4, 4]))


def test_adam_matches_its_published_update():
    rng = np.random.default_rng(0)
    actual = rng.normal(size=(3, 2)).astype(np.float32)
    expected, mean, variance = actual.astype(float), 0, 0
    optimizer = Adam([actual], weight_decay=0.5)
    for step in range(1, 6):
        gradient = rng.normal(size=(3, 2)).astype(np.float32)
        optimizer.apply_gradients([gradient], 0.1)
        mean = MEAN_DECAY * mean + (1 - MEAN_DECAY) * gradient
        variance = VARIANCE_DECAY * variance + (1 - VARIANCE_DECAY) * gradient**2
        direction = mean / (1 - MEAN_DECAY**step) / np.sqrt(variance / (1 - VARIANCE_DECAY**step))
        expected -= 0.1 * (direction + 0.5 * expected)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_gradients_match_finite_differences():
    rng = np.random.default_rng(0)
    lists, network = create_lists(rng, 20, lambda x: x[:, :, 1]), create_network(rng)
    for index, gradient in enumerate(compute_gradients(network, lists)):
        step = 1e-6 * rng.normal(size=gradient.shape)
        losses = [
            compute_loss(network._replace(**{Network._fields[index]: parameter}), lists)
            for parameter in (network[index] + step, network[index] - step)
        ]
        assert 20 * (losses[0] - losses[1]) / 2 == pytest.approx((gradient * step).sum(), rel=1e-4)


def test_added_networks_give_the_weighted_sum():
    rng = np.random.default_rng(0)
    networks, features = [create_network(rng), create_network(rng)], rng.normal(size=(9, 3))
    expected = 0.5 * networks[0].predict(features) - 2 * networks[1].predict(features)
    np.testing.assert_allclose(add_networks(networks, [0.5, -2]).predict(features), expected)


def test_linear_fit_recovers_the_effect_in_units_of_the_base_scores():
    lists = create_lists(np.random.default_rng(0), 4000, lambda x: x[:, :, 1])
    network = fit_network(lists, None, seed=0)
    assert not network.output.size
    np.testing.assert_allclose(network.linear, [-0.15, 0.05, 0], atol=0.025)


def test_likelihood_gain_needs_an_effect_and_ignores_the_scale_of_the_base_scores():
    lists = create_lists(np.random.default_rng(0), 1000, lambda x: x[:, :, 1])
    network = fit_network(lists, None, seed=0)
    assert compute_likelihood_gains(network, lists).mean() > 0.2
    features = np.column_stack([np.ones_like(lists.offsets), lists.offsets, lists.offsets])
    scaling = network._replace(linear=np.array([0, 3, 0], np.float32))
    gains = compute_likelihood_gains(scaling, lists._replace(features=features))
    np.testing.assert_allclose(gains, 0, atol=1e-3)


def test_hidden_layer_learns_an_interaction():
    rng = np.random.default_rng(0)
    training, validation = (create_lists(rng, 600, lambda x: x[:, :, 1] * x[:, :, 2]) for _ in "ab")
    network = fit_network(training, validation, seed=0)
    points = np.array([[1, 5, 5], [1, 1, 1], [1, 5, 1], [1, 1, 5]], np.float32)
    scores = network.predict(points)
    assert scores[:2].min() > scores[2:].max() + 0.1
