"""Returning freed memory to the operating system."""

import ctypes
import platform

import pyarrow as pa


def release_free_memory() -> None:
    """Release what the allocators of Arrow and NumPy have kept of temporary arrays."""
    pa.default_memory_pool().release_unused()
    if platform.libc_ver()[0] == "glibc":  # It keeps the free memory between live blocks.
        ctypes.CDLL(None).malloc_trim(0)
