"""Task fusion that respects worker affinity, which ``dask.optimization.fuse`` ignores.

On a cluster each task costs milliseconds, and each dependency a round trip to the scheduler.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import cast

from dask.task_spec import Task
from dask.typing import Key

from daskhoals.execution.task_graph import DaskGraph

MAX_FUSED_PARTITIONS = 4  # A running task's inputs cannot be spilled, so it takes only a few.


def fuse_tasks(graph: DaskGraph, output_keys: Collection[Key], slot_count: int) -> dict[Key, Task]:
    """Merge each task into its only consumer, where that delays no other task.

    Partition indices that are equal modulo ``slot_count`` share a thread. A task's *epoch* counts
    the changes of thread on the longest path to it. Of two tasks with the same thread and epoch,
    the later waits no longer for other threads than the earlier does.
    """
    tasks, indices = graph
    threads = {key: key if index is None else index % slot_count for key, index in indices.items()}
    epochs: dict[Key, int] = {}
    consumers = defaultdict(list)
    for key, task in tasks.items():
        inputs = [dependency for dependency in task.dependencies if dependency in tasks]
        epochs[key] = max(
            (epochs[source] + (threads[source] != threads[key]) for source in inputs), default=0
        )
        for source in inputs:
            consumers[source].append(key)

    roots: dict[Key, Key] = {}
    groups: dict[Key, list[Key]] = defaultdict(list)
    for key in reversed(tasks):
        root, *other_roots = {roots[consumer] for consumer in consumers[key]} or {key}
        is_fusable = (
            key not in output_keys
            and not other_roots
            and (threads[root], epochs[root]) == (threads[key], epochs[key])
            and len({indices[member] for member in (key, *groups[root])}) <= MAX_FUSED_PARTITIONS
        )
        roots[key] = root if is_fusable else key
        groups[roots[key]].append(key)
    return {
        root: cast(Task, Task.fuse(*map(tasks.__getitem__, group), key=root))
        if len(group) > 1
        else tasks[root]
        for root, group in groups.items()
    }
