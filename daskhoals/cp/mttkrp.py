"""The float64 kernels of the CP solvers, which operate on one partition's observed entries.

MTTKRP is the matricized tensor times Khatri-Rao product. A tensor of any order is treated as user
x item x combination, so that three-way kernels suffice. The factor of the third axis,
`context_products`, is the elementwise product of the factor rows of each combination's levels.
"""

from typing import NamedTuple

import numpy as np

from daskhoals.kernels.cells import Cells
from daskhoals.kernels.dense import add_row
from daskhoals.kernels.jit import compile_kernel, require_contiguous

USERS, ITEMS, COMBINATIONS = AXES = (0, 1, 2)


class PartialSums(NamedTuple):
    """One partition's result, with an empty array for each axis that was not requested.

    `users` has the final rows of the partition's users. The other fields are summed over
    partitions.
    """

    users: np.ndarray
    items: np.ndarray
    combinations: np.ndarray
    squared_norm: float = 0.0

    def get_axis(self, axis: int) -> np.ndarray:
        """Return the array of `axis`, which is one of `AXES`."""
        return (self.users, self.items, self.combinations)[axis]


def compute_mttkrp(
    cells: Cells,
    users: np.ndarray,
    items: np.ndarray,
    context_products: np.ndarray,
    mean: float,
    axes: tuple[int, ...],
) -> PartialSums:
    """Compute the MTTKRP of ``values - mean`` for each of `axes`."""
    return _compute_partial_sums(
        cells, require_contiguous(cells.values), (users, items, context_products), axes, mean
    )


def compute_error_mttkrp(
    cells: Cells,
    users: np.ndarray,
    items: np.ndarray,
    context_products: np.ndarray,
    mean: float,
    axes: tuple[int, ...],
) -> PartialSums:
    """Compute the MTTKRP for `axes`, and the squared norm, of ``model - (values - mean)``."""
    errors = np.subtract(mean, cells.values, dtype=np.float64)
    _add_model(
        *_get_index_arrays(cells),
        require_contiguous(users),
        require_contiguous(items),
        require_contiguous(context_products),
        errors,
    )
    return _compute_partial_sums(cells, errors, (users, items, context_products), axes)._replace(
        squared_norm=float(errors @ errors)
    )


def compute_model_squared_norm(
    cells: Cells, users: np.ndarray, items: np.ndarray, context_products: np.ndarray
) -> PartialSums:
    """Compute the model's squared norm over the observed entries."""
    model = np.zeros(len(cells.items))
    _add_model(
        *_get_index_arrays(cells),
        require_contiguous(users),
        require_contiguous(items),
        require_contiguous(context_products),
        model,
    )
    return _compute_partial_sums(cells, model, (users, items, context_products), ())._replace(
        squared_norm=float(model @ model)
    )


def multiply_gauss_newton(
    cells: Cells,
    users: np.ndarray,
    user_step: np.ndarray,
    items: np.ndarray,
    item_step: np.ndarray,
    context_products: np.ndarray,
    context_step: np.ndarray,
) -> PartialSums:
    """Compute ``J.T @ J @ step``, where ``J`` is the Jacobian of the observed entries."""
    model_change = np.empty(len(cells.items))
    arrays = (users, user_step, items, item_step, context_products, context_step)
    _multiply_jacobian(*_get_index_arrays(cells), *map(require_contiguous, arrays), model_change)
    return _compute_partial_sums(cells, model_change, (users, items, context_products), AXES)


def compute_row_gramians(
    cells: Cells,
    users: np.ndarray,
    items: np.ndarray,
    context_products: np.ndarray,
    axes: tuple[int, ...],
) -> PartialSums:
    """Compute the (rank, rank) Gramian of each row's least-squares problem, for each of `axes`."""
    factors = [require_contiguous(factor) for factor in (users, items, context_products)]
    codes = (
        cells.compute_row_indices(),
        require_contiguous(cells.items),
        require_contiguous(cells.contexts),
    )
    rank = users.shape[1]
    sums = [np.zeros((len(factors[axis]) * (axis in axes), rank, rank)) for axis in AXES]
    for axis in axes:
        first_axis, second_axis = (other for other in AXES if other != axis)
        out = sums[axis].reshape(-1, rank)
        _add_outer_products(
            codes[axis],
            codes[first_axis],
            codes[second_axis],
            factors[first_axis],
            factors[second_axis],
            out,
        )
    return PartialSums(sums[USERS], sums[ITEMS], sums[COMBINATIONS])


def add_rows(rows: np.ndarray, terms: np.ndarray, out: np.ndarray) -> None:
    """Compute ``out[rows[n]] += terms[n]``. ``numpy.add.at`` is slow on multidimensional arrays."""
    width = out[0].size
    _add_rows(
        require_contiguous(rows),
        require_contiguous(terms).reshape(-1, width),
        out.reshape(-1, width),
    )


