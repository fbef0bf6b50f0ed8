"""Decomposition of a score into the contributions of the user's observed entries."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from daskhoals.errors import InputError
from daskhoals.kernels.item_lists import take_users
from daskhoals.ranking.signals import invert_norms, split_score
from daskhoals.serving.content_scores import ContentScorer
from daskhoals.serving.inputs import as_ids, get_known_codes
from daskhoals.serving.model import FittedModel
from daskhoals.serving.results import to_frame
from daskhoals.serving.type_aliases import ContextSpec

# A residual below this fraction of the total absolute contribution is float32 rounding error, and
# is not reported.
RESIDUAL_TOLERANCE = 1e-5


def explain_score(
    model: FittedModel, user: Hashable, item: Hashable, context: ContextSpec
) -> pd.DataFrame:
    """Return one row per term of the score of `user` and `item` in `context`."""
    model.require_history("An explanation")
    user_data, users = model.get_users(as_ids(user, "user"))
    assert user_data.cells is not None
    items = get_known_codes(model.item_ids, model.known_items, item, model.schema.item)[1]
    if len(users) != 1 or len(items) != 1:
        raise InputError("explain takes one user and one item. Call it once for each pair.")
    parsed_context = model.contexts.parse_context(context)
    cold = user_data.is_cold(users)[0]
    levels = np.full((1, len(parsed_context)), -1)
    score = float(model.predict(users, items, levels, parsed_context, user_data)[0])

    cells = take_users(user_data.cells, users)
    if cold or not (model.is_personalized or model.reranker):
        contributions = np.zeros(0, np.float32)
        other_terms = {"bias" if model.predicts_ratings else "popularity": score}
    elif not len(cells.items):
        contributions, other_terms = np.zeros(0, np.float32), {"attributes": score}
    else:
        scorer, contributions = (
            model.get_scorer(parsed_context),
            np.zeros(len(cells.items), np.float32),
        )
        if model.is_personalized:
            row = user_data.rows[users[0]]
            vectors = model.get_context_vectors(scorer.context or parsed_context)
            contributions += scorer.scale * model.fold_in.compute_contributions(
                cells, row, int(items[0]), vectors
            )
        trend = 0.0
        inner = scorer.inner if isinstance(scorer, ContentScorer) else scorer
        if scorer.time_weights is not None:
            code = int(items[0])
            # Both cosines divide by norms, which the contributions to the factors' score lack.
            norms = np.linalg.norm(row), np.linalg.norm(model.decomposition.items[code])
            contributions *= invert_norms(np.array(norms)).prod()
            contributions, trend = split_score(
                cells, contributions, inner.items, code, scorer.time_weights, scorer.time_scale
            )
        if isinstance(scorer, ContentScorer):
            contributions, trend = scorer.extend_contributions(
                user_data, int(users[0]), int(items[0]), contributions
            )
        if scorer.score_adjustment:
            contributions += scorer.score_adjustment.compute_contributions(cells, int(items[0]))
        bias = float(scorer.item_bias[items[0]] + scorer.compute_user_offsets(user_data, users)[0])
        bias += trend
        other_terms = {"trend" if model.trends else "bias": bias} if bias else {}
        residual = score - bias - float(contributions.sum(dtype=np.float64))
        if abs(residual) > RESIDUAL_TOLERANCE * (np.abs(contributions).sum() + abs(bias)):
            other_terms["rest"] = residual

    # The rows of other_terms contain the explained item, and nulls in the other event columns.
    rows = np.r_[np.argsort(-contributions, kind="stable"), np.full(len(other_terms), -1)]

    def build_column(values: np.ndarray | pd.Index) -> ExtensionArray:
        return pd.array(values).take(rows, allow_fill=True)

    codes = np.r_[cells.items[rows[rows >= 0]], np.repeat(items, len(other_terms))]
    ids = {model.schema.item: model.item_ids.labels.array.take(codes)}
    for mode, level_codes in zip(model.schema.context, model.combinations[cells.contexts].T):
        ids[mode] = build_column(model.labels[mode].take(level_codes).to_numpy())
    if model.schema.time and cells.times is not None:
        times = pd.DatetimeIndex(cells.times.view("M8[s]"), tz="UTC")
        ids[model.schema.time] = build_column(times.tz_convert(model.schema.timezone))
    return to_frame(
        ids,
        {
            model.schema.value_name or "value": np.r_[cells.values, np.float32("nan")][rows],
            "source": pd.array(["event"] * len(contributions) + list(other_terms), dtype="str"),
            "contribution": np.r_[contributions[rows[rows >= 0]], list(other_terms.values())],
        },
    )
