"""A fit releases its cluster resources, and its task count is bounded."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import dask
import pytest
from helpers.fault_injection import (
    assert_models_close,
    create_hoals,
    make_tensor,
    start_monitored_cluster,
    wait_until,
)

import daskhoals as dh
from daskhoals.als import checkpoints, unfolding


def get_stored_keys(client):
    return {
        key
        for keys in client.run(lambda dask_worker: list(dask_worker.data)).values()
        for key in keys
    }


@pytest.mark.parametrize("ending", ["finished", "failed", "interrupted"])
def test_a_fit_leaves_only_the_tensor(monkeypatch, request, ending):
    # A test run in the background inherits an ignored SIGINT.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))

    async def send_interrupt(*_):
        os.kill(os.getpid(), signal.SIGINT)

    with start_monitored_cluster(2) as (client, monitor):
        data = make_tensor()
        tensor_keys = {part.key for part in data.get_partitions()}
        if ending == "finished":
            model = create_hoals(n_iter=6).fit(data)
        elif ending == "failed":
            monkeypatch.setattr(unfolding, "_sum_broadcast_losses", lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError) as error_info:
                create_hoals().fit(data)
        else:
            monitor.schedule_action("loss", 2, send_interrupt)
            with pytest.raises(KeyboardInterrupt) as error_info:  # noqa: F841  Holds the fit's frames.
                create_hoals(n_iter=1000).fit(data)
            assert monitor.count_finished("loss") < 20
        wait_until(lambda: get_stored_keys(client) == tensor_keys)
        wait_until(lambda: not any(client.processing().values()))
        del data
    if ending == "finished":
        assert len(model.recommend([0], n=3)) == 3


def test_two_fits_share_a_cluster():
    def fit(seed):
        return create_hoals(seed=seed, n_iter=6).fit(data)

    data = make_tensor()
    expected_model = [fit(0), fit(1)]
    with start_monitored_cluster(2), ThreadPoolExecutor(2) as pool:
        data = make_tensor()
        for model, expected in zip(pool.map(fit, [0, 1]), expected_model):
            assert_models_close(model, expected)


def test_another_version_on_a_worker_raises(client):
    def set_version(version):
        __import__("daskhoals").__version__ = version

    data, worker = make_tensor(), min(client.nthreads())
    client.run(set_version, "0.0.1", workers=[worker])
    try:
        for job in (
            lambda: dh.from_dataframe(dh.shop_log()),
            lambda: create_hoals().fit(data),
            lambda: dh.CPD(2).fit(data),
        ):
            with pytest.raises(dh.InputError, match=f"{worker} has daskhoals version 0.0.1"):
                job()
    finally:
        client.run(set_version, dh.__version__)


def test_the_scheduler_holds_no_more_tasks_after_150_sweeps_than_after_20():
    peaks = []

    async def record_peaks(scheduler, _):
        peaks.append((monitor.max_task_count, len(scheduler.task_groups)))

    with start_monitored_cluster(1) as (_, monitor):
        data = make_tensor(1, context=())
        monitor.schedule_action("loss", 20, record_peaks)
        monitor.schedule_action("loss", 149, record_peaks)
        assert len(create_hoals(n_iter=150).fit(data).history_) == 150
    assert peaks[1][0] <= peaks[0][0] + 5
    assert peaks[1][1] <= peaks[0][1] + 2


@pytest.mark.parametrize("method", ["auto", "parallel", "direct"])
def test_large_model_code_paths_give_the_same_result(monkeypatch, method):
    """Distributed CG, small blocks and messages, snapshots on disk, scattered warm starts."""

    def fit_twice():
        model = create_hoals(method=method, n_iter=1, warm_start=True).fit(make_tensor(2))
        return model.set_params(n_iter=2).fit(make_tensor(2))

    monkeypatch.setattr(unfolding, "MAX_BROADCAST_BYTES", 0)
    monkeypatch.setattr("daskhoals.als.parallel.SMALL_PROBLEM_WORK", 0)  # Fewer steps for the core.
    expected_model = fit_twice()
    monkeypatch.setattr("daskhoals.als.training_loop.SNAPSHOT_INTERVAL_SWEEPS", 1)
    monkeypatch.setattr("daskhoals.als.partitioning.MAX_BLOCK_BYTES", 1200)
    monkeypatch.setattr("daskhoals.execution.transfer.BATCH_BYTES", 1000)
    monkeypatch.setattr(checkpoints, "MAX_IN_MEMORY_BYTES", 1000)
    monkeypatch.setattr("daskhoals.execution.transfer.LARGE_ARGUMENT_BYTES", 1000)
    with start_monitored_cluster(2, threads_per_worker=2):
        assert_models_close(fit_twice(), expected_model)


def test_tasks_grow_at_most_linearly_with_workers():
    def count_tasks_per_sweep(n_workers):
        with (
            dask.config.set({"distributed.scheduler.work-stealing": False}),
            start_monitored_cluster(n_workers) as (_, monitor),
        ):
            data, counts = make_tensor(n_workers), []
            for n_iter in (1, 2):
                before = monitor.count_finished("")
                create_hoals(n_iter=n_iter, method="direct").fit(data)
                counts.append(monitor.count_finished("") - before)
        return counts[1] - counts[0]

    assert count_tasks_per_sweep(4) <= 2 * count_tasks_per_sweep(2)
