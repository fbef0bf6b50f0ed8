"""Which Dask scheduler the calling thread uses, and how many threads that scheduler has."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

import dask
import dask.threaded
from dask.base import get_scheduler
from dask.system import CPU_COUNT

if TYPE_CHECKING:
    from distributed import Client

_is_local_only: ContextVar[bool] = ContextVar("is_local_only", default=False)


@contextmanager
def ignore_client() -> Iterator[None]:
    """Run the calling thread's work in this process, even while a ``Client`` is open."""
    token = _is_local_only.set(True)
    try:
        yield
    finally:
        _is_local_only.reset(token)


def get_active_client() -> Client | None:
    """Return the ``Client`` that Dask would use now, or None."""
    if _is_local_only.get() or "distributed" not in sys.modules:
        return None
    owner = getattr(get_scheduler(), "__self__", None)
    return owner if isinstance(owner, sys.modules["distributed"].Client) else None


def get_blocking_client() -> Client | None:
    """Return the active ``Client`` unless it is asynchronous, for work that can do without it."""
    try:
        return get_active_client()
    except RuntimeError:  # What Dask raises for an asynchronous client.
        return None


def get_local_thread_count() -> int:
    """Return the number of threads that Dask's configuration allows in this process."""
    if dask.config.get("scheduler", None) in ("sync", "synchronous", "single-threaded"):
        return 1
    return dask.config.get("num_workers", None) or CPU_COUNT


def get_thread_count() -> int:
    """Return the thread count of the active cluster or, without one, of this process."""
    client = get_blocking_client()
    return (sum(client.nthreads().values()) if client else 0) or get_local_thread_count()


def _discard_inherited_schedulers() -> None:
    """A forked child has Dask's pools and clients without their threads, so using one would hang.

    Dask has no public way to reset them.
    """
    dask.threaded.default_pool = None
    dask.threaded.pools.clear()
    dask.threaded.pools_lock = threading.Lock()
    if client_module := sys.modules.get("distributed.client"):
        client_module._global_clients.clear()
        client_module._current_client.set(None)
        if dask.config.get("scheduler", None) == "dask.distributed":  # Set by the parent's client.
            dask.config.set(scheduler=None)


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_discard_inherited_schedulers)
