"""The nightly job, with its events and its output on an S3 server."""

import runpy
from pathlib import Path

import fsspec
import pandas as pd
import pytest
from helpers.servers import start_s3_server

import daskhoals as dh

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "nightly_job.py"))


def write_events(url, reverse_items_before=None):
    """Write a generated log whose half year is divided into six daily partitions."""
    events = dh.shop_log(300, 80, 40).compute()
    day_index = events["time"].rank(method="first").sub(1).mul(6 / len(events)).astype(int)
    events["time"] = pd.Timestamp("2024-06-01") + pd.to_timedelta(day_index, "D")
    if reverse_items_before:
        events["item"] = events["item"].mask(
            events["time"] < reverse_items_before, lambda x: 79 - x
        )
    for time, rows in events.groupby("time"):
        with fsspec.open(f"{url}/date={time.date()}/events.parquet", "wb") as file:
            rows.to_parquet(file, index=False)


@pytest.fixture
def bucket_url(monkeypatch):
    with start_s3_server() as (url, options):
        monkeypatch.setitem(fsspec.config.conf, "s3", options)
        yield url


def test_job_publishes_only_a_model_that_is_no_worse(bucket_url, tmp_path):
    events_url, output_url = f"{bucket_url}/events", f"{bucket_url}/serving"

    def run_job(day, *options):
        arguments = [events_url, output_url, "--day", day, *map(str, options)]
        return SCRIPT["run_job"](SCRIPT["parse_arguments"](arguments))

    def read_model_bytes():
        return fsspec.filesystem("s3").cat_file(f"{output_url}/model.zip")

    write_events(events_url)
    assert run_job("2024-06-04")
    first_model = read_model_bytes()
    assert run_job("2024-06-04")
    assert read_model_bytes() == first_model

    (tmp_path / "erased.txt").write_text("17\n")
    assert run_job("2024-06-05", "--erased-users", tmp_path / "erased.txt")
    model = dh.load(f"{output_url}/model.zip")
    # Given a URL, pandas would use Arrow's S3 client, which ignores the test server's endpoint.
    lists_path = f"{output_url}/lists".removeprefix("s3://")
    lists = pd.read_parquet(lists_path, filesystem=fsspec.filesystem("s3"))
    assert model.recommend([17])["cold"].all()
    assert 17 not in set(lists["user"])
    expected = model.recommend(lists["user"].unique(), context={"action": "buy"})
    assert lists["item"].tolist() == expected["item"].tolist()

    # A faulty export has reversed the item IDs of the training days.
    second_model = read_model_bytes()
    write_events(events_url, reverse_items_before="2024-06-06")
    assert not run_job("2024-06-06")
    assert read_model_bytes() == second_model
