"""`evaluate` measures the lists that `recommend` gives under the same rules."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from helpers.reference_rules import draw_rules, group_items, list_values, make_shop, meets_condition

import daskhoals as dh

LOG, CATALOG = make_shop()
VALUES, VIEW = list_values(CATALOG), {"action": "view"}
VIEWS = LOG[LOG["action"] == "view"].drop_duplicates(["user", "item"]).drop(columns="time")
TEST, TRAIN = VIEWS.iloc[::4], VIEWS.drop(VIEWS.index[::4])
USERS_BY_ITEM = TRAIN.groupby("item")["user"].agg(set).to_dict()
METRICS = ["recall", "mrr", "novelty", "diversity"]


@pytest.fixture(scope="module")
def train():
    return dh.from_dataframe(TRAIN, context="action").with_features(items=CATALOG)


@pytest.fixture(scope="module")
def model(train):
    return dh.HOALS(rank=8, n_iter=3).fit(train)


def compute_metrics(items, relevant):
    users = [USERS_BY_ITEM.get(item, set()) for item in items]
    distances = [1 - len(a & b) / max(len(a) * len(b), 1) ** 0.5 for a, b in combinations(users, 2)]
    novelties = [-np.log2(max(len(group), 1) / TRAIN["user"].nunique()) for group in users]
    return {
        "recall": len(set(items) & set(relevant)) / len(relevant),
        "mrr": next((1 / rank for rank, item in enumerate(items, 1) if item in relevant), 0),
        "novelty": np.mean(novelties) if items else np.nan,
        "diversity": np.mean(distances or 0) if items else np.nan,
    }


@pytest.mark.parametrize("seed", range(8))
def test_metrics_equal_those_of_the_recommended_lists(model, train, seed):
    rng = np.random.default_rng(seed)
    rules, relevant = draw_rules(rng, CATALOG), TEST
    for name, condition in rules["where"].items():
        relevant = relevant[[meets_condition(VALUES[i][name], condition) for i in relevant["item"]]]
    if seed % 2:
        others = pd.DataFrame(rng.integers([120, 260], size=(3000, 2)), columns=["user", "item"])
        rules["items"] = pd.concat([TEST[["user", "item"]][::2], others]).drop_duplicates()
        relevant = relevant.merge(rules["items"])
    recommendations = model.recommend(range(120), 6, VIEW, **rules)
    lists = group_items(recommendations)
    expected = pd.DataFrame(
        compute_metrics(lists.get(user, []), items) for user, items in group_items(relevant).items()
    ).mean()

    actual = dh.evaluate(model, TEST, 6, METRICS, context=VIEW, **rules)
    filters = {"where": rules["where"], "items": rules.get("items")}
    from_table = dh.evaluate(recommendations, TEST, 6, METRICS, train=train, **filters)

    assert dict(actual) == pytest.approx(expected.to_dict())
    assert dict(from_table) == pytest.approx(expected.to_dict())
    assert actual.counts["excluded_rows"] == len(TEST) - len(relevant)


def test_candidate_pairs_apply_to_full_ranking_metrics_and_to_tables(model, train):
    items = list(range(0, 260, 3))
    pairs = pd.MultiIndex.from_product([range(120), items], names=["user", "item"]).to_frame(False)
    table = model.recommend(range(120), 50, VIEW)
    for source, options in (model, {}), (table, {"train": train}):
        actual, expected = (
            dh.evaluate(source, TEST, metrics="all", items=candidates, **options)
            for candidates in (pairs, items)
        )
        assert dict(actual) == pytest.approx(dict(expected))


def test_diversity_rule_raises_the_diversity_metric_on_a_cluster(model, client):
    plain, diverse = (dh.evaluate(model, TEST, metrics="all", diversity=d) for d in (0, 0.5))

    assert diverse["diversity"] > plain["diversity"]
    assert set(plain) - set(diverse) == {"auc", "rank"}
    assert plain.intervals().loc["novelty", "high"] > plain["novelty"] > 1


def test_inapplicable_metrics_and_rules_raise_input_error(model, train):
    table, without_history = model.recommend([0]), dh.MostPopular(keep_history=False).fit(train)
    for source, options, message in [
        (model, {"metrics": "auc", "max_per": {"brand": 1}}, "rank for every item"),
        (model, {"protocol": "paper", "where": {"in_stock": True}}, "Omit banned"),
        (table, {"diversity": 0.5}, "Omit them for a table"),
        (table, {"metrics": "novelty"}, "train="),
        (without_history, {"metrics": "novelty", "exclude": None}, "keep_history=True"),
    ]:
        with pytest.raises(dh.InputError, match=message):
            dh.evaluate(source, TEST, **options)
    assert np.isnan(dh.evaluate(without_history, TEST, metrics="all", exclude=None)["novelty"])
