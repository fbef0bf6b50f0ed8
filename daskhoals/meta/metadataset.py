"""The metadataset from which the selector learns, with one row per tensor and task."""

import warnings
from collections.abc import Mapping
from importlib.resources import files

import numpy as np
import pandas as pd
from sklearn.base import clone

from daskhoals.data import Tensor, split_by_time, split_pairs
from daskhoals.data.sampling import select_users
from daskhoals.errors import InputError
from daskhoals.estimators.base import Recommender
from daskhoals.evaluation import evaluate
from daskhoals.meta.candidates import METRICS, candidates, resolve_task
from daskhoals.meta.features import metafeatures

SCORE_PREFIX = "score."
WORST_SCORES = {"ranking": 0.0, "rating": np.inf}
# These sample sizes bound the time that scores and metafeatures take on a large tensor.
MAX_TEST_USERS = 5000
MAX_METAFEATURE_CELLS = 1_000_000


def shipped_results() -> pd.DataFrame:
    """Load the results on public data sets that are distributed with the package.

    The guide to metalearning credits the data sets.

    Returns
    -------
    pandas.DataFrame
        One row per tensor and task, in the format of :func:`measure`.

    Examples
    --------
    >>> sorted(set(dh.meta.shipped_results()["task"]))
    ['ranking', 'rating']
    """
    with files("daskhoals.meta").joinpath("results.csv").open() as file:
        return pd.read_csv(file)


def measure(
    tensor: Tensor,
    name: str,
    family: str | None = None,
    task: str | None = None,
    estimators: Mapping[str, Recommender] | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Fit and score every candidate on a tensor, to extend a selector's results.

    The scores are NDCG@10 or RMSE on a held-out fifth of the (user, item) pairs. If the task is
    ranking and `tensor` has times, they are on the latest fifth of the events instead.

    Parameters
    ----------
    tensor : Tensor
        The data to fit and evaluate on.
    name : str
        The name of the row.
    family : str, optional
        A label shared by tensors that are not independent. Defaults to `name`.
    task : {"ranking", "rating"}, optional
        Defaults to ``"rating"`` for a tensor of ratings, and to ``"ranking"`` otherwise.
    estimators : mapping of str to Recommender, optional
        The estimators to score. Defaults to ``candidates(task)``.
    seed : int, default 0
        The random seed of the split and of the sample of test users.

    Returns
    -------
    pandas.DataFrame
        One row, with ``name``, ``family``, ``task``, a ``score.<name>`` column for each estimator,
        and the metafeatures.

    Raises
    ------
    InputError
        If `task` does not apply to `tensor`, or the tensor is too small to split.

    Warns
    -----
    UserWarning
        If an estimator's ``fit`` raises ``InputError``. That estimator gets the worst score.

    Examples
    --------
    >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10), context="action")
    >>> row = dh.meta.measure(tensor, "shop", estimators={"popular": dh.MostPopular()})
    >>> row.columns[:4].tolist()
    ['name', 'family', 'task', 'score.popular']
    """
    task = resolve_task(tensor, task)
    first, last = tensor.time_range or (0, 0)
    is_by_time = task == "ranking" and first < last
    train, test = split_by_time(tensor) if is_by_time else split_pairs(tensor, seed=seed)
    if not (train.nnz and test.nnz):
        raise InputError(f"{tensor.nnz} cells are too few to split. Pass a larger tensor.")
    row: dict[str, object] = {"name": name, "family": family or name, "task": task}
    for estimator_name, estimator in (estimators or candidates(task)).items():
        try:
            model = clone(estimator).fit(train)
        except InputError as error:
            warnings.warn(f"{estimator_name} gets the worst score on {name}: {error}", stacklevel=2)
            row[SCORE_PREFIX + estimator_name] = WORST_SCORES[task]
            continue
        result = evaluate(
            model,
            test,
            metrics=[METRICS[task]],
            sample=MAX_TEST_USERS,
            seed=seed,
            allow_overlap=True,
        )
        row[SCORE_PREFIX + estimator_name] = result[METRICS[task]]
    return pd.DataFrame([row | compute_sampled_metafeatures(tensor).to_dict()])


def compute_sampled_metafeatures(tensor: Tensor) -> pd.Series:
    """Compute the metafeatures of `tensor` or, if it is large, of evenly spaced users."""
    step = tensor.nnz // MAX_METAFEATURE_CELLS + 1
    if step == 1:
        return metafeatures(tensor)
    first = int(np.flatnonzero(tensor.user_counts)[0]) % step  # The sample must not be empty.
    return metafeatures(select_users(tensor, np.arange(first, tensor.shape[0], step)))
