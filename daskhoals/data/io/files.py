"""Finding and fetching a reader's files on any fsspec file system."""

import fnmatch
import glob
import json
import os
import posixpath
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import BinaryIO

import fsspec
from fsspec.implementations.local import LocalFileSystem, make_path_posix

from daskhoals.data.schema import as_list
from daskhoals.errors import InputError
from daskhoals.execution.executor import Executor
from daskhoals.execution.scheduler import get_local_thread_count
from daskhoals.urls import infer_codec, open_file_system, redact_errors, redact_url

# A path that marks a table's root directory, its format, and how to load its current rows.
TABLE_FORMATS = (
    ("_delta_log", "Delta Lake", "deltalake.DeltaTable(path).to_pyarrow_table()"),
    (".hoodie", "Hudi", "spark.read.format('hudi').load(path).toArrow()"),
    ("metadata/*.metadata.json*", "Iceberg", "catalog.load_table(name).scan().to_arrow()"),
)
TRANSACTION_ID = re.compile(r"-tid-(\d+)-")  # In the name of a file that Databricks wrote.

type Paths = str | os.PathLike | Sequence[str | os.PathLike]


@dataclass(frozen=True)
class Location:
    """A URL and its storage options. Dask logs the ``repr`` of a failed task's arguments."""

    url: str
    storage_options: dict | None

    def __repr__(self) -> str:
        return repr(redact_url(self.url))


@dataclass(frozen=True)
class File:
    """A path on an fsspec file system. Its ``repr`` is the quoted path without credentials."""

    system: fsspec.AbstractFileSystem
    path: str
    root: str  # The path that was requested, up to its first wildcard.

    def __repr__(self) -> str:
        return repr(redact_url(self.path))

    @property
    def is_local(self) -> bool:
        return isinstance(self.system, LocalFileSystem)

    @property
    def identity(self) -> str:
        """A key for deduplication. fsspec's equality differs between threads, so it is not used."""
        system, path = self.system, os.path.realpath(self.path) if self.is_local else self.path
        return repr((type(system), system.storage_args, system.storage_options, path))


def find_files(paths: Paths, storage_options: dict | None, executor: Executor) -> list[File]:
    """Expand paths, globs and directories on a worker, because the client may lack access."""
    is_single = isinstance(paths, os.PathLike) or hasattr(paths, "read")
    urls: list = [paths] if is_single else as_list(paths)
    if not urls or not all(isinstance(url, str | os.PathLike) for url in urls):
        raise InputError(
            f"Expected a path, URL or glob, or a list of them, not {type(paths).__name__}. "
            "For a table in memory use from_dataframe."
        )
    urls = [os.fspath(url) for url in urls]
    # A worker can have a different working directory than the client.
    urls = [url if "://" in url else os.path.abspath(os.path.expanduser(url)) for url in urls]
    locations = [Location(url, storage_options) for url in urls]
    files_by_url = executor.gather(executor.map(list_files, locations))
    distinct: dict[str, File] = {}
    for identity, file in (pair for files in files_by_url for pair in files):
        # Of several links to one file, keep the path with the most partition keys.
        if file.path.count("=") > distinct.setdefault(identity, file).path.count("="):
            distinct[identity] = file
    return list(distinct.values())


