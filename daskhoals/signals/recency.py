"""The similarity of an item to the user's latest items, in the space of the item factor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from daskhoals.kernels.cells import Cells
from daskhoals.kernels.mips_index import scale_norms
from daskhoals.kernels.patched_rows import PatchedRows
from daskhoals.kernels.recency import compute_recency_weights
from daskhoals.model.actions import Part, Task, sum_weights
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.signal import ScoreTerm, Signal
from daskhoals.model.user_data import UserData


@dataclass(frozen=True, eq=False)
class Recency(Signal):
    """The cosine between an item's row and the recency-weighted sum of the user's items' rows."""

    name: ClassVar[str] = "recency"
    reads_cells: ClassVar[bool] = True

    def list_features(self, model: FittedModel, task: Task) -> dict[str, float | None]:
        return {} if task == "cold" else {"light user": 3.0, "heavy user": 1.0}

    def build_term(self, model: FittedModel, parts: Sequence[Part], bias: np.ndarray) -> ScoreTerm:
        return RecencyTerm(model.items.vectors, model.items.rank, sum_weights(parts))

    def split_score(
        self, model: FittedModel, parts: Sequence[Part], user: UserData, item: int
    ) -> np.ndarray:
        assert user.cells is not None
        (light, heavy), rank = sum_weights(parts), model.items.rank
        rows = model.items.vectors.take(np.append(user.cells.items, item))[:, :rank]
        weighted = compute_recency_weights(user.cells)[:, None] * rows[:-1]
        weight = light + (heavy - light) * user.compute_activities()[0, 0]
        return weight * (weighted @ rows[-1]) / max(np.linalg.norm(weighted.sum(axis=0)), 1e-6)


def compute_recent_vectors(cells: Cells, vectors: PatchedRows, rank: int) -> np.ndarray:
    """Return the direction of each user's latest items."""
    return vectors.sum_directions(cells, compute_recency_weights(cells), rank)


class RecencyTerm(ScoreTerm):
    """`weights` are those of a light user and of a heavy user."""

    has_queries = True

    def __init__(self, vectors: PatchedRows, rank: int, weights: np.ndarray) -> None:
        self.vectors, self.rank, (self.light, self.heavy) = vectors, rank, weights.tolist()

    def add_queries(self, users: UserData, queries: np.ndarray) -> None:
        directions = users.recent_vectors
        if directions is None:
            assert users.cells is not None
            directions = compute_recent_vectors(users.cells, self.vectors, self.rank)
        if users.has_preference is not None:
            # A row that is predicted from attributes stands in for the user's latest items too.
            predicted = scale_norms(queries[:, : self.rank])
            directions = np.where(users.has_interactions[:, None], directions, predicted)
        weights = self.light + (self.heavy - self.light) * users.compute_activities()
        queries[:, : self.rank] += weights * directions
