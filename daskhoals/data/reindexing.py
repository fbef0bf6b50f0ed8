"""Reading new events with a fitted model's schema, and merging their labels with the model's."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from daskhoals.data.encoded_batch import derive_context
from daskhoals.data.io.dataframe import get_column_names, read_frame, to_arrow
from daskhoals.data.io.parsing import read_times
from daskhoals.data.label_encoding import (
    MISSING,
    TEXT,
    IndexMapping,
    LabelSpace,
    as_integers,
    combine_chunks,
    find_similar_levels,
    from_index,
    to_index,
    unify_label_spaces,
)
from daskhoals.data.schema import Schema, has_column
from daskhoals.data.shuffle import warn_about_similar_levels
from daskhoals.data.tensor import Tensor
from daskhoals.data.timestamps import check_unix_times, find_time_extremes
from daskhoals.errors import InputError
from daskhoals.execution.scheduler import ignore_client
from daskhoals.kernels import block_construction
from daskhoals.kernels.cells import Cells


class MergedLabels(NamedTuple):
    """The union of two label spaces, with the mappings from the old and the new codes into it."""

    labels: dict[str, pd.Index]
    combinations: np.ndarray
    old: IndexMapping
    new: IndexMapping


def read_with_schema(schema: Schema, frame: object) -> Tensor:
    """Read a table with the options in ``schema``, allowing optional columns to be missing.

    The amount is optional, and so is the time unless a mode must be derived from it. A wide
    table can also be passed in long form. A compatible tensor is returned unchanged.
    """
    if isinstance(frame, Tensor):
        _check_compatible(schema, frame.schema)
        _check_derived_levels(schema, frame)
        return frame
    column_names = get_column_names(frame)
    if schema.wide and has_column(column_names, schema.wide):
        schema = schema._replace(wide=None, wide_columns=())
    elif wide_columns := tuple(
        name for name in schema.wide_columns if has_column(column_names, name)
    ):
        schema = schema._replace(wide_columns=wide_columns)
    if schema.implicit and not schema.wide and not has_column(column_names, schema.value_name):
        schema = schema._replace(value_name=None)
    table_schema = schema._replace(derived=_select_derived_modes(schema, column_names))
    if not table_schema.derived and not has_column(column_names, schema.time):
        table_schema = table_schema._replace(time=None)
    if missing := [name for name in table_schema.columns if not has_column(column_names, name)]:
        fields = ", ".join(f"{name!r}: ..." for name in dict.fromkeys([schema.item, *missing]))
        raise InputError(
            f"The events have no column {missing[0]!r}, which the model was fitted with. Pass a "
            f"table with that column, or one dict for each event, as in [{{{fields}}}]."
        )
    with ignore_client():  # The model is in this process, so its events need no cluster.
        tensor = read_frame(frame, table_schema, {}, None)
    _check_derived_levels(schema, tensor)
    return tensor


def _select_derived_modes(schema: Schema, columns: Sequence) -> tuple[str, ...]:
    """Return the modes to derive from the time, which overrides their own columns as in a fit."""
    if has_column(columns, schema.time):
        return schema.derived
    return tuple(mode for mode in schema.derived if not has_column(columns, mode))


def _check_derived_levels(schema: Schema, tensor: Tensor) -> None:
    """Reject a level that the time cannot give, in a mode that the model derives from the time."""
    for mode in schema.derived:
        if mode in tensor.schema.context and mode not in tensor.schema.derived:
            levels = schema.get_derived_levels(mode)
            valid = {MISSING, *map(str, levels)}
            for level in tensor.labels[mode]:
                if str(level) not in valid:
                    raise InputError(
                        f"{level!r} is not a level of {mode!r}, which the model derives from "
                        f"{schema.time!r}. Pass that column, or levels from {list(levels[:24])}."
                    )


def _check_compatible(schema: Schema, other: Schema) -> None:
    """Raise ``InputError`` if the modes, feedback type, time zone or time bins differ."""

    def describe_schema(schema: Schema) -> str:
        return f"{'implicit feedback' if schema.implicit else 'ratings'} over {schema.dims}"

    if describe_schema(schema) != describe_schema(other):
        raise InputError(
            f"The model was fitted on {describe_schema(schema)}, but this tensor holds "
            f"{describe_schema(other)}. Read both with the same options, or pass the events as a "
            f"DataFrame."
        )
    zones_differ = schema.derived and other.derived and schema.timezone != other.timezone
    both_binned = "bin" in schema.derived and "bin" in other.derived
    bins_differ = (schema.n_bins, schema.bin_range) != (other.n_bins, other.bin_range)
    if zones_differ or (both_binned and bins_differ):
        raise InputError(
            "This tensor's time zone or time bins differ from the model's. Pass the events as a "
            "DataFrame, which is read with the model's options."
        )


def get_context_columns(schema: Schema, frame: pd.DataFrame) -> dict[str, pd.Series | pd.Index]:
    """Return the level of each row for the modes that ``frame`` has or can derive from a time."""
    columns = {mode: frame[mode] for mode in schema.context if mode in frame.columns}
    derived = _select_derived_modes(schema, list(frame.columns))
    if derived and schema.time and schema.time in frame.columns:
        times = combine_chunks(to_arrow(frame[schema.time], schema.time, schema))
        seconds = read_times(times, schema, lambda row: f"row {frame.index[row]}")
        if schema.time_format is None:
            check_unix_times(find_time_extremes(times, seconds), schema.time)
        for mode in derived:
            codes, levels = derive_context(mode, seconds, schema)
            columns[mode] = to_index(levels, mode).take(codes)
    return columns


def _create_label_space(labels: Mapping[str, pd.Index], combinations: np.ndarray) -> LabelSpace:
    return LabelSpace([from_index(index) for index in labels.values()], combinations)


def merge_labels(
    labels: Mapping[str, pd.Index], combinations: np.ndarray, tensor: Tensor
) -> MergedLabels:
    """Merge a tensor's labels into ``labels``. Integer IDs stay integers if all new IDs are."""
    old, new = (
        _create_label_space(labels, combinations),
        _create_label_space(tensor.labels, tensor.combinations),
    )
    for axis, (old_labels, new_labels) in enumerate(zip(old.labels, new.labels)):
        if pa.types.is_integer(old_labels.type) and new_labels.type == TEXT:
            new.labels[axis] = as_integers(new_labels, old_labels.type)
    space, index_mappings = unify_label_spaces([old, new])
    for axis, mode in list(enumerate(labels))[2:]:
        # The reader has already warned about the spellings within the tensor.
        if len(space.labels[axis]) > len(old.labels[axis]) and not find_similar_levels(
            new.labels[axis]
        ):
            warn_about_similar_levels(mode, space.labels[axis])
    merged = {dim: to_index(mode_labels, dim) for dim, mode_labels in zip(labels, space.labels)}
    return MergedLabels(merged, space.combinations, *index_mappings)


