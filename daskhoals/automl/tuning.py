"""Tuning the leading HOALS candidates with Optuna.

A point counts steps from the values that ``"auto"`` chose for the tensor, so one search space suits
logs of any size. A budget rarely allows the dozens of trials that a sampler needs before it beats
random search, so the study begins with a coordinate search.
"""

import math
import warnings
from typing import Any, NamedTuple

from sklearn.base import clone

from daskhoals.als.auto_parameters import rescale_regularization
from daskhoals.automl.folds import count_holdout_events
from daskhoals.automl.trials import FittedTrial, TrialResult, TrialRunner
from daskhoals.data import Tensor
from daskhoals.estimators.hoals import HOALS
from daskhoals.kernels.cells import Cells

MAX_RANK = 512  # Twice the highest automatic rank. The cost of a fit grows faster than the rank.
MAX_FAMILY_COUNT = 3
# Another family leads the tuning only if it beats the default by this fraction of the score, for
# ranking and for ratings, whose errors differ far less than hit rates.
RANKING_MARGIN, RATING_MARGIN = 0.02, 0.002
STRIDE = (
    2  # The steps that the coordinate search takes at once. The sampler also tries single steps.
)
# The sampler stops after one trial without improvement for each HOLDOUT_EVENTS_PER_TRIAL held-out
# events, up to the maximum, because a smaller validation can distinguish fewer trials.
HOLDOUT_EVENTS_PER_TRIAL, MAX_TRIALS_WITHOUT_IMPROVEMENT = 100, 40
# The duration of a fit is estimated to follow these powers of a rise and of a fall in the rank.
RISING_COST_EXPONENT, FALLING_COST_EXPONENT = 1.4, 0.5

type Point = dict[str, int]


class TuningFamily(NamedTuple):
    """A candidate's result, and the resolved values of its ``"auto"`` parameters."""

    result: TrialResult
    rank: int
    alpha: float
    regularization: float

    @classmethod
    def from_trial(cls, trial: FittedTrial) -> TuningFamily:
        """Read the values from the fit on the latest fold."""
        fitted = trial.fits[-1]
        assert isinstance(fitted, HOALS)
        return cls(trial.result, fitted.rank_[0], fitted.alpha_, fitted.regularization_)


def select_leading_families(families: list[TuningFamily]) -> list[TuningFamily]:
    """Return the best family of each method and decomposition, the leading one first."""
    kinds: dict[tuple, TuningFamily] = {}
    for family in sorted(families, key=_get_selection_score, reverse=True):
        base: Any = family.result.estimator
        kinds.setdefault((type(base), base.method, base.decomposition), family)
    return list(kinds.values())[:MAX_FAMILY_COUNT]


def _get_selection_score(family: TuningFamily) -> float:
    base, score = family.result.estimator.get_params(), family.result.score
    default = (base["method"], base["decomposition"]) == ("auto", "tucker")
    # The default's search space includes the flattened model, as the limit of its shrinkage.
    is_default = default and type(family.result.estimator) is HOALS
    return score + is_default * abs(score) * (RANKING_MARGIN if score > 0 else RATING_MARGIN)


def build_search_space(tensor: Tensor, families: list[TuningFamily]) -> dict[str, tuple[int, int]]:
    """Return the lowest and highest step of each parameter, in the order of the search."""
    rank, contexts = families[0].rank, len(tensor.combinations) > 1
    highest = min(MAX_RANK, *tensor.shape[:2])
    first, last = tensor.time_range or (0, 0)
    follows_trends = tensor.implicit and families[0].result.estimator.get_params()["use_time"]
    steps = {
        "balance": (-2, 2) if contexts and tensor.implicit else (0, 0),
        "regularization": (-8, 8),
        "alpha": (-5, 5) if tensor.implicit else (0, 0),
        "rank": (
            min(round(2 * math.log2(2 / rank)), 0),
            max(int(2 * math.log2(highest / rank)), 0),
        ),
        "reg_exponent": (-4, 4),
        "shrinkage": (-6, 6) if contexts else (0, 0),
        "amounts": (0, 1)
        if tensor.implicit and any(tensor.map_blocks(_has_varying_amounts))
        else (0, 0),
        "half_life": (0, 8) if first < last and not follows_trends else (0, 0),
        "family": (0, len(families) - 1),
    }
    return {name: (low, high) for name, (low, high) in steps.items() if low < high}


def _has_varying_amounts(cells: Cells) -> bool:
    return bool((cells.values != cells.values[:1]).any())


