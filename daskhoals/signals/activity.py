"""How the appeal of popular items differs between light and heavy users."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from daskhoals.data.partitions import PartitionedCollection
from daskhoals.model.actions import Part, Task, sum_weights
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.item_table import ItemArray
from daskhoals.model.signal import ScoreTerm, Signal
from daskhoals.model.user_data import UserData

# The column is divided by this in the item vectors, and multiplied by it in the queries. It has
# then little effect on either norm, by whose product the search skips items.
COLUMN_SCALE = 5.0


@dataclass(frozen=True, eq=False)
class Activity(Signal):
    """The user's centered activity, times the item's centered logarithmic count in the fit."""

    name: ClassVar[str] = "activity"

    def list_features(self, model: FittedModel, task: Task) -> dict[str, float | None]:
        return {} if task == "cold" else {"count": 0.0}

    def build_arrays(
        self, model: FittedModel, events: PartitionedCollection
    ) -> dict[str, ItemArray]:
        counts = model.item_counts
        levels = np.log1p(counts) - np.average(np.log1p(counts), weights=counts)
        return {self.name: (levels * (counts > 0) / COLUMN_SCALE).astype(np.float32)}

    def extend_vectors(
        self, model: FittedModel, codes: np.ndarray, vectors: np.ndarray
    ) -> np.ndarray:
        return np.column_stack([vectors, model.items.arrays[self.name][codes]])

    def build_term(self, model: FittedModel, parts: Sequence[Part], bias: np.ndarray) -> ScoreTerm:
        return ActivityTerm(model.items.rank, COLUMN_SCALE * float(sum_weights(parts)[0]))


class ActivityTerm(ScoreTerm):
    """Sets one `column` of the queries."""

    has_queries = True

    def __init__(self, column: int, weight: float) -> None:
        self.column, self.weight = column, weight

    def add_queries(self, users: UserData, queries: np.ndarray) -> None:
        queries[:, self.column] += self.weight * (users.compute_activities()[:, 0] - 0.5)
