"""``dask scheduler`` and ``dask worker`` on hosts of their own: network namespaces, joined by a
bridge that leads nowhere else."""

import os
import shutil
import subprocess
import sys
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest
from helpers.fault_injection import assert_models_close, create_hoals

import daskhoals as dh

HOSTS = {"scheduler": "10.77.0.1", "client": "10.77.0.2", "one": "10.77.0.3", "two": "10.77.0.4"}
SCHEDULER = f"tcp://{HOSTS['scheduler']}:8786"
CLIENT = """
import subprocess, sys
import daskhoals as dh
from daskhoals.als import training_loop
from distributed import Client
from helpers.fault_injection import create_hoals

address, result, *cut = sys.argv[1:]
losses = []

def cut_a_link(loss):
    losses.append(loss)
    if len(losses) == training_loop.SNAPSHOT_INTERVAL_SWEEPS + 1:
        subprocess.run(cut, check=True)

training_loop.check_finite = cut_a_link
with Client(address, timeout=120) as client:
    client.wait_for_workers(2)
    tensor = dh.from_dataframe(dh.shop_log(150, 40, 20), context="action", npartitions=4)
    model = create_hoals(n_iter=9).fit(tensor)
    assert len(client.nthreads()) == 1
    assert len(losses) <= 9 + training_loop.SNAPSHOT_INTERVAL_SWEEPS
    assert len(model.recommend_all(n=3).compute()) == 450
model.save(result)
"""


class Network:
    def __init__(self, stack, scratch):
        self.stack, self.scratch, self.prefix = stack, scratch, f"daskhoals-{uuid.uuid4().hex[:8]}-"
        for host, address in HOSTS.items():
            subprocess.run(["ip", "netns", "add", self.prefix + host], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", self.prefix + host])
            if host == "scheduler":
                self.run_ip_command(host, "link add eth0 type bridge")
            else:
                peer = f"peer name eth0 netns {self.prefix}{host}"
                self.run_ip_command("scheduler", f"link add {host} type veth {peer}")
                self.run_ip_command("scheduler", f"link set {host} master eth0 up")
            self.run_ip_command(host, f"address add {address}/24 dev eth0")
            self.run_ip_command(host, "link set eth0 up")
            self.run_ip_command(host, "link set lo up")
        subprocess.run(self.build_host_command("client", "true"), check=True)

    def run_ip_command(self, host, arguments):
        subprocess.run(["ip", "-n", self.prefix + host, *arguments.split()], check=True)

    def build_host_command(self, host, *command):
        """Each host mounts an empty private file system on the scratch directory."""
        private = 'mount -t tmpfs scratch "$0" && cd "$0" && TMPDIR="$0" exec "$@"'
        shell = ["sh", "-c", private, self.scratch, *command]
        return ["ip", "netns", "exec", self.prefix + host, *shell]

    def start_python(self, host, *arguments):
        settings = {
            "PYTHONPATH": str(Path(__file__).parents[1]),
            # The smallest TCP timeout that Dask accepts.
            "DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP": "11s",
            "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "5s",
        }
        command = self.build_host_command(host, sys.executable, *arguments)
        process = self.stack.enter_context(subprocess.Popen(command, env=os.environ | settings))
        self.stack.callback(process.kill)
        return process


@pytest.fixture
def network(tmp_path):
    if not shutil.which("ip"):
        pytest.skip("iproute2 is not installed")
    (tmp_path / "scratch").mkdir()
    with ExitStack() as stack:
        try:
            network = Network(stack, tmp_path / "scratch")
        except subprocess.CalledProcessError:
            pytest.skip("network namespaces cannot be made here")
        yield network


def test_a_fit_on_separate_hosts_survives_a_cut_link(network, tmp_path):
    def start_dask(host, *arguments):
        options = "--host", HOSTS[host], "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
        network.start_python(host, "-m", "dask", *arguments, *options)

    start_dask("scheduler", "scheduler")
    for host in ("one", "two"):
        start_dask(host, "worker", SCHEDULER, "--nthreads", "1", "--no-nanny")
    cut = "ip", "-n", network.prefix + "scheduler", "link", "set", "one", "down"
    client = network.start_python("client", "-c", CLIENT, SCHEDULER, tmp_path / "model", *cut)

    expected_model = create_hoals(n_iter=9).fit(
        dh.from_dataframe(dh.shop_log(150, 40, 20), context="action")
    )
    assert client.wait(timeout=200) == 0
    assert_models_close(dh.load(tmp_path / "model"), expected_model)
