"""File systems, codecs and redaction of URLs."""

import pickle
import traceback
import zipfile

import fsspec
import pytest
from helpers.servers import start_s3_server

import daskhoals as dh
from daskhoals import urls


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://ann:SECRET@host:8080/a.csv", "https://host:8080/a.csv"),
        ("https://SECRET@host/a.csv", "https://host/a.csv"),
        ("https://host/a.csv.gz?X-Amz-Signature=SECRET123&b=1", "https://host/a.csv.gz"),
        ("https://host:8080/a.csv?SECRET123", "https://host:8080/a.csv"),
        ("https://ann:SECRET@host/a?by=a@b.c&sig=SECRET123", "https://host/a"),
        ("http://ann:SECRET@[::1]:80/a#token=SECRET123", "http://[::1]:80/a"),
        ("ftp://ann:SECRET@SECRET/SECRET@host/a", "ftp://host/a"),
        ("ftp://ann:SECRET?x y'@host/a", "ftp://host/a"),
        ("ftp://ann:1234@host/a", "ftp://host/a"),
        ("az://box/a.csv?sv=1&sig=SECRET%2B123", "az://box/a.csv"),
        ("zip://*.csv::simplecache::sftp://a:SECRET@h/b", "zip://*.csv::simplecache::sftp://h/b"),
        ("abfs://container@account.dfs.core.windows.net/a", None),
        ("s3://bucket/day-??/hour=1/a@b:c.csv", None),
        ("hdfs://node:8020/ann@example/a.csv", None),
        ("/data/what?a=b.csv", None),
    ],
)
def test_redaction_removes_only_credentials(url, expected):
    expected = expected or url
    assert urls.redact_url(url) == expected
    assert urls.redact_text(f"No file {url}, sorry.", url) == f"No file {expected}, sorry."


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("https://host/events.csv.gz?signature=a.zip", "gzip"),
        ("https://host/events.csv?name=a.gz", None),
        ("/data/what?.csv.bz2", "bz2"),
        ("zip://events.csv::s3://bucket/logs.zip", None),
    ],
)
def test_codec_follows_the_extension_of_the_path(path, expected):
    assert urls.infer_codec(path) == expected


@pytest.mark.parametrize("error_type", [dh.InputError, FileNotFoundError])
def test_traceback_shows_no_credentials(error_type):
    url = "https://ann:p%40ssword@host/a?sig=0123456789"
    cause = ValueError("p@ssword, 0123456789, url='https://other/b?redirected=9876543210'")
    with pytest.raises(error_type, match="Cannot read") as caught, urls.redact_errors(url):
        raise error_type("Cannot read it.") from cause
    text = "".join(traceback.format_exception(caught.value))
    assert not any(secret in text for secret in ("ssword", "0123456789", "9876543210"))


def test_error_without_credentials_is_unchanged():
    error = KeyError("s3://bucket/a")
    with pytest.raises(KeyError) as caught, urls.redact_errors("s3://bucket/a"):
        raise error
    assert caught.value is error


@pytest.mark.parametrize("url", ["nothing://ann:SECRET@host/a", "ftp://ann:SECRET/x@127.0.0.1/a"])
def test_invalid_url_raises_input_error_without_its_password(url):
    with pytest.raises(dh.InputError, match="Cannot open") as caught:
        urls.open_file_system(url)
    assert "SECRET" not in "".join(traceback.format_exception(caught.value))


def test_listings_and_sizes_are_current_after_pickling_and_in_chains():
    with start_s3_server() as (bucket, options):
        writer = fsspec.filesystem("s3", skip_instance_cache=True, **options)
        for count in (1, 2):
            writer.pipe({f"{bucket}/{count}.csv": b"", f"{bucket}/1.csv": b"x" * count})
            with writer.open(f"{bucket}/a.zip", "wb") as file, zipfile.ZipFile(file, "w") as zipped:
                zipped.writestr("a.csv", "x" * 1000 * count)
            system, path = pickle.loads(pickle.dumps(urls.open_file_system(bucket, options)))
            assert len(system.ls(path)) == count + 1
            assert system.size(f"{path}/1.csv") == count
            system, path = urls.open_file_system(f"zip://a.csv::{bucket}/a.zip", {"s3": options})
            assert system.size(path) == 1000 * count
