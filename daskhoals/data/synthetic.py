"""A seeded generator of shop logs."""

import math
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from daskhoals.validation import check_choice, check_integer, check_number

if TYPE_CHECKING:
    import dask.dataframe as dd

ACTIONS = ["view", "cart", "buy", "wish"]
# The number of item groups in a large catalog. It is a multiple of the 3 periods of the day.
MAX_GROUP_COUNT = 24
# Each chunk of users has a separate seed, so the log does not depend on the partitioning. A
# partition generates whole chunks, so a chunk is much smaller than a partition.
EVENTS_PER_CHUNK = 50_000
# The default partition size, which takes some tens of megabytes.
EVENTS_PER_PARTITION = 1_000_000
# Every process stores 16 bytes per catalog item, which is 1.6 GB at this limit.
MAX_ITEMS = 100_000_000
# This limits the task graph to 100,000 partitions of the default size.
MAX_EVENTS = 10**11
START_TIME = 1_704_067_200  # 2024-01-01
DAY_COUNT = 180


class ShopParameters(NamedTuple):
    """The validated parameters of ``shop_log``."""

    n_users: int
    n_items: int
    events_per_user: float
    n_actions: int
    seed: int

    @property
    def users_per_chunk(self) -> int:
        return math.ceil(EVENTS_PER_CHUNK / self.events_per_user)


