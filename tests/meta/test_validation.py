import numpy as np
import pandas as pd
import pytest
from scipy.stats import friedmanchisquare

import daskhoals as dh
from daskhoals.meta.validation import (
    assign_group_folds,
    compare_rankers,
    compute_feature_importance,
    cross_validate_rankers,
)


def test_a_group_is_never_split_and_folds_are_even():
    groups = np.repeat([f"g{i}" for i in range(23)], 9)
    folds = pd.Series(assign_group_folds(groups))
    assert (folds.groupby(groups).nunique() == 1).all()
    assert sorted(folds.value_counts() // 9) == [2] * 7 + [3] * 3


def test_single_family_raises_input_error():
    with pytest.raises(dh.InputError, match="another family"):
        assign_group_folds(["a", "a"])


def test_the_papers_folds_leak_and_grouped_ones_do_not():
    rng = np.random.default_rng(0)
    sources = np.repeat(np.arange(30), 9)
    features = rng.normal(size=(30, 8))[sources] + rng.normal(0, 0.05, (270, 8))
    scores = rng.random((30, 6))[sources]  # Unrelated to the features.
    knn = {"kNN": dh.meta.KNeighborsRanker()}

    assert (
        cross_validate_rankers(features, scores, assign_group_folds(np.arange(270)), knn)
        .tau["kNN"]
        .mean()
        > 0.9
    )
    assert (
        abs(
            cross_validate_rankers(features, scores, assign_group_folds(sources), knn)
            .tau["kNN"]
            .mean()
        )
        < 0.2
    )


def test_tau_and_impact_match_manual_calculation():
    scores = [[0.9, 0.5, 0.1], [0.2, 0.3, 0.6]]  # Each is ranked in the other's, opposite, order.
    result = cross_validate_rankers([[0], [1]], scores, np.array([0, 1]))
    assert result.tau["average"].tolist() == pytest.approx([-1, -1])
    assert result.impact["average"].tolist() == pytest.approx([0.15, 0.4, 0.75])


def test_the_critical_difference_of_four_rankers_on_forty_blocks():
    tau = pd.DataFrame(np.random.default_rng(0).random((40, 4)) + np.array([0.3, 0, 0, 0]))
    result = compare_rankers(tau)
    assert result.critical == pytest.approx(0.742, abs=1e-3)
    assert result.p_value == pytest.approx(friedmanchisquare(*tau.T.to_numpy()).pvalue)
    assert result.mean_ranks.idxmin() == 0
    assert compare_rankers(tau * 0).p_value == 1


def test_importance_identifies_informative_feature():
    features = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3)), columns=list("abc"))
    scores = np.outer(np.sign(features["b"]), [1, 2, 3])
    result = compute_feature_importance(features.assign(twin=-features["b"]), [scores, -scores])
    assert result["splits"].to_dict() == {"b": 2, "twin": 0, "a": 0, "c": 0}
    assert result["share"].tolist() == [1, 1, 0, 0]
