"""The scores of a user about whom the model knows nothing."""

import math
from typing import TYPE_CHECKING

import numpy as np

from daskhoals.model.actions import Head, Part
from daskhoals.model.contexts import Context, sum_level_weights
from daskhoals.model.popularity import compute_mean_ratings, sum_over_contexts
from daskhoals.model.scoring import Scorer
from daskhoals.model.signal import ScoreTerm

if TYPE_CHECKING:
    from daskhoals.model.fitted_model import FittedModel


def build_popularity_scorer(model: FittedModel, context: Context) -> Scorer:
    """Score each item by the fraction of the users who have it in `context`.

    A model with heads for cold users scores by the item's predicted fraction of new users' events,
    times the fraction of the item's cells that are in `context`.
    """
    if not has_forecast(model):
        scores = _sum_popularity(model, context) / np.float32(model.user_store.active_count or 1)
    else:
        scores = np.zeros(model.n_items, np.float32)
        for head, part in model.action_index.select_heads(model.heads, "cold", context):
            scores += (
                part.weights
                * _get_forecast(model, head, part.action)
                * _sum_popularity(model, part.context)
            )
    return Scorer({}, model.items.vectors, scores)


def has_forecast(model: FittedModel) -> bool:
    """Return whether `model` predicts the items of new users."""
    return any(task == "cold" for task, _ in model.heads)


def build_rating_scorer(model: FittedModel, context: Context) -> Scorer:
    """Predict ratings from the item biases, or else from damped means."""
    if model.has_item_biases:
        weight, base = compute_bias_coefficients(model, context)
        assert model.items.biases is not None
        scores = (weight * model.items.biases + base).astype(np.float32)
    else:
        combination_weights = _compute_combination_weights(model, context)
        means, mean = compute_mean_ratings(model.popularity, combination_weights, model.n_items)
        weight = math.prod(sum_level_weights(context))
        scores, base = weight * means, weight * mean
    term = ScoreTerm()
    term.unknown_item_bias = base
    return Scorer({"bias": term}, model.items.vectors, scores)


def compute_bias_coefficients(model: FittedModel, context: Context) -> tuple[float, float]:
    """Return the factor of the user and item biases in `context`, and the sum of the others."""
    biases, sums = model.shared.biases, sum_level_weights(context)
    assert biases is not None
    levels, weight = model.contexts.sum_weighted_levels(context, biases.contexts), math.prod(sums)
    return weight, weight * float(biases.mean) + sum(
        float(level) * math.prod(sums[:axis] + sums[axis + 1 :])
        for axis, level in enumerate(levels)
    )


def _compute_combination_weights(model: FittedModel, context: Context) -> np.ndarray:
    """A context without any events uses the average context."""
    weights = model.contexts.compute_combination_weights(context)
    if weights[model.combination_counts > 0].any():
        return weights
    return model.contexts.compute_combination_weights(model.contexts.average)


def _sum_popularity(model: FittedModel, context: Context) -> np.ndarray:
    popularity, weights = model.popularity, _compute_combination_weights(model, context)
    return sum_over_contexts(popularity, popularity.values, weights, model.n_items)


def _get_forecast(model: FittedModel, head: Head, action: int) -> np.ndarray:
    """Return each item's predicted fraction of new users' events, over its popularity."""
    if ("forecast", action) not in model.cache:
        popularity, context = model.popularity, model.contexts.average
        is_known = model.action_index.combination_actions >= 0
        totals = sum_over_contexts(popularity, popularity.values, is_known, model.n_items)
        parts = {
            name: [Part(value, context, 1.0, action, context, head)]
            for name, value in head.weights.items()
        }
        logits = model.build_scorer(parts).item_bias.astype(float)
        odds = np.exp(logits - logits.max(initial=-np.inf)) * (totals > 0)
        fractions = np.maximum(odds / max(odds.sum(), 1e-300), 1e-20)
        forecast = np.divide(fractions, totals, out=np.ones(len(totals)), where=totals > 0)
        model.cache["forecast", action] = forecast.astype(np.float32)
    return model.cache["forecast", action]
