"""Confidence intervals, cross-validation and comparison tables."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import daskhoals as dh

BUY = {"action": "buy"}


@pytest.fixture(scope="module")
def tensor():
    return dh.from_dataframe(dh.shop_log(150, 80, 25), context="action")


@pytest.fixture(scope="module")
def split(tensor):
    return dh.data.split_pairs(tensor)


def test_intervals_match_student_t_with_one_query_per_user(split):
    result, baseline = (
        dh.evaluate(estimator.fit(split[0]), split[1], context={})
        for estimator in (dh.HOSVD(4), dh.MostPopular())
    )
    model_ndcg, baseline_ndcg = result.per_user.ndcg, baseline.per_user.ndcg

    unpaired, paired = (
        result.intervals(0.9).loc["ndcg"],
        result.intervals(0.9, baseline).loc["ndcg"],
    )

    assert list(unpaired) == pytest.approx(
        [model_ndcg.mean(), *stats.ttest_1samp(model_ndcg, 0).confidence_interval(0.9)]
    )
    assert np.isnan(result.intervals().low["coverage"])
    assert list(paired[1:]) == pytest.approx(
        stats.ttest_rel(model_ndcg, baseline_ndcg).confidence_interval(0.9)
    )


def test_rmse_interval_matches_bootstrap_over_users():
    rng = np.random.default_rng(0)
    users = np.repeat(np.arange(400), rng.integers(1, 30, 400))
    frame = pd.DataFrame({"user": users, "item": rng.integers(300, size=len(users))})
    frame["stars"] = rng.normal(size=400)[users] + rng.normal(3, 0.3, len(users))
    train, test = dh.data.split_pairs(dh.from_dataframe(frame, rating="stars"), 0.5)
    model, holdout = dh.MostPopular().fit(train), test.to_pandas()
    sums = (
        ((model.predict(holdout) - holdout.stars) ** 2).groupby(holdout.user).agg(["sum", "size"])
    )
    draws = sums.to_numpy()[rng.integers(len(sums), size=(2000, len(sums)))].sum(axis=1)

    _, low, high = dh.evaluate(model, test).intervals().loc["rmse"]

    expected = np.quantile(np.sqrt(draws[:, 0] / draws[:, 1]), [0.025, 0.975])
    assert [low, high] == pytest.approx(expected, abs=0.01)


def test_cross_validation_pools_its_folds(tensor):
    estimator = dh.HOSVD(4)

    result = dh.cross_validate(estimator, tensor, cv=3, metrics=["ndcg", "coverage"], context=BUY)

    folds = [
        dh.evaluate(dh.HOSVD(4).fit(train), test, context=BUY)
        for train, test in dh.data.k_folds(tensor, 3)
    ]
    per_user = pd.concat([fold.per_user.ndcg for fold in folds])
    assert result.folds.ndcg.tolist() == pytest.approx([fold["ndcg"] for fold in folds])
    assert result["ndcg"] == pytest.approx(per_user.mean())
    assert result["coverage"] == pytest.approx(result.folds.coverage.mean())
    assert result.counts["rows"] == tensor.select(BUY).nnz
    assert result.counts["users"] == per_user.index.nunique()
    assert not hasattr(estimator, "model_")


def test_repeating_a_split_does_not_narrow_the_interval(split):
    once, thrice = (dh.cross_validate(dh.MostPopular(), data) for data in (split, [split] * 3))
    pd.testing.assert_frame_equal(once.intervals(), thrice.intervals())
    pd.testing.assert_frame_equal(once.by("action"), thrice.by("action"))


def test_paper_protocol_uses_user_folds(tensor):
    result = dh.cross_validate(dh.MostPopular(), tensor, protocol="paper")
    expected = dh.cross_validate(dh.MostPopular(), dh.data.user_folds(tensor), protocol="paper")
    assert dict(result) == dict(expected)
    assert result.folds.users.sum() == result.counts["users"]


def test_compare_adds_popularity_on_the_same_folds(tensor):
    folds = dh.data.k_folds(tensor, 2)  # An iterator: all estimators must share its one pass.
    table = dh.compare([dh.HOSVD(4), dh.HOSVD(4)], folds, metrics=["recall", "coverage"])
    differences = dh.compare(
        {"svd": dh.HOSVD(4)}, tensor, 2, relative_to="popularity", metrics="recall"
    )

    assert list(table.index) == [
        "HOSVD(rank=4)",
        "HOSVD(rank=4) #2",
        "popularity",
        "item kNN",
        "user history",
    ]
    assert list(table) == ["recall", "recall_low", "recall_high", "coverage", "fit_seconds"]
    assert ((table.recall_low < table.recall) & (table.recall < table.recall_high)).all()
    assert table.recall.iloc[2] == dh.cross_validate(dh.MostPopular(), tensor, 2)["recall"]
    assert differences.recall.tolist() == pytest.approx(
        (table.recall.iloc[[0, 2, 3, 4]] - table.recall.iloc[2]).tolist()
    )


def test_compare_on_cluster_matches_local_result(tensor, request):
    expected = dh.compare([dh.MostPopular()], tensor, 2).drop(columns="fit_seconds")
    request.getfixturevalue("client")
    table = dh.compare([dh.MostPopular()], tensor, 2).drop(columns="fit_seconds")
    pd.testing.assert_frame_equal(table, expected)


def test_repr_shows_intervals_and_counts(split):
    result = dh.evaluate(dh.MostPopular().fit(split[0]), split[1], sample=1)
    for text in repr(result), result._repr_html_():
        assert f"{result['ndcg']:.4f}" in text and "users: 1" in text
    assert result.intervals().low.isna().all()  # The variance of one user is undefined.
    with pytest.raises(dh.InputError, match="split by"):
        result.by("weekday")


class FailingEstimator(dh.MostPopular):
    def fit(self, tensor):
        raise AssertionError("The fit began before the arguments were checked.")


@pytest.mark.parametrize(
    "options",
    [
        {"cv": 1},
        {"baselines": ["random"]},
        {"confidence": 95},
        {"relative_to": "nobody"},
        {"metrics": "f1"},
        {"context": {"action": "gift"}},
        {"exclude": "seen"},
        {"data": pd.DataFrame({"user": [1], "item": [1]})},
        {"data": iter([])},
        {"estimators": [FailingEstimator(), dh.HOSVD]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_invalid_arguments_raise_before_fitting(tensor, options):
    with pytest.raises(dh.InputError):
        dh.compare(**{"estimators": [FailingEstimator()], "data": tensor} | options)
