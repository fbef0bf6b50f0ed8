"""The base level of Cunha, Soares and de Carvalho (2017): measurements on rating files."""

import hashlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatch
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import dask
import pandas as pd
from sklearn.base import clone
from tqdm.auto import tqdm

from daskhoals.cp.fitting import DEFAULT_ITERATIONS
from daskhoals.data import Tensor, k_folds, read_csv, read_parquet
from daskhoals.errors import InputError
from daskhoals.estimators.base import Recommender
from daskhoals.estimators.cpd import CPD
from daskhoals.estimators.most_popular import MostPopular
from daskhoals.evaluation import evaluate
from daskhoals.execution.scheduler import get_thread_count, ignore_client
from daskhoals.meta.features import metafeatures
from daskhoals.meta.result_cache import ResultCache

BINS = (2, 3, 4, 5, 10, 20, 30, 50, 100)  # The default numbers of time bins.
METRICS = ("ndcg", "map", "mrr", "auc")
# Maps the paper's algorithm names, which are Tensorlab's, to the solvers of CPD.
SOLVERS = {
    "cpd": "compressed",
    "cpd_als": "als",
    "cpd_minf": "minf",
    "cpd_nls": "nls",
    "cpd_rbs": "rbs",
}
ALGORITHMS = (*SOLVERS, "most_popular")
N_FOLDS = 10  # The paper uses tenfold cross-validation.
# Results are cached after each batch, which has this many tasks per thread. Larger batches leave
# threads idle less often, and lose more work in an interruption.
BATCH_TASKS_PER_THREAD = 16
READERS: dict[str, Callable[..., Tensor]] = {
    ".parquet": read_parquet,
    ".csv": read_csv,
    ".tsv": read_csv,
}

type Row = dict[str, Any]  # A table row, by column name.


class RatingFile(NamedTuple):
    """A file of ratings, and the reader's options that name its columns."""

    name: str
    family: str
    path: Path
    columns: Mapping[str, str]

    def read_tensor(self, n_bins: int) -> Tensor:
        """Read the file as a tensor whose context is the time, divided into `n_bins` bins."""
        read = READERS[_get_suffix(self.path)]
        # The study runs whole fits in parallel, so each has one partition.
        return read(self.path, context=[f"time.bins({n_bins})"], npartitions=1, **self.columns)


class StudySettings(NamedTuple):
    """The options of a study.

    It runs `folds` of the ten folds, or more if those have fewer than `test_cells` cells. A solver
    stops when it converges to `tol`, or after `effort` times its default iteration limit.
    """

    bins: Sequence[int] = BINS
    algorithms: Sequence[str] = ALGORITHMS
    rank: int = 10
    folds: int = N_FOLDS
    test_cells: int = 0
    tol: float = 1e-6
    effort: float = 10.0
    seed: int = 0


class Measurement(NamedTuple):
    """A row of the study: the columns `identity`, and the result of ``function(*arguments)``."""

    identity: Row
    cache_key: list[object]
    function: Callable[..., Row]
    arguments: tuple


def find_sources(
    directory: Path, columns: Mapping[str, str], families: Mapping[str, str]
) -> list[RatingFile]:
    """Return the rating files in `directory`.

    A file's family is ``families[pattern]`` if its name matches a pattern, and otherwise its name
    up to the first underscore.
    """
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory. Pass one with rating files.")
    paths = sorted(path for path in directory.glob("[!.]*") if _get_suffix(path) in READERS)
    names = [path.name[: path.name.lower().rindex(_get_suffix(path))] for path in paths]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise InputError(f"Two files in {directory} are named {duplicates[0]!r}. Rename one.")
    family_by_name = {name: name.split("_")[0] for name in names}
    for pattern, family in families.items():
        if not (matches := [name for name in names if fnmatch(name, pattern)]):
            raise InputError(f"The family pattern {pattern!r} matches none of {names}.")
        family_by_name.update(dict.fromkeys(matches, family))
    return [
        RatingFile(name, family_by_name[name], path, columns) for name, path in zip(names, paths)
    ]


