"""Gauss-Newton in a dogleg trust region, with inexact steps from conjugate gradients."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import norm
from scipy.sparse.linalg import LinearOperator, cg

from daskhoals.cp.convergence import ConvergenceMonitor
from daskhoals.cp.gramians import Linearization
from daskhoals.cp.problem import CPProblem

# An inexact step suffices in a trust region. The step limit bounds the cost of an iteration, and
# the relative tolerance ends it early only if the system is solved to about float32 precision.
MAX_CG_STEPS, CG_TOLERANCE = 15, 1e-6
INITIAL_RADIUS_FRACTION = 0.3  # Of the initial point's norm. The radius adapts from there.
# The ratios of actual to predicted reduction below which the radius shrinks and above which it
# grows. These are the standard values of Nocedal and Wright (2006), Algorithm 4.1.
SHRINK_RATIO, GROW_RATIO = 0.25, 0.75


def run_gauss_newton(
    problem: CPProblem, point: np.ndarray, monitor: ConvergenceMonitor
) -> np.ndarray:
    """Minimize the loss from the stacked factors `point`, and return the result."""
    loss, gradient = problem.compute_loss_and_gradient(point)
    radius = INITIAL_RADIUS_FRACTION * max(1.0, norm(point.ravel()))
    dogleg = None
    for _ in range(monitor.n_iter):
        dogleg = dogleg or Dogleg(problem.build_linearization(point, gradient))
        step, predicted_reduction = dogleg.compute_step(radius)
        if not predicted_reduction > 0:
            break
        trial_point = point + step
        trial_loss, trial_gradient = problem.compute_loss_and_gradient(trial_point)
        ratio, step_norm = (loss - trial_loss) / predicted_reduction, norm(step.ravel())
        if ratio > GROW_RATIO:
            radius = max(radius, 2 * step_norm)
        elif not ratio >= SHRINK_RATIO:
            radius = step_norm / 4
        if ratio > 0:
            previous_point = point
            point = trial_point
            loss = trial_loss
            gradient = trial_gradient
            dogleg = None
            if monitor.record_and_check(loss, point, previous_point):
                break
        else:
            monitor.record_loss(loss)
            if monitor.is_step_negligible(step, point):
                break
    return point


class Dogleg:
    """The path from 0 through the Cauchy point to the Gauss-Newton step, solved to `cg_tol`."""

    def __init__(self, system: Linearization, cg_tol: float = CG_TOLERANCE) -> None:
        self.system, self.cg_tol, gradient = system, cg_tol, system.gradient
        curvature = gradient @ system.matvec(gradient)
        self.cauchy_point = gradient * (
            -(gradient @ gradient) / curvature if curvature > 0 else 0.0
        )
        self._newton_step: np.ndarray | None = None

    def compute_step(self, radius: float) -> tuple[np.ndarray, float]:
        """Return the last point of the path within `radius`, and its predicted loss reduction."""
        step, step_norm = self.cauchy_point, norm(self.cauchy_point)
        if step_norm >= radius > 0:
            step = step * (radius / step_norm)
        elif 0 < step_norm < radius:
            step = self.get_newton_step()
            if norm(step) > radius:
                direction = step - self.cauchy_point
                direction /= norm(direction)
                projection = self.cauchy_point @ direction
                step = (
                    self.cauchy_point
                    + (np.sqrt(projection**2 + radius**2 - step_norm**2) - projection) * direction
                )
        else:
            step = np.zeros_like(step)
        predicted_reduction = -step @ (self.system.gradient + self.system.matvec(step) / 2)
        return self.system.expand_step(step), float(predicted_reduction)

    def get_newton_step(self) -> np.ndarray:
        """Return the Gauss-Newton step. It is solved lazily, as a small radius does not use it."""
        if self._newton_step is None:
            gradient = self.system.gradient
            matrix = _wrap_operator(self.system.matvec, len(gradient))
            inverse = _wrap_operator(self.system.precondition, len(gradient))
            with np.errstate(all="ignore"):  # J'J is singular, so the recurrence can divide by 0.
                step, _ = cg(matrix, -gradient, rtol=self.cg_tol, maxiter=MAX_CG_STEPS, M=inverse)
            self._newton_step = (
                step if np.isfinite(step).all() and step.any() else self.cauchy_point
            )
        return self._newton_step


def _wrap_operator(matvec: Callable[[np.ndarray], np.ndarray], size: int) -> LinearOperator:
    """Return a square operator without SciPy's shape checks, which cost more than `matvec`."""
    operator = LinearOperator((size, size), matvec, dtype=np.float64)
    operator.matvec = matvec
    return operator
