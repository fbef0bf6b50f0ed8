"""The interface through which readers, fits and evaluations run their tasks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from dask.delayed import Delayed
from dask.utils import funcname

from daskhoals.execution.deadline import check_deadline
from daskhoals.execution.task_graph import (
    Handle,
    TaskNode,
    Tree,
    add_terms,
    build_reduction_tree,
    create_task,
    get_nodes,
    map_leaves,
)

if TYPE_CHECKING:
    from distributed import Client


class Executor(ABC):
    """Runs tasks and keeps their results as handles. ``open_executor`` selects the subclass.

    ``persist`` and ``compute`` run graphs of ``TaskNode`` and observe the deadline. ``map`` and
    ``tree_reduce`` run one stage at once, without worker affinity and without a deadline.

    Attributes
    ----------
    client : distributed.Client or None
        The cluster's client, or None on local threads.
    """

    client: Client | None = None

    @property
    def is_distributed(self) -> bool:
        """Whether tasks run on a cluster, so that handles are futures."""
        return self.client is not None

    @property
    @abstractmethod
    def thread_count(self) -> int:
        """The number of threads of all workers of the active ``WorkerGroup`` together."""

    @property
    @abstractmethod
    def worker_count(self) -> int:
        """The number of processes that run the tasks of the active ``WorkerGroup``."""

    @property
    def threads_per_worker(self) -> int:
        """The number of threads that a task may use while its worker runs no other."""
        return max(self.thread_count // self.worker_count, 1)

    def persist_and_compute(self, to_persist: Tree, to_compute: Tree) -> tuple[Tree, Tree]:
        """Run two trees as one graph. Return handles for the first and values for the second."""
        check_deadline()
        nodes = get_nodes([to_persist, to_compute])
        handles = self._execute_nodes(nodes) if nodes else {}
        persisted, computed = map_leaves(
            lambda leaf, _: handles[leaf] if isinstance(leaf, TaskNode) else leaf,
            [to_persist, to_compute],
        )
        return persisted, self.gather(computed)

    def persist(self, tree: Tree) -> Tree:
        """Replace each node in ``tree`` by the handle of its result."""
        return self.persist_and_compute(tree, None)[0]

    def compute(self, tree: Tree) -> Tree:
        """Replace each node and handle in ``tree`` by its value in this process."""
        return self.persist_and_compute(None, tree)[1]

    def tree_sum(self, name: str, terms: Sequence[object]) -> Handle:
        """Defer the sum of ``terms``, which has one node or handle per partition."""
        return build_reduction_tree(name, add_terms, terms, range(len(terms)))

    def tree_reduce(self, function: Callable[[list], object], handles: list[Handle]) -> Handle:
        """Return the handle of ``function(list of values)``, applied as a tree at least once."""
        name, combine = funcname(function), partial(_call_with_list, function)
        if len(handles) == 1:
            root = create_task(name, combine, *handles)
        else:
            root = build_reduction_tree(name, combine, handles, [None] * len(handles))
        return self._submit_nodes([root])[0]

    @abstractmethod
    def map(self, function: Callable[..., object], inputs: Iterable, *args: object) -> list[Handle]:
        """Return the handle of ``function(input, *args)`` for each of ``inputs``."""

    @abstractmethod
    def persist_delayed(self, tasks: Sequence[Delayed]) -> list[Handle]:
        """Return the handles of the results of Dask's ``Delayed`` objects."""

    @abstractmethod
    def store_value(self, value: object) -> Handle:
        """Return a handle of ``value`` that survives a lost worker. The scheduler keeps a copy."""

    @abstractmethod
    def scatter(self, tree: Tree, partition_index: int = 0) -> Tree:
        """Return handles of the leaves of ``tree``. Call this inside ``run_with_retries``.

        Element ``i`` of a list goes to the worker of partition ``i``, and a single value to the
        worker of ``partition_index``.
        """

    @abstractmethod
    def gather(self, tree: Tree) -> Tree:
        """Replace each handle in ``tree`` by its value in this process."""

    @abstractmethod
    def gather_in_batches(self, handles: Sequence[Handle]) -> Iterator[Any]:
        """Yield the values of ``handles`` in order, transferring a bounded batch at a time."""

    @abstractmethod
    def run_with_retries[Result](self, function: Callable[[], Result]) -> Result:
        """Call ``function``, and call it again if data that it scattered is lost with a worker."""

    @abstractmethod
    def release_handles(self) -> None:
        """Free every result of this executor, even those that a traceback still refers to."""

    @abstractmethod
    def _submit_nodes(self, nodes: Sequence[TaskNode]) -> list[Handle]:
        """Run ``nodes`` as one graph, and return their handles."""

    def _execute_nodes(self, nodes: Sequence[TaskNode]) -> dict[TaskNode, Handle]:
        return dict(zip(nodes, self._submit_nodes(nodes)))


def _call_with_list(function: Callable[[list], object], *values: object) -> object:
    return function(list(values))
