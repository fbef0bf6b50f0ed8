"""The result of an evaluation: sums by user and by context, and the metrics they define."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from daskhoals.data.timestamps import CALENDAR
from daskhoals.errors import InputError
from daskhoals.evaluation.metrics import Metric
from daskhoals.serving.filters import factorize_ids
from daskhoals.validation import check_positive


class Evaluation(Mapping[str, float]):
    """The metrics of a model on held-out data, as a mapping from name to value.

    :func:`~daskhoals.evaluate` and :func:`~daskhoals.cross_validate` return this object. Every
    metric except coverage derives from a ratio of two sums, which are stored for each user and
    context.

    Attributes
    ----------
    counts : dict of str to int
        The number of requested test cells (``rows``); of those with a user, item or level that the
        model has not seen (``unseen_user_rows``, ``unseen_item_rows``, ``unseen_level_rows``); of
        those that the filters exclude (``excluded_rows``); and of evaluated users (``users``).
    folds : pandas.DataFrame or None
        The metrics, counts and fit time of each split, after ``cross_validate``.

    Examples
    --------
    >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10), context="action")
    >>> train, test = dh.data.split_pairs(tensor)
    >>> result = dh.evaluate(dh.MostPopular().fit(train), test, metrics=["ndcg", "recall"])
    >>> 0 < result["ndcg"] < 1
    True
    """

    def __init__(
        self,
        metrics: Sequence[Metric],
        users: pd.Index,
        user_sums: np.ndarray,
        modes: Sequence[str],
        contexts: pd.DataFrame,
        context_sums: np.ndarray,
        coverage: Mapping[str, float],
        counts: Mapping[str, int],
    ) -> None:
        """Store sums of shape (2, n_metrics, n_users or len(contexts)), numerators first.

        `contexts` has a column for each of the context `modes`, and one that marks cold users.
        """
        self._modes = list(modes)
        self._metrics, self._coverage = tuple(metrics), dict(coverage)
        self._users, self._user_sums = users, user_sums
        self._contexts, self._context_sums = contexts, context_sums
        self.counts = dict(counts)
        self.folds: pd.DataFrame | None = None
        self._names = [metric.name for metric in metrics]
        totals = self._compute_ratios(user_sums.sum(axis=2, keepdims=True))[:, 0]
        self._values = dict(zip(self._names, totals.tolist())) | self._coverage

    def __getitem__(self, name: str) -> float:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    @property
    def per_user(self) -> pd.DataFrame:
        """A DataFrame with a row per evaluated user and a column per metric except coverage."""
        return self._build_frame(self._user_sums, self._users)

    def by(self, *modes: str | pd.Series) -> pd.DataFrame:
        """Compute the metrics for each level of the given context modes, or by user segment.

        Parameters
        ----------
        *modes : str or pandas.Series
            The context modes to group by. Defaults to all of them. ``"cold"`` separates the users
            without training data (True) from the known users (False). Alternatively, pass
            Series of segments that are indexed by user ID. The users that a Series lacks form the
            segment NaN.

        Returns
        -------
        pandas.DataFrame
            One row per combination of levels, and one column per metric except coverage.

        Raises
        ------
        InputError
            If a mode is not a context mode of the test set, or the lists were evaluated with
            ``context=``. Also if a Series repeats a user, has no evaluated user, or is combined
            with a mode.

        Examples
        --------
        >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10), context="action")
        >>> train, test = dh.data.split_pairs(tensor)
        >>> result = dh.evaluate(dh.MostPopular().fit(train), test, metrics=["ndcg", "recall"])
        >>> result.by("action").columns.tolist()
        ['ndcg', 'recall']
        >>> result.by("cold").index.name
        'cold'
        """
        if any(not isinstance(mode, str) for mode in modes):
            segments = [self._align_segments(mode) for mode in modes]
            groups = segments[0].groupby(segments, dropna=False)
            sums = sum_by_group(groups.ngroup().to_numpy(), self._user_sums, groups.ngroups)
            return self._build_frame(sums, groups.size().index)
        available_modes, selected_modes = list(self._contexts.columns), list(modes) or self._modes
        if not selected_modes or not set(modes) <= set(available_modes):
            raise InputError(
                f"These metrics can be split by {available_modes}, not by "
                f"{list(modes)}. Name context modes of the test set, and evaluate without context=."
            )
        groups = self._contexts.groupby(selected_modes)
        sums = sum_by_group(groups.ngroup().to_numpy(), self._context_sums, groups.ngroups)
        frame = self._build_frame(sums, groups.size().index).dropna(how="all")
        return frame.sort_index(key=get_level_sort_keys)

    def _align_segments(self, segments: object) -> pd.Series:
        """Return the segment of each evaluated user, with a default index."""
        if not isinstance(segments, pd.Series):
            raise InputError(
                f"by takes either names of context modes or Series that are indexed by user ID, "
                f"but one argument is a {type(segments).__name__}."
            )
        vocabulary, user_codes = factorize_ids(self._users.to_series(), legacy=False)
        codes = vocabulary.get_codes(segments.index)
        aligned = segments.set_axis(codes)[codes >= 0]
        if aligned.empty or aligned.index.has_duplicates:
            raise InputError(
                f"The index of the segments, which starts with {segments.index[:3].tolist()}, must "
                f"have IDs of evaluated users, such as {self._users[:3].tolist()}, and each only "
                "once. Use set_index with the user column."
            )
        name = "segment" if segments.name is None else segments.name
        return aligned.reindex(user_codes).reset_index(drop=True).rename(name)

    def intervals(
        self, confidence: float = 0.95, relative_to: Evaluation | None = None
    ) -> pd.DataFrame:
        """Compute a confidence interval for each metric, treating users as independent.

        Parameters
        ----------
        confidence : float, default 0.95
            The confidence level, between 0 and 1.
        relative_to : Evaluation, optional
            Another result. If given, the values are differences from it, paired by user.

        Returns
        -------
        pandas.DataFrame
            One row per metric, with the columns ``value``, ``low`` and ``high``. The bounds are NaN
            for coverage, and if only one user was evaluated.

        Raises
        ------
        InputError
            If `confidence` is out of range, or `relative_to` has different metrics.

        Examples
        --------
        >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10), context="action")
        >>> train, test = dh.data.split_pairs(tensor)
        >>> result = dh.evaluate(dh.MostPopular().fit(train), test, metrics=["ndcg", "recall"])
        >>> result.intervals(0.9).columns.tolist()
        ['value', 'low', 'high']
        """
        check_confidence(confidence)
        values, influences = pd.Series(self._values), self._compute_influences()
        if relative_to is not None:
            if list(relative_to) != list(self):
                raise InputError(
                    f"relative_to has the metrics {list(relative_to)}, not {list(self)}. "
                    "Evaluate both models with the same metrics."
                )
            values -= pd.Series(relative_to._values)
            influences = influences.sub(relative_to._compute_influences(), fill_value=0)
        influences[list(self._coverage)] = np.nan  # Coverage is not a sum over users.
        n_users = influences.count().where(lambda count: count > 1)
        margin = stdtrit(n_users - 1, (1 + confidence) / 2) * np.sqrt(
            (influences**2).sum() * n_users / (n_users - 1)
        )
        frame = pd.DataFrame({"value": values, "low": values - margin, "high": values + margin})
        if relative_to is None:
            upper_bounds = [metric.upper_bound for metric in self._metrics]
            frame = frame.loc[self._names].clip(0, pd.Series(upper_bounds, self._names), axis=0)
        return frame.loc[self._names]

    def _compute_ratios(self, sums: np.ndarray) -> np.ndarray:
        """Divide numerators by denominators, and take the square root for RMSE."""
        with np.errstate(invalid="ignore"):
            ratios = sums[0] / sums[1]
        return np.sqrt(ratios, out=ratios, where=self._get_rmse_mask())

    def _get_rmse_mask(self) -> np.ndarray:
        return np.array([[metric.kind == "rmse"] for metric in self._metrics])

    def _build_frame(self, sums: np.ndarray, index: pd.Index) -> pd.DataFrame:
        frame = pd.DataFrame(self._compute_ratios(sums).T, index, self._names)
        return frame.drop(columns=list(self._coverage))

    def _compute_influences(self) -> pd.DataFrame:
        """Return each user's influence on each metric, by the delta method for a ratio."""
        numerators, denominators = self._user_sums
        with np.errstate(invalid="ignore", divide="ignore"):
            total = denominators.sum(axis=1, keepdims=True)
            ratio = numerators.sum(axis=1, keepdims=True) / total
            slope = np.where(self._get_rmse_mask() & (ratio > 0), 0.5 / np.sqrt(ratio), 1)
            influences = np.where(
                denominators > 0, slope * (numerators - ratio * denominators) / total, np.nan
            )
        return pd.DataFrame(influences.T, self._users, self._names)

    def _format_counts(self) -> str:
        return ", ".join(f"{name.replace('_', ' ')}: {n:,}" for name, n in self.counts.items())

    def __repr__(self) -> str:
        return (
            f"{self.intervals().to_string(float_format='{:.4f}'.format)}\n{self._format_counts()}"
        )

    def _repr_html_(self) -> str:
        frame = self.intervals().to_html(float_format="{:.4f}".format)
        return f"{frame}<p>95% intervals. {self._format_counts()}</p>"


