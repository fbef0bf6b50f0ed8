"""A neural model of the next item, given the order of a user's latest items.

The embeddings of the latest items are pooled at three rates of decay. A gate and one hidden layer
turn the pooled vectors into a query, whose products with the same embeddings are the logits.
"""

from typing import NamedTuple

import numpy as np

from daskhoals.kernels.csr import build_indptr
from daskhoals.kernels.histories import Histories
from daskhoals.kernels.jit import compile_kernel, require_contiguous

# The weight of an item falls by these factors with each step back: the first pooled vector is
# about the last item, the second is the session, and the third is the user's taste.
DECAY_RATES = (0.3, 0.75, 0.96)
WINDOW_LENGTH = 48  # The number of latest items that are pooled.
CUMULATIVE_WEIGHTS = np.pad(
    np.cumsum(np.array(DECAY_RATES)[:, None] ** np.arange(WINDOW_LENGTH), axis=1), ((0, 0), (1, 0))
)
# Added to the squared norm of the pooling weights, so that negligible weights stay negligible.
NORM_OFFSET = 0.01


class Windows(NamedTuple):
    """The items before some positions of the histories, from the latest back.

    Attributes
    ----------
    items : (n_positions, WINDOW_LENGTH) int32
    weights : (n_positions, len(DECAY_RATES), WINDOW_LENGTH) float32
        Zero for padding and for dropped items.
    """

    items: np.ndarray
    weights: np.ndarray

    def pool_embeddings(self, embeddings: np.ndarray) -> np.ndarray:
        """Return the weighted sums of `embeddings`, side by side for the rates of decay."""
        pooled = np.zeros((*self.weights.shape[:2], embeddings.shape[1]), np.float32)
        _pool_embeddings(self.items, self.weights, require_contiguous(embeddings), pooled)
        return pooled.reshape(len(pooled), pooled.shape[1] * pooled.shape[2])


class SequenceModel(NamedTuple):
    """The float32 parameters. Items are numbered by their rows in `embeddings`.

    Attributes
    ----------
    embeddings : (n_items, rank)
    item_biases : (n_items,)
    gates : (len(DECAY_RATES), rank)
    hidden : (len(DECAY_RATES) * rank, n_units)
    hidden_biases : (n_units,)
    output : (n_units, rank)
    """

    embeddings: np.ndarray
    item_biases: np.ndarray
    gates: np.ndarray
    hidden: np.ndarray
    hidden_biases: np.ndarray
    output: np.ndarray

    def compute_queries(self, pooled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the queries for the result of ``pool_embeddings``, and the hidden activations."""
        activations = pooled @ self.hidden
        activations += self.hidden_biases
        np.maximum(activations, 0, out=activations)
        gated = np.einsum("nkr,kr->nr", pooled.reshape(-1, *self.gates.shape), self.gates)
        return gated + activations @ self.output, activations

    def compute_next_logits(self, histories: Histories) -> np.ndarray:
        """Return the (n_users, n_items) logits of the item after each of `histories`."""
        windows = build_windows(histories, histories.indptr[:-1], histories.indptr[1:])
        queries, _ = self.compute_queries(windows.pool_embeddings(self.embeddings))
        logits = queries @ self.embeddings.T
        logits += self.item_biases
        return logits


def recode_histories(histories: Histories, item_rows: np.ndarray) -> Histories:
    """Replace each item by its element of `item_rows`, and drop those where that is -1."""
    rows = item_rows[histories.items].astype(np.int32)
    is_kept = rows >= 0
    indptr = build_indptr(is_kept)[histories.indptr]
    return Histories(indptr, rows[is_kept], histories.times[is_kept])


def build_windows(
    histories: Histories, starts: np.ndarray, stops: np.ndarray, keep_mask: np.ndarray | None = None
) -> Windows:
    """Weight the latest entries of each range ``starts[n]:stops[n]`` of `histories`.

    Entries with equal times share their weights, so their order has no effect. `keep_mask`, of
    shape (n, WINDOW_LENGTH), drops items during training.
    """
    items = np.zeros((len(starts), WINDOW_LENGTH), np.int32)
    weights = np.zeros((len(starts), len(DECAY_RATES), WINDOW_LENGTH), np.float32)
    keep_mask = np.ones(items.shape, bool) if keep_mask is None else keep_mask
    arrays = histories.items, histories.times, starts, stops, keep_mask, CUMULATIVE_WEIGHTS
    _fill_windows(*map(require_contiguous, arrays), items, weights)
    return Windows(items, weights)


@compile_kernel
def _fill_windows(
    history_items: np.ndarray,
    times: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    keep_mask: np.ndarray,
    cumulative_weights: np.ndarray,
    items: np.ndarray,
    weights: np.ndarray,
) -> None:
    for row in range(len(starts)):
        last, length = stops[row] - 1, min(stops[row] - starts[row], WINDOW_LENGTH)
        run_start = 0
        while run_start < length:
            run_stop = run_start + 1
            while run_stop < length and times[last - run_stop] == times[last - run_start]:
                run_stop += 1
            for rate in range(weights.shape[1]):
                total = cumulative_weights[rate, run_stop] - cumulative_weights[rate, run_start]
                weight = total / (run_stop - run_start) if total > 1e-3 else 0.0
                for step in range(run_start, run_stop):
                    items[row, step] = history_items[last - step]
                    weights[row, rate, step] = weight * keep_mask[row, step]
            run_start = run_stop
        for rate in range(weights.shape[1]):
            squared_norm = np.float32(NORM_OFFSET)
            for step in range(length):
                squared_norm += weights[row, rate, step] ** 2
            for step in range(length):
                weights[row, rate, step] /= np.sqrt(squared_norm)


@compile_kernel
def _pool_embeddings(
    items: np.ndarray, weights: np.ndarray, embeddings: np.ndarray, pooled: np.ndarray
) -> None:
    for row in range(len(items)):
        for rate in range(weights.shape[1]):
            total = pooled[row, rate]
            for step in range(items.shape[1]):
                weight = weights[row, rate, step]
                if weight != 0:
                    vector = embeddings[items[row, step]]
                    for component in range(len(total)):
                        total[component] += weight * vector[component]
