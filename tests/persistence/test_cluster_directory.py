"""A model directory on an S3 server, written by workers that share no file with the client."""

import os
import threading
from contextlib import suppress

import fsspec
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from helpers.servers import start_s3_server

import daskhoals as dh
from daskhoals.als import state_serialization
from daskhoals.model.shard_file import ShardFile
from daskhoals.persistence import model_directory, zarr_store

LOG = dh.shop_log(300, 60, 12).compute().reset_index(drop=True)
TRAIN, TEST = LOG.drop(LOG.index[::10]), LOG[::10].drop(columns="time")
USERS = sorted(set(TRAIN["user"]))


def create_estimator():
    return dh.HOALS(rank=4, n_iter=7, tol=0)  # It takes one snapshot.


def read_log(**options):
    return dh.from_dataframe(TRAIN, context="action", npartitions=2, **options)


def assert_same_lists(actual, expected):
    pd.testing.assert_frame_equal(actual.reset_index(drop=True), expected, atol=1e-3)


@pytest.fixture(scope="module")
def server():
    with start_s3_server() as (bucket, options):
        yield bucket, options


@pytest.fixture
def store(server, request):
    """The URL of an empty directory, its options, and its file system."""
    bucket, options = server
    system = fsspec.filesystem("s3", use_listings_cache=False, **options)
    return f"{bucket}/{request.node.name}", options, system


@pytest.fixture(scope="module")
def isolated_cluster(tmp_path_factory):
    """Each worker has its own working directory and its own temporary directory."""
    root = tmp_path_factory.mktemp("hosts")
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}

    def enter_directory():
        import tempfile

        tempfile.tempdir = tempfile.mkdtemp(dir=root)
        os.chdir(tempfile.tempdir)

    with LocalCluster(n_workers=2, silence_logs=50, **options) as cluster:
        with Client(cluster) as client:
            client.register_worker_callbacks(enter_directory)
        yield cluster


def test_no_user_passes_through_the_client(isolated_cluster, store, monkeypatch):
    url, options, system = store
    expected = create_estimator().fit(read_log(time="time"))
    lists, audiences = expected.recommend(USERS, n=3), expected.likeliest_users([1, 2], n=5)
    metrics = dh.evaluate(expected, TEST).per_user
    copy_rows = state_serialization._copy_rows

    def copy_item_rows(block, out):
        assert len(out) <= 60
        copy_rows(block, out)

    with Client(isolated_cluster), monkeypatch.context() as patch:
        patch.setattr(state_serialization, "_copy_rows", copy_item_rows)
        patch.setattr(state_serialization, "write_state", None)
        patch.setattr(model_directory, "describe_shard", None)
        patch.setattr(ShardFile, "_read_columns", None)
        create_estimator().fit(read_log(time="time"), output_directory=url, storage_options=options)
        model = dh.load(url, storage_options=options)
        assert_same_lists(model.recommend_all(n=3).compute(), lists)
        assert_same_lists(model.likeliest_users([1, 2], n=5), audiences)
        pd.testing.assert_frame_equal(dh.evaluate(model, TEST).per_user, metrics)
    assert len(system.ls(url)) == 3
    assert_same_lists(model.recommend(USERS, n=3), lists)  # The model outlives its cluster.

    with Client(isolated_cluster):
        model.update(TEST[:3]).forget(299)
    lists = expected.update(TEST[:3]).forget(299).recommend(USERS, n=3)
    assert_same_lists(dh.load(url, storage_options=options).recommend(USERS, n=3), lists)


def test_auto_recommender_searches_on_a_sample(isolated_cluster, store, monkeypatch):
    url, options, _ = store
    monkeypatch.setattr("daskhoals.data.small_tensors.MIN_DISTRIBUTED_NNZ", 1500)
    monkeypatch.setattr("daskhoals.automl.networks.MAX_CLIENT_CELL_COUNT", 100)
    gather_cells = dh.Tensor.gather_cells

    def gather_sample(tensor):
        assert tensor.nnz < 1000
        return gather_cells(tensor)

    monkeypatch.setattr(dh.Tensor, "gather_cells", gather_sample)
    monkeypatch.setattr(model_directory, "describe_shard", None)
    model = dh.AutoRecommender(max_trials=0, time_budget=1000)
    with Client(isolated_cluster):
        model.fit(read_log(), output_directory=url, storage_options=options)
    loaded = dh.load(url, storage_options=options)
    assert model.fallback_ is None and loaded.summary()["user_count"] == len(USERS)
    assert not loaded.recommend(USERS)["cold"].any()


