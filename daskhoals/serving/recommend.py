"""Prediction and top-N recommendation by ID, in the calling process."""

import numpy as np
import pandas as pd

from daskhoals.kernels.item_lists import take_users
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.inputs import as_column, as_frame, as_ids, is_table
from daskhoals.model.prediction import predict_pairs
from daskhoals.model.type_aliases import ContextSpec, ExcludeSpec, IdArray, Ids, Table
from daskhoals.model.user_data import UserData
from daskhoals.serving.filters import Filters
from daskhoals.serving.results import build_result_frame
from daskhoals.validation import check_integer


def predict(model: FittedModel, frame: Table, context: ContextSpec) -> pd.Series:
    """Score each row of `frame`. `context` supplies the levels that a row does not specify."""
    default = model.contexts.parse_context(context)
    pairs = as_frame(model, frame, "The frame", model.dims[:2])
    user_data, users = model.get_users(pairs[model.schema.user])
    items = model.item_ids.get_codes(pairs[model.schema.item])
    scores = predict_pairs(
        model, user_data, users, items, model.contexts.encode_rows(pairs), default
    )
    return pd.Series(scores, pairs.index, name="score")


def read_requests(
    model: FittedModel, users: Ids | Table
) -> tuple[dict[str, IdArray], np.ndarray | None]:
    """Return the columns that identify each request, and the level codes if `users` is a table."""
    name = model.schema.user
    if not is_table(users):
        return {name: as_column(as_ids(users, "users"))}, None
    frame = as_frame(model, users, "The frame of requests", [name])
    column_names = [
        name,
        *model.schema.context,
        *([str(model.schema.time)] if model.schema.derived else []),
    ]
    request_columns = {
        column: frame[column].array for column in column_names if column in frame.columns
    }
    return request_columns, model.contexts.encode_rows(frame)


def recommend(
    model: FittedModel, users: Ids | Table, n: int, context: ContextSpec, filters: Filters
) -> pd.DataFrame:
    """Return the top `n` items for each request in `users`."""
    check_exclusion_history(model, filters.exclude)
    request_columns, levels = read_requests(model, users)
    user_data, codes = model.get_users(request_columns[model.schema.user])
    return recommend_for_codes(
        model, user_data, codes, request_columns, levels, n, context, filters
    )


def check_exclusion_history(model: FittedModel, exclude: ExcludeSpec) -> None:
    """Raise ``InputError`` if `exclude` requires a history that the model did not store."""
    if exclude is not None:
        model.check_history("Filtering by seen items", ", or pass exclude=None and only=None")


def recommend_for_codes(
    model: FittedModel,
    users: UserData,
    codes: np.ndarray,
    request_columns: dict[str, IdArray],
    levels: np.ndarray | None,
    n: int,
    context: ContextSpec,
    filters: Filters,
    returns_ids: bool = True,
) -> pd.DataFrame:
    """Return the top `n` items for the rows `codes` of `users`, which may be fold-in users.

    `levels` holds the level codes of each request, or is None if all requests use `context`.
    Without `returns_ids`, the result omits `request_columns`.
    """
    n, default = check_integer("n", n, minimum=1), model.contexts.parse_context(context)
    cold, ids = users.is_cold(codes), request_columns[model.schema.user]
    banned = filters.get_banned_items(model, ids)
    if candidates := filters.get_candidate_items(model, ids):
        n = min(n, int(np.diff(candidates.indptr).max(initial=1)))
    if not returns_ids and users.cells and filters.rules and filters.rules.sampling:
        # All anonymous users have one ID, so their items determine their draws instead.
        ids = as_column([str(np.unique(take_users(users.cells, codes).items).tolist())])
    if levels is None or not len(codes):
        top = filters.make_ranker(model, default, bool(cold.any())).find_top_items(
            users, codes, n, banned, True, candidates, ids
        )
    else:
        group_results, order = [], []
        for group_context, rows in model.contexts.group_rows(levels, default):
            ranker = filters.make_ranker(model, group_context, bool(cold[rows].any()))
            group_banned, group_candidates = (
                pairs and pairs.take_rows(rows) for pairs in (banned, candidates)
            )
            group_results.append(
                ranker.find_top_items(
                    users, codes[rows], n, group_banned, True, group_candidates, ids[rows]
                )
            )
            order.append(rows)
        inverse_order = np.argsort(np.concatenate(order))
        top = tuple(np.concatenate(field)[inverse_order] for field in zip(*group_results))
    cold = ~users.has_positive_feedback(codes)
    id_columns = request_columns if returns_ids else {}
    return build_result_frame(id_columns, model.schema.item, model.item_ids.labels, top, cold)
