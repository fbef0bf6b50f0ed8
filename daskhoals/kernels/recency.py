"""The weight of each cell by its distance from its user's latest cell."""

import numpy as np

from daskhoals.kernels.cells import Cells
from daskhoals.kernels.jit import compile_kernel, require_contiguous

# Cells that are more steps back have no weight, which bounds the cost of a long history.
MAX_STEPS = 32


def compute_recency_weights(cells: Cells) -> np.ndarray:
    """Weight each cell by ``1 / (1 + steps back from its user's latest cell)``.

    Cells with one timestamp all get their mean step. A cell whose value is not positive gets 0.
    """
    assert cells.times is not None
    weights = np.zeros(len(cells.items), np.float32)
    _fill_weights(*map(require_contiguous, (cells.indptr, cells.values, cells.times)), weights)
    return weights


def compute_recency_shares(cells: Cells, exponents: np.ndarray) -> np.ndarray:
    """Return a column for each power of the recency weights, in which a user's cells sum to 1."""
    shares = np.zeros((len(cells.items), len(exponents)), np.float32)
    arrays = cells.indptr, compute_recency_weights(cells), exponents.astype(np.float32)
    _fill_shares(*map(require_contiguous, arrays), shares)
    return shares


@compile_kernel
def _fill_shares(
    indptr: np.ndarray, weights: np.ndarray, exponents: np.ndarray, shares: np.ndarray
) -> None:
    for user in range(len(indptr) - 1):
        for column in range(len(exponents)):
            total = 1e-30
            for cell in range(indptr[user], indptr[user + 1]):
                if weights[cell] > 0:
                    shares[cell, column] = weights[cell] ** exponents[column]
                    total += shares[cell, column]
            for cell in range(indptr[user], indptr[user + 1]):
                shares[cell, column] /= total


@compile_kernel
def _find_latest_times(values: np.ndarray, times: np.ndarray, latest: np.ndarray) -> np.ndarray:
    """Return the part of `latest` that holds the latest times of positive cells, descending."""
    size = 0
    for cell in range(len(times)):
        if values[cell] > 0 and (size < len(latest) or times[cell] > latest[size - 1]):
            size = min(size + 1, len(latest))
            step = size - 1
            while step > 0 and latest[step - 1] < times[cell]:
                latest[step] = latest[step - 1]
                step -= 1
            latest[step] = times[cell]
    return latest[:size]


@compile_kernel
def _get_weight(latest: np.ndarray, time: int) -> np.float32:
    later_count, tied_count = 0, 0
    for step in range(len(latest)):
        later_count += latest[step] > time
        tied_count += latest[step] == time
    return np.float32(1 / (later_count + (tied_count + 1) / 2))


@compile_kernel
def _fill_weights(
    indptr: np.ndarray, values: np.ndarray, times: np.ndarray, weights: np.ndarray
) -> None:
    buffer = np.empty(MAX_STEPS, np.int64)
    for user in range(len(indptr) - 1):
        start, stop = indptr[user], indptr[user + 1]
        latest = _find_latest_times(values[start:stop], times[start:stop], buffer)
        for cell in range(start, stop):
            if values[cell] > 0 and times[cell] >= latest[-1]:
                weights[cell] = _get_weight(latest, times[cell])
