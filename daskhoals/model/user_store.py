"""The users of a model, as a log-structured list of immutable segments.

The first segment has the fitted arrays. Each update appends the users that it changed, and a user's
latest segment is the valid one. Segments refer to users, items and combinations by keys: a key is
the code in the first segment, or the next unused number, so a new ID renumbers no stored cell.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from daskhoals.als.incremental_update import compute_user_gram
from daskhoals.data import Vocabulary
from daskhoals.data.feature_table import FeatureTable
from daskhoals.data.label_extension import extend_labels, invert_codes
from daskhoals.execution.task_graph import SPLIT_EVERY
from daskhoals.kernels.block_construction import (
    concatenate_block_stream,
    count_codes,
    translate_codes,
)
from daskhoals.kernels.csr import CsrMatrix, build_indptr
from daskhoals.kernels.jit import compile_kernel, require_contiguous
from daskhoals.kernels.objective import Objective
from daskhoals.model.type_aliases import IdArray
from daskhoals.model.user_data import UserData

# A segment is merged into the previous one unless that has this many times its users. A larger
# ratio copies each user more often, and a smaller one gives a request more segments to search.
SEGMENT_SIZE_RATIO = 8
# A segment of fewer users is always merged, because copying it takes under a millisecond.
MIN_SEGMENT_USER_COUNT = 512
# Building a segment's item-to-users index takes about as long as this many scans of its cells, and
# 4 bytes per cell. It is built after that many, so a process with few updates never holds it.
SCANS_PER_INDEX = 16
# The users that a pass over the store copies at once, which keeps its temporary arrays small.
CHUNK_USER_COUNT = 16_384


class Segment:
    """Some users, and the IDs that first occur among them.

    Attributes
    ----------
    users : UserData
    keys : array or None
        The ascending keys of `users`. It is None in the first segment, where a key is an index.
    new_ids : Vocabulary
    new_keys : array or None
        The key of each of `new_ids`. It is None in the first segment.
    counts : array
        Those of `users`.
    gram : array or None
        The result of ``compute_user_gram`` for `users`, once it has been computed.
    """

    is_sharded = False

    def __init__(
        self,
        users: UserData,
        new_ids: Vocabulary,
        keys: np.ndarray | None = None,
        new_keys: np.ndarray | None = None,
    ) -> None:
        self.users, self.new_ids, self.keys, self.new_keys = users, new_ids, keys, new_keys
        self.counts = users.counts
        self.gram: np.ndarray | None = None
        self._scan_count = 0

    def __len__(self) -> int:
        return len(self.counts)

    @cached_property
    def empty_users(self) -> UserData:
        """No users, but with the fields and the types of `users`."""
        return self.users.take_users(np.arange(0))

    def take_users(self, indices: np.ndarray) -> UserData:
        return self.users.take_users(indices)

    def reduce_users[Result](
        self, function: Callable[[UserData], Result], combine: Callable[[list[Any]], Result]
    ) -> Result:
        """Combine the results of `function` for each chunk of `users`, in order."""
        results: list[Result] = []
        for start in range(0, max(len(self), 1), CHUNK_USER_COUNT):
            stop = min(start + CHUNK_USER_COUNT, len(self))
            results.append(function(self.users.slice_range(start, stop)))
            results = results if len(results) < SPLIT_EVERY else [combine(results)]
        return combine(results)

    def decay(self, factor: float) -> Segment:
        """Return the segment with its cells decayed by `factor`."""
        return Segment(self.users.decay(factor), self.new_ids, self.keys, self.new_keys)

    def select_users(self, sources: np.ndarray, patch: UserData, ids: Vocabulary) -> Segment | None:
        """Return a segment that refers to these users without a copy, or None if there is none."""
        return None

    def locate_keys(self, keys: np.ndarray) -> np.ndarray:
        """Return the index of each of `keys` in `users`, or -1."""
        if self.keys is None:
            return np.where(keys < len(self), keys, -1)
        indices = self.keys.searchsorted(keys)
        return np.where(self.keys.take(indices, mode="clip") == keys, indices, -1)

    def find_item_users(self, items: np.ndarray, item_count: int) -> np.ndarray:
        """Return the keys of the users with a cell of any of `items`, possibly repeated."""
        cells = self.users.cells
        assert cells is not None
        self._scan_count += 1
        if self._scan_count > SCANS_PER_INDEX and len(self) >= MIN_SEGMENT_USER_COUNT:
            index = self._users_by_item
            indices = index.take_rows(items[items < index.n_rows]).indices
        else:
            indices = scan_item_users(cells.indptr, cells.items, items, item_count)
        return indices if self.keys is None else self.keys[indices]

    @cached_property
    def _users_by_item(self) -> CsrMatrix:
        assert self.users.cells is not None
        indptr, items = map(require_contiguous, (self.users.cells.indptr, self.users.cells.items))
        counts = count_codes(items, int(items.max(initial=0)) + 1)
        index = CsrMatrix(build_indptr(counts), np.empty(len(items), np.int32))
        _scatter_users(indptr, items, index.indptr.copy(), index.indices)
        return index


class UserKeys(NamedTuple):
    """The key of each of some IDs, and those of the IDs that the store lacks, with their keys."""

    keys: np.ndarray
    new_ids: Vocabulary
    new_keys: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class UserStore:
    """All users of a model. Its methods take and return items and combinations as codes.

    Attributes
    ----------
    segments
        Oldest first.
    active_count
        The number of users with cells.
    features
        The attributes of the first segment's users, or None.
    item_codes, combination_codes : int32 arrays or None
        The model's code of each key, if they differ.
    gram
        The result of ``compute_user_gram`` for all users, or None until an update needs it.
    """

    segments: tuple[Segment, ...]
    active_count: int
    features: FeatureTable | None = None
    item_codes: np.ndarray | None = None
    combination_codes: np.ndarray | None = None
    gram: np.ndarray | None = None

    @classmethod
    def from_users(
        cls, users: UserData, ids: Vocabulary, features: FeatureTable | None = None
    ) -> UserStore:
        """Store `users`, which are in the order of `ids`."""
        return cls((Segment(users, ids),), int(np.count_nonzero(users.counts)), features)

    def __reduce__(self) -> tuple[Any, ...]:
        store = self.merged
        first = store.first
        first = first if first.is_sharded else Segment(first.users, first.new_ids)
        codes = store.item_codes, store.combination_codes
        return UserStore, ((first,), store.active_count, store.features, *codes, store.gram)

    @property
    def first(self) -> Segment:
        return self.segments[0]

    @property
    def user_count(self) -> int:
        """The number of users, which is also the next unused key."""
        return sum(len(segment.new_ids) for segment in self.segments)

    @property
    def changed_count(self) -> int:
        """The number of users in the segments that updates have appended."""
        return sum(map(len, self.segments[1:]))

    def get_keys(self, ids: Sequence | IdArray | pd.Series | pd.Index) -> np.ndarray:
        """Return the key of each of `ids`, or -1 if it is unknown."""
        keys = self.first.new_ids.get_codes(ids)
        for segment in self.segments[1:]:
            if segment.new_keys is not None and len(segment.new_keys) and keys.min(initial=0) < 0:
                codes = segment.new_ids.get_codes(ids)
                keys = np.where(codes >= 0, segment.new_keys[codes], keys)
        return keys

    def assign_keys(self, ids: pd.Index) -> UserKeys:
        """Look up the distinct `ids`, and give the next unused keys to those that are new."""
        keys, known_ids = self.get_keys(ids), self.first.new_ids
        is_new = keys < 0
        extended = extend_labels(Vocabulary(known_ids.labels[:1], known_ids.legacy), ids[is_new])
        codes = np.sort(extended.id_codes)
        keys[is_new] = self.user_count + codes.searchsorted(extended.id_codes)
        new_ids = Vocabulary(extended.labels[codes], known_ids.legacy)
        return UserKeys(keys, new_ids, self.user_count + np.arange(len(codes)))

    def gather_users(self, keys: np.ndarray) -> UserData:
        """Return a copy of the users with `keys`. An unused key gives a user without data."""
        users = _gather_users(self.segments, keys)
        return _translate_cells(users, self.item_codes, self.combination_codes)

    def gather_features(self, keys: np.ndarray) -> FeatureTable | None:
        """Return the attributes of the users with `keys`."""
        return self.features and self.features.take_rows(self.first.locate_keys(keys))

    def iterate_users(self, keys: np.ndarray | None = None) -> Iterator[UserData]:
        """Yield the users with `keys`, or all of them, in at least one chunk."""
        keys = np.arange(self.user_count) if keys is None else keys
        for start in range(0, max(len(keys), 1), CHUNK_USER_COUNT):
            yield self.gather_users(keys[start : start + CHUNK_USER_COUNT])

    def reduce_users[Result](
        self, function: Callable[..., Result], combine: Callable[[list[Any]], Result], *args: object
    ) -> Result:
        """Combine ``function(users, *args)`` of chunks of all users, in the order of their IDs.

        The tasks of a sharded store run on the active cluster.
        """
        store = self.merged
        codes = store.item_codes, store.combination_codes
        return store.first.reduce_users(partial(_call_with_codes, function, codes, args), combine)

    def find_item_users(self, items: np.ndarray, item_count: int) -> np.ndarray:
        """Return the keys of the users with a cell of any of `items`, possibly repeated."""
        keys = items if self.item_codes is None else _invert_keys(self.item_codes)[items]
        return np.concatenate([part.find_item_users(keys, item_count) for part in self.segments])

    def add_items(self, codes: np.ndarray, item_count: int) -> UserStore:
        """Move each item ``i`` to ``codes[i]``, and give keys to the other codes."""
        return replace(self, item_codes=_extend_keys(self.item_codes, codes, item_count))

    def add_combinations(self, codes: np.ndarray, count: int) -> UserStore:
        """Move each combination ``c`` to ``codes[c]``, or remove it (-1). Other codes get keys."""
        return replace(self, combination_codes=_extend_keys(self.combination_codes, codes, count))

    def with_gram(self, objective: Objective) -> UserStore:
        """Return an equal store that has `gram`."""
        if self.gram is not None:
            return self
        assert len(self.segments) == 1  # An update sets the Gram matrix before it adds a segment.
        if self.first.gram is None:
            gram: Any = self.first.reduce_users(partial(_compute_gram, objective), sum)
            self.first.gram = gram
        return replace(self, gram=self.first.gram)

    def assign_users(
        self, keys: np.ndarray, users: UserData, added: UserKeys, objective: Objective
    ) -> UserStore:
        """Return the store with `users` at the ascending `keys`, which include `added.new_keys`."""
        old, store = _gather_users(self.segments, keys), self.with_gram(objective)
        gram = store.gram + compute_user_gram(users.rows, users.counts, objective)
        gram -= compute_user_gram(old.rows, old.counts, objective)
        added_count = int(np.count_nonzero(users.counts) - np.count_nonzero(old.counts))
        key_maps = (
            None if codes is None else _invert_keys(codes)
            for codes in (self.item_codes, self.combination_codes)
        )
        users = _translate_cells(users._replace(has_preference=None), *key_maps)
        segments = [*self.segments, Segment(users, added.new_ids, keys, added.new_keys)]
        while len(segments) > 2 and len(segments[-2]) < max(
            SEGMENT_SIZE_RATIO * len(segments[-1]), MIN_SEGMENT_USER_COUNT
        ):
            segments[-2:] = [_merge_segments(*segments[-2:])]
        return replace(
            self, segments=tuple(segments), active_count=self.active_count + added_count, gram=gram
        )

    def decay(self, factor: float) -> UserStore:
        """Return the store with all cells decayed by `factor`."""
        return replace(self, segments=tuple(segment.decay(factor) for segment in self.segments))

    def select_users(self, keys: np.ndarray, ids: Vocabulary) -> UserStore:
        """Return a store of one segment that has the users `keys` (-1 if new), with the `ids`.

        It is compact, unless this store is sharded: then it refers to the same shards.
        """
        first, features = self.first, self.gather_features(keys)
        if first.is_sharded:
            sources, changes = first.locate_keys(keys), self.merge_changes()
            if changes is not None:
                sources[changes.locate_keys(keys) >= 0] = -1
            patched = np.flatnonzero(sources < 0)
            sources[patched] = ~np.arange(len(patched))
            patch = _gather_users(self.segments, keys[patched])
            if (segment := first.select_users(sources, patch, ids)) is not None:
                active_count = int(np.count_nonzero(segment.counts))
                codes = self.item_codes, self.combination_codes
                return UserStore((segment,), active_count, features, *codes)
        return UserStore.from_users(self._copy_users(keys), ids, features)

    def take_batch(self, codes: np.ndarray) -> UserStore:
        """Return a store of the distinct, ascending `codes` of the sorted IDs, for a task."""
        store = self.merged if len(codes) else self
        first = store.first
        # A slice of a string index would pickle all IDs.
        ids = Vocabulary(first.new_ids.labels.take(codes), first.new_ids.legacy)
        if first.is_sharded or not len(codes) or codes[-1] - codes[0] >= len(codes):
            return store.select_users(codes, ids)
        users = first.users.slice_range(codes[0], codes[-1] + 1)
        return UserStore.from_users(users, ids, store.gather_features(codes))

    def merge_changes(self) -> Segment | None:
        """Return the segments that updates have appended as one, or None if there are none."""
        return reduce(_merge_segments, self.segments[1:]) if len(self.segments) > 1 else None

    @property
    def is_compact(self) -> bool:
        """Whether the store is its own `compacted`."""
        is_recoded = self.item_codes is not None or self.combination_codes is not None
        return len(self.segments) == 1 and not (self.first.is_sharded or is_recoded)

    @property
    def merged(self) -> UserStore:
        """An equal store of one segment, in which a user's key is the code of the sorted ID."""
        is_recoded = self.item_codes is not None or self.combination_codes is not None
        is_merged = len(self.segments) == 1 and (self.first.is_sharded or not is_recoded)
        return self if is_merged else self._merged

    @property
    def compacted(self) -> UserStore:
        """`merged`, with all users in memory and with cells in the model's codes."""
        store = self.merged
        return store._loaded if store.first.is_sharded else store

    @cached_property
    def _merged(self) -> UserStore:
        new_ids, new_keys = Vocabulary(self.first.new_ids.labels[:0]), np.zeros(0, np.int64)
        for segment in self.segments[1:]:
            new_ids, new_keys = _merge_ids(new_ids, new_keys, segment.new_ids, segment.new_keys)
        ids, keys = _merge_ids(self.first.new_ids, np.arange(len(self.first)), new_ids, new_keys)
        return replace(self.select_users(keys, ids), gram=self.gram)

    @cached_property
    def _loaded(self) -> UserStore:
        users = self.gather_users(np.arange(self.user_count))
        return replace(
            UserStore.from_users(users, self.first.new_ids, self.features), gram=self.gram
        )

    def _copy_users(self, keys: np.ndarray) -> UserData:
        """Gather the users with `keys`, without a second copy of their cells."""

        def strip_cells(segment: Segment) -> Segment:
            return Segment(segment.users._replace(cells=None), segment.new_ids, segment.keys)

        if self.first.is_sharded:
            return self.gather_users(keys)
        users = _gather_users(list(map(strip_cells, self.segments)), keys)
        if self.first.users.cells is None:
            return users
        blocks: Any = (chunk.cells for chunk in self.iterate_users(keys))
        return users._replace(cells=concatenate_block_stream(blocks, int(users.counts.sum())))


