"""Models and checkpoints at URLs, in open files and in memory-mapped files."""

import io
import logging
import mmap
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest
from helpers.servers import start_s3_server

import daskhoals as dh
from daskhoals import storage
from daskhoals.als import training_loop
from daskhoals.data import vocabulary
from daskhoals.persistence import array_archive, search_index

LOG = dh.shop_log(60, 40, 12).compute()
LOG = LOG.assign(user="user-é" + LOG["user"].astype(str))
TENSOR = dh.from_dataframe(LOG, context="action", time="time")
USERS = ["user-é0", "user-é17", "unknown"]


@pytest.fixture(scope="module")
def model():
    return dh.HOALS(rank=16, n_iter=3).fit(TENSOR)


@pytest.fixture(scope="module")
def s3_bucket():
    with start_s3_server() as bucket:
        yield bucket


@pytest.fixture(params=["s3", "memory", "file"])
def location(request, tmp_path, monkeypatch):
    """A URL and its storage options."""
    if request.param == "s3":
        bucket_url, options = request.getfixturevalue("s3_bucket")
        monkeypatch.setitem(fsspec.config.conf, "s3", options)
        return f"{bucket_url}/{uuid.uuid4().hex}/model.zip", options
    return f"{request.param}://{tmp_path}/model.zip", None


def assert_same_lists(actual_model, expected_model):
    pd.testing.assert_frame_equal(actual_model.recommend(USERS), expected_model.recommend(USERS))


