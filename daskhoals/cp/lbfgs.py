"""Joint optimization of all factors by L-BFGS (``solver="minf"``)."""

import numpy as np
from scipy.optimize import OptimizeResult, minimize

from daskhoals.cp.convergence import ConvergenceMonitor
from daskhoals.cp.problem import CPProblem

# The number of stored correction pairs, each of twice the model's size. This is SciPy's default. On
# a sparse tensor, they cost more per iteration than the gradient, and 30 save few iterations.
LBFGS_HISTORY_SIZE = 10
FIRST_STEP_FRACTION = 0.1  # Of the initial point's norm, so that the first step stays local.


def run_lbfgs(problem: CPProblem, point: np.ndarray, monitor: ConvergenceMonitor) -> np.ndarray:
    """Minimize the loss from the stacked factors `point`, and return the result."""
    # SciPy's first step has length 1, so the problem is rescaled to be independent of units.
    point_scale = FIRST_STEP_FRACTION * float(np.linalg.norm(point)) or 1.0
    loss_scale = problem.squared_norm or 1.0

    def compute_scaled_objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = problem.compute_loss_and_gradient(flat.reshape(point.shape) * point_scale)
        return loss / loss_scale, gradient.ravel() * (point_scale / loss_scale)

    def check_convergence(intermediate_result: OptimizeResult) -> None:
        # SciPy passes an OptimizeResult only to a parameter of this name.
        nonlocal point
        previous_point, point = point, intermediate_result.x.reshape(point.shape) * point_scale
        if monitor.record_and_check(intermediate_result.fun * loss_scale, point, previous_point):
            raise StopIteration

    options = {
        "maxcor": min(LBFGS_HISTORY_SIZE, monitor.n_iter),
        "maxiter": monitor.n_iter,
        "maxfun": np.inf,
        "ftol": 0,
        "gtol": 0,
    }
    start = point.ravel() / point_scale
    minimize(
        compute_scaled_objective,
        start,
        jac=True,
        method="L-BFGS-B",
        callback=check_convergence,
        options=options,
    )
    return point
