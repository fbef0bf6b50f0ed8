"""Label rankers: scikit-learn estimators whose target is a ranking, 1 for the best label."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist
from scipy.stats import norm, rankdata
from sklearn.base import BaseEstimator
from sklearn.preprocessing import StandardScaler
from sklearn.utils.validation import check_is_fitted, validate_data

from daskhoals.errors import InputError
from daskhoals.validation import check_integer, check_number

TOLERANCE = 1e-12  # Smaller relative differences are float64 rounding errors.
MIN_VARIANCE = 1e-6  # Keeps a Gaussian's density finite where a standardized feature is constant.


def to_ranks(scores: ArrayLike) -> np.ndarray:
    """Rank each row's scores, highest first. Scores equal to six decimals are tied."""
    return rankdata(-np.round(np.asarray(scores, float), 6), axis=-1)


def kendall_tau(first: ArrayLike, second: ArrayLike) -> np.ndarray:
    """Compute Kendall's tau-b between rankings, along the last axis.

    Parameters
    ----------
    first, second : array-like of shape (..., n_labels)
        The ranks of the labels. Ties are allowed, and the leading axes are broadcast.

    Returns
    -------
    numpy.ndarray
        The correlations, in [-1, 1]. The value is 0 where all labels of either ranking are tied.

    Examples
    --------
    >>> dh.meta.kendall_tau([[1, 2, 3], [3, 2, 1]], [1, 2, 3]).round(2).tolist()
    [1.0, -1.0]
    """
    return (_encode_preferences(first) * _encode_preferences(second)).sum(axis=-1)


def _encode_preferences(ranks: ArrayLike) -> np.ndarray:
    """Encode `ranks` as unit vectors, with one sign per label pair, whose dot product is tau-b."""
    ranks = np.asarray(ranks, float)
    first, second = np.triu_indices(ranks.shape[-1], 1)
    return _normalize_rows(np.sign(ranks[..., first] - ranks[..., second]))


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.where(norms > 0, norms, 1)


def _aggregate_rankings(ranks: np.ndarray) -> np.ndarray:
    """Aggregate the rankings along the second-to-last axis by Borda count."""
    return rankdata(ranks.sum(axis=-2), axis=-1)


class LabelRanker(BaseEstimator):
    """Base class of the label rankers.

    Constant features are dropped, and the others are standardized.
    """

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit the ranker to features and rankings.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Finite feature values.
        y : array-like of shape (n_samples, n_labels)
            The rank of each label, 1 for the best. Ties are allowed.

        Returns
        -------
        self
            The fitted ranker.

        Raises
        ------
        InputError
            If a value is not finite, `y` has fewer than two labels, or a parameter is invalid.

        Examples
        --------
        >>> ranker = dh.meta.KNeighborsRanker(k=1).fit([[0], [1]], [[1, 2], [2, 1]])
        >>> ranker.n_features_in_
        1
        """
        try:
            features, ranks = validate_data(self, X, y, multi_output=True, dtype=np.float64)
        except ValueError as error:
            raise InputError(f"X and y must be finite, with a row per sample: {error}") from None
        if ranks.ndim != 2 or ranks.shape[1] < 2:
            raise InputError("y needs a row of ranks for each sample, over at least two labels.")
        magnitudes = np.maximum(1, np.abs(features.mean(axis=0)))
        self.columns_ = np.flatnonzero(features.std(axis=0) > TOLERANCE * magnitudes)
        self.scaler_ = StandardScaler().fit(features)
        self.features_, self.ranks_ = self._standardize_features(features), rankdata(ranks, axis=1)
        self._fit_model()
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict a ranking of the labels for each sample.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Finite feature values.

        Returns
        -------
        numpy.ndarray of shape (n_samples, n_labels)
            The ranks, 1 for the best label. Tied labels get their mean rank.

        Raises
        ------
        InputError
            If `X` is not finite, or does not have the fitted features.
        sklearn.exceptions.NotFittedError
            If the ranker is not fitted.

        Examples
        --------
        >>> ranker = dh.meta.KNeighborsRanker(k=1).fit([[0], [1]], [[1, 2], [2, 1]])
        >>> ranker.predict([[0.9]]).tolist()
        [[2.0, 1.0]]
        """
        check_is_fitted(self)
        try:
            features = validate_data(self, X, reset=False, dtype=np.float64)
        except ValueError as error:
            raise InputError(f"X must have finite values of the fitted features: {error}") from None
        return self._predict_ranks(self._standardize_features(features))

    def score(self, X: ArrayLike, y: ArrayLike) -> float:
        """Compute the mean Kendall's tau-b between the predicted and the true rankings.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Finite feature values.
        y : array-like of shape (n_samples, n_labels)
            The rank of each label, 1 for the best. Ties are allowed.

        Returns
        -------
        float
            The mean correlation, in [-1, 1].

        Raises
        ------
        InputError
            If `X` is not finite, or does not have the fitted features.
        sklearn.exceptions.NotFittedError
            If the ranker is not fitted.

        Examples
        --------
        >>> ranker = dh.meta.KNeighborsRanker(k=1).fit([[0], [1]], [[1, 2], [2, 1]])
        >>> ranker.score([[0.9]], [[2, 1]])
        1.0
        """
        return float(kendall_tau(self.predict(X), y).mean())

    def _standardize_features(self, features: np.ndarray) -> np.ndarray:
        return self.scaler_.transform(features)[:, self.columns_]

    def _fit_model(self) -> None:
        """Fit the subclass's model from ``features_`` and ``ranks_``."""

    def _predict_ranks(self, features: np.ndarray) -> np.ndarray:
        """Predict the rankings for standardized `features`."""
        raise NotImplementedError


