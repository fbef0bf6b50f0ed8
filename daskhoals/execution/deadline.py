"""A time limit on the fits that one thread runs."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)


class DeadlineExceededError(Exception):
    """A fit was about to start a graph after its deadline."""


@contextmanager
def set_deadline(seconds: float) -> Iterator[None]:
    """End sweeps within ``seconds``. A graph that starts later raises ``DeadlineExceededError``."""
    token = _deadline.set(time.monotonic() + seconds)
    try:
        yield
    finally:
        _deadline.reset(token)


def get_remaining_seconds() -> float:
    """Return the time until the deadline: negative after it, and infinite without one."""
    return _deadline.get() - time.monotonic()


def check_deadline() -> None:
    """Raise ``DeadlineExceededError`` if the deadline has passed."""
    if get_remaining_seconds() < 0:
        raise DeadlineExceededError
