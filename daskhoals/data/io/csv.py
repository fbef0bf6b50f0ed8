"""Tensors from delimited text."""

import io
import string
from collections.abc import Sequence

from daskhoals.data.io.csv_chunks import read_csv_file
from daskhoals.data.io.csv_header import CsvOptions
from daskhoals.data.io.files import Paths, create_reader, find_files
from daskhoals.data.schema import ColumnKeys, as_list, make_schema
from daskhoals.data.shuffle import build_tensor
from daskhoals.data.tensor import Tensor
from daskhoals.errors import InputError
from daskhoals.execution.factory import create_executor
from daskhoals.execution.scheduler import get_local_thread_count

MAX_SEPARATOR_BYTES = 4  # The longest UTF-8 character.
THOUSANDS_SEPARATORS = (",", ".", " ", "'", "_")
SERIAL_DATES = range(30_000, 60_000)  # A spreadsheet's days from 1982 to 2064.


def read_csv(
    path: Paths,
    user: str | int = "user",
    item: str | int = "item",
    context: ColumnKeys = (),
    *,
    value: ColumnKeys | None = None,
    rating: ColumnKeys | None = None,
    time: str | int | None = None,
    wide: str = "action",
    timezone: str = "UTC",
    time_format: str | None = None,
    npartitions: int | None = None,
    storage_options: dict | None = None,
    sep: str | None = None,
    header: bool | str | None = "infer",
    names: Sequence[str] | None = None,
    skip: int | None = None,
    encoding: str = "utf-8",
    decimal: str | None = None,
    thousands: str | None = None,
    quotechar: str | None = '"',
    multiline: bool = False,
    na_values: str | Sequence[str] = (),
) -> Tensor:
    """Read a tensor from delimited text files.

    IDs are kept as written, apart from surrounding whitespace. They become integers if all the
    IDs of a column are integers without leading zeros.

    Parameters
    ----------
    path : str, path-like or list
        A file, directory, glob pattern or fsspec URL, or a list of them.
    user, item : str or int, default "user" and "item"
        The name or index of each ID column. Rows that lack either ID are dropped with a warning.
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
        A column of datetimes, ISO 8601 strings or Unix times.
    wide : str, default "action"
        If `value` or `rating` is a list of columns, the name of the mode whose levels they
        become.
    timezone : str, default "UTC"
        The time zone of derived contexts and of times without an offset.
    time_format : str, optional
        A ``strptime`` format, the unit of Unix times ("s", "ms", "us" or "ns"), or "excel".
    npartitions : int, optional
        The number of user ranges. By default it depends on the data size and the thread count.
    storage_options : dict, optional
        Options for the fsspec file system.
    sep : str, optional
        The field separator. By default a comma, semicolon, tab or pipe is detected.
    header : bool or "infer", default "infer"
        Whether a line names the columns. By default one does, unless `names` is given.
    names : sequence of str, optional
        The names of the columns, in order.
    skip : int, optional
        The number of lines above the header. By default title lines are detected and skipped.
    encoding : str, default "utf-8"
        The name of a Python text codec, such as "cp1252" or "utf-16".
    decimal : {".", ","}, optional
        The decimal separator. By default it is a point, unless points could separate thousands.
    thousands : str, optional
        The separator of digit groups in values: a comma, point, space, apostrophe or underscore.
    quotechar : str or None, default '"'
        The character that encloses fields, or None if quotes are ordinary characters.
    multiline : bool, default False
        Whether to accept a quoted field even if each of its lines could be a complete row.
    na_values : str or sequence of str, default ()
        Strings such as "NA" that denote a missing ID, context level or time.

    Returns
    -------
    Tensor
        The events, aggregated into cells.

    Raises
    ------
    InputError
        If an option is invalid or a line is malformed. The message has the line number.

    Examples
    --------
    >>> import pandas as pd
    >>> events = pd.DataFrame({"user": [1, 1, 2], "item": ["a", "b", "a"]})
    >>> events.to_csv("events.csv", index=False)
    >>> dh.read_csv("events.csv").shape
    (2, 2)
    """
    schema, column_indices = make_schema(
        user, item, context, value, rating, time, wide, timezone, time_format
    )
    names = as_list(names)
    if header == "infer" and not names and len(column_indices) == len(schema.columns):
        raise InputError(
            "The columns are given by position, so say whether the first line names them: "
            "pass header=True or header=False."
        )
    has_header = not names if header == "infer" else header
    _check_layout_options(sep, has_header, skip, encoding, quotechar)
    _check_number_options(decimal, thousands)
    options = CsvOptions(
        separator="\t" if sep == r"\t" else sep,
        has_header=has_header is not False and has_header is not None,  # pandas writes header=0.
        names=names,
        column_indices=column_indices,
        skip=skip or 0,
        encoding=encoding,
        quote=quotechar,
        multiline=bool(multiline),
        decimal=decimal,
        thousands=thousands,
        na_values=[str(text) for text in as_list(na_values)],
    )

    executor = create_executor()
    files = find_files(path, storage_options, executor)
    thread_count = 1 if executor.client else max(get_local_thread_count() // len(files), 1)
    tensor = build_tensor(
        create_reader(read_csv_file, files, schema, options, thread_count),
        schema,
        npartitions,
        executor,
    )
    if not time_format and all(end in SERIAL_DATES for end in tensor.time_range or [0]):
        raise InputError(
            f"The numbers in column {schema.time!r} could be a spreadsheet's dates or seconds in "
            "1970. Pass time_format='excel' or time_format='s'."
        )
    return tensor


def _check_layout_options(
    sep: object, header: object, skip: object, encoding: str, quotechar: object
) -> None:
    if header not in (True, False, None) or (type(header) is int and header):
        raise InputError(f"header={header!r} must be True or False. Pass skip= for lines above it.")
    try:
        io.TextIOWrapper(io.BytesIO(), str(encoding))
    except LookupError:
        raise InputError(
            f"encoding={encoding!r} must name a Python text codec, such as 'utf-8' or 'cp1252'."
        ) from None
    if quotechar not in (None, *string.punctuation):
        raise InputError(f"quotechar={quotechar!r} must be one punctuation character, or None.")
    if sep is not None and not (
        isinstance(sep, str)
        and 1 <= len(sep.encode()) <= MAX_SEPARATOR_BYTES
        and sep != r"\s+"
        and not {"\r", "\n", quotechar} & set(sep)
    ):
        raise InputError(f"sep={sep!r} must be the separator itself, such as ';' or '::'.")
    if skip is not None and (type(skip) is not int or skip < 0):
        raise InputError(f"skip={skip!r} must be a number of lines, 0 or more.")


def _check_number_options(decimal: object, thousands: object) -> None:
    if decimal not in (None, ".", ","):
        raise InputError(f"decimal={decimal!r} must be '.' or ','.")
    if thousands is not None and (thousands not in THOUSANDS_SEPARATORS or thousands == decimal):
        raise InputError(
            f"thousands={thousands!r} must be one of {THOUSANDS_SEPARATORS} and differ from "
            f"decimal={decimal!r}."
        )
