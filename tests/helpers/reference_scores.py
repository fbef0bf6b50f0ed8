"""Estimators with random factors, and a dense oracle of their scores."""

import numpy as np
import pandas as pd

import daskhoals as dh
from daskhoals.estimators.base import Fit, Recommender
from daskhoals.kernels.decomposition import Biases, Decomposition
from daskhoals.kernels.objective import Objective

ACTIONS, DEVICES = ["buy", "cart", "view"], ["desk", "phone"]


class RandomRecommender(Recommender):
    def __init__(self, tucker=True, biased=False, rank=5, keep_history=True):
        self.tucker, self.biased, self.rank, self.keep_history = tucker, biased, rank, keep_history

    def _factorize(self, tensor):
        rng = np.random.default_rng(0)

        def draw_normal(*shape):
            return rng.normal(size=shape).astype(np.float32)

        order = len(tensor.shape)
        tucker = self.tucker and order > 2
        ranks = [self.rank, self.rank + 2, 2, 2][:order] if tucker else [self.rank] * order
        users, items, *contexts = map(draw_normal, tensor.shape, ranks)
        offsets = [draw_normal(size) for size in tensor.shape]
        biases = Biases(3.0, *offsets[:2], tuple(offsets[2:])) if self.biased else None
        core = draw_normal(*ranks) if tucker else None
        kind = "implicit" if tensor.implicit else "observed"
        objective = Objective(kind, 2.0 * tensor.implicit, 1.0, bias_damping=(2.0, 2.0))
        return Fit(Decomposition(users, items, tuple(contexts), core, biases), objective, [])


def make_events(n_users=30, n_items=70, n_rows=900, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "user": np.r_[np.arange(n_users), rng.integers(n_users, size=n_rows - n_users)],
            "item": [f"i{code % n_items:03}" for code in rng.permutation(n_rows)],
            "action": rng.choice(ACTIONS, n_rows, p=[0.2, 0.3, 0.5]),
            "device": rng.choice(DEVICES, n_rows),
            "stars": rng.integers(1, 6, n_rows).astype(float),
        }
    )


def as_tensor(log, **options):
    return dh.from_dataframe(log, context=["action", "device"], **options)


def compute_dense_scores(model):
    """Compute all scores, of shape (user, item, action, device), from the public factors."""
    factors = [factor.to_numpy().astype(float) for factor in model.factors_.values()]
    scores = np.einsum("pqrs,up,iq,ar,ds->uiad", model.core_.to_numpy(), *factors, optimize=True)
    if biases := model.model_.decomposition.biases:
        scores += biases.mean + sum(np.ix_(biases.users, biases.items, *biases.contexts))
    return scores


def get_level_weights(log, context):
    cells = log.drop_duplicates(["user", "item", "action", "device"])
    for mode, levels in ("action", ACTIONS), ("device", DEVICES):
        weights = (context or {}).get(mode, cells[mode].value_counts(normalize=True).to_dict())
        weights = {weights: 1} if isinstance(weights, str) else weights
        yield np.array([weights.get(level, 0) for level in levels])


def compute_context_scores(model, log, context):
    """Return the expected scores in `context` as a user x item DataFrame."""
    score_matrix = np.einsum(
        "uiad,a,d->ui", compute_dense_scores(model), *get_level_weights(log, context)
    )
    return pd.DataFrame(
        score_matrix, *(pd.Index(sorted(set(log[dim]))) for dim in ("user", "item"))
    )


def mask_pairs(score_matrix, pairs):
    """Return a copy of `score_matrix` with NaN at the user-item `pairs`."""
    score_matrix = score_matrix.copy()
    for user, item in zip(pairs["user"], pairs["item"]):
        score_matrix.loc[user, item] = np.nan
    return score_matrix


def assert_top_n(lists, score_matrix, n, by="user", result_column="item"):
    """Assert that `lists` holds the top `n` of each row of `score_matrix`, ignoring NaN."""
    for key, row in score_matrix.iterrows():
        top_rows, expected_scores = (
            lists[lists[by] == key],
            row.dropna().sort_values(ascending=False)[:n],
        )
        assert top_rows["rank"].tolist() == list(range(1, len(expected_scores) + 1))
        assert top_rows[result_column].is_unique
        np.testing.assert_allclose(top_rows["score"], expected_scores, rtol=1e-3, atol=1e-4)
        np.testing.assert_allclose(
            top_rows["score"], row[top_rows[result_column]], rtol=1e-3, atol=1e-4
        )
