"""The construction of a tensor from batches: unify their labels, then shuffle by user.

A *batch group* is the list of batches that one reading task returns. Only labels and counts are
transferred to the client.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa

from daskhoals.data.encoded_batch import EncodedBatch, derive_context
from daskhoals.data.label_encoding import (
    IndexMapping,
    LabelSpace,
    encode_combinations,
    find_similar_levels,
    map_label_space,
    to_index,
    unify_label_spaces,
)
from daskhoals.data.partitions import PartitionedCollection
from daskhoals.data.schema import Schema
from daskhoals.data.tensor import Tensor
from daskhoals.data.time_range import (
    ALL_TIMES,
    TimeSummary,
    find_time_range,
    merge_summaries,
    summarize_times,
    warn_about_outliers,
)
from daskhoals.data.timestamps import check_unix_times, merge_time_ranges
from daskhoals.data.verification import (
    compute_label_checksum,
    create_changed_source_error,
    verify_checksum,
)
from daskhoals.errors import InputError, warn_caller
from daskhoals.execution.allocators import release_free_memory
from daskhoals.execution.executor import Executor
from daskhoals.execution.scheduler import get_thread_count
from daskhoals.execution.task_graph import Handle
from daskhoals.execution.threads import drain_list
from daskhoals.kernels import block_construction
from daskhoals.kernels.block_construction import Events
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.checksum import compute_checksum
from daskhoals.kernels.csr import compute_divisions
from daskhoals.validation import check_integer

# Below this many events, the overhead of a task outweighs the work in a default partition.
MIN_PARTITION_EVENTS = 20_000
# The limits of a default partition, which bound a task's memory for events and user factor rows.
MAX_PARTITION_EVENTS = 4_000_000
MAX_PARTITION_USERS = 250_000
# The shuffle has a task per batch group and partition, so the number of partitions is limited.
MAX_PARTITIONS = 10_000

type BatchReader = Callable[[Executor], list[Handle]]  # Returns a handle per batch group.


class BatchSummary(NamedTuple):
    """The labels, event counts per user and validation statistics of one or more batches."""

    space: LabelSpace
    user_counts: np.ndarray
    n_dropped: int
    time_extremes: tuple[int, ...]


class SummarizedBatch(NamedTuple):
    """The events of one batch, in codes that refer to the labels in ``summary``."""

    events: Events
    summary: BatchSummary


class UnifiedBatches(NamedTuple):
    """Encoded batches and the handle of the ``BatchSummary`` of all of them.

    On a cluster, ``batches`` has a handle per batch group and ``index_mappings`` is empty, because
    the workers compute the mappings. Otherwise both lists have an element per batch.
    """

    batches: list[Handle]
    summary: Handle
    index_mappings: list[IndexMapping]


def build_tensor(
    read: BatchReader, schema: Schema, npartitions: int | None, executor: Executor
) -> Tensor:
    """Build a tensor from the batch groups whose handles ``read`` returns."""
    _check_npartitions(npartitions)
    batch_groups = read(executor)
    if schema.n_bins and not schema.bin_range:
        schema = schema._replace(bin_range=_find_bin_range(executor, batch_groups, schema.user))
    unified = _unify_batches(executor, batch_groups, schema)
    summary = executor.gather(unified.summary)
    _check_summary(summary, schema)
    bounds = partition_users(summary.user_counts, npartitions)

    if executor.is_distributed:
        events = _shuffle_verified(executor, read, unified, summary, bounds, schema)
    else:
        events = PartitionedCollection(executor, _shuffle_events(executor, unified, bounds, schema))
    if summary.user_counts.sum() > MAX_PARTITION_EVENTS:
        release_free_memory()  # The freed batches take twice the memory of the tensor.
    labels = {
        dim: to_index(mode_labels, dim)
        for dim, mode_labels in zip(schema.dims, summary.space.labels)
    }
    return Tensor(schema, labels, summary.space.combinations, bounds, events)


def _shuffle_verified(
    executor: Executor,
    read: BatchReader,
    unified: UnifiedBatches,
    summary: BatchSummary,
    bounds: np.ndarray,
    schema: Schema,
) -> PartitionedCollection:
    """Shuffle on a cluster, where a lost partition is read again and must equal the original."""
    label_checksum = _compute_summary_checksum(summary)

    def verify_and_shuffle(executor: Executor, unified: UnifiedBatches) -> list[Handle]:
        # Other labels would give codes that are out of range, so they are checked before routing.
        [verified] = executor.map(
            verify_checksum, [[unified.summary, label_checksum]], _compute_summary_checksum
        )
        return _shuffle_events(executor, unified._replace(summary=verified), bounds, schema)

    def verify_partitions(executor: Executor, partitions: list[Handle]) -> list[Handle]:
        return executor.map(
            verify_checksum, map(list, zip(partitions, checksums)), compute_checksum
        )

    def recompute_partitions(executor: Executor) -> list[Handle]:
        partitions = verify_and_shuffle(executor, _unify_batches(executor, read(executor), schema))
        return verify_partitions(executor, partitions)

    partitions = verify_and_shuffle(executor, unified)
    checksums = executor.gather(executor.map(compute_checksum, partitions))
    return PartitionedCollection(
        executor, verify_partitions(executor, partitions), recompute_partitions
    )


def _compute_summary_checksum(summary: BatchSummary) -> int:
    return compute_label_checksum(summary.space)


def _check_npartitions(npartitions: int | None) -> None:
    if npartitions is not None:
        check_integer("npartitions", npartitions, 1, MAX_PARTITIONS, alternative="None")


def _check_summary(summary: BatchSummary, schema: Schema) -> None:
    """Raise ``InputError`` for no rows or ambiguous times; warn about dropped rows and typos."""
    required_columns = [*schema.dims[:2], *([] if schema.wide else schema.value_columns)]
    description = f"{summary.n_dropped:,} rows with no {' or '.join(map(repr, required_columns))}"
    if not summary.user_counts.any():
        dropped = f" after dropping {description}" if summary.n_dropped else ""
        raise InputError(f"There are no rows{dropped}. Check the source and any filter on it.")
    if summary.n_dropped:
        warn_caller(f"Dropped {description}.")
    for mode, levels in zip(schema.context, summary.space.labels[2:]):
        warn_about_similar_levels(mode, levels)
    if schema.time_format is None:
        check_unix_times(summary.time_extremes, schema.time)


def warn_about_similar_levels(mode: str, levels: pa.Array) -> None:
    """Warn if two ``levels`` look like different spellings of one."""
    if pair := find_similar_levels(levels):
        warn_caller(
            f"{mode!r} has both {pair[0]!a} and {pair[1]!a}, which stay separate levels. "
            "If they are the same level, use one spelling."
        )


def partition_users(user_counts: np.ndarray, npartitions: int | None) -> np.ndarray:
    """Return the bounds of non-empty user ranges with about equal numbers of events."""
    user_count = len(user_counts)
    if npartitions is None:
        event_count, thread_count = int(user_counts.sum()), get_thread_count()
        min_partition_count = max(
            event_count / MAX_PARTITION_EVENTS, user_count / MAX_PARTITION_USERS
        )
        npartitions = min(
            math.ceil(min_partition_count / thread_count) * thread_count,
            max(event_count // MIN_PARTITION_EVENTS, 1),
        )
        npartitions = max(npartitions, math.ceil(min_partition_count))
    return compute_divisions(user_counts + 1, npartitions)


def _unify_batches(
    executor: Executor, batch_groups: list[Handle], schema: Schema
) -> UnifiedBatches:
    """Encode the contexts of every batch and compute the union of their labels."""
    summarized = executor.map(encode_contexts, drain_list(batch_groups), schema)
    if executor.is_distributed:
        union = executor.tree_reduce(unify_labels, executor.map(summarize_batches, summarized))
        return UnifiedBatches(summarized, executor.map(finalize_labels, [union])[0], [])
    batches = [batch for batch_group in summarized for batch in batch_group]
    return UnifiedBatches(batches, *_merge_summaries([batch.summary for batch in batches]))


def _shuffle_events(
    executor: Executor, unified: UnifiedBatches, bounds: np.ndarray, schema: Schema
) -> list:
    """Send each event to its user's partition and return the handles of the sorted blocks."""
    summarized, global_summary, index_mappings = unified
    ranges = list(enumerate(pairwise(bounds.tolist())))
    if not executor.is_distributed:
        pairs = zip(drain_list(summarized), drain_list(index_mappings))
        routed = executor.map(lambda pair: _route_batch(pair[0], pair[1], bounds), pairs)
        partition_inputs = [
            [*user_range, [[batch[i] for batch in routed]]] for i, user_range in ranges
        ]
    else:
        routed = executor.map(route_events, drain_list(summarized), global_summary, bounds)
        partition_inputs = [
            [*user_range, executor.map(itemgetter(i), routed)] for i, user_range in ranges
        ]
    del routed
    return executor.map(sort_events, drain_list(partition_inputs), schema)


