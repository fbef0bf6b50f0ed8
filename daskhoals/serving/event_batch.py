"""New events, read into cells that can be merged with a model's history."""

from typing import NamedTuple

import numpy as np

from daskhoals.data import Tensor
from daskhoals.data.reindexing import read_with_schema
from daskhoals.data.tensor import MAX_HALVINGS, decay_events
from daskhoals.data.time_range import TimeCluster, find_time_range, warn_about_outliers
from daskhoals.kernels.block_construction import NO_TIME
from daskhoals.kernels.cells import Cells
from daskhoals.serving.model import FittedModel, clip_times
from daskhoals.serving.type_aliases import Table


class EventBatch(NamedTuple):
    """New events in the codes of their tensor.

    `decay_factor` is the time decay of the model's cells between its latest time and the batch's.
    """

    tensor: Tensor
    cells: Cells
    time_range: tuple[int, ...] | None
    decay_factor: float

    def apply_decay(self, cells: Cells) -> Cells:
        """Decay `cells` of the model to the end of this batch."""
        return decay_cells(cells, self.decay_factor)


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


def advance_clock(
    model: FittedModel, clusters: list[TimeCluster]
) -> tuple[tuple[int, ...] | None, float]:
    """Return the model's time range extended by `clusters`, and the decay over the extension."""
    history = None
    if model.time_range:
        first, last = model.time_range
        history = TimeCluster(first, last, int(model.combination_counts.sum()))
    time_range = find_time_range(clusters, history) or None
    if time_range:
        warn_about_outliers(clusters, time_range)
    if model.half_life and model.time_range and time_range:
        return time_range, 0.5 ** ((time_range[1] - model.time_range[1]) / model.half_life)
    return time_range, 1.0


def get_latest_time(time_range: tuple[int, ...] | None) -> int:
    """Return the time that an event without one is given."""
    return time_range[1] if time_range else NO_TIME


def read_event_batch(model: FittedModel, events: Table | Tensor) -> EventBatch:
    """Read `events` with the model's schema. Events without a time get the model's latest time."""
    tensor = read_with_schema(model.schema, events)
    time_range, decay_factor = model.time_range, 1.0
    if model.schema.time and tensor.schema.time:
        time_range, decay_factor = advance_clock(model, tensor.time_clusters)
        if model.half_life and model.time_range and time_range:
            tensor = tensor.map_events(decay_events, model.half_life, *time_range)
    cells = clip_times(tensor.gather_cells(), time_range)
    if not model.schema.time:
        cells = cells._replace(times=None)
    elif cells.times is None:
        cells = cells._replace(times=np.full(len(cells.items), get_latest_time(time_range)))
    return EventBatch(tensor, cells, time_range, decay_factor)
