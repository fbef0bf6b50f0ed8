"""Counting, sorting and merging of integer-coded events into blocks of `Cells`."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import build_indptr, concatenate_indptrs, mark_run_boundaries
from daskhoals.kernels.jit import compile_kernel, require_contiguous
from daskhoals.kernels.simd import disable_loop_unrolling

NO_TIME = np.iinfo(np.int64).min  # The timestamp of an event without a time; equals NumPy's NaT.
# The minimum array length for which the functions on codes use compiled kernels. With NumPy, which
# converts int32 indices to int64, `from_dataframe` takes 1.2 times the CPU time on 2 million
# events. On shorter arrays NumPy is as fast, and a first small fit compiles less.
MIN_JIT_LENGTH = 20_000
# The relative error of a float32 amount is 2**-24. The margin covers sums stored between updates.
RELATIVE_ROUNDING_ERROR = 2.0**-22
MAX_EXACT_INTEGER = 2.0**24  # float32 represents every integer up to this value exactly.


class Events(NamedTuple):
    """Unsorted events, with the dtypes of `Cells`. If `values` is None, each value is 1."""

    users: np.ndarray
    contexts: np.ndarray
    items: np.ndarray
    values: np.ndarray | None = None
    weights: np.ndarray | None = None
    times: np.ndarray | None = None

    @property
    def code_arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The coordinates of the events, in sort key order."""
        return self.users, self.contexts, self.items

    @property
    def payload_arrays(self) -> tuple[np.ndarray | None, ...]:
        """The optional fields, in field order."""
        return self.values, self.weights, self.times


def take_array_rows(arrays: Sequence[np.ndarray | None], rows: np.ndarray) -> list:
    """Return ``array.take(rows)`` for each of `arrays`, and None for an array that is None."""
    return [None if array is None else array.take(rows, axis=0) for array in arrays]


def _concatenate_fields(groups: Sequence[Sequence[np.ndarray | None]]) -> list:
    """Concatenate groups of arrays field by field. A field that any group lacks is None."""
    if len(groups) == 1:
        return list(groups[0])
    return [
        None if any(array is None for array in field) else np.concatenate(field)
        for field in zip(*groups)
    ]


def filter_cells(cells: Cells, mask: np.ndarray) -> Cells:
    """Return the entries where `mask` is true, with the same range of users."""
    rows = np.flatnonzero(mask)
    return Cells(
        cells.start, np.searchsorted(rows, cells.indptr), *take_array_rows(cells.entry_arrays, rows)
    )


def concatenate_blocks(blocks: Sequence[Cells]) -> Cells:
    """Concatenate `blocks`, whose user ranges must be adjacent and ascending."""
    indptr = concatenate_indptrs([block.indptr for block in blocks])
    return Cells(
        blocks[0].start, indptr, *_concatenate_fields([block.entry_arrays for block in blocks])
    )


def concatenate_block_stream(blocks: Iterator[Cells], nnz: int) -> Cells:
    """As `concatenate_blocks`, but hold one block at a time. `nnz` is their total entry count."""
    block = next(blocks)
    if len(block.items) == nnz:
        return concatenate_blocks([block, *blocks])
    start, indptrs, offset = block.start, [], 0
    fields: list = [
        None if array is None else np.empty((nnz, *array.shape[1:]), array.dtype)
        for array in block.entry_arrays
    ]
    blocks = itertools.chain(iter([block]), blocks)  # An exhausted iterator releases its list.
    for block in blocks:
        indptrs.append(block.indptr.copy())  # A view would keep its whole message in memory.
        for index, array in enumerate(block.entry_arrays):
            if array is None:
                fields[index] = None
            elif fields[index] is not None:
                np.copyto(fields[index][offset : offset + len(array)], array, casting="safe")
        offset += len(block.items)
    assert offset == nnz
    return Cells(start, concatenate_indptrs(indptrs), *fields)


