"""The owner of the process-wide limit on BLAS threads."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from threadpoolctl import OpenBLASController, ThreadpoolController


@cache
def _get_controller(*, is_thread_local: bool) -> ThreadpoolController:
    """Select the BLAS libraries whose limit is per thread, or else those where it is global."""
    import scipy.linalg  # noqa: F401  Compiled kernels use SciPy's BLAS, which must be loaded.

    blas = ThreadpoolController().select(user_api="blas")
    paths = [
        library["filepath"]
        for library in blas.info()
        if is_thread_local
        == (library["internal_api"] == "mkl" or library.get("threading_layer") == "openmp")
    ]
    return blas.select(filepath=paths)


class _SharedLimit:
    """The first holder sets the limit and the last restores the setting, in any order of exit."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders: set[object] = set()
        self._restore = ExitStack()

    def acquire(self, holder: object) -> None:
        with self._lock:
            if not self._holders:
                self._restore.enter_context(_get_controller(is_thread_local=False).limit(limits=1))
                # Otherwise threadpoolctl would ignore a restore by any other thread.
                OpenBLASController.clear_controlling_thread()
            self._holders.add(holder)

    def release(self, holder: object) -> None:
        with self._lock:
            self._holders.discard(holder)
            if not self._holders:
                self._restore.close()

    def reset_after_fork(self) -> None:
        """The threads that held the limit or its lock do not exist in the child."""
        self._lock = threading.Lock()
        self._holders.clear()
        self._restore.close()


_limit = _SharedLimit()
if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_limit.reset_after_fork)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, because its threads would compete with the executor's."""
    holder = object()
    try:
        _limit.acquire(holder)
        with _get_controller(is_thread_local=True).limit(limits=1):
            yield
    finally:
        _limit.release(holder)


def call_with_one_blas_thread[Result](function: Callable[..., Result], *args: object) -> Result:
    """Run a task under the limit, which Dask sets only for a worker that has a nanny."""
    with limit_blas_threads():
        return function(*args)
