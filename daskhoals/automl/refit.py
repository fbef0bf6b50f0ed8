"""The final fit on the whole tensor, and the fallback for when it does not finish."""

import math
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone

from daskhoals.als.incremental_update import solve_users
from daskhoals.automl.baselines import fits_in_one_pass, needs_history
from daskhoals.automl.trials import FittedTrial, TrialResult, TrialRunner, select_best
from daskhoals.data import Tensor
from daskhoals.data.small_tensors import run_in_client_if_small
from daskhoals.errors import InputError
from daskhoals.estimators.hoals import HOALS
from daskhoals.execution.deadline import DeadlineExceededError, get_remaining_seconds, set_deadline
from daskhoals.model.construction import build_model
from daskhoals.model.fitted_model import FittedModel
from daskhoals.signals.factors import add_decomposition_signals

# The fraction of time_budget that is reserved for steps that cannot be interrupted.
BUDGET_MARGIN = 0.05
# The lower limits of a reduced fit. Below them, ALS stays close to its random initialization.
MIN_SWEEPS, MIN_RANK = 4, 8
# A fit that the deadline stops before this many sweeps is discarded, for the same reason.
MIN_COMPLETED_SWEEPS = 3
# Added to a duration that is extrapolated from the validation fit, to cover timing noise.
TIME_TOLERANCE = 0.1


class SearchOutcome(NamedTuple):
    """The final model. `fallback` says why it is not the complete fit of the winner, or is None."""

    results: list[TrialResult]
    chosen: TrialResult
    model: FittedModel
    sweeps: list[dict[str, Any]]
    fallback: str | None = None


def refit_winner(
    tensor: Tensor, trials: TrialRunner, winner: TrialResult, timeout: float, seed: int
) -> SearchOutcome:
    """Fit `winner` on `tensor` within `timeout` seconds, or return the best fallback."""
    with set_deadline(timeout):
        return _fit_winner_or_fallback(tensor, trials, winner, timeout)


def _fit_winner_or_fallback(
    tensor: Tensor, trials: TrialRunner, winner: TrialResult, timeout: float
) -> SearchOutcome:
    if fits_in_one_pass(winner.estimator):
        return _fit_result(tensor, trials, winner, math.inf)
    overrides = _reduce_parameters(trials, winner, timeout)
    cause = "did not fit in time_budget"
    # A validated model of all users is preferred to a lower rank that was never validated.
    if "rank" not in overrides or not _has_same_labels(tensor, trials, tensor.dims):
        try:
            outcome = _fit_result(tensor, trials, winner, timeout, **overrides)
        except DeadlineExceededError:
            pass
        except (InputError, MemoryError) as error:
            cause = f"failed with {error!r}"
        else:
            stopped_early = (
                isinstance(winner.estimator, HOALS)
                and len(outcome.sweeps) < MIN_COMPLETED_SWEEPS
                and get_remaining_seconds() < timeout / 2 < math.inf
            )
            if not stopped_early:
                return outcome._replace(fallback=_describe_overrides(winner, overrides))
    outcome, origin = _select_fallback(tensor, trials, winner)
    return outcome._replace(
        fallback=f"The final fit of {_describe_result(winner)} {cause}. The fallback is "
        f"{_describe_result(outcome.chosen)}, {origin}."
    )


def _has_same_labels(tensor: Tensor, trials: TrialRunner, dims: tuple[str, ...]) -> bool:
    """Whether the latest fold has the codes of `tensor` in `dims`."""
    labels = trials.folds[-1].train.labels
    return all(labels[dim].equals(tensor.labels[dim]) for dim in dims)


def _fit_result(
    tensor: Tensor, trials: TrialRunner, result: TrialResult, timeout: float, **overrides: int
) -> SearchOutcome:
    """Fit the estimator of `result`, without its blend."""
    estimator = clone(result.estimator).set_params(**overrides)
    if not trials.keep_history:
        estimator.set_params(keep_history=False)
    with run_in_client_if_small(tensor) as tensor, set_deadline(timeout):
        model = estimator.fit(tensor).model_
    return SearchOutcome(trials.results, result, model, estimator._sweeps)


