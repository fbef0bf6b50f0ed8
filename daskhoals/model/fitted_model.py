"""The immutable fitted model, on integer codes. Derived values are computed on first use."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from daskhoals.als.kernels.fold_in import FoldInSolver
from daskhoals.data import Schema, Vocabulary
from daskhoals.data.feature_table import FeatureTable
from daskhoals.errors import InputError
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import CsrMatrix
from daskhoals.kernels.decomposition import Decomposition, combine_context_rows, contract_core
from daskhoals.kernels.mips_index import MipsIndex
from daskhoals.kernels.objective import Objective
from daskhoals.model import cold_scores
from daskhoals.model.actions import ActionIndex, Actions, Heads, Part, Task
from daskhoals.model.attribute_regression import AttributeRegression, predict_described_users
from daskhoals.model.contexts import Context, ContextIndex
from daskhoals.model.item_table import ItemTable
from daskhoals.model.popularity import add_popularity, count_popularity
from daskhoals.model.scoring import Scorer
from daskhoals.model.signal import Scope, Signal
from daskhoals.model.type_aliases import IdArray
from daskhoals.model.user_data import UserData, mark_users_without_preference
from daskhoals.model.user_store import UserStore

# The size limit of the scorer cache, which bounds its memory when requests use many contexts.
MAX_SCORER_CACHE_BYTES = 2**27
# The cached properties that do not depend on the weights or on the context combinations.
ITEM_CACHES = ("known_items", "mips_index")


@dataclass(frozen=True, eq=False, repr=False)
class FittedModel:
    """An immutable fitted model. ``update`` and ``forget`` create a new instance.

    An unknown label has the code -1. A request reads its users through `get_users`. The properties
    that describe all users, such as `users` and `cells`, compact the user store first. In a
    sharded model they read every shard, unlike `user_ids`, `user_counts` and `user_flags`.

    Attributes
    ----------
    schema, combinations, combination_counts, time_range
        As in the training ``Tensor``.
    levels
        The labels of each context mode.
    shared
        The decomposition without any row of a user or an item. Its ranks are 0 without factors.
    objective
        The loss that was minimized, which fold-in and updates reuse.
    user_store, items
        Everything that is indexed by user, and by item. One without cells is treated as unknown,
        unless the model predicts its row from attributes.
    signals, heads, actions
        The addends of the score, their weights for each kind of request, and the actions to which
        the weights refer.
    half_life
        In seconds. The cells are decayed to the end of `time_range`. It is infinite if the tensor
        was decayed before the fit: popularity then uses the decayed weights, but updates apply no
        further decay.
    visit_half_lives
        Those of ``Cells.visits``, in seconds. It is empty if the history has no visits.
    user_regression, item_regression
        The predictors of factor rows from attributes, or None if the model does not use them. On
        implicit feedback, the second has no coefficients, and rows come from similar items.
    batch_digests
        The uint64 digests of the latest updates' ``batch_id``, oldest first, or None.
    clock_state
        The latest times of updates, as the fields of ``event_batch.ClockState``, or None.
    update_count
        The number of updates since the fit.
    task
        The heads that score known users.
    """

    schema: Schema
    levels: dict[str, pd.Index]
    combinations: np.ndarray
    combination_counts: np.ndarray
    shared: Decomposition
    objective: Objective
    user_store: UserStore
    items: ItemTable
    signals: tuple[Signal, ...] = ()
    heads: Heads = field(default_factory=dict)
    actions: Actions = field(default_factory=Actions)
    time_range: tuple[int, ...] | None = None
    half_life: float | None = None
    visit_half_lives: tuple[float, ...] = ()
    user_regression: AttributeRegression | None = None
    item_regression: AttributeRegression | None = None
    batch_digests: np.ndarray | None = None
    clock_state: tuple | None = None
    update_count: int = 0
    task: Task = "period"

    def __getstate__(self) -> dict[str, Any]:
        return {part.name: getattr(self, part.name) for part in fields(self)}

    def reuse_caches(self, source: FittedModel, *names: str) -> Self:
        """Take from `source` those of the cached properties `names` that it has computed."""
        vars(self).update({name: vars(source)[name] for name in names if name in vars(source)})
        return self

    def replace_weights(self, **changes: Any) -> FittedModel:
        """Return the model with other `heads` or another `task`, which shares its indexes."""
        model = replace(self, **changes)
        shared_names = *ITEM_CACHES, "contexts", "action_index", "fold_in", "popularity", "users"
        return model.reuse_caches(self, *shared_names)

    @property
    def compacted(self) -> FittedModel:
        """An equal model whose items are in plain arrays, and whose users are in one segment."""
        store, items = self.user_store.merged, self.items.merge_patches(0)
        if store is self.user_store and items is self.items:
            return self
        return replace(self, user_store=store, items=items)

    @cached_property
    def cache(self) -> dict[Any, Any]:
        """Cache for other values derived from this model."""
        return {}

    # Sizes and labels

    @property
    def dims(self) -> tuple[str, ...]:
        return self.schema.dims

    @property
    def n_users(self) -> int:
        return self.user_store.user_count

    @property
    def n_items(self) -> int:
        return len(self.items)

    @property
    def now(self) -> int:
        """The Unix time at which an event has the age 0."""
        return self.time_range[1] if self.time_range else 0

    @property
    def labels(self) -> dict[str, pd.Index]:
        user_mode, item_mode = self.dims[:2]
        return {user_mode: self.user_ids.labels, item_mode: self.item_ids.labels} | self.levels

    @cached_property
    def contexts(self) -> ContextIndex:
        return ContextIndex(self.schema, self.levels, self.combinations, self.combination_counts)

    @cached_property
    def action_index(self) -> ActionIndex:
        return ActionIndex(self.actions, self.contexts)

    @property
    def scope(self) -> Scope:
        index = self.action_index
        return Scope(self.n_items, index.count, index.combination_actions, self.now)

    # Items

    @property
    def item_ids(self) -> Vocabulary:
        return self.items.ids

    @property
    def item_counts(self) -> np.ndarray:
        return self.items.counts

    @property
    def item_features(self) -> FeatureTable | None:
        return self.items.features

    @cached_property
    def known_items(self) -> np.ndarray:
        """Boolean mask of the items that can be recommended, from their events or attributes."""
        if self.item_regression and self.items.features:
            return (self.items.counts > 0) | self.items.features.has_row
        return self.items.counts > 0

    @cached_property
    def mips_index(self) -> MipsIndex:
        """The search index of ``items.vectors``. After an update it is a ``PatchedIndex``."""
        # Vectors of about equal norms can only be skipped by their bias.
        by_bias = self.is_normalized
        needs_bias = by_bias and "index" not in self.items.base_cache
        priority = self.get_scorer(self.contexts.average).item_bias if needs_bias else None
        index: Any = self.items.get_index(
            self.items.counts if priority is None else priority, by_bias
        )
        return index

    @cached_property
    def popularity(self) -> CsrMatrix:
        if self.items.popularity is not None:
            return self.items.popularity
        arguments = len(self.combinations), self.n_items, bool(self.half_life)
        combine = partial(add_popularity, n_items=self.n_items)
        return self.user_store.reduce_users(_count_user_popularity, combine, *arguments)

    # Users

    @property
    def keeps_history(self) -> bool:
        return self.user_store.first.empty_users.cells is not None

    def get_users(self, ids: Sequence | IdArray | pd.Series) -> tuple[UserData, np.ndarray]:
        """Return the data of the users `ids`, and their codes in it (-1 if unknown)."""
        store, keys = self.user_store, self.user_store.get_keys(ids)
        if store.is_compact:
            return self.users, keys  # Nothing needs to be copied.
        distinct, codes = keys, np.arange(len(keys))
        if len(keys) > 1:
            distinct, codes = np.unique(keys, return_inverse=True)
        return self._gather_users(store, distinct), np.where(keys < 0, -1, codes)

    def take_users(self, codes: np.ndarray) -> UserData:
        """Return ``users.take_users(codes)``, without reading the other users."""
        return self._gather_users(self.user_store.merged, codes)

    def _gather_users(self, store: UserStore, keys: np.ndarray) -> UserData:
        users = self.mark_cold_users(store.gather_users(keys))
        if self.user_regression and not users.counts.all():
            users = predict_described_users(
                users, store.gather_features(keys), self.user_regression
            )
        return users

    @cached_property
    def user_flags(self) -> UserData:
        """`users`, of which only the counts and ``has_preference`` may be used."""
        store = self.user_store.merged
        if not store.first.is_sharded:
            return self.users
        counts = store.first.counts
        mask = counts > 0
        if self.has_factors and not self.predicts_ratings:
            has_preferences = self.objective.has_preferences
            mask = store.reduce_users(_mask_preferences, np.concatenate, has_preferences)
        if self.user_regression and store.features:
            mask |= (counts == 0) & (np.diff(store.features.encoding.matrix.indptr) > 0)
        return UserData(np.zeros((len(counts), 0), np.float32), None, counts, has_preference=mask)

    def mark_cold_users(self, users: UserData) -> UserData:
        """Return `users` with ``has_preference`` False for those without positive feedback."""
        if not self.has_factors or self.predicts_ratings:
            return users
        return mark_users_without_preference(users, self.objective.has_preferences)

    @cached_property
    def users(self) -> UserData:
        store = self.user_store.compacted
        users = self.mark_cold_users(store.first.users)
        return predict_described_users(users, store.features, self.user_regression)

    @property
    def user_ids(self) -> Vocabulary:
        return self.user_store.merged.first.new_ids

    @property
    def user_counts(self) -> np.ndarray:
        return self.user_store.merged.first.counts

    @property
    def user_features(self) -> FeatureTable | None:
        return self.user_store.merged.features

    @property
    def cells(self) -> Cells | None:
        return self.user_store.compacted.first.users.cells

    def check_history(self, purpose: str, alternative: str = "") -> None:
        """Raise an ``InputError`` that says `purpose` needs the history, unless it is kept."""
        if not self.keeps_history:
            raise InputError(
                f"{purpose} needs the users' history, which this model did not keep. "
                f"Fit with keep_history=True{alternative}."
            )

    def require_history(self, purpose: str) -> Cells:
        """Return the cells of all users, or raise the error of `check_history`."""
        self.check_history(purpose)
        assert self.cells is not None
        return self.cells

    # Factors

    @property
    def has_factors(self) -> bool:
        return self.shared.users.shape[1] > 0

    @property
    def is_normalized(self) -> bool:
        """Whether the search vectors hold the factor rows' directions."""
        return any(getattr(signal, "is_normalized", False) for signal in self.signals)

    @property
    def score_scale(self) -> float:
        """The score of one logit. It puts a user's top scores near 1, as factors alone do."""
        return 0.1 if self.is_normalized else 1.0

    @cached_property
    def predicts_ratings(self) -> bool:
        """Whether scores estimate values, rather than preferences."""
        return not self.objective.has_preferences and (
            not self.schema.implicit or self.has_item_biases
        )

    @property
    def has_item_biases(self) -> bool:
        return self.items.biases is not None and bool(self.items.biases.any())

    def build_decomposition(self, users: UserData, items: Any, biases: Any) -> Decomposition:
        """Return `shared` with the rows and biases of `users`, and with `items` and `biases`."""
        shared_biases: Any = self.shared.biases
        return self.shared._replace(
            users=users.rows,
            items=items,
            biases=shared_biases and shared_biases._replace(users=users.biases, items=biases),
        )

    @property
    def decomposition(self) -> Decomposition:
        users = self.user_store.compacted.first.users
        return self.build_decomposition(users, self.items.factor.array, self.items.biases)

    @cached_property
    def fold_in(self) -> FoldInSolver:
        no_users = self.user_store.first.empty_users
        decomposition = self.build_decomposition(no_users, self.items.factor, self.items.biases)
        return FoldInSolver(decomposition, self.objective, self.combinations, self.items.gram)

    def get_context_vectors(self, context: Context) -> list[np.ndarray]:
        """For each context mode, the (1, rank) weighted sum of its factor's rows."""
        rows = self.contexts.sum_weighted_levels(context, self.shared.contexts)
        return [row[None] for row in rows]

    def compute_context_matrix(self, vectors: list[np.ndarray]) -> np.ndarray:
        """Contract the core with `vectors`. For CP, return the diagonal of that matrix."""
        core = self.shared.core
        context_product = combine_context_rows(vectors, core is not None)[0]
        if core is None:
            return context_product * np.ones(self.items.rank, np.float32)
        return contract_core(core, context_product)

    # Scores

    def get_signal[Kind: Signal](self, kind: type[Kind]) -> Kind | None:
        """Return the signal of the class `kind`, if the model has one."""
        return next((signal for signal in self.signals if isinstance(signal, kind)), None)

    @property
    def scores_need_cells(self) -> bool:
        """Whether a known user's scores depend on the user's cells as well as the factor row."""
        return any(signal.reads_cells for signal in self.signals)

    @property
    def is_popularity_model(self) -> bool:
        """Whether known users have the same scores as unknown ones."""
        return not (self.has_factors or self.scores_need_cells)

    @property
    def for_sessions(self) -> FittedModel:
        """The model with the weights that predict the next events, if it has learned any."""
        return self._session_model if any(task == "session" for task, _ in self.heads) else self

    @cached_property
    def _session_model(self) -> FittedModel:
        _ = self.known_items, self.mips_index, self.action_index, self.fold_in, self.popularity
        return self.replace_weights(task="session")

    @cached_property
    def _scorers(self) -> dict[tuple[Context, str], Scorer]:
        return {}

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
            if kind == "known":
                parts = self.action_index.split_request(self.heads, self.task, context)
                scorer = self.build_scorer(parts)
            elif kind == "cold":
                scorer = cold_scores.build_rating_scorer(self, context)
            else:
                scorer = cold_scores.build_popularity_scorer(self, context)
            size = 16 * (self.n_items + self.items.rank**2) + 2000
            if len(self._scorers) * size > MAX_SCORER_CACHE_BYTES:
                self._scorers.clear()
            self._scorers[context, kind] = scorer
        return scorer

    def build_scorer(self, parts: dict[str, list[Part]]) -> Scorer:
        """Sum the terms of the signals that `parts` names."""
        terms, bias = {}, np.zeros(self.n_items, np.float32)
        signals = [signal for signal in self.signals if signal.name in parts]
        for signal in signals:
            term = terms[signal.name] = signal.build_term(self, parts[signal.name], bias)
            if term.item_bias is not None:
                bias += term.item_bias
        is_known = self.action_index.combination_actions >= 0
        return Scorer(
            terms,
            self.items.vectors,
            bias,
            any(signal.reads_cells for signal in signals),
            any(signal.has_adjustments for signal in signals),
            None if is_known.all() else is_known,
        )


def _count_user_popularity(users: UserData, *arguments: Any) -> CsrMatrix:
    assert users.cells is not None
    return count_popularity(users.cells, *arguments)


def _mask_preferences(users: UserData, has_preferences: bool) -> np.ndarray:
    return mark_users_without_preference(users, has_preferences).is_personalized
