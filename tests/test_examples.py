"""The quickstart and the notebook, run as a user runs them."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import daskhoals as dh

EXAMPLES = Path(__file__).parents[1] / "examples"


def parse_hit_rates(output):
    return [
        float(re.search(rf"^{name} +([\d.]+)", output, re.M)[1]) for name in ("HOALS", "popularity")
    ]


@pytest.fixture
def quickstart(monkeypatch, capsys):
    """Runs the script's job on threads, which spares each test a cluster."""
    script = runpy.run_path(str(EXAMPLES / "quickstart.py"))

    def run_with_arguments(*arguments):
        monkeypatch.setattr(sys, "argv", ["quickstart.py", *map(str, arguments)])
        script["run_quickstart"](script["parse_arguments"]())
        return capsys.readouterr().out

    return run_with_arguments


def test_quickstart_beats_popularity_on_a_local_cluster(tmp_path):
    command = [sys.executable, EXAMPLES / "quickstart.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    hoals_rate, popular = parse_hit_rates(done.stdout)
    assert hoals_rate > 1.5 * popular > 0
    assert len(re.findall(r"\d +False$", done.stdout, re.M)) == 30


@pytest.mark.parametrize("name", ["log.csv", "log.parquet"])
def test_quickstart_reads_the_users_file(quickstart, tmp_path, name):
    log = dh.shop_log(200, 100).compute().set_axis(["customer", "sku", "event", "when"], axis=1)
    log["sku"] = "sku-" + log["sku"].astype(str)
    path = tmp_path / name
    log.to_csv(path, sep=";", index=False) if name.endswith("csv") else log.to_parquet(path)
    columns = "--user customer --item sku --context event --time when"

    output = quickstart(path, *columns.split(), "--target", "event=buy", "-n", 3)

    assert len(re.findall(r"sku-\d+ .* False$", output, re.M)) == 9
    assert min(parse_hit_rates(output)) > 0
    with pytest.raises(dh.InputError, match="customer"):
        quickstart(path)


def test_the_notebook_runs(tmp_path):
    nbformat, nbclient = map(pytest.importorskip, ("nbformat", "nbclient"))
    notebook = nbformat.read(EXAMPLES / "shop.ipynb", as_version=4)

    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)

    shown = [
        output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])
    ]
    assert sum("image/png" in data for data in shown) == 4
    assert any("popularity" in data.get("text/html", "") for data in shown)
    assert "cold" in shown[-1]["text/plain"]
