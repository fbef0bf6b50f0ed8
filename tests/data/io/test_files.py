import gzip
import json
import threading
import traceback
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pandas as pd
import pytest
from helpers.event_data import get_cells
from helpers.servers import start_s3_server

import daskhoals as dh


def write_files(root, *names):
    for name in names:
        with fsspec.open(f"{root}/{name}", "w", auto_mkdir=True) as stream:
            stream.write("user,item\n1,2\n")


@pytest.mark.parametrize("protocol", ["", "memory://"])
@pytest.mark.parametrize(
    ("marker", "name"),
    [
        ("_delta_log/0.json", "Delta Lake"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
    ],
)
def test_table_formats_are_rejected(tmp_path, protocol, marker, name):
    root = f"{protocol}{tmp_path}"
    write_files(f"{root}/table", marker, "data/day=1/0.parquet")
    for suffix in "", "/table", "/table/data/day=1", "/table/**/*.parquet":
        with pytest.raises(dh.InputError, match=f"{name} format.*from_dataframe"):
            dh.read_parquet(root + suffix)


@pytest.mark.parametrize("protocol", ["", "memory://"])
def test_a_glob_skips_what_a_directory_read_skips(tmp_path, protocol):
    root = f"{protocol}{tmp_path}/.cache"
    write_files(root, "a.csv", ".ipynb_checkpoints/a.csv", "_SUCCESS", "_temporary/0/a.csv")
    for suffix in "", "/*", "/**", "/**/*.csv", "/_temp*/*/a.csv":
        assert get_cells(dh.read_csv(root + suffix)) == {(1, 2): 1}


def test_linked_directories_are_read_once(tmp_path):
    write_files(tmp_path, "log/day=1/a.csv", "archive/a.csv")
    for link, target in [("day=2", "archive"), ("latest", "log/day=1"), ("day=1/parent", "log")]:
        (tmp_path / "log" / link).symlink_to(tmp_path / target)
    for pattern in "log", "log/*", "log/*/*.csv", "log/**/*.csv":
        assert get_cells(dh.read_csv(tmp_path / pattern)) == {(1, 2): 2}


@pytest.fixture(scope="module")
def bucket():
    with start_s3_server() as (url, options):
        writer = fsspec.filesystem("s3", skip_instance_cache=True, **options)

        def put_object(key, content=b""):
            writer.call_s3("put_object", Bucket=url.removeprefix("s3://"), Key=key, Body=content)

        yield url, options, put_object


@pytest.mark.parametrize("on_cluster", [False, True])
def test_each_read_lists_an_object_store_again(bucket, on_cluster, request):
    url, options, put_object = bucket
    if on_cluster:
        request.getfixturevalue("client")
    for user in 1, 2:
        put_object(f"{on_cluster}/{user}.csv", f"user,item\n{user},7\n".encode())
        for suffix in "", "/*.csv":
            assert dh.read_csv(f"{url}/{on_cluster}{suffix}", storage_options=options).nnz == user


def test_directory_markers_are_skipped(bucket):
    url, options, put_object = bucket
    for key in "log", "log/", "log/day=1/", "log/day=1", "log/day=1_$folder$", "log/day=2/":
        put_object(key)
    put_object("log/day=1/0.parquet", pd.DataFrame({"user": [1], "item": [2]}).to_parquet())
    for suffix in "log", "log/", "log/*", "log/**":
        assert get_cells(dh.read_parquet(f"{url}/{suffix}", storage_options=options)) == {(1, 2): 1}


def test_only_the_files_that_databricks_committed_are_read(tmp_path):
    old, new, aborted = (f"part-00000-tid-{number}-a-c000.csv" for number in (1, 2, 3))
    write_files(tmp_path, old, new, aborted, "_started_2", "_started_3")
    (tmp_path / "_committed_2").write_text(json.dumps({"added": [new], "removed": [old]}))
    for path in tmp_path, tmp_path / "*.csv":
        assert get_cells(dh.read_csv(path)) == {(1, 2): 1}
    (tmp_path / "_committed_2").write_text(json.dumps({"added": [new], "removed": []}))
    with pytest.raises(dh.InputError, match=f"_committed_.*{old}"):
        dh.read_csv(tmp_path)


@pytest.fixture
def signed_url(tmp_path):
    """Serve `tmp_path` on loopback, and return a template of its URLs with credentials."""

    class QuietHandler(SimpleHTTPRequestHandler):
        def log_message(self, *args):
            pass

    handler = partial(QuietHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://ann:SECRET1@127.0.0.1:{server.server_port}/{{}}?Signature=a/b=SECRET2"
        server.shutdown()


def test_a_presigned_file_is_decompressed(tmp_path, signed_url):
    (tmp_path / "events.csv.gz").write_bytes(gzip.compress(b"user,item\n1,2\n"))
    assert get_cells(dh.read_csv(signed_url.format("events.csv.gz"))) == {(1, 2): 1}


@pytest.mark.parametrize("on_cluster", [False, True])
def test_errors_and_logs_have_no_credentials(tmp_path, signed_url, on_cluster, request, caplog):
    if on_cluster:
        request.getfixturevalue("client")
    caplog.set_level("INFO")
    for name in "log.csv", "log.gz", "log.zip":
        (tmp_path / name).write_text("user,item\n1,2,3\n")
        for read in dh.read_csv, dh.read_json, dh.read_parquet:
            for url in signed_url.format(name), signed_url.format(f"absent/{name}"):
                with pytest.raises(dh.InputError, match=name) as caught:
                    read(url)
                assert "SECRET" not in "".join(traceback.format_exception(caught.value))
    logs = str(request.getfixturevalue("client").get_worker_logs()) if on_cluster else ""
    assert ("Compute Failed" in logs) == on_cluster
    assert "SECRET" not in logs + caplog.text
