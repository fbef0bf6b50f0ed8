"""The items that other users took shortly before or after the user's items."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from daskhoals.data.partitions import PartitionedCollection
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import CsrMatrix, look_up_values
from daskhoals.kernels.histories import order_events
from daskhoals.kernels.propagation import ItemGraphs
from daskhoals.kernels.recency import compute_recency_shares
from daskhoals.model.actions import Part, Task, sum_weights
from daskhoals.model.cooccurrence import (
    OccurrenceIndex,
    Window,
    compute_transitions,
    index_blocks,
)
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.item_table import ItemArray
from daskhoals.model.signal import ScoreTerm, Signal
from daskhoals.model.user_data import UserData

STEP_COUNT = 10  # Two items co-occur if they are within this many events of one user.
BACKWARD_WEIGHT = 0.5  # Of an item that came earlier, relative to one that followed.
EDGES_PER_ITEM = 50
NEIGHBOR_COUNT = 100  # The signal is 0 for all but a user's strongest neighbors.
# The exponent of the recency weights in each channel. With 3, the last item has most of the weight.
RECENCY_EXPONENTS = {"latest items": 0.5, "last item": 2.0}
# A sum of probabilities enters as log(1 + sum / this), the scale of a weak link.
WEAK_PROBABILITY = 0.001


@dataclass(frozen=True, eq=False)
class Neighbors(Signal):
    """The logarithm of an item's probability of occurring near the user's latest items.

    A co-occurrence counts half when it is `time_scale` seconds old.
    """

    name: ClassVar[str] = "neighbors"
    reads_cells: ClassVar[bool] = True
    has_adjustments: ClassVar[bool] = True
    time_scale: float

    def list_features(self, model: FittedModel, task: Task) -> dict[str, float | None]:
        names = (
            f"{name}, {user} user" for user in ("light", "heavy") for name in RECENCY_EXPONENTS
        )
        return {} if task == "cold" else dict.fromkeys(names, 0.3)

    def build_arrays(
        self, model: FittedModel, events: PartitionedCollection
    ) -> dict[str, ItemArray]:
        indexes = index_blocks(events, _index_events, model.n_items, model.now, self.time_scale)
        following = 1 / np.arange(1, STEP_COUNT + 1, dtype=np.float32)
        weights = np.concatenate(
            [BACKWARD_WEIGHT * following[::-1], [0], following], dtype=np.float32
        )
        transitions = compute_transitions(indexes, Window(weights, -STEP_COUNT), EDGES_PER_ITEM)
        return {self.name: ItemGraphs.from_matrices([transitions])}

    def build_term(self, model: FittedModel, parts: Sequence[Part], bias: np.ndarray) -> ScoreTerm:
        return NeighborTerm(model.items.arrays[self.name], sum_weights(parts))

    def compute_features(
        self, model: FittedModel, part: Part, users: UserData, pairs: CsrMatrix
    ) -> np.ndarray:
        items, features = _describe_neighbors(model.items.arrays[self.name], users)
        numbered = items._replace(values=np.arange(1, len(features) + 1))
        entries = look_up_values(numbered, pairs.get_row_indices(), pairs.indices).astype(np.int64)
        return np.pad(features, ((1, 0), (0, 0)))[entries]

    def split_score(
        self, model: FittedModel, parts: Sequence[Part], user: UserData, item: int
    ) -> np.ndarray:
        assert user.cells is not None
        edges = model.items.arrays[self.name].get_edge_weights(user.cells.items, item, [0])
        return (edges * _compute_channel_weights(user.cells)).sum(axis=1)


class NeighborTerm(ScoreTerm):
    """Adjusts each user's strongest neighbors."""

    def __init__(self, graphs: ItemGraphs, weights: np.ndarray) -> None:
        self.graphs, self.weights = graphs, weights.astype(np.float32)

    def compute_adjustments(self, users: UserData) -> CsrMatrix:
        items, features = _describe_neighbors(self.graphs, users)
        return items._replace(values=np.einsum("nf,f->n", features, self.weights))


def _describe_neighbors(graphs: ItemGraphs, users: UserData) -> tuple[CsrMatrix, np.ndarray]:
    """Return each user's neighbors, and a row of features for each."""
    assert users.cells is not None
    weights = _compute_channel_weights(users.cells)
    items, sums, _ = graphs.propagate_weights(
        users.cells, weights, [0] * weights.shape[1], NEIGHBOR_COUNT
    )
    levels = np.log1p(sums * np.float32(1 / WEAK_PROBABILITY))
    heavy = levels * users.compute_activities().repeat(np.diff(items.indptr), axis=0)
    return items, np.concatenate([levels - heavy, heavy], axis=1)


def _compute_channel_weights(cells: Cells) -> np.ndarray:
    """Return each cell's weight in each channel. A user's weights in a channel sum to 1."""
    exponents = np.array(list(RECENCY_EXPONENTS.values()), np.float32)
    return compute_recency_shares(cells, exponents)


def _index_events(events: Cells, item_count: int, now: int, time_scale: float) -> OccurrenceIndex:
    histories = order_events(events)
    weights = 1 / (1 + np.maximum(now - histories.times, 0) / time_scale)
    return OccurrenceIndex.from_histories(histories, weights, item_count)