def _get_index_arrays(cells: Cells) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return (
        require_contiguous(cells.indptr),
        require_contiguous(cells.contexts),
        require_contiguous(cells.items),
    )


def _compute_partial_sums(
    cells: Cells,
    values: np.ndarray,
    factors: tuple[np.ndarray, ...],
    axes: tuple[int, ...],
    mean: float = 0.0,
) -> PartialSums:
    """Allocate the outputs for `axes`, and fill them with the MTTKRP of ``values - mean``."""
    rank = factors[USERS].shape[1]
    sums = [np.zeros((len(factors[axis]) * (axis in axes), rank)) for axis in AXES]
    if axes:
        _accumulate_mttkrp(
            *_get_index_arrays(cells), values, mean, *map(require_contiguous, factors), *sums
        )
    return PartialSums(sums[USERS], sums[ITEMS], sums[COMBINATIONS])


@compile_kernel
def _accumulate_mttkrp(
    indptr: np.ndarray,
    contexts: np.ndarray,
    item_codes: np.ndarray,
    values: np.ndarray,
    mean: float,
    users: np.ndarray,
    items: np.ndarray,
    context_products: np.ndarray,
    user_sums: np.ndarray,
    item_sums: np.ndarray,
    combination_sums: np.ndarray,
) -> None:
    """Add the MTTKRP to each non-empty output, one (user, combination) fiber at a time."""
    rank = users.shape[1]
    fiber = np.empty((1, rank))
    for user in range(len(users)):
        start, end = indptr[user], indptr[user + 1]
        while start < end:
            context, stop = contexts[start], start + 1
            while stop < end and contexts[stop] == context:
                stop += 1
            if len(item_sums):
                for r in range(rank):
                    fiber[0, r] = users[user, r] * context_products[context, r]
                for cell in range(start, stop):
                    add_row(item_sums, item_codes[cell], values[cell] - mean, fiber, 0)
            if len(user_sums) or len(combination_sums):
                for r in range(rank):
                    fiber[0, r] = 0.0
                for cell in range(start, stop):
                    add_row(fiber, 0, values[cell] - mean, items, item_codes[cell])
            if len(user_sums):
                for r in range(rank):
                    user_sums[user, r] += fiber[0, r] * context_products[context, r]
            if len(combination_sums):
                for r in range(rank):
                    combination_sums[context, r] += fiber[0, r] * users[user, r]
            start = stop


@compile_kernel
def _add_model(
    indptr: np.ndarray,
    contexts: np.ndarray,
    item_codes: np.ndarray,
    users: np.ndarray,
    items: np.ndarray,
    context_products: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add the model's prediction for each observed entry to `out`."""
    for user in range(len(users)):
        for cell in range(indptr[user], indptr[user + 1]):
            item, context, total = item_codes[cell], contexts[cell], 0.0
            for r in range(users.shape[1]):
                total += users[user, r] * items[item, r] * context_products[context, r]
            out[cell] += total


@compile_kernel
def _multiply_jacobian(
    indptr: np.ndarray,
    contexts: np.ndarray,
    item_codes: np.ndarray,
    users: np.ndarray,
    user_step: np.ndarray,
    items: np.ndarray,
    item_step: np.ndarray,
    context_products: np.ndarray,
    context_step: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write the directional derivative of each entry's prediction along the step to `out`."""
    for user in range(len(users)):
        for cell in range(indptr[user], indptr[user + 1]):
            item, context, total = item_codes[cell], contexts[cell], 0.0
            for r in range(users.shape[1]):
                pair_step = (
                    user_step[user, r] * items[item, r] + users[user, r] * item_step[item, r]
                )
                total += pair_step * context_products[context, r]
                total += users[user, r] * items[item, r] * context_step[context, r]
            out[cell] = total


@compile_kernel
def _add_outer_products(
    rows: np.ndarray,
    first_codes: np.ndarray,
    second_codes: np.ndarray,
    first: np.ndarray,
    second: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add the outer product of each entry's design vector to its row's Gramian in `out`."""
    rank = first.shape[1]
    design = np.empty((1, rank))
    for cell in range(len(rows)):
        row, first_code, second_code = rows[cell], first_codes[cell], second_codes[cell]
        for r in range(rank):
            design[0, r] = first[first_code, r] * second[second_code, r]
        for r in range(rank):
            add_row(out, row * rank + r, design[0, r], design, 0)


@compile_kernel
def _add_rows(rows: np.ndarray, terms: np.ndarray, out: np.ndarray) -> None:
    for n in range(len(rows)):
        add_row(out, rows[n], 1.0, terms, n)
