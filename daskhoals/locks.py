"""Locks that are looked up by key, so that the objects they guard can still be pickled."""

import os
import threading
from collections.abc import Hashable
from weakref import WeakValueDictionary


class _LockRegistry:
    """The locks that some thread holds or waits for. All others are garbage collected."""

    def __init__(self) -> None:
        self.reset_state()

    def reset_state(self) -> None:
        self.guard = threading.Lock()
        self.locks: WeakValueDictionary[Hashable, threading.RLock] = WeakValueDictionary()


_registry = _LockRegistry()
if hasattr(os, "register_at_fork"):
    # A forked child has none of the threads that would release the parent's locks.
    os.register_at_fork(after_in_child=_registry.reset_state)


def get_lock(key: Hashable) -> threading.RLock:
    """Return this process's reentrant lock for ``key``."""
    with _registry.guard:
        return _registry.locks.setdefault(key, threading.RLock())
