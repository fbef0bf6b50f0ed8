"""How much more frequent an item is in a context level than overall."""

import math

import numpy as np

from daskhoals.model.contexts import Context, sum_level_weights
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.popularity import sum_over_contexts

# Added to both the observed and the expected count, so that a rare item has little lift.
LIFT_PSEUDO_COUNT = 3.0
# Each level of a mode up to this size has a lift, and adds a column to the exported vectors. Hours
# of the day qualify. A larger mode acts through the factors alone.
MAX_LIFT_LEVELS = 32


def sum_lifts(model: FittedModel, context: Context, axis: int) -> np.ndarray | float:
    """Return the logarithmic lifts of the levels that `context` names in the mode `axis`.

    The lifts of a mode average 0, so omitting the mode gives the average of its levels' scores.
    """
    if not context[axis] or not 1 < len(model.contexts.levels[axis]) <= MAX_LIFT_LEVELS:
        return 0.0
    sums = sum_level_weights(context)
    weights = np.zeros(len(model.contexts.levels[axis]), np.float32)
    for level, weight in context[axis]:
        weights[level] += weight * math.prod(sums[:axis] + sums[axis + 1 :])
    return np.einsum("l,li->i", weights, _get_lifts(model, axis))


def _get_lifts(model: FittedModel, axis: int) -> np.ndarray:
    """Return the cached (levels, items) lifts."""
    key = "lifts", axis, len(model.combinations)
    if key not in model.items.cache:
        popularity, fractions = model.popularity, model.contexts.level_fractions[axis]
        masks = (model.combinations[:, axis] == level for level in range(len(fractions)))
        observed = np.stack(
            [
                sum_over_contexts(popularity, popularity.values, mask, model.n_items)
                for mask in masks
            ]
        )
        shares = observed.sum(axis=1, dtype=float, keepdims=True)
        expected = observed.sum(axis=0) * (shares / max(shares.sum(), 1e-30)).astype(np.float32)
        lifts = np.log((observed + LIFT_PSEUDO_COUNT) / (expected + LIFT_PSEUDO_COUNT))
        model.items.cache[key] = lifts - np.einsum("l,li->i", fractions, lifts)
    return model.items.cache[key]
