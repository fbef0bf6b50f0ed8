"""An item's popularity and momentum, from counts that decay at several half-lives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import CsrMatrix
from daskhoals.kernels.jit import compile_kernel, require_contiguous
from daskhoals.model.actions import Part, Task
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.signal import Scope, ScoreTerm, Signal
from daskhoals.model.user_data import UserData
from daskhoals.signals.lifts import sum_lifts

# Each half-life is the time in which this fraction of the events, the latest, arrived. Steps of
# four reach from the burst of an article to the season of a product.
HALF_LIFE_FRACTIONS = (0.002, 0.008, 0.03, 0.12)
# A cell counts `its user's cell count ** -ACTIVITY_EXPONENT`, so that a few heavy users or a bot
# cannot set the trend.
ACTIVITY_EXPONENT = 0.3
# Added to a count before its logarithm, so that an item with no recent cell stays comparable.
PSEUDO_COUNT = 0.3
# A factor norm enters as log(1 + norm / this fraction of the mean norm). A smaller fraction spreads
# out the items whose factors are nearly zero, and the weights then extrapolate to them.
NORM_OFFSET = 0.3
MAX_HALVINGS = 30  # An older cell has no effect on a float32 score.

# The features that describe an item alone, with their default weights.
ITEM_FEATURES: dict[str, float | None] = {
    "recent count": 0.5,
    "total count": 0.2,
    **{f"share of the latest {fraction:.1%}": 0.7 for fraction in HALF_LIFE_FRACTIONS[1:]},
    **{f"burst in the latest {fraction:.1%}": 0.5 for fraction in HALF_LIFE_FRACTIONS[:-1]},
    "cell count": None,
    "factor norm": 0.5,
}
OTHER_FEATURES: dict[str, float | None] = {
    "action lift": 0.3,
    "context lift": 0.4,
    "constant": None,
}


@dataclass(frozen=True, eq=False)
class Trend(Signal):
    """Features of an item's counts, each relative to its mean over the recent events.

    Attributes
    ----------
    half_lives
        In seconds, ascending.
    unit
        The count of a user's only cell, chosen so that the mean cell counts 1.
    action_weights : (n_actions, n_groups) array
        For each requested action, the weight of the counts of each action. With one column, the
        actions are counted together.
    """

    name: ClassVar[str] = "trend"
    half_lives: tuple[float, ...]
    unit: float
    action_weights: np.ndarray

    @classmethod
    def from_log(
        cls, times: np.ndarray, now: int, user_counts: np.ndarray, action_count: int = 1
    ) -> Trend:
        """Scale the half-lives to a log, from a sample of its event `times` up to `now`."""
        fractions = np.array(HALF_LIFE_FRACTIONS)
        *ages, median_age = now - np.quantile(times, [*(1 - fractions), 0.5], method="lower")
        # If timestamps are dates, the latest fraction of the events can span no time at all.
        half_lives = np.maximum(ages, np.maximum(median_age * fractions / 4, 1))
        unit = user_counts.sum() / (user_counts ** (1 - ACTIVITY_EXPONENT)).sum()
        return cls(tuple(half_lives.tolist()), float(unit), np.eye(action_count))

    def list_features(self, model: FittedModel, task: Task) -> dict[str, float | None]:
        unused = dict.fromkeys(["factor norm", *OTHER_FEATURES] if task == "cold" else [])
        return ITEM_FEATURES | OTHER_FEATURES | unused

    def count_statistics(self, cells: Cells, scope: Scope) -> np.ndarray:
        """Count the positive cells by item and action, at each half-life and then with no decay."""
        group_count = self.action_weights.shape[1]
        counts = np.zeros((scope.item_count, group_count, len(self.half_lives) + 1))
        groups = np.minimum(scope.combination_actions, group_count - 1)
        assert cells.times is not None
        arrays = cells.indptr, cells.contexts, cells.items, cells.values, cells.times, groups
        rates = 1 / np.array(self.half_lives)
        _count_cells(*map(require_contiguous, arrays), float(scope.now), self.unit, rates, counts)
        return counts

    def decay_statistics(self, statistics: np.ndarray, seconds: int) -> np.ndarray:
        factors = np.exp2(-seconds / np.array([*self.half_lives, np.inf]))
        return statistics * factors if seconds else statistics

    def get_item_features(self, model: FittedModel, action: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the cached (`ITEM_FEATURES`, items) matrix for `action`, and its rows' means."""
        items, weights = model.items, self.action_weights[action]
        if (key := (self.name, weights.tobytes())) not in items.cache:
            statistics = items.statistics[self.name]
            counts = np.zeros((statistics.shape[2], len(items)), np.float32)
            for group in np.flatnonzero(weights):
                counts += (weights[group] * statistics[:, group].T).astype(np.float32)
            mean_norm = items.norms.sum(where=items.counts > 0) / max(
                np.count_nonzero(items.counts), 1
            )
            features = np.vstack(
                [
                    compute_trend_features(counts),
                    np.log(np.maximum(items.counts, 1), dtype=np.float32),
                    np.log1p(items.norms / np.float32(max(NORM_OFFSET * mean_norm, 1e-20))),
                ]
            )
            means = np.einsum("fi,i->f", features, counts[-2]) / max(counts[-2].sum(), 1e-20)
            items.cache[key] = features, means
        return items.cache[key]

    def build_term(self, model: FittedModel, parts: Sequence[Part], bias: np.ndarray) -> ScoreTerm:
        total = np.zeros(model.n_items, np.float32)
        for part in parts:
            features, means = self.get_item_features(model, part.action)
            weights = (part.scale * part.weights[: len(ITEM_FEATURES)]).astype(np.float32)
            total += np.einsum("f,fi->i", weights, features)
            total += np.float32(part.scale * part.weights[-1] - weights @ means)
            total += self._weight_lifts(model, part)
        return ScoreTerm(total)

    def compute_features(
        self, model: FittedModel, part: Part, users: UserData, pairs: CsrMatrix
    ) -> np.ndarray:
        features = np.zeros((len(pairs.indices), len(part.weights)), np.float32)
        features[:, : len(ITEM_FEATURES)] = self.get_item_features(model, part.action)[0].T[
            pairs.indices
        ]
        if (axis := model.action_index.axis) is not None:
            lifts = np.broadcast_to(sum_lifts(model, part.context, axis), model.n_items)
            features[:, len(ITEM_FEATURES)] = lifts[pairs.indices]
        return features

    def split_score(
        self, model: FittedModel, parts: Sequence[Part], user: UserData, item: int
    ) -> dict[str, float]:
        sources = dict.fromkeys(["popularity", "trend", "context", "bias"], 0.0)
        for part in parts:
            features, means = self.get_item_features(model, part.action)
            weights, values = part.scale * part.weights, features[:, item] - means
            terms = weights[: len(values)] * values
            # Only the part of the recent count that the total does not explain is a trend.
            popularity = weights[0] * values[1] + terms[1] + terms[-2:].sum()
            sources["popularity"] += float(popularity)
            sources["trend"] += float(terms.sum() - popularity)
            sources["context"] += np.broadcast_to(self._weight_lifts(model, part), model.n_items)[
                item
            ]
            sources["bias"] += float(weights[-1])
        return sources

    def _weight_lifts(self, model: FittedModel, part: Part) -> Any:
        action_weight, context_weight = part.weights[len(ITEM_FEATURES) : -1].astype(np.float32)
        return sum(
            (action_weight if axis == model.action_index.axis else context_weight)
            * sum_lifts(model, part.context, axis)
            for axis in range(len(part.context))
        )


