"""The training loop: run sweeps until convergence, with snapshots from which to recover."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from daskhoals.als.checkpoints import Checkpoint, TemporaryCheckpoint
from daskhoals.als.kernels.factors import check_finite
from daskhoals.als.scratch import ScratchCheckpoint, get_scratch_directory
from daskhoals.als.state_serialization import History, State
from daskhoals.execution.deadline import get_remaining_seconds, set_deadline
from daskhoals.execution.executor import Executor
from daskhoals.execution.progress import create_progress_bar
from daskhoals.execution.task_graph import Handle, TaskNode

# Sweeps between snapshots. This balances the cost of the transfer against the work lost in a
# failure.
SNAPSHOT_INTERVAL_SWEEPS = 5
# After a sweep faster than this, the next is submitted early, as the client's latency is
# significant.
MAX_PREFETCH_SWEEP_SECONDS = 3.0


class Stage(NamedTuple):
    """Up to ``n_sweeps`` sweeps of one kind. ``sweep`` builds the next state and its loss.

    If ``is_indexed``, ``sweep`` also receives the index of the sweep within the stage. A positive
    ``early_stopping_tol`` replaces the fit's tolerance.
    """

    name: str
    sweep: Callable[..., tuple[State, TaskNode]]
    n_sweeps: int
    is_indexed: bool = False
    early_stopping_tol: float = 0.0

    def build_next_sweep(self, state: State, history: History) -> list[Handle]:
        """Return the state and the loss of the sweep that follows those in ``history``."""
        if not self.is_indexed:
            return list(self.sweep(state))
        return list(self.sweep(state, sum(row["stage"] == self.name for row in history)))


class TrainingPlan(NamedTuple):
    """An algorithm applied to one tensor, ready for ``run_training_loop``.

    Attributes
    ----------
    start : State
        The blocks of each factor and, under ``"model"``, any core and context factors.
    bounds : dict of str to ndarray
        The row indices that delimit the blocks of each factor.
    stages : sequence of Stage
        The stages, in order. Each ends early if it converges.
    finish : callable
        Converts the last state to the result, in the client.
    """

    start: State
    bounds: dict[str, np.ndarray]
    stages: Sequence[Stage]
    finish: Callable[[State], Any]

    def map_result(self, function: Callable[[Any], Any]) -> TrainingPlan:
        """Return a plan that applies ``function`` to the result of this one."""
        return self._replace(finish=lambda state: function(self.finish(state)))


def run_training_loop(
    executor: Executor, plan: TrainingPlan, tol: float, checkpoint: Checkpoint | None = None
) -> tuple[Any, History]:
    """Run ``plan``, and return its result and one history row per sweep.

    On a cluster, or with a ``checkpoint``, the state is saved at a fixed interval of sweeps, and
    the next graph starts from that snapshot. The scheduler can then release old tasks, and a lost
    worker costs only the sweeps since the snapshot.
    """
    directory = get_scratch_directory()
    store = checkpoint or (ScratchCheckpoint(directory) if directory else TemporaryCheckpoint())
    snapshot_interval = (
        SNAPSHOT_INTERVAL_SWEEPS if executor.is_distributed or checkpoint else math.inf
    )

    def run_until_snapshot() -> tuple[Any, History] | None:
        """Return the result if the fit ends, or else save a snapshot and return None."""
        history = list(store.history)
        state = _run_sweeps(
            executor, plan, tol, store, history, len(history) + snapshot_interval, progress_bar
        )
        if get_next_stage(plan.stages, history, tol) is None:
            with set_deadline(math.inf):  # The deadline must not discard a completed fit.
                return plan.finish(state), history
        store.save(executor, state, plan.bounds, history)
        return None

    try:
        with create_progress_bar(
            sum(stage.n_sweeps for stage in plan.stages), "Fitting"
        ) as progress_bar:
            while (result := executor.run_with_retries(run_until_snapshot)) is None:
                pass
            return result
    finally:
        if not isinstance(store, Checkpoint):
            store.discard_snapshot()


def _run_sweeps(
    executor: Executor,
    plan: TrainingPlan,
    tol: float,
    store: Checkpoint | ScratchCheckpoint | TemporaryCheckpoint,
    history: History,
    max_sweep_count: float,
    progress_bar: tqdm,
) -> State:
    """Sweep from the stored state, appending to ``history`` up to ``max_sweep_count`` rows."""
    state = store.load(executor, plan.bounds) if history else executor.persist(plan.start)
    prefetched_sweeps: dict[str, list[Handle]] = {}
    while len(history) < max_sweep_count and (stage := get_next_stage(plan.stages, history, tol)):
        start_time = time.perf_counter()
        # Rebinding the state lets a worker drop each old block as soon as the new one is solved.
        sweep = prefetched_sweeps.get(stage.name) or stage.build_next_sweep(state, history)
        del state
        (state, loss), prefetched_sweeps = executor.persist(sweep), {}
        del sweep
        row = {"loss": math.nan, "seconds": 0.0, "stage": stage.name}
        # Submit the next sweep now, so that the workers do not wait for the client. The current
        # state must be kept in case this sweep is the last, and for slow sweeps that memory is not
        # justified.
        can_prefetch = (
            executor.is_distributed
            and bool(history)
            and history[-1]["seconds"] < MAX_PREFETCH_SWEEP_SECONDS
        )
        history.append(row)
        if (
            can_prefetch
            and len(history) < max_sweep_count
            and (next_stage := get_next_stage(plan.stages, history, tol))
        ):
            prefetched_sweeps[next_stage.name] = executor.persist(
                next_stage.build_next_sweep(state, history)
            )
        loss = executor.compute(loss)
        check_finite(loss)
        row.update(loss=max(float(loss), 0.0), seconds=time.perf_counter() - start_time)
        progress_bar.set_postfix(loss=f"{loss:.6g}", refresh=False)
        progress_bar.update(len(history) - progress_bar.n)
    return state


def get_next_stage(stages: Sequence[Stage], history: History, tol: float) -> Stage | None:
    """Return the first unfinished stage, or None if there is none or the deadline is too near."""
    if history and get_remaining_seconds() < 2 * history[-1]["seconds"]:
        return None
    for stage in stages:
        losses = [row["loss"] for row in history if row["stage"] == stage.name]
        within_tolerance = (
            tol and len(losses) > 2 and abs(losses[-2] - losses[-1]) <= tol * losses[-2]
        )
        # From small initial values, the loss first falls at an increasing rate. That plateau is not
        # convergence.
        has_converged = within_tolerance and losses[-2] - losses[-1] <= abs(losses[-3] - losses[-2])
        if stage.early_stopping_tol and len(losses) > 1:
            has_converged = losses[-2] - losses[-1] <= stage.early_stopping_tol * losses[-2]
        if len(losses) < stage.n_sweeps and not has_converged:
            return stage
    return None
