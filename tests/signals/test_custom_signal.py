"""A new signal's item bias and sparse adjustments apply in every inference method."""

from dataclasses import dataclass, replace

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

from daskhoals.kernels.item_lists import sum_by_item
from daskhoals.model.actions import Head, sum_weights
from daskhoals.model.signal import ScoreTerm, Signal

LOG = make_events()
BUY = {"action": "buy"}


@dataclass(frozen=True, eq=False)
class Carts(Signal):
    """One weight for each of the item's cells, and one for each of the user's carts of it."""

    name = "carts"
    reads_cells = has_adjustments = True

    def list_features(self, model, task):
        return {"item's cells": 0.1, "own carts": 40.0}

    def build_term(self, model, parts, bias):
        cell_weight, cart_weight = sum_weights(parts)
        carts = model.contexts.match_combinations(model.contexts.parse_context({"action": "cart"}))
        term = CartTerm(np.float32(cell_weight * model.item_counts))
        term.combination_weights = np.float32(cart_weight * carts)
        return term


class CartTerm(ScoreTerm):
    def compute_adjustments(self, users):
        return sum_by_item(users.cells, self.combination_weights[users.cells.contexts])


def compute_expected_scores(model, log):
    cells = log.drop_duplicates(["user", "item", "action", "device"])
    score_matrix = (
        0.5 * compute_context_scores(model, log, BUY) + 0.1 * cells["item"].value_counts()
    )
    carts = cells.query("action == 'cart'").value_counts(["user", "item"]).unstack(fill_value=0)
    return score_matrix + 40 * carts.reindex_like(score_matrix).fillna(0)


def fit_with_signal(log):
    model = RandomRecommender(biased=True).fit(as_tensor(log, rating="stars"))
    weights = {"factors": [0.5], "bias": [0.5], "carts": [0.1, 40]}
    head = Head({name: np.float32(values) for name, values in weights.items()})
    signals = *model.model_.signals, Carts()
    model.model_ = replace(model.model_, signals=signals, heads={("period", ()): head})
    return model


def test_every_inference_method_applies_the_signal():
    model = fit_with_signal(LOG)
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
    assert explanation.query("source == 'carts'")["contribution"].item() > 40

    session = pd.DataFrame({"item": ["i009"], "action": "cart", "device": "desk", "stars": 3})
    assert model.recommend_from(session, 1, BUY)["item"].tolist() == ["i009"]


def test_signal_applies_after_update_and_forget():
    model = fit_with_signal(LOG.query("user > 2 and action != 'buy'"))
    model.update(LOG.query("user <= 2 or action == 'buy'")).forget(5)
    score_matrix = compute_expected_scores(model, LOG.query("user != 5"))
    assert_top_n(model.recommend(score_matrix.index, 9, BUY, exclude=None), score_matrix, 9)
