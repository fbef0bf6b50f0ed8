"""The errors and warnings that callers can handle."""

import os
import warnings


class InputError(ValueError):
    """Raised when data, a parameter or a file is invalid.

    It is a subclass of ``ValueError``. The message names the cause and the fix.

    Examples
    --------
    >>> try:
    ...     dh.load("missing.zip")
    ... except dh.InputError as error:
    ...     print(error)
    There is no file 'missing.zip'. Pass the path that save wrote.
    """


def warn_caller(message: str) -> None:
    """Issue a ``UserWarning`` that points at the first stack frame outside this package."""
    warnings.warn(message, skip_file_prefixes=(os.path.dirname(__file__) + os.sep,))
