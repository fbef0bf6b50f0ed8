"""The stopping rule and the loss history that the CP solvers share."""

import time
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from tqdm import tqdm

# The relative step norm at which a solver stops. It is near the precision of the float32 model.
STEP_TOLERANCE = 1e-6


class ConvergenceMonitor:
    """Records the loss history of a solver and decides when it stops.

    Parameters
    ----------
    n_iter : int
        The maximum number of iterations.
    tol : float
        The loss reduction at which to stop, relative to the loss of the zero model. With 0, the
        solver runs all iterations.
    squared_norm : float
        The squared Frobenius norm of the tensor.
    progress_bar : tqdm, optional
        Advanced with each recorded iteration.
    """

    def __init__(
        self, n_iter: int, tol: float, squared_norm: float, progress_bar: "tqdm | None" = None
    ) -> None:
        self.n_iter, self.tol, self.squared_norm, self.progress_bar = (
            n_iter,
            tol,
            squared_norm,
            progress_bar,
        )
        self.loss, self.iteration, self.last_time = np.inf, 0, time.perf_counter()
        self.history: list[dict[str, float]] = []

    def record_loss(self, loss: float, iteration_count: int = 1) -> None:
        """Append `loss` and the seconds since the previous record to the history."""
        now = time.perf_counter()
        self.iteration += iteration_count
        row = {"sweep": self.iteration, "loss": float(loss), "seconds": now - self.last_time}
        self.history.append(row)
        self.loss, self.last_time = loss, now
        if self.progress_bar is not None and not self.progress_bar.disable:
            self.progress_bar.set_postfix(loss=f"{loss:.6g}", refresh=False)
            self.progress_bar.update(iteration_count)

    def record_and_check(self, loss: float, point: np.ndarray, previous_point: np.ndarray) -> bool:
        """Record an accepted iteration, and return whether the solver has converged."""
        has_stalled = self.is_reduction_negligible(loss)
        self.record_loss(loss)
        return has_stalled or self.is_step_negligible(point - previous_point, point)

    def is_reduction_negligible(self, loss: float) -> bool:
        """Return whether `loss` improves on the last record by at most `tol`, unless that is 0."""
        return bool(self.tol and self.loss - loss <= self.tol * self.squared_norm / 2)

    def is_step_negligible(self, step: np.ndarray, point: np.ndarray) -> bool:
        """Return whether `step` is too small to change `point`. Always false if `tol` is 0."""
        return bool(self.tol and np.vdot(step, step) <= STEP_TOLERANCE**2 * np.vdot(point, point))
