"""Dictionary encoding of the IDs of one batch, and the union of the labels of many batches.

Labels are Arrow arrays of int64, uint64, float64, bool or strings.
"""

import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from daskhoals.data.ids import TEXT, get_text_offsets, is_text, normalize_id
from daskhoals.data.string_factorize import factorize_strings
from daskhoals.errors import InputError
from daskhoals.kernels.block_construction import mark_occurring_codes, translate_codes

MISSING = "(missing)"
# Codes are int32.
MAX_LABELS = 2**31 - 1
# Labels of a text file that are all numbers, some written as floats. Other batches can hold text,
# so they keep this string type until the labels of all batches are unified.
NUMERIC_TEXT = pa.string()
NUMBER_PATTERN = r"^(0|-?[1-9]\d*|-?(0|[1-9]\d*)\.(0|\d*[1-9])|\(missing\))$"
# For fewer strings, loading the compiled kernel takes longer than it saves over Arrow.
MIN_KERNEL_STRING_COUNT = 30_000
# From this mean length on, the kernel must compare bytes and is slower than Arrow.
LONG_STRING_BYTES = 16
# Only a mode with few levels is likely to have been typed by hand, and so is checked for typos.
MAX_TYPO_CHECK_LEVEL_COUNT = 100


class Column(NamedTuple):
    """A dictionary-encoded column."""

    codes: np.ndarray  # int32 indices into the labels
    labels: pa.Array


class LabelSpace(NamedTuple):
    """The labels of each mode, and the context combinations as rows of level codes."""

    labels: list[pa.Array]
    combinations: np.ndarray


class IndexMapping(NamedTuple):
    """For each code of one label space, the corresponding code in another, or -1."""

    modes: list[np.ndarray]
    combinations: np.ndarray


def encode_text_file_ids(ids: pa.Array) -> Column:
    """Encode the normalized IDs of one batch of a text file, whose type is inferred."""
    codes, labels = encode_labels(as_integers(ids) if ids.type == TEXT else ids)
    if labels.type == TEXT and all(
        pc.all(pc.match_substring_regex(part, NUMBER_PATTERN), min_count=0).as_py()
        for part in (labels[:10], labels)
    ):
        labels = labels.cast(NUMERIC_TEXT)
    return Column(codes, labels)


def _parse_numeric_text(labels: pa.Array) -> pa.Array:
    """Convert ``NUMERIC_TEXT`` to the labels of the frame that was written as that text."""
    text = pc.replace_substring_regex(labels.cast(TEXT), r"\.0$", "")
    text = pc.if_else(pc.equal(text, "-0"), "0", text)
    if pc.any(pc.match_substring(text, ".")).as_py():
        with suppress(pa.ArrowInvalid, InputError):
            floats = text.cast(pa.float64())
            if as_text(floats).equals(text):
                return floats
        return text
    return as_integers(text)


def encode_labels(ids: pa.Array) -> Column:
    """Dictionary-encode the result of ``normalize_ids``. Nulls get the label ``MISSING``."""
    if pa.types.is_integer(ids.type) and not ids.null_count:
        codes, distinct = encode_integers(ids.to_numpy())
        return Column(codes, _standardize_type(pa.array(distinct)))
    if pa.types.is_null(ids.type) or is_text(ids.type):
        ids = ids.cast(TEXT)
        return _factorize_ids(ids.fill_null(MISSING) if ids.null_count else ids)
    encoded = pc.dictionary_encode(ids)
    codes, labels = encoded.indices.cast(pa.int32()), encoded.dictionary
    codes = (codes.fill_null(len(labels)) if codes.null_count else codes).to_numpy()
    if pa.types.is_dictionary(ids.type):
        codes, occurring = encode_integers(codes)
        labels = labels.take(occurring[occurring < len(labels)])
    labels = _standardize_type(labels)
    if encoded.indices.null_count:
        labels = pa.concat_arrays([as_text(labels), pa.array([MISSING], TEXT)])
    return Column(codes, labels)


def _factorize_ids(ids: pa.Array) -> Column:
    """Dictionary-encode IDs without nulls, with the labels in order of first occurrence."""
    if ids.type == TEXT and len(ids) >= MIN_KERNEL_STRING_COUNT:
        offsets = get_text_offsets(ids)
        if 8 <= offsets[-1] - offsets[0] < LONG_STRING_BYTES * len(ids):
            codes, first_rows = factorize_strings(offsets, get_text_bytes(ids))
            return Column(codes, ids.take(first_rows))
    encoded = pc.dictionary_encode(ids)
    return Column(encoded.indices.to_numpy(), encoded.dictionary)


def get_text_bytes(text: pa.Array) -> np.ndarray:
    """Return the data buffer of an Arrow string array as uint8, without a copy."""
    return np.frombuffer(text.buffers()[2] or b"", np.uint8)


def _sort_labels(column: Column) -> Column:
    """Sort the labels of ``column`` and update its codes."""
    order = pc.array_sort_indices(column.labels).to_numpy()
    ranks = np.empty(len(order), np.int32)
    ranks[order] = np.arange(len(order))
    return Column(translate_codes(ranks, column.codes), column.labels.take(order))


