"""Validation splits with the same target and exclusion as the final requests."""

import math
from typing import NamedTuple

import numpy as np

from daskhoals.data import Tensor
from daskhoals.data.label_encoding import encode_combinations
from daskhoals.data.sampling import select_users
from daskhoals.kernels.block_construction import NO_TIME, concatenate_blocks, filter_cells
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import CsrMatrix, build_from_pairs, mark_run_boundaries
from daskhoals.kernels.hashing import compute_pair_keys, draw_uniform
from daskhoals.model.contexts import Context, ContextIndex
from daskhoals.model.type_aliases import ExcludeSpec

# Of a user's items in the target. Removing more would make the histories unlike the final ones.
MAX_HOLDOUT_FRACTION = 0.25
# This many of the most frequent combinations are also requested by name, one scorer each.
MAX_NAMED_CONTEXTS = 24
# The offsets from the seed that make the random draws of this module independent.
TIE_DRAW, NAMED_DRAW, TESTED_DRAW, ORDER_DRAW, QUOTA_DRAW, SAMPLE_DRAW = range(6)


class ValidationQueries(NamedTuple):
    """The users who are queried in one context, and the held-out items of each."""

    context: Context
    exclude: ExcludeSpec
    users: np.ndarray
    relevant_items: CsrMatrix


class ValidationSplit(NamedTuple):
    """The training tensor, the held-out cells, and the queries that look for those cells."""

    train: Tensor
    holdout: Cells
    requests: list[ValidationQueries]


class HoldoutSpec(NamedTuple):
    """What to hold out. The arrays have an element for each context combination.

    Attributes
    ----------
    is_target, is_excluded
        The combinations that the target covers, and those whose items its lists exclude.
    is_named
        Half of the users are queried in these by name, because the target omits a mode.
    groups
        Equal for combinations that differ only in modes that are derived from the time.
    excludes_by_group
        Whether a request by name excludes the user's items in its group, not in `is_excluded`.
    tested_fraction, max_per_user
        The fraction of the users who are tested, and the maximum held-out events of each.
    min_per_user
        The minimum held-out events of a tested user with an event in the target.
    unit
        The amount that counts as one event.
    """

    is_target: np.ndarray
    is_excluded: np.ndarray
    is_named: np.ndarray
    groups: np.ndarray
    excludes_by_group: bool
    tested_fraction: float
    max_per_user: int
    min_per_user: int
    unit: float
    seed: int


def make_context_index(tensor: Tensor) -> ContextIndex:
    """Return the index of the context levels and combinations of `tensor`."""
    return ContextIndex(
        tensor.schema, tensor.labels, tensor.combinations, tensor.combination_counts
    )


def match_target_combinations(contexts: ContextIndex, target: Context) -> np.ndarray:
    """Mask the combinations whose events count. A level with a negative weight does not count."""
    positive = tuple(tuple(pair for pair in pairs if pair[1] > 0) for pairs in target)
    has_every_mode = list(map(bool, positive)) == list(map(bool, target))
    return contexts.match_combinations(positive) & has_every_mode


def make_validation_split(
    tensor: Tensor,
    target: Context,
    exclude: ExcludeSpec,
    size: int,
    seed: int,
    is_next_event: bool = False,
) -> ValidationSplit:
    """Hold out about `size` events in the target: the users' last, or random ones without times.

    With `is_next_event`, exactly one event is held out of each tested user.
    """
    contexts = make_context_index(tensor)
    spec = _build_holdout_spec(tensor, contexts, target, exclude, size, seed)
    if is_next_event:
        spec = spec._replace(min_per_user=1, max_per_user=1)
    sides = tensor.events.map(split_holdout, spec)
    events = sides.map(_select_side, 0)
    train = Tensor(
        tensor.schema, tensor.labels, tensor.combinations, tensor.bounds, events, tensor.features
    )
    holdout = concatenate_blocks(sides.map(_select_side, 1).gather_values())
    is_named = _mask_named_events(holdout, spec.is_named, seed)
    return ValidationSplit(
        train, holdout, _group_queries(contexts, holdout, is_named, target, exclude)
    )


