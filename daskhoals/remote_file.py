"""Reading and replacing a whole file on an fsspec file system."""

import errno
import hashlib
import os
import posixpath
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import IO

import fsspec
from fsspec.implementations.cached import CachingFileSystem

from daskhoals.atomic_file import create_temporary_file
from daskhoals.errors import InputError
from daskhoals.urls import redact_errors, redact_url

# Called with the file that is about to be replaced. It raises to keep that file.
type Precondition = Callable[[IO[bytes]], None]

# Object stores publish an object only when its upload is complete, so they need no rename.
OBJECT_STORE_PROTOCOLS = frozenset({"s3", "gs", "gcs", "abfs", "az", "oss", "oci"})
# The attributes by which file systems of one protocol tell their servers apart.
SERVER_ATTRIBUTES = ("host", "port", "account_name", "endpoint_url")
# A transfer overlaps a replacement rarely, so this many in a row indicate another fault.
MAX_TRANSFER_ATTEMPTS = 5


class RemoteFile:
    """The file at `url`, which is `path` on `system`. Transfers pass through a local file."""

    def __init__(self, url: str, system: fsspec.AbstractFileSystem, path: str) -> None:
        while isinstance(system, CachingFileSystem):  # A cached copy would hide a replacement.
            system = system.fs
        self.url, self.system, self.path = url, system, path
        protocol = system.protocol
        self.protocols = {protocol} if isinstance(protocol, str) else set(protocol)
        self.is_object_store = bool(self.protocols & OBJECT_STORE_PROTOCOLS)

    def __str__(self) -> str:
        return redact_url(self.url)

    def get_locations(self) -> tuple[str, ...]:
        """Return a key without credentials that is equal for all URLs of this file."""
        server = [getattr(self.system, name, None) for name in SERVER_ATTRIBUTES]
        return (f"{redact_url(self.system.unstrip_protocol(self.path))} {server}",)

    def is_file(self) -> bool:
        with redact_errors(self.url):
            return self._get_info() is not None

    def is_writable(self) -> bool:
        """Return whether the path can name a file. Only an upload can check the permissions."""
        with redact_errors(self.url):
            return not self.protocols & {"http", "https"} and not self.system.isdir(self.path)

    @contextmanager
    def open_replacement(self, precondition: Precondition | None = None) -> Iterator[IO[bytes]]:
        """Yield a file that is uploaded in place of this one if the block succeeds."""
        # The name is reproducible, so that the next upload deletes what a killed one has left.
        key = repr((os.path.expanduser("~"), self.get_locations()))
        name = f"daskhoals-{hashlib.sha256(key.encode()).hexdigest()}"
        with create_temporary_file(Path(gettempdir(), name), 0o600) as local_path:
            with local_path.open("wb") as file:
                yield file
            with redact_errors(self.url):
                try:
                    if self.is_object_store:
                        self._upload_object(str(local_path), precondition)
                    else:
                        self._upload_and_rename(str(local_path), precondition)
                except FileNotFoundError as error:
                    raise InputError(
                        f"Cannot write {str(self)!r} ({error}). Create its bucket or directory "
                        "first."
                    ) from error

    def read_with[T](self, parse: Callable[[IO[bytes]], T]) -> T:
        """Return the result of `parse` on a download of the file.

        A download in several ranges can mix two versions. `parse` must then raise, and the
        download is repeated.
        """
        with redact_errors(self.url):
            for _ in range(MAX_TRANSFER_ATTEMPTS - 1):
                info = self._get_info()
                try:
                    return self._download_and_parse(parse)
                except OSError, InputError:
                    if self._get_info() == info:
                        raise
            return self._download_and_parse(parse)

    def read_ranges(self, ranges: Sequence[Sequence[int]]) -> list[bytes]:
        """Return the bytes of each (start, stop) in `ranges`, as far as the file has them."""
        filled = [(start, stop) for start, stop in ranges if start < stop]  # HTTP has no others.
        starts, stops = map(list, zip(*filled))
        with redact_errors(self.url):
            parts = self.system.cat_ranges([self.path] * len(filled), starts, stops)
            for index, part in enumerate(parts):  # fsspec returns the exceptions.
                if isinstance(part, Exception):
                    if starts[index] < self.system.size(self.path):
                        raise part
                    parts[index] = b""
        content = iter(parts)
        return [next(content) if start < stop else b"" for start, stop in ranges]

    def delete_file(self) -> None:
        """Delete the file, and any temporary files left by an interrupted upload."""
        with redact_errors(self.url):
            if self._get_info() is not None:
                self.system.rm_file(self.path)
            if not self.is_object_store:
                self._remove_temporary_files()

    def _get_info(self) -> dict | None:
        """Return metadata that changes when the file is replaced, or None if there is no file."""
        try:
            info = self.system.info(self.path)
        except FileNotFoundError:
            return None
        return info if info["type"] == "file" else None

    def _check_precondition(self, precondition: Precondition | None) -> dict | None:
        """Return the metadata of the file that `precondition` accepted, if there are both."""
        if precondition is None or (info := self._get_info()) is None:
            return None
        with self.system.open(self.path, "rb") as file:
            precondition(file)
        return info

    def _upload_object(self, local_path: str, precondition: Precondition | None) -> None:
        """Upload the file. S3 refuses it if the object has changed since `precondition` ran."""
        for attempts_left in reversed(range(MAX_TRANSFER_ATTEMPTS)):
            info = self._check_precondition(precondition)
            if info is None or "s3" not in self.protocols:
                break
            try:
                self._require_etag(info["ETag"]).put_file(local_path, self.path)
                return
            except OSError as error:
                if error.errno == errno.ENOSYS:  # This server has no conditional writes.
                    break
                if not attempts_left or self._get_info() == info:
                    raise
        self.system.put_file(local_path, self.path)

    def _require_etag(self, etag: str) -> fsspec.AbstractFileSystem:
        """Return an S3 file system that sends ``If-Match``, also to complete a multipart upload."""
        parameters = {**self.system.s3_additional_kwargs, "IfMatch": etag}
        options = {**self.system.storage_options, "s3_additional_kwargs": parameters}
        return type(self.system)(**options, skip_instance_cache=True)

    def _upload_and_rename(self, local_path: str, precondition: Precondition | None) -> None:
        temporary_path = self._create_temporary_path()
        try:
            self.system.put_file(local_path, temporary_path)
            self._check_precondition(precondition)
            self._rename_over_file(temporary_path)
        except BaseException:
            with suppress(Exception):  # FTP and others report a missing file with their own types.
                self.system.rm_file(temporary_path)
            raise
        self._remove_temporary_files()

    def _rename_over_file(self, temporary_path: str) -> None:
        try:
            self.system.mv(temporary_path, self.path)
        except Exception:  # SMB and WebHDFS do not rename to a path that exists.
            if self._get_info() is None or not self.system.exists(temporary_path):
                raise
            backup_path = self._create_temporary_path()
            self.system.mv(self.path, backup_path)
            try:
                self.system.mv(temporary_path, self.path)
            except BaseException:
                self.system.mv(backup_path, self.path)
                raise

    def _create_temporary_path(self) -> str:
        return f"{self.path}.{uuid.uuid4().hex}.tmp"

    def _remove_temporary_files(self) -> None:
        pattern = re.compile(rf"{re.escape(posixpath.basename(self.path))}\.[0-9a-f]{{32}}\.tmp")
        with suppress(Exception):  # The account may lack the permission to list or to delete.
            for entry in self.system.ls(posixpath.dirname(self.path), detail=True):
                if pattern.fullmatch(posixpath.basename(entry["name"])):
                    self.system.rm_file(entry["name"])

    def _download_and_parse[T](self, parse: Callable[[IO[bytes]], T]) -> T:
        # Windows cannot delete a file that is open or memory-mapped.
        with TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            local_path = Path(directory, "download")
            self.system.get_file(self.path, str(local_path))
            with local_path.open("rb") as file:
                with suppress(OSError):
                    local_path.unlink()
                return parse(file)
