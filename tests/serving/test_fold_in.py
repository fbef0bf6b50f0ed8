import numpy as np
import pandas as pd
import pytest
from helpers.reference_scores import RandomRecommender, as_tensor, make_events

import daskhoals as dh

LOG = make_events()
BUY = {"action": "buy"}


@pytest.fixture(scope="module")
def matrix_model():
    estimator = dh.HOALS(4, method="direct", alpha=3, regularization=2, reg_exponent=0, n_iter=30)
    return estimator.fit(dh.from_dataframe(LOG[:300]))


def solve_ridge_contributions(items, counts):
    """Return each item's contribution to the row that minimizes the implicit objective."""
    system = (items.T * (1 + 3 * counts)) @ items + 2 * np.eye(4)
    return np.linalg.solve(system, items.T * (1 + 3 * counts) * (counts > 0)).T


def test_fold_in_scores_solve_the_normal_equations(matrix_model):
    items, visit = matrix_model.factors_["item"].to_pandas(), ["i003", "i010", "i003", "unknown"]
    counts = pd.Series(visit).value_counts().reindex(items.index, fill_value=0).to_numpy()
    expected = items @ solve_ridge_contributions(items.to_numpy(), counts).sum(axis=0)
    lists = matrix_model.recommend_from(visit, n=100)
    assert list(lists) == ["item", "score", "rank", "cold"]
    assert set(lists["item"]) == set(items.index) - set(visit)
    np.testing.assert_allclose(lists["score"], expected[lists["item"]], atol=1e-4)


def test_contributions_match_the_terms_of_the_normal_equations(matrix_model):
    items, user_events = matrix_model.factors_["item"].to_pandas(), LOG[:300].query("user == 4")
    counts = user_events["item"].value_counts().reindex(items.index, fill_value=0).to_numpy()
    expected = pd.Series(
        solve_ridge_contributions(items.to_numpy(), counts) @ items.loc["i001"].to_numpy(),
        items.index,
    )
    parts = matrix_model.explain(4, "i001")
    assert parts["contribution"].is_monotonic_decreasing
    np.testing.assert_allclose(parts["contribution"], expected[parts["item"]], atol=0.02)


@pytest.mark.parametrize("visit", [[], ["unknown"]])
def test_anonymous_user_without_known_items_is_cold(matrix_model, visit):
    expected = matrix_model.recommend("new").drop(columns="user")
    pd.testing.assert_frame_equal(matrix_model.recommend_from(visit), expected)


@pytest.mark.parametrize("rating", [None, "stars"])
def test_fold_in_events_are_merged_with_the_stored_history(rating):
    model = RandomRecommender(biased=bool(rating)).fit(as_tensor(LOG[:700], rating=rating))
    joined = model.recommend_from(LOG[700:].query("user < 5"), context=BUY)
    whole = model.recommend_from(LOG.query("user < 5"), context=BUY, join=False)
    assert joined["user"].nunique() == 5
    pd.testing.assert_frame_equal(joined, whole, atol=1e-3)


@pytest.mark.parametrize("keep_history", [True, False])
def test_events_in_a_new_combination_of_known_levels_count(keep_history):
    log = LOG.query("action != 'buy' or device != 'phone'")
    model = RandomRecommender(keep_history=keep_history).fit(as_tensor(log))
    visit = pd.DataFrame({"item": ["i001"], "action": "buy", "device": "phone"})
    lists = model.recommend_from(visit, 100, BUY)
    assert set(LOG["item"]) - set(lists["item"]) == {"i001"}
    assert not lists["cold"].any()
    with pytest.raises(dh.InputError, match="'gift'"):
        model.recommend_from(visit.assign(action="gift"))
    with pytest.raises(dh.InputError, match="'action'"):
        model.recommend_from(["i001"])
