"""A zarr group of arrays in a zip archive, laid out so that the arrays can be memory-mapped.

A numeric array is one uncompressed chunk that starts on a cache line boundary of the file. zarr
writes the metadata and the chunks of string arrays. ``zipfile`` writes the archive, because zarr's
``ZipStore`` neither aligns a member nor streams it.
"""

import struct
import sys
import zipfile
import zlib
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import zarr
from zarr.storage import MemoryStore, ZipStore

from daskhoals.kernels.simd import CACHE_LINE_BYTES
from daskhoals.persistence.file_mapping import map_file
from daskhoals.persistence.file_versions import compute_digest

# Strings per chunk, which bounds the Python objects that exist at once while reading or writing.
STRING_CHUNK_SIZE = 2**16
# Bytes per read, so that copying an array needs no second buffer of its size.
READ_SIZE = 2**22
# The fixed part of a zip member's local header, which ends with the lengths of the name and of the
# extra fields (section 4.3.7 of the zip specification).
LOCAL_HEADER = struct.Struct("<26xHH")
EXTRA_FIELD_HEADER = struct.Struct("<HH")
ZIP64_FIELD_BYTES = 20
PADDING_FIELD_ID = 0x4453  # Any unassigned ID; readers skip extra fields that they do not know.


def write_archive(
    file: IO[bytes],
    attributes: dict[str, Any],
    arrays: Mapping[str, np.ndarray | pd.Index],
    comment: bytes = b"",
    offsets: dict[str, int] | None = None,
) -> str:
    """Write a group with `attributes` and `arrays` to `file`, and return the archive's digest.

    An index must hold strings. `offsets` receives the position in `file` of each numeric array.
    """
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = comment
        pending_members: dict[str, Any] = {}
        group = zarr.create_group(
            MemoryStore(pending_members), attributes=attributes, zarr_format=3
        )
        for name, array in arrays.items():
            if isinstance(array, pd.Index):
                _write_strings(group, name, array)
            else:
                _write_numbers(archive, group, name, array)
                if offsets is not None:
                    offsets[name] = archive.start_dir - array.nbytes
        for name, content in pending_members.items():
            archive.writestr(name, content.to_bytes())
        return compute_digest(archive)


def _write_strings(group: zarr.Group, name: str, strings: pd.Index) -> None:
    stored = group.create_array(
        name,
        shape=strings.shape,
        dtype=str,
        chunks=(STRING_CHUNK_SIZE if len(strings) > STRING_CHUNK_SIZE else max(len(strings), 1),),
        config={"write_empty_chunks": True},
    )
    for start in range(0, len(strings), STRING_CHUNK_SIZE):
        chunk = slice(start, start + STRING_CHUNK_SIZE)
        stored[chunk] = strings[chunk].to_numpy()


def _write_numbers(
    archive: zipfile.ZipFile, group: zarr.Group, name: str, array: np.ndarray
) -> None:
    array = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
    chunks = tuple(max(size, 1) for size in array.shape)
    group.create_array(name, shape=array.shape, dtype=array.dtype, chunks=chunks, compressors=None)
    if not array.size:
        return
    member = zipfile.ZipInfo(_get_chunk_name(name, array.ndim))
    header_bytes = LOCAL_HEADER.size + EXTRA_FIELD_HEADER.size + ZIP64_FIELD_BYTES
    padding = -(archive.start_dir + header_bytes + len(member.filename.encode())) % CACHE_LINE_BYTES
    member.extra = EXTRA_FIELD_HEADER.pack(PADDING_FIELD_ID, padding) + bytes(padding)
    with archive.open(member, "w", force_zip64=True) as stream:
        stream.write(array.reshape(-1).view(np.uint8).data)


def _get_chunk_name(name: str, dimension_count: int) -> str:
    return f"{name}/c" + "/0" * dimension_count


class ArchiveReader:
    """Reads the arrays of an archive, and verifies the checksum of each.

    With `use_mmap`, a numeric array is a copy-on-write view of the file. It stays valid after the
    file is closed, deleted or replaced.
    """

    def __init__(self, file: IO[bytes], use_mmap: bool) -> None:
        self._archive = zipfile.ZipFile(file)
        self._group: Any = zarr.open_group(
            ZipStore(file, mode="r"), mode="r", use_consolidated=False, zarr_format=3
        )
        self.attributes: dict[str, Any] = self._group.attrs.asdict()
        self.digest = compute_digest(self._archive)
        self._mapping = map_file(file, self.digest) if use_mmap else None

    def read_array(self, name: str) -> np.ndarray:
        """Return the numeric array `name`."""
        stored = self._open_array(name)
        if stored.chunks != stored.shape or stored.compressors or sys.byteorder != "little":
            return np.asarray(stored[...])
        member = self._archive.getinfo(_get_chunk_name(name, stored.ndim))
        content = self._map_member(member)
        if content is None:
            content = self._copy_member(member)
        return content.view(stored.dtype).reshape(stored.shape)

    def read_labels(self, name: str, index_name: str | None) -> pd.Index:
        """Return the one-dimensional array `name`, of numbers or of strings, as an index."""
        stored = self._open_array(name)
        if stored.dtype.kind not in "OT":
            return pd.Index(self.read_array(name), name=index_name, copy=False)
        (step,) = stored.chunks
        pool = pa.system_memory_pool()  # The default pool would retain the memory of the chunks.
        chunks = [
            pa.array(
                np.asarray(stored[start : start + step]).tolist(),
                pa.large_string(),
                memory_pool=pool,
            )
            for start in range(0, stored.size, step)
        ]
        strings = pa.chunked_array(chunks, pa.large_string()).combine_chunks(pool)
        return pd.Index(pd.array(strings, "str"), name=index_name, copy=False)

    def _open_array(self, name: str) -> zarr.Array:
        stored = self._group[name]
        if stored.size and stored.nchunks_initialized != stored.nchunks:  # zarr would fill them in.
            raise ValueError(f"parts of {name} are missing")
        return stored

    def _map_member(self, member: zipfile.ZipInfo) -> np.ndarray | None:
        """Return the bytes of `member` in the mapping, or None if they cannot be used in place."""
        if self._mapping is None or member.compress_type != zipfile.ZIP_STORED:
            return None
        variable_lengths = LOCAL_HEADER.unpack_from(self._mapping, member.header_offset)
        offset = member.header_offset + LOCAL_HEADER.size + sum(variable_lengths)
        if offset % CACHE_LINE_BYTES:  # Format 1, or an archive that another tool has rewritten.
            return None
        content = np.frombuffer(self._mapping, np.uint8, member.file_size, offset)
        if zlib.crc32(content.data) != member.CRC:
            raise zipfile.BadZipFile(f"Bad CRC-32 for file {member.filename!r}")
        return content

    def _copy_member(self, member: zipfile.ZipInfo) -> np.ndarray:
        if member.compress_type == zipfile.ZIP_STORED and not (
            member.file_size == member.compress_size <= self._archive.start_dir
        ):
            raise zipfile.BadZipFile(f"Bad size for file {member.filename!r}")
        buffer = np.empty(member.file_size + CACHE_LINE_BYTES, np.uint8)
        content = buffer[-buffer.ctypes.data % CACHE_LINE_BYTES :][: member.file_size]
        with self._archive.open(member) as stream:  # It verifies the checksum at the last byte.
            for start in range(0, len(content), READ_SIZE):
                content[start : start + READ_SIZE] = np.frombuffer(stream.read(READ_SIZE), np.uint8)
        return content
