"""A partial sweep after new events, which solves only the users and items that occur in them."""

from typing import NamedTuple

import numpy as np

from daskhoals.als.kernels.biases import solve_item_biases
from daskhoals.als.kernels.context_updates import (
    ContextParameters,
    count_by_level,
    make_context_problem,
)
from daskhoals.als.kernels.core_contraction import apply_context_matrices, to_core_slices
from daskhoals.als.kernels.factors import (
    FactorBlock,
    diagonalize_factor,
    make_factor_block,
    solve_block,
)
from daskhoals.als.kernels.fold_in import CG_STEP_COUNT, FoldInSolver, compute_gram
from daskhoals.errors import InputError
from daskhoals.execution.scheduler import get_local_thread_count
from daskhoals.execution.threads import map_stream
from daskhoals.kernels.block_construction import filter_cells
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import transpose_matrix
from daskhoals.kernels.decomposition import Decomposition
from daskhoals.kernels.item_lists import take_users
from daskhoals.kernels.objective import Objective
from daskhoals.kernels.unfoldings import (
    apply_objective_weights,
    make_fibers,
    subtract_biases,
    unfold_user_by_item,
)

# The number of user solves that amortizes the overhead of one more thread.
MIN_USERS_PER_THREAD = 500
# The rows per step of `compute_user_gram`, which limits its temporary array to 4 MiB at rank 64.
GRAM_CHUNK_ROWS = 16_384


class Remainder(NamedTuple):
    """The sums over the part of a model that ``refit_affected_rows`` is not given.

    They are the Gram matrices of the other users and items, and the other users' number of cells in
    each combination.
    """

    user_gram: np.ndarray | float = 0.0
    item_gram: np.ndarray | float = 0.0
    combination_counts: np.ndarray | int = 0


NO_REMAINDER = Remainder()


def compute_user_gram(rows: np.ndarray, counts: np.ndarray, objective: Objective) -> np.ndarray:
    """Return the Gram matrix of user ``rows`` with ``counts`` cells, without their prior."""
    gram = np.zeros((rows.shape[1], rows.shape[1]))
    for start in range(0, len(rows), GRAM_CHUNK_ROWS):
        chunk = rows[start : start + GRAM_CHUNK_ROWS].copy()
        objective.add_prior(chunk, counts[start : start + GRAM_CHUNK_ROWS], -1)
        gram += compute_gram(chunk)
    return gram


def refit_affected_rows(
    decomposition: Decomposition,
    objective: Objective,
    combinations: np.ndarray,
    cells: Cells,
    users: np.ndarray,
    items: np.ndarray,
    remainder: Remainder = NO_REMAINDER,
) -> Decomposition:
    """Return a copy of ``decomposition`` with the rows of ``users`` and ``items`` solved again.

    New users are solved first, then the items, then all ``users``, so that new users and new items
    can depend on each other. ``cells`` holds both the old and the new events. With a
    ``remainder``, the arguments need only ``users``, all users of ``items``, and their items.
    """
    biases = decomposition.biases
    biases = biases and biases._replace(users=biases.users.copy(), items=biases.items.copy())
    user_factor, item_factor = decomposition.users.copy(), decomposition.items.copy()
    updated = decomposition._replace(users=user_factor, items=item_factor, biases=biases)

    if len(items):
        if len(new_users := users[~user_factor[users].any(axis=1)]):
            solve_users(updated, objective, combinations, cells, new_users, remainder)
        item_factor[items] = _solve_items(updated, objective, combinations, cells, items, remainder)
    solve_users(updated, objective, combinations, cells, users, remainder)
    if not (np.isfinite(user_factor[users]).all() and np.isfinite(item_factor[items]).all()):
        raise InputError(
            "These events make the factors overflow, so the model is unchanged. Scale their "
            "values down, or fit again with more regularization."
        )
    return updated


def solve_users(
    decomposition: Decomposition,
    objective: Objective,
    combinations: np.ndarray,
    cells: Cells,
    users: np.ndarray,
    remainder: Remainder = NO_REMAINDER,
) -> None:
    """Solve the factor rows and biases of ``users`` in place, with all other factors fixed."""
    item_gram = compute_gram(decomposition.items) + remainder.item_gram
    fold_in = FoldInSolver(decomposition, objective, combinations, item_gram)
    thread_count = get_local_thread_count()
    rows, biases = decomposition.users, decomposition.biases

    def solve_batch(batch: np.ndarray) -> None:
        rows[batch], user_biases = fold_in.solve_users(take_users(cells, batch), rows[batch])
        if biases:
            biases.users[batch] = user_biases

    batches = np.array_split(users, min(thread_count, 1 + len(users) // MIN_USERS_PER_THREAD))
    map_stream(solve_batch, [batch for batch in batches if len(batch)], thread_count)


def _solve_items(
    updated: Decomposition,
    objective: Objective,
    combinations: np.ndarray,
    cells: Cells,
    items: np.ndarray,
    remainder: Remainder,
) -> np.ndarray:
    """Return the factor rows of ``items``, and update their biases in place."""
    item_count, is_affected = len(updated.items), np.zeros(len(updated.items), bool)
    is_affected[items] = True
    item_cells = apply_objective_weights(
        filter_cells(cells, is_affected.take(cells.items)), objective, combinations
    )
    if biases := updated.biases:
        if damping := objective.bias_damping[1]:
            biases.items[items] = solve_item_biases(item_cells, biases, combinations, damping)[
                items
            ]
        item_cells = subtract_biases(item_cells, biases, combinations, biases.users)
    active_users = np.flatnonzero(np.diff(item_cells.indptr))
    item_cells = take_users(item_cells, active_users)
    # Items are fitted to the users as they were solved, before the prior.
    counts, rows = np.diff(cells.indptr), updated.users[active_users]
    objective.add_prior(rows, counts[active_users], -1)
    gram = compute_user_gram(updated.users, counts, objective) + remainder.user_gram
    matrix = unfold_user_by_item(item_cells)
    if updated.contexts:
        model = ContextParameters(to_core_slices(updated.core), updated.contexts)
        sizes = list(map(len, updated.contexts))
        combination_counts = np.bincount(cells.contexts, minlength=len(combinations))
        level_counts = count_by_level(
            combinations, combination_counts + remainder.combination_counts, sizes
        )
        problem = make_context_problem(objective, combinations, level_counts)
        fibers = make_fibers(item_cells, 0, 0, False)
        operator = model.build_operator(problem)
        # Average context weights replace each user's, which avoids fiber rows for all users.
        gram = operator.transform_gram(gram, model.compute_moments(problem))
        rows, matrix = apply_context_matrices(rows, fibers.fiber_index, operator), fibers.cells
    matrix = transpose_matrix(matrix, item_count).take_rows(items)
    start = make_factor_block(updated.items[items])
    return solve_block(
        matrix, diagonalize_factor([FactorBlock(rows, gram)]), start, objective, CG_STEP_COUNT
    ).change_basis()