def merge_cells(sources: Sequence[tuple[Cells, IndexMapping]], user_count: int) -> Cells:
    """Recode cells and merge them into one block of all users. A code of -1 drops its cells."""
    return block_construction.merge_repeated_cells(recode_cells(sources, user_count))


def recode_cells(sources: Sequence[tuple[Cells, IndexMapping]], user_count: int) -> Cells:
    """Do the same as `merge_cells`, but leave entries with equal coordinates side by side."""
    has_times = any(cells.times is not None for cells, _ in sources)
    event_batches = []
    for cells, (modes, combinations) in sources:
        times = cells.times
        if has_times and times is None:
            times = np.full(len(cells.items), block_construction.NO_TIME)
        users = np.repeat(modes[0][cells.start : cells.stop], np.diff(cells.indptr))
        codes = [users, combinations[cells.contexts], modes[1][cells.items]]
        fields = [mode_codes.astype(np.int32, copy=False) for mode_codes in codes]
        fields += [cells.values, cells.weights, times]
        if min(mode_codes.min(initial=0) for mode_codes in codes) < 0:
            fields = block_construction.take_array_rows(
                fields, np.flatnonzero(np.minimum.reduce(codes) >= 0)
            )
        event_batches.append(block_construction.Events(*fields))
    return block_construction.sort_events_into_block(event_batches, 0, int(user_count))