def build_later_split(
    train: Tensor, later: Cells, target: Context, exclude: ExcludeSpec, user_count: int, seed: int
) -> ValidationSplit:
    """Query up to `user_count` users of `train` for their `later` cells, which have its codes.

    A later cell counts if it is in the target, `train` has its user and its item, and `exclude`
    allows the item. If the target omits a mode, half of the users are also queried by name.
    """
    contexts = make_context_index(train)
    is_target = match_target_combinations(contexts, target)
    is_known = (train.user_counts[later.compute_row_indices()] > 0) & (
        train.item_counts[later.items] > 0
    )
    later = filter_cells(later, is_known & _mask_relevant(later, is_target))
    history = concatenate_blocks(train.map_blocks(_select_users, np.diff(later.indptr) > 0))
    history_keys, later_keys = compute_pair_keys(history), compute_pair_keys(later)

    def mask_allowed(context: Context, keys: np.ndarray) -> np.ndarray:
        is_excluded = contexts.get_excluded_combinations(exclude, context)
        if is_excluded is None or not train.implicit:
            return np.ones(len(keys), bool)
        return ~np.isin(keys, history_keys[is_excluded[history.contexts]])

    users, is_allowed = later.compute_row_indices(), mask_allowed(target, later_keys)
    eligible = np.unique(users[is_allowed])
    tested = eligible[np.argsort(draw_uniform(seed + TESTED_DRAW, eligible))[:user_count]]
    is_tested = np.isin(users, tested)
    holdout = filter_cells(later, is_tested & is_allowed)
    requests = _group_queries(
        contexts, holdout, np.zeros(len(holdout.items), bool), target, exclude
    )

    is_named = _mask_named_events(later, _mask_named_combinations(contexts, target), seed)
    named = filter_cells(later, is_tested & is_named)
    for context, rows in _group_by_context(
        contexts, named, np.ones(len(named.items), bool), target
    ):
        keys = compute_pair_keys(named)[rows]
        if len(keys := keys[mask_allowed(context, keys)]):
            requests.append(_build_queries(context, exclude, keys))
    return ValidationSplit(train, holdout, requests)


def _select_users(cells: Cells, is_selected: np.ndarray) -> Cells:
    return filter_cells(
        cells, np.repeat(is_selected[cells.start : cells.stop], np.diff(cells.indptr))
    )


def _group_by_context(
    contexts: ContextIndex, cells: Cells, is_named: np.ndarray, target: Context
) -> list[tuple[Context, np.ndarray]]:
    """Group `cells` by their request: `target`, with the cell's other levels where `is_named`."""
    if not len(cells.items):
        return []
    levels = contexts.combinations[cells.contexts]
    levels[~is_named] = -1
    levels[:, [bool(pairs) for pairs in target]] = -1
    return list(contexts.group_rows(levels, target))


def _group_queries(
    contexts: ContextIndex,
    cells: Cells,
    is_named: np.ndarray,
    target: Context,
    exclude: ExcludeSpec,
) -> list[ValidationQueries]:
    keys, groups = compute_pair_keys(cells), _group_by_context(contexts, cells, is_named, target)
    return [_build_queries(context, exclude, keys[rows]) for context, rows in groups]


def _build_queries(
    context: Context, exclude: ExcludeSpec, pair_keys: np.ndarray
) -> ValidationQueries:
    pair_keys = np.unique(pair_keys)
    users, rows = np.unique(pair_keys >> 32, return_inverse=True)
    return ValidationQueries(context, exclude, users, build_from_pairs(rows, pair_keys, len(users)))


def _mask_named_combinations(contexts: ContextIndex, target: Context) -> np.ndarray:
    """Mask the most frequent combinations in `target`, or none if it names every mode."""
    is_named = np.zeros(len(contexts.combinations), bool)
    if not all(target):
        counts = contexts.counts * match_target_combinations(contexts, target)
        is_named[np.argsort(-counts, kind="stable")[:MAX_NAMED_CONTEXTS]] = True
    return is_named


def _build_holdout_spec(
    tensor: Tensor,
    contexts: ContextIndex,
    target: Context,
    exclude: ExcludeSpec,
    size: int,
    seed: int,
) -> HoldoutSpec:
    is_target = match_target_combinations(contexts, target)
    is_excluded = contexts.get_excluded_combinations(exclude, target)
    open_logged_levels = [
        levels
        for mode, levels, pairs in zip(contexts.modes, tensor.combinations.T, target)
        if mode not in tensor.schema.derived and not pairs
    ]
    user_counts, units = zip(*tensor.map_blocks(_summarize_target, is_target))
    events_per_user = size / max(sum(user_counts), 1)
    return HoldoutSpec(
        is_target,
        np.zeros_like(is_target) if is_excluded is None else is_excluded,
        is_named=_mask_named_combinations(contexts, target),
        groups=encode_combinations(open_logged_levels, len(is_target))[0],
        excludes_by_group=isinstance(exclude, str) and exclude == "context",
        tested_fraction=events_per_user,
        max_per_user=math.ceil(events_per_user - MAX_HOLDOUT_FRACTION) or 1,
        min_per_user=0,
        unit=min(units),
        seed=seed,
    )


def _summarize_target(cells: Cells, is_target: np.ndarray) -> tuple[int, float]:
    """Return the number of users with a cell in the target, and the smallest amount there."""
    is_relevant = _mask_relevant(cells, is_target)
    user_count = np.count_nonzero(np.bincount(cells.compute_row_indices()[is_relevant]))
    return int(user_count), float(cells.values[is_relevant].min(initial=np.inf))


def _mask_relevant(events: Cells, is_target: np.ndarray) -> np.ndarray:
    return is_target[events.contexts] & ((events.values > 0) | (events.weights is not None))


