"""Checks that data which is computed again from its source equals the original.

The check is a task that every later task depends on. So it also runs when Dask replaces a lost
worker's results, which happens without any call into this package on the client.
"""

import hashlib
from collections.abc import Callable

import numpy as np
import pandas as pd

from daskhoals.data.label_encoding import LabelSpace
from daskhoals.errors import InputError


def compute_label_checksum(space: LabelSpace) -> int:
    """Hash the labels of every mode and the context combinations, which define all codes."""
    digest = hashlib.sha256(space.combinations.astype(np.int32).tobytes())
    for labels in space.labels:
        digest.update(len(labels).to_bytes(8))
        digest.update(pd.util.hash_array(np.asarray(labels), categorize=False).tobytes())
    return int.from_bytes(digest.digest())


def verify_checksum[Value](
    value_and_checksum: list, compute_checksum: Callable[[Value], int]
) -> Value:
    """Return the value of ``[value, expected checksum]``, or raise ``InputError`` if it differs."""
    value, expected = value_and_checksum
    if compute_checksum(value) != expected:
        raise create_changed_source_error()
    return value


def create_changed_source_error() -> InputError:
    """Create the error for a source whose IDs, values or times differ from the first read."""
    return InputError(
        "The tensor's source has changed since it was read, so the partitions that were lost with "
        "a worker or a closed cluster cannot be restored. Read the source again."
    )
