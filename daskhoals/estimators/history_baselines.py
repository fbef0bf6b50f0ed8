"""The personalized baselines without factors: item neighbors, and the user's own items."""

import numpy as np

from daskhoals.data import Tensor
from daskhoals.estimators.base import Fit, Recommender
from daskhoals.kernels.decomposition import Decomposition
from daskhoals.kernels.objective import Objective
from daskhoals.model.fitted_model import FittedModel
from daskhoals.signals.baseline import WeightedHistory, add_baseline
from daskhoals.validation import check_integer, check_number


class HistoryRecommender(Recommender):
    """Base class of the estimators whose only state is the users' history."""

    recency: float

    def _get_neighbor_count(self) -> int | None:
        """Return the validated number of neighbors per item, or None to use no neighbors."""
        return None

    def _factorize(self, tensor: Tensor) -> Fit:
        users, items, *contexts = (np.zeros((size, 0), np.float32) for size in tensor.shape)
        return Fit(Decomposition(users, items, tuple(contexts)), Objective("implicit"), [])

    def _extend_model(self, model: FittedModel, tensor: Tensor) -> FittedModel:
        check_number("recency", self.recency)
        signal = WeightedHistory(float(self.recency), self._get_neighbor_count())
        return add_baseline(model, signal, tensor.events)


class ItemKNN(HistoryRecommender):
    """Recommend the nearest neighbors of the items in a user's history.

    The similarity of two items is the cosine of their sets of users, over all contexts and each
    user's latest 1,000 items. The score of an item is the sum of its similarities to the user's
    cells, weighted as in ``UserHistory``. Popularity in the requested context breaks ties.

    `update` adds to the users' histories, and the similarities stay fixed until the next fit.
    `forget` removes those that no remaining user supports.

    Parameters
    ----------
    n_neighbors : int, default 100
        The number of most similar items to keep for each item.
    recency : float, default 0.5
        How much the latest cells dominate: a cell's weight is divided by ``(1 + k) ** recency``,
        where ``k`` is the number of the user's later cells. It has no effect without times.

    Examples
    --------
    >>> import pandas as pd
    >>> log = pd.DataFrame({"user": [1, 1, 2, 3], "item": ["tea", "jam", "tea", "oil"]})
    >>> dh.ItemKNN().fit(dh.from_dataframe(log)).recommend(2, n=1)["item"].tolist()
    ['jam']
    """

    def __init__(self, n_neighbors: int = 100, recency: float = 0.5) -> None:
        self.n_neighbors = n_neighbors
        self.recency = recency

    def _get_neighbor_count(self) -> int:
        return check_integer("n_neighbors", self.n_neighbors, minimum=1)


class UserHistory(HistoryRecommender):
    """Recommend a user's own items, the recent and frequent ones first.

    The score of an item is the sum of ``log2(1 + amount) / (1 + k) ** recency`` over the user's
    cells with that item, in all contexts, where ``k`` is the number of the user's later cells. A
    rating has the amount 1. Popular items in the requested context fill the rest of a list.

    By default, `recommend` excludes the items that the user has in the requested context, so a
    request for purchases lists the items that were only viewed. To allow repeats, pass
    ``exclude=None``.

    Parameters
    ----------
    recency : float, default 0.5
        How much the latest cells dominate. With 0, or without times, only the amounts matter.

    Examples
    --------
    >>> import pandas as pd
    >>> log = pd.DataFrame({"user": 1, "item": ["jam", "tea"], "day": ["2024-03-01", "2024-03-02"]})
    >>> model = dh.UserHistory().fit(dh.from_dataframe(log, time="day"))
    >>> model.recommend(1, exclude=None)["item"].tolist()
    ['tea', 'jam']
    """

    def __init__(self, recency: float = 0.5) -> None:
        self.recency = recency
