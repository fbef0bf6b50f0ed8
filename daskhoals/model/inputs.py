"""Validation of the IDs and tables that callers pass to the inference methods."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeIs, cast

import numpy as np
import pandas as pd

from daskhoals.data import Vocabulary
from daskhoals.data.ids import BINARY_TYPES
from daskhoals.data.schema import find_columns, has_column
from daskhoals.errors import InputError
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.type_aliases import IdArray, Ids, Table


def as_ids(ids: Any, name: str) -> list[Hashable] | IdArray:
    """Convert one ID, or a collection from any supported library, to a list or a 1-D array.

    `name` is the parameter name for error messages.
    """
    if hasattr(ids, "compute"):
        ids = ids.compute()
    if isinstance(ids, pd.Series | pd.Index):
        ids = ids.array
    if ids is None or isinstance(ids, Mapping) or getattr(ids, "ndim", 1) > 1:
        raise InputError(f"{name} takes an id or a list of ids, not a {type(ids).__name__}.")
    if isinstance(ids, np.ndarray | pd.api.extensions.ExtensionArray):
        return ids if ids.ndim else [ids[()]]
    if isinstance(ids, (str, *BINARY_TYPES)) or not isinstance(ids, Iterable):
        return [ids]
    if str(getattr(ids, "dtype", "")).startswith(("Datetime", "Duration", "Float32")):
        # Iteration would change the precision of a Polars Series.
        return cast(Any, ids).to_pandas().array
    ids = ids.to_pylist() if hasattr(ids, "to_pylist") else list(ids)
    if ids and isinstance(ids[0], Iterable) and not isinstance(ids[0], (str, tuple, *BINARY_TYPES)):
        raise InputError(f"{name} takes a flat list of ids, but holds {ids[0]!r}.")
    return ids


def as_column(ids: list[Hashable] | IdArray) -> IdArray:
    """Convert IDs to an array without coercion; pandas would turn ``[7, None]`` into floats."""
    if not isinstance(ids, list):
        return ids
    id_types = set(map(type, ids))
    if len(id_types) > 1 or id_types & {tuple, bytearray, memoryview}:
        return np.fromiter(ids, object, len(ids))
    return pd.array(ids, dtype="str") if id_types == {str} else pd.Index(ids).array


def collect_columns(
    records: Mapping[str, object] | Sequence[object], name: str
) -> dict[str, list[Hashable] | IdArray]:
    """Convert a dict of columns, or one dict per row, to columns of equal length.

    A scalar in a dict of columns applies to every row. `name` is the parameter name for errors.
    """
    columns: dict[str, Any] = {}
    if isinstance(records, Mapping):
        for key, values in records.items():
            if pd.api.types.is_list_like(values) and not isinstance(values, BINARY_TYPES):
                columns[key] = as_ids(values, f"{name}[{key!r}]")
        lengths = {key: len(values) for key, values in columns.items()}
        if len(set(lengths.values())) > 1:
            raise InputError(f"The lists in {name} have the lengths {lengths}. Make them equal.")
        row_count = max(lengths.values(), default=1)
        columns = {key: columns.get(key, [value] * row_count) for key, value in records.items()}
    else:
        rows = [row for row in records if isinstance(row, Mapping)]
        if len(rows) < len(records):
            raise InputError(f"{name} mixes dicts with other values. Pass a dict for every event.")
        keys = dict.fromkeys(key for row in rows for key in row)
        columns = {key: [row.get(key) for row in rows] for key in keys}
    return columns


def is_table(value: object) -> TypeIs[Table]:
    return hasattr(value, "columns")


def convert_to_pandas(table: Any, name: str) -> pd.DataFrame:
    """Convert the table in the parameter `name` to pandas."""
    if not isinstance(table, pd.DataFrame):
        if hasattr(table, "compute"):
            table = table.compute()
        elif hasattr(table, "to_pandas"):  # By default one null turns integer IDs into floats.
            table = table.to_pandas(integer_object_nulls=True)
    if not isinstance(table, pd.DataFrame):
        raise InputError(f"{name} takes a DataFrame, not a {type(table).__name__}.")
    return table


def as_frame(model: FittedModel, table: Any, name: str, required: Iterable[str]) -> pd.DataFrame:
    """Convert `table` to pandas, and match its columns to the model's as the readers do.

    Raise ``InputError``, naming the parameter `name`, if a column in `required` is missing.
    """
    table = convert_to_pandas(table, name)
    table_columns = table.columns.tolist()
    for column in required:
        if not has_column(table_columns, column):
            raise InputError(
                f"{name} has no column {column!r}; its columns are {str(table_columns)[:500]}. "
                "Use the names that the model was fitted with."
            )
    model_columns = (*model.dims, model.schema.time)
    expected_columns = [
        column for column in model_columns if column and has_column(table_columns, column)
    ]
    indices = find_columns(expected_columns, {}, table_columns, name)
    if all(table_columns[index] == column for column, index in indices.items()):
        return table
    return table.rename(columns={table_columns[index]: column for column, index in indices.items()})


def build_id_mask(vocabulary: Vocabulary, ids: Ids, name: str) -> np.ndarray:
    """Return a boolean mask of the labels of `vocabulary` that occur in `ids`."""
    codes = vocabulary.get_codes(as_ids(ids, name))
    mask = np.zeros(len(vocabulary), bool)
    mask[codes[codes >= 0]] = True
    return mask


def get_known_codes(
    vocabulary: Vocabulary,
    has_interactions: np.ndarray,
    ids: Ids,
    name: str,
    skip_unknown: bool = False,
) -> tuple[IdArray, np.ndarray]:
    """Return `ids` as a column, and their codes. Raise ``InputError`` if any has no events.

    With `skip_unknown`, such IDs are dropped, and the error is raised only if none remains.
    """
    ids = as_column(as_ids(ids, name))
    codes = vocabulary.get_codes(ids)
    unknown = codes < 0
    unknown[~unknown] = ~has_interactions[codes[~unknown]]
    if skip_unknown and not unknown.all():
        return ids[~unknown], codes[~unknown]
    if unknown.any():
        examples = [
            label.item() if isinstance(label, np.number | np.str_) else label
            for label in ids[unknown][:5]
        ]
        raise InputError(
            f"The model has no events of {name} {examples}. Pass IDs that occur in its events, or "
            "add events of these with update."
        )
    return ids, codes
