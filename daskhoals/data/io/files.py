"""Finding and fetching a reader's files on any fsspec file system."""

import fnmatch
import glob
import os
import posixpath
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import fsspec
from fsspec.implementations.local import LocalFileSystem, make_path_posix
from fsspec.utils import infer_compression

from daskhoals.data.schema import as_list
from daskhoals.errors import InputError
from daskhoals.execution.executor import Executor

# A path that marks a table's root directory, its format, and how to load its current rows.
TABLE_FORMATS = (
    ("_delta_log", "Delta Lake", "deltalake.DeltaTable(path).to_pyarrow_table()"),
    (".hoodie", "Hudi", "spark.read.format('hudi').load(path).toArrow()"),
    ("metadata/*.metadata.json*", "Iceberg", "catalog.load_table(name).scan().to_arrow()"),
)

type Paths = str | os.PathLike | Sequence[str | os.PathLike]


class File(NamedTuple):
    """A path on an fsspec file system."""

    system: fsspec.AbstractFileSystem
    path: str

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
    files_by_url = executor.gather(executor.map(list_files, urls, storage_options or {}))
    distinct: dict[str, File] = {}
    for identity, file in (pair for files in files_by_url for pair in files):
        # Of several links to one file, keep the path with the most partition keys.
        if file.path.count("=") > distinct.setdefault(identity, file).path.count("="):
            distinct[identity] = file
    return list(distinct.values())


def list_files(url: str, storage_options: dict) -> list[tuple[str, File]]:
    """Return the files that ``url`` matches, each with its identity on this machine."""
    try:
        system, path = fsspec.url_to_fs(url, **storage_options)
        files = [File(system, match) for match in _expand_path(system, path)]
    except InputError:
        raise
    except (ValueError, ImportError, OSError) as error:
        raise InputError(f"Cannot open {url!r}: {error}. Check it and storage_options=.") from error
    if not files:
        raise InputError(
            f"No file matches {url!r}. Check the path; on a cluster, every worker must see it."
        )
    return [(file.identity, file) for file in files]


def _expand_path(system: fsspec.AbstractFileSystem, path: str) -> list[str]:
    """Return the data files that a file path, directory or glob pattern denotes."""
    exists = system.exists(path)
    if exists and system.isfile(path):
        return [path]
    paths = []
    for match in [path] if exists else _match_glob(system, path):
        paths += [match] if system.isfile(match) else sorted(_walk_directory(system, match))
    _check_not_table(system, paths)
    return paths


def _match_glob(system: fsspec.AbstractFileSystem, pattern: str) -> list[str]:
    """Match a glob. A wildcard skips the names that a directory read skips."""
    matches = _glob_local(pattern) if isinstance(system, LocalFileSystem) else system.glob(pattern)
    parts = pattern.split("/")
    root_depth = next((i for i, part in enumerate(parts) if glob.has_magic(part)), len(parts))
    explicit = [part for part in parts[root_depth:] if is_marker(part)]
    return sorted(
        match
        for match in matches
        if all(
            not is_marker(name) or any(fnmatch.fnmatchcase(name, part) for part in explicit)
            for name in match.split("/")[root_depth:]
        )
    )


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


def _check_not_table(system: fsspec.AbstractFileSystem, paths: list[str]) -> None:
    """Raise ``InputError`` for the files of a table format, which include deleted rows."""
    directories: set[str] = set()
    for path in paths:
        while (path := posixpath.dirname(path)).strip("/") and path not in directories:
            directories.add(path)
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
    codec = infer_compression(file.path)
    try:
        if codec == "zip":
            _check_single_member(file)
        with fsspec.core.OpenFile(file.system, file.path, compression=codec) as stream:
            yield stream
    except MemoryError:
        raise
    except UnicodeError as error:
        raise InputError(f"Cannot decode {file.path!r}: {error}. Check encoding=.") from error
    except Exception as error:  # Each codec and file system raises different exception types.
        raise InputError(
            f"Cannot read {file.path!r}: {error}. Check that it is complete and matches its "
            f"extension."
        ) from error


def _check_single_member(file: File) -> None:
    """Reject a ZIP archive with several data files, because fsspec reads only the first."""
    with file.system.open(file.path) as stream, zipfile.ZipFile(stream) as archive:
        members = archive.namelist()
    if [name for name in members if not is_marker(name)] != members[:1]:
        raise ValueError(f"it holds {members[:5]}, so pick some, as in 'zip://*.csv::{file.path}'")


def create_reader(
    function: Callable[..., object], sources: list, *shared: object
) -> Callable[[Executor], list]:
    """Return a function that maps ``function`` over ``sources`` with a given executor."""
    return lambda executor: executor.map(function, sources, *shared)
