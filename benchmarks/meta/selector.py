"""How well the selector ranks algorithms for families of data that it has not seen.

With --measure, first rebuild the shipped table from the data sets in --data. That takes about ten
minutes, and resumes from the result cache.
"""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import daskhoals as dh
from benchmarks.common import MarkdownTable, create_parser
from daskhoals.meta.candidates import METRICS
from daskhoals.meta.metadataset import SCORE_PREFIX
from daskhoals.meta.rankers import to_ranks
from daskhoals.meta.report import format_markdown_table
from daskhoals.meta.result_cache import ResultCache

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


def measure_row(name: str, family: str, task: str, tensor: dh.Tensor) -> dict:
    print(f"{time.process_time():.0f} s of CPU so far; next, {task} on {name}", flush=True)
    return dh.meta.measure(tensor, name, family, task).to_dict("records")[0]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--measure", type=Path, metavar="CACHE", help="a file to resume from")
    args = parser.parse_args()
    if args.measure:
        if args.data is None:
            parser.error("--measure needs --data")
        cache = ResultCache(args.measure)
        rows = [
            cache.get_or_compute(problem[:3], measure_row, *problem)
            for problem in generate_problems(args.data)
        ]
        shipped = Path(dh.meta.__file__).with_name("results.csv")
        pd.DataFrame(rows).to_csv(shipped, index=False, float_format="%.6g")

    selector, results = dh.meta.Selector(), dh.meta.shipped_results()
    table = MarkdownTable(
        "task", "tensors", "families", "average", "kNN", "naive Bayes", "tree", "default"
    )
    ranks = {}
    for task, rows in results.groupby("task"):
        tau, chosen = selector.validate(task).mean(), type(selector.ranker(task)).__name__
        table.add_row(task, len(rows), rows["family"].nunique(), *tau, chosen)
        scores = rows.filter(like=SCORE_PREFIX).dropna(axis=1)
        rank_positions = to_ranks(np.negative(scores) if task == "rating" else scores)
        names = scores.columns.str.removeprefix(SCORE_PREFIX)
        ranks[f"{task}: mean rank"] = pd.Series(rank_positions.mean(axis=0), names)
        ranks[f"{task}: wins"] = pd.Series((rank_positions == 1).sum(axis=0), names)
    print(f"\n{format_markdown_table(pd.DataFrame(ranks).rename_axis('candidate'))}")


if __name__ == "__main__":
    main()
