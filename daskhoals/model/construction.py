"""Building a model from a tensor. Every sum over users is computed block by block."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from daskhoals.data import Tensor, Vocabulary
from daskhoals.data.partitions import PartitionedCollection
from daskhoals.kernels.block_construction import merge_repeated_cells
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.decomposition import Decomposition
from daskhoals.kernels.jit import require_contiguous
from daskhoals.kernels.objective import Objective
from daskhoals.kernels.patched_rows import PatchedRows
from daskhoals.kernels.visits import count_visits
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.item_table import ItemTable
from daskhoals.model.popularity import add_popularity, count_popularity
from daskhoals.model.sharded_segment import ShardedSegment
from daskhoals.model.signal import Scope, Signal
from daskhoals.model.user_data import UserData
from daskhoals.model.user_store import Segment, UserStore


def build_model(
    tensor: Tensor,
    decomposition: Decomposition,
    objective: Objective,
    keep_history: bool = True,
    half_life: float | None = None,
) -> FittedModel:
    """Combine `decomposition` with the labels and the history of `tensor`, without signals."""
    if half_life is None and tensor.schema.is_decayed:
        half_life = math.inf
    cells, popularity, item_count = None, None, tensor.shape[1]
    if keep_history:
        cells = clip_times(tensor.gather_cells(), tensor.time_range)
        # Arrays from a worker can be read-only, and each request would then copy them.
        arrays: list = [None if part is None else require_contiguous(part) for part in cells[1:]]
        cells = Cells(0, *arrays)
    else:
        arguments = len(tensor.combinations), item_count, bool(half_life)
        combine = partial(add_popularity, n_items=item_count)
        popularity = reduce_blocks(tensor.events, _count_block_popularity, combine, *arguments)
    biases, schema = decomposition.biases, tensor.schema._replace(is_decayed=False)
    users = UserData(decomposition.users, biases and biases.users, tensor.user_counts, cells)
    user_ids, item_ids = (Vocabulary(tensor.labels[mode]) for mode in tensor.dims[:2])
    factor = PatchedRows.from_array(decomposition.items)
    return FittedModel(
        schema,
        {mode: tensor.labels[mode] for mode in schema.context},
        tensor.combinations,
        tensor.combination_counts,
        remove_rows(decomposition),
        objective,
        UserStore.from_users(users, user_ids),
        ItemTable(
            item_ids, tensor.item_counts, factor, biases and biases.items, popularity=popularity
        ),
        time_range=tensor.time_range,
        half_life=half_life,
    )


def remove_rows(decomposition: Decomposition) -> Decomposition:
    """Return `decomposition` without any row of a user or an item."""
    users, items, contexts, core, biases = decomposition
    biases = biases and biases._replace(
        users=biases.users[:0].copy(), items=biases.items[:0].copy()
    )
    return Decomposition(users[:0].copy(), items[:0].copy(), contexts, core, biases)


def add_signals(
    model: FittedModel, signals: Sequence[Signal], events: PartitionedCollection
) -> FittedModel:
    """Append `signals` to those of `model`, with their arrays and statistics from `events`.

    `events` has the blocks of all users, in the codes of `model`. The signals get no weights.
    """
    model = replace(model, signals=(*model.signals, *signals))
    items = model.items
    if counting := [s for s in signals if type(s).count_statistics is not Signal.count_statistics]:
        arguments = counting, model.scope, model.time_range, model.visit_half_lives
        statistics = reduce_blocks(events, _count_block, add_statistics, *arguments)
        items = replace(items, statistics=items.statistics | statistics)
    for signal in signals:
        arrays = signal.build_arrays(replace(model, items=items), events)
        items = replace(items, arrays=items.arrays | arrays)
    return build_vectors(replace(model, items=items))


def add_visits(model: FittedModel, events: PartitionedCollection) -> FittedModel:
    """Give the history of a newly built `model` its ``visits``, from the blocks of `events`."""
    blocks = events.map(_count_block_visits, model.time_range, model.visit_half_lives)
    return assign_user_values(model, _assign_visits, blocks)


def assign_user_values(
    model: FittedModel, assign: Callable[[UserData, Any], UserData], blocks: PartitionedCollection
) -> FittedModel:
    """Replace the users of a newly built `model` by ``assign(users, values)``.

    `blocks` has an array of values for each partition of the tensor.
    """
    first = model.user_store.first
    if isinstance(first, ShardedSegment):
        assert first.executor is not None
        first = first.assign_values(assign, blocks.get_handles(first.executor))
    else:
        first = Segment(assign(first.users, np.concatenate(blocks.gather_values())), first.new_ids)
    return replace(model, user_store=replace(model.user_store, segments=(first,), gram=None))


def build_vectors(model: FittedModel, codes: np.ndarray | None = None) -> FittedModel:
    """Compute the search vectors of the items `codes`, or of all items."""
    items = model.items
    if all(type(signal).extend_vectors is Signal.extend_vectors for signal in model.signals):
        return model
    selected = np.arange(len(items)) if codes is None else codes
    rows = vectors = items.factor.array if codes is None else items.factor.take(codes)
    for signal in model.signals:
        vectors = signal.extend_vectors(model, selected, vectors)
    if vectors is rows:
        return model
    if codes is None:
        items = replace(items, search_vectors=PatchedRows.from_array(vectors), base_cache={})
    else:
        items = replace(items, search_vectors=items.vectors.assign_rows(codes, vectors))
    return replace(model, items=items)


def count_statistics(
    cells: Cells, signals: Sequence[Signal], scope: Scope
) -> dict[str, np.ndarray]:
    """Return the statistics of `cells` for each of `signals` that has any."""
    statistics = {signal.name: signal.count_statistics(cells, scope) for signal in signals}
    return {name: counts for name, counts in statistics.items() if counts is not None}


def add_statistics(parts: Sequence[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Sum several results of `count_statistics`."""
    return {name: sum((part[name] for part in parts[1:]), parts[0][name]) for name in parts[0]}


