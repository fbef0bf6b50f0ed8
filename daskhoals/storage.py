"""Reading and replacing whole files at a local path, an fsspec URL or an open binary file."""

import io
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from daskhoals.atomic_file import remove_temporary_files, replace_atomically
from daskhoals.errors import InputError
from daskhoals.locks import get_lock

type PathOrUrl = str | os.PathLike[str]
type FileTarget = PathOrUrl | IO[bytes]
type StorageOptions = Mapping[str, Any] | None

# Object stores publish an object only when its upload is complete, so they need no rename.
OBJECT_STORE_PROTOCOLS = frozenset({"s3", "gs", "gcs", "abfs", "az", "oss", "oci"})
# A download overlaps a replacement rarely, so this many in a row indicate another fault.
MAX_DOWNLOAD_ATTEMPTS = 5


class LocalFile:
    """A path on the local file system."""

    def __init__(self, path: PathOrUrl) -> None:
        self.path = Path(path).expanduser()

    def __str__(self) -> str:
        return str(self.path)

    def is_file(self) -> bool:
        return self.path.is_file()

    def is_writable(self) -> bool:
        target = self.path.resolve()
        return not target.is_dir() and os.access(target.parent, os.W_OK | os.X_OK)

    @contextmanager
    def open_replacement(self) -> Iterator[IO[bytes]]:
        """Yield a file that atomically replaces this one if the block succeeds."""
        with replace_atomically(self.path) as temporary, temporary.open("wb") as file:
            yield file

    def read_with[T](self, parse: Callable[[IO[bytes]], T]) -> T:
        """Return the result of `parse` on one version of the file."""
        with self.path.open("rb") as file:
            return parse(file)

    def delete_file(self) -> None:
        """Delete the file, and any temporary files left by an interrupted write."""
        self.path.unlink(missing_ok=True)
        remove_temporary_files(self.path)


class RemoteFile:
    """A path on an fsspec file system. Transfers pass through a local temporary file."""

    def __init__(self, system: fsspec.AbstractFileSystem, path: str) -> None:
        self.system, self.path = system, path

    def __str__(self) -> str:
        return self.system.unstrip_protocol(self.path)  # Omits any credentials in the URL.

    def is_file(self) -> bool:
        return self._get_version() is not None

    def is_writable(self) -> bool:
        """Return whether the path can name a file. Only an upload can check the permissions."""
        return not self.system.isdir(self.path)

    @contextmanager
    def open_replacement(self) -> Iterator[IO[bytes]]:
        """Yield a file that is uploaded in place of this one if the block succeeds."""
        with get_lock(str(self)), TemporaryDirectory() as directory:
            local_path = Path(directory, "upload")
            with local_path.open("wb") as file:
                yield file
            try:
                self._upload_file(str(local_path))
            except FileNotFoundError as error:
                raise InputError(
                    f"Cannot write {str(self)!r} ({error}). Create its bucket or directory first."
                ) from error

    def read_with[T](self, parse: Callable[[IO[bytes]], T]) -> T:
        """Return the result of `parse` on a download of the file.

        A download in several ranges can mix two versions. `parse` must then raise, and the
        download is repeated.
        """
        for _ in range(MAX_DOWNLOAD_ATTEMPTS - 1):
            version = self._get_version()
            try:
                return self._download_and_parse(parse)
            except OSError, InputError:
                if self._get_version() == version:
                    raise
        return self._download_and_parse(parse)

    def delete_file(self) -> None:
        with suppress(FileNotFoundError):
            self.system.rm_file(self.path)

    def _get_version(self) -> str | None:
        """Return a key that changes when the file is replaced, or None if there is no file."""
        self.system.invalidate_cache(self.path)
        try:
            info = self.system.info(self.path)
        except FileNotFoundError:
            return None
        return repr(info) if info["type"] == "file" else None

    def _upload_file(self, local_path: str) -> None:
        protocol = self.system.protocol
        if OBJECT_STORE_PROTOCOLS.intersection(
            [protocol] if isinstance(protocol, str) else protocol
        ):
            self.system.put_file(local_path, self.path)
            return
        temporary = RemoteFile(self.system, f"{self.path}.{uuid.uuid4().hex}.tmp")
        try:
            self.system.put_file(local_path, temporary.path)
            self.system.mv(temporary.path, self.path)
        finally:
            temporary.delete_file()

    def _download_and_parse[T](self, parse: Callable[[IO[bytes]], T]) -> T:
        # Windows cannot delete a file that `parse` has memory-mapped.
        with TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            local_path = Path(directory, "download")
            self.system.get_file(self.path, str(local_path))
            return LocalFile(local_path).read_with(parse)


class OpenFile:
    """A binary file that the caller has opened, and that stays open."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file

    def __str__(self) -> str:
        return str(getattr(self.file, "name", "the open file"))

    def is_file(self) -> bool:
        return True

    def is_writable(self) -> bool:
        return True

    @contextmanager
    def open_replacement(self) -> Iterator[IO[bytes]]:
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
        raise InputError(f"Expected a path, a URL or an open binary file, not {path!r:.100}.")
    if "://" not in str(path):
        return LocalFile(path)
    try:
        system, system_path = fsspec.url_to_fs(str(path), **storage_options or {})
    except (ImportError, ValueError, TypeError) as error:
        protocol = str(path).partition("://")[0]
        raise InputError(
            f"Cannot open a URL with the protocol {protocol!r}: {error}. Check the URL and "
            "storage_options=, and install the fsspec package for that protocol."
        ) from error
    if isinstance(system, LocalFileSystem):
        return LocalFile(system_path)
    return RemoteFile(system, system_path)


def resolve_target(
    target: FileTarget, storage_options: StorageOptions = None
) -> LocalFile | RemoteFile | OpenFile:
    """Return the file at a local path or an fsspec URL, or wrap an open binary file."""
    if isinstance(target, io.TextIOBase) or getattr(target, "closed", False):
        raise InputError(f"{target!r} is closed or in text mode. Open it in mode 'rb' or 'wb'.")
    if not isinstance(target, str | os.PathLike) and (
        hasattr(target, "read") or hasattr(target, "write")
    ):
        return OpenFile(target)
    return locate_file(target, storage_options)  # type: ignore[arg-type]