def encode_integers(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return int32 codes and the sorted distinct values, using a lookup table for dense IDs."""
    if not len(ids):
        return ids.astype(np.int32), ids
    low = ids.min()
    span = int(ids.max()) - int(low) + 1
    # Hash the IDs if the lookup table would be much larger than the input.
    if span > min(8 * len(ids) + 1024, MAX_LABELS):
        encoded = pc.dictionary_encode(pa.array(ids))
        distinct = encoded.dictionary.to_numpy()
        order = np.argsort(distinct)
        ranks = np.empty(len(order), np.int32)
        ranks[order] = np.arange(len(order))
        return translate_codes(ranks, encoded.indices.to_numpy()), distinct[order]
    label_dtype = np.uint64 if ids.dtype == np.uint64 else np.int64
    codes = ids.astype(np.int32, copy=False)
    if low:  # Both operands wrap modulo 2**32, and their difference fits in int32.
        codes = codes - low.astype(np.int32)
    occurring = mark_occurring_codes(codes, span)
    if not occurring.all():
        codes = translate_codes(occurring.cumsum(dtype=np.int32) - np.int32(1), codes)
    return codes, np.flatnonzero(occurring).astype(label_dtype) + label_dtype(low)


def _standardize_type(labels: pa.Array) -> pa.Array:
    """Cast labels to int64, uint64, float64, bool or string, preferring int64 if lossless."""
    arrow_type = labels.type
    if pa.types.is_integer(arrow_type):
        fits = arrow_type != pa.uint64() or (pc.max(labels).as_py() or 0) < 2**63
        return labels.cast(pa.int64()) if fits and arrow_type != pa.int64() else labels
    if pa.types.is_floating(arrow_type):
        try:  # pandas converts integers to floats if one is missing.
            return labels.cast(pa.int64())
        except pa.ArrowInvalid:
            return labels.cast(pa.float64())
    return labels if pa.types.is_boolean(arrow_type) else as_text(labels)


def as_text(labels: pa.Array) -> pa.Array:
    """Convert labels to their canonical strings."""
    if is_text(labels.type) or pa.types.is_integer(labels.type):
        return labels.cast(TEXT)
    return pa.array([normalize_id(label) for label in labels.to_pylist()], TEXT)


def as_integers(labels: pa.Array, arrow_type: pa.DataType | None = None) -> pa.Array:
    """Convert strings to integers if all convert back unchanged; otherwise return ``labels``."""
    try:
        labels[:10].cast(arrow_type or pa.int64())  # Fail early: a failing cast scans every row.
        integers = labels.cast(arrow_type or pa.int64())
    except pa.ArrowInvalid:
        return labels
    if not len(data := get_text_bytes(labels)):
        return integers
    # The cast also takes 007, 0x7 and -0, all of which begin with a character before "1".
    suspect_rows = np.flatnonzero(data.take(get_text_offsets(labels)[:-1], mode="clip") < ord("1"))
    is_lossless = integers.take(suspect_rows).cast(TEXT).equals(labels.take(suspect_rows))
    return integers if is_lossless else labels


def _cast_to_common_type(arrays: Sequence[pa.Array]) -> list[pa.Array]:
    """Cast arrays to a common type: a numeric one if that is lossless, and otherwise string."""
    arrow_types = {array.type for array in arrays if len(array)} or {arrays[0].type}
    try:
        if len(arrow_types) > 1 and arrow_types & {TEXT, pa.bool_()}:
            return [as_text(array) for array in arrays]
        if NUMERIC_TEXT in arrow_types:
            return [as_text(array).cast(NUMERIC_TEXT) for array in arrays]
        arrow_type = next(
            (candidate for candidate in (pa.float64(), pa.uint64()) if candidate in arrow_types),
            next(iter(arrow_types)),
        )
        return [array if array.type == arrow_type else array.cast(arrow_type) for array in arrays]
    except pa.ArrowInvalid:
        return [as_text(array) for array in arrays]


def _compute_union(arrays: Sequence[pa.Array], is_final: bool) -> tuple[pa.Array, list[np.ndarray]]:
    """Return the sorted distinct labels, and the index in them of each label of each array."""
    joined = pa.concat_arrays(_cast_to_common_type(arrays))
    if is_final and joined.type == NUMERIC_TEXT:
        joined = _parse_numeric_text(joined)
    if pa.types.is_integer(joined.type):
        codes, distinct = encode_integers(joined.to_numpy())
        labels = pa.array(distinct)
    else:
        codes, labels = _sort_labels(_factorize_ids(joined))
    if len(labels) > MAX_LABELS:
        raise InputError(f"A mode has at most {MAX_LABELS:,} labels. Leave out the rare ones.")
    return labels, _split_like(codes, arrays)


def _split_like(joined: np.ndarray, parts: Sequence) -> list[np.ndarray]:
    """Split ``joined`` into arrays with the lengths of ``parts``."""
    return np.split(joined, np.cumsum([len(part) for part in parts[:-1]], dtype=np.int64))


def find_label_indices(ids: pa.Array, labels: pa.Array) -> np.ndarray:
    """Return the int32 index of each ID in the sorted ``labels``, or -1."""
    if ids.type == NUMERIC_TEXT:  # `labels` has either their strings or their parsed values.
        as_written = find_label_indices(ids.cast(TEXT), labels)
        if (as_written >= 0).all():
            return as_written
        return find_label_indices(_parse_numeric_text(ids), labels)
    if ids.type != labels.type:
        ids, labels = _cast_to_common_type([ids, labels])
    elif pa.types.is_integer(ids.type) and len(labels):
        id_values, label_values = ids.to_numpy(), labels.to_numpy()
        indices = np.minimum(np.searchsorted(label_values, id_values), len(label_values) - 1)
        return np.where(label_values[indices] == id_values, indices, -1).astype(np.int32)
    return pc.index_in(ids, labels).fill_null(-1).to_numpy()


def encode_combinations(
    columns: Sequence[np.ndarray], row_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return a code for each row of ``columns``, and the distinct rows in lexicographic order."""
    codes, distinct_rows = np.zeros(row_count, np.int32), np.zeros((1, 0), np.int32)
    for column in columns:
        # Encoding one mode at a time keeps the key within 64 bits for any shape.
        size = int(column.max(initial=0)) + 1
        codes, keys = encode_integers(
            codes * np.int64(size) + column if distinct_rows.size else column
        )
        distinct_rows = np.column_stack([distinct_rows[keys // size], keys % size]).astype(np.int32)
    return codes, distinct_rows


def _recode_combinations(combinations: np.ndarray, modes: Sequence[np.ndarray]) -> np.ndarray:
    """Translate level codes with ``modes``, whose first two mappings are for users and items."""
    rows = np.empty_like(combinations)
    for mode, codes in enumerate(modes[2:]):
        rows[:, mode] = codes[combinations[:, mode]]
    return rows


def unify_label_spaces(
    spaces: Sequence[LabelSpace], is_final: bool = True
) -> tuple[LabelSpace, list[IndexMapping]]:
    """Return the sorted union of ``spaces``, and the mapping from each space into it.

    ``is_final`` is False if the result will be unified with the spaces of other batches.
    """
    by_mode = zip(*(space.labels for space in spaces))
    labels, mappings_by_mode = zip(*(_compute_union(arrays, is_final) for arrays in by_mode))
    modes = [list(mode_mappings) for mode_mappings in zip(*mappings_by_mode)]
    recoded_combinations = [
        _recode_combinations(space.combinations, mode_mappings)
        for space, mode_mappings in zip(spaces, modes)
    ]
    rows = np.concatenate(recoded_combinations)
    codes, combinations = encode_combinations(list(rows.T), len(rows))
    index_mappings = [
        IndexMapping(*pair) for pair in zip(modes, _split_like(codes, recoded_combinations))
    ]
    return LabelSpace(list(labels), combinations), index_mappings


def map_label_space(space: LabelSpace, target: LabelSpace) -> IndexMapping:
    """Return the mapping from the codes of ``space`` to those of the sorted ``target``."""
    modes = [
        find_label_indices(source_labels, target_labels)
        for source_labels, target_labels in zip(space.labels, target.labels)
    ]
    rows = _recode_combinations(space.combinations, modes)
    return IndexMapping(modes, find_combinations(target.combinations, rows))


def find_combinations(combinations: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The int32 index in ``combinations`` of each of the ``rows`` of level codes, or -1."""
    known_count = len(combinations)
    all_rows = np.concatenate([combinations, rows]) + 1  # An unknown level is -1.
    codes, distinct_rows = encode_combinations(list(all_rows.T), len(all_rows))
    indices = np.full(len(distinct_rows), -1, np.int32)
    indices[codes[:known_count]] = np.arange(known_count)
    return indices[codes[known_count:]]


def find_similar_levels(levels: pa.Array) -> tuple[str, str] | None:
    """Find two levels that differ only in case, Unicode form or outer periods and spaces."""
    seen: dict[str, str] = {}
    for level in (
        levels.to_pylist()
        if levels.type == TEXT and len(levels) <= MAX_TYPO_CHECK_LEVEL_COUNT
        else []
    ):
        normalized = unicodedata.normalize("NFKC", level).casefold().strip(". ")
        if len(normalized) > 1 and seen.setdefault(normalized, level) != level:
            return seen[normalized], level
    return None


def to_index(labels: pa.Array, name: str) -> pd.Index:
    """Convert Arrow labels to a pandas index."""
    if labels.type == TEXT:
        return pd.Index(pd.array(labels, dtype="str"), name=name)
    return pd.Index(labels.to_numpy(zero_copy_only=False), name=name)


def from_index(index: pd.Index) -> pa.Array:
    """Convert a pandas index to Arrow labels."""
    return _standardize_type(combine_chunks(pa.array(index)))


def combine_chunks(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return a contiguous Arrow array, without a copy if there is only one chunk."""
    if not isinstance(array, pa.ChunkedArray):
        return array
    return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