class AverageRanker(LabelRanker):
    """Baseline label ranker that predicts the average training ranking for every sample.

    Examples
    --------
    >>> X, y = [[0], [1], [8], [9]], [[1, 2], [1, 2], [2, 1], [2, 1]]
    >>> dh.meta.AverageRanker().fit(X, y).predict([[7]]).tolist()
    [[1.5, 1.5]]
    """

    def _predict_ranks(self, features: np.ndarray) -> np.ndarray:
        return np.tile(_aggregate_rankings(self.ranks_), (len(features), 1))


class KNeighborsRanker(LabelRanker):
    """Label ranker that averages the rankings of the nearest training samples.

    Parameters
    ----------
    k : int, default 3
        The number of neighbors. Among equally distant samples, the earlier ones are used.

    Examples
    --------
    >>> X, y = [[0], [1], [8], [9]], [[1, 2], [1, 2], [2, 1], [2, 1]]
    >>> dh.meta.KNeighborsRanker(k=2).fit(X, y).predict([[7]]).tolist()
    [[2.0, 1.0]]
    """

    def __init__(self, k: int = 3) -> None:
        self.k = k

    def _fit_model(self) -> None:
        check_integer("k", self.k, minimum=1)

    def _predict_ranks(self, features: np.ndarray) -> np.ndarray:
        distances = cdist(features, self.features_, "sqeuclidean")
        return _aggregate_rankings(
            self.ranks_[np.argsort(distances, axis=1, kind="stable")[:, : self.k]]
        )


class NaiveBayesRanker(LabelRanker):
    """Label ranker that predicts the most probable training ranking under Gaussian features.

    The prior and the Gaussians of a ranking weight each training sample by ``(1 + rho) / 2``, where
    ``rho`` is Spearman's correlation between that ranking and the sample's.

    Examples
    --------
    >>> X, y = [[0], [1], [8], [9]], [[1, 2], [1, 2], [2, 1], [2, 1]]
    >>> dh.meta.NaiveBayesRanker().fit(X, y).predict([[7]]).tolist()
    [[2.0, 1.0]]
    """

    def _fit_model(self) -> None:
        distinct_rows = np.sort(np.unique(self.ranks_, axis=0, return_index=True)[1])
        centered = _normalize_rows(self.ranks_ - self.ranks_.mean(axis=1, keepdims=True))
        weights = np.maximum(1 + centered[distinct_rows] @ centered.T, 0) / 2
        normalized_weights = weights / weights.sum(axis=1, keepdims=True)
        self.rankings_, self.log_priors_ = self.ranks_[distinct_rows], np.log(weights.mean(axis=1))
        self.means_ = normalized_weights @ self.features_
        self.sds_ = np.sqrt(
            np.maximum(normalized_weights @ self.features_**2 - self.means_**2, MIN_VARIANCE)
        )

    def _predict_ranks(self, features: np.ndarray) -> np.ndarray:
        densities = [norm.logpdf(row, self.means_, self.sds_).sum(axis=1) for row in features]
        return self.rankings_[np.argmax(self.log_priors_ + densities, axis=1)]


