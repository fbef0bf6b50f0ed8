"""Storing a large fixed factor as float16, which halves the row solver's memory traffic.

Only the solver's read-only copy is rounded. The factors and all arithmetic remain float32.
"""

import numpy as np
from llvmlite import ir
from numba import types

from daskhoals.kernels.jit import compile_kernel, define_intrinsic
from daskhoals.kernels.simd import (
    HAS_FLOAT16,
    CallSignature,
    CodeContext,
    Intrinsic,
    LlvmValues,
)

# A factor with fewer elements (16 MiB of float32) is read mostly from the cache.
MIN_ELEMENT_COUNT = 2**22
# The root mean square of the elements must be well above 6e-5, where float16 loses precision.
MIN_ROOT_MEAN_SQUARE = 1e-3
# The elements that are computed and rounded at once (1 MiB), so that they stay in the cache.
CHUNK_ELEMENT_COUNT = 2**18


def is_float16_suitable(row_count: int, eigenvalues: np.ndarray) -> bool:
    """Return whether a factor whose Gram matrix has ``eigenvalues`` is large and within range."""
    element_count = row_count * len(eigenvalues)
    return bool(
        HAS_FLOAT16
        and element_count >= MIN_ELEMENT_COUNT
        and eigenvalues.sum() >= element_count * MIN_ROOT_MEAN_SQUARE**2
        and np.sqrt(eigenvalues.max()) < np.finfo(np.float16).max / 2  # A bound on any element.
    )


def multiply_to_float16(rows: np.ndarray, matrix: np.ndarray, out: np.ndarray) -> None:
    """Round ``rows @ matrix`` into the C-contiguous float16 array ``out``."""
    chunk_size = max(CHUNK_ELEMENT_COUNT // out.shape[1], 1)
    scratch = np.empty((chunk_size, out.shape[1]), np.float32)
    for start in range(0, len(rows), chunk_size):
        chunk = out[start : start + chunk_size]
        product = np.matmul(rows[start : start + chunk_size], matrix, out=scratch[: len(chunk)])
        _round_elements(product.ravel(), chunk.view(np.uint16).ravel())


@define_intrinsic
def _round_to_float16(_: object, value: types.Type) -> Intrinsic:
    """Return the bits of the float16 that is nearest to ``value``."""

    def generate_code(
        context: CodeContext, builder: ir.IRBuilder, _: CallSignature, args: LlvmValues
    ) -> ir.Value:
        return builder.bitcast(builder.fptrunc(args[0], ir.HalfType()), ir.IntType(16))

    return types.uint16(types.float32), generate_code


@compile_kernel
def _round_elements(values: np.ndarray, out: np.ndarray) -> None:
    """Do what ``astype(np.float16)`` does, with the processor's vector instructions."""
    for index in range(len(values)):
        out[index] = _round_to_float16(values[index])
