"""Compiled statistics of sparse vectors and of pairs of them.

A list of values is summarized by four moments: its count, its mean, and the sums of its squared and
cubed deviations. Raw power sums would suffer cancellation, because sparsities are close to 1.
"""

from typing import NamedTuple

import numpy as np

from daskhoals.kernels.jit import compile_kernel

# Values count as constant if their relative standard deviation is within float64 rounding error.
CONSTANT_TOLERANCE = 1e-12
NO_CORRELATION = -2.0  # A sentinel that is less than any correlation.


class SampledVectors(NamedTuple):
    """Sampled rows (or columns) of several matrices, with per-vector statistics.

    Attributes
    ----------
    matrix_ptr : (n_matrices + 1,) int64
        Each matrix's range of vectors.
    matrices, indices : (n_vectors,) int64
        The matrix of each vector, and the vector's index in that matrix.
    indptr : (n_vectors + 1,) int64
        Each vector's range of cells.
    positions, values, symbols : (nnz,) int64, float64 and int64
        Each cell's index in its vector, its value, and the histogram bin of its value.
    histograms : (n_vectors, n_symbols) float64
        The count of each symbol.
    means, scales : (n_vectors,) float64
        The mean of the zero-filled vector, and the inverse of its centered norm (0 if constant).
    length : int
        The length of every vector.
    """

    matrix_ptr: np.ndarray
    matrices: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray
    positions: np.ndarray
    values: np.ndarray
    symbols: np.ndarray
    histograms: np.ndarray
    means: np.ndarray
    scales: np.ndarray
    length: int


@compile_kernel
def _update_moments(moments: np.ndarray, row: int, value: float) -> None:
    """Add `value` to ``moments[row]`` with Welford's online update."""
    count = moments[row, 0] + 1
    delta = value - moments[row, 1]
    step = delta / count
    m2_increment = delta * step * (count - 1)
    moments[row, 0] = count
    moments[row, 1] += step
    moments[row, 3] += step * (m2_increment * (count - 2) - 3 * moments[row, 2])
    moments[row, 2] += m2_increment


@compile_kernel
def _compute_entropy_term(probability: float) -> float:
    """Return the contribution of one outcome to an entropy, in nats."""
    return -probability * np.log(probability) if 0 < probability < 1 else 0.0


@compile_kernel
def _compute_quantile(values: np.ndarray, start: int, size: int, fraction: float) -> float:
    """Interpolate a quantile of the sorted range ``values[start : start + size]``."""
    position = (size - 1) * fraction
    below = start + int(position)
    above = min(below + 1, start + size - 1)
    return values[below] + (values[above] - values[below]) * (position - int(position))


@compile_kernel
def describe_vectors(
    indptr: np.ndarray, values: np.ndarray, binned: np.ndarray, length: int
) -> np.ndarray:
    """Return the (14, 4) moments, over the vectors, of 14 statistics of their stored values.

    `values` ascend within each vector. The mode and the entropy use their `binned` equivalents. The
    statistics are in the order of the ``vec`` names in `features.NAMES`.
    """
    moments, statistics = np.zeros((14, 4)), np.zeros(14)
    for vector in range(len(indptr) - 1):
        start, stop = indptr[vector], indptr[vector + 1]
        size = stop - start
        mean = 0.0
        for cell in range(start, stop):
            mean += values[cell]
        mean /= size

        m2 = m3 = m4 = entropy = mode = 0.0
        run_length = max_run_length = 0
        for cell in range(start, stop):
            deviation = values[cell] - mean
            m2 += deviation * deviation
            m3 += deviation * deviation * deviation
            m4 += deviation * deviation * deviation * deviation
            run_length += 1
            if cell + 1 == stop or binned[cell + 1] != binned[cell]:
                entropy += _compute_entropy_term(run_length / size)
                if run_length > max_run_length:
                    max_run_length, mode = run_length, binned[cell]
                run_length = 0

        variance = skew = kurtosis = 0.0
        std = np.sqrt(m2 / size)
        if std > CONSTANT_TOLERANCE * max(1.0, abs(mean)):
            variance = m2 / (size - 1)
            skew = m3 / (m2 * std) if size > 2 else 0.0
            kurtosis = m4 * size / (m2 * m2) - 3

        statistics[0], statistics[1], statistics[2], statistics[3] = (
            size,
            1 - size / length,
            mean,
            mode,
        )
        statistics[4], statistics[5] = _compute_quantile(values, start, size, 0.5), variance
        statistics[6], statistics[7] = values[stop - 1], values[start]
        statistics[8] = _compute_quantile(values, start, size, 0.25)
        statistics[9] = _compute_quantile(values, start, size, 0.75)
        statistics[10], statistics[11], statistics[12], statistics[13] = (
            np.sqrt(variance),
            skew,
            kurtosis,
            entropy,
        )
        for function in range(14):
            _update_moments(moments, function, statistics[function])
    return moments


