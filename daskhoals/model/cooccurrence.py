"""Item co-occurrence in the users' histories: cosine neighbors, transitions and related items.

One kernel computes all three. For an item, it visits each occurrence in a history, adds the weights
of the items around it, and keeps the highest sums. The item x item matrix is never materialized.
Rows are independent, so each task computes a range of items, and the result is exact.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from daskhoals.data.label_extension import invert_codes
from daskhoals.data.partitions import PartitionedCollection
from daskhoals.kernels.block_construction import filter_cells, group_by_code
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import (
    CsrMatrix,
    build_indptr,
    compute_divisions,
    concatenate_indptrs,
    expand_indptr,
    locate_rows,
    stack_rows,
)
from daskhoals.kernels.histories import MAX_HISTORY_LENGTH, Histories, order_histories
from daskhoals.kernels.jit import compile_kernel, require_contiguous
from daskhoals.kernels.propagation import ItemGraphs
from daskhoals.kernels.simd import get_pointer
from daskhoals.kernels.top_k import allocate_heaps, push_if_better, sort_heap

MAX_TASK_ENTRIES = 2**25  # The partial rows of one range of items then take 256 MiB in all.
TRANSITION_DAMPING = 3.0  # Added to an item's transitions, so that a single one is not certain.
# The number of item pairs that justifies the overhead of another task: about 20 ms of work.
MIN_TASK_PAIRS = 2**23


class Window(NamedTuple):
    """The weight of a pair of items by their distance in one history.

    Attributes
    ----------
    step_weights : float32 array
        Element ``k`` is the weight of the item ``first_step + k`` steps after the source item.
    first_step : int
        It is negative if earlier items count too.
    time_scale : float
        If positive, the weight is also divided by ``1 + seconds_apart / time_scale``.
    """

    step_weights: np.ndarray
    first_step: int
    time_scale: float = 0.0


WHOLE_HISTORY = Window(np.ones(2 * MAX_HISTORY_LENGTH + 1, np.float32), -MAX_HISTORY_LENGTH)


class OccurrenceIndex(NamedTuple):
    """Histories, with an inverted index from each item to its occurrences in them.

    Attributes
    ----------
    histories : Histories
    indptr : (n_items + 1,) int64
        Item ``i`` has the occurrences ``indptr[i]:indptr[i + 1]``.
    entries, users : (nnz,) int64 and int32
        The index of each occurrence in ``histories.items``, and its user.
    weights : (nnz,) float32
        The factor of all pairs that start at each occurrence.
    """

    histories: Histories
    indptr: np.ndarray
    entries: np.ndarray
    users: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_cells(cls, cells: Cells, n_items: int) -> OccurrenceIndex:
        """Index the result of ``order_histories(cells)``, with all weights 1."""
        histories = order_histories(cells)
        return cls.from_histories(histories, np.ones(len(histories.items), np.float32), n_items)

    @classmethod
    def from_histories(
        cls, histories: Histories, weights: np.ndarray, n_items: int
    ) -> OccurrenceIndex:
        """Index `histories`, which have one of `weights` for each entry."""
        indptr, entries = group_by_code(histories.items, n_items)
        users = expand_indptr(histories.indptr, np.int32)[entries]
        return cls(histories, indptr, entries, users, weights[entries].astype(np.float32))

    @property
    def user_counts(self) -> np.ndarray:
        """The number of histories that contain each item."""
        return np.diff(self.indptr)


def sum_cooccurrences(
    indexes: PartitionedCollection, window: Window, scales: np.ndarray, n_neighbors: int
) -> tuple[CsrMatrix, np.ndarray]:
    """Return the result of `compute_rows` for all items and the users of all `indexes`.

    On a cluster, each index gives partial rows for one range of items at a time, and these are
    summed before they are truncated. No process then holds all histories.
    """
    executor, handles = indexes.get_location()
    costs = executor.gather(
        executor.tree_reduce(sum, executor.map(_count_all_pairs, handles, window))
    )
    task_count = np.clip(costs.sum() // MIN_TASK_PAIRS, 1, 2 * executor.thread_count)
    if len(handles) > 1:  # A partial row has at most one entry for each item.
        entry_count = np.minimum(costs, len(handles) * len(scales)).sum()
        task_count = max(task_count, entry_count // MAX_TASK_ENTRIES)
    ranges = [np.arange(*bounds) for bounds in pairwise(compute_divisions(costs, int(task_count)))]
    if len(handles) == 1:
        parts = executor.map(compute_rows, ranges, handles[0], window, scales, n_neighbors)
    else:
        parts = []
        for items in ranges:
            partial_rows = executor.map(_compute_partial_rows, handles, items, window)
            total = executor.tree_reduce(_add_partial_rows, partial_rows)
            parts += executor.map(_truncate_rows, [total], scales, n_neighbors)
            parts[-1] = executor.gather(parts[-1])
    matrices, totals = zip(*executor.gather(parts))
    return stack_rows(matrices), np.concatenate(totals)


def index_blocks(
    events: PartitionedCollection, build_index: Callable[..., OccurrenceIndex], *arguments: object
) -> PartitionedCollection:
    """Return ``build_index(block, *arguments)`` of each block. Local ones are joined into one."""
    indexes = events.map(build_index, *arguments)
    executor, handles = indexes.get_location()
    if executor.is_distributed or len(handles) == 1:
        return indexes
    indptrs, *arrays = zip(*(index.histories for index in handles))
    histories = Histories(concatenate_indptrs(indptrs), *map(np.concatenate, arrays))
    weights = [index.weights[invert_codes(index.entries, len(index.entries))] for index in handles]
    item_count = len(handles[0].user_counts)
    joined = OccurrenceIndex.from_histories(histories, np.concatenate(weights), item_count)
    return PartitionedCollection(executor, [joined])


def count_users(indexes: PartitionedCollection) -> np.ndarray:
    """Return the number of occurrences of each item in all `indexes`."""
    executor, handles = indexes.get_location()
    return executor.gather(executor.tree_reduce(sum, executor.map(getattr, handles, "user_counts")))


def compute_cosines(indexes: PartitionedCollection, window: Window, n_neighbors: int) -> CsrMatrix:
    """Return the `n_neighbors` highest cosines of each item, in descending order.

    The cosine of two items is their co-occurrence in `window`, divided by the geometric mean of
    their numbers of occurrences.
    """
    scales = (np.maximum(count_users(indexes), 1) ** -0.5).astype(np.float32)
    neighbors, _ = sum_cooccurrences(indexes, window, scales, n_neighbors)
    return neighbors._replace(values=neighbors.values * scales[neighbors.get_row_indices()])


def compute_transitions(
    indexes: PartitionedCollection, window: Window, n_neighbors: int
) -> CsrMatrix:
    """Return the `n_neighbors` most probable items in the `window` around each item."""
    scales = np.ones(len(count_users(indexes)), np.float32)
    counts, totals = sum_cooccurrences(indexes, window, scales, n_neighbors)
    divisors = totals[counts.get_row_indices()] + np.float32(TRANSITION_DAMPING)
    return counts._replace(values=counts.values / divisors)


def find_edges(graphs: ItemGraphs, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the edges between two of `items`, and the (2, n) indices of their ends in `items`."""
    node_columns, edges = invert_codes(items, len(graphs.nodes))[graphs.codes], graphs.edges
    sources = node_columns[edges.get_row_indices() % len(graphs.codes)]
    targets = node_columns[edges.indices]
    entries = np.flatnonzero((sources >= 0) & (targets >= 0))
    return entries, np.array([sources[entries], targets[entries]])


