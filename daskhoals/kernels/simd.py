"""A numba type for vectors of 16 float32 lanes, and intrinsics on vectors and raw pointers.

Factor rows are too short for LLVM's loop vectorizer, whose setup and scalar remainder loop then
cost more than the arithmetic. LLVM lowers these operations to the processor's vector width.

The parameters of an intrinsic are numba types. It returns the signature and the code generator.
"""

import operator
import platform
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import lower_builtin, models, register_model, type_callable
from numpy.typing import DTypeLike

from daskhoals.kernels.jit import define_intrinsic


def _has_cpu_feature(name: str) -> bool:
    """Return whether numba compiles for the x86-64 vector extension `name`."""
    # numba derives this setting from NUMBA_CPU_FEATURES and NUMBA_CPU_NAME=generic.
    features = getattr(config, "CPU_FEATURES", None)
    if features is not None:
        return f"+{name}" in features.split(",")
    try:
        host_features = binding.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot detect the features on this platform.
        return False
    return bool(getattr(config, "ENABLE_AVX", True) and host_features.get(name))


LANES = 16  # One AVX-512 register, and one cache line, of float32.
CACHE_LINE_BYTES = 64  # On x86-64 and most ARM processors.
HAS_AVX512 = _has_cpu_feature("avx512f")  # All lanes fit in one register.
# Whether the processor converts float16. Otherwise LLVM calls a function that numba does not link.
HAS_FLOAT16 = _has_cpu_feature("f16c") or platform.machine() in ("arm64", "aarch64")
_PADDING_SIZE = 3 * LANES  # Elements for a cache line of float16, and for one more vector.
_LLVM_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_LLVM_INT32 = ir.IntType(32)


type CodeContext = BaseContext
type CallSignature = Signature
type Intrinsic = tuple[Signature, Callable[..., ir.Value | None]]
type LlvmValues = Sequence[ir.Value]
type Vector = Any  # A value of `vector_type`, which exists only in compiled code.


class Pointer[T](Protocol):
    """The result of `get_pointer` in compiled code. Indexing is unchecked."""

    def __getitem__(self, offset: int | np.integer, /) -> T: ...
    def __setitem__(self, offset: int | np.integer, value: T, /) -> None: ...


class _VectorType(types.Type):
    """The numba type of `LANES` float32 values."""


vector_type = _VectorType("lanes")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: object, numba_type: types.Type) -> None:
        super().__init__(manager, numba_type, _LLVM_VECTOR)


def _shuffle_lanes(builder: ir.IRBuilder, vector: ir.Value, order: Sequence[int]) -> ir.Value:
    """Emit a vector of the lanes of `vector` at the indices `order`."""
    return builder.shuffle_vector(
        vector, vector, ir.VectorType(_LLVM_INT32, len(order))(list(order))
    )


def _get_vector_address(builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value) -> ir.Value:
    """Emit ``pointer + offset``, cast to a pointer to a vector."""
    return builder.bitcast(builder.gep(pointer, [offset]), _LLVM_VECTOR.as_pointer())


def emit_variable(builder: ir.IRBuilder, initial_value: ir.Value) -> ir.Value:
    """Emit a stack slot that holds `initial_value`, and return its address."""
    return cgutils.alloca_once_value(builder, initial_value)


def emit_range_loop(builder: ir.IRBuilder, stop: ir.Value, step: int) -> AbstractContextManager:
    """Emit a loop over ``range(0, stop, step)``. The context yields the value and its index."""
    return cgutils.for_range_slice(builder, stop.type(0), stop, stop.type(step))


def emit_vector_load(
    builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value, dtype: Any, lane_count: int
) -> ir.Value:
    """Emit a load of `lane_count` values at ``pointer + offset``, converted to float32.

    The `dtype` uint16 stands for float16, of which numba has no arrays.
    """
    element_type = ir.HalfType() if dtype == types.uint16 else ir.FloatType()
    stored_type = ir.VectorType(element_type, lane_count)
    address = builder.bitcast(builder.gep(pointer, [offset]), stored_type.as_pointer())
    vector = builder.load(address, align=dtype.bitwidth // 8, typ=stored_type)
    return builder.fpext(vector, ir.VectorType(ir.FloatType(), lane_count))  # No-op for float32.


@define_intrinsic
def get_pointer(_: object, array: types.Array) -> Intrinsic:
    """Return a pointer to the data of `array`, which is passed without reference counting."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, args: LlvmValues
    ) -> ir.Value:
        return context.make_array(array)(context, builder, args[0]).data

    return types.CPointer(array.dtype)(array), generate_code


@define_intrinsic
def offset_pointer(_: object, pointer: types.Type, offset: types.Type) -> Intrinsic:
    """Return ``pointer + offset``."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, args: LlvmValues
    ) -> ir.Value:
        return builder.gep(args[0], [args[1]])

    return pointer(pointer, types.intp), generate_code


