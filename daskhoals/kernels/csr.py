"""The compressed sparse row (CSR) container, and the operations on CSR arrays.

SciPy's ``csr_array`` is not used here: it holds exactly one value array, and its constructor's
validation costs more than a single-user request. The functions that take a bare ``indptr`` also
serve records with other per-entry arrays, such as ``Cells``.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from daskhoals.kernels.jit import compile_kernel, require_contiguous

OMITTED = np.zeros(0, np.float32)  # Stands for `values` or `weights` that a matrix does not have.


class CsrMatrix(NamedTuple):
    """A sparse matrix by rows. A row's column indices may repeat, and need not be sorted.

    Attributes
    ----------
    indptr : (n_rows + 1,) int64
        Row ``r`` has the entries ``indptr[r]:indptr[r + 1]``.
    indices : (nnz,) int32
        The column index of each entry.
    values : (nnz,) float32
        Empty if only the sparsity pattern matters.
    weights : (nnz,) float32
        Empty if every weight is 1.
    """

    indptr: np.ndarray
    indices: np.ndarray
    values: np.ndarray = OMITTED
    weights: np.ndarray = OMITTED

    @property
    def n_rows(self) -> int:
        """The number of rows."""
        return len(self.indptr) - 1

    @property
    def entry_arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The fields that have one element per entry, in field order."""
        return self.indices, self.values, self.weights

    def get_row_indices(self) -> np.ndarray:
        """Return the int64 row index of each entry."""
        return expand_indptr(self.indptr)

    def compute_keys(self) -> np.ndarray:
        """Return ``row * 2**32 + column`` for each entry, as int64."""
        return self.get_row_indices() << 32 | self.indices

    def take_rows(self, rows: np.ndarray) -> CsrMatrix:
        """Return a copy of `rows`, in that order. A row index of -1 gives an empty row."""
        return self.take_entries(*locate_rows(self.indptr, rows))

    def take_entries(self, indptr: np.ndarray, entries: np.ndarray | slice) -> CsrMatrix:
        """Return the entries at the positions `entries`, divided into rows by `indptr`."""
        return CsrMatrix(
            indptr, *(array[entries] if len(array) else array for array in self.entry_arrays)
        )


def build_indptr(counts: ArrayLike) -> np.ndarray:
    """Return the int64 index pointer of rows that have `counts` entries."""
    counts = np.asarray(counts)
    indptr = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=indptr[1:])
    return indptr


def expand_indptr(indptr: np.ndarray, dtype: DTypeLike = np.int64) -> np.ndarray:
    """Return the row index of each entry."""
    return np.repeat(np.arange(len(indptr) - 1, dtype=dtype), np.diff(indptr))


