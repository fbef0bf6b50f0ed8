"""The non-personalized popularity baseline."""

from datetime import timedelta

import numpy as np

from daskhoals.data import Tensor
from daskhoals.estimators.base import Fit, Recommender
from daskhoals.kernels.decomposition import Decomposition
from daskhoals.kernels.objective import Objective


class MostPopular(Recommender):
    """Recommend the most popular items in the requested context to every user.

    For implicit feedback, the score of an item is the fraction of users with a positive value for
    it in that context. For ratings, it is the sum of the item's ratings divided by the number of
    users, and `predict` returns the item's damped mean rating. The factors have rank 0.

    Parameters
    ----------
    half_life : str or timedelta, optional
        Age at which the weight of an event is halved, such as ``"30D"``. The tensor must have a
        time column. By default, weights do not decay.
    keep_history : bool, default True
        Whether the model stores the users' interactions, which excluding seen items and `update`
        require.

    Examples
    --------
    >>> import pandas as pd
    >>> log = pd.DataFrame({"user": [1, 2, 2], "item": ["tea", "tea", "jam"]})
    >>> dh.MostPopular().fit(dh.from_dataframe(log)).recommend(3)["item"].tolist()
    ['tea', 'jam']
    """

    def __init__(self, half_life: str | timedelta | None = None, keep_history: bool = True) -> None:
        self.half_life = half_life
        self.keep_history = keep_history

    def _factorize(self, tensor: Tensor) -> Fit:
        users, items, *contexts = (np.zeros((size, 0), np.float32) for size in tensor.shape)
        objective = Objective("implicit" if tensor.implicit else "observed")
        return Fit(Decomposition(users, items, tuple(contexts)), objective, [])
