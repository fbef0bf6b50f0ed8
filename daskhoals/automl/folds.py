"""The validation folds of a search: the public splits, and the queries that are drawn from them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from daskhoals.data import Tensor, Vocabulary, leave_last_out, split_cells, time_folds
from daskhoals.data.label_encoding import IndexMapping, find_combinations
from daskhoals.data.reindexing import merge_cells, read_with_schema
from daskhoals.data.sampling import select_users
from daskhoals.data.splits import ShortLogError
from daskhoals.data.timestamps import Duration, parse_duration
from daskhoals.errors import InputError
from daskhoals.kernels.block_construction import filter_cells
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import CsrMatrix
from daskhoals.kernels.hashing import compute_pair_keys, draw_uniform
from daskhoals.kernels.item_lists import sum_by_item, take_users
from daskhoals.model.contexts import Context, ContextIndex
from daskhoals.model.type_aliases import ContextSpec, ExcludeSpec
from daskhoals.validation import is_auto

NEXT_EVENT = "next"
# Weights from one period follow its trends. Three periods separate those from what lasts.
FOLD_COUNT = 3
# With fewer held-out cells than this, validation cannot tell two models apart.
MIN_HOLDOUT_SIZE = 20
# Removing a larger fraction of the events would make the histories unlike the final ones.
HOLDOUT_FRACTION = 0.15

type Split = tuple[object, object]


class ValidationTask(NamedTuple):
    """The arguments of ``AutoRecommender`` that define what is predicted.

    `splits` has the caller's (train, test) pairs, and is empty if the folds are to be created.
    """

    target: ContextSpec
    exclude: ExcludeSpec
    horizon: Duration
    splits: list[tuple[Tensor, Tensor]]
    seed: int

    @property
    def predicts_next_event(self) -> bool:
        return isinstance(self.horizon, str) and self.horizon == NEXT_EVENT


class ValidationFold(NamedTuple):
    """A training tensor, and a query for each of the codes `users`.

    Attributes
    ----------
    context, exclude
        The request, in the codes of `train`.
    history, future
        The training cells of each query, and its held-out cells in the target.
        On implicit feedback, the values of the latter are their numbers of events.
    relevant_items
        The items of `future` that `exclude` allows. No row is empty.
    """

    train: Tensor
    context: Context
    exclude: ExcludeSpec
    users: np.ndarray
    history: Cells
    future: Cells
    relevant_items: CsrMatrix


def check_horizon(horizon: Duration, tensor: Tensor) -> None:
    """Raise ``InputError`` unless `horizon` is ``"auto"``, or valid and `tensor` has times."""
    if is_auto(horizon):
        return
    if not (isinstance(horizon, str) and horizon == NEXT_EVENT):
        try:
            parse_duration("horizon", horizon)
        except InputError as error:
            raise InputError(f"{error} horizon can also be 'auto' or 'next'.") from None
    tensor.require_times(f"horizon={horizon!r}")


def read_splits(
    validation: Split | Iterable[Split] | None, tensor: Tensor
) -> list[tuple[Tensor, Tensor]]:
    """Read the argument ``validation`` of ``fit`` as pairs of tensors that are like `tensor`."""
    if validation is None:
        return []
    splits: list = list(validation) if isinstance(validation, tuple | list | Iterator) else []
    if splits and not isinstance(splits[0], tuple | list):
        splits = [splits]
    if not splits or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in splits):
        raise InputError(
            f"validation has the type {type(validation).__name__} and is not made of pairs. Pass "
            "(train, test) as tensors or DataFrames, or a list of such pairs."
        )
    pairs = [tuple(read_with_schema(tensor.schema, side) for side in pair) for pair in splits]
    for train, _ in pairs:
        train.require_training_data()
        if bool(train.schema.time) != bool(tensor.schema.time):
            raise InputError(
                f"The tensor has time={tensor.schema.time!r}, but the training data in validation "
                f"has time={train.schema.time!r}. Read both with the same options."
            )
    return [(train, test) for train, test in pairs]


def build_context_index(tensor: Tensor) -> ContextIndex:
    """Return the index of the context levels and combinations of `tensor`."""
    return ContextIndex(
        tensor.schema, tensor.labels, tensor.combinations, tensor.combination_counts
    )


def match_target_combinations(contexts: ContextIndex, target: Context) -> np.ndarray:
    """Mask the combinations whose events count. A level with a negative weight does not count."""
    positive = tuple(tuple(pair for pair in pairs if pair[1] > 0) for pairs in target)
    has_every_mode = list(map(bool, positive)) == list(map(bool, target))
    return contexts.match_combinations(positive) & has_every_mode


def count_holdout_cells(folds: Sequence[ValidationFold]) -> int:
    """Return the number of relevant items in `folds`."""
    return sum(len(fold.relevant_items.indices) for fold in folds)


def create_folds(
    tensor: Tensor, task: ValidationTask, query_count: int, user_fraction: float = 1.0
) -> list[ValidationFold]:
    """Return folds in chronological order, with up to `query_count` queries in all.

    They train on about `user_fraction` of the users. No fold is without queries.
    """

    def build_folds(splits: Sequence[tuple[Tensor, Tensor]], count: int) -> list[ValidationFold]:
        folds: list[ValidationFold] = []
        for index, (train, test) in enumerate(splits):
            size = (count - sum(len(fold.users) for fold in folds)) // (len(splits) - index)
            folds.append(_build_fold(train, test, task, max(size, 1)))
        can_fit = [fold.train.has_positive_value or not fold.train.implicit for fold in folds]
        return [fold for fold in compress(folds, can_fit) if len(fold.users)]

    if task.splits:
        splits = [(_sample_users(a, user_fraction, task.seed), b) for a, b in task.splits]
        return build_folds(splits, query_count)
    tensor = _sample_users(tensor, user_fraction, task.seed)
    if tensor.time_range and not task.predicts_next_event:
        # A query has several relevant items, so fewer queries are enough.
        folds = build_folds(_split_periods(tensor, task.horizon), query_count // 2)
        if count_holdout_cells(folds) >= MIN_HOLDOUT_SIZE:
            return folds
    return build_folds(_split_histories(tensor, task, query_count), query_count)


def check_task(tensor: Tensor, task: ValidationTask) -> None:
    """Raise ``InputError`` if `task` leaves nothing to predict, whatever the time budget is."""
    contexts = build_context_index(tensor)
    target = contexts.parse_context(task.target)
    contexts.get_excluded_combinations(task.exclude, target)
    if not tensor.combination_counts[match_target_combinations(contexts, target)].any():
        raise InputError(
            f"The tensor has no rows in the target {task.target!r}. Name levels that occur "
            "together, with positive weights."
        )
    if not (task.splits or task.predicts_next_event or is_auto(task.horizon)):
        first, last = tensor.require_times("A horizon")
        if math.ceil(parse_duration("horizon", task.horizon)) > last - first:
            raise InputError(
                f"horizon={task.horizon!r} leaves no training data, because the events span "
                f"{(last - first) / 86_400:.3g} days. Pass a shorter horizon, or 'auto'."
            )
    for index, (train, test) in enumerate(task.splits):
        if not len(_build_fold(train, test, task, 1).users):
            raise InputError(
                f"Validation split {index} has no test cell to predict: each of its {test.nnz:,} "
                f"cells is outside target={task.target!r}, has a user or item without training "
                f"events, or is removed by exclude={task.exclude!r}. Pass another split, or "
                "exclude=None to allow repeats."
            )


def _sample_users(tensor: Tensor, fraction: float, seed: int) -> Tensor:
    """Return a tensor of about `fraction` of the users, at least one, with all their events."""
    if fraction >= 1:
        return tensor
    draws = np.where(tensor.user_counts, np.random.default_rng(seed).random(tensor.shape[0]), 1)
    return select_users(tensor, np.flatnonzero(draws <= max(fraction, draws.min())))


def _split_periods(tensor: Tensor, horizon: Duration) -> list[tuple[Tensor, Tensor]]:
    """Return as many of the last `FOLD_COUNT` periods as leave training data."""
    for count in range(FOLD_COUNT, 0, -1):
        try:
            return list(time_folds(tensor, count, None if is_auto(horizon) else horizon))
        except ShortLogError:
            continue
    return []


def _split_histories(
    tensor: Tensor, task: ValidationTask, query_count: int
) -> list[tuple[Tensor, Tensor]]:
    """Hold out a part of each user's history: the last events, or random ones without times."""
    contexts = build_context_index(tensor)
    target = contexts.parse_context(task.target)
    is_target = match_target_combinations(contexts, target)
    is_excluded = contexts.get_excluded_combinations(task.exclude, target)
    levels = {
        mode: vocabulary.labels[[code for code, weight in pairs if weight > 0]].tolist()
        for mode, vocabulary, pairs in zip(contexts.modes, contexts.levels, target)
        if pairs
    }
    user_count = max(int(np.count_nonzero(tensor.user_counts)), 1)
    cell_count = HOLDOUT_FRACTION * int(tensor.combination_counts[is_target].sum())
    item_count = max(round(min(cell_count, query_count) / user_count), 1)
    if task.predicts_next_event:  # Each earlier fold lacks one more event of each user.
        splits = [leave_last_out(tensor, levels, seed=task.seed)]
        while len(splits) < min(item_count, FOLD_COUNT):
            splits.insert(0, leave_last_out(splits[0][0], levels, seed=task.seed))
        return splits
    if not tensor.time_range:
        if tensor.implicit and (is_excluded is None or not is_excluded[is_target].any()):
            return [_split_amounts(tensor, is_target, task.seed)]
        if not (levels and tensor.implicit):
            return [split_cells(tensor, HOLDOUT_FRACTION, task.seed)]
    whole_pair = is_excluded is not None and bool(is_excluded.all())
    return [leave_last_out(tensor, levels, item_count, whole_pair=whole_pair, seed=task.seed)]


