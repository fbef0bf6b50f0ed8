"""The rules that select a list from a ranking: boost, temperature, max_per and diversity."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from daskhoals.kernels.csr import (
    CsrMatrix,
    build_empty_matrix,
    build_from_pairs,
    slice_rows,
    stack_rows,
)
from daskhoals.kernels.jit import require_contiguous
from daskhoals.kernels.list_selection import (
    count_ranks,
    draw_lists,
    extend_lists,
    mask_selectable_items,
)
from daskhoals.kernels.mips_index import compute_row_norms, invert_norms
from daskhoals.kernels.top_k import allocate_heaps
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.type_aliases import BoostSpec, LimitSpec
from daskhoals.serving.attributes import get_attribute
from daskhoals.serving.boosts import Boosts, RankedOutliers, parse_boost
from daskhoals.serving.sampling import Sampling
from daskhoals.serving.searches import PairSearch
from daskhoals.validation import check_integer, check_number, reject_argument

# Relevance falls from 1 to 0 between the best score and the score at this rank, so `diversity`
# has the same meaning for every score scale and list length.
REFERENCE_RANK = 100
# With a temperature, a list is drawn from this many items, or from `n` if that is more.
MIN_POOL_SIZE = 100
# With `max_per`, the first search returns this many items per list position. Its heap then costs
# less than the second searches that it saves.
DEPTH_PER_POSITION = 4
# Unless a mask suffices, each further search is this many times deeper, so that few are needed.
DEPTH_GROWTH = 4
# The maximum number of ranked items, and of mask elements, in one search (64 MiB and 8 MiB).
MAX_SEARCH_SIZE = 2**23
# The number of cached `max_per` arguments. Each takes about 20 bytes per item.
MAX_CACHED_LIMITS = 8
# The rank of the item vectors of a model without factors, which suffices to separate categories.
HISTORY_VECTOR_RANK = 32
NO_VECTORS = np.zeros((0, 0), np.float32)

# Returns the best `depth` items and their scores for some rows (None for all), among the items
# that a (rows, items) mask allows (None for all). Its arguments are `rows`, `depth` and `mask`.
type Search = Callable[[np.ndarray | None, int, np.ndarray | None], tuple[np.ndarray, np.ndarray]]


class GroupLimits(NamedTuple):
    """Groups of items that share an attribute value, and how many of each a list may have.

    `groups` has one row per item, and its transpose `members` has one row per group.
    """

    groups: CsrMatrix
    members: CsrMatrix
    limits: np.ndarray


NO_LIMITS = GroupLimits(build_empty_matrix(0), build_empty_matrix(0), np.zeros(0, np.int32))


class ListRules(NamedTuple):
    """Selects lists from rankings. `vectors` are the unit item vectors, if `diversity` is set."""

    limits: GroupLimits = NO_LIMITS
    diversity: float = 0.0
    vectors: np.ndarray = NO_VECTORS
    boosts: Boosts | None = None
    sampling: Sampling | None = None

    @property
    def temperature(self) -> float:
        """The temperature of the draws, or 0 if the lists are deterministic."""
        return self.sampling.temperature if self.sampling else 0.0

    @property
    def has_outliers(self) -> bool:
        """Whether some items have boosts so large that their ranks must be counted."""
        return self.boosts is not None and len(self.boosts.outliers) > 0

    def select_lists(
        self,
        search: Search,
        n_lists: int,
        n: int,
        n_items: int,
        uniforms: np.ndarray | None = None,
        outliers: RankedOutliers | None = None,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the items, scores and propensities of shape (n_lists, n) for the full rankings.

        A list that a prefix of its ranking does not determine continues with another search,
        without the items that can no longer be selected. That would change the ranks, so with
        boosts or a temperature the list starts again from a longer prefix instead. A temperature
        requires the result of ``Sampling.draw_uniforms`` as `uniforms`, and boosts with outliers
        require that of ``Boosts.rank_outliers``.
        """
        groups, members, limits = self.limits
        group_arrays = list(map(require_contiguous, (groups.indptr, groups.indices, limits)))
        vectors = require_contiguous(self.vectors)
        (items, scores), propensities = allocate_heaps(n_lists, n), np.ones((n_lists, n))
        depth = self.get_initial_depth(n, n_items)
        ranking = search(None, depth, None)
        weights = self._compute_score_weights(*ranking)
        uses_ranks = bool(self.boosts or self.temperature)

        def extend_rows(rows: np.ndarray, ranking: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
            (ranked_items, relevances), is_full_ranking = ranking, depth == n_items
            ranked_scores, ranks = relevances, np.arange(1.0, depth + 1)
            if self.boosts:
                ranked_items, ranked_scores, ranks = self.boosts.reorder_rankings(
                    ranked_items,
                    relevances,
                    is_full_ranking,
                    outliers and RankedOutliers(*(field[rows] for field in outliers)),
                )
            arguments = (
                *(rows, ranked_items, ranked_scores, relevances, is_full_ranking),
                *(*group_arrays, self.diversity, vectors, weights, items, scores),
            )
            if not self.temperature:
                return rows[extend_lists(*arguments)]
            log_ranks = np.log(ranks) + np.zeros((len(rows), 1))
            draws = log_ranks, self.temperature, max(MIN_POOL_SIZE, n), uniforms
            return rows[draw_lists(*arguments, propensities, *draws)]

        pending = extend_rows(np.arange(n_lists), ranking)
        while len(pending):
            if self.diversity or uses_ranks:
                depth = min(DEPTH_GROWTH * depth, n_items)
            member_arrays = list(map(require_contiguous, (members.indptr, members.indices)))
            chunk_size, unfinished = max(MAX_SEARCH_SIZE // n_items, 1), []
            for start in range(0, len(pending), chunk_size):
                rows = pending[start : start + chunk_size]
                mask = mask_selectable_items(items[rows], *group_arrays, *member_arrays, n_items)
                if uses_ranks:
                    rows, mask = rows[mask.any(axis=1)], None
                    items[rows] = -1
                unfinished.append(extend_rows(rows, search(rows, depth, mask)))
            pending = np.concatenate(unfinished)
        return items, scores, propensities

    def get_initial_depth(self, n: int, n_items: int) -> int:
        """Return the number of items that the first search returns for a list of `n`."""
        depth = max(
            DEPTH_PER_POSITION * n if len(self.limits.limits) or self.diversity else n,
            REFERENCE_RANK * (self.diversity > 0),
            MIN_POOL_SIZE * (self.temperature > 0),
        )
        # The extra item shows that no later one can replace the last selected one.
        return min((self.boosts.estimate_depth(depth) if self.boosts else depth) + 1, n_items)

    def _compute_score_weights(self, items: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return the `score_weights` of ``extend_lists`` for the unrestricted rankings."""
        if not self.diversity:
            return np.ones(len(items))
        lengths = np.count_nonzero(items[:, :REFERENCE_RANK] >= 0, axis=1)
        spreads = scores[:, 0].astype(float) - scores[np.arange(len(items)), lengths - 1]
        return (1 - self.diversity) / np.maximum(spreads, 1e-30)


def compile_selection() -> None:
    """Compile the kernels by selecting from a ranking that needs a second search."""
    item_count = 2 * DEPTH_PER_POSITION + 2
    items, group = np.arange(item_count), np.zeros(item_count, np.int64)
    limits = GroupLimits(
        build_from_pairs(items, group, item_count),
        build_from_pairs(group, items, 1),
        np.ones(1, np.int32),
    )
    search = PairSearch.from_pairs(group, items, np.zeros(item_count, np.float32), 1)
    count_ranks(np.zeros((1, item_count), np.float32), items)
    for rules in ListRules(limits), ListRules(limits, sampling=Sampling(1.0, 0)):
        rules.select_lists(search.find_top_items, 1, 2, item_count, np.zeros((1, 2)))


def parse_list_rules(
    model: FittedModel,
    max_per: LimitSpec,
    diversity: float,
    boost: BoostSpec,
    temperature: float | None,
    seed: int | None,
) -> ListRules | None:
    """Validate the arguments of the rules. Return None if all have their defaults."""
    if diversity is not None:
        check_number("diversity", diversity, 0, 1)
    if not isinstance(max_per, Mapping | None):
        reject_argument("max_per", max_per, "a limit for each attribute, as in {'brand': 2}")
    if not max_per and not diversity and boost is None and temperature is None:
        return None
    return ListRules(
        _get_group_limits(model, max_per) if max_per else NO_LIMITS,
        float(diversity or 0),
        _get_unit_vectors(model) if diversity else NO_VECTORS,
        None if boost is None else parse_boost(model, boost),
        None if temperature is None else Sampling.from_arguments(temperature, seed),
    )


def _get_group_limits(model: FittedModel, max_per: Mapping[str, int]) -> GroupLimits:
    """Return the cached groups. An item without a value is in no group of that attribute."""
    key = tuple(
        (name, min(check_integer(f"max_per[{name!r}]", limit, minimum=1), model.n_items))
        for name, limit in max_per.items()
    )
    cache = model.cache.setdefault("group_limits", {})
    if (group_limits := cache.get(key)) is None:
        indexes = [get_attribute(model, name, "max_per").items for name in max_per]
        parts = [slice_rows(index, 0, index.n_rows - 1) for index in indexes]
        members = stack_rows(parts)
        limits = np.repeat([limit for _, limit in key], [part.n_rows for part in parts])
        groups = build_from_pairs(members.indices, members.get_row_indices(), model.n_items)
        if len(cache) >= MAX_CACHED_LIMITS:
            cache.clear()
        group_limits = cache[key] = GroupLimits(groups, members, limits.astype(np.int32))
    return group_limits


def _get_unit_vectors(model: FittedModel) -> np.ndarray:
    """Return the cached item factor, or else vectors from the history, with rows of norm 1 or 0."""
    if "unit_vectors" not in model.cache:
        vectors = model.items.factor.array if model.has_factors else _embed_history(model)
        model.cache["unit_vectors"] = vectors * invert_norms(compute_row_norms(vectors))[:, None]
    return model.cache["unit_vectors"]


def _embed_history(model: FittedModel) -> np.ndarray:
    """Return item vectors from the truncated SVD of the item x user matrix."""
    from sklearn.preprocessing import normalize  # scikit-learn's modules are slow to import.
    from sklearn.utils.extmath import randomized_svd

    cells = model.require_history("diversity in a model without factors")
    ones = np.ones(len(cells.items), np.float32)
    counts = csr_array(
        (ones, (cells.items, cells.compute_row_indices())), (model.n_items, max(model.n_users, 1))
    )
    counts = normalize(counts.sign())
    _, _, user_basis = randomized_svd(counts, HISTORY_VECTOR_RANK, n_iter=4, random_state=0)
    return np.ascontiguousarray(counts @ user_basis.T, np.float32)
