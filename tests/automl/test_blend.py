"""The stages of a fit, the blend and its training lists, against the scores that are served."""

import numpy as np
import pandas as pd
import pytest

import daskhoals as dh
from daskhoals.automl import blend, networks
from daskhoals.automl.folds import ValidationTask, create_folds
from daskhoals.automl.scoring import Metrics, TrialResult, get_query_users
from daskhoals.model.actions import Actions
from daskhoals.serving.retrieval import Ranker
from daskhoals.signals.counts import Counts
from daskhoals.signals.network import Network, NetworkSignal

BUY = {"action": "buy"}
LOG = dh.shop_log(120, 40, 25).compute()
PAIRS = LOG[["user", "item"]][::20]


@pytest.mark.parametrize("time", [None, "time"])
def test_search_without_a_gain_gives_the_scores_of_hoals(time, monkeypatch):
    monkeypatch.setattr(TrialResult, "is_better_than", lambda *_: False)
    tensor = dh.from_dataframe(LOG, context="action", time=time)
    model = dh.AutoRecommender(time_budget=10_000, max_trials=0).fit(tensor)
    assert model.blend_.empty
    np.testing.assert_allclose(model.predict(PAIRS), dh.HOALS().fit(tensor).predict(PAIRS), 1e-4)


def test_blend_leaves_other_actions_unchanged():
    tensor = dh.from_dataframe(LOG, context="action")
    model = dh.AutoRecommender(BUY, time_budget=10_000, max_trials=0).fit(tensor)
    assert model.leaderboard_.index[0] == "blend"
    actual, expected = (
        m.predict(PAIRS, {"action": "view"}) for m in (model, dh.HOALS().fit(tensor))
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_repeats_are_learned_from_amounts_without_times():
    rng = np.random.default_rng(0)
    users, favorites = rng.integers(200, size=4000), rng.integers(300, size=200)
    items = np.where(rng.random(4000) < 0.4, favorites[users], rng.integers(300, size=4000))
    tensor = dh.from_dataframe(pd.DataFrame({"user": users, "item": items}))
    model = dh.AutoRecommender(exclude=None, time_budget=10_000, max_trials=0).fit(tensor)
    assert (model.recommend(range(200), n=1)["item"] == favorites).mean() > 0.95


@pytest.mark.parametrize("time", [None, "time"])
def test_training_lists_give_the_served_scores(time):
    tensor, rng = dh.from_dataframe(LOG, context="action", time=time), np.random.default_rng(0)
    fold = create_folds(tensor, ValidationTask(BUY, "context", "auto", [], 0), 900)[-1]
    base = dh.HOALS(rank=4, n_iter=3).fit(fold.train).model_
    actions = Actions.from_contexts(base.contexts)
    model = blend.extend_model(base, fold.train, [Counts(120), NetworkSignal()], actions)
    users, (action,) = get_query_users(model, fold), blend.list_target_actions(model, fold)
    codes = np.arange(len(fold.users))
    before, after = (
        m.get_scorer(fold.context).compute_score_matrix(users, codes) for m in (base, model)
    )
    np.testing.assert_allclose(after, before, atol=1e-5)

    queries = blend.build_queries(model, fold)
    queries = queries._replace(
        users=users.take_users(codes[:1]), future=networks.take_users(queries.future, codes[:1])
    )
    lists = networks.build_lists(model, model, fold, queries, action)
    shapes = [width := lists.features.shape[1], (width, 3), 3, 3]
    network = Network(*(rng.normal(0, 0.3, shape).astype("f4") for shape in shapes))
    expected = lists.offsets + network.predict(lists.features) * lists.features[:, 0]
    served = networks.set_networks(model, {action: [network, network]})
    scores = Ranker.from_model(served, fold.context).compute_score_matrix(users, codes[:1])[0]
    assert len(expected) > 20
    assert np.abs(expected[:, None] - scores).min(axis=1).max() < 1e-3


def test_gain_must_be_significant():
    rng = np.random.default_rng(0)
    values = rng.random((400, 3))
    base, noisy, better = (
        TrialResult("", dh.HOALS(), Metrics.from_values([values + gains], True))
        for gains in (0, np.resize([0.5, -0.48], (400, 1)), rng.normal(0.01, 0.02, (400, 1)))
    )
    assert noisy.score > base.score
    assert not noisy.is_better_than(base)
    assert better.is_better_than(base)
