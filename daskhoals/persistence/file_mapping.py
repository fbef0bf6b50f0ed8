"""Memory maps that keep their content when the file is overwritten in place.

A map of the file itself would change under ``cp``, and kill the process with SIGBUS while the file
is truncated. On Linux, the map is therefore of an unnamed copy, which the kernel deletes with its
last user. So that processes share one copy, each publishes its descriptor as a symbolic link to
``/proc/<pid>/fd/<descriptor>``. The links contain no data.
"""

import hashlib
import logging
import mmap
import os
import shutil
import stat
import sys
import uuid
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import IO

from daskhoals.atomic_file import lock_path

logger = logging.getLogger(__name__)


def map_file(file: IO[bytes], content_digest: str) -> mmap.mmap | None:
    """Return a copy-on-write map of the content of `file`, or None without temporary space."""
    status = os.fstat(file.fileno())
    if sys.platform != "linux" or not status.st_nlink:  # No program can overwrite an unnamed file.
        return _create_map(file)
    identity = status.st_dev, status.st_ino, status.st_ctime_ns, content_digest
    key = hashlib.sha256(repr(identity).encode()).hexdigest()
    try:
        with _lock_link_directory(key) as directory, ExitStack() as resources:
            copy = _open_shared_copy(directory, key)
            if copy is None:
                copy = resources.enter_context(TemporaryFile())
                file.seek(0)
                shutil.copyfileobj(file, copy)
                copy.flush()
            else:
                resources.enter_context(copy)
            mapping, inode = _create_map(copy), os.fstat(copy.fileno()).st_ino
            link = directory / f"{key}.{inode}.{uuid.uuid4().hex}"
            link.symlink_to(f"/proc/{os.getpid()}/fd/{copy.fileno()}")
            resources.callback(link.unlink, missing_ok=True)
            weakref.finalize(mapping, resources.pop_all().close)
            return mapping
    except OSError as error:
        logger.warning("mmap=True needs a temporary file (%s), so the arrays are copied.", error)
        return None


def _create_map(file: IO[bytes]) -> mmap.mmap:
    # A read-only mapping would make numba compile a second version of each kernel.
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


@contextmanager
def _lock_link_directory(key: str) -> Iterator[Path]:
    """Yield this user's directory of links, while no other process makes a copy for `key`."""
    directory = Path(gettempdir(), f"daskhoals-maps-{os.geteuid()}")
    directory.mkdir(0o700, exist_ok=True)
    if directory.lstat().st_uid != os.geteuid():
        raise PermissionError(f"{directory} belongs to another user")
    with lock_path(directory / key):
        yield directory


def _open_shared_copy(directory: Path, key: str) -> IO[bytes] | None:
    """Open a running process's copy for `key`, and delete the links of killed processes."""
    for link in directory.glob("[!.]*"):
        if not link.exists():
            link.unlink(missing_ok=True)
    for link in directory.glob(f"{key}.*"):
        # Process IDs and descriptors are reused, so a link can lead to any other file.
        inode = int(link.name.split(".")[1])
        with suppress(OSError):
            status = link.stat()
            if stat.S_ISREG(status.st_mode) and (status.st_ino, status.st_nlink) == (inode, 0):
                return link.open("rb")
    return None
