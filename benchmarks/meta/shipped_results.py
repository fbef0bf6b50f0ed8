"""Measure the selector's results on the data sets in --data, and overwrite the shipped table.

It also overwrites landmarkers.csv, which `benchmarks.meta.selector` reads.
"""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import daskhoals as dh
from benchmarks.common import create_parser
from daskhoals.data.sampling import select_users
from daskhoals.meta.candidates import METRICS
from daskhoals.meta.metadataset import SCORE_PREFIX
from daskhoals.meta.result_cache import ResultCache

LANDMARKERS_PATH = Path(__file__).with_name("landmarkers.csv")
# A landmarker is fitted to every n-th user. With 1, it is a full-size validation.
USER_STEPS = {"ranking": [4, 1], "rating": [4]}
WITH_CONTEXTS = {
    "hoals_ecommerce": "value",
    "taobao": "value",
    "hetrec_lastfm_tags": "value",
    "depaulmovie": "rating",
    "incarmusic": "rating",
    "sts_travel": "rating",
    "tripadvisor_v1": "rating",
    "opentable": "rating",
}
# Each timestamped set's family, and the contexts to derive from its times.
TIMESTAMPED = {
    "ml_latest_small": ("movielens", ["bins(4)"]),
    "xmarket_de": ("xmarket", ["season"]),
    "bitcoin_alpha": ("bitcoin", ["bins(20)"]),
    "twitter_imdb": ("twitter_movies", ["weekday"]),
    "amazon_digital_music": ("amazon", ["bins(4)"]),
    "twitter_lastfm": ("music", ["time_of_day"]),
    "ciaodvd": ("ciao", ["weekend"]),
    "amazon_musical_instruments": ("amazon", ["season", "weekend"]),
    "xmarket_jp": ("xmarket", ["bins(10)"]),
    "twitter_pandora": ("music", ["weekday"]),
    "ml_latest_small_2016": ("movielens", ["time_of_day", "weekend"]),
    "bitcoin_otc": ("bitcoin", ["weekday"]),
    "movietweetings_100k": ("twitter_movies", ["bins(4)"]),
    "xmarket_uk": ("xmarket", ["weekend"]),
}
MAX_ROWS = {"ranking": 20_000, "rating": 25_000}


def subsample_users(frame: pd.DataFrame, task: str) -> pd.DataFrame:
    """Keep random users, with all their rows, up to the task's limit."""
    totals = frame["user"].value_counts().sort_index().sample(frac=1, random_state=0).cumsum()
    return frame[frame["user"].isin(totals.index[totals <= MAX_ROWS[task]])]


def generate_problems(data: Path) -> Iterator[tuple[str, str, str, dh.Tensor]]:
    """(name, family, task, tensor). Every data set is a ranking task, and ratings are both."""
    for name, role in WITH_CONTEXTS.items():
        frame = pd.read_parquet(data / f"{name}.parquet")
        if "split" in frame:  # The test rows must not inform the selector.
            frame = frame[frame["split"] == "train"]
        context = list(frame.columns[2 : frame.columns.get_loc("value")])
        family = "music" if "lastfm" in name else name
        for task in ["ranking"] if role == "value" else METRICS:
            tensor = dh.from_dataframe(
                subsample_users(frame, task), context=context, **{role: "value"}
            )
            yield name, family, task, tensor

    for name, (family, modes) in TIMESTAMPED.items():
        frame = pd.read_parquet(data / "timestamped" / f"{name}.parquet")
        read_options = {"context": [f"time.{mode}" for mode in modes], "time": "time"}
        for task in METRICS if frame["value"].nunique() > 1 else ["ranking"]:
            rating = "value" if task == "rating" else None
            tensor = dh.from_dataframe(subsample_users(frame, task), rating=rating, **read_options)
            yield f"{name} by {' and '.join(modes)}", family, task, tensor


def measure_row(name: str, family: str, task: str, tensor: dh.Tensor, seed: int = 0) -> dict:
    print(f"{time.process_time():.0f} s of CPU so far; next, {task} on {name}", flush=True)
    return dh.meta.measure(tensor, name, family, task, seed=seed).to_dict("records")[0]


def measure_landmarkers(
    name: str, family: str, task: str, tensor: dh.Tensor, user_step: int
) -> dict:
    """Score the candidates on a sample of users, without the cells that `measure_row` tests."""
    first, last = tensor.time_range or (0, 0)
    is_by_time = task == "ranking" and first < last
    train, _ = dh.data.split_by_time(tensor) if is_by_time else dh.data.split_pairs(tensor)
    sample = select_users(train, np.flatnonzero(train.user_counts)[::user_step])
    # With all users, seed 0 would repeat the split above, and hold out nothing.
    row = measure_row(name, family, task, sample, seed=int(user_step == 1))
    return {column: value for column, value in row.items() if column.startswith(SCORE_PREFIX)}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--cache", type=Path, required=True, help="a file to resume from")
    args = parser.parse_args()
    if args.data is None:
        parser.error("--data is required")
    cache, rows, landmarkers = ResultCache(args.cache), [], []
    for problem in generate_problems(args.data):
        name, _, task, _ = problem
        rows.append(cache.get_or_compute([name, task], measure_row, *problem))
        for step in USER_STEPS[task]:
            scores = cache.get_or_compute([name, task, step], measure_landmarkers, *problem, step)
            landmarkers.append({"name": name, "task": task, "user_step": step} | scores)
    results_path = Path(dh.meta.__file__).with_name("results.csv")
    pd.DataFrame(rows).to_csv(results_path, index=False, float_format="%.6g")
    pd.DataFrame(landmarkers).to_csv(LANDMARKERS_PATH, index=False, float_format="%.6g")


if __name__ == "__main__":
    main()
