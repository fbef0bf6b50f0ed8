"""The candidates that the search tries after the default model and the baselines."""

from collections.abc import Callable

from sklearn.base import clone

from daskhoals.automl.baselines import DEFAULT
from daskhoals.data import Tensor
from daskhoals.estimators.hoals import HOALS
from daskhoals.meta.candidates import candidates, resolve_task
from daskhoals.meta.selector import Selector
from daskhoals.model.fitted_model import FittedModel

MAX_RANK = 512  # Twice the highest automatic rank. The cost of a fit grows faster than the rank.
# The factor by which a step multiplies each parameter, in the order in which steps are tried.
STEPS = (
    ("regularization", 2.0),
    ("regularization", 0.5),
    ("rank", 2.0),
    ("rank", 0.5),
    ("alpha", 3.0),
    ("alpha", 1 / 3),
)
SELECTED_COUNT = 2  # Of the selector's other algorithms.


def select_algorithms(tensor: Tensor) -> dict[str, HOALS]:
    """Return the variants of ``HOALS`` that the selector ranks first for `tensor`."""
    pool = candidates(resolve_task(tensor))
    ranked = ((name, pool[name]) for name in Selector().rank(tensor) if name != DEFAULT)
    variants = [(name, estimator) for name, estimator in ranked if isinstance(estimator, HOALS)]
    return dict(variants[:SELECTED_COUNT])


def apply_step(estimator: HOALS, model: FittedModel, name: str, factor: float) -> HOALS | None:
    """Multiply a parameter of `estimator`, as resolved in its `model`. None if it has no effect."""
    objective = model.objective
    parameters: dict[str, object] = {name: None}
    if name == "rank":
        rank = round(model.items.rank * factor)
        if not 1 <= rank <= min(MAX_RANK, model.n_users, model.n_items):
            return None
        parameters[name] = rank
    elif name == "regularization":
        parameters[name] = float(f"{objective.regularization * factor:.3g}")
    elif objective.has_preferences:  # The best penalty is proportional to the confidence.
        values = {"alpha": objective.alpha, "regularization": objective.regularization}
        parameters = {key: float(f"{value * factor:.3g}") for key, value in values.items()}
        parameters["amounts"] = "log"
    else:
        return None
    return clone(estimator).set_params(**parameters)


def run_steps(try_step: Callable[[str, float], bool], max_failure_count: int) -> None:
    """Repeat each of `STEPS` while it gains, until `max_failure_count` in a row have not."""
    failure_count, tuned = 0, set()
    for name, factor in STEPS:
        if name not in tuned and failure_count < max_failure_count:
            while try_step(name, factor):
                failure_count = 0
                tuned.add(name)
            failure_count += 1
