"""A model in a directory gives the results of the same model in memory, without loading it."""

import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
import zarr

import daskhoals as dh
from daskhoals.model import shard_file
from daskhoals.model.user_store import UserStore
from daskhoals.persistence import model_directory
from daskhoals.serving import audience, batch_inference
from daskhoals.storage import LocalFile

BUY = {"action": "buy"}
LOG = dh.shop_log(400, 60, 12).compute().reset_index(drop=True)
LOG["user"] *= 2  # New users can then sort between the fitted ones.
LOG["item"] *= 2
IS_LATE = LOG["time"] > LOG["time"].quantile(0.9)
TRAIN, TEST = LOG[~IS_LATE], LOG[IS_LATE]
load_users = UserStore._loaded.func


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    """Use several pages, shards and batches, and fail a call that reads all users at once."""
    monkeypatch.setattr(shard_file, "PAGE_USER_COUNT", 8)
    monkeypatch.setattr(model_directory, "PAGE_USER_COUNT", 8)
    monkeypatch.setattr(shard_file, "MAX_GAP_PAGE_COUNT", 2)
    monkeypatch.setattr(model_directory, "MAX_SHARD_BYTES", 20_000)
    monkeypatch.setattr(batch_inference, "BLOCK_BYTES", 50_000)
    monkeypatch.setattr(audience, "BATCH_USER_COUNT", 150)
    monkeypatch.setattr("daskhoals.evaluation.full_ranking.MAX_TASK_QUERIES", 150)

    def load_batch(store):
        assert store.user_count < 300, "All users were read into one process."
        return load_users(store)

    monkeypatch.setattr(UserStore, "_loaded", property(load_batch))


def read_log(log=TRAIN, **options):
    return dh.from_dataframe(log, **{"context": "action", "npartitions": 3} | options)


def fit_both(estimator, tensor, directory):
    sharded = type(estimator)(**estimator.get_params()).fit(tensor, output_directory=directory)
    return estimator.fit(tensor), sharded


def assert_same_lists(actual, expected, **options):
    lists = (
        model.recommend_all(n=3, **options).compute().reset_index(drop=True)
        for model in (actual, expected)
    )
    pd.testing.assert_frame_equal(*lists, atol=1e-4)
    users = [798, 1, 0, 400, 402, 0]
    lists = (model.recommend(users, n=3, **options) for model in (actual, expected))
    pd.testing.assert_frame_equal(*lists, atol=1e-4)


def list_shards(directory):
    return {path.name for path in directory.glob("users-*")}


@pytest.fixture(scope="module")
def timed_tensor():
    return read_log(time="time")


@pytest.mark.parametrize(
    "estimator",
    [
        dh.HOALS(4, n_iter=2, method="parallel"),
        dh.HOALS(4, n_iter=2, method="parallel", decomposition="cp"),
        dh.HOALS(4, n_iter=2, keep_history=False),
        dh.SliceALS(2, n_iter=2),
        dh.SliceSVD(2),
        dh.HOSVD(3),
        dh.CPD(2, n_iter=2),
        dh.ItemKNN(),
        dh.UserHistory(),
        dh.MostPopular(),
    ],
    ids=repr,
)
def test_every_estimator_gives_the_lists_of_its_fit_in_memory(estimator, timed_tensor, tmp_path):
    expected, _ = fit_both(estimator, timed_tensor, tmp_path / "new" / "model")
    exclude = "context" if estimator.keep_history else None
    assert_same_lists(dh.load(tmp_path / "new" / "model"), expected, context=BUY, exclude=exclude)
    assert not list(tmp_path.rglob("*scratch*"))


