"""The comparison of two tables of recommendations, which needs no test events."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from daskhoals.data.schema import find_columns
from daskhoals.errors import InputError
from daskhoals.evaluation.external_lists import check_scalar_ids
from daskhoals.model.inputs import convert_to_pandas
from daskhoals.model.type_aliases import Table
from daskhoals.serving.filters import factorize_ids


def compare_lists(
    old_lists: Table, new_lists: Table, *, user: str = "user", item: str = "item"
) -> dict[str, float]:
    """Measure how new recommendation lists differ from old ones, and how concentrated they are.

    Parameters
    ----------
    old_lists, new_lists : DataFrame
        Tables with one row per listed item. All rows of a user form one list.
    user, item : str
        The names of the two ID columns.

    Returns
    -------
    dict of str to float
        Shares from 0 to 1. ``overlap`` is the mean, over the users of both tables, of the common
        items divided by the length of the longer list, or 0 without such users. ``coverage`` is the
        share of the items of both tables that the new lists contain. ``top_item_share`` is the
        share of the new lists that contain their most listed item. ``old_coverage`` and
        ``old_top_item_share`` describe the old lists likewise. ``unknown_item_share`` is the share
        of the new entries whose item is in no old list.

    Raises
    ------
    InputError
        If a table is empty, lacks a column, or does not have one item per row.

    Examples
    --------
    >>> import pandas as pd
    >>> old_lists = pd.DataFrame({"user": [1, 1], "item": ["a", "b"]})
    >>> dh.compare_lists(old_lists, old_lists.assign(item=["a", "c"]))["overlap"]
    0.5
    """
    old = read_list_columns(old_lists, "old_lists", [user, item]).drop_duplicates()
    new = read_list_columns(new_lists, "new_lists", [user, item]).drop_duplicates()
    old_pairs, new_pairs = {}, {}
    for name in (user, item):
        # Vocabulary matches 17 with "17", as the two tables can come from different file formats.
        vocabulary, old_pairs[name] = factorize_ids(old[name], legacy=False)
        new_pairs[name] = vocabulary.get_codes(new[name])
    old_codes, new_codes = pd.DataFrame(old_pairs), pd.DataFrame(new_pairs)
    lengths = pd.concat([codes[user].value_counts() for codes in (old_codes, new_codes)], axis=1)
    lengths = lengths.dropna().max(axis=1)
    overlaps = old_codes.merge(new_codes)[user].value_counts().div(lengths).fillna(0)
    is_unknown = new_pairs[item] < 0
    item_count = old[item].nunique() + new[item][is_unknown].nunique()
    return {
        "overlap": float(overlaps.mean()) if len(overlaps) else 0.0,
        "coverage": new[item].nunique() / item_count,
        "old_coverage": old[item].nunique() / item_count,
        "top_item_share": int(new[item].value_counts().max()) / new[user].nunique(),
        "old_top_item_share": int(old[item].value_counts().max()) / old[user].nunique(),
        "unknown_item_share": float(is_unknown.mean()),
    }


def read_list_columns(table: Any, name: str, columns: Sequence[str]) -> pd.DataFrame:
    """Return the ID `columns` of the lists in the parameter `name`, without incomplete rows."""
    frame = convert_to_pandas(table, name)
    indices = find_columns(columns, {}, frame.columns.tolist(), name)
    frame = frame.iloc[:, list(indices.values())].set_axis(list(indices), axis=1).dropna()
    check_scalar_ids(frame, columns)
    if frame.empty:
        raise InputError(f"{name} has no rows with {list(columns)}. Pass one row per listed item.")
    return frame