def build_estimator(
    tensor: Tensor, families: list[TuningFamily], point: Point
) -> tuple[str, HOALS]:
    """Return the name of the family at `point`, and its estimator with the parameters there."""
    family = families[point.get("family", 0)]
    base: Any = family.result.estimator
    step = {name: point.get(name, 0) for name in base.get_params()}
    settings: dict[str, Any] = {}
    if step["rank"]:
        settings["rank"] = min(max(round(family.rank * 2 ** (step["rank"] / 2)), 1), MAX_RANK)
    if step["alpha"] or step["regularization"] or step["reg_exponent"]:
        alpha = family.alpha * 3 ** (step["alpha"] / 2)
        exponent = min(max(base.reg_exponent + step["reg_exponent"] / 8, 0), 2)
        # The best penalty follows the confidence, and the exponent keeps an average row's.
        penalty = family.regularization * 1.6 ** (step["regularization"] / 2)
        penalty *= max(alpha, 1) / max(family.alpha, 1)
        penalty *= rescale_regularization(1, tensor, exponent) / rescale_regularization(
            1, tensor, base.reg_exponent
        )
        settings |= {"regularization": _round_parameter(penalty), "reg_exponent": exponent}
        if step["alpha"]:
            settings |= {"alpha": _round_parameter(alpha), "amounts": "log"}
    if step["amounts"]:
        settings["amounts"] = "raw"
    if base.method == "auto" and type(base) is HOALS:
        if step["balance"]:
            settings["balance"] = min(max(0.5 + step["balance"] / 4, 0), 1)
        settings["shrinkage"] = _round_parameter(base.shrinkage * 2.0 ** step["shrinkage"])
    if step["half_life"] and tensor.time_range:
        first, last = tensor.time_range
        settings["half_life"] = _round_parameter((last - first) * 2 ** (1 - step["half_life"]))
    return family.result.name, clone(base).set_params(**settings)


def _round_parameter(value: float) -> float:
    return float(f"{value:.3g}")


class Tuner:
    """Tunes the leading candidates with at most ``max_trials`` fits."""

    def __init__(
        self, trials: TrialRunner, families: list[TuningFamily], max_trials: float, seed: int
    ) -> None:
        import optuna

        self.trials, self.families, self.max_trials = trials, families, max_trials
        self.tensor = trials.folds[-1].train
        self.space = build_search_space(self.tensor, families)
        self.ranges = {n: optuna.distributions.IntDistribution(*s) for n, s in self.space.items()}
        self.results = {
            _make_trial_key(family.result.name, family.result.estimator): family.result
            for family in families
        }
        self.point, self.best, self.trials_without_improvement = (
            dict.fromkeys(self.space, 0),
            families[0].result,
            0,
        )

        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            with warnings.catch_warnings(action="ignore"):
                sampler = optuna.samplers.TPESampler(seed=seed % 2**32, multivariate=True)
            self.study = optuna.create_study(direction="maximize", sampler=sampler)
        finally:
            optuna.logging.set_verbosity(verbosity)

    def run_study(self) -> None:
        """Run trials until the time is used, or consecutive trials give no improvement."""
        self._try_point(self.point)  # The result is cached. This adds it to the study.
        start = None
        while start != self.point:
            start = self.point
            for name in self.space:
                stride = 1 if name == "family" else STRIDE
                self._search_parameter(name, stride) or self._search_parameter(name, -stride)
        self.trials_without_improvement = 0
        max_trials_without_improvement = min(
            count_holdout_events(self.trials.folds) // HOLDOUT_EVENTS_PER_TRIAL,
            MAX_TRIALS_WITHOUT_IMPROVEMENT,
        )
        while (
            self.trials_without_improvement < max_trials_without_improvement
            and self.max_trials > 0
            and self.trials.get_candidate_timeout() > self.best.seconds / 2
        ):
            self._try_point(None)

    def _search_parameter(self, name: str, stride: int) -> bool:
        (low, high), start = self.space[name], self.point
        while self._try_point(self.point | {name: min(max(self.point[name] + stride, low), high)}):
            pass
        return self.point != start

    def _try_point(self, point: Point | None) -> bool:
        """Validate `point`, or the sampler's next one. Returns whether it is the new best."""
        from optuna.trial import TrialState

        if point is not None:
            self.study.enqueue_trial(point)
        trial = self.study.ask(dict(self.ranges))
        result = self._measure_estimator(*build_estimator(self.tensor, self.families, trial.params))
        if result is None:
            self.study.tell(trial, state=TrialState.PRUNED)
        else:
            self.study.tell(trial, result.score)
        self.trials_without_improvement += 1
        if result is None or not result.is_better_than(self.best):
            return False
        self.point, self.best, self.trials_without_improvement = trial.params, result, 0
        return True

    def _measure_estimator(self, name: str, estimator: HOALS) -> TrialResult | None:
        key = _make_trial_key(name, estimator)
        ratio = self._resolve_rank(name, estimator) / self._resolve_rank(
            self.best.name, self.best.estimator
        )
        estimated_seconds = self.best.seconds * ratio ** (
            RISING_COST_EXPONENT if ratio > 1 else FALLING_COST_EXPONENT
        )
        if (
            key not in self.results
            and self.max_trials > 0
            and estimated_seconds < self.trials.get_candidate_timeout()
        ):
            self.max_trials -= 1
            if trial := self.trials.run_trial(name, estimator, self.trials.get_candidate_timeout()):
                self.results[key] = trial.result
        return self.results.get(key)

    def _resolve_rank(self, name: str, estimator: Any) -> int:
        resolved_rank = next(family.rank for family in self.families if family.result.name == name)
        return resolved_rank if estimator.rank == "auto" else estimator.rank


def _make_trial_key(name: str, estimator: Any) -> str:
    return f"{name} {estimator.get_params()}"
