"""The first segment of a model whose users are in shards, and not in this process.

Only the IDs and the cell counts are in memory. A change to a shard is recorded as a
``PatchedShard``, until a save writes it to a new file.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import batched, pairwise
from typing import Any

import numpy as np

from daskhoals.data import Vocabulary
from daskhoals.data.label_extension import invert_codes
from daskhoals.directory import ModelDirectory
from daskhoals.execution.executor import Executor
from daskhoals.execution.factory import create_executor
from daskhoals.execution.local_executor import LocalExecutor
from daskhoals.execution.task_graph import Handle
from daskhoals.kernels.csr import build_indptr
from daskhoals.model.shard_file import ShardFile
from daskhoals.model.user_data import UserData
from daskhoals.model.user_store import Segment, scan_item_users


@dataclass(frozen=True, eq=False, repr=False)
class PatchedShard:
    """User ``i`` is ``base[sources[i]]`` or, for a negative source, ``patch[~sources[i]]``."""

    base: ShardFile | UserData
    sources: np.ndarray
    patch: UserData

    def take_users(self, codes: np.ndarray) -> UserData:
        sources = self.sources[codes]
        is_patched = sources < 0
        if not is_patched.any():
            return self.base.take_users(sources)
        patched = self.patch.take_users(~sources[is_patched])
        if is_patched.all():
            return patched
        joined = UserData.from_parts([self.base.take_users(sources[~is_patched]), patched])
        return joined.take_users(invert_codes(is_patched.argsort(kind="stable"), len(codes)))

    def decay(self, factor: float) -> PatchedShard:
        return replace(self, base=self.base.decay(factor), patch=self.patch.decay(factor))


# During a fit, a shard is the handle of a ``UserData``, which a task receives as that value.
type Shard = ShardFile | PatchedShard | UserData


class ShardedSegment(Segment):
    """Users whose rows and cells are read on demand. Shard ``i`` has ``bounds[i]:bounds[i + 1]``.

    Attributes
    ----------
    shards, bounds
    directory
        Where the shards' files are. It is None during a fit.
    executor
        During a fit, the executor whose handles `shards` are. Otherwise it is None.
    """

    is_sharded = True

    def __init__(
        self,
        shards: Sequence[Handle],
        bounds: np.ndarray,
        ids: Vocabulary,
        counts: np.ndarray,
        empty_users: UserData,
        directory: ModelDirectory | None = None,
        executor: Executor | None = None,
    ) -> None:
        self.shards, self.bounds, self.directory, self.executor = (
            shards,
            bounds,
            directory,
            executor,
        )
        self.new_ids, self.counts, self.empty_users = ids, counts, empty_users
        self.keys = self.new_keys = self.gram = None

    @property
    def users(self) -> UserData:  # type: ignore[override]
        """All users, read into this process."""
        return self.take_users(np.arange(len(self)))

    def take_users(self, indices: np.ndarray) -> UserData:
        """Read only the pages of `indices`. Files are read by this process, without a scheduler."""
        order = indices.argsort(kind="stable")
        ordered = indices[order]
        limits = ordered.searchsorted(self.bounds).tolist()
        requests = [
            [shard, ordered[start:stop] - first]
            for shard, first, (start, stop) in zip(self.shards, self.bounds, pairwise(limits))
            if start < stop
        ]
        executor = self.executor or LocalExecutor()
        parts = executor.gather(executor.map(_take_shard_users, requests))
        if limits[0] or not parts:
            parts.insert(0, self.empty_users.take_users(ordered[: limits[0]]))
        users = parts.pop() if len(parts) == 1 else UserData.from_parts(parts)
        del parts
        if np.array_equal(ordered, indices):
            return users
        return users.take_users(invert_codes(order, len(order)))

    def find_item_users(self, items: np.ndarray, item_count: int) -> np.ndarray:
        if not (len(items) and self.shards):
            return np.zeros(0, np.int64)
        return self._reduce_shards(_find_shard_users, np.concatenate, items, item_count)

    def reduce_users[Result](
        self, function: Callable[[UserData], Result], combine: Callable[[list[Any]], Result]
    ) -> Result:
        """Combine the results of `function` for the users of each shard, in order."""
        if not self.shards:
            return function(self.empty_users)
        return self._reduce_shards(_apply_to_shard, combine, function)

    def _reduce_shards(self, function: Callable, combine: Callable, *arguments: object) -> Any:
        executor = self.executor or create_executor()
        tasks = [[shard, bounds] for shard, bounds in zip(self.shards, pairwise(self.bounds))]
        total: list[Handle] = []
        # A local map holds all its results, so it takes as many shards as there are threads.
        step = len(tasks) if executor.is_distributed else executor.thread_count
        for group in batched(tasks, step, strict=False):
            total = [
                executor.tree_reduce(combine, total + executor.map(function, group, *arguments))
            ]
        return executor.gather(total[0])

    def assign_values(
        self, assign: Callable[[UserData, Any], UserData], values: Sequence[Handle]
    ) -> ShardedSegment:
        """During a fit, replace each shard ``i`` by ``assign(shard, values[i])``."""
        assert self.executor is not None
        segment, pairs = copy.copy(self), zip(self.shards, values, strict=True)
        segment.shards = self.executor.map(_assign_to_shard, map(list, pairs), assign)
        (empty_users,) = self.executor.map(_take_shard_users, [[segment.shards[0], np.arange(0)]])
        segment.empty_users, segment.gram = self.executor.gather(empty_users), None
        return segment

    def decay(self, factor: float) -> Segment:
        segment = copy.copy(self)
        segment.shards = [shard.decay(factor) for shard in self.shards]
        return segment

    def select_users(self, sources: np.ndarray, patch: UserData, ids: Vocabulary) -> Segment | None:
        """Return the users `sources`, as in ``PatchedShard``, without reading any.

        Return None during a fit, and unless those in this segment are in ascending order.
        """
        positions = np.flatnonzero(sources >= 0)
        stored = sources[positions]
        if self.executor or (stored[1:] <= stored[:-1]).any():
            return None
        if not len(stored):
            users = patch.take_users(~sources)
            shards, bounds = [users][: len(sources)], np.unique([0, len(sources)])
            return ShardedSegment(
                shards, bounds, ids, users.counts, self.empty_users, self.directory
            )
        limits = stored.searchsorted(self.bounds)
        used = np.flatnonzero(np.diff(limits))
        bounds = np.r_[0, positions[limits[used[1:]]], len(sources)]
        del positions, stored
        shards, counts = [], np.empty(len(sources), self.counts.dtype)
        for index, (start, stop) in zip(used.tolist(), pairwise(bounds)):
            first, last = self.bounds[index : index + 2]
            local, shard = sources[start:stop], self.shards[index]
            is_patched = local < 0
            shard_patch = patch.take_users(~local[is_patched])
            counts[start:stop] = self.counts[local.clip(0)]
            counts[start:stop][is_patched] = shard_patch.counts
            if is_patched.any() or len(local) < last - first:
                local = np.where(is_patched, -is_patched.cumsum(), local - first).astype(np.int32)
                shard = _patch_shard(shard, local, shard_patch)
            shards.append(shard)
        return ShardedSegment(shards, bounds, ids, counts, self.empty_users, self.directory)


def _patch_shard(shard: Any, sources: np.ndarray, patch: UserData) -> PatchedShard:
    """Return ``PatchedShard(shard, sources, patch)`` with one level, and no unused patched user."""
    if not isinstance(shard, PatchedShard):
        return PatchedShard(shard, sources, patch)
    inner = shard.sources[sources.clip(0)]
    sources = np.where(sources < 0, sources - len(shard.patch.counts), inner)
    is_patched = sources < 0
    patch = UserData.from_parts([shard.patch, patch]).take_users(~sources[is_patched])
    sources = np.where(is_patched, -is_patched.cumsum(), sources).astype(np.int32)
    return PatchedShard(shard.base, sources, patch)


def read_shard(shard: Shard, user_count: int) -> UserData:
    """Return all `user_count` users of `shard`."""
    return shard if isinstance(shard, UserData) else shard.take_users(np.arange(user_count))


def _take_shard_users(request: list) -> UserData:
    shard, indices = request
    return shard.take_users(indices)


def _apply_to_shard(task: list, function: Callable[[UserData], object]) -> object:
    shard, (start, stop) = task
    return function(read_shard(shard, stop - start))


def _assign_to_shard(pair: list, assign: Callable[[UserData, Any], UserData]) -> UserData:
    return assign(*pair)


def _find_shard_users(task: list, items: np.ndarray, item_count: int) -> np.ndarray:
    shard, (start, stop) = task
    if isinstance(shard, ShardFile):
        indptr, cell_items = shard.read_items()
    else:
        users = read_shard(shard, stop - start)
        assert users.cells is not None
        indptr, cell_items = build_indptr(users.counts), users.cells.items
    return start + np.unique(scan_item_users(indptr, cell_items, items, item_count))
