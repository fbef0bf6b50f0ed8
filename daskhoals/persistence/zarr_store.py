"""Storage of a tree of plain values and arrays as one zarr archive, without pickle."""

import logging
import time
from collections.abc import Callable
from functools import partial
from typing import IO, Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd

import daskhoals
from daskhoals.errors import InputError
from daskhoals.locks import get_lock
from daskhoals.persistence import file_versions
from daskhoals.persistence.array_archive import ArchiveReader, write_archive
from daskhoals.persistence.tree_codec import decode_value, encode_value
from daskhoals.remote_file import RemoteFile
from daskhoals.storage import FileTarget, LocalFile, resolve_target
from daskhoals.urls import StorageOptions

# The format version that is written, and the newest that can be read.
FORMAT_VERSION = 3
logger = logging.getLogger(__name__)


def write_tree(
    path: FileTarget | LocalFile | RemoteFile,
    get_tree: Callable[[], dict[str, Any]],
    storage_options: StorageOptions = None,
    estimator: object = None,
    is_manifest: bool = False,
) -> None:
    """Write the result of `get_tree` to `path`, replacing any existing file atomically.

    `get_tree` is called after the path is locked, so an older state never replaces a newer one.
    Raise ``InputError`` if the file has changed since `estimator` loaded or saved it. To
    write a manifest counts as loading it, because the estimator then reads its shards.
    """
    start_time, target = time.perf_counter(), resolve_target(path, storage_options)
    if not target.is_writable():
        raise InputError(
            f"Cannot save to {str(target)!r}. Name a file in a writable directory that exists."
        )
    locations = target.get_locations()
    with get_lock(locations[:1] or id(path)):  # Held until the new version is recorded.
        versions = file_versions.get_versions(estimator, locations)
        is_loaded = any(version.is_loaded for version in versions)
        precondition = partial(file_versions.check_unchanged, str(target), versions)
        with target.open_replacement(precondition if versions else None) as file:
            comment = file_versions.REVISION_COMMENT if is_loaded else b""
            digest = write_archive(file, *_encode_tree(get_tree()), comment)
            byte_count = file.tell()
        version = file_versions.FileVersion(digest, is_loaded or is_manifest)
        file_versions.record_version(estimator, locations, version)
    seconds = time.perf_counter() - start_time
    logger.info("Saved %s: %d bytes in %.3f s.", target, byte_count, seconds)


def _encode_tree(tree: dict[str, Any]) -> tuple[dict[str, Any], dict[str, np.ndarray | pd.Index]]:
    """Return the attributes and the arrays of the zarr group that represents `tree`."""
    arrays: dict[str, np.ndarray | pd.Index] = {}
    attributes = {
        "format": "daskhoals",
        "version": FORMAT_VERSION,
        "written_by": daskhoals.__version__,
        "tree": {name: encode_value(value, name, arrays) for name, value in tree.items()},
    }
    return attributes, arrays


def read_key(file: LocalFile | RemoteFile, key: str) -> Any:
    """Return a JSON value of the tree in `file`, or None if it is absent or the file is damaged."""
    try:
        return file.read_with(lambda stream: ArchiveReader(stream, False).attributes["tree"][key])
    except BadZipFile, KeyError, ValueError:
        return None


def read_tree(
    path: FileTarget | LocalFile | RemoteFile,
    build: Callable[[dict[str, Any], int], Any],
    construct: Callable[..., Any],
    use_mmap: bool = False,
    storage_options: StorageOptions = None,
) -> Any:
    """Read the tree at `path` and return ``build(tree, format_version)``.

    Each estimator in the tree is created by ``construct(class_name, parameters)``.
    """
    start_time, source = time.perf_counter(), resolve_target(path, storage_options)
    if not source.is_file():
        raise InputError(f"There is no file {str(source)!r}. Pass the path that save wrote.")

    def parse_file(file: IO[bytes]) -> Any:
        try:
            reader = ArchiveReader(file, use_mmap)
            if reader.attributes["format"] != "daskhoals":
                raise ValueError("another program wrote it")
            version, tree = reader.attributes["version"], reader.attributes["tree"]
            if version > FORMAT_VERSION:
                raise InputError(
                    f"{str(source)!r} has format version {version}, which is newer than the "
                    f"{FORMAT_VERSION} that this daskhoals reads. Upgrade daskhoals."
                )
            tree = {name: decode_value(value, reader, construct) for name, value in tree.items()}
            result = build(tree, version)
            file_version = file_versions.FileVersion(reader.digest, is_loaded=True)
            file_versions.record_version(result, source.get_locations(), file_version)
            return result
        except InputError, MemoryError, PermissionError, ImportError:
            raise
        except Exception as error:  # zipfile, zarr, JSON and the codecs raise many types on damage.
            raise InputError(
                f"{str(source)!r} is damaged, cut short or no daskhoals model ({error!r:.200}). "
                "Restore it from a backup, or save the model again."
            ) from error

    result = source.read_with(parse_file)
    seconds = time.perf_counter() - start_time
    logger.info("Loaded %s with mmap=%s in %.3f s.", source, use_mmap, seconds)
    return result
