"""Model files with several writers, killed writers, in-place overwrites and secret URLs."""

import copy
import fcntl
import functools
import http.server
import logging
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import uuid
from pathlib import Path

import fsspec
import pandas as pd
import pytest
import s3fs
import zarr
from fsspec.implementations.memory import MemoryFileSystem
from helpers.servers import start_ftp_server, start_s3_server
from moto.s3.responses import S3Response

import daskhoals as dh
from daskhoals.persistence import array_archive, file_versions

LOG = dh.shop_log(30, 20, 8).compute()
TENSOR = dh.from_dataframe(LOG, context="action")
EVENTS = LOG[LOG["user"] == 3]
PASSWORD = "correct-horse"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and fork")


class NoOverwriteFileSystem(MemoryFileSystem):
    """Refuses to rename to an existing path, as SMB and WebHDFS do."""

    def mv(self, source, destination):
        if self.exists(destination):
            raise FileExistsError(destination)
        super().mv(source, destination)


@pytest.fixture(scope="module")
def s3_bucket():
    with start_s3_server() as bucket:
        yield bucket


@pytest.fixture
def url(request, tmp_path, monkeypatch):
    """The URL of a model file in an empty directory of the store `request.param`."""
    if request.param == "s3":
        bucket_url, options = request.getfixturevalue("s3_bucket")
        monkeypatch.setitem(fsspec.config.conf, "s3", options)
        yield f"{bucket_url}/{uuid.uuid4().hex}/model.zip"
    elif request.param == "ftp":
        with start_ftp_server(tmp_path, "ann", PASSWORD) as address:
            yield f"ftp://ann:{PASSWORD}@{address}/model.zip"
    elif request.param == "no_overwrite":
        monkeypatch.setitem(
            sys.modules["fsspec.registry"]._registry, "memory", NoOverwriteFileSystem
        )
        yield f"memory://{tmp_path}/model.zip"
    else:
        yield str(tmp_path / "model.zip")


def fit_model():
    return dh.MostPopular().fit(TENSOR)


def has_user(url, user):
    return user in dh.load(url).factors_["user"]["user"]


def list_directory(url):
    system, path = fsspec.url_to_fs(url, skip_instance_cache=True)
    return [Path(entry["name"]).name for entry in system.ls(path.rpartition("/")[0], detail=True)]


def kill_during_save(model, url):
    if not (process_id := os.fork()):
        try:
            array_archive.compute_digest = lambda _: os.kill(os.getpid(), signal.SIGKILL)
            model.save(url)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]) == -signal.SIGKILL


@pytest.mark.parametrize("url", ["local", "s3", "ftp", "no_overwrite"], indirect=True)
def test_save_does_not_undo_an_erasure(url):
    fitted = fit_model()
    fitted.save(url)
    loaded = dh.load(url)
    dh.load(url).forget(17).save(url)
    for stale in loaded.update(EVENTS), pickle.loads(pickle.dumps(loaded)), fitted:
        with pytest.raises(dh.InputError, match=r"has changed since.*Load the file again"):
            stale.save(url)
    assert not has_user(url, 17)
    assert list_directory(url) == ["model.zip"]

    reloaded = dh.load(url)
    for _ in range(2):
        reloaded.update(EVENTS).save(url)
    assert not has_user(url, 17)
    loaded.save(url + ".other")
    loaded.fit(TENSOR).save(url)
    assert has_user(url, 17)
    with pytest.raises(dh.InputError, match="has changed"):
        reloaded.save(url)


def test_changes_are_detected_through_links_open_files_and_copies(tmp_path):
    path, link = tmp_path / "model.zip", tmp_path / "current"
    fit_model().save(path)
    link.symlink_to(path)
    with path.open("rb") as file:
        stale_models = [dh.load(file), dh.load(link), dh.load(f"file://{path}")]
    copy.copy(stale_models[0]).forget(17).save(path)
    for stale in stale_models:
        with pytest.raises(dh.InputError, match="has changed"):
            stale.save(path)
    fit_model().forget(5).save(tmp_path / "next.zip")
    link.unlink()
    link.symlink_to(tmp_path / "next.zip")
    with pytest.raises(dh.InputError, match="has changed"):
        stale_models[1].save(link)


def test_saves_that_lose_no_change_succeed(tmp_path):
    path, first, second = tmp_path / "model.zip", fit_model(), fit_model().forget(17)
    for model in first, second, first:
        model.save(path)
    loaded = dh.load(path)
    os.replace(shutil.copy(path, tmp_path / "copy"), path)
    loaded.update(EVENTS).save(path)
    for damage in path.unlink, lambda: path.write_bytes(b"damaged"):
        damage()
        loaded.save(path)
    assert has_user(path, 17)


@pytest.mark.parametrize("url", ["s3"], indirect=True)
def test_s3_refuses_an_upload_that_overlaps_another_save(url, tmp_path, monkeypatch):
    fit_model().save(url)
    loaded, check_unchanged = dh.load(url), file_versions.check_unchanged
    fit_model().forget(17).save(tmp_path / "erased.zip")

    def replace_after_check(*args):
        check_unchanged(*args)
        fsspec.filesystem("s3").pipe_file(url, (tmp_path / "erased.zip").read_bytes())

    monkeypatch.setattr(file_versions, "check_unchanged", replace_after_check)
    with pytest.raises(dh.InputError, match="has changed"):
        loaded.update(EVENTS).save(url)
    assert not has_user(url, 17)


