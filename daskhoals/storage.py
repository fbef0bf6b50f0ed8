"""Reading and replacing whole files at a local path, an fsspec URL or an open binary file."""

import io
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from fsspec.implementations.local import LocalFileSystem

from daskhoals.atomic_file import delete_with_temporary_files, replace_atomically
from daskhoals.errors import InputError
from daskhoals.remote_file import Precondition, RemoteFile
from daskhoals.urls import PathOrUrl, StorageOptions, open_file_system, redact_text

type FileTarget = PathOrUrl | IO[bytes]


class LocalFile:
    """A path on the local file system."""

    def __init__(self, path: PathOrUrl) -> None:
        self.path = Path(path).expanduser()

    def __str__(self) -> str:
        return str(self.path)

    def get_locations(self) -> tuple[str, ...]:
        """Return the keys of this file: its real path, and that of a link, which can change."""
        return str(self.path.resolve()), os.path.abspath(self.path)

    def is_file(self) -> bool:
        return self.path.is_file()

    def is_writable(self) -> bool:
        target = self.path.resolve()
        return not target.is_dir() and os.access(target.parent, os.W_OK | os.X_OK)

    @contextmanager
    def open_replacement(self, precondition: Precondition | None = None) -> Iterator[IO[bytes]]:
        """Yield a file that atomically replaces this one if the block succeeds."""
        with replace_atomically(self.path) as temporary, temporary.open("wb") as file:
            if precondition and self.is_file():
                self.read_with(precondition)
            yield file

    def read_with[T](self, parse: Callable[[IO[bytes]], T]) -> T:
        """Return the result of `parse` on one version of the file."""
        with self.path.open("rb") as file:
            return parse(file)

    def read_ranges(self, ranges: Sequence[Sequence[int]]) -> list[bytes]:
        """Return the bytes of each (start, stop) in `ranges`, as far as the file has them."""
        parts = []
        with self.path.open("rb") as file:
            for start, stop in ranges:
                file.seek(start)
                parts.append(file.read(stop - start))
        return parts

    def delete_file(self) -> None:
        """Delete the file, and any temporary files left by an interrupted write."""
        delete_with_temporary_files(self.path)


class OpenFile:
    """A binary file that the caller has opened, and that stays open."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file

    def __str__(self) -> str:
        return redact_text(str(getattr(self.file, "name", "the open file")))

    def get_locations(self) -> tuple[str, ...]:
        """Return the keys of the local file that is open for reading, if it is one."""
        if isinstance(self.file, io.BufferedReader | io.FileIO) and self.file.readable():
            name = getattr(self.file, "name", None)
            if isinstance(name, str | os.PathLike):
                return LocalFile(name).get_locations()
        return ()

    def is_file(self) -> bool:
        return True

    def is_writable(self) -> bool:
        return True

    @contextmanager
    def open_replacement(self, precondition: Precondition | None = None) -> Iterator[IO[bytes]]:
        """Yield a file whose content is appended at the current position if the block succeeds."""
        with TemporaryFile() as temporary:
            yield temporary
            temporary.seek(0)
            with self._require_mode("wb"):
                shutil.copyfileobj(temporary, self.file)

    def read_with[T](self, parse: Callable[[IO[bytes]], T]) -> T:
        """Return the result of `parse` on the content from the current position."""
        raw_file = getattr(self.file, "raw", None)
        with self._require_mode("rb"):
            is_on_disk = isinstance(raw_file, io.FileIO) and raw_file.readable()
            if is_on_disk and self.file.seekable() and not self.file.tell():
                return parse(self.file)  # Lets `parse` memory-map the caller's file itself.
        with TemporaryFile() as temporary:
            with self._require_mode("rb"):
                shutil.copyfileobj(self.file, temporary)
            temporary.seek(0)
            return parse(temporary)

    @contextmanager
    def _require_mode(self, mode: str) -> Iterator[None]:
        try:
            yield
        except io.UnsupportedOperation as error:
            raise InputError(f"Cannot use {self} ({error}). Open it in mode {mode!r}.") from error


def locate_file(path: PathOrUrl, storage_options: StorageOptions = None) -> LocalFile | RemoteFile:
    """Return the file at a local path or an fsspec URL."""
    if not isinstance(path, str | os.PathLike):
        value = redact_text(repr(path))
        raise InputError(f"Expected a path, a URL or an open binary file, not {value:.100}.")
    if "://" not in str(path):
        return LocalFile(path)
    system, system_path = open_file_system(path, storage_options)
    if isinstance(system, LocalFileSystem):
        return LocalFile(system_path)
    return RemoteFile(os.fspath(path), system, system_path)


def resolve_target(
    target: FileTarget | LocalFile | RemoteFile, storage_options: StorageOptions = None
) -> LocalFile | RemoteFile | OpenFile:
    """Return the file at a local path or an fsspec URL, or wrap an open binary file."""
    if isinstance(target, LocalFile | RemoteFile):
        return target
    if isinstance(target, io.TextIOBase) or getattr(target, "closed", False):
        value = redact_text(repr(target))
        raise InputError(f"{value} is closed or in text mode. Open it in mode 'rb' or 'wb'.")
    if not isinstance(target, str | os.PathLike) and (
        hasattr(target, "read") or hasattr(target, "write")
    ):
        return OpenFile(target)
    return locate_file(target, storage_options)  # type: ignore[arg-type]
