"""The fit of a candidate in stages, so that it can reuse weights and stop after any stage."""

import time
from dataclasses import replace
from typing import Any, NamedTuple

import numba.core.event

from daskhoals.data import Tensor
from daskhoals.directory import ModelDirectory
from daskhoals.estimators.base import Recommender
from daskhoals.estimators.hoals import HOALS
from daskhoals.execution.deadline import get_remaining_seconds
from daskhoals.model.fitted_model import FittedModel
from daskhoals.ranking.attributes import learn_attributes
from daskhoals.ranking.periods import sample_event_times
from daskhoals.ranking.time_signals import add_time_signals, learn_time_weights
from daskhoals.signals.trend import Trend


class FinalFit(NamedTuple):
    """A model of the whole tensor, and the records of its sweeps."""

    model: FittedModel
    sweeps: list[dict[str, Any]]


def fit_factors(
    estimator: Recommender, tensor: Tensor, directory: ModelDirectory | None = None
) -> tuple[FinalFit, bool]:
    """Fit `estimator` without time signals or attributes. Also return if it stopped early.

    With a `directory` for scratch files, the model's users stay on the workers.
    """
    tensor.require_training_data()
    fit = FinalFit(*estimator._fit_model(tensor, directory, not isinstance(estimator, HOALS)))
    return fit, bool(fit.sweeps) and get_remaining_seconds() < 2 * fit.sweeps[-1]["seconds"]


def add_default_signals(
    model: FittedModel, tensor: Tensor, seed: int, template: FittedModel | None = None
) -> FittedModel:
    """Add what ``HOALS`` adds to the result of `fit_factors`, with the default weights.

    With `template`, the model has the actions of that model, and time signals only if that has.
    """
    has_times = template.get_signal(Trend) if template else tensor.time_range
    if has_times and model.objective.has_preferences and model.has_factors:
        times = sample_event_times(tensor)
        if template or (len(times) and times[0] < times[-1]):
            model = add_time_signals(model, tensor, times, template.actions if template else None)
    return learn_attributes(model, tensor, seed)


def learn_default_weights(model: FittedModel, tensor: Tensor, seed: int) -> FittedModel:
    """Learn the weights of the time signals, if `model` has any, as ``HOALS`` does."""
    if model.get_signal(Trend) is None:
        return model
    return learn_time_weights(model, tensor, sample_event_times(tensor), seed)


def copy_weights(model: FittedModel, template: FittedModel) -> FittedModel:
    """Give `model` the weights of the time signals that `template` has learned."""
    trend, learned = model.get_signal(Trend), template.get_signal(Trend)
    if trend is None or learned is None:
        return model
    signals = (
        replace(trend, action_weights=learned.action_weights) if signal is trend else signal
        for signal in model.signals
    )
    return replace(model, signals=tuple(signals), heads=template.heads)


class Stopwatch:
    """Measures a block without the time spent compiling kernels, which later runs do not repeat."""

    def __enter__(self) -> Stopwatch:
        self.seconds = -time.perf_counter()
        self._timer = numba.core.event.install_timer("numba:compiler_lock", self._deduct_seconds)
        self._timer.__enter__()
        return self

    def _deduct_seconds(self, seconds: float) -> None:
        self.seconds -= seconds

    def __exit__(self, *_: object) -> None:
        self._timer.__exit__(None, None, None)
        self.seconds += time.perf_counter()