def test_a_directory_that_the_workers_lack_is_refused(isolated_cluster):
    with Client(isolated_cluster), pytest.raises(dh.InputError, match="not shared with every"):
        create_estimator().fit(read_log(), output_directory="memory://model")


def test_a_client_killed_before_the_manifest_loses_nothing(isolated_cluster, store, monkeypatch):
    url, options, system = store
    previous = dh.MostPopular().fit(read_log(), output_directory=url, storage_options=options)
    files, lists = set(system.ls(url)), previous.recommend(USERS)
    is_stopped, is_released = threading.Event(), threading.Event()

    def stop_client(*_):  # The thread runs no handler while the test looks, as after SIGKILL.
        is_stopped.set()
        is_released.wait()
        raise SystemExit

    def run_fit():
        with pytest.raises(SystemExit):
            create_estimator().fit(read_log(), output_directory=url, storage_options=options)

    thread = threading.Thread(target=run_fit)
    try:
        with Client(isolated_cluster), monkeypatch.context() as patch:
            patch.setattr(zarr_store, "write_tree", stop_client)
            thread.start()
            assert is_stopped.wait(120)
        abandoned = set(system.ls(url)) - files
        assert {path.rpartition("/")[2][:5] for path in abandoned} == {"users", "scrat"}
        assert_same_lists(dh.load(url, storage_options=options).recommend(USERS), lists)
        dh.MostPopular().fit(read_log(), output_directory=url, storage_options=options)
        assert not abandoned & set(system.ls(url))
    finally:
        is_released.set()
        thread.join()


@pytest.mark.parametrize("damage", ["byte", "truncation", "deletion", "swap"])
def test_a_damaged_shard_is_never_misread(store, damage):
    url, options, system = store
    model = dh.HOSVD(2).fit(read_log(), output_directory=url, storage_options=options)
    expected, (first, second) = model.recommend(299), model.model_.user_store.first.shards
    path, offset = f"{url}/{first.name}", first.columns["rows"].offset
    content = bytearray(system.cat_file(path))
    content[offset] ^= 1
    replacements = {"truncation": content[:offset], "swap": system.cat_file(f"{url}/{second.name}")}
    if damage == "deletion":
        system.rm_file(path)
    else:
        system.pipe_file(path, bytes(replacements.get(damage, content)))
    manifest = system.cat_file(f"{url}/manifest.zip")
    for call in (
        lambda: model.recommend(0),
        lambda: model.recommend_all().compute(),
        lambda: model.forget(299),
    ):
        with pytest.raises(dh.InputError, match=first.name):
            call()
    assert system.cat_file(f"{url}/manifest.zip") == manifest
    assert_same_lists(model.recommend(299), expected)


def test_a_worker_killed_while_writing_is_replaced(isolated_cluster, store, tmp_path):
    url, options, system = store
    expected = create_estimator().fit(read_log()).recommend(USERS, n=3)

    def exit_after_first_upload():
        from daskhoals.persistence import model_directory

        describe_shard = model_directory.describe_shard

        def exit_once(*arguments):
            with suppress(FileExistsError):
                (tmp_path / "killed").touch(exist_ok=False)
                os._exit(1)
            return describe_shard(*arguments)

        model_directory.describe_shard = exit_once

    with Client(isolated_cluster) as client:
        client.run(exit_after_first_upload)
        create_estimator().fit(read_log(), output_directory=url, storage_options=options)
    assert (tmp_path / "killed").exists()
    assert_same_lists(dh.load(url, storage_options=options).recommend(USERS, n=3), expected)
    assert len(system.ls(url)) == 3  # The file of the killed task has been deleted.
