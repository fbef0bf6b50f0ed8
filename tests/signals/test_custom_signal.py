"""A reranker's item bias and score adjustment apply in every inference method."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from helpers.reference_scores import (
    RandomRecommender,
    as_tensor,
    assert_top_n,
    compute_context_scores,
    make_events,
    mask_pairs,
)

from daskhoals.model.scoring import CellAdjustment, RerankerTerms

LOG = make_events()
BUY, MIX = {"action": "buy"}, {"action": {"buy": 1, "view": -0.6}}


def get_cell_adjustments(weights, cells):
    return weights[cells.contexts]


class CartReranker:
    """Half the score in MIX, 0.1 for each of the item's cells, and 40 for the user's carts."""

    def compute_terms(self, model, context):
        carts = model.contexts.match_combinations(model.contexts.parse_context({"action": "cart"}))
        adjustment = CellAdjustment(partial(get_cell_adjustments, 40 * carts.astype(np.float32)))
        return RerankerTerms(
            0.5, 0.1 * model.item_counts, adjustment, model.contexts.parse_context(MIX, context)
        )


def compute_expected_scores(model, log):
    cells = log.drop_duplicates(["user", "item", "action", "device"])
    score_matrix = (
        0.5 * compute_context_scores(model, log, MIX) + 0.1 * cells["item"].value_counts()
    )
    carts = cells.query("action == 'cart'").value_counts(["user", "item"]).unstack(fill_value=0)
    return score_matrix + 40 * carts.reindex_like(score_matrix).fillna(0)


def fit_with_reranker(log):
    model = RandomRecommender(biased=True).fit(as_tensor(log, rating="stars"))
    model.model_ = replace(model.model_, reranker=CartReranker())
    return model


def test_every_inference_method_applies_the_reranker():
    model = fit_with_reranker(LOG)
    score_matrix = compute_expected_scores(model, LOG)
    unseen = mask_pairs(score_matrix, LOG.query("action == 'buy'"))
    lists = model.recommend(score_matrix.index, 30, BUY)
    assert_top_n(lists, unseen, 30)
    assert_top_n(model.recommend_all(30, BUY).compute(), unseen, 30)
    assert_top_n(model.likeliest_users(score_matrix.columns, 4, BUY), unseen.T, 4, "item", "user")
    np.testing.assert_allclose(model.predict(lists, BUY), lists["score"], atol=1e-4)

    user, item, score = lists.iloc[0][:3]
    explanation = model.explain(user, item, BUY)
    assert explanation["contribution"].sum() == pytest.approx(score, abs=1e-3)
    assert explanation.iloc[0][["item", "action"]].tolist() == [item, "cart"]
    assert "rest" not in set(explanation["source"])

    session = pd.DataFrame({"item": ["i009"], "action": "cart", "device": "desk", "stars": 3})
    assert model.recommend_from(session, 1, BUY)["item"].tolist() == ["i009"]


def test_reranker_applies_after_update_and_forget():
    model = fit_with_reranker(LOG.query("user > 2 and action != 'buy'"))
    model.update(LOG.query("user <= 2 or action == 'buy'")).forget(5)
    score_matrix = compute_expected_scores(model, LOG.query("user != 5"))
    assert_top_n(model.recommend(score_matrix.index, 9, BUY, exclude=None), score_matrix, 9)
