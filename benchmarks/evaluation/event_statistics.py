"""The counts and item-item models that the peers of ``next_period`` share."""

from functools import cached_property

import numpy as np
import pandas as pd
from scipy.linalg import inv
from scipy.sparse import csr_array, csr_matrix, diags_array

from daskhoals.kernels.top_k import find_top_k_in_scores

USERS_PER_CHUNK = 250
COVISITATION_STEPS = 10
MAX_EASE_USERS = 7000


class EventStatistics:
    """Events in the order of time, with codes as IDs.

    An age is the fraction of the events that are later, so one half-life suits every log. A basket
    is the items of one user on one day.
    """

    def __init__(self, events):
        self.events = events
        self.users, self.items = events["user"].to_numpy(), events["item"].to_numpy()
        self.shape = self.users.max() + 1, self.items.max() + 1
        self.ages = 1 - events["time"].rank(method="max", pct=True).to_numpy()
        self.is_latest_of_pair = ~events.duplicated(["user", "item"], keep="last").to_numpy()
        self.seen = self.sum_by_pair(self.is_latest_of_pair)

    @cached_property
    def baskets(self):
        """For each event: whether it is its item's last in the basket, and the later baskets."""
        rows = self.events[["user", "item"]].assign(day=self.events["time"].dt.floor("D"))
        later_counts = rows.groupby("user")["day"].rank(method="dense", ascending=False) - 1
        return ~rows.duplicated(keep="last").to_numpy(), later_counts.to_numpy()

    @cached_property
    def later_pair_counts(self):
        """For the latest event of each pair, the number of the user's items that are later."""
        counts = pd.Series(self.is_latest_of_pair[::-1]).groupby(self.users[::-1]).cumsum()
        return counts.to_numpy()[::-1] - 1

    def sum_by_pair(self, weights):
        indices = self.users.astype(np.int32), self.items.astype(np.int32)
        weights = np.where(np.abs(weights) < 1e-12, 0, weights)  # Subnormal floats are slow.
        matrix = csr_array((weights.astype(np.float32), indices), self.shape)
        matrix.eliminate_zeros()
        return matrix

    def sum_by_item(self, weights):
        return np.bincount(self.items, weights, self.shape[1]).astype(np.float32)

    def decay_events(self, half_life):
        return 0.5 ** (self.ages / half_life)

    def count_recent_users(self, half_life):
        return self.sum_by_item(self.is_latest_of_pair * self.decay_events(half_life))

    def decay_by_step(self, decay):
        """Return each user's items, multiplied by `decay` for each later item of the user."""
        return self.sum_by_pair(self.is_latest_of_pair * decay**self.later_pair_counts)

    def decay_by_basket(self, decay):
        """Return each pair's baskets, multiplied by `decay` for each later basket of the user."""
        is_distinct, later_counts = self.baskets
        return self.sum_by_pair(is_distinct * decay**later_counts)

    def weight_pairs(self, half_life):
        """Return the logarithm of each pair's baskets, decayed by the age of the latest one."""
        decays = self.sum_by_pair(self.is_latest_of_pair * self.decay_events(half_life))
        return (self.decay_by_basket(1.0).log1p() * decays / np.float32(np.log(2))).tocsr()


def fit_covisitation(statistics, half_life, backward_weight):
    """Return how often each item follows another within a few events, with rows that sum to 1."""
    order = np.argsort(statistics.users, kind="stable")
    users, items = statistics.users[order], statistics.items[order]
    weights = statistics.decay_events(half_life)[order].astype(np.float32)
    shape = (statistics.shape[1],) * 2
    counts = csr_array(shape, dtype=np.float32)
    for distance in range(1, COVISITATION_STEPS + 1):
        sources, targets = items[:-distance], items[distance:]
        is_pair = (users[:-distance] == users[distance:]) & (sources != targets)
        values = weights[distance:][is_pair] / distance
        counts += csr_array((values, (sources[is_pair], targets[is_pair])), shape)
    counts += backward_weight * counts.T
    return (diags_array(1 / np.maximum(counts.sum(axis=1), 1e-12)) @ counts).tocsr()


def fit_ease(matrix, regularization, max_items):
    """Return the function from sparse queries to their dense scores under EASE (Steck 2019).

    With few users, the Woodbury identity gives the model of the whole catalog. Otherwise the model
    covers the `max_items` columns of `matrix` with the largest sums.
    """
    matrix = matrix[np.diff(matrix.indptr) > 0]
    user_count, item_count = matrix.shape
    if user_count < min(item_count, MAX_EASE_USERS):
        inverse = invert_gram_matrix(matrix @ matrix.T, regularization)
        columns = matrix.T.tocsr()
        chunks = (columns[start : start + 2000] for start in range(0, item_count, 2000))
        diagonal = 1 - np.concatenate([(chunk * (chunk @ inverse)).sum(axis=1) for chunk in chunks])

        def score_catalog(queries):
            projections = (queries @ columns).toarray() @ inverse @ matrix
            return projections / diagonal + queries * (1 - 1 / diagonal)

        return score_catalog

    items = np.argsort(-matrix.sum(axis=0))[:max_items]
    weights = invert_gram_matrix(matrix[:, items].T @ matrix[:, items], regularization)
    weights /= -weights.diagonal()
    np.fill_diagonal(weights, 0)

    def score_frequent_items(queries):
        scores = np.zeros(queries.shape, np.float32)
        scores[:, items] = queries[:, items] @ weights
        return scores

    return score_frequent_items


def invert_gram_matrix(gram, regularization):
    gram = gram.toarray()
    gram[np.abs(gram) < 1e-6] = 0  # Their products would be subnormal.
    gram[np.diag_indices_from(gram)] += regularization
    return np.ascontiguousarray(inv(gram, overwrite_a=True, check_finite=False, assume_a="pos"))


def fit_item_knn(matrix, neighbor_count=100):
    from implicit.nearest_neighbours import ItemItemRecommender

    unit_columns = matrix @ diags_array(np.maximum(matrix.sum(axis=0), 1) ** -0.5)
    model = ItemItemRecommender(neighbor_count + 1, num_threads=1)
    model.fit(csr_matrix(unit_columns, dtype=np.float64), show_progress=False)
    similarities = csr_array(model.similarity, dtype=np.float32)
    return similarities - diags_array(similarities.diagonal())


def fit_als(matrix):
    """Return the function from sparse queries to their dense scores under `implicit`'s ALS."""
    from implicit.cpu.als import AlternatingLeastSquares

    model = AlternatingLeastSquares(64, 30, 8, iterations=8, num_threads=1, random_state=0)
    model.fit(csr_matrix(matrix[np.diff(matrix.indptr) > 1]), show_progress=False)

    def score_catalog(queries):
        factors = model.recalculate_user(np.arange(queries.shape[0]), csr_matrix(queries))
        return factors @ model.item_factors.T

    return score_catalog


def split_users(users):
    return np.split(users, range(USERS_PER_CHUNK, len(users), USERS_PER_CHUNK))


def select_top_pairs(scores, count):
    """Return the rows and the columns of the `count` highest finite scores of each row, sorted."""
    scores = np.ascontiguousarray(scores, np.float32)
    columns, _ = find_top_k_in_scores(scores, min(count, scores.shape[1]))
    return (columns >= 0).nonzero()[0], columns[columns >= 0]
