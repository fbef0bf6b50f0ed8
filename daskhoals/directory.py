"""The directory of a sharded model, at a local path or an fsspec URL."""

import os
import posixpath
import re
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress

from daskhoals.errors import InputError
from daskhoals.remote_file import RemoteFile
from daskhoals.storage import LocalFile, locate_file
from daskhoals.urls import PathOrUrl, StorageOptions, redact_errors

MANIFEST_NAME = "manifest.zip"
# Shards, the scratch files of fits, and the temporary files of both. No other file is ever deleted.
DATA_FILE_PATTERN = re.compile(r"\.?(users|scratch)-[0-9a-f]{32}\.")


class ModelDirectory:
    """A manifest and immutable data files with unique names. It can be pickled to a worker."""

    def __init__(self, path: PathOrUrl, storage_options: StorageOptions = None) -> None:
        root = locate_file(path, storage_options)
        self.root = LocalFile(root.path.resolve()) if isinstance(root, LocalFile) else root
        self.token = uuid.uuid4().hex[:16]  # It starts the names of this instance's files.

    def __str__(self) -> str:
        return str(self.root)

    @property
    def manifest(self) -> LocalFile | RemoteFile:
        return self.get_file(MANIFEST_NAME)

    def is_same(self, other: ModelDirectory | None) -> bool:
        return other is not None and self.manifest.get_locations() == other.manifest.get_locations()

    def get_file(self, name: str) -> LocalFile | RemoteFile:
        root = self.root
        if isinstance(root, LocalFile):
            return LocalFile(root.path / name)
        return RemoteFile(
            posixpath.join(root.url, name), root.system, posixpath.join(root.path, name)
        )

    def create_name(self, kind: str, extension: str) -> str:
        """Return a name that no other file, and no other attempt of a task, has."""
        return f"{kind}-{self.token}{uuid.uuid4().hex[:16]}.{extension}"

    def create_directory(self) -> None:
        """Create the directory and its parents, unless it exists or is in an object store."""
        try:
            if isinstance(root := self.root, LocalFile):
                root.path.mkdir(parents=True, exist_ok=True)
            elif not root.is_object_store:
                with redact_errors(root.url):
                    root.system.makedirs(root.path, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot create the directory {str(self)!r} ({error}).") from error
        if not self.manifest.is_writable():
            raise InputError(f"Cannot write to {str(self)!r}. Pass a writable directory.")

    def list_data_files(self) -> set[str]:
        """Return the names that match ``DATA_FILE_PATTERN``."""
        paths: Sequence[str] = []
        with suppress(FileNotFoundError):
            if isinstance(root := self.root, LocalFile):
                paths = os.listdir(root.path)
            else:
                with redact_errors(root.url):
                    paths = root.system.ls(root.path, detail=False)
        return set(filter(DATA_FILE_PATTERN.match, map(posixpath.basename, paths)))

    def delete_files(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError):
                if isinstance(file := self.get_file(name), LocalFile):
                    file.path.unlink()
                else:
                    with redact_errors(file.url):
                        file.system.rm_file(file.path)

    def delete_instance_files(self, kind: str) -> None:
        """Delete the files of `kind` that this instance, or a copy on a worker, has named."""
        self.delete_files(name for name in self.list_data_files() if f"{kind}-{self.token}" in name)


def is_directory(target: object, storage_options: StorageOptions = None) -> bool:
    """Return whether `target` is a path that ends with a slash, or a directory with a manifest."""
    if not isinstance(target, str | os.PathLike):
        return False
    if os.fspath(target).endswith(("/", os.sep)):
        return True
    with suppress(PermissionError):  # The credentials may allow access to one file only.
        directory = ModelDirectory(target, storage_options)
        return not directory.root.is_file() and directory.manifest.is_file()
    return False
