"""The scratch memory of the row solver. Each row of the current batch has one slot in it."""

from typing import NamedTuple

import numpy as np

from daskhoals.als.kernels.row_matvec import Pointer
from daskhoals.kernels.jit import compile_inline
from daskhoals.kernels.simd import LANES, allocate_aligned, get_pointer, offset_pointer

# The scalars of a slot. The row has the entries `start:stop`, and a pass has reached `cursor`.
# `scalar` and `excess_weight` are the sums of that pass. CG ends after step `last_step`.
SLOT_DTYPE = np.dtype(
    [(name, np.int64) for name in ("start", "stop", "cursor", "last_step")]
    + [(name, np.float64) for name in ("penalty", "scalar", "loss", "loss_reduction")]
    + [(name, np.float32) for name in ("excess_weight", "residual_dot", "tolerance")],
    align=True,
)
# The numbers of vectors in a Workspace before its slots, and in each slot.
SHARED_VECTOR_COUNT, SLOT_VECTOR_COUNT = 5, 5


class Workspace(NamedTuple):
    """Pointers to scratch vectors of ``width`` elements, which are zero from the rank on.

    ``missing_term`` is the diagonal matrix of the missing entries, ``spectrum`` holds the
    eigenvalues scaled to a sum of 1, and ``rank_mask`` is 1 below the rank. ``run_product`` and
    ``coefficients`` are as in ``Accumulators``.
    """

    missing_term: Pointer
    spectrum: Pointer
    rank_mask: Pointer
    run_product: Pointer
    coefficients: Pointer
    slot_vectors: Pointer
    width: int


class RowVectors(NamedTuple):
    """The vectors of one slot."""

    x: Pointer
    residual: Pointer
    direction: Pointer
    inverse_diagonal: Pointer
    product: Pointer


def allocate_scratch(rank: int, slot_count: int = 1) -> np.ndarray:
    """Allocate scratch vectors outside the kernel, where numba would free them while in use."""
    vector_count = SHARED_VECTOR_COUNT + SLOT_VECTOR_COUNT * slot_count
    scratch = allocate_aligned(vector_count, rank + -rank % LANES)
    scratch[:] = 0
    return scratch


@compile_inline
def make_workspace(scratch: np.ndarray) -> Workspace:
    """Divide the result of ``allocate_scratch`` into vectors."""
    first, width = get_pointer(scratch), scratch.shape[1]
    return Workspace(
        first,
        offset_pointer(first, width),
        offset_pointer(first, 2 * width),
        offset_pointer(first, 3 * width),
        offset_pointer(first, 4 * width),
        offset_pointer(first, SHARED_VECTOR_COUNT * width),
        width,
    )


@compile_inline
def get_row_vectors(workspace: Workspace, slot_index: int) -> RowVectors:
    """Return the vectors of slot ``slot_index``."""
    width = workspace.width
    first = offset_pointer(workspace.slot_vectors, SLOT_VECTOR_COUNT * width * slot_index)
    return RowVectors(
        first,
        offset_pointer(first, width),
        offset_pointer(first, 2 * width),
        offset_pointer(first, 3 * width),
        offset_pointer(first, 4 * width),
    )
