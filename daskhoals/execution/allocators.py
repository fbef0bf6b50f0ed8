"""When freed memory is returned to the operating system."""

import ctypes
import os
import platform
from functools import cache

import pyarrow as pa

DASK_TRIM_THRESHOLD = "65536"
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # The parameters of glibc's mallopt.
MAX_HEAP_BLOCK_BYTES = 2**25  # The limit up to which glibc raises its threshold by default.


def release_free_memory() -> None:
    """Release what the allocators of Arrow and NumPy have kept of temporary arrays."""
    pa.default_memory_pool().release_unused()
    if platform.libc_ver()[0] == "glibc":  # It keeps the free memory between live blocks.
        ctypes.CDLL(None).malloc_trim(0)


@cache
def reuse_freed_memory() -> None:
    """Give a worker the thresholds that glibc reaches by itself in any other process.

    Dask sets ``MALLOC_TRIM_THRESHOLD_``, which also fixes the mmap threshold at 128 KiB. The kernel
    then maps and zeroes each temporary array anew. Any value other than Dask's default is kept.
    """
    is_dask_default = os.environ.get("MALLOC_TRIM_THRESHOLD_") == DASK_TRIM_THRESHOLD
    if is_dask_default and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, MAX_HEAP_BLOCK_BYTES)
        libc.mallopt(M_TRIM_THRESHOLD, 2 * MAX_HEAP_BLOCK_BYTES)
