"""The types of the arguments that the inference methods accept."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Protocol

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

# One user or item ID, or a one-dimensional collection of IDs.
type Ids = Hashable | Iterable[Hashable]
# IDs after validation, as a column of a result.
type IdArray = np.ndarray | ExtensionArray
# One event as a dict, a dict of columns, or a collection of events as dicts.
type Records = Mapping[str, object] | Iterable[Mapping[str, object]]
# For each context mode, one level, several levels, or a weight for each level.
type ContextSpec = Mapping[str, Hashable | Iterable[Hashable] | Mapping[Hashable, float]] | None
# The seen items to exclude: "context", "all", those seen in the given levels, or None.
type ExcludeSpec = str | ContextSpec
# The minimum score of a candidate, by context mode and level.
type FloorSpec = Mapping[str, Mapping[Hashable, float]] | None
# For each item attribute, a value, a collection of values, or a slice as a closed range.
type WhereSpec = Mapping[str, object] | None
# For each item attribute, the maximum number of items in a list that share a value.
type LimitSpec = Mapping[str, int] | None
# The boost of each item by its ID, or the name of a numeric item attribute.
type BoostSpec = pd.Series | Mapping[Hashable, float] | str | None


class Table(Protocol):
    """A pandas, Dask or Polars DataFrame, or an Arrow table."""

    @property
    def columns(self) -> object: ...
