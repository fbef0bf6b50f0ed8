"""The signals of a log with times, and the folds on which their weights are learned."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from daskhoals.als.kernels.fold_in import FoldInSolver
from daskhoals.als.rolling_factors import RollingFactorizer
from daskhoals.data import Tensor
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.decomposition import Decomposition
from daskhoals.kernels.patched_rows import PatchedRows
from daskhoals.model.actions import Actions, Heads, Task
from daskhoals.model.construction import (
    add_signals,
    add_visits,
    assign_user_values,
    build_model,
    summarize_events,
)
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.signal import Signal
from daskhoals.model.user_data import UserData
from daskhoals.ranking import periods
from daskhoals.ranking.action_weights import fit_action_weights
from daskhoals.ranking.queries import build_queries
from daskhoals.ranking.weights import Fold, create_default_heads, fit_weights
from daskhoals.signals.activity import Activity
from daskhoals.signals.attributes import Attributes
from daskhoals.signals.factors import Factors
from daskhoals.signals.history import History
from daskhoals.signals.neighbors import Neighbors
from daskhoals.signals.recency import Recency, compute_recent_vectors
from daskhoals.signals.trend import Trend

logger = logging.getLogger(__name__)

TASKS: tuple[Task, ...] = "period", "session", "cold"
QUERY_COUNT = 700  # For each period and task, shared between the actions.
MIN_ACTION_QUERY_COUNT = 300
# The column of the trend counts from which the action weights are learned.
PERIOD_HALF_LIFE = 2
NO_DECAY_SECONDS = 1e12  # The half-life of the plain count of visits.


def add_time_signals(
    model: FittedModel, tensor: Tensor, times: np.ndarray, actions: Actions | None = None
) -> FittedModel:
    """Replace the signals of a newly built `model` by those of a log with the sampled `times`."""
    model = replace(model, signals=(), actions=actions or Actions.from_contexts(model.contexts))
    signals = _create_signals(model, times, tensor.user_counts, model.keeps_history)
    if model.keeps_history:
        model = add_visits(_set_visit_half_lives(model, signals), tensor.events)
    model = add_signals(model, signals, tensor.events)
    if not model.keeps_history:
        arguments = model.time_range, model.items.vectors, model.items.rank
        vectors = tensor.events.map(_summarize_block, *arguments)
        model = assign_user_values(model, _assign_recent_vectors, vectors)
    return replace(model, heads=create_default_heads(model, TASKS))


def learn_time_weights(
    model: FittedModel, tensor: Tensor, times: np.ndarray, seed: int
) -> FittedModel:
    """Return the result of `add_time_signals` with the weights of the last periods of `tensor`."""
    factorizer = RollingFactorizer(model.objective, model.items.rank, seed)
    size = max(QUERY_COUNT // model.action_index.count, MIN_ACTION_QUERY_COUNT)
    folds, past_counts, future_counts = [], [], []
    for bounds in periods.list_periods(times, model.now):
        period = periods.sample_period(tensor, model.scope, bounds, size, seed)
        past = tensor.map_events(periods.select_past, bounds[0])
        if not (len(period.priorities) and past.has_positive_value):
            continue
        past_model, solve_rows = _fit_past(model, past, times[times <= bounds[0]], factorizer)
        folds.append(Fold(past_model, build_queries(past_model, period, solve_rows, size, seed)))
        past_counts.append(past_model.items.statistics[Trend.name][:, :, PERIOD_HALF_LIFE])
        future_counts.append(period.counts.sum(axis=0))
    if folds and model.action_index.count > 1:
        weights = fit_action_weights(past_counts, future_counts)
        model = _set_action_weights(model, weights)
        folds = [fold._replace(model=_set_action_weights(fold.model, weights)) for fold in folds]
    logger.info("The signals' weights come from %d validation periods.", len(folds))
    return model.replace_weights(heads=fit_all_weights(folds, model.heads))


def fit_all_weights(folds: Sequence[Fold], heads: Heads) -> Heads:
    """Fit each task. A session starts from the weights of the next period."""
    heads = fit_weights(folds, heads, "period")
    heads |= {("session", key): head for (task, key), head in heads.items() if task == "period"}
    return fit_weights(folds, fit_weights(folds, heads, "session"), "cold")


def _create_signals(
    model: FittedModel, times: np.ndarray, user_counts: np.ndarray, keeps_history: bool
) -> list[Signal]:
    trend = Trend.from_log(times, model.now, user_counts, model.action_index.count)
    signals = [Factors(is_normalized=True), Recency(), trend, Activity()]
    return (
        [*signals, Neighbors(trend.half_lives[-1]), History(learns_similarity=False)]
        if keeps_history
        else signals
    )


def _set_visit_half_lives(model: FittedModel, signals: Sequence[Signal]) -> FittedModel:
    trend = next(signal for signal in signals if isinstance(signal, Trend))
    return replace(model, visit_half_lives=(NO_DECAY_SECONDS, 2 * trend.half_lives[-1]))


def _set_action_weights(model: FittedModel, weights: np.ndarray) -> FittedModel:
    signals = (
        replace(signal, action_weights=weights) if isinstance(signal, Trend) else signal
        for signal in model.signals
    )
    return replace(model, signals=tuple(signals))


def _fit_past(
    model: FittedModel, past: Tensor, times: np.ndarray, factorizer: RollingFactorizer
) -> tuple[FittedModel, Callable[[Cells], np.ndarray]]:
    """Return a model like `model` of the events in `past`, without users, and a solver of rows."""
    flat = factorizer.fit_factors(past)
    solver = FoldInSolver(flat, factorizer.objective, past.combinations)
    rank = flat.items.shape[1]
    contexts = tuple(np.ones((size, rank), np.float32) for size in past.shape[2:])
    decomposition = Decomposition(flat.users, flat.items, contexts)
    past_model = build_model(past, decomposition, model.objective, keep_history=False)
    past_model = replace(past_model, actions=model.actions)
    signals = _create_signals(past_model, times, past.user_counts, model.keeps_history)
    if attributes := model.get_signal(Attributes):
        arrays = {
            "embeddings": model.items.arrays["embeddings"],
            "predicted_rows": PatchedRows.create_zeros(model.n_items, rank),
            "is_new": np.zeros(model.n_items, bool),
        }
        past_model = replace(past_model, items=replace(past_model.items, arrays=arrays))
        signals.append(attributes)
    past_model = add_signals(_set_visit_half_lives(past_model, signals), signals, past.events)
    return past_model, lambda cells: solver.solve_users(
        cells, np.zeros((cells.n_users, rank), np.float32)
    )[0]


def _assign_recent_vectors(users: UserData, vectors: np.ndarray) -> UserData:
    return users._replace(recent_vectors=vectors)


def _summarize_block(
    events: Cells, time_range: tuple[int, ...], vectors: PatchedRows, rank: int
) -> np.ndarray:
    return compute_recent_vectors(summarize_events(events, time_range, ()), vectors, rank)
