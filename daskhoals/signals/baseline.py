"""The rules of the baselines: a user's own items, or their nearest neighbors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from daskhoals.data.partitions import PartitionedCollection
from daskhoals.kernels.block_construction import merge_repeated_cells
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import CsrMatrix
from daskhoals.kernels.histories import compute_history_weights
from daskhoals.kernels.item_lists import sum_by_item
from daskhoals.kernels.propagation import ItemGraphs
from daskhoals.model.actions import Head, Part, Task
from daskhoals.model.construction import add_signals
from daskhoals.model.cooccurrence import (
    WHOLE_HISTORY,
    OccurrenceIndex,
    compute_cosines,
    index_blocks,
)
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.item_table import ItemArray
from daskhoals.model.signal import ScoreTerm, Signal
from daskhoals.model.user_data import UserData
from daskhoals.signals.popularity import Popularity

# The weight of popularity beside this signal. It is small enough to order only the items that tie.
POPULARITY_WEIGHT = 1e-6


@dataclass(frozen=True, eq=False)
class WeightedHistory(Signal):
    """The recency-weighted history, times the cosines of `n_neighbors` items if that is set."""

    name: ClassVar[str] = "weighted history"
    reads_cells: ClassVar[bool] = True
    has_adjustments: ClassVar[bool] = True
    recency: float
    n_neighbors: int | None

    def list_features(self, model: FittedModel, task: Task) -> dict[str, float | None]:
        return {"sum": 1.0}

    def build_arrays(
        self, model: FittedModel, events: PartitionedCollection
    ) -> dict[str, ItemArray]:
        if self.n_neighbors is None:
            return {}
        indexes = index_blocks(events, index_cells, model.n_items)
        cosines = compute_cosines(indexes, WHOLE_HISTORY, self.n_neighbors)
        return {"cosines": ItemGraphs.from_matrices([cosines])}

    def build_term(self, model: FittedModel, parts: Sequence[Part], bias: np.ndarray) -> ScoreTerm:
        weight = float(sum(part.weights[0] for part in parts))
        return WeightedHistoryTerm(self.recency, weight, model.items.arrays.get("cosines"))

    def split_score(
        self, model: FittedModel, parts: Sequence[Part], user: UserData, item: int
    ) -> np.ndarray:
        assert user.cells is not None
        weights = compute_history_weights(user.cells, self.recency)
        if (graphs := model.items.arrays.get("cosines")) is None:
            return weights * (user.cells.items == item)
        return weights * graphs.get_edge_weights(user.cells.items, item, [0])[:, 0]


def add_baseline(
    model: FittedModel, signal: WeightedHistory, events: PartitionedCollection
) -> FittedModel:
    """Let `model` score by `signal`, and break ties by popularity."""
    weights = {signal.name: 1.0, Popularity.name: POPULARITY_WEIGHT}
    head = Head({name: np.array([weight], np.float32) for name, weight in weights.items()})
    model = replace(model, signals=(), heads={("period", ()): head})
    return add_signals(model, [signal, Popularity()], events)


def index_cells(events: Cells, item_count: int) -> OccurrenceIndex:
    """Index the distinct items of each user in a block of `events`."""
    return OccurrenceIndex.from_cells(merge_repeated_cells(events), item_count)


class WeightedHistoryTerm(ScoreTerm):
    """Adjusts the user's own items, or all their neighbors in `graphs`."""

    def __init__(self, recency: float, weight: float, graphs: ItemGraphs | None) -> None:
        self.recency, self.weight, self.graphs = recency, np.float32(weight), graphs

    def compute_adjustments(self, users: UserData) -> CsrMatrix:
        assert users.cells is not None
        weights = self.weight * compute_history_weights(users.cells, self.recency)
        if self.graphs is None:
            return sum_by_item(users.cells, weights)
        items, sums, _ = self.graphs.propagate_weights(users.cells, weights[:, None], [0])
        return items._replace(values=sums[:, 0])
