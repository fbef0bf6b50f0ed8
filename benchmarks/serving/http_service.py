"""Requests per second and latency of examples/service.py under a bounded load on loopback.

The second phase runs while this process updates the model and replaces its file, so that every
worker reloads it. The load generator shares the machine's cores with the service.
"""

import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd

import daskhoals as dh
from benchmarks.common import MarkdownTable, create_parser, describe_hardware

SERVICE_SCRIPT = Path(__file__).parents[2] / "examples" / "service.py"
STARTUP_TIMEOUT_SECONDS = 300
MAX_REQUESTS_PER_CONNECTION = 200_000


def send_request(connection, path, body=None):
    headers = {"Content-Type": "application/json"}
    connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
    response = connection.getresponse()
    return response.status, response.read()


def wait_for_workers(port, worker_count, min_load_count):
    """Return the health reports, once every worker has loaded a model that many times."""
    deadline, load_counts = time.monotonic() + STARTUP_TIMEOUT_SECONDS, {}
    while sum(count >= min_load_count for count in load_counts.values()) < worker_count:
        if time.monotonic() > deadline:
            raise TimeoutError(f"The workers have the load counts {load_counts}.")
        with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port, 5)) as client:
            health = json.loads(send_request(client, "/health")[1])
            load_counts[health["process_id"]] = health["load_count"]
        time.sleep(0.02)
    return load_counts


@contextmanager
def start_service(model_path, worker_count):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = [f"--port={port}", f"--workers={worker_count}"]
    with subprocess.Popen([sys.executable, SERVICE_SCRIPT, model_path, *options]) as process:
        try:
            wait_for_workers(port, worker_count, 1)
            yield port
        finally:
            process.terminate()


def generate_load(port, seed, args):
    """Send one request after another, every tenth for a session. Return (latency, status) pairs."""
    rng, samples, deadline = np.random.default_rng(seed), [], time.monotonic() + args.seconds
    with closing(http.client.HTTPConnection("127.0.0.1", port, 30)) as connection:
        while time.monotonic() < deadline and len(samples) < MAX_REQUESTS_PER_CONNECTION:
            path, body = "/recommend", {"user": int(rng.integers(args.users))}
            if len(samples) % 10 == 0:
                items = rng.integers(args.items, size=3).tolist()
                path, body = "/session", {"events": [{"item": i, "action": "view"} for i in items]}
            start_time = time.perf_counter()
            status, _ = send_request(connection, path, body | {"context": {"action": "buy"}})
            samples.append((time.perf_counter() - start_time, status))
    return samples


def publish_updates(model, path, args):
    deadline, user = time.monotonic() + args.seconds, args.users
    while time.monotonic() + args.update_interval <= deadline:
        start_time, user = time.monotonic(), user + 1
        model.update(pd.DataFrame({"user": user, "item": range(5), "action": "view"})).save(path)
        time.sleep(max(args.update_interval - (time.monotonic() - start_time), 0))


def measure_phase(port, args, background_job=None):
    with ThreadPoolExecutor(args.connections) as pool:
        loads = [pool.submit(generate_load, port, seed, args) for seed in range(args.connections)]
        if background_job:
            background_job()
        latencies, statuses = np.concatenate([load.result() for load in loads]).T
    percentiles = (1e3 * np.percentile(latencies, [50, 99])).tolist()
    return len(latencies) / args.seconds, *percentiles, int((statuses != 200).sum())


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--users", type=int, default=1_000_000)
    parser.add_argument("--items", type=int, default=25_000)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--connections", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=15, help="of each phase")
    parser.add_argument("--update-interval", type=float, default=5, help="in seconds")
    args = parser.parse_args()
    print(describe_hardware("fastapi", "uvicorn"))
    tensor = dh.from_dataframe(dh.shop_log(args.users, args.items, 6), context="action")
    model = dh.HOALS(rank=64, n_iter=3).fit(tensor).warm_up()
    with tempfile.TemporaryDirectory() as directory:
        model.save(path := Path(directory, "model.zip"))
        with start_service(path, args.workers) as port:
            table = MarkdownTable("phase", "requests/s", "median (ms)", "99th (ms)", "errors")
            table.add_row("steady", *measure_phase(port, args))
            results = measure_phase(port, args, lambda: publish_updates(model, path, args))
            table.add_row("updates and reloads", *results)
            print(f"\nLoads by worker: {list(wait_for_workers(port, args.workers, 2).values())}")


if __name__ == "__main__":
    main()
