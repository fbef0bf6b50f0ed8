"""Training of the next-item model by sampled softmax."""

import math
from typing import NamedTuple

import numpy as np

from daskhoals.execution.blas_threads import limit_blas_threads
from daskhoals.execution.deadline import get_remaining_seconds
from daskhoals.execution.local_executor import LocalExecutor
from daskhoals.kernels.csr import expand_indptr, mark_run_boundaries
from daskhoals.kernels.histories import Histories
from daskhoals.kernels.jit import compile_kernel
from daskhoals.ranking.adam import Adam
from daskhoals.signals.sequence_model import (
    DECAY_RATES,
    WINDOW_LENGTH,
    SequenceModel,
    Windows,
    build_windows,
)

# With these sizes, an epoch over a million events takes about 10 CPU-seconds.
RANK, HIDDEN_UNIT_COUNT, NEGATIVE_COUNT = 64, 192, 512
# A batch has this many shards, which run on threads. The count is fixed so that the result does
# not depend on the machine.
SHARD_COUNT = 2
# An epoch has about this many steps, within the bounds on the size of a shard.
STEPS_PER_EPOCH, SHARD_SIZE_RANGE = 300, (64, 512)
# The weight decay alone would shrink the parameters by a factor of e in this many epochs. Five
# epochs gave a lower hit rate on MovieLens and on Amazon's music.
DECAY_EPOCH_COUNT = 2
# The dropout rate of the pooled vectors, interpolated by the logarithm of the events per item.
# Items of the window are dropped at two thirds of that rate.
DROPOUT_EVENTS_PER_ITEM, DROPOUT_RATES = (30, 300), (0.3, 0.12)
# This many of the user's earlier items are removed from the negatives, which bounds the cost.
MAX_MASKED_ITEMS = 400
# Lower logits would give denormal products in the gradients, which are slow.
MIN_LOGIT = -25


class TrainingShard(NamedTuple):
    """Training examples with their shared negative items.

    Attributes
    ----------
    windows : Windows
    targets : (n_examples,) int32
        The item after each window.
    negatives, log_inclusions : (n_negatives,) arrays
        The sampled items, and the logarithm of the probability that each was sampled.
    negative_mask : (n_examples, n_negatives) bool
        False for the example's target and for the user's earlier items.
    dropout_factors : (n_examples, len(DECAY_RATES) * RANK) float32
    """

    windows: Windows
    targets: np.ndarray
    negatives: np.ndarray
    log_inclusions: np.ndarray
    negative_mask: np.ndarray
    dropout_factors: np.ndarray


def initialize_sequence_model(item_counts: np.ndarray, seed: int) -> SequenceModel:
    """Return small random parameters, with item biases that favor the popular items."""
    rng, width = np.random.default_rng(seed), len(DECAY_RATES) * RANK
    parameters = SequenceModel(
        embeddings=rng.normal(0, 0.05, (len(item_counts), RANK)),
        item_biases=0.5 * np.log1p(item_counts),
        gates=np.full((len(DECAY_RATES), RANK), 0.5),
        hidden=rng.normal(0, width**-0.5, (width, HIDDEN_UNIT_COUNT)),
        hidden_biases=np.zeros(HIDDEN_UNIT_COUNT),
        output=rng.normal(0, 0.01, (HIDDEN_UNIT_COUNT, RANK)),
    )
    return SequenceModel(*(array.astype(np.float32) for array in parameters))