@compile_kernel
def insert_smallest_hashes(groups: np.ndarray, hashes: np.ndarray, smallest: np.ndarray) -> None:
    """Insert `hashes` into their groups' sorted rows of `smallest`, omitting duplicates."""
    last = smallest.shape[1] - 1
    for cell in range(len(groups)):
        group, value = groups[cell], hashes[cell]
        if value >= smallest[group, last]:
            continue
        position = 0
        while smallest[group, position] < value:
            position += 1
        if smallest[group, position] != value:
            for index in range(last, position, -1):
                smallest[group, index] = smallest[group, index - 1]
            smallest[group, position] = value


@compile_kernel
def _compute_entropies(vectors: SampledVectors, zero_filled: bool) -> np.ndarray:
    """Return each vector's entropy. With `zero_filled`, missing cells are one more symbol."""
    entropies = np.zeros(len(vectors.means))
    for vector in range(len(entropies)):
        size = vectors.indptr[vector + 1] - vectors.indptr[vector]
        total = vectors.length if zero_filled else size
        entropies[vector] = _compute_entropy_term((total - size) / total)
        for symbol in range(vectors.histograms.shape[1]):
            entropies[vector] += _compute_entropy_term(vectors.histograms[vector, symbol] / total)
    return entropies


@compile_kernel
def compare_vector_pairs(vectors: SampledVectors) -> tuple[np.ndarray, np.ndarray]:
    """Return, per matrix, the moments of the correlation and mutual information of vector pairs."""
    matrix_ptr, indptr, positions = vectors.matrix_ptr, vectors.indptr, vectors.positions
    values, symbols, histograms = vectors.values, vectors.symbols, vectors.histograms
    means, scales, length = vectors.means, vectors.scales, vectors.length
    n_matrices, n_symbols = len(matrix_ptr) - 1, histograms.shape[1]
    correlations, informations = np.zeros((n_matrices, 4)), np.zeros((n_matrices, 4))
    entropies = _compute_entropies(vectors, True)
    cell_by_position = np.zeros(length, np.int64)
    joint, marginals = np.zeros((n_symbols, n_symbols)), np.zeros((2, n_symbols))
    for matrix in range(n_matrices):
        for a in range(matrix_ptr[matrix], matrix_ptr[matrix + 1]):
            for cell in range(indptr[a], indptr[a + 1]):
                cell_by_position[positions[cell]] = cell + 1
            for b in range(a + 1, matrix_ptr[matrix + 1]):
                dot = 0.0
                n_both_missing = length - (indptr[a + 1] - indptr[a])
                for cell in range(indptr[b], indptr[b + 1]):
                    other = cell_by_position[positions[cell]] - 1
                    if other < indptr[a]:  # A stale entry from an earlier vector.
                        n_both_missing -= 1
                    else:
                        dot += values[other] * values[cell]
                        joint[symbols[other], symbols[cell]] += 1
                        marginals[0, symbols[other]] += 1
                        marginals[1, symbols[cell]] += 1

                entropy = _compute_entropy_term(n_both_missing / length)
                for symbol in range(n_symbols):
                    entropy += _compute_entropy_term(
                        (histograms[a, symbol] - marginals[0, symbol]) / length
                    )
                    entropy += _compute_entropy_term(
                        (histograms[b, symbol] - marginals[1, symbol]) / length
                    )
                    if marginals[0, symbol]:
                        for other_symbol in range(n_symbols):
                            entropy += _compute_entropy_term(joint[symbol, other_symbol] / length)
                            joint[symbol, other_symbol] = 0
                    marginals[0, symbol] = marginals[1, symbol] = 0
                _update_moments(
                    correlations,
                    matrix,
                    (dot - length * means[a] * means[b]) * scales[a] * scales[b],
                )
                _update_moments(informations, matrix, entropies[a] + entropies[b] - entropy)
    return correlations, informations


