"""The log records of a fit. They hold sizes, parameters, losses and times, but never an ID."""

import logging
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from daskhoals.data import Tensor
from daskhoals.model.fitted_model import FittedModel

logger = logging.getLogger(__name__)


def log_fit_start(estimator_name: str, tensor: Tensor) -> None:
    logger.info(
        "Fitting %s on a tensor of shape %s with %d cells in %d partitions.",
        estimator_name,
        dict(zip(tensor.dims, tensor.shape)),
        tensor.nnz,
        tensor.npartitions,
    )


def log_fit_result(
    estimator_name: str, model: FittedModel, sweeps: Sequence[Mapping[str, Any]], seconds: float
) -> None:
    """Log the loss of each sweep, the time of each stage, and the resolved parameters."""
    if not logger.isEnabledFor(logging.INFO):
        return
    for stage, stage_sweeps in groupby(sweeps, lambda sweep: sweep.get("stage", "fit")):
        rows = list(stage_sweeps)
        logger.info(
            "Stage %r ran %d sweeps in %.3f s, with the losses %s.",
            stage,
            len(rows),
            sum(row.get("seconds", 0) for row in rows),
            ", ".join(f"{row['loss']:.6g}" for row in rows if "loss" in row),
        )
    decomposition, objective = model.shared, model.objective
    factors = decomposition.users, decomposition.items, *decomposition.contexts
    logger.info(
        "Fitted %s in %.3f s with rank=%s, alpha=%.4g and regularization=%.4g.",
        estimator_name,
        seconds,
        tuple(factor.shape[1] for factor in factors),
        objective.alpha,
        objective.regularization,
    )
