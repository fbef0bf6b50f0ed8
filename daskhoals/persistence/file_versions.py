"""Detection of lost updates: a save must not undo what another writer did to a model file.

An estimator remembers the version of each file that it has loaded or saved since its last fit. It
may replace another version only if it never loaded that path, and that version is not a *revision*:
a file whose writer had loaded the path. Independently fitted models can thus take turns at a path.
"""

import hashlib
from collections.abc import Iterable
from typing import IO, Any, NamedTuple
from zipfile import BadZipFile, ZipFile

from daskhoals.errors import InputError
from daskhoals.locks import get_lock

REVISION_COMMENT = b"revision"  # The zip comment of a revision.


class FileVersion(NamedTuple):
    """The digest of a file that an estimator has read or written, and whether it ever read it."""

    digest: str
    is_loaded: bool


def compute_digest(archive: ZipFile) -> str:
    """Hash the names, sizes and checksums of the members, which the central directory lists."""
    members = sorted((info.filename, info.file_size, info.CRC) for info in archive.infolist())
    return hashlib.sha256(repr(members).encode()).hexdigest()


def get_versions(estimator: object, locations: Iterable[str]) -> list[FileVersion]:
    """Return the versions that `estimator` remembers of the file at `locations`."""
    versions = getattr(estimator, "_file_versions", {})
    return [versions[location] for location in locations if location in versions]


def record_version(estimator: Any, locations: Iterable[str], version: FileVersion) -> None:
    """Make `estimator` remember `version`. A shallow copy of it keeps its own versions."""
    if hasattr(estimator, "_file_versions"):
        with get_lock((__name__, id(estimator))):
            estimator._file_versions = estimator._file_versions | dict.fromkeys(locations, version)


def check_unchanged(name: str, versions: list[FileVersion], file: IO[bytes]) -> None:
    """Raise ``InputError`` if replacing `file`, last seen as `versions`, would lose a change."""
    try:
        with ZipFile(file) as archive:
            digest, is_revision = compute_digest(archive), archive.comment == REVISION_COMMENT
    except BadZipFile as error:
        if isinstance(error.__context__, OSError):  # zipfile reports a failed read as damage.
            raise error.__context__ from None
        return  # A damaged file holds no change that could be lost.
    if all(version.digest != digest for version in versions) and (
        is_revision or any(version.is_loaded for version in versions)
    ):
        raise InputError(
            f"{name!r} has changed since this model loaded or saved it. Saving would undo that "
            "change, which may have erased users. Load the file again and repeat your update, or "
            "save to another path."
        )
