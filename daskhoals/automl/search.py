"""The search for the best model of a tensor and a task within the time budget."""

import logging
import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from daskhoals.automl.baselines import (
    DEFAULT,
    FLATTENED,
    ITEM_KNN,
    FlattenedALS,
    create_simple_baselines,
    needs_history,
)
from daskhoals.automl.folds import (
    MIN_HOLDOUT_SIZE,
    ValidationTask,
    count_holdout_events,
    create_folds,
)
from daskhoals.automl.holdout import sample_users
from daskhoals.automl.refit import SearchOutcome, refit_winner
from daskhoals.automl.scoring import Metrics
from daskhoals.automl.trials import FittedTrial, TrialResult, TrialRunner, select_best
from daskhoals.automl.tuning import Tuner, TuningFamily, select_leading_families
from daskhoals.data import Tensor
from daskhoals.data.feature_removal import remove_features
from daskhoals.estimators.base import Recommender
from daskhoals.estimators.hoals import HOALS
from daskhoals.execution.deadline import get_remaining_seconds, set_deadline
from daskhoals.execution.scheduler import get_thread_count
from daskhoals.meta.candidates import candidates, resolve_task
from daskhoals.meta.selector import Selector
from daskhoals.model.feature_updates import attach_feature_tables
from daskhoals.ranking.attributes import learn_attributes
from daskhoals.ranking.exposure import limit_exposure

if TYPE_CHECKING:
    from tqdm import tqdm

logger = logging.getLogger(__name__)

# A search has time for this many cells for each second of the budget and each thread. A user costs
# a fit about as much as CELLS_PER_USER cells.
CELLS_PER_THREAD_SECOND, CELLS_PER_USER = 10_000, 5
# A sample of more than this fraction of the users saves too little time to justify its bias.
MAX_SAMPLE_FRACTION = 0.6
RETRY_SAMPLE_DIVISOR = 5  # Shrinks the sample after the first trial has timed out.
# Only compilation could delay the fit of a tensor with this few cells, so it has no timeout.
SMALL_TENSOR_NNZ = 20_000
# The number of validation queries is within this range. Each second of the budget allows
# QUERIES_PER_SECOND queries, and SCORES_PER_SECOND scores of a user and an item.
QUERY_COUNT_RANGE, QUERIES_PER_SECOND, SCORES_PER_SECOND = (300, 16_000), 500, 2e7
ATTRIBUTE_TIME_FRACTION = 0.3  # Learning the attributes takes about this fraction of a fit.
SCREENING_FRACTION = 0.2  # Of the budget, for the candidates beyond the default and the baselines.
# Upper estimates of the time for the networks per query, and for the next-item model per cell. The
# search reserves that time, up to these fractions of the budget without and with that model.
NETWORK_SECONDS_PER_QUERY, NEXT_ITEM_SECONDS_PER_CELL = 1.2e-3, 3e-4
MAX_NETWORK_FRACTION, MAX_NEXT_ITEM_FRACTION = 0.35, 0.85
# The networks are skipped with less than this fraction of their estimate, which is about the time
# of the steps that cannot be shortened.
MIN_NETWORK_TIME_FRACTION = 0.3


class SearchTask(NamedTuple):
    """The validated arguments of ``AutoRecommender``. `max_trials` may be infinite."""

    validation: ValidationTask
    max_trials: float
    keep_history: bool
    has_attributes: bool


