"""Items that go with an item, from their co-occurrence in the model's stored history.

A cell keeps only the time of its latest event, so the history lacks the earlier baskets of an item
that a user buys repeatedly. Each user's last basket is complete, however, and the item statistics
of this module come from those baskets.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from daskhoals.kernels.block_construction import filter_cells
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import expand_indptr, split_rows
from daskhoals.kernels.histories import Histories, mask_interactions
from daskhoals.kernels.related_items import PairSource, select_related_items
from daskhoals.kernels.top_k import allocate_heaps
from daskhoals.model.cooccurrence import OccurrenceIndex
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.inputs import get_known_codes
from daskhoals.model.type_aliases import ContextSpec, Ids
from daskhoals.serving.results import build_result_frame
from daskhoals.validation import check_integer

# Two events this far apart count half, and a basket spans this time.
MIN_TIME_SCALE_SECONDS = 86_400.0
# In a log without sessions or baskets, few pairs are a day apart, and chance would decide among
# them. So the time scale spans at least this many of the short gaps between a user's items.
GAPS_PER_TIME_SCALE = 100
# An item in the share p of the baskets has the weight (1 - p ** 2) ** BASKET_SHARE_EXPONENT. That
# is 0.94 for a best seller at 10%, and 0.02 for a shopping bag at 70%, which goes with anything.
BASKET_SHARE_EXPONENT = 6
# The repeat rate of an item with this many users is shrunk by half.
REPEAT_PRIOR_USER_COUNT = 100
# The weight of co-occurrence in any context. It fills a list where the requested context has few
# pairs. It is small because items that are viewed together are substitutes rather than complements.
OTHER_CONTEXT_WEIGHT = 0.002
# An index is as large as the history, so only this many contexts are cached.
MAX_CACHED_INDEXES = 8


class PairIndex(NamedTuple):
    """The history in one context.

    Attributes
    ----------
    occurrences, source
        The latest items of each user, and the same arrays with the weights of their pairs.
    time_scale
        The unit of ``source.times``, in seconds.
    user_indptr, users
        All users of each item in CSR form, in ascending order.
    """

    occurrences: OccurrenceIndex
    source: PairSource
    time_scale: float
    user_indptr: np.ndarray
    users: np.ndarray

    @classmethod
    def from_cells(cls, cells: Cells, n_items: int, time_scale: float | None = None) -> PairIndex:
        """Index `cells`. By default, they determine the time scale."""
        cells = filter_cells(cells, mask_interactions(cells))
        index = OccurrenceIndex.from_cells(cells, n_items)
        time_scale = time_scale or _choose_time_scale(index.histories)
        histories = index.histories._replace(times=index.histories.times / time_scale)
        weights = _compute_item_weights(histories, index.user_counts)
        source = PairSource(*histories, index.indptr, index.entries, index.users, *weights)
        pairs = np.ones(len(cells.items), bool), (cells.items, cells.compute_row_indices())
        matrix = csr_array(pairs, (n_items, cells.n_users))
        return cls(
            index,
            source,
            time_scale,
            matrix.indptr.astype(np.int64),
            matrix.indices.astype(np.int32),
        )


def find_related_items(
    model: FittedModel,
    items: Ids,
    n: int,
    context: ContextSpec,
    allowed: np.ndarray | None,
    min_users: int = 0,
) -> pd.DataFrame:
    """Return the `n` items in the mask `allowed` that co-occur most with each of `items`."""
    n = min(check_integer("n", n, minimum=1), model.n_items)
    min_users = min(check_integer("min_users", min_users), model.n_users + 1)
    parsed_context = model.contexts.parse_context(context)
    overall_index = get_pair_index(model)
    index = get_pair_index(model, model.contexts.compute_combination_weights(parsed_context) > 0)
    ids, codes = get_known_codes(
        model.item_ids, model.known_items, items, model.schema.item, skip_unknown=True
    )
    (related, scores), supports = allocate_heaps(len(codes), n), np.zeros((len(codes), n), np.int64)
    select_related_items(
        codes,
        index.source,
        overall_index.source,
        0.0 if index is overall_index else OTHER_CONTEXT_WEIGHT,
        index.user_indptr,
        index.users,
        min_users,
        np.ones(model.n_items, bool) if allowed is None else allowed.copy(),
        related,
        scores,
        supports,
    )
    request_columns, top = {model.schema.item: ids}, (related, scores, supports)
    return build_result_frame(
        request_columns, "related", model.item_ids.labels, top, extra_name="support"
    )


def get_pair_index(model: FittedModel, combination_mask: np.ndarray | None = None) -> PairIndex:
    """Return the cached index of the history in the masked combinations, or in all of them."""
    cells = model.require_history("Finding related items")
    if combination_mask is not None and combination_mask[model.combination_counts > 0].all():
        combination_mask = None
    key = None if combination_mask is None else combination_mask.tobytes()
    indexes, time_scale = model.cache.setdefault("occurrence_indexes", {}), None
    if (index := indexes.get(key)) is not None:
        return index
    if combination_mask is not None:
        cells = filter_cells(cells, combination_mask[cells.contexts])
        time_scale = get_pair_index(model).time_scale
    if len(indexes) >= MAX_CACHED_INDEXES:
        indexes.clear()
    index = indexes[key] = PairIndex.from_cells(cells, model.n_items, time_scale)
    return index


def _choose_time_scale(histories: Histories) -> float:
    """Return the seconds that suit the lower quartile of the gaps within histories."""
    gaps = np.diff(histories.times)[np.diff(expand_indptr(histories.indptr, np.int32)) == 0]
    short_gap = float(np.quantile(gaps, 0.25)) if len(gaps) else 0.0
    return max(MIN_TIME_SCALE_SECONDS, GAPS_PER_TIME_SCALE * short_gap)


def _compute_item_weights(
    histories: Histories, user_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `item_weights` and `repeat_rates` of a ``PairSource``.

    An item that a user bought once is in the last of the user's k baskets with probability 1 / k.
    Its excess over that is its repeat rate: the share of its users' baskets that buy it again.
    A common user adds that rate to a pair's score, for the baskets that the history lacks.
    """
    indptr, items, times = histories
    users, n_items = expand_indptr(indptr), len(user_counts)
    basket_ages = np.floor(times[indptr[users + 1] - 1] - times)
    basket_counts = np.bincount(split_rows(indptr, basket_ages)[1])
    last_counts = np.bincount(items[basket_ages == 0], minlength=n_items)
    excess_counts = last_counts - np.bincount(items, 1 / basket_counts[users], n_items)
    shares = last_counts / (np.count_nonzero(basket_counts) + 1)
    repeat_rates = excess_counts.clip(0) / (user_counts + REPEAT_PRIOR_USER_COUNT)
    return (1 - shares**2) ** BASKET_SHARE_EXPONENT, repeat_rates
