"""Selection of the executor for the active scheduler."""

from collections.abc import Iterator
from contextlib import contextmanager

from daskhoals.execution.blas_threads import limit_blas_threads
from daskhoals.execution.executor import Executor
from daskhoals.execution.local_executor import LocalExecutor
from daskhoals.execution.scheduler import get_active_client
from daskhoals.execution.transfer import check_versions


def create_executor(*, check_version: bool = True) -> Executor:
    """Create an executor whose handles stay valid for as long as they are referenced.

    With ``check_version``, raise ``InputError`` if the cluster has another version of daskhoals.
    """
    client = get_active_client()
    if client is None:
        return LocalExecutor()
    # Importing distributed takes about a second, which local use should not pay.
    from daskhoals.execution.distributed_executor import DistributedExecutor

    if check_version:
        check_versions(client)
    return DistributedExecutor(client)


@contextmanager
def open_executor() -> Iterator[Executor]:
    """Create the executor of one job. Any exit, an interrupt too, frees the job's results."""
    executor = create_executor()
    try:
        with limit_blas_threads():
            yield executor
    finally:
        executor.release_handles()
