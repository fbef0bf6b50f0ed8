"""A fit with a checkpoint resumes after its client or scheduler has terminated."""

import shutil
import subprocess
import sys
from concurrent.futures import CancelledError
from pathlib import Path

import dask
import numpy as np
import pytest
from helpers.fault_injection import (
    assert_models_close,
    create_hoals,
    get_event_log,
    make_tensor,
    start_monitored_cluster,
)

import daskhoals as dh
from daskhoals.als import training_loop
from daskhoals.als.training_loop import SNAPSHOT_INTERVAL_SWEEPS


def interrupt_fit(model, data):
    """Raise KeyboardInterrupt in the second sweep after the first checkpoint."""
    losses = []

    def record_loss(loss):
        losses.append(loss)
        if len(losses) == SNAPSHOT_INTERVAL_SWEEPS + 2:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(training_loop, "check_finite", record_loss)
        model.fit(data)
    return Path(model.checkpoint)


def assert_resumes(model, data, expected_model):
    with pytest.MonkeyPatch.context() as patch:
        losses = []
        patch.setattr(training_loop, "check_finite", losses.append)
        model.fit(data)
    assert_models_close(model, expected_model)
    assert len(losses) == model.n_iter - SNAPSHOT_INTERVAL_SWEEPS
    assert not list(Path(model.checkpoint).parent.iterdir())


@pytest.mark.parametrize("npartitions", [3, 1, 7])
@pytest.mark.parametrize(
    "parameters",
    [{}, {"method": "parallel"}, {"method": "direct"}, {"decomposition": "cp"}],
    ids=str,
)
def test_fit_resumes_with_any_partition_count(tmp_path, parameters, npartitions):
    model = create_hoals(checkpoint=tmp_path / "fit", **parameters)
    interrupt_fit(model, make_tensor(3))
    assert_resumes(model, make_tensor(npartitions), create_hoals(**parameters).fit(make_tensor()))


def test_fit_resumes_on_new_cluster_after_scheduler_shutdown(tmp_path):
    expected_model, model = (
        create_hoals(n_iter=9).fit(make_tensor()),
        create_hoals(n_iter=9, checkpoint=tmp_path / "fit"),
    )

    async def close_scheduler(scheduler, _):
        await scheduler.close()

    with (
        dask.config.set({"distributed.comm.timeouts.connect": "2s"}),
        start_monitored_cluster(2) as (_, monitor),
        pytest.raises((CancelledError, OSError, RuntimeError)),
    ):
        monitor.schedule_action("loss", SNAPSHOT_INTERVAL_SWEEPS + 1, close_scheduler)
        model.fit(make_tensor())
    with start_monitored_cluster(3):
        assert_resumes(model, make_tensor(2), expected_model)


def test_a_fit_resumes_after_its_client_was_killed_while_writing(tmp_path):
    script = f"""
import os, signal
from helpers.fault_injection import create_hoals, make_tensor
flushes = []
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL) if flushes[1:] else flushes.append(1)
create_hoals(n_iter=12, checkpoint={str(tmp_path / "fit")!r}).fit(make_tensor())
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1]).returncode
    assert len(list(tmp_path.glob(".fit.*.tmp"))) == 1
    model = create_hoals(n_iter=12, checkpoint=tmp_path / "fit")
    assert_resumes(model, make_tensor(), create_hoals(n_iter=12).fit(make_tensor()))


@pytest.fixture(scope="module")
def checkpoint_path(tmp_path_factory):
    return interrupt_fit(
        create_hoals(checkpoint=tmp_path_factory.mktemp("saved") / "fit"), make_tensor()
    )


@pytest.mark.parametrize(
    "change", [{"rank": 5}, {"seed": 1}, {"alpha": 2}, {"method": "direct"}, {"tol": 1e-3}], ids=str
)
def test_different_parameters_raise_input_error(checkpoint_path, change):
    with pytest.raises(dh.InputError, match=f"other {next(iter(change))}"):
        create_hoals(checkpoint=checkpoint_path, **change).fit(make_tensor())
    assert checkpoint_path.exists()


@pytest.mark.parametrize(
    "change",
    [
        lambda frame: frame.iloc[[*range(len(frame)), 0]],
        lambda frame: frame.assign(user=frame.user + 1),
        lambda frame: frame.assign(item=np.roll(frame.item, 1)),
    ],
)
def test_different_data_raises_input_error(checkpoint_path, change):
    with pytest.raises(dh.InputError, match="other data"):
        create_hoals(checkpoint=checkpoint_path).fit(
            dh.from_dataframe(change(get_event_log()), context="action")
        )


def test_corrupt_file_raises_or_gives_the_same_model(checkpoint_path, tmp_path):
    valid_bytes, path, data = checkpoint_path.read_bytes(), tmp_path / "fit", make_tensor()
    for content in (b"", b"user,item", valid_bytes[: len(valid_bytes) // 2], valid_bytes[:-1]):
        path.write_bytes(content)
        with pytest.raises(dh.InputError, match="damaged"):
            create_hoals(checkpoint=path).fit(data)
        assert path.read_bytes() == content

    shutil.copy(checkpoint_path, path)
    expected_model, rejected_count = create_hoals(checkpoint=path).fit(data), 0
    for position in np.random.default_rng(0).integers(len(valid_bytes), size=40):
        flipped = bytearray(valid_bytes)
        flipped[position] ^= 1 << position % 8
        path.write_bytes(flipped)
        try:
            assert_models_close(create_hoals(checkpoint=path).fit(data), expected_model)
        except dh.InputError:
            rejected_count += 1
    assert rejected_count > 20


@pytest.mark.parametrize("name", ["", "missing/fit"])
def test_unwritable_path_raises_input_error(tmp_path, name):
    with pytest.raises(dh.InputError, match="writable directory"):
        create_hoals(checkpoint=tmp_path / name).fit(make_tensor())
