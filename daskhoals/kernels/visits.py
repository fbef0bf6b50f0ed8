"""The decayed count of each cell, from which a model learns who returns to an item."""

from collections.abc import Sequence

import numpy as np

from daskhoals.kernels.block_construction import filter_cells
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.jit import compile_kernel, require_contiguous

# An event counts in proportion to the time since the cell's previous one, and fully after this
# long. A visit is then about a day with the item, however many clicks it had.
VISIT_SECONDS = 86_400.0


def count_visits(
    cells: Cells, events: Cells, half_lives: Sequence[float], earlier: Cells | None = None
) -> np.ndarray:
    """Return the ``visits`` of `cells`, which are the merged `earlier` cells and `events`.

    All three have the same users and are sorted. Only events with a positive value count.
    """
    rates = 1 / np.array(half_lives, float)
    visits = np.zeros((len(cells.items), len(rates)), np.float32)
    if earlier is None:
        earlier = filter_cells(cells._replace(visits=visits), np.zeros(0, bool))
    assert earlier.visits is not None
    _count_visits(
        _get_coordinates(cells),
        _get_coordinates(earlier),
        require_contiguous(earlier.visits),
        _get_coordinates(events),
        require_contiguous(events.values),
        rates,
        visits,
    )
    return visits


def _get_coordinates(cells: Cells) -> tuple[np.ndarray, ...]:
    assert cells.times is not None
    return tuple(map(require_contiguous, (cells.indptr, cells.contexts, cells.items, cells.times)))


@compile_kernel
def _count_visits(
    cells: tuple[np.ndarray, ...],
    earlier: tuple[np.ndarray, ...],
    earlier_visits: np.ndarray,
    events: tuple[np.ndarray, ...],
    event_values: np.ndarray,
    rates: np.ndarray,
    visits: np.ndarray,
) -> None:
    indptr, contexts, items, cell_times = cells
    old_indptr, old_contexts, old_items, old_times = earlier
    event_indptr, event_contexts, event_items, event_times = events
    old, event, times = 0, 0, np.empty(len(event_times))
    for user in range(len(indptr) - 1):
        for cell in range(indptr[user], indptr[user + 1]):
            item, context, latest, time_count = items[cell], contexts[cell], -1e30, 0
            if old < old_indptr[user + 1] and (old_items[old], old_contexts[old]) == (
                item,
                context,
            ):
                for column in range(len(rates)):
                    visits[cell, column] = earlier_visits[old, column]
                latest = float(old_times[old])
                old += 1
            while (
                event < event_indptr[user + 1]
                and event_items[event] == item
                and event_contexts[event] == context
            ):
                times[time_count] = event_times[event]
                time_count += event_values[event] > 0
                event += 1
            if time_count > 1:
                times[:time_count].sort()
            for index in range(time_count):
                gap = times[index] - latest  # It is negative for an event that arrives late.
                gain = min(abs(gap) / VISIT_SECONDS, 1.0)
                for column in range(len(rates)):
                    decay = np.exp2(-min(abs(gap) * rates[column], 60.0))
                    count = visits[cell, column]
                    visits[cell, column] = (
                        count * decay + gain if gap >= 0 else count + decay * gain
                    )
                latest = max(latest, times[index])
            if cell_times[cell] > latest:  # The cell's latest event is not positive.
                for column in range(len(rates)):
                    halvings = (cell_times[cell] - latest) * rates[column]
                    visits[cell, column] *= np.exp2(-min(halvings, 60.0))
