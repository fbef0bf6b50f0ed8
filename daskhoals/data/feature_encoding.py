"""Encoding attribute columns as sparse vectors, with encoders that consist of plain arrays.

Each encoder gives one block of features, in which a row has the norm 1, or 0 if its value is
missing or unknown. The inner product of two rows in a block is therefore their cosine similarity.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from daskhoals.data.feature_types import TAGS, VECTOR
from daskhoals.data.feature_words import split_words
from daskhoals.data.ids import TEXT
from daskhoals.data.label_encoding import as_text, combine_chunks
from daskhoals.kernels.csr import expand_indptr

# Tokens are stored as hashes. With this many buckets, collisions are negligible.
HASH_BUCKET_COUNT = 2**31 - 1
# The beginning of a text and its most specific words give its topic. The limits bound the time that
# a long article takes in tokenization and in every later product.
MAX_TEXT_LENGTH = 3000
MAX_ROW_TOKENS = 64
# The most frequent tokens of a column that are kept, which bounds the size of the projection.
MAX_COLUMN_TOKENS = 20_000
# A number is encoded by splines over its quantile, at a coarse and at a fine resolution.
KNOT_COUNTS = (8, 32)
QUANTILES = np.linspace(0.005, 0.995, 100)
# Integers beyond the precision of a float are hashes or keys, whose order means nothing.
MAX_ORDERED_INTEGER = 2**53
# Float columns whose names differ only in digits form one embedding, if there are this many.
MIN_EMBEDDING_COLUMNS = 4
# If there are more other float columns than this, they form one embedding too.
MAX_SEPARATE_NUMBERS = 16
# An embedding is reduced to this many principal components, estimated from this many rows.
MAX_COMPONENTS = 64
MAX_COMPONENT_ROWS = 10_000


class TokenEncoder(NamedTuple):
    """TF-IDF of the categories, tags or words whose sorted hashes are in `tokens`."""

    column: str
    is_text: bool
    tokens: np.ndarray
    idf: np.ndarray

    def encode_rows(self, table: pa.Table) -> sparse.csr_array:
        return self.weight_counts(_count_tokens(combine_chunks(table[self.column]), self.is_text))

    def weight_counts(self, counts: sparse.csr_array) -> sparse.csr_array:
        """Convert token counts by hash to TF-IDF, and keep the largest entries of each row."""
        indices = np.minimum(self.tokens.searchsorted(counts.indices), len(self.tokens) - 1)
        weights = (1 + np.log(counts.data)) * self.idf[indices]
        weights[self.tokens[indices] != counts.indices] = 0
        if np.diff(counts.indptr).max(initial=0) > MAX_ROW_TOKENS:
            rows = expand_indptr(counts.indptr, np.int32)
            order = np.lexsort((-weights, rows))
            weights[order[np.arange(len(rows)) - counts.indptr[rows] >= MAX_ROW_TOKENS]] = 0
        shape = counts.shape[0], len(self.tokens)
        return normalize_rows(sparse.csr_array((weights, indices, counts.indptr.copy()), shape))


class NumberEncoder(NamedTuple):
    """Splines over the quantile of a number or time, which `values` and `quantiles` tabulate."""

    column: str
    values: np.ndarray
    quantiles: np.ndarray

    def encode_rows(self, table: pa.Table) -> sparse.csr_array:
        from sklearn.preprocessing import SplineTransformer  # scikit-learn is slow to import.

        numbers = to_floats(table[self.column])
        quantiles = np.interp(np.nan_to_num(numbers), self.values, self.quantiles)[:, None]
        splines = [
            SplineTransformer(count, degree=2, sparse_output=True)
            .fit([[0], [1]])
            .transform(quantiles)
            for count in KNOT_COUNTS
        ]
        is_present = sparse.diags_array(np.isfinite(numbers), dtype=float)
        return normalize_rows(is_present @ sparse.hstack(splines))


class VectorEncoder(NamedTuple):
    """The principal components of an embedding, in one list column or several float columns."""

    columns: tuple[str, ...]
    mean: np.ndarray
    components: np.ndarray

    def encode_rows(self, table: pa.Table) -> sparse.csr_array:
        vectors = to_vectors(table, self.columns, len(self.mean))
        return normalize_rows(center_vectors(vectors, self.mean) @ self.components)


type ColumnEncoder = TokenEncoder | NumberEncoder | VectorEncoder


class Encoding(NamedTuple):
    """Encoders, and a `matrix` whose columns ``bounds[k]:bounds[k + 1]`` are block ``k``."""

    encoders: tuple[ColumnEncoder, ...]
    bounds: np.ndarray
    matrix: sparse.csr_array

    def take_rows(self, codes: np.ndarray) -> Encoding:
        """Copy the rows `codes`. The code -1 gives an empty row."""
        empty_row = sparse.csr_array((1, self.matrix.shape[1]), dtype=np.float32)
        return self._replace(matrix=sparse.vstack([self.matrix, empty_row], "csr")[codes])

    def append_rows(self, table: pa.Table) -> Encoding:
        """Encode the rows of `table`, and add them after the last row."""
        rows = sparse.hstack([encoder.encode_rows(table) for encoder in self.encoders], "csr")
        return self._replace(matrix=sparse.vstack([self.matrix, rows], "csr"))


def fit_encoding(table: pa.Table, text: Sequence[str], row_count: int) -> Encoding:
    """Fit an encoder to each column of `table` that can tell rows apart, and encode the rows."""
    encoders, blocks = [], [sparse.csr_array((row_count, 0), dtype=np.float32)]
    for encoder, block in _fit_encoders(table, text):
        encoders.append(encoder)
        blocks.append(block)
    bounds = np.cumsum([block.shape[1] for block in blocks])
    return Encoding(tuple(encoders), bounds, sparse.hstack(blocks, "csr"))


def normalize_rows(matrix: sparse.sparray | np.ndarray) -> sparse.csr_array:
    """Return `matrix` in float32 CSR layout, with each nonzero row scaled to the norm 1."""
    matrix = sparse.csr_array(matrix, dtype=np.float64, copy=True)
    matrix.eliminate_zeros()
    rows = expand_indptr(matrix.indptr, np.int32)
    matrix.data /= np.sqrt(np.bincount(rows, matrix.data**2) + 1e-300)[rows]
    return matrix.astype(np.float32)


def _fit_encoders(
    table: pa.Table, text: Sequence[str]
) -> Iterator[tuple[ColumnEncoder, sparse.csr_array]]:
    """Yield each encoder with its block. Integers can be both categories and numbers."""
    embeddings = _group_embedding_columns(table)
    for names in embeddings:
        if vector_encoder := _fit_vector_encoder(table, names):
            yield vector_encoder, vector_encoder.encode_rows(table)
    embedded_names = {name for names in embeddings for name in names}
    for name in table.column_names:
        column = combine_chunks(table[name])
        if name in embedded_names or column.null_count == len(column):
            continue
        is_categorical = not pa.types.is_temporal(column.type)
        if column.type not in (TEXT, TAGS, pa.bool_()):
            numbers = to_floats(column)
            numbers = numbers[np.isfinite(numbers)]
            is_key = pa.types.is_integer(column.type) and abs(numbers).max() > MAX_ORDERED_INTEGER
            if not is_key and (number_encoder := _fit_number_encoder(name, numbers)):
                yield number_encoder, number_encoder.encode_rows(table)
            is_categorical &= not (numbers % 1).any()
        if is_categorical:
            counts = _count_tokens(column, name in text)
            if token_encoder := _fit_token_encoder(name, name in text, counts):
                yield token_encoder, token_encoder.weight_counts(counts)


def _count_tokens(column: pa.Array, is_text: bool) -> sparse.csr_array:
    """Count the words, the tags or the one category of each row, with hashes as column indices."""
    from sklearn.feature_extraction import FeatureHasher  # scikit-learn is slow to import.
    from sklearn.feature_extraction.text import HashingVectorizer

    options = {"n_features": HASH_BUCKET_COUNT, "alternate_sign": False, "dtype": np.float32}
    if is_text:
        texts = pc.utf8_slice_codeunits(column.fill_null(""), 0, MAX_TEXT_LENGTH).to_pylist()
        vectorizer = HashingVectorizer(analyzer=split_words, norm=None, **options)
        return sparse.csr_array(vectorizer.transform(texts))
    hasher = FeatureHasher(input_type="string", **options)
    if column.type == TAGS:
        tag_lists = (filter(None, tags or ()) for tags in column.to_pylist())
        return sparse.csr_array(hasher.transform(map(list, tag_lists)))
    encoded = pc.dictionary_encode(column)
    categories = encoded.dictionary
    # A float has the text of the integer that it equals, because missing values change the type.
    if pa.types.is_floating(categories.type):
        names = [f"{number:.17g}" for number in categories.to_pylist()]
    else:
        names = as_text(categories).to_pylist()
    counts = sparse.csr_array(hasher.transform([*([name] for name in names), []]))
    return counts[encoded.indices.fill_null(len(names)).to_numpy()]


def _fit_token_encoder(name: str, is_text: bool, counts: sparse.csr_array) -> TokenEncoder | None:
    """Keep the tokens that relate rows: those that two rows keep, and that not all rows have."""
    tokens, row_counts = np.unique(counts.indices, return_counts=True)
    row_count = np.count_nonzero(np.diff(counts.indptr))
    kept = np.flatnonzero((row_counts > 1) & (row_counts < counts.shape[0]))
    kept = np.sort(kept[np.argsort(-row_counts[kept], kind="stable")[:MAX_COLUMN_TOKENS]])
    idf = np.log((row_count + 1) / row_counts[kept]).astype(np.float32)
    tokens = tokens[kept]
    if len(tokens) and np.diff(counts.indptr).max() > MAX_ROW_TOKENS:
        kept_entries = TokenEncoder(name, is_text, tokens, idf).weight_counts(counts).indices
        is_shared = np.bincount(kept_entries, minlength=len(tokens)) > 1
        tokens, idf = tokens[is_shared], idf[is_shared]
    return TokenEncoder(name, is_text, tokens, idf) if len(tokens) else None


def to_floats(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Convert numbers or times to float64, with NaN for a missing value."""
    if pa.types.is_temporal(column.type):
        column = column.cast(pa.int64())
    return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _fit_number_encoder(name: str, numbers: np.ndarray) -> NumberEncoder | None:
    """Tabulate the quantiles of finite `numbers`. Equal values get their mean quantile."""
    if not len(numbers):
        return None
    values, groups = np.unique(np.quantile(numbers, QUANTILES), return_inverse=True)
    quantiles = np.bincount(groups, QUANTILES) / np.bincount(groups)
    return NumberEncoder(name, values, quantiles) if len(values) > 1 else None