def compute_trend_features(counts: np.ndarray) -> np.ndarray:
    """Describe the level and momentum of float32 (half-lives + 1, items) `counts` in 8 rows.

    Rows 0 and 1 are the logarithms of the longest decayed count and of the total count. Rows 2 to 4
    are the fractions of the total that are recent, which are high for a new item. Rows 5 to 7 are
    the fractions of the longest decayed count that are more recent still, which are high in a
    burst. An item with no cells has zeros.
    """
    counts = np.maximum(counts, 0)
    decayed, longest, total = counts[:-1], counts[-2], counts[-1]
    levels = np.log1p(counts[-2:] / np.float32(PSEUDO_COUNT))
    return np.vstack([levels, decayed[1:] / (total + 1), decayed[:-1] / (longest + 1)])


@compile_kernel
def _count_cells(
    indptr: np.ndarray,
    contexts: np.ndarray,
    items: np.ndarray,
    values: np.ndarray,
    times: np.ndarray,
    groups: np.ndarray,
    now: float,
    unit: float,
    rates: np.ndarray,
    counts: np.ndarray,
) -> None:
    for user in range(len(indptr) - 1):
        weight = unit * max(indptr[user + 1] - indptr[user], 1) ** -ACTIVITY_EXPONENT
        for cell in range(indptr[user], indptr[user + 1]):
            item, group, age = items[cell], groups[contexts[cell]], max(now - times[cell], 0.0)
            if values[cell] > 0 and group >= 0:
                counts[item, group, -1] += weight
                for column in range(len(rates)):
                    if age * rates[column] < MAX_HALVINGS:
                        counts[item, group, column] += weight * np.exp2(-age * rates[column])
