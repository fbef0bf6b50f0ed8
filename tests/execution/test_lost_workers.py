"""After any worker failure, the model equals that of a fit on threads."""

import os
import signal

import dask
import pandas as pd
import pytest
from helpers.fault_injection import (
    add_worker,
    assert_models_close,
    create_hoals,
    get_event_log,
    kill_worker,
    make_tensor,
    retire_worker,
    start_monitored_cluster,
)

import daskhoals as dh
from daskhoals.als import training_loop
from daskhoals.als.training_loop import SNAPSHOT_INTERVAL_SWEEPS


@pytest.mark.parametrize(
    ("model", "options", "name_part", "count"),
    [
        (create_hoals(n_iter=2), {}, "count", 2),
        (create_hoals(n_iter=2), {}, "shuffle", 1),
        (create_hoals(), {}, "loss", 2),
        (create_hoals(), {}, "loss", SNAPSHOT_INTERVAL_SWEEPS),
        (create_hoals(), {}, "core-partial-sum", 8),
        (create_hoals(n_iter=2, regularization=1), {"rating": "stars"}, "biases", 9),
        (create_hoals(), {"context": ()}, "loss", 6),
        (create_hoals(method="parallel", n_iter=2, core="projection"), {}, "core-partial-sum", 4),
        (create_hoals(method="direct", decomposition="cp", n_iter=3), {}, "user-solve", 8),
        (dh.SliceALS(rank=4, n_iter=3, tol=0), {}, "slice-solve", 25),
    ],
    ids=lambda value: str(value).replace(" ", ""),
)
def test_a_worker_killed_in_any_phase(model, options, name_part, count):
    expected_model = type(model)(**model.get_params()).fit(make_tensor(**options))
    with start_monitored_cluster() as (_, monitor):
        data = make_tensor(**options)
        monitor.schedule_action(name_part, count, kill_worker)
        assert_models_close(model.fit(data), expected_model)
        assert monitor.fired_count == 1


@pytest.mark.parametrize("method", ["auto", "parallel"])
def test_recovery_resumes_from_the_last_snapshot(method):
    n_iter = 2 * SNAPSHOT_INTERVAL_SWEEPS + 3
    expected_model = create_hoals(method=method, n_iter=n_iter).fit(make_tensor())
    with start_monitored_cluster() as (_, monitor):
        monitor.schedule_action("loss", n_iter - 1, kill_worker)
        assert_models_close(
            create_hoals(method=method, n_iter=n_iter).fit(make_tensor()), expected_model
        )
        assert monitor.fired_count == 1
        assert (
            monitor.finished["loss"] + monitor.count_finished("matrix-loss")
            <= n_iter + SNAPSHOT_INTERVAL_SWEEPS
        )


def test_workers_join_retire_and_all_die():
    async def replace_all(scheduler, _):
        for worker in list(scheduler.workers):
            await kill_worker(scheduler, worker)
        await add_worker(scheduler, None)

    expected_model = create_hoals(n_iter=16).fit(make_tensor(4, context=()))
    with start_monitored_cluster(1) as (client, monitor):
        first = set(client.nthreads())
        workers_with_data = set()

        async def record_and_retire(scheduler, worker):
            workers_with_data.update(w.address for w in scheduler.workers.values() if w.has_what)
            await retire_worker(scheduler, worker)

        monitor.schedule_action("loss", 1, add_worker)
        monitor.schedule_action("loss", 8, record_and_retire)
        monitor.schedule_action("loss", 13, replace_all)
        assert_models_close(create_hoals(n_iter=16).fit(make_tensor(4, context=())), expected_model)
        assert monitor.fired_count == 3
        assert workers_with_data > first


def test_an_adaptive_cluster_starts_from_no_workers():
    expected_model = create_hoals(n_iter=2).fit(make_tensor())
    with start_monitored_cluster(0) as (client, _):
        client.cluster.adapt(minimum=0, maximum=2, interval="50ms", wait_count=100)
        assert_models_close(create_hoals(n_iter=2).fit(make_tensor()), expected_model)


@pytest.mark.parametrize("count", [2, 6, 12, 20])
def test_a_worker_killed_while_reading(tmp_path, count):
    for part in range(3):
        get_event_log()[part::3].to_parquet(tmp_path / f"{part}.parquet")
    with start_monitored_cluster() as (_, monitor):
        monitor.schedule_action("", count, kill_worker)
        read = dh.read_parquet(tmp_path, context="action", npartitions=4).to_pandas()
        assert monitor.fired_count == 1
    pd.testing.assert_frame_equal(read, make_tensor().to_pandas())


def test_a_worker_process_killed_by_signal(client, monkeypatch):
    with dask.config.set(scheduler="threads"):
        expected_model = create_hoals().fit(make_tensor())
    (victim, process), losses = min(client.run(os.getpid).items()), []

    def kill_process(loss):
        losses.append(loss)
        if len(losses) == SNAPSHOT_INTERVAL_SWEEPS + 1:
            os.kill(process, signal.SIGKILL)

    monkeypatch.setattr(training_loop, "check_finite", kill_process)
    assert_models_close(create_hoals().fit(make_tensor()), expected_model)
    assert victim not in client.nthreads()
    client.wait_for_workers(2)  # Its nanny starts another.
