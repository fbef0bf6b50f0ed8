"""The in-memory format of one partition of a sparse tensor."""

from typing import NamedTuple

import numpy as np

from daskhoals.kernels.csr import expand_indptr


class Cells(NamedTuple):
    """The observed entries (cells) of a range of users, sorted by user, combination and item.

    A combination is a distinct tuple of context levels, with one level for each context mode.

    Attributes
    ----------
    start : int
        The code of the first user.
    indptr : (n_users + 1,) int64
        The index pointer of the users' entries, starting at 0. A user may have no entries.
    contexts : (nnz,) int32
        The index of each entry's combination in ``Tensor.combinations``.
    items : (nnz,) int32
        The item code of each entry.
    values : (nnz,) float32
        The sum of the interaction values, or the mean of the ratings.
    weights : (nnz,) float32, optional
        The number of ratings in each mean. None for implicit feedback.
    times : (nnz,) int64, optional
        The time of the latest event in Unix seconds. None without a time column.
    visits : (nnz, n_half_lives) float32, optional
        In a model's history, the number of days with an event, decayed to `times` at each of the
        model's ``visit_half_lives``.
    """

    start: int
    indptr: np.ndarray
    contexts: np.ndarray
    items: np.ndarray
    values: np.ndarray
    weights: np.ndarray | None = None
    times: np.ndarray | None = None
    visits: np.ndarray | None = None

    @property
    def n_users(self) -> int:
        """The number of users in the range, including those without entries."""
        return len(self.indptr) - 1

    @property
    def stop(self) -> int:
        """The code of the last user, plus one."""
        return self.start + self.n_users

    @property
    def entry_arrays(self) -> tuple[np.ndarray | None, ...]:
        """The fields that have one element per entry, in field order."""
        return self.contexts, self.items, self.values, self.weights, self.times, self.visits

    def compute_row_indices(self) -> np.ndarray:
        """Return the int32 user index of each entry, relative to `start`."""
        return expand_indptr(self.indptr, np.int32)
