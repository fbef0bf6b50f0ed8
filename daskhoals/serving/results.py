"""Construction of the DataFrames that the inference methods return."""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray
from pandas.api.internals import create_dataframe_from_blocks

from daskhoals.model.type_aliases import IdArray


def to_frame(
    id_columns: Mapping[str, np.ndarray | ExtensionArray],
    result_columns: Mapping[str, np.ndarray | ExtensionArray],
) -> pd.DataFrame:
    """Join the columns in a DataFrame. A result column gets a ``_`` suffix if its name is used."""
    columns = dict(id_columns)
    for name, column in result_columns.items():
        while name in columns:
            name += "_"
        columns[name] = column
    # The DataFrame constructor would take a third of the time of a single-user request.
    blocks = []
    for index, column in enumerate(columns.values()):
        if type(column) is pd.arrays.NumpyExtensionArray:
            column = np.asarray(column)
        blocks.append(
            (column[None] if isinstance(column, np.ndarray) else column, np.array([index]))
        )
    return create_dataframe_from_blocks(
        blocks, pd.RangeIndex(len(column)), _get_column_index(*columns).view()
    )


@lru_cache
def _get_column_index(*names: str) -> pd.Index:
    return pd.Index(names)


def build_result_frame(
    request_columns: dict[str, IdArray],
    name: str,
    labels: pd.Index,
    top: tuple[np.ndarray, ...],
    cold: np.ndarray | None = None,
    extra_name: str = "propensity",
) -> pd.DataFrame:
    """Convert top-N arrays to a DataFrame with one row per recommendation.

    `top` holds the codes, the scores and optionally the column `extra_name`, each of shape
    (requests, n). The code -1 is padding. The others index `labels`, which form the column `name`.
    """
    codes, scores, *extra = top
    is_filled = codes >= 0
    rows, positions = is_filled.nonzero()
    id_columns = {key: column.take(rows) for key, column in request_columns.items()}
    id_columns[name + "_" * (name in id_columns)] = labels.array.take(codes[is_filled])
    result_columns = {"score": scores[is_filled], "rank": positions + 1}
    if cold is not None:
        result_columns["cold"] = cold[rows]
    if extra:
        result_columns[extra_name] = extra[0][is_filled]
    return to_frame(id_columns, result_columns)