def get_level_sort_keys(levels: pd.Index) -> pd.Index:
    """Return the calendar positions of `levels` such as weekdays, or else `levels` themselves."""
    for mode in CALENDAR.values():
        if set(levels) <= set(mode.levels):
            return pd.Index(pd.Index(mode.levels).get_indexer(levels))
    return levels


def check_confidence(confidence: float) -> None:
    check_positive("confidence", confidence, below=1)


def sum_by_group(groups: np.ndarray, sums: np.ndarray, n_groups: int) -> np.ndarray:
    """Sum a (2, n_metrics, n) array over the `groups` of its last axis."""
    rows = [np.bincount(groups, row, n_groups) for side in sums for row in side]
    return np.reshape(rows, (*sums.shape[:2], n_groups))


def pool_folds(folds: Sequence[Evaluation], fit_seconds: Sequence[float]) -> Evaluation:
    """Merge the results of `folds`. A user who occurs in several remains one sampling unit."""
    first = folds[0]
    codes, users = first._users.append([fold._users for fold in folds[1:]]).factorize()
    pooled = Evaluation(
        first._metrics,
        users.rename(first._users.name),
        sum_by_group(codes, np.dstack([fold._user_sums for fold in folds]), len(users)),
        first._modes,
        pd.concat([fold._contexts for fold in folds], ignore_index=True),
        np.dstack([fold._context_sums for fold in folds]),
        {name: float(np.mean([fold[name] for fold in folds])) for name in first._coverage},
        {name: sum(fold.counts[name] for fold in folds) for name in first.counts}
        | {"users": len(users)},
    )
    frame = pd.DataFrame([{**fold, **fold.counts} for fold in folds]).rename_axis("fold")
    pooled.folds = frame.assign(fit_seconds=fit_seconds)
    return pooled
