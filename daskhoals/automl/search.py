"""The search for the best model of a task. It holds a servable model after each of its steps."""

import logging
import math
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from daskhoals.automl import blend, fitting, networks, tuning
from daskhoals.automl.baselines import (
    DEFAULT,
    FLATTENED,
    ITEM_KNN,
    FlattenedALS,
    create_simple_baselines,
    needs_history,
)
from daskhoals.automl.fitting import FinalFit, Stopwatch
from daskhoals.automl.folds import (
    MIN_HOLDOUT_SIZE,
    ValidationFold,
    ValidationTask,
    count_holdout_cells,
    create_folds,
)
from daskhoals.automl.scoring import Metrics, TrialResult, is_significant, score_queries
from daskhoals.data import Tensor
from daskhoals.data.small_tensors import run_in_client_if_small
from daskhoals.directory import ModelDirectory
from daskhoals.errors import InputError
from daskhoals.estimators.base import Recommender
from daskhoals.estimators.hoals import HOALS
from daskhoals.execution.deadline import (
    DeadlineExceededError,
    check_deadline,
    get_remaining_seconds,
    set_deadline,
)
from daskhoals.model.actions import Actions
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.signal import Signal
from daskhoals.ranking.exposure import limit_exposure
from daskhoals.signals.attributes import Attributes
from daskhoals.signals.counts import Counts
from daskhoals.signals.network import NetworkSignal
from daskhoals.signals.trend import Trend

if TYPE_CHECKING:
    from tqdm import tqdm

logger = logging.getLogger(__name__)

# Only compilation could delay the default fit of a tensor with this few cells, so it has no
# timeout. It is also the smallest sample for validation.
SMALL_TENSOR_NNZ = 20_000
# The fractions of the remaining time that these steps may take.
FACTOR_TIME_FRACTION, SEARCH_TIME_FRACTION = 0.7, 0.9
TUNING_TIME_FRACTION, NEXT_ITEM_TIME_FRACTION = 0.3, 0.55
# A search takes about this many times as long as the default fit. With less time, it uses a sample.
SEARCH_COST = 8
# The number of validation queries, and how many each remaining second allows.
QUERY_COUNT_RANGE, QUERIES_PER_SECOND = (300, 12_000), 400
# Tuning stops after this many consecutive steps without a gain. With time signals, the factors
# decide less of a list.
MAX_FAILURE_COUNT, MAX_TIMED_FAILURE_COUNT = 4, 2
MIN_LEAD = 0.8  # In standard errors. With less on the latest folds, a trial skips the others.
FIT_ERRORS = DeadlineExceededError, InputError, MemoryError


class SearchTask(NamedTuple):
    """The validated arguments of ``AutoRecommender``. `max_trials` may be infinite."""

    validation: ValidationTask
    max_trials: float
    keep_history: bool
    directory: ModelDirectory | None = None


class SearchOutcome(NamedTuple):
    """The model to serve. `fallback` says why it is not the winner's complete fit, or is None."""

    results: list[TrialResult]
    chosen: TrialResult
    fit: FinalFit
    fallback: str | None


class Trial(NamedTuple):
    """A result, with its model and its values of `score_queries` for each fold."""

    result: TrialResult
    models: list[FittedModel]
    values: list[np.ndarray]


def run_search(tensor: Tensor, task: SearchTask, progress_bar: tqdm) -> SearchOutcome:
    """Return the best model that the caller's deadline allows."""
    has_splits = bool(task.validation.splits)
    with nullcontext(tensor) if has_splits else run_in_client_if_small(tensor) as tensor:
        return Search(tensor, task, progress_bar).find_model()


