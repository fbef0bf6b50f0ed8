from functools import partial

import numpy as np
import pandas as pd
import pytest
from helpers.reference_scores import (
    ACTIONS,
    RandomRecommender,
    as_tensor,
    assert_top_n,
    compute_context_scores,
    compute_dense_scores,
    get_level_weights,
    make_events,
    mask_pairs,
)
from sklearn.metrics.pairwise import cosine_similarity

import daskhoals as dh

LOG = make_events()
MIX = {"action": {"buy": 1, "cart": 0.3}}


def compute_cosines(vectors, labels):
    score_matrix = cosine_similarity(vectors)
    np.fill_diagonal(score_matrix, np.nan)
    return pd.DataFrame(score_matrix, labels, labels)


@pytest.mark.parametrize("dim", ["user", "item"])
def test_similar_rows_match_cosines(dim):
    model = RandomRecommender().fit(as_tensor(LOG))
    factor, similar = model.factors_[dim].to_pandas(), getattr(model, f"similar_{dim}s")
    similar = partial(similar, shrink=False) if dim == "item" else similar
    score_matrix = compute_cosines(factor, factor.index)
    assert_top_n(
        similar([*factor.index, "nobody"], 4).infer_objects(), score_matrix, 4, dim, "similar"
    )
    few = factor.index[:3]
    assert_top_n(similar(factor.index, 100, among=few), score_matrix[few], 100, dim, "similar")
    with pytest.raises(dh.InputError, match="'nobody'"):
        similar("nobody")


@pytest.mark.parametrize("tucker", [True, False])
def test_similar_levels_compare_whole_slices(tucker):
    model = RandomRecommender(tucker).fit(as_tensor(LOG))
    _, devices = get_level_weights(LOG, None)
    slices = np.einsum("uiad,d->aui", compute_dense_scores(model), devices).reshape(3, -1)
    assert_top_n(
        model.similar_levels("action"), compute_cosines(slices, ACTIONS), 10, "action", "similar"
    )


@pytest.mark.parametrize("tucker", [True, False])
def test_likeliest_users_match_the_top_scores_of_a_column(tucker):
    model = RandomRecommender(tucker, biased=True).fit(as_tensor(LOG, rating="stars"))
    score_matrix = mask_pairs(
        compute_context_scores(model, LOG, MIX), LOG.query("action != 'view'")
    ).T
    assert_top_n(model.likeliest_users(score_matrix.index, 5, MIX), score_matrix, 5, "item", "user")
    lists = model.likeliest_users(score_matrix.index, 5, MIX, among=[1, "2", 99])
    assert_top_n(lists, score_matrix[[1, 2]], 5, "item", "user")


@pytest.mark.parametrize("biased", [True, False])
def test_item_vectors_reproduce_the_scores_in_every_context(biased):
    model = RandomRecommender(biased=biased).fit(as_tensor(LOG, rating="stars"))
    items = model.item_vectors()
    for context in None, MIX:
        score_matrix = model.query_vectors(context=context) @ items.T
        np.testing.assert_allclose(
            score_matrix, compute_context_scores(model, LOG, context), atol=1e-4
        )
    assert model.query_vectors([3, 1]).index.tolist() == [3, 1]


def test_context_dependent_item_vectors_require_a_context():
    with pytest.raises(dh.InputError, match="context="):
        dh.MostPopular().fit(as_tensor(LOG)).item_vectors()