def _split_amounts(tensor: Tensor, is_target: np.ndarray, seed: int) -> tuple[Tensor, Tensor]:
    """Hold out single events of a tensor without times, so that a held-out item can be a repeat.

    The smallest positive amount counts as one event.
    """
    unit = min(tensor.map_blocks(_find_min_amount))
    train, test = (tensor.map_events(_take_events, is_target, unit, seed, b) for b in (False, True))
    return train, test


def _find_min_amount(cells: Cells) -> float:
    return float(cells.values.min(initial=np.inf, where=cells.values > 0))


def _take_events(
    cells: Cells, is_target: np.ndarray, unit: float, seed: int, is_test: bool
) -> Cells:
    probabilities = 1 - (1 - HOLDOUT_FRACTION) ** (cells.values.clip(0) / unit)
    is_drawn = draw_uniform(seed, compute_pair_keys(cells), cells.contexts) < probabilities
    is_drawn &= is_target[cells.contexts]
    if is_test:
        return filter_cells(cells, is_drawn)
    values = np.where(is_drawn, cells.values - np.float32(unit), cells.values)
    return filter_cells(cells._replace(values=values), ~is_drawn | (values > 0))


def _build_fold(train: Tensor, test: Tensor, task: ValidationTask, size: int) -> ValidationFold:
    """Query up to `size` users. A test cell counts only if `train` has its user and its item."""
    test = test.map_events(_count_positive_events) if train.implicit else test
    contexts, future = build_context_index(train), _recode_cells(test, train)
    target = contexts.parse_context(task.target)
    is_counted = match_target_combinations(contexts, target)[future.contexts]
    is_counted &= train.user_counts[future.compute_row_indices()] > 0
    is_counted &= train.item_counts[future.items] > 0
    future = filter_cells(future, is_counted)
    users = np.flatnonzero(np.diff(future.indptr))
    history, future = select_users(train, users).gather_cells(), take_users(future, users)

    allowed, is_excluded = future, contexts.get_excluded_combinations(task.exclude, target)
    if is_excluded is not None and train.implicit:
        excluded_keys = compute_pair_keys(history)[is_excluded[history.contexts]]
        allowed = filter_cells(future, ~np.isin(compute_pair_keys(future), excluded_keys))
    rows = np.random.default_rng(task.seed).permutation(np.flatnonzero(np.diff(allowed.indptr)))
    rows = np.sort(rows[:size])
    history, future, allowed = (take_users(cells, rows) for cells in (history, future, allowed))
    relevant_items = sum_by_item(allowed, np.ones(len(allowed.items)))
    return ValidationFold(train, target, task.exclude, users[rows], history, future, relevant_items)


def _count_positive_events(events: Cells) -> Cells:
    return filter_cells(events._replace(values=np.ones_like(events.values)), events.values > 0)


def _recode_cells(test: Tensor, train: Tensor) -> Cells:
    """Return the cells of `test` in the codes of `train`, without those of unknown labels."""
    codes = [Vocabulary(train.labels[dim]).get_codes(test.labels[dim]) for dim in train.dims]
    levels = np.empty_like(test.combinations)
    for axis, level_codes in enumerate(codes[2:]):
        levels[:, axis] = level_codes[test.combinations[:, axis]]
    combinations = np.where(
        (levels < 0).any(axis=1), -1, find_combinations(train.combinations, levels.clip(0))
    )
    return merge_cells([(test.gather_cells(), IndexMapping(codes, combinations))], train.shape[0])