def _group_embedding_columns(table: pa.Table) -> list[tuple[str, ...]]:
    """Return the names of the columns that form each embedding."""
    names_by_stem = defaultdict(list)
    for field in table.schema:
        if pa.types.is_floating(field.type):
            names_by_stem[re.sub(r"\d+", "", field.name)].append(field.name)
    groups, others = [[field.name] for field in table.schema if field.type == VECTOR], []
    for names in names_by_stem.values():
        if len(names) >= MIN_EMBEDDING_COLUMNS:
            groups.append(names)
        else:
            others += names
    return list(map(tuple, [*groups, others] if len(others) > MAX_SEPARATE_NUMBERS else groups))


def to_vectors(table: pa.Table, names: tuple[str, ...], size: int) -> np.ndarray:
    """Return (rows, `size`) float32 values, with NaN if missing or in a list of another size."""
    if len(names) > 1:
        return np.stack([to_floats(table[name]) for name in names], axis=1, dtype=np.float32)
    column = combine_chunks(table[names[0]])
    has_size = pc.equal(pc.list_value_length(column), size).fill_null(False)
    vectors = np.full((len(column), size), np.nan, np.float32)
    values = column.filter(has_size).flatten().to_numpy(zero_copy_only=False)
    vectors[has_size.to_numpy(zero_copy_only=False)] = values.reshape(-1, size)
    return vectors