def sort_events_into_block(batches: Sequence[Events], start: int, stop: int) -> Cells:
    """Sort the events of the users ``start:stop``. Duplicate entries are adjacent, not merged."""
    n_events = sum(len(batch.users) for batch in batches)
    payload = _concatenate_fields([batch.payload_arrays for batch in batches])
    has_payload = any(array is not None for array in payload)
    position_bits = n_events.bit_length() if has_payload else 0
    item_bits = max(int(batch.items.max(initial=0)) for batch in batches).bit_length()
    context_bits = max(int(batch.contexts.max(initial=0)) for batch in batches).bit_length()
    bit_widths = (context_bits, item_bits, position_bits)

    if (stop - start).bit_length() + sum(bit_widths) < 64:
        # One sort of packed keys is faster than an argsort or a counting sort per mode.
        keys, offset = np.empty(n_events, np.int64), 0
        for batch in batches:
            users, contexts, items = map(require_contiguous, batch.code_arrays)
            _pack_keys(users, contexts, items, start, bit_widths, offset, keys)
            offset += len(users)
        keys.sort()
        indptr = keys.searchsorted(np.arange(stop - start + 1) << sum(bit_widths))
        contexts, items = np.empty(n_events, np.int32), np.empty(n_events, np.int32)
        _unpack_keys(keys, bit_widths, contexts, items)
        order = keys
    else:
        users, contexts, items = _concatenate_fields([batch.code_arrays for batch in batches])
        keys = contexts.astype(np.int64) << item_bits | items
        position_bits = n_events.bit_length()
        if context_bits + item_bits + position_bits < 64:
            order = np.sort(keys << position_bits | np.arange(n_events)) & (1 << position_bits) - 1
        else:
            order = np.argsort(keys)
        indptr, by_user = group_by_code(users[order] - np.int32(start), stop - start)
        order = order[by_user]
        contexts, items = contexts[order], items[order]

    values, weights, times = take_array_rows(payload, order)
    if values is None:
        values = np.ones(n_events, np.float32)
    return Cells(start, indptr, contexts, items, values, weights, times)


def recode_contexts(cells: Cells, codes: np.ndarray) -> Cells:
    """Map combination ``c`` to ``codes[c]`` and sort again. The result may contain duplicates."""
    events = Events(
        cells.compute_row_indices() + cells.start,
        translate_codes(codes, cells.contexts),
        cells.items,
        cells.values,
        cells.weights,
        cells.times,
    )
    return sort_events_into_block([events], cells.start, cells.stop)


def renumber_kept_codes(keep_mask: np.ndarray) -> np.ndarray:
    """Return consecutive int32 codes where `keep_mask` is true, and -1 elsewhere."""
    return np.where(keep_mask, keep_mask.cumsum() - 1, -1).astype(np.int32)


def mark_cell_starts(cells: Cells) -> np.ndarray:
    """Return a mask that is true for the first entry of each run of duplicate coordinates."""
    return mark_run_boundaries(cells.items, cells.contexts, indptr=cells.indptr)[:-1]


def merge_repeated_cells(cells: Cells) -> Cells:
    """Merge entries with equal coordinates.

    Interaction values are summed, ratings are averaged by weight, and the latest time is kept.
    """
    is_cell_start = mark_cell_starts(cells)
    n_cells = np.count_nonzero(is_cell_start)
    if n_cells == len(is_cell_start):
        return cells
    indptr = np.zeros_like(cells.indptr)
    # Empty arrays replace the fields that are None, so that numba compiles a single signature.
    fields = [
        np.empty(0, dtype) if array is None else require_contiguous(array)
        for array, dtype in zip(
            cells.entry_arrays, (np.int32, np.int32, np.float32, np.float32, np.int64)
        )
    ]
    merged = [np.empty(n_cells if len(array) else 0, array.dtype) for array in fields]
    _merge_entries(
        is_cell_start, require_contiguous(cells.indptr), tuple(fields), indptr, tuple(merged)
    )
    merged_fields: list = [array if len(array) else None for array in merged]
    return Cells(cells.start, indptr, *merged_fields)


