"""The row solver on one core, against that core's arithmetic and beside only reading its input."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numba
import numpy as np
from dask.system import CPU_COUNT

import daskhoals as dh
from benchmarks.common import MarkdownTable, describe_hardware, measure_time
from daskhoals.als.kernels.factors import diagonalize_factor, make_random_block
from daskhoals.als.kernels.row_solver import solve_rows
from daskhoals.kernels.objective import Objective
from daskhoals.kernels.simd import (
    HAS_AVX512,
    LANES,
    get_pointer,
    load_vector,
    reduce_sum,
    splat_scalar,
)
from daskhoals.kernels.unfoldings import unfold_user_by_item

PASSES, FLOPS = 3, 10  # Over a row's cells, and in all of them for one cell and component.


@numba.njit(nogil=True)
def multiply_add(steps, start):
    """As many independent chains as fit the registers: a core's fastest multiply-adds."""
    x = y = splat_scalar(start)
    a, b, c, d = x + y, x + y + y, x - y - y, x * y + y
    e, f, g, h, i, j, k, m = a + b, a + c, a + d, b + c, b + d, c + d, a - b, a - d
    for _ in range(steps):
        a, b, c, d, e, f = a * x + y, b * x + y, c * x + y, d * x + y, e * x + y, f * x + y
        g, h, i, j, k, m = g * x + y, h * x + y, i * x + y, j * x + y, k * x + y, m * x + y
    half = a + b + c + d + e + f
    return reduce_sum(half + g + h + i + j + k + m if HAS_AVX512 else half)


def measure_peak_flops(steps=50_000_000):
    def run_on_all_cores():
        with ThreadPoolExecutor(CPU_COUNT) as pool:
            list(pool.map(multiply_add, [steps] * CPU_COUNT, [np.float32(0.5)] * CPU_COUNT))

    return (
        CPU_COUNT
        * steps
        * (12 if HAS_AVX512 else 6)
        * LANES
        * 2
        / measure_time(run_on_all_cores, run_on_all_cores).seconds
    )


@numba.njit(nogil=True)
def read_rows_only(indptr, columns, fixed):
    rank, rows, result = fixed.shape[1], get_pointer(fixed), np.float32(0)
    for row in range(len(indptr) - 1):
        for _ in range(PASSES):
            sums = splat_scalar(0)
            for cell in range(indptr[row], indptr[row + 1]):
                row_sum = splat_scalar(0)
                for lane in range(0, rank, LANES):
                    row_sum = row_sum + load_vector(rows, columns[cell] * rank + lane)
                sums = sums + row_sum
            result += reduce_sum(sums)
    return result


def main():
    tensor, peak = (
        dh.from_dataframe(dh.shop_log(25_000, 10_000, 60)),
        measure_peak_flops() / CPU_COUNT,
    )
    cells, objective = unfold_user_by_item(tensor.gather_cells()), Objective("implicit", 8.0, 30.0)
    print(f"{describe_hardware('numba')}; {peak / 1e9:.0f} GFLOP/s a core")
    table = MarkdownTable("rank", "ns a cell", "of the arithmetic limit", "of the reading limit")
    for rank in (32, 64, 128, 256):
        fixed = diagonalize_factor([make_random_block(0, tensor.shape[1], rank, (0,), 1.0)])
        rows = make_random_block(0, tensor.shape[0], rank, (1,), 1.0).rows
        solve = partial(solve_rows, cells, fixed.matrix, fixed.eigenvalues, rows, objective)
        read = partial(read_rows_only, cells.indptr, cells.indices, fixed.matrix)
        solve_seconds, read_seconds = (
            measure_time(call, call, repeats=9).seconds for call in (solve, read)
        )
        fractions = FLOPS * rank * tensor.nnz / peak / solve_seconds, read_seconds / solve_seconds
        table.add_row(
            rank, 1e9 * solve_seconds / tensor.nnz, *(f"{fraction:.0%}" for fraction in fractions)
        )


if __name__ == "__main__":
    main()
