"""The initial values of a fit, its number of sweeps, and the annealing of its regularization."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from daskhoals.als.state_serialization import State
from daskhoals.als.training_loop import Stage
from daskhoals.execution.task_graph import TaskNode
from daskhoals.kernels.decomposition import Decomposition
from daskhoals.kernels.objective import Objective

# The maximum number of annealing sweeps, so that a long fit spends most at the requested value.
MAX_ANNEALING_SWEEP_COUNT = 24
# Annealing ends at no less than this fraction of its initial value, as a geometric decay cannot
# reach 0.
MIN_ANNEALING_RATIO = 1e-2


class Schedule(NamedTuple):
    """The sweep count, the random seed and an optional warm start.

    ``initial_regularization`` is a value at which ALS converges reliably, or 0 for no annealing.
    ``stops_early`` ends the fit when the recommendations, rather than the loss, have converged.
    """

    n_sweeps: int
    seed: int
    initial_factors: Decomposition | None = None
    initial_regularization: float = 0.0
    stops_early: bool = False

    def build_stages(
        self,
        name: str,
        build_sweep: Callable[[Objective, State], tuple[State, TaskNode]],
        objective: Objective,
    ) -> list[Stage]:
        """Return the annealing stages, if any, followed by the stage ``name`` at ``objective``.

        With missing entries and weak regularization, ALS from a random start ends in poor local
        minima. The first third of the sweeps therefore decay the regularization geometrically from
        ``initial_regularization`` to that of ``objective``.
        """
        anneals = (
            objective.regularization < self.initial_regularization / 2 and not self.initial_factors
        )
        annealing_count = min(self.n_sweeps // 3, MAX_ANNEALING_SWEEP_COUNT) if anneals else 0
        final_regularization = max(
            objective.regularization, MIN_ANNEALING_RATIO * self.initial_regularization
        )
        penalties = (
            np.geomspace(
                self.initial_regularization, final_regularization, annealing_count, endpoint=False
            ).tolist()
            if annealing_count
            else []
        )
        annealing_stages = [
            Stage(
                f"easing {number}",
                partial(build_sweep, objective._replace(regularization=penalty)),
                1,
            )
            for number, penalty in enumerate(penalties, 1)
        ]
        return [
            *annealing_stages,
            Stage(name, partial(build_sweep, objective), self.n_sweeps - annealing_count),
        ]
