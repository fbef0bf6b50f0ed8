"""Fits and requests beside other threads, forked processes and clients that cannot be used."""

import asyncio
import multiprocessing
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pandas as pd
import pytest
from distributed import Client
from helpers.fault_injection import (
    assert_models_close,
    create_hoals,
    get_event_log,
    make_tensor,
    start_monitored_cluster,
)
from threadpoolctl import OpenBLASController, threadpool_info, threadpool_limits

import daskhoals as dh
from daskhoals.als import training_loop
from daskhoals.execution import transfer
from daskhoals.execution.factory import open_executor
from daskhoals.execution.task_graph import map_partitions

TIMEOUT_SECONDS = 60  # Reached only by a deadlock.


def get_blas_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_overlapping_fits_restore_the_blas_thread_count(monkeypatch):
    first_started, second_started, first_ended = (threading.Event() for _ in range(3))
    thread_counts = set()

    def synchronize_fits(_):
        if threading.current_thread() is threading.main_thread():
            second_started.set()
            assert first_ended.wait(TIMEOUT_SECONDS)
            thread_counts.update(get_blas_thread_counts())
        else:
            first_started.set()
            assert second_started.wait(TIMEOUT_SECONDS)

    data = make_tensor(1)
    create_hoals(n_iter=1).fit(data)  # Loads SciPy's BLAS.
    monkeypatch.setattr(training_loop, "check_finite", synchronize_fits)
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as pool:
        OpenBLASController.clear_controlling_thread()  # As if the process had started with two.
        expected = get_blas_thread_counts()
        first = pool.submit(create_hoals(n_iter=1).fit, data)
        first.add_done_callback(lambda _: first_ended.set())
        assert first_started.wait(TIMEOUT_SECONDS)
        create_hoals(n_iter=1).fit(data)
        first.result()
        assert thread_counts == {1}
        assert get_blas_thread_counts() == expected


def fit_model(seed):
    return create_hoals(seed=seed, n_iter=2).fit(make_tensor(2))


def test_fits_that_occupy_every_worker_thread_finish():
    expected = [fit_model(seed) for seed in (1, 2)]
    with start_monitored_cluster(2) as (client, _):
        for future, model in zip(client.map(fit_model, [1, 2]), expected):
            assert_models_close(future.result(TIMEOUT_SECONDS), model)


def recommend_items():
    return fit_model(0).recommend_all(n=2).compute()["item"].to_numpy()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_child_fits_and_recommends(cluster):
    expected = recommend_items()
    with Client(cluster), multiprocessing.get_context("fork").Pool(1) as pool:
        actual = pool.apply_async(recommend_items).get(TIMEOUT_SECONDS)
    np.testing.assert_array_equal(actual, expected)


def make_local_calls(model):
    events = get_event_log()[:30]
    model.update(events).forget([get_event_log().user.iloc[-1]])
    return model.recommend_from(events, n=2)


def test_local_calls_do_not_use_an_asynchronous_client(cluster):
    async def call_with_client(model):
        async with Client(cluster.scheduler_address, asynchronous=True):
            return make_local_calls(model)

    actual = asyncio.run(call_with_client(fit_model(0)))
    pd.testing.assert_frame_equal(actual, make_local_calls(fit_model(0)))


def test_local_calls_do_not_contact_the_scheduler(cluster, monkeypatch):
    def raise_connection_error(*args, **kwargs):
        raise OSError("The scheduler is unreachable.")

    model, expected = fit_model(0), make_local_calls(fit_model(0))
    with Client(cluster) as client, monkeypatch.context() as patch:
        patch.setattr(client, "sync", raise_connection_error)
        patch.setattr(client, "_send_to_scheduler", raise_connection_error)
        pd.testing.assert_frame_equal(make_local_calls(model), expected)


@pytest.mark.parametrize(
    ("role", "handler"),
    [("scheduler", "run_function"), ("scheduler", "broadcast"), ("worker", "run")],
)
def test_a_fit_works_where_a_handler_is_blocked(role, handler):
    expected = dh.HOSVD(2).fit(make_tensor(2)).predict(get_event_log())
    with (
        dask.config.set({f"distributed.{role}.blocked-handlers": [handler]}),
        start_monitored_cluster(1),
    ):
        actual = dh.HOSVD(2).fit(make_tensor(2)).predict(get_event_log())
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_recommend_all_runs_on_an_asynchronous_client(cluster):
    async def compute_lists():
        async with Client(cluster.scheduler_address, asynchronous=True) as client:
            return await client.compute(model.recommend_all(n=3))

    model = fit_model(0)
    expected = model.recommend_all(n=3).compute()
    pd.testing.assert_frame_equal(asyncio.run(compute_lists()), expected)


def test_tasks_have_one_blas_thread_on_a_worker_that_has_more(client):
    def set_thread_count(thread_count):
        import scipy.linalg  # noqa: F401

        threadpool_limits(thread_count, "blas")
        OpenBLASController.clear_controlling_thread()

    def count_threads(_=None):
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    client.run(set_thread_count, 2)
    try:
        before = client.run(count_threads)
        with open_executor() as executor:
            tasks = map_partitions("count", count_threads, [0, 1])
            assert executor.compute(tasks) == [{1}, {1}]
        assert client.run(count_threads) == before
    finally:
        client.run(set_thread_count, 1)


def test_version_check_sends_no_bytecode_and_rejects_another_python(client, monkeypatch):
    def check_payload(send):
        def send_checked(function, *args, **kwargs):
            assert pickle.loads(pickle.dumps(function)) is function  # A closure has no such pickle.
            return send(function, *args, **kwargs)

        return send_checked

    def set_python_version(version):
        import platform

        vars(platform).setdefault("original_python_version", platform.python_version)
        platform.python_version = (lambda: version) if version else platform.original_python_version

    with monkeypatch.context() as patch:
        patch.setattr(client, "run", check_payload(client.run))
        patch.setattr(client, "run_on_scheduler", check_payload(client.run_on_scheduler))
        transfer.check_versions(client)
    with dask.config.set(scheduler="sync"):
        model = fit_model(0)
    client.run(set_python_version, "3.99.0")
    try:
        for call in lambda: fit_model(0), model.recommend_all:
            with pytest.raises(dh.InputError, match=r"Worker .* has Python 3\.99\.0"):
                call()
    finally:
        client.run(set_python_version, None)
