"""The default model's quality on real data: against tuned `implicit`, and beside damped biases.

Each user's last item is held out, and only items new to the user are ranked. The peer is tuned on
a second such split inside the training data; ``HOALS`` gets only ``use_time=False``.
"""

from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from implicit.cpu.als import AlternatingLeastSquares
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

import daskhoals as dh
from benchmarks.common import MarkdownTable, create_parser, describe_hardware
from daskhoals.estimators.base import Fit, Recommender
from daskhoals.kernels.decomposition import Decomposition
from daskhoals.kernels.objective import Objective
from daskhoals.meta.result_cache import ResultCache

BUY = {"action": "buy"}
# name: the file, how to read it, and the levels that are to be predicted
LOGS = {
    "taobao": ("taobao", {"context": ["action"]}, BUY),
    "ecommerce": ("hoals_ecommerce", {"context": ["action"], "value": "value"}, BUY),
    "lastfm tags": ("hetrec_lastfm_tags", {"context": ["tag"]}, None),
    "lastfm plays": ("timestamped/twitter_lastfm", {"context": ["time.time_of_day"]}, None),
    "pandora": ("timestamped/twitter_pandora", {"context": ["time.time_of_day"]}, None),
    "grocery": ("timestamped/amazon_grocery", {"context": ["time.season"]}, None),
    "toys": ("timestamped/amazon_toys", {"time": "time"}, None),
    "music": ("timestamped/amazon_digital_music", {"context": ["time.weekday"]}, None),
    "movielens": ("timestamped/ml_latest_small", {"time": "time"}, None),
    "movietweetings": ("timestamped/movietweetings_100k", {"context": ["time.weekday"]}, None),
    "xmarket ca": ("timestamped/xmarket_ca", {"time": "time"}, None),
    "xmarket de": ("timestamped/xmarket_de", {"time": "time"}, None),
    "ciaodvd": ("timestamped/ciaodvd", {"time": "time"}, None),
    "bitcoin": ("timestamped/bitcoin_otc", {"time": "time"}, None),
}
UNRATED = ("amazon_grocery", "twitter_lastfm", "twitter_pandora")
RATED = ("depaulmovie", "incarmusic", "sts_travel", "tripadvisor_v1", "opentable")
GRID = {
    "regularization": [0.1, 1, 3, 10, 30, 100, 300, 1000],
    "alpha": [1, 3, 10, 30, 100],
    "rank": [8, 16, 32, 64, 128, 256],
    "counts": [False, True],
}


class Implicit(Recommender):
    """The peer behind this package's interface, so that one evaluator measures both."""

    def __init__(self, rank=64, alpha=10, regularization=30, counts=False):
        self.rank, self.alpha, self.regularization = rank, alpha, regularization
        self.counts = counts

    def _factorize(self, tensor):
        cells = tensor.gather_cells()
        values = cells.values if self.counts else np.ones_like(cells.values)
        matrix = csr_matrix((1 + self.alpha * values, cells.items, cells.indptr), tensor.shape)
        with threadpool_limits(1, "blas"):
            peer = AlternatingLeastSquares(self.rank, self.regularization, random_state=0)
            peer.fit(matrix, show_progress=False)
        return Fit(Decomposition(peer.user_factors, peer.item_factors), Objective("implicit"), [])


def load_splits(directory, name):
    """(train, test), and (train, validation) cut from that train."""
    file, reading, target = LOGS[name]
    frame = pd.read_parquet(directory / f"{file}.parquet")
    if "split" in frame:
        parts = [frame[frame.split == part] for part in ("train", "test")]
        train, test = (dh.from_dataframe(part, **reading) for part in parts)
        return (train, test), dh.data.leave_last_out(train, target)
    outer = dh.data.leave_last_out(dh.from_dataframe(frame, **reading), target, whole_pair=True)
    return outer, dh.data.leave_last_out(outer[0], target, whole_pair=True)


def evaluate_new_items(model, test, metric="hit_rate"):
    options = {"exclude": "all", "unseen": "skip", "allow_overlap": True}
    return dh.evaluate(model, test, metrics=[metric], **options)[metric]


def get_tuned_peer(name, inner, cache_path):
    """With a result cache, each log's tuning is done once."""
    settings = (
        ResultCache(cache_path).get_or_compute(name, tune_peer, *inner)
        if cache_path
        else tune_peer(*inner)
    )
    return Implicit(**settings)


def tune_peer(train, validation):
    """Hill-climb from the grid center until no step in one or two parameters improves NDCG."""
    flat, validation = train.flatten(), validation.flatten()

    def create_peer(point):
        return Implicit(**{name: GRID[name][index] for name, index in zip(GRID, point)})

    @cache
    def score_point(point):
        inside = all(0 <= index < len(values) for index, values in zip(point, GRID.values()))
        return (
            evaluate_new_items(create_peer(point).fit(flat), validation, "ndcg") if inside else -1
        )

    moves, best, last = [*np.eye(4, dtype=int), np.array([1, 1, 0, 0])], (4, 2, 3, 0), None
    while best != last:
        last = best
        for move in [sign * move for move in moves for sign in (1, -1)]:
            while score_point(step := tuple((best + move).tolist())) > score_point(best):
                best = step
    return create_peer(best).get_params()


