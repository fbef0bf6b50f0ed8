"""An immutable matrix that stores only the rows in which it differs from another."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from daskhoals.kernels.cells import Cells
from daskhoals.kernels.jit import compile_kernel, require_contiguous


@dataclass(frozen=True, eq=False)
class PatchedRows:
    """A matrix whose rows come from `base`, which is never copied or written, or from `patch`.

    It supports the operations of an array that select rows. Any other use builds the whole array.

    Attributes
    ----------
    base, patch : 2-D float32 arrays of equal width
    sources : (n_rows,) int32
        For each row, its index in `base`, or the bitwise complement of its index in `patch`.
    """

    base: np.ndarray
    patch: np.ndarray
    sources: np.ndarray

    @classmethod
    def from_array(cls, base: np.ndarray) -> PatchedRows:
        """Return a matrix that equals `base`."""
        base = require_contiguous(base, np.float32)
        return cls(base, base[:0].copy(), np.arange(len(base), dtype=np.int32))

    @classmethod
    def create_zeros(cls, row_count: int, width: int) -> PatchedRows:
        """Return a matrix of zeros, which takes memory only for the rows that are assigned."""
        base = np.zeros((1, width), np.float32)
        return cls(base, base[:0], np.zeros(row_count, np.int32))

    @property
    def is_plain(self) -> bool:
        """Whether the matrix equals `base`."""
        return not len(self.patch) and len(self.base) == len(self.sources)

    def merge_patch(self) -> PatchedRows:
        """Return an equal matrix without a patch, unless it is from `create_zeros`."""
        return self if len(self.base) == 1 < len(self) else PatchedRows.from_array(self.array)

    def __reduce__(self) -> tuple[Any, ...]:
        return PatchedRows, (self.base, self.patch, self.sources)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.sources), *self.base.shape[1:]

    def __len__(self) -> int:
        return len(self.sources)

    def take(self, indices: np.ndarray, axis: int = 0) -> np.ndarray:
        """Return a copy of the rows at `indices`. `axis` must be 0."""
        assert axis == 0
        if self.is_plain:
            return self.base.take(indices, axis=0)
        sources = self.sources.take(indices)
        rows = self.base.take(sources, axis=0, mode="clip")
        is_patched = sources < 0
        rows[is_patched] = self.patch[~sources[is_patched]]
        return rows

    def __getitem__(self, key: int | np.ndarray | tuple) -> np.ndarray:
        indices, *others = key if isinstance(key, tuple) else (key,)
        if np.asarray(indices).dtype.kind != "i":
            return self.array[key]
        rows = self.take(np.atleast_1d(indices))
        return rows[slice(None) if np.ndim(indices) else 0, *others]

    @cached_property
    def array(self) -> np.ndarray:
        """All rows, which are `base` itself if it is plain."""
        return self.base if self.is_plain else self.take(np.arange(len(self)))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.array, dtype, copy=copy)

    def assign_rows(self, indices: np.ndarray, rows: np.ndarray) -> PatchedRows:
        """Return the matrix with `rows` at the distinct `indices`."""
        sources, added = self.sources.copy(), indices[self.sources[indices] >= 0]
        sources[added] = ~np.arange(len(self.patch), len(self.patch) + len(added))
        patch = np.concatenate([self.patch, rows[: len(added)]], dtype=np.float32)
        patch[~sources[indices]] = rows
        return replace(self, patch=patch, sources=sources)

    def reindex_rows(self, indices: np.ndarray, row_count: int) -> PatchedRows:
        """Return a matrix of `row_count` rows with these rows at `indices`, and zeros elsewhere."""
        sources, is_new = np.zeros(row_count, np.int32), np.ones(row_count, bool)
        sources[indices], is_new[indices] = self.sources, False
        zeros = np.zeros((row_count - len(self), *self.shape[1:]), self.base.dtype)
        return replace(self, sources=sources).assign_rows(np.flatnonzero(is_new), zeros)

    def sum_directions(self, cells: Cells, weights: np.ndarray, width: int) -> np.ndarray:
        """For each user, sum the first `width` columns of the cells' rows, scaled to the norm 1."""
        sums = np.zeros((cells.n_users, width), np.float32)
        arrays = self.base, self.patch, self.sources, cells.indptr, cells.items
        _sum_rows(*map(require_contiguous, arrays), require_contiguous(weights, np.float32), sums)
        return sums


@compile_kernel
def _sum_rows(
    base: np.ndarray,
    patch: np.ndarray,
    sources: np.ndarray,
    indptr: np.ndarray,
    items: np.ndarray,
    weights: np.ndarray,
    sums: np.ndarray,
) -> None:
    for user in range(len(sums)):
        total, squared_norm = sums[user], 0.0
        for cell in range(indptr[user], indptr[user + 1]):
            if weights[cell] != 0:
                source = sources[items[cell]]
                row = base[source] if source >= 0 else patch[~source]
                for component in range(len(total)):
                    total[component] += weights[cell] * row[component]
        for component in range(len(total)):
            squared_norm += np.float64(total[component]) ** 2
        scale = np.float32(squared_norm**-0.5 if squared_norm > 1e-12 else 0)
        for component in range(len(total)):
            total[component] *= scale
