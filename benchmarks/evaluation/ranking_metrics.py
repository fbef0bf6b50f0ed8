"""Ranking metrics at 10 for 100,000 users, against the evaluators of implicit and irspack.

All three evaluate the same factors on the same held-out pairs, with training items excluded.
"""

import dask.system
import numpy as np
from implicit.cpu.als import AlternatingLeastSquares
from implicit.evaluation import ranking_metrics_at_k
from irspack import BaseRecommender, Evaluator
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

import daskhoals as dh
from benchmarks.common import MarkdownTable, create_parser, describe_hardware, measure_time

THREADS = dask.system.CPU_COUNT


class FixedFactorRecommender(BaseRecommender):
    """Given factors as an irspack model."""

    def __init__(self, train, users, items):
        super().__init__(train)
        self.users, self.items = users, items

    def _learn(self):
        pass

    def get_score(self, user_indices):
        return self.users[user_indices] @ self.items.T

    def get_score_block(self, begin, end):
        return self.users[begin:end] @ self.items.T


def to_matrix(tensor):
    cells = tensor.gather_cells()
    return csr_matrix((np.ones_like(cells.values), cells.items, cells.indptr), tensor.shape)


def evaluate_with_implicit(train, test, users, items):
    model = AlternatingLeastSquares(factors=users.shape[1], num_threads=THREADS)
    model.user_factors, model.item_factors = users, items
    metrics = ranking_metrics_at_k(model, train, test, 10, show_progress=False, num_threads=THREADS)
    return metrics["ndcg"]


def evaluate_with_irspack(train, test, users, items):
    evaluator = Evaluator(test, cutoff=10, n_threads=THREADS)
    return evaluator.get_score(FixedFactorRecommender(train, users, items))["ndcg"]


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--users", type=int, default=100_000)
    parser.add_argument("--items", type=int, default=25_000)
    parser.add_argument("--rank", type=int, default=64)
    args = parser.parse_args()

    tensor = dh.from_dataframe(dh.shop_log(args.users, args.items))
    train, test = dh.data.split_pairs(tensor)
    model = dh.HOALS(rank=args.rank, n_iter=3).fit(train)
    factors = [np.ascontiguousarray(model.factors_[dim]) for dim in tensor.dims]
    peer_input = to_matrix(train), to_matrix(test), *factors

    def time_daskhoals(metrics):
        return measure_time(
            lambda: dh.evaluate(model, test, metrics=metrics)["ndcg"],
            lambda: dh.evaluate(model, test, metrics=metrics, sample=1000),
        )

    print(describe_hardware("implicit", "irspack"))
    print(f"{tensor.shape[0]:,} users, {tensor.shape[1]:,} items, rank {args.rank}")
    with threadpool_limits(1, "blas"):  # As implicit advises.
        peers = {"implicit": measure_time(lambda: evaluate_with_implicit(*peer_input))}
    with threadpool_limits(THREADS, "blas"):  # irspack scores through NumPy.
        peers["irspack"] = measure_time(lambda: evaluate_with_irspack(*peer_input))
    fastest = min(timing.seconds for timing in peers.values())
    timings = peers | {
        "daskhoals": time_daskhoals(None),
        "daskhoals, with AUC and rank": time_daskhoals("all"),
    }
    table = MarkdownTable(
        "evaluator", "seconds", "warm-up (s)", "NDCG at 10", "times the faster peer"
    )
    for name, (seconds, warm_up, ndcg) in timings.items():
        table.add_row(name, seconds, round(warm_up, 2), f"{ndcg:.5f}", fastest / seconds)


if __name__ == "__main__":
    main()
