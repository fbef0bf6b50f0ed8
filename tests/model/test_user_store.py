"""Updates that accumulate user segments and item patches, against those of a compacted model."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import daskhoals as dh
from daskhoals.model import updates, user_store
from daskhoals.serving import warm_up

CASES = {
    "matrix": (dh.HOALS(rank=6, n_iter=3), {}),
    "contexts_and_times": (dh.HOALS(rank=6, n_iter=3), {"context": "action", "time": "time"}),
    "text_ids": (dh.HOALS(rank=6, n_iter=3, decomposition="cp"), {"context": "action"}),
    "ratings": (dh.HOALS(rank=6, n_iter=3), {"context": "action", "rating": "rating"}),
    "attributes": (dh.HOALS(rank=6, n_iter=3), {}),
    "popularity": (dh.MostPopular(), {"context": "action"}),
}


@pytest.fixture(autouse=True)
def treat_small_models_as_large(monkeypatch):
    monkeypatch.setattr(user_store, "MIN_SEGMENT_USER_COUNT", 1)
    monkeypatch.setattr(user_store, "SEGMENT_SIZE_RATIO", 2)
    monkeypatch.setattr(warm_up, "MAX_INDEXED_CELL_COUNT", 0)
    monkeypatch.setattr(user_store, "SCANS_PER_INDEX", 2)


def make_log(text_ids=False):
    """Return a log with even IDs, and six later batches whose odd IDs are new."""
    rng = np.random.default_rng(0)
    log = dh.shop_log(400, 120, 8).compute().reset_index(drop=True)
    log = log.assign(
        user=log["user"] * 2, item=log["item"] * 2, rating=rng.integers(1, 6, len(log))
    )
    later = log.sample(30, random_state=0).reset_index(drop=True)
    later["user"] = rng.choice([0, 2, 7, 40, 41, 300, 301, 555, 798, 9999], 30)
    later["item"] += rng.random(30) < 0.2
    later["time"] = log["time"].max() + pd.to_timedelta(np.arange(30), unit="h")
    if text_ids:
        log, later = (rows.astype({"user": str, "item": str}) for rows in (log, later))
    return log, [later[start : start + 5] for start in range(0, 30, 5)]


def assert_same_results(model, other, events):
    users, items = events["user"].unique().tolist(), events["item"].unique().tolist()
    context = {"action": "buy"} if "action" in model._model.dims else None
    requests = [
        lambda m: m.recommend([*users, 4, 123456], n=8, context=context),
        lambda m: m.recommend(users[0], n=500, exclude=None),
        lambda m: m.recommend(users, items=items, banned=events[:2], exclude=None),
        lambda m: m.recommend(users, diversity=0.3),
        lambda m: m.recommend_from(events),
        lambda m: m.recommend_from(events[:1]),
        lambda m: m.predict(events).to_frame(),
        lambda m: m.explain(users[0], items[-1]),
    ]
    if context:
        requests.append(lambda m: m.recommend(users, floor={"action": {"view": 0.01}}))
    for request in requests:
        pd.testing.assert_frame_equal(request(model), request(other), rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("case", CASES)
def test_results_do_not_depend_on_compactions(case):
    (estimator, options), (log, batches) = CASES[case], make_log(case == "text_ids")
    tensor = dh.from_dataframe(log, **options)
    if case == "attributes":
        catalog = dh.shop_catalog(120).assign(item=lambda table: table["item"] * 2)
        tensor = tensor.with_features(items=catalog[["item", "category", "brand"]])
    model = copy.copy(estimator).fit(tensor)
    rebuilt = copy.copy(model)
    for index, batch in enumerate(batches):
        model.update(batch)
        assert model.model_.user_store.changed_count
        rebuilt.model_ = rebuilt.update(batch).model_.compacted
        if index in (1, 5):
            compacted = pickle.loads(pickle.dumps(model))
            assert not compacted.model_.user_store.changed_count
            assert_same_results(model, compacted, batch)

    actual, expected = model.model_, dh.from_dataframe(pd.concat([log, *batches]), **options)
    for mode, labels in expected.labels.items():
        pd.testing.assert_index_equal(actual.labels[mode], labels)
    for array, expected_array in zip(actual.cells[1:7], expected.gather_cells()[1:7]):
        assert (array is None) == (expected_array is None)
        assert array is None or np.allclose(array, expected_array, rtol=1e-6 * (array.itemsize < 8))
    assert np.array_equal(actual.item_counts, expected.item_counts)
    pairs = pd.concat([log[:200], *batches])
    assert np.allclose(model.predict(pairs), rebuilt.predict(pairs), atol=5e-3)


@pytest.fixture
def model_and_batches():
    log, batches = make_log()
    return dh.HOALS(rank=6, n_iter=2).fit(dh.from_dataframe(log, context="action")), batches


def test_requests_after_an_update_do_not_copy_the_users(model_and_batches, tmp_path):
    model, batches = model_and_batches
    model.save(tmp_path / "model.zip")
    model = dh.load(tmp_path / "model.zip", mmap=True).warm_up()
    mapped = model.model_.decomposition
    model.update(batches[0]).warm_up().explain(0, 2)
    store = model.model_.user_store
    assert "_compacted" not in vars(store)
    assert store.first.users.rows is mapped.users
    assert model.model_.items.factor.base is mapped.items


PEAK_MEMORY_SCRIPT = """
import tracemalloc, numpy as np, pandas as pd, daskhoals as dh
for user_count in 40_000, 1000:
    users = np.arange(user_count)
    tensor = dh.from_dataframe(pd.DataFrame({"user": users, "item": users % 50}))
    model = dh.HOALS(rank=16, n_iter=1, regularization=1.0, alpha=1.0).fit(tensor)
    model.update(pd.DataFrame({"user": [-1], "item": [50]})).recommend(-1)
    tracemalloc.start()
    model.update(pd.DataFrame({"user": [-2, 3], "item": [51, 50]})).recommend(-2)
    print(tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
"""


def test_the_memory_of_an_update_does_not_grow_with_the_users():
    # tracemalloc traces the whole process, so the measurement needs one without other tests' state.
    output = subprocess.check_output([sys.executable, "-c", PEAK_MEMORY_SCRIPT])
    large_model_peak, small_model_peak = map(int, output.split())
    assert large_model_peak < small_model_peak + 40_000


def test_a_failed_update_leaves_earlier_updates_unchanged(model_and_batches):
    model, batches = model_and_batches
    before = model.update(batches[0]).recommend([0, 7, 41])
    with pytest.raises(dh.InputError):
        model.update(batches[1].drop(columns="item"), batch_id=1)
    copy.copy(model).update(batches[1])
    pd.testing.assert_frame_equal(model.recommend([0, 7, 41]), before)


@pytest.mark.parametrize("change", [{"user": 2**63}, {"item": 2**63}, {"action": "share"}])
def test_a_new_id_type_or_level_keeps_earlier_updates(model_and_batches, change):
    model, batches = model_and_batches
    cell_count = model.update(batches[0]).model_.combination_counts.sum()
    event = batches[0][:1].assign(**change)
    assert not model.update(event).recommend(event["user"])["cold"].any()
    assert not model.recommend(batches[0]["user"])["cold"].any()
    assert model.model_.combination_counts.sum() == cell_count + 1


def test_forget_erases_a_user_that_an_update_added(model_and_batches):
    model, batches = model_and_batches
    model.update(batches[0].assign(user=7)).forget(7)
    assert not model.model_.user_store.changed_count
    assert 7 not in model.model_.labels["user"]


def test_item_attributes_change_without_a_compaction(model_and_batches):
    _, batches = model_and_batches
    stock = pd.DataFrame({"item": np.arange(0, 240, 2), "in_stock": True})
    model = dh.MostPopular().fit(dh.from_dataframe(make_log()[0]).with_features(items=stock))
    model.update(batches[0], item_features=pd.DataFrame({"item": [3, 4], "in_stock": False}))
    assert model.model_.user_store.changed_count
    assert model.recommend(-1, where={"in_stock": False})["item"].tolist() == [4]


def test_an_item_with_many_cells_is_solved_after_proportionally_many_events():
    counts, items, ones = np.arange(1, 20_000), np.arange(19_999), np.ones(19_999)
    model = SimpleNamespace(item_counts=counts)
    due_counts = counts[updates._select_due_items(items, ones, counts - 1, model)]
    assert np.array_equal(due_counts[:128], counts[:128])
    assert (np.diff(due_counts) <= 1 + 0.01 * due_counts[:-1]).all()
    assert due_counts.sum() < 1.1 * updates.CELLS_PER_ITEM_SOLVE * len(counts)


def test_warm_up_indexes_a_large_history_only_on_request(model_and_batches):
    model, _ = model_and_batches
    assert "occurrence_indexes" not in model.warm_up().model_.cache
    assert model.warm_up(item_neighbors=True).model_.cache["occurrence_indexes"]


def test_popularity_does_not_depend_on_the_chunks(model_and_batches, monkeypatch):
    fitted = model_and_batches[0].model_
    expected = fitted.popularity
    monkeypatch.setattr(user_store, "CHUNK_USER_COUNT", 30)
    actual = replace(fitted, items=replace(fitted.items, popularity=None)).popularity
    assert all(map(np.array_equal, actual, expected))


def test_readers_see_every_earlier_update(model_and_batches):
    model, batches = model_and_batches
    added_users = [0]

    def add_users():
        for user in range(1, 30, 2):
            model.update(batches[0][:2].assign(user=user, item=[2, user]))
            added_users.append(user)

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(add_users)
        while not writer.done():
            assert not model.recommend(added_users.copy(), n=1)["cold"].any()
            wait([writer], timeout=0.005)
        writer.result()
