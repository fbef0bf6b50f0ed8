"""The LightGBM peer of ``next_period``: candidates from six sources, ranked by lambdarank trees."""

import numpy as np
import pandas as pd

from benchmarks.evaluation.event_statistics import (
    EventStatistics,
    fit_als,
    fit_covisitation,
    fit_ease,
    fit_item_knn,
    select_top_pairs,
    split_users,
)
from benchmarks.evaluation.logs import split_events
from benchmarks.evaluation.tasks import LIST_LENGTH, build_task

CANDIDATES_PER_SOURCE = 40
OWN_CANDIDATES = 150
TRAINING_PERIODS = 3
TRAINING_USERS = 2000  # In each period.
MAX_EASE_ITEMS = 3500
HALF_LIVES = (0.002, 0.01, 0.05, 0.25)
TREE_COUNT = 150
TREE_PARAMETERS = {
    "objective": "lambdarank",
    "learning_rate": 0.05,
    "num_leaves": 31,
    "min_data_in_leaf": 100,
    "lambda_l2": 10,
    "feature_fraction": 0.6,
    "max_bin": 63,
    "force_col_wise": True,
    "num_threads": 1,
    "seed": 0,
    "verbose": -1,
}


def fit_sources(statistics):
    """Return, for each source of candidates, the function from user codes to dense scores."""
    pairs = statistics.weight_pairs(half_life=0.5)
    latest_items = statistics.decay_by_step(0.7)
    score_als, score_ease = fit_als(pairs), fit_ease(pairs, 100, MAX_EASE_ITEMS)
    similarities = fit_item_knn(statistics.seen)
    transitions = fit_covisitation(statistics, half_life=0.3, backward_weight=0.5)
    popularity = statistics.count_recent_users(0.02)
    return {
        "als": lambda users: score_als(pairs[users]),
        "ease": lambda users: score_ease(pairs[users]),
        "knn": lambda users: (pairs[users] @ similarities).toarray(),
        "covisitation": lambda users: (latest_items[users] @ transitions).toarray(),
        "popularity": lambda users: np.tile(popularity, (len(users), 1)),
    }


def compute_pair_features(statistics):
    is_distinct, later_basket_counts = statistics.baskets
    is_latest, events = statistics.is_latest_of_pair, statistics.events
    days = ((events["time"].max() - events["time"]) / pd.Timedelta("1D")).to_numpy()
    weights = {
        "events": np.ones(len(events)),
        "baskets": is_distinct,
        "recency": is_latest / (1 + days),
        "basket_recency": is_latest / (1 + later_basket_counts),
        "step_recency": is_latest / (1 + statistics.later_pair_counts),
    }
    weights |= {
        f"baskets_{decay}": is_distinct * decay**later_basket_counts for decay in (0.7, 0.95)
    }
    weights |= {f"events_{life}": statistics.decay_events(life) for life in HALF_LIVES[1:]}
    if "action" in events:
        actions = pd.get_dummies(events["action"], prefix="action")
        weights |= {name: column.to_numpy() for name, column in actions.items()}
    return {f"pair_{name}": statistics.sum_by_pair(values) for name, values in weights.items()}


def compute_item_features(statistics):
    user_counts = statistics.seen.sum(axis=0)
    features = {"item_users": user_counts / user_counts.sum()}
    previous = features["item_users"]
    for half_life in reversed(HALF_LIVES):
        counts = statistics.sum_by_item(statistics.baskets[0] * statistics.decay_events(half_life))
        shares = counts / counts.sum()
        features[f"item_share_{half_life}"] = shares
        features[f"item_trend_{half_life}"] = shares / (previous + 1e-9)
        previous = shares
    ages = pd.Series(statistics.ages).groupby(statistics.items).agg(["min", "max"])
    ages = ages.reindex(range(statistics.shape[1]))
    return features | {
        "item_latest_age": ages["min"].to_numpy(),
        "item_first_age": ages["max"].to_numpy(),
        "item_repeat_rate": (statistics.sum_by_item(statistics.baskets[0]) + 1) / (user_counts + 1),
    }


def compute_user_features(statistics, pair_features):
    item_counts = statistics.seen.sum(axis=1)
    return {
        "user_items": item_counts,
        "user_repeat_rate": pair_features["pair_baskets"].sum(axis=1) / np.maximum(item_counts, 1),
        "user_recency": pair_features["pair_recency"].max(axis=1).toarray(),
        "user_recent_events": pair_features["pair_events_0.05"].sum(axis=1),
    }


def build_candidates(events, task):
    """Return a table of features, indexed by the (user, item) candidates of the task's users."""
    statistics = EventStatistics(events)
    sources, pair_features = fit_sources(statistics), compute_pair_features(statistics)
    item_features = compute_item_features(statistics)
    user_features = compute_user_features(statistics, pair_features)
    tables = []
    for users in split_users(task.users):
        seen = statistics.seen[users].nonzero()
        scores = {name: compute_scores(users) for name, compute_scores in sources.items()}
        is_candidate = np.zeros((len(users), statistics.shape[1]), bool)
        for source_scores in scores.values():
            if task.name == "new":
                source_scores[seen] = -np.inf
            is_candidate[select_top_pairs(source_scores, CANDIDATES_PER_SOURCE)] = True
        if task.name == "repeats":
            own_scores = np.full(is_candidate.shape, -np.inf, np.float32)
            own_scores[seen] = pair_features["pair_baskets_0.95"][users].toarray()[seen]
            is_candidate[select_top_pairs(own_scores, OWN_CANDIDATES)] = True

        rows, items = is_candidate.nonzero()
        table = {name: values[items] for name, values in item_features.items()}
        table |= {name: values[users[rows]] for name, values in user_features.items()}
        if task.name == "repeats":
            table |= {name: values[users][rows, items] for name, values in pair_features.items()}
        for name, source_scores in scores.items():
            table[name] = source_scores[rows, items]
            table[f"{name}_relative"] = table[name] / (source_scores.max(axis=1)[rows] + 1e-9)
            table[f"{name}_rank"] = pd.Series(-table[name]).groupby(rows).rank().to_numpy()
        index = pd.MultiIndex.from_arrays([users[rows], items], names=["user", "item"])
        tables.append(pd.DataFrame(table, index, dtype=np.float32))
    return pd.concat(tables)


def fit_and_recommend(train, task):
    """Train the ranker on the last periods of `train`, each with features of earlier events."""
    import lightgbm

    tables, labels, group_sizes, earlier = [], [], [], train
    for _ in range(TRAINING_PERIODS):
        earlier, later = split_events(earlier)
        period_task = build_task(task.name, earlier, later, TRAINING_USERS)
        table = build_candidates(earlier, period_task)
        is_relevant = table.index.isin(pd.MultiIndex.from_frame(period_task.relevant_pairs))
        users = table.index.get_level_values("user")
        has_hit = users.isin(users[is_relevant])  # Other lists have no gradient.
        tables.append(table[has_hit])
        labels.append(is_relevant[has_hit])
        group_sizes.append(np.unique_counts(users[has_hit]).counts)

    features = pd.concat(tables, ignore_index=True)
    dataset = lightgbm.Dataset(features, np.concatenate(labels), group=np.concatenate(group_sizes))
    ranker = lightgbm.train(TREE_PARAMETERS, dataset, TREE_COUNT)
    table = build_candidates(train, task).reindex(columns=features.columns)
    lists = table.index.to_frame(index=False).assign(score=ranker.predict(table, num_threads=1))
    return lists.sort_values("score", ascending=False).groupby("user").head(LIST_LENGTH)
