"""The numba decorators and options with which every kernel is compiled."""

from collections.abc import Callable
from typing import Any

import numba
import numba.core.event
import numba.extending
import numpy as np
from numpy.typing import DTypeLike

from daskhoals.kernels.compilation_cache import enable_disk_cache
from daskhoals.kernels.compilation_notice import CompilationNotice

# The fastmath flags allow vectorized sums and fused multiply-adds, but preserve NaN and infinity.
NUMBA_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "no_cfunc_wrapper": True,  # No kernel is a C callback, and the wrapper takes time to compile.
    "fastmath": {"reassoc", "contract", "nsz"},
    "error_model": "numpy",
}

numba.core.event.register("numba:compile", CompilationNotice())


def compile_kernel(function: Callable[..., Any]) -> Any:
    """Compile without the GIL, so that Dask supplies the threads, and cache the result on disk."""
    dispatcher: Any = numba.njit(**NUMBA_OPTIONS)(function)
    enable_disk_cache(dispatcher)
    return dispatcher


def compile_inline(function: Callable[..., Any]) -> Any:
    """Compile a helper that is inlined into kernels and cannot be called from Python."""
    options: dict[str, Any] = NUMBA_OPTIONS | {"no_cpython_wrapper": True}
    return numba.njit(forceinline=True, **options)(function)


def define_intrinsic(function: Callable[..., Any]) -> Any:
    """Define a numba intrinsic. The result is untyped because callers omit the typing context."""
    return numba.extending.intrinsic(function)


def require_contiguous(array: np.ndarray, dtype: DTypeLike | None = None) -> np.ndarray:
    """Return `array` as a C-contiguous, aligned and writable array, copying only if necessary.

    Arrays that were deserialized from the network can be read-only or misaligned.
    """
    if (
        isinstance(array, np.ndarray)
        and array.flags.carray
        and (dtype is None or array.dtype == dtype)
    ):
        return array  # np.require takes several microseconds for the same check.
    return np.require(array, dtype, ["C", "A", "W"])