def run_search(tensor: Tensor, task: SearchTask, progress_bar: tqdm) -> SearchOutcome:
    """Validate the candidates and refit the best one, under the caller's deadline."""
    attributed, tensor = tensor, remove_features(tensor)
    splits = [(remove_features(train), test) for train, test in task.validation.splits]
    task = task._replace(validation=task.validation._replace(splits=splits))
    pool = _create_candidates(tensor, task.validation)
    baselines = create_simple_baselines(tensor)
    trials, default = _run_default_trial(tensor, task, pool, progress_bar)
    if count_holdout_events(trials.folds):
        follows_trends = _follows_trends(tensor, task.validation)
        tried = {DEFAULT: default} | _run_baselines(
            trials, baselines, pool[FLATTENED], follows_trends, task.has_attributes
        )
        if default and count_holdout_events(trials.folds) < MIN_HOLDOUT_SIZE:
            chosen = trials.results[0]  # The validation is too small to choose by.
        else:
            del default
            chosen = _search_candidates(tensor, task, trials, pool, tried)
    else:
        chosen = _create_untried_result(tensor, DEFAULT, pool[DEFAULT])
        trials.results.append(chosen)
    # The leaderboard always has the default model and the baselines.
    for name, estimator in {
        DEFAULT: pool[DEFAULT],
        **baselines,
        FLATTENED: pool[FLATTENED],
    }.items():
        if all(result.name != name for result in trials.results):
            trials.results.append(_create_untried_result(tensor, name, estimator))
    timeout = _get_timeout(tensor, get_remaining_seconds())
    outcome = refit_winner(tensor, trials, chosen, timeout, task.validation.seed)
    if not task.has_attributes:
        return outcome
    with set_deadline(math.inf):
        model = learn_attributes(attach_feature_tables(outcome.model, attributed), attributed, 0)
        return outcome._replace(model=limit_exposure(model))


def _create_candidates(tensor: Tensor, task: ValidationTask) -> dict[str, Recommender]:
    pool = candidates(resolve_task(tensor)) | {FLATTENED: FlattenedALS()}
    overrides = {"seed": task.seed} | ({"use_time": False} if task.predicts_next_event else {})
    for estimator in pool.values():
        estimator.set_params(
            **{name: value for name, value in overrides.items() if name in estimator.get_params()}
        )
    return pool


def _run_default_trial(
    tensor: Tensor, task: SearchTask, pool: dict[str, Recommender], progress_bar: tqdm
) -> tuple[TrialRunner, FittedTrial | None]:
    """Create the folds, on a sample of the users if time is short, and validate the default."""
    affordable_cost = CELLS_PER_THREAD_SECOND * get_thread_count() * get_remaining_seconds()
    fraction = max(affordable_cost, SMALL_TENSOR_NNZ) / _estimate_cost(tensor)
    if fraction < MAX_SAMPLE_FRACTION:  # There will be little time to tune.
        # The selector's tensors are small, so their best fixed rank says nothing about this one.
        name = next(
            name
            for name in Selector().rank(tensor)
            if _has_default_method(pool[name]) and pool[name].get_params()["rank"] == "auto"
        )
        pool[DEFAULT], pool[name] = pool[name], pool[DEFAULT]
    while True:
        sample, validation = tensor, task.validation
        if fraction < MAX_SAMPLE_FRACTION:
            logger.info("The search uses %.3g%% of the users.", 100 * fraction)
            sample = sample_users(tensor, fraction, validation.seed)
            validation = validation._replace(
                splits=[
                    (sample_users(train, fraction, validation.seed), test)
                    for train, test in validation.splits
                ]
            )
        query_rate = min(QUERIES_PER_SECOND, SCORES_PER_SECOND / tensor.shape[1])
        query_count = int(np.clip(query_rate * get_remaining_seconds(), *QUERY_COUNT_RANGE))
        folds = create_folds(sample, validation, query_count)
        ratio = _estimate_cost(tensor) / sum(_estimate_cost(fold.train) for fold in folds)
        ratio *= 1 + ATTRIBUTE_TIME_FRACTION * task.has_attributes
        trials = TrialRunner(folds, ratio, task.keep_history, progress_bar)
        if not count_holdout_events(folds):
            return trials, None
        timeout = _get_timeout(sample, get_remaining_seconds() / (2 + ratio**0.5))
        default = trials.run_trial(DEFAULT, pool[DEFAULT], timeout)
        if default or sample.nnz <= SMALL_TENSOR_NNZ or get_remaining_seconds() < 0:
            return trials, default
        fraction = _estimate_cost(sample) / _estimate_cost(tensor) / RETRY_SAMPLE_DIVISOR


