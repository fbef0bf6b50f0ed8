import numpy as np
import pandas as pd
import pytest

import daskhoals as dh
from daskhoals.meta import Selector, candidates, measure, metadataset, metafeatures, selector
from daskhoals.meta.features import NAMES


def make_log(seed=0, n=500):
    rng = np.random.default_rng(seed)
    limits = {"user": 30, "item": 40, "a": 3, "b": 2, "c": 2, "stars": 5}
    return pd.DataFrame({name: rng.integers(limit, size=n) for name, limit in limits.items()})


@pytest.fixture(scope="module")
def tensors():
    return [dh.from_dataframe(make_log(n=n), context="a", rating="stars") for n in (100, 3000)]


def make_results(tensors, scores, task="ranking"):
    """Twelve families, each with a small and a large tensor, scored by ``scores(is_large)``."""
    features = [metafeatures(tensor).to_dict() for tensor in tensors]
    return pd.DataFrame(
        {"name": f"tensor {i}", "family": i // 2, "task": task}
        | dict(zip(["score.x", "score.y", "score.z"], scores(i % 2)))
        | features[i % 2]
        for i in range(24)
    )


@pytest.mark.parametrize("task", ["ranking", "rating"])
def test_shipped_results_cover_every_candidate(task):
    rows = dh.meta.shipped_results().query("task == @task")
    scores = rows.filter(like="score.").dropna(axis=1)
    assert list(scores) == [f"score.{name}" for name in candidates(task)]
    assert np.isfinite(rows[list(NAMES)]).all(axis=None)
    assert rows["family"].nunique() >= 10


def test_shipped_ranker_is_the_one_that_validation_selects(monkeypatch):
    shipped = Selector(dh.meta.shipped_results())
    for task in ("ranking", "rating"):
        tau = shipped.validate(task).mean()
        names = {type(ranker): name for name, ranker in selector.RANKERS.items()}
        assert tau[names[type(shipped.ranker(task))]] >= tau["average"] > 0
        assert names[type(shipped.ranker(task))] == selector.SHIPPED_RANKERS[task]
    monkeypatch.delattr(Selector, "validate")
    assert type(Selector().ranker("ranking")) is type(shipped.ranker("ranking"))


@pytest.mark.parametrize("ranker", ["average", "kNN"])
@pytest.mark.parametrize("context", [[], ["a"], ["a", "b", "c"]])
def test_rank_supports_any_mode_count_and_task(context, ranker):
    tensor, shipped = (
        dh.from_dataframe(make_log(), context=context, rating="stars"),
        Selector(None, ranker),
    )
    for task in ("ranking", "rating"):
        omitted = set() if context else selector.CONTEXT_ONLY_CANDIDATES
        assert sorted(shipped.rank(tensor, task)) == sorted(set(candidates(task)) - omitted)


def test_auto_uses_features_if_significantly_better(tensors):
    learned = Selector(make_results(tensors, lambda is_large: [1, 2, 3] if is_large else [3, 2, 1]))
    assert [learned.rank(tensor, "ranking") for tensor in tensors] == [list("xyz"), list("zyx")]


def test_auto_uses_average_without_metafeatures_on_noise(tensors, monkeypatch):
    rng = np.random.default_rng(0)
    noisy = Selector(make_results(tensors, lambda _: rng.normal([0, 2, 1]), "rating"))
    monkeypatch.delattr(selector, "compute_sampled_metafeatures")
    assert noisy.rank(tensors[0]) == list("xzy")  # The lowest error comes first.


@pytest.mark.parametrize("npartitions", [1, 7])
def test_metafeatures_of_large_tensor_use_user_sample(monkeypatch, npartitions):
    frame = make_log().query("user != 0")
    tensor = dh.from_dataframe(frame, context="a", npartitions=npartitions)
    monkeypatch.setattr(metadataset, "MAX_METAFEATURE_CELLS", 200)
    sample = dh.from_dataframe(frame.query("user % 3 == 1"), context="a")
    pd.testing.assert_series_equal(
        metadataset.compute_sampled_metafeatures(tensor), metafeatures(sample), atol=1e-9
    )


def test_measure_scores_holdout_and_ranks_failed_fit_last(tensors):
    estimators = {"invalid": dh.CPD(rank=0), "popular": dh.MostPopular()}
    with pytest.warns(UserWarning, match="invalid gets the worst score"):
        row = measure(tensors[1], "mine", estimators=estimators)

    train, test = dh.data.split_pairs(tensors[1])
    assert row["score.popular"][0] == dh.evaluate(dh.MostPopular().fit(train), test)["rmse"]
    assert Selector(row).rank(tensors[0]) == ["popular", "invalid"]


@pytest.mark.parametrize("task", ["ranking", "rating"])
def test_measured_row_extends_shipped_results(tensors, task):
    row = measure(tensors[0], "mine", task=task)
    nearest = Selector(pd.concat([dh.meta.shipped_results(), row]), dh.meta.KNeighborsRanker(1))

    scores = row[[f"score.{name}" for name in nearest.rank(tensors[0], task)]].iloc[0].round(6)

    assert np.isfinite(scores).all()
    assert scores.is_monotonic_increasing if task == "rating" else scores.is_monotonic_decreasing


def test_invalid_input_raises_input_error(tensors):
    complete = make_results(tensors, lambda _: [1, 2, 3])
    incomplete = complete.assign(**{"score.x": complete["score.x"].mask(complete.index == 5)})
    cases = {
        "'tensor 5' lack 'score.x'": lambda: Selector(incomplete).rank(tensors[0], "ranking"),
        "task='rating'": lambda: Selector(complete).rank(tensors[0]),
        "dh.meta.measure": lambda: Selector(complete.drop(columns="tensor.norm")),
        "'naive Bayes'": lambda: Selector(ranker="forest"),
        "needs ratings": lambda: Selector().rank(dh.from_dataframe(make_log()), "rating"),
        "from_dataframe": lambda: Selector().rank(make_log()),
        "too few": lambda: measure(dh.from_dataframe(make_log(n=1)), "one row"),
    }
    for message, call in cases.items():
        with pytest.raises(dh.InputError, match=message):
            call()
