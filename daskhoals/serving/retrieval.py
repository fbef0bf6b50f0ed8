"""Top-N retrieval in one context, on integer codes: candidates, filters and search."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from daskhoals.execution.blas_threads import limit_blas_threads
from daskhoals.execution.local_executor import LocalExecutor
from daskhoals.execution.scheduler import get_local_thread_count
from daskhoals.kernels.csr import CsrMatrix, build_empty_matrix, join_columns, mark_run_boundaries
from daskhoals.kernels.item_lists import get_seen_items
from daskhoals.kernels.mips_index import MipsIndex
from daskhoals.model.contexts import Context
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.scoring import Scorer
from daskhoals.model.type_aliases import ExcludeSpec
from daskhoals.model.user_data import UserData
from daskhoals.serving.boosts import RankedOutliers
from daskhoals.serving.list_rules import MAX_SEARCH_SIZE, ListRules
from daskhoals.serving.sampling import hash_ids
from daskhoals.serving.searches import CatalogSearch, PairSearch

# The maximum number of users in one search, which bounds the size of its temporary arrays.
MAX_USERS_PER_CHUNK = 3072
# The maximum number of entries in a dense score matrix (32 MiB of float32 per thread).
MAX_SCORE_MATRIX_SIZE = 2**23
# Requests with at most this many users run on the calling thread, to avoid the pool's overhead.
MAX_SINGLE_THREAD_USERS = 256


class MinimumScore(NamedTuple):
    """A candidate must score at least ``minimum`` in another context."""

    context: Context
    minimum: float


class Ranker(NamedTuple):
    """Ranks items for any ``UserData``. It stores no user data, so it is cheap to serialize.

    Attributes
    ----------
    mips_index
        The search index of the item factor.
    scorers
        One list for warm users and one for cold users. Each starts with the scorer that ranks the
        items, followed by one scorer per minimum score.
    minimums
        The minimum scores.
    candidates
        Boolean mask of the candidate items.
    is_filtered
        Whether the request restricts the candidates.
    excluded_combinations
        Boolean mask of the combinations whose seen items are excluded, or None.
    counts_zeros
        Whether an entry with the value 0 marks its item as seen.
    rules
        The rules that select each list from its ranking, or None to take the top items.
    tiled_biases
        The results of `compute_tiled_bias` for warm and for cold users, if they are cached.
    inverts_exclusion
        Whether the seen items in `excluded_combinations` are instead a user's only candidates.
    """

    mips_index: MipsIndex
    scorers: tuple[list[Scorer], list[Scorer]]
    minimums: list[float]
    candidates: np.ndarray
    is_filtered: bool
    excluded_combinations: np.ndarray | None
    counts_zeros: bool
    rules: ListRules | None = None
    tiled_biases: tuple[np.ndarray, ...] = ()
    inverts_exclusion: bool = False

    @classmethod
    def from_model(
        cls,
        model: FittedModel,
        context: Context,
        exclude: ExcludeSpec = "context",
        allowed: np.ndarray | None = None,
        floors: Sequence[MinimumScore] = (),
        cold: bool = True,
    ) -> Ranker:
        """Build a ranker for the items in the mask `allowed`.

        If `cold` is False, the ranker must not be used for cold users.
        """
        warm_scorers = [
            model.get_scorer(scored_context)
            for scored_context in (context, *(floor.context for floor in floors))
        ]
        cold_scorers = []
        if cold:
            cold_scorers = [model.get_scorer(floor.context, "cold") for floor in floors]
            cold_scorers.insert(0, model.get_scorer(context, "popularity"))
        if model.is_popularity_model:
            warm_scorers[1:] = [model.get_scorer(floor.context, "cold") for floor in floors]
        return cls(
            model.mips_index,
            (warm_scorers, cold_scorers),
            [floor.minimum for floor in floors],
            model.known_items if allowed is None else model.known_items & allowed,
            allowed is not None,
            model.contexts.get_excluded_combinations(exclude, context),
            counts_zeros(model, exclude),
        )

    def get_excluded_items(self, users: UserData, codes: np.ndarray) -> CsrMatrix:
        """Return each user's excluded seen items, unsorted and possibly with duplicates."""
        if self.inverts_exclusion:
            return build_empty_matrix(len(codes))
        return self.get_seen_items(users, codes)

    def get_seen_items(self, users: UserData, codes: np.ndarray) -> CsrMatrix:
        """Return each user's items in `excluded_combinations`, possibly with duplicates."""
        if self.excluded_combinations is None or users.cells is None:
            return build_empty_matrix(len(codes))
        return get_seen_items(users.cells, codes, self.excluded_combinations, self.counts_zeros)

    def compute_score_matrix(self, users: UserData, codes: np.ndarray) -> np.ndarray:
        """Return all (users, items) scores, with -inf for excluded and non-candidate items."""
        cold = users.is_cold(codes)
        warm_scorers, cold_scorers = self.scorers
        if cold.any():
            score_matrix = cold_scorers[0].compute_score_matrix(users, codes)
            score_matrix[~cold] = warm_scorers[0].compute_score_matrix(users, codes[~cold])
        else:
            score_matrix = warm_scorers[0].compute_score_matrix(users, codes)
        score_matrix[:, np.flatnonzero(~self.candidates)] = -np.inf
        seen = self.get_seen_items(users, codes)
        seen_entries = seen.get_row_indices(), seen.indices
        if self.inverts_exclusion:
            seen_scores = score_matrix[seen_entries]
            score_matrix.fill(-np.inf)
            score_matrix[seen_entries] = seen_scores
        else:
            score_matrix[seen_entries] = -np.inf
        return score_matrix

    def find_top_items(
        self,
        users: UserData,
        codes: np.ndarray,
        n: int,
        banned: CsrMatrix | None = None,
        threads: bool = False,
        candidates: CsrMatrix | None = None,
        user_ids: Iterable[object] = (),
    ) -> tuple[np.ndarray, ...]:
        """Return item codes and scores of shape (users, at most n), in list order.

        Short lists are padded with the code -1. `banned` and `candidates` have one row per element
        of `codes`. If `threads` is True, a large request runs on the local thread pool. If the
        rules have a temperature, `user_ids` determine the draws, and the propensities are a third
        array.
        """
        n = max(min(n, int(np.count_nonzero(self.candidates))), 1)
        items, scores = np.empty((len(codes), n), np.int32), np.empty((len(codes), n), np.float32)
        sampling = self.rules.sampling if self.rules else None
        if sampling:
            user_hashes, propensities = hash_ids(user_ids), np.empty((len(codes), n))
        scores_pairs = candidates is not None or self.inverts_exclusion
        has_outliers = self.rules is not None and self.rules.has_outliers
        needs_dense_scores = has_outliers or (bool(self.minimums) and not scores_pairs)
        chunk_size = (
            max(MAX_SCORE_MATRIX_SIZE // len(self.candidates), 1)
            if needs_dense_scores
            else MAX_USERS_PER_CHUNK
        )
        if self.rules is not None:
            depth = self.rules.get_initial_depth(n, len(self.candidates))
            chunk_size = min(chunk_size, max(MAX_SEARCH_SIZE // depth, 1))
        if threads and len(codes) > MAX_SINGLE_THREAD_USERS:
            chunk_size = min(chunk_size, -(-len(codes) // get_local_thread_count()))
        cold, chunks = users.is_cold(codes), []
        for kind, rows in enumerate((np.flatnonzero(~cold), np.flatnonzero(cold))):
            if len(rows):
                scorers, bias = self.scorers[kind], self._get_tiled_bias(kind)
                chunks += [
                    (scorers, bias, rows[start : start + chunk_size])
                    for start in range(0, len(rows), chunk_size)
                ]

        def search_chunk(chunk: tuple[list[Scorer], np.ndarray, np.ndarray]) -> None:
            scorers, bias, rows = chunk
            chunk_codes = codes[rows]
            excluded = self.get_excluded_items(users, chunk_codes)
            if banned is not None:
                excluded = join_columns([excluded, banned.take_rows(rows)])
            search: CatalogSearch | PairSearch
            if scores_pairs:
                pairs = candidates and candidates.take_rows(rows)
                search = self._rank_pairs(scorers, users, chunk_codes, excluded, pairs)
            else:
                search = self._prepare_search(scorers, users, chunk_codes, excluded, bias)
            if self.rules is None:
                items[rows], top_scores = search.find_top_items(None, n, None)
            else:
                uniforms = sampling.draw_uniforms(user_hashes[rows], n) if sampling else None
                outliers = (
                    self._rank_outliers(scorers[0], users, chunk_codes, search)
                    if has_outliers
                    else None
                )
                items[rows], top_scores, probabilities = self.rules.select_lists(
                    search.find_top_items, len(rows), n, len(self.candidates), uniforms, outliers
                )
                if sampling:
                    propensities[rows] = probabilities
            if not scores_pairs:  # The scores of pairs include the offsets.
                top_scores += scorers[0].compute_user_offsets(users, chunk_codes)[:, None]
            scores[rows] = top_scores

        if threads and len(codes) > MAX_SINGLE_THREAD_USERS:
            with limit_blas_threads() if self.minimums else nullcontext():
                LocalExecutor().map(search_chunk, chunks)
        else:
            for chunk in chunks:
                search_chunk(chunk)
        return (items, scores, propensities) if sampling else (items, scores)

    def _prepare_search(
        self,
        scorers: list[Scorer],
        users: UserData,
        codes: np.ndarray,
        excluded: CsrMatrix,
        bias: np.ndarray,
    ) -> CatalogSearch:
        """Compute the inputs of a search of the whole catalog for the users `codes`."""
        (scorer, *floors), eligible_mask = scorers, None
        for floor, minimum in zip(floors, self.minimums):
            meets_minimum = floor.compute_score_matrix(users, codes) >= minimum
            eligible_mask = (
                meets_minimum if eligible_mask is None else eligible_mask & meets_minimum
            )
        queries = scorer.compute_queries(users, codes)
        adjustments = scorer.compute_adjustments(users, codes)
        return CatalogSearch(queries, self.mips_index, bias, excluded, adjustments, eligible_mask)

    def _rank_pairs(
        self,
        scorers: list[Scorer],
        users: UserData,
        codes: np.ndarray,
        excluded: CsrMatrix,
        pairs: CsrMatrix | None,
    ) -> PairSearch:
        """Score and rank only the eligible `pairs`, which have one row for each of `codes`.

        With `inverts_exclusion`, only seen items are eligible, and None stands for all of them.
        """
        keys = np.sort((pairs or self.get_seen_items(users, codes)).compute_keys())
        keys = keys[mark_run_boundaries(keys)[:-1]]
        if pairs and self.inverts_exclusion:
            keys = keys[np.isin(keys, self.get_seen_items(users, codes).compute_keys())]
        if len(excluded.indices):
            keys = keys[~np.isin(keys, excluded.compute_keys())]
        rows, items = np.divmod(keys, 2**32)
        is_eligible = self.candidates[items]
        for floor, minimum in zip(scorers[1:], self.minimums):
            is_eligible &= floor.score_pairs(users, codes[rows], items) >= minimum
        rows, items = rows[is_eligible], items[is_eligible]
        scores = scorers[0].score_pairs(users, codes[rows], items)
        return PairSearch.from_pairs(rows, items, scores, len(codes))

    def _rank_outliers(
        self, scorer: Scorer, users: UserData, codes: np.ndarray, search: CatalogSearch | PairSearch
    ) -> RankedOutliers:
        """Return the ranks and scores that the outliers of the boosts have in `search`."""
        assert self.rules is not None and self.rules.boosts is not None
        if isinstance(search, PairSearch):
            return self.rules.boosts.rank_outliers(search.build_score_matrix(len(self.candidates)))
        with limit_blas_threads():
            score_matrix = scorer.compute_score_matrix(users, codes)
        score_matrix[:, np.flatnonzero(~self.candidates)] = -np.inf
        search.mask_scores(score_matrix)
        ranks, scores = self.rules.boosts.rank_outliers(score_matrix)
        return RankedOutliers(ranks, scores - scorer.compute_user_offsets(users, codes)[:, None])

    def compute_tiled_bias(self, scorer: Scorer) -> np.ndarray:
        """Return the item bias in the index's tile order, with -inf for non-candidates."""
        return self.mips_index.to_tile_order(np.where(self.candidates, scorer.item_bias, -np.inf))

    def _get_tiled_bias(self, kind: int) -> np.ndarray:
        """Return the tiled bias for warm (`kind` 0) or cold users, from a cache if possible."""
        if self.tiled_biases:
            return self.tiled_biases[kind]
        scorer = self.scorers[kind][0]
        if self.is_filtered:
            return self.compute_tiled_bias(scorer)
        if "bias" not in scorer.bias_cache:
            scorer.bias_cache["bias"] = self.compute_tiled_bias(scorer)
        return scorer.bias_cache["bias"]


def counts_zeros(model: FittedModel, exclude: ExcludeSpec) -> bool:
    """Return whether an entry with the value 0 marks its item as seen.

    In a wide table of implicit feedback, 0 means that the user did not take the action.
    """
    return not (model.schema.wide and model.schema.implicit) or exclude == "all"