def mask_supported_pairs(
    pairs: np.ndarray, cells: Cells, items: np.ndarray, item_count: int
) -> np.ndarray:
    """Mask the (2, n) `pairs` of indices in `items` that some user of `cells` has both of."""
    if not pairs.size:
        return np.zeros(0, bool)
    columns = invert_codes(items, item_count)
    cells = filter_cells(cells, columns[cells.items] >= 0)
    entries = columns[cells.items], cells.compute_row_indices()
    users = csr_array((np.ones(len(cells.items), bool), entries), (len(items), cells.n_users))
    return (users @ users.T)[pairs[0], pairs[1]]


def remove_edges(graphs: ItemGraphs, entries: np.ndarray) -> ItemGraphs:
    """Return `graphs` without the edges at `entries`."""
    edges = graphs.edges
    kept = np.delete(np.arange(len(edges.indices)), entries)
    return graphs._replace(edges=edges.take_entries(kept.searchsorted(edges.indptr), kept))


def _count_all_pairs(index: OccurrenceIndex, window: Window) -> np.ndarray:
    return count_pairs(np.arange(len(index.user_counts)), index, window)


def _compute_partial_rows(index: OccurrenceIndex, items: np.ndarray, window: Window) -> csr_array:
    item_count = len(index.user_counts)
    rows, _ = compute_rows(items, index, window, np.ones(item_count, np.float32), None)
    return csr_array((rows.values, rows.indices, rows.indptr), (len(items), item_count))


def _add_partial_rows(matrices: list[csr_array]) -> csr_array:
    return sum(matrices[1:], matrices[0])


def _truncate_rows(
    sums: csr_array, scales: np.ndarray, n_neighbors: int
) -> tuple[CsrMatrix, np.ndarray]:
    """Return the result of `compute_rows` from its untruncated and unscaled `sums`."""
    rows = CsrMatrix(sums.indptr.astype(np.int64), sums.indices.astype(np.int32), sums.data)
    neighbors, values = allocate_heaps(rows.n_rows, min(n_neighbors, len(scales)))
    _select_top_entries(*map(require_contiguous, (*rows[:3], scales)), neighbors, values)
    is_filled = neighbors >= 0
    top_rows = CsrMatrix(
        build_indptr(is_filled.sum(axis=1)), neighbors[is_filled], values[is_filled]
    )
    return top_rows, sums.sum(axis=1).astype(np.float32)


