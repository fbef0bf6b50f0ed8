"""The default model gains from an informative context, and loses little to a random one."""

import numpy as np
import pandas as pd
import pytest

import daskhoals as dh


def make_context_dependent_log(n_groups, n_clusters, n_contexts, seed=0):
    """In context c, group g selects items of cluster g + c, which can cancel out over contexts."""
    rng, size = np.random.default_rng(seed), 30
    users, contexts, items = rng.integers([300, n_contexts, size], size=(2000 * n_contexts, 3)).T
    clusters = (users % n_groups + contexts + (rng.random(len(users)) < 0.1)) % n_clusters
    return pd.DataFrame({"user": users, "item": clusters * size + items, "c": contexts})


@pytest.mark.parametrize("decomposition", ["tucker", "cp"])
@pytest.mark.parametrize("shape", [(1, 2, 2), (2, 2, 2), (3, 3, 3), (4, 4, 2)], ids=str)
def test_recommendations_depend_on_context(shape, decomposition):
    tensor = dh.from_dataframe(make_context_dependent_log(*shape), context="c")
    model = dh.HOALS(decomposition=decomposition).fit(tensor)
    for context in range(shape[2]):
        recommendations = model.recommend(range(300), 3, {"c": context}, exclude="all")
        assert (
            recommendations.item // 30 == (recommendations.user % shape[0] + context) % shape[1]
        ).mean() > 0.9


def test_context_dependent_ratings_are_learned():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers([200, 60, 2], size=(6000, 3)), columns=["user", "item", "c"])
    frame["stars"] = 2 + 2 * (frame.sum(axis=1) % 2) + rng.normal(0, 0.3, len(frame))
    train, test = dh.data.split_pairs(dh.from_dataframe(frame, context="c", rating="stars"))
    assert dh.evaluate(dh.HOALS().fit(train), test)["rmse"] < 0.6  # The mean gives 1.04.


def test_random_context_reduces_ndcg_by_under_three_percent():
    log = dh.shop_log(1500, 300).compute().drop_duplicates(["user", "item"])
    log["noise"] = np.random.default_rng(0).integers(7, size=len(log))
    train, test = dh.data.split_pairs(dh.from_dataframe(log, context="noise"))
    noisy, flat = (
        dh.evaluate(dh.HOALS().fit(training_tensor), test, context={}, exclude="all")["ndcg"]
        for training_tensor in (train, train.flatten())
    )
    assert noisy > 0.97 * flat


def test_parallel_hoals_finds_taobaos_held_out_purchases(shared_data):
    frame = pd.read_parquet(shared_data / "taobao.parquet")
    train = dh.from_dataframe(frame[frame.split == "train"], context="action")
    model = dh.HOALS(method="parallel", n_iter=4, rank=(200, 200, 2)).fit(train)
    assert dh.evaluate(model, frame[frame.split == "test"])["hit_rate"] >= 0.10


@pytest.mark.parametrize("name", ["incarmusic", "tripadvisor_v1"])
def test_sparse_ratings_are_not_overfitted(shared_data, name):
    frame = pd.read_parquet(shared_data / f"{name}.parquet")
    tensor = dh.from_dataframe(frame, context=list(frame.columns[2:-1]), rating="value")
    train, test = dh.data.split_pairs(tensor)
    errors = test.to_pandas().value - train.to_pandas().value.mean()
    assert dh.evaluate(dh.HOALS().fit(train), test)["rmse"] < 1.01 * np.sqrt((errors**2).mean())
    parallel = dh.HOALS(method="parallel", decomposition="cp").fit(train)
    assert dh.evaluate(parallel, test)["rmse"] < frame.value.max()
