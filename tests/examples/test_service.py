"""The HTTP service, as a process with two workers."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import pandas as pd
import pytest
from helpers.fault_injection import wait_until
from helpers.servers import find_free_port

import daskhoals as dh

SCRIPT = Path(__file__).parents[2] / "examples" / "service.py"
BUY = {"action": "buy"}
INVALID_REQUESTS = [
    {},
    {"user": [1, 2]},
    {"user": True},
    {"user": 1, "n": 0},
    {"user": 1, "n": 10**9},
    {"user": 1, "count": 3},
    {"user": 1, "context": {"action": "gift"}},
]


@pytest.fixture
def start_service():
    processes = []

    def start_process(model_path):
        port = find_free_port()
        processes.append(subprocess.Popen([sys.executable, SCRIPT, model_path, f"--port={port}"]))
        # A new connection for each request, so that both workers receive some.
        options = {"headers": {"Connection": "close"}, "trust_env": False, "timeout": 120}
        return httpx.Client(base_url=f"http://127.0.0.1:{port}", **options)

    yield start_process
    for process in processes:
        process.terminate()
        process.wait(60)


def test_service_validates_requests_and_reloads_without_a_failure(start_service, tmp_path):
    tensor = dh.from_dataframe(dh.shop_log(100, 50, 15), context="action")
    models = [dh.HOALS(rank=8, n_iter=3).fit(tensor).warm_up(), dh.MostPopular().fit(tensor)]
    expected_lists = [model.recommend([17], 5, BUY)["item"].tolist() for model in models]
    models[0].save(path := tmp_path / "model.zip")
    client, load_counts, is_done = start_service(path), {}, threading.Event()

    def have_workers_loaded(count):
        with suppress(httpx.ConnectError):
            health = client.get("/health").json()
            load_counts[health["process_id"]] = health["load_count"]
        return list(load_counts.values()) == [count, count]

    def request_items():
        response = client.post("/recommend", json={"user": 17, "n": 5, "context": BUY})
        return [row["item"] for row in response.raise_for_status().json()]

    def request_until_done():
        for _ in range(20_000):
            assert request_items() in expected_lists
            if is_done.wait(0.005):
                return

    wait_until(lambda: have_workers_loaded(1), 180)
    assert request_items() == expected_lists[0] != expected_lists[1]
    events = [{"item": 3, "action": "view"}, {"item": 4, "action": "cart"}]
    rows = client.post("/session", json={"events": events}).raise_for_status().json()
    expected = models[0].recommend_from(pd.DataFrame(events))
    assert [row["item"] for row in rows] == expected["item"].tolist()
    assert {client.post("/recommend", json=body).status_code for body in INVALID_REQUESTS} == {422}
    assert client.post("/session", json={"events": [{"sku": 3}]}).status_code == 422

    with ThreadPoolExecutor(1) as pool:
        load = pool.submit(request_until_done)
        try:
            (tmp_path / "damaged").write_bytes(b"not a model")
            (tmp_path / "damaged").replace(path)
            is_done.wait(1)  # Two polling intervals, in which the old model must stay in use.
            models[1].save(path)
            wait_until(lambda: have_workers_loaded(2), 120)
        finally:
            is_done.set()
        load.result()
    assert request_items() == expected_lists[1]