def test_batch_calls_and_requests_match(timed_tensor, tmp_path):
    expected, model = fit_both(dh.HOALS(4, n_iter=2), timed_tensor, tmp_path)
    assert len(list_shards(tmp_path)) > 3
    assert_same_lists(model, expected, banned=TEST[["user", "item"]])
    items = list(range(0, 16, 2))
    for call in (
        lambda m: dh.evaluate(m, TEST, metrics=["ndcg", "auc", "rmse"]).per_user,
        lambda m: m.likeliest_users(items, n=7, context=BUY),
        lambda m: m.likeliest_users(items, n=7, favor_active=False, among=range(300, 500)),
        lambda m: m.likeliest_users(items, n=5, max_per_user=1),
        lambda m: m.likeliest_users(items, n=90, max_per_user=1),
        lambda m: m.explain(4, 6),
        lambda m: m.query_vectors([6, 2]),
        lambda m: m.recommend_from(TEST[:20]),
    ):
        pd.testing.assert_frame_equal(call(model), call(expected), atol=1e-3)
    assert_same_lists(pickle.loads(pickle.dumps(model)), expected)
    assert model._repr_html_() == expected._repr_html_()


@pytest.mark.parametrize("has_ratings", [False, True])
def test_attributes_and_string_ids(tmp_path, has_ratings):
    log = TRAIN.assign(user="u" + TRAIN["user"].astype(str), stars=1.0 + TRAIN["item"] % 5)
    users = pd.DataFrame({"user": [f"u{i}" for i in range(0, 600, 3)], "group": ["a", "b"] * 100})
    items = pd.DataFrame({"item": range(0, 120, 3), "kind": list("abcd") * 10})
    tensor = read_log(log, **{"rating": "stars"} if has_ratings else {})
    estimator = dh.HOALS(4, n_iter=2, regularization=1.0)
    models = fit_both(estimator, tensor.with_features(items, users), tmp_path)
    assert_same_lists(dh.load(tmp_path), models[0])
    for model in models:
        model.update(user_features=pd.DataFrame({"user": ["a", "u7"], "group": "a"})).forget("u6")
    assert_same_lists(dh.load(tmp_path), models[0])


@pytest.mark.parametrize("half_life", [None, "30D"])
def test_changes_match_and_write_only_what_they_touch(timed_tensor, tmp_path, half_life):
    expected, model = fit_both(dh.HOALS(4, n_iter=2, half_life=half_life), timed_tensor, tmp_path)
    fitted_shards = list_shards(tmp_path)
    events = TEST[:4].assign(user=[1, 1, 2, 2], item=[3, 4, 3, 8], action=["add", "buy"] * 2)
    for estimator in expected, model:
        estimator.update(events).update(events.assign(user=5, action="view"))
    model.save(tmp_path)
    assert list_shards(tmp_path) == fitted_shards
    model = dh.load(tmp_path)
    assert_same_lists(model, expected, context={"action": "add"})

    for estimator in expected, model:
        estimator.forget([1, 2])  # They alone have the action "add".
    assert len(list_shards(tmp_path) ^ fitted_shards) == 2
    model = dh.load(tmp_path)
    assert_same_lists(model, expected, context=BUY)

    for estimator in expected, model:
        estimator.update(TEST[:40].assign(action="ask")).update(TEST[40:])
    model.save(tmp_path)
    assert dh.load(tmp_path).model_.user_store.changed_count == 0
    assert_same_lists(dh.load(tmp_path), expected, context=BUY)


def test_an_erasure_leaves_no_file_with_the_users_row(tmp_path):
    dh.HOALS(4, n_iter=2).fit(read_log(), output_directory=tmp_path)
    model = dh.HOALS(4, n_iter=2).fit(read_log(), output_directory=tmp_path)
    row = model.model_.get_users([10])[0].rows.tobytes()
    (tmp_path / "notes.txt").write_text("This file is not the model's.")
    assert sum(row in path.read_bytes() for path in tmp_path.iterdir()) == 2
    model.forget(10)
    assert not any(row in path.read_bytes() for path in tmp_path.iterdir())
    assert (tmp_path / "notes.txt").exists()
    model.forget(TRAIN["user"]).update(TEST[:5]).forget(TEST["user"][:1])
    assert dh.load(tmp_path).summary()["user_count"] == TEST["user"][:5].nunique() - 1


