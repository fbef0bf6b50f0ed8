"""A checksum of a partition that does not depend on the order of a cell's repeated events."""

import numpy as np

from daskhoals.kernels.cells import Cells
from daskhoals.kernels.jit import compile_inline, compile_kernel, require_contiguous

MULTIPLIER = np.uint64(0xD6E8FEB86659FD93)  # Odd, so that each mixing step is a bijection.


def compute_checksum(cells: Cells) -> int:
    """Sum a 64-bit hash of each entry's user, context, item, value, weight and time."""
    weights = np.empty(0, np.float32) if cells.weights is None else cells.weights
    times = np.empty(0, np.int64) if cells.times is None else cells.times
    codes = map(require_contiguous, (cells.indptr, cells.contexts, cells.items))
    float_bits = (
        require_contiguous(array, np.float32).view(np.uint32) for array in (cells.values, weights)
    )
    return int(_sum_hashes(cells.start, *codes, *float_bits, require_contiguous(times)))


@compile_inline
def _update_hash(state: np.uint64, word: int | np.integer) -> np.uint64:
    state = (state ^ np.uint64(word)) * MULTIPLIER
    state = (state ^ (state >> np.uint64(32))) * MULTIPLIER
    return state ^ (state >> np.uint64(32))


@compile_kernel
def _sum_hashes(
    start: int,
    indptr: np.ndarray,
    contexts: np.ndarray,
    items: np.ndarray,
    value_bits: np.ndarray,
    weight_bits: np.ndarray,
    times: np.ndarray,
) -> np.uint64:
    total = np.uint64(0)
    for row in range(len(indptr) - 1):
        user_hash = _update_hash(MULTIPLIER, start + row)
        for entry in range(indptr[row], indptr[row + 1]):
            state = _update_hash(user_hash, np.int64(contexts[entry]) << 32 | items[entry])
            weight = weight_bits[entry] if len(weight_bits) else 0
            state = _update_hash(state, np.int64(weight) << 32 | np.int64(value_bits[entry]))
            total += _update_hash(state, times[entry]) if len(times) else state
    return total
