"""The labeled, partitioned sparse tensor."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from dask.delayed import Delayed

from daskhoals.data import display, export
from daskhoals.data.feature_attachment import attach_features
from daskhoals.data.feature_table import NO_FEATURES, Features, FeatureTable
from daskhoals.data.label_encoding import encode_combinations
from daskhoals.data.partitions import PartitionedCollection
from daskhoals.data.schema import Schema, as_list
from daskhoals.data.time_range import (
    ALL_TIMES,
    NO_TIMES,
    TimeSummary,
    find_time_range,
    merge_summaries,
    summarize_times,
    warn_about_outliers,
)
from daskhoals.data.timestamps import Duration, Time, parse_duration, parse_timestamp
from daskhoals.data.vocabulary import Vocabulary
from daskhoals.errors import InputError
from daskhoals.execution.factory import create_executor
from daskhoals.kernels import block_construction
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.combinations import match_combinations

if TYPE_CHECKING:
    import dask.dataframe as dd
    import scipy.sparse
    import sparse
    import xarray as xr

# The maximum age in half-lives. 2**-60 is far above the smallest float32, so an old event never
# underflows to an observed zero.
MAX_HALVINGS = 60


class Tensor:
    """A sparse user x item x context tensor with labeled modes, partitioned by user.

    Create one with ``read_csv``, ``read_parquet``, ``from_dataframe``, ``from_xarray`` or
    ``from_sparse``. A tensor is immutable, so its methods return new tensors. A *cell* is a
    stored entry, which aggregates the events that have the same user, item and context levels.

    Attributes
    ----------
    schema : Schema
        The options with which the events were read.
    labels : dict of str to pandas.Index
        The sorted IDs of each mode. The index of an ID is its *code*.
    combinations : numpy.ndarray of shape (n_combinations, n_context_modes)
        The int32 level codes of each context combination, in lexicographic order.
    nnz : int
        The number of cells.
    user_counts, item_counts, combination_counts : numpy.ndarray
        The number of cells of each user, item and context combination.
    bounds : numpy.ndarray of shape (npartitions + 1,)
        The user codes at which the partitions begin and end.
    time_range : tuple of int or None
        The times of the first and last event in Unix seconds. Outliers, such as one user's wrong
        clock or a placeholder in 1970, do not extend it.
    time_extremes : tuple of int
        The same times including outliers, or () without times.
    features : Features
        The attribute tables that ``with_features`` attached, as ``users`` and ``items``.

    Examples
    --------
    >>> import pandas as pd
    >>> events = pd.DataFrame({"user": [1, 1, 2], "item": ["a", "b", "a"]})
    >>> events["action"] = ["view", "buy", "view"]
    >>> tensor = dh.from_dataframe(events, context="action")
    >>> tensor.dims, tensor.shape, tensor.nnz
    (('user', 'item', 'action'), (2, 2, 2), 3)
    """

    def __init__(
        self,
        schema: Schema,
        labels: dict[str, pd.Index],
        combinations: np.ndarray,
        bounds: np.ndarray,
        events: PartitionedCollection,
        features: Features = NO_FEATURES,
    ) -> None:
        """Wrap the blocks in ``events``, in which a cell can repeat if they have times."""
        self.schema, self.labels = schema, labels
        self.combinations, self.bounds = combinations, bounds
        self.events, self.features = events, features
        self._cells = events.map(block_construction.merge_repeated_cells) if schema.time else events

        executor, blocks = self._cells.get_location()
        pairs = [list(pair) for pair in zip(blocks, events.get_handles(executor))]
        counts = executor.map(count_cells, pairs, self.shape[1], len(combinations))
        total = executor.gather(executor.tree_reduce(add_counts, counts))
        self.user_counts, self.item_counts = total.users, total.items
        self.combination_counts = total.combinations
        self.time_extremes = total.times.extremes
        self.time_range = find_time_range(total.times, self._summarize_times) or None
        self.has_positive_value = total.has_positive_value
        self.nnz = int(self.combination_counts.sum())

    def _summarize_times(self, bounds: tuple[int, ...]) -> TimeSummary:
        return merge_summaries(self.events.map(summarize_event_times, bounds).gather_values())

    @property
    def dims(self) -> tuple[str, ...]:
        """The names of the modes: user, item, and then the contexts."""
        return self.schema.dims

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of labels of each mode."""
        return tuple(len(self.labels[dim]) for dim in self.dims)

    @property
    def density(self) -> float:
        """The number of cells divided by the product of ``shape``."""
        return self.nnz / max(math.prod(self.shape), 1)

    @property
    def npartitions(self) -> int:
        """The number of partitions, each of which stores one range of users."""
        return len(self.bounds) - 1

    @property
    def implicit(self) -> bool:
        """Whether the values are implicit amounts rather than explicit ratings."""
        return self.schema.implicit

    @property
    def value_name(self) -> str | None:
        """The name of the value column, or None if each event counts as 1."""
        return self.schema.value_name

    @property
    def item_features(self) -> FeatureTable | None:
        """The attributes of the items by code, or None if there are none."""
        return self.features.items

    def with_features(
        self,
        items: object = None,
        users: object = None,
        text: str | Sequence[str] = (),
        tags: Mapping[str, str] | None = None,
    ) -> Tensor:
        """Attach tables that describe the items, the users or both.

        Splits and selections keep the tables. A second call adds rows and columns, and overwrites
        the values that it has. The first table with values in a column declares its name and type,
        to which later tables and filters are converted.

        Parameters
        ----------
        items, users : DataFrame or pyarrow.Table, optional
            A pandas, Dask, polars or Arrow table. The IDs are in the column or the index that has
            the name of the mode, and the rows of one ID are merged. The other columns can hold
            categories, Booleans, numbers, times, lists of tags, embeddings or free text, with
            missing values.
        text : str or list of str, default ()
            The columns that hold free text. Each value of another string column is one category.
        tags : mapping of str to str, optional
            The separator of each column that holds several tags in one string, as in
            ``{"genres": "|"}``. It also applies to later updates.

        Returns
        -------
        Tensor
            A tensor with the same events, whose labels include the IDs of the tables.

        Raises
        ------
        InputError
            If a table lacks the ID column, has a missing ID or conflicting values for one ID, or
            its IDs do not match those of the events, or `text` or `tags` names an invalid column.

        Examples
        --------
        >>> import pandas as pd
        >>> events = pd.DataFrame({"user": [1, 1, 2], "item": ["a", "b", "a"]})
        >>> catalog = pd.DataFrame({"item": ["a", "b", "c"], "brand": ["Acme", None, "Acme"]})
        >>> dh.from_dataframe(events).with_features(items=catalog).shape
        (2, 3)
        """
        labels, bounds, events, features = attach_features(self, users, items, as_list(text), tags)
        return Tensor(self.schema, labels, self.combinations, bounds, events, features)

    def to_delayed(self) -> list[Delayed]:
        """Return the computed partitions as Dask ``Delayed`` objects.

        Returns
        -------
        list of dask.delayed.Delayed
            One ``Cells`` block in CSR layout for each user range.

        Examples
        --------
        >>> import pandas as pd
        >>> events = pd.DataFrame({"user": [1, 1, 2], "item": ["a", "b", "a"]})
        >>> events["action"] = ["view", "buy", "view"]
        >>> tensor = dh.from_dataframe(events, context="action")
        >>> [len(block.compute().values) for block in tensor.to_delayed()]
        [3]
        """
        return self._cells.to_delayed()

    def get_partitions(self) -> list:
        """Return the partitions in the form that the active scheduler uses.

        Returns
        -------
        list
            One ``Cells`` block for each user range, or its future if a ``Client`` is active.

        Examples
        --------
        >>> import pandas as pd
        >>> events = pd.DataFrame({"user": [1, 1, 2], "item": ["a", "b", "a"]})
        >>> events["action"] = ["view", "buy", "view"]
        >>> tensor = dh.from_dataframe(events, context="action")
        >>> len(tensor.get_partitions())
        1
        """
        return self._cells.get_handles(create_executor(check_version=False))

    def gather_cells(self) -> Cells:
        """Concatenate all partitions in the memory of this process.

        Returns
        -------
        Cells
            One block in CSR layout, with a row for each user.

        Examples
        --------
        >>> import pandas as pd
        >>> events = pd.DataFrame({"user": [1, 1, 2], "item": ["a", "b", "a"]})
        >>> events["action"] = ["view", "buy", "view"]
        >>> tensor = dh.from_dataframe(events, context="action")
        >>> tensor.gather_cells().indptr.tolist()
        [0, 2, 3]
        """
        return block_construction.concatenate_block_stream(self._cells.iterate_values(), self.nnz)

    def map_blocks[Result](self, function: Callable[..., Result], *args: object) -> list[Result]:
        """Apply a function to the cells of each partition and gather the results.

        Parameters
        ----------
        function : callable
            Called as ``function(cells, *args)`` in the process that stores the partition.
        *args
            Further arguments of `function`, which are the same for every partition.

        Returns
        -------
        list
            The result for each partition.

        Examples
        --------
        >>> import pandas as pd
        >>> events = pd.DataFrame({"user": [1, 1, 2], "item": ["a", "b", "a"]})
        >>> events["action"] = ["view", "buy", "view"]
        >>> tensor = dh.from_dataframe(events, context="action")
        >>> tensor.map_blocks(lambda cells: float(cells.values.sum()))
        [3.0]
        """
        return self._cells.map(function, *args).gather_values()

    def map_events(self, function: Callable[..., Cells], *args: object) -> Tensor:
        """Transform the events of each partition into a new tensor.

        Parameters
        ----------
        function : callable
            Called as ``function(events, *args)``. It takes and returns a ``Cells`` block, in
            which a cell can repeat if the tensor has times.
        *args
            Further arguments of `function`, which are the same for every partition.

        Returns
        -------
        Tensor
            A tensor with the same labels and partition bounds.

        Examples
        --------
        >>> import pandas as pd
        >>> events = pd.DataFrame({"user": [1, 1, 2], "item": ["a", "b", "a"]})
        >>> events["action"] = ["view", "buy", "view"]
        >>> tensor = dh.from_dataframe(events, context="action")
        >>> doubled = tensor.map_events(lambda block: block._replace(values=2 * block.values))
        >>> doubled.to_pandas()["value"].tolist()
        [2.0, 2.0, 2.0]
        """
        events = self.events.map(function, *args)
        return Tensor(
            self.schema, self.labels, self.combinations, self.bounds, events, self.features
        )

    def match_combinations(self, levels: Mapping[str, object] | None) -> np.ndarray:
        """Find the context combinations that have the given levels.

        Parameters
        ----------
        levels : mapping or None
            One level or a list of levels for each context mode, such as ``{"action": "buy"}``.

        Returns
        -------
        numpy.ndarray of bool
            A mask over the rows of ``combinations``. It is all True if `levels` is None.

        Raises
        ------
        InputError
            If a mode or a level is unknown.

        Examples
        --------
        >>> import pandas as pd
        >>> events = pd.DataFrame({"user": [1, 1, 2], "item": ["a", "b", "a"]})
        >>> events["action"] = ["view", "buy", "view"]
        >>> tensor = dh.from_dataframe(events, context="action")
        >>> tensor.match_combinations({"action": "buy"}).tolist()
        [True, False]
        """
        by_axis = {
            self.get_context_axis(mode): codes
            for mode, codes in self._get_level_codes(levels).items()
        }
        return match_combinations(self.combinations, by_axis)

    def get_context_axis(self, mode: str) -> int:
        """Return the column of ``combinations`` that stores a context mode.

        Parameters
        ----------
        mode : str
            The name of a context mode.

        Returns
        -------
        int
            The index of `mode` among the context modes.

        Raises
        ------
        InputError
            If `mode` is not a context mode.

        Examples
        --------
        >>> import pandas as pd
        >>> events = pd.DataFrame({"user": [1, 1, 2], "item": ["a", "b", "a"]})
        >>> events["action"] = ["view", "buy", "view"]
        >>> tensor = dh.from_dataframe(events, context="action")
        >>> tensor.get_context_axis("action")
        0
        """
        if mode not in self.schema.context:
            raise InputError(
                f"{mode!r} is not a context mode. This tensor has {list(self.schema.context)}; "
                "name one of those, or read the events again with it in context=."
            )
        return self.schema.context.index(mode)

    def _get_level_codes(self, levels: Mapping[str, object] | None) -> dict[str, np.ndarray]:
        """Validate ``levels`` and return the sorted level codes of each mode in it."""
        if not isinstance(levels, Mapping | None):
            raise InputError(f"Give levels by mode, as in {{'action': 'buy'}}, not {levels!r}.")
        codes_by_mode = {}
        for mode, mode_levels in (levels or {}).items():
            self.get_context_axis(mode)
            mode_levels = as_list(mode_levels) or [None]
            codes = Vocabulary(self.labels[mode]).get_codes(mode_levels)
            if codes.min() < 0:
                raise InputError(
                    f"{mode_levels[codes.argmin()]!r} is not a level of {mode!r}. "
                    f"Choose from {self.labels[mode][:50].tolist()}."
                )
            codes_by_mode[mode] = np.unique(codes)
        return codes_by_mode

    def select(self, levels: Mapping[str, object] | None = None, **more: object) -> Tensor:
        """Keep only the cells that have the given context levels.

        Parameters
        ----------
        levels : mapping, optional
            One level or a list of levels for each context mode, such as ``{"action": "buy"}``.
        **more
            Further levels, with the mode as the keyword.

        Returns
        -------
        Tensor
            A tensor with the selected levels and all the user and item labels.

        Raises
        ------
        InputError
            If a mode or a level is unknown, or no cell matches.

        Examples
        --------
        >>> import pandas as pd
        >>> events = pd.DataFrame({"user": [1, 1, 2], "item": ["a", "b", "a"]})
        >>> events["action"] = ["view", "buy", "view"]
        >>> tensor = dh.from_dataframe(events, context="action")
        >>> tensor.select(action="buy").shape
        (2, 2, 1)
        """
        codes_by_mode = self._get_level_codes(levels) | self._get_level_codes(more)
        labels, combinations = dict(self.labels), self.combinations.copy()
        for mode, codes in codes_by_mode.items():
            axis = self.get_context_axis(mode)
            labels[mode], combinations[:, axis] = (
                labels[mode][codes],
                codes.searchsorted(combinations[:, axis]),
            )
        keep_mask = self.match_combinations(levels) & self.match_combinations(more)
        if not self.combination_counts[keep_mask].any():
            raise InputError(
                f"There are no rows in {dict(levels or {}, **more)}. Select other levels."
            )
        schema = self.schema
        if schema.wide in codes_by_mode:
            schema = schema._replace(wide_columns=tuple(labels[str(schema.wide)]))
        events = self.events.map(select_contexts, block_construction.renumber_kept_codes(keep_mask))
        return Tensor(schema, labels, combinations[keep_mask], self.bounds, events, self.features)

    def flatten(self, *modes: str) -> Tensor:
        """Drop context modes and merge the cells that then have the same coordinates.

        Parameters
        ----------
        *modes : str
            The context modes to drop. By default all are dropped.

        Returns
        -------
        Tensor
            A tensor in which merged amounts are summed and merged ratings are averaged.

        Raises
        ------
        InputError
            If a name in `modes` is not a context mode.

        Examples
        --------
        >>> import pandas as pd
        >>> events = pd.DataFrame({"user": [1, 1, 2], "item": ["a", "b", "a"]})
        >>> events["action"] = ["view", "buy", "view"]
        >>> tensor = dh.from_dataframe(events, context="action")
        >>> tensor.flatten().dims
        ('user', 'item')
        """
        dropped_axes = [self.get_context_axis(mode) for mode in modes or self.schema.context]
        axes = [axis for axis in range(len(self.schema.context)) if axis not in dropped_axes]
        context = tuple(self.schema.context[axis] for axis in axes)
        derived = tuple(mode for mode in self.schema.derived if mode in context)
        schema = self.schema._replace(context=context, derived=derived)
        if schema.wide not in context:
            schema = schema._replace(wide=None, wide_columns=())
        codes, combinations = encode_combinations(
            list(self.combinations.T[axes]), len(self.combinations)
        )
        labels = {dim: self.labels[dim] for dim in schema.dims}
        return Tensor(
            schema,
            labels,
            combinations,
            self.bounds,
            self.events.map(merge_contexts, codes),
            self.features,
        )

    def between(self, start: Time | None = None, end: Time | None = None) -> Tensor:
        """Keep only the events from `start` up to, but not including, `end`.

        Events without a time are dropped. An omitted bound is that of ``time_range``, so it drops
        outlying times.

        Parameters
        ----------
        start, end : str, datetime or float, optional
            The bounds of the period. Without an offset, they are in the tensor's time zone.

        Returns
        -------
        Tensor
            A tensor with the events of the period and all the labels.

        Raises
        ------
        InputError
            If the tensor has no times, a bound is invalid, or the period has no event.

        Examples
        --------
        >>> import pandas as pd
        >>> events = pd.DataFrame({"user": 1, "item": ["a", "b"]})
        >>> events["time"] = ["2024-03-01", "2024-04-01"]
        >>> tensor = dh.from_dataframe(events, time="time")
        >>> tensor.between("2024-03-01", "2024-04-01").to_pandas()["item"].tolist()
        ['a']
        """
        first, last = self.require_times("between")
        time_options = self.schema.timezone, self.schema.time_format
        period = self.map_events(
            select_period,
            first if start is None else parse_timestamp("start", start, *time_options),
            last + 1 if end is None else parse_timestamp("end", end, *time_options),
        )
        if not period.nnz:
            ends = " to ".join(str(np.datetime64(seconds, "s")) for seconds in (first, last))
            raise InputError(
                f"There is no event between start={start!r} and end={end!r}: the events run from "
                f"{ends} (UTC). Pass a period that contains some."
            )
        return period

    def decayed(self, half_life: Duration, now: Time | None = None) -> Tensor:
        """Weight each event by ``0.5 ** (age / half_life)``.

        Parameters
        ----------
        half_life : str, timedelta or float
            A duration such as ``"30D"``, or a number of seconds.
        now : str, datetime or float, optional
            The time at which the age is 0. It defaults to the end of ``time_range``. A later
            event has weight 1, and an event without a time has the weight of the oldest event.

        Returns
        -------
        Tensor
            A tensor with decayed amounts, or with time-weighted mean ratings.

        Raises
        ------
        InputError
            If the tensor has no times, or `half_life` or `now` is invalid.

        Examples
        --------
        >>> import pandas as pd
        >>> events = pd.DataFrame({"user": 1, "item": ["a", "b"]})
        >>> events["time"] = ["2024-03-01", "2024-03-31"]
        >>> tensor = dh.from_dataframe(events, time="time")
        >>> tensor.decayed("30D").to_pandas()["value"].tolist()
        [0.5, 1.0]
        """
        half_life_seconds = parse_duration("half_life", half_life)
        first, last = self.require_times("A half-life")
        if now is not None:
            last = parse_timestamp("now", now, self.schema.timezone, self.schema.time_format)
        events = self.events.map(decay_events, half_life_seconds, first, last)
        schema = self.schema._replace(is_decayed=True)
        return Tensor(schema, self.labels, self.combinations, self.bounds, events, self.features)

    def require_times(self, purpose: str) -> tuple[int, ...]:
        """Return ``time_range``, with a warning if any event is outside it.

        Parameters
        ----------
        purpose : str
            The operation that requires times, for the error message.

        Returns
        -------
        tuple of int
            The times of the first and last event in Unix seconds.

        Raises
        ------
        InputError
            If the tensor has no times.

        Examples
        --------
        >>> import pandas as pd
        >>> events = pd.DataFrame({"user": 1, "item": ["a", "b"]})
        >>> events["time"] = ["2024-03-01", "2024-03-31"]
        >>> tensor = dh.from_dataframe(events, time="time")
        >>> tensor.require_times("A split by time")
        (1709251200, 1711843200)
        """
        if self.time_range is None:
            raise InputError(f"{purpose} needs the events' times. Read them with time=.")
        warn_about_outliers(self.time_extremes, self.time_range)
        return self.time_range

    def require_training_data(self) -> None:
        """Check that a model can be fitted on this tensor.

        Raises
        ------
        InputError
            If there are no cells, or the values are implicit amounts and none is positive.

        Examples
        --------
        >>> import pandas as pd
        >>> events = pd.DataFrame({"user": [1, 1, 2], "item": ["a", "b", "a"]})
        >>> events["action"] = ["view", "buy", "view"]
        >>> tensor = dh.from_dataframe(events, context="action")
        >>> tensor.require_training_data()
        """
        if not self.nnz:
            raise InputError("The tensor has no rows. Fit on a tensor with at least one event.")
        if self.implicit and not self.has_positive_value:
            raise InputError(
                f"No cell has a positive {self.value_name or 'value'!r}, so the tensor shows no "
                "preference for any item. Check the sign of the amounts, leave out value= to "
                "count each row as 1, or pass the column as rating=."
            )

    def to_dataframe(self) -> "dd.DataFrame":
        """Convert the cells to a lazy Dask DataFrame.

        Returns
        -------
        dask.dataframe.DataFrame
            One row per cell, with a column for each mode, the value and, if present, the time.

        Examples
        --------
        >>> import pandas as pd
        >>> events = pd.DataFrame({"user": [1, 1, 2], "item": ["a", "b", "a"]})
        >>> events["action"] = ["view", "buy", "view"]
        >>> tensor = dh.from_dataframe(events, context="action")
        >>> tensor.to_dataframe().columns.tolist()
        ['user', 'item', 'action', 'value']
        """
        return export.to_dataframe(self.to_delayed(), self.schema, self.labels, self.combinations)

    def to_pandas(self) -> pd.DataFrame:
        """Convert the cells to a pandas DataFrame in the memory of this process.

        Returns
        -------
        pandas.DataFrame
            The rows and columns of ``to_dataframe``.

        Examples
        --------
        >>> import pandas as pd
        >>> events = pd.DataFrame({"user": [1, 1, 2], "item": ["a", "b", "a"]})
        >>> events["action"] = ["view", "buy", "view"]
        >>> tensor = dh.from_dataframe(events, context="action")
        >>> tensor.to_pandas()
           user item action  value
        0     1    b    buy    1.0
        1     1    a   view    1.0
        2     2    a   view    1.0
        """
        return export.to_frame(self.gather_cells(), self.schema, self.labels, self.combinations)

    def to_sparse(self) -> "sparse.COO":
        """Convert the tensor to a sparse array in the memory of this process.

        Returns
        -------
        sparse.COO
            The values, indexed by code. The fill value is 0 for amounts and NaN for ratings.

        Raises
        ------
        InputError
            If the product of ``shape`` does not fit in a signed 64-bit integer.

        Examples
        --------
        >>> import pandas as pd
        >>> events = pd.DataFrame({"user": [1, 1, 2], "item": ["a", "b", "a"]})
        >>> events["action"] = ["view", "buy", "view"]
        >>> tensor = dh.from_dataframe(events, context="action")
        >>> tensor.to_sparse().shape
        (2, 2, 2)
        """
        export.check_linear_index(self.shape)
        return export.to_coo(self.gather_cells(), self.combinations, self.shape, self.implicit)

    def to_scipy(self) -> "scipy.sparse.csr_array":
        """Convert ``flatten()`` to a user x item matrix in the memory of this process.

        Returns
        -------
        scipy.sparse.csr_array
            A copy of the values, indexed by code.

        Examples
        --------
        >>> import pandas as pd
        >>> events = pd.DataFrame({"user": [1, 1, 2], "item": ["a", "b", "a"]})
        >>> events["action"] = ["view", "buy", "view"]
        >>> tensor = dh.from_dataframe(events, context="action")
        >>> tensor.to_scipy().toarray().tolist()
        [[1.0, 1.0], [1.0, 0.0]]
        """
        matrix = self.flatten() if self.schema.context else self
        return export.to_scipy(matrix.gather_cells(), matrix.shape)

    def to_xarray(self) -> "xr.DataArray":
        """Convert the tensor to a lazy, labeled array.

        Returns
        -------
        xarray.DataArray
            The values, with one Dask chunk of type ``sparse.COO`` per partition.

        Raises
        ------
        InputError
            If the product of ``shape`` does not fit in a signed 64-bit integer.

        Examples
        --------
        >>> import pandas as pd
        >>> events = pd.DataFrame({"user": [1, 1, 2], "item": ["a", "b", "a"]})
        >>> events["action"] = ["view", "buy", "view"]
        >>> tensor = dh.from_dataframe(events, context="action")
        >>> tensor.to_xarray().dims
        ('user', 'item', 'action')
        """
        export.check_linear_index(self.shape)
        return export.to_xarray(
            self.to_delayed(), self.bounds, self.schema, self.labels, self.combinations
        )

    def __repr__(self) -> str:
        return display.format_text(self)

    def _repr_html_(self) -> str:
        return display.format_html(self)


