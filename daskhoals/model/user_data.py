"""What a model knows about some users."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from daskhoals.data.tensor import MAX_HALVINGS
from daskhoals.kernels.block_construction import concatenate_blocks, filter_cells
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.item_lists import slice_users, take_users

# A user with this many cells is halfway between a light and a heavy user.
MEDIUM_CELL_COUNT = 10


class UserData(NamedTuple):
    """The factor rows, biases and history of some users. An optional field is None if absent.

    Attributes
    ----------
    rows, biases
        The users' part of the decomposition.
    counts
        The number of cells of each user.
    cells
        The history.
    recent_vectors
        What the recency signal needs from the history, in a model that keeps none.
    has_preference
        False for a user without positive feedback, such as one with only a refund, and True for a
        user without cells whose row is predicted from attributes. It defaults to ``counts > 0``.
        The other users are cold, and receive the most popular items.
    """

    rows: np.ndarray
    biases: np.ndarray | None
    counts: np.ndarray
    cells: Cells | None = None
    recent_vectors: np.ndarray | None = None
    has_preference: np.ndarray | None = None

    @classmethod
    def from_parts(cls, parts: Sequence[UserData]) -> UserData:
        """Return the users of all `parts`, in order."""

        def concatenate_field(values: Any) -> Any:
            concatenate = concatenate_blocks if isinstance(values[0], Cells) else np.concatenate
            return None if values[0] is None else concatenate(values)

        return cls(*map(concatenate_field, zip(*parts)))

    @property
    def has_interactions(self) -> np.ndarray:
        """Boolean mask of the users with cells."""
        return self.counts > 0

    @property
    def is_personalized(self) -> np.ndarray:
        """Boolean mask of the users who receive personalized scores."""
        return self.has_interactions if self.has_preference is None else self.has_preference

    def is_cold(self, codes: np.ndarray) -> np.ndarray:
        """Return a mask of the `codes` that are unknown (-1) or belong to cold users."""
        if not len(self.counts):
            return codes < 0
        mask = self.counts if self.has_preference is None else self.has_preference
        return (codes < 0) | (mask[codes] == 0)

    def has_positive_feedback(self, codes: np.ndarray) -> np.ndarray:
        """Return a mask of the `codes` whose scores come from their events, not from attributes."""
        is_known = ~self.is_cold(codes)
        return is_known & (self.counts[codes] > 0) if is_known.any() else is_known

    def compute_activities(self) -> np.ndarray:
        """Return a column from 0 (light user) to 1 (heavy user). A predicted row has 0.5."""
        counts = self.counts[:, None].astype(np.float32)
        if self.has_preference is not None:
            counts[counts == 0] = MEDIUM_CELL_COUNT
        return counts / (counts + MEDIUM_CELL_COUNT)

    def take_users(self, codes: np.ndarray) -> UserData:
        """Return a copy of the users `codes`. The code -1 gives a user without data."""
        is_missing = codes < 0
        has_missing = is_missing.any()

        def take_field(values: Any) -> Any:
            if values is None or isinstance(values, Cells):
                return values and take_users(values, codes)
            if not len(values):
                return np.zeros((len(codes), *values.shape[1:]), values.dtype)
            values = values.take(codes, axis=0)
            if has_missing:
                values[is_missing] = 0
            return values

        return UserData(*map(take_field, self))

    def decay(self, factor: float) -> UserData:
        """Return the users with their cells decayed by `factor`."""
        return self._replace(cells=self.cells and decay_cells(self.cells, factor))

    def slice_range(self, start: int, stop: int) -> UserData:
        """Return a range of users, renumbered from 0, without copying their rows or cells."""

        def slice_field(values: Any) -> Any:
            if isinstance(values, Cells):
                return slice_users(values, start, stop)
            return None if values is None else values[start:stop]

        return UserData(*map(slice_field, self))


def decay_cells(cells: Cells, decay_factor: float) -> Cells:
    """Multiply the weights of `cells`, or the values if it has none, by `decay_factor`."""
    if decay_factor == 1:
        return cells
    field = "values" if cells.weights is None else "weights"
    original = getattr(cells, field)
    # However many updates follow, an old event never underflows to an observed zero.
    min_magnitude = np.minimum(np.abs(original), np.float32(2.0**-MAX_HALVINGS))
    decayed = np.copysign(
        np.maximum(np.abs(original) * np.float32(decay_factor), min_magnitude), original
    )
    return cells._replace(**{field: decayed})


def mark_users_without_preference(users: UserData, has_preferences: bool) -> UserData:
    """Set ``has_preference`` False for a zero row and, with `has_preferences`, no positive cell."""
    # With biases, a zero factor row is a valid fit: the biases alone give the user's scores.
    has_interactions, cells = users.has_interactions, users.cells
    has_preference = has_interactions & (users.rows.any(axis=1) | (users.biases is not None))
    if has_preferences and cells and cells.values.min(initial=1) <= 0:
        has_preference &= np.diff(filter_cells(cells, cells.values > 0).indptr) > 0
    is_redundant = (has_preference == has_interactions).all()
    return users if is_redundant else users._replace(has_preference=has_preference)
