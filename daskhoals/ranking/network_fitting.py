"""The nonlinear ranker: a network with one hidden layer, trained by a softmax over each list."""

from typing import NamedTuple

import numpy as np

from daskhoals.execution.deadline import get_remaining_seconds
from daskhoals.ranking.adam import Adam
from daskhoals.ranking.softmax import MIN_LOGIT, CandidateLists, fit_softmax
from daskhoals.signals.network import Network

# Twice as many units did not lower the validation loss on Taobao.
HIDDEN_UNIT_COUNT = 32
LEARNING_RATE, WEIGHT_DECAY, LISTS_PER_BATCH = 4e-3, 0.05, 64
# An epoch of a small training set is repeated up to this many steps, so that it can make progress.
MIN_STEPS_PER_EPOCH = 40
# Training stops after MAX_STALLED_EPOCHS epochs that lower the validation loss of a relevant item
# by less than MIN_LOSS_DECREASE. It rarely reaches MAX_EPOCHS.
MAX_EPOCHS, MAX_STALLED_EPOCHS, MIN_LOSS_DECREASE = 30, 2, 1e-3
# The result is a moving average of the parameters over about this many steps, which removes the
# noise of the constant learning rate.
AVERAGED_STEP_COUNT = 50
# The L2 penalty on the linear weights of standardized features. On the validation
# periods of 11 logs, this was better than 50.
LINEAR_PENALTY = 300.0
# The lowest weight of the base scores, relative to their own best weight. The result is divided by
# this weight, so it must stay positive.
MIN_BASE_WEIGHT = 0.05


class PaddedLists(NamedTuple):
    """Candidate lists of one length, to be scored by ``base_scores + network(features)``.

    Attributes
    ----------
    features : (n_lists, length, n_features) float32
        Column 0 is 1 for a candidate that the network scores. Other candidates have only zeros.
    base_scores, targets : (n_lists, length) float32
        `targets` is as in ``CandidateLists``.
    is_valid : (n_lists, length) bool
        False for padding.
    """

    features: np.ndarray
    base_scores: np.ndarray
    targets: np.ndarray
    is_valid: np.ndarray

    def take_lists(self, rows: np.ndarray) -> PaddedLists:
        """Return a copy of the lists in `rows`."""
        return PaddedLists(*(array[rows] for array in self))


def fit_network(training: PaddedLists, validation: PaddedLists | None, seed: int) -> Network:
    """Fit the correction to the base scores of `training`, in the units of those scores.

    The linear part is fitted first. The hidden layer is then trained for as long as the loss on
    `validation` falls and the deadline allows. Without `validation`, the result is linear.
    """
    is_scored = training.features[:, :, 0] > 0
    means, scales = _compute_moments(training.features[is_scored])
    training = _standardize_features(training, means, scales)
    base_weight, linear = _fit_linear_weights(training)
    network = Network(linear, np.zeros((len(linear), 0), np.float32), *np.zeros((2, 0), np.float32))
    if validation is not None and validation.targets.any():
        validation = _standardize_features(validation, means, scales)
        training, validation = (
            lists._replace(base_scores=base_weight * lists.base_scores)
            for lists in (training, validation)
        )
        network = _train_hidden_layer(network, training, validation, seed)

    # Column 0 is constant, so it can absorb the means.
    linear, hidden = network.linear / scales, network.hidden / scales[:, None]
    linear[0] -= means @ linear
    hidden[0] -= means @ hidden
    return Network(
        linear / base_weight, hidden, network.hidden_biases, network.output / base_weight
    )


