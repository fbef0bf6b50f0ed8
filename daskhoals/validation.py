"""Checks of scalar arguments. Every message reads "<name> is <value>. Pass <expected>."."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import NoReturn

import numpy as np

from daskhoals.errors import InputError


def reject_argument(name: str, value: object, expected: str) -> NoReturn:
    """Raise the ``InputError`` that names the argument, its value and what is ``expected``."""
    raise InputError(f"{name} is {value!r}. Pass {expected}.")


def is_auto(value: object) -> bool:
    """Return whether ``value`` is the string ``"auto"``; an array is not compared by element."""
    return isinstance(value, str) and value == "auto"


def check_integer(
    name: str, value: object, minimum: int = 0, maximum: float = math.inf, alternative: str = ""
) -> int:
    """Return ``value`` as an int in the closed range. ``alternative`` is named in the message."""
    if isinstance(value, Integral) and type(value) is not bool and minimum <= int(value) <= maximum:
        return int(value)
    expected = f"a whole number {_describe_range(minimum, maximum)}"
    reject_argument(name, value, f"{expected}, or {alternative}" if alternative else expected)


def check_number(
    name: str, value: object, minimum: float = 0, maximum: float = math.inf, auto: bool = False
) -> None:
    """Require a finite number in the closed range, or ``"auto"`` if ``auto`` is true."""
    if not ((auto and is_auto(value)) or minimum <= _convert_to_float(value) <= maximum):
        expected = f"a finite number {_describe_range(minimum, maximum)}"
        reject_argument(name, value, f'{expected}, or "auto"' if auto else expected)


def check_positive(name: str, value: object, below: float = math.inf) -> float:
    """Return ``value`` as a finite float that is above 0 and under ``below``."""
    number = _convert_to_float(value)
    if not 0 < number < below:
        bound = "" if below == math.inf else f" below {below:g}"
        reject_argument(name, value, f"a positive number{bound}")
    return number


def check_choice(name: str, value: object, options: Sequence[object]) -> None:
    """Require one of ``options``."""
    if (np.iterable(value) and not isinstance(value, str)) or value not in options:
        reject_argument(name, value, f"one of {', '.join(map(repr, options))}")


def _convert_to_float(value: object) -> float:
    """Return a finite real number as a float, and anything else as NaN, which fails any bound."""
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        return math.nan
    return float(value)


def _describe_range(minimum: float, maximum: float) -> str:
    return f"of at least {minimum:,}" if maximum == math.inf else f"from {minimum:,} to {maximum:,}"
