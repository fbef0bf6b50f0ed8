"""Cross-validation of one estimator, and comparison of several on the same splits."""

import logging
import reprlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import pandas as pd
from sklearn.base import clone

from daskhoals.data import Tensor, k_folds, time_folds, user_folds
from daskhoals.data.schema import as_list
from daskhoals.data.splits import ShortLogError, Split
from daskhoals.errors import InputError
from daskhoals.estimators.base import Recommender
from daskhoals.estimators.most_popular import MostPopular
from daskhoals.evaluation.baselines import select_baselines
from daskhoals.evaluation.entry_point import EmptyTestSetError, apply_task_defaults, evaluate
from daskhoals.evaluation.metrics import ERROR_METRICS, TOP_N_METRICS, parse_metrics
from daskhoals.evaluation.result import Evaluation, check_confidence, pool_folds
from daskhoals.model.inputs import is_table
from daskhoals.model.type_aliases import Table
from daskhoals.validation import check_integer

logger = logging.getLogger(__name__)

# The users evaluated to validate the options. Only errors matter, so a small sample suffices.
OPTION_CHECK_USER_COUNT = 5

type SplitData = Tensor | Split | Iterable[Split]
type System = Recommender | Callable[[Tensor], Table]


class Period(NamedTuple):
    """The results of all systems on one split, by name."""

    label: int | pd.Timestamp
    results: dict[str, Evaluation]
    fit_seconds: dict[str, float]


def cross_validate(
    estimator: Recommender, data: SplitData, cv: int = 5, **options: Any
) -> Evaluation:
    """Fit and evaluate a copy of an estimator on each split, and pool the results.

    Parameters
    ----------
    estimator : Recommender
        The estimator to copy. It is not modified.
    data : Tensor, tuple of Tensor, or iterable of tuples
        A tensor to divide into `cv` folds, a ``(train, test)`` pair, or several such pairs. A
        tensor with times is divided by :func:`~daskhoals.data.time_folds`, and any other by
        :func:`~daskhoals.data.k_folds`. With ``protocol="paper"``, the folds are those of the HOALS
        paper.
    cv : int, default 5
        The number of folds, if `data` is a tensor.
    **options
        Keyword arguments of :func:`~daskhoals.evaluate`. Its `seed` also determines random folds.

    Returns
    -------
    Evaluation
        The metrics over all splits. Its ``folds`` attribute has a row for each split.

    Raises
    ------
    InputError
        If an argument is invalid, or a split has no test cell to evaluate.

    Examples
    --------
    >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10), context="action")
    >>> result = dh.cross_validate(dh.MostPopular(), tensor, cv=2, metrics="ndcg")
    >>> list(result), len(result.folds)
    (['ndcg'], 2)
    """
    systems = {"": _check_system(estimator)}
    return _pool_periods(_evaluate_splits(systems, _iterate_splits(data, cv, options), options), "")


