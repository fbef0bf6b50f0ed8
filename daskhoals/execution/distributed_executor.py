"""The executor on a ``distributed`` cluster: worker affinity, transfers and lost workers."""

import errno
import itertools
import logging
import uuid
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from functools import partial
from typing import Any

import dask
from dask.delayed import Delayed
from dask.sizeof import sizeof
from dask.task_spec import TaskRef
from dask.tokenize import normalize_token
from dask.typing import Key
from dask.utils import funcname
from distributed import Client, Future, KilledWorker

from daskhoals.execution import transfer
from daskhoals.execution.allocators import reuse_freed_memory
from daskhoals.execution.blas_threads import call_with_one_blas_thread
from daskhoals.execution.executor import Executor
from daskhoals.execution.fusion import fuse_tasks
from daskhoals.execution.task_graph import (
    Handle,
    TaskNode,
    Tree,
    add_terms,
    build_dask_graph,
    build_reduction_tree,
    create_task,
    get_leaves,
    map_leaves,
)
from daskhoals.execution.worker_groups import ALL_WORKERS, get_worker_group, use_worker_group

MAX_ATTEMPT_COUNT = 5  # Outlasts a rolling restart, yet a task that kills its worker ends the job.
SCATTER_TIMEOUT_SECONDS = 0.5  # Short, because any other worker can take the data instead.
# These come from a file system and not from a connection, so a retry would fail again.
DISK_ERRNOS = errno.ENOSPC, errno.EACCES, errno.ENOENT, errno.EROFS
logger = logging.getLogger("daskhoals")


class _UniqueKeyGraph(dict):
    """A graph whose keys are unique, so that Dask need not hash every argument to name it."""


normalize_token.register(_UniqueKeyGraph, lambda graph: next(iter(graph)))