def scan_item_users(
    indptr: np.ndarray, cell_items: np.ndarray, items: np.ndarray, item_count: int
) -> np.ndarray:
    """Return the user index of each cell whose element of `cell_items` is one of `items`."""
    item_mask = np.zeros(item_count, bool)
    item_mask[items] = True
    entries = _find_entries(require_contiguous(cell_items), item_mask)
    return indptr.searchsorted(entries, "right") - 1


def _compute_gram(objective: Objective, users: UserData) -> np.ndarray:
    return compute_user_gram(users.rows, users.counts, objective)


def _call_with_codes(function: Callable, codes: tuple, args: tuple, users: UserData) -> Any:
    return function(_translate_cells(users, *codes), *args)


def _invert_keys(codes: np.ndarray) -> np.ndarray:
    return invert_codes(codes, len(codes)).astype(np.int32)


def _extend_keys(key_codes: np.ndarray | None, codes: np.ndarray, count: int) -> np.ndarray:
    new_codes = np.flatnonzero(invert_codes(codes, count) < 0)
    old_codes = codes if key_codes is None else np.where(key_codes < 0, -1, codes[key_codes])
    return np.concatenate([old_codes, new_codes], dtype=np.int32)


def _translate_cells(
    users: UserData, items: np.ndarray | None, combinations: np.ndarray | None
) -> UserData:
    """Replace each item ``i`` of the cells with ``items[i]``, and likewise the combinations."""
    cells = users.cells
    if cells is not None and items is not None:
        cells = cells._replace(items=translate_codes(items, cells.items))
    if cells is not None and combinations is not None:
        cells = cells._replace(contexts=translate_codes(combinations, cells.contexts))
    return users if cells is users.cells else users._replace(cells=cells)


