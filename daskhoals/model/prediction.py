"""The scores of (user, item) pairs, each in its own context."""

import numpy as np

from daskhoals.kernels.csr import look_up_values
from daskhoals.model.cold_scores import has_forecast
from daskhoals.model.contexts import Context
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.user_data import UserData

# With more pairs and more combinations than this, popularity is looked up for each pair, because
# building one scorer per context would dominate the time.
MIN_POPULARITY_LOOKUP_COUNT = 256


def predict_pairs(
    model: FittedModel,
    users: UserData,
    codes: np.ndarray,
    items: np.ndarray,
    levels: np.ndarray,
    default: Context | None = None,
) -> np.ndarray:
    """Score the pairs of the users `codes` and `items`.

    `levels` has the shape (pairs, context modes). A level of -1 is taken from `default`.
    """
    items, is_cold = np.where(model.known_items[items], items, -1), users.is_cold(codes)
    if model.predicts_ratings:
        if model.is_popularity_model:
            is_cold[:] = True
        elif model.shared.biases is None:
            is_cold |= items < 0  # The factors alone would rate it 0.
    scores, pending = np.empty(len(codes), np.float32), np.arange(len(codes))
    has_many_contexts = min(len(codes), len(model.combinations)) > MIN_POPULARITY_LOOKUP_COUNT
    if has_many_contexts and not (model.predicts_ratings or has_forecast(model)):
        combinations = model.contexts.find_combinations(levels)
        is_scored = (is_cold | model.is_popularity_model) & (combinations >= 0)
        is_scored &= model.combination_counts[combinations] > 0
        totals = look_up_values(model.popularity, combinations[is_scored], items[is_scored])
        scores[is_scored] = totals / (model.user_store.active_count or 1)
        pending = np.flatnonzero(~is_scored)
    for context, members in model.contexts.group_rows(levels[pending], default):
        rows = pending[members]
        for cold, indices in (False, rows[~is_cold[rows]]), (True, rows[is_cold[rows]]):
            if len(indices):
                scorer = model.get_scorer(context, "cold" if cold else "known")
                scores[indices] = scorer.score_pairs(users, codes[indices], items[indices])
    return scores
