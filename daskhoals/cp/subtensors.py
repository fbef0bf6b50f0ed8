"""Extraction of subtensors from a partition, in time proportional to their users' entries."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from daskhoals.kernels.cells import Cells
from daskhoals.kernels.jit import compile_kernel, require_contiguous


def extract_subtensors(
    cells: Cells,
    sampled_rows: np.ndarray,
    combinations: np.ndarray,
    first_rows: np.ndarray,
    offsets: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Find the entries of `cells` in each of several subtensors.

    Parameters
    ----------
    cells : Cells
        One partition of the tensor.
    sampled_rows : (n_samples, offsets[-1]) int64
        For each subtensor, its sorted row indices in the stacked factors.
    combinations : (n_combinations, n_context_modes) int32
        The level codes of each context combination.
    first_rows : (n_modes + 1,) array
        The offset of each mode in the stacked factors.
    offsets : (n_modes + 1,) array
        The offset of each mode in a row of `sampled_rows`.

    Returns
    -------
    coordinates : (n_entries, 1 + n_modes) int32
        Each entry's sample index, followed by its index in each mode of that subtensor.
    values : (n_entries,) array
        The value of each entry.
    """
    users = sampled_rows[:, : offsets[1]] - cells.start
    capacity = np.diff(cells.indptr)[users[(users >= 0) & (users < cells.n_users)]].sum()
    coordinates, entry_indices = (
        np.empty((capacity, len(offsets)), np.int32),
        np.empty(capacity, np.int64),
    )
    arrays = (
        cells.indptr,
        cells.contexts,
        cells.items,
        combinations,
        sampled_rows,
        first_rows,
        offsets,
    )
    entry_count = _find_entries(
        int(cells.start), *map(require_contiguous, arrays), coordinates, entry_indices
    )
    return coordinates[:entry_count].copy(), cells.values[entry_indices[:entry_count]]


def merge_subtensors(
    extracts: Sequence[tuple[np.ndarray, np.ndarray]], n_samples: int, n_users: int
) -> Iterator[tuple[Cells, np.ndarray]]:
    """Yield the entries and combinations of each subtensor. Each entry has its own combination.

    `extracts` is the result of `extract_subtensors` for every partition, in order.
    """
    coordinates, values = (np.concatenate(parts) for parts in zip(*extracts))
    order = np.argsort(coordinates[:, 0], kind="stable")
    coordinates, values = coordinates[order], values[order]
    sample_indptr = np.searchsorted(coordinates[:, 0], np.arange(n_samples + 1))
    for start, stop in pairwise(sample_indptr):
        sample_coordinates = coordinates[start:stop]
        users, items = sample_coordinates[:, 1], sample_coordinates[:, 2].copy()
        levels = sample_coordinates[:, 3:]
        indptr = np.searchsorted(users, np.arange(n_users + 1))
        contexts = np.arange(len(sample_coordinates), dtype=np.int32)
        yield Cells(0, indptr, contexts, items, values[start:stop]), levels


@compile_kernel
def _find_entries(
    start: int,
    indptr: np.ndarray,
    contexts: np.ndarray,
    items: np.ndarray,
    combinations: np.ndarray,
    sampled_rows: np.ndarray,
    first_rows: np.ndarray,
    offsets: np.ndarray,
    coordinates: np.ndarray,
    entry_indices: np.ndarray,
) -> int:
    """Fill `coordinates` and `entry_indices` for `extract_subtensors`, and return their length."""
    entry_count, positions = 0, np.full(first_rows[-1], -1, np.int32)
    for sample in range(len(sampled_rows)):
        for mode in range(1, len(offsets) - 1):
            for slot in range(offsets[mode], offsets[mode + 1]):
                positions[sampled_rows[sample, slot]] = slot - offsets[mode]
        for position in range(offsets[1]):
            user = sampled_rows[sample, position] - start
            if user < 0 or user >= len(indptr) - 1:
                continue
            for cell in range(indptr[user], indptr[user + 1]):
                is_inside = True
                for mode in range(1, len(offsets) - 1):
                    code = items[cell] if mode == 1 else combinations[contexts[cell], mode - 2]
                    coordinates[entry_count, mode + 1] = positions[first_rows[mode] + code]
                    is_inside = coordinates[entry_count, mode + 1] >= 0
                    if not is_inside:
                        break
                if is_inside:
                    (
                        coordinates[entry_count, 0],
                        coordinates[entry_count, 1],
                        entry_indices[entry_count],
                    ) = sample, position, cell
                    entry_count += 1
        for row in sampled_rows[sample]:
            positions[row] = -1
    return entry_count