def _find_bin_range(executor: Executor, batch_groups: list[Handle], user: str) -> tuple[int, ...]:
    """Return the ``time_range`` that the tensor will have. `user` is the name of the user mode."""

    def summarize(bounds: tuple[int, ...]) -> TimeSummary:
        summaries = executor.map(summarize_batch_times, batch_groups, user, bounds)
        return merge_summaries(executor.gather(summaries))

    summary = summarize(ALL_TIMES)
    time_range = find_time_range(summary, summarize)
    warn_about_outliers(summary.extremes, time_range)
    return time_range


def summarize_batch_times(
    batch_group: list[EncodedBatch], user: str, bounds: tuple[int, ...]
) -> TimeSummary:
    """Summarize the times within `bounds`. Users are keyed by ID, as codes are per batch."""

    def summarize_batch(batch: EncodedBatch) -> TimeSummary:
        codes, labels = batch.modes[user]
        times = cast(np.ndarray, batch.times)
        return summarize_times(times, codes, lambda code: str(labels[code]), bounds)

    return merge_summaries(map(summarize_batch, batch_group))


def encode_contexts(batch_group: list[EncodedBatch], schema: Schema) -> list[SummarizedBatch]:
    """Add the derived modes to each batch and encode its context combinations."""
    summarized = []
    for modes, values, times, n_dropped, time_extremes, _ in batch_group:
        users, items, *contexts = columns = [
            modes[dim] if dim in modes else derive_context(dim, cast(np.ndarray, times), schema)
            for dim in schema.dims
        ]
        codes, combinations = encode_combinations(
            [mode.codes for mode in contexts], len(users.codes)
        )
        space = LabelSpace([column.labels for column in columns], combinations)
        counts = block_construction.count_codes(users.codes, len(users.labels))
        summary = BatchSummary(space, counts, n_dropped, time_extremes)
        summarized.append(
            SummarizedBatch(Events(users.codes, codes, items.codes, values, None, times), summary)
        )
    return summarized