class DistributedExecutor(Executor):
    """Partition ``i`` prefers worker ``i`` modulo their number, so that it is never moved."""

    client: Client

    def __init__(self, client: Client) -> None:
        self.client = client
        self._token = uuid.uuid4().hex
        self._graph_numbers = itertools.count()
        self._futures: weakref.WeakSet[Future] = weakref.WeakSet()
        self._is_retrying = False
        self._threads_by_worker: dict[str, int] = {}  # Requested at first use.

    @property
    def thread_count(self) -> int:
        threads = self._get_threads_by_worker()
        return sum(threads.values()) * self.worker_count // len(threads)

    @property
    def worker_count(self) -> int:
        return get_worker_group().count_workers(len(self._get_threads_by_worker()))

    def tree_sum(self, name: str, terms: Sequence[object]) -> Handle:
        """Defer a running sum per thread, then a sum per worker, then a sum across workers."""
        slot_count, step, sums = self._get_slot_count(), self.worker_count, list(terms)
        for index in range(slot_count, len(terms)):
            slot = index % slot_count
            sums[slot] = create_task(
                name, add_terms, sums[slot], terms[index], partition_index=index
            )
        slots = range(min(slot_count, len(terms)))
        worker_sums = [
            build_reduction_tree(name, add_terms, sums[first:slot_count:step], slots[first::step])
            for first in slots[:step]
        ]
        return build_reduction_tree(name, add_terms, worker_sums, slots)

    def map(self, function: Callable[..., object], inputs: Iterable, *args: object) -> list[Handle]:
        nodes = [create_task(funcname(function), function, value, *args) for value in inputs]
        return self._submit_nodes(nodes) if nodes else []

    def persist_delayed(self, tasks: Sequence[Delayed]) -> list[Handle]:
        return self._track_futures(self.client.compute(list(tasks)))

    def store_value(self, value: object) -> Handle:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            future = self.client.submit(
                partial(_return_value, value), key=f"stored-{uuid.uuid4().hex}"
            )
        return self._track_futures([future])[0]

    def scatter(self, tree: Tree, partition_index: int = 0) -> Tree:
        values_by_worker: dict[str, list[object]] = defaultdict(list)

        def assign_to_worker(value: object, index: int) -> str:
            worker = self._get_preferred_worker(index)
            values_by_worker[worker].append(value)
            return worker

        workers = map_leaves(assign_to_worker, tree, partition_index)
        futures_by_worker: dict[str, Iterator[Future]] = {}
        for worker, values in values_by_worker.items():
            batches = transfer.split_into_batches([sizeof(value) for value in values])
            futures = [self._scatter_to_worker(values[batch], worker) for batch in batches]
            futures_by_worker[worker] = itertools.chain.from_iterable(futures)
        return map_leaves(lambda worker, _: next(futures_by_worker[worker]), workers)

    def gather(self, tree: Tree) -> Tree:
        leaves = get_leaves(tree)
        if not any(isinstance(leaf, Future) for leaf in leaves):
            return tree
        values = self.gather_in_batches(leaves)
        tree = map_leaves(lambda leaf, _: next(values), tree)
        if self._threads_by_worker:
            self._refresh_workers()
        return tree

    def gather_in_batches(self, handles: Sequence[Handle]) -> Iterator[Any]:
        futures = [handle for handle in handles if isinstance(handle, Future)]
        values = transfer.gather_futures(self.client, futures)
        return (next(values) if isinstance(handle, Future) else handle for handle in handles)

    def run_with_retries[Result](self, function: Callable[[], Result]) -> Result:
        was_retrying, self._is_retrying = self._is_retrying, True
        try:
            for _ in range(MAX_ATTEMPT_COUNT - 1):
                try:
                    return function()
                except (CancelledError, KilledWorker, OSError) as error:
                    if self.client.status != "running" or getattr(error, "errno", 0) in DISK_ERRNOS:
                        raise
                    logger.info("Lost data on the cluster (%s); retrying.", repr(error))
                self._refresh_workers()
            return function()
        finally:
            self._is_retrying = was_retrying

    def release_handles(self) -> None:
        for future in list(self._futures):
            future.release()

    def _submit_nodes(self, nodes: Sequence[TaskNode]) -> list[Handle]:
        graph_number = next(self._graph_numbers)
        large_arguments: dict[int, Future] = {}

        def get_key(node: TaskNode) -> Key:
            # A node may be part of two graphs, and be fused differently in each.
            return f"{node.name}-{self._token}", graph_number, node.serial_number

        def convert_argument(value: object, partition_index: int | None) -> object:
            if not isinstance(value, Future) and transfer.is_large(value):
                if id(value) not in large_arguments:
                    large_arguments[id(value)] = self._send_argument(value, partition_index or 0)
                value = large_arguments[id(value)]
            return TaskRef(value.key) if isinstance(value, Future) else value

        graph = build_dask_graph(nodes, get_key, convert_argument, _wrap_task)
        tasks, keys = graph.tasks, [get_key(node) for node in nodes]
        if any(index is not None for index in graph.partition_indices.values()):
            with use_worker_group(ALL_WORKERS):
                tasks = fuse_tasks(graph, set(keys), self._get_slot_count())
        preferred_workers = {
            key: [] if index is None else [self._get_preferred_worker(index)]
            for key, index in graph.partition_indices.items()
            if key in tasks
        }
        # Only a preference: the tasks of a lost worker run on another.
        with dask.annotate(workers=preferred_workers.get, allow_other_workers=True):
            futures = self.client.get(_UniqueKeyGraph(tasks), keys, sync=False)
        large_arguments.clear()  # Otherwise they stay on the workers until garbage collection.
        return self._track_futures(futures)

    def _send_argument(self, value: object, partition_index: int) -> Future:
        """Scattered data can be lost, so only a call that will be retried may depend on it."""
        if self._is_retrying:
            return self._scatter_to_worker([value], self._get_preferred_worker(partition_index))[0]
        return self.store_value(value)

    def _scatter_to_worker(self, values: list[object], worker: str) -> list[Future]:
        scatter = partial(
            self.client.scatter, values, hash=False, direct=transfer.is_direct(self.client)
        )
        try:
            return self._track_futures(scatter(workers=[worker], timeout=SCATTER_TIMEOUT_SECONDS))
        except KeyError, OSError:  # That worker has left, or is paused for lack of memory.
            return self._track_futures(scatter())

    def _track_futures(self, futures: list[Future]) -> list[Future]:
        self._futures.update(futures)
        return futures

    def _get_preferred_worker(self, partition_index: int) -> str:
        workers = list(self._get_threads_by_worker())
        return workers[partition_index % len(workers)]

    def _get_slot_count(self) -> int:
        """Round the thread count down, so that partitions of one slot also share a worker."""
        return self.thread_count // self.worker_count * self.worker_count

    def _get_threads_by_worker(self) -> dict[str, int]:
        if not self._threads_by_worker:
            self._refresh_workers()
        return self._threads_by_worker

    def _refresh_workers(self) -> None:
        """Account for workers that joined or left. Block while the cluster has none."""
        while not (threads := self.client.nthreads()):
            self.client.submit(int, pure=False).result()  # An adaptive cluster scales for tasks.
        previous = self._threads_by_worker
        joined = sorted(threads.keys() - previous.keys())
        if joined and previous:
            transfer.check_versions(self.client, joined)
        # A new worker takes a lost worker's position, so that the others keep their partitions.
        workers = [
            worker if worker in threads else joined.pop()
            for worker in previous
            if worker in threads or joined
        ]
        self._threads_by_worker = {worker: threads[worker] for worker in workers + joined}


def _wrap_task(function: Callable[..., object]) -> Callable[..., object]:
    return partial(_run_task, function)


def _run_task(function: Callable[..., object], *args: object) -> object:
    reuse_freed_memory()
    return call_with_one_blas_thread(function, *args)


def _return_value(value: object) -> object:
    return value
