"""`boost`, `temperature`, `only`, `where_not` and `max_per_user` against brute force."""

import copy
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from helpers.reference_rules import (
    ITEM_COUNT,
    draw_rules,
    group_items,
    list_values,
    make_shop,
    select_list,
)
from scipy.stats import chisquare

import daskhoals as dh

LOG, CATALOG = make_shop()
VALUES, BUY = list_values(CATALOG), {"action": "buy"}
USERS = [0, 1, 2, 999]  # The last one is unknown.
ESTIMATORS = {
    "hoals": dh.HOALS(rank=8, n_iter=3),
    "item-knn": dh.ItemKNN(n_neighbors=20),
    "popular": dh.MostPopular(),
}
CUT = LOG["time"].quantile(0.8)
TRAIN, TEST = LOG[LOG["time"] < CUT], LOG[LOG["time"] >= CUT]
STEERING = [
    {"boost": "price"},
    {"temperature": 0.5, "seed": 3},
    {"only": "all"},
    {"only": {"action": "view"}, "boost": "price", "temperature": 2, "max_per": {"brand": 1}},
    {"where_not": {"in_stock": False}, "temperature": 1, "diversity": 0.3},
]


@pytest.fixture(scope="module")
def models():
    tensor = dh.from_dataframe(TRAIN, context="action", time="time").with_features(items=CATALOG)
    return {name: copy.copy(estimator).fit(tensor) for name, estimator in ESTIMATORS.items()}


@pytest.fixture
def model(models):
    return models["hoals"]


def draw_boost(rng):
    """Draw boosts for a few or for most items, some of which are unknown."""
    items = rng.permutation(ITEM_COUNT + 20)[: rng.choice([3, 80, 270])]
    choices = [[1.2], [2, np.nan], [0.01, 0.5], [3, 1e6], rng.lognormal(size=50)][rng.integers(5)]
    return pd.Series(rng.choice(choices, len(items)), items)


def compute_boosted_ranks(ranking, boost):
    """Return ``rank / boost`` by item, in the boosted order."""
    ranks = pd.Series(ranking["rank"].to_numpy(), ranking["item"])
    return (ranks / boost.reindex(ranks.index).fillna(1)).sort_values(kind="stable")


def compute_unit_vectors(model):
    vectors = np.zeros((ITEM_COUNT, model.model_.decomposition.items.shape[1]))
    vectors[model.model_.item_ids.labels] = model.model_.decomposition.items
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-20)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_boost_equals_brute_force_on_the_full_ranking(models, name):
    model, rng = models[name], np.random.default_rng(0)
    vectors = compute_unit_vectors(model)
    for _ in range(20):
        rules, boost = draw_rules(rng, CATALOG, name == "hoals"), draw_boost(rng)
        n, filters = int(rng.choice([1, 3, 10, 40])), {"context": BUY, "where": rules.pop("where")}
        full_rankings, expected = model.recommend(USERS, ITEM_COUNT, **filters), {}
        for user, ranking in full_rankings.groupby("user"):
            pairs = list(zip(compute_boosted_ranks(ranking, boost).index, ranking["score"]))
            expected[user] = select_list(pairs, n, VALUES, vectors, **rules)

        actual = model.recommend(USERS, n, boost=boost, **filters, **rules)

        assert group_items(actual) == expected, rules
        merged = actual.merge(full_rankings, on=["user", "item"])
        np.testing.assert_allclose(merged["score_x"], merged["score_y"], atol=1e-5)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_large_boosts_obey_the_filters(models, name):
    model, rng = models[name], np.random.default_rng(2)
    boost = pd.Series(rng.choice([2, 101, 202, 1e3], 30), rng.permutation(ITEM_COUNT)[:30])
    pairs = pd.DataFrame({"user": rng.choice(USERS, 600), "item": rng.integers(260, size=600)})
    floor = {"action": {"buy": model.recommend(0, 90, BUY, None)["score"].iloc[-2:].mean()}}
    for filters in {"items": pairs}, {"banned": pairs}, {"floor": floor}, {"only": "all"}:
        full_rankings = model.recommend(USERS, ITEM_COUNT, **filters).groupby("user")
        expected = {
            user: compute_boosted_ranks(ranking, boost).index[:20].tolist()
            for user, ranking in full_rankings
        }
        assert group_items(model.recommend(USERS, 20, boost=boost, **filters)) == expected


def test_better_rank_wins_a_tie_of_boosted_ranks(model):
    plain = model.recommend(0)["item"].tolist()
    boosted = model.recommend(0, 6, boost={plain[9]: 2})["item"].tolist()
    assert boosted == [*plain[:5], plain[9]]


def test_boost_forms_agree_and_follow_changes(model):
    prices = CATALOG.set_index("item")["price"].astype(float)
    expected = model.recommend(USERS, boost="price")
    for boost in prices, prices.to_dict(), prices.rename(str).astype("Float64"):
        assert model.recommend(USERS, boost=boost).equals(expected)
    last_item = model.recommend(0, ITEM_COUNT)["item"].iloc[-1]
    prices[last_item] = 1e9
    assert model.recommend(0, 1, boost=prices)["item"].tolist() == [last_item]
    assert model.recommend(USERS, boost={}).equals(model.recommend(USERS))


