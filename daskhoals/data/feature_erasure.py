"""Erasing rows from an attribute table, and their values from its encoders.

Each encoder keeps its features and their meaning, so that what a model learned stays valid.
"""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa
from scipy import sparse

from daskhoals.data.feature_encoding import (
    ColumnEncoder,
    NumberEncoder,
    TokenEncoder,
    VectorEncoder,
    center_vectors,
    compute_mean_vector,
    to_floats,
    to_vectors,
)
from daskhoals.data.feature_table import FeatureTable


def erase_other_rows(features: FeatureTable, codes: np.ndarray) -> FeatureTable:
    """Return the rows `codes` of `features`, with encoders that hold no value of any other row."""
    features = features.take_rows(codes)
    table, encoding = features.table, features.encoding
    if not encoding.encoders:
        return features
    encoders, blocks = [], []
    for old, (start, stop) in zip(encoding.encoders, pairwise(encoding.bounds)):
        block = encoding.matrix[:, start:stop]
        # Rows that were encoded with the old quantiles or mean would reveal them.
        new: ColumnEncoder
        match old:
            case TokenEncoder():
                new, is_stale = _erase_tokens(old, block), False
            case NumberEncoder():
                new = _erase_numbers(old, table)
                is_stale = not np.array_equal(new.values, old.values)
            case VectorEncoder():
                new, is_stale = _erase_vectors(old, table), True
        encoders.append(new)
        blocks.append(new.encode_rows(table) if is_stale and len(codes) else block)
    matrix = sparse.hstack(blocks, "csr")
    return replace(features, encoding=encoding._replace(encoders=tuple(encoders), matrix=matrix))


def _erase_tokens(encoder: TokenEncoder, block: sparse.csr_array) -> TokenEncoder:
    """Replace each token that no row of `block` has by its predecessor, to keep them sorted."""
    is_used = np.bincount(block.indices, minlength=block.shape[1]) > 0
    tokens = np.maximum.accumulate(np.where(is_used, encoder.tokens, -1))
    return encoder._replace(tokens=tokens, idf=encoder.idf * is_used)


def _erase_numbers(encoder: NumberEncoder, table: pa.Table) -> NumberEncoder:
    """Move each tabulated value to the nearest one in `table`, with the nearest old quantile."""
    numbers = to_floats(table[encoder.column])
    numbers = np.unique(numbers[np.isfinite(numbers)])
    if not len(numbers):
        return encoder._replace(values=np.zeros(1), quantiles=np.full(1, 0.5))
    values = np.unique(numbers[_find_nearest(numbers, encoder.values)])
    quantiles = encoder.quantiles[_find_nearest(encoder.values, values)]
    return encoder._replace(values=values, quantiles=quantiles)


def _find_nearest(ascending: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Return the index in `ascending` of the value that is nearest to each of `numbers`."""
    return np.rint(np.interp(numbers, ascending, np.arange(len(ascending)))).astype(int)


def _erase_vectors(encoder: VectorEncoder, table: pa.Table) -> VectorEncoder:
    """Recompute the mean, and drop the directions in which no vector of `table` varies."""
    vectors = to_vectors(table, encoder.columns, len(encoder.mean))
    vectors = vectors[np.isfinite(vectors).any(axis=1)]
    if not len(vectors):
        return encoder._replace(mean=0 * encoder.mean, components=0 * encoder.components)
    mean, components = compute_mean_vector(vectors), encoder.components
    if len(vectors) <= len(mean):
        centered = center_vectors(vectors, mean)
        components = np.linalg.lstsq(centered, centered @ components, rcond=1e-5)[0]
    return encoder._replace(mean=mean, components=components)
