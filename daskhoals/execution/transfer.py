"""Communication with a cluster: the version check, and transfers in bounded messages."""

from collections.abc import Iterator, Sequence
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
    """Raise ``InputError`` if one of ``workers`` has another version of daskhoals.

    By default, check all workers and the scheduler, which deserializes the graphs. A process
    whose ``blocked-handlers`` setting forbids the request is not checked.
    """

    def get_version() -> str:  # A closure is pickled by value, so it runs without the package.
        try:
            return __import__("daskhoals").__version__
        except ImportError:
            return "none"

    versions = {}
    with suppress(ValueError):  # What Dask raises for a blocked handler.
        by_worker = client.run(get_version, workers=workers, on_error="ignore")
        versions = {f"Worker {worker}": version for worker, version in by_worker.items()}
    if workers is None:
        with suppress(ValueError):
            versions["The scheduler"] = client.run_on_scheduler(get_version)
    for name, version in versions.items():
        if version != daskhoals.__version__:
            raise InputError(
                f"{name} has daskhoals version {version}, but this process has "
                f"{daskhoals.__version__}. Install the same version on the scheduler and on every "
                "worker."
            )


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
