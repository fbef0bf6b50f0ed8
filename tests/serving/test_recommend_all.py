import gc
import os
import pickle
import re
import tracemalloc
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster, futures_of, wait
from distributed.protocol.pickle import dumps
from helpers.reference_scores import RandomRecommender, as_tensor, make_events

import daskhoals as dh
from daskhoals.serving import batch_inference

BUY = {"action": "buy"}


@pytest.fixture
def large_model(monkeypatch):
    """A small model that is treated as a large one: many blocks, which are sent one by one."""
    monkeypatch.setattr(batch_inference, "MAX_EMBEDDED_BYTES", 0)
    monkeypatch.setattr(batch_inference, "BLOCK_BYTES", 60_000)
    with dask.config.set(scheduler="sync"):
        return RandomRecommender(rank=64).fit(as_tensor(make_events(400, 70, 4000)))


def assert_lists_equal(lists, model):
    expected = model.recommend(range(400), context=BUY)
    pd.testing.assert_frame_equal(lists.reset_index(drop=True), expected, atol=1e-3)


def test_recommend_all_is_lazy(large_model):
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("computed")):
        lists = large_model.recommend_all(context=BUY)
    assert lists.npartitions > 4
    computed = lists.compute()
    assert computed.dtypes.to_dict() == lists.dtypes.to_dict()
    assert_lists_equal(computed, large_model)


def test_a_frame_made_before_the_client_runs_on_it(large_model, cluster, tmp_path):
    lists = large_model.recommend_all(context=BUY)
    with Client(cluster):
        assert_lists_equal(lists.persist().compute(), large_model)
        lists.to_parquet(tmp_path / "lists")
    assert len(pd.read_parquet(tmp_path / "lists")) == 4000


def test_a_large_model_is_not_embedded_in_the_graph(large_model, client):
    lists = large_model.recommend_all(context=BUY)
    assert len(dumps(dict(lists.dask))) < large_model.model_.decomposition.users.nbytes / 5
    assert_lists_equal(lists.compute(), large_model)


def test_a_pickled_frame_is_self_contained(large_model):
    pickled = pickle.dumps(large_model.recommend_all(context=BUY))
    assert_lists_equal(pickle.loads(pickled).compute(), large_model)


def test_every_documented_export_replaces_the_old_one():
    root = Path(__file__).parents[2]
    pages = [root / "README.md", *root.glob("docs/**/*.md"), *root.glob("examples/*.*")]
    pattern = r"recommend_all\(.*\)\.to_\w+\(.*"
    exports = [line for page in pages for line in re.findall(pattern, page.read_text())]
    assert exports
    assert [line for line in exports if "overwrite=True" not in line] == []


def test_an_export_with_fewer_partitions_drops_a_forgotten_user(large_model, tmp_path, monkeypatch):
    large_model.recommend_all().to_parquet(tmp_path / "lists", overwrite=True)
    monkeypatch.setattr(batch_inference, "BLOCK_BYTES", 2**24)
    large_model.forget([399]).recommend_all().to_parquet(tmp_path / "lists", overwrite=True)
    assert sorted(pd.read_parquet(tmp_path / "lists")["user"].unique()) == list(range(399))


def test_small_model_is_embedded_in_the_graph(client):
    model = RandomRecommender().fit(as_tensor(make_events(400, 70, 4000)))
    assert_lists_equal(model.recommend_all(context=BUY).compute(), model)


def test_a_killed_workers_blocks_are_computed_again(large_model):
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, silence_logs=50, **options) as cluster,
        Client(cluster) as client,
    ):
        lists = large_model.recommend_all(context=BUY).persist()
        gc.collect()
        wait(futures_of(lists)[0])
        (worker_address,) = next(iter(client.who_has(futures_of(lists)[:1]).values()))
        client.run(os._exit, 1, workers=[worker_address], on_error="ignore")
        assert_lists_equal(lists.compute(), large_model)


def test_neither_the_score_table_nor_a_copy_of_the_user_factor_is_built():
    users = np.arange(100_000)
    tensor = dh.from_dataframe(pd.DataFrame({"user": users, "item": users % 50_000}))
    model = dh.MostPopular().fit(tensor)
    high_rank_model = RandomRecommender(False, rank=128).fit(
        dh.from_dataframe(pd.DataFrame({"user": users, "item": 0}))
    )
    model.recommend(0)
    high_rank_model.recommend_all()  # Imports and compilation are slow to trace.
    tracemalloc.start()
    try:
        high_rank_model.recommend_all()
        assert (
            tracemalloc.get_traced_memory()[1]
            < high_rank_model.model_.decomposition.users.nbytes / 5
        )
        assert len(model.recommend_all().compute()) == 1_000_000
        assert tracemalloc.get_traced_memory()[1] < 300e6
    finally:
        tracemalloc.stop()
