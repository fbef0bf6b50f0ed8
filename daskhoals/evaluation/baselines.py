"""The baselines that ``compare`` adds to its table."""

from collections.abc import Iterable, Mapping

from daskhoals.data import Tensor
from daskhoals.data.schema import as_list
from daskhoals.data.splits import find_time_quantile
from daskhoals.estimators.base import Recommender
from daskhoals.estimators.history_baselines import ItemKNN, UserHistory
from daskhoals.estimators.most_popular import MostPopular
from daskhoals.validation import check_choice, is_auto

BASELINE_NAMES = ("popularity", "recent popularity", "item kNN", "user history")
# The half-life of recent popularity is the duration of this share of the latest events. A share
# suits logs of any length, and this one is between the best windows of news feeds and of shops.
RECENT_EVENT_SHARE = 0.02


def select_baselines(
    names: str | Iterable[str] | None,
    estimators: Mapping[str, object],
    train: Tensor,
    ranks_catalog: bool,
) -> dict[str, Recommender]:
    """Return the baselines in `names`, or for ``"auto"`` those that `estimators` lacks."""
    if not is_auto(names):
        for name in as_list(names):
            check_choice("A name in baselines", name, BASELINE_NAMES)
        selected = as_list(names)
    else:
        is_applicable = True, ranks_catalog and train.time_range, ranks_catalog, ranks_catalog
        present = {_get_baseline_name(estimator) for estimator in estimators.values()}
        selected = [
            name
            for name, applies in zip(BASELINE_NAMES, is_applicable)
            if applies and name not in present
        ]
    return {name: create_baseline(name, train) for name in selected if name not in estimators}


def _get_baseline_name(estimator: object) -> str | None:
    match estimator:
        case MostPopular():
            return "popularity" if estimator.half_life is None else "recent popularity"
        case ItemKNN():
            return "item kNN"
        case UserHistory():
            return "user history"
    return None


def create_baseline(name: str, train: Tensor) -> Recommender:
    """Return the unfitted baseline `name`, with its parameters scaled to `train`."""
    if name == "recent popularity":
        first, last = train.require_times("Recent popularity")
        start = find_time_quantile(train, 1 - RECENT_EVENT_SHARE, first, last)
        return MostPopular(half_life=f"{max(last - start, 1)}s")
    return {"popularity": MostPopular, "item kNN": ItemKNN, "user history": UserHistory}[name]()