def route_events_to_blocks(
    events: Events,
    lookup_tables: Sequence[np.ndarray],
    block_of_user: np.ndarray,
    block_sizes: np.ndarray,
) -> list[Events]:
    """Recode users, contexts and items with `lookup_tables`, and split the events by block.

    `block_of_user` is indexed by the original user codes. `block_sizes` is the number of events in
    each block.
    """
    if len(block_sizes) == 1:
        return [
            Events._make(
                [*map(translate_codes, lookup_tables, events.code_arrays), *events.payload_arrays]
            )
        ]
    ends, n_events = block_sizes.cumsum(), len(events.users)
    codes = tuple(np.empty(n_events, np.int32) for _ in lookup_tables)
    order = np.empty(n_events * any(array is not None for array in events.payload_arrays), np.int64)
    inputs = (
        tuple(map(require_contiguous, events.code_arrays)),
        tuple(map(require_contiguous, lookup_tables)),
    )
    _route_events(*inputs, block_of_user, ends - block_sizes, codes, order)
    fields = [*codes, *take_array_rows(events.payload_arrays, order)]
    return [
        Events._make(None if array is None else array[end - size : end] for array in fields)
        for end, size in zip(ends.tolist(), block_sizes.tolist())
    ]


def mark_occurring_codes(codes: np.ndarray, n_codes: int) -> np.ndarray:
    """Return a mask of length `n_codes` that is true at each of the int32 `codes`."""
    occurs = np.zeros(n_codes, bool)
    if len(codes) < MIN_JIT_LENGTH:
        occurs[codes] = True
    else:
        _mark_codes(require_contiguous(codes), occurs)
    return occurs


def count_codes(codes: np.ndarray, n_codes: int) -> np.ndarray:
    """Compute ``np.bincount`` of int32 codes below `n_codes`, without its copy and checks."""
    if len(codes) < MIN_JIT_LENGTH:
        return np.bincount(codes, minlength=n_codes)
    counts = np.zeros(n_codes, np.int64)
    _count_codes(require_contiguous(codes), counts)
    return counts


