"""The single-stage peers of ``next_period``. Each is tuned on the end of its training events.

A peer is built from an `EventStatistics`. Its `build_scorer` takes a task and one value of each
parameter in its `grid`, and returns the function from user codes to their dense scores.
"""

from functools import lru_cache, partial

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, diags_array

from benchmarks.evaluation.event_statistics import (
    EventStatistics,
    fit_covisitation,
    fit_ease,
    select_top_pairs,
    split_users,
)
from benchmarks.evaluation.logs import split_events
from benchmarks.evaluation.tasks import LIST_LENGTH, build_task, score_lists

VALIDATION_USERS = 1500
MAX_EASE_ITEMS = 5000


class Peer:
    def __init__(self, statistics):
        self.statistics = statistics
        popularity = statistics.count_recent_users(0.05)
        self.popularity = popularity / popularity.max()

    def make_lists(self, task, parameters):
        compute_scores, tables = self.build_scorer(task, **parameters), []
        for users in split_users(task.users):
            scores = compute_scores(users)
            if task.name == "new":
                scores[self.statistics.seen[users].nonzero()] = -np.inf
            elif task.name == "buy_again":
                scores[self.statistics.seen[users].toarray() == 0] = -np.inf
            elif task.name == "session":
                events = task.session_events[task.session_events["user"].isin(users)]
                scores[users.searchsorted(events["user"]), events["item"]] = -np.inf
            rows, items = select_top_pairs(scores, LIST_LENGTH)
            tables.append(pd.DataFrame({"user": users[rows], "item": items}))
        return pd.concat(tables)

    @classmethod
    def tune_and_recommend(cls, train, task):
        """Search each parameter in turn, starting from its first value, then refit on `train`."""
        earlier, later = split_events(train)
        validation = build_task(task.name, earlier, later, VALIDATION_USERS)
        peer = cls(EventStatistics(earlier))
        best, best_ndcg = {name: values[0] for name, values in cls.grid}, -1
        changes = [{name: value} for name, values in cls.grid for value in values[1:]]
        for change in [{}, *changes]:
            ndcg = score_lists(peer.make_lists(validation, best | change), validation)["ndcg"]
            if ndcg > best_ndcg:
                best, best_ndcg = best | change, ndcg
        return cls(EventStatistics(train)).make_lists(task, best)


class RecentPopularity(Peer):
    grid = (("half_life", (0.02, 0.001, 0.005, 0.1, 0.5, np.inf)),)

    def build_scorer(self, task, half_life):
        scores = self.statistics.count_recent_users(half_life)
        return lambda users: np.tile(scores, (len(users), 1))


class PurchaseCounts(Peer):
    """The number of a user's events or baskets with each item. The later item wins a tie."""

    grid = (("unit", ("baskets", "events")),)

    def build_scorer(self, task, unit):
        statistics = self.statistics
        weights = statistics.baskets[0] if unit == "baskets" else 1
        recency = statistics.is_latest_of_pair * (1 - statistics.ages) / 2
        counts = statistics.sum_by_pair(weights + recency)
        return lambda users: counts[users] + 1e-6 * self.popularity


class TimeWeightedEase(Peer):
    """EASE on decayed counts, plus the user's own items, scaled by recent popularity."""

    grid = (
        ("own_weight", (1, 0, 0.1)),
        ("query_half_life", (0.2, 0.05, 0.01, 1)),
        ("half_life", (0.5, 0.1, np.inf)),
        ("regularization", (100, 15, 600)),
        ("popularity_power", (0, 0.15, 0.4, 1)),
        ("popularity_weight", (1e-6, 0.03, 0.3, 3)),
        ("own_weight", (1, 0.3, 3)),
    )

    def __init__(self, statistics):
        super().__init__(statistics)
        self.fit = lru_cache(3)(self.fit)

    def fit(self, half_life, regularization):
        return fit_ease(self.statistics.weight_pairs(half_life), regularization, MAX_EASE_ITEMS)

    def build_scorer(
        self,
        task,
        own_weight,
        query_half_life,
        half_life,
        regularization,
        popularity_power,
        popularity_weight,
    ):
        statistics, score_queries = self.statistics, self.fit(half_life, regularization)
        queries = statistics.sum_by_pair(
            statistics.baskets[0] * (statistics.decay_events(query_half_life) + 1e-6)
        ).sqrt()
        queries = diags_array(1 / np.maximum(queries.max(axis=1).toarray(), 1e-9)) @ queries
        scales = self.popularity**popularity_power

        def compute_scores(users):
            scores = (score_queries(queries[users]) + own_weight * queries[users]) * scales
            return scores + popularity_weight * self.popularity

        return compute_scores


class TifuKnn(Peer):
    """TIFU-KNN (Hu et al. 2020): a user's decayed baskets, plus the mean of the nearest users'."""

    grid = (
        ("metric", ("euclidean", "cosine")),
        ("neighbor_count", (300, 30, 100, 900)),
        ("own_weight", (0.7, 0.2, 0.5, 0.9)),
        ("group_decay", (0.7, 0.4, 1)),
        ("basket_decay", (0.9, 0.7, 1)),
        ("group_count", (7, 3)),
    )

    def build_scorer(
        self, task, metric, neighbor_count, own_weight, group_decay, basket_decay, group_count
    ):
        statistics = self.statistics
        is_distinct, later_counts = statistics.baskets
        basket_counts = pd.Series(later_counts).groupby(statistics.users).transform("max") + 1
        group_sizes = np.maximum(basket_counts.to_numpy() / group_count, 1)
        groups = later_counts // group_sizes
        weights = group_decay**groups * basket_decay ** (
            later_counts - np.ceil(groups * group_sizes)
        )
        vectors = statistics.sum_by_pair(is_distinct * weights / basket_counts.to_numpy())
        neighbors = vectors[np.unique(statistics.users[basket_counts > 1])]
        squared_norms, columns = (neighbors * neighbors).sum(axis=1), neighbors.T.tocsr()

        def compute_scores(users):
            products = (vectors[users] @ columns).toarray()
            if metric == "cosine":
                similarities = products / np.sqrt(squared_norms)
            else:
                similarities = 2 * products - squared_norms
            # The nearest row is usually the user's own, so one more row is selected.
            pairs = select_top_pairs(similarities, neighbor_count + 1)
            shares = np.full(len(pairs[0]), len(users) / len(pairs[0]), np.float32)
            means = csr_array((shares, pairs), products.shape) @ neighbors
            return own_weight * vectors[users] + (1 - own_weight) * means + 1e-9 * self.popularity

        return compute_scores


class Covisitation(Peer):
    """The sum of the co-visitation rows of a session's items, decayed with each step back."""

    grid = (
        ("half_life", (0.3, 0.05, np.inf)),
        ("backward_weight", (1, 0.5, 0)),
        ("step_decay", (0.5, 0.25, 0.8)),
    )

    def __init__(self, statistics):
        super().__init__(statistics)
        self.fit = lru_cache(3)(partial(fit_covisitation, statistics))

    def build_scorer(self, task, half_life, backward_weight, step_decay):
        transitions, events = self.fit(half_life, backward_weight), task.session_events
        weights = step_decay ** events.groupby("user").cumcount(ascending=False)
        shape = events["user"].max() + 1, transitions.shape[0]
        queries = csr_array((weights.astype(np.float32), (events["user"], events["item"])), shape)
        return lambda users: queries[users] @ transitions + 1e-6 * self.popularity
