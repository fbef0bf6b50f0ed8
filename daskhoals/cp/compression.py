"""Initialization by compression: truncate by HOSVD, decompose the core and expand the factors."""

from collections.abc import Callable

import numpy as np

from daskhoals.cp.als import run_als
from daskhoals.cp.convergence import ConvergenceMonitor
from daskhoals.cp.gauss_newton import run_gauss_newton
from daskhoals.cp.gramians import RCOND
from daskhoals.cp.problem import CompleteProblem, CPProblem
from daskhoals.execution.map_reduce import PartitionMapper
from daskhoals.kernels.cells import Cells

# Has the signature of ``svd.hosvd.truncate_tensor``, which the estimator supplies.
type Truncation = Callable[..., tuple[list[np.ndarray], np.ndarray]]


def compute_compressed_start(
    problem: CPProblem, truncate: Truncation, rank: int, n_iter: int, tol: float, seed: int
) -> np.ndarray:
    """Return stacked factors from a CP decomposition of the tensor's HOSVD core."""
    ranks = [min(rank, size) for size in problem.shape]
    bases, core = truncate(
        problem.mapper, problem.shape, problem.combinations, problem.mean, ranks, seed
    )
    factors = decompose_core(core, rank, run_gauss_newton, n_iter, tol, seed)
    return np.concatenate([basis @ factor for basis, factor in zip(bases, factors)])


def decompose_core(
    core: np.ndarray,
    rank: int,
    solver: Callable[[CPProblem, np.ndarray, ConvergenceMonitor], np.ndarray] = run_als,
    n_iter: int = 30,
    tol: float = 1e-6,
    seed: int = 0,
    penalty: float = 0.0,
) -> list[np.ndarray]:
    """Return the CP factors of a small dense array, from the best of up to two initial points.

    `penalty` is the L2 penalty for `core` scaled to unit norm. It prevents degenerate solutions,
    in which components diverge and cancel each other.
    """
    core = np.asarray(core, np.float64)
    scale = float(np.linalg.norm(core)) or 1.0
    # Rounding removes differences due to summation order, which the iterations would amplify.
    core = (core / scale).astype(np.float32).astype(np.float64)
    problem = _build_dense_problem(core, penalty)
    slices = core.reshape(*core.shape[:2], -1)
    if min(core.shape[:2]) < rank:
        initial_points = [problem.draw_initial_point(rank, seed)]
    else:
        bases = [_solve_matrix_pencil(slices, rank)] if slices.shape[2] > 1 else []
        if penalty or not bases:
            bases.append(np.linalg.svd(slices.reshape(len(slices), -1), full_matrices=False)[0])
        initial_points = [_complete_initial_point(core, basis[:, :rank]) for basis in bases]
    solutions = [
        solver(problem, point, ConvergenceMonitor(n_iter, tol, problem.squared_norm))
        for point in initial_points
    ]
    return problem.split_factors(
        min(solutions, key=problem.compute_loss) * scale ** (1 / core.ndim)
    )


def _build_dense_problem(core: np.ndarray, penalty: float) -> CompleteProblem:
    """Return the CP problem in which every element of `core` is an observed entry."""
    n_users, n_items, *levels = core.shape
    combinations = np.argwhere(np.ones(levels, bool)).astype(np.int32)
    values = np.moveaxis(core, 1, -1).ravel()
    _, contexts, items = np.indices((n_users, len(combinations), n_items), np.int32).reshape(3, -1)
    cells = Cells(0, np.arange(n_users + 1) * (core.size // n_users), contexts, items, values)
    mapper, penalties = PartitionMapper.from_cells(cells), np.full(core.ndim, penalty)
    return CompleteProblem(mapper, core.shape, combinations, 0.0, float(values @ values), penalties)


def _solve_matrix_pencil(slices: np.ndarray, rank: int) -> np.ndarray:
    """Estimate the first factor from the generalized eigenvectors of the first two slices.

    The result is exact if the core has CP rank `rank`.
    """
    left, _, right = np.linalg.svd(slices[:, :, 0])
    left, right = left[:, :rank], right[:rank].T
    first, second = (left.T @ slices[:, :, index] @ right for index in (0, 1))
    values, vectors = np.linalg.eig(second @ np.linalg.pinv(first, RCOND))
    # The order and phase of eigenvectors depend on rounding, so both are normalized.
    order = np.lexsort((values.imag, values.real))
    values, vectors = values[order], left @ vectors[:, order]
    largest = vectors[np.abs(vectors).argmax(axis=0), np.arange(rank)]
    vectors = vectors * (np.abs(largest) / largest)
    return np.where(values.imag < 0, vectors.imag, vectors.real)


def _complete_initial_point(core: np.ndarray, users: np.ndarray) -> np.ndarray:
    """Return stacked factors with the column directions of `users`, fitted to `core`."""
    remainders = np.linalg.pinv(users, RCOND) @ core.reshape(len(core), -1)
    components = [
        _approximate_rank_one(user, remainder, core.shape[1:])
        for user, remainder in zip(users.T, remainders)
    ]
    return np.column_stack(components)


def _approximate_rank_one(
    user: np.ndarray, remainder: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    """Approximate the outer product of `user` and `remainder` by one CP component.

    The result is a column of the stacked factors, with the same norm in every mode.
    """
    user_norm = np.linalg.norm(user) or 1.0
    vectors = [user / user_norm]
    for size in shape:
        left, values, right = np.linalg.svd(remainder.reshape(size, -1), full_matrices=False)
        vectors.append(left[:, 0])
        remainder = values[0] * right[0]
    weight = user_norm * remainder.item()
    vectors[-1] = vectors[-1] * np.sign(weight)
    return np.concatenate(vectors) * abs(weight) ** (1 / len(vectors))