@compile_kernel
def compare_rows_with_columns(rows: SampledVectors, columns: SampledVectors) -> np.ndarray:
    """Return, per matrix, the moments of the Jensen-Shannon divergence of (row, column) pairs."""
    divergences = np.zeros((len(rows.matrix_ptr) - 1, 4))
    row_entropies, column_entropies = (
        _compute_entropies(rows, False),
        _compute_entropies(columns, False),
    )
    for matrix in range(len(divergences)):
        for a in range(rows.matrix_ptr[matrix], rows.matrix_ptr[matrix + 1]):
            weight_a = 0.5 / (rows.indptr[a + 1] - rows.indptr[a])
            for b in range(columns.matrix_ptr[matrix], columns.matrix_ptr[matrix + 1]):
                weight_b = 0.5 / (columns.indptr[b + 1] - columns.indptr[b])
                mixture_entropy = 0.0
                for symbol in range(rows.histograms.shape[1]):
                    mixture_entropy += _compute_entropy_term(
                        rows.histograms[a, symbol] * weight_a
                        + columns.histograms[b, symbol] * weight_b
                    )
                _update_moments(
                    divergences,
                    matrix,
                    mixture_entropy - (row_entropies[a] + column_entropies[b]) / 2,
                )
    return divergences


@compile_kernel
def compute_max_correlations(
    left: SampledVectors,
    right: SampledVectors,
    position_ptr: np.ndarray,
    vector_indices: np.ndarray,
    values: np.ndarray,
    same_kind: bool,
) -> np.ndarray:
    """Return the (1, 4) moments, over matrix pairs, of the maximum correlation of their vectors.

    `position_ptr`, `vector_indices` and `values` are the vectors of `right` in CSC form.
    """
    moments, n_right = np.zeros((1, 4)), len(right.means)
    dots, best = np.zeros(n_right), np.zeros(n_right)
    for matrix in range(len(left.matrix_ptr) - 1):
        first_matrix = matrix + 1 if same_kind else 0
        for b in range(n_right):
            best[b] = NO_CORRELATION
        for a in range(left.matrix_ptr[matrix], left.matrix_ptr[matrix + 1]):
            for cell in range(left.indptr[a], left.indptr[a + 1]):
                position, value = left.positions[cell], left.values[cell]
                for entry in range(position_ptr[position], position_ptr[position + 1]):
                    dots[vector_indices[entry]] += value * values[entry]
            total, scale = left.length * left.means[a], left.scales[a]
            # Intersecting slices share one vector, whose correlation with itself is skipped.
            shared_matrix, shared_index = -1 if same_kind else left.indices[a], left.matrices[a]
            for b in range(n_right):
                is_same_vector = (right.matrices[b] == shared_matrix) & (
                    right.indices[b] == shared_index
                )
                correlation = (dots[b] - total * right.means[b]) * scale * right.scales[b]
                best[b] = max(best[b], NO_CORRELATION if is_same_vector else correlation)
                dots[b] = 0.0
        for other in range(first_matrix, len(right.matrix_ptr) - 1):
            maximum = NO_CORRELATION
            for b in range(right.matrix_ptr[other], right.matrix_ptr[other + 1]):
                maximum = max(maximum, best[b])
            if maximum > NO_CORRELATION:
                _update_moments(moments, 0, maximum)
    return moments
