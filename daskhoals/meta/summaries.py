"""Mergeable summaries of a tensor's cells, from which its metafeatures are computed.

As in the metalearning literature, a post-function (mean, standard deviation or skewness) reduces a
list of values to one metafeature. A symbol is the index of a value's histogram bin.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse

from daskhoals.kernels.csr import expand_indptr, find_run_boundaries
from daskhoals.kernels.hashing import hash_indices
from daskhoals.kernels.jit import require_contiguous
from daskhoals.meta import vector_statistics
from daskhoals.meta.vector_statistics import CONSTANT_TOLERANCE, SampledVectors

# The number of histogram bins. Rating scales have fewer distinct values, so they are not binned.
MAX_SYMBOLS = 32


class Coordinates(NamedTuple):
    """Cells as (3, nnz) int32 user, item and context indices, and (nnz,) float32 values."""

    indices: np.ndarray
    values: np.ndarray

    def take_cells(self, entries: np.ndarray) -> Coordinates:
        """Return the cells at the indices `entries`."""
        return Coordinates(self.indices.take(entries, axis=1), self.values[entries])


def concatenate_cells(parts: Sequence[Coordinates]) -> Coordinates:
    return Coordinates(*(np.concatenate(arrays, axis=-1) for arrays in zip(*parts)))


def merge_moments(moments: np.ndarray) -> np.ndarray:
    """Merge (n_parts, ..., 4) `moments` into the (..., 3) mean, standard deviation and skewness."""
    counts, means, squares, cubes = np.moveaxis(moments, -1, 0)
    count = counts.sum(axis=0)
    mean = (counts * means).sum(axis=0) / np.maximum(count, 1)
    deviations = means - mean
    m2 = (squares + counts * deviations * deviations).sum(axis=0) / np.maximum(count, 1)
    m3 = (cubes + deviations * (3 * squares + counts * deviations * deviations)).sum(
        axis=0
    ) / np.maximum(count, 1)
    varies = np.sqrt(m2) > CONSTANT_TOLERANCE * np.maximum(1, np.abs(mean))
    sd = np.sqrt(m2 * count / np.maximum(count - 1, 1))
    skew = m3 / np.where(varies, m2, 1) ** 1.5
    return np.stack([mean, np.where(varies, sd, 0), np.where(varies & (count > 2), skew, 0)], -1)


def apply_post_functions(values: np.ndarray) -> np.ndarray:
    """Compute the post-functions along the first axis of `values`."""
    zeros = np.zeros(values.shape)
    return merge_moments(np.stack([zeros + 1, values, zeros, zeros], axis=-1))


def sketch_values(values: Sequence[np.ndarray]) -> np.ndarray:
    """Return the sorted distinct values, truncated to the first `MAX_SYMBOLS` and the maximum."""
    distinct = np.unique(np.concatenate(values)).astype(np.float64)
    return np.concatenate([distinct[:MAX_SYMBOLS], distinct[MAX_SYMBOLS:][-1:]])


def to_symbols(values: np.ndarray, sketch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the symbol of each of `values`, and the value that each symbol represents."""
    if len(sketch) <= MAX_SYMBOLS:
        return np.searchsorted(sketch, values), sketch
    low, width = sketch[0], (sketch[-1] - sketch[0]) / MAX_SYMBOLS
    symbols = np.minimum(((values - low) / width).astype(np.int64), MAX_SYMBOLS - 1)
    return symbols, low + (np.arange(MAX_SYMBOLS) + 0.5) * width


def compute_vector_moments(
    cells: Coordinates, free_mode: int, length: int, sketch: np.ndarray
) -> np.ndarray:
    """Return the moments of the statistics of the fibers along `free_mode`.

    Each fiber must be entirely in `cells`.
    """
    keys = _pack_keys(*np.delete(cells.indices, free_mode, axis=0))
    order = np.argsort(keys)
    indptr = find_run_boundaries(keys[order])
    # Sorting (vector, value) packed in one integer is many times faster than lexsort.
    bits = _to_sortable_bits(cells.values[order].view(np.int32))
    packed = (expand_indptr(indptr) << 32) + bits
    packed.sort()
    values = _to_sortable_bits(packed.astype(np.int32)).view(np.float32).astype(np.float64)
    symbols, levels = to_symbols(values, sketch)
    return vector_statistics.describe_vectors(indptr, values, levels[symbols], length)


