"""A thread scheduler for graphs of few partitions, whose tasks take about a millisecond.

``dask.threaded`` orders each graph and passes every result through the calling thread, which takes
a third of a fit on 100,000 entries. Here the thread that finishes a task starts the next one.
"""

import threading
from collections import Counter
from graphlib import TopologicalSorter

from dask.task_spec import Task
from dask.typing import Key


def execute_small_graph(
    tasks: dict[Key, Task], output_keys: list[Key], thread_count: int
) -> list[object]:
    """Run ``tasks`` on ``thread_count`` threads, one of which is the calling thread."""
    execution = _GraphExecution(tasks, output_keys)
    threads = [threading.Thread(target=execution.run_tasks) for _ in range(thread_count - 1)]
    for thread in threads:
        thread.start()
    execution.run_tasks()
    for thread in threads:
        thread.join()
    if execution.errors:
        raise execution.errors.pop(0)
    return [execution.results[key] for key in output_keys]


class _GraphExecution:
    """The state that the threads share. A result is freed when its last consumer has started."""

    def __init__(self, tasks: dict[Key, Task], output_keys: list[Key]) -> None:
        self.tasks = tasks
        self.results: dict[Key, object] = {}
        self.errors: list[BaseException] = []
        self._consumer_counts = Counter(key for task in tasks.values() for key in task.dependencies)
        self._consumer_counts.update(output_keys)
        self._sorter = TopologicalSorter({key: task.dependencies for key, task in tasks.items()})
        self._sorter.prepare()
        self._ready_keys = list(self._sorter.get_ready()[::-1])  # A stack, for depth-first order.
        self._condition = threading.Condition()

    def run_tasks(self) -> None:
        """Run tasks until all have finished, or until any thread has failed or is interrupted."""
        try:
            while (key := self._wait_for_task()) is not None:
                self._store_result(key, self.tasks[key](self._take_inputs(key)))
        except BaseException as error:
            with self._condition:
                self.errors.append(error)
                self._condition.notify_all()

    def _wait_for_task(self) -> Key | None:
        with self._condition:
            while not self.errors and self._sorter.is_active():
                if self._ready_keys:
                    return self._ready_keys.pop()
                self._condition.wait()
            return None

    def _take_inputs(self, key: Key) -> dict[Key, object]:
        dependencies = self.tasks[key].dependencies
        with self._condition:
            self._consumer_counts.subtract(dependencies)
            return {
                name: self.results[name] if self._consumer_counts[name] else self.results.pop(name)
                for name in dependencies
            }

    def _store_result(self, key: Key, result: object) -> None:
        with self._condition:
            self.results[key] = result
            self._sorter.done(key)
            self._ready_keys += self._sorter.get_ready()[::-1]
            if self._sorter.is_active():
                self._condition.notify(max(len(self._ready_keys) - 1, 0))
            else:
                self._condition.notify_all()
