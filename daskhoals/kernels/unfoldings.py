"""Objective weights for a block of `Cells`, and its unfoldings as CSR matrices."""

from typing import NamedTuple

import numpy as np

from daskhoals.kernels.block_construction import filter_cells
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import (
    OMITTED,
    CsrMatrix,
    build_empty_matrix,
    build_indptr,
    find_run_boundaries,
    renumber_keys,
    split_rows,
)
from daskhoals.kernels.decomposition import Biases
from daskhoals.kernels.jit import compile_kernel, require_contiguous
from daskhoals.kernels.objective import Objective

_NO_ROWS = build_empty_matrix(0)


class Fibers(NamedTuple):
    """A block's entries in the two layouts that a fit with contexts uses.

    A fiber is the entries of one user in one combination. The last three fields are empty unless
    `make_fibers` was called with ``design=True``.

    Attributes
    ----------
    fiber_index : CsrMatrix
        Users x combinations, with one entry per fiber.
    cells : CsrMatrix
        Fibers x items, with the values and weights.
    context_weights : (n_fibers, 1) float32
        Each fiber's fraction of its user's total weight.
    items : array
        The sorted codes of the items that occur.
    columns : CsrMatrix
        `items` x combinations, with one entry per non-empty column of the user unfolding.
    user_unfolding : CsrMatrix
        The user unfolding, whose column indices refer to the entries of `columns`.
    """

    fiber_index: CsrMatrix
    cells: CsrMatrix
    context_weights: np.ndarray
    items: np.ndarray = OMITTED
    columns: CsrMatrix = _NO_ROWS
    user_unfolding: CsrMatrix = _NO_ROWS


def apply_objective_weights(cells: Cells, objective: Objective, combinations: np.ndarray) -> Cells:
    """Return `cells` with the values and weights that the row solver uses for `objective`."""
    values, weights = cells.values, None
    if cells.weights is not None and cells.weights.min(initial=1) < 1:  # After time decay.
        weights = np.minimum(cells.weights, np.float32(1))
        if objective.has_preferences:
            values, weights = values * weights, None
    if objective.log_scale:
        values = _transform_amounts(cells, values, objective)
    if objective.level_weights:
        weights = _compute_combination_weights(objective, combinations).take(cells.contexts)
    if objective.per_pair and not objective.has_preferences:
        pair_weights = 1 / sum_by_pair(cells, np.ones_like(values))
        weights = pair_weights if weights is None else pair_weights * weights
    return cells._replace(values=values, weights=weights, times=None)


def _transform_amounts(cells: Cells, values: np.ndarray, objective: Objective) -> np.ndarray:
    """Return the logarithmic amounts that ``Objective.log_scale`` and ``per_pair`` define."""
    magnitudes = np.abs(values)
    totals = sum_by_pair(cells, magnitudes) if objective.per_pair else magnitudes
    if objective.log_scale == 1 and (totals == 1).all():
        return values
    log_totals = np.log1p(totals / np.float32(objective.log_scale)) / np.float32(np.log(2))
    return log_totals * (values / np.maximum(totals, np.finfo(np.float32).tiny))


def sum_by_pair(cells: Cells, values: np.ndarray) -> np.ndarray:
    """Return, for each entry, the sum of `values` over its (user, item) pair."""
    item_sums, sums = (
        np.zeros(cells.items.max(initial=0) + 1, np.float32),
        np.empty(len(values), np.float32),
    )
    _sum_pairs(
        require_contiguous(cells.indptr),
        require_contiguous(cells.items),
        require_contiguous(values, np.float32),
        item_sums,
        sums,
    )
    return sums


def _compute_combination_weights(objective: Objective, combinations: np.ndarray) -> np.ndarray:
    """Return the product of the weights of each combination's levels."""
    weights = np.ones(len(combinations), np.float32)
    for mode_weights, levels in zip(objective.level_weights, combinations.T):
        weights *= np.array(mode_weights, np.float32)[levels]
    return weights


def subtract_biases(
    cells: Cells, biases: Biases, combinations: np.ndarray, user_biases: np.ndarray
) -> Cells:
    """Subtract the biases from the values. `user_biases` has one element per user of the block."""
    combination_biases = np.full(len(combinations), biases.mean, np.float32)
    for bias, levels in zip(biases.contexts, combinations.T):
        combination_biases += bias[levels]
    fitted = combination_biases.take(cells.contexts) + biases.items.take(cells.items)
    return cells._replace(
        values=cells.values - fitted - np.repeat(user_biases, np.diff(cells.indptr))
    )


def unfold_user_by_item(cells: Cells) -> CsrMatrix:
    """Return a user x item matrix, with duplicate indices for an item in several contexts."""
    return _build_matrix(cells, cells.indptr, cells.items)