def test_a_request_reads_one_page(tmp_path, monkeypatch):
    model = dh.HOALS(4, n_iter=2).fit(read_log(), output_directory=tmp_path)
    read_ranges, sizes = LocalFile.read_ranges, []

    def count_bytes(file, ranges):
        sizes.extend(stop - start for start, stop in ranges)
        return read_ranges(file, ranges)

    monkeypatch.setattr(LocalFile, "read_ranges", count_bytes)
    dh.load(tmp_path).recommend([0, -1])
    assert sum(sizes) == 8 * (4 * 4 + 8) + 12 * model.model_.user_counts[:8].sum()


def test_conversion_between_files_and_directories(tmp_path, monkeypatch):
    expected = dh.HOALS(4, n_iter=2).fit(read_log())
    expected.save(f"{tmp_path}/first/")
    dh.load(tmp_path / "first", mmap=True).save(f"{tmp_path}/second/")
    shutil.rmtree(tmp_path / "first")
    (tmp_path / "second").rename(tmp_path / "moved")
    model = dh.load(tmp_path / "moved")
    assert_same_lists(model, expected)
    name = model.model_.user_store.first.shards[0].name
    with zarr.storage.ZipStore(tmp_path / "moved" / name, mode="r") as store:
        rows = zarr.open_group(store, mode="r")["rows"][:]
    np.testing.assert_array_equal(rows, expected.factors_["user"][: len(rows)])

    monkeypatch.setattr(UserStore, "_loaded", property(load_users))
    model.warm_up().save(tmp_path / "model.zip")
    pd.testing.assert_frame_equal(model.related_items([4]), expected.related_items([4]))
    with pytest.raises(dh.InputError, match="Pass its directory"):
        dh.load(tmp_path / "moved" / "manifest.zip")
    shutil.rmtree(tmp_path / "moved")
    assert_same_lists(dh.load(tmp_path / "model.zip"), expected)


def test_a_reader_survives_one_refit_and_a_stale_writer_is_refused(tmp_path):
    first = dh.MostPopular().fit(read_log(), output_directory=tmp_path)
    expected = first.recommend(0)
    dh.ItemKNN().fit(read_log(), output_directory=tmp_path)
    pd.testing.assert_frame_equal(first.recommend(0), expected)
    shards = list_shards(tmp_path)
    with pytest.raises(dh.InputError, match="has changed since"):
        first.forget(0)
    assert list_shards(tmp_path) == shards
    pd.testing.assert_frame_equal(first.recommend(0), expected)
    assert isinstance(dh.load(tmp_path), dh.ItemKNN)
    dh.UserHistory().fit(read_log(), output_directory=tmp_path)
    with pytest.raises(dh.InputError, match="load the directory again"):
        first.recommend(0)


def test_a_request_survives_an_erasure_that_deletes_its_shard(tmp_path, monkeypatch):
    model = dh.MostPopular().fit(read_log(), output_directory=tmp_path)
    read_ranges = LocalFile.read_ranges

    def erase_before_reading(file, ranges):
        monkeypatch.setattr(LocalFile, "read_ranges", read_ranges)
        model.forget(2)
        return read_ranges(file, ranges)

    monkeypatch.setattr(LocalFile, "read_ranges", erase_before_reading)
    assert model.recommend([0, 2], n=1)["cold"].tolist() == [False, True]


def test_invalid_directories(tmp_path):
    (tmp_path / "file").touch()
    for directory, message in (
        (3, "Pass a path"),
        ("", "Pass a"),
        (tmp_path / "file", "Cannot create"),
    ):
        with pytest.raises(dh.InputError, match=message):
            dh.MostPopular().fit(read_log(), output_directory=directory)
    with pytest.raises(dh.InputError, match="There is no file"):
        dh.load(tmp_path)
