"""Validating candidates on the folds, while reserving time for the final fit."""

import logging
import time
from typing import TYPE_CHECKING, NamedTuple

import numba.core.event
import numpy as np
from sklearn.base import clone

from daskhoals.automl.holdout import ValidationSplit
from daskhoals.automl.scoring import (
    Metrics,
    compute_ranking_metrics,
    compute_rating_metrics,
    compute_top_lists,
    list_requests,
)
from daskhoals.data.small_tensors import run_in_client_if_small
from daskhoals.errors import InputError
from daskhoals.estimators.base import Recommender
from daskhoals.estimators.hoals import HOALS
from daskhoals.execution.deadline import DeadlineExceededError, get_remaining_seconds, set_deadline

if TYPE_CHECKING:
    from tqdm import tqdm

logger = logging.getLogger(__name__)

REFIT_SAFETY_FACTOR = 1.4  # The final fit may take this many times its estimate.
MAX_REFIT_FRACTION = 0.65  # The reserve for the final fit never exceeds this much of the budget.
# A model gets a blend if it has this fraction of the best unblended score. The blend gets a second
# round if it has the second fraction of the best score. Weaker ones have not won on real logs.
MIN_RELATIVE_SCORE, SECOND_ROUND_SCORE = 0.5, 0.9
SECOND_ROUND_CANDIDATE_COUNT = 20  # The top items of the first round that join the candidates.
# A result replaces the best one only if its gain exceeds both this fraction of the score and this
# many standard errors. Otherwise the search would select noise on small logs.
MIN_RELATIVE_GAIN, MIN_STANDARD_ERRORS = 0.002, 1.3
# A fit that takes over this fraction of its timeout may have been stopped before its last sweep.
TRUNCATION_FRACTION = 0.7
NEXT_ITEM_TIME_FRACTION = 0.7  # Of the time for the networks, at most, for the next-item model.


class TrialResult(NamedTuple):
    """An unfitted estimator, its blend if any, its metrics, and the duration of all its fits."""

    name: str
    estimator: Recommender
    reranker: None
    metrics: Metrics
    seconds: float

    @property
    def score(self) -> float:
        return self.metrics.means["score"]

    def is_better_than(self, other: TrialResult) -> bool:
        """Whether the gain over `other` is significant, by a paired test over the queries."""
        gains = self.metrics.query_scores - other.metrics.query_scores
        standard_error = gains.std() / np.sqrt(len(gains))
        margin = max(MIN_RELATIVE_GAIN * abs(other.score), MIN_STANDARD_ERRORS * standard_error)
        return self.score - other.score > margin


class FittedTrial(NamedTuple):
    """A result, and the estimator as it was fitted on each fold."""

    result: TrialResult
    fits: list[Recommender]


class TrialRunner:
    """Runs trials under the caller's deadline, which is that of the whole search.

    Parameters
    ----------
    template
        The blend without weights.
    refit_time_ratio
        The estimated duration of a fit on all the data, relative to the fits on all `folds`.
    keep_history
        Whether the final model keeps the users' cells.
    progress_bar
        Shows the elapsed seconds and the best score.

    Attributes
    ----------
    results
        Every result, in order.
    best
        The best trial that can have a blend, apart from the result of `add_networks`.
    reserved_seconds
        The time that trials must leave for `add_networks`.
    """

    def __init__(
        self,
        folds: list[ValidationSplit],
        refit_time_ratio: float,
        keep_history: bool,
        progress_bar: tqdm,
    ) -> None:
        self.folds, self.refit_time_ratio = folds, refit_time_ratio
        self.keep_history, self.progress_bar = keep_history, progress_bar
        self.budget, self.validation_seconds, self.reserved_seconds = (
            get_remaining_seconds(),
            0.0,
            0.0,
        )
        self.results: list[TrialResult] = []
        self.best: FittedTrial | None = None

    def get_spare_seconds(self) -> float:
        """Return the time that is left beyond the reserve for the final fit."""
        fit_seconds = self.best.result.seconds if self.best else 0.0
        refit_seconds = REFIT_SAFETY_FACTOR * self.refit_time_ratio * fit_seconds
        return get_remaining_seconds() - min(refit_seconds, MAX_REFIT_FRACTION * self.budget)

    def get_trial_timeout(self) -> float:
        """Return the time that the fits of the next trial may take."""
        return self.get_spare_seconds() - self.validation_seconds - self.reserved_seconds

    def get_candidate_timeout(self) -> float:
        """Return the timeout that also leaves time for the final fit if the next trial wins."""
        available = get_remaining_seconds() - self.validation_seconds - self.reserved_seconds
        refittable = available / (1 + REFIT_SAFETY_FACTOR * self.refit_time_ratio)
        no_slower = REFIT_SAFETY_FACTOR * self.best.result.seconds if self.best else 0.0
        return min(self.get_trial_timeout(), max(refittable, no_slower))

    def run_trial(
        self, name: str, estimator: Recommender, timeout: float, can_lead: bool = True
    ) -> FittedTrial | None:
        """Validate `estimator` alone and with a blend. Returns the better, or None on failure.

        Without `can_lead`, the trial gets no blend and does not become `best`.
        """
        fits, seconds = [], 0.0
        try:
            with set_deadline(timeout):
                for index, fold in enumerate(self.folds):
                    fold_timeout = get_remaining_seconds() / (len(self.folds) - index)
                    fitted, duration = _fit_with_timeout(estimator, fold, fold_timeout)
                    fits.append(fitted)
                    seconds += duration
        except (DeadlineExceededError, InputError, MemoryError) as error:
            logger.debug("The trial of %s was abandoned: %r.", name, error)
            return None
        models = [fitted.model_ for fitted in fits]
        with Stopwatch() as stopwatch:
            if models[0].schema.implicit:
                requests = list_requests(models, self.folds)
                lists = compute_top_lists(requests)
                metrics = compute_ranking_metrics(requests, lists)
            else:
                metrics = compute_rating_metrics(models, self.folds)
            results = [TrialResult(name, estimator, None, metrics, seconds)]
        self.validation_seconds = max(stopwatch.seconds, 0.8 * self.validation_seconds)
        self.results += results
        trial = FittedTrial(select_best(results), fits)
        if can_lead and (self.best is None or trial.result.is_better_than(self.best.result)):
            self.best = trial
            self.progress_bar.set_postfix(
                best=f"{name} {abs(trial.result.score):.4f}", refresh=False
            )
        logger.debug("The trial of %r has the score %.4g.", estimator, trial.result.score)
        self.progress_bar.update(
            int(self.budget - max(get_remaining_seconds(), 0)) - self.progress_bar.n
        )
        return trial


def _fit_with_timeout(
    estimator: Recommender, fold: ValidationSplit, timeout: float
) -> tuple[Recommender, float]:
    """Return a fitted clone, and the estimated duration of its fit without a timeout."""
    with (
        run_in_client_if_small(fold.train) as train,
        set_deadline(timeout),
        Stopwatch() as stopwatch,
    ):
        fitted = clone(estimator).fit(train)
    seconds = stopwatch.seconds
    if isinstance(fitted, HOALS) and seconds > TRUNCATION_FRACTION * timeout:
        seconds *= max(fitted.n_iter / max(len(fitted.history_), 1), 1)
    return fitted, seconds


def select_best(results: list[TrialResult]) -> TrialResult:
    """Return the first of `results`, or a later one that is significantly better."""
    best, *others = [result for result in results if not np.isnan(result.score)] or results[:1]
    for result in others:
        if result.is_better_than(best):
            best = result
    return best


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