def _compute_moments(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the scale of each column, which leave column 0 unchanged."""
    count = max(len(features), 1)
    means = (features.sum(axis=0, dtype=float) / count).astype(np.float32)
    deviations = features - means
    means[0] = 0
    # All features are logarithms or fractions, so a smaller spread is noise or a rare indicator.
    scales = np.sqrt(np.einsum("nf,nf->f", deviations, deviations) / count).clip(0.1)
    scales[0] = 1
    return means, scales


def _standardize_features(lists: PaddedLists, means: np.ndarray, scales: np.ndarray) -> PaddedLists:
    features = lists.features - means
    features *= 1 / scales
    features *= lists.features[:, :, :1]
    return lists._replace(features=features)


def _fit_linear_weights(lists: PaddedLists) -> tuple[np.float32, np.ndarray]:
    """Return the weight of the base scores and the weights of the features."""
    sizes, targets = lists.is_valid.sum(axis=1), lists.targets[lists.is_valid]
    base_scores = lists.base_scores[lists.is_valid, None]
    spread = max(float(base_scores.std()), 1e-12)
    lists_of_scores = CandidateLists(sizes, base_scores / spread, targets, np.zeros_like(targets))
    (calibration,) = fit_softmax(lists_of_scores, np.zeros(1), 1.0)
    # The base scores now are logits with the weight 1, which the penalty then favors.
    unit = np.float32(max(calibration, 0.1) / spread)
    features = np.hstack([base_scores * unit, lists.features[lists.is_valid]])
    prior = np.eye(features.shape[1])[0]
    weights = fit_softmax(
        lists_of_scores._replace(features=features), prior, LINEAR_PENALTY, nonnegative=prior > 0
    ).astype(np.float32)
    return unit * max(weights[0], np.float32(MIN_BASE_WEIGHT)), weights[1:]


def _train_hidden_layer(
    linear_network: Network, training: PaddedLists, validation: PaddedLists, seed: int
) -> Network:
    """Return the network with the lowest validation loss, which may be `linear_network`."""
    rng, (list_count, _, feature_count) = np.random.default_rng(seed), training.features.shape
    hidden = rng.normal(0, feature_count**-0.5, (feature_count, HIDDEN_UNIT_COUNT))
    network = Network(
        linear_network.linear.copy(),
        hidden.astype(np.float32),
        *np.zeros((2, HIDDEN_UNIT_COUNT), np.float32),
    )
    optimizer, average = Adam(network, WEIGHT_DECAY), Network(*map(np.copy, network))
    best, best_loss, stalled_count = linear_network, compute_loss(linear_network, validation), 0
    step_count = max(list_count // LISTS_PER_BATCH, MIN_STEPS_PER_EPOCH)
    for _ in range(MAX_EPOCHS):
        if stalled_count == MAX_STALLED_EPOCHS or get_remaining_seconds() < 0:
            break
        for rows in np.resize(rng.permutation(list_count), (step_count, LISTS_PER_BATCH)):
            gradients = compute_gradients(network, training.take_lists(rows))
            optimizer.apply_gradients(gradients, LEARNING_RATE)
            rate = np.float32(max(1 / AVERAGED_STEP_COUNT, 2 / (optimizer.step_count + 1)))
            for averaged, parameter in zip(average, network):
                averaged += rate * (parameter - averaged)
        stalled_count += 1
        if (loss := compute_loss(average, validation)) < best_loss - MIN_LOSS_DECREASE:
            best, best_loss, stalled_count = Network(*map(np.copy, average)), loss, 0
    return best


def _compute_log_probabilities(scores: np.ndarray, lists: PaddedLists) -> np.ndarray:
    logits = lists.base_scores + scores.reshape(lists.targets.shape) * lists.features[:, :, 0]
    logits[~lists.is_valid] = -np.inf
    logits = (logits - logits.max(axis=1, keepdims=True)).clip(MIN_LOGIT)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def compute_loss(network: Network, lists: PaddedLists) -> float:
    """Return the mean negative log-likelihood of the relevant candidates."""
    scores = network.predict(lists.features.reshape(lists.targets.size, -1))
    return -float(np.average(_compute_log_probabilities(scores, lists), weights=lists.targets))


def compute_gradients(network: Network, lists: PaddedLists) -> Network:
    """Return the gradient of ``compute_loss * lists.targets.sum()`` for each parameter."""
    features = lists.features.reshape(lists.targets.size, -1)
    activations = network.compute_activations(features)
    scores = features @ network.linear + activations @ network.output
    probabilities = np.exp(_compute_log_probabilities(scores, lists))
    errors = probabilities * lists.targets.sum(axis=1, keepdims=True) - lists.targets
    errors = errors.ravel() * features[:, 0]
    hidden_errors = (activations > 0) * errors[:, None]
    hidden_gradient = (features.T @ hidden_errors) * network.output
    # Column 0 is 1 wherever there is an error, so its gradient is also that of the biases.
    return Network(errors @ features, hidden_gradient, hidden_gradient[0], errors @ activations)
