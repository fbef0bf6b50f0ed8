import dask.local
import numpy as np
import pytest

from daskhoals.execution.fusion import MAX_FUSED_PARTITIONS, fuse_tasks
from daskhoals.execution.local_executor import LocalExecutor
from daskhoals.execution.task_graph import add_terms, build_dask_graph, create_task, map_partitions


def build_fused_graph(outputs, slot_count):
    keys = [(node.name, node.serial_number) for node in outputs]
    return fuse_tasks(build_dask_graph(outputs), set(keys), slot_count), keys


@pytest.mark.parametrize("seed", range(20))
def test_a_random_graph_keeps_its_results_and_runs_each_call_once(seed):
    rng, nodes, calls = np.random.default_rng(seed), [], []

    def record_call(number, terms):
        calls.append(number)
        return hash((number, *terms))

    for number in range(40):
        inputs = [nodes[-offset] for offset in rng.integers(1, 5, 2) if offset <= len(nodes)]
        index = rng.choice([None, 0, 0, 0, 1, 2])
        nodes.append(create_task("call", record_call, number, inputs, partition_index=index))
    outputs = [nodes[20], *nodes[-2:]]
    tasks, keys = build_fused_graph(outputs, slot_count=2)
    results = list(dask.local.get_sync(tasks, keys))
    assert len(set(calls)) == len(calls) >= len(tasks)
    assert results == LocalExecutor().compute(outputs)


def test_partitions_on_different_threads_stay_parallel():
    """Fused into the sum, partition 0 would not start until partition 1 had finished."""
    terms = map_partitions("term", abs, map_partitions("prepare", abs, [1, 2]))
    total = create_task("sum", add_terms, *terms, partition_index=0)
    tasks, _ = build_fused_graph([create_task("step", abs, total, partition_index=0)], 2)
    assert sorted(name for name, _ in tasks) == ["step", "term", "term"]


def test_a_fused_task_has_a_bounded_number_of_partitions():
    total = 0
    for term in map_partitions("term", abs, range(3 * MAX_FUSED_PARTITIONS)):
        total = create_task("sum", add_terms, total, term, partition_index=term.partition_index)
    assert len(build_fused_graph([total], slot_count=1)[0]) == 3
