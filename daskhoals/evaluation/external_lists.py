"""Evaluation of recommendation lists that another system has computed."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from daskhoals.data import Tensor, Vocabulary, from_dataframe
from daskhoals.data.reindexing import read_with_schema
from daskhoals.data.schema import find_columns, has_column
from daskhoals.errors import InputError
from daskhoals.estimators.most_popular import MostPopular
from daskhoals.evaluation import rank_kernels
from daskhoals.evaluation.full_ranking import (
    EvaluationRules,
    RankingScores,
    find_relevant_items,
    parse_rules,
)
from daskhoals.evaluation.list_metrics import fill_list_metrics, get_list_length
from daskhoals.evaluation.metrics import METRICS_WITH_CUTOFF, Metric
from daskhoals.evaluation.test_set import AlignedTestSet, MetricSums, look_up_codes
from daskhoals.kernels.csr import CsrMatrix
from daskhoals.kernels.item_lists import get_seen_items
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.inputs import as_frame, is_table
from daskhoals.model.type_aliases import ExcludeSpec, Table
from daskhoals.serving.filters import factorize_ids, group_pairs
from daskhoals.serving.retrieval import counts_zeros


class ExternalLists(NamedTuple):
    """The rows of a table of recommendations.

    Attributes
    ----------
    entries : pandas.DataFrame
        The columns ``user`` (a test set code, or -1), ``item`` (an index into `item_ids`), and
        ``order``, which ascends from the best item. Each element of `context_axes` names a further
        column of level codes.
    item_ids : pandas.Index
        The distinct listed items.
    context_axes : list of int
        The test set's context modes that have a separate list for each level.
    """

    entries: pd.DataFrame
    item_ids: pd.Index
    context_axes: list[int]


def build_reference_model(train: Tensor | Table | None, test: Tensor | Table) -> FittedModel:
    """Return a model that has the labels and the history of `train`, or else of `test`."""
    events = test if train is None else train
    if not isinstance(events, Tensor):
        schema = test.schema if isinstance(test, Tensor) else None
        events = from_dataframe(events) if schema is None else read_with_schema(schema, events)
    return MostPopular().fit(events).model_


def check_list_metrics(metrics: Sequence[Metric]) -> None:
    """Raise `InputError` if one of `metrics` needs the score of every item."""
    if unsupported := [metric.name for metric in metrics if metric.kind not in METRICS_WITH_CUTOFF]:
        raise InputError(
            f"The metrics {unsupported} need a model, which can score every item. For a table of "
            f"recommendations, choose from {list(METRICS_WITH_CUTOFF)}."
        )


def read_lists(
    model: FittedModel, table: Table, test_set: AlignedTestSet, context: Mapping[str, object] | None
) -> ExternalLists:
    """Validate a table of recommendations, and encode the rows that match `context`."""
    test, (user, item) = test_set.test, model.dims[:2]
    frame = as_frame(model, table, "The table of recommendations", [user, item])
    check_scalar_ids(frame, [user, item])
    item_indices, item_ids = pd.factorize(frame[item])
    order, is_rank = _read_order(model, frame)
    entries = pd.DataFrame(
        {
            "user": Vocabulary(test.labels[user]).get_codes(frame[user]),
            "item": item_indices,
            "order": order,
        }
    )
    if not (entries["user"] >= 0).any():
        raise InputError(
            f"The recommendations have no user of the test set. Their IDs look like "
            f"{frame[user][:1].tolist()}, and those of the test set like "
            f"{test.labels[user][:1].tolist()}. Use the same type and format on both sides."
        )
    vocabularies = model.item_ids, Vocabulary(test.labels[item])
    if all((vocabulary.get_codes(item_ids) < 0).all() for vocabulary in vocabularies):
        raise InputError(
            f"The recommendations have no item of the training or test events. Their IDs look "
            f"like {frame[item][:1].tolist()}, and those of the test set like "
            f"{test.labels[item][:1].tolist()}. Pass one row per item, with IDs of the same format."
        )
    is_requested, context_axes = item_indices >= 0, []
    for axis, mode in enumerate(test.schema.context):
        if mode in frame.columns:
            levels = Vocabulary(test.labels[mode]).get_codes(frame[mode])
            if context is None:
                entries[axis] = levels
                context_axes.append(axis)
            elif mode in context:
                is_requested &= np.isin(levels, test.combinations[test_set.context_mask, axis])
    entries = entries[is_requested]
    _check_single_run(entries, ["user", *context_axes], is_rank, frame[user])
    return ExternalLists(entries, pd.Index(item_ids), context_axes)


def check_scalar_ids(frame: pd.DataFrame, columns: Sequence[str]) -> None:
    """Raise `InputError` if one of the `columns` of a table of lists holds collections."""
    for name in columns:
        column = frame[name]
        is_nested_type = column.dtype == object or isinstance(column.dtype, pd.ArrowDtype)
        if is_nested_type and (value := next(filter(is_list_like, column), None)) is not None:
            raise InputError(
                f"The column {name!r} of the recommendations contains {str(value)[:100]}. Pass one "
                "row per item, as DataFrame.explode returns, with a column 'rank' or 'score'."
            )


def _check_single_run(
    entries: pd.DataFrame, list_columns: list[str | int], is_rank: bool, user_ids: pd.Series
) -> None:
    """Raise `InputError` if a list has two items at one rank, or two scores for one item."""
    entries = entries[(entries[list_columns] >= 0).all(axis=1)].drop_duplicates()
    is_repeated = entries.duplicated([*list_columns, "order" if is_rank else "item"])
    if is_repeated.any():
        raise InputError(
            f"The list of user {user_ids.iloc[[is_repeated.idxmax()]].tolist()[0]!r} has two "
            f"{'items at one rank' if is_rank else 'scores for one item'}, so the table mixes "
            "several runs or contexts. Select the rows of one. To tie items, give them the same "
            "'score' and omit 'rank'."
        )


def _read_order(model: FittedModel, frame: pd.DataFrame) -> tuple[np.ndarray, bool]:
    """Return the ranks of `frame` and True, or else its negated scores and False."""
    columns = frame.columns.tolist()
    for name, sign in ("rank", 1), ("score", -1):
        if has_column(columns, name := model.schema.unused_name(name)):
            column = frame.iloc[:, find_columns([name], {}, columns, "The table")[name]]
            numbers = pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)
            if (is_invalid := np.isnan(numbers)).any():
                raise InputError(
                    f"The column {name!r} of the recommendations contains "
                    f"{column[is_invalid].tolist()[0]!r}. Pass a number in every row."
                )
            return sign * numbers, sign > 0
    raise InputError(
        f"The recommendations have no column 'rank' or 'score'; their columns are "
        f"{str(columns)[:500]}. Add the one that orders each list."
    )


def score_lists(
    model: FittedModel,
    lists: ExternalLists,
    test_set: AlignedTestSet,
    metrics: Sequence[Metric],
    rules: EvaluationRules,
) -> RankingScores:
    """Compute `metrics` for every query. A relevant item that is not listed is a miss.

    The `rules` remove items from the lists and from the relevant items, as they do for a model.
    """
    test = test_set.test
    filters, banned, is_allowed_test_item, _ = parsed_rules = parse_rules(model, test, rules)
    test_labels = test.labels[test.dims[1]]
    # The model's item codes are followed by those of the test items and listed items that it lacks.
    test_codes = look_up_codes(model.item_ids, test_labels)
    test_codes = np.where(test_codes >= 0, test_codes, model.n_items + np.arange(len(test_codes)))
    n_labeled = model.n_items + len(test_codes)
    in_model = model.item_ids.get_codes(lists.item_ids)
    in_test = Vocabulary(test_labels).get_codes(lists.item_ids)
    listed_codes = np.select(
        [in_model >= 0, in_test >= 0],
        [in_model, test_codes[in_test]],
        n_labeled + np.arange(len(in_model)),
    )
    is_allowed = np.full(
        n_labeled + len(in_model),
        not rules.where and (rules.items is None or is_table(rules.items)),
    )
    is_allowed[test_codes] = is_allowed_test_item
    is_allowed[: model.n_items] = True if filters.allowed is None else filters.allowed

    users, combinations, relevant, n_excluded = find_relevant_items(
        test_set._replace(items=test_codes), parsed_rules, rules.threshold
    )
    if not len(users):
        return RankingScores([], {}, n_excluded)
    seen_keys = _find_seen_keys(model, test_set, users, combinations, filters.exclude)
    banned_keys = seen_keys[:0] if banned is None else _compute_keys(banned.take_rows(users))

    def mask_eligible(keys: np.ndarray) -> np.ndarray:
        return (np.isin(keys, seen_keys) == filters.inverts_exclusion) & ~np.isin(keys, banned_keys)

    relevant_keys = _compute_keys(relevant)
    relevant_keys = relevant_keys[mask_eligible(relevant_keys)]
    queries, relevant_counts = np.unique(relevant_keys >> 32, return_counts=True)

    levels = {axis: test.combinations[combinations[queries], axis] for axis in lists.context_axes}
    entries = pd.DataFrame({"query": queries, "user": users[queries]} | levels).merge(lists.entries)
    if filters.candidate_pairs is not None:
        item_ids, item_codes = factorize_ids(lists.item_ids.to_series(), model.item_ids.legacy)
        candidates = group_pairs(
            model, filters.candidate_pairs, test.labels[test.dims[0]], item_ids
        )
        assert candidates is not None
        listed_keys = entries["user"].to_numpy(np.int64) << 32 | item_codes[entries["item"]]
        entries = entries[np.isin(listed_keys, candidates.compute_keys())]
    entries["item"] = listed_codes[entries["item"]]
    entries["key"] = entries["query"].to_numpy() << 32 | entries["item"].to_numpy()
    entries = entries[is_allowed[entries["item"]] & mask_eligible(entries["key"].to_numpy())]
    entries = entries.sort_values("order", kind="stable").drop_duplicates("key").set_index("key")
    orders = entries.groupby("query")["order"]
    above = orders.rank(method="min") - 1
    positions = rank_kernels.RankPositions(
        np.r_[0, relevant_counts.cumsum()],
        *(
            counts.reindex(relevant_keys, fill_value=0).to_numpy(np.int64)
            for counts in (above, orders.rank(method="max") - above)
        ),
    )

    is_candidate = np.zeros(len(is_allowed), bool)
    is_candidate[: model.n_items], is_candidate[listed_codes] = model.known_items, True
    sums, coverage = np.ones((2, len(metrics), len(queries))), {}
    for row, metric in enumerate(metrics):
        if metric.kind == "coverage":
            listed_count = entries["item"][orders.cumcount() < metric.k].nunique()
            coverage[metric.name] = listed_count / max(int((is_candidate & is_allowed).sum()), 1)
        elif len(queries) and metric.kind in rank_kernels.CUTOFF_METRICS:
            values = rank_kernels.compute_cutoff_metrics(positions, metric.k)
            sums[0, row] = values[:, rank_kernels.CUTOFF_METRICS.index(metric.kind)]
    if length := get_list_length(metrics):
        columns = orders.cumcount().to_numpy()
        top_entries, columns = entries[columns < length], columns[columns < length]
        top_items = np.full((len(queries), columns.max(initial=0) + 1), -1)
        top_items[queries.searchsorted(top_entries["query"]), columns] = top_entries["item"]
        fill_list_metrics(model, top_items, metrics, sums)
    n_excluded += len(relevant.indices) - len(relevant_keys)
    scores = [MetricSums(users[queries], combinations[queries], sums)]
    return RankingScores(scores, coverage, n_excluded)


def _compute_keys(matrix: CsrMatrix, queries: np.ndarray | None = None) -> np.ndarray:
    """Return an int64 key of each (query, item) entry. Row ``r`` is the query ``queries[r]``."""
    rows = matrix.get_row_indices()
    return (rows if queries is None else queries[rows].astype(np.int64)) << 32 | matrix.indices


def _find_seen_keys(
    model: FittedModel,
    test_set: AlignedTestSet,
    users: np.ndarray,
    combinations: np.ndarray,
    exclude: ExcludeSpec,
) -> np.ndarray:
    """Return the keys of the training items that `exclude` removes from each query."""
    if test_set.context is None:
        groups = list(model.contexts.group_rows(test_set.levels[combinations]))
    else:
        groups = [(test_set.context, np.arange(len(users)))]
    cells, keys = model.require_history("Excluding seen items"), [np.zeros(0, np.int64)]
    for context, queries in groups:
        if (mask := model.contexts.get_excluded_combinations(exclude, context)) is not None:
            codes = test_set.users[users[queries]]
            seen_items = get_seen_items(cells, codes, mask, counts_zeros(model, exclude))
            keys.append(_compute_keys(seen_items, queries))
    return np.concatenate(keys)
