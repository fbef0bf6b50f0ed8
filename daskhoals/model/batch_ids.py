"""The record of the batches that a model has applied, by which it ignores a retry."""

import hashlib
import logging
from collections.abc import Hashable
from dataclasses import replace
from pathlib import PurePath
from uuid import UUID

import numpy as np
import pandas as pd

from daskhoals.data.ids import normalize_id
from daskhoals.errors import InputError
from daskhoals.model.fitted_model import FittedModel

logger = logging.getLogger(__name__)

# The number of batches that a model remembers. That is 800 kB, or a day at one batch a second, and
# the probability that a new ID collides with one of the 64-bit digests is below 1e-14.
MAX_BATCH_COUNT = 100_000


def compute_digest(batch_id: Hashable) -> np.uint64:
    """Hash `batch_id` by its canonical text, so that ``7`` and ``"7"`` are one batch."""
    parts = batch_id if isinstance(batch_id, tuple) else (batch_id,)
    texts = [_normalize_part(part) for part in parts]
    if not texts or None in texts:
        raise InputError(
            f"batch_id is {batch_id!r:.200}. Pass a non-empty string, an integer, a UUID, a date, "
            "or a tuple of them, that is the same for every attempt at one batch."
        )
    digest = hashlib.blake2b(ascii(texts).encode(), digest_size=8).digest()
    return np.uint64(int.from_bytes(digest))


def _normalize_part(part: object) -> str | None:
    """Return the text of a scalar, or None if it is missing or would not identify a batch."""
    is_identifier = pd.api.types.is_scalar(part) or isinstance(part, UUID | PurePath)
    return normalize_id(part) if is_identifier and not isinstance(part, bool) else None


def is_applied(model: FittedModel, digest: np.uint64) -> bool:
    """Return whether `model` includes the batch with `digest`."""
    if model.batch_digests is None or digest not in model.batch_digests:
        return False
    logger.info("update: ignoring a batch whose batch_id the model has already applied.")
    return True


def record_batch(model: FittedModel, digest: np.uint64) -> FittedModel:
    """Return `model` with `digest` as the latest of at most ``MAX_BATCH_COUNT`` batches."""
    earlier = np.zeros(0, np.uint64) if model.batch_digests is None else model.batch_digests
    digests = np.append(earlier[1 - MAX_BATCH_COUNT :], digest)
    return replace(model, batch_digests=digests)
