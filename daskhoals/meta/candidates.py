"""The estimators among which the selector chooses."""

from daskhoals.data import Tensor
from daskhoals.data.tensor import check_tensor
from daskhoals.errors import InputError
from daskhoals.estimators.base import Recommender
from daskhoals.estimators.cpd import CPD
from daskhoals.estimators.history_baselines import ItemKNN, UserHistory
from daskhoals.estimators.hoals import HOALS
from daskhoals.estimators.hosvd import HOSVD
from daskhoals.estimators.most_popular import MostPopular
from daskhoals.estimators.slice_als import SliceALS
from daskhoals.estimators.slice_svd import SliceSVD
from daskhoals.validation import check_choice

METRICS = {"ranking": "ndcg", "rating": "rmse"}
# With no context mode, each of these candidates is equivalent to another one.
CONTEXT_ONLY_CANDIDATES = {
    "hoals_cp",
    "direct_cp",
    "parallel_tucker",
    "parallel_cp",
    "slice_als",
    "slice_svd",
}


def resolve_task(tensor: Tensor, task: str | None = None) -> str:
    """Validate `task`. The default is ``"rating"`` for ratings and ``"ranking"`` otherwise."""
    check_tensor(tensor)
    check_choice("task", task, [None, *METRICS])
    if task == "rating" and tensor.implicit:
        raise InputError('The task "rating" needs ratings. Read them with rating=, not value=.')
    return task or ("ranking" if tensor.implicit else "rating")


def candidates(task: str) -> dict[str, Recommender]:
    """Create the estimators that a selector ranks.

    Parameters
    ----------
    task : {"ranking", "rating"}
        Whether the estimators will rank items or predict ratings.

    Returns
    -------
    dict of str to Recommender
        New, unfitted estimators, under the names that :meth:`Selector.rank` returns.

    Raises
    ------
    InputError
        If `task` is invalid.

    Examples
    --------
    >>> dh.meta.candidates("ranking")["most_popular"]
    MostPopular()
    """
    check_choice("task", task, list(METRICS))
    implicit = task == "ranking"
    absent = "zero" if implicit else "mean"
    estimators: dict[str, Recommender] = {
        "hoals": HOALS(implicit=implicit),
        "hoals_small": HOALS(rank=8, implicit=implicit),
        "hoals_cp": HOALS(decomposition="cp", implicit=implicit),
        "direct_tucker": HOALS(method="direct", implicit=implicit),
        "direct_cp": HOALS(method="direct", decomposition="cp", implicit=implicit),
        "parallel_tucker": HOALS(method="parallel", implicit=implicit),
        "parallel_cp": HOALS(method="parallel", decomposition="cp", implicit=implicit),
        "slice_als": SliceALS(implicit=implicit),
        "slice_svd": SliceSVD(),
        "hosvd": HOSVD(absent=absent),
        "cpd": CPD(absent=absent, n_iter=30),
        "most_popular": MostPopular(),
    }
    if implicit:
        estimators |= {
            "hoals_medium": HOALS(rank=32, implicit=True),
            "item_knn": ItemKNN(),
            "own_history": UserHistory(),
        }
    return estimators