def _mask_named_events(events: Cells, is_named: np.ndarray, seed: int) -> np.ndarray:
    in_half = draw_uniform(seed + NAMED_DRAW, np.arange(events.start, events.stop)) < 0.5
    return in_half[events.compute_row_indices()] & is_named[events.contexts]


def _select_side(sides: tuple[Cells, Cells], index: int) -> Cells:
    return sides[index]


def split_holdout(events: Cells, spec: HoldoutSpec) -> tuple[Cells, Cells]:
    """Return the training events and the held-out events of one partition.

    Events that would cause a held-out item to be excluded are dropped, and so are the user's later
    events. If lists may repeat an item, its earlier events stay.
    """
    users, pairs = events.compute_row_indices(), compute_pair_keys(events)
    times = np.zeros(len(users), np.int64) if events.times is None else events.times
    is_named = _mask_named_events(events, spec.is_named, spec.seed)
    groups = np.where(is_named & spec.excludes_by_group, spec.groups[events.contexts], -1)
    is_excluded = spec.is_excluded[events.contexts]
    # A cell of ratings is their mean, from which no single rating can be removed.
    may_repeat = ~is_excluded & (events.weights is None)
    holdout = _choose_holdout_events(events, spec, times, groups, may_repeat)

    drop_mask = is_excluded & np.isin(pairs, pairs[holdout[groups[holdout] < 0]])
    if len(named := holdout[groups[holdout] >= 0]):
        related = np.flatnonzero(is_excluded & np.isin(pairs, pairs[named]))
        keys = np.searchsorted(np.unique(pairs[related]), pairs[related]) << 32
        keys |= spec.groups[events.contexts[related]]
        drop_mask[related] |= np.isin(keys, keys[np.isin(related, named)])
    values = events.values.copy()
    is_decremented = may_repeat[holdout] & (values[holdout] > spec.unit) & (events.times is None)
    values[holdout[is_decremented]] -= spec.unit
    drop_mask[holdout[~is_decremented]] = True

    cuts = np.full(events.n_users, np.iinfo(np.int64).max)
    dated = holdout[times[holdout] != NO_TIME]
    np.minimum.at(cuts, users[dated], times[dated])
    drop_mask |= times > cuts[users]
    # A user who would have no training event left is not tested.
    is_tested = (np.bincount(users[~drop_mask], minlength=events.n_users) > 0)[users]
    holdout_mask = np.zeros(len(users), bool)
    holdout_mask[holdout] = True
    train = filter_cells(events._replace(values=values), ~(drop_mask & is_tested))
    return train, filter_cells(events, holdout_mask & is_tested)


def _choose_holdout_events(
    events: Cells, spec: HoldoutSpec, times: np.ndarray, groups: np.ndarray, may_repeat: np.ndarray
) -> np.ndarray:
    """Return the indices of the events to hold out."""
    users, pairs = events.compute_row_indices(), compute_pair_keys(events)
    user_codes = np.arange(events.start, events.stop)
    is_tested = draw_uniform(spec.seed + TESTED_DRAW, user_codes) < spec.tested_fraction
    rows = np.flatnonzero(_mask_relevant(events, spec.is_target) & is_tested[users])
    draws = draw_uniform(spec.seed + TIE_DRAW, pairs[rows], events.contexts[rows])
    # If an item is not recommended twice, only its first event can be predicted.
    rows = rows[np.lexsort([draws, times[rows], groups[rows], pairs[rows]])]
    rows = rows[mark_run_boundaries(pairs[rows], groups[rows])[:-1] | may_repeat[rows]]

    draws = draw_uniform(spec.seed + ORDER_DRAW, pairs[rows], events.contexts[rows])
    if events.times is None:  # A cell is drawn as often as its events would be.
        draws **= np.where(may_repeat[rows], spec.unit / events.values[rows].clip(1e-30), 1)
    rows = rows[np.lexsort([draws, times[rows], users[rows]])]
    sizes = np.bincount(users[rows], minlength=events.n_users)
    rounding = draw_uniform(spec.seed + QUOTA_DRAW, user_codes)
    quotas = np.floor(MAX_HOLDOUT_FRACTION * sizes + rounding)
    quotas = quotas.clip(spec.min_per_user, spec.max_per_user)
    steps_from_end = sizes.cumsum()[users[rows]] - np.arange(len(rows))
    return rows[steps_from_end <= quotas[users[rows]]]


def sample_users(tensor: Tensor, fraction: float, seed: int) -> Tensor:
    """Return a tensor of about `fraction` of the users, at least one, with all their events."""
    draws = draw_uniform(seed + SAMPLE_DRAW, np.arange(tensor.shape[0]))
    draws[tensor.user_counts == 0] = np.inf
    return select_users(tensor, np.flatnonzero(draws <= max(fraction, draws.min())))
