"""The validation folds of a search: later periods, each user's next event, or the caller's own."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from daskhoals.automl.holdout import (
    ValidationSplit,
    build_later_split,
    make_context_index,
    make_validation_split,
    match_target_combinations,
)
from daskhoals.data import Tensor, Vocabulary, time_folds
from daskhoals.data.label_encoding import IndexMapping, find_combinations
from daskhoals.data.reindexing import merge_cells, read_with_schema
from daskhoals.data.small_tensors import run_in_client_if_small
from daskhoals.data.splits import ShortLogError
from daskhoals.data.timestamps import Duration, parse_duration
from daskhoals.errors import InputError
from daskhoals.kernels.cells import Cells
from daskhoals.model.type_aliases import ContextSpec, ExcludeSpec
from daskhoals.validation import is_auto

logger = logging.getLogger(__name__)

NEXT_EVENT = "next"
# Weights from one period follow its trends. Three periods are enough to separate those from what
# lasts, and a log with fewer than MIN_QUERY_COUNT users in them gets the higher count.
PERIOD_COUNT, MAX_PERIOD_COUNT, MIN_QUERY_COUNT = 3, 5, 1000
# With fewer held-out events than this, validation cannot tell two models apart.
MIN_HOLDOUT_SIZE = 20
# Each fold of next events removes one more event per user. This bounds what they remove together.
MAX_NEXT_EVENT_FOLDS, MAX_REMOVED_FRACTION = 3, 0.1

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


def create_folds(tensor: Tensor, task: ValidationTask, max_size: int) -> list[ValidationSplit]:
    """Return at least one fold, in chronological order, with about `max_size` queries in all."""
    if task.splits:
        return _convert_splits(task, max_size)
    with run_in_client_if_small(tensor) as tensor:
        return _split_tensor(tensor, task, max_size)


def _split_tensor(tensor: Tensor, task: ValidationTask, max_size: int) -> list[ValidationSplit]:
    """Return folds of next events or of later periods, or else one of held-out cells."""
    target = make_context_index(tensor).parse_context(task.target)
    if task.predicts_next_event:
        return _create_next_event_folds(tensor, task, max_size)
    if tensor.time_range:
        folds = _create_period_folds(tensor, task, PERIOD_COUNT, max_size)
        if len(folds) == PERIOD_COUNT and count_queries(folds) < min(MIN_QUERY_COUNT, max_size / 2):
            folds = _create_period_folds(tensor, task, MAX_PERIOD_COUNT, max_size)
        if count_holdout_events(folds) >= MIN_HOLDOUT_SIZE:
            logger.info(
                "Validating on %d periods, with %d queries.", len(folds), count_queries(folds)
            )
            return folds
        logger.info("Too few known users return in later periods; validating on last events.")
    return [make_validation_split(tensor, target, task.exclude, max_size, task.seed)]


def count_queries(folds: Sequence[ValidationSplit]) -> int:
    """Return the number of lists that a validation on `folds` computes."""
    return sum(len(queries.users) for fold in folds for queries in fold.requests)


def count_holdout_events(folds: Sequence[ValidationSplit]) -> int:
    """Return the number of held-out cells in `folds`."""
    return sum(len(fold.holdout.items) for fold in folds)


def _create_period_folds(
    tensor: Tensor, task: ValidationTask, fold_count: int, max_size: int
) -> list[ValidationSplit]:
    """Return up to `fold_count` folds, each of which predicts the period after its data."""
    horizon = None if is_auto(task.horizon) else task.horizon
    target = make_context_index(tensor).parse_context(task.target)
    for count in range(fold_count, 0, -1):
        try:
            splits = time_folds(tensor, count, horizon)
        except ShortLogError:
            continue
        folds = [
            build_later_split(
                past, period.gather_cells(), target, task.exclude, max_size // count, task.seed
            )
            for past, period in splits
        ]
        return [fold for fold in folds if fold.requests and fold.train.nnz]
    if horizon is not None:
        first, last = tensor.require_times("A horizon")
        raise InputError(
            f"horizon={horizon!r} leaves no training data, because the events span "
            f"{(last - first) / 86_400:.3g} days. Pass a shorter horizon, or 'auto'."
        )
    return []


def _create_next_event_folds(
    tensor: Tensor, task: ValidationTask, max_size: int
) -> list[ValidationSplit]:
    """Hold out each user's last event, then the one before it, while that removes few events."""
    target, folds = make_context_index(tensor).parse_context(task.target), deque[ValidationSplit]()
    train = tensor
    while len(folds) < MAX_NEXT_EVENT_FOLDS:
        size, seed = max_size - count_queries(folds), task.seed + 10 * len(folds)
        fold = make_validation_split(train, target, task.exclude, size, seed, is_next_event=True)
        removed_fraction = 1 - fold.train.nnz / tensor.nnz
        if folds and (not fold.requests or removed_fraction > MAX_REMOVED_FRACTION):
            break
        folds.appendleft(fold)
        train = fold.train
        if count_queries(folds) > max_size / 2:
            break
    return list(folds)


def _convert_splits(task: ValidationTask, max_size: int) -> list[ValidationSplit]:
    """Return a fold for each of the caller's splits."""
    folds = []
    for index, (train, test) in enumerate(task.splits):
        contexts = make_context_index(train)
        target = contexts.parse_context(task.target)
        size = max(max_size // len(task.splits), 1)
        later = _recode_cells(test, train)
        fold = build_later_split(train, later, target, task.exclude, size, task.seed)
        if not fold.requests:
            in_target = int(match_target_combinations(contexts, target)[later.contexts].sum())
            raise InputError(
                f"Validation split {index} has no test cell to predict: {in_target:,} of its "
                f"{test.nnz:,} cells are in the target, and each of those has a user or item "
                f"without training events, or is removed by exclude={task.exclude!r}. Pass another "
                "split, or exclude=None to allow repeats."
            )
        folds.append(fold)
    return folds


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