class Search:
    """Fits the default model on all events, and replaces it after each significant gain.

    Attributes
    ----------
    chosen, fit, fallback
        What is served if the search ends now.
    leader, leader_fit
        The best trial with factors, which the blend extends, and its model of all events.
    template
        The default model, whose time weights the trials reuse.
    """

    chosen: TrialResult
    fit: FinalFit
    leader: Trial
    leader_fit: FinalFit

    def __init__(self, tensor: Tensor, task: SearchTask, progress_bar: tqdm) -> None:
        self.tensor, self.task, self.seed = tensor, task, task.validation.seed
        self.progress_bar, self.trial_count = progress_bar, 0
        self.results: list[TrialResult] = []
        self.folds: list[ValidationFold] = []
        self.fallback: str | None = None
        self.template: FittedModel | None = None
        self.default = self._configure_estimator(HOALS())
        self.baselines = {
            name: self._configure_estimator(estimator)
            for name, estimator in create_simple_baselines(tensor).items()
        }
        self.flattened = self._configure_estimator(FlattenedALS())

    def find_model(self) -> SearchOutcome:
        """Run the steps until they are done, or the deadline has passed."""
        is_small = self.tensor.nnz <= SMALL_TENSOR_NNZ
        try:
            with set_deadline(math.inf) if is_small else nullcontext(), Stopwatch() as stopwatch:
                self._fit_default()
        except FIT_ERRORS as error:
            with set_deadline(math.inf):
                self._serve_baseline(error)
        else:
            seconds = SEARCH_TIME_FRACTION * get_remaining_seconds()
            with suppress(*FIT_ERRORS), set_deadline(seconds):
                self._improve_model(stopwatch.seconds)
        # The leaderboard always has the default model and the baselines.
        rows = {DEFAULT: self.default, **self.baselines, FLATTENED: self.flattened}
        if not any(result is self.chosen for result in self.results):
            self.results.insert(0, self.chosen)
        names = {result.name for result in self.results}
        self.results += [self._create_result(n, e) for n, e in rows.items() if n not in names]
        return SearchOutcome(self.results, self.chosen, self.fit, self.fallback)

    def _configure_estimator[Estimator: Recommender](self, estimator: Estimator) -> Estimator:
        values = {"seed": self.seed, "keep_history": self.task.keep_history}
        return estimator.set_params(**{n: values[n] for n in estimator.get_params() if n in values})

    def _create_result(
        self, name: str, estimator: Recommender, values: Sequence[np.ndarray] = ()
    ) -> TrialResult:
        return TrialResult(name, estimator, Metrics.from_values(values, self.tensor.implicit))

    def _record_result(self, result: TrialResult) -> None:
        logger.debug("Validated %s: %r.", result.describe_model(), result.estimator)
        self.results.append(result)
        self.progress_bar.update(
            int(self.progress_bar.format_dict["elapsed"]) - self.progress_bar.n
        )

    def _serve_model(self, result: TrialResult, fit: FinalFit) -> None:
        model = fit.model
        if result.is_blended and (attributes := model.get_signal(Attributes)):
            reset = replace(attributes, calibrated_count=0.0)  # Their scores have a new scale.
            signals = tuple(reset if signal is attributes else signal for signal in model.signals)
            model = limit_exposure(model.replace_weights(signals=signals))
        self.chosen, self.fit = result, fit._replace(model=model)

    def _fit_factors(self, estimator: Recommender, tensor: Tensor) -> tuple[FinalFit, bool]:
        directory = self.task.directory if tensor is self.tensor else None
        return fitting.fit_factors(estimator, tensor, directory)

    # The default model, and its fallback

    def _fit_default(self) -> None:
        with set_deadline(FACTOR_TIME_FRACTION * get_remaining_seconds()):
            (model, sweeps), is_truncated = self._fit_factors(self.default, self.tensor)
        if is_truncated:
            self.fallback = f"The fit of {DEFAULT} stopped after {len(sweeps)} sweeps."
        model = fitting.add_default_signals(model, self.tensor, self.seed)
        try:
            if model.get_signal(Trend):
                check_deadline()
            model = fitting.learn_default_weights(model, self.tensor, self.seed)
        except DeadlineExceededError:
            self.fallback = f"The signals of {DEFAULT} have their default weights."
        self.template = limit_exposure(model)
        self.leader_fit = FinalFit(self.template, sweeps)
        self._serve_model(self._create_result(DEFAULT, self.default), self.leader_fit)

    def _serve_baseline(self, error: Exception) -> None:
        """Serve the best baseline that is fitted in one pass, by a validation on a small sample."""
        fraction = SMALL_TENSOR_NNZ / self.tensor.nnz
        self.folds = create_folds(self.tensor, self.task.validation, QUERY_COUNT_RANGE[0], fraction)
        results = [
            self._run_trial(name, estimator).result
            for name, estimator in self.baselines.items()
            if name != ITEM_KNN and (self.task.keep_history or not needs_history(estimator))
        ]
        best = max(results, key=lambda result: np.nan_to_num(result.score))
        self._serve_model(best, self._fit_factors(best.estimator, self.tensor)[0])
        is_late = isinstance(error, DeadlineExceededError)
        cause = "did not fit in time_budget" if is_late else f"failed with {error!r}"
        self.fallback = f"The fit of {DEFAULT} {cause}. The fallback is {best.describe_model()}."

    # Trials

    def _improve_model(self, default_seconds: float) -> None:
        remaining, min_fraction = get_remaining_seconds(), SMALL_TENSOR_NNZ / self.tensor.nnz
        if remaining < default_seconds * min(min_fraction, 1):
            return
        fraction = max(remaining / max(SEARCH_COST * default_seconds, 1e-9), min_fraction)
        if self.task.directory:
            fraction = min(fraction, networks.MAX_CLIENT_CELL_COUNT / self.tensor.nnz)
        query_count = int(np.clip(QUERIES_PER_SECOND * remaining, *QUERY_COUNT_RANGE))
        self.folds = create_folds(self.tensor, self.task.validation, query_count, fraction)
        if not self.folds:
            return
        self.leader = self._run_trial(DEFAULT, self.default)
        self.chosen = self.leader.result
        is_decisive = count_holdout_cells(self.folds) >= MIN_HOLDOUT_SIZE
        for name, estimator in self.baselines.items():
            result = self._run_trial(name, estimator, self.leader).result
            can_serve = self.task.keep_history or not needs_history(estimator)
            # Only a model with factors can serve items and users from their attributes.
            can_serve &= is_decisive and not any(self.tensor.features)
            if can_serve and result.is_better_than(self.chosen):
                self._serve_model(result, self._fit_factors(estimator, self.tensor)[0])
        if not is_decisive:
            return
        self._tune_factors()
        if self.tensor.implicit:
            self._learn_blend()
            if self.task.keep_history:
                self._learn_networks()

    def _fit_model(self, estimator: Recommender, tensor: Tensor) -> tuple[FinalFit, bool]:
        """Return the result of ``fit_factors``, with the signals and weights of the default."""
        check_deadline()
        (model, sweeps), is_truncated = self._fit_factors(estimator, tensor)
        if self.template and isinstance(estimator, HOALS):
            model = fitting.add_default_signals(model, tensor, self.seed, self.template)
            # The caller's test data may be among the events from which the template has learned.
            if self.task.validation.splits and tensor is not self.tensor:
                model = fitting.learn_default_weights(model, tensor, self.seed)
            else:
                model = fitting.copy_weights(model, self.template)
        return FinalFit(model, sweeps), is_truncated

    def _run_trial(
        self, name: str, estimator: Recommender, incumbent: Trial | None = None
    ) -> Trial:
        """Validate `estimator`, on the latest fold first.

        If it does not lead `incumbent` there, the other folds are skipped, and its means are
        estimated from its ratio to those of `incumbent`.
        """
        models: list[FittedModel] = []
        values: list[np.ndarray] = []
        seconds, metrics = 0.0, None
        for fold in reversed(self.folds):
            with Stopwatch() as stopwatch:
                model = self._fit_model(estimator, fold.train)[0].model
            seconds += stopwatch.seconds
            models.insert(0, replace(model, item_regression=None))  # It lists no new items.
            values.insert(0, score_queries(models[0], fold))
            if incumbent and len(values) < len(self.folds):
                current, reference = (
                    self._create_result(name, estimator, group[-len(values) :]).metrics
                    for group in (values, incumbent.values)
                )
                if not is_significant(current.query_scores - reference.query_scores, MIN_LEAD):
                    means = {
                        key: mean
                        * (current.means[key] / reference.means[key] if reference.means[key] else 1)
                        for key, mean in incumbent.result.metrics.means.items()
                    }
                    metrics = current._replace(means=means)
                    break
        result = self._create_result(name, estimator, values)
        result = result._replace(metrics=metrics or result.metrics, seconds=seconds)
        self._record_result(result)
        return Trial(result, models, values)

    def _try_candidate(self, name: str, estimator: Recommender | None) -> bool:
        """Validate `estimator`, and return whether it has become the leader."""
        if estimator is None or self.trial_count >= self.task.max_trials:
            return False
        self.trial_count += 1
        try:
            trial = self._run_trial(name, self._configure_estimator(estimator), self.leader)
        except InputError, MemoryError:
            return False
        if is_better := trial.result.is_better_than(self.leader.result):
            self.leader = trial
        return is_better

    def _try_step(self, name: str, factor: float) -> bool:
        result, model = self.leader.result, self.leader.models[-1]
        assert isinstance(result.estimator, HOALS)
        estimator = tuning.apply_step(result.estimator, model, name, factor)
        return self._try_candidate(result.name, estimator)

    def _tune_factors(self) -> None:
        """Try other factorizations, and fit the best one on all events."""
        default, is_timed = self.leader, self.leader_fit.model.get_signal(Trend) is not None
        seconds = TUNING_TIME_FRACTION * get_remaining_seconds()
        with suppress(DeadlineExceededError), set_deadline(seconds):
            if len(self.tensor.dims) == 2:  # The default model has no context to merge.
                self._record_result(default.result._replace(name=FLATTENED))
            else:
                trial = self._run_trial(FLATTENED, self.flattened, default)
                # The validation requests no level of a mode that the target omits.
                if all(self.folds[-1].context) and trial.result.is_better_than(default.result):
                    self.leader = trial
            if self.task.max_trials and not is_timed:
                for name, estimator in tuning.select_algorithms(self.folds[-1].train).items():
                    self._try_candidate(name, estimator)
            tuning.run_steps(
                self._try_step, MAX_TIMED_FAILURE_COUNT if is_timed else MAX_FAILURE_COUNT
            )
        if self.leader is default:
            return
        result, is_truncated = self.leader.result, True
        with suppress(*FIT_ERRORS), set_deadline(FACTOR_TIME_FRACTION * get_remaining_seconds()):
            fit, is_truncated = self._fit_model(result.estimator, self.tensor)
        if is_truncated:
            self.leader = default
            self.fallback = f"The final fit of {result.describe_model()} did not finish."
            return
        self.leader_fit, self.fallback = fit._replace(model=limit_exposure(fit.model)), None
        if not self.chosen.is_better_than(result):
            self._serve_model(result, self.leader_fit)

    # The blend

    def _extend_models(
        self, signals: Sequence[Signal], actions: Actions
    ) -> tuple[list[FittedModel], float]:
        """Add `signals` to the leader's models. Also return the time that all events will take."""
        models = []
        for model, fold in zip(self.leader.models, self.folds):
            check_deadline()
            with Stopwatch() as stopwatch:
                models.append(blend.extend_model(model, fold.train, signals, actions))
        return models, stopwatch.seconds * self.tensor.nnz / self.folds[-1].train.nnz

    def _promote_blend(self, trial: Trial, model: FittedModel) -> None:
        """Make `trial` the leader, given its `model` of all events."""
        self.leader, self.leader_fit = trial, self.leader_fit._replace(model=model)
        if self.task.validation.predicts_next_event:  # A session then has the same weights.
            heads = {key: head for key, head in model.heads.items() if key[0] != "session"}
            model = model.replace_weights(heads=heads)
        if not self.chosen.is_better_than(trial.result):  # Only a baseline can be.
            self._serve_model(trial.result, self.leader_fit._replace(model=model))

    def _record_blend(
        self, models: list[FittedModel], values: list[np.ndarray], has_network: bool
    ) -> Trial | None:
        """Return the trial of a blend over the leader, if it is a significant gain."""
        metrics, base = Metrics.from_values(values, True), self.leader.result
        result = base._replace(metrics=metrics, is_blended=True, has_network=has_network)
        self._record_result(result)
        return Trial(result, models, values) if result.is_better_than(base) else None

    def _choose_actions(self) -> Actions:
        model = self.leader_fit.model
        target = model.contexts.parse_context(self.task.validation.target)
        return (
            model.actions if model.actions.mode else Actions.from_contexts(model.contexts, target)
        )

    def _learn_blend(self) -> None:
        signals, actions = (
            blend.select_signals(self.leader.models[-1], self.folds),
            self._choose_actions(),
        )
        models, final_seconds = self._extend_models(signals, actions)
        with set_deadline(get_remaining_seconds() - final_seconds):
            heads = blend.fit_blend(models, self.folds, signals)
            models = [blend.set_heads(model, heads) for model in models]
            values = list(map(score_queries, models, self.folds))
        if trial := self._record_blend(models, values, False):
            model = blend.extend_model(self.leader_fit.model, self.tensor, signals, actions)
            self._promote_blend(trial, blend.set_heads(model, heads))

    def _learn_networks(self) -> None:
        if sum(len(fold.users) for fold in self.folds) < networks.MIN_LIST_COUNT:
            return
        latest, next_item, reserved_seconds = self.leader.models[-1], None, 0.0
        if self.task.validation.predicts_next_event:
            seconds = NEXT_ITEM_TIME_FRACTION * get_remaining_seconds()
            with set_deadline(seconds), Stopwatch() as stopwatch:
                # The earliest fold lacks the held-out events of every fold.
                next_item = networks.fit_next_item_model(self.leader.models[0], self.seed)
            reserved_seconds = stopwatch.seconds * networks.FINAL_EPOCH_COUNT / networks.EPOCH_COUNT
        counts = [] if latest.get_signal(Counts) else [Counts(latest.user_store.active_count)]
        signal, actions = NetworkSignal(next_item=next_item), self._choose_actions()
        models, final_seconds = self._extend_models([*counts, signal], actions)
        with set_deadline(get_remaining_seconds() - final_seconds - reserved_seconds):
            trained = networks.train_networks(models, self.folds, self.seed)
        if trained and (trial := self._record_blend(models, trained[1], True)):
            model = self.leader_fit.model
            if next_item:
                with set_deadline(get_remaining_seconds() - final_seconds):
                    next_item = networks.fit_next_item_model(model, self.seed, next_item)
            signals = [*counts, NetworkSignal(next_item=next_item)]
            model = blend.extend_model(model, self.tensor, signals, actions)
            self._promote_blend(trial, networks.set_networks(model, trained[0]))