def compare(
    estimators: Mapping[str, System] | Iterable[System],
    data: SplitData,
    cv: int = 5,
    *,
    baselines: str | Iterable[str] | None = "auto",
    relative_to: str | None = None,
    confidence: float = 0.95,
    by_period: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """Cross-validate several estimators and the simple baselines on the same splits.

    Parameters
    ----------
    estimators : mapping by name, or iterable, of Recommender or callable
        The estimators, named by their keys or by their ``repr``. A callable stands for another
        system: it receives each training ``Tensor``, and returns a table of lists as
        :func:`~daskhoals.evaluate` takes it.
    data : Tensor, tuple of Tensor, or iterable of tuples
        A tensor to divide into `cv` folds, a ``(train, test)`` pair, or several such pairs. A
        tensor with times is divided by :func:`~daskhoals.data.time_folds`, and any other by
        :func:`~daskhoals.data.k_folds`. With ``protocol="paper"``, the folds are those of the HOALS
        paper.
    cv : int, default 5
        The number of folds, if `data` is a tensor.
    baselines : "auto", str, list of str or None, default "auto"
        The rows to add: any of ``"popularity"``, ``"recent popularity"``, ``"item kNN"`` and
        ``"user history"``. ``"auto"`` adds those that `estimators` lacks. It adds recent popularity
        only if the tensor has times, and only popularity for rating errors and for
        ``protocol="paper"``. The half-life of recent popularity is the duration of the latest 2% of
        the first split's training events.
    relative_to : str, optional
        The name of a row. If given, the metrics are differences from that row, and their confidence
        intervals are paired by user.
    confidence : float, default 0.95
        The confidence level of the intervals.
    by_period : bool, default False
        Whether to report each split separately. The index then has the second level ``period``:
        the UTC time of the first test event, or the split's number if it is not a split by time.
    **options
        Keyword arguments of :func:`~daskhoals.evaluate`. Its `seed` also determines random folds.
        The `target` and `exclude` of an ``AutoRecommender`` are the defaults of every row.

    Returns
    -------
    pandas.DataFrame
        One row per estimator. A metric ``m`` has the columns ``m``, ``m_low`` and ``m_high``,
        except that coverage has no interval. ``fit_seconds`` is the mean duration of a fit.

    Raises
    ------
    InputError
        If an argument is invalid, or a split has no test cell to evaluate.

    Examples
    --------
    >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10), context="action")
    >>> table = dh.compare({"svd": dh.HOSVD(2)}, tensor, cv=2, metrics="ndcg")
    >>> table.index.tolist()
    ['svd', 'popularity', 'item kNN', 'user history']
    >>> table.columns.tolist()
    ['ndcg', 'ndcg_low', 'ndcg_high', 'fit_seconds']
    """
    estimators_by_name = _name_systems(estimators)
    splits = _iterate_splits(data, cv, options)
    train, test = next(splits)
    if options.get("metrics") is None and any(map(callable, estimators_by_name.values())):
        options["metrics"] = TOP_N_METRICS  # Lists have no rating error.
    protocol = options.get("protocol", "catalogue")
    metrics = parse_metrics(options.get("metrics"), options.get("k", 10), test.implicit, protocol)
    ranks_catalog = protocol != "paper" and all(m.kind not in ERROR_METRICS for m in metrics)
    estimators_by_name |= select_baselines(baselines, estimators_by_name, train, ranks_catalog)
    if relative_to is not None and relative_to not in list(estimators_by_name):
        raise InputError(f"relative_to is {relative_to!r}. Pass one of {list(estimators_by_name)}.")
    check_confidence(confidence)

    options = _share_task_defaults(estimators_by_name.values(), options)
    periods = _evaluate_splits(estimators_by_name, chain([(train, test)], splits), options)
    groups = [[period] for period in periods] if by_period else [periods]
    rows = {}
    for group in groups:
        results = {name: _pool_periods(group, name) for name in estimators_by_name}
        reference = None if relative_to is None else results[relative_to]
        for name, result in results.items():
            key = (name, group[0].label) if by_period else name
            rows[key] = _build_row(result, confidence, reference)
    table = pd.DataFrame.from_dict(rows, orient="index")
    return table.rename_axis(["estimator", "period"] if by_period else "estimator")


def _build_row(
    result: Evaluation, confidence: float, reference: Evaluation | None
) -> dict[str, float]:
    assert result.folds is not None
    return {
        metric if column == "value" else f"{metric}_{column}": value
        for (metric, column), value in result.intervals(confidence, reference).stack().items()
        if column == "value" or not metric.startswith("coverage")
    } | {"fit_seconds": result.folds["fit_seconds"].mean()}


def _name_systems(systems: Mapping[str, System] | Iterable[System]) -> dict[str, System]:
    """Return `systems` by name. The default name is the ``repr``, numbered if it repeats."""
    if isinstance(systems, Mapping):
        return {name: _check_system(system) for name, system in systems.items()}
    systems_by_name, name_counts = {}, Counter[str]()
    for system in map(_check_system, [systems] if is_table(systems) else as_list(systems)):
        name = getattr(system, "__name__", None) or " ".join(repr(system).split())
        name_counts[name] += 1
        systems_by_name[name if name_counts[name] == 1 else f"{name} #{name_counts[name]}"] = system
    return systems_by_name


def _check_system(system: Any) -> System:
    if is_table(system):
        raise InputError(
            f"A {type(system).__name__} of lists cannot be refitted on each split. Pass a function "
            "that computes the lists from a training Tensor, or use dh.evaluate(lists, test)."
        )
    if not isinstance(system, Recommender) and (isinstance(system, type) or not callable(system)):
        raise InputError(
            f"{reprlib.repr(system)} is not an estimator. Pass one such as dh.HOALS(), or a "
            "function from a training Tensor to a table of lists."
        )
    return system


def _share_task_defaults(systems: Iterable[System], options: Mapping[str, Any]) -> dict[str, Any]:
    """Apply the ``target`` and ``exclude`` of the estimators to every row of a comparison."""
    requested = options.get("context"), options.get("exclude", "auto")
    tasks = [system.get_params(deep=False) for system in systems if isinstance(system, Recommender)]
    resolved = [apply_task_defaults(task, *requested) for task in tasks if "target" in task]
    if not resolved:
        return dict(options)
    if any(pair != resolved[0] for pair in resolved):
        raise InputError(
            f"The estimators have different values of (target, exclude): {resolved}. Pass "
            "context= and exclude=, so that all rows measure the same task."
        )
    return {**options, "context": resolved[0][0], "exclude": resolved[0][1]}


def _make_splits(data: SplitData, cv: int, options: Mapping[str, Any]) -> Iterable[Any]:
    """Return the folds of a tensor, or the splits in `data`, which the caller validates."""
    if isinstance(data, Tensor):
        check_integer("cv", cv, minimum=2, alternative="your own splits as the data")
        if options.get("protocol") == "paper":
            return user_folds(data, int(cv), seed=options.get("seed", 0))
        if data.time_range:
            try:
                return time_folds(data, int(cv))
            except ShortLogError:
                logger.info("The events have too few distinct times for %d folds by time.", cv)
        return k_folds(data, int(cv), seed=options.get("seed", 0))
    return [data] if _is_split(data) or not isinstance(data, Iterable) else data


def _iterate_splits(data: SplitData, cv: int, options: Mapping[str, Any]) -> Iterator[Split]:
    """Yield the splits of `data`. Raise `InputError` if one is invalid or there is none."""
    split = None
    for split in _make_splits(data, cv, options):
        if not _is_split(split):
            raise InputError(
                f"data is a {type(data).__name__}. Pass a Tensor (see from_dataframe), "
                "a (train, test) pair of tensors, or several such pairs."
            )
        yield split
    if split is None:
        raise InputError("data contains no splits. An iterator of splits can be used only once.")


def _is_split(data: object) -> bool:
    return isinstance(data, tuple | list) and [type(side) for side in data] == [Tensor, Tensor]


def _evaluate_splits(
    systems: Mapping[str, System], splits: Iterable[Split], options: Mapping[str, Any]
) -> list[Period]:
    """Fit and evaluate all `systems` in a single pass over the splits."""
    periods: list[Period] = []
    for train, test in splits:
        if not periods:
            _check_options(train, test, options)
        label, past, future = len(periods), train.time_range, test.time_range
        if past and future and past[1] <= future[0]:
            label = pd.Timestamp(future[0], unit="s", tz="UTC")
        periods.append(period := Period(label, {}, {}))
        for name, system in systems.items():
            start, is_estimator = time.perf_counter(), isinstance(system, Recommender)
            output = clone(system).fit(train) if isinstance(system, Recommender) else system(train)
            period.fit_seconds[name] = time.perf_counter() - start
            if not is_estimator and not is_table(output):
                raise InputError(
                    f"The function {name!r} returned a {type(output).__name__}. Return a DataFrame "
                    "with the user and item columns, and a column 'rank' or 'score'."
                )
            list_options: dict[str, Any] = {} if is_estimator else {"train": train}
            period.results[name] = evaluate(output, test, **options, **list_options)
    return periods


def _pool_periods(periods: list[Period], name: str) -> Evaluation:
    results = [period.results[name] for period in periods]
    return pool_folds(results, [period.fit_seconds[name] for period in periods])


def _check_options(train: Tensor, test: Tensor, options: Mapping[str, Any]) -> None:
    """Evaluate a popularity model, so that invalid `options` raise before a long fit."""
    with suppress(EmptyTestSetError):  # A small sample can be empty although the test set is not.
        sample = options.get("sample") or OPTION_CHECK_USER_COUNT
        evaluate(
            MostPopular().fit(train), test, **{**options, "sample": sample, "allow_overlap": True}
        )