def locate_rows(indptr: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index pointer of the selected `rows`, and the positions of their entries.

    A row index of -1 selects an empty row.
    """
    counts = np.where(rows < 0, 0, indptr[rows + 1] - indptr[rows])
    selected = build_indptr(counts)
    return selected, np.repeat(indptr[rows] - selected[:-1], counts) + np.arange(selected[-1])


def locate_row_range(indptr: np.ndarray, start: int, stop: int) -> tuple[np.ndarray, slice]:
    """Return the index pointer of the rows ``start:stop``, and the slice of their entries."""
    return indptr[start : stop + 1] - indptr[start], slice(indptr[start], indptr[stop])


def mark_run_boundaries(*keys: np.ndarray, indptr: np.ndarray | None = None) -> np.ndarray:
    """Return a mask of length ``nnz + 1`` that is true where a run starts, and at the end.

    A run is a maximal range of entries in which each of `keys` is constant. With `indptr`, a run
    also ends with its row.
    """
    is_boundary = np.ones(len(keys[0]) + 1, bool)
    np.not_equal(keys[0][1:], keys[0][:-1], out=is_boundary[1:-1])
    for key in keys[1:]:
        is_boundary[1:-1] |= key[1:] != key[:-1]
    if indptr is not None:
        is_boundary[indptr] = True
    return is_boundary


def find_run_boundaries(*keys: np.ndarray, indptr: np.ndarray | None = None) -> np.ndarray:
    """Return the index pointer of the runs that `mark_run_boundaries` defines."""
    return np.flatnonzero(mark_run_boundaries(*keys, indptr=indptr))


def split_rows(indptr: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split rows into runs of equal `keys`. Return their index pointer and int32 row indices."""
    boundaries = find_run_boundaries(keys, indptr=indptr)
    return boundaries, expand_indptr(np.searchsorted(boundaries, indptr), np.int32)


def build_empty_matrix(n_rows: int) -> CsrMatrix:
    """Return a matrix of `n_rows` rows and no entries."""
    return CsrMatrix(np.zeros(n_rows + 1, np.int64), np.zeros(0, np.int32))


def build_from_pairs(rows: np.ndarray, columns: np.ndarray, n_rows: int) -> CsrMatrix:
    """Return the pattern of (row, column) pairs. Pairs keep their order within a row."""
    order = np.argsort(rows, kind="stable")
    indptr = build_indptr(np.bincount(rows, minlength=n_rows))
    return CsrMatrix(indptr, columns[order].astype(np.int32))


def look_up_values(matrix: CsrMatrix, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the values at (row, column), 0 where there is no entry. Indices must be sorted."""
    keys = np.r_[matrix.compute_keys(), np.iinfo(np.int64).max]
    queries = rows.astype(np.int64) << 32 | columns
    positions, zero = np.searchsorted(keys, queries), np.float32(0)
    return np.where(keys[positions] == queries, np.r_[matrix.values, zero][positions], zero)


def slice_rows(matrix: CsrMatrix, start: int, stop: int) -> CsrMatrix:
    """Return the rows ``start:stop``, without a copy of their entries."""
    return matrix.take_entries(*locate_row_range(matrix.indptr, start, stop))


def transpose_matrix(matrix: CsrMatrix, n_columns: int, first_row: int = 0) -> CsrMatrix:
    """Return the transpose of a matrix with values, numbering its rows from `first_row`."""
    result = _allocate_matrix(np.bincount(matrix.indices, minlength=n_columns), [matrix])
    _transpose_entries(
        *map(require_contiguous, matrix), first_row, result.indptr[:-1].copy(), *result.entry_arrays
    )
    return result


def join_columns(matrices: Sequence[CsrMatrix]) -> CsrMatrix:
    """Concatenate the entries of `matrices` row by row, keeping their column indices.

    The matrices have the same number of rows, and those with entries omit the same arrays.
    """
    if len(matrices) == 1:
        return matrices[0]
    counts = [np.diff(matrix.indptr) for matrix in matrices]
    result = _allocate_matrix(sum(counts), matrices)
    cursors = result.indptr[:-1].copy()
    for matrix in matrices:
        _append_entries(*map(require_contiguous, matrix), cursors, *result.entry_arrays)
    return result


def add_matrices(left: CsrMatrix, right: CsrMatrix) -> CsrMatrix:
    """Sum two matrices whose rows have sorted, distinct indices. So do those of the result."""
    size = len(left.indices) + len(right.indices)
    indptr, indices = np.zeros_like(left.indptr), np.empty(size, np.int32)
    values = np.empty(size, np.float32)
    _merge_rows(*map(require_contiguous, (*left[:3], *right[:3])), indptr, indices, values)
    return CsrMatrix(indptr, indices[: indptr[-1]], values[: indptr[-1]])


def stack_rows(matrices: Sequence[CsrMatrix]) -> CsrMatrix:
    """Concatenate `matrices` vertically. Those with entries omit the same arrays."""
    indptrs, *arrays = zip(*matrices)
    return CsrMatrix(concatenate_indptrs(indptrs), *map(np.concatenate, arrays))


def concatenate_indptrs(indptrs: Sequence[np.ndarray]) -> np.ndarray:
    """Return the index pointer of vertically concatenated matrices."""
    return build_indptr(np.concatenate([np.diff(indptr) for indptr in indptrs]))


def renumber_keys(keys: np.ndarray, n_keys: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct `keys`, all below `n_keys`, and each key's int32 index in them."""
    if n_keys > 8 * len(keys):  # Bounds the lookup table's memory by a multiple of the input's.
        distinct, codes = np.unique(keys, return_inverse=True)
        return distinct, codes.astype(np.int32)
    present = np.zeros(n_keys, bool)
    present[keys] = True
    return np.flatnonzero(present), (np.cumsum(present, dtype=np.int32) - 1).take(keys)


def compute_divisions(costs: np.ndarray, n_partitions: int) -> np.ndarray:
    """Return the boundaries of ``min(n_partitions, len(costs))`` non-empty ranges of rows.

    Each range gets an equal fraction of the remaining total of `costs`, so that one expensive row
    skews only one range.
    """
    cumulative, divisions = np.cumsum(costs), [0]
    for remaining in range(min(n_partitions, len(costs)), 1, -1):
        assigned = cumulative[divisions[-1] - 1] if divisions[-1] else 0
        target = assigned + (cumulative[-1] - assigned) // remaining
        stop = int(np.searchsorted(cumulative, target)) + 1
        divisions.append(min(max(stop, divisions[-1] + 1), len(costs) - remaining + 1))
    return np.array([*divisions, len(costs)])


def _allocate_matrix(counts: ArrayLike, sources: Sequence[CsrMatrix]) -> CsrMatrix:
    """Return uninitialized rows of `counts` entries, with the arrays that `sources` have."""
    indptr = build_indptr(counts)
    nnz = indptr[-1]
    values = np.empty(nnz * any(len(source.values) for source in sources), np.float32)
    weights = np.empty(nnz * any(len(source.weights) for source in sources), np.float32)
    return CsrMatrix(indptr, np.empty(nnz, np.int32), values, weights)


@compile_kernel
def _transpose_entries(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    first_row: int,
    cursors: np.ndarray,
    new_indices: np.ndarray,
    new_values: np.ndarray,
    new_weights: np.ndarray,
) -> None:
    for row in range(len(indptr) - 1):
        for entry in range(indptr[row], indptr[row + 1]):
            position = cursors[indices[entry]]
            cursors[indices[entry]] = position + 1
            new_indices[position], new_values[position] = first_row + row, values[entry]
            if len(weights):
                new_weights[position] = weights[entry]


@compile_kernel
def _append_entries(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    cursors: np.ndarray,
    new_indices: np.ndarray,
    new_values: np.ndarray,
    new_weights: np.ndarray,
) -> None:
    for row in range(len(indptr) - 1):
        shift = cursors[row] - indptr[row]
        for entry in range(indptr[row], indptr[row + 1]):
            new_indices[entry + shift] = indices[entry]
            if len(values):
                new_values[entry + shift] = values[entry]
            if len(weights):
                new_weights[entry + shift] = weights[entry]
        cursors[row] = indptr[row + 1] + shift


@compile_kernel
def _merge_rows(
    left_indptr: np.ndarray,
    left_indices: np.ndarray,
    left_values: np.ndarray,
    right_indptr: np.ndarray,
    right_indices: np.ndarray,
    right_values: np.ndarray,
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
) -> None:
    left, right, entry, end = 0, 0, 0, np.iinfo(np.int32).max
    for row in range(len(indptr) - 1):
        while left < left_indptr[row + 1] or right < right_indptr[row + 1]:
            left_index = left_indices[left] if left < left_indptr[row + 1] else end
            right_index = right_indices[right] if right < right_indptr[row + 1] else end
            indices[entry], values[entry] = min(left_index, right_index), 0
            if left_index <= right_index:
                values[entry] += left_values[left]
                left += 1
            if right_index <= left_index:
                values[entry] += right_values[right]
                right += 1
            entry += 1
        indptr[row + 1] = entry
