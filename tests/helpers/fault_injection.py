"""Loopback clusters that inject a fault after a chosen task."""

import asyncio
import logging
import time
from collections import Counter
from contextlib import contextmanager
from functools import cache

import numpy as np
from distributed import Client, LocalCluster, SchedulerPlugin, Worker

import daskhoals as dh

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


class FaultInjectionPlugin(SchedulerPlugin):
    """Counts finished tasks by name, and triggers an action after one of them."""

    def __init__(self, scheduler):
        self.scheduler, self.finished, self.triggers = scheduler, Counter(), []
        self.fired_count, self.max_task_count, self.running = 0, 0, []

    def schedule_action(self, name_part, count, action):
        """Await ``action(scheduler, worker)`` after ``count`` more tasks with ``name_part``."""
        self.triggers.append((name_part, self.count_finished(name_part) + count, action))

    def count_finished(self, name_part):
        return sum(n for name, n in list(self.finished.items()) if name_part in name)

    def transition(self, key, start, finish, *args, worker=None, **kwargs):
        if (start, finish) == ("processing", "memory"):
            self.finished[self.scheduler.tasks[key].prefix.name] += 1
            self.max_task_count = max(self.max_task_count, len(self.scheduler.tasks))
            for trigger in [
                trigger
                for trigger in self.triggers
                if self.count_finished(trigger[0]) == trigger[1]
            ]:
                self.triggers.remove(trigger)
                self.fired_count += 1
                self.running.append(asyncio.ensure_future(trigger[2](self.scheduler, worker)))


async def kill_worker(scheduler, worker):
    """To the scheduler and the other workers, this is a crash: its data is lost without notice."""
    await scheduler.remove_worker(worker, stimulus_id="test")


async def retire_worker(scheduler, worker):
    await scheduler.retire_workers([worker], close_workers=True)


async def add_worker(scheduler, worker):
    scheduler.extensions.setdefault("added", []).append(
        await Worker(scheduler.address, nthreads=1, **LOOPBACK)
    )


@contextmanager
def start_monitored_cluster(n_workers=3, **options):
    """A client and its fault injection plugin. In-process workers start in milliseconds."""
    options = {"threads_per_worker": 1, "memory_limit": None} | options
    with (
        LocalCluster(
            n_workers=n_workers,
            processes=False,
            protocol="tcp://",
            silence_logs=logging.CRITICAL,
            scheduler_kwargs={"dashboard": False},
            **LOOPBACK,
            **options,
        ) as cluster,
        Client(cluster, direct_to_workers=False) as client,
    ):
        monitor = FaultInjectionPlugin(cluster.scheduler)
        cluster.scheduler.add_plugin(monitor)
        try:
            yield client, monitor
        finally:
            client.sync(_finish_actions, monitor)


async def _finish_actions(monitor):
    await asyncio.gather(*monitor.running)
    for worker in monitor.scheduler.extensions.pop("added", []):
        await worker.close()


@cache
def get_event_log():
    frame = dh.shop_log(150, 40, 20).compute(scheduler="sync").drop(columns="time")
    return frame.assign(stars=1.0 + (frame.user % 3 + frame.item % 5) / 2 + frame.index % 2)


def make_tensor(npartitions=3, **options):
    return dh.from_dataframe(
        get_event_log(), **{"context": "action"} | options, npartitions=npartitions
    )


def create_hoals(**parameters):
    return dh.HOALS(**{"rank": 4, "n_iter": 8, "tol": 0} | parameters)


def assert_models_close(model, expected_model):
    assert len(model.history_) == len(expected_model.history_)
    np.testing.assert_allclose(model.history_.loss, expected_model.history_.loss, rtol=1e-4)
    np.testing.assert_allclose(
        model.predict(get_event_log()), expected_model.predict(get_event_log()), atol=2e-3
    )


def wait_until(predicate, timeout_seconds=30):
    deadline = time.monotonic() + timeout_seconds
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.01)
