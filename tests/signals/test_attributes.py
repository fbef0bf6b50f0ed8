"""HOALS with attributes, on logs in which each user prefers the items of one group."""

import copy

import numpy as np
import pandas as pd
import pytest
from helpers.model_files import read_members
from scipy.sparse import csr_array

import daskhoals as dh

USER_COUNT, ITEM_COUNT, GROUP_COUNT = 360, 240, 6
ITEMS, USERS = np.arange(ITEM_COUNT), np.arange(USER_COUNT)
NEW_ITEMS, RARE_ITEMS, NEW_USERS = ITEMS[:24], ITEMS[24:48], USERS[:12]
KNOWN_USERS = USERS[len(NEW_USERS) :]
WORDS = ["hiking boots", "cotton shirt", "video card", "coffee beans", "oil paint", "dog food"]
CATALOG = pd.DataFrame({"item": ITEMS, "category": [WORDS[item % GROUP_COUNT] for item in ITEMS]})
PROFILES = pd.DataFrame({"user": USERS, "segment": [f"s{user % GROUP_COUNT}" for user in USERS]})
BUY = {"action": "buy"}


def make_log():
    rng = np.random.default_rng(0)
    users = np.repeat(KNOWN_USERS, 16)
    groups = np.where(rng.random(len(users)) < 0.8, users, rng.permutation(users)) % GROUP_COUNT
    items = rng.integers(48 // GROUP_COUNT, ITEM_COUNT // GROUP_COUNT, len(users)) * GROUP_COUNT
    # Each rare item has one event, from a random user.
    log = pd.DataFrame(
        {
            "user": np.r_[users, rng.choice(KNOWN_USERS, len(RARE_ITEMS))],
            "item": np.r_[items + groups, RARE_ITEMS],
        }
    )
    return log.assign(
        action=rng.choice(["view", "buy"], len(log)),
        time=1.7e9 + rng.integers(10**7, size=len(log)),
        stars=np.where((log["user"] - log["item"]) % GROUP_COUNT == 0, 5.0, 2.0),
    )


LOG = make_log()
READ_OPTIONS = {"implicit": {}, "timed": {"time": "time"}, "ratings": {"rating": "stars"}}


def read_log(kind="implicit"):
    return dh.from_dataframe(LOG, context="action", npartitions=2, **READ_OPTIONS[kind])


def fit_hoals(tensor, **parameters):
    if not tensor.implicit:
        parameters.setdefault("regularization", 1.0)  # Skips the slow search for it.
    return dh.HOALS(rank=8, **parameters).fit(tensor)


def get_match_rate(lists):
    """Return the fraction of the recommendations that are in the user's group."""
    return ((lists["user"] - lists["item"]) % GROUP_COUNT == 0).mean()


@pytest.fixture(scope="module", params=READ_OPTIONS)
def fitted(request):
    return fit_hoals(read_log(request.param).with_features(CATALOG, PROFILES))


@pytest.fixture
def model(fitted):
    return copy.copy(fitted)


def test_new_items_are_ranked_by_their_attributes(model):
    assert get_match_rate(model.recommend(KNOWN_USERS, 3, items=NEW_ITEMS)) > 0.9
    test = pd.DataFrame({"user": KNOWN_USERS, "item": KNOWN_USERS % GROUP_COUNT, "stars": 5.0})
    result = dh.evaluate(model, test, 4, "hit_rate", context=BUY, items=NEW_ITEMS)
    assert result["hit_rate"] > 0.9


def make_columns():
    rng, groups = np.random.default_rng(0), ITEMS % GROUP_COUNT
    embeddings = np.eye(GROUP_COUNT, 20)[groups] + rng.normal(0, 0.1, (ITEM_COUNT, 20))
    return {
        "integer": {"value": groups * 2**60},
        "number": {"value": 10.0**groups * rng.uniform(1, 2, ITEM_COUNT)},
        "time": {"value": pd.to_datetime(groups * 100 + rng.random(ITEM_COUNT), unit="D")},
        "booleans": {f"is_{group}": groups == group for group in range(GROUP_COUNT)},
        "tags": {"value": [{f"tag {group}", f"other {rng.integers(9)}"} for group in groups]},
        "text": {"title": [f"The {WORDS[group]} no{item}" for item, group in enumerate(groups)]},
        "embedding columns": dict(enumerate(embeddings.T)),
        "embedding list": {"value": list(embeddings)},
    }


@pytest.mark.parametrize("kind", make_columns())
def test_every_column_type_is_learned_beside_useless_columns(kind, tmp_path):
    useless = {
        "url": [f"/products/{item}" for item in ITEMS],
        "noise": np.random.default_rng(1).choice(["a", "b", "c", None], ITEM_COUNT),
        "empty": None,
    }
    table = pd.DataFrame({"item": ITEMS} | make_columns()[kind] | useless)
    tensor = read_log().with_features(table[len(NEW_ITEMS) :], text=["title"] * (kind == "text"))
    fit_hoals(tensor).save(tmp_path / "model.zip")
    model = dh.load(tmp_path / "model.zip").update(item_features=table[: len(NEW_ITEMS)])
    assert get_match_rate(model.recommend(KNOWN_USERS, 3, items=NEW_ITEMS)) > 0.85


def test_a_column_of_unique_values_changes_no_score():
    tables = CATALOG, CATALOG.assign(url=[f"/products/{item}" for item in ITEMS])
    lists = [fit_hoals(read_log().with_features(table)).recommend(KNOWN_USERS) for table in tables]
    pd.testing.assert_frame_equal(*lists)


@pytest.mark.parametrize("kind", READ_OPTIONS)
def test_items_with_one_event_are_ranked_by_their_attributes(kind):
    plain, described = (
        get_match_rate(fit_hoals(tensor).recommend(KNOWN_USERS, 3, items=RARE_ITEMS))
        for tensor in (read_log(kind), read_log(kind).with_features(CATALOG))
    )
    assert described > plain + 0.2


def test_new_items_are_neither_absent_from_the_lists_nor_everywhere(model):
    fraction = model.recommend(KNOWN_USERS, 10)["item"].isin(NEW_ITEMS).mean()
    if not model.model_.predicts_ratings:
        assert 0 < fraction < 0.1
    lists = model.recommend(KNOWN_USERS, ITEM_COUNT, exclude=None)
    lists = lists[lists["item"].isin(NEW_ITEMS)]
    ranks = lists.groupby((lists["user"] - lists["item"]) % GROUP_COUNT == 0)["rank"].median()
    assert ranks[True] < 0.25 * ITEM_COUNT < ranks[False]


def test_new_users_get_personal_lists_that_are_flagged_cold(model):
    lists = model.recommend(NEW_USERS, 5)
    assert get_match_rate(lists) > 0.9
    assert lists["cold"].all()
    all_lists = model.recommend_all(5).compute()
    pd.testing.assert_frame_equal(all_lists[all_lists["cold"]], lists, check_dtype=False)
    test = lists[lists["rank"] == 1].assign(stars=5.0)[["user", "item", "stars"]]
    result = dh.evaluate(model, test.assign(action="buy"), 40, "hit_rate")
    assert result["hit_rate"] == 1
    assert result.by("cold").index.tolist() == [True]


def test_every_call_gives_the_same_scores(model):
    users = [0, 20, 21]
    lists = model.recommend(users, ITEM_COUNT, BUY, exclude=None)
    assert len(lists) == len(users) * ITEM_COUNT
    np.testing.assert_allclose(model.predict(lists, BUY), lists["score"], atol=1e-4)
    expected = lists.pivot(index="user", columns="item", values="score")
    products = model.query_vectors(users, BUY) @ model.item_vectors().T
    scorer = model.model_.get_scorer(model.model_.contexts.parse_context(BUY))
    if adjustments := scorer.compute_adjustments(*model.model_.get_users(users)):
        products.iloc[1:] += csr_array(adjustments[2::-1], products.shape).toarray()[1:]
    np.testing.assert_allclose(products, expected, atol=1e-4)
    for user, item in (0, 0), (20, 2), (20, 26), (20, 50):
        explanation = model.explain(user, item, BUY)
        assert explanation["contribution"].sum() == pytest.approx(
            expected.loc[user, item], abs=1e-4
        )
        if not model.model_.predicts_ratings:
            assert "rest" not in explanation["source"].tolist()
    audience = model.likeliest_users(2, 20, BUY)
    assert get_match_rate(audience) > 0.9


def test_a_session_on_new_items_and_their_similar_items_stay_in_their_group(model):
    assert (model.similar_items(1, 5)["similar"] % GROUP_COUNT == 1).all()
    session = pd.DataFrame({"item": [1, 7, 13], "action": "buy", "stars": 5.0})
    assert (model.recommend_from(session, 5)["item"] % GROUP_COUNT == 1).all()


def test_update_adds_and_changes_attributes_without_changing_other_scores(model):
    pairs = LOG[["user", "item"]]
    before = model.predict(pairs)
    model.update(
        item_features=pd.DataFrame({"item": [-6, 0, 999], "category": [WORDS[0], WORDS[3], "new"]}),
        user_features=pd.DataFrame({"user": [-5, 999], "segment": ["s1", "new"]}),
    )
    np.testing.assert_allclose(model.predict(pairs), before, atol=1e-3)
    lists = model.recommend([12, 15], 3, items=[-6, 0, 999])
    assert lists[lists["rank"] == 1]["item"].tolist() == [-6, 0]
    assert len(lists) == 6
    assert get_match_rate(model.recommend(-5, 5)) == 1
    assert model.recommend(999)["item"].tolist() == model.recommend(12345)["item"].tolist()


def test_first_events_turn_new_items_and_users_into_known_ones(model):
    model.update(LOG[:2].assign(user=[0, 12], item=[54, 0], stars=5.0))
    lists = model.recommend(0, 5)
    assert not lists["cold"].any()
    assert get_match_rate(lists) == 1
    assert get_match_rate(model.recommend(KNOWN_USERS, 3, items=NEW_ITEMS)) > 0.85


@pytest.mark.parametrize("keep_history", [True, False])
def test_update_can_add_the_first_tables(keep_history):
    model = fit_hoals(read_log(), keep_history=keep_history)
    model.update(item_features=CATALOG, user_features=PROFILES)
    assert get_match_rate(model.recommend(USERS, 3, exclude=None, items=NEW_ITEMS)) > 0.9


def test_a_saved_model_has_the_same_lists_and_no_forgotten_attributes(model, tmp_path):
    model.update(user_features=pd.DataFrame({"user": [0], "segment": ["a private value"]}))
    model.save(tmp_path / "model.zip")
    assert b"a private value" in read_members(tmp_path / "model.zip")
    model.forget([0, 1]).save(tmp_path / "model.zip")
    assert b"a private value" not in read_members(tmp_path / "model.zip")
    loaded = dh.load(tmp_path / "model.zip", mmap=True)
    pd.testing.assert_frame_equal(loaded.recommend(USERS, 30), model.recommend(USERS, 30))
    assert loaded.recommend(1)["item"].tolist() == loaded.recommend(12345)["item"].tolist()


@pytest.mark.parametrize("kind", READ_OPTIONS)
@pytest.mark.parametrize("columns", [{}, {"constant": 1.5, "missing": None}])
def test_tables_without_information_still_give_finite_scores(kind, columns):
    items, users = pd.DataFrame({"item": ITEMS} | columns), pd.DataFrame({"user": USERS} | columns)
    model = fit_hoals(read_log(kind).with_features(items, users), n_iter=2)
    lists = model.recommend([0, 20], ITEM_COUNT, exclude=None)
    assert len(lists) == 2 * ITEM_COUNT
    assert np.isfinite(lists["score"]).all()


@pytest.mark.parametrize("kind", READ_OPTIONS)
def test_new_items_do_not_change_the_user_factor(kind):
    plain = fit_hoals(read_log(kind)).model_
    described = fit_hoals(read_log(kind).with_features(CATALOG)).model_
    np.testing.assert_array_equal(described.decomposition.users, plain.decomposition.users)


@pytest.mark.parametrize("kind", READ_OPTIONS)
def test_auto_recommender_serves_new_items_and_users(kind, tmp_path):
    model = dh.AutoRecommender(target=BUY, max_trials=0)
    model.fit(read_log(kind).with_features(CATALOG, PROFILES))
    assert get_match_rate(model.recommend(KNOWN_USERS, 3, items=NEW_ITEMS)) > 0.9
    lists = model.recommend(NEW_USERS, 3)
    assert get_match_rate(lists) > 0.8
    assert lists["cold"].all()
    model.save(tmp_path / "model.zip")
    loaded = dh.load(tmp_path / "model.zip")
    for context in None, BUY, {"action": "view"}:
        # The exposure is calibrated on lists without the users' own items, which a blend promotes.
        lists = loaded.recommend(KNOWN_USERS, context=context, exclude="all")
        assert (kind != "ratings") * 0.005 <= lists["item"].isin(NEW_ITEMS).mean() < 0.06
