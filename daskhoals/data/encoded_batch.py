"""The batch of events that every reader produces, and the modes derived from its times."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from daskhoals.data.ids import TEXT, is_text
from daskhoals.data.label_encoding import MISSING, Column, as_text
from daskhoals.data.schema import Schema
from daskhoals.data.timestamps import CALENDAR, compute_bin_codes, compute_calendar_codes
from daskhoals.kernels.block_construction import NO_TIME


class EncodedBatch(NamedTuple):
    """Validated events whose codes refer to the labels of this batch only."""

    modes: dict[str, Column]  # All the modes except those derived from the time.
    values: np.ndarray | None
    times: np.ndarray | None
    n_dropped: int
    time_extremes: tuple[int, ...] = ()  # See find_time_extremes.
    examples: dict[str, str] | None = None  # See column_checks.


def derive_context(mode: str, seconds: np.ndarray, schema: Schema) -> Column:
    """Derive a context mode from Unix times. Its labels include levels that do not occur."""
    has_no_time = seconds == NO_TIME
    seconds = np.where(has_no_time, 0, seconds)
    if mode == "bin":
        labels = pa.array(np.arange(schema.n_bins))
        codes = compute_bin_codes(seconds, schema.n_bins, *(schema.bin_range or (0, 0)))
    else:
        labels = pa.array(CALENDAR[mode].levels)
        codes = compute_calendar_codes(mode, seconds, schema.timezone)
    if has_no_time.any():
        codes[has_no_time] = len(labels)
        labels = pa.concat_arrays([as_text(labels), pa.array([MISSING], TEXT)])
    return Column(codes.astype(np.int32), as_text(labels) if is_text(labels.type) else labels)