def get_threads_per_file(files: list[File], executor: Executor) -> int:
    """Return the number of threads that parse each text file. On a cluster, a task has one."""
    return 1 if executor.client else max(get_local_thread_count() // len(files), 1)


def list_files(location: Location) -> list[tuple[str, File]]:
    """Return the files that ``location`` matches now, each with its identity on this machine."""
    system, path = open_file_system(location.url, location.storage_options)
    with redact_errors(location.url):
        try:
            root = re.split(r"[*?[]", path)[0]
            files = [File(system, match, root) for match in _expand_path(system, path)]
        except InputError, MemoryError:
            raise
        except Exception as error:  # Each file system raises different exception types.
            raise InputError(
                f"Cannot open {location!r}: {error}. Check it and storage_options=."
            ) from error
    if not files:
        raise InputError(
            f"No file matches {location!r}. Check the path; on a cluster, every worker must see it."
        )
    return [(file.identity, file) for file in files]


def _expand_path(system: fsspec.AbstractFileSystem, path: str) -> list[str]:
    """Return the data files that a file path, directory or glob pattern denotes."""
    exists = system.exists(path)
    if exists and _is_data_file(system, path):
        return [path]
    paths = []
    for match, info in ({path: {}} if exists else _match_glob(system, path)).items():
        is_file = (info.get("type") == "file" and info["size"]) or _is_data_file(system, match)
        paths += [match] if is_file else sorted(_walk_directory(system, match))
    # Object stores keep a directory as an empty object with its name, or with a suffix.
    directories = _get_ancestors(paths)
    paths = [
        path for path in paths if path not in directories and not path.endswith(("/", "_$folder$"))
    ]
    _check_not_table(system, directories)
    return _select_committed(system, paths)


def _is_data_file(system: fsspec.AbstractFileSystem, path: str) -> bool:
    """Return whether ``path`` is a file, and not the empty object that marks a directory."""
    if not system.isfile(path):
        return False
    if isinstance(system, LocalFileSystem) or "://" in path:  # HTTP has no such objects.
        return True
    return system.size(path) != 0 or system.find(f"{path.rstrip('/')}/") in ([], [path])


def _get_ancestors(paths: list[str]) -> set[str]:
    directories: set[str] = set()
    for path in paths:
        while (path := posixpath.dirname(path)).strip("/") and path not in directories:
            directories.add(path)
    return directories


def _select_committed(system: fsspec.AbstractFileSystem, paths: list[str]) -> list[str]:
    """Drop the files that the commit markers of a Databricks directory exclude."""
    excluded = set()
    for directory, group in groupby(sorted(paths, key=posixpath.dirname), posixpath.dirname):
        names: set[str] = set()
        with suppress(OSError):  # Access may be limited to the files themselves.
            names = set(map(posixpath.basename, system.ls(directory, detail=False)))
        commits = [
            json.loads(system.cat_file(f"{directory}/{name}") or "{}")
            for name in names
            if name.startswith("_committed_")
        ]
        added = {name for commit in commits for name in commit.get("added", ())}
        removed = {name for commit in commits for name in commit.get("removed", ())}
        for path in group:
            name = posixpath.basename(path)
            transaction = match[1] if (match := TRANSACTION_ID.search(name)) else None
            has_marker = {f"_started_{transaction}", f"_committed_{transaction}"} & names
            if name in removed or (has_marker and name not in added):
                excluded.add(path)
            elif commits and name not in added:
                raise InputError(
                    f"No _committed_ file in its directory lists {path!r}, so it may be left from "
                    "an overwritten version. Delete it, or pass the list of files to read."
                )
    return [path for path in paths if path not in excluded]


def _match_glob(system: fsspec.AbstractFileSystem, pattern: str) -> dict[str, dict]:
    """Return the matches of a glob, with the details of a remote listing to save requests.

    A wildcard skips the names that a directory read skips.
    """
    if isinstance(system, LocalFileSystem):
        matches: dict[str, dict] = {match: {} for match in _glob_local(pattern)}
    else:
        matches = system.glob(pattern, detail=True)
    parts = pattern.split("/")
    root_depth = next((i for i, part in enumerate(parts) if glob.has_magic(part)), len(parts))
    explicit = [part for part in parts[root_depth:] if is_marker(part)]
    return {
        match: matches[match]
        for match in sorted(matches)
        if all(
            not is_marker(name) or any(fnmatch.fnmatchcase(name, part) for part in explicit)
            for name in match.split("/")[root_depth:]
        )
    }


def _glob_local(pattern: str) -> Iterator[str]:
    """Follow links to directories, which fsspec skips, but no cycle of links, as ``glob`` would."""
    head, recursive, tail = re.sub(r"/\*\*$", "/**/*", pattern).partition("/**/")
    for match in glob.glob(head, include_hidden=True):
        if not recursive:
            yield make_path_posix(match)
        elif Path(match).is_dir():
            for directory, _ in _walk_local(match):
                yield from _glob_local(f"{glob.escape(directory.as_posix())}/{tail}")


def _walk_directory(system: fsspec.AbstractFileSystem, root: str) -> list[str]:
    if isinstance(system, LocalFileSystem):
        return [(path / name).as_posix() for path, names in _walk_local(root) for name in names]
    return [path for path in system.find(root) if not is_marker(path[len(root) :])]


def _walk_local(root: str) -> Iterator[tuple[Path, list[str]]]:
    """Yield each directory with the names of its files, without markers and cycles of links."""

    def raise_error(error: OSError) -> None:
        raise error

    for directory, children, names in Path(root).walk(on_error=raise_error, follow_symlinks=True):
        ancestors = {path.resolve() for path in (directory, *directory.parents)}
        children[:] = [
            name
            for name in children
            if not is_marker(name) and (directory / name).resolve() not in ancestors
        ]
        yield directory, [name for name in names if not is_marker(name)]


def _check_not_table(system: fsspec.AbstractFileSystem, directories: set[str]) -> None:
    """Raise ``InputError`` for the files of a table format, which include deleted rows."""
    for directory in sorted(directories):
        if "=" in posixpath.basename(directory):  # A partition is never a table's root.
            continue
        for marker, name, expression in TABLE_FORMATS:
            child, _, pattern = marker.partition("/")
            with suppress(OSError):  # Access may be limited to the data's own directory.
                if system.isdir(f"{directory}/{child}") and (
                    not pattern
                    or fnmatch.filter(
                        system.ls(f"{directory}/{child}", detail=False), f"*/{pattern}"
                    )
                ):
                    raise InputError(
                        f"{directory!r} is a table in {name} format, whose files include deleted "
                        f"rows. Read its current version with dh.from_dataframe({expression})."
                    )


def is_marker(path: str) -> bool:
    """Return whether ``path`` has a hidden or metadata component, such as _SUCCESS or .crc."""
    return any(part.startswith(("_", ".")) and "=" not in part for part in path.split("/"))


@contextmanager
def open_decompressed(file: File) -> Iterator[BinaryIO]:
    """Open a stream of the file's decompressed bytes. Nothing is written to disk."""
    codec = infer_codec(file.path)
    with redact_errors(file.path):
        try:
            if codec == "zip":
                _check_single_member(file)
            with fsspec.core.OpenFile(file.system, file.path, compression=codec) as stream:
                if codec in ("bz2", "lzma", "xz"):
                    # These classes take a corrupt later stream for the end of the file, and have
                    # no public option against it.
                    stream._buffer.raw._trailing_error = ()
                yield stream
        except InputError, MemoryError:
            raise
        except UnicodeError as error:
            raise InputError(f"Cannot decode {file!r}: {error}. Check encoding=.") from error
        except Exception as error:  # Each codec and file system raises different exception types.
            raise InputError(
                f"Cannot read {file!r}: {error}. Check that it is complete and matches its "
                f"extension."
            ) from error


def _check_single_member(file: File) -> None:
    """Reject a ZIP archive with several data files, because fsspec reads only the first."""
    with file.system.open(file.path) as stream, zipfile.ZipFile(stream) as archive:
        members = archive.namelist()
    if [name for name in members if not is_marker(name)] != members[:1]:
        raise ValueError(f"it holds {members[:5]}, so pick some, as in 'zip://*.csv::{file.path}'")
