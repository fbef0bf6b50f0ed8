"""`where`, `max_per`, `diversity` and per-user candidates equal the rule on the full ranking."""

import copy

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

import daskhoals as dh

LOG, CATALOG = make_shop()
VALUES, BUY = list_values(CATALOG), {"action": "buy"}
USERS = [0, 1, 2, 3, 999]  # The last one is unknown.
RULES = {"where": {"in_stock": True}, "max_per": {"category": 2, "brand": 1}, "diversity": 0.3}
ESTIMATORS = {
    "hoals": dh.HOALS(rank=8, n_iter=3),
    "item-knn": dh.ItemKNN(n_neighbors=20),
    "popular": dh.MostPopular(),
    "automatic": dh.AutoRecommender(target=BUY, max_trials=0),
}


@pytest.fixture(scope="module")
def tensor():
    return dh.from_dataframe(LOG, context="action", time="time").with_features(items=CATALOG)


@pytest.fixture(scope="module")
def models(tensor):
    return {name: copy.copy(estimator).fit(tensor) for name, estimator in ESTIMATORS.items()}


@pytest.fixture
def model(models):
    return copy.copy(models["hoals"])


def compute_unit_vectors(model):
    vectors = np.zeros((ITEM_COUNT, model.model_.decomposition.items.shape[1]))
    vectors[model.model_.item_ids.labels] = model.model_.decomposition.items
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-20)


def select_lists(model, full_rankings, n, rules):
    vectors = compute_unit_vectors(model)
    lists = {
        user: select_list(list(zip(rows["item"], rows["score"])), n, VALUES, vectors, **rules)
        for user, rows in full_rankings.groupby("user")
    }
    return {user: items for user, items in lists.items() if items}


@pytest.mark.parametrize("name", ESTIMATORS)
def test_rules_equal_brute_force_on_the_full_ranking(models, name):
    model, rng = models[name], np.random.default_rng(1)
    options = {"context": BUY}
    full_rankings = model.recommend(USERS, ITEM_COUNT, **options)
    for _ in range(25):
        rules = draw_rules(rng, CATALOG, model.model_.has_factors)
        n = int(rng.choice([1, 3, 10, 40]))

        actual = model.recommend(USERS, n, **options, **rules)

        assert group_items(actual) == select_lists(model, full_rankings, n, rules), rules
        merged = actual.merge(full_rankings, on=["user", "item"])
        np.testing.assert_array_equal(merged["score_x"], merged["score_y"])


@pytest.mark.parametrize("name", ["hoals", "item-knn"])
def test_candidates_of_each_user_equal_brute_force(models, name):
    model, rng = models[name], np.random.default_rng(2)
    full_rankings = model.recommend(USERS, ITEM_COUNT, BUY)
    for size in [3, 40, 300, 1500] * 3:
        # There are duplicates, seen items, unknown items and users who make no request.
        pairs, banned = (
            pd.DataFrame(
                {"user": rng.choice([*USERS, 7], count), "item": rng.integers(280, size=count)}
            )
            for count in (size, 100)
        )
        rules = draw_rules(rng, CATALOG, model.model_.has_factors)
        keys = pd.MultiIndex.from_frame(full_rankings[["user", "item"]])
        is_candidate, is_banned = (keys.isin(pd.MultiIndex.from_frame(p)) for p in (pairs, banned))

        actual = model.recommend(USERS, 8, BUY, items=pairs, banned=banned, **rules)

        eligible = full_rankings[is_candidate & ~is_banned]
        assert group_items(actual) == select_lists(model, eligible, 8, rules), rules
        merged = actual.merge(full_rankings, on=["user", "item"])
        np.testing.assert_allclose(merged["score_x"], merged["score_y"], atol=1e-5)


