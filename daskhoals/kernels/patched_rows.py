"""An immutable matrix that stores only the rows in which it differs from another."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike


@dataclass(frozen=True, eq=False)
class PatchedRows:
    """A matrix whose rows come from `base`, which is never copied or written, or from `patch`.

    It supports the operations of an array that select rows. Any other use builds the whole array.

    Attributes
    ----------
    base, patch : 2-D arrays of equal width
    sources : (n_rows,) int32
        For each row, its index in `base`, or the bitwise complement of its index in `patch`.
    last_column : (n_rows,) array, optional
        Replaces the last column of all rows.
    """

    base: np.ndarray
    patch: np.ndarray
    sources: np.ndarray
    last_column: np.ndarray | None = None

    @classmethod
    def from_array(cls, base: np.ndarray) -> PatchedRows:
        """Return a matrix that equals `base`."""
        return cls(base, base[:0].copy(), np.arange(len(base), dtype=np.int32))

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.sources), *self.base.shape[1:]

    def __len__(self) -> int:
        return len(self.sources)

    def take(self, indices: np.ndarray, axis: int = 0) -> np.ndarray:
        """Return a copy of the rows at `indices`. `axis` must be 0."""
        assert axis == 0
        sources = self.sources.take(indices)
        rows = self.base.take(sources, axis=0, mode="clip")
        is_patched = sources < 0
        rows[is_patched] = self.patch[~sources[is_patched]]
        if self.last_column is not None:
            rows[..., -1] = self.last_column.take(indices)
        return rows

    def __getitem__(self, key: int | np.ndarray | tuple) -> np.ndarray:
        indices, *others = key if isinstance(key, tuple) else (key,)
        if np.asarray(indices).dtype.kind != "i":
            return self._array[key]
        rows = self.take(np.atleast_1d(indices))
        return rows[slice(None) if np.ndim(indices) else 0, *others]

    @cached_property
    def _array(self) -> np.ndarray:
        return self.take(np.arange(len(self)))

    @property
    def T(self) -> np.ndarray:
        return self._array.T

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._array, dtype, copy=copy)

    def assign_rows(self, indices: np.ndarray, rows: np.ndarray) -> PatchedRows:
        """Return the matrix with `rows` at the distinct `indices`."""
        sources, added = self.sources.copy(), indices[self.sources[indices] >= 0]
        sources[added] = ~np.arange(len(self.patch), len(self.patch) + len(added))
        patch = np.concatenate([self.patch, rows[: len(added)]])
        patch[~sources[indices]] = rows
        return replace(self, patch=patch, sources=sources)

    def reindex_rows(self, indices: np.ndarray, row_count: int) -> PatchedRows:
        """Return a matrix of `row_count` rows with these rows at `indices`, and zeros elsewhere."""
        sources, is_new = np.zeros(row_count, np.int32), np.ones(row_count, bool)
        sources[indices], is_new[indices] = self.sources, False
        zeros = np.zeros((row_count - len(self), *self.shape[1:]), self.base.dtype)
        return replace(self, sources=sources).assign_rows(np.flatnonzero(is_new), zeros)