def group_by_code(codes: np.ndarray, n_codes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the index pointer of each code's group and the order of a stable counting sort."""
    indptr = build_indptr(count_codes(codes, n_codes))
    order = np.empty(len(codes), np.int64)
    _scatter_indices(require_contiguous(codes), indptr.copy(), order)
    return indptr, order


def translate_codes(lookup_table: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return ``lookup_table[codes]``. Both arrays must be int32."""
    if len(codes) < MIN_JIT_LENGTH:
        return lookup_table.take(codes)
    result = np.empty(len(codes), np.int32)
    _translate_codes(require_contiguous(lookup_table), require_contiguous(codes), result)
    return result


@compile_kernel
def _mark_codes(codes: np.ndarray, occurs: np.ndarray) -> None:
    for i in range(len(codes)):
        occurs[np.uint32(codes[i])] = True


@compile_kernel
def _route_events(
    codes: tuple[np.ndarray, ...],
    lookup_tables: tuple[np.ndarray, ...],
    block_of_user: np.ndarray,
    cursors: np.ndarray,
    routed: tuple[np.ndarray, ...],
    order: np.ndarray,
) -> None:
    """Write each recoded event at its block's cursor, and its index to a non-empty `order`."""
    disable_loop_unrolling()
    users, contexts, items = codes
    user_lookup, context_lookup, item_lookup = lookup_tables
    new_users, new_contexts, new_items = routed
    for i in range(len(users)):
        user = np.uint32(users[i])
        block = np.uint32(block_of_user[user])
        position = np.uint64(cursors[block])
        cursors[block] += 1
        new_users[position] = user_lookup[user]
        new_contexts[position] = context_lookup[np.uint32(contexts[i])]
        new_items[position] = item_lookup[np.uint32(items[i])]
        if len(order):
            order[position] = i


@compile_kernel
def _count_codes(codes: np.ndarray, counts: np.ndarray) -> None:
    for i in range(len(codes)):
        counts[np.uint32(codes[i])] += 1


@compile_kernel
def _scatter_indices(codes: np.ndarray, cursors: np.ndarray, order: np.ndarray) -> None:
    """Write each index to `order` at the cursor of its code, and advance that cursor."""
    for i in range(len(codes)):
        code = np.uint32(codes[i])
        order[cursors[code]] = i
        cursors[code] += 1


@compile_kernel
def _translate_codes(lookup_table: np.ndarray, codes: np.ndarray, result: np.ndarray) -> None:
    for i in range(len(codes)):
        result[i] = lookup_table[np.uint32(codes[i])]


@compile_kernel
def _pack_keys(
    users: np.ndarray,
    contexts: np.ndarray,
    items: np.ndarray,
    start: int,
    bit_widths: tuple[int, int, int],
    offset: int,
    keys: np.ndarray,
) -> None:
    """Write the bit fields (user, context, item, position) of each event to ``keys[offset:]``."""
    context_bits, item_bits, position_bits = bit_widths
    position_mask = (1 << position_bits) - 1
    for i in range(len(users)):
        cell = ((users[i] - start) << context_bits | contexts[i]) << item_bits | items[i]
        keys[np.uint64(offset + i)] = cell << position_bits | (offset + i) & position_mask


@compile_kernel
def _unpack_keys(
    keys: np.ndarray, bit_widths: tuple[int, int, int], contexts: np.ndarray, items: np.ndarray
) -> None:
    """Extract `contexts` and `items`, and replace each key with its event's original position."""
    context_bits, item_bits, position_bits = bit_widths
    for i in range(len(keys)):
        cell = keys[i] >> position_bits
        items[i] = cell & ((1 << item_bits) - 1)
        contexts[i] = cell >> item_bits & ((1 << context_bits) - 1)
        keys[i] &= (1 << position_bits) - 1


@compile_kernel
def _merge_entries(
    is_cell_start: np.ndarray,
    indptr: np.ndarray,
    fields: tuple[np.ndarray, ...],
    new_indptr: np.ndarray,
    merged: tuple[np.ndarray, ...],
) -> None:
    """Reduce each run of duplicates in `fields` to one entry of `merged`.

    Sums are accumulated in float64, which makes the order of the events almost irrelevant. Values
    that cancel to within their float32 rounding error, as after a refund, sum to exactly 0.
    """
    disable_loop_unrolling()
    contexts, items, values, weights, times = fields
    new_contexts, new_items, new_values, new_weights, new_times = merged
    n_cells, total, weight_sum, latest_time = 0, 0.0, 0.0, 0
    error_bound = 0.0
    for user in range(len(indptr) - 1):
        for i in range(np.uint64(indptr[user]), np.uint64(indptr[user + 1])):
            n_cells += is_cell_start[i]
            cell, carry_factor = np.uint64(n_cells - 1), 1.0 - is_cell_start[i]
            new_contexts[cell], new_items[cell] = contexts[i], items[i]
            if len(weights):
                total = total * carry_factor + np.float64(weights[i]) * values[i]
                weight_sum = weight_sum * carry_factor + weights[i]
                new_values[cell], new_weights[cell] = total / weight_sum, weight_sum
            else:
                total = total * carry_factor + values[i]
                magnitude = abs(values[i])
                is_rounded = (magnitude != np.floor(magnitude)) | (magnitude > MAX_EXACT_INTEGER)
                error_bound = (
                    error_bound * carry_factor + is_rounded * RELATIVE_ROUNDING_ERROR * magnitude
                )
                new_values[cell] = 0.0 if abs(total) < error_bound else total
            if len(times):
                latest_time = (
                    times[i] if is_cell_start[i] or times[i] > latest_time else latest_time
                )
                new_times[cell] = latest_time
        new_indptr[user + 1] = n_cells
