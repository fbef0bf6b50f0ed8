"""Matching the IDs of an attribute table to the labels, with checks for IDs that were altered."""

from typing import NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from daskhoals.data.label_encoding import as_text, from_index
from daskhoals.data.label_extension import ExtendedLabels, check_id_type, extend_labels
from daskhoals.data.vocabulary import Vocabulary
from daskhoals.errors import InputError


def match_table_ids(
    vocabulary: Vocabulary, ids: pd.Index, parameter: str, is_first: bool, is_update: bool = False
) -> ExtendedLabels:
    """Add the `ids` of the table `parameter` to `vocabulary`, unless they look like altered labels.

    `is_first` says that the mode has no attributes yet, and `is_update` that a model is fitted.
    """
    labels, codes = vocabulary.labels, vocabulary.get_codes(ids)
    new_ids = ids[codes < 0]
    if len(new_ids) and len(labels):
        if not (labels.dtype.kind in "iu" and ids.dtype.kind in "iu"):
            _check_altered_ids(new_ids, labels.delete(codes[codes >= 0]), parameter)
        # A small table in an update can consist of new IDs alone.
        is_catalog = is_first and (not is_update or 2 * len(ids) > len(labels))
        if is_catalog and len(new_ids) == len(ids):
            _reject_ids(f"No ID of {parameter} occurs in the events", ids[:1], labels[:1])
        if is_update:
            check_id_type(vocabulary, new_ids, parameter)
    return extend_labels(vocabulary, ids)


def _check_altered_ids(new_ids: pd.Index, absent_labels: pd.Index, parameter: str) -> None:
    """Reject `new_ids` that equal labels without a row, but for zeros, whitespace or case."""
    if not len(absent_labels):
        return
    keys = [_strip_padding(part) for part in (new_ids, absent_labels)]
    # Short case-sensitive IDs can collide by chance, so case counts only if it explains most IDs.
    for difference, (new_keys, label_keys), allowed_count in (
        ("leading zeros, whitespace or a final '.0'", keys, 0),
        ("case", map(pc.utf8_lower, keys), min(map(len, keys)) // 2),
    ):
        matches = pc.index_in(label_keys, new_keys).fill_null(-1).to_numpy()
        if len(rows := np.flatnonzero(matches >= 0)) > allowed_count:
            _reject_ids(
                f"{len(rows):,} IDs of {parameter} differ from known IDs only in {difference}",
                new_ids[matches[rows[:1]]],
                absent_labels[rows[:1]],
            )


def _strip_padding(ids: pd.Index) -> pa.Array:
    text = pc.utf8_ltrim(pc.utf8_trim_whitespace(as_text(from_index(ids))), "0")
    return pc.if_else(pc.ends_with(text, ".0"), pc.utf8_slice_codeunits(text, 0, -2), text)


def _reject_ids(cause: str, table_id: pd.Index, label: pd.Index) -> NoReturn:
    raise InputError(
        f"{cause}: the table has {table_id.item()!r}, and the events have {label.item()!r}. Give "
        "both the same IDs. To keep leading zeros, read the ID column as strings, as in "
        f"pandas.read_csv(path, dtype={{{label.name!r}: str}})."
    )