def train_sequence_model(
    initial: SequenceModel, histories: Histories, epoch_count: float, rate: float, seed: int
) -> SequenceModel:
    """Return `initial` after training on every entry of `histories` that has a predecessor.

    The learning rate is `rate` for the first half of the training, and then falls to 0. If the
    deadline does not allow `epoch_count` epochs, the same schedule is run against the clock.
    """
    model, rng = SequenceModel(*map(np.array, initial)), np.random.default_rng(seed)
    starts = histories.indptr[expand_indptr(histories.indptr)]
    positions = np.flatnonzero(np.arange(len(starts)) > starts)
    if not len(positions):
        return model
    counts = np.bincount(histories.items, minlength=len(model.embeddings))
    # The square root is between uniform negatives, which are too easy, and popular ones.
    inclusions = np.minimum(NEGATIVE_COUNT * np.sqrt(counts + 1) / np.sqrt(counts + 1).sum(), 1)
    density = np.log(len(positions) / len(counts))
    dropout = float(np.interp(density, np.log(DROPOUT_EVENTS_PER_ITEM), DROPOUT_RATES))
    shard_size = int(np.clip(len(positions) // (STEPS_PER_EPOCH * SHARD_COUNT), *SHARD_SIZE_RANGE))
    epoch_length = math.ceil(len(positions) / (SHARD_COUNT * shard_size))
    optimizer = Adam(model, 1 / (rate * DECAY_EPOCH_COUNT * max(epoch_length, STEPS_PER_EPOCH)))
    tie_groups = mark_run_boundaries(histories.times, indptr=histories.indptr)[:-1].cumsum()

    def compute_shard_gradients(task: tuple[np.ndarray, np.random.Generator]) -> SequenceModel:
        stops, shard_rng = task
        shard = sample_shard(shuffled, starts[stops], stops, inclusions, dropout, shard_rng)
        return compute_gradients(model, shard)

    timeout, executor, shard_rngs = get_remaining_seconds(), LocalExecutor(), rng.spawn(SHARD_COUNT)
    with limit_blas_threads():
        while timeout > 0:
            # Events with equal times have no order, so each epoch sees another one.
            order = np.argsort(tie_groups + rng.random(len(starts)), kind="stable")
            shuffled = histories._replace(items=histories.items[order])
            shape = epoch_length, SHARD_COUNT, shard_size
            for batch in np.resize(rng.permutation(positions), shape):
                progress = optimizer.step_count / (epoch_count * epoch_length)
                if timeout < math.inf:
                    # The first tenth of the time is free, so that a generous limit has no effect.
                    progress = max(progress, 1 - get_remaining_seconds() / (0.9 * timeout))
                if progress >= 1:
                    return model
                gradients = executor.map(compute_shard_gradients, zip(batch, shard_rngs))
                optimizer.apply_gradients(
                    [sum(parts[1:], parts[0]) for parts in zip(*gradients)],
                    rate * min(1, 2 * (1 - progress)),
                )
    return model


def sample_shard(
    histories: Histories,
    starts: np.ndarray,
    stops: np.ndarray,
    inclusions: np.ndarray,
    dropout: float,
    rng: np.random.Generator,
) -> TrainingShard:
    """Build the examples that predict the entries `stops` from the entries ``starts:stops``."""
    keep_mask = rng.random((len(stops), WINDOW_LENGTH), np.float32) >= 2 / 3 * dropout
    negatives = np.flatnonzero(rng.random(len(inclusions)) < inclusions)
    columns = np.full(len(inclusions), -1, np.int32)
    columns[negatives] = np.arange(len(negatives))
    negative_mask = np.ones((len(stops), len(negatives)), bool)
    _mask_seen_negatives(histories.items, starts, stops, columns, negative_mask)
    is_kept = rng.random((len(stops), len(DECAY_RATES) * RANK), np.float32) >= dropout
    return TrainingShard(
        build_windows(histories, starts, stops, keep_mask),
        histories.items[stops],
        negatives,
        np.log(inclusions[negatives]).astype(np.float32),
        negative_mask,
        is_kept * np.float32(1 / (1 - dropout)),
    )


def compute_gradients(model: SequenceModel, shard: TrainingShard) -> SequenceModel:
    """Return the gradient of the summed negative log-likelihood of `shard.targets`.

    Each negative's odds are divided by its probability of inclusion, so that their sum estimates
    the sum over the whole catalog without bias.
    """
    pooled = shard.windows.pool_embeddings(model.embeddings) * shard.dropout_factors
    queries, activations = model.compute_queries(pooled)
    positives, negatives = model.embeddings[shard.targets], model.embeddings[shard.negatives]
    target_logits = np.einsum("nr,nr->n", queries, positives) + model.item_biases[shard.targets]
    errors = queries @ negatives.T
    errors += model.item_biases[shard.negatives] - shard.log_inclusions
    errors -= target_logits[:, None]
    np.exp(errors.clip(MIN_LOGIT, -MIN_LOGIT, out=errors), out=errors)
    errors *= shard.negative_mask
    odds = errors.sum(axis=1, keepdims=True)
    errors *= 1 / (1 + odds)
    target_errors = -odds / (1 + odds)

    query_errors = errors @ negatives + target_errors * positives
    hidden_errors = (query_errors @ model.output.T) * (activations > 0)
    pooled_errors = hidden_errors @ model.hidden.T
    pooled_errors += (query_errors[:, None, :] * model.gates).reshape(pooled.shape)
    pooled_errors *= shard.dropout_factors

    by_rate = len(pooled), *model.gates.shape
    embeddings = np.zeros_like(model.embeddings)
    embeddings[shard.negatives] = errors.T @ queries
    _add_to_rows(*shard.windows, pooled_errors.reshape(by_rate), embeddings)
    _add_to_rows(
        shard.targets.reshape(-1, 1),
        target_errors.reshape(-1, 1, 1),
        queries.reshape(len(queries), 1, -1),
        embeddings,
    )
    item_biases = np.bincount(shard.targets, target_errors[:, 0], len(embeddings))
    item_biases[shard.negatives] += errors.sum(axis=0)
    return SequenceModel(
        embeddings,
        item_biases.astype(np.float32),
        gates=np.einsum("nkr,nr->kr", pooled.reshape(by_rate), query_errors),
        hidden=pooled.T @ hidden_errors,
        hidden_biases=hidden_errors.sum(axis=0),
        output=activations.T @ query_errors,
    )


@compile_kernel
def _mask_seen_negatives(
    items: np.ndarray, starts: np.ndarray, stops: np.ndarray, columns: np.ndarray, mask: np.ndarray
) -> None:
    for row in range(len(stops)):
        for entry in range(max(starts[row], stops[row] - MAX_MASKED_ITEMS), stops[row] + 1):
            column = columns[items[entry]]
            if column >= 0:
                mask[row, column] = False


@compile_kernel
def _add_to_rows(
    items: np.ndarray, weights: np.ndarray, vectors: np.ndarray, totals: np.ndarray
) -> None:
    """Apply the transpose of ``Windows.pool_embeddings`` to `vectors`, and add it to `totals`."""
    for row in range(len(items)):
        for rate in range(weights.shape[1]):
            vector = vectors[row, rate]
            for step in range(items.shape[1]):
                weight = weights[row, rate, step]
                if weight != 0:
                    total = totals[items[row, step]]
                    for component in range(len(total)):
                        total[component] += weight * vector[component]
