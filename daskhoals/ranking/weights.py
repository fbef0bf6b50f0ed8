"""The weight learner: a softmax regression over each query's top items, for any signals."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from daskhoals.execution.blas_threads import limit_blas_threads
from daskhoals.execution.deadline import check_deadline
from daskhoals.execution.local_executor import LocalExecutor
from daskhoals.kernels.block_construction import filter_cells
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import CsrMatrix, build_from_pairs, look_up_values, mark_run_boundaries
from daskhoals.kernels.item_lists import sum_by_item, take_users
from daskhoals.model.actions import Head, Heads, Part, Task
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.signal import Signal
from daskhoals.model.user_data import UserData
from daskhoals.ranking.softmax import CandidateLists, concatenate_lists, fit_softmax
from daskhoals.serving.retrieval import Ranker

# The logits are multiplied by this, which puts a user's top scores near 1, as they are in a model
# of factors alone.
SCORE_SCALE = 0.1
# A query's candidates are its best new items, its best own items, and random items. Without the
# last, the weights could promote items of a kind that they were never tested on.
BEST_COUNT, OWN_COUNT, RANDOM_COUNT = 50, 60, 15
COLD_BEST_COUNT = 200  # All unknown users share one list.
# The L2 penalty on the distance from the default weights, and how many relevant items those count as.
PENALTY, PRIOR_STRENGTH = 1.0, 10.0
# The same for the distance of one action's weights from those of all actions together.
ACTION_PRIOR_STRENGTH = 50.0
ROUND_COUNT = 1


class Queries(NamedTuple):
    """Some users, and the cells that each took next, whose values are their relevance."""

    users: UserData
    future: Cells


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
    with limit_blas_threads():
        for own_items in *[False] * ROUND_COUNT, True:
            names = next(head.weights for (other, _), head in heads.items() if other == task)
            signals = [signal for signal in folds[0].model.signals if signal.name in names]
            if signals := [signal for signal in signals if signal.scores_own_items == own_items]:
                heads = heads | _fit_signals(folds, heads, task, signals)
    return heads


def _get_scale(model: FittedModel, task: Task) -> float:
    return SCORE_SCALE if model.is_normalized and task != "cold" else 1.0


def _fit_signals(folds: Sequence[Fold], heads: Heads, task: Task, signals: list[Signal]) -> Heads:
    """Fit the weights of `signals` on the lists of all actions, and then on those of each."""
    model, index = folds[0].model, folds[0].model.action_index
    scale, keys = _get_scale(model, task), [(task, index.get_key(a)) for a in range(index.count)]
    defaults = [list(signal.list_features(model, task).values()) for signal in signals]
    defaults = np.array([weight for group in defaults for weight in group], float)
    is_learned = ~np.isnan(defaults)
    sizes = [len(heads[keys[0]].weights[signal.name]) for signal in signals]
    masks = dict(zip(signals, np.split(is_learned, np.cumsum(sizes))))

    check_deadline()
    views = [fold.model.replace_weights(heads=heads, task=task) for fold in folds]
    jobs = [
        (view, fold.queries[task], action)
        for action in range(index.count)
        for view, fold in zip(views, folds)
    ]
    parts = LocalExecutor().map(lambda job: _build_lists(*job, masks, scale), jobs)
    lists = [concatenate_lists(parts[a * len(folds) :][: len(folds)]) for a in range(index.count)]

    weights = np.array(
        [np.concatenate([heads[key].weights[s.name] for s in signals]) for key in keys]
    )
    # A feature that is evidence of interest must not count against an item. Such a weight can fit
    # the candidates, and then lifts items that almost nobody has to the top of the whole catalog.
    nonnegative = (defaults[is_learned] > 0) & (not signals[0].scores_own_items)
    prior = weights[:, is_learned].mean(axis=0) / scale
    pooled = fit_softmax(concatenate_lists(lists), prior, PENALTY, PRIOR_STRENGTH, nonnegative)
    fitted = {}
    for key, action_weights, action_lists in zip(keys, weights, lists):
        logits = pooled
        if index.count > 1:
            logits = fit_softmax(action_lists, pooled, PENALTY, ACTION_PRIOR_STRENGTH, nonnegative)
        action_weights[is_learned] = scale * logits
        named = zip(signals, np.split(action_weights, np.cumsum(sizes)))
        fitted[key] = heads[key]._replace(
            weights=heads[key].weights | {s.name: w for s, w in named}
        )
    return fitted


def _build_lists(
    model: FittedModel, queries: Queries, action: int, masks: dict[Signal, np.ndarray], scale: float
) -> CandidateLists:
    """Describe the candidates of the queries that take at least one of them by `action`.

    Relevant items that are no candidates are left out, because the order of the top items is what
    a list shows. `masks` has the learned features of each signal.
    """
    own_items = any(signal.scores_own_items for signal in masks)
    context = model.action_index.get_context(action)
    users, pairs, targets = select_candidates(model, queries, action, own_items)
    rows, columns = pairs.get_row_indices(), []
    for signal, mask in masks.items():
        part = Part(mask.astype(np.float32), context, 1.0, action, context)
        features = signal.compute_features(model, part, users, pairs)
        if features is None:
            features = np.zeros((len(rows), len(mask)), np.float32)
            for column in np.flatnonzero(mask):
                unit = part._replace(weights=np.eye(len(mask), dtype=np.float32)[column])
                scorer = model.build_scorer({signal.name: [unit]})
                features[:, column] = scorer.score_pairs(users, rows, pairs.indices)
        columns.append(features if mask.all() else features[:, mask])
    offsets = np.zeros(len(rows), np.float32)
    if own_items:
        parts = model.action_index.split_request(model.heads, model.task, context)
        learned = {signal.name for signal in masks}
        scorer = model.build_scorer({n: part for n, part in parts.items() if n not in learned})
        offsets = scorer.score_pairs(users, rows, pairs.indices) / np.float32(scale)
    return CandidateLists(np.diff(pairs.indptr), np.hstack(columns), targets, offsets)


def select_candidates(
    model: FittedModel, queries: Queries, action: int, own_items: bool
) -> tuple[UserData, CsrMatrix, np.ndarray]:
    """Return the users with a relevant candidate, their sorted candidates, and the targets.

    Without `own_items`, a user's own items are neither candidates nor relevant.
    """
    users, future = queries
    is_action = model.action_index.combination_actions == action
    future = filter_cells(future, is_action[future.contexts] & model.known_items[future.items])
    codes = np.flatnonzero(np.diff(future.indptr))
    users, future = users.take_users(codes), take_users(future, codes)
    assert users.cells is not None
    own = sum_by_item(users.cells, np.ones(len(users.cells.items)))
    if not own_items:
        is_own = look_up_values(own, future.compute_row_indices(), future.items) > 0
        future = filter_cells(future, ~is_own)
    relevant = sum_by_item(future, future.values)
    codes = np.flatnonzero(np.diff(relevant.indptr))

    ranker = Ranker.from_model(model, model.action_index.get_context(action), "all", cold=False)
    users = users._replace(has_preference=np.ones(len(users.counts), bool))
    count = COLD_BEST_COUNT if model.task == "cold" else BEST_COUNT // (1 + own_items)
    best = ranker.find_top_items(users, codes, count)[0]
    drawn = np.random.default_rng(0).choice(
        np.flatnonzero(model.known_items), (len(codes), RANDOM_COUNT)
    )
    is_own = look_up_values(own, codes.repeat(RANDOM_COUNT), drawn.ravel()).reshape(drawn.shape) > 0
    sources = [best, np.where(is_own, -1, drawn)]
    if own_items:
        own_ranker = ranker._replace(inverts_exclusion=True)
        sources.append(own_ranker.find_top_items(users, codes, OWN_COUNT)[0])
    matrix = np.hstack(sources)
    keys = np.sort((codes[:, None] << 32 | matrix)[matrix >= 0])
    rows, items = np.divmod(keys[mark_run_boundaries(keys)[:-1]], 2**32)

    targets = look_up_values(relevant._replace(values=np.minimum(relevant.values, 1)), rows, items)
    if model.task == "cold":
        targets = look_up_values(relevant, rows, items)
    else:  # A query with many relevant items counts more, but far less than in proportion.
        targets /= np.sqrt(np.diff(relevant.indptr))[rows]
        targets /= np.sqrt(np.bincount(rows, targets).clip(1))[rows]
    is_used = np.bincount(rows, targets, len(users.counts)) > 0
    is_kept = is_used[rows]
    pairs = build_from_pairs(is_used.cumsum()[rows[is_kept]] - 1, items[is_kept], is_used.sum())
    return users.take_users(np.flatnonzero(is_used)), pairs, targets[is_kept]