@pytest.mark.parametrize("name", ESTIMATORS)
def test_propensities_follow_the_definition(models, name):
    model, rng = models[name], np.random.default_rng(1)
    for seed in range(12):
        boost, max_per = draw_boost(rng), draw_rules(rng, CATALOG)["max_per"]
        n, temperature = int(rng.choice([1, 10, 130])), rng.choice([0.05, 1, 30])
        options = {"boost": boost, "max_per": max_per, "temperature": temperature, "seed": seed}
        drawn = model.recommend(USERS[seed % 4], n, **options)

        ranks = compute_boosted_ranks(model.recommend(USERS[seed % 4], ITEM_COUNT), boost).to_dict()
        selectable, pool, counts = list(ranks), [], Counter()
        for item, propensity in zip(drawn["item"], drawn["propensity"]):
            pool = [other for other in pool if other in selectable] or selectable[: max(100, n)]
            weights = {
                other: (ranks[pool[0]] / ranks[other]) ** (1 / temperature) for other in pool
            }
            assert propensity == pytest.approx(weights[item] / sum(weights.values()))
            selectable.remove(item)
            for attribute, limit in max_per.items():
                counts.update((attribute, value) for value in VALUES[item][attribute])
                full = {
                    value for value in VALUES[item][attribute] if counts[attribute, value] == limit
                }
                selectable = [other for other in selectable if not full & VALUES[other][attribute]]
        assert len(drawn) == n or not selectable


@pytest.mark.parametrize("rules", [{}, {"diversity": 0.6, "max_per": {"category": 2}}])
def test_lists_occur_as_often_as_their_propensities_state(model, rules):
    user_count = 6000  # Unknown users share one ranking.
    lists = model.recommend(
        np.arange(user_count) + 1000, 2, items=range(5), temperature=1, boost={3: 2}, **rules
    )
    outcomes = pd.DataFrame(lists["item"].to_numpy().reshape(-1, 2))
    outcomes["probability"] = lists["propensity"].to_numpy().reshape(-1, 2).prod(axis=1)
    counts = outcomes.value_counts()
    assert len(counts) == 20
    assert chisquare(counts, user_count * counts.index.get_level_values(2)).pvalue > 0.001


@pytest.mark.parametrize("temperature", [0, 1e-9])
def test_low_temperature_gives_the_deterministic_list(model, temperature):
    rules = {"boost": "price", "max_per": {"brand": 2}, "diversity": 0.2}
    lists = model.recommend(USERS, temperature=temperature, **rules)
    assert lists.equals(model.recommend(USERS, **rules).assign(propensity=1.0))


def test_draws_depend_only_on_the_seed_and_the_id(model):
    def draw(users, seed=0):
        return model.recommend(users, temperature=1, seed=seed)["item"].tolist()

    assert draw([999, 5, 998]) == draw("999") + draw(5.0) + draw(998)
    assert draw(999) != draw(998)
    assert draw(5) != draw(5, seed=1)
    assert draw(5, seed=None) != draw(5, seed=None)
    requests = pd.DataFrame({"user": [5, 6], "action": ["view", "buy"]})
    singles = [model.recommend(requests[row : row + 1], temperature=1) for row in range(2)]
    assert model.recommend(requests, temperature=1).equals(pd.concat(singles, ignore_index=True))


def test_anonymous_sessions_have_separate_draws(models):
    lists = [
        models["popular"].recommend_from(
            {"item": item, "action": "view"}, exclude=None, temperature=1
        )
        for item in (1, 1, 2)
    ]
    assert lists[0].equals(lists[1])
    assert not lists[0].equals(lists[2])


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize(
    ("only", "actions"),
    [("all", ["view", "cart", "buy"]), ("context", ["buy"]), ({"action": "cart"}, ["cart"])],
)
def test_only_ranks_the_seen_items(models, name, only, actions):
    seen = TRAIN.loc[TRAIN["action"].isin(actions), ["user", "item"]].drop_duplicates()
    pairs = LOG[["user", "item"]][::2]
    for filters in {}, {"banned": pairs}, {"items": pairs}, {"where": {"in_stock": True}}:
        full_rankings = models[name].recommend(USERS, ITEM_COUNT, BUY, None, **filters)
        expected = full_rankings.merge(seen).groupby("user").head(4)

        actual = models[name].recommend(USERS, 4, BUY, "all", only=only, **filters)

        assert group_items(actual) == group_items(expected)
        np.testing.assert_allclose(actual["score"], expected["score"], atol=1e-5)


def test_only_in_a_session_ranks_its_items(model):
    session = {"item": [3, 4, 5], "action": ["buy", "view", "buy"]}
    assert set(model.recommend_from(session, only=BUY)["item"]) == {3, 5}


