"""The regret of each way to order the candidate algorithms, on families that it has not seen.

Regret is the percentage of the best candidate's score that is lost by trying only the first one or
two candidates. It is averaged within each held-out family, and then over the families.
"""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.base import clone

from benchmarks.common import create_parser
from benchmarks.meta.metadata import (
    Metadata,
    load_published_metadata,
    load_shipped_metadata,
    load_study_metadata,
)
from daskhoals.meta.rankers import to_ranks
from daskhoals.meta.report import format_markdown_table
from daskhoals.meta.validation import RANKERS

SELECTED_FEATURE_COUNT, MAX_CORRELATION = 10, 0.7


def select_features(features: np.ndarray, regrets: np.ndarray) -> list[int]:
    """Return the columns that correlate most with `regrets`, and little with each other."""
    n_features, selected = features.shape[1], []
    correlations = pd.DataFrame(np.hstack([features, regrets])).corr().fillna(0).to_numpy()
    relevance = (correlations[:n_features, n_features:] ** 2).mean(axis=1)
    for column in np.argsort(-relevance, kind="stable"):
        if (np.abs(correlations[column, selected]) < MAX_CORRELATION).all():
            selected.append(column)
    return selected[:SELECTED_FEATURE_COUNT]


def predict_priorities(metadata: Metadata, is_train: np.ndarray) -> dict[str, np.ndarray]:
    """Return each method's priorities, lowest first, for the tensors outside `is_train`."""
    regrets, landmarkers = metadata.regrets[is_train], metadata.landmarkers
    selected = select_features(metadata.features[is_train], regrets)
    inputs = {
        "all metafeatures": metadata.features,
        "selected metafeatures": metadata.features[:, selected],
        "landmarkers": landmarkers,
    }

    def fit_and_predict(name, features):
        ranker = clone(RANKERS[name]).fit(features[is_train], to_ranks(-regrets))
        return ranker.predict(features[~is_train])

    priorities = {"average order": fit_and_predict("average", landmarkers)}
    for input_name, features in inputs.items():
        for name in ("kNN", "naive Bayes", "tree"):
            priorities[f"{name}, {input_name}"] = fit_and_predict(name, features)
    priorities["order of the landmarkers"] = landmarkers[~is_train]
    priorities["landmarkers plus mean regret"] = landmarkers[~is_train] + regrets.mean(axis=0)
    if metadata.full_size_landmarkers is not None:
        priorities["order of full-size landmarkers"] = metadata.full_size_landmarkers[~is_train]
    return priorities


def cross_validate_regret(metadata: Metadata) -> pd.DataFrame:
    """Return the regret after one and two candidates, with a row per (method, family)."""
    rows = {}
    for family in np.unique(metadata.families):
        is_train = metadata.families != family
        mean_ranks = to_ranks(-metadata.regrets[is_train]).mean(axis=0)
        for method, priorities in predict_priorities(metadata, is_train).items():
            # As in `Selector.rank`, the average order breaks ties.
            order = np.lexsort(np.broadcast_arrays(mean_ranks, priorities))[:, :2]
            regrets = np.take_along_axis(metadata.regrets[~is_train], order, axis=1)
            rows[method, family] = 100 * np.minimum.accumulate(regrets, axis=1).mean(axis=0)
    return pd.DataFrame(rows, ["first", "first two"]).T.rename_axis(["method", "family"])


def tabulate_regret(regret: pd.DataFrame) -> pd.DataFrame:
    """Tabulate each method's mean regret, and the standard error of its gain over the average."""
    errors = regret.sub(regret.loc["average order"], level="family").groupby("method").sem()
    return regret.groupby("method", sort=False).mean().join(errors.add_suffix(": standard error"))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--study", type=Path, help="the output of python -m daskhoals.meta")
    args = parser.parse_args()
    if args.study and not args.data:
        parser.error("--study requires --data")
    loaders = {
        f"Shipped, {task}": partial(load_shipped_metadata, task) for task in ("ranking", "rating")
    }
    for metric in ("ndcg", "rmse") if args.data else ():
        directory = args.data / "label_ranking"
        loaders[f"Published, {metric}"] = partial(load_published_metadata, directory, metric)
    if args.study:
        loaders["CP study"] = partial(load_study_metadata, args.study, args.data / "timestamped")
    for title, load_metadata in loaders.items():
        metadata = load_metadata()
        print(
            f"\n{title}: {len(metadata.families)} tensors, {len(set(metadata.families))} families"
        )
        print(f"\n{format_markdown_table(tabulate_regret(cross_validate_regret(metadata)))}")


if __name__ == "__main__":
    main()
