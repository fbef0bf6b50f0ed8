"""The default protocol, which ranks all items: builds the queries and divides them into tasks."""

from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np
import pandas as pd

from daskhoals.data import Tensor, Vocabulary
from daskhoals.evaluation.batches import (
    build_multi_context_part,
    build_single_context_part,
    concatenate_parts,
)
from daskhoals.evaluation.list_metrics import fill_list_metrics, get_list_length
from daskhoals.evaluation.metrics import Metric
from daskhoals.evaluation.ranking_metrics import BatchMetrics, compute_ranking_metrics
from daskhoals.evaluation.test_set import AlignedTestSet, MetricSums, look_up_codes
from daskhoals.execution.scheduler import get_thread_count
from daskhoals.kernels.block_construction import filter_cells
from daskhoals.kernels.csr import CsrMatrix, find_run_boundaries
from daskhoals.kernels.item_lists import sum_by_item
from daskhoals.model.contexts import Context
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.inputs import as_frame, as_ids, build_id_mask, is_table
from daskhoals.model.type_aliases import BoostSpec, ExcludeSpec, Ids, LimitSpec, Table, WhereSpec
from daskhoals.model.user_batches import map_user_batches
from daskhoals.serving.attributes import match_items
from daskhoals.serving.filters import Filters, group_pairs
from daskhoals.serving.recommend import check_exclusion_history
from daskhoals.signals.factors import Bias, Factors

# Each context costs one ranker and one search. Above this count, the contexts share a search.
MAX_SEPARATE_CONTEXTS = 16
# The maximum number of queries in a task, which bounds the size of its input and its result.
MAX_TASK_QUERIES = 50_000
# The minimum number of (query, item) scores that justifies the overhead of another task.
MIN_TASK_SCORES = 2**23
# Each context in a batch has a separate array of item biases. This bounds their total length.
MAX_BATCH_BIASES = 2**22


class QueryGroup(NamedTuple):
    """The indices of the queries in one context, or in several if `context` is None."""

    context: Context | None
    rows: np.ndarray


class Queries(NamedTuple):
    """The inputs of one task. `codes` index its users, and the rest is as in ``QueryBatch``."""

    codes: np.ndarray
    levels: np.ndarray
    relevant: CsrMatrix
    banned: CsrMatrix | None
    candidates: CsrMatrix | None
    user_ids: np.ndarray | None


class EvaluationRules(NamedTuple):
    """The arguments of ``evaluate`` that define candidate and relevant items, as passed."""

    exclude: ExcludeSpec
    banned: Tensor | pd.DataFrame | Ids | None
    items: Ids | Table | None
    threshold: float | None
    where: WhereSpec = None
    max_per: LimitSpec = None
    diversity: float = 0
    only: ExcludeSpec = None
    where_not: WhereSpec = None
    boost: BoostSpec = None
    temperature: float | None = None
    seed: int = 0

    def get_list_rule_names(self) -> list[str]:
        """Return the names of the given arguments that select a list from a full ranking."""
        is_given = {
            "max_per": bool(self.max_per),
            "diversity": bool(self.diversity),
            "boost": self.boost is not None,
            "temperature": self.temperature is not None,
        }
        return [name for name in is_given if is_given[name]]


class ParsedRules(NamedTuple):
    """`EvaluationRules` for one model and one test set.

    Attributes
    ----------
    filters
        The filters in the model's codes.
    banned
        The model's codes of each test user's banned items, or None.
    allowed
        Boolean mask of the test items that can be recommended.
    test_candidates
        The test set's codes of each test user's candidates, or None if all users share them.
    """

    filters: Filters
    banned: CsrMatrix | None
    allowed: np.ndarray
    test_candidates: CsrMatrix | None


class RankingScores(NamedTuple):
    """The metric sums of each task, the coverage metrics, and the count of excluded cells."""

    scores: list[MetricSums]
    coverage: dict[str, float]
    n_excluded: int


