"""The rule ``boost``, which orders the items of a ranking by ``rank / boost``.

An item with the boost b can enter a list from b times its length, so a search must be that deep.
The few items whose boosts are far above the others are outliers, whose ranks are counted instead.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from daskhoals.errors import InputError
from daskhoals.kernels.jit import require_contiguous
from daskhoals.kernels.list_selection import UNDETERMINED, count_ranks
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.type_aliases import BoostSpec
from daskhoals.serving.attributes import get_numeric_attribute
from daskhoals.validation import reject_argument

# The number of cached Series. The lookup of a catalog's IDs takes longer than a request.
MAX_CACHED_SERIES = 4
# The factor by which a search exceeds its expected depth, so that few lists need a second one.
DEPTH_MARGIN = 1.25
# An outlier's boost exceeds the median by this factor, at which counting is faster than searching.
MIN_OUTLIER_FACTOR = 100
# Each outlier costs a pass over the scores, whereas more of them fill a list from a shorter search.
MAX_OUTLIER_COUNT = 128


class RankedOutliers(NamedTuple):
    """The (users, outliers) ranks and scores. An ineligible item has the score -inf."""

    ranks: np.ndarray
    scores: np.ndarray


class Boosts(NamedTuple):
    """The boost of each item.

    Attributes
    ----------
    values : (n_items,) float64
    outliers
        The codes of the outliers.
    maximum
        The largest boost of any other item.
    depth_factor
        The number of ranks that usually suffices to determine one position of the boosted ranking.
    """

    values: np.ndarray
    outliers: np.ndarray
    maximum: float
    depth_factor: float

    @classmethod
    def from_values(cls, values: np.ndarray, labels: pd.Index) -> Boosts:
        """Validate the boosts of the items `labels`, where NaN means 1."""
        values = np.where(np.isnan(values), 1.0, values.astype(np.float64))
        if len(invalid := np.flatnonzero((values <= 0) | np.isinf(values))):
            raise InputError(
                f"The boost of the item {labels[invalid].tolist()[0]!r} is {values[invalid[0]]}. "
                "Pass finite numbers above 0, where 1 has no effect. To exclude items, use banned."
            )
        outliers = np.flatnonzero(values / MIN_OUTLIER_FACTOR > np.median(values))
        if len(outliers) > MAX_OUTLIER_COUNT:
            outliers = outliers[:0]
        others = np.delete(values, outliers)
        ratios = others / others.max()
        depth_factor = 1 / max(ratios.min(), ratios.mean() / DEPTH_MARGIN)
        return cls(values, outliers, float(others.max()), float(depth_factor))

    def rank_outliers(self, score_matrix: np.ndarray) -> RankedOutliers:
        """Rank the outliers in (users, items) scores, where -inf marks an ineligible item."""
        ranks = count_ranks(require_contiguous(score_matrix), require_contiguous(self.outliers))
        return RankedOutliers(ranks, score_matrix[:, self.outliers])

    def estimate_depth(self, position_count: int) -> int:
        """Return the depth of a search that should determine `position_count` positions."""
        return math.ceil(position_count * self.depth_factor)

    def reorder_rankings(
        self,
        items: np.ndarray,
        scores: np.ndarray,
        is_full_ranking: bool,
        outliers: RankedOutliers | None,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the items, scores and values of ``rank / boost`` in ascending order of the last.

        `items` and `scores` are prefixes of rankings. A position that an item beyond the prefix
        could take has the item ``UNDETERMINED``.
        """
        depth, is_truncated = items.shape[1], (items[:, -1:] >= 0) & (not is_full_ranking)
        boosted_ranks = np.arange(1, depth + 1) / self.values[items]
        if outliers is not None:
            is_beyond = (outliers.scores > -np.inf) & (items[..., None] != self.outliers).all(
                axis=1
            )
            outlier_ranks = np.maximum(outliers.ranks, depth + 1)
            by_rank = np.arange(len(items))[:, None], outlier_ranks.argsort(kind="stable")
            items = np.hstack(
                [items, np.where(is_beyond, self.outliers, -1)[by_rank]], dtype=np.int32
            )
            scores = np.hstack([scores, outliers.scores[by_rank]])
            boosted_ranks = np.hstack(
                [boosted_ranks, (outlier_ranks / self.values[self.outliers])[by_rank]]
            )
        boosted_ranks[items < 0] = np.inf
        row_starts = np.arange(0, items.size, items.shape[1])[:, None]
        order = boosted_ranks.argsort(kind="stable")[:, :depth] + row_starts
        items, scores, boosted_ranks = (
            array.take(order) for array in (items, scores, boosted_ranks)
        )
        items[is_truncated & (boosted_ranks >= (depth + 1) / self.maximum)] = UNDETERMINED
        return items, scores, boosted_ranks


def parse_boost(model: FittedModel, boost: BoostSpec) -> Boosts:
    """Validate `boost`, and return its cached values by item code."""
    if isinstance(boost, str):
        if ("boosts", boost) not in model.cache:
            values = get_numeric_attribute(model, boost, "boost")
            model.cache["boosts", boost] = Boosts.from_values(values, model.item_ids.labels)
        return model.cache["boosts", boost]
    if isinstance(boost, Mapping):
        boost = pd.Series(list(boost.values()), pd.Index(list(boost), object, tupleize_cols=False))
    if not isinstance(boost, pd.Series):
        raise InputError(
            "boost takes a Series or a dict of numbers by item ID, or the name of a numeric "
            f"attribute, not a {type(boost).__name__}."
        )
    try:
        values = boost.to_numpy(np.float64, na_value=np.nan)
    except TypeError, ValueError:
        reject_argument("boost", boost.head(3).to_dict(), "a number for each item ID")
    value_bytes, cached = values.tobytes(), model.cache.get("boost_series", ())
    for index, cached_bytes, boosts in cached:
        if cached_bytes == value_bytes and index.equals(boost.index):
            return boosts
    boosts = _align_boosts(model, boost.index, values)
    entry = boost.index, value_bytes, boosts
    model.cache["boost_series"] = (entry, *cached)[:MAX_CACHED_SERIES]
    return boosts


def _align_boosts(model: FittedModel, ids: pd.Index, values: np.ndarray) -> Boosts:
    """Return the boosts of the model's items from `values` by `ids`. Unknown IDs are ignored."""
    labels, codes = model.item_ids.labels, model.item_ids.get_codes(ids.to_flat_index())
    is_used = (codes >= 0) & ~np.isnan(values)
    codes, values, aligned = codes[is_used], values[is_used], np.ones(len(labels))
    aligned[codes] = values
    if len(conflicts := codes[aligned[codes] != values]):
        raise InputError(
            f"boost has several values for the items {labels[np.unique(conflicts)[:5]].tolist()}. "
            "Pass one value for each item."
        )
    return Boosts.from_values(aligned, labels)
