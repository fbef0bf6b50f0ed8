import numpy as np
import pandas as pd
import pytest
from helpers.model_files import read_members
from helpers.reference_scores import RandomRecommender, as_tensor, make_events

import daskhoals as dh
from daskhoals.model import updates

LOG = make_events()
BUY = {"action": "buy"}


def assert_same_cells(model, tensor):
    assert all(model.model_.labels[dim].equals(tensor.labels[dim]) for dim in tensor.dims)
    np.testing.assert_array_equal(model.model_.combinations, tensor.combinations)
    for actual, expected in zip(model.model_.cells, tensor.gather_cells()):
        assert (actual is None) == (expected is None)
        if actual is not None:
            np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("options", [{}, {"value": "stars"}, {"rating": "stars"}])
@pytest.mark.parametrize("first", ["user > 3 and item > 'i010' and action != 'cart'", "stars < 5"])
def test_updated_cells_are_those_of_the_whole_log(options, first):
    model = RandomRecommender().fit(as_tensor(LOG.query(first), **options))
    remaining_events = LOG.query(f"not ({first})")
    model.update(remaining_events[:5]).update(as_tensor(remaining_events[5:], **options)).update(
        remaining_events[:0]
    )
    assert_same_cells(model, as_tensor(LOG, **options))


@pytest.mark.parametrize("options", [{}, {"rating": "stars"}])
def test_update_decays_old_events_like_a_refit(options):
    log = LOG.assign(time=pd.date_range("2024-01-01", periods=len(LOG), freq="h"))
    model = dh.MostPopular(half_life="5D").fit(as_tensor(log[:600], time="time", **options))
    model.update(log[700:]).update(log[600:700])
    assert_same_cells(model, as_tensor(log, time="time", **options).decayed("5D"))


def test_new_ids_that_sort_first_preserve_existing_rows():
    model = dh.HOALS(rank=2).fit(
        dh.from_dataframe(pd.DataFrame({"user": [*"uv"], "item": [*"bc"]}))
    )
    model.update(pd.DataFrame({"user": ["u"], "item": ["a"]}))
    assert [len(factor) for factor in model.factors_.values()] == [2, 3]
    expected_row = model.factors_["user"].sel(user="v").to_numpy()
    model.update(pd.DataFrame({"user": ["t"], "item": ["b"]}))
    assert [len(factor) for factor in model.factors_.values()] == [3, 3]
    np.testing.assert_array_equal(model.factors_["user"].sel(user="v"), expected_row)
    lists = model.recommend([*"tuv"])
    assert not lists["cold"].any()
    assert sorted(lists["user"] + lists["item"]) == ["ta", "tc", "uc", "va", "vb"]


@pytest.mark.parametrize(("added", "labels"), [("9", [9, 10]), ("8", [8, 9, 10])])
def test_update_matches_ids_by_normalized_string(added, labels):
    model = RandomRecommender().fit(
        dh.from_dataframe(pd.DataFrame({"user": [9, 10], "item": [*"ab"]}))
    )
    model.update(pd.DataFrame({"user": [added], "item": ["c"]}))
    assert model.model_.labels["user"].tolist() == labels
    assert sorted(model.recommend(10)["item"]) == ["a", "c"]


def test_a_failed_update_changes_nothing_and_can_be_retried(monkeypatch):
    model = RandomRecommender().fit(as_tensor(LOG[:800]))
    before, refit = model.recommend(range(30)), updates.refit_affected_rows

    def refit_then_interrupt(*arguments):
        refit(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(updates, "refit_affected_rows", refit_then_interrupt)
        model.update(LOG[800:])
    with pytest.raises(dh.InputError, match="'action'"):
        model.update(LOG[800:].drop(columns="action"))
    pd.testing.assert_frame_equal(model.recommend(range(30)), before, check_exact=True)
    assert_same_cells(model.update(LOG[800:]), as_tensor(LOG))


def test_an_update_is_nearly_as_good_as_a_refit():
    log = dh.shop_log(1500, 300).compute().sample(frac=1, random_state=0)
    test, log = log[:6000], log[6000:]
    is_new = (log["user"] % 10 == 0) | (log["item"] % 20 == 0)

    def fit_hoals(rows, seed):
        return dh.HOALS(rank=16, seed=seed).fit(dh.from_dataframe(rows, context="action"))

    def compute_ndcg(model):
        return dh.evaluate(model, test, exclude="all", metrics=["ndcg"], context={})["ndcg"]

    # One seed's NDCG varies by a few percent.
    updated = sum(
        compute_ndcg(fit_hoals(log[~is_new], seed).update(log[is_new])) for seed in range(3)
    )
    assert updated > 0.95 * sum(compute_ndcg(fit_hoals(log, seed)) for seed in range(3))


@pytest.mark.parametrize("keep_history", [True, False])
def test_a_forgotten_user_is_in_no_part_of_a_saved_file(tmp_path, keep_history):
    log = LOG.assign(user=LOG["user"].map("name{}@example.org".format))
    model = dh.HOALS(rank=4, n_iter=2, keep_history=keep_history).fit(
        as_tensor(log, rating="stars")
    )
    name, path = "name7@example.org", tmp_path / "model.zip"
    row = model.factors_["user"].sel(user=name).to_numpy().tobytes()

    model.save(path)
    assert row in read_members(path) and name.encode() in read_members(path)
    model.forget([name, "an unknown user"]).save(path)
    assert row not in read_members(path) and name.encode() not in read_members(path)
    for estimator in model, dh.load(path):
        assert name not in estimator.factors_["user"]["user"]
        assert len(estimator.model_.decomposition.biases.users) == 29
        if keep_history:
            assert_same_cells(estimator, as_tensor(log[log["user"] != name], rating="stars"))
    assert list(tmp_path.iterdir()) == [path]


def test_forget_removes_the_user_from_popularity():
    log = pd.DataFrame({"user": [*"uvw"], "item": [*"aab"]})
    model = dh.MostPopular().fit(dh.from_dataframe(log))
    assert model.recommend("new")["item"].tolist() == ["a", "b"]
    assert model.forget("w").recommend("w")[["item", "score"]].to_numpy().tolist() == [["a", 1]]


def test_model_is_usable_after_forgetting_all_users(tmp_path):
    dh.HOALS(rank=2, n_iter=2).fit(as_tensor(LOG)).forget(range(30)).save(tmp_path / "f")
    model = dh.load(tmp_path / "f")
    assert len(model.recommend([1])) == len(model.recommend_all().compute()) == 0
    assert np.isfinite(model.predict(LOG)).all()
    assert dh.evaluate(model, LOG)["ndcg"] == 0
    assert not model.update(LOG[:40]).recommend([1])["cold"].any()
