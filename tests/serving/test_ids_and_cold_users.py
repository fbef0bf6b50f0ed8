import numpy as np
import pandas as pd
import pytest
from helpers.reference_scores import RandomRecommender

import daskhoals as dh

SHOP = pd.DataFrame(
    {"user": list("uvwxuvwx"), "item": list("bbbaaaab"), "action": ["buy"] * 4 + ["view"] * 4}
)
BUY = {"action": "buy"}


def fit_popularity(log, estimator=None, **options):
    return (estimator or RandomRecommender()).fit(dh.from_dataframe(log, **options))


@pytest.mark.parametrize(("action", "items"), [("buy", ["b", "a"]), ("view", ["a", "b"])])
def test_an_unknown_user_gets_popularity_in_the_context(action, items):
    lists = fit_popularity(SHOP, context="action").recommend(
        ["zed", "u"], context={"action": action}
    )
    assert lists["item"][:2].tolist() == items
    assert lists["score"][:2].tolist() == [0.75, 0.25]
    assert lists["cold"].tolist() == [True, True, False]


def test_banned_pairs_apply_to_unknown_users():
    banned = pd.DataFrame({"user": ["zed", "7"], "item": ["b", "a"]})
    lists = fit_popularity(SHOP, context="action").recommend(["zed", 7], context=BUY, banned=banned)
    assert lists["item"].tolist() == ["a", "b"]


def test_unused_categories_are_unknown():
    log = SHOP.astype(
        {"user": pd.CategoricalDtype([*"uvwx", "ghost"]), "item": pd.CategoricalDtype([*"abz"])}
    )
    lists = fit_popularity(log, context="action").recommend(["ghost", "u"], exclude=None)
    assert lists["cold"].tolist() == [True, True, False, False]
    assert set(lists["item"]) == {"a", "b"}


def test_labels_that_a_split_left_without_cells_are_unknown():
    log = pd.DataFrame({"user": [*"uuuvvv"], "item": [*"abcdde"], "time": [1, 2, 3, 7, 8, 9]})
    train, _ = dh.data.split_by_time(dh.from_dataframe(log, time="time"), cut=5)
    model = RandomRecommender().fit(train)
    for lists in model.recommend(["u", "v"]), model.recommend_all().compute():
        assert lists[["user", "item", "cold"]].to_numpy().tolist() == [
            ["v", i, True] for i in "abc"
        ]


@pytest.mark.parametrize(
    ("fitted", "requested_id"), [([7, 8], "7"), (["7", "x"], 7), ([7, 8], 7.0)]
)
@pytest.mark.parametrize("repeats", [1, 100])
def test_ids_match_by_normalized_string_and_are_returned_unchanged(fitted, requested_id, repeats):
    model = fit_popularity(pd.DataFrame({"user": fitted, "item": ["a", "b"]}))
    lists = model.recommend([requested_id] * repeats)
    assert (
        lists[["user", "item", "cold"]].to_numpy().tolist()
        == [[requested_id, "b", False]] * repeats
    )
    assert model.recommend(["07"])["cold"].all()


def test_large_ids_stay_exact():
    users = [-5, 2147483648, 9007199254740992, 9007199254740993]
    model = fit_popularity(pd.DataFrame({"user": users, "item": users[::-1]}))
    lists = model.recommend([*users, None], n=3)
    assert lists["user"][::3].tolist() == [*users, None]
    assert set(lists["item"][9:12].tolist()) == set(users[1:])
    assert model.recommend_all(1).compute()["user"].tolist() == users


def test_lists_are_never_padded():
    model = fit_popularity(pd.DataFrame({"user": [*"uvvvv"], "item": [*"abcde"]}))
    assert sorted(model.recommend("u", n=100)["item"]) == [*"bcde"]
    assert len(model.recommend("u", n=10**12)) == 4
    assert model.recommend("u", items=[*"abc"], banned=["c"])["item"].tolist() == ["b"]


