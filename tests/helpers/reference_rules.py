"""The list rules by brute force, in plain Python on a full ranking, and a shop to apply them to."""

from collections import Counter

import numpy as np
import pandas as pd

import daskhoals as dh

ITEM_COUNT = 260


def make_shop():
    """Return a log and its catalog, which has missing values and lacks the last ten items."""
    rng, catalog = np.random.default_rng(0), dh.shop_catalog(ITEM_COUNT)
    catalog["in_stock"] = catalog["in_stock"].astype("boolean")
    catalog["price"] = catalog["price"].astype(np.float32)
    for column in "brand", "price", "in_stock", "tags":
        catalog[column] = catalog[column].mask(rng.random(ITEM_COUNT) < 0.1)
    return dh.shop_log(120, ITEM_COUNT, 30).compute(), catalog[:-10]


def list_values(catalog):
    """Return the set of values of each attribute by item. A missing value is an empty set."""

    def to_set(value):
        return set(value) if isinstance(value, list) else set() if pd.isna(value) else {value}

    rows = catalog.set_index("item").reindex(range(ITEM_COUNT)).to_dict("index")
    return {
        item: {name: to_set(value) for name, value in row.items()} for item, row in rows.items()
    }


def meets_condition(values, condition):
    if isinstance(condition, slice):
        low, high = condition.start or -np.inf, condition.stop or np.inf
        return any(low <= round(value, 2) <= high for value in values)
    return bool((values or {None}) & set(condition if isinstance(condition, list) else [condition]))


def select_list(ranking, n, values, vectors, where=None, max_per=None, diversity=0):
    """Apply the rules to `ranking`, a list of (item, score) from best to worst."""
    for name, condition in (where or {}).items():
        ranking = [pair for pair in ranking if meets_condition(values[pair[0]][name], condition)]
    if not ranking:
        return []
    items, scores = map(np.array, zip(*ranking))
    relevance = (scores - scores[0]) / max(scores[0] - scores[:100][-1], 1e-30)
    similarities, is_open = np.zeros(len(items)), np.ones(len(items), bool)
    selected, counts = [], Counter()
    while len(selected) < n and is_open.any():
        objective = (1 - diversity) * relevance - diversity * similarities
        best = np.where(is_open, objective, -np.inf).argmax()
        selected.append(int(items[best]))
        is_open[best] = False
        if diversity:
            similarities = np.maximum(similarities, vectors[items] @ vectors[items[best]])
        for name, limit in (max_per or {}).items():
            for value in values[items[best]][name]:
                counts[name, value] += 1
                if counts[name, value] == limit:
                    is_open &= [value not in values[item][name] for item in items]
    return selected


def draw_rules(rng, catalog, with_diversity=True):
    """Draw random `where`, `max_per` and `diversity` arguments."""
    prices = np.sort(rng.choice(catalog["price"].dropna(), 2)).astype(float).round(2).tolist()
    conditions = {
        "in_stock": [True, False, [True, None]][rng.integers(3)],
        "category": rng.choice(catalog["category"], 6).tolist(),
        "price": [slice(*prices), slice(prices[0], None), slice(None, prices[1])][rng.integers(3)],
        "tags": ["sale", ["eco", "gift"], None][rng.integers(3)],
    }
    return {
        "where": {name: value for name, value in conditions.items() if rng.random() < 0.25},
        "max_per": {
            name: int(rng.integers(1, 4))
            for name in ("brand", "category", "tags")
            if rng.random() < 0.4
        },
        "diversity": with_diversity * float(rng.choice([0, 0, 0.3, 0.8, 1])),
    }


def group_items(recommendations):
    return recommendations.groupby("user")["item"].agg(list).to_dict()