def is_mapped(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(getattr(array, "obj", array), mmap.mmap)


@pytest.mark.parametrize("use_mmap", [False, True])
def test_url_round_trip_leaves_one_file(model, location, use_mmap):
    url, options = location
    dh.MostPopular().fit(TENSOR).save(url, storage_options=options)
    assert type(dh.load(url, storage_options=options)) is dh.MostPopular
    model.save(url, storage_options=options)
    assert_same_lists(dh.load(url, use_mmap, options), model)
    system, path = fsspec.url_to_fs(url, **options or {})
    assert system.ls(path.rpartition("/")[0], detail=False) == [path]


def test_reader_gets_a_whole_model_during_replacements(model, location):
    url, options = location
    versions, is_done = [model, dh.MostPopular().fit(TENSOR)], threading.Event()
    model.save(url, options)

    def save_repeatedly():
        try:
            for index in range(6):
                versions[index % 2].save(url, options)
        finally:
            is_done.set()

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(save_repeatedly)
        while not is_done.is_set():
            loaded = dh.load(url, storage_options=options)
            assert_same_lists(loaded, versions[isinstance(loaded, dh.MostPopular)])
        writer.result()


def test_download_that_overlaps_a_replacement_is_repeated(model, tmp_path, monkeypatch):
    url = f"memory://{tmp_path}/model.zip"
    dh.MostPopular().fit(TENSOR).save(url)

    def download_half(system, remote_path, local_path):
        monkeypatch.undo()
        Path(local_path).write_bytes(system.cat_file(remote_path)[:500])
        model.save(url)

    monkeypatch.setattr(type(fsspec.filesystem("memory")), "get_file", download_half)
    assert_same_lists(dh.load(url), model)


def test_failed_save_keeps_the_old_model(model, location, monkeypatch):
    url, options = location
    model.save(url, options)
    monkeypatch.setattr(array_archive, "_write_numbers", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        dh.MostPopular().fit(TENSOR).save(url, options)
    assert_same_lists(dh.load(url, storage_options=options), model)


def test_missing_object_or_bucket_raises_input_error(model, s3_bucket):
    bucket_url, options = s3_bucket
    with pytest.raises(dh.InputError, match="no file"):
        dh.load(f"{bucket_url}/none.zip", storage_options=options)
    with pytest.raises(dh.InputError, match="bucket"):
        model.save("s3://no-such-bucket/model.zip", options)


def test_interrupted_fit_resumes_from_a_checkpoint_url(location, monkeypatch, caplog):
    url, _ = location
    parameters = {"rank": 4, "n_iter": 8, "tol": 0, "method": "direct"}
    losses = []

    def interrupt_seventh_sweep(loss):
        losses.append(loss)
        if len(losses) == 7:
            raise KeyboardInterrupt

    monkeypatch.setattr(training_loop, "check_finite", interrupt_seventh_sweep)
    with pytest.raises(KeyboardInterrupt):
        dh.HOALS(checkpoint=url, **parameters).fit(TENSOR)
    with caplog.at_level(logging.INFO, "daskhoals"):
        resumed = dh.HOALS(checkpoint=url, **parameters).fit(TENSOR)
    assert "after 5 sweeps" in caplog.text
    assert not storage.locate_file(url).is_file()
    expected = dh.HOALS(**parameters).fit(TENSOR)
    np.testing.assert_allclose(resumed.predict(LOG), expected.predict(LOG), atol=2e-3)


@pytest.mark.parametrize("use_mmap", [False, True])
def test_open_files_stay_open_and_are_read_from_their_position(model, tmp_path, use_mmap):
    buffer = io.BytesIO()
    buffer.write(b"prefix")
    model.save(buffer)
    buffer.seek(len(b"prefix"))
    assert_same_lists(dh.load(buffer, use_mmap), model)
    with (tmp_path / "model").open("wb") as file:
        model.save(file)
    with (tmp_path / "model").open("rb") as file:
        loaded = dh.load(file, use_mmap)
        assert not file.closed
    assert not buffer.closed
    assert_same_lists(loaded, model)


@pytest.mark.parametrize(("mode", "is_saving"), [("w", True), ("rb", True), ("ab", False)])
def test_file_in_the_wrong_mode_raises_input_error(model, tmp_path, mode, is_saving):
    model.save(tmp_path / "model")
    with (tmp_path / "model").open(mode) as file, pytest.raises(dh.InputError, match="in mode"):
        model.save(file) if is_saving else dh.load(file)


def test_mapped_model_shares_its_arrays_and_survives_replacement(model, tmp_path, monkeypatch):
    monkeypatch.setattr(search_index, "MIN_STORED_INDEX_BYTES", 0)
    path = tmp_path / "model.zip"
    model.save(path)
    content, loaded = path.read_bytes(), dh.load(path, mmap=True).warm_up()
    fitted = loaded.model_
    arrays = fitted.users.rows, fitted.cells.items, fitted.mips_index.tiles, fitted.user_counts
    assert all(map(is_mapped, arrays))

    dh.load(path, mmap=True).update(LOG[:5]).forget(USERS[:1])
    assert path.read_bytes() == content
    dh.MostPopular().fit(TENSOR).save(path)
    assert_same_lists(loaded, model)
    path.unlink()
    assert_same_lists(loaded, model)


def test_mapped_load_detects_a_flipped_bit_in_a_factor(model, tmp_path):
    model.save(tmp_path / "model.zip")
    content = bytearray((tmp_path / "model.zip").read_bytes())
    content[content.index(model.model_.decomposition.users[3].tobytes())] ^= 1
    (tmp_path / "model.zip").write_bytes(content)
    with pytest.raises(dh.InputError, match="damaged"):
        dh.load(tmp_path / "model.zip", mmap=True)


def test_format_1_file_loads_with_mmap():
    path = Path(__file__).with_name("format_1") / "hoals.zip"
    assert_same_lists(dh.load(path, mmap=True), dh.load(path))


def test_many_string_ids_are_stored_in_chunks_and_found_by_bisection(model, tmp_path, monkeypatch):
    users = [*TENSOR.labels["user"], "", "user-é", "user-é1x", "\U0010ffff", 7]
    expected = model.recommend(users, 1)
    monkeypatch.setattr(array_archive, "STRING_CHUNK_SIZE", 7)
    monkeypatch.setattr(vocabulary, "MAX_DICT_LABEL_COUNT", 0)
    model.save(tmp_path / "model.zip")
    loaded = dh.load(tmp_path / "model.zip")
    pd.testing.assert_frame_equal(loaded.recommend(users, 1), expected)
    assert "_code_by_string" not in vars(loaded.model_.user_ids)
