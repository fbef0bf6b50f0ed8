"""Predicting the factor rows of items without events from their attributes.

On implicit feedback, a row is the weighted mean of those of the items with the most similar
attributes. For ratings, it comes from a ridge regression, which also moves the rows of rare items.
"""

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array

from daskhoals.data.label_extension import invert_codes
from daskhoals.execution.blas_threads import limit_blas_threads
from daskhoals.execution.local_executor import LocalExecutor
from daskhoals.kernels.mips_index import compute_row_norms, invert_norms, scale_norms
from daskhoals.kernels.patched_rows import PatchedRows
from daskhoals.model.attribute_neighbors import build_attribute_index, find_neighbors
from daskhoals.model.attribute_regression import add_deviations, weight_features
from daskhoals.model.construction import build_vectors
from daskhoals.model.fitted_model import FittedModel

# The items with the most events from which others are predicted. It bounds the time of an update.
MAX_SOURCE_COUNT = 30_000
CHUNK_ITEM_COUNT = 2048  # The items of one task, whose neighbors' rows then take a few MiB.
TEMPERATURE = 0.08  # A neighbor has the weight ``exp(similarity / TEMPERATURE)``.
# A neighbor's row is scaled to the first power of its norm, because popular items have long rows.
# The mean is scaled to the second, so that neighbors that agree give a longer row.
SOURCE_NORM_EXPONENT, NORM_EXPONENT = 0.5, 0.35
# The row of an item without any known attribute value is the mean row, which suits every user a
# little. It has this norm, so that such items do not outrank those that are described.
UNDESCRIBED_NORM = 0.5
# A predicted row is stored in the factor with this fraction of the mean norm, so that it barely
# changes the Gram matrix of fold-in and updates.
STORED_NORM_FRACTION = 0.2


def select_sources(counts: np.ndarray, has_row: np.ndarray) -> np.ndarray:
    """Return the codes that have events and attributes, in descending order of `counts`."""
    codes = np.flatnonzero((counts > 0) & has_row)
    return codes[np.argsort(-counts[codes], kind="stable")[:MAX_SOURCE_COUNT]]


def embed_items(model: FittedModel, codes: np.ndarray) -> np.ndarray:
    """Return the unit attribute embeddings of the items `codes`."""
    regression, features = model.item_regression, model.items.features
    assert regression and features
    weighted = weight_features(features.encoding.matrix[codes], regression.feature_scales)
    return scale_norms(weighted @ regression.projection)


def predict_item_rows(model: FittedModel, codes: np.ndarray) -> np.ndarray:
    """Predict rows of a norm near 1 for the items `codes`, each from other items."""
    regression, features = model.item_regression, model.items.features
    assert regression and features
    sources = select_sources(model.item_counts, features.has_row)
    if not len(sources):
        return np.zeros((len(codes), model.items.rank), np.float32)
    encoded, scales = features.encoding.matrix, regression.feature_scales
    index = build_attribute_index(weight_features(encoded[sources], scales))
    targets = scale_norms(model.items.factor.take(sources), SOURCE_NORM_EXPONENT)
    targets *= invert_norms(compute_row_norms(targets).mean(keepdims=True))
    mean_row = UNDESCRIBED_NORM * scale_norms(targets.mean(axis=0, keepdims=True))
    source_indices = invert_codes(sources, model.n_items)

    def predict_chunk(chunk: np.ndarray) -> np.ndarray:
        weighted = weight_features(encoded[chunk], scales)
        neighbors, similarities = find_neighbors(index, weighted, source_indices[chunk])
        weights = np.exp((similarities - similarities.max(axis=1, keepdims=True)) / TEMPERATURE)
        weights *= similarities > 0
        weights *= invert_norms(weights.sum(axis=1))[:, None]
        indptr, shape = np.arange(len(chunk) + 1) * weights.shape[1], (len(chunk), len(targets))
        means = csr_array((weights.ravel(), neighbors.ravel(), indptr), shape) @ targets
        return np.where(means.any(axis=1)[:, None], scale_norms(means, NORM_EXPONENT), mean_row)

    with limit_blas_threads():
        chunks = np.array_split(codes, 1 + len(codes) // CHUNK_ITEM_COUNT)
        return np.concatenate(LocalExecutor().map(predict_chunk, chunks))


def create_attribute_arrays(model: FittedModel) -> FittedModel:
    """Give an implicit-feedback model the arrays of the attribute signal, with no item new yet."""
    arrays = {
        "embeddings": PatchedRows.from_array(embed_items(model, np.arange(model.n_items))),
        "predicted_rows": PatchedRows.create_zeros(model.n_items, model.items.rank),
        "is_new": np.zeros(model.n_items, bool),
    }
    return replace(model, items=replace(model.items, arrays=model.items.arrays | arrays))


def impute_items(model: FittedModel, codes: np.ndarray) -> FittedModel:
    """Apply the current attributes of the items `codes`.

    On implicit feedback, an item with events keeps its factor row. For ratings, its row must have
    just been solved, or it would move toward the prediction twice.
    """
    regression, items = model.item_regression, model.items
    if not (regression and items.features and len(codes := codes[items.features.has_row[codes]])):
        return model
    if not model.objective.has_preferences:
        rows, biases = (
            items.factor.take(codes),
            None if items.biases is None else items.biases.copy(),
        )
        local_biases = None if biases is None else biases[codes]
        weighted = weight_features(items.features.encoding.matrix[codes], regression.feature_scales)
        arguments = np.arange(len(codes)), items.counts[codes], rows, local_biases
        add_deviations(regression, weighted, *arguments)
        if biases is not None:
            biases[codes] = local_biases
        items = replace(items, factor=items.factor.assign_rows(codes, rows), biases=biases)
        return replace(model, items=items.merge_patches())

    arrays, new_codes = dict(items.arrays), codes[items.counts[codes] == 0]
    arrays["embeddings"] = arrays["embeddings"].assign_rows(codes, embed_items(model, codes))
    if len(new_codes):
        rows = predict_item_rows(model, new_codes)
        arrays["predicted_rows"] = arrays["predicted_rows"].assign_rows(new_codes, rows)
        arrays["is_new"] = arrays["is_new"].copy()
        arrays["is_new"][new_codes] = True
        mean_norm = items.norms.sum(where=items.counts > 0) / max(np.count_nonzero(items.counts), 1)
        rows = rows * np.float32(STORED_NORM_FRACTION * mean_norm)
        items = replace(items, factor=items.factor.assign_rows(new_codes, rows))
    model = build_vectors(replace(model, items=replace(items, arrays=arrays)), codes)
    return replace(model, items=model.items.merge_patches())
