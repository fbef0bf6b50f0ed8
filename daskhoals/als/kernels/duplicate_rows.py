"""Merging the identical rows of a matrix without changing its ALS problem.

A context unfolding has a row per (user, item) pair, but often only a few hundred distinct rows.
``m`` identical rows with the solution ``x`` contribute the same loss as one such row with targets
and solution multiplied by ``sqrt(m)``. The column factor is therefore the same for both matrices.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from daskhoals.als.kernels.row_solver import compute_weights_and_targets
from daskhoals.kernels.csr import CsrMatrix, stack_rows
from daskhoals.kernels.hashing import GOLDEN_GAMMA, hash_integers
from daskhoals.kernels.objective import Objective

# One task solves the merged matrix, so it must stay small. Among this many rows, the probability
# of a collision of their 64-bit hashes is 2e-9.
MAX_DISTINCT_ROW_COUNT = 2**18


class DistinctRows(NamedTuple):
    """Distinct rows in the order of their ``hashes``, and how often each occurs."""

    matrix: CsrMatrix
    hashes: np.ndarray
    counts: np.ndarray


def find_distinct_rows(matrix: CsrMatrix) -> DistinctRows | None:
    """Return the distinct rows of a matrix without empty rows, or None if there are too many."""
    keys = matrix.indices.astype(np.uint64) << np.uint64(32) | matrix.values.view(np.uint32)
    keys = hash_integers(keys + GOLDEN_GAMMA)
    if len(matrix.weights):
        # A block omits weights that are all 1, so a weight of 1 must not change the hash.
        weight_bits = matrix.weights.view(np.uint32) ^ np.float32(1).view(np.uint32)
        keys ^= hash_integers(weight_bits * (keys | np.uint64(1)))
    hashes = np.add.reduceat(keys, matrix.indptr[:-1])
    return _group_rows(DistinctRows(matrix, hashes, np.ones(len(hashes))))


def merge_distinct_rows(parts: Sequence[DistinctRows | None]) -> DistinctRows | None:
    """Return the distinct rows of all ``parts``, or None if there are too many."""
    present = [part for part in parts if part is not None]
    if len(present) < len(parts):
        return None
    matrices, hashes, counts = zip(*present)
    if any(len(matrix.weights) for matrix in matrices):
        matrices = tuple(
            matrix if len(matrix.weights) else matrix._replace(weights=np.ones_like(matrix.values))
            for matrix in matrices
        )
    return _group_rows(
        DistinctRows(stack_rows(matrices), np.concatenate(hashes), np.concatenate(counts))
    )


def count_source_entries(
    rows: DistinctRows | None, column_count: int
) -> tuple[int, np.ndarray] | None:
    """Return the row count and the entry count of each column before merging."""
    if rows is None:
        return None
    repeats = rows.counts[rows.matrix.get_row_indices()]
    column_nnz = np.bincount(rows.matrix.indices, repeats, column_count)
    return int(rows.counts.sum()), column_nnz.astype(np.int64)


def build_merged_matrix(rows: DistinctRows, objective: Objective) -> CsrMatrix:
    """Return the equivalent matrix, whose objective is ``get_merged_objective(objective)``."""
    weights, targets = compute_weights_and_targets(rows.matrix, objective)
    targets *= np.sqrt(rows.counts)[rows.matrix.get_row_indices()]
    return rows.matrix._replace(
        values=targets.astype(np.float32), weights=weights.astype(np.float32)
    )


def get_merged_objective(objective: Objective) -> Objective:
    """Return ``objective`` for a matrix whose values are targets and whose weights are final."""
    return objective._replace(
        kind="complete" if objective.includes_missing_entries else "observed", alpha=0.0
    )


def _group_rows(rows: DistinctRows) -> DistinctRows | None:
    """Keep one row per hash, and sum the counts."""
    # Counting by sorting is several times faster than `np.unique` with `return_inverse`.
    hashes, _ = np.unique(rows.hashes, return_counts=True)
    if len(hashes) > MAX_DISTINCT_ROW_COUNT:
        return None
    groups = hashes.searchsorted(rows.hashes)
    representatives = np.empty(len(hashes), np.int64)
    representatives[groups] = np.arange(len(groups))
    counts = np.bincount(groups, rows.counts, len(hashes))
    return DistinctRows(rows.matrix.take_rows(representatives), hashes, counts)
