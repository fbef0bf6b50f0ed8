"""Query and item vectors whose inner products are the dense scores, for a vector index."""

import math

import numpy as np
import pandas as pd

from daskhoals.errors import InputError
from daskhoals.model.cold_scores import compute_bias_coefficients
from daskhoals.model.contexts import Context, sum_level_weights
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.inputs import get_known_codes
from daskhoals.model.type_aliases import ContextSpec, Ids
from daskhoals.signals.counts import Counts
from daskhoals.signals.lifts import MAX_LIFT_LEVELS
from daskhoals.signals.trend import Trend


def build_item_vectors(model: FittedModel, context: ContextSpec) -> pd.DataFrame:
    """Return the search vectors, followed by the columns of the item bias.

    A model with trends has the bias of the average context, and what each level adds to it.
    """
    columns = [model.items.vectors.array]
    if _needs_context(model):
        if context is None and model.schema.context:
            raise InputError(
                "This model's item vectors include popularity, which depends on the context. "
                "Pass the context= of the queries, or {} for the average."
            )
        bias = model.get_scorer(model.contexts.parse_context(context)).item_bias
        columns += [bias, np.ones_like(bias)]
    elif model.get_signal(Trend):
        average = model.contexts.average
        columns.append(bias := model.get_scorer(average).item_bias)
        for axis, level in _list_levels(model):
            level_context = (*average[:axis], ((level, 1.0),), *average[axis + 1 :])
            columns.append(model.get_scorer(level_context).item_bias - bias)
    elif model.items.biases is not None:
        columns += [model.items.biases, np.ones_like(model.items.biases)]
    known = model.known_items
    return pd.DataFrame(np.column_stack(columns)[known], model.item_ids.labels[known], copy=False)


def build_query_vectors(
    model: FittedModel, users: Ids | None, context: ContextSpec
) -> pd.DataFrame:
    """Return the users' queries in `context`, with columns that match ``build_item_vectors``."""
    has_query = model.user_flags.has_interactions | model.user_flags.is_personalized
    if users is None:
        codes = np.flatnonzero(has_query)
        ids = model.user_ids.labels.take(codes)
    else:
        ids, codes = get_known_codes(model.user_ids, has_query, users, model.schema.user)
    parsed_context = model.contexts.parse_context(context)
    scorer = model.get_scorer(parsed_context)
    user_data, indices = model.take_users(codes), np.arange(len(codes))
    columns = [scorer.compute_queries(user_data, indices)]
    offsets = scorer.compute_user_offsets(user_data, indices)
    if _needs_context(model):
        columns += [np.ones_like(offsets), offsets]
    elif model.get_signal(Trend):
        columns.append(np.tile(_compute_coefficients(model, parsed_context), (len(codes), 1)))
    elif model.items.biases is not None:
        weight, base = compute_bias_coefficients(model, parsed_context)
        columns += [np.full_like(offsets, weight), offsets + np.float32(base)]
    return pd.DataFrame(np.column_stack(columns), pd.Index(ids, name=model.schema.user), copy=False)


def _needs_context(model: FittedModel) -> bool:
    """Whether the item bias is not a sum of one term for each context mode."""
    return not model.has_factors or model.get_signal(Counts) is not None


def _list_levels(model: FittedModel) -> list[tuple[int, int]]:
    """Return the axis and the code of each level that changes the item bias."""
    sizes = enumerate(map(len, model.contexts.levels))
    return [
        (axis, code) for axis, size in sizes if 1 < size <= MAX_LIFT_LEVELS for code in range(size)
    ]


def _compute_coefficients(model: FittedModel, context: Context) -> np.ndarray:
    """Return the coefficient in `context` of the average bias, and of each of `_list_levels`."""
    sums, coefficients = sum_level_weights(context), dict.fromkeys(_list_levels(model), 0.0)
    for axis, pairs in enumerate(context):
        for level, weight in pairs:
            if (axis, level) in coefficients:
                coefficients[axis, level] += weight * math.prod(sums[:axis] + sums[axis + 1 :])
    return np.array([math.prod(sums), *coefficients.values()], np.float32)