@pytest.mark.parametrize("url", ["s3"], indirect=True)
def test_multipart_upload_to_s3_is_conditional(url, monkeypatch):
    """moto ignores the condition of a multipart upload, so the test reads the request."""
    (model := fit_model()).save(url)
    etag = fsspec.filesystem("s3", skip_instance_cache=True).info(url)["ETag"]
    conditions, respond = [], S3Response._key_response_post

    def record_condition(response, request, *args, **kwargs):
        conditions.append(request.headers.get("If-Match"))
        return respond(response, request, *args, **kwargs)

    monkeypatch.setattr("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", 1)
    monkeypatch.setattr(s3fs.core, "calculate_chunksize", lambda size, **_: size // 3)
    monkeypatch.setattr(S3Response, "_key_response_post", record_condition)
    model.forget(17).save(url)
    assert conditions == [None, etag]
    assert not has_user(url, 17)


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("protocol", ["file", "memory"])
def test_next_save_removes_the_files_of_a_killed_save(protocol, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model, url = fit_model(), f"{protocol}://{tmp_path}/model.zip"
    kill_during_save(model, url)
    assert any(path.stat().st_size for path in tmp_path.glob(".*.tmp"))
    if protocol == "memory":
        fsspec.filesystem("memory").pipe_file(f"{url}.{uuid.uuid4().hex}.tmp", b"user data")
    model.save(url)
    assert list_directory(url) == ["model.zip"]
    assert not list(tmp_path.glob(".*"))


def test_lock_is_on_a_writable_descriptor_as_nfs_requires(tmp_path, monkeypatch):
    access_modes = []

    def record_access_mode(file, operation):
        access_modes.append(fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE)

    monkeypatch.setattr(fcntl, "flock", record_access_mode)
    fit_model().save(tmp_path / "model.zip")
    assert set(access_modes) == {os.O_RDWR}


def test_zarr_configuration_does_not_change_the_file(tmp_path):
    model = dh.MostPopular().fit(dh.from_dataframe(LOG.astype({"item": str})))
    with zarr.config.set({"default_zarr_format": 2, "array.order": "F"}):
        model.save(tmp_path / "model.zip")
        loaded = dh.load(tmp_path / "model.zip")
    for actual in loaded, dh.load(tmp_path / "model.zip"):
        pd.testing.assert_frame_equal(actual.recommend([1, 2]), model.recommend([1, 2]))


@linux_only
def test_mapped_model_survives_an_overwrite_and_is_shared_between_processes(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    path, model = tmp_path / "model.zip", fit_model()
    model.save(path)
    loaded = dh.load(path, mmap=True)
    script = (
        "import sys, zipfile\n"
        "from daskhoals.persistence import file_mapping, file_versions\n"
        "digest = file_versions.compute_digest(zipfile.ZipFile(sys.argv[1]))\n"
        "mapping = file_mapping.map_file(open(sys.argv[1], 'rb'), digest)\n"
        "print(open('/proc/self/maps').read())"
    )
    child_maps = subprocess.check_output(
        [sys.executable, "-c", script, path], env=os.environ | {"TMPDIR": str(tmp_path)}, text=True
    )
    child_inodes, own_inodes = (
        {line.split()[4] for line in maps.splitlines() if str(tmp_path) in line}
        for maps in (child_maps, Path("/proc/self/maps").read_text())
    )
    assert len(own_inodes) == 1
    assert child_inodes == own_inodes

    fit_model().forget(list(range(20))).save(tmp_path / "next.zip")
    for content in b"", (tmp_path / "next.zip").read_bytes():
        path.write_bytes(content)
        pd.testing.assert_frame_equal(loaded.recommend([1, 25]), model.recommend([1, 25]))
    assert dh.load(path, mmap=True).recommend(1)["cold"].all()
    assert {file.name for file in tmp_path.rglob("*.zip")} == {"model.zip", "next.zip"}


@linux_only
def test_mapped_load_works_without_a_temporary_directory(tmp_path, monkeypatch):
    (model := fit_model()).save(tmp_path / "model.zip")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    loaded = dh.load(tmp_path / "model.zip", mmap=True)
    pd.testing.assert_frame_equal(loaded.recommend([1]), model.recommend([1]))


@pytest.mark.parametrize("url", ["ftp"], indirect=True)
def test_checkpoint_password_is_in_no_log_repr_or_file(url, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "daskhoals"):
        model = dh.HOALS(rank=2, n_iter=6, tol=0, checkpoint=url + ".state").fit(TENSOR)
        model.save(url)
        loaded = dh.load(url)
    assert model.checkpoint == url + ".state"
    assert loaded.checkpoint == url.replace(f"ann:{PASSWORD}@", "") + ".state"
    assert list_directory(url) == ["model.zip"]
    content = (tmp_path / "model.zip").read_text("latin-1")
    assert PASSWORD not in caplog.text + repr(model) + model._repr_html_() + content
    with pytest.raises(dh.InputError, match="Cannot open") as caught:
        dh.load(url.replace("ann:", "bob:"))
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))


def test_signature_is_in_no_log_or_error(tmp_path, caplog):
    (model := fit_model()).save(tmp_path / "model.zip")
    (tmp_path / "damaged.zip").write_text("damaged")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        template = f"http://ann:{PASSWORD}@127.0.0.1:{server.server_port}/{{}}.zip?sig={PASSWORD}"
        try:
            with caplog.at_level(logging.INFO, "daskhoals"):
                dh.load(template.format("model"))
            text = caplog.text
            for call, name in (dh.load, "missing"), (dh.load, "damaged"), (model.save, "model"):
                with pytest.raises(dh.InputError, match=f"{name}.zip") as caught:
                    call(template.format(name))
                text += "".join(traceback.format_exception(caught.value))
        finally:
            server.shutdown()
    assert "Loaded http://127.0.0.1" in text
    assert PASSWORD not in text