class _Node(NamedTuple):
    """A leaf with a `ranking`, or a split whose children are the nodes `left` and ``left + 1``."""

    ranking: np.ndarray | None = None
    column: int = -1
    threshold: float = 0.0
    left: int = -1


class RankingTree(LabelRanker):
    """Decision tree whose splits increase the mean Kendall's tau within each child.

    Parameters
    ----------
    gamma : float, default 0.98
        The pruning factor. A node is split if ``gamma * (1 + q) > 1 + tau``, where ``q`` is the
        mean tau within the children and ``tau`` is the node's. Lower values give smaller trees.

    Attributes
    ----------
    split_counts_ : numpy.ndarray of shape (n_features,)
        The number of splits that use each feature. Of equally good features, the first is used.
    split_shares_ : numpy.ndarray of shape (n_features,)
        The same counts, with each split divided evenly among the equally good features.

    Examples
    --------
    >>> X, y = [[0], [1], [8], [9]], [[1, 2], [1, 2], [2, 1], [2, 1]]
    >>> dh.meta.RankingTree().fit(X, y).predict([[7]]).tolist()
    [[2.0, 1.0]]
    """

    def __init__(self, gamma: float = 0.98) -> None:
        self.gamma = gamma

    def _fit_model(self) -> None:
        check_number("gamma", self.gamma)
        preferences = _encode_preferences(self.ranks_)
        self.nodes_: list[_Node] = []
        self.split_counts_ = np.zeros(self.n_features_in_, np.int64)
        self.split_shares_ = np.zeros(self.n_features_in_)
        node_rows = [np.arange(len(preferences))]
        for rows in node_rows:  # Grows as nodes split.
            split = _find_best_split(self.features_[rows], preferences[rows], self.gamma)
            if split is None:
                self.nodes_.append(_Node(_aggregate_rankings(self.ranks_[rows])))
                continue
            best_columns, threshold = split
            column = int(best_columns[0])
            self.nodes_.append(_Node(None, column, threshold, len(node_rows)))
            self.split_counts_[self.columns_[column]] += 1
            self.split_shares_[self.columns_[best_columns]] += 1 / len(best_columns)
            goes_left = self.features_[rows, column] < threshold
            node_rows += [rows[goes_left], rows[~goes_left]]

    def _predict_ranks(self, features: np.ndarray) -> np.ndarray:
        rankings = []
        for row in features:
            node = self.nodes_[0]
            while node.ranking is None:
                node = self.nodes_[node.left + int(row[node.column] >= node.threshold)]
            rankings.append(node.ranking)
        return np.array(rankings)


def _find_best_split(
    features: np.ndarray, preferences: np.ndarray, gamma: float
) -> tuple[np.ndarray, float] | None:
    """Return the best columns to split on and the first one's threshold, or None for a leaf.

    Tau is a dot product, so its sum over all pairs is the squared norm of a running sum.
    """
    n_rows, n_columns = features.shape
    if n_rows < 4 or not n_columns:
        return None
    all_tied = np.all(preferences == 0, axis=1)  # A zero vector, but its tau with itself is 1.
    total, n_tied = preferences.sum(axis=0), all_tied.sum()
    order = np.argsort(features, axis=0, kind="stable")
    values = np.take_along_axis(features, order, axis=0)
    thresholds = (values[:-1] + values[1:]) / 2

    quality = np.full((n_columns, n_rows - 1), -np.inf)
    left, tied = preferences[order[0]], all_tied[order[0]].astype(float)
    for last in range(1, n_rows - 2):
        left, tied = left + preferences[order[last]], tied + all_tied[order[last]]
        within_left = ((left**2).sum(axis=1) + tied) / (last + 1)
        within_right = (((total - left) ** 2).sum(axis=1) + n_tied - tied) / (n_rows - last - 1)
        separable = thresholds[last] > values[last]
        quality[separable, last] = (within_left + within_right)[separable] / n_rows

    unsplit = (total @ total - (n_rows - n_tied)) / (n_rows * (n_rows - 1))
    if not gamma * (1 + max(quality.max(), -1)) > 1 + unsplit + TOLERANCE:
        return None
    columns, split_indices = np.nonzero(quality >= quality.max() - TOLERANCE)
    return np.unique(columns), float(thresholds[split_indices[0], columns[0]])
