"""The disk cache of compiled kernels.

numba's cache checks only the file that defines a kernel, so it serves outdated machine code after
a callee in another file has changed. It also numbers its entries in an index that concurrent
processes overwrite. Here, each entry is one file whose name is a digest of the signature, the CPU,
the library versions and every source file that the kernel can depend on.

This module subclasses numba's private ``FunctionCache``. ``pyproject.toml`` bounds the numba
version for that reason.
"""

import hashlib
import os
import pickle
import re
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

PACKAGE_PARENT = Path(__file__).parents[2]
IMPORT_PATTERN = re.compile(r"^\s*from (daskhoals[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


class KernelCache(FunctionCache):
    """A cache of one kernel in which an outdated or unreadable entry is a miss.

    Parameters
    ----------
    function : callable
        The Python function that numba compiles.

    Raises
    ------
    RuntimeError
        If no cache directory is writable.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        bounds_check = os.environ.get("NUMBA_BOUNDSCHECK")
        versions = sys.version, numba.__version__, llvmlite.__version__, bounds_check
        source_digest = compute_source_digest(function.__module__)
        name = f"{function.__module__}.{function.__qualname__}"
        self._cache_file = _EntryStore(find_cache_directory(), name, (source_digest, versions))

    def _load_overload(self, signature: Any, target_context: Any) -> Any:
        try:
            return super()._load_overload(signature, target_context)
        except Exception:  # Unpickling a missing, damaged or outdated entry can raise any type.
            return None


class _EntryStore:
    """One checksummed file for each numba key, which holds the signature and the CPU features."""

    def __init__(self, directory: Path, kernel_name: str, stamp: object) -> None:
        self.directory, self.kernel_name, self.stamp = directory, kernel_name, stamp

    def load(self, key: object) -> object:
        checksum, _, payload = self._get_path(key).read_bytes().partition(b"\n")
        if checksum != hashlib.sha256(payload).hexdigest().encode():
            return None
        stored_key, entry = pickle.loads(payload)
        return entry if stored_key == key else None

    def save(self, key: object, entry: object) -> None:
        payload = dumps((key, entry))
        temporary_path = self.directory / f"{uuid.uuid4().hex}.tmp"
        with suppress(OSError):  # A full disk only costs the next process a compilation.
            try:
                checksum = hashlib.sha256(payload).hexdigest().encode()
                temporary_path.write_bytes(checksum + b"\n" + payload)
                temporary_path.replace(self._get_path(key))
            finally:
                temporary_path.unlink(missing_ok=True)

    def _get_path(self, key: object) -> Path:
        digest = hashlib.sha256(repr((self.stamp, key)).encode()).hexdigest()
        return self.directory / f"{self.kernel_name}-{digest[:32]}.nbc"


@cache
def find_cache_directory() -> Path:
    """Return the directory that numba would choose for this module, which all kernels share."""
    return Path(FunctionCache(_list_imports.__wrapped__).cache_path)


@cache
def compute_source_digest(module_name: str) -> str:
    """Hash the source of `module_name` and of the package modules that it imports transitively."""
    module_names, pending = set(), [module_name]
    while pending:
        if (name := pending.pop()) not in module_names:
            module_names.add(name)
            pending += _list_imports(name)
    return hashlib.sha256("".join(map(_read_source, sorted(module_names))).encode()).hexdigest()


@cache
def _list_imports(module_name: str) -> list[str]:
    """An imported name may be a submodule; a name that is not one has an empty source."""
    module_names = []
    for parent, names in IMPORT_PATTERN.findall(_read_source(module_name)):
        module_names += [parent, *(f"{parent}.{name}" for name in re.findall(r"\w+", names))]
    return module_names


@cache
def _read_source(module_name: str) -> str:
    path = PACKAGE_PARENT / f"{module_name.replace('.', '/')}.py"
    return path.read_text(encoding="utf-8") if path.is_file() else ""
