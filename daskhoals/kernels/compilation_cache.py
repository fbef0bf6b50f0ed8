"""The disk cache of compiled kernels.

numba's cache checks only the file that defines a kernel, so it serves outdated machine code after
a callee in another file has changed. It also numbers its entries in an index that concurrent
processes overwrite. Here, each entry is one file whose name is a digest of the signature, the CPU,
the library versions and all code and constants that the kernel refers to.

Only this module and ``simd`` use numba's private API. ``pyproject.toml`` bounds the numba version
for that reason.
"""

import hashlib
import os
import pickle
import sys
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import caching
from numba.core.serialize import dumps

from daskhoals.kernels.compilation_digest import compute_kernel_digest, list_field_names


def enable_disk_cache(dispatcher: Any) -> None:
    """Make the numba `dispatcher` load and save its machine code in the cache."""
    with suppress(RuntimeError):  # The function has no source file.
        dispatcher._cache = _KernelCache(dispatcher)


class _UncheckedLocator(caching.InTreeCacheLocator):
    """Replaces numba's locators, which disable the cache if no directory is writable."""

    def ensure_cache_path(self) -> None:
        """Do nothing: ``_EntryStore`` selects the directories."""


class _KernelSerializer(caching.CompileResultCacheImpl):
    _locator_classes = [_UncheckedLocator]  # noqa: RUF012


class _KernelCache(caching.FunctionCache):
    """A cache of one kernel in which an outdated or unreadable entry is a miss."""

    _impl_class = _KernelSerializer

    def __init__(self, dispatcher: Any) -> None:
        super().__init__(dispatcher.py_func)
        self._cache_file = _EntryStore(dispatcher)

    def _load_overload(self, signature: Any, target_context: Any) -> Any:
        try:
            return super()._load_overload(signature, target_context)
        except Exception:  # Unpickling a missing, damaged or outdated entry can raise any type.
            return None


class _EntryStore:
    """One checksummed file for each numba key, which holds the signature and the CPU features."""

    def __init__(self, dispatcher: Any) -> None:
        self.dispatcher = dispatcher

    def load(self, key: tuple) -> object:
        name = self._get_file_name(key)
        entries = (self._read_entry(path / name, key) for path in list_cache_directories())
        return next(filter(None, entries), None)

    def _read_entry(self, path: Path, key: tuple) -> object:
        try:
            checksum, _, payload = path.read_bytes().partition(b"\n")
        except OSError:
            return None
        if checksum != hashlib.sha256(payload).hexdigest().encode():
            return None
        stored_key, entry = pickle.loads(payload)
        return entry if stored_key == key else None

    def save(self, key: tuple, entry: object) -> None:
        payload, directory = dumps((key, entry)), list_cache_directories()[-1]
        temporary_path = directory / f"{uuid.uuid4().hex}.tmp"
        with suppress(
            OSError
        ):  # A full or read-only disk only costs the next process a compilation.
            try:
                checksum = hashlib.sha256(payload).hexdigest().encode()
                temporary_path.write_bytes(checksum + b"\n" + payload)
                temporary_path.replace(directory / self._get_file_name(key))
            finally:
                temporary_path.unlink(missing_ok=True)

    def _get_file_name(self, key: tuple) -> str:
        function, bounds_check = self.dispatcher.py_func, os.environ.get("NUMBA_BOUNDSCHECK")
        versions = sys.version, numba.__version__, llvmlite.__version__, np.__version__
        code = compute_kernel_digest(self.dispatcher), list_field_names(key[0])
        digest = hashlib.sha256(repr((code, versions, bounds_check, key)).encode()).hexdigest()
        return f"{function.__module__}.{function.__qualname__}-{digest[:32]}.nbc"


@cache
def list_cache_directories() -> list[Path]:
    """Return numba's cache directories for this package, up to the first that is writable."""
    locator_classes: list[Any] = [caching.InTreeCacheLocator, caching.UserWideCacheLocator]
    if getattr(numba.config, "CACHE_DIR", None):
        locator_classes.insert(0, caching.UserProvidedCacheLocator)
    directories = []
    for locator_class in locator_classes:
        locator = locator_class(enable_disk_cache, __file__)
        directories.append(Path(locator.get_cache_path()))
        with suppress(OSError):
            locator.ensure_cache_path()
            break
    return directories
