"""The scratch files of a fit with an ``output_directory``, which the workers write and read.

They hold the snapshots and the final user factor, so no user's row passes through the client.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from daskhoals.als.kernels.context_updates import ContextParameters
from daskhoals.als.kernels.factors import FactorBlock
from daskhoals.als.state_serialization import Bounds, History, State, gather_factor
from daskhoals.directory import ModelDirectory
from daskhoals.errors import InputError
from daskhoals.execution.executor import Executor
from daskhoals.execution.factory import open_executor
from daskhoals.execution.task_graph import Handle, create_task, get_leaves, map_partitions
from daskhoals.kernels.csr import build_indptr
from daskhoals.urls import PathOrUrl, StorageOptions, redact_text

_directory: ContextVar[ModelDirectory | None] = ContextVar("scratch_directory", default=None)


def get_scratch_directory() -> ModelDirectory | None:
    return _directory.get()


@contextmanager
def use_scratch_directory(directory: ModelDirectory | None) -> Iterator[None]:
    """Make the calling thread's fits keep their user factor in `directory`, or in the client."""
    token = _directory.set(directory)
    try:
        yield
    finally:
        _directory.reset(token)


@contextmanager
def open_output_directory(
    path: PathOrUrl | None, storage_options: StorageOptions
) -> Iterator[ModelDirectory | None]:
    """Create the directory, check that the workers share it, and delete scratch files at exit."""
    if path is None and storage_options is None:
        yield None
        return
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InputError(
            f"output_directory is {redact_text(repr(path)):.100}. Pass a path or a URL, or omit "
            "it together with storage_options."
        )
    directory = ModelDirectory(path, storage_options)
    directory.create_directory()
    name = directory.create_name("scratch", "npz")
    with directory.get_file(name).open_replacement() as file:
        np.savez(file)
    try:
        with open_executor() as executor:
            names = [name] * executor.worker_count
            if not all(executor.compute(map_partitions("find-file", _is_file, names, directory))):
                raise InputError(
                    f"output_directory={str(directory)!r} is not shared with every worker. Pass a "
                    "mount that all hosts have, or a URL such as 's3://bucket/model'."
                )
        yield directory
    finally:
        with suppress(OSError):  # The next fit deletes them.
            directory.delete_instance_files("scratch")


class StoredFactor(NamedTuple):
    """A factor in scratch files. File ``i`` has the rows ``bounds[i]:bounds[i + 1]``."""

    directory: ModelDirectory
    names: list[str]
    bounds: np.ndarray
    column_sums: np.ndarray

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        """Return a writable copy of the rows ``start:stop``."""
        parts = [np.zeros((0, len(self.column_sums)), np.float32)]
        for name, first, last in zip(self.names, self.bounds, self.bounds[1:]):
            if first < stop and last > start:
                rows = _read_block(name, self.directory).change_basis()
                parts.append(rows[max(start - first, 0) : stop - first])
        return np.concatenate(parts)


def collect_user_factor(executor: Executor, blocks: Sequence[Handle]) -> Any:
    """Return a ``StoredFactor`` if there is a scratch directory, and otherwise an array."""
    if (directory := get_scratch_directory()) is None:
        return gather_factor(executor, blocks)
    names, row_counts, sums = zip(
        *executor.compute(map_partitions("store-users", _store_rows, blocks, directory))
    )
    return StoredFactor(directory, list(names), build_indptr(row_counts), np.sum(sums, axis=0))


class ScratchCheckpoint:
    """The latest snapshot, as one file for each block. It has the interface of ``Checkpoint``."""

    def __init__(self, directory: ModelDirectory) -> None:
        self.directory = directory
        self.names: dict[str, list[str]] = {}
        self.model: ContextParameters | None = None
        self.history: History = []

    def save(self, executor: Executor, state: State, bounds: Bounds, history: History) -> None:
        """Replace the snapshot. If writing fails, the previous one is kept."""
        tasks = {
            name: map_partitions("snapshot", _write_block, blocks, self.directory)
            for name, blocks in state.items()
            if name != "model"
        }
        names, model = executor.compute([tasks, state.get("model")])
        self.discard_snapshot()
        self.names, self.model, self.history = names, model, list(history)

    def load(self, executor: Executor, bounds: Bounds) -> State:
        """Let each worker read its blocks."""
        state: State = {
            factor: map_partitions("snapshot", _read_block, names, self.directory)
            for factor, names in self.names.items()
        }
        if self.model is not None:
            state["model"] = create_task("snapshot", ContextParameters, *self.model)
        return executor.persist(state)

    def discard_snapshot(self) -> None:
        self.directory.delete_files(get_leaves(self.names))


def _is_file(name: str, directory: ModelDirectory) -> bool:
    return directory.get_file(name).is_file()


def _write_block(block: FactorBlock, directory: ModelDirectory) -> str:
    name = directory.create_name("scratch", "npz")
    arrays: dict[str, Any] = {k: v for k, v in block._asdict().items() if v is not None}
    with directory.get_file(name).open_replacement() as file:
        np.savez(file, **arrays)
    return name


def _store_rows(block: FactorBlock, directory: ModelDirectory) -> tuple[str, int, np.ndarray]:
    sums = block.rows.sum(axis=0, dtype=float)
    sums = sums if block.basis is None else block.basis @ sums
    return _write_block(block, directory), len(block.rows), sums


def _read_block(name: str, directory: ModelDirectory) -> FactorBlock:
    try:
        return directory.get_file(name).read_with(
            lambda file: FactorBlock(**{key: array[()] for key, array in np.load(file).items()})
        )
    except FileNotFoundError as error:
        raise InputError(
            f"Another fit or erasure in {str(directory)!r} has deleted the file {name!r} of this "
            "fit. Fit again, and give concurrent fits different output directories."
        ) from error
