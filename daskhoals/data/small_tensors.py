"""Auxiliary fits on small tensors run in the client, where they need no scheduling."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

from daskhoals.data.tensor import Tensor
from daskhoals.execution.scheduler import get_active_client, ignore_client

# With fewer entries, a fit on a cluster spends nine tenths of its time waiting for the scheduler.
MIN_DISTRIBUTED_NNZ = 200_000


@contextmanager
def run_in_client_if_small(tensor: Tensor) -> Iterator[Tensor]:
    """Yield ``tensor`` or, on a cluster, a local copy of a small one with the cluster ignored.

    The block must use no other tensor, whose partitions would be read again from their source.
    """
    if tensor.nnz >= MIN_DISTRIBUTED_NNZ or get_active_client() is None:
        yield tensor
        return
    local = copy.copy(tensor)
    local.events = copy.copy(tensor.events)  # Its `__reduce__` gathers the partitions.
    local._cells = copy.copy(tensor._cells) if tensor.schema.time else local.events
    with ignore_client():
        yield local
