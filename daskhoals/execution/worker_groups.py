"""Disjoint groups of workers, so that independent computations exchange no data between groups."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class WorkerGroup(NamedTuple):
    """The workers whose position in the cluster is ``offset`` modulo ``stride``.

    If workers join or leave so that ``stride`` no longer divides their number, the groups overlap.
    That costs traffic, but does not change any result.
    """

    offset: int = 0
    stride: int = 1

    def count_workers(self, cluster_worker_count: int) -> int:
        """Return the number of distinct workers that the group's partitions prefer."""
        return cluster_worker_count // math.gcd(cluster_worker_count, self.stride)

    def to_cluster_index(self, partition_index: int | None) -> int | None:
        """Convert a partition index within the group to one within the whole cluster."""
        return None if partition_index is None else self.offset + self.stride * partition_index


ALL_WORKERS = WorkerGroup()
_active_group: ContextVar[WorkerGroup] = ContextVar("worker_group", default=ALL_WORKERS)


@contextmanager
def use_worker_group(group: WorkerGroup) -> Iterator[None]:
    """Assign new tasks to ``group``, and make the executor count only its workers and threads."""
    token = _active_group.set(group)
    try:
        yield
    finally:
        _active_group.reset(token)


def get_worker_group() -> WorkerGroup:
    """Return the group of the innermost ``use_worker_group``, or ``ALL_WORKERS``."""
    return _active_group.get()
