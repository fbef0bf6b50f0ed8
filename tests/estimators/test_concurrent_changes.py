"""Fits, updates and saves that overlap in threads or processes."""

import copy
import multiprocessing
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pandas as pd
import pytest
from sklearn.base import clone

import daskhoals as dh
from daskhoals.atomic_file import replace_atomically
from daskhoals.automl import estimator
from daskhoals.model import updates
from daskhoals.persistence import zarr_store

TIMEOUT = 30
OVERLAP_SECONDS = 0.2  # For a second call to overtake the paused one, unless a lock stops it.
NEW_EVENT = pd.DataFrame({"user": [100], "item": [1]})
requires_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="requires fork")
allows_fork = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def make_tensor(user_count):
    users = pd.Series(range(user_count))
    return dh.from_dataframe(pd.DataFrame({"user": users, "item": users % 3}))


def get_users(model):
    return set(model.model_.user_ids.labels)


@pytest.fixture
def model():
    return dh.MostPopular().fit(make_tensor(5))


@pytest.fixture
def run_overlapping(monkeypatch):
    """Pause ``first`` where it calls ``owner.name``, run ``second``, and let both finish."""

    def run_overlapped(owner, name, first, second, timeout=OVERLAP_SECONDS):
        original, paused, resumed = getattr(owner, name), threading.Event(), threading.Event()

        def pause_once(*args, **kwargs):
            if not paused.is_set():
                paused.set()
                resumed.wait(TIMEOUT)
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, pause_once)
        with ThreadPoolExecutor(2) as pool:
            first_future = pool.submit(first)
            assert paused.wait(TIMEOUT)
            second_future = pool.submit(second)
            has_overtaken = bool(wait([second_future], timeout).done)
            resumed.set()
            first_future.result(), second_future.result()
        return has_overtaken

    return run_overlapped


def test_an_older_state_never_replaces_a_newer_one(model, run_overlapping, tmp_path):
    path = tmp_path / "model.zip"
    run_overlapping(
        zarr_store, "write_archive", lambda: model.save(path), lambda: model.forget([3]).save(path)
    )
    assert get_users(dh.load(path)) == {0, 1, 2, 4}


@requires_fork
@allows_fork
def test_writers_in_two_processes_replace_a_file_in_order(tmp_path):
    path = tmp_path / "file"
    path.write_text("original")

    def write_newer():
        with replace_atomically(path) as temporary:
            temporary.write_text("newer")

    child = multiprocessing.get_context("fork").Process(target=write_newer, daemon=True)
    with replace_atomically(path) as temporary:
        child.start()
        child.join(OVERLAP_SECONDS)
        temporary.write_text("older")
    child.join(TIMEOUT)
    assert path.read_text() == "newer"


def test_an_update_does_not_overwrite_a_refit(model, run_overlapping):
    run_overlapping(
        updates, "add_events", lambda: model.update(NEW_EVENT), lambda: model.fit(make_tensor(8))
    )
    assert get_users(model) == set(range(8))


def test_changes_during_a_refit_apply_to_its_result(model, run_overlapping):
    run_overlapping(
        dh.MostPopular,
        "_factorize",
        lambda: model.fit(make_tensor(8)),
        lambda: model.forget([3]).update(NEW_EVENT),
    )
    assert get_users(model) == {0, 1, 2, 4, 5, 6, 7, 100}


def test_a_user_forgotten_during_an_automatic_refit_stays_forgotten(run_overlapping):
    tensor = dh.from_dataframe(dh.shop_log(60, 30))
    model = dh.AutoRecommender(max_trials=0).fit(tensor)
    run_overlapping(estimator, "run_search", lambda: model.fit(tensor), lambda: model.forget([3]))
    assert 3 not in get_users(model)


def test_a_refit_blocks_neither_reads_nor_copies(model, run_overlapping, tmp_path):
    def use_model():
        model.recommend([0])
        model.save(tmp_path / "model.zip")
        for other in (copy.copy(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert get_users(other.forget([0])) == {1, 2, 3, 4}
        clone(model).fit(make_tensor(4))

    refit = lambda: model.fit(make_tensor(8))  # noqa: E731
    assert run_overlapping(dh.MostPopular, "_factorize", refit, use_model, timeout=TIMEOUT)


@requires_fork
@allows_fork
def test_a_child_forked_during_an_update_can_change_the_model(model, run_overlapping):
    child = multiprocessing.get_context("fork").Process(
        target=model.forget, args=([0],), daemon=True
    )

    def run_child():
        child.start()
        child.join(TIMEOUT)

    run_overlapping(
        updates, "add_events", lambda: model.update(NEW_EVENT), run_child, timeout=TIMEOUT
    )
    assert child.exitcode == 0


@pytest.mark.skipif(os.name != "posix", reason="requires POSIX ownership")
def test_save_keeps_the_mode_the_group_and_the_owner(model, tmp_path):
    path = tmp_path / "model.zip"
    path.touch()
    path.chmod(0o640)
    other_groups = set(os.getgroups()) - {path.stat().st_gid}
    if os.geteuid() == 0:
        os.chown(path, 1234, 5678)
    elif other_groups:
        os.chown(path, -1, min(other_groups))
    before = path.stat()
    model.save(path)
    after = path.stat()
    assert after.st_size > 0
    assert (after.st_mode, after.st_uid, after.st_gid) == (
        before.st_mode,
        before.st_uid,
        before.st_gid,
    )


@pytest.mark.skipif(os.name != "posix", reason="requires POSIX ownership")
def test_save_sets_the_group_where_it_may_not_set_the_owner(model, tmp_path, monkeypatch):
    path, groups = tmp_path / "model.zip", []

    def change_group_only(_, owner, group):
        if owner != -1:
            raise PermissionError
        groups.append(group)

    path.touch()
    monkeypatch.setattr(os, "chown", change_group_only)
    model.save(path)
    assert groups == [path.stat().st_gid]
