"""The raw content of a model file."""

import zipfile
from compression import zstd

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def read_members(file):
    """Return the concatenated members of the archive `file`, with every chunk decompressed."""
    with zipfile.ZipFile(file) as archive:
        members = map(archive.read, archive.namelist())
        return b"".join(zstd.decompress(m) if m.startswith(ZSTD_MAGIC) else m for m in members)
