"""The executor on this process's threads. It never contacts a scheduler."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import dask
import dask.local
import dask.threaded
from dask.delayed import Delayed
from dask.typing import Key

from daskhoals.execution.executor import Executor
from daskhoals.execution.scheduler import get_local_thread_count
from daskhoals.execution.small_graphs import execute_small_graph
from daskhoals.execution.task_graph import Handle, TaskNode, Tree, build_dask_graph
from daskhoals.execution.threads import map_on_threads


class LocalExecutor(Executor):
    """A handle is the value itself, so nothing is transferred and nothing can be lost."""

    @property
    def thread_count(self) -> int:
        return get_local_thread_count()

    @property
    def worker_count(self) -> int:
        return 1

    def map(self, function: Callable[..., object], inputs: Iterable, *args: object) -> list[Handle]:
        # A graph would keep every input in memory until its last task has finished.
        return map_on_threads(lambda value: function(value, *args), inputs, self.thread_count)

    def persist_delayed(self, tasks: Sequence[Delayed]) -> list[Handle]:
        return list(dask.compute(*tasks))

    def store_value(self, value: object) -> Handle:
        return value

    def scatter(self, tree: Tree, partition_index: int = 0) -> Tree:
        return tree

    def gather(self, tree: Tree) -> Tree:
        return tree

    def gather_in_batches(self, handles: Sequence[Handle]) -> Iterator[Any]:
        return iter(handles)

    def run_with_retries[Result](self, function: Callable[[], Result]) -> Result:
        return function()

    def release_handles(self) -> None:
        """Do nothing: reference counting frees local results."""

    def _submit_nodes(self, nodes: Sequence[TaskNode]) -> list[Handle]:
        graph = build_dask_graph(nodes)
        keys: list[Key] = [(node.name, node.serial_number) for node in nodes]
        partition_count = 1 + max(index or 0 for index in graph.partition_indices.values())
        if partition_count <= self.thread_count:
            return execute_small_graph(graph.tasks, keys, partition_count)
        # With more partitions than threads, Dask's ordering limits how many results are in memory.
        get = dask.local.get_sync if self.thread_count == 1 else dask.threaded.get
        return list(get(graph.tasks, keys))
