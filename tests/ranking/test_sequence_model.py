"""The next-item model, against a dense softmax and on sequences with a known rule."""

import numpy as np
import pytest
from scipy.special import logsumexp

from daskhoals.execution.deadline import set_deadline
from daskhoals.kernels.histories import Histories
from daskhoals.ranking.sequence_training import (
    compute_gradients,
    initialize_sequence_model,
    sample_shard,
    train_sequence_model,
)
from daskhoals.signals.sequence_model import DECAY_RATES, NORM_OFFSET, build_windows

ITEM_COUNT, LENGTH = 30, 8


def create_histories(user_count):
    """Each user takes consecutive items, from a random first one."""
    items = np.random.default_rng(0).integers(ITEM_COUNT, size=(user_count, 1)) + np.arange(LENGTH)
    times = np.tile(np.arange(LENGTH, dtype=float), user_count)
    return Histories(LENGTH * np.arange(user_count + 1), items.ravel().astype("i4") % 30, times)


def test_items_with_equal_times_share_their_weights():
    histories = Histories(np.array([0, 4]), np.arange(4, dtype=np.int32), np.array([1.0, 2, 2, 3]))
    windows = build_windows(histories, np.array([0, 4]), np.array([4, 4]))
    expected = np.array(DECAY_RATES)[:, None] ** np.arange(4)
    expected[:, 1:3] = expected[:, 1:3].mean(axis=1, keepdims=True)
    expected /= np.sqrt((expected**2).sum(axis=1, keepdims=True) + NORM_OFFSET)
    assert windows.items[0, :4].tolist() == [3, 2, 1, 0]
    np.testing.assert_allclose(windows.weights[0, :, :4], expected, atol=1e-6)
    assert not windows.weights[0, :, 4:].any()
    assert not windows.weights[1].any()


def test_gradients_match_finite_differences_of_the_full_softmax():
    rng, histories = np.random.default_rng(0), create_histories(6)
    model = initialize_sequence_model(np.arange(ITEM_COUNT), 0)
    model = model._replace(embeddings=4 * model.embeddings, output=10 * model.output)
    starts = histories.indptr[:-1]
    stops = starts + rng.integers(1, LENGTH, 6)
    shard = sample_shard(histories, starts, stops, np.ones(ITEM_COUNT), 0.2, rng)

    def compute_loss(model):
        model = type(model)(*(array.astype(float) for array in model))
        vectors = model.embeddings[shard.windows.items]
        pooled = (shard.windows.weights @ vectors).reshape(6, -1) * shard.dropout_factors
        logits = model.compute_queries(pooled)[0] @ model.embeddings.T + model.item_biases
        for row, (start, stop) in enumerate(zip(starts, stops)):
            logits[row, histories.items[start:stop]] = -np.inf
        return (logsumexp(logits, axis=1) - logits[np.arange(6), histories.items[stops]]).sum()

    for name, gradient in compute_gradients(model, shard)._asdict().items():
        step = 1e-6 * rng.normal(size=gradient.shape)
        higher, lower = (
            compute_loss(model._replace(**{name: getattr(model, name) + sign * step}))
            for sign in (1, -1)
        )
        assert (higher - lower) / 2 == pytest.approx((gradient * step).sum(), rel=0.02), name


def test_training_learns_the_successor_and_is_reproducible():
    histories, initial = create_histories(100), initialize_sequence_model(np.ones(ITEM_COUNT), 0)
    model = train_sequence_model(initial, histories, 8, 0.01, seed=0)
    logits = model.compute_next_logits(histories)
    np.put_along_axis(logits, histories.items.reshape(-1, LENGTH), -np.inf, axis=1)
    assert (logits.argmax(axis=1) == (histories.items[LENGTH - 1 :: LENGTH] + 1) % 30).all()
    with set_deadline(10_000):
        repeated = train_sequence_model(initial, histories, 8, 0.01, seed=0)
    np.testing.assert_array_equal(repeated.embeddings, model.embeddings)
    with set_deadline(-1):
        untrained = train_sequence_model(initial, histories, 8, 0.01, seed=0)
    np.testing.assert_array_equal(untrained.embeddings, initial.embeddings)