def summarize_batches(batch_group: list[SummarizedBatch]) -> BatchSummary:
    """Return the combined summary of one batch group."""
    return (
        batch_group[0].summary
        if len(batch_group) == 1
        else unify_labels([batch.summary for batch in batch_group])
    )


def unify_labels(summaries: list[BatchSummary]) -> BatchSummary:
    """Combine summaries in an intermediate step of the tree reduction."""
    return _merge_summaries(summaries, is_final=False)[0]


def finalize_labels(summary: BatchSummary) -> BatchSummary:
    """Infer the type of IDs that were read as text, which needs the labels of every batch."""
    return _merge_summaries([summary])[0]


def _merge_summaries(
    summaries: list[BatchSummary], is_final: bool = True
) -> tuple[BatchSummary, list[IndexMapping]]:
    """Combine summaries, and return the mapping from the codes of each to those of the union."""
    space, index_mappings = unify_label_spaces([summary.space for summary in summaries], is_final)
    counts = np.zeros(len(space.labels[0]), np.int64)
    for summary, index_mapping in zip(summaries, index_mappings):
        np.add.at(counts, index_mapping.modes[0], summary.user_counts)
    n_dropped = sum(summary.n_dropped for summary in summaries)
    times = merge_time_ranges([summary.time_extremes for summary in summaries])
    return BatchSummary(space, counts, n_dropped, times), index_mappings


def route_events(
    batch_group: list[SummarizedBatch], global_summary: BatchSummary, bounds: np.ndarray
) -> list[tuple]:
    """Return, for each partition, its events from every batch in the unified codes."""
    return list(
        zip(
            *(
                _route_batch(
                    batch, map_label_space(batch.summary.space, global_summary.space), bounds
                )
                for batch in batch_group
            )
        )
    )


def _route_batch(
    batch: SummarizedBatch, index_mapping: IndexMapping, bounds: np.ndarray
) -> list[Events]:
    """Recode the events of one batch and split them by the user ranges in ``bounds``."""
    user_mapping, item_mapping = index_mapping.modes[:2]
    lookup_tables = (user_mapping, index_mapping.combinations, item_mapping)
    if any(lookup_table.min(initial=0) < 0 for lookup_table in lookup_tables):
        raise create_changed_source_error()
    partition_indices = np.searchsorted(bounds[1:], user_mapping, "right").astype(np.int32)
    sizes = np.bincount(partition_indices, batch.summary.user_counts, len(bounds) - 1).astype(
        np.int64
    )
    return block_construction.route_events_to_blocks(
        batch.events, lookup_tables, partition_indices, sizes
    )


def sort_events(partition_input: list, schema: Schema) -> Cells:
    """Build one block from ``[first user, end user, lists of routed events]``."""
    start, stop, event_groups = partition_input
    events = block_construction.sort_events_into_block(
        [events for group in event_groups for events in group], start, stop
    )
    if not schema.implicit:
        events = events._replace(weights=np.ones(len(events.items), np.float32))
    # Without times, the events of a cell are indistinguishable, so they are merged.
    return events if schema.time else block_construction.merge_repeated_cells(events)
