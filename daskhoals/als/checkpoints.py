"""Stores for snapshots of a fit. From a named file, the same call resumes after a crash."""

import hashlib
import logging
import os
from tempfile import SpooledTemporaryFile
from typing import IO
from zipfile import BadZipFile, ZipFile

import dask
import numpy as np
import pandas as pd

import daskhoals
from daskhoals.als import state_serialization
from daskhoals.als.state_serialization import Bounds, History, State
from daskhoals.data import Tensor
from daskhoals.errors import InputError
from daskhoals.execution.executor import Executor
from daskhoals.kernels.cells import Cells
from daskhoals.storage import locate_file

# A temporary snapshot larger than this (256 MiB) moves to disk, to bound the client's memory.
MAX_IN_MEMORY_BYTES = 2**28
logger = logging.getLogger(__name__)


class TemporaryCheckpoint:
    """The latest snapshot, in the client's memory or, if it is large, in a temporary file."""

    def __init__(self) -> None:
        self.file: IO[bytes] | None = None
        self.history: History = []

    def save(self, executor: Executor, state: State, bounds: Bounds, history: History) -> None:
        """Replace the snapshot. If writing fails, the previous one is kept."""
        temporary_directory = dask.config.get("temporary-directory", None)
        file = SpooledTemporaryFile(MAX_IN_MEMORY_BYTES, dir=temporary_directory)  # noqa: SIM115
        try:
            state_serialization.write_state(file, executor, state, bounds, {})
            file, self.file, self.history = self.file, file, list(history)  # type: ignore[assignment]
        finally:
            if file:
                file.close()

    def load(self, executor: Executor, bounds: Bounds) -> State:
        """Scatter the snapshot to the workers, in blocks delimited by ``bounds``."""
        assert self.file
        with ZipFile(self.file) as archive:
            return state_serialization.read_state(archive, executor, bounds)

    def discard_snapshot(self) -> None:
        """Release the memory or the temporary file."""
        if self.file:
            self.file.close()


class Checkpoint:
    """A snapshot at the local path or fsspec URL ``path``, which is replaced atomically.

    An existing file must match ``tensor`` and ``parameters``. The partitions and workers may
    differ.
    """

    def __init__(
        self, path: str | os.PathLike[str], tensor: Tensor, parameters: dict[str, object]
    ) -> None:
        self.file = locate_file(path)
        self.history: History = []
        if not self.file.is_writable():
            raise InputError(
                f"checkpoint={str(self.file)!r} must be a file in an existing, writable directory."
            )
        self.identity = {
            "version": daskhoals.__version__,
            "data": compute_fingerprint(tensor),
            **{name: repr(value) for name, value in parameters.items()},
        }
        if self.file.is_file():
            self.history = self.file.read_with(self._read_validated_history)
            logger.info("Resuming from %s after %d sweeps.", self.file, len(self.history))

    def save(self, executor: Executor, state: State, bounds: Bounds, history: History) -> None:
        """Replace the file with a snapshot of ``state`` and ``history``."""
        metadata: dict[str, object] = {"identity": self.identity, "history": history}
        with self.file.open_replacement() as file:
            state_serialization.write_state(file, executor, state, bounds, metadata)
        self.history = list(history)

    def load(self, executor: Executor, bounds: Bounds) -> State:
        """Scatter the snapshot to the workers, in blocks delimited by ``bounds``."""
        return self.file.read_with(
            lambda file: state_serialization.read_state(ZipFile(file), executor, bounds)
        )

    def _read_validated_history(self, file: IO[bytes]) -> History:
        """Return the file's history. Raise ``InputError`` if it is corrupt or of another fit."""
        advice = "Delete it to restart the fit, or pass another path in checkpoint=."
        try:
            with ZipFile(file) as archive:
                metadata, corrupt_member = (
                    state_serialization.read_metadata(archive),
                    archive.testzip(),
                )
                if corrupt_member or archive.namelist() != [*metadata["members"], "notes"]:
                    raise BadZipFile(corrupt_member)
                saved, history = metadata["identity"], metadata["history"]
        except (BadZipFile, KeyError, ValueError, EOFError, OSError, RuntimeError) as error:
            raise InputError(f"{self.file} is damaged, or no checkpoint. {advice}") from error
        if changed := [key for key, value in self.identity.items() if saved.get(key) != value]:
            raise InputError(
                f"{self.file} is the checkpoint of a fit with other {', '.join(changed)}. {advice}"
            )
        return history


def compute_fingerprint(tensor: Tensor) -> str:
    """Return a hash of the entries and labels that does not depend on the partitioning."""
    digest = hashlib.sha256(
        repr((tensor.dims, sum(tensor.map_blocks(_hash_cells)) % 2**64)).encode()
    )
    for labels in tensor.labels.values():
        digest.update(pd.util.hash_pandas_object(labels).to_numpy().tobytes())
    digest.update(tensor.combinations.tobytes())
    return digest.hexdigest()


def _hash_cells(cells: Cells) -> int:
    """Return the sum of the entries' hashes, which does not depend on their order."""
    hashes = pd.util.hash_array(cells.compute_row_indices() + np.int64(cells.start))
    value_bits = [
        array.view(np.int32) for array in (cells.values, cells.weights) if array is not None
    ]
    for column in (cells.contexts, cells.items, *value_bits):
        hashes = pd.util.hash_array(hashes + column.astype(np.uint64))
    return int(hashes.sum())