def reduce_blocks[Result](
    blocks: PartitionedCollection,
    function: Callable[..., Result],
    combine: Callable[[list[Any]], Result],
    *arguments: object,
) -> Result:
    """Combine ``function(block, *arguments)`` of all `blocks` on the workers that hold them."""
    executor, handles = blocks.get_location()
    return executor.gather(
        executor.tree_reduce(combine, executor.map(function, handles, *arguments))
    )


def summarize_events(
    events: Cells, time_range: tuple[int, ...] | None, visit_half_lives: Sequence[float]
) -> Cells:
    """Merge a block of `events` into the cells of a model's history."""
    events = clip_times(events, time_range)
    cells = merge_repeated_cells(events)
    if not visit_half_lives or cells.visits is not None:
        return cells
    return cells._replace(visits=count_visits(cells, events, visit_half_lives))


def clip_times(cells: Cells, time_range: tuple[int, ...] | None) -> Cells:
    """Clip times to the end of `time_range`, so that an outlier is not always the most recent."""
    if cells.times is None or not time_range or cells.times.max(initial=0) <= time_range[1]:
        return cells
    return cells._replace(times=np.minimum(cells.times, time_range[1]))


def _count_block(
    events: Cells, signals: Sequence[Signal], scope: Scope, *arguments: Any
) -> dict[str, np.ndarray]:
    return count_statistics(summarize_events(events, *arguments), signals, scope)


def _assign_visits(users: UserData, visits: np.ndarray) -> UserData:
    assert users.cells is not None
    return users._replace(cells=users.cells._replace(visits=visits))


def _count_block_visits(events: Cells, *arguments: Any) -> np.ndarray | None:
    return summarize_events(events, *arguments).visits


def _count_block_popularity(events: Cells, *arguments: Any) -> Any:
    return count_popularity(merge_repeated_cells(events), *arguments)
