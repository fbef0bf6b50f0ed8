"""Cross-validation of one estimator, and comparison of several on the same splits."""

import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import pandas as pd
from sklearn.base import clone

from daskhoals.data import Tensor, k_folds, time_folds, user_folds
from daskhoals.data.schema import as_list
from daskhoals.data.splits import ShortLogError, Split
from daskhoals.errors import InputError
from daskhoals.estimators.base import Recommender
from daskhoals.estimators.most_popular import MostPopular
from daskhoals.evaluation.baselines import select_baselines
from daskhoals.evaluation.entry_point import EmptyTestSetError, evaluate
from daskhoals.evaluation.metrics import ERROR_METRICS, parse_metrics
from daskhoals.evaluation.result import Evaluation, check_confidence, pool_folds
from daskhoals.validation import check_integer

logger = logging.getLogger(__name__)

# The users evaluated to validate the options. Only errors matter, so a small sample suffices.
OPTION_CHECK_USER_COUNT = 5

type SplitData = Tensor | Split | Iterable[Split]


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
    return _cross_validate_all({"": estimator}, _iterate_splits(data, cv, options), options)[""]


def compare(
    estimators: Mapping[str, Recommender] | Iterable[Recommender],
    data: SplitData,
    cv: int = 5,
    *,
    baselines: str | Iterable[str] | None = "auto",
    relative_to: str | None = None,
    confidence: float = 0.95,
    **options: Any,
) -> pd.DataFrame:
    """Cross-validate several estimators and the simple baselines on the same splits.

    Parameters
    ----------
    estimators : mapping of str to Recommender, or iterable of Recommender
        The estimators, named by their keys or by their ``repr``.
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
    **options
        Keyword arguments of :func:`~daskhoals.evaluate`. Its `seed` also determines random folds.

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
    estimators_by_name = _name_estimators(estimators)
    splits = _iterate_splits(data, cv, options)
    train, test = next(splits)
    protocol = options.get("protocol", "catalogue")
    metrics = parse_metrics(options.get("metrics"), options.get("k", 10), test.implicit, protocol)
    ranks_catalog = protocol != "paper" and all(m.kind not in ERROR_METRICS for m in metrics)
    estimators_by_name |= select_baselines(baselines, estimators_by_name, train, ranks_catalog)
    if relative_to is not None and relative_to not in list(estimators_by_name):
        raise InputError(f"relative_to is {relative_to!r}. Pass one of {list(estimators_by_name)}.")
    check_confidence(confidence)

    results = _cross_validate_all(estimators_by_name, chain([(train, test)], splits), options)
    reference = None if relative_to is None else results[relative_to]
    rows = {}
    for name, result in results.items():
        assert result.folds is not None
        intervals = result.intervals(confidence, reference).stack()
        rows[name] = {
            metric if column == "value" else f"{metric}_{column}": value
            for (metric, column), value in intervals.items()
            if column == "value" or not metric.startswith("coverage")
        } | {"fit_seconds": result.folds["fit_seconds"].mean()}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("estimator")


def _name_estimators(
    estimators: Mapping[str, Recommender] | Iterable[Recommender],
) -> dict[str, Recommender]:
    """Return `estimators` by name. The default name is the ``repr``, numbered if it repeats."""
    if isinstance(estimators, Mapping):
        return dict(estimators)
    estimators_by_name, name_counts = {}, Counter[str]()
    for estimator in as_list(estimators):
        name = " ".join(repr(estimator).split())
        name_counts[name] += 1
        estimators_by_name[name if name_counts[name] == 1 else f"{name} #{name_counts[name]}"] = (
            estimator
        )
    return estimators_by_name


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


def _cross_validate_all(
    estimators: Mapping[str, Recommender], splits: Iterable[Split], options: Mapping[str, Any]
) -> dict[str, Evaluation]:
    """Fit and evaluate all `estimators` in a single pass over the splits."""
    for estimator in estimators.values():
        if not isinstance(estimator, Recommender):
            raise InputError(f"{estimator!r} is not an estimator. Pass one such as dh.HOALS().")
    folds: dict[str, list[Evaluation]] = {name: [] for name in estimators}
    fit_seconds: dict[str, list[float]] = {name: [] for name in estimators}
    for train, test in splits:
        if not any(folds.values()):
            _check_options(train, test, options)
        for name, estimator in estimators.items():
            start = time.perf_counter()
            model = clone(estimator).fit(train)
            fit_seconds[name].append(time.perf_counter() - start)
            folds[name].append(evaluate(model, test, **options))
    return {name: pool_folds(folds[name], fit_seconds[name]) for name in estimators}


def _check_options(train: Tensor, test: Tensor, options: Mapping[str, Any]) -> None:
    """Evaluate a popularity model, so that invalid `options` raise before a long fit."""
    with suppress(EmptyTestSetError):  # A small sample can be empty although the test set is not.
        sample = options.get("sample") or OPTION_CHECK_USER_COUNT
        evaluate(
            MostPopular().fit(train), test, **{**options, "sample": sample, "allow_overlap": True}
        )