def test_rules_combine_with_floor_and_contexts_per_request(model):
    requests = pd.DataFrame({"user": [0, 1, 2, 999], "action": ["buy", "view", "buy", "cart"]})
    minimum = model.recommend(0, 120, {"action": "cart"}, None)["score"].iloc[-2:].mean()
    floor = {"action": {"cart": minimum}}
    every_pair = requests[["user"]].merge(pd.DataFrame({"item": range(ITEM_COUNT)}), how="cross")
    expected = select_lists(model, model.recommend(requests, ITEM_COUNT, floor=floor), 12, RULES)

    for items in None, every_pair:
        actual = model.recommend(requests, 12, floor=floor, items=items, **RULES)
        assert group_items(actual) == expected


def test_recommend_all_on_a_cluster_equals_recommend(model, client):
    pairs = LOG.assign(user=LOG["user"].to_numpy()[::-1])
    for items in None, pairs:
        actual = model.recommend_all(6, BUY, items=items, **RULES).compute()
        expected = model.recommend(range(120), 6, BUY, items=items, **RULES)
        pd.testing.assert_frame_equal(actual.reset_index(drop=True), expected)


def test_recommend_from_applies_the_rules(model):
    events = pd.DataFrame({"user": [500, 500, 1], "item": [3, 4, 5], "action": "view"})
    expected = select_lists(model, model.recommend_from(events, ITEM_COUNT), 10, RULES)

    assert group_items(model.recommend_from(events, **RULES)) == expected
    pairs = pd.DataFrame({"user": [500, 1], "item": [8, 9]})
    assert group_items(model.recommend_from(events, items=pairs)) == {500: [8], 1: [9]}
    with pytest.raises(dh.InputError, match="events has no column 'user'"):
        model.recommend_from([3], items=pairs)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_diversity_adds_categories_and_keeps_the_best_item(models, name):
    plain, diverse = (
        models[name].recommend(range(60), 6, diversity=diversity).merge(CATALOG, how="left")
        for diversity in (0, 0.7)
    )
    assert diverse.groupby("user")["category"].nunique().mean() > min(
        plain.groupby("user")["category"].nunique().mean() + 0.5, 5.5
    )
    assert group_items(diverse[diverse["rank"] == 1]) == group_items(plain[plain["rank"] == 1])
    assert len(diverse) == len(plain)


@pytest.mark.parametrize("method", ["similar_items", "related_items"])
def test_where_filters_item_neighbors(model, method):
    find_neighbors, column = getattr(model, method), method.removesuffix("_items")
    full_ranking = find_neighbors(16, ITEM_COUNT)[column]
    expected = [item for item in full_ranking if "sale" in VALUES[item]["tags"]][:5]

    assert find_neighbors(16, 5, where={"tags": "sale"})[column].tolist() == expected
    assert len(expected) == 5


def test_changed_attributes_apply_to_the_next_request(model):
    best, *others = model.recommend(0, 3, where={"in_stock": True})["item"]
    model.update(item_features=pd.DataFrame({"item": [best], "in_stock": [False]}))
    model.update(LOG[LOG["user"] == 50][:1])

    assert best not in model.recommend(0, 30, **RULES)["item"].tolist()
    assert model.recommend(0, 1, where={"in_stock": False})["item"].tolist() == [best]
    assert set(others) <= set(model.recommend(0, 5, where={"in_stock": True})["item"])


