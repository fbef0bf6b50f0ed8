"""Communication with a cluster: the version check, and transfers in bounded messages."""

import pkgutil
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from dask.sizeof import sizeof

import daskhoals
from daskhoals.errors import InputError

if TYPE_CHECKING:
    from distributed import Client, Future

# The size of one message, which bounds the memory of a scheduler that relays it.
BATCH_BYTES = 2**26
# Above this size, a separate transfer (about 10 ms) is cheaper than a copy in every task.
LARGE_ARGUMENT_BYTES = 2**20


def is_large(value: object) -> bool:
    """Whether a task's argument should be transferred separately from the graph."""
    return sizeof(value) > LARGE_ARGUMENT_BYTES


def check_versions(client: Client, workers: list[str] | None = None) -> None:
    """Raise ``InputError`` if one of ``workers`` has another version of Python or of daskhoals.

    By default, check all workers and the scheduler, which deserializes the graphs. A process
    whose ``blocked-handlers`` setting forbids the request is not checked.
    """
    # Functions of the standard library are pickled by name. A closure would be pickled as
    # bytecode, which aborts another version of Python.
    for name, version in _run_on_cluster(client, workers, platform.python_version).items():
        if str(version).split(".")[:2] != platform.python_version().split(".")[:2]:
            raise InputError(
                f"{name} has Python {version}, but this process has {platform.python_version()}. "
                "Use the same minor version on the client, the scheduler and every worker."
            )
    versions = _run_on_cluster(client, workers, pkgutil.resolve_name, "daskhoals:__version__")
    for name, version in versions.items():
        if version != daskhoals.__version__:
            raise InputError(
                f"{name} has daskhoals version {version or 'none'}, but this process has "
                f"{daskhoals.__version__}. Install the same version on the scheduler and on every "
                "worker."
            )


def _run_on_cluster(
    client: Client, workers: list[str] | None, function: Callable[..., str], *args: str
) -> dict[str, str | None]:
    """Return ``function(*args)`` of each process that replies, or None for an ``ImportError``."""
    results = {}
    with suppress(ValueError):  # What Dask raises for a blocked handler.
        by_worker = client.run(function, *args, workers=workers, on_error="return")
        results = {f"Worker {worker}": result for worker, result in by_worker.items()}
    if workers is None:
        try:
            results["The scheduler"] = client.run_on_scheduler(function, *args)
        except (ValueError, ImportError) as error:
            results["The scheduler"] = error
    return {
        name: result if isinstance(result, str) else None
        for name, result in results.items()
        if isinstance(result, str | ImportError)
    }


def is_direct(client: Client) -> bool:
    """Whether data may bypass the scheduler. A firewall may hide a remote cluster's workers."""
    from distributed import LocalCluster

    if client.direct_to_workers is None:
        return isinstance(client.cluster, LocalCluster)
    return client.direct_to_workers


def split_into_batches(byte_counts: Sequence[int]) -> Iterator[slice]:
    """Yield consecutive slices that total at most ``BATCH_BYTES``, or hold a single value."""
    start = total = 0
    for index, byte_count in enumerate(byte_counts):
        if total and total + byte_count > BATCH_BYTES:
            yield slice(start, index)
            start, total = index, 0
        total += byte_count
    if byte_counts:
        yield slice(start, len(byte_counts))


def gather_futures(client: Client, futures: Sequence[Future]) -> Iterator[Any]:
    """Yield the results of ``futures`` in order, transferring one batch at a time."""
    from distributed import secede, wait

    # A task that waits for other tasks must give up its worker's thread, or they may never run.
    # The errors mean that this thread runs no task, or has seceded already.
    with suppress(ValueError, AttributeError, KeyError):
        secede()
    byte_counts = {}
    if len(futures) > 1:
        wait(futures)
        with suppress(KeyError):  # A result has failed or was just lost, which gather reports.
            byte_counts = client.nbytes([future.key for future in futures], summary=False)
    for batch in split_into_batches([byte_counts.get(future.key, 0) for future in futures]):
        yield from client.gather(list(futures[batch]), direct=is_direct(client))