def compute_mean_vector(vectors: np.ndarray) -> np.ndarray:
    """Return the mean of the finite values in each column of `vectors`, or 0."""
    return np.ma.masked_invalid(vectors).mean(axis=0).filled(0).astype(np.float32)


def center_vectors(vectors: np.ndarray, mean: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(vectors), vectors - mean, 0)


def _fit_vector_encoder(table: pa.Table, names: tuple[str, ...]) -> VectorEncoder | None:
    """Find the principal components of the columns `names`, after limiting their variances."""
    from sklearn.decomposition import PCA  # scikit-learn is slow to import.

    first = combine_chunks(table[names[0]])
    rows = np.flatnonzero(first.is_valid().to_numpy(zero_copy_only=False))
    if len(rows) < 2:
        return None
    size = len(names) if len(names) > 1 else pc.mode(pc.list_value_length(first))[0][0].as_py()
    if not size:
        return None
    sample = table.select(names).take(rows[:: 1 + len(rows) // MAX_COMPONENT_ROWS])
    vectors = to_vectors(sample, names, size)
    mean = compute_mean_vector(vectors)
    centered = center_vectors(vectors, mean)
    deviations = centered.std(axis=0, dtype=float)
    if not deviations.any():
        return None
    # No column counts more than a typical one, which keeps a column in other units from dominating.
    scales = 1 / np.maximum(deviations, np.median(deviations[deviations > 0]))
    analysis = PCA(min(MAX_COMPONENTS, *centered.shape), random_state=0).fit(centered * scales)
    return VectorEncoder(names, mean, (analysis.components_ * scales).T.astype(np.float32))
