"""A tensor's partitions, stored in this process or as task results on a cluster."""

import uuid
from collections.abc import Callable, Iterable, Iterator

import dask
from dask.delayed import Delayed
from dask.task_spec import DataNode

from daskhoals.execution.executor import Executor
from daskhoals.execution.factory import create_executor
from daskhoals.execution.local_executor import LocalExecutor
from daskhoals.execution.task_graph import Handle


class PartitionedCollection:
    """Computed partitions that stay usable when the active scheduler changes.

    ``recompute`` computes them with an executor. It is kept only while they are on a cluster, to
    be called if that cluster closes.
    """

    def __init__(
        self,
        executor: Executor,
        handles: list[Handle],
        recompute: Callable[[Executor], list[Handle]] | None = None,
    ) -> None:
        self._executor, self._handles = executor, handles
        self._recompute = recompute if executor.is_distributed else None
        self._copies: list[Handle] = []

    def get_location(self) -> tuple[Executor, list[Handle]]:
        """Return the executor that stores the partitions, and their handles."""
        if (recompute := self._recompute) is not None:
            executor = create_executor(check_version=False)
            if not _are_available(self._handles, executor):
                self._handles, self._executor = recompute(executor), executor
                if not executor.is_distributed:
                    self._recompute = None
        return self._executor, self._handles

    def get_handles(self, executor: Executor) -> list[Handle]:
        """Return handles for ``executor``, transferring the partitions if necessary."""
        owner, handles = self.get_location()
        if owner.client is executor.client:
            return list(handles)
        if not executor.is_distributed:
            return list(owner.gather_in_batches(handles))
        if not _are_available(self._copies, executor):
            self._copies = [executor.store_value(value) for value in handles]
        return list(self._copies)

    def to_delayed(self) -> list[Delayed]:
        """Wrap each computed partition in a ``Delayed`` for the active scheduler."""
        executor = create_executor(check_version=False)
        handles = self.get_handles(executor)
        if executor.is_distributed:
            return [dask.delayed(future) for future in handles]
        keys = [f"cells-{uuid.uuid4().hex}" for _ in handles]
        return [Delayed(key, {key: DataNode(key, value)}) for key, value in zip(keys, handles)]

    def map(self, function: Callable[..., object], *args: object) -> PartitionedCollection:
        """Compute ``function(partition, *args)`` for each partition, where it is stored."""
        return self._derive_collection(
            lambda executor: executor.map(function, self.get_handles(executor), *args)
        )

    def select_partitions(self, partition_indices: Iterable[int]) -> PartitionedCollection:
        """Return a collection of the partitions at ``partition_indices``."""
        indices = list(partition_indices)
        return self._derive_collection(
            lambda executor: list(map(self.get_handles(executor).__getitem__, indices))
        )

    def gather_values(self) -> list:
        """Return the partitions in the memory of this process."""
        return self.get_handles(LocalExecutor())

    def iterate_values(self) -> Iterator:
        """Yield the partitions in order, transferring a bounded batch at a time."""
        executor, handles = self.get_location()
        return executor.gather_in_batches(handles)

    def _derive_collection(
        self, compute: Callable[[Executor], list[Handle]]
    ) -> PartitionedCollection:
        executor, _ = self.get_location()
        return PartitionedCollection(executor, compute(executor), compute)

    def __reduce__(self) -> tuple:
        return PartitionedCollection, (LocalExecutor(), self.gather_values())


def _are_available(futures: list[Handle], executor: Executor) -> bool:
    return bool(futures) and all(
        future.client is executor.client and not future.cancelled() for future in futures
    )
