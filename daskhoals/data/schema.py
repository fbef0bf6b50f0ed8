"""The roles of the columns in a table of events."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from daskhoals.data.timestamps import CALENDAR, check_timezone
from daskhoals.errors import InputError

# The maximum number of modes, which keeps a tensor within NumPy's limit on dimensions.
MAX_MODES = 32
# Every time bin is a label with a factor row, even if it is empty, so their number is limited.
MAX_BINS = 100_000

type ColumnKey = str | int  # The name or index of a column.
type ColumnKeys = ColumnKey | Iterable[ColumnKey]


class Schema(NamedTuple):
    """The options with which a tensor was read.

    A fitted model keeps the schema of its training tensor to read new events in the same way.

    Attributes
    ----------
    user, item : str
        The names of the user and item columns.
    context : tuple of str
        The names of the context modes.
    implicit : bool
        Whether the values are implicit amounts rather than explicit ratings.
    value_name, time : str or None
        The names of the value and time columns.
    wide : str or None
        The mode whose levels are the value columns of a wide table.
    wide_columns : tuple of str
        The value columns of a wide table.
    derived : tuple of str
        The context modes that are derived from the time.
    timezone : str
        The time zone of derived modes and of times without an offset.
    time_format : str or None
        The ``strptime`` format or the unit of the time column.
    n_bins : int
        The number of time bins, or 0.
    bin_range : tuple of int
        The first and last Unix second that the bins cover.
    is_decayed : bool
        Whether the values are weighted by age. Only ``Tensor.decayed`` sets it.
    legacy_id_modes : tuple of str
        The modes whose labels use the string forms of older saved models.

    Examples
    --------
    >>> schema = dh.data.Schema("user", "item", context=("weekend",), time="time")
    >>> schema.dims
    ('user', 'item', 'weekend')
    """

    user: str
    item: str
    context: tuple[str, ...] = ()
    implicit: bool = True
    value_name: str | None = None
    time: str | None = None
    wide: str | None = None
    wide_columns: tuple[str, ...] = ()
    derived: tuple[str, ...] = ()
    timezone: str = "UTC"
    time_format: str | None = None
    n_bins: int = 0
    bin_range: tuple[int, ...] = ()
    is_decayed: bool = False
    legacy_id_modes: tuple[str, ...] = ()

    @property
    def dims(self) -> tuple[str, ...]:
        """The names of the modes: user, item, and then the contexts."""
        return (self.user, self.item, *self.context)

    @property
    def id_columns(self) -> list[str]:
        """The modes whose labels are read from a column."""
        return [dim for dim in self.dims if dim != self.wide and dim not in self.derived]

    @property
    def value_columns(self) -> list[str]:
        """The columns that contain amounts or ratings."""
        return list(self.wide_columns) or ([self.value_name] if self.value_name else [])

    @property
    def columns(self) -> list[str]:
        """All the columns that a reader loads."""
        times = [self.time] if self.time else []
        return list(dict.fromkeys(self.id_columns + self.value_columns + times))

    def get_derived_levels(self, mode: str) -> Sequence:
        """Return all possible levels of a mode that is derived from the time.

        Parameters
        ----------
        mode : str
            A calendar mode such as ``"weekday"``, or ``"bin"``.

        Returns
        -------
        sequence
            The levels in chronological order.

        Examples
        --------
        >>> schema = dh.data.Schema("user", "item", context=("weekend",), time="time")
        >>> schema.get_derived_levels("weekend")
        ['weekday', 'weekend']
        """
        return CALENDAR[mode].levels if mode in CALENDAR else range(self.n_bins)

    def unused_name(self, name: str) -> str:
        """Return a column name that differs from those of the modes and the time.

        Parameters
        ----------
        name : str
            The preferred name.

        Returns
        -------
        str
            `name`, with underscores appended until it is unique.

        Examples
        --------
        >>> schema = dh.data.Schema("user", "item", context=("weekend",), time="time")
        >>> schema.unused_name("item")
        'item_'
        """
        while name in (*self.dims, self.time):
            name += "_"
        return name


def as_list(value: object) -> list:
    """Convert None, a scalar or an iterable to a list. A string is a scalar."""
    if value is None:
        return []
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        return [value]
    return list(value)


def make_schema(
    user: ColumnKey = "user",
    item: ColumnKey = "item",
    context: ColumnKeys | None = (),
    value: ColumnKeys | None = None,
    rating: ColumnKeys | None = None,
    time: ColumnKey | None = None,
    wide: str = "action",
    timezone: str = "UTC",
    time_format: str | None = None,
) -> tuple[Schema, dict[str, int]]:
    """Validate a reader's options and create its schema.

    The second result maps the generated name of each column that was given by index to that
    index.
    """
    if value is not None and rating is not None:
        raise InputError(
            "Pass value= (implicit amounts, summed) or rating= (explicit, averaged), not both."
        )
    column_indices: dict[str, int] = {}

    def resolve_name(column: Any, role: str, default: str | None = None) -> str:
        if isinstance(column, str) and column:
            return column
        if isinstance(column, bool) or not hasattr(column, "__index__") or column < 0:
            raise InputError(f"{role}= takes a column's name or position, not {column!r}.")
        column_indices[default or f"column{column}"] = int(column)
        return default or f"column{column}"

    fields: dict[str, Any] = {"timezone": check_timezone(timezone), "time_format": time_format}
    if time is not None:
        fields["time"] = resolve_name(time, "time", "time")
    modes = []
    for column in as_list(context):
        mode = _parse_derived_mode(resolve_name(column, "context"), fields)
        modes.append(mode or resolve_name(column, "context"))

    role, value_columns = ("value", value) if rating is None else ("rating", rating)
    if isinstance(value_columns, Iterable) and not isinstance(value_columns, str):
        columns = tuple(resolve_name(column, role) for column in value_columns)
        if not columns:
            raise InputError(f"{role}= is an empty list. Name the columns, or leave it out.")
        modes.append(resolve_name(wide, "wide"))
        fields.update(wide=modes[-1], wide_columns=columns, value_name=role)
    elif value_columns is not None:
        fields["value_name"] = resolve_name(value_columns, role, role)

    user, item = resolve_name(user, "user", "user"), resolve_name(item, "item", "item")
    schema = Schema(user, item, tuple(modes), rating is None, **fields)
    _check_names(schema)
    return schema, column_indices


def _parse_derived_mode(column: str, fields: dict[str, Any]) -> str | None:
    """Parse a context such as ``time.weekday``, record it in ``fields`` and return its mode.

    The result is None for an ordinary column.
    """
    source, _, mode = column.rpartition(".")
    if source not in (fields.get("time"), "time"):
        return None
    if bins := re.fullmatch(r"bins\((\d+)\)", mode):
        mode, fields["n_bins"] = "bin", int(bins[1])
        if not 1 <= fields["n_bins"] <= MAX_BINS:
            raise InputError(f"{column!r}: the number of bins must be from 1 to {MAX_BINS:,}.")
    elif mode not in CALENDAR:
        options = [f"{source}.{option}" for option in [*CALENDAR, "bins(10)"]]
        raise InputError(f"{column!r} cannot be derived from a time. Choose from {options}.")
    fields.setdefault("time", source)
    fields["derived"] = (*fields.get("derived", ()), mode)
    return mode


def _check_names(schema: Schema) -> None:
    """Raise ``InputError`` if there are too many modes or a column has two roles."""
    if len(schema.dims) > MAX_MODES:
        raise InputError(
            f"A tensor has at most {MAX_MODES} modes, and this one would have "
            f"{len(schema.dims)}. Leave out or combine some context columns."
        )
    names = [*schema.dims, *schema.value_columns, *as_list(schema.time)]
    if schema.wide and schema.value_name not in schema.wide_columns:
        names.append(schema.value_name)
    for name in names:
        if names.count(name) > 1:
            raise InputError(
                f"{name!r} is used twice among user=, item=, context=, value=, rating=, time= "
                "and wide=. Use a different column for each parameter."
            )


def find_columns(
    names: Iterable[str], column_indices: dict[str, int], available_columns: Sequence, source: str
) -> dict[str, int]:
    """Map each of ``names`` to its index in ``available_columns``.

    Without an exact match, case and surrounding whitespace are ignored. ``column_indices`` has
    the columns that were given by index, and ``source`` names the table in error messages.
    """
    indices_by_name: dict[str, int] = {}
    for name in names:
        key = column_indices.get(name, name)
        matches = [i for i, column in enumerate(available_columns) if column == key]
        if not matches and name in column_indices:
            matches = (
                [column_indices[name]] if column_indices[name] < len(available_columns) else []
            )
        elif not matches:
            matches = [
                i
                for i, column in enumerate(available_columns)
                if _normalize_column_name(column) == _normalize_column_name(name)
            ]
        if not matches:
            raise InputError(
                f"{source} has no column {key!r}; its columns are {str(available_columns)[:500]}. "
                f"Name yours with user=, item=, context=, value=, rating= and time=."
            )
        if len(matches) > 1:
            raise InputError(f"{source} has {len(matches)} columns named {key!r}. Rename one.")
        if matches[0] in indices_by_name.values():
            raise InputError(f"The column {key!r} is used twice. Pass it to one parameter only.")
        indices_by_name[name] = matches[0]
    return indices_by_name


def _normalize_column_name(column: object) -> str:
    return str(column).strip().casefold()


def has_column(available_columns: Sequence, name: str | None) -> bool:
    """Return whether ``name`` is a column, ignoring case and surrounding whitespace."""
    return name is not None and _normalize_column_name(name) in map(
        _normalize_column_name, available_columns
    )
