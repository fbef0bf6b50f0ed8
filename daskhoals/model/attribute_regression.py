"""Ridge regression from attribute vectors to factor rows, in a low-dimensional embedding."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from daskhoals.data.feature_encoding import Encoding, normalize_rows
from daskhoals.data.feature_table import FeatureTable
from daskhoals.model.user_data import UserData

# The size of the embedding. The profile term adds as many columns to the vectors of a search.
EMBEDDING_SIZE = 128
# An eigenvalue below this many machine epsilons of the largest is rounding error.
MIN_EIGENVALUE_EPSILONS = 100
# The candidate penalties. An embedded row has a norm of at most 1, so a penalty is about the number
# of rows that a category needs for half of its mean to count.
PENALTIES = np.logspace(-1, 6, 15)
# The penalty of the logistic regression of the column weights. It keeps the weight of a
# column near 0 if only a few pairs share a value, as in a column of URLs.
PAIR_PENALTY = 1.0
# A row with this many cells is taken to be half determined by them, and half by its penalty.
PRIOR_CELL_COUNT = 3
CHUNK_ROW_COUNT = 2**14  # Limits each temporary array to 16 MiB at rank 256.


class AttributeRegression(NamedTuple):
    """A linear map from encoded attributes to factor rows.

    Attributes
    ----------
    feature_scales : (n_features,) float32 array
        The square root of the weight of each feature's column.
    projection : (n_features, embedding size) float32 array
        An orthonormal basis of the main directions of the weighted features.
    center : (embedding size,) float32 array
    coefficients : (embedding size, n_targets) float32 array
    mean : (n_targets,) float32 array
        The prediction is ``mean + (embedded - center) @ coefficients``.
    """

    feature_scales: np.ndarray
    projection: np.ndarray
    center: np.ndarray
    coefficients: np.ndarray
    mean: np.ndarray

    def predict_deviations(self, weighted: sparse.csr_array) -> np.ndarray:
        """Return the predictions minus `mean`, for rows from `weight_features`."""
        deviations = (weighted @ self.projection - self.center) @ self.coefficients
        deviations[np.diff(weighted.indptr) == 0] = 0
        return deviations


def weight_features(rows: sparse.csr_array, feature_scales: np.ndarray) -> sparse.csr_array:
    """Scale the columns of encoded `rows`, and then each row to the norm 1."""
    values = rows.data * feature_scales[rows.indices]
    return normalize_rows(sparse.csr_array((values, rows.indices, rows.indptr), rows.shape))


def fit_feature_scales(
    encoding: Encoding, pairs: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Weight each block by how well its similarity tells `pairs` from shuffled pairs.

    `pairs` has the shape (2, n), and holds items that share a user.
    """
    from sklearn.linear_model import LogisticRegression  # scikit-learn is slow to import.

    sizes = np.diff(encoding.bounds)
    weights = np.ones(len(sizes))
    left, right = np.tile(pairs[0], 2), np.r_[pairs[1], rng.permutation(pairs[1])]
    is_distinct, is_observed = left != right, np.repeat([True, False], pairs.shape[1])
    if len(sizes) > 1 and len(np.unique(is_observed[is_distinct])) == 2:
        products = encoding.matrix[left[is_distinct]] * encoding.matrix[right[is_distinct]]
        blocks = np.repeat(np.arange(len(sizes)), sizes)[products.indices]
        shape = products.shape[0], len(sizes)
        similarities = sparse.csr_array((products.data, blocks, products.indptr), shape).toarray()
        classifier = LogisticRegression(alpha=PAIR_PENALTY, solver="newton-cholesky")
        coefficients = classifier.fit(similarities.astype(float), is_observed[is_distinct]).coef_[0]
        if coefficients.max() > 0:
            weights = coefficients.clip(0) / coefficients.max()
    return np.repeat(np.sqrt(weights), sizes).astype(np.float32)


def fit_projection(weighted: sparse.csr_array, rng: np.random.Generator) -> np.ndarray:
    """Approximate the leading right singular subspace of `weighted` by one power iteration."""
    if weighted.shape[1] <= EMBEDDING_SIZE:
        return np.eye(weighted.shape[1], dtype=np.float32)
    sketch = weighted.T @ rng.standard_normal((weighted.shape[0], EMBEDDING_SIZE), np.float32)
    left_basis = _orthonormalize_columns((weighted @ sketch).astype(float))
    return _orthonormalize_columns(weighted.T @ left_basis.astype(np.float32))


