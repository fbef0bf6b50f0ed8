"""Selection of context combinations by their levels."""

from collections.abc import Mapping, Sequence

import numpy as np


def match_combinations(
    combinations: np.ndarray, level_codes: Mapping[int, Sequence[int] | np.ndarray]
) -> np.ndarray:
    """A mask of the rows of ``combinations`` that have one of the given levels on every given axis.

    ``level_codes`` maps a column of ``combinations`` to level codes, of which -1 matches no row.
    """
    matches = np.ones(len(combinations), bool)
    for axis, codes in level_codes.items():
        column = combinations[:, axis]
        # A lookup table is faster than np.isin on a request's few rows. Its last entry is for -1.
        selected = np.zeros(max(int(column.max(initial=0)), max(codes, default=0)) + 2, bool)
        selected[codes] = True
        matches &= selected[column]
    return matches
