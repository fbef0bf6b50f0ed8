"""The nonlinear ranker: a network with one hidden layer, trained by a softmax over each list.

In its ``CandidateLists``, the offsets are the base scores that the network corrects. Feature 0 is 1
for a candidate that the network scores, and other candidates have only zeros.
"""

import numpy as np

from daskhoals.execution.deadline import get_remaining_seconds
from daskhoals.kernels.csr import build_indptr, locate_rows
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


def fit_network(training: CandidateLists, validation: CandidateLists | None, seed: int) -> Network:
    """Fit the correction to the base scores of `training`, in the units of those scores.

    The linear part is fitted first. The hidden layer is then trained for as long as the loss on
    `validation` falls and the deadline allows. Without `validation`, the result is linear.
    """
    means, scales = _compute_moments(training.features[training.features[:, 0] > 0])
    training = _standardize_features(training, means, scales)
    base_weight, linear = _fit_linear_weights(training)
    network = Network(linear, np.zeros((len(linear), 0), np.float32), *np.zeros((2, 0), np.float32))
    if validation is not None:
        training, validation = (
            lists._replace(offsets=base_weight * lists.offsets)
            for lists in (training, _standardize_features(validation, means, scales))
        )
        network = _train_hidden_layer(network, training, validation, seed)

    # Column 0 is constant, so it can absorb the means.
    linear, hidden = network.linear / scales, network.hidden / scales[:, None]
    linear[0] -= means @ linear
    hidden[0] -= means @ hidden
    return Network(
        linear / base_weight, hidden, network.hidden_biases, network.output / base_weight
    )


def compute_likelihood_gains(network: Network, lists: CandidateLists) -> np.ndarray:
    """Return how much `network` raises the log-likelihood of each list, each at its best scale."""
    likelihoods, zeros = [], np.zeros_like(lists.offsets)
    for scores in lists.offsets, lists.offsets + _score_rows(network, lists):
        scores = _subtract_maxima(scores, lists.sizes)
        logits = lists._replace(offsets=_calibrate_scores(scores, lists) * scores)
        terms = lists.targets * _compute_log_probabilities(zeros, logits)
        likelihoods.append(np.add.reduceat(terms, lists.sizes.cumsum() - lists.sizes))
    return likelihoods[1] - likelihoods[0]


def _score_rows(network: Network, lists: CandidateLists) -> np.ndarray:
    return network.predict(lists.features) * lists.features[:, 0]


def _calibrate_scores(scores: np.ndarray, lists: CandidateLists) -> np.float32:
    """Return the positive factor that turns `scores` into the logits of `lists`."""
    spread = max(float(scores.std()), 1e-12)
    lists = lists._replace(features=scores[:, None] / spread, offsets=np.zeros_like(scores))
    return np.float32(max(fit_softmax(lists, np.zeros(1), 1.0)[0], 0.1) / spread)


def _compute_moments(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the scale of each column, which leave column 0 unchanged."""
    count = max(len(features), 1)
    means = (features.sum(axis=0, dtype=float) / count).astype(np.float32)
    deviations = features - means
    means[0] = 0
    # All features are logarithms or fractions, so a smaller spread is noise or a rare indicator.
    scales = np.sqrt(np.einsum("nf,nf->f", deviations, deviations) / count).clip(0.1)
    scales[~deviations.any(axis=0)] = np.inf  # Nothing is known of other values of a constant.
    scales[0] = 1
    return means, scales


def _standardize_features(
    lists: CandidateLists, means: np.ndarray, scales: np.ndarray
) -> CandidateLists:
    """Standardize the features, and subtract each list's best base score from its offsets."""
    features = lists.features - means
    features *= 1 / scales
    features *= lists.features[:, :1]
    return lists._replace(features=features, offsets=_subtract_maxima(lists.offsets, lists.sizes))


def _subtract_maxima(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return values - np.maximum.reduceat(values, sizes.cumsum() - sizes).repeat(sizes)


def _sum_lists(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return for each row the sum of `values` over its list."""
    return np.add.reduceat(values, sizes.cumsum() - sizes).repeat(sizes)


def _fit_linear_weights(lists: CandidateLists) -> tuple[np.float32, np.ndarray]:
    """Return the weight of the base scores and the weights of the features."""
    # The base scores become logits with the weight 1, which the penalty then favors.
    unit = _calibrate_scores(lists.offsets, lists)
    features = np.column_stack([lists.offsets * unit, lists.features])
    lists = lists._replace(features=features, offsets=np.zeros_like(lists.offsets))
    prior = np.eye(features.shape[1])[0]
    weights = fit_softmax(lists, prior, LINEAR_PENALTY, nonnegative=prior > 0).astype(np.float32)
    return unit * max(weights[0], np.float32(MIN_BASE_WEIGHT)), weights[1:]


def _train_hidden_layer(
    linear_network: Network, training: CandidateLists, validation: CandidateLists, seed: int
) -> Network:
    """Return the network with the lowest validation loss, which may be `linear_network`."""
    rng, indptr = np.random.default_rng(seed), build_indptr(training.sizes)
    list_count, feature_count = len(training.sizes), training.features.shape[1]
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
            entries = locate_rows(indptr, rows)[1]
            arrays = (array.take(entries, axis=0) for array in training[1:])
            gradients = compute_gradients(network, CandidateLists(training.sizes[rows], *arrays))
            optimizer.apply_gradients(gradients, LEARNING_RATE)
            rate = np.float32(max(1 / AVERAGED_STEP_COUNT, 2 / (optimizer.step_count + 1)))
            for averaged, parameter in zip(average, network):
                averaged += rate * (parameter - averaged)
        stalled_count += 1
        if (loss := compute_loss(average, validation)) < best_loss - MIN_LOSS_DECREASE:
            best, best_loss, stalled_count = Network(*map(np.copy, average)), loss, 0
    return best


def _compute_log_probabilities(scores: np.ndarray, lists: CandidateLists) -> np.ndarray:
    logits = lists.offsets + scores * lists.features[:, 0]
    logits = _subtract_maxima(logits, lists.sizes).clip(MIN_LOGIT)
    return logits - np.log(_sum_lists(np.exp(logits), lists.sizes))


def compute_loss(network: Network, lists: CandidateLists) -> float:
    """Return the mean negative log-likelihood of the relevant candidates."""
    scores = network.predict(lists.features)
    return -float(np.average(_compute_log_probabilities(scores, lists), weights=lists.targets))


def compute_gradients(network: Network, lists: CandidateLists) -> Network:
    """Return the gradient of ``compute_loss * lists.targets.sum()`` for each parameter."""
    features = lists.features
    activations = network.compute_activations(features)
    scores = features @ network.linear + activations @ network.output
    probabilities = np.exp(_compute_log_probabilities(scores, lists))
    errors = probabilities * _sum_lists(lists.targets, lists.sizes) - lists.targets
    errors *= features[:, 0]
    hidden_errors = (activations > 0) * errors[:, None]
    hidden_gradient = (features.T @ hidden_errors) * network.output
    # Column 0 is 1 wherever there is an error, so its gradient is also that of the biases.
    return Network(errors @ features, hidden_gradient, hidden_gradient[0], errors @ activations)