def test_a_mode_derived_from_time_matches_any_level():
    days = pd.to_datetime(["2024-01-02", "2024-01-01", "2024-01-01"])  # A Tuesday, then Mondays.
    log = pd.DataFrame({"user": [*"uvw"], "item": [*"abb"], "time": days})
    model = fit_popularity(log, context="time.weekday")
    assert model.recommend("u", context={"weekday": "Monday"})["item"].tolist() == ["b"]
    assert len(model.recommend("u", exclude={"weekday": "Monday"})) == 2
    assert len(model.recommend("u", exclude={"weekday": "Sunday"})) == 2

    requests = pd.DataFrame({"user": "new", "time": ["2024-01-09", "2024-01-08", "2024-01-07"]})
    assert model.recommend(requests, n=1)["item"].tolist() == ["a", "b", "b"]
    with pytest.raises(dh.InputError, match="'Mon'"):
        model.recommend("u", context={"weekday": "Mon"})


def test_zeros_of_a_wide_table_are_not_seen_items():
    log = pd.DataFrame({"user": [*"uuv"], "item": [*"abc"], "view": 1, "buy": [0, 1, 0]})
    model = fit_popularity(log, value=["view", "buy"])
    assert sorted(model.recommend("u", context=BUY)["item"]) == ["a", "c"]
    assert model.recommend("u", context=BUY, exclude="all")["item"].tolist() == ["c"]
    assert model.recommend("new", context=BUY)["score"].tolist() == [0.5, 0, 0]


def test_unobserved_combination_uses_overall_popularity():
    log = pd.DataFrame({"user": [*"uvw"], "item": [*"abb"], "x": [0, 1, 1], "y": [0, 1, 1]})
    lists = fit_popularity(log, context=["x", "y"]).recommend("new", context={"x": 0, "y": 1})
    assert lists["item"].tolist() == ["b", "a"]


@pytest.mark.parametrize(
    "estimator", [RandomRecommender(), RandomRecommender(biased=True), dh.MostPopular()]
)
def test_unknown_labels_get_a_rating_on_the_ratings_scale(estimator):
    log = pd.DataFrame({"user": [*"uvwu"], "item": [*"aaab"], "stars": [5, 5, 4, 2]})
    model = fit_popularity(log, estimator, rating="stars")
    scores = model.predict(pd.DataFrame({"user": ["new", "u", "new"], "item": ["a", "no", "no"]}))
    expected = [(14 + 5 * 4) / (3 + 5), 4, 4]
    if biases := model.model_.decomposition.biases:
        expected = biases.mean + np.array([biases.items[0], biases.users[0], 0])
    np.testing.assert_allclose(scores, expected, rtol=1e-6)


@pytest.mark.parametrize("estimator", [RandomRecommender(), dh.MostPopular()])
def test_popularity_lookup_matches_the_per_context_scorer(estimator):
    rng = np.random.default_rng(0)
    log = pd.DataFrame(rng.integers([9, 4, 20, 20], size=(900, 4)), columns=["user", "item", *"xy"])
    model = fit_popularity(log[:600], estimator, context=["x", "y"])
    frame = log.assign(
        user=log["user"] + 3, item=log["item"].replace(0, 9), x=log["x"].replace(0, None)
    )
    pieces = [model.predict(frame[start : start + 100]) for start in range(0, 900, 100)]
    np.testing.assert_allclose(model.predict(frame), pd.concat(pieces), rtol=1e-5)


def test_half_life_decays_popularity():
    days = pd.to_datetime(["2024-01-01", "2024-01-01", "2024-01-21"])
    log = pd.DataFrame({"user": [*"uvw"], "item": [*"aab"], "time": days})
    lists = fit_popularity(log, dh.MostPopular(half_life="10D"), time="time").recommend("new")
    assert lists["item"].tolist() == ["b", "a"]
    np.testing.assert_allclose(lists["score"], [1 / 3, 0.5 / 3], rtol=1e-6)


def test_result_columns_get_a_suffix_on_name_collision():
    log = SHOP.rename(columns={"user": "rank", "item": "score"})
    lists = fit_popularity(log, user="rank", item="score").recommend("new")
    assert list(lists) == ["rank", "score", "score_", "rank_", "cold"]


def test_html_escapes_the_callers_text():
    text = "<script>x</script>"
    log = pd.DataFrame({text: [text], "item": [text]})
    for model in fit_popularity(log, user=text), dh.MostPopular(half_life=text):
        html = model._repr_mimebundle_()["text/html"]
        assert "<script>" not in html
        assert "&lt;script&gt;" in html
