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
    with create_temporary_file(target, 0o600 if target.exists() else 0o666) as temporary:
        yield temporary
        _sync_to_disk(temporary, os.O_RDWR)
        with suppress(FileNotFoundError):
            _copy_permissions(target, temporary)
        os.replace(temporary, target)
    if os.name == "posix":
        _sync_to_disk(target.parent, os.O_RDONLY)


@contextmanager
def create_temporary_file(target: Path, mode: int) -> Iterator[Path]:
    """Lock ``target``, and yield an empty file beside it that is deleted after the block."""
    prefix = _get_hidden_prefix(target)
    temporary = target.with_name(f"{prefix}.{uuid.uuid4().hex[:TOKEN_LENGTH]}.tmp")
    with lock_path(target):
        _remove_abandoned_files(target)
        temporary.touch(mode, exist_ok=False)
        try:
            yield temporary
        finally:
            temporary.unlink(missing_ok=True)


def delete_with_temporary_files(path: Path) -> None:
    """Delete ``path``, and the temporary files that killed writers of it left behind."""
    target = path.resolve()
    with lock_path(target):
        path.unlink(missing_ok=True)
        _remove_abandoned_files(target)


@contextmanager
def lock_path(target: Path) -> Iterator[None]:
    """Exclude other threads and, where the file system has advisory locks, other processes.

    The lock is on a separate file, which exists only while it is held: ``target`` may be missing
    or read-only, NFS locks only a writable descriptor, and a lock on SMB blocks readers.
    """
    path = target.with_name(f"{_get_hidden_prefix(target)}.lock")
    with get_lock(path):
        while sys.platform != "win32":
            import fcntl

            try:
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            except OSError:
                break
            with open(descriptor, "r+b") as file:
                with suppress(OSError):  # Writers can be different users.
                    os.fchmod(descriptor, 0o666)
                try:
                    fcntl.flock(file, fcntl.LOCK_EX)
                except OSError:
                    path.unlink(missing_ok=True)
                    break
                try:
                    # The previous holder has usually deleted the file. Then lock a new one.
                    if _is_same_file(descriptor, path):
                        try:
                            yield
                        finally:
                            with suppress(OSError):
                                path.unlink()
                        return
                finally:
                    fcntl.flock(file, fcntl.LOCK_UN)  # A forked child would keep it otherwise.
        yield


def _is_same_file(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError:
        return False


def _get_hidden_prefix(target: Path) -> str:
    return f".{target.name[:MAX_PREFIX_LENGTH]}"


def _remove_abandoned_files(target: Path) -> None:
    """Delete the temporary files of ``target``. The caller holds its lock, so none has a writer."""
    pattern = f"{glob.escape(_get_hidden_prefix(target))}.{'[0-9a-f]' * TOKEN_LENGTH}.tmp"
    for temporary in target.parent.glob(pattern):
        with suppress(OSError):  # It belongs to another user or, on Windows, is open.
            temporary.unlink()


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
