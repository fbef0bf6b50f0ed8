"""Batches of queries, with the model data that a task needs to rank items for them.

A query is one (user, context) pair, for which one recommendation list is evaluated.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from daskhoals.kernels.csr import (
    CsrMatrix,
    build_empty_matrix,
    build_from_pairs,
    find_run_boundaries,
    join_columns,
    stack_rows,
)
from daskhoals.kernels.decomposition import compute_queries
from daskhoals.kernels.item_lists import get_seen_items
from daskhoals.model.contexts import Context
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.user_data import UserData
from daskhoals.serving.filters import Filters
from daskhoals.serving.retrieval import Ranker
from daskhoals.signals.factors import Factors, FactorTerm


class RankingSource(NamedTuple):
    """The ranker of one context, and the users for whom it ranks items."""

    ranker: Ranker
    users: UserData


class BatchPart(NamedTuple):
    """The queries that use one source.

    `user_codes` index the users of `source`. `excluded_items` holds each query's seen items if the
    ranker of `source` does not exclude them itself.
    """

    source: RankingSource
    user_codes: np.ndarray
    excluded_items: CsrMatrix


class QueryBatch(NamedTuple):
    """Queries in any number of contexts.

    Attributes
    ----------
    sources : list of RankingSource
    source_indices : (n_queries,) int
        The index of each query's source, in ascending order.
    user_codes : (n_queries,) int
        The index of each query's user in its source.
    relevant, banned, candidates : CsrMatrix
        The relevant, banned and candidate items of each query. `banned` is None if there are none,
        and `candidates` is None if all queries share the candidates of their ranker.
    user_ids : (n_queries,) array or None
        The ID of each query's user, if the lists are drawn at random.
    """

    sources: list[RankingSource]
    source_indices: np.ndarray
    user_codes: np.ndarray
    relevant: CsrMatrix
    banned: CsrMatrix | None
    candidates: CsrMatrix | None = None
    user_ids: np.ndarray | None = None

    @property
    def n_items(self) -> int:
        """The number of items in the model."""
        return len(self.first_ranker.candidates)

    @property
    def first_ranker(self) -> Ranker:
        """The ranker of the first source, whose rules and filters the others share."""
        return self.sources[0].ranker

    def take_queries(self, rows: np.ndarray) -> QueryBatch:
        """Return the queries with the distinct, ascending indices `rows`."""
        if len(rows) == len(self.user_codes):
            return self
        return QueryBatch(
            self.sources,
            self.source_indices[rows],
            self.user_codes[rows],
            self.relevant.take_rows(rows),
            self.banned and self.banned.take_rows(rows),
            self.candidates and self.candidates.take_rows(rows),
            None if self.user_ids is None else self.user_ids[rows],
        )

    def get_seen_items(self) -> CsrMatrix:
        """Return the seen items that each query's ranker excludes or, with ``only``, requires."""
        return stack_rows(
            [
                ranker.get_seen_items(users, self.user_codes[rows])
                for ranker, users, rows in self._iterate_sources()
            ]
        )

    def find_top_items(self, n: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the `n` best items of each query, and scores that descend along each list."""
        lists = [
            ranker.find_top_items(
                users,
                self.user_codes[rows],
                n,
                self.banned and self.banned.take_rows(rows),
                candidates=self.candidates and self.candidates.take_rows(rows),
                user_ids=() if self.user_ids is None else self.user_ids[rows],
            )[:2]
            for ranker, users, rows in self._iterate_sources()
        ]
        items, scores = map(np.concatenate, zip(*lists))
        if self.first_ranker.rules is not None:  # The rules fix the order, even of ties.
            scores[:] = -np.arange(scores.shape[1])
        return items, scores

    def compute_score_matrix(self) -> np.ndarray:
        """Return (n_queries, n_items) scores, with -inf where an item is not a candidate."""
        matrices = [
            ranker.compute_score_matrix(users, self.user_codes[rows])
            for ranker, users, rows in self._iterate_sources()
        ]
        scores = matrices[0] if len(matrices) == 1 else np.concatenate(matrices)
        if self.banned is not None:
            scores[self.banned.get_row_indices(), self.banned.indices] = -np.inf
        if self.candidates is not None:
            is_candidate = np.zeros(scores.shape, bool)
            is_candidate[self.candidates.get_row_indices(), self.candidates.indices] = True
            scores[~is_candidate] = -np.inf
        return scores

    def _iterate_sources(self) -> Iterator[tuple[Ranker, UserData, np.ndarray]]:
        """Yield the ranker, the users and the query indices of each source."""
        for start, stop in pairwise(find_run_boundaries(self.source_indices).tolist()):
            ranker, users = self.sources[self.source_indices[start]]
            yield ranker, users, np.arange(start, stop)


def build_single_context_part(
    model: FittedModel, filters: Filters, codes: np.ndarray, context: Context
) -> BatchPart:
    """Build the queries of the users `codes` (-1 if unseen) in one `context`."""
    ranker = filters.make_ranker(model, context, cold=bool(model.users.is_cold(codes).any()))
    return BatchPart(RankingSource(ranker, model.users), codes, build_empty_matrix(len(codes)))


def build_multi_context_part(
    model: FittedModel, filters: Filters, codes: np.ndarray, levels: np.ndarray
) -> BatchPart:
    """Build one source for known users who each have a different context.

    In a model of factors alone, a context changes the user's query vector and adds a constant to
    all scores. The query vectors can therefore replace the user factors, and one search serves
    every context.
    """
    decomposition = model.shared
    contexts = model.contexts
    # The appended row is the average level, which the code -1 selects.
    context_factors = [
        np.vstack([factor, fractions @ factor])
        for factor, fractions in zip(decomposition.contexts, contexts.level_fractions)
    ]
    query_vectors = compute_queries(
        model.users.rows[codes],
        [factor[level_codes] for factor, level_codes in zip(context_factors, levels.T)],
        decomposition.core,
    )
    ranker = filters.make_ranker(model, contexts.average, cold=False)
    identity = FactorTerm(np.ones((1, model.items.rank), np.float32))
    scorer = replace(ranker.scorers[0][0], terms={Factors.name: identity})
    source = RankingSource(
        ranker._replace(scorers=([scorer], []), excluded_combinations=None),
        UserData(query_vectors, None, np.ones(len(codes), int)),
    )
    if filters.exclude is None or model.cells is None:
        return BatchPart(source, np.arange(len(codes)), build_empty_matrix(len(codes)))
    order, seen_items = [], []
    for context, rows in contexts.group_rows(
        levels if filters.exclude == "context" else levels[:, :0]
    ):
        excluded_combinations = contexts.get_excluded_combinations(
            filters.exclude, context or contexts.average
        )
        assert excluded_combinations is not None
        seen_items.append(
            get_seen_items(model.cells, codes[rows], excluded_combinations, ranker.counts_zeros)
        )
        order.append(rows)
    stacked = stack_rows(seen_items)
    query_indices = np.concatenate(order)[stacked.get_row_indices()]
    return BatchPart(
        source, np.arange(len(codes)), build_from_pairs(query_indices, stacked.indices, len(codes))
    )


def concatenate_parts(
    parts: list[BatchPart],
    relevant: CsrMatrix,
    banned: CsrMatrix | None,
    candidates: CsrMatrix | None,
) -> QueryBatch:
    """Concatenate `parts` into a batch, adding their excluded items to `banned`."""
    sources, codes, excluded_items = map(list, zip(*parts))
    if len((excluded := stack_rows(excluded_items)).indices):
        banned = excluded if banned is None else join_columns([banned, excluded])
    source_indices = np.repeat(np.arange(len(parts)), list(map(len, codes)))
    return QueryBatch(sources, source_indices, np.concatenate(codes), relevant, banned, candidates)
