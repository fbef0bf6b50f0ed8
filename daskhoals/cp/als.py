"""Alternating least squares. With regularization, this is CP-ALS-R of Hu et al. (2013)."""

import numpy as np

from daskhoals.cp.convergence import ConvergenceMonitor
from daskhoals.cp.problem import CPProblem


def run_als(problem: CPProblem, point: np.ndarray, monitor: ConvergenceMonitor) -> np.ndarray:
    """Run sweeps from the stacked factors `point` until convergence, and return the result."""
    for _ in range(monitor.n_iter):
        previous_point, point = point, point.copy()
        loss = problem.run_sweep(point)
        if monitor.record_and_check(loss, point, previous_point):
            break
    return point
