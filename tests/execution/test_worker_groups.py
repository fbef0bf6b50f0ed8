"""Parallel-HOALS gives the user and item unfoldings their own workers."""

import dask
import pytest
from distributed import get_task_stream
from helpers.fault_injection import (
    assert_models_close,
    create_hoals,
    kill_worker,
    make_tensor,
    start_monitored_cluster,
)

import daskhoals as dh
from daskhoals.als.parallel import assign_worker_groups
from daskhoals.execution.worker_groups import ALL_WORKERS, WorkerGroup


def create_parallel_hoals():
    return create_hoals(method="parallel", core="projection", n_iter=6)  # Fewer tasks for the core.


@pytest.mark.parametrize("worker_count", range(1, 9))
def test_a_group_counts_the_workers_that_its_partitions_prefer(worker_count):
    for group in ALL_WORKERS, WorkerGroup(0, 2), WorkerGroup(1, 2):
        workers = {group.to_cluster_index(index) % worker_count for index in range(20)}
        assert len(workers) == group.count_workers(worker_count)


@pytest.mark.parametrize(("ranks", "worker_count"), [((8, 8, 2), 3), ((64, 2, 2), 2)])
def test_unequal_halves_share_all_workers(ranks, worker_count):
    tensor = dh.from_dataframe(dh.shop_log(300, 100, 100), context="action")
    assert set(assign_worker_groups(tensor, ranks, worker_count)) == {ALL_WORKERS}


@pytest.mark.parametrize("worker_count", [2, 4])
def test_the_unfoldings_are_solved_on_disjoint_workers(worker_count):
    expected_model = create_parallel_hoals().fit(make_tensor(4))
    with (
        dask.config.set({"distributed.scheduler.work-stealing": False}),
        start_monitored_cluster(worker_count) as (client, _),
        get_task_stream(client) as tasks,
    ):
        model = create_parallel_hoals().fit(make_tensor(4))
    assert_models_close(model, expected_model)
    user_workers, item_workers = (
        {task["worker"] for task in tasks.data if f"{mode}-unfolding-solve" in str(task["key"])}
        for mode in ("user", "item")
    )
    assert len(user_workers) == len(item_workers) == worker_count // 2
    assert not user_workers & item_workers


def test_a_fit_survives_the_loss_of_a_whole_group():
    expected_model = create_parallel_hoals().fit(make_tensor())
    with start_monitored_cluster(2) as (_, monitor):
        monitor.schedule_action("item-unfolding-solve", 8, kill_worker)
        assert_models_close(create_parallel_hoals().fit(make_tensor()), expected_model)
        assert monitor.fired_count == 1