def _reduce_parameters(trials: TrialRunner, winner: TrialResult, timeout: float) -> dict[str, int]:
    """Lower ``n_iter`` and then ``rank`` until the estimated duration is within `timeout`."""
    duration = (1 + TIME_TOLERANCE) * trials.refit_time_ratio * winner.seconds
    if not (isinstance(winner.estimator, HOALS) and trials.best and duration > max(timeout, 0)):
        return {}
    sweep_count = winner.estimator.n_iter * max(timeout, 0) / duration
    overrides = {"n_iter": max(int(sweep_count), MIN_SWEEPS)}
    rank = trials.best.fits[-1].model_.decomposition.users.shape[1]
    if sweep_count < MIN_SWEEPS and rank > MIN_RANK:
        overrides["rank"] = max(int(rank * sweep_count / MIN_SWEEPS), MIN_RANK)
    return overrides


def _select_fallback(
    tensor: Tensor, trials: TrialRunner, winner: TrialResult
) -> tuple[SearchOutcome, str]:
    """Return the best validated model that needs no iterative fit, and how it was built."""
    results = [
        result
        for result in trials.results
        if fits_in_one_pass(result.estimator)
        and (trials.keep_history or not needs_history(result.estimator))
    ]
    if trials.best and _can_reuse(tensor, trials, trials.best):
        leader = trials.best.result
        results.insert(0, winner if winner.estimator is leader.estimator else leader)
    best = select_best(results)
    if fits_in_one_pass(best.estimator):
        return _fit_result(tensor, trials, best, math.inf), "fitted on all events"
    assert trials.best is not None
    fitted = trials.best.fits[-1]
    with set_deadline(math.inf):
        model = _extend_model(fitted.model_, tensor, trials)
    origin = "with the factors of its validation fit and the full history"
    return SearchOutcome(trials.results, best, model, fitted._sweeps), origin


def _can_reuse(tensor: Tensor, trials: TrialRunner, trial: FittedTrial) -> bool:
    """After a sampled search every user must be solved, which costs about one sweep."""
    if not _has_same_labels(tensor, trials, tensor.dims[1:]):
        return False
    if _has_same_labels(tensor, trials, tensor.dims[:1]):
        return True
    refit_seconds = trials.refit_time_ratio * trial.result.seconds
    sweep_seconds = refit_seconds / max(len(trial.fits[-1]._sweeps), 1)
    return sweep_seconds < get_remaining_seconds() + BUDGET_MARGIN * trials.budget


def _extend_model(validated: FittedModel, tensor: Tensor, trials: TrialRunner) -> FittedModel:
    """Return a model of `tensor` with the validated factors, whose item and level codes it has."""
    half_life, decomposition = validated.half_life, validated.decomposition
    tensor = tensor.decayed(half_life) if half_life else tensor
    biases, user_counts = decomposition.biases, validated.user_counts
    if _has_same_labels(tensor, trials, tensor.dims[:1]):
        rows = decomposition.users.copy()
        user_biases = biases.users.copy() if biases else np.zeros(0, np.float32)
    else:
        user_counts = np.zeros(tensor.shape[0], np.int64)
        rows = np.zeros((tensor.shape[0], decomposition.users.shape[1]), np.float32)
        user_biases = np.zeros(tensor.shape[0], np.float32)
    decomposition = decomposition._replace(
        users=rows, biases=biases and biases._replace(users=user_biases)
    )
    users = np.flatnonzero(tensor.user_counts != user_counts)
    solve_users(
        decomposition, validated.objective, tensor.combinations, tensor.gather_cells(), users
    )
    model = build_model(tensor, decomposition, validated.objective, trials.keep_history, half_life)
    return add_decomposition_signals(model)


def _describe_result(result: TrialResult) -> str:
    name = f"{result.name} with a blend" if result.reranker else result.name
    return name if math.isnan(result.score) else f"{name} (validation score {result.score:.3g})"


def _describe_overrides(winner: TrialResult, overrides: dict[str, int]) -> str | None:
    if not overrides:
        return None
    values = " and ".join(f"{name}={value}" for name, value in overrides.items())
    return f"The final fit of {_describe_result(winner)} was reduced to {values} by time_budget."