def shop_log(
    n_users: int = 2000,
    n_items: int = 500,
    events_per_user: float = 40,
    seed: int = 0,
    *,
    n_actions: int = 3,
    npartitions: int | None = None,
) -> "dd.DataFrame":
    """Generate a synthetic event log of an online shop.

    User activity and item popularity are skewed. Each user prefers two groups of items, and each
    group is visited more often in one period of the day. Every visit is a ``view``. Some visits
    continue to ``cart`` and ``buy``, more often within the user's preferred groups.

    Parameters
    ----------
    n_users : int, default 2000
        The number of users.
    n_items : int, default 500
        The number of items in the catalog.
    events_per_user : float, default 40
        The mean number of events per user.
    seed : int, default 0
        The random seed.
    n_actions : {3, 4}, default 3
        The number of action levels. The fourth is ``wish``.
    npartitions : int, optional
        The number of partitions, which does not affect the rows. By default each has about a
        million events.

    Returns
    -------
    dask.dataframe.DataFrame
        A lazy table with the columns ``user``, ``item``, ``action`` and ``time``.

    Raises
    ------
    InputError
        If a parameter is out of range.

    See Also
    --------
    shop_catalog : The names and attributes of the items.

    Examples
    --------
    >>> dh.shop_log(60, 30, 10).columns.tolist()
    ['user', 'item', 'action', 'time']
    """
    import dask.dataframe as dd

    for name, size, limit in [
        ("n_users", n_users, 2**31 - 1),
        ("n_items", n_items, MAX_ITEMS),
        (
            "npartitions",
            1 if npartitions is None else npartitions,
            MAX_EVENTS // EVENTS_PER_PARTITION,
        ),
    ]:
        check_integer(name, size, 1, limit)
    check_number(
        "events_per_user", events_per_user, 1, min(EVENTS_PER_PARTITION, MAX_EVENTS // n_users)
    )
    check_choice("n_actions", n_actions, [3, 4])
    check_integer("seed", seed)

    shop = ShopParameters(int(n_users), int(n_items), events_per_user, n_actions, int(seed))
    npartitions = npartitions or math.ceil(n_users * events_per_user / EVENTS_PER_PARTITION)
    divisions = np.linspace(0, n_users, min(npartitions, n_users) + 1, dtype=int).tolist()
    empty = np.empty(0, np.int64)
    meta = _build_frame(empty, empty, empty, empty, n_actions)
    return dd.from_map(generate_log, divisions[:-1], divisions[1:], args=[shop], meta=meta)


def generate_log(start: int, stop: int, shop: ShopParameters) -> pd.DataFrame:
    """Generate the events of the users from ``start`` up to, but excluding, ``stop``."""
    chunk_indices = range(start // shop.users_per_chunk, (stop - 1) // shop.users_per_chunk + 1)
    columns = [
        np.concatenate(column) for column in zip(*(_generate_chunk(shop, i) for i in chunk_indices))
    ]
    first, last = np.searchsorted(columns[0], [start, stop])
    users, items, actions, seconds = (column[first:last] for column in columns)
    return _build_frame(users, items, actions, seconds, shop.n_actions)


def _build_frame(
    users: np.ndarray, items: np.ndarray, actions: np.ndarray, seconds: np.ndarray, n_actions: int
) -> pd.DataFrame:
    names = pd.array(ACTIONS[:n_actions], dtype="str").take(actions)
    times = pd.DatetimeIndex(seconds.view("M8[s]"), tz="UTC")
    return pd.DataFrame({"user": users, "item": items, "action": names, "time": times}, copy=False)


def count_groups(n_items: int) -> int:
    """Return the number of item groups. The item of popularity rank r is in group r % count."""
    return min(MAX_GROUP_COUNT, math.isqrt(n_items) // 2 + 1)


@lru_cache(maxsize=1)
def generate_item_ranks(n_items: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the item at each popularity rank, and its relative conversion rate."""
    rng = np.random.default_rng([seed, 0])
    return rng.permutation(n_items), rng.uniform(0.4, 1.6, n_items)


def _generate_chunk(shop: ShopParameters, chunk_index: int) -> list[np.ndarray]:
    """Generate the user, item, action and time columns of one chunk of users."""
    rng = np.random.default_rng([shop.seed, 1, chunk_index])
    first = chunk_index * shop.users_per_chunk
    n_users = min(shop.users_per_chunk, shop.n_users - first)
    group_count = count_groups(shop.n_items)
    item_by_rank, conversion_rates = generate_item_ranks(shop.n_items, shop.seed)

    # A visit is one view plus the expected number of cart, buy and wish events.
    events_per_visit = 1.36 + 0.08 * (shop.n_actions == 4)
    activity = rng.lognormal(-0.32, 0.8, n_users)  # The mean is 1.
    visit_counts = 1 + rng.poisson(activity * max(shop.events_per_user / events_per_visit - 1, 0))
    users = np.repeat(np.arange(n_users), visit_counts)
    preferred_groups = rng.integers(group_count, size=(n_users, 2))

    group_draw, rank_draw, hour_draw, funnel_draw, wish_draw = rng.random((5, len(users)))
    is_preferred = group_draw < 0.75
    groups = np.where(
        is_preferred,
        preferred_groups[users, (group_draw > 0.5).astype(int)],
        rng.integers(group_count, size=len(users)),
    )
    # Within a group, popularity falls as a power of the rank.
    group_sizes = (shop.n_items - groups + group_count - 1) // group_count
    ranks = (rank_draw * rank_draw * group_sizes).astype(np.int64) * group_count + groups

    periods = np.where(hour_draw < 0.25, groups % 3, (hour_draw > 0.55) * 1 + (hour_draw > 0.9))
    seconds_of_day = (6 + 8 * periods) * 3600 + rng.integers(8 * 3600, size=len(users))
    seconds = START_TIME + rng.integers(DAY_COUNT, size=len(users)) * 86400 + seconds_of_day

    cart_probability = conversion_rates[ranks] * np.where(is_preferred, 0.29, 0.09)
    action_masks = [
        np.ones(len(users), bool),
        funnel_draw < cart_probability,
        funnel_draw < cart_probability / 2,
    ]
    if shop.n_actions == 4:
        action_masks.append(wish_draw < cart_probability / 3)
    visits, actions = np.nonzero(np.column_stack(action_masks))
    return [
        users[visits] + first,
        item_by_rank[ranks[visits]],
        actions,
        seconds[visits] + 90 * actions,
    ]