def score_full_ranking(
    model: FittedModel, test_set: AlignedTestSet, metrics: Sequence[Metric], rules: EvaluationRules
) -> RankingScores:
    """Compute the ranking `metrics` of every query, in parallel tasks."""
    filters, banned, *_ = parsed_rules = parse_rules(model, test_set.test, rules)
    check_exclusion_history(model, filters.exclude)
    user_ids = test_set.test.labels[test_set.test.dims[0]]
    candidates = filters.get_candidate_items(model, user_ids)
    users, combinations, relevant, n_excluded = find_relevant_items(
        test_set, parsed_rules, rules.threshold
    )
    if not len(users):
        return RankingScores([], {}, n_excluded)
    codes, levels = test_set.users[users], test_set.levels[combinations]
    # Building a ranker on the client raises argument errors directly, and caches the search index
    # before several threads need it.
    context = test_set.context or model.contexts.average
    n_candidates = int(filters.make_ranker(model, context, bool(codes.min() < 0)).candidates.sum())

    def build_task(rows: np.ndarray) -> tuple[np.ndarray, Queries]:
        task_codes = codes[rows]
        distinct = np.unique(task_codes[task_codes >= 0])
        return distinct, Queries(
            np.where(task_codes < 0, -1, distinct.searchsorted(task_codes)),
            levels[rows],
            relevant.take_rows(rows),
            banned and banned.take_rows(users[rows]),
            candidates and candidates.take_rows(users[rows]),
            None if rules.temperature is None else user_ids[users[rows]].to_numpy(),
        )

    task_count = max(
        min(len(codes) * model.n_items // MIN_TASK_SCORES, 2 * get_thread_count()),
        -(-len(codes) // MAX_TASK_QUERIES),
    )
    task_rows = np.array_split(np.arange(len(codes)), min(task_count, len(codes)))
    shared = filters._replace(banned_pairs=None, candidate_pairs=None), test_set.context, metrics
    task_results = map_user_batches(model, _score_queries, map(build_task, task_rows), shared)
    scores = [
        MetricSums(users[rows], combinations[rows], result.sums)
        for rows, result in zip(task_rows, task_results)
    ]
    if get_list_length(metrics):
        scores = [MetricSums(*(np.concatenate(field, axis=-1) for field in zip(*scores)))]
        lists = np.concatenate([result.lists for result in task_results])
        fill_list_metrics(model, lists, metrics, scores[0].sums)
    recommended_counts = np.logical_or.reduce(
        [result.is_recommended for result in task_results]
    ).sum(axis=1)
    fractions = (recommended_counts / max(n_candidates, 1)).tolist()
    coverage = {
        metric.name: fraction
        for metric, fraction in zip(metrics, fractions)
        if metric.kind == "coverage"
    }
    return RankingScores(
        scores, coverage, n_excluded + sum(result.n_excluded for result in task_results)
    )


def _score_queries(
    model: FittedModel, queries: Queries, shared: tuple[Filters, Context | None, Sequence[Metric]]
) -> BatchMetrics:
    """Compute the metrics of `queries`, whose users `model` has."""
    (filters, requested_context, metrics), (codes, levels, *lists, user_ids) = shared, queries
    groups = _group_queries(model, requested_context, codes, levels, filters.inverts_exclusion)
    groups = [group for group in groups if len(group.rows)]
    results = []
    for batch_groups in batched(groups, MAX_BATCH_BIASES // model.n_items + 1, strict=False):
        parts = [
            build_multi_context_part(model, filters, codes[rows], levels[rows])
            if context is None
            else build_single_context_part(model, filters, codes[rows], context)
            for context, rows in batch_groups
        ]
        order = np.concatenate([group.rows for group in batch_groups])
        item_lists: list = [matrix and matrix.take_rows(order) for matrix in lists]
        batch = concatenate_parts(parts, *item_lists)
        batch = batch._replace(user_ids=None if user_ids is None else user_ids[order])
        results.append(compute_ranking_metrics(batch, metrics))
    sums, is_recommended, excluded_counts, top_items = zip(*results)
    inverse_order = np.concatenate([group.rows for group in groups]).argsort()
    return BatchMetrics(
        np.concatenate(sums, axis=-1)[..., inverse_order],
        np.logical_or.reduce(is_recommended),
        sum(excluded_counts),
        np.concatenate(top_items)[inverse_order],
    )


def parse_rules(model: FittedModel, test: Tensor, rules: EvaluationRules) -> ParsedRules:
    """Validate `rules`, and translate their IDs to the codes of `model` and of `test`."""
    banned, items = rules.banned, rules.items
    user_ids, item_ids = test.labels[test.dims[0]], Vocabulary(test.labels[test.dims[1]])
    allowed, banned_items = np.ones(len(item_ids), bool), None
    if is_table(items):
        items = as_frame(model, items, "items", model.dims[:2])
    elif items is not None:
        items = as_ids(items, "items")
        allowed &= build_id_mask(item_ids, items, "items")
    if isinstance(banned, Tensor):
        banned_items = _get_items_by_user(model, banned, user_ids)
        banned = None
    elif banned is not None and not is_table(banned):
        banned = as_ids(banned, "banned")
        allowed &= ~build_id_mask(item_ids, banned, "banned")
    if (matches := match_items(model, rules.where, rules.where_not)) is not None:
        codes = look_up_codes(model.item_ids, item_ids.labels)
        allowed &= matches[codes] & (codes >= 0)
    options = rules._replace(banned=banned, items=items)._asdict()
    del options["threshold"]
    filters = Filters.from_arguments(model, floor=None, **options)
    return ParsedRules(
        filters,
        banned_items or filters.get_banned_items(model, user_ids),
        allowed,
        group_pairs(model, filters.candidate_pairs, user_ids, item_ids),
    )


def _get_items_by_user(model: FittedModel, tensor: Tensor, user_ids: pd.Index) -> CsrMatrix:
    """Return the model's codes of the items that each of `user_ids` has in `tensor`."""
    users, items = (tensor.labels[dim] for dim in tensor.dims[:2])
    cells, codes = tensor.gather_cells(), look_up_codes(model.item_ids, items).astype(np.int32)
    cells = filter_cells(
        cells, (codes[cells.items] >= 0) & ((cells.values != 0) | (not tensor.implicit))
    )
    return CsrMatrix(cells.indptr, codes[cells.items]).take_rows(
        look_up_codes(Vocabulary(users), user_ids)
    )


def find_relevant_items(
    test_set: AlignedTestSet, rules: ParsedRules, threshold: float | None
) -> tuple[np.ndarray, np.ndarray, CsrMatrix, int]:
    """Return each query's user, combination and relevant items, and the excluded cell count.

    A relevant cell is excluded if `rules` do not allow its item, or not for its user.
    """
    cells = test_set.cells
    is_relevant = test_set.context_mask[cells.contexts]
    if threshold is not None:
        is_relevant &= cells.values >= np.float32(threshold)
    elif test_set.test.implicit:
        is_relevant &= cells.values > 0
    is_allowed = rules.allowed[cells.items]
    if rules.test_candidates is not None:
        keys = CsrMatrix(cells.indptr, cells.items).compute_keys()
        is_allowed &= np.isin(keys, rules.test_candidates.compute_keys())
    cells = filter_cells(cells, is_relevant & is_allowed)
    n_excluded = int(is_relevant.sum()) - len(cells.items)
    rows, contexts, items, values = (
        cells.compute_row_indices(),
        cells.contexts,
        cells.items,
        cells.values.clip(0),
    )
    if test_set.context is not None and test_set.context_mask.sum() > 1:
        merged = sum_by_item(cells, values)
        rows, items, values = merged.get_row_indices(), merged.indices, merged.values
        contexts = np.zeros(len(items), np.int32)
    indptr = find_run_boundaries(rows, contexts)
    starts = indptr[:-1]
    relevant = CsrMatrix(indptr, test_set.items[items], values)
    return rows[starts], contexts[starts], relevant, n_excluded


def _group_queries(
    model: FittedModel,
    context: Context | None,
    codes: np.ndarray,
    levels: np.ndarray,
    needs_cells: bool,
) -> list[QueryGroup]:
    """Group the queries by context.

    If there are many contexts, the queries of all known users form one final group.
    """
    if context is not None:
        return [QueryGroup(context, np.arange(len(codes)))]
    groups = list(map(QueryGroup._make, model.contexts.group_rows(levels)))
    needs_cells = needs_cells or not _is_plain(model)
    if len(groups) <= MAX_SEPARATE_CONTEXTS or needs_cells:
        return groups
    order = np.concatenate([rows for _, rows in groups])
    is_cold = model.users.is_cold(codes)
    cold_rows = np.flatnonzero(is_cold)
    groups = [
        QueryGroup(cold_context, cold_rows[rows])
        for cold_context, rows in model.contexts.group_rows(levels[cold_rows])
    ]
    return [*groups, QueryGroup(None, order[~is_cold[order]])]


def _is_plain(model: FittedModel) -> bool:
    """Whether `model` scores by its decomposition alone."""
    return all(isinstance(signal, Factors | Bias) for signal in model.signals)
