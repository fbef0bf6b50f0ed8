"""Propagation of the users' histories over item-to-item graphs, to a bounded set of candidates."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import CsrMatrix, stack_rows
from daskhoals.kernels.jit import compile_kernel, require_contiguous

# The priority that separates the kept neighbors from the others is found to 2**-16 of its range.
BISECTION_STEP_COUNT = 16


class Propagation(NamedTuple):
    """Each user's candidates and their sums.

    Attributes
    ----------
    candidates : CsrMatrix
        A row of sorted, distinct items for each user.
    sums : (n_entries, n_channels) float32
        For each entry of `candidates`, the sum over the user's cells of the cell's weight times
        the weight of the edge from the cell's item to the candidate.
    cell_entries : (n_cells,) int64
        The entry of `candidates` that holds each cell's own item.
    """

    candidates: CsrMatrix
    sums: np.ndarray
    cell_entries: np.ndarray


class ItemGraphs(NamedTuple):
    """Weighted item-to-item graphs. Nodes keep their numbers when the item codes change.

    Attributes
    ----------
    edges : CsrMatrix
        Row ``graph * n_nodes + node`` has the neighboring nodes of `node` in `graph`.
    codes : (n_nodes,) int32
        The item code of each node.
    nodes : (n_items,) int32
        The node of each item, or -1 if it was added later.
    """

    edges: CsrMatrix
    codes: np.ndarray
    nodes: np.ndarray

    @classmethod
    def from_matrices(cls, matrices: Sequence[CsrMatrix]) -> ItemGraphs:
        """Stack square `matrices`."""
        codes = np.arange(matrices[0].n_rows, dtype=np.int32)
        return cls(stack_rows(matrices), codes, codes)

    def reindex_rows(self, codes: np.ndarray, item_count: int) -> ItemGraphs:
        """Move item ``i`` to ``codes[i]``. The other items have no edges."""
        nodes = np.full(item_count, -1, np.int32)
        nodes[codes] = self.nodes
        return ItemGraphs(self.edges, codes[self.codes].astype(np.int32), nodes)

    def propagate_weights(
        self,
        cells: Cells,
        weights: np.ndarray,
        channel_graphs: Sequence[int],
        neighbor_count: int | None = None,
        required_items: np.ndarray | None = None,
    ) -> Propagation:
        """Propagate the nonnegative `weights`, of shape (n_cells, n_channels), by one edge.

        Each channel uses the graph that `channel_graphs` names. A user's candidates are the user's
        own items, the user's row of `required_items` (where -1 is padding), and up to
        `neighbor_count` other items, or all. Those have the highest total of their sums, each
        relative to the highest sum of its channel.
        """
        if required_items is None:
            required_items = np.zeros((cells.n_users, 0), np.int32)
        if neighbor_count is None:
            degree = int(np.diff(self.edges.indptr).max(initial=0))
            counts = np.minimum(
                np.diff(cells.indptr) * degree * len(channel_graphs), len(self.nodes)
            )
            neighbor_count, capacity = len(self.nodes), int(counts.sum())
        else:
            capacity = cells.n_users * neighbor_count
        capacity += len(cells.items) + required_items.size
        indptr, items = np.zeros(cells.n_users + 1, np.int64), np.empty(capacity, np.int32)
        sums = np.empty((capacity, len(channel_graphs)), np.float32)
        cell_entries = np.empty(len(cells.items), np.int64)
        _accumulate_sums(
            *map(require_contiguous, (cells.indptr, cells.items, *self.edges[:3], *self[1:])),
            np.array(channel_graphs, np.int64) * len(self.codes),
            require_contiguous(weights, np.float32),
            require_contiguous(required_items, np.int32),
            neighbor_count,
            np.zeros(len(self.nodes), np.int32),
            (indptr, items, sums, cell_entries),
        )
        return Propagation(CsrMatrix(indptr, items[: indptr[-1]]), sums[: indptr[-1]], cell_entries)

    def get_edge_weights(
        self, sources: np.ndarray, item: int, channel_graphs: Sequence[int]
    ) -> np.ndarray:
        """Return the weight of the edge from each of `sources` to `item`, in each channel."""
        nodes = self.nodes[sources, None]
        rows = np.where(nodes < 0, -1, nodes + np.array(channel_graphs) * len(self.codes))
        edges = self.edges.take_rows(rows.ravel())
        values = edges.values * (edges.indices == self.nodes[item])
        return np.bincount(edges.get_row_indices(), values, edges.n_rows).reshape(rows.shape)


@compile_kernel
def _find_threshold(priorities: np.ndarray, count: int, upper_bound: float) -> np.float32:
    """Return a low threshold that at most `count` of `priorities` exceed."""
    low, high = np.float32(0), np.float32(upper_bound)
    if len(priorities) <= count:
        return low
    for _ in range(BISECTION_STEP_COUNT):
        middle, above_count = (low + high) * np.float32(0.5), 0
        for index in range(len(priorities)):
            above_count += priorities[index] > middle
        if above_count > count:
            low = middle
        else:
            high = middle
    return high


@compile_kernel
def _accumulate_sums(
    cell_indptr: np.ndarray,
    cell_items: np.ndarray,
    edge_indptr: np.ndarray,
    edge_nodes: np.ndarray,
    edge_weights: np.ndarray,
    node_items: np.ndarray,
    item_nodes: np.ndarray,
    channel_rows: np.ndarray,
    weights: np.ndarray,
    required_items: np.ndarray,
    neighbor_count: int,
    slots: np.ndarray,
    result: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
) -> None:
    """Accumulate each user's sums in slots, which are numbered from 1 in order of first use."""
    indptr, items, kept_sums, cell_entries = result
    channel_count, required_count = len(channel_rows), required_items.shape[1]
    slot_items, priorities = (
        np.empty(len(slots) + 1, np.int32),
        np.empty(len(slots) + 1, np.float32),
    )
    sums = np.empty((channel_count, len(slots) + 1), np.float32)
    for user in range(len(cell_indptr) - 1):
        first_cell, last_cell, stop = cell_indptr[user], cell_indptr[user + 1], 1
        for cell in range(first_cell - required_count, last_cell):
            item = (
                cell_items[cell] if cell >= first_cell else required_items[user, cell - first_cell]
            )
            if item >= 0 and slots[item] == 0:
                slots[item], slot_items[stop] = stop, item
                for channel in range(channel_count):
                    sums[channel, stop] = 0
                stop += 1
        first_optional = stop

        for cell in range(first_cell, last_cell):
            node = item_nodes[cell_items[cell]]
            for channel in range(channel_count):
                weight, row = weights[cell, channel], channel_rows[channel] + node
                if weight > 0 and node >= 0:
                    for edge in range(np.uint64(edge_indptr[row]), np.uint64(edge_indptr[row + 1])):
                        neighbor = np.uint32(node_items[np.uint32(edge_nodes[edge])])
                        if slots[neighbor] == 0:
                            slots[neighbor], slot_items[stop] = stop, neighbor
                            for other in range(channel_count):
                                sums[other, stop] = 0
                            stop += 1
                        sums[channel, np.uint32(slots[neighbor])] += weight * edge_weights[edge]

        optional = priorities[first_optional:stop]
        optional[:] = 0
        for channel in range(channel_count):
            highest, channel_sums = np.float32(1e-30), sums[channel, first_optional:stop]
            for index in range(len(optional)):
                highest = max(highest, channel_sums[index])
            for index in range(len(optional)):
                optional[index] += channel_sums[index] / highest
        threshold = _find_threshold(optional, neighbor_count, channel_count + 1.0)

        first_entry = last_entry = indptr[user]
        for slot in range(1, stop):
            if slot < first_optional or priorities[slot] > threshold:
                items[last_entry] = slot_items[slot]
                last_entry += 1
        items[first_entry:last_entry].sort()
        for entry in range(first_entry, last_entry):
            for channel in range(channel_count):
                kept_sums[entry, channel] = sums[channel, slots[items[entry]]]
            slots[items[entry]] = entry - first_entry
        for cell in range(first_cell, last_cell):
            cell_entries[cell] = first_entry + slots[cell_items[cell]]
        for slot in range(1, stop):
            slots[slot_items[slot]] = 0
        indptr[user + 1] = last_entry
