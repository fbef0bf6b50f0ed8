"""A fitted model as the starting point for a fit on another tensor."""

import numpy as np

from daskhoals.als.planning import HoalsConfig
from daskhoals.data import Tensor, Vocabulary
from daskhoals.errors import InputError
from daskhoals.kernels.decomposition import Decomposition
from daskhoals.model.fitted_model import FittedModel


def build_warm_start(model: FittedModel, tensor: Tensor, config: HoalsConfig) -> Decomposition:
    """Reindex the model's factors by the labels of `tensor`.

    New users and items are initialized to zero, and new context levels to the mean row.
    """
    previous = model.decomposition
    factors = previous.users, previous.items, *previous.contexts
    ranks = tuple(factor.shape[1] for factor in factors)
    # Parallel CP reuses only the user and item factors, so its context ranks may differ.
    compared_mode_count = 2 if config.method == "parallel" and not config.tucker else None
    has_same_form = len(ranks) == 2 or (previous.core is not None) == config.tucker
    if (
        model.dims != tensor.dims
        or ranks[:compared_mode_count] != config.ranks[:compared_mode_count]
        or not has_same_form
    ):
        raise InputError(
            f"warm_start needs the last fit's modes {model.dims}, ranks {ranks} and decomposition, "
            f"but this fit has modes {tensor.dims} and ranks {config.ranks}. Pass the same ones, "
            "or warm_start=False."
        )
    initial_factors = []
    for mode, (dim, factor) in enumerate(zip(tensor.dims, factors)):
        codes = Vocabulary(model.labels[dim]).get_codes(tensor.labels[dim])
        rows = factor[codes]
        rows[codes < 0] = factor.mean(axis=0) if mode > 1 else 0
        initial_factors.append(rows)
    if not np.any(initial_factors[1]):
        raise InputError("warm_start found none of the last fit's items. Pass warm_start=False.")
    return Decomposition(
        initial_factors[0], initial_factors[1], tuple(initial_factors[2:]), previous.core
    )
