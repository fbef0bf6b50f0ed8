"""Vector operations on up to ``LANES`` rows of a matrix that are selected by index.

These are the inner loops of the row solver. They are generated as LLVM IR, so that eight rows are
processed together in registers of the processor's own width.

The first five arguments of each intrinsic select the rows ``indices[start:start + count]`` of the
float32 or float16 ``matrix`` with ``width`` columns. Rows are read in whole vectors, so up to
``LANES - 1`` values past their end. Software prefetching does not make these loops faster.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir
from numba import types

from daskhoals.kernels.jit import define_intrinsic
from daskhoals.kernels.simd import (
    HAS_AVX512,
    LANES,
    CallSignature,
    CodeContext,
    Intrinsic,
    LlvmValues,
    emit_range_loop,
    emit_variable,
    emit_vector_load,
    vector_type,
)

# Rows per loop. Each takes an address register and a vector register, of which x86-64 has 16.
GROUP_SIZE = 8
REGISTER_LANES = LANES if HAS_AVX512 else 8
_INT32 = ir.IntType(32)
_REGISTER = ir.VectorType(ir.FloatType(), REGISTER_LANES)
_SELECTION_TYPES = (
    types.intp,
    types.CPointer(types.int32),
    types.intp,
    types.intp,
)


def _iterate_groups(builder: ir.IRBuilder, args: LlvmValues) -> Iterator[tuple[int, LlvmValues]]:
    """Yield the first position and the row pointers of each possible group, inside its branch.

    A group has eight or four rows, and is filled up by repeating the last selected row. Indices
    are loaded as scalars: a vector load would delay the rows' loads until earlier sums are done.
    """
    matrix, width, indices, start, count = args[:5]
    last = builder.sub(count, count.type(1))

    def get_row_pointers(first: int, size: int) -> LlvmValues:
        positions = [count.type(first + offset) for offset in range(size)]
        positions[-3:] = [
            builder.select(builder.icmp_signed("<", position, last), position, last)
            for position in positions[-3:]
        ]
        addresses = [builder.gep(indices, [builder.add(start, position)]) for position in positions]
        rows = [builder.sext(builder.load(address), width.type) for address in addresses]
        return [builder.gep(matrix, [builder.mul(row, width)]) for row in rows]

    for first in range(0, LANES, GROUP_SIZE):
        is_used = builder.icmp_signed(">", count, count.type(first))
        is_large = builder.icmp_signed(">", count, count.type(first + GROUP_SIZE // 2))
        with builder.if_then(is_used), builder.if_else(is_large) as branches:
            for branch, size in zip(branches, (GROUP_SIZE, GROUP_SIZE // 2)):
                with branch:
                    yield first, get_row_pointers(first, size)


@contextmanager
def _loop_over_columns(builder: ir.IRBuilder, width: ir.Value) -> Iterator[LlvmValues]:
    """Emit a loop over ``LANES`` columns at a time, and yield the offset of each register."""
    with emit_range_loop(builder, width, LANES) as (column, _):
        yield [builder.add(column, width.type(lane)) for lane in range(0, LANES, REGISTER_LANES)]


def _get_register_address(builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value) -> ir.Value:
    return builder.bitcast(builder.gep(pointer, [offset]), _REGISTER.as_pointer())


def _load_register(builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value) -> ir.Value:
    return emit_vector_load(builder, pointer, offset, types.float32, REGISTER_LANES)


def _load_broadcast(builder: ir.IRBuilder, pointer: ir.Value, offset: int) -> ir.Value:
    """Emit a register with ``pointer[offset]`` in every lane."""
    value = builder.load(builder.gep(pointer, [_INT32(offset)]))
    register = builder.insert_element(_REGISTER(None), value, _INT32(0))
    return _select_lanes(builder, register, register, [0] * REGISTER_LANES)


def _add_product(
    builder: ir.IRBuilder, total: ir.Value, left: ir.Value, right: ir.Value
) -> ir.Value:
    return builder.fadd(builder.fmul(left, right, flags=["contract"]), total, flags=["contract"])


def _select_lanes(
    builder: ir.IRBuilder, left: ir.Value, right: ir.Value, order: Sequence[int]
) -> ir.Value:
    return builder.shuffle_vector(left, right, ir.VectorType(_INT32, len(order))(list(order)))


def _sum_registers(builder: ir.IRBuilder, registers: LlvmValues) -> ir.Value:
    """Emit a vector of eight lanes in which lane ``i`` is the sum of ``registers[i]``."""

    def add_lanes(left: ir.Value, right: ir.Value, order: Sequence[int], distance: int) -> ir.Value:
        return builder.fadd(
            _select_lanes(builder, left, right, order),
            _select_lanes(builder, left, right, [lane + distance for lane in order]),
        )

    if REGISTER_LANES > 8:
        registers = [add_lanes(register, register, range(8), 8) for register in registers]
    # Only the last shuffle crosses the 128-bit halves of a register, which is slow on x86-64.
    for _ in range(2):
        registers = [
            add_lanes(left, right, [0, 2, 8, 10, 4, 6, 12, 14], 1)
            for left, right in zip(registers[::2], registers[1::2])
        ]
    return add_lanes(registers[0], registers[-1], [0, 1, 2, 3, 8, 9, 10, 11], 4)


@define_intrinsic
def multiply_rows(
    _: object,
    matrix: types.CPointer,
    width: types.Type,
    indices: types.Type,
    start: types.Type,
    count: types.Type,
    vector: types.Type,
) -> Intrinsic:
    """Return the rows' dot products with ``vector``. A lane past ``count`` is 0 or a repeat."""

    def generate_code(
        context: CodeContext, builder: ir.IRBuilder, _: CallSignature, args: LlvmValues
    ) -> ir.Value:
        zeros = ir.VectorType(ir.FloatType(), GROUP_SIZE)(None)
        results = [emit_variable(builder, zeros) for _ in range(LANES // GROUP_SIZE)]
        for first, rows in _iterate_groups(builder, args):
            totals = [emit_variable(builder, _REGISTER(None)) for _ in rows]
            with _loop_over_columns(builder, args[1]) as offsets:
                for offset in offsets:
                    left = _load_register(builder, args[5], offset)
                    for row, total in zip(rows, totals):
                        right = emit_vector_load(builder, row, offset, matrix.dtype, REGISTER_LANES)
                        builder.store(
                            _add_product(builder, builder.load(total), left, right), total
                        )
            sums = _sum_registers(builder, [builder.load(total) for total in totals])
            builder.store(sums, results[first // GROUP_SIZE])
        low, high = map(builder.load, results)
        return _select_lanes(builder, low, high, range(LANES))

    return vector_type(matrix, *_SELECTION_TYPES, vector), generate_code


@define_intrinsic
def accumulate_rows(
    _: object,
    matrix: types.CPointer,
    width: types.Type,
    indices: types.Type,
    start: types.Type,
    count: types.Type,
    scales: types.Type,
    out: types.Type,
) -> Intrinsic:
    """Add ``scales[i]`` times row ``i`` to ``out``. ``scales`` must be 0 past ``count``."""

    def generate_code(
        context: CodeContext, builder: ir.IRBuilder, _: CallSignature, args: LlvmValues
    ) -> None:
        for first, rows in _iterate_groups(builder, args):
            row_scales = [_load_broadcast(builder, args[5], first + i) for i in range(len(rows))]
            with _loop_over_columns(builder, args[1]) as offsets:
                for offset in offsets:
                    total = _load_register(builder, args[6], offset)
                    for row, scale in zip(rows, row_scales):
                        value = emit_vector_load(builder, row, offset, matrix.dtype, REGISTER_LANES)
                        total = _add_product(builder, total, scale, value)
                    builder.store(total, _get_register_address(builder, args[6], offset), align=4)

    return types.void(matrix, *_SELECTION_TYPES, scales, out), generate_code
