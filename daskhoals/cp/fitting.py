"""A CP decomposition by any of the five solvers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from daskhoals.cp.als import run_als
from daskhoals.cp.block_sampling import run_block_sampling
from daskhoals.cp.compression import Truncation, compute_compressed_start
from daskhoals.cp.convergence import ConvergenceMonitor
from daskhoals.cp.gauss_newton import run_gauss_newton
from daskhoals.cp.lbfgs import run_lbfgs
from daskhoals.cp.problem import CompleteProblem, CPProblem, ObservedProblem
from daskhoals.data import Tensor
from daskhoals.data.block_passes import compute_mean_and_squared_norm, run_block_passes
from daskhoals.execution.map_reduce import PartitionMapper
from daskhoals.execution.progress import create_progress_bar
from daskhoals.kernels.decomposition import Decomposition, build_decomposition

# The default `n_iter`. Gauss-Newton needs the fewest iterations, and block sampling the most.
DEFAULT_ITERATIONS = {"als": 500, "nls": 200, "minf": 500, "rbs": 1000, "compressed": 200}
INITIALIZATION_SWEEPS = 10  # For the alternative start, which need not have converged.


class CPConfig(NamedTuple):
    """The validated parameters of `CPD`, and the HOSVD for ``solver="compressed"``."""

    rank: int
    solver: str
    absent: str
    regularization: float
    n_iter: int
    tol: float
    seed: int
    truncate: Truncation


def fit_cp(tensor: Tensor, config: CPConfig) -> tuple[Decomposition, list[dict[str, float]]]:
    """Return the CP decomposition of `tensor` and its loss history."""
    return run_block_passes(
        tensor, solve_cp, tensor.shape, tensor.combinations, _mark_observed_rows(tensor), config
    )


def solve_cp(
    mapper: PartitionMapper,
    shape: Sequence[int],
    combinations: np.ndarray,
    observed_mask: np.ndarray,
    config: CPConfig,
) -> tuple[Decomposition, list[dict[str, float]]]:
    """Initialize the factors and run the solver, in the client or inside a single task."""
    rank, solver, absent, regularization, n_iter, tol, seed, truncate = config
    mean, squared_norm = compute_mean_and_squared_norm(mapper, absent == "mean")
    problem_class = ObservedProblem if absent == "missing" else CompleteProblem
    problem = problem_class(
        mapper, shape, combinations, mean, squared_norm, np.full(len(shape), regularization)
    )
    with create_progress_bar(n_iter, f"CPD ({solver})") as progress_bar:
        monitor = ConvergenceMonitor(n_iter, tol, squared_norm, progress_bar)
        if solver == "compressed":
            core_n_iter = DEFAULT_ITERATIONS["nls"]
            point = compute_compressed_start(problem, truncate, rank, core_n_iter, tol, seed)
            point = point * observed_mask
        else:
            point = _choose_random_start(problem, rank, seed, observed_mask)
        if solver == "rbs":
            point = run_block_sampling(problem, point, monitor, seed)
        else:
            run_solver = {"als": run_als, "minf": run_lbfgs}.get(solver, run_gauss_newton)
            point = run_solver(problem, point, monitor)
        if not monitor.history:  # The start was stationary.
            monitor.record_loss(problem.compute_loss(point))
    factors = problem.split_factors(point if regularization else _balance_norms(problem, point))
    return build_decomposition(factors, None, mean if absent == "mean" else None), monitor.history


def _choose_random_start(
    problem: CPProblem, rank: int, seed: int, observed_mask: np.ndarray
) -> np.ndarray:
    """Return a seeded initial point with balanced norms, which is 0 outside `observed_mask`."""
    point = problem.draw_initial_point(rank, seed, observed_mask)
    if not problem.includes_missing_entries:
        # With values of both signs, positive initial factors often lead to diverging components.
        # The problem with missing entries as 0 avoids this, so its solution is a second candidate.
        zero_filled_problem = CompleteProblem(
            problem.mapper,
            problem.shape,
            problem.combinations,
            problem.mean,
            problem.squared_norm,
            penalties=np.zeros(len(problem.shape)),
        )
        monitor = ConvergenceMonitor(INITIALIZATION_SWEEPS, 0, problem.squared_norm)
        alternative_start = problem.rescale_point(run_als(zero_filled_problem, point, monitor))
        point = min(point, _balance_norms(problem, alternative_start), key=problem.compute_loss)
    # Without balancing, a short mode has far more curvature than a long one, and L-BFGS stalls.
    return _balance_norms(problem, point)


def _mark_observed_rows(tensor: Tensor) -> np.ndarray:
    """Return an (n_rows, 1) mask of the rows of the stacked factors whose label has entries."""
    levels = [
        np.bincount(level_codes, tensor.combination_counts, size)
        for level_codes, size in zip(tensor.combinations.T, tensor.shape[2:])
    ]
    return np.concatenate([tensor.user_counts, tensor.item_counts, *levels])[:, None] > 0


def _balance_norms(problem: CPProblem, point: np.ndarray) -> np.ndarray:
    """Rescale each component to the same norm in all modes, which leaves the model unchanged.

    Without regularization, the norms can otherwise drift out of the float32 range.
    """
    norms = np.array([np.linalg.norm(factor, axis=0) for factor in problem.split_factors(point)])
    geometric_means = (norms ** (1 / len(norms))).prod(axis=0)
    scales = np.divide(geometric_means, norms, out=np.zeros_like(norms), where=norms > 0)
    return point * np.repeat(scales, problem.shape, axis=0)
