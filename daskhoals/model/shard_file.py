"""Reading some users of a shard file by byte ranges, in pages that each have a checksum."""

import math
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from daskhoals.directory import ModelDirectory
from daskhoals.errors import InputError
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import build_indptr
from daskhoals.model.user_data import UserData

# The users in a page, the unit of reading: about 50 KB at rank 64. It is part of the format.
PAGE_USER_COUNT = 64
# Requested pages that are at most this far apart are read as one range, to save round trips.
MAX_GAP_PAGE_COUNT = 16
# The names of the arrays that have a row for each user, and for each cell.
USER_COLUMNS = "rows", "biases", "counts", "recent_vectors"
CELL_COLUMNS = "contexts", "items", "values", "weights", "times", "visits"


class MissingShardError(InputError):
    """Raised when a shard of a model has been deleted, usually because a newer one replaced it."""


class Column(NamedTuple):
    """An array in a shard: the offset of its first byte, its type, and the shape of one row."""

    offset: int
    dtype: str
    row_shape: tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class ShardFile:
    """Consecutive users in the file `name` of `directory`.

    Attributes
    ----------
    directory, name, user_count
    columns
        The arrays of the file by name.
    page_indptr : (page_count + 1,) int64 array
        The index of the first cell of each page.
    checksums : (page_count, column_count) uint32 array
        The CRC-32 of each page of each column.
    decay_factor
        The time decay of the cells since the file was written.
    key_counts
        By column, the bound of its keys. It is checked on reading, because the kernels do not.
    """

    directory: ModelDirectory
    name: str
    user_count: int
    columns: dict[str, Column]
    page_indptr: np.ndarray
    checksums: np.ndarray
    decay_factor: float = 1.0
    key_counts: Mapping[str, int] | None = None

    def take_users(self, codes: np.ndarray) -> UserData:
        """Return a copy of the users `codes`, which must be a non-empty array of valid indices."""
        is_read = np.zeros(len(self.checksums), bool)
        is_read[codes // PAGE_USER_COUNT] = True
        pages = np.flatnonzero(is_read)
        runs = np.split(pages, np.flatnonzero(np.diff(pages) > MAX_GAP_PAGE_COUNT) + 1)
        bounds = np.array([(run[0], run[-1] + 1) for run in runs])
        users = build_users(self._read_columns(self.columns, bounds))
        starts = bounds[:, 0] * PAGE_USER_COUNT
        shifts = starts - build_indptr(np.diff(bounds)[:, 0])[:-1] * PAGE_USER_COUNT
        indices = codes - shifts[starts.searchsorted(codes, "right") - 1]
        if not np.array_equal(indices, np.arange(len(users.counts))):
            users = users.take_users(indices)
        return users.decay(self.decay_factor)

    def read_items(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the index pointer and the items of the cells of all users."""
        arrays = self._read_columns(["counts", "items"], np.array([[0, len(self.checksums)]]))
        return build_indptr(arrays["counts"]), arrays["items"]

    def decay(self, factor: float) -> ShardFile:
        return replace(self, decay_factor=self.decay_factor * factor)

    def _read_columns(self, names: Iterable[str], bounds: np.ndarray) -> dict[str, np.ndarray]:
        """Read and verify the pages from each ``bounds[i, 0]`` up to ``bounds[i, 1]``."""
        pages = np.concatenate([np.arange(*run) for run in bounds])
        page_offsets, ranges = {}, []
        for name in names:
            offset, dtype, row_shape = self.columns[name]
            row_bytes = np.dtype(dtype).itemsize * math.prod(row_shape)
            page_offsets[name] = self._get_row_bounds(name) * row_bytes
            ranges.append(offset + page_offsets[name][bounds])
        try:
            content = self.directory.get_file(self.name).read_ranges(np.vstack(ranges).tolist())
        except FileNotFoundError:
            raise MissingShardError(
                f"The shard {self.name!r} is missing from {str(self.directory)!r}. If a fit or an "
                "erasure has replaced the model, load the directory again. Otherwise check that "
                "every worker can read it, or restore it from a backup."
            ) from None
        arrays = {}
        for index, (name, offsets) in enumerate(page_offsets.items()):
            data = bytearray().join(content[index * len(bounds) : (index + 1) * len(bounds)])
            page_bounds = build_indptr(np.diff(offsets)[pages])
            expected = self.checksums[pages, list(self.columns).index(name)].tolist()
            if len(data) != page_bounds[-1] or _compute_crcs(data, page_bounds) != expected:
                raise self._create_damage_error(name)
            _, dtype, row_shape = self.columns[name]
            row_count = np.diff(self._get_row_bounds(name))[pages].sum()
            array = arrays[name] = np.frombuffer(data, dtype).reshape(row_count, *row_shape)
            key_count = (self.key_counts or {}).get(name)
            if key_count is not None and row_count and array.view(np.uint32).max() >= key_count:
                raise self._create_damage_error(name)
        if "items" in arrays and arrays["counts"].sum() != len(arrays["items"]):
            raise self._create_damage_error("counts")
        return arrays

    def _get_row_bounds(self, name: str) -> np.ndarray:
        return self.page_indptr if name in CELL_COLUMNS else _get_page_bounds(self.user_count)

    def _create_damage_error(self, column: str) -> InputError:
        return InputError(
            f"The shard {self.name!r} in {str(self.directory)!r} is damaged or cut short: its "
            f"array {column!r} does not match the manifest. Restore it from a backup, or fit again."
        )


def get_columns(users: UserData) -> dict[str, np.ndarray]:
    """Return the arrays of `users` by the names that a file gives them."""
    arrays = {name: getattr(users, name) for name in USER_COLUMNS}
    arrays |= {name: getattr(users.cells, name, None) for name in CELL_COLUMNS}
    return {name: array for name, array in arrays.items() if array is not None}


def build_users(arrays: Mapping[str, Any]) -> UserData:
    """Invert `get_columns`."""
    cells = None
    if "items" in arrays:
        cell_arrays: dict[str, Any] = {name: arrays.get(name) for name in CELL_COLUMNS}
        cells = Cells(0, build_indptr(arrays["counts"]), **cell_arrays)
    user_arrays: dict[str, Any] = {name: arrays.get(name) for name in USER_COLUMNS}
    return UserData(cells=cells, **user_arrays)


def describe_shard(
    directory: ModelDirectory, name: str, users: UserData, offsets: Mapping[str, int]
) -> ShardFile:
    """Return the shard of `users`, whose arrays were written little-endian at `offsets`."""
    user_bounds = _get_page_bounds(len(users.counts))
    page_indptr = build_indptr(users.counts)[user_bounds]
    columns, checksums = {}, []
    for key, array in get_columns(users).items():
        array = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
        columns[key] = Column(offsets.get(key, 0), array.dtype.str, array.shape[1:])
        bounds = (page_indptr if key in CELL_COLUMNS else user_bounds) * array[:1].nbytes
        checksums.append(_compute_crcs(array.reshape(-1).view(np.uint8), bounds))
    table = np.array(checksums, np.uint32).T
    return ShardFile(directory, name, len(users.counts), columns, page_indptr, table)


def _get_page_bounds(user_count: int) -> np.ndarray:
    return np.append(np.arange(0, user_count, PAGE_USER_COUNT), user_count)


def _compute_crcs(data: Any, bounds: np.ndarray) -> list[int]:
    view = memoryview(data)
    return [zlib.crc32(view[start:stop]) for start, stop in pairwise(bounds.tolist())]
