"""The scheduler of small graphs, against Dask's synchronous one."""

import threading
import weakref

import dask.local
import numpy as np
import pytest
from dask.task_spec import Task, TaskRef

from daskhoals.execution.small_graphs import execute_small_graph


def build_graph(**calls):
    """Map each key to the task ``function(*results of the named keys)``."""
    return {
        key: Task(key, function, *map(TaskRef, inputs))
        for key, (function, *inputs) in calls.items()
    }


@pytest.mark.parametrize("thread_count", [1, 2, 5])
@pytest.mark.parametrize("seed", range(5))
def test_random_graphs_give_the_results_of_dask(seed, thread_count):
    rng, tasks = np.random.default_rng(seed), {}
    for index in range(60):
        inputs = [TaskRef(f"task-{i}") for i in rng.integers(index or 1, size=3) if i < index]
        tasks[f"task-{index}"] = Task(f"task-{index}", lambda *values: hash(values), index, *inputs)
    keys = list(tasks)[::3]
    assert execute_small_graph(tasks, keys, thread_count) == list(dask.local.get_sync(tasks, keys))


def test_independent_tasks_run_concurrently():
    barrier = threading.Barrier(2, timeout=30)

    def wait_for_other_task(_):
        return barrier.wait()

    tasks = build_graph(
        root=(int,), left=(wait_for_other_task, "root"), right=(wait_for_other_task, "root")
    )
    assert sorted(execute_small_graph(tasks, ["left", "right"], 2)) == [0, 1]


def test_a_result_is_freed_after_its_last_consumer():
    tasks = build_graph(
        array=(lambda: np.zeros(3),),
        reference=(weakref.ref, "array"),
        is_freed=(lambda reference: reference() is None, "reference"),
    )
    assert execute_small_graph(tasks, ["is_freed"], 1) == [True]


@pytest.mark.parametrize("error_type", [ValueError, KeyboardInterrupt])
def test_an_error_stops_the_graph_and_its_threads(error_type):
    def raise_error():
        raise error_type

    calls, threads_before = [], set(threading.enumerate())
    tasks = build_graph(failing=(raise_error,), dependent=(calls.append, "failing"), other=(int,))
    with pytest.raises(error_type):
        execute_small_graph(tasks, ["dependent", "other"], 3)
    assert not calls
    assert not [t for t in set(threading.enumerate()) - threads_before if "run_tasks" in t.name]