def _get_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def measure_sources(
    sources: Sequence[RatingFile], settings: StudySettings, cache: ResultCache
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a row of metafeatures per tensor, and a row of scores per fit.

    Each row that is not in `cache` is one task on the active Dask scheduler.
    """
    measurements = (each for source in sources for each in _plan_measurements(source, settings))
    rows_per_tensor = 1 + settings.folds * len(settings.algorithms)
    # `test_cells` can add folds, so the total is then unknown.
    total = None if settings.test_cells else len(sources) * len(settings.bins) * rows_per_tensor
    batch_size = BATCH_TASKS_PER_THREAD * get_thread_count()
    rows: list[Row] = []
    with tqdm(total=total, unit="task") as progress_bar:
        for batch in batched(measurements, batch_size, strict=False):
            progress_bar.set_description(batch[0].identity["source"])
            rows += _compute_rows(batch, cache)
            progress_bar.update(len(batch))
    features = pd.DataFrame(row for row in rows if "algorithm" not in row)
    return features, pd.DataFrame(row for row in rows if "algorithm" in row)


def _plan_measurements(source: RatingFile, settings: StudySettings) -> Iterator[Measurement]:
    """Yield, for each bin count, the metafeatures and then a fit per fold and algorithm."""
    with source.path.open("rb") as file:
        fingerprint = [hashlib.file_digest(file, "sha256").hexdigest(), dict(source.columns)]
    for n_bins in settings.bins:
        identity = {"source": source.name, "family": source.family, "bins": n_bins}
        key: list[object] = [fingerprint, n_bins, settings.seed]
        tensor = _as_plain_context(source.read_tensor(n_bins))
        yield Measurement(identity, key, _compute_metafeatures, (tensor, settings.seed))
        n_folds = max(settings.folds, math.ceil(settings.test_cells * N_FOLDS / tensor.nnz))
        for fold, split in zip(range(n_folds), k_folds(tensor, N_FOLDS, "cell", settings.seed)):
            for name in settings.algorithms:
                estimator = _make_estimator(name, settings)
                yield Measurement(
                    identity | {"fold": fold, "algorithm": name},
                    [*key, fold, name, estimator.get_params()],
                    _fit_and_score,
                    (estimator, *split),
                )


def _compute_rows(batch: Sequence[Measurement], cache: ResultCache) -> list[Row]:
    """Compute and cache the missing results of `batch` in one graph, and return all its rows."""
    missing = [each for each in batch if cache.get_value(each.cache_key) is None]
    tasks = [dask.delayed(_call_locally)(each.function, *each.arguments) for each in missing]
    for measurement, result in zip(missing, dask.compute(*tasks)):
        cache.set_value(measurement.cache_key, result)
    return [each.identity | cache.get_value(each.cache_key) for each in batch]


def _call_locally(function: Callable[..., Row], *arguments: object) -> Row:
    """Call `function` in this process. A task that waits for other tasks can deadlock a cluster."""
    with ignore_client():
        return function(*arguments)


def _as_plain_context(tensor: Tensor) -> Tensor:
    """Make the time bin an ordinary context mode.

    The paper's candidates include the items that a user rated in other bins, which a mode derived
    from time would exclude.
    """
    schema = tensor.schema._replace(derived=(), n_bins=0, bin_range=())
    return Tensor(schema, tensor.labels, tensor.combinations, tensor.bounds, tensor.events)


def _compute_metafeatures(tensor: Tensor, seed: int) -> dict[str, float]:
    return metafeatures(tensor, seed=seed).to_dict()


def _make_estimator(name: str, settings: StudySettings) -> Recommender:
    """Return an unfitted estimator for the algorithm `name`."""
    if name not in SOLVERS:
        return MostPopular()
    n_iter = math.ceil(DEFAULT_ITERATIONS[SOLVERS[name]] * settings.effort)
    return CPD(
        settings.rank, SOLVERS[name], "zero", n_iter=n_iter, tol=settings.tol, seed=settings.seed
    )


def _fit_and_score(estimator: Recommender, train: Tensor, test: Tensor) -> Row:
    """Fit and evaluate `estimator`. A fit that raises `InputError` scores 0."""
    start = time.thread_time()
    try:
        model = clone(estimator).fit(train)
    except InputError as error:
        return dict.fromkeys(METRICS, 0.0) | {"failure": str(error)}
    row: Row = {"cpu_seconds": time.thread_time() - start, "failure": None}
    if isinstance(model, CPD):
        iteration_count, loss = model.history_[["sweep", "loss"]].iloc[-1].tolist()
        converged = iteration_count < model.get_params()["n_iter"]
        row |= {"iterations": iteration_count, "converged": converged, "loss": loss}
    scores = evaluate(model, test, metrics=METRICS, unseen="skip", allow_overlap=True)
    return {name: float(scores[name]) for name in METRICS} | row
