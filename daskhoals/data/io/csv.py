"""Tensors from delimited text."""

import string
from collections.abc import Sequence

from daskhoals.data.io.column_checks import build_checked_tensor, check_missing_markers
from daskhoals.data.io.csv_dialect import Dialect
from daskhoals.data.io.csv_header import SEPARATORS, CsvOptions
from daskhoals.data.io.csv_parser import read_csv_file
from daskhoals.data.io.files import Paths, find_files, get_threads_per_file
from daskhoals.data.io.parameter_docs import document_reader
from daskhoals.data.io.text_chunks import check_encoding
from daskhoals.data.schema import ColumnKeys, as_list, make_schema
from daskhoals.data.tensor import Tensor
from daskhoals.errors import InputError
from daskhoals.execution.factory import create_executor

MAX_SEPARATOR_BYTES = 4  # The longest UTF-8 character.
THOUSANDS_SEPARATORS = (",", ".", " ", "'", "_")


@document_reader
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
    escapechar: str | None = None,
    multiline: bool = False,
    na_values: str | Sequence[str] | None = None,
) -> Tensor:
    """Read a tensor from delimited text files.

    IDs are kept as written, apart from surrounding whitespace. They become integers if all the
    IDs of a column are integers without leading zeros.

    Parameters
    ----------
    $path $user $item $context $value $rating $time $wide $timezone $time_format $npartitions
    $storage_options
    sep : str, optional
        The field separator. By default a comma, semicolon, tab or pipe is detected.
    header : bool or "infer", default "infer"
        Whether a line names the columns. By default one does, unless `names` is given.
    names : sequence of str, optional
        The names of the columns, in order.
    skip : int, optional
        The number of lines above the header. By default title lines are detected and skipped.
    $encoding
    decimal : {".", ","}, optional
        The decimal separator. By default it is a point, unless points could separate thousands.
    thousands : str, optional
        The separator of digit groups in values: a comma, point, space, apostrophe or underscore.
    quotechar : str or None, default '"'
        The character that encloses fields, or None if quotes are ordinary characters.
    escapechar : str, optional
        The character that escapes a quote or itself inside a quoted field: a backslash in Spark's
        files. By default a quote is escaped only by doubling it.
    multiline : bool, default False
        Whether to accept a quoted field even if each of its lines could be a complete row.
    $na_values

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
    _check_layout_options(sep, has_header, skip, quotechar, escapechar)
    check_encoding(encoding)
    _check_number_options(decimal, thousands)
    options = CsvOptions(
        dialects=[
            Dialect("\t" if separator == r"\t" else separator, quotechar or "", escapechar or "")
            for separator in ([sep] if sep else SEPARATORS)
        ],
        has_header=has_header is not False and has_header is not None,  # pandas writes header=0.
        names=names,
        column_indices=column_indices,
        skip=skip or 0,
        encoding=encoding,
        multiline=bool(multiline),
        decimal=decimal,
        thousands=thousands,
        na_values=[str(text) for text in as_list(na_values)],
    )

    executor = create_executor()
    files = find_files(path, storage_options, executor)
    thread_count = get_threads_per_file(files, executor)
    tensor = build_checked_tensor(
        lambda executor, schema: executor.map(read_csv_file, files, schema, options, thread_count),
        schema,
        npartitions,
        executor,
    )
    check_missing_markers(tensor, na_values)
    return tensor


def _check_layout_options(
    sep: object, header: object, skip: object, quotechar: object, escapechar: object
) -> None:
    if header not in (True, False, None) or (type(header) is int and header):
        raise InputError(f"header={header!r} must be True or False. Pass skip= for lines above it.")
    if quotechar not in (None, *string.punctuation):
        raise InputError(f"quotechar={quotechar!r} must be one punctuation character, or None.")
    if escapechar is not None and (
        escapechar not in tuple(string.punctuation) or escapechar in (quotechar, sep)
    ):
        raise InputError(
            f"escapechar={escapechar!r} must be None, or one punctuation character other than "
            "quotechar and sep."
        )
    if sep is not None and not (
        isinstance(sep, str)
        and 1 <= len(sep.encode()) <= MAX_SEPARATOR_BYTES
        and sep != r"\s+"
        and not {"\0", "\r", "\n", quotechar} & set(sep)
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