def add_noise_mode(tensor):
    """The flattened log with a context of seven levels that means nothing."""
    frame = tensor.flatten().to_pandas()
    frame["noise"] = np.random.default_rng(0).integers(7, size=len(frame))
    return dh.from_dataframe(frame, context=["noise"], value=frame.columns[2])


def report_ranking(directory, names, cache_path):
    table = MarkdownTable(
        "log", "shape", "popularity", "implicit, tuned", "HOALS()", "ratio", "useless mode", "peer"
    )
    for name in names:
        (train, test), inner = load_splits(directory, name)
        peer, flat, flat_test = (
            get_tuned_peer(name, inner, cache_path),
            train.flatten(),
            test.flatten(),
        )
        peer_score, daskhoals_score = (
            evaluate_new_items(peer.fit(flat), test),
            evaluate_new_items(dh.HOALS(use_time=False).fit(train), test),
        )
        noisy = dh.evaluate(
            dh.HOALS(use_time=False).fit(add_noise_mode(train)),
            add_noise_mode(test),
            exclude="all",
            unseen="skip",
        )
        cost = (
            noisy["hit_rate"] / evaluate_new_items(dh.HOALS(use_time=False).fit(flat), flat_test)
            - 1
        )
        popular, shape = (
            evaluate_new_items(dh.MostPopular().fit(train), test),
            "x".join(map(str, train.shape)),
        )
        settings = ", ".join(map(str, peer.get_params().values()))
        table.add_row(
            name,
            shape,
            popular,
            peer_score,
            daskhoals_score,
            daskhoals_score / peer_score,
            f"{cost:+.1%}",
            settings,
        )


def predict_with_biases(train, test, damping):
    """A reference that shares no code with the package."""
    mean, items = train.value.mean(), pd.Series(0.0, train.item.unique())

    def compute_damped_mean(residuals, by):
        return residuals.groupby(by).sum() / (residuals.groupby(by).size() + damping)

    users = compute_damped_mean(train.value * 0, train.user)
    for _ in range(10):
        items = compute_damped_mean(train.value - mean - train.user.map(users), train.item)
        users = compute_damped_mean(train.value - mean - train.item.map(items), train.user)
    return mean + test.user.map(users).fillna(0) + test.item.map(items).fillna(0)


def read_rating_sets(directory):
    timestamped = [
        path for path in sorted(directory.glob("timestamped/*")) if path.stem not in UNRATED
    ]
    for path in [*(directory / f"{name}.parquet" for name in RATED), *timestamped]:
        frame = pd.read_parquet(path)
        yield path.stem, frame, list(frame.columns[2 : frame.columns.get_loc("value")])


def split_frame(frame, seed=0):
    """A fifth of the (user, item) pairs against the rest."""
    pairs = frame.groupby(["user", "item"]).ngroup().to_numpy()
    is_test = (np.random.default_rng(seed).random(pairs.max() + 1) < 0.2)[pairs]
    return frame[~is_test], frame[is_test]


def compute_rmse(predicted, test):
    return float(np.sqrt(np.mean((predicted - test.value) ** 2)))


def score_tuned_biases(train, test):
    fit, validation = split_frame(train)
    errors = {
        d: compute_rmse(predict_with_biases(fit, validation, d), validation)
        for d in (1, 2, 3, 5, 10, 25)
    }
    return compute_rmse(predict_with_biases(train, test, min(errors, key=errors.get)), test)


def report_ratings(directory):
    table = MarkdownTable("ratings", "rows", "mean", "damped biases, tuned", "HOALS()", "ahead by")
    for name, frame, context in read_rating_sets(directory):
        train, test = split_frame(frame)
        model = dh.HOALS().fit(dh.from_dataframe(train, context=context, rating="value"))
        mean, biases = compute_rmse(train.value.mean(), test), score_tuned_biases(train, test)
        daskhoals_score = compute_rmse(model.predict(test), test)
        table.add_row(
            name,
            len(frame),
            mean,
            biases,
            daskhoals_score,
            f"{1 - daskhoals_score / min(mean, biases):+.1%}",
        )


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--logs", nargs="*", default=list(LOGS), choices=list(LOGS))
    parser.add_argument("--cache", type=Path, help="a file that keeps the peer's tuning")
    args = parser.parse_args()
    if args.data is None:
        parser.error("this benchmark needs --data")
    print(describe_hardware("implicit"))
    report_ratings(args.data)
    report_ranking(args.data, args.logs, args.cache)
