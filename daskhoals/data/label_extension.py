"""Adding user and item labels that have no events, such as the IDs of an attribute table."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from daskhoals.data.ids import TEXT
from daskhoals.data.label_encoding import (
    LabelSpace,
    as_integers,
    from_index,
    to_index,
    unify_label_spaces,
)
from daskhoals.data.partitions import PartitionedCollection
from daskhoals.data.vocabulary import Vocabulary
from daskhoals.errors import InputError
from daskhoals.execution.local_executor import LocalExecutor
from daskhoals.kernels import block_construction
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import build_indptr
from daskhoals.kernels.item_lists import take_users


class ExtendedLabels(NamedTuple):
    """The sorted union of labels and IDs, with the int32 code in it of each label and each ID."""

    labels: pd.Index
    label_codes: np.ndarray
    id_codes: np.ndarray

    def reindex_rows(self, rows: np.ndarray) -> np.ndarray:
        """Move the `rows` of the old labels to their new codes. A new label gets zeros."""
        reindexed = np.zeros((len(self.labels), *rows.shape[1:]), rows.dtype)
        reindexed[self.label_codes] = rows
        return reindexed


def extend_labels(vocabulary: Vocabulary, ids: pd.Index) -> ExtendedLabels:
    """Add the distinct `ids` to `vocabulary`. Integer labels stay integers if all `ids` are."""
    labels, id_codes = vocabulary.labels, vocabulary.get_codes(ids).astype(np.int32)
    is_new = id_codes < 0
    if not is_new.any():
        return ExtendedLabels(labels, np.arange(len(labels), dtype=np.int32), id_codes)
    old, new = from_index(labels), from_index(ids[is_new])
    if pa.types.is_integer(old.type) and new.type == TEXT:
        new = as_integers(new, old.type)
    no_combinations = np.zeros((0, 0), np.int32)
    space, mappings = unify_label_spaces(
        [LabelSpace([part], no_combinations) for part in (old, new)]
    )
    label_codes, new_codes = (mapping.modes[0] for mapping in mappings)
    id_codes[~is_new], id_codes[is_new] = label_codes[id_codes[~is_new]], new_codes
    return ExtendedLabels(to_index(space.labels[0], str(labels.name)), label_codes, id_codes)


def check_id_type(vocabulary: Vocabulary, ids: pd.Index, parameter: str) -> None:
    """Raise ``InputError`` if adding `ids` would change the type of a model's numeric labels."""
    labels = vocabulary.labels
    if labels.dtype.kind not in "iuf" or not len(labels) or ids.dtype == labels.dtype:
        return
    new_ids = ids[vocabulary.get_codes(ids) < 0]
    extended = extend_labels(Vocabulary(labels[[0, -1]]), new_ids).labels
    if extended.dtype.kind not in ("f" if labels.dtype.kind == "f" else "iu"):
        is_integer = new_ids.astype(str).str.fullmatch(r"0|-?[1-9]\d{0,17}")
        example = new_ids[[is_integer.argmin()]].item()
        raise InputError(
            f"{parameter} has the {labels.name!r} {example!r}, but the model's IDs are numbers "
            f"such as {labels[:1].item()!r}, and adding it would change the type of all. Drop "
            f"its rows, or fit again with the column {labels.name!r} as strings."
        )


def invert_codes(codes: np.ndarray, code_count: int) -> np.ndarray:
    """Return the index in the distinct `codes` of each of `code_count` codes, or -1."""
    indices = np.full(code_count, -1)
    indices[codes] = np.arange(len(codes))
    return indices


def recode_items(events: Cells, codes: np.ndarray) -> Cells:
    """Replace each item code ``i`` with ``codes[i]``, and sort again if their order changes."""
    events = events._replace(items=block_construction.translate_codes(codes, events.items))
    if (np.diff(codes) >= 0).all():
        return events
    combination_codes = np.arange(events.contexts.max(initial=0) + 1, dtype=np.int32)
    return block_construction.recode_contexts(events, combination_codes)


def recode_users(
    events: PartitionedCollection, bounds: np.ndarray, codes: np.ndarray, user_count: int
) -> tuple[PartitionedCollection, np.ndarray]:
    """Move user ``u`` to ``codes[u]``, and return the events with their new partition bounds."""
    new_bounds = np.r_[0, np.sort(codes)[bounds[1:-1]], user_count].astype(bounds.dtype)
    if (np.diff(codes) > 0).all():
        return events.map(_insert_empty_users, codes, bounds, new_bounds), new_bounds
    # Integer IDs became strings, which sort differently, so users move between partitions.
    all_events = block_construction.concatenate_blocks(events.gather_values())
    sources = invert_codes(codes, user_count)
    blocks = [
        take_users(all_events, sources[start:stop])._replace(start=start)
        for start, stop in pairwise(new_bounds.tolist())
    ]
    return PartitionedCollection(LocalExecutor(), blocks), new_bounds


def _insert_empty_users(
    events: Cells, codes: np.ndarray, bounds: np.ndarray, new_bounds: np.ndarray
) -> Cells:
    partition_index = int(bounds.searchsorted(events.start))
    start, stop = new_bounds[partition_index : partition_index + 2].tolist()
    counts = np.zeros(stop - start, np.int64)
    counts[codes[events.start : events.stop] - start] = np.diff(events.indptr)
    return events._replace(start=start, indptr=build_indptr(counts))
