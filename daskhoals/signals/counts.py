"""An item's counts by action, for a model that does not follow trends."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from daskhoals.data.partitions import PartitionedCollection
from daskhoals.kernels.block_construction import NO_TIME, merge_repeated_cells
from daskhoals.kernels.cells import Cells
from daskhoals.model.actions import Part, Task
from daskhoals.model.construction import reduce_blocks
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.item_table import ItemArray
from daskhoals.model.popularity import sum_over_contexts
from daskhoals.model.signal import ScoreTerm, Signal

# Items are also counted among these fractions of the cells, the latest: a season and a week of a
# typical log.
RECENT_FRACTIONS = (0.25, 0.05)
TIME_SAMPLE_SIZE = 100_000  # Enough cells to estimate the quantiles of the times.


@dataclass(frozen=True, eq=False)
class Counts(Signal):
    """Logarithms of an item's counts, and its lift in the requested context.

    Counts are scaled to `user_count` users, so that the weights stay valid as the log grows.
    """

    name: ClassVar[str] = "counts"
    user_count: int

    def list_count_names(self, model: FittedModel) -> list[str]:
        """Name the columns of `get_counts`."""
        return [
            "count",
            "count squared",
            *(f"{action} count" for action in model.actions.levels),
            *(f"count in the latest {fraction:.0%}" for fraction in RECENT_FRACTIONS),
        ]

    def list_features(self, model: FittedModel, task: Task) -> dict[str, float | None]:
        names = [*self.list_count_names(model), "lift in the context"]
        return {name: 0.5 if name == "count" else 0.0 for name in names}

    def build_arrays(
        self, model: FittedModel, events: PartitionedCollection
    ) -> dict[str, ItemArray]:
        counts: Any = np.zeros((model.n_items, len(RECENT_FRACTIONS)))
        if len(times := sample_cell_times(model, events)):
            starts = np.quantile(times, 1 - np.array(RECENT_FRACTIONS), method="lower")
            arguments = starts.clip(NO_TIME + 1), model.n_items
            counts = reduce_blocks(events, _count_recent_cells, sum, *arguments)
        return {"recent_counts": counts.astype(np.float32)}

    def get_scale(self, model: FittedModel) -> float:
        """Return the factor of all counts."""
        return self.user_count / max(model.user_store.active_count, 1)

    def get_counts(self, model: FittedModel) -> np.ndarray:
        """Return the cached float32 matrix of the logarithmic counts, with a row for each item."""
        if self.name not in model.items.cache:
            popularity, actions = model.popularity, model.action_index.combination_actions
            masks = [actions == action for action in range(len(model.actions.levels))]
            counts = [
                sum_over_contexts(popularity, popularity.values, mask, model.n_items)
                for mask in (np.ones(len(actions), bool), *masks)
            ]
            counts.append(model.items.arrays["recent_counts"])
            logs = np.log1p(np.column_stack(counts) * np.float32(self.get_scale(model)))
            model.items.cache[self.name] = np.insert(logs, 1, logs[:, 0] ** 2, axis=1)
        return model.items.cache[self.name]

    def build_term(self, model: FittedModel, parts: Sequence[Part], bias: np.ndarray) -> ScoreTerm:
        counts, popularity = self.get_counts(model), model.popularity
        overall, total = np.expm1(counts[:, 0]), np.zeros(model.n_items, np.float32)
        for part in parts:
            weights = (part.scale * part.weights).astype(np.float32)
            total += np.einsum("if,f->i", counts, weights[:-1])
            if weights[-1]:
                mask = model.contexts.match_combinations(part.requested)
                observed = sum_over_contexts(popularity, popularity.values, mask, model.n_items)
                observed *= np.float32(self.get_scale(model))
                expected = overall * (observed.sum() / max(overall.sum(), 1e-30))
                total += weights[-1] * (np.log1p(observed) - np.log1p(expected))
        return ScoreTerm(total)


def sample_cell_times(model: FittedModel, events: PartitionedCollection) -> np.ndarray:
    """Return the times of evenly spaced cells, or nothing if there are no times."""
    if model.schema.time is None:
        return np.zeros(0, np.int64)
    step = int(model.combination_counts.sum()) // TIME_SAMPLE_SIZE + 1
    parts = events.map(_take_times, step).gather_values()
    return np.concatenate([np.zeros(0, np.int64), *parts]).clip(max=model.now)


def _take_times(events: Cells, step: int) -> np.ndarray:
    times = merge_repeated_cells(events).times
    return np.zeros(0, np.int64) if times is None else times[::step].copy()


def _count_recent_cells(events: Cells, starts: np.ndarray, item_count: int) -> np.ndarray:
    cells = merge_repeated_cells(events)
    masks = ((cells.times >= start) & (cells.values > 0) for start in starts)
    return np.column_stack([np.bincount(cells.items[mask], minlength=item_count) for mask in masks])