def test_where_not_excludes_the_items_that_meet_any_condition(model):
    categories = CATALOG["category"].unique()[:2].tolist()
    banned = CATALOG["item"][CATALOG["category"].isin(categories) | (CATALOG["price"] >= 60)]
    where_not = {"category": categories, "price": slice(60, None)}
    for method in model.recommend, model.similar_items, model.related_items:
        for where in None, {"in_stock": True}:
            actual = method([0, 1], where=where, where_not=where_not)
            assert actual.equals(method([0, 1], where=where, banned=banned))
            assert len(actual) == 20
            assert not actual.iloc[:, 1].isin(banned).any()


@pytest.mark.parametrize("options", STEERING)
def test_other_methods_use_the_lists_of_recommend(model, options):
    expected = model.recommend(np.unique(TRAIN["user"]), 5, BUY, **options)
    assert group_items(model.recommend_all(5, BUY, **options).compute()) == group_items(expected)
    session = TEST[TEST["user"] == TEST["user"].iloc[0]]
    alone, in_batch = (model.recommend_from(rows, 5, BUY, **options) for rows in (session, TEST))
    assert len(alone)
    assert group_items(alone).items() <= group_items(in_batch).items()

    test = pd.concat([TEST, TRAIN[::3].assign(action="buy", time=TEST["time"].max())])
    filters = {key: options[key] for key in options.keys() & {"only", "where_not"}}
    train = dh.from_dataframe(TRAIN, context="action").with_features(items=CATALOG)
    lists = model.recommend(test["user"].unique(), 5, BUY, **options)
    lists = lists[["user", "item", "rank"]]
    from_model = dh.evaluate(model, test, 5, "ndcg", context=BUY, **options)
    from_lists = dh.evaluate(lists, test, 5, "ndcg", context=BUY, train=train, **filters)
    assert from_model["ndcg"] == pytest.approx(from_lists["ndcg"])
    assert from_model["ndcg"] > 0


def test_evaluate_with_only_equals_candidate_pairs(model, client):
    test, metrics = TRAIN[::3].assign(time=TEST["time"].max()), ["ndcg", "auc"]
    pairs = TRAIN.query("action == 'cart'")[["user", "item"]]
    expected = dh.evaluate(model, test, 2, metrics, exclude=None, items=pairs)
    actual = dh.evaluate(model, test, 2, metrics, only={"action": "cart"})
    assert dict(actual) == pytest.approx(dict(expected))
    assert actual.counts == expected.counts


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize(("n", "limit"), [(2, 1), (5, 2), (30, 3)])
def test_max_per_user_equals_one_greedy_pass(models, name, n, limit):
    items = np.unique(TRAIN["item"])[:40]
    pairs = models[name].likeliest_users(items, 1000, BUY, favor_active=False)
    expected, counts = [], Counter()
    for pair in pairs.sort_values("score", ascending=False, kind="stable").itertuples():
        if counts["item", pair.item] < n and counts["user", pair.user] < limit:
            counts.update([("item", pair.item), ("user", pair.user)])
            expected.append((pair.item, counts["item", pair.item], pair.user))

    actual = models[name].likeliest_users(items, n, BUY, favor_active=False, max_per_user=limit)

    assert list(zip(actual["item"], actual["rank"], actual["user"])) == sorted(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"boost": {3: 0}}, "item 3 is 0.0"),
        ({"boost": {3: -1}}, "above 0"),
        ({"boost": {3: np.inf}}, "finite"),
        ({"boost": {3: "high"}}, "a number for each item"),
        ({"boost": pd.Series([2, 3], [3, "3"])}, r"several values for the items \[3\]"),
        ({"boost": [1, 2]}, "not a list"),
        ({"boost": "brand"}, "brand"),
        ({"temperature": -1}, "temperature is -1"),
        ({"temperature": 1, "seed": 0.5}, "seed is 0.5"),
        ({"only": [3, 4]}, "items="),
        ({"only": {"action": "steal"}}, "not a level"),
        ({"where_not": ["brand"]}, "where_not"),
    ],
)
def test_invalid_arguments_are_named(model, options, message):
    with pytest.raises(dh.InputError, match=message):
        model.recommend(0, **options)


def test_similar_users_omit_banned_users(model):
    neighbors = model.similar_users(0, 4)["similar"].tolist()
    assert model.similar_users(0, 3, banned=neighbors[0])["similar"].tolist() == neighbors[1:]


@pytest.mark.parametrize("events", [[5, 6], {"item": 5}, pd.DataFrame({"user": [1], "item": 5})])
def test_session_without_actions_gets_an_example_with_them(model, events):
    with pytest.raises(dh.InputError, match=r"no column 'action'.*\[\{'item': ..., 'action'"):
        model.recommend_from(events)


def test_arguments_that_do_not_apply_are_rejected(model):
    with pytest.raises(dh.InputError, match="max_per_user is 0"):
        model.likeliest_users([1, 2], max_per_user=0)
    with pytest.raises(dh.InputError, match="boost"):
        dh.evaluate(model, TEST, metrics="auc", boost="price")
    with pytest.raises(dh.InputError, match="train="):
        dh.evaluate(model.recommend(0), TEST, only="all")
    with pytest.raises(dh.InputError, match="keep_history"):
        dh.MostPopular(keep_history=False).fit(dh.from_dataframe(LOG)).recommend(
            0, exclude=None, only="all"
        )