def _to_sortable_bits(bits: np.ndarray) -> np.ndarray:
    """Map the bits of float32 values to integers with the same order. It is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def _pack_keys(major: np.ndarray, minor: np.ndarray) -> np.ndarray:
    return major.astype(np.int64) << 32 | minor


def sample_vectors(
    cells: Coordinates,
    fixed_mode: int,
    matrices: np.ndarray,
    mode: int,
    limit: int | None,
    seed: int,
) -> Coordinates:
    """In each slice in `matrices`, keep the `limit` indices of `mode` with the smallest hashes.

    Sampling the union of the partitions' samples gives the sample of the whole tensor.
    """
    matrix_positions = np.full(matrices[-1] + 2, -1, np.int32)
    matrix_positions[matrices] = np.arange(len(matrices))
    groups = matrix_positions.take(cells.indices[fixed_mode], mode="clip")
    entries = np.flatnonzero(groups >= 0)
    if limit is not None:
        groups, hashes = groups[entries], hash_indices(mode, cells.indices[mode][entries], seed)
        smallest = np.full((len(matrices), limit), np.iinfo(np.uint64).max, np.uint64)
        vector_statistics.insert_smallest_hashes(groups, hashes, smallest)
        entries = entries[hashes <= smallest[groups, -1]]
    return cells.take_cells(entries)


def to_vectors(
    cells: Coordinates, fixed_mode: int, mode: int, length: int, sketch: np.ndarray
) -> SampledVectors:
    """Group `cells` into a matrix per index of `fixed_mode`, and a vector per index of `mode`."""
    keys = _pack_keys(cells.indices[fixed_mode], cells.indices[mode])
    order = np.argsort(keys, kind="stable")
    cells, indptr = cells.take_cells(order), find_run_boundaries(keys[order])
    indices, values = cells.indices.astype(np.int64), cells.values.astype(np.float64)
    sizes, starts = np.diff(indptr), indptr[:-1]
    vector_indices = expand_indptr(indptr)

    symbols, levels = to_symbols(values, sketch)
    histograms = np.zeros((len(sizes), len(levels)))
    np.add.at(histograms, (vector_indices, symbols), 1.0)
    means = np.add.reduceat(values, starts) / length
    squared_deviations = (
        np.add.reduceat((values - means[vector_indices]) ** 2, starts) + (length - sizes) * means**2
    )
    varies = np.sqrt(squared_deviations / length) > CONSTANT_TOLERANCE * np.maximum(
        1, np.abs(means)
    )
    return SampledVectors(
        matrix_ptr=find_run_boundaries(indices[fixed_mode][starts]),
        matrices=indices[fixed_mode][starts],
        indices=indices[mode][starts],
        indptr=indptr,
        positions=indices[3 - fixed_mode - mode],
        values=values,
        symbols=symbols,
        histograms=histograms,
        means=means,
        scales=varies / np.sqrt(np.where(varies, squared_deviations, 1)),
        length=length,
    )


def describe_vector_pairs(rows: SampledVectors, columns: SampledVectors) -> np.ndarray:
    """Return the ``vpair`` features of the matrices that have a pair of vectors.

    The shape is (5 functions, 3 post-functions over pairs, 3 post-functions over matrices).
    """
    rows, columns = _require_contiguous_fields(rows), _require_contiguous_fields(columns)
    per_matrix = (
        *vector_statistics.compare_vector_pairs(rows),
        *vector_statistics.compare_vector_pairs(columns),
        vector_statistics.compare_rows_with_columns(rows, columns),
    )
    inner = [merge_moments(moments[None, moments[:, 0] > 0]) for moments in per_matrix]
    return np.stack([apply_post_functions(values) for values in inner])


def describe_matrix_pairs(
    left: SampledVectors, right: SampledVectors, same_kind: bool
) -> np.ndarray:
    """Return the post-functions, over matrix pairs, of the maximum correlation of their vectors."""
    left, right = _require_contiguous_fields(left), _require_contiguous_fields(right)
    shape = (len(right.means), right.length)
    by_position = scipy.sparse.csr_array(
        (right.values, right.positions, right.indptr), shape
    ).tocsc()
    position_ptr, vector_indices = (
        by_position.indptr.astype(np.int64),
        by_position.indices.astype(np.uint32),
    )
    return merge_moments(
        vector_statistics.compute_max_correlations(
            left, right, position_ptr, vector_indices, by_position.data, same_kind
        )
    )


def _require_contiguous_fields(vectors: SampledVectors) -> SampledVectors:
    return SampledVectors._make(
        require_contiguous(field) if isinstance(field, np.ndarray) else field for field in vectors
    )
