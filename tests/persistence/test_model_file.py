import copy
import json
import os
import pickle
import subprocess
import sys
import zipfile
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import daskhoals as dh
from daskhoals.persistence import array_archive, zarr_store

LOG = pd.DataFrame(
    {
        "user": [9007199254740993, 9007199254740993, -5, -5, 7],
        "item": ["007", "é", "7", "007", "NA"],
        "action": ["buy", "view", "buy", "buy", "view"],
        "time": pd.date_range("2024-01-01", periods=5),
    }
)
USERS = [9007199254740993, -5, 7, 0]


@pytest.fixture(scope="module")
def model():
    return dh.CPD(rank=2, regularization=0.1, n_iter=3, seed=4).fit(
        dh.from_dataframe(LOG, context="action", time="time")
    )


@pytest.fixture
def path(model, tmp_path):
    model.save(tmp_path / "model.zip")
    return tmp_path / "model.zip"


def rewrite_archive(path, change):
    with zipfile.ZipFile(path) as source:
        members = {name: source.read(name) for name in source.namelist()}
    change(members)
    with zipfile.ZipFile(path, "w") as target:
        for name, content in members.items():
            target.writestr(name, content)


def set_attributes(path, change):
    def edit_root(members):
        root = json.loads(members["zarr.json"])
        change(root["attributes"])
        members["zarr.json"] = json.dumps(root)

    rewrite_archive(path, edit_root)


def test_model_loaded_in_a_new_process_gives_the_same_results(model, path):
    script = (
        "import pickle, sys, daskhoals as dh; model = dh.load(sys.argv[1]);"
        f"pickle.dump([model.get_params(), model.recommend({USERS})], sys.stdout.buffer)"
    )
    run = subprocess.run([sys.executable, "-c", script, path], capture_output=True, check=True)
    parameters, lists = pickle.loads(run.stdout)
    assert parameters == model.get_params()
    pd.testing.assert_frame_equal(lists, model.recommend(USERS), check_exact=True)


def test_a_file_of_format_version_1_still_serves_and_updates():
    model = dh.load(Path(__file__).with_name("format_1") / "awkward_ids.zip")
    assert (type(model), model.rank, model.half_life) == (dh.HOALS, (2, 2, 2), timedelta(days=30))
    lists = model.recommend(USERS, 1, {"action": "buy"})
    assert lists["item"].tolist() == ["é", "é", "NA", "007"]
    assert lists["cold"].tolist() == [False, False, False, True]
    np.testing.assert_allclose(lists["score"], [0.6467, 0.591, 0.49547, 0.62963], atol=1e-4)
    assert not model.update(LOG[:1].assign(user=0)).recommend(0)["cold"].any()


def test_values_keep_their_types(tmp_path):
    plain = {
        "a/b": (1, [2.5, None], {3: "x", ("y",): True}),
        "age": timedelta(days=3, microseconds=5),
        "directory": Path("x"),
        "limit": float("inf"),
    }
    frame = pd.DataFrame({"a": [1.5, np.nan], "b": ["x", None], "c": [{"k": (1,)}, {}]}, ["p", "q"])
    labels = [pd.Index(values, name="n") for values in ([2**63], [0.5], [True], ["", "a\0", "😀"])]
    zarr_store.write_tree(
        tmp_path / "f", lambda: {"plain": plain, "frame": frame, "labels": labels}
    )
    tree = zarr_store.read_tree(tmp_path / "f", lambda tree, _: tree, None)
    assert tree["plain"] == plain
    pd.testing.assert_frame_equal(tree["frame"], frame)
    for read, written in zip(tree["labels"], labels):
        pd.testing.assert_index_equal(read, written, exact=True)


def test_user_subclass_is_saved_as_its_library_base_class(tmp_path):
    class Mine(dh.MostPopular):
        pass

    Mine().fit(dh.from_dataframe(LOG)).save(tmp_path / "f")
    assert type(dh.load(tmp_path / "f")) is dh.MostPopular


def test_a_failed_save_leaves_the_old_file_and_nothing_else(model, path, monkeypatch):
    before, write = path.read_bytes(), array_archive._write_numbers

    def fail_midway(archive, group, name, array):
        assert path.read_bytes() == before
        if "cells" in name:
            raise OSError("No space left on device")
        write(archive, group, name, array)

    monkeypatch.setattr(array_archive, "_write_numbers", fail_midway)
    with pytest.raises(OSError, match="space"):
        model.save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="file modes")
def test_saving_again_keeps_the_mode_and_follows_a_link(model, path):
    path.chmod(0o640)
    (link := path.with_name("current")).symlink_to(path)
    model.save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640


def test_truncated_file_is_rejected(path):
    whole = path.read_bytes()
    for size in 0, 10, len(whole) // 2, len(whole) - 1:
        path.write_bytes(whole[:size])
        with pytest.raises(dh.InputError, match="damaged"):
            dh.load(path)


def test_a_flipped_bit_is_rejected_or_changes_nothing(model, path):
    whole, refused = path.read_bytes(), 0
    for place in np.random.default_rng(0).integers(len(whole), size=25):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        try:
            loaded = dh.load(path)
        except dh.InputError:
            refused += 1
        else:
            pd.testing.assert_frame_equal(loaded.recommend(USERS), model.recommend(USERS))
    assert refused > 12


def test_a_missing_chunk_is_rejected(path):
    rewrite_archive(path, lambda members: members.pop("model.decomposition.users/c/0/0"))
    with pytest.raises(dh.InputError, match="missing"):
        dh.load(path)


def test_codes_out_of_range_are_rejected(model, path):
    broken = dh.CPD()
    broken.model_ = copy.deepcopy(model.model_)
    broken.model_.users.cells.items[:] += 9
    broken._sweeps = []
    broken.save(path)
    with pytest.raises(dh.InputError, match="inconsistent"):
        dh.load(path)


def test_a_newer_file_is_rejected(path):
    set_attributes(path, lambda attributes: attributes.update(version=99))
    with pytest.raises(dh.InputError, match=r"version 99.*Upgrade"):
        dh.load(path)


@pytest.mark.parametrize("name", ["read_csv", "os.system", "Later"])
def test_a_file_can_name_only_an_estimator(path, name):
    set_attributes(
        path, lambda attributes: attributes["tree"]["estimator"]["estimator"].__setitem__(0, name)
    )
    with pytest.raises(dh.InputError, match="no estimator"):
        dh.load(path)


def test_invalid_path_raises_input_error(model, tmp_path):
    for call, target, message in [
        (dh.load, tmp_path / "none", "no file"),
        (model.save, tmp_path, "directory that exists"),
        (model.save, tmp_path / "none" / "f", "directory that exists"),
        (model.save, "unknown://model.zip", "protocol 'unknown'"),
    ]:
        with pytest.raises(dh.InputError, match=message):
            call(target)