def count_pairs(items: np.ndarray, index: OccurrenceIndex, window: Window) -> np.ndarray:
    """Return an upper bound of the number of pairs that start at each of `items`."""
    indptr, occurrences = locate_rows(index.indptr, items)
    users, history_indptr = index.users[occurrences], index.histories.indptr
    lengths = (history_indptr[users + 1] - history_indptr[users]).clip(0, len(window.step_weights))
    return np.diff(build_indptr(lengths)[indptr])


def compute_rows(
    items: np.ndarray,
    index: OccurrenceIndex,
    window: Window,
    scales: np.ndarray,
    n_neighbors: int | None,
) -> tuple[CsrMatrix, np.ndarray]:
    """Return the top `n_neighbors` of each of `items` in descending order, and each row's total.

    The value of neighbor ``j`` is its summed weight times ``scales[j]``, and a scale of 0 excludes
    it. The total is the unscaled sum over all items. Ties go to the lower item code. With
    `n_neighbors` None, the rows are complete and in no order.
    """
    # A heap is no larger than its row can be, so a large n_neighbors wastes no memory.
    lengths = count_pairs(items, index, window)
    heap_indptr = build_indptr(np.minimum(lengths, min(n_neighbors or len(scales), len(scales))))
    neighbors, values = (heaps[0] for heaps in allocate_heaps(1, heap_indptr[-1]))
    totals = np.zeros(len(items), np.float32)
    _select_neighbors(
        require_contiguous(items, np.int64),
        *map(require_contiguous, (*index.histories, *index[1:], window.step_weights)),
        window.first_step,
        float(window.time_scale),
        require_contiguous(scales, np.float32),
        n_neighbors is not None,
        heap_indptr,
        neighbors,
        values,
        totals,
    )
    filled = np.flatnonzero(neighbors >= 0)
    matrix = CsrMatrix(np.searchsorted(filled, heap_indptr), neighbors[filled], values[filled])
    return matrix, totals


@compile_kernel
def _select_neighbors(
    source_items: np.ndarray,
    history_indptr: np.ndarray,
    history_items: np.ndarray,
    times: np.ndarray,
    occurrence_indptr: np.ndarray,
    occurrence_entries: np.ndarray,
    occurrence_users: np.ndarray,
    occurrence_weights: np.ndarray,
    step_weights: np.ndarray,
    first_step: int,
    time_scale: float,
    scales: np.ndarray,
    is_truncated: bool,
    heap_indptr: np.ndarray,
    neighbors: np.ndarray,
    values: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Accumulate each row in a dense array, and move its nonzero elements into the row's heap."""
    sums, nonzero_items = np.zeros(len(scales)), np.empty(len(scales) + 1, np.int32)
    heap_items, heap_values = get_pointer(neighbors), get_pointer(values)
    for row, source in enumerate(source_items):
        nonzero_count = 0
        for occurrence in range(occurrence_indptr[source], occurrence_indptr[source + 1]):
            entry, user = occurrence_entries[occurrence], occurrence_users[occurrence]
            start, source_weight = entry + first_step, np.float64(occurrence_weights[occurrence])
            stop = min(start + len(step_weights), history_indptr[user + 1])
            for other in range(max(start, history_indptr[user]), stop):
                item, weight = history_items[other], source_weight * step_weights[other - start]
                if time_scale > 0:
                    weight /= 1 + abs(times[other] - times[entry]) / time_scale
                nonzero_items[nonzero_count] = item
                nonzero_count += (sums[item] == 0) & (weight > 0)
                sums[item] += weight
        sums[source], total = 0, 0.0
        root, size = heap_indptr[row], heap_indptr[row + 1] - heap_indptr[row]
        for slot, item in enumerate(nonzero_items[:nonzero_count]):
            value = np.float32(sums[item] * scales[item])
            if value > 0 and not is_truncated:
                neighbors[root + slot], values[root + slot] = item, value
            elif value > 0:
                push_if_better(heap_items, heap_values, root, size, np.int64(item), value)
            total += sums[item]
            sums[item] = 0
        if is_truncated:
            sort_heap(heap_items, heap_values, root, size)
        totals[row] = total


@compile_kernel
def _select_top_entries(
    indptr: np.ndarray,
    indices: np.ndarray,
    sums: np.ndarray,
    scales: np.ndarray,
    neighbors: np.ndarray,
    values: np.ndarray,
) -> None:
    heap_items, heap_values, size = get_pointer(neighbors), get_pointer(values), values.shape[1]
    for row in range(len(values)):
        for entry in range(indptr[row], indptr[row + 1]):
            item, value = np.int64(indices[entry]), sums[entry] * scales[indices[entry]]
            if value > 0:
                push_if_better(heap_items, heap_values, row * size, size, item, value)
        sort_heap(heap_items, heap_values, row * size, size)