@pytest.fixture(scope="module")
def typed_model():
    table = pd.DataFrame(
        {
            "item": [0, 1, 2, 3],
            "category_id": pd.array([2**61 + 1, 2**61 + 2, 7, None], "Int64"),
            "size": pd.Categorical([38, 40, 40, None]),
            "stock": [0, 1, 5, 0],
            "is_new": [0, 1, 1, None],
            "price": np.array([19.99, -0.0, 0.0, np.nan], np.float32),
            "added": pd.to_datetime(["2025-01-01", "2025-02-01", "2025-03-01", None]).tz_localize(
                "Asia/Tokyo"
            ),
            "tags": [["a", "a"], ["a", "b"], [], None],
            "empty": None,
            "embedding": [[0.5]] * 4,
        }
    )
    log = pd.DataFrame({"user": 0, "item": [0, 1, 2, 3]})
    return dh.MostPopular().fit(dh.from_dataframe(log).with_features(items=table))


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ({"category_id": 2**61 + 1}, [0]),
        ({"category_id": np.array([7, 2**61 + 2])}, [1, 2]),
        ({"size": 40}, [1, 2]),
        ({"size": {"38", None}}, [0, 3]),
        ({"size": "unknown"}, []),
        ({"size": []}, []),
        ({"stock": slice(1, None)}, [1, 2]),
        ({"is_new": True}, [1, 2]),
        ({"price": 19.99}, [0]),
        ({"price": 0}, [1, 2]),
        ({"price": slice(None, np.float64(19.99))}, [0, 1, 2]),
        ({"price": np.nan}, [3]),
        ({"added": slice("2025-02-01", None)}, [1, 2]),
        ({"added": pd.Timestamp("2024-12-31 15:00", tz="UTC")}, [0]),
        ({"tags": "a"}, [0, 1]),
        ({"tags": None}, [2, 3]),
        ({"empty": slice(1, 2)}, []),
        ({"empty": None}, [0, 1, 2, 3]),
    ],
)
def test_where_compares_each_type(typed_model, where, expected):
    assert typed_model.recommend("new", where=where)["item"].tolist() == expected


def test_max_per_counts_a_repeated_tag_once_and_does_not_limit_missing_values(typed_model):
    assert typed_model.recommend("new", max_per={"tags": 2})["item"].tolist() == [0, 1, 2, 3]
    assert typed_model.recommend("new", max_per={"tags": 1})["item"].tolist() == [0, 2, 3]
    assert len(typed_model.recommend("new", max_per={"empty": 1})) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": "stock > 0"}, "where is 'stock > 0'"),
        ({"where": {"color": "red"}}, "no attribute 'color'"),
        ({"where": {"stock": True}}, r"slice\(1, None\)"),
        ({"where": {"stock": "many"}}, "Pass a number"),
        ({"where": {"stock": slice(0, 4, 2)}}, "no step"),
        ({"where": {"stock": [slice(0, 1)]}}, "one slice"),
        ({"where": {"stock": {"min": 1}}}, "a list of values, or a slice"),
        ({"where": {"tags": slice("a", "b")}}, "for numbers and times"),
        ({"where": {"added": "soon"}}, "Pass a time"),
        ({"where": {"embedding": 0.5}}, "holds vectors"),
        ({"max_per": "size"}, "max_per is 'size'"),
        ({"max_per": {"size": 0}}, r"max_per\['size'\] is 0"),
        ({"diversity": 1.5}, "diversity is 1.5"),
        ({"items": pd.DataFrame({"item": [1]})}, "items has no column 'user'"),
    ],
)
def test_invalid_rule_raises_input_error(typed_model, options, message):
    with pytest.raises(dh.InputError, match=message):
        typed_model.recommend([0], **options)


def test_where_without_attributes_raises_input_error():
    with pytest.raises(dh.InputError, match="with_features"):
        dh.MostPopular().fit(dh.from_dataframe(LOG)).recommend(0, where={"in_stock": True})


@pytest.mark.parametrize(
    ("events", "items"),
    [
        ({"item": 3, "action": "cart"}, [3]),
        ({"item": [3, 4], "action": "cart"}, [3, 4]),
        ([{"item": 3, "action": "cart"}, {"item": 4, "action": "cart", "page": "/"}], [3, 4]),
    ],
)
def test_recommend_from_accepts_dicts(model, events, items):
    expected = model.recommend_from(pd.DataFrame({"item": items, "action": "cart"}))
    pd.testing.assert_frame_equal(model.recommend_from(events), expected)


def test_malformed_dicts_raise_input_error(model):
    for events, message in [
        ({"item": [3, 4], "action": ["cart"]}, "lengths"),
        ([{"item": 3}, 4], "mixes dicts"),
        ({"sku": 3}, "no column 'item'"),
    ]:
        with pytest.raises(dh.InputError, match=message):
            model.recommend_from(events)