def _orthonormalize_columns(columns: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis of `columns`, several times faster than a QR decomposition."""
    eigenvalues, eigenvectors = np.linalg.eigh((columns.T @ columns).astype(float))
    tolerance = MIN_EIGENVALUE_EPSILONS * np.finfo(columns.dtype).eps
    is_kept = eigenvalues > tolerance * eigenvalues.max(initial=0)
    transform = eigenvectors[:, is_kept] / np.sqrt(eigenvalues[is_kept])
    return columns @ transform.astype(columns.dtype)


def fit_ridge(
    embedded: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the `center`, `coefficients` and `mean` of an ``AttributeRegression``.

    Generalized cross-validation chooses the penalty, so attributes that predict nothing get
    coefficients near 0.
    """
    weights = (weights / weights.mean()).astype(np.float32)
    center, mean = weights @ embedded / len(weights), weights @ targets / len(weights)
    roots = np.sqrt(weights)[:, None]
    inputs, outputs = (embedded - center) * roots, (targets - mean) * roots
    eigenvalues, eigenvectors = np.linalg.eigh((inputs.T @ inputs).astype(float))
    eigenvalues, moments = eigenvalues.clip(0), eigenvectors.T @ (inputs.T @ outputs)
    inverses = 1 / (eigenvalues + PENALTIES[:, None])
    explained = (2 * inverses - eigenvalues * inverses**2) @ (moments**2).sum(axis=1)
    residuals = np.einsum("nk,nk->", outputs, outputs, dtype=float) - explained
    free_fractions = np.maximum(1 - (1 + inverses @ eigenvalues) / len(weights), 1e-6)
    best = np.argmin(residuals / free_fractions**2)
    return center, (eigenvectors @ (inverses[best, :, None] * moments)).astype(np.float32), mean


def join_targets(rows: np.ndarray, biases: np.ndarray | None, codes: np.ndarray) -> np.ndarray:
    """Return the factor rows of `codes`, followed by a column of their biases if there are any."""
    return rows[codes] if biases is None else np.column_stack([rows[codes], biases[codes]])


def add_deviations(
    regression: AttributeRegression,
    weighted: sparse.csr_array,
    codes: np.ndarray,
    counts: np.ndarray,
    rows: np.ndarray,
    biases: np.ndarray | None,
) -> None:
    """Apply the predictions for `weighted` in place, to the `rows` and `biases` at `codes`.

    A row without cells becomes the prediction. The penalty has shrunk any other row toward 0, so it
    gets a fraction of the part of the predicted deviation that it does not have yet.
    """
    for start in range(0, len(codes), CHUNK_ROW_COUNT):
        chunk = codes[start : start + CHUNK_ROW_COUNT]
        fractions = (PRIOR_CELL_COUNT / (PRIOR_CELL_COUNT + counts[chunk, None])).astype(np.float32)
        values = np.where(
            counts[chunk, None] > 0, join_targets(rows, biases, chunk), regression.mean
        )
        deviations = regression.predict_deviations(weighted[start : start + len(chunk)])
        squares = np.einsum("nk,nk->n", deviations, deviations) + np.float32(1e-30)
        present = np.einsum("nk,nk->n", values - regression.mean, deviations).clip(0, squares)
        values += fractions * (1 - present / squares)[:, None] * deviations
        rows[chunk] = values[:, : rows.shape[1]]
        if biases is not None:
            biases[chunk] = values[:, -1]


def predict_described_users(
    users: UserData, features: FeatureTable | None, regression: AttributeRegression | None
) -> UserData:
    """Give personalized scores to the `users` without events who have a known attribute value.

    Their rows are not part of the decomposition, where they would change the items' equations.
    """
    if features is None or regression is None:
        return users
    encoded = features.encoding.matrix
    codes = np.flatnonzero((users.counts == 0) & (np.diff(encoded.indptr) > 0))
    if not len(codes):
        return users
    rows, biases = users.rows.copy(), None if users.biases is None else users.biases.copy()
    weighted = weight_features(encoded[codes], regression.feature_scales)
    add_deviations(regression, weighted, codes, users.counts, rows, biases)
    has_preference = users.is_personalized.copy()
    has_preference[codes] = True
    return users._replace(rows=rows, biases=biases, has_preference=has_preference)


def shrink_users(
    users: UserData,
    features: FeatureTable | None,
    regression: AttributeRegression,
    codes: np.ndarray,
) -> None:
    """Move the rows `codes` of `users`, which were just solved, toward their predictions."""
    if features is not None:
        codes = codes[features.has_row[codes] & users.has_positive_feedback(codes)]
        weighted = weight_features(features.encoding.matrix[codes], regression.feature_scales)
        add_deviations(regression, weighted, codes, users.counts, users.rows, users.biases)
