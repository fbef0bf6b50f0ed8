"""The descriptions of the parameters that the readers have in common."""

from daskhoals.docstrings import share_parameters

document_reader = share_parameters("""
path : str, path-like or list
    A file, directory, glob pattern or fsspec URL, or a list of them.
user : str or int, default "user"
    The name or index of the user column. A row without a user is dropped with a warning.
item : str or int, default "item"
    The name or index of the item column. A row without an item is dropped with a warning.
context : str, int or list, default ()
    The columns that become context modes. A missing value is the level ``"(missing)"``.
    ``"time.time_of_day"``, ``"time.hour"``, ``"time.weekday"``, ``"time.weekend"``,
    ``"time.month"``, ``"time.season"`` and ``"time.bins(10)"`` derive a mode from the time.
value : str, int or list, optional
    A column of implicit amounts, which are summed within a cell. By default each row counts
    as 1.
rating : str, int or list, optional
    A column of explicit ratings, which are averaged within a cell. It excludes `value`.
time : str or int, optional
    A column of datetimes, periods, Unix times, or dates as unambiguous text.
wide : str, default "action"
    If `value` or `rating` is a list of columns, the name of the mode whose levels they
    become.
timezone : str, default "UTC"
    The time zone of derived contexts and of times without an offset.
time_format : str, optional
    A ``strptime`` format, the unit of Unix times ("s", "ms", "us" or "ns"), or "excel".
npartitions : int, optional
    The number of user ranges. By default it depends on the data size and the thread count.
implicit : bool, optional
    Whether the values are amounts rather than ratings. By default they are ratings if missing
    entries are NaN or masked.
storage_options : dict, optional
    Options for the fsspec file system.
encoding : str, default "utf-8"
    The name of a Python text codec, such as "cp1252" or "utf-16".
na_values : str or sequence of str, optional
    Strings such as "NA" that denote a missing ID, context level or time. A common marker among
    numeric user or item IDs raises an error, unless it is listed or `na_values` is empty.
""")
