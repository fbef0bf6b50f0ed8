"""The data, folds and models of Warlop, Lazaric and Mary (2017)."""

import numpy as np
import pandas as pd

import daskhoals as dh

# Spark's ALS as the authors' code calls it.
AUTHORS = {"alpha": 0.01, "regularization": 0.01, "reg_exponent": 1, "n_iter": 20, "tol": 0}
PARALLEL = {"method": "parallel", "core": "projection", **AUTHORS}
MODELS = {
    "imp Tucker-HOALS": lambda *ranks: dh.HOALS((*ranks, 2), implicit=True, **PARALLEL),
    "Tucker-HOALS": lambda *ranks: dh.HOALS((*ranks, 2), implicit=False, **PARALLEL),
    "imp CP-HOALS": lambda rank: dh.HOALS(rank, "cp", implicit=True, **PARALLEL),
    "CP-HOALS": lambda rank: dh.HOALS(rank, "cp", implicit=False, **PARALLEL),
    "CP-ALS-R": lambda rank: dh.CPD(rank, absent="zero", regularization=0.01, n_iter=20),
    "imp MI-ALS": lambda rank: dh.SliceALS(rank, implicit=True, **AUTHORS),
    "MI-ALS": lambda rank: dh.SliceALS(rank, implicit=False, **AUTHORS),
    "HOSVD v0": lambda *ranks: dh.HOSVD((*ranks, 2), absent="zero"),
    "HOSVD vMean": lambda *ranks: dh.HOSVD((*ranks, 2), absent="mean"),
    "MI-SVD": dh.SliceSVD,
}
BASELINES = {"popularity": dh.MostPopular, "HOALS()": dh.HOALS}
CAPS = {"action": {"click": 50, "cart": 20, "buy": 10}}
MIN_ITEM_USERS = 5
PERIODS = np.array(["morning", "afternoon", "night"])  # Eight hours each, from 06:00 UTC.


def create_estimator(name):
    """Return the estimator for a baseline's name, or a name such as ``"HOSVD v0 10/200"``."""
    if name in BASELINES:
        return BASELINES[name]()
    model, _, ranks = name.rpartition(" ")
    return MODELS[model](*map(int, ranks.split("/")))


def make_folds(tensor, seed=0):
    return list(dh.data.user_folds(tensor, n_folds=5, test_size=0.3, seed=seed))


def read_shop(directory, is_capped):
    tensor = dh.read_parquet(directory / "hoals_ecommerce.parquet", context="action", value="value")
    tensor = dh.data.drop_rare_items(tensor, MIN_ITEM_USERS)
    return dh.data.scale_values(dh.data.cap_values(tensor, CAPS) if is_capped else tensor)


def read_listens(directory, name):
    """Return the scaled play count of each (user, item, period), without times as in the paper."""
    events = pd.read_parquet(directory / "shops" / f"{name}.parquet")
    events["period"] = PERIODS[(events.pop("time").dt.hour - 6) % 24 // 8]
    tensor = dh.from_dataframe(events, context="period", value="value")
    return dh.data.scale_values(dh.data.drop_rare_items(tensor, MIN_ITEM_USERS))