def _gather_users(segments: Sequence[Segment], keys: np.ndarray) -> UserData:
    """Copy each of `keys` from the last of `segments` that has it. The first has all others."""
    parts, members, pending = [], [], np.arange(len(keys))
    for segment in segments[:0:-1]:
        indices = segment.locate_keys(keys[pending])
        if (is_found := indices >= 0).any():
            parts.append(segment.take_users(indices[is_found]))
            members.append(pending[is_found])
            pending = pending[~is_found]
    if len(pending) or not parts:
        parts.append(segments[0].take_users(segments[0].locate_keys(keys[pending])))
        members.append(pending)
    if len(parts) == 1:
        return parts[0]
    return UserData.from_parts(parts).take_users(invert_codes(np.concatenate(members), len(keys)))


def _merge_segments(older: Segment, newer: Segment) -> Segment:
    assert older.keys is not None and newer.keys is not None and older.new_keys is not None
    keys = np.union1d(older.keys, newer.keys)
    new_ids, new_keys = _merge_ids(older.new_ids, older.new_keys, newer.new_ids, newer.new_keys)
    return Segment(_gather_users([older, newer], keys), new_ids, keys, new_keys)


def _merge_ids(
    ids: Vocabulary, keys: np.ndarray, other_ids: Vocabulary, other_keys: np.ndarray | None
) -> tuple[Vocabulary, np.ndarray]:
    """Return the union of two disjoint sets of IDs, and its keys."""
    if not len(other_ids):
        return ids, keys
    assert other_keys is not None
    if not len(ids):
        return other_ids, other_keys
    extended = extend_labels(ids, other_ids.labels)
    merged_keys = extended.reindex_rows(keys)
    merged_keys[extended.id_codes] = other_keys
    return Vocabulary(extended.labels, ids.legacy), merged_keys


@compile_kernel
def _find_entries(items: np.ndarray, item_mask: np.ndarray) -> np.ndarray:
    """Return ``flatnonzero(item_mask[items])``, without a temporary array as long as `items`."""
    entries = []
    for entry in range(len(items)):
        if item_mask[np.uint32(items[entry])]:
            entries.append(entry)
    return np.array(entries)


@compile_kernel
def _scatter_users(
    indptr: np.ndarray, items: np.ndarray, cursors: np.ndarray, users: np.ndarray
) -> None:
    """Write each entry's user to `users` at the cursor of its item, and advance that cursor."""
    for user in range(len(indptr) - 1):
        for entry in range(indptr[user], indptr[user + 1]):
            users[cursors[items[entry]]] = user
            cursors[items[entry]] += 1
