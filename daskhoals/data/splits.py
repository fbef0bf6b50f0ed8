"""Splits of a tensor into training and test tensors.

Both tensors keep all the labels, so their codes agree. Every random number is a hash of the seed
and the codes, so a split does not depend on the partitioning.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise

import numpy as np

from daskhoals.data.tensor import Tensor, check_tensor
from daskhoals.data.time_range import mask_range
from daskhoals.data.timestamps import Duration, Time, parse_duration, parse_timestamp
from daskhoals.errors import InputError
from daskhoals.kernels.block_construction import NO_TIME, filter_cells
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.hashing import compute_pair_keys, draw_uniform
from daskhoals.validation import check_integer, check_positive

type Split = tuple[Tensor, Tensor]
TRAIN, TEST, DROPPED = 0, 1, 2
# Two passes with this many bins resolve 2**32 seconds (136 years) to one second.
HISTOGRAM_BIN_COUNT = 65536
# Without a horizon, each period of time_folds has this share of the events, or less if the periods
# together would exceed MAX_TESTED_SHARE. The first fold then still trains on half of the log.
PERIOD_SHARE, MAX_TESTED_SHARE = 0.1, 0.5


class ShortLogError(InputError):
    """The events have too few distinct times, or too short a range, for the requested folds."""


def split_cells(tensor: Tensor, test_size: float = 0.2, seed: int = 0) -> Split:
    """Hold out each cell, with all its events, with a fixed probability.

    Parameters
    ----------
    tensor : Tensor
        The events to split.
    test_size : float, default 0.2
        The hold-out probability, strictly between 0 and 1.
    seed : int, default 0
        The random seed. The result does not depend on the partitioning.

    Returns
    -------
    train, test : Tensor
        Two tensors with all the labels of `tensor`.

    Raises
    ------
    InputError
        If `tensor` is not a ``Tensor`` or a parameter is out of range.

    Examples
    --------
    >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10), context="action", time="time")
    >>> train, test = dh.data.split_cells(tensor)
    >>> train.nnz + test.nnz == tensor.nnz
    True
    """
    _check_arguments(tensor, seed, test_size=test_size)
    return _split_tensor(tensor, _mask_random_interval, True, 0.0, test_size, seed)


def split_pairs(tensor: Tensor, test_size: float = 0.2, seed: int = 0) -> Split:
    """Hold out each (user, item) pair, in all its contexts, with a fixed probability.

    Parameters
    ----------
    tensor : Tensor
        The events to split.
    test_size : float, default 0.2
        The hold-out probability, strictly between 0 and 1.
    seed : int, default 0
        The random seed. The result does not depend on the partitioning.

    Returns
    -------
    train, test : Tensor
        Two tensors with all the labels of `tensor`.

    Raises
    ------
    InputError
        If `tensor` is not a ``Tensor`` or a parameter is out of range.

    Examples
    --------
    >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10), context="action", time="time")
    >>> train, test = dh.data.split_pairs(tensor)
    >>> train.nnz + test.nnz == tensor.nnz
    True
    """
    _check_arguments(tensor, seed, test_size=test_size)
    return _split_tensor(tensor, _mask_random_interval, False, 0.0, test_size, seed)


def k_folds(tensor: Tensor, n_folds: int = 5, by: str = "pair", seed: int = 0) -> Iterator[Split]:
    """Create cross-validation folds that hold out each pair or cell exactly once.

    Parameters
    ----------
    tensor : Tensor
        The events to split.
    n_folds : int, default 5
        The number of folds, at least 2.
    by : {"pair", "cell"}, default "pair"
        Whether (user, item) pairs or single cells are assigned to folds.
    seed : int, default 0
        The random seed. The result does not depend on the partitioning.

    Returns
    -------
    iterator of (Tensor, Tensor)
        The training and test tensors of each fold, computed on iteration.

    Raises
    ------
    InputError
        If `tensor` is not a ``Tensor`` or a parameter is out of range.

    Examples
    --------
    >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10), context="action", time="time")
    >>> sum(test.nnz for _, test in dh.data.k_folds(tensor, 3)) == tensor.nnz
    True
    """
    _check_arguments(tensor, seed, n_folds=n_folds)
    if by not in ("pair", "cell"):
        raise InputError(f"by={by!r} must be 'pair' or 'cell'.")
    return (
        _split_tensor(
            tensor, _mask_random_interval, by == "cell", fold / n_folds, (fold + 1) / n_folds, seed
        )
        for fold in range(n_folds)
    )


def user_folds(
    tensor: Tensor, n_folds: int = 5, test_size: float = 0.3, seed: int = 0
) -> Iterator[Split]:
    """Create the HOALS paper's folds, each of which tests a disjoint group of users.

    The number of held-out pairs is rounded per user, and every user keeps a training pair.

    Parameters
    ----------
    tensor : Tensor
        The events to split.
    n_folds : int, default 5
        The number of folds, at least 2.
    test_size : float, default 0.3
        The fraction of each tested user's pairs to hold out, strictly between 0 and 1.
    seed : int, default 0
        The random seed. The result does not depend on the partitioning.

    Returns
    -------
    iterator of (Tensor, Tensor)
        The training and test tensors of each fold, computed on iteration.

    Raises
    ------
    InputError
        If `tensor` is not a ``Tensor`` or a parameter is out of range.

    Examples
    --------
    >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10), context="action", time="time")
    >>> len(list(dh.data.user_folds(tensor, 3)))
    3
    """
    _check_arguments(tensor, seed, test_size=test_size, n_folds=n_folds)
    folds = np.random.default_rng(seed).permutation(tensor.shape[0]) % n_folds
    return (
        _split_tensor(tensor, _mask_user_fraction, folds == fold, test_size, seed)
        for fold in range(n_folds)
    )


def leave_last_out(
    tensor: Tensor,
    levels: Mapping[str, object] | None = None,
    n: int = 1,
    *,
    whole_pair: bool = False,
    keep_later: bool = False,
    seed: int = 0,
) -> Split:
    """Hold out the last `n` items of each user.

    Earlier events of a held-out item stay in the training data, so a repeat purchase is tested
    as a repeat. With `whole_pair`, and for ratings, they are tested too. A user who would have
    no training event left is not tested. An event outside ``tensor.time_range`` is treated as
    having no time.

    Parameters
    ----------
    tensor : Tensor
        The events to split.
    levels : mapping, optional
        Context levels such as ``{"action": "buy"}``. Only events with these levels determine the
        last items and are tested.
    n : int, default 1
        The number of items to hold out per user.
    whole_pair : bool, default False
        Whether to also remove the other events of the held-out items, such as views, from the
        training data.
    keep_later : bool, default False
        Whether to train on the events after the held-out ones. By default they are dropped.
    seed : int, default 0
        The random seed that breaks ties between equal or missing times.

    Returns
    -------
    train, test : Tensor
        Two tensors with all the labels of `tensor`.

    Raises
    ------
    InputError
        If a level is unknown or a parameter is out of range.

    Examples
    --------
    >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10), context="action", time="time")
    >>> train, test = dh.data.leave_last_out(tensor, {"action": "buy"})
    >>> int(test.user_counts.max())
    1
    """
    _check_arguments(tensor, seed, n=n)
    time_range = tensor.time_range and tensor.require_times("leave_last_out")
    return _split_tensor(
        tensor,
        _assign_last_items,
        tensor.match_combinations(levels),
        time_range,
        n,
        whole_pair,
        keep_later,
        seed,
    )


def split_by_time(tensor: Tensor, cut: Time | None = None, test_size: float = 0.2) -> Split:
    """Split the events at a point in time.

    Events before `cut` and events without a time are training data. The others are test data.

    Parameters
    ----------
    tensor : Tensor
        The events to split.
    cut : str, datetime or float, optional
        The start of the test period.
    test_size : float, default 0.2
        If `cut` is None, the approximate fraction of events to test, strictly between 0 and 1.

    Returns
    -------
    train, test : Tensor
        Two tensors with all the labels of `tensor`.

    Raises
    ------
    InputError
        If `tensor` has no times, or `cut` is invalid or leaves one side empty.

    Examples
    --------
    >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10), context="action", time="time")
    >>> train, test = dh.data.split_by_time(tensor, "2024-06-01")
    >>> train.time_range[1] < test.time_range[0]
    True
    """
    _check_arguments(tensor, 0, test_size=test_size)
    first, last = tensor.require_times("A split by time")
    if cut is None:
        seconds = max(find_time_quantile(tensor, 1 - test_size, first, last), first + 1)
    else:
        seconds = parse_timestamp("cut", cut, tensor.schema.timezone, tensor.schema.time_format)
    if not first < seconds <= last:
        ends = " to ".join(str(np.datetime64(end, "s")) for end in (first, last))
        raise InputError(
            f"A cut at {np.datetime64(seconds, 's')} leaves one side empty: the events run from "
            f"{ends} (UTC). Pass a cut between those."
        )
    return _split_tensor(tensor, _mask_from_time, seconds)


def time_folds(
    tensor: Tensor, n_folds: int = 3, horizon: Duration | None = None
) -> Iterator[Split]:
    """Create rolling folds, each of which trains on the past and tests on the next period.

    The test periods are consecutive, and the last one ends with the log. A period never ends in a
    pause, so none is empty. Events without a time and outliers before ``tensor.time_range`` are
    training data. Outliers after it are dropped.

    Parameters
    ----------
    tensor : Tensor
        The events to split.
    n_folds : int, default 3
        The number of folds, at least 1.
    horizon : str, timedelta or float, optional
        The duration of a test period, such as ``"7D"``. By default, each period has a tenth of the
        events. With more than five folds, the periods share the later half of the events.

    Returns
    -------
    iterator of (Tensor, Tensor)
        The training and test tensors of each fold in chronological order, computed on iteration.

    Raises
    ------
    InputError
        If `tensor` has no times, a parameter is invalid, or the periods leave no training data.

    Examples
    --------
    >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10), context="action", time="time")
    >>> folds = dh.data.time_folds(tensor, 2, horizon="30D")
    >>> [past.time_range[1] < period.time_range[0] for past, period in folds]
    [True, True]
    """
    check_tensor(tensor)
    n_folds = check_integer("n_folds", n_folds, minimum=1)
    duration = None if horizon is None else parse_duration("horizon", horizon)
    first, last = tensor.require_times("A split by time")
    share, cuts = min(PERIOD_SHARE, MAX_TESTED_SHARE / n_folds), [last + 1]
    for fold in range(1, n_folds + 1):
        latest = find_time_quantile(tensor, 1, first, cuts[-1] - 1)
        if duration is not None:
            cut = latest + 1 - math.ceil(min(duration, latest + 1 - first))
        elif (
            not first < (cut := find_time_quantile(tensor, 1 - fold * share, first, last)) <= latest
        ):
            cut = latest  # Many events have the same time.
        if cut <= first:
            ends = " to ".join(str(np.datetime64(end, "s")) for end in (first, last))
            raise ShortLogError(
                f"n_folds={n_folds} with horizon={horizon!r} leaves no training data: the events "
                f"run from {ends} (UTC), which allows {fold - 1} fold(s). Pass fewer folds or a "
                "shorter horizon."
            )
        cuts.append(cut)
    return (_split_tensor(tensor, _assign_period, *period) for period in pairwise(cuts[::-1]))


def _assign_period(events: Cells, start: int, end: int) -> np.ndarray:
    """Return ``TRAIN`` before `start`, ``TEST`` in ``[start, end)``, and ``DROPPED`` after it."""
    assert events.times is not None
    return np.select([events.times < start, events.times < end], [TRAIN, TEST], DROPPED)


def _check_arguments(tensor: Tensor, seed: int, test_size: float = 0.5, **counts: int) -> None:
    check_tensor(tensor)
    check_positive("test_size", test_size, below=1)
    check_integer("seed", seed)
    for name, count in counts.items():
        check_integer(name, count, minimum=2 if name == "n_folds" else 1)


def _split_tensor(tensor: Tensor, assign: Callable[..., np.ndarray], *args: object) -> Split:
    """Build both tensors. ``assign(events, *args)`` returns the subset of each event.

    The subsets are ``TRAIN``, ``TEST`` and ``DROPPED``, so a Boolean test mask is a valid
    result.
    """
    subsets = tensor.events.map(assign_subsets, assign, *args)
    train, test = (
        Tensor(
            tensor.schema,
            tensor.labels,
            tensor.combinations,
            tensor.bounds,
            subsets.map(take_subset, subset),
            tensor.features,
        )
        for subset in (TRAIN, TEST)
    )
    return train, test


def assign_subsets(events: Cells, assign: Callable[..., np.ndarray], *args: object) -> tuple:
    """Return the events of one partition with the subset of each event."""
    return events, assign(events, *args)


def take_subset(assigned: tuple[Cells, np.ndarray], subset: int) -> Cells:
    """Return the events that ``assign_subsets`` assigned to ``subset``."""
    events, subsets = assigned
    return filter_cells(events, subsets == subset)


def _mask_random_interval(
    events: Cells, by_cell: bool, low: float, high: float, seed: int
) -> np.ndarray:
    """Mask the events whose pair or cell has a uniform random number in ``[low, high)``."""
    draws = draw_uniform(seed, compute_pair_keys(events), *([events.contexts] if by_cell else []))
    return (low <= draws) & (draws < high)


def _mask_user_fraction(
    events: Cells, tested_users: np.ndarray, fraction: float, seed: int
) -> np.ndarray:
    """Mask a random ``fraction`` of the pairs of each user in the mask ``tested_users``."""
    tested = np.repeat(tested_users[events.start : events.stop], np.diff(events.indptr))
    pairs, pair_of_event = np.unique(compute_pair_keys(events)[tested], return_inverse=True)
    users = (pairs >> 32) - events.start
    pair_counts = np.bincount(users, minlength=events.n_users)
    test_pair_counts = np.minimum(np.floor(pair_counts * fraction + 0.5), pair_counts - 1)
    # Each user's pairs stay contiguous and are shuffled.
    order = np.lexsort([draw_uniform(seed, pairs), users])
    is_test_pair = np.empty(len(pairs), bool)
    is_test_pair[order] = (
        np.arange(len(pairs)) - (pair_counts.cumsum() - pair_counts)[users]
        < test_pair_counts[users]
    )
    tested[tested] = is_test_pair[pair_of_event]
    return tested


def _assign_last_items(
    events: Cells,
    combination_mask: np.ndarray,
    time_range: tuple[int, ...] | None,
    n: int,
    whole_pair: bool,
    keep_later: bool,
    seed: int,
) -> np.ndarray:
    """Return the subset of each event of one partition for ``leave_last_out``."""
    users, eligible = events.compute_row_indices(), combination_mask[events.contexts]
    if events.times is None or time_range is None:
        times = np.full(len(users), NO_TIME)
    else:
        times = np.where(mask_range(events.times, time_range), events.times, NO_TIME)
    candidates = np.flatnonzero(eligible)
    draws = draw_uniform(seed, compute_pair_keys(events)[candidates])
    in_pair = np.zeros(len(users), bool)
    cutoffs = np.full(events.n_users, np.iinfo(np.int64).max)
    for _ in range(n):
        if not len(candidates):
            break
        latest = candidates[_mask_user_maxima(times[candidates], users[candidates], events.n_users)]
        tie_breakers = draws[np.searchsorted(candidates, latest)]
        latest = latest[_mask_user_maxima(tie_breakers, users[latest], events.n_users)]
        last_items = np.full(events.n_users, -1, np.int32)
        last_items[users[latest]], cutoffs[users[latest]] = events.items[latest], times[latest]
        in_pair |= events.items == last_items[users]
        draws, candidates = draws[~in_pair[candidates]], candidates[~in_pair[candidates]]

    subsets = np.full(len(users), TRAIN, np.int8)
    if not keep_later:
        subsets[(times > cutoffs[users]) & (cutoffs[users] != NO_TIME)] = DROPPED
    if whole_pair:
        subsets[in_pair] = DROPPED
    elif events.weights is None:  # An earlier rating of the item would leak the tested one.
        in_pair &= times >= cutoffs[users]
    subsets[in_pair & eligible] = TEST
    has_history = np.bincount(users[subsets == TRAIN], minlength=events.n_users) > 0
    subsets[~has_history[users]] = TRAIN
    return subsets


def _mask_user_maxima(values: np.ndarray, users: np.ndarray, user_count: int) -> np.ndarray:
    """Mask the values that equal the maximum of their user."""
    maxima = np.full(user_count, values.min())
    np.maximum.at(maxima, users, values)
    return values == maxima[users]


def _mask_from_time(events: Cells, cut: int) -> np.ndarray:
    assert events.times is not None
    return events.times >= cut


def find_time_quantile(tensor: Tensor, quantile: float, low: int, high: int) -> int:
    """Find the exact event time at ``quantile`` by repeatedly refining a histogram."""
    preceding_count = None
    while low < high:
        width = (high - low) // HISTOGRAM_BIN_COUNT + 1
        counts = np.cumsum(sum(tensor.events.map(count_times, low, high, width).gather_values()))
        if preceding_count is None:
            preceding_count = min(round(quantile * counts[-1]), counts[-1] - 1)
        bin_index = int(np.searchsorted(counts, preceding_count, "right"))
        preceding_count -= counts[bin_index - 1] if bin_index else 0
        low, high = low + bin_index * width, min(low + (bin_index + 1) * width - 1, high)
    return low


def count_times(events: Cells, low: int, high: int, width: int) -> np.ndarray:
    """Compute the histogram of the times in ``[low, high]`` with bins of ``width`` seconds."""
    assert events.times is not None
    inside = events.times[(low <= events.times) & (events.times <= high)]
    return np.bincount((inside - low) // width, minlength=(high - low) // width + 1)
