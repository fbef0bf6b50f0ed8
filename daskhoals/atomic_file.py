"""Atomic file replacement: a path always holds the whole old file or the whole new one."""

import glob
import os
import stat
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from daskhoals.locks import get_lock

MAX_PREFIX_LENGTH = 50  # Characters of up to 4 bytes, which keeps a file name under 255 bytes.
TOKEN_LENGTH = 8  # Random hexadecimal digits, enough to separate concurrent writers.


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, and rename it to ``path`` if the block succeeds.

    Writers of one path run one at a time, so content that is read inside the block never replaces
    content that was read later. The new file keeps the old one's mode, and its group and owner
    where the process may set them. A symbolic link is followed.
    """
    target = path.resolve()
    temporary = target.with_name(_format_temporary_name(target, uuid.uuid4().hex[:TOKEN_LENGTH]))
    with get_lock(target), _lock_across_processes(target):
        temporary.touch(0o600 if target.exists() else 0o666, exist_ok=False)
        try:
            yield temporary
            _sync_to_disk(temporary, os.O_RDWR)
            with suppress(FileNotFoundError):
                _copy_permissions(target, temporary)
            os.replace(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)
    if os.name == "posix":
        _sync_to_disk(target.parent, os.O_RDONLY)


def remove_temporary_files(path: Path) -> None:
    """Delete the temporary files that killed writers of ``path`` left behind."""
    target = path.resolve()
    prefix, _, suffix = _format_temporary_name(target, "/").partition("/")
    for temporary in target.parent.glob(glob.escape(prefix) + "?" * TOKEN_LENGTH + suffix):
        temporary.unlink(missing_ok=True)


def _format_temporary_name(target: Path, token: str) -> str:
    return f".{target.name[:MAX_PREFIX_LENGTH]}.{token}.tmp"


@contextmanager
def _lock_across_processes(target: Path) -> Iterator[None]:
    """Hold an advisory lock on ``target``, if it exists and its file system has such locks."""
    while sys.platform != "win32":
        import fcntl

        try:
            file = target.open("rb")
        except OSError:
            break
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX)
            except OSError:
                break
            try:
                # The previous holder has usually replaced the file. Then lock the new one.
                if target.exists() and os.path.samestat(os.fstat(file.fileno()), target.stat()):
                    yield
                    return
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # A forked child would keep it after the close.
    yield


def _copy_permissions(source: Path, destination: Path) -> None:
    status = source.stat()
    if sys.platform != "win32":
        # Separate calls: any member may set the group, but only root may set the owner.
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(destination, owner, group)
    destination.chmod(stat.S_IMODE(status.st_mode))


def _sync_to_disk(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
