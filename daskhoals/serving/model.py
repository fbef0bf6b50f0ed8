"""The immutable fitted model, on integer codes. Derived values are computed on first use."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Literal, Protocol, Self

import numpy as np
import pandas as pd

from daskhoals.als.incremental_update import compute_user_gram
from daskhoals.als.kernels.fold_in import FoldInSolver
from daskhoals.data import Schema, Tensor, Vocabulary
from daskhoals.data.feature_table import FeatureTable
from daskhoals.data.label_extension import ExtendedLabels
from daskhoals.errors import InputError
from daskhoals.kernels.block_construction import filter_cells
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import CsrMatrix, look_up_values
from daskhoals.kernels.decomposition import Decomposition, combine_context_rows, contract_core
from daskhoals.kernels.jit import require_contiguous
from daskhoals.kernels.mips_index import MipsIndex, build_mips_index
from daskhoals.kernels.objective import Objective
from daskhoals.ranking.attribute_regression import AttributeRegression
from daskhoals.ranking.item_content import ItemContent
from daskhoals.ranking.time_model import Trends
from daskhoals.serving.content_scores import ContentVectors, label_context
from daskhoals.serving.content_users import add_described_users
from daskhoals.serving.contexts import Context, ContextIndex, sum_level_weights
from daskhoals.serving.popularity import (
    add_popularity,
    compute_mean_ratings,
    count_popularity,
    sum_over_contexts,
)
from daskhoals.serving.scoring import RerankerTerms, Scorer, UserData
from daskhoals.serving.time_scores import TimeScores
from daskhoals.serving.type_aliases import IdArray

# With more pairs and more combinations than this, predict looks up popularity per pair, because
# building one scorer per context would dominate its time.
MIN_POPULARITY_LOOKUP_COUNT = 256
# The size limit of the scorer cache, which bounds its memory when requests use many contexts.
MAX_SCORER_CACHE_BYTES = 2**27
# The cached properties that depend on the items alone, and not on the users or the combinations.
ITEM_CACHES = ("item_ids", "known_items", "time_scores", "content_vectors", "mips_index")


class Reranker(Protocol):
    """Additional score terms for known users.

    A reranker stores only weights, keyed by label and not by code, and computes its terms from the
    model that it receives. It therefore remains valid after ``update`` and ``forget``.
    """

    def compute_terms(self, model: FittedModel, context: Context) -> RerankerTerms: ...

    def get_state(self) -> Any:
        """Return the argument of ``Recommender._load_reranker``, as plain values and arrays."""


@dataclass(frozen=True, eq=False, repr=False)
class FittedModel:
    """An immutable fitted model. ``update`` and ``forget`` create a new instance.

    An unknown label has the code -1.

    Attributes
    ----------
    schema, labels, combinations, time_range
        As in the training ``Tensor``.
    user_counts, item_counts, combination_counts
        The number of observed entries per code. A user or item without any is treated as unknown,
        unless the model predicts its row from attributes.
    decomposition
        The factors. They have rank 0 in a popularity model.
    objective
        The loss that was minimized, which fold-in and updates reuse.
    cells
        The history of all users, or None if it is not stored.
    stored_popularity
        The popularity matrix, if it cannot be computed from `cells`.
    half_life
        In seconds. The cells are decayed to the end of `time_range`. It is infinite if the tensor
        was decayed before the fit: popularity then uses the decayed weights, but updates apply no
        further decay.
    reranker
        Additional score terms, or None.
    user_features, item_features
        The attribute tables, aligned to the codes, or None.
    user_regression, item_content
        The predictors of factor rows from those tables, or None if the model does not use them.
    trends
        The item trends and score weights of a time-aware model, or None.
    batch_digests
        The uint64 digests of the latest updates' ``batch_id``, oldest first, or None.
    clock_state
        The latest times of updates, as the fields of ``event_batch.ClockState``, or None.
    """

    schema: Schema
    labels: dict[str, pd.Index]
    combinations: np.ndarray
    user_counts: np.ndarray
    item_counts: np.ndarray
    combination_counts: np.ndarray
    decomposition: Decomposition
    objective: Objective
    cells: Cells | None = None
    stored_popularity: CsrMatrix | None = None
    time_range: tuple[int, ...] | None = None
    half_life: float | None = None
    reranker: Reranker | None = None
    trends: Trends | None = None
    user_features: FeatureTable | None = None
    item_features: FeatureTable | None = None
    user_regression: AttributeRegression | None = None
    item_content: ItemContent | None = None
    batch_digests: np.ndarray | None = None
    clock_state: tuple | None = None

    @classmethod
    def from_tensor(
        cls,
        tensor: Tensor,
        decomposition: Decomposition,
        objective: Objective,
        keep_history: bool = True,
        half_life: float | None = None,
    ) -> FittedModel:
        """Combine a decomposition with the labels and the history or popularity of `tensor`."""
        cells, popularity, n_items = None, None, tensor.shape[1]
        if half_life is None and tensor.schema.is_decayed:
            half_life = math.inf
        if keep_history:
            # Arrays from a worker can be read-only, and each request would then copy them.
            arrays: dict[str, Any] = {
                name: require_contiguous(array)
                for name, array in tensor.gather_cells()._asdict().items()
                if name != "start" and array is not None
            }
            optional_arrays: dict[str, Any] = {"weights": None, "times": None}
            cells = clip_times(Cells(start=0, **optional_arrays | arrays), tensor.time_range)
        else:
            partial_popularity = tensor.map_blocks(
                count_popularity, len(tensor.combinations), n_items, bool(half_life)
            )
            popularity = add_popularity(partial_popularity, n_items)
        return cls(
            tensor.schema._replace(is_decayed=False),
            dict(tensor.labels),
            tensor.combinations,
            tensor.user_counts,
            tensor.item_counts,
            tensor.combination_counts,
            decomposition,
            objective,
            cells,
            popularity,
            tensor.time_range,
            half_life,
        )

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def to_compact_model(self) -> FittedModel:
        """Return the model with all its users in plain arrays, as ``OverlayModel`` does not."""
        return self

    def extend_item_factor(self, extended: ExtendedLabels) -> FittedModel:
        """Move the item factor to the extended codes. The caller must move the other fields."""
        items = extended.reindex_rows(self.decomposition.items)
        return replace(self, decomposition=self.decomposition._replace(items=items))

    def reuse_caches(self, source: FittedModel, *names: str) -> Self:
        """Take from `source` those of the cached properties `names` that it has computed."""
        vars(self).update({name: vars(source)[name] for name in names if name in vars(source)})
        return self

    @property
    def dims(self) -> tuple[str, ...]:
        return self.schema.dims

    @property
    def n_users(self) -> int:
        return len(self.user_counts)

    @property
    def n_items(self) -> int:
        return len(self.item_counts)

    @property
    def is_personalized(self) -> bool:
        return self.decomposition.users.shape[1] > 0

    @cached_property
    def predicts_ratings(self) -> bool:
        """Whether scores estimate values, rather than preferences."""
        if self.objective.has_preferences:
            return False
        return not self.schema.implicit or self._has_item_biases

    @property
    def _has_item_biases(self) -> bool:
        biases = self.decomposition.biases
        return biases is not None and bool(biases.items.any())

    @cached_property
    def user_ids(self) -> Vocabulary:
        mode = self.schema.user
        return Vocabulary(self.labels[mode], mode in self.schema.legacy_id_modes)

    @cached_property
    def item_ids(self) -> Vocabulary:
        mode = self.schema.item
        return Vocabulary(self.labels[mode], mode in self.schema.legacy_id_modes)

    @cached_property
    def contexts(self) -> ContextIndex:
        return ContextIndex(self.schema, self.labels, self.combinations, self.combination_counts)

    @cached_property
    def users(self) -> UserData:
        rows, biases = self.decomposition.users, self.decomposition.biases
        users = self.make_users(
            rows, biases.users if biases else None, self.user_counts, self.cells
        )
        if self.user_regression and self.user_features:
            users = add_described_users(
                users, self.user_counts, self.user_features, self.user_regression
            )
        if self.trends is None:
            return users
        return users._replace(history_summaries=self.trends.history_summaries)

    def get_users(self, ids: Sequence | IdArray | pd.Series) -> tuple[UserData, np.ndarray]:
        """Return data that includes the users `ids`, and their codes in it (-1 if unknown)."""
        return self.users, self.user_ids.get_codes(ids)

    @property
    def active_user_count(self) -> int:
        """The number of users with cells."""
        return int(np.count_nonzero(self.user_counts))

    @cached_property
    def user_gram(self) -> np.ndarray:
        """The Gram matrix against which an update solves items."""
        return compute_user_gram(self.decomposition.users, self.user_counts, self.objective)

    def make_users(
        self, rows: np.ndarray, biases: np.ndarray | None, counts: np.ndarray, cells: Cells | None
    ) -> UserData:
        """Return ``UserData`` in which users without positive feedback are marked as cold."""
        has_interactions = counts > 0
        if not self.is_personalized or self.predicts_ratings or self.reranker is not None:
            return UserData(rows, biases, has_interactions, cells)
        # With biases, a zero factor row is a valid fit: the biases alone give the user's scores.
        has_preference = has_interactions & (rows.any(axis=1) | (biases is not None))
        if self.objective.has_preferences and cells and cells.values.min(initial=1) <= 0:
            has_preference &= np.diff(filter_cells(cells, cells.values > 0).indptr) > 0
        is_redundant = np.array_equal(has_preference, has_interactions)
        return UserData(
            rows, biases, has_interactions, cells, None if is_redundant else has_preference
        )

    @cached_property
    def known_items(self) -> np.ndarray:
        """Boolean mask of the items that can be recommended, from their events or attributes."""
        if self.item_content and self.item_features:
            return (self.item_counts > 0) | self.item_features.has_row
        return self.item_counts > 0

    @cached_property
    def content_vectors(self) -> ContentVectors | None:
        if not (self.item_content and self.item_content.mix and self.item_features):
            return None
        return ContentVectors(
            self.item_content,
            self.item_features.encoding.matrix,
            self.decomposition.items,
            self._base_vectors,
            self.item_counts,
            self.time_scores.item_vectors.bias if self.time_scores else None,
        )

    @cached_property
    def time_scores(self) -> TimeScores | None:
        if self.trends is None:
            return None
        return TimeScores(self.trends, self.decomposition.items, self.item_counts, self.contexts)

    @property
    def scores_need_cells(self) -> bool:
        """Whether a known user's scores depend on the user's cells as well as the factor row."""
        return any(part is not None for part in (self.reranker, self.trends, self.content_vectors))

    @property
    def search_vectors(self) -> np.ndarray:
        """The item vectors that `mips_index` holds."""
        return self.content_vectors.vectors if self.content_vectors else self._base_vectors

    @property
    def _base_vectors(self) -> np.ndarray:
        return (
            self.time_scores.item_vectors.vectors if self.time_scores else self.decomposition.items
        )

    @cached_property
    def mips_index(self) -> MipsIndex:
        if self.time_scores:
            # The vectors have about equal norms, so the search can only skip items by their bias.
            bias = self.time_scores.item_vectors.bias
            if self.content_vectors:
                bias = self.content_vectors.replace_new_biases(bias)
            return build_mips_index(self.search_vectors, bias, by_priority=True)
        return build_mips_index(self.search_vectors, self.item_counts)

    @cached_property
    def fold_in(self) -> FoldInSolver:
        return FoldInSolver(self.decomposition, self.objective, self.combinations)

    @cached_property
    def popularity(self) -> CsrMatrix:
        if self.stored_popularity is not None:
            return self.stored_popularity
        cells = self.require_history("Popularity")
        return count_popularity(cells, len(self.combinations), self.n_items, bool(self.half_life))

    @cached_property
    def cache(self) -> dict[Any, Any]:
        """Cache for other values derived from this model, such as a reranker's features."""
        return {}

    @cached_property
    def _scorers(self) -> dict[tuple[Context, str], Scorer]:
        return {}

    def require_history(self, purpose: str, alternative: str = "") -> Cells:
        """Return the cells, or raise an ``InputError`` that says `purpose` needs them."""
        if self.cells is None:
            raise InputError(
                f"{purpose} needs the users' history, which this model did not keep. "
                f"Fit with keep_history=True{alternative}."
            )
        return self.cells

    def get_scorer(
        self, context: Context, kind: Literal["known", "cold", "popularity"] = "known"
    ) -> Scorer:
        """Return the cached scorer for known users, for cold users, or by popularity.

        The last two differ only for ratings: items are ranked by popularity for a cold user, but a
        predicted rating must be on the rating scale.
        """
        if kind == "cold" and not self.predicts_ratings:
            kind = "popularity"
        if (scorer := self._scorers.get((context, kind))) is None:
            build = {
                "known": self._build_warm_scorer,
                "cold": self._build_cold_rating_scorer,
                "popularity": self._build_popularity_scorer,
            }[kind]
            scorer = build(context)
            if kind == "known" and self.content_vectors:
                labeled_context = label_context(self.labels, self.schema.context, context)
                scorer = self.content_vectors.extend_scorer(scorer, labeled_context)
            size = 8 * (self.n_items + self.decomposition.items.shape[1] ** 2) + 2000
            if len(self._scorers) * size > MAX_SCORER_CACHE_BYTES:
                self._scorers.clear()
            self._scorers[context, kind] = scorer
        return scorer

    def get_context_vectors(self, context: Context) -> list[np.ndarray]:
        """For each context mode, the (1, rank) weighted sum of its factor's rows."""
        return [
            row[None]
            for row in self.contexts.sum_weighted_levels(context, self.decomposition.contexts)
        ]

    def compute_context_matrix(self, vectors: list[np.ndarray]) -> np.ndarray:
        """Contract the core with `vectors`. For CP, return the diagonal of that matrix."""
        items, core = self.decomposition.items, self.decomposition.core
        context_product = combine_context_rows(vectors, core is not None)[0]
        if core is None:
            return context_product * np.ones(items.shape[1], np.float32)
        return contract_core(core, context_product)

    def _build_warm_scorer(self, context: Context) -> Scorer:
        """Build the scorer for known users, including any reranker terms."""
        terms = None if self.reranker is None else self.reranker.compute_terms(self, context)
        context = (terms and terms.context) or context
        if self.is_personalized:
            scorer = replace(
                self._build_bias_scorer(context),
                matrix=self.compute_context_matrix(self.get_context_vectors(context)),
            )
            if self.time_scores:
                scorer = self._add_time_terms(scorer, self.time_scores, context)
        else:
            scorer = self.get_scorer(context, "popularity")
        if terms is None:
            return scorer
        scale = np.float32(terms.scale)
        reranker_bias = 0 if terms.item_bias is None else terms.item_bias
        return Scorer(
            None if scorer.matrix is None else scale * scorer.matrix,
            scorer.items,
            (scale * scorer.item_bias + reranker_bias).astype(np.float32),
            terms.scale * scorer.base,
            terms.scale * scorer.user_weight,
            terms.score_adjustment,
            terms.scale,
            terms.context,
            scorer.time_weights,
            terms.scale * scorer.time_scale,
        )

    def _add_time_terms(self, scorer: Scorer, time_scores: TimeScores, context: Context) -> Scorer:
        """Turn a scorer of the factors into the time-aware one. It is linear in level weights."""
        scale, (vectors, bias) = math.prod(sum_level_weights(context)), time_scores.item_vectors
        bias = np.float32(scale) * bias
        coefficients = time_scores.compute_lift_coefficients(context)
        for index in np.flatnonzero(coefficients).tolist():
            lift = time_scores.compute_lift(self.popularity, *time_scores.lift_levels[index])
            bias += coefficients[index] * lift
        weights = time_scores.weights
        return replace(
            scorer, items=vectors, item_bias=bias, time_weights=weights, time_scale=scale
        )

    def _build_bias_scorer(self, context: Context) -> Scorer:
        """Build a scorer of the biases only. Level weights scale them as they do the scores."""
        items, biases = self.decomposition.items, self.decomposition.biases
        if biases is None:
            return Scorer(None, items, self._zero_bias)
        sums = sum_level_weights(context)
        levels = self.contexts.sum_weighted_levels(context, biases.contexts)
        weight = math.prod(sums)
        base = weight * float(biases.mean) + sum(
            float(level) * math.prod(sums[:axis] + sums[axis + 1 :])
            for axis, level in enumerate(levels)
        )
        return Scorer(None, items, (weight * biases.items + base).astype(np.float32), base, weight)

    @cached_property
    def _zero_bias(self) -> np.ndarray:
        return np.zeros(self.n_items, np.float32)

    def _compute_popularity_weights(self, context: Context) -> np.ndarray:
        """Return combination weights. A context without any events uses the average context."""
        weights = self.contexts.compute_combination_weights(context)
        if weights[self.combination_counts > 0].any():
            return weights
        return self.contexts.compute_combination_weights(self.contexts.average)

    def _build_popularity_scorer(self, context: Context) -> Scorer:
        popularity = self.popularity
        totals = sum_over_contexts(
            popularity, popularity.values, self._compute_popularity_weights(context), self.n_items
        )
        return Scorer(None, self.decomposition.items, totals / self._popularity_divisors)

    @cached_property
    def _popularity_divisors(self) -> np.ndarray:
        """For each item, the ratio of its popularity to a cold user's score."""
        if self.time_scores:
            return self.time_scores.compute_cold_divisors(self.popularity)
        return np.broadcast_to(np.float32(self.active_user_count or 1), self.n_items)

    def _build_cold_rating_scorer(self, context: Context) -> Scorer:
        """Build a scorer that predicts ratings from item biases, or else from damped means."""
        if self._has_item_biases:
            return replace(self._build_bias_scorer(context), user_weight=0.0)
        means, mean = compute_mean_ratings(
            self.popularity, self._compute_popularity_weights(context), self.n_items
        )
        weight = math.prod(sum_level_weights(context))
        return Scorer(None, self.decomposition.items, weight * means, weight * mean)

    def predict(
        self,
        users: np.ndarray,
        items: np.ndarray,
        levels: np.ndarray,
        default: Context | None = None,
        user_data: UserData | None = None,
    ) -> np.ndarray:
        """Score (user, item) pairs by code.

        `levels` has the shape (pairs, context modes). A level of -1 is taken from `default`.
        `users` are codes in `user_data`, which defaults to all users.
        """
        user_data = user_data or self.users
        items = np.where(self.known_items[items], items, -1)
        fallback = user_data.is_cold(users)
        if self.predicts_ratings:
            if not self.is_personalized and self.reranker is None:
                fallback[:] = True
            elif self.decomposition.biases is None:
                fallback |= items < 0  # The factors alone would rate it 0.
        scores = np.empty(len(users), np.float32)
        pending = np.arange(len(users))
        if (
            not self.predicts_ratings
            and min(len(users), len(self.combinations)) > MIN_POPULARITY_LOOKUP_COUNT
        ):
            popular = fallback | (not self.is_personalized and self.reranker is None)
            pending = self._look_up_popularity(popular, items, levels, scores)
        for context, members in self.contexts.group_rows(levels[pending], default):
            rows = pending[members]
            for is_cold, indices in (False, rows[~fallback[rows]]), (True, rows[fallback[rows]]):
                if len(indices):
                    scorer = self.get_scorer(context, "cold" if is_cold else "known")
                    scores[indices] = scorer.score_pairs(user_data, users[indices], items[indices])
        return scores

    def _look_up_popularity(
        self, mask: np.ndarray, items: np.ndarray, levels: np.ndarray, scores: np.ndarray
    ) -> np.ndarray:
        """Fill `scores` where `mask` is set and the combination occurs; return the other indices.

        This avoids one scorer per context, which would take O(contexts * items) time.
        """
        combination_codes = self.contexts.find_combinations(levels)
        is_scored = (
            mask & (combination_codes >= 0) & (self.combination_counts[combination_codes] > 0)
        )
        totals = look_up_values(self.popularity, combination_codes[is_scored], items[is_scored])
        scores[is_scored] = totals / self._popularity_divisors[items[is_scored]]
        return np.flatnonzero(~is_scored)


def clip_times(cells: Cells, time_range: tuple[int, ...] | None) -> Cells:
    """Clip times to the end of `time_range`, so that an outlier is not always the most recent."""
    if cells.times is None or not time_range or cells.times.max(initial=0) <= time_range[1]:
        return cells
    return cells._replace(times=np.minimum(cells.times, time_range[1]))