def extract_slice(cells: Cells, combination: int) -> CsrMatrix:
    """Return the user x item matrix of one `combination`."""
    return unfold_user_by_item(filter_cells(cells, cells.contexts == combination))


def unfold_fiber_by_item(cells: Cells) -> CsrMatrix:
    """Return the transposed item unfolding, with one row per (user, combination) fiber."""
    return _build_matrix(
        cells, find_run_boundaries(cells.contexts, indptr=cells.indptr), cells.items
    )


def _compute_column_keys(cells: Cells, n_items: int) -> np.ndarray:
    """Return each entry's column in the full user unfolding, which increases within a user."""
    return cells.contexts.astype(np.int64) * n_items + cells.items


def find_distinct_columns(cells: Cells, n_items: int, n_combinations: int) -> np.ndarray:
    """Return the sorted (combination, item) keys of the user unfolding's non-empty columns."""
    return renumber_keys(_compute_column_keys(cells, n_items), n_items * n_combinations)[0]


def unfold_user_mode(cells: Cells, n_items: int, columns: np.ndarray) -> CsrMatrix:
    """Return the user unfolding, restricted to the sorted (combination, item) keys `columns`."""
    keys, codes = renumber_keys(_compute_column_keys(cells, n_items), int(columns[-1]) + 1)
    return _build_matrix(
        cells, cells.indptr, columns.searchsorted(keys).astype(np.int32).take(codes)
    )


def unfold_context_mode(
    cells: Cells, levels: np.ndarray, other_mode_codes: np.ndarray
) -> CsrMatrix:
    """Return the transposed unfolding of a context mode: (user, item, other levels) x levels.

    For each combination, `levels` is its level in this mode, and `other_mode_codes` identifies its
    levels in the remaining context modes.
    """
    keys = cells.items.astype(np.int64) * (int(other_mode_codes.max()) + 1) + other_mode_codes.take(
        cells.contexts
    )
    distinct, codes = renumber_keys(keys, int(keys.max(initial=0)) + 1)
    keys = cells.compute_row_indices().astype(np.int64) * len(distinct) + codes
    order = keys.argsort(kind="stable")  # Merges the sorted runs that the keys already form.
    indptr = find_run_boundaries(keys.take(order))
    return _build_matrix(cells, cells.indptr, levels.take(cells.contexts)).take_entries(
        indptr, order
    )


def make_fibers(cells: Cells, n_items: int, n_combinations: int, design: bool = True) -> Fibers:
    """Group the entries into fibers.

    With ``design=False``, the user unfolding is omitted and `n_items` and `n_combinations` are
    unused. The item and core updates do not need it.
    """
    fiber_indptr, users = split_rows(cells.indptr, cells.contexts)
    fiber_index = CsrMatrix(
        build_indptr(np.bincount(users, minlength=cells.n_users)), cells.contexts[fiber_indptr[:-1]]
    )
    weight_sums = np.diff(fiber_indptr) * (
        1.0 if cells.weights is None else cells.weights[fiber_indptr[:-1]]
    )
    fractions = weight_sums / np.bincount(users, weight_sums)[users].clip(1e-30)
    fibers = Fibers(
        fiber_index,
        _build_matrix(cells, fiber_indptr, cells.items),
        fractions.astype(np.float32)[:, None],
    )
    if not design:
        return fibers
    keys, codes = renumber_keys(
        cells.items.astype(np.int64) * n_combinations + cells.contexts, n_items * n_combinations
    )
    items, counts = np.unique(keys // n_combinations, return_counts=True)
    columns = CsrMatrix(build_indptr(counts), (keys % n_combinations).astype(np.int32))
    return fibers._replace(
        items=items, columns=columns, user_unfolding=_build_matrix(cells, cells.indptr, codes)
    )


def _build_matrix(cells: Cells, indptr: np.ndarray, columns: np.ndarray) -> CsrMatrix:
    """Return the values and weights of `cells` with another sparsity pattern."""
    weights = OMITTED if cells.weights is None else cells.weights
    return CsrMatrix(indptr, columns, cells.values, weights)


@compile_kernel
def _sum_pairs(
    indptr: np.ndarray,
    items: np.ndarray,
    values: np.ndarray,
    item_sums: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Fill `sums` for `sum_by_pair`. `item_sums` is scratch space that must be all zero."""
    for user in range(len(indptr) - 1):
        cells = range(indptr[user], indptr[user + 1])
        for cell in cells:
            item_sums[items[cell]] += values[cell]
        for cell in cells:
            sums[cell] = item_sums[items[cell]]
        for cell in cells:
            item_sums[items[cell]] = 0