def _run_baselines(
    trials: TrialRunner,
    baselines: dict[str, Recommender],
    flattened: Recommender,
    follows_trends: bool,
    has_attributes: bool,
) -> dict[str, FittedTrial | None]:
    """Validate the baselines. Returns a trial by name only if it can be tuned."""
    train, default_results = trials.folds[-1].train, trials.results[:1]
    for name, estimator in baselines.items():
        # If trends matter, a blend over all-time popularity would serve unknown users badly.
        is_outdated = follows_trends and getattr(estimator, "half_life", None) is None
        can_blend = not (needs_history(estimator) or is_outdated)
        can_lead = can_blend and not (has_attributes and trials.best)  # They need factors.
        timeout = math.inf if name != ITEM_KNN else _get_timeout(train, trials.get_trial_timeout())
        if timeout > 0:
            trials.run_trial(name, estimator, timeout, can_lead)
    tried: dict[str, FittedTrial | None] = dict.fromkeys([*baselines, FLATTENED])
    if len(train.dims) == 2:  # The default model has no context to merge.
        trials.results += [
            result._replace(name=FLATTENED) for result in default_results if result.name == DEFAULT
        ]
    else:
        timeout = trials.get_trial_timeout() - MAX_NETWORK_FRACTION * trials.budget * train.implicit
        tried[FLATTENED] = trials.run_trial(FLATTENED, flattened, _get_timeout(train, timeout))
    return tried


def _search_candidates(
    tensor: Tensor,
    task: SearchTask,
    trials: TrialRunner,
    pool: dict[str, Recommender],
    tried: dict[str, FittedTrial | None],
) -> TrialResult:
    """Screen and tune the candidates, add networks to the best, and return the winner."""
    seed = task.validation.seed

    default_seconds = trials.results[0].seconds if tried[DEFAULT] else 0.0
    if task.max_trials and trials.get_candidate_timeout() > default_seconds / 3:
        families = [TuningFamily.from_trial(trial) for trial in tried.values() if trial]
        names = [name for name in Selector().rank(tensor) if name not in tried]
        tried.clear()  # Releases the fitted models.
        if _follows_trends(tensor, task.validation):  # The other algorithms cannot follow trends.
            names = [name for name in names if _has_default_method(pool[name])]
        names = names[: math.ceil(min(task.max_trials / 2, len(names)))]
        end = get_remaining_seconds() - SCREENING_FRACTION * trials.budget
        for name in names:
            timeout = min(trials.get_candidate_timeout(), get_remaining_seconds() - end)
            if timeout > default_seconds:
                trial = trials.run_trial(name, pool[name], timeout)
                if trial and isinstance(pool[name], HOALS):
                    families.append(TuningFamily.from_trial(trial))
        if families:
            leading = select_leading_families(families)
            Tuner(trials, leading, task.max_trials - len(names), seed).run_study()

    winners = [trials.best.result] if trials.best else []
    if winners and task.has_attributes:  # Only a model with factors can serve new items.
        return winners[0]
    unblended = [
        result
        for result in trials.results
        if result.reranker is None and (task.keep_history or not needs_history(result.estimator))
    ]
    return select_best(winners + unblended)


def _follows_trends(tensor: Tensor, task: ValidationTask) -> bool:
    """Whether the default model is time-aware.

    For the next event it is not: each user's last event has its own date, so the trends at the end
    of the log do not apply.
    """
    return tensor.implicit and bool(tensor.time_range) and not task.predicts_next_event


def _has_default_method(estimator: Recommender) -> bool:
    return isinstance(estimator, HOALS) and estimator.method == "auto"


def _estimate_cost(tensor: Tensor) -> float:
    return tensor.nnz + CELLS_PER_USER * tensor.shape[0]


def _get_timeout(tensor: Tensor, seconds: float) -> float:
    return math.inf if tensor.nnz <= SMALL_TENSOR_NNZ else seconds


def _create_untried_result(tensor: Tensor, name: str, estimator: Recommender) -> TrialResult:
    names = ("score", "hit_rate", "ndcg") if tensor.implicit else ("score", "rmse", "mae")
    metrics = Metrics(dict.fromkeys(names, math.nan), np.zeros(0))
    return TrialResult(name, estimator, None, metrics, math.nan)
