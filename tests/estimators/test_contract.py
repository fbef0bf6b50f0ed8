"""The contract of every estimator, on implicit feedback and on ratings."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from helpers.reference_scores import as_tensor, assert_top_n, make_events, mask_pairs
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import daskhoals as dh

LOG = make_events(20, 24, 400)
TIMED_LOG = LOG.assign(time=pd.to_datetime(LOG.index, unit="h"))
USERS, BUY = list(range(20)), {"action": "buy"}
HOALS = {"rank": 4, "n_iter": 4}
ESTIMATORS = {
    "auto": dh.HOALS(**HOALS),
    "auto-with-times": dh.HOALS(**HOALS),
    "direct": dh.HOALS(method="direct", **HOALS),
    "direct-cp": dh.HOALS(method="direct", decomposition="cp", **HOALS),
    "parallel": dh.HOALS(method="parallel", rank=(4, 3, 2, 2), n_iter=4),
    "parallel-cp": dh.HOALS(method="parallel", decomposition="cp", **HOALS),
    "projection": dh.HOALS(method="parallel", core="projection", **HOALS),
    "popular": dh.MostPopular(),
    "item-knn": dh.ItemKNN(n_neighbors=5),
    "user-history": dh.UserHistory(),
    "slice-svd": dh.SliceSVD(rank=2),
    "slice-als": dh.SliceALS(rank=2, n_iter=4),
    "hosvd": dh.HOSVD(rank=3),
    "cpd": dh.CPD(rank=3, regularization=0.1, n_iter=5),
    "automatic": dh.AutoRecommender(target=BUY, max_trials=0),
}


@pytest.fixture(scope="module", params=[None, "stars"], ids=["implicit", "ratings"])
def tensor(request):
    return as_tensor(LOG, rating=request.param)


@pytest.fixture(scope="module", params=ESTIMATORS)
def fitted(request, tensor):
    if request.param == "auto-with-times" and tensor.implicit:
        tensor = as_tensor(TIMED_LOG, time="time")
    return clone(ESTIMATORS[request.param]).fit(tensor)


@pytest.fixture
def model(fitted):
    return copy.copy(fitted)


def get_score_matrix(model, users=USERS):
    lists = model.recommend(users, 100, BUY, exclude=None)
    return lists.pivot(index="user", columns="item", values="score")


def predicts_ranking_scores(model):
    """MostPopular ranks by popularity, but predicts a rating."""
    return not (model.model_.is_popularity_model and model.model_.predicts_ratings)


@pytest.mark.parametrize("estimator", ESTIMATORS.values(), ids=ESTIMATORS)
def test_unfitted_estimator_raises_not_fitted_error(estimator, tmp_path):
    assert not hasattr(estimator, "factors_")
    for call in lambda: estimator.recommend([1]), lambda: estimator.save(tmp_path / "f"):
        with pytest.raises(NotFittedError, match="Call fit"):
            call()
    with pytest.raises(dh.InputError, match="from_dataframe"):
        estimator.fit(LOG)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_inference_works_without_context_modes(name):
    estimator = clone(ESTIMATORS[name])
    if name == "parallel":
        estimator.set_params(rank=4)
    if name == "automatic":
        estimator.set_params(target=None)
    model = estimator.fit(dh.from_dataframe(LOG[:200])).update(LOG[200:])
    user, item, score = model.recommend([3]).iloc[0][:3]
    assert model.explain(user, item)["contribution"].sum() == pytest.approx(score, abs=1e-4)
    assert len(model.recommend_from(["i001"], n=100)) == 23


def test_a_clone_is_unfitted_and_fits_to_the_same_model(model, tensor):
    if model.model_.schema.time:
        tensor = as_tensor(TIMED_LOG, time="time")
    cloned = clone(model)
    assert cloned.get_params() == model.get_params()
    assert not hasattr(cloned, "model_")
    assert cloned.fit(tensor) is cloned
    np.testing.assert_allclose(get_score_matrix(cloned), get_score_matrix(model), atol=1e-4)


def test_fitted_attributes_are_labeled(model, tensor):
    assert tuple(model.factors_) == tensor.dims
    for (dim, factor), axis in zip(model.factors_.items(), model.core_.dims):
        assert factor.dims == (dim, axis)
        assert factor.sizes[axis] == model.core_.sizes[axis]
        assert factor[dim].to_numpy().tolist() == tensor.labels[dim].tolist()
        assert np.isfinite(factor).all()
    assert {"loss", "seconds"} <= set(model.history_)
    assert type(model).__name__ in model._repr_html_()


def test_rules_select_from_the_full_ranking(model):
    items = model.model_.item_ids.labels
    catalog = pd.DataFrame({"item": items, "brand": np.arange(len(items)) % 4})
    model.update(item_features=catalog)
    ranking = model.recommend(USERS, 100, BUY).merge(catalog).query("brand > 0")
    expected = ranking.groupby(["user", "brand"]).head(2).groupby("user").head(5)

    actual = model.recommend(USERS, 5, BUY, where={"brand": slice(1, None)}, max_per={"brand": 2})

    assert actual["item"].tolist() == expected["item"].tolist()
    assert len(model.recommend(USERS, 5, BUY, diversity=0.5)) == 5 * len(USERS)


def test_every_call_gives_the_same_scores(model):
    score_matrix = get_score_matrix(model)
    unseen = mask_pairs(score_matrix, LOG.query("action == 'buy'"))
    lists = model.recommend(USERS, 5, BUY)
    assert_top_n(lists, unseen, 5)
    assert not lists["cold"].any()
    assert_top_n(model.recommend_all(5, BUY).compute(), unseen, 5)
    audiences = model.likeliest_users(score_matrix.columns, 3, BUY, favor_active=False)
    assert_top_n(audiences, unseen.T, 3, "item", "user")
    product = model.query_vectors(context=BUY) @ model.item_vectors(BUY).T
    sparse_signals = {signal.name for signal in model.model_.signals if signal.has_adjustments}
    # The vectors omit the sparse terms. Those of the user's own items leave the others exact.
    if sparse_signals <= {"history"} or isinstance(model, dh.UserHistory):
        compared = mask_pairs(score_matrix, LOG) if sparse_signals else score_matrix
        np.testing.assert_allclose(product.where(compared.notna()), compared, atol=1e-4)
    if predicts_ranking_scores(model):
        np.testing.assert_allclose(model.predict(lists, BUY), lists["score"], atol=1e-4)


def test_unknown_ids_fall_back(model):
    frame = pd.DataFrame({"user": [99, 0, 99], "item": ["i000", "new", "new"], "action": "buy"})
    assert np.isfinite(model.predict(frame)).all()
    lists = model.recommend([99], 3, BUY)
    assert lists["cold"].tolist() == [True] * 3


@pytest.mark.parametrize("user", [3, 99])
def test_contributions_sum_to_the_score(model, user):
    context = {"action": {"buy": 1, "view": 0.5}}
    explanation = model.explain(user, "i005", context)
    score = model.predict(pd.DataFrame({"user": [user], "item": ["i005"]}), context)[0]
    assert explanation["contribution"].sum() == pytest.approx(score, abs=1e-4)
    assert "rest" not in set(explanation["source"])
    if model.model_.has_factors:
        cell = ["item", "action", "device"]
        user_cells = LOG[LOG["user"] == user][cell].drop_duplicates().to_numpy().tolist()
        assert sorted(explanation.query("source == 'event'")[cell].to_numpy().tolist()) == sorted(
            user_cells
        )


def test_recommend_from_does_not_modify_the_model(model):
    before, session = get_score_matrix(model), LOG[LOG["user"] == 3].assign(user=99)
    lists = model.recommend_from(session, 100, BUY)
    assert set(lists["item"]) == set(LOG["item"]) - set(session.query("action == 'buy'")["item"])
    assert np.isfinite(lists["score"]).all()
    assert not lists["cold"].any()
    pd.testing.assert_frame_equal(get_score_matrix(model), before)


def test_a_loaded_model_is_the_same_and_can_be_updated(model, tmp_path):
    model.save(tmp_path / "model.zip")
    for loaded in dh.load(tmp_path / "model.zip"), pickle.loads(pickle.dumps(model)):
        assert (type(loaded), loaded.get_params()) == (type(model), model.get_params())
        pd.testing.assert_frame_equal(loaded.history_, model.history_)
        lists = [
            estimator_copy.recommend([*USERS, 99], context=BUY)
            for estimator_copy in (loaded, model)
        ]
        pd.testing.assert_frame_equal(*lists, check_exact=True)

    new_events = LOG[:6].assign(user=-1, item=["a new item", *LOG["item"][1:6]], device="watch")
    for estimator_copy in loaded, model:
        assert estimator_copy.update(new_events) is estimator_copy
        assert [len(factor) for factor in estimator_copy.factors_.values()] == [21, 25, 3, 3]
        assert not estimator_copy.recommend(-1)["cold"].any()
    assert np.isfinite(get_score_matrix(model, [-1, *USERS])).all(axis=None)
    np.testing.assert_allclose(
        get_score_matrix(loaded, [-1, 0]), get_score_matrix(model, [-1, 0]), atol=1e-4
    )


def test_forgotten_users_are_cold_and_the_others_keep_their_history(model, fitted):
    before = model.recommend(USERS[2:], 100, BUY)
    assert model.forget([0, 1]) is model
    assert model.recommend([0, 1])["cold"].all()
    after = model.recommend(USERS[2:], 100, BUY)
    assert set(zip(after["user"], after["item"])) == set(zip(before["user"], before["item"]))
    remaining_rows = [
        estimator_copy.factors_["user"].sel(user=USERS[2:]) for estimator_copy in (model, fitted)
    ]
    np.testing.assert_array_equal(*remaining_rows)
