"""Decomposition of a score into the contributions of its signals and of the user's cells."""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from daskhoals.errors import InputError
from daskhoals.model.contexts import Context
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.inputs import as_ids, get_known_codes
from daskhoals.model.prediction import predict_pairs
from daskhoals.model.scoring import Scorer
from daskhoals.model.type_aliases import ContextSpec
from daskhoals.model.user_data import UserData
from daskhoals.serving.results import to_frame

# The source of the rows of the first signal that divides among the cells. It has a row for each.
EVENT_SOURCE = "event"
# A term below this fraction of the total absolute contribution is float32 rounding error.
RESIDUAL_TOLERANCE = 1e-6

# The source, the index of the cell (or -1) and the contribution of each row.
type Rows = list[tuple[str, int, float]]


def explain_score(
    model: FittedModel, user: Hashable, item: Hashable, context: ContextSpec
) -> pd.DataFrame:
    """Return one row per term of the score of `user` and `item` in `context`."""
    model.check_history("An explanation")
    user_data, users = model.get_users(as_ids(user, "user"))
    items = get_known_codes(model.item_ids, model.known_items, item, model.schema.item)[1]
    if len(users) != 1 or len(items) != 1:
        raise InputError("explain takes one user and one item. Call it once for each pair.")
    user_data, users = user_data.take_users(users), np.minimum(users, 0)
    parsed_context = model.contexts.parse_context(context)
    if user_data.has_positive_feedback(users)[0] and not model.is_popularity_model:
        user_data = model.get_scorer(parsed_context).select_users(user_data, users)
        rows = _split_score(model, user_data, int(items[0]), parsed_context)
    else:
        levels = np.full((1, len(parsed_context)), -1)
        score = predict_pairs(model, user_data, users, items, levels, parsed_context)[0]
        source = "bias" if model.predicts_ratings else "popularity"
        is_described = model.has_factors and not user_data.is_cold(users)[0]
        rows = [("attributes" if is_described else source, -1, float(score))]
    return _build_frame(model, user_data, int(items[0]), rows)


def _split_score(model: FittedModel, user: UserData, item: int, context: Context) -> Rows:
    """A signal's total is what it adds to the score of the signals before it."""
    parts = model.action_index.split_request(model.heads, model.task, context)
    scorer, pair = model.get_scorer(context), (np.zeros(1, np.int64), np.array([item]))
    rows: Rows = []
    moved = _find_corrections(scorer, user, item)
    terms, previous, has_event_rows = {}, 0.0, False
    for signal in (signal for signal in model.signals if signal.name in parts):
        terms[signal.name] = scorer.terms[signal.name]
        total = float(scorer.select_terms(terms).score_pairs(user, *pair)[0]) - previous
        previous += total
        shares = signal.split_score(model, parts[signal.name], user, item)
        if isinstance(shares, dict) and total:
            shares = {
                name: value * (1 + moved.get(signal.name, 0) / total)
                for name, value in shares.items()
            }
        total += moved.get(signal.name, 0)
        if isinstance(shares, np.ndarray) and (shares.any() or not has_event_rows):
            if (magnitude := np.abs(shares).sum(dtype=float)) > 0:
                shares = shares + (total - shares.sum(dtype=float)) * np.abs(shares) / magnitude
            cells = np.flatnonzero(shares) if has_event_rows else np.arange(len(shares))
            source, has_event_rows = signal.name if has_event_rows else EVENT_SOURCE, True
            rows += [(source, cell, float(shares[cell])) for cell in cells.tolist()]
            shares = {} if magnitude > 0 else None
        if not isinstance(shares, dict):
            shares = {signal.name: total}
        rows += [(source, -1, float(value)) for source, value in shares.items()]
    tolerance = RESIDUAL_TOLERANCE * sum(abs(value) for _, _, value in rows)
    rows = [row for row in rows if row[0] == EVENT_SOURCE or abs(row[2]) > tolerance]
    return sorted(rows, key=lambda row: (row[1] < 0, -row[2]))


def _find_corrections(scorer: Scorer, user: UserData, item: int) -> dict[str, float]:
    """Return by signal what moves to it from another, which scales its term for an own `item`."""
    assert user.cells is not None
    moved: defaultdict[str, float] = defaultdict(float)
    for owner, term in scorer.terms.items():
        if term.correction is not None and item in user.cells.items:
            for name, other in term.correction.terms.items():
                part = term.correction.select_terms({name: other})
                score = float(part.score_pairs(user, np.zeros(1, np.int64), np.array([item]))[0])
                moved[name] += score
                moved[owner] -= score
    return moved


def _build_frame(model: FittedModel, user: UserData, item: int, rows: Rows) -> pd.DataFrame:
    """A row without a cell has the explained `item`, and nulls in the other event columns."""
    cells, indices = user.cells, np.array([cell for _, cell, _ in rows], np.int64)
    assert cells is not None

    def build_column(values: np.ndarray | pd.Index) -> ExtensionArray:
        return pd.array(values).take(indices, allow_fill=True)

    ids = {
        model.schema.item: model.item_ids.labels.array.take(np.append(cells.items, item)[indices])
    }
    for mode, level_codes in zip(model.schema.context, model.combinations[cells.contexts].T):
        ids[mode] = build_column(model.levels[mode].take(level_codes).to_numpy())
    if model.schema.time and cells.times is not None:
        times = pd.DatetimeIndex(cells.times.view("M8[s]"), tz="UTC")
        ids[model.schema.time] = build_column(times.tz_convert(model.schema.timezone))
    return to_frame(
        ids,
        {
            model.schema.value_name or "value": np.r_[cells.values, np.float32("nan")][indices],
            "source": pd.array([source for source, _, _ in rows], dtype="str"),
            "contribution": np.array([value for _, _, value in rows], float),
        },
    )
