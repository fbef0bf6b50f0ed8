"""The comparison of selection methods by regret."""

import numpy as np
import pandas as pd
import pytest

from benchmarks.meta.metadata import Metadata, compute_regrets
from benchmarks.meta.selector import cross_validate_regret, select_features


def test_regret_is_the_lost_fraction_of_the_best_score():
    scores = pd.DataFrame([[0.5, 0.4, np.nan], [0, 0, 0]])
    np.testing.assert_allclose(compute_regrets(scores), [[0, 0.2, 1], [0, 0, 0]])
    errors = pd.DataFrame([[1, 1.25, np.inf]])
    np.testing.assert_allclose(compute_regrets(errors, is_error=True), [[0, 0.2, 1]])


def test_selection_finds_the_informative_feature_and_skips_its_copy():
    features = np.random.default_rng(0).normal(size=(60, 20))
    features[:, 9] = -features[:, 7]
    selected = select_features(features, features[:, [7, 7]] + [0, 1])
    assert selected[0] in (7, 9) and not {7, 9} <= set(selected)


def test_each_family_is_ordered_without_its_own_scores():
    regrets = np.array([[0, 0.1, 0.4], [0.6, 0.2, 0]]).repeat(2, axis=0)
    metadata = Metadata(np.array(list("aabb")), np.arange(4.0)[:, None], regrets, regrets)

    regret = cross_validate_regret(metadata)

    assert regret.loc["average order"].to_numpy() == pytest.approx(np.array([[40, 10], [60, 20]]))
    assert not regret.loc["order of the landmarkers"].to_numpy().any()
