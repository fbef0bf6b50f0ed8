"""The ``evaluate`` function, which measures a model or its lists on held-out events."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from daskhoals.data import Tensor
from daskhoals.errors import InputError, warn_caller
from daskhoals.estimators.base import Recommender
from daskhoals.evaluation import external_lists
from daskhoals.evaluation.full_ranking import EvaluationRules, score_full_ranking
from daskhoals.evaluation.list_metrics import get_list_length
from daskhoals.evaluation.metrics import (
    ERROR_METRICS,
    FULL_RANKING_METRICS,
    METRICS_WITH_CUTOFF,
    TOP_N_METRICS,
    Metric,
    parse_metrics,
)
from daskhoals.evaluation.pointwise_metrics import score_errors, score_paper_protocol
from daskhoals.evaluation.result import Evaluation, sum_by_group
from daskhoals.evaluation.test_set import AlignedTestSet, MetricSums, align_test_set
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.inputs import is_table
from daskhoals.model.type_aliases import (
    BoostSpec,
    ContextSpec,
    ExcludeSpec,
    Ids,
    LimitSpec,
    Table,
    WhereSpec,
)
from daskhoals.validation import check_choice, check_integer, check_number


class EmptyTestSetError(InputError):
    """No test cell remains for one of the requested metrics."""


def evaluate(
    model: Recommender | Table,
    test: Tensor | Table,
    k: int | Sequence[int] = 10,
    metrics: str | Sequence[str] | None = None,
    *,
    context: ContextSpec = None,
    exclude: ExcludeSpec = "auto",
    banned: Tensor | pd.DataFrame | Ids | None = None,
    items: Ids | Table | None = None,
    threshold: float | None = None,
    unseen: str = "keep",
    sample: int | None = None,
    seed: int = 0,
    protocol: str = "catalogue",
    train: Tensor | Table | None = None,
    allow_overlap: bool = False,
    where: WhereSpec = None,
    max_per: LimitSpec = None,
    diversity: float = 0,
    only: ExcludeSpec = None,
    where_not: WhereSpec = None,
    boost: BoostSpec = None,
    temperature: float | None = None,
) -> Evaluation:
    """Measure a fitted model, or another system's recommendations, on held-out events.

    Where items have equal scores, a ranking metric is its expected value over all their orders.

    Parameters
    ----------
    model : Recommender or DataFrame
        A fitted estimator, or a table of recommendations with the user and item columns and a
        column ``rank`` or ``score``. With context columns, it has a list for each context. A test
        user without a list counts as a miss, and only metrics with a cutoff are available.
    test : Tensor or DataFrame
        The held-out events. A table must have the columns of the training log.
    k : int or sequence of int, default 10
        The length of the recommendation lists. With a sequence, the metrics have names such as
        ``"ndcg@20"``.
    metrics : str or sequence of str, optional
        Any of ``hit_rate``, ``precision``, ``recall``, ``ndcg``, ``map``, ``mrr`` and ``coverage``
        (the default for implicit feedback), ``novelty``, ``diversity``, ``auc``, ``rank``, and
        ``rmse`` and ``mae`` (the default for ratings); or ``"all"``.
    context : mapping, optional
        Levels by context mode, as in ``recommend``. Each user then gets one list, which is
        evaluated on the test cells in those levels. By default, each user gets a list in every
        context in which the user has test cells. The `target` of an ``AutoRecommender`` supplies
        the omitted modes, unless `context` is ``{}``.
    exclude : str, mapping or None, default "auto"
        The seen items to exclude from the lists, as in ``recommend``. ``"auto"`` is the `exclude`
        of an ``AutoRecommender``, and otherwise ``"context"``. Test cells removed by `exclude`,
        `banned`, `items` or `where` are not misses; ``counts["excluded_rows"]`` counts them.
    banned : array-like, DataFrame or Tensor, optional
        Item IDs, or (user, item) pairs, that must not be recommended.
    items : array-like or DataFrame, optional
        The IDs of the candidate items, or (user, item) pairs with the candidates of each user.
        Defaults to all items.
    threshold : float, optional
        The minimum value of a relevant cell. By default, every rating and every positive implicit
        feedback value is relevant.
    unseen : {"keep", "skip"}, default "keep"
        ``"keep"`` gives an unseen user the cold-start list and counts an unseen item as a miss.
        ``"skip"`` omits the cells with an unseen user, item or level.
    sample : int, optional
        The number of test users to draw at random. Defaults to all of them.
    seed : int, default 0
        The random seed for `sample` and `temperature`.
    protocol : {"catalogue", "paper"}, default "catalogue"
        ``"catalogue"`` ranks all items. ``"paper"`` computes the rank measure of the HOALS paper,
        which orders only a user's held-out items and gives tied items their best position.
    train : Tensor or DataFrame, optional
        For a table of recommendations, the events that they were computed from. They determine the
        seen items, the unseen and cold users, and the catalog. Without them, no seen item is
        excluded, and a user without a list is cold.
    allow_overlap : bool, default False
        Whether to omit the warning that the test events begin before the training events end. The
        model then knows the future, so the metrics overstate what it achieves in production.
    where : mapping, optional
        Conditions on the attributes of the candidate items, as in ``recommend``.
    max_per : mapping, optional
        Limits on the items in a list that share an attribute value, as in ``recommend``. A relevant
        item that a limit keeps out of the list is a miss.
    diversity : float, default 0
        The weight of the similarity penalty, as in ``recommend``. Like `max_per`, it needs a model
        and rules out ``auc`` and ``rank``.
    only, where_not : optional
        Further filters, as in ``recommend``. Test cells that they remove are not misses.
    boost, temperature : optional
        As in ``recommend``. Like `max_per`, they need a model and rule out ``auc`` and ``rank``.

    Returns
    -------
    Evaluation
        The metric values by name, with confidence intervals and results by user and by context.

    Raises
    ------
    InputError
        If `model` is not fitted, an argument is invalid, or no test cell remains to evaluate.

    Examples
    --------
    >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10), context="action")
    >>> train, test = dh.data.split_pairs(tensor)
    >>> model = dh.MostPopular().fit(train)
    >>> list(dh.evaluate(model, test, k=[5, 10], metrics="ndcg"))
    ['ndcg@5', 'ndcg@10']
    """
    task = vars(model).get("_task", {}) if isinstance(model, Recommender) else {}
    context, exclude = apply_task_defaults(task, context, exclude)
    rules = EvaluationRules(
        exclude,
        banned,
        items,
        threshold,
        where,
        max_per,
        diversity,
        only,
        where_not,
        boost,
        temperature,
        seed,
    )
    _check_arguments(rules, unseen, sample, seed, protocol)
    is_all = isinstance(metrics, str) and metrics == "all"
    if isinstance(model, Recommender):
        if train is not None:
            raise InputError("train is for a table of recommendations. Omit it for a model.")
        fitted_model = model._model
        implicit = test.implicit if isinstance(test, Tensor) else fitted_model.schema.implicit
        selected_metrics = parse_metrics(metrics, k, implicit, protocol)
        selected_metrics = _check_metrics(fitted_model, selected_metrics, rules, is_all)
    elif is_table(model):
        if is_all:
            metrics = TOP_N_METRICS if train is None else METRICS_WITH_CUTOFF
        selected_metrics = parse_metrics(
            TOP_N_METRICS if metrics is None else metrics, k, True, protocol
        )
        external_lists.check_list_metrics(selected_metrics)
        if names := rules.get_list_rule_names():
            raise InputError(
                f"The arguments {names} select lists from a model's full ranking. Omit them for a "
                "table of recommendations, or apply them when you compute it."
            )
        if train is None:
            if get_list_length(selected_metrics):
                raise InputError(
                    "The metrics novelty and diversity need the training events. Pass them as "
                    "train=."
                )
            if only is not None:
                raise InputError(f"only={only!r} needs the training events. Pass them as train=.")
            if exclude not in ("context", None) or unseen == "skip":
                raise InputError(
                    f"exclude={exclude!r} with unseen={unseen!r} needs the training events. "
                    "Pass them as train=."
                )
            rules, allow_overlap = rules._replace(exclude=None), True
        fitted_model = external_lists.build_reference_model(train, test)
    else:
        raise InputError(
            "evaluate takes a fitted estimator or a table of recommendations, not a "
            f"{type(model).__name__}."
        )
    test_set, counts = align_test_set(fitted_model, test, context, unseen == "skip", sample, seed)
    if not allow_overlap and protocol != "paper":
        _warn_about_overlap(fitted_model.time_range, test_set.test.time_range)

    is_cold = ~fitted_model.user_flags.has_positive_feedback(test_set.users)
    if not isinstance(model, Recommender):
        lists = external_lists.read_lists(fitted_model, model, test_set, context)
        if train is None:
            is_cold = ~np.isin(np.arange(len(is_cold)), lists.entries["user"])
    accumulator, n_excluded = MetricAccumulator(test_set, selected_metrics, is_cold), 0
    coverage: dict[str, float] = {}
    if error_metrics := [metric for metric in selected_metrics if metric.kind in ERROR_METRICS]:
        accumulator.add_scores(error_metrics, score_errors(fitted_model, test_set, error_metrics))
    ranking_metrics = [metric for metric in selected_metrics if metric.kind not in ERROR_METRICS]
    if ranking_metrics and protocol == "paper":
        accumulator.add_scores(
            ranking_metrics, score_paper_protocol(fitted_model, test_set, ranking_metrics)
        )
    elif ranking_metrics:
        scores, coverage, n_excluded = (
            score_full_ranking(fitted_model, test_set, ranking_metrics, rules)
            if isinstance(model, Recommender)
            else external_lists.score_lists(fitted_model, lists, test_set, ranking_metrics, rules)
        )
        accumulator.add_scores(ranking_metrics, scores)
    by_context = context is None or protocol == "paper" or not ranking_metrics
    return accumulator.build_result(coverage, counts | {"excluded_rows": n_excluded}, by_context)


def apply_task_defaults(
    task: Mapping[str, Any], context: ContextSpec, exclude: ExcludeSpec
) -> tuple[ContextSpec, ExcludeSpec]:
    """Complete `context` and `exclude` from the ``target`` and ``exclude`` in `task`."""
    target = task.get("target")
    if isinstance(target, Mapping) and target:
        if context is None:
            context = target
        elif isinstance(context, Mapping) and context:
            context = {**target, **context}
    if isinstance(exclude, str) and exclude == "auto":
        exclude = task.get("exclude", "context")
    return context, exclude


def _check_arguments(
    rules: EvaluationRules, unseen: str, sample: int | None, seed: int, protocol: str
) -> None:
    """Raise `InputError` for an invalid argument of `evaluate`."""
    check_choice("unseen", unseen, ["keep", "skip"])
    check_integer("seed", seed)
    if sample is not None:
        check_integer("sample", sample, minimum=1)
    if rules.threshold is not None:
        check_number("threshold", rules.threshold, minimum=-math.inf)
    if rules.diversity is not None:
        check_number("diversity", rules.diversity, 0, 1)
    optional_rules = (
        rules.banned,
        rules.items,
        rules.threshold,
        rules.where,
        rules.only,
        rules.where_not,
    )
    if protocol == "paper" and (
        rules.get_list_rule_names() or any(rule is not None for rule in optional_rules)
    ):
        raise InputError(
            "protocol='paper' orders all of a user's held-out items. Omit banned, the other "
            "filters, the list rules and threshold, or use protocol='catalogue'."
        )


def _check_metrics(
    model: FittedModel, metrics: tuple[Metric, ...], rules: EvaluationRules, is_all: bool
) -> tuple[Metric, ...]:
    """Return the `metrics` that apply. Raise for any other, unless ``"all"`` requested it."""
    if get_list_length(metrics) and not is_all:
        model.check_history("Measuring novelty or diversity")
    if not (rule_names := rules.get_list_rule_names()):
        return metrics
    names = [metric.name for metric in metrics if metric.kind in FULL_RANKING_METRICS]
    if names and not is_all:
        raise InputError(
            f"The metrics {names} need a rank for every item, but the arguments {rule_names} "
            f"select only a list. Choose from {list(METRICS_WITH_CUTOFF)}."
        )
    return tuple(metric for metric in metrics if metric.name not in names)


def _warn_about_overlap(
    train_range: tuple[int, ...] | None, test_range: tuple[int, ...] | None
) -> None:
    """Warn if the first test event precedes the last training event."""
    if train_range and test_range and test_range[0] < train_range[1]:
        warn_caller(
            f"The test set overlaps the training history in time: it begins at "
            f"{np.datetime64(test_range[0], 's')}, and the history ends at "
            f"{np.datetime64(train_range[1], 's')} (UTC). The metrics can overstate the quality in "
            "production. Split with split_by_time or time_folds, or pass allow_overlap=True."
        )


class MetricAccumulator:
    """Accumulates the numerators and denominators of metrics by user and by combination.

    Each combination has two sums: one for the known users, and one for those in `is_cold`.
    """

    def __init__(
        self, test_set: AlignedTestSet, metrics: Sequence[Metric], is_cold: np.ndarray
    ) -> None:
        self.test, self.metrics, self.is_cold = test_set.test, metrics, is_cold
        self.user_sums = np.zeros((2, len(metrics), len(test_set.users)))
        self.context_sums = np.zeros((2, len(metrics), 2 * len(test_set.context_mask)))

    def add_scores(self, metrics: Sequence[Metric], parts: Iterable[MetricSums]) -> None:
        """Add `parts`, whose metric axis follows `metrics`, to the totals."""
        rows = [self.metrics.index(metric) for metric in metrics]
        for users, combinations, sums in parts:
            context_groups = 2 * combinations.astype(np.int64) + self.is_cold[users]
            for totals, groups in (self.user_sums, users), (self.context_sums, context_groups):
                if len(groups):
                    start, stop = groups.min(), groups.max() + 1
                    totals[:, rows, start:stop] += sum_by_group(groups - start, sums, stop - start)

    def build_result(
        self, coverage: dict[str, float], counts: dict[str, int], by_context: bool
    ) -> Evaluation:
        """Return the totals as an `Evaluation`. Raise if a metric has no test cell."""
        test, is_evaluated = self.test, self.user_sums[1].any(axis=0)
        if not self.user_sums[1].any(axis=1).all():
            raise EmptyTestSetError(
                f"No test cell remains to evaluate ({counts}). Each is unseen and skipped, not "
                "relevant, or excluded by the filters. To evaluate items that also occur in the "
                "training data, pass exclude=None."
            )
        modes = zip(test.schema.context if by_context else (), test.combinations.T)
        levels = {mode: test.labels[mode].take(codes.repeat(2)) for mode, codes in modes}
        cold_name = test.schema.unused_name("cold")
        cold_column = {cold_name: np.tile([False, True], len(test.combinations))}
        return Evaluation(
            self.metrics,
            test.labels[test.dims[0]][is_evaluated],
            self.user_sums[..., is_evaluated],
            list(levels),
            pd.DataFrame(levels | cold_column),
            self.context_sums,
            coverage,
            counts | {"users": int(is_evaluated.sum())},
        )
