"""The weight learner: a softmax regression over each query's top items, for any signals."""

from collections.abc import Iterable, Sequence
from itertools import batched, product
from typing import NamedTuple

import numpy as np

from daskhoals.execution.blas_threads import limit_blas_threads
from daskhoals.execution.deadline import check_deadline
from daskhoals.execution.local_executor import LocalExecutor
from daskhoals.model.actions import ActionWeights, Head, Heads, Part, Task
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.signal import Signal
from daskhoals.ranking.candidates import Candidates, Queries, select_candidates
from daskhoals.ranking.softmax import CandidateLists, concatenate_lists, fit_softmax

# The logits are multiplied by this, which puts a user's top scores near 1, as they are in a model
# of factors alone.
SCORE_SCALE = 0.1
# The L2 penalty on the distance from the default weights, and how many relevant items those count as.
PENALTY, PRIOR_STRENGTH = 1.0, 10.0
# The same for the distance of one action's weights from those of all actions together.
ACTION_PRIOR_STRENGTH = 50.0


class Fold(NamedTuple):
    """A model of the events before some point, and queries about the events after it."""

    model: FittedModel
    queries: dict[Task, Queries]


def create_default_heads(model: FittedModel, tasks: Iterable[Task] = ("period",)) -> Heads:
    """Return the default weights of the signals of `model`, for each of `tasks` and each action."""
    index, heads = model.action_index, {}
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
    model, index = folds[0].model, folds[0].model.action_index
    scale, keys = _get_scale(model, task), [(task, index.get_key(a)) for a in range(index.count)]
    signals = [signal for signal in model.signals if signal.name in heads[keys[0]].weights]
    defaults = {s: np.array([*s.list_features(model, task).values()], float) for s in signals}
    masks = {signal: ~np.isnan(weights) for signal, weights in defaults.items()}
    views = [(f.model.replace_weights(heads=heads, task=task), f.queries[task]) for f in folds]

    def build_action_lists(job: tuple[int, tuple[FittedModel, Queries]]) -> Lists:
        return _build_lists(*job[1], job[0], masks)

    def join_weights(key: tuple[Task, ActionWeights], group: list[Signal]) -> np.ndarray:
        return np.concatenate([heads[key].weights[s.name][masks[s]] for s in group]) / scale

    with limit_blas_threads():
        parts = LocalExecutor().map(build_action_lists, product(range(index.count), views))
        general = [signal for signal in signals if not signal.scores_own_items]
        for group in general, [signal for signal in signals if signal.scores_own_items]:
            if not group:
                continue
            lists = []
            for key, action_parts in zip(keys, batched(parts, len(folds), strict=True)):
                weights = None if group is general else join_weights(key, general)
                lists.append(concatenate_lists([part.select_stage(weights) for part in action_parts]))
            # Evidence of interest must not count against an item. Such a weight can fit the
            # candidates, and then lifts items that almost nobody has to the top of the catalog.
            nonnegative = np.concatenate([defaults[s][masks[s]] > 0 for s in group])
            prior = np.mean([join_weights(key, group) for key in keys], axis=0)
            for key, logits in zip(keys, _fit_actions(lists, prior, nonnegative & (group is general))):
                weights, sizes = dict(heads[key].weights), [masks[s].sum() for s in group]
                for signal, values in zip(group, np.split(logits, np.cumsum(sizes))):
                    weights[signal.name] = weights[signal.name].copy()
                    weights[signal.name][masks[signal]] = scale * values
                heads = heads | {key: heads[key]._replace(weights=weights)}
    return heads


def _get_scale(model: FittedModel, task: Task) -> float:
    return SCORE_SCALE if model.is_normalized and task != "cold" else 1.0


def _fit_actions(
    lists: list[CandidateLists], prior: np.ndarray, nonnegative: np.ndarray
) -> list[np.ndarray]:
    """Fit the lists of all actions together, and then those of each."""
    pooled = fit_softmax(concatenate_lists(lists), prior, PENALTY, PRIOR_STRENGTH, nonnegative)
    if len(lists) == 1:
        return [pooled]
    return [fit_softmax(part, pooled, PENALTY, ACTION_PRIOR_STRENGTH, nonnegative) for part in lists]


class Lists(NamedTuple):
    """Candidates, and their features in the signals that score any item and in the others."""

    candidates: Candidates
    features: np.ndarray
    own_features: np.ndarray

    def select_stage(self, weights: np.ndarray | None) -> CandidateLists:
        """Return the lists of new items or, given the `weights` of `features`, of all items."""
        candidates = self.candidates
        rows, targets = candidates.compute_targets(own_items=weights is not None)
        sizes = np.bincount(candidates.pairs.get_row_indices()[rows])
        if weights is None:
            features, offsets = self.features[rows], np.zeros(len(rows), np.float32)
        else:
            features, offsets = self.own_features[rows], (self.features @ weights.astype(np.float32))[rows]
        return CandidateLists(sizes[sizes > 0], features, targets, offsets)


def _build_lists(
    model: FittedModel, queries: Queries, action: int, masks: dict[Signal, np.ndarray]
) -> Lists:
    """Describe the candidates of `queries` for `action`. `masks` has the learned features."""
    context = model.action_index.get_context(action)
    candidates = select_candidates(model, queries, action)
    users, pairs, rows = candidates.users, candidates.pairs, candidates.pairs.get_row_indices()
    columns = [[np.zeros((len(rows), 0), np.float32)] for _ in range(2)]
    for signal, mask in masks.items():
        part = Part(mask.astype(np.float32), context, 1.0, action, context)
        features = signal.compute_features(model, part, users, pairs)
        if features is None:
            features = np.zeros((len(rows), len(mask)), np.float32)
            for column in np.flatnonzero(mask):
                unit = part._replace(weights=np.eye(len(mask), dtype=np.float32)[column])
                scorer = model.build_scorer({signal.name: [unit]})
                features[:, column] = scorer.score_pairs(users, rows, pairs.indices)
        columns[signal.scores_own_items].append(features if mask.all() else features[:, mask])
    return Lists(candidates, *map(np.hstack, columns))
