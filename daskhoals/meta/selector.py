"""The selector, which ranks the algorithms to try on a new tensor."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import t as student
from sklearn.base import clone

from daskhoals.data import Tensor
from daskhoals.errors import InputError
from daskhoals.meta.candidates import CONTEXT_ONLY_CANDIDATES, METRICS, resolve_task
from daskhoals.meta.features import NAMES
from daskhoals.meta.metadataset import SCORE_PREFIX, compute_sampled_metafeatures, shipped_results
from daskhoals.meta.rankers import AverageRanker, LabelRanker, to_ranks
from daskhoals.meta.validation import RANKERS, assign_group_folds, cross_validate_rankers
from daskhoals.validation import check_choice

SIGNIFICANCE_LEVEL = 0.05  # The conventional level, for all rankers together.
MAX_FOLDS = 20  # Bounds the validation time. Up to this count, each family is one fold.
# What ``ranker="auto"`` selects on the shipped results, so that no fit repeats the validation.
SHIPPED_RANKERS = {"ranking": "average", "rating": "average"}


class _TrainingData(NamedTuple):
    """The training data of a label ranker, with one row per tensor."""

    features: np.ndarray
    scores: pd.DataFrame  # Higher is better.
    families: np.ndarray


class Selector:
    """Rank algorithms for a tensor, based on their results on other tensors.

    Parameters
    ----------
    results : pandas.DataFrame, optional
        Rows returned by :func:`measure`. Defaults to :func:`shipped_results`.
    ranker : str or label ranker, default "auto"
        A label ranker, or one of ``"average"``, ``"kNN"``, ``"naive Bayes"`` and ``"tree"``.
        ``"auto"`` uses the average ranking, unless another of these is significantly better on
        held-out families.

    Raises
    ------
    InputError
        If `results` lacks a required column, or `ranker` is invalid.

    Examples
    --------
    >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10), context="action")
    >>> len(dh.meta.Selector(ranker="average").rank(tensor))
    15
    """

    def __init__(
        self, results: pd.DataFrame | None = None, ranker: str | LabelRanker = "auto"
    ) -> None:
        if not isinstance(ranker, LabelRanker):
            check_choice("ranker", ranker, ["auto", *RANKERS])
        self._auto_choices = SHIPPED_RANKERS if results is None else {}
        results = shipped_results() if results is None else results
        required_columns = {"name", "family", "task", *NAMES}
        if not (isinstance(results, pd.DataFrame) and required_columns <= set(results.columns)):
            raise InputError(
                "results needs the columns name, family and task, and the metafeatures. "
                "Pass a DataFrame of rows from dh.meta.measure."
            )
        self._results, self._ranker = results.copy(), ranker
        self._fitted: dict[str, LabelRanker] = {}

    def rank(self, tensor: Tensor, task: str | None = None) -> list[str]:
        """Rank the algorithms for a tensor.

        Parameters
        ----------
        tensor : Tensor
            The data to choose an algorithm for.
        task : {"ranking", "rating"}, optional
            Defaults to ``"rating"`` for a tensor of ratings, and to ``"ranking"`` otherwise.

        Returns
        -------
        list of str
            The algorithms' names, best predicted first. If `tensor` has no context mode, those that
            need one are omitted.

        Raises
        ------
        InputError
            If `task` is invalid, or its results are incomplete or have fewer than two algorithms.

        Examples
        --------
        >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10), context="action")
        >>> names = dh.meta.Selector(ranker="average").rank(tensor)
        >>> sorted(names) == sorted(dh.meta.candidates("ranking"))
        True
        """
        task = resolve_task(tensor, task)
        ranker, names = self.ranker(task), self._get_training_data(task).scores.columns
        ignores_features = isinstance(ranker, AverageRanker)
        features = (
            np.zeros(len(NAMES))
            if ignores_features
            else _apply_arcsinh(compute_sampled_metafeatures(tensor))
        )
        # The average ranking breaks ties.
        order = np.lexsort([ranker.ranks_.mean(axis=0), ranker.predict([features])[0]])
        return [
            name
            for name in names[order]
            if len(tensor.dims) > 2 or name not in CONTEXT_ONLY_CANDIDATES
        ]

    def ranker(self, task: str) -> LabelRanker:
        """Return the fitted label ranker that :meth:`rank` uses.

        Parameters
        ----------
        task : {"ranking", "rating"}
            The task whose results are used.

        Returns
        -------
        LabelRanker
            The ranker, which is fitted on the first call.

        Raises
        ------
        InputError
            If `task` is invalid, or its results are incomplete or have fewer than two algorithms.

        Examples
        --------
        >>> dh.meta.Selector(ranker="kNN").ranker("ranking")
        KNeighborsRanker()
        """
        features, scores, families = self._get_training_data(task)
        if task not in self._fitted:
            chosen = self._ranker
            if chosen == "auto":
                chosen = self._auto_choices.get(task) or (
                    _select_ranker(self.validate(task)) if len(set(families)) > 2 else "average"
                )
            ranker = RANKERS[chosen] if isinstance(chosen, str) else chosen
            self._fitted[task] = clone(ranker).fit(features, to_ranks(scores))
        return self._fitted[task]

    def validate(self, task: str) -> pd.DataFrame:
        """Cross-validate the built-in label rankers, holding out whole families.

        Parameters
        ----------
        task : {"ranking", "rating"}
            The task whose results are used.

        Returns
        -------
        pandas.DataFrame
            The mean Kendall's tau, with a row per fold and a column per ranker.

        Raises
        ------
        InputError
            If `task` is invalid, or its results are incomplete or have fewer than two families.

        Examples
        --------
        >>> results = dh.meta.shipped_results().query("task == 'ranking'")
        >>> selector = dh.meta.Selector(results.drop_duplicates("family").head(3))
        >>> selector.validate("ranking").columns.tolist()
        ['average', 'kNN', 'naive Bayes', 'tree']
        """
        features, scores, families = self._get_training_data(task)
        return cross_validate_rankers(features, scores, assign_group_folds(families, MAX_FOLDS)).tau

    def _get_training_data(self, task: str) -> _TrainingData:
        """Return the validated results of `task` as training data."""
        check_choice("task", task, list(METRICS))
        rows = self._results[self._results["task"] == task].set_index("name")
        scores = rows.filter(regex=f"^{SCORE_PREFIX}").dropna(axis=1, how="all")
        if scores.shape[1] < 2:
            raise InputError(
                f"The results compare no two algorithms on the task {task!r}. "
                f"Add rows from dh.meta.measure(..., task={task!r})."
            )
        for row, column in np.argwhere(scores.isna())[:1]:
            raise InputError(
                f"The results for {scores.index[row]!r} lack {scores.columns[column]!r}. "
                "Measure the same algorithms on every tensor, or drop that column."
            )
        scores.columns = scores.columns.str.removeprefix(SCORE_PREFIX)
        sign = -1 if task == "rating" else 1
        families = rows["family"].to_numpy(str)
        return _TrainingData(_apply_arcsinh(rows[list(NAMES)]), sign * scores, families)


def _apply_arcsinh(features: pd.DataFrame | pd.Series) -> np.ndarray:
    """Compress `features`, so that one large tensor's counts do not set every scale."""
    return np.arcsinh(features.to_numpy(float))


def _select_ranker(tau: pd.DataFrame) -> str:
    """Return the best ranker that is significantly better than the average, or ``"average"``.

    The test is a one-sided paired t-test with Bonferroni's correction.
    """
    gains = tau.drop(columns="average").sub(tau["average"], axis=0)
    margin = student.isf(SIGNIFICANCE_LEVEL / gains.shape[1], len(gains) - 1) * gains.sem()
    significant_gains = gains.mean()[gains.mean() > margin]
    return str(significant_gains.idxmax()) if len(significant_gains) else "average"