def check_tensor(tensor: object) -> None:
    """Raise ``InputError`` unless ``tensor`` is a ``Tensor``."""
    if not isinstance(tensor, Tensor):
        raise InputError(
            f"Expected a Tensor, not a {type(tensor).__name__}. Make one with "
            "dh.from_dataframe, dh.read_csv, dh.read_parquet or dh.from_sparse."
        )


class CellCounts(NamedTuple):
    """The cell counts by code and the other statistics of one or more partitions."""

    users: np.ndarray
    items: np.ndarray
    combinations: np.ndarray
    times: TimeSummary
    has_positive_value: bool


def count_cells(
    cells_and_events: list[Cells], item_count: int, combination_count: int
) -> CellCounts:
    """Compute the statistics of one partition, given as ``[cells, events]``."""
    cells, events = cells_and_events
    return CellCounts(
        np.diff(cells.indptr),
        block_construction.count_codes(cells.items, item_count),
        block_construction.count_codes(cells.contexts, combination_count),
        summarize_event_times(events),
        bool(cells.values.max(initial=0) > 0),
    )


def summarize_event_times(events: Cells, bounds: tuple[int, ...] = ALL_TIMES) -> TimeSummary:
    """Summarize the times of one partition that are within `bounds`."""
    if events.times is None:
        return NO_TIMES
    users = events.compute_row_indices()
    return summarize_times(events.times, users, lambda user: events.start + user, bounds)


