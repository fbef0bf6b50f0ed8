"""Random draws that are a hash of a seed and of codes, so that no partitioning changes them.

All of them use the SplitMix64 mixer. Seeded splits and the selector's stored metafeatures depend on
their exact values.
"""

import numpy as np

from daskhoals.kernels.cells import Cells

GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)  # SplitMix64's increment: 2**64 / golden ratio.


def _mix_bits(state: np.ndarray) -> np.ndarray:
    """The two multiplication rounds of SplitMix64, in place. They randomize the high bits."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state ^= state >> np.uint64(shift)
        state *= np.uint64(factor)
    return state


def hash_integers(values: np.ndarray) -> np.ndarray:
    """A uint64 hash of each integer, whose low bits are random too."""
    state = _mix_bits(values.astype(np.uint64))
    return state ^ (state >> np.uint64(31))


def hash_indices(mode: int, indices: np.ndarray, seed: int) -> np.ndarray:
    """uint64 keys that sort the ``indices`` of ``mode`` into a random order."""
    state = np.array([seed], np.uint64)
    for word in (np.uint64(mode), indices.astype(np.uint64), np.uint64(0)):
        state = hash_integers(state + GOLDEN_GAMMA) ^ word
    return state


def draw_uniform(seed: int, *columns: np.ndarray) -> np.ndarray:
    """A float64 in [0, 1) for each row of the integer ``columns``."""
    state = np.full(len(columns[0]), np.random.SeedSequence(int(seed)).generate_state(1, "u8")[0])
    for column in columns:
        state += column.astype(np.uint64) * GOLDEN_GAMMA
        _mix_bits(state)
    return (state >> np.uint64(11)) * 2.0**-53


def compute_pair_keys(cells: Cells) -> np.ndarray:
    """An int64 key of each cell's (user, item) pair, which is the same in any partition."""
    return (cells.compute_row_indices().astype(np.int64) + cells.start) << 32 | cells.items
