"""Query and item vectors whose inner products are the scores, for a vector index."""

import numpy as np
import pandas as pd

from daskhoals.errors import InputError
from daskhoals.serving.inputs import get_known_codes
from daskhoals.serving.model import FittedModel
from daskhoals.serving.type_aliases import ContextSpec, Ids


def build_item_vectors(model: FittedModel, context: ContextSpec) -> pd.DataFrame:
    """Return the item factor, extended by a bias and a constant column if there are biases.

    A time-aware model has unit rows, followed by its trend columns and each context level's lift.
    """
    vectors, biases = model.search_vectors, model.decomposition.biases
    bias = biases.items if biases else None
    if time_scores := model.time_scores:
        time_bias = time_scores.item_vectors.bias
        if not _has_context_dependent_bias(model):
            lifts = [
                time_scores.compute_lift(model.popularity, axis, level)
                for axis, level in time_scores.lift_levels
            ]
            if content_vectors := model.content_vectors:
                time_bias = content_vectors.replace_new_biases(time_bias)
                lifts = [content_vectors.replace_new_biases(lift, scale=0) for lift in lifts]
            vectors = np.column_stack([vectors, time_bias, *lifts])
    if _has_context_dependent_bias(model):
        if context is None and model.schema.context:
            raise InputError(
                "This model's item vectors include popularity, which depends on the context. "
                "Pass the context= of the queries, or {} for the average."
            )
        bias = model.get_scorer(model.contexts.parse_context(context)).item_bias
    if bias is not None:
        vectors = np.column_stack([vectors, bias, np.ones_like(bias)])
    known = model.known_items
    return pd.DataFrame(vectors[known], model.item_ids.labels[known], copy=False)


def build_query_vectors(
    model: FittedModel, users: Ids | None, context: ContextSpec
) -> pd.DataFrame:
    """Return the users' queries in `context`, with columns that match ``build_item_vectors``."""
    has_query = model.users.has_interactions | model.users.is_warm
    if users is None:
        codes = np.flatnonzero(has_query)
        ids = model.user_ids.labels.take(codes)
    else:
        ids, codes = get_known_codes(model.user_ids, has_query, users, model.schema.user)
    parsed_context = model.contexts.parse_context(context)
    scorer = model.get_scorer(parsed_context)
    vectors, offsets = (
        scorer.compute_queries(model.users, codes),
        scorer.compute_user_offsets(model.users, codes),
    )
    if _has_context_dependent_bias(model):
        vectors = np.column_stack([vectors, np.ones_like(offsets), offsets])
    elif model.time_scores:
        lift_coefficients = model.time_scores.compute_lift_coefficients(parsed_context)
        coefficients = np.append(np.float32(scorer.time_scale), lift_coefficients)
        vectors = np.column_stack([vectors, np.tile(coefficients, (len(vectors), 1))])
    elif model.decomposition.biases:
        weights = np.full_like(offsets, scorer.user_weight)
        vectors = np.column_stack([vectors, weights, offsets + np.float32(scorer.base)])
    return pd.DataFrame(vectors, pd.Index(ids, name=model.schema.user), copy=False)


def _has_context_dependent_bias(model: FittedModel) -> bool:
    return model.reranker is not None or not model.is_personalized
