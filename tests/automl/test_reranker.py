"""The blend's arithmetic, against pandas and against the served scores."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from daskhoals.automl.network_training import build_lists
from daskhoals.automl.reranker import LinearWeights
from daskhoals.automl.reranker_features import HISTORY_FEATURES
from daskhoals.automl.reranker_training import (
    compute_linear_features,
    create_empty_reranker,
    select_candidates,
)
from daskhoals.ranking.network import Network

import daskhoals as dh
from daskhoals.automl.holdout import make_context_index, make_validation_split
from daskhoals.automl.scoring import (
    attach_reranker,
    compute_ranking_metrics,
    compute_top_lists,
    list_requests,
)
from daskhoals.ranking.softmax import CandidateLists, fit_softmax

BUY = {"action": "buy"}
LOG = dh.shop_log(120, 80, 25).compute()
TENSOR = dh.from_dataframe(LOG, context=["action", "time.weekend"])
TARGET = make_context_index(TENSOR).parse_context(BUY)


def create_random_reranker(heads):
    rng, template = np.random.default_rng(0), create_empty_reranker(TENSOR, TARGET)
    draws = {
        key: LinearWeights(
            *(
                rng.normal(size=values.shape).astype("f4")
                for values in template.create_neutral_weights()
            )
        )
        for key in heads
    }
    return replace(template, heads=draws)


def add_random_networks(reranker, model):
    rng = np.random.default_rng(1)
    width = reranker.get_source(model).compute_candidates(model.cells).features.shape[1]
    shapes = [width, (width, 3), 3, 3]
    networks = {
        key: Network(*(rng.normal(0, 0.3, shape).astype("f4") for shape in shapes))
        for key in reranker.heads
    }
    return replace(reranker, networks=networks)


def test_softmax_converges_after_a_step_that_saturates_it():
    """One feature marks the relevant item in 95% of the lists, so the first step is too long."""
    list_count, list_size = 2000, 100
    features = np.zeros((list_count, list_size), "f4")
    features[:, 0] = 50
    labels = np.zeros((list_count, list_size))
    labels[np.arange(list_count), (np.arange(list_count) % 20 == 0).astype(int)] = 1
    lists = CandidateLists(np.full(list_count, list_size), features.reshape(-1, 1), labels.ravel())
    (weight,) = fit_softmax(lists, 2.0)
    assert 50 * weight == pytest.approx(np.log(19 * (list_size - 1)), abs=0.1)


def test_history_features_match_pandas():
    model = dh.MostPopular().fit(TENSOR).model_
    template = create_empty_reranker(TENSOR, TARGET)
    seen = template.create_history_features(
        model, np.zeros(template.history_shape)
    ).compute_seen_item_features(model.cells)
    actual = pd.DataFrame(seen.features[:, : len(HISTORY_FEATURES)], columns=HISTORY_FEATURES)

    rows = LOG.groupby(["user", "item", LOG["action"].astype(str)])["time"].agg(["size", "max"])
    rows = rows.reset_index().assign(last=lambda f: f["max"].dt.floor("s"))
    hours = (rows.groupby("user")["last"].transform("max") - rows["last"]).dt.total_seconds() / 3600
    expected = {
        "amount": np.log1p(rows["size"]),
        "user's items": np.log1p(rows.groupby(["user", "action"])["item"].transform("size")),
        "other actions": rows.groupby(["user", "item"])["action"].transform("size") > 1,
        "age": np.log1p(hours),
        "within a day": np.exp(-hours / 24),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("use_time", [False, True])
def test_linear_training_features_give_the_served_scores(use_time):
    validation = make_validation_split(TENSOR, TARGET, "context", 1000, 0)
    model = dh.HOALS(rank=4, n_iter=3, use_time=use_time).fit(validation.train).model_
    reranker = create_random_reranker([((0, 1.0),)])
    weights = np.concatenate(*reranker.heads.values(), axis=None)
    for request in list_requests([model], [validation]):
        request, candidates = select_candidates(request, request.compute_top_items(), 1e6)
        scorer = replace(model, reranker=reranker).get_scorer(request.queries.context)
        users = request.queries.users[candidates.get_row_indices()]
        served = scorer.score_pairs(model.users, users, candidates.indices)
        learned = compute_linear_features(request, candidates, reranker).features @ weights
        assert len(served) > 100
        np.testing.assert_allclose(served, learned, atol=2e-3)


def test_network_training_features_give_the_served_scores():
    validation = make_validation_split(TENSOR, TARGET, "context", 1000, 0)
    model = dh.HOALS(rank=4, n_iter=3).fit(validation.train).model_
    linear = create_random_reranker([((0, 1.0),)])
    reranker = add_random_networks(linear, model)
    (network,) = reranker.networks.values()
    request = list_requests([model], [validation])[0].take_users(np.array([0]))
    (linear_request,), (served_request,) = (
        attach_reranker([request], r) for r in (linear, reranker)
    )
    all_items = np.flatnonzero(model.known_items)[None]
    lists = build_lists(linear_request, all_items, linear.get_source(model), network, 80)
    features = lists.features[lists.is_valid]
    learned = lists.base_scores[lists.is_valid] + network.predict(features) * features[:, 0]
    learned = np.sort(learned)[::-1]
    ranker = served_request.create_ranker()
    items, served = ranker.find_top_items(model.users, request.queries.users, 80)
    np.testing.assert_allclose(learned - learned[0], served[items >= 0] - served[0, 0], atol=2e-3)


def test_weights_over_levels_sum_whole_blended_scores():
    fitted = dh.HOALS(rank=4, n_iter=3).fit(TENSOR)
    reranker = add_random_networks(
        create_random_reranker([((0, 1.0),), ((1, 1.0),)]), fitted.model_
    )
    fitted.model_, pairs = replace(fitted.model_, reranker=reranker), LOG[["user", "item"]][::20]
    weights = {"buy": 1, "cart": 0.3, "view": -2}
    parts = [w * fitted.predict(pairs, {"action": level}) for level, w in weights.items()]
    np.testing.assert_allclose(fitted.predict(pairs, {"action": weights}), sum(parts), atol=1e-3)


def test_validation_metrics_agree_with_evaluate():
    tensor = dh.from_dataframe(LOG, context="action")
    validation = make_validation_split(
        tensor, make_context_index(tensor).parse_context(BUY), "all", 1000, 0
    )
    fitted, holdout = dh.HOALS(rank=4, n_iter=3).fit(validation.train), validation.holdout
    test = {
        "user": tensor.labels["user"][holdout.compute_row_indices()],
        "item": tensor.labels["item"][holdout.items],
    }
    test = pd.DataFrame(test | BUY)
    evaluation = dh.evaluate(
        fitted, test, metrics=["hit_rate", "ndcg", "ndcg@50"], exclude="all", allow_overlap=True
    )
    requests = list_requests([fitted.model_], [validation])
    metric_values = compute_ranking_metrics(requests, compute_top_lists(requests)).means
    expected = (
        (evaluation["ndcg"] + evaluation["ndcg@50"]) / 2,
        evaluation["hit_rate"],
        evaluation["ndcg"],
    )
    assert tuple(metric_values.values()) == pytest.approx(expected)
