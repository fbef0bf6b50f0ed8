"""The three collections of metadata on which the selection methods are compared."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import daskhoals as dh
from benchmarks.meta.shipped_results import LANDMARKERS_PATH
from daskhoals.meta.__main__ import COLUMNS
from daskhoals.meta.features import NAMES
from daskhoals.meta.metadataset import SCORE_PREFIX
from daskhoals.meta.report import TENSOR_KEY
from daskhoals.meta.result_cache import ResultCache
from daskhoals.meta.study import RatingFile, StudySettings, measure_sources


class Metadata(NamedTuple):
    """Arrays with a row per tensor. `regrets` and the landmarkers have a column per algorithm."""

    families: np.ndarray
    features: np.ndarray
    regrets: np.ndarray
    landmarkers: np.ndarray
    full_size_landmarkers: np.ndarray | None = None


def compute_regrets(scores: pd.DataFrame, is_error: bool = False) -> np.ndarray:
    """Return the fraction of its row's best score that each score loses, or 1 if it is missing.

    The score of an error is its reciprocal. If all scores of a row are 0, none has any regret.
    """
    scores = (1 / scores if is_error else scores).fillna(0)
    return (1 - scores.div(scores.max(axis=1), axis=0)).fillna(0).to_numpy()


def load_shipped_metadata(task: str) -> Metadata:
    rows = dh.meta.shipped_results().query("task == @task")
    scores = rows.filter(like=SCORE_PREFIX).dropna(axis=1)
    landmarkers = {
        step: compute_regrets(
            table.set_index("name").loc[rows["name"], scores.columns], task == "rating"
        )
        for step, table in pd.read_csv(LANDMARKERS_PATH).query("task == @task").groupby("user_step")
    }
    return Metadata(
        rows["family"].to_numpy(str),
        np.arcsinh(rows[list(NAMES)].to_numpy()),
        compute_regrets(scores, task == "rating"),
        landmarkers[4],
        landmarkers.get(1),
    )


def load_published_metadata(directory: Path, metric: str) -> Metadata:
    """Read the files of github.com/tiagodscunha/lr_alg_sel, for ``"ndcg"`` or ``"rmse"``."""

    def read_table(name):
        return pd.read_csv(directory / f"{name}.csv", sep=";", index_col="dataset")

    names, values = (
        read_table(f"performance_{metric}{suffix}")["ranking"].str.split(",")
        for suffix in ("", "_values")
    )
    scores = pd.DataFrame({key: dict(zip(names[key], values[key])) for key in names.index})
    scores, is_error = scores.T.astype(float), metric == "rmse"
    landmarkers = read_table("landmarkers_RP" if is_error else "landmarkers_IR")
    return Metadata(
        scores.index.str.extract("^([a-z]+)", expand=False).to_numpy(str),
        read_table("metafeatures_statistical").loc[scores.index].to_numpy(),
        compute_regrets(scores, is_error),
        compute_regrets(
            landmarkers.loc[scores.index, scores.columns + f"-{metric.upper()}"], is_error
        ),
    )


def load_study_metadata(study_directory: Path, ratings_directory: Path) -> Metadata:
    """Read a study's NDCG, and measure its landmarkers on one fold of every fourth user."""
    features = pd.read_csv(study_directory / "metafeatures.csv", index_col=TENSOR_KEY)
    sample_directory, samples = study_directory / "samples", []
    sample_directory.mkdir(exist_ok=True)
    for name, family in features.index.droplevel("bins").unique():
        ratings = pd.read_parquet(ratings_directory / f"{name}.parquet")
        path = sample_directory / f"{name}.parquet"
        ratings[ratings["user"].isin(np.unique(ratings["user"])[::4])].to_parquet(path)
        samples.append(RatingFile(name, family, path, COLUMNS))
    cache = ResultCache(sample_directory / "journal.sqlite")
    _, sample_fits = measure_sources(samples, StudySettings(folds=1), cache)
    regrets, landmarkers = (
        compute_regrets(fits.pivot_table("ndcg", TENSOR_KEY, "algorithm").loc[features.index])
        for fits in (pd.read_csv(study_directory / "fits.csv"), sample_fits)
    )
    families = features.index.get_level_values("family").to_numpy(str)
    return Metadata(families, np.arcsinh(features.to_numpy()), regrets, landmarkers)
