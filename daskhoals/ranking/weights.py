"""The weight learner: a softmax regression over each query's top items, for any signals."""

from collections.abc import Iterable, Sequence
from itertools import batched, product
from typing import NamedTuple

import numpy as np

from daskhoals.execution.blas_threads import limit_blas_threads
from daskhoals.execution.deadline import check_deadline
from daskhoals.execution.local_executor import LocalExecutor
from daskhoals.model.actions import Head, Heads, Task
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.signal import Fixed, Signal
from daskhoals.ranking.candidates import Candidates, Queries, select_candidates
from daskhoals.ranking.softmax import CandidateLists, concatenate_lists, fit_softmax

# The L2 penalty on the distance from the default weights, and their weight in relevant items.
PENALTY, PRIOR_STRENGTH = 0.2, 20.0
# The same for the distance of one action's weights from those of all actions together.
ACTION_PRIOR_STRENGTH = 50.0


class Fold(NamedTuple):
    """A model of the events before some point, and queries about the events after it."""

    model: FittedModel
    queries: dict[Task, Queries]


def create_default_heads(model: FittedModel, tasks: Iterable[Task] = ("period",)) -> Heads:
    """Return the default weights of the signals of `model`, for each of `tasks` and each action."""
    index = model.action_index
    heads: Heads = {}
    for task in tasks:
        weights = {
            signal.name: get_default_weights(model, signal, task) for signal in model.signals
        }
        head = Head({name: values for name, values in weights.items() if len(values)})
        if task == "cold" and index.axis is not None:
            # The forecast is for the action already, so it multiplies the cells of all actions.
            head = head._replace(levels=model.actions.levels.to_series().map(lambda _: 1.0))
        heads |= {(task, index.get_key(action)): head for action in range(index.count)}
    return heads


def get_default_weights(model: FittedModel, signal: Signal, task: Task) -> np.ndarray:
    """Return the weights of `signal` without any validation data, on the scale of the scores."""
    logits = [weight or 0 for weight in signal.list_features(model, task).values()]
    return np.array(logits, np.float32) * np.float32(_get_scale(model, task))


def fit_weights(folds: Sequence[Fold], heads: Heads, task: Task) -> Heads:
    """Return `heads` with the weights for `task` that best predict the queries of `folds`.

    The weights in `heads` are the prior. Those of the signals that score any item are learned on
    items that are new to the user, and those of the others afterward, on all items.
    """
    folds = [fold for fold in folds if task in fold.queries]
    if not folds:
        return heads
    check_deadline()
    views = [fold.model.replace_weights(heads=heads, task=task) for fold in folds]
    jobs = list(product(range(views[0].action_index.count), range(len(folds))))

    def select_job_candidates(job: tuple[int, int]) -> Candidates:
        return select_candidates(views[job[1]], folds[job[1]].queries[task], job[0])

    def build_job_lists(index: int, signals: list[Signal], heads: Heads) -> CandidateLists:
        action, fold = jobs[index]
        model = views[fold].replace_weights(heads=heads)
        return _build_lists(model, candidates[index], action, signals)

    names = next(head.weights for (other, _), head in heads.items() if other == task)
    with limit_blas_threads():
        candidates = LocalExecutor().map(select_job_candidates, jobs)
        for own_items in False, True:
            signals = [
                s for s in views[0].signals if s.name in names and s.scores_own_items == own_items
            ]
            if signals:
                parts = LocalExecutor().map(build_job_lists, range(len(jobs)), signals, heads)
                lists = list(map(concatenate_lists, batched(parts, len(folds), strict=True)))
                heads = heads | _fit_actions(views[0], heads, signals, lists)
    return heads


def _get_scale(model: FittedModel, task: Task) -> float:
    return 1.0 if task == "cold" else model.score_scale


def _get_defaults(model: FittedModel, signal: Signal) -> np.ndarray:
    """Return the default weights as logits, with NaN for those that are not learned."""
    weights = signal.list_features(model, model.task).values()
    return np.array([None if isinstance(weight, Fixed) else weight for weight in weights], float)


def _fit_actions(
    model: FittedModel, heads: Heads, signals: list[Signal], lists: list[CandidateLists]
) -> Heads:
    """Fit the weights of `signals` on the `lists` of all actions, and then on those of each."""
    keys = [(model.task, model.action_index.get_key(action)) for action in range(len(lists))]
    groups = [_get_defaults(model, signal) for signal in signals]
    defaults, scale = np.concatenate(groups), _get_scale(model, model.task)
    weights = np.array(
        [np.concatenate([heads[key].weights[s.name] for s in signals]) for key in keys]
    )
    is_learned = ~np.isnan(defaults)
    # Evidence of interest must not count against an item. Such a weight can fit the candidates, and
    # then lifts items that almost nobody has to the top of the whole catalog.
    nonnegative = (defaults[is_learned] > 0) & (not signals[0].scores_own_items)
    prior = weights[:, is_learned].mean(axis=0) / scale
    pooled = fit_softmax(concatenate_lists(lists), prior, PENALTY, PRIOR_STRENGTH, nonnegative)
    fitted = {}
    for key, action_weights, action_lists in zip(keys, weights, lists):
        logits = pooled
        if len(keys) > 1:
            logits = fit_softmax(action_lists, pooled, PENALTY, ACTION_PRIOR_STRENGTH, nonnegative)
        action_weights[is_learned] = scale * logits
        named = zip(signals, np.split(action_weights, np.cumsum(list(map(len, groups)))))
        fitted[key] = heads[key]._replace(
            weights=heads[key].weights | {s.name: w for s, w in named}
        )
    return fitted


def _build_lists(
    model: FittedModel, candidates: Candidates, action: int, signals: list[Signal]
) -> CandidateLists:
    """Describe `candidates` by the learned features of `signals`, in a request for `action`."""
    own_items, index = signals[0].scores_own_items, model.action_index
    users, pairs = candidates.select_lists(own_items)
    ((_, part),) = index.select_heads(model.heads, model.task, index.get_context(action))
    rows, columns = pairs.get_row_indices(), []
    for signal in signals:
        mask = ~np.isnan(_get_defaults(model, signal))
        features = signal.compute_features(model, part._replace(weights=mask), users, pairs)
        if features is None:
            features = np.zeros((len(rows), len(mask)), np.float32)
            for column in np.flatnonzero(mask):
                unit = part._replace(weights=np.eye(len(mask), dtype=np.float32)[column])
                scorer = model.build_scorer({signal.name: [unit]})
                features[:, column] = scorer.score_pairs(users, rows, pairs.indices)
        columns.append(features if mask.all() else features[:, mask])
    offsets = np.zeros(len(rows), np.float32)
    if own_items:
        parts = index.split_request(model.heads, model.task, part.context)
        for signal in signals:
            is_fixed = np.isnan(_get_defaults(model, signal))
            parts[signal.name] = [part._replace(weights=part.head.weights[signal.name] * is_fixed)]
        scorer = model.build_scorer(parts)
        offsets = scorer.score_pairs(users, rows, pairs.indices) / np.float32(model.score_scale)
    return CandidateLists(np.diff(pairs.indptr), np.hstack(columns), pairs.values, offsets)