def add_counts(counts: list[CellCounts]) -> CellCounts:
    """Combine the statistics of consecutive partitions."""
    users, items, combinations, times, has_positive = zip(*counts)
    totals = reduce(np.add, items), reduce(np.add, combinations)
    return CellCounts(np.concatenate(users), *totals, merge_summaries(times), any(has_positive))


def select_contexts(events: Cells, codes: np.ndarray) -> Cells:
    """Replace each context code ``c`` with ``codes[c]``, and drop the events that get -1."""
    contexts = block_construction.translate_codes(codes, events.contexts)
    return block_construction.filter_cells(events._replace(contexts=contexts), contexts >= 0)


def merge_contexts(events: Cells, codes: np.ndarray) -> Cells:
    """Replace each context code ``c`` with ``codes[c]``, and merge duplicates without times."""
    merged = block_construction.recode_contexts(events, codes)
    return block_construction.merge_repeated_cells(merged) if events.times is None else merged


def select_period(events: Cells, start: int, end: int) -> Cells:
    """Keep the events with a time in ``[start, end)``."""
    assert events.times is not None
    return block_construction.filter_cells(events, (start <= events.times) & (events.times < end))


def decay_events(events: Cells, half_life: float, first: int, now: int) -> Cells:
    """Multiply amounts, or the weights of ratings, by ``0.5 ** (age / half_life)``."""
    assert events.times is not None
    halvings = (now - np.maximum(events.times, first)) / half_life
    decay_factors = np.exp2(-halvings.clip(0, MAX_HALVINGS)).astype(np.float32)
    if events.weights is None:
        return events._replace(values=events.values * decay_factors)
    return events._replace(weights=events.weights * decay_factors)
