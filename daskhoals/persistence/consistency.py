"""Checks of a loaded model's shapes and codes, because the kernels check no bounds."""

from collections.abc import Iterable

import numpy as np

from daskhoals.kernels.patched_rows import PatchedRows
from daskhoals.kernels.propagation import ItemGraphs
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.item_table import ItemArray
from daskhoals.model.shard_file import get_columns
from daskhoals.model.sharded_segment import ShardedSegment
from daskhoals.model.user_data import UserData


def check_consistency(model: FittedModel) -> None:
    """Raise ``ValueError`` if the arrays of a compact `model` do not fit together."""
    users, items, contexts, core, biases = model.decomposition
    factors, shape = (users, items, *contexts), [len(model.labels[dim]) for dim in model.dims]
    ranks, n_combinations = tuple(factor.shape[1] for factor in factors), len(model.combinations)
    table, recent_vectors = model.items, model.user_store.first.users.recent_vectors
    conditions = [
        [len(factor) for factor in factors] == shape,
        [len(model.user_counts), model.n_items] == shape[:2],
        len(model.combination_counts) == n_combinations,
        len(set(ranks)) == 1 if core is None else core.shape == ranks,
        not biases or [len(biases.users), len(biases.items), *map(len, biases.contexts)] == shape,
        model.combinations.shape[1] == len(contexts),
        all(map(_are_valid_codes, model.combinations.T, shape[2:])),
        model.cells or table.popularity,
        not model.user_features or len(model.user_features.has_row) == shape[0],
        not model.item_features or len(model.item_features.has_row) == shape[1],
        recent_vectors is None or recent_vectors.shape == (shape[0], table.rank),
        table.vectors.shape[1] >= table.rank,
    ]
    arrays: list[ItemArray] = [table.vectors, *table.statistics.values(), *table.arrays.values()]
    conditions += [_is_item_array(array, shape[1]) for array in arrays]
    if cells := model.cells:
        visit_count = 0 if cells.visits is None else cells.visits.shape[1]
        conditions += [
            _is_csr(cells.indptr, shape[0], cells.entry_arrays),
            _are_valid_codes(cells.items, shape[1]),
            _are_valid_codes(cells.contexts, n_combinations),
            visit_count == len(model.visit_half_lives),
        ]
    if popularity := table.popularity:
        conditions.append(_is_csr(popularity.indptr, n_combinations, popularity.entry_arrays))
        conditions.append(_are_valid_codes(popularity.indices, shape[1]))
    signals = {signal.name: signal for signal in model.signals}
    conditions += [
        len(weights) == len(signals[name].list_features(model, task))
        for (task, _), head in model.heads.items()
        for name, weights in head.weights.items()
    ]
    if not all(conditions):
        raise ValueError("the shapes or indices of its arrays are inconsistent")


def check_sharded_store(model: FittedModel, key_counts: dict[str, int]) -> None:
    """Raise ``ValueError`` if the users that a manifest describes do not fit `model`."""
    store, first = model.user_store, model.user_store.first
    assert isinstance(first, ShardedSegment)
    layout = _get_layout(first.empty_users)
    conditions = [
        len(first.new_ids) == len(first.counts) == first.bounds[-1],
        not store.features or len(store.features.has_row) == len(first),
        store.item_codes is None or _are_valid_codes(store.item_codes, model.n_items),
        store.combination_codes is None
        or _are_valid_codes(store.combination_codes + 1, len(model.combinations) + 1),
        *({k: c[1:] for k, c in shard.columns.items()} == layout for shard in first.shards),
    ]
    for segment in store.segments[1:]:
        cells = segment.users.cells
        assert cells is not None and segment.keys is not None
        conditions += [
            _get_layout(segment.users) == layout,
            _is_csr(cells.indptr, len(segment.keys), cells.entry_arrays),
            *(_are_valid_codes(getattr(cells, key), size) for key, size in key_counts.items()),
        ]
    if not all(conditions):
        raise ValueError("the shapes or indices of its users are inconsistent")


def _get_layout(users: UserData) -> dict[str, tuple]:
    return {
        name: (array.dtype.newbyteorder("<").str, array.shape[1:])
        for name, array in get_columns(users).items()
    }


def _is_item_array(array: ItemArray, item_count: int) -> bool:
    if isinstance(array, ItemGraphs):
        edges, node_count = array.edges, len(array.codes)
        return (
            len(array.nodes) == item_count
            and edges.n_rows % max(node_count, 1) == 0
            and _is_csr(edges.indptr, edges.n_rows, edges[1:3])
            and _are_valid_codes(edges.indices, node_count)
            and _are_valid_codes(array.codes, item_count)
            and _are_valid_codes(array.nodes + 1, node_count + 1)
        )
    if isinstance(array, PatchedRows):
        row_count = len(array.base) + len(array.patch)
        if not _are_valid_codes(array.sources + len(array.patch), row_count):
            return False
    return isinstance(array, tuple) or len(array) == item_count


def _are_valid_codes(codes: np.ndarray, size: int) -> bool:
    return codes.dtype.kind == "i" and (not len(codes) or (codes.min() >= 0 and codes.max() < size))


def _is_csr(indptr: np.ndarray, n_rows: int, fields: Iterable[np.ndarray | None]) -> bool:
    """Return whether `indptr` is a valid row pointer for `n_rows` rows and all of `fields`."""
    lengths = {len(field) for field in fields if field is not None}
    has_valid_indptr = len(indptr) == n_rows + 1 and indptr[0] == 0 and (np.diff(indptr) >= 0).all()
    return bool(has_valid_indptr) and lengths == {indptr[-1]}