@define_intrinsic
def load_vector(_: object, pointer: types.CPointer, offset: types.Type) -> Intrinsic:
    """Load `LANES` float32 or float16 values from ``pointer + offset``."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, args: LlvmValues
    ) -> ir.Value:
        return emit_vector_load(builder, args[0], args[1], pointer.dtype, LANES)

    return vector_type(pointer, types.intp), generate_code


@define_intrinsic
def store_vector(
    _: object, pointer: types.Type, offset: types.Type, value: types.Type
) -> Intrinsic:
    """Store all lanes of `value` at ``pointer + offset``."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, args: LlvmValues
    ) -> None:
        builder.store(args[2], _get_vector_address(builder, *args[:2]), align=4)

    return types.void(pointer, types.intp, vector_type), generate_code


def _call_masked_intrinsic(
    builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value
) -> ir.Value:
    """Emit a call of LLVM's masked load or store, as selected by `name`."""
    llvm_type = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(
        builder.module, llvm_type, f"llvm.masked.{name}.v16f32.p0"
    )
    return builder.call(function, args)


def _build_prefix_mask(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    """Emit a boolean vector that is true in the first `count` lanes."""
    llvm_type = ir.VectorType(_LLVM_INT32, LANES)
    counts = builder.insert_element(
        llvm_type(ir.Undefined), builder.trunc(count, _LLVM_INT32), _LLVM_INT32(0)
    )
    return builder.icmp_signed(
        "<", llvm_type(list(range(LANES))), _shuffle_lanes(builder, counts, [0] * LANES)
    )


def _is_unmasked(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    """Emit whether to use a plain load or store, which before AVX-512 is faster than a mask."""
    return cgutils.false_bit if HAS_AVX512 else builder.icmp_signed(">=", count, count.type(LANES))


@define_intrinsic
def load_masked(_: object, pointer: types.Type, offset: types.Type, count: types.Type) -> Intrinsic:
    """Load the first `count` lanes. The others are 0, and their memory is not read."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, args: LlvmValues
    ) -> ir.Value:
        address = _get_vector_address(builder, *args[:2])
        result = cgutils.alloca_once(builder, _LLVM_VECTOR)
        with builder.if_else(_is_unmasked(builder, args[2])) as (unmasked_branch, masked_branch):
            with unmasked_branch:
                builder.store(builder.load(address, align=4, typ=_LLVM_VECTOR), result)
            with masked_branch:
                mask = _build_prefix_mask(builder, args[2])
                operands = address, _LLVM_INT32(4), mask, _LLVM_VECTOR(None)
                builder.store(
                    _call_masked_intrinsic(builder, "load", _LLVM_VECTOR, *operands), result
                )
        return builder.load(result)

    return vector_type(pointer, types.intp, types.intp), generate_code


@define_intrinsic
def store_masked(
    _: object, pointer: types.Type, offset: types.Type, count: types.Type, value: types.Type
) -> Intrinsic:
    """Store the first `count` lanes of `value` at ``pointer + offset``."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, args: LlvmValues
    ) -> None:
        address, mask = (
            _get_vector_address(builder, *args[:2]),
            _build_prefix_mask(builder, args[2]),
        )
        with builder.if_else(_is_unmasked(builder, args[2])) as (unmasked_branch, masked_branch):
            with unmasked_branch:
                builder.store(args[3], address, align=4)
            with masked_branch:
                _call_masked_intrinsic(
                    builder, "store", ir.VoidType(), args[3], address, _LLVM_INT32(4), mask
                )

    return types.void(pointer, types.intp, types.intp, vector_type), generate_code


@define_intrinsic
def make_lane_mask(_: object, count: types.Type) -> Intrinsic:
    """Return a vector that is 1 in the first `count` lanes and 0 in the others."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, args: LlvmValues
    ) -> ir.Value:
        return builder.uitofp(_build_prefix_mask(builder, args[0]), _LLVM_VECTOR)

    return vector_type(types.intp), generate_code


@define_intrinsic
def compare_greater(_: object, left: types.Type, right: types.Type) -> Intrinsic:
    """Return a vector that is 1 where ``left > right`` and 0 elsewhere."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, args: LlvmValues
    ) -> ir.Value:
        return builder.uitofp(builder.fcmp_ordered(">", *args), _LLVM_VECTOR)

    return vector_type(vector_type, vector_type), generate_code


