"""Task graphs that run unchanged on local threads and on a cluster.

``create_task`` builds a ``TaskNode``. An ``Executor`` turns nodes into *handles*: the results
themselves on local threads, and futures on a cluster. A task's argument may be a node, a handle or
a list of them. Any other argument, a tuple included, is passed as one opaque value.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dask.task_spec import List, Task, TaskRef
from dask.typing import Key

from daskhoals.execution.worker_groups import get_worker_group

# A value or its future. Its static type is unknown, since it depends on the executor.
type Handle = Any
# Nested dicts and lists, whose leaves are nodes, handles or plain values.
type Tree = Any

SPLIT_EVERY = 8  # Inputs per task of a tree reduction, as in Dask's own reductions.
_serial_numbers = itertools.count()


class TaskNode:
    """A deferred call. Nodes with equal ``partition_index`` and ``worker_group`` share a worker."""

    __slots__ = ("args", "function", "name", "partition_index", "serial_number", "worker_group")

    def __init__(
        self,
        name: str,
        function: Callable[..., object],
        args: tuple[object, ...],
        partition_index: int | None,
    ) -> None:
        self.name, self.function, self.args = name, function, args
        self.partition_index, self.worker_group = partition_index, get_worker_group()
        self.serial_number = next(_serial_numbers)

    @property
    def cluster_index(self) -> int | None:
        """The partition index that selects this node's worker among all of the cluster's."""
        return self.worker_group.to_cluster_index(self.partition_index)


class PerPartition(NamedTuple):
    """Marks an argument of ``map_partitions`` that has one value per partition."""

    values: Sequence[object]


class DaskGraph(NamedTuple):
    """Dask tasks in topological order, and the partition index of each."""

    tasks: dict[Key, Task]
    partition_indices: dict[Key, int | None]


def create_task(
    name: str, function: Callable[..., object], *args: object, partition_index: int | None = None
) -> TaskNode:
    """Defer ``function(*args)``. The dashboard shows the task as ``name``."""
    return TaskNode(name, function, args, partition_index)


def map_partitions(
    name: str, function: Callable[..., object], partitions: Sequence[object], *args: object
) -> list[TaskNode]:
    """Defer ``function(partition, *args)`` for each partition, on that partition's worker."""
    return [
        create_task(
            name,
            function,
            partition,
            *(arg.values[index] if isinstance(arg, PerPartition) else arg for arg in args),
            partition_index=index,
        )
        for index, partition in enumerate(partitions)
    ]


def get_field(node: TaskNode, field_name: str) -> TaskNode:
    """Select a field of a ``NamedTuple`` result on its worker, so that only it is transferred."""
    return create_task(node.name, getattr, node, field_name, partition_index=node.partition_index)


def get_item(node: TaskNode, index: int | slice) -> TaskNode:
    """Select ``result[index]`` of a sequence on its worker, so that only it is transferred."""
    return create_task(
        node.name, operator.getitem, node, index, partition_index=node.partition_index
    )


def add_terms(*terms: Any) -> Any:
    """Sum numbers, arrays, or tuples of them element by element."""
    if isinstance(terms[0], tuple):
        return tuple(add_terms(*elements) for elements in zip(*terms))
    return sum(terms[1:], terms[0])


def build_reduction_tree(
    name: str,
    combine: Callable[..., object],
    terms: Sequence[object],
    partition_indices: Sequence[int | None],
) -> Handle:
    """Reduce ``terms`` in order with ``combine(*group)``. A single term is returned unchanged.

    Each task takes the partition index of its first term.
    """
    while len(terms) > 1:
        partition_indices = partition_indices[::SPLIT_EVERY]
        groups = itertools.batched(terms, SPLIT_EVERY, strict=False)
        terms = [
            create_task(name, combine, *group, partition_index=index)
            for group, index in zip(groups, partition_indices)
        ]
    return terms[0]


def map_leaves(function: Callable[[Any, int], object], tree: Tree, index: int = 0) -> Tree:
    """Replace each leaf by ``function(leaf, its index in the enclosing list)``."""
    if isinstance(tree, dict):
        return {name: map_leaves(function, branch) for name, branch in tree.items()}
    if isinstance(tree, list):
        return [map_leaves(function, branch, position) for position, branch in enumerate(tree)]
    return function(tree, index)


def get_leaves(tree: Tree) -> list[Any]:
    """List the leaves of ``tree`` in the order in which ``map_leaves`` visits them."""
    leaves: list[Any] = []
    map_leaves(lambda leaf, _: leaves.append(leaf), tree)
    return leaves


def get_nodes(tree: Tree) -> list[TaskNode]:
    """List the leaves of ``tree`` that are nodes."""
    return [leaf for leaf in get_leaves(tree) if isinstance(leaf, TaskNode)]


def build_dask_graph(
    outputs: Sequence[TaskNode],
    get_key: Callable[[TaskNode], Key] = operator.attrgetter("name", "serial_number"),
    convert_argument: Callable[[object, int | None], object] = lambda value, _: value,
    wrap_function: Callable[[Callable], Callable] = lambda function: function,
) -> DaskGraph:
    """Convert ``outputs`` and their transitive dependencies to Dask tasks.

    ``convert_argument(value, partition_index)`` replaces each argument that is not a node, and
    ``wrap_function(function)`` replaces each task's function.
    """
    tasks: dict[TaskNode, Task] = {}
    pending = list(outputs)

    def to_task_argument(argument: object, partition_index: int | None) -> object:
        if isinstance(argument, TaskNode):
            pending.append(argument)
            return TaskRef(get_key(argument))
        if type(argument) is list and argument:
            return List([to_task_argument(element, partition_index) for element in argument])
        return convert_argument(argument, partition_index)

    while pending:
        node = pending.pop()
        if node not in tasks:
            args = [to_task_argument(argument, node.cluster_index) for argument in node.args]
            tasks[node] = Task(get_key(node), wrap_function(node.function), *args)
    nodes = sorted(tasks, key=operator.attrgetter("serial_number"))
    return DaskGraph(
        {tasks[node].key: tasks[node] for node in nodes},
        {tasks[node].key: node.cluster_index for node in nodes},
    )


def get_dependencies(tree: Tree) -> dict[Any, list[Any]]:
    """Map each task that ``tree`` needs, as ``(name, serial_number)``, to its dependencies."""
    tasks = build_dask_graph(get_nodes(tree)).tasks
    # On a cluster, Dask also counts the futures of computed inputs as dependencies.
    return {key: sorted(tasks[key].dependencies & tasks.keys()) for key in sorted(tasks)}
