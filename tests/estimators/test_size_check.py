import sys

import numpy as np
import pandas as pd
import psutil
import pytest

import daskhoals as dh
from daskhoals.estimators import memory

MIB = 2**20
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="requires cgroups and rlimits")


@pytest.fixture(scope="module")
def tensor():
    users = np.arange(150_000)
    events = pd.DataFrame({"user": users, "item": users % 500, "action": users % 3})
    return dh.from_dataframe(events, context="action")


@pytest.mark.parametrize(
    ("membership", "limit_file"),
    [
        ("0::/", "memory.max"),
        ("0::/jobs/7/step", "jobs/7/memory.max"),
        ("4:cpu:/\n3:memory:/jobs/7", "memory/jobs/7/memory.limit_in_bytes"),
    ],
)
def test_a_cgroup_limit_bounds_the_available_memory(membership, limit_file, tmp_path, monkeypatch):
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / limit_file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / limit_file).write_text(f"{psutil.Process().memory_info().rss + 100 * MIB}\n")
    monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    assert memory.get_available_memory() == pytest.approx(100 * MIB, rel=0.3)


@pytest.mark.parametrize(
    ("name", "field"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data"), ("RLIMIT_RSS", "rss")]
)
def test_an_rlimit_bounds_the_available_memory(name, field, monkeypatch):
    import resource

    limits = {getattr(resource, name): getattr(psutil.Process().memory_info(), field) + 300 * MIB}
    unlimited = resource.RLIM_INFINITY
    monkeypatch.setattr(
        resource, "getrlimit", lambda kind: (limits.get(kind, unlimited), unlimited)
    )
    assert memory.get_available_memory() == pytest.approx(300 * MIB, rel=0.3)


@pytest.mark.parametrize(
    "estimator",
    [
        dh.HOALS(48),
        dh.HOALS(48, method="direct"),
        dh.HOALS(48, method="parallel"),
        dh.SliceALS(16),
        dh.SliceSVD(16),
        dh.HOSVD(12),
        dh.CPD(24),
    ],
    ids=repr,
)
def test_a_fit_is_rejected_if_the_model_fits_but_its_peak_does_not(estimator, tensor, monkeypatch):
    monkeypatch.setattr(memory, "get_available_memory", lambda: 90 * MIB)
    with pytest.raises(dh.InputError, match=r"limit of 0\.09 GiB"):
        estimator.fit(tensor)


def test_cp_rejects_an_array_of_unequal_ranks(tensor):
    with pytest.raises(dh.InputError, match="CP has one rank"):
        dh.HOALS(rank=np.array([4, 8, 2]), decomposition="cp").fit(tensor)