@define_intrinsic
def abs_vector(_: object, vector: types.Type) -> Intrinsic:
    """Return the absolute value of each lane."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, args: LlvmValues
    ) -> ir.Value:
        llvm_type = ir.FunctionType(_LLVM_VECTOR, [_LLVM_VECTOR])
        return builder.call(
            cgutils.get_or_insert_function(builder.module, llvm_type, "llvm.fabs.v16f32"), args
        )

    return vector_type(vector_type), generate_code


@define_intrinsic
def disable_loop_unrolling(_: object) -> Intrinsic:
    """Stop LLVM from unrolling the loops of the calling function.

    Unrolling a loop that has few iterations, or that waits for memory, only adds branches and
    compilation time.
    """

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, args: LlvmValues
    ) -> None:
        builder.function.attributes.add("optsize")

    return types.void(), generate_code


@define_intrinsic
def prefetch_address(_: object, pointer: types.Type, offset: types.Type) -> Intrinsic:
    """Prefetch ``pointer + offset`` for reading into all cache levels."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, args: LlvmValues
    ) -> None:
        address = builder.bitcast(builder.gep(args[0], [args[1]]), cgutils.voidptr_t)
        llvm_type = ir.FunctionType(
            ir.VoidType(), [cgutils.voidptr_t, _LLVM_INT32, _LLVM_INT32, _LLVM_INT32]
        )
        function = cgutils.get_or_insert_function(builder.module, llvm_type, "llvm.prefetch.p0")
        builder.call(function, [address, _LLVM_INT32(0), _LLVM_INT32(3), _LLVM_INT32(1)])

    return types.void(pointer, types.intp), generate_code


@define_intrinsic
def splat_scalar(_: object, value: types.Type) -> Intrinsic:
    """Return a vector with `value` in every lane."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, args: LlvmValues
    ) -> ir.Value:
        first_lane = builder.insert_element(_LLVM_VECTOR(ir.Undefined), args[0], _LLVM_INT32(0))
        return _shuffle_lanes(builder, first_lane, [0] * LANES)

    return vector_type(types.float32), generate_code


@define_intrinsic
def reduce_sum(_: object, vector: types.Type) -> Intrinsic:
    """Return the sum of the lanes, computed by a tree reduction."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, args: LlvmValues
    ) -> ir.Value:
        value, width = args[0], LANES
        while width := width // 2:
            low, high = range(width), range(width, 2 * width)
            value = builder.fadd(
                _shuffle_lanes(builder, value, low), _shuffle_lanes(builder, value, high)
            )
        return builder.extract_element(value, _LLVM_INT32(0))

    return types.float32(vector_type), generate_code


def _overload_operator(python_operator: Callable[..., Any], instruction: str) -> None:
    """Implement the binary `python_operator` on vectors with the LLVM `instruction`."""

    # A lowering is emitted in place, whereas numba would compile an overload as a function.
    @type_callable(python_operator)
    def get_typer(context: Any) -> Callable[[types.Type, types.Type], types.Type | None]:
        return lambda left, right: vector_type if left == right == vector_type else None

    @lower_builtin(python_operator, vector_type, vector_type)
    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, args: LlvmValues
    ) -> ir.Value:
        return getattr(builder, instruction)(*args, flags=("contract",))


_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")
_overload_operator(operator.truediv, "fdiv")


def allocate_aligned(n_rows: int, rank: int, dtype: DTypeLike = np.float32) -> np.ndarray:
    """Allocate an uninitialized matrix that starts on a cache line boundary.

    Zero padding follows the last row, so that a full vector can be loaded at any element.
    """
    size = n_rows * rank
    buffer = np.empty(size + _PADDING_SIZE, dtype)
    start = -buffer.ctypes.data % CACHE_LINE_BYTES // buffer.itemsize
    buffer[start + size :] = 0
    return buffer[start : start + size].reshape(n_rows, rank)


def require_aligned(matrix: np.ndarray) -> np.ndarray:
    """Return `matrix` if it has the layout of `allocate_aligned`, or else a copy that does.

    The result is float32 unless `matrix` is float16.
    """
    buffer, dtype = matrix.base, np.float16 if matrix.dtype == np.float16 else np.float32
    if (
        isinstance(buffer, np.ndarray)
        and buffer.shape == (matrix.size + _PADDING_SIZE,)
        and matrix.ctypes.data - buffer.ctypes.data == -buffer.ctypes.data % CACHE_LINE_BYTES
        and matrix.dtype == dtype
        and matrix.flags.carray
        and not buffer[-LANES:].any()
    ):
        return matrix
    copy = allocate_aligned(len(matrix), matrix.shape[1], dtype)
    copy[:] = matrix
    return copy
