"""The baselines of the leaderboard. Any of them is served if it wins."""

import numpy as np

from daskhoals.als.kernels.biases import solve_user_biases
from daskhoals.data import Tensor
from daskhoals.estimators.base import Fit, Recommender
from daskhoals.estimators.history_baselines import HistoryRecommender, ItemKNN, UserHistory
from daskhoals.estimators.hoals import HOALS
from daskhoals.estimators.most_popular import MostPopular
from daskhoals.evaluation.baselines import create_baseline
from daskhoals.kernels.decomposition import Biases, Decomposition
from daskhoals.kernels.objective import Objective
from daskhoals.model.popularity import RATING_DAMPING

# Row labels of the leaderboard.
DEFAULT, FLATTENED, ITEM_KNN = "hoals", "flattened_als", "item_knn"


def create_simple_baselines(tensor: Tensor) -> dict[str, Recommender]:
    """Return the baselines without factors that apply to `tensor`, by their row labels."""
    baselines: dict[str, Recommender] = {"most_popular": MostPopular()}
    if not tensor.implicit:
        return baselines | {"own_history": UserMean()}
    if tensor.time_range:
        baselines["recent_popularity"] = create_baseline("recent popularity", tensor)
    return baselines | {"own_history": UserHistory(), ITEM_KNN: ItemKNN()}


def needs_history(estimator: Recommender) -> bool:
    """Whether `estimator` cannot serve without the users' cells."""
    return isinstance(estimator, HistoryRecommender)


class FlattenedALS(HOALS):
    """``HOALS`` on the log with its contexts merged. It gives every context the same scores."""

    def _factorize(self, tensor: Tensor) -> Fit:
        sizes = tensor.shape[2:]
        if not sizes:
            return super()._factorize(tensor)
        (users, items, _, _, biases), objective, history = super()._factorize(tensor.flatten())
        contexts = tuple(np.ones((size, items.shape[1]), np.float32) for size in sizes)
        biases = biases and biases._replace(
            contexts=tuple(np.zeros(size, np.float32) for size in sizes)
        )
        # With kind="shares", an update counts an absent item once, not once in each context.
        objective = objective._replace(kind="shares") if objective.has_preferences else objective
        return Fit(Decomposition(users, items, contexts, None, biases), objective, history)


class UserMean(Recommender):
    """Predicts, for every item, the user's damped mean rating."""

    def __init__(self, keep_history: bool = True) -> None:
        self.keep_history = keep_history

    def _factorize(self, tensor: Tensor) -> Fit:
        cells = tensor.gather_cells()
        users, items, *contexts = (np.zeros(size, np.float32) for size in tensor.shape)
        mean = float(np.average(cells.values.astype(float), weights=cells.weights))
        biases = Biases(mean, users, items, tuple(contexts))
        biases = biases._replace(
            users=solve_user_biases(cells, biases, tensor.combinations, RATING_DAMPING)
        )
        user_rows, item_rows, *levels = (np.zeros((size, 1), np.float32) for size in tensor.shape)
        objective = Objective("observed", regularization=1.0, bias_damping=(RATING_DAMPING, 0.0))
        return Fit(Decomposition(user_rows, item_rows, tuple(levels), None, biases), objective, [])
