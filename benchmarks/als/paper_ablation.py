"""Table 1's best model with one change at a time, to explain its difference from the paper.

The core and the rank measure are computed here on dense arrays, independently of the library.
"""

from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import pandas as pd

from benchmarks.als.paper_protocol import create_estimator, make_folds, read_shop

MODEL = "imp Tucker-HOALS 10/200"
# The array that is projected onto the factors, as a function of the training values.
CORE_TARGETS = {
    "values": lambda values: values,
    "cells": lambda values: 1.0 * (values > 0),
    "pairs": lambda values: np.ones_like(values) * values.any(axis=2, keepdims=True),
}
# The arguments of `measure_variant`.
VARIANTS = {
    "none": {},
    "core: ones in the observed cells": {"core_target": "cells"},
    "core: ones in all actions of an observed pair": {"core_target": "pairs"},
    "initialization: random": {"is_spectral": False},
    "regularization: not scaled by the cell count": {"reg_exponent": 0},
    "regularization: 0.001": {"regularization": 0.001},
    "regularization: 1": {"regularization": 1},
    "alpha: 10": {"alpha": 10},
    "folds: seed 1": {"fold_seed": 1},
    "folds: seed 2": {"fold_seed": 2},
    "caps: none": {"is_capped": False},
    "caps: none in the measure's weights only": {"is_test_capped": False},
}


def measure_variant(
    directory,
    core_target="values",
    is_spectral=True,
    fold_seed=0,
    is_capped=True,
    is_test_capped=True,
    **parameters,
):
    """Return each action's rank measure, pooled over the folds and in the best single fold."""
    tensor = read_shop(directory, is_capped)
    test_folds = make_folds(read_shop(directory, is_capped and is_test_capped), fold_seed)
    random_start = patch("daskhoals.als.matrix.supports_spectral_initialization", lambda _: False)
    fold_sums = []
    for (train, _), (_, test) in zip(make_folds(tensor, fold_seed), test_folds):
        with nullcontext() if is_spectral else random_start:
            model = create_estimator(MODEL).set_params(**parameters).fit(train)
        factors = [model.factors_[mode].values.astype(float) for mode in tensor.dims]
        projectors = [factor @ np.linalg.pinv(factor) for factor in factors]
        target = CORE_TARGETS[core_target](convert_to_dense(train))
        scores = np.einsum("ua,ib,kc,abc->uik", *projectors, target, optimize=True)
        fold_sums.append(sum_percentiles(scores, convert_to_dense(test)))
    percentiles, weights = np.stack(fold_sums, axis=1)
    columns = {
        "pooled": percentiles.sum(axis=0) / weights.sum(axis=0),
        "best fold": (percentiles / weights).min(axis=0),
    }
    return pd.DataFrame(columns, tensor.labels["action"])


def convert_to_dense(tensor):
    cells, array = tensor.to_pandas(), np.zeros(tensor.shape)
    codes = tuple(tensor.labels[mode].get_indexer(cells[mode]) for mode in tensor.dims)
    array[codes] = cells["value"]
    return array


def sum_percentiles(scores, test_values):
    """Return the numerator and the denominator of each action's rank measure."""
    users, items = np.nonzero(test_values.any(axis=2))
    ranks = pd.DataFrame(scores[users, items]).groupby(users).rank(method="min", ascending=False)
    percentiles = 100 * (ranks.to_numpy() - 1) / np.bincount(users)[users, None]
    weights = test_values[users, items]
    return (percentiles * weights).sum(axis=0), weights.sum(axis=0)
