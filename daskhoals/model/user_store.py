"""The users of a model, as a log-structured list of immutable segments.

The first segment has the fitted arrays. Each update appends the users that it changed, and a user's
latest segment is the valid one. Segments refer to users, items and combinations by keys: a key is
the code in the first segment, or the next unused number, so a new ID renumbers no stored cell.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from daskhoals.als.incremental_update import compute_user_gram
from daskhoals.data import Vocabulary
from daskhoals.data.feature_table import FeatureTable
from daskhoals.data.label_extension import extend_labels, invert_codes
from daskhoals.kernels.block_construction import (
    concatenate_block_stream,
    count_codes,
    translate_codes,
)
from daskhoals.kernels.cells import Cells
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
    gram : array or None
        The result of ``compute_user_gram`` for `users`, once it has been computed.
    """

    def __init__(
        self,
        users: UserData,
        new_ids: Vocabulary,
        keys: np.ndarray | None = None,
        new_keys: np.ndarray | None = None,
    ) -> None:
        self.users, self.new_ids, self.keys, self.new_keys = users, new_ids, keys, new_keys
        self.gram: np.ndarray | None = None
        self._scan_count = 0

    def __len__(self) -> int:
        return len(self.users.rows)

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
            item_mask = np.zeros(item_count, bool)
            item_mask[items] = True
            entries = _find_entries(require_contiguous(cells.items), item_mask)
            indices = cells.indptr.searchsorted(entries, "right") - 1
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
        store = self.compacted
        return UserStore.from_users, (store.first.users, store.first.new_ids, store.features)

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

    def find_item_users(self, items: np.ndarray, item_count: int) -> np.ndarray:
        """Return the keys of the users with a cell of any of `items`, possibly repeated."""
        keys = items if self.item_codes is None else _invert_keys(self.item_codes)[items]
        return np.concatenate([part.find_item_users(keys, item_count) for part in self.segments])

    def add_items(self, codes: np.ndarray, item_count: int) -> UserStore:
        """Move each item ``i`` to ``codes[i]``, and give keys to the other codes."""
        return replace(self, item_codes=_extend_keys(self.item_codes, codes, item_count))

    def add_combinations(self, codes: np.ndarray, count: int) -> UserStore:
        """Move each combination ``c`` to ``codes[c]``, and give keys to the other codes."""
        return replace(self, combination_codes=_extend_keys(self.combination_codes, codes, count))

    def with_gram(self, objective: Objective) -> UserStore:
        """Return an equal store that has `gram`."""
        if self.gram is not None:
            return self
        assert len(self.segments) == 1  # An update sets the Gram matrix before it adds a segment.
        if self.first.gram is None:
            users = self.first.users
            self.first.gram = compute_user_gram(users.rows, users.counts, objective)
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

    def map_values(self, function: Callable[[Cells], Cells]) -> UserStore:
        """Apply `function`, which may change only the values and weights, to all cells."""
        segments = (
            Segment(
                part.users._replace(cells=part.users.cells and function(part.users.cells)),
                part.new_ids,
                part.keys,
                part.new_keys,
            )
            for part in self.segments
        )
        return replace(self, segments=tuple(segments))

    @property
    def compacted(self) -> UserStore:
        """An equal store of one segment, in which keys are the codes of the sorted IDs."""
        return self if self._is_compact else self._compacted

    @property
    def _is_compact(self) -> bool:
        is_recoded = self.item_codes is not None or self.combination_codes is not None
        return len(self.segments) == 1 and not is_recoded

    @cached_property
    def _compacted(self) -> UserStore:
        new_ids, new_keys = Vocabulary(self.first.new_ids.labels[:0]), np.zeros(0, np.int64)
        for segment in self.segments[1:]:
            new_ids, new_keys = _merge_ids(new_ids, new_keys, segment.new_ids, segment.new_keys)
        ids, keys = _merge_ids(self.first.new_ids, np.arange(len(self.first)), new_ids, new_keys)
        store = UserStore.from_users(self._copy_users(keys), ids, self.gather_features(keys))
        return replace(store, gram=self.gram)

    def _copy_users(self, keys: np.ndarray) -> UserData:
        """Gather the users with `keys`, without a second copy of their cells."""

        def strip_cells(segment: Segment) -> Segment:
            return Segment(segment.users._replace(cells=None), segment.new_ids, segment.keys)

        users = _gather_users(list(map(strip_cells, self.segments)), keys)
        if self.first.users.cells is None:
            return users
        blocks: Any = (chunk.cells for chunk in self.iterate_users(keys))
        return users._replace(cells=concatenate_block_stream(blocks, int(users.counts.sum())))


def _invert_keys(codes: np.ndarray) -> np.ndarray:
    return invert_codes(codes, len(codes)).astype(np.int32)


def _extend_keys(key_codes: np.ndarray | None, codes: np.ndarray, count: int) -> np.ndarray:
    new_codes = np.flatnonzero(invert_codes(codes, count) < 0)
    old_codes = codes if key_codes is None else codes[key_codes]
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
            parts.append(segment.users.take_users(indices[is_found]))
            members.append(pending[is_found])
            pending = pending[~is_found]
    if len(pending) or not parts:
        parts.append(segments[0].users.take_users(segments[0].locate_keys(keys[pending])))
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
