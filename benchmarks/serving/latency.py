"""Top-n against `implicit` and beside the arithmetic limit, then every other serving call."""

import copy
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from implicit.cpu.als import AlternatingLeastSquares
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

import daskhoals as dh
from benchmarks.als.row_solver_limits import measure_peak_flops
from benchmarks.common import MarkdownTable, create_parser, describe_hardware, measure_time
from daskhoals.kernels.patched_rows import PatchedRows

BUY = {"action": "buy"}


def equalize_item_norms(model):
    """Random unit item vectors: the worst case, in which no item can be skipped."""
    table = model.model_.items
    items = np.random.default_rng(0).standard_normal(table.factor.shape, np.float32)
    items /= np.linalg.norm(items, axis=1, keepdims=True)
    worst = copy.copy(model)
    table = replace(table, factor=PatchedRows.from_array(items), base_cache={})
    worst.model_ = replace(model.model_, items=table)
    return worst


def compare_top_n(table, name, model, peak):
    """Both sides rank the same factors and leave out the same items."""
    (users, items), cells = model.model_.decomposition[:2], model.model_.cells
    peer = AlternatingLeastSquares(users.shape[1])
    peer.user_factors, peer.item_factors = np.array(users), np.array(items)
    seen = csr_matrix((cells.values, cells.items, cells.indptr), (len(users), len(items)))
    ids = model.model_.user_ids.labels

    daskhoals_timing = measure_time(
        lambda: model.recommend_all().compute(), lambda: model.recommend(ids[:1])
    )
    peer_timing = measure_time(lambda: peer.recommend(np.arange(len(users)), seen, N=10))
    gap = np.abs(daskhoals_timing.result["score"].to_numpy() - peer_timing.result[1].ravel()).max()
    assert gap < 1e-3, "the lists differ"
    limit = 2 * users.size * len(items) / peak
    table.add_row(
        name,
        users.shape[1],
        daskhoals_timing.seconds,
        peer_timing.seconds,
        f"{peer_timing.seconds / daskhoals_timing.seconds:.1f}x",
        limit,
        f"{limit / daskhoals_timing.seconds:.0%}",
        *measure_latency(model.recommend, ids),
    )


def measure_latency(call, ids, repeats=300):
    """The median and the 99th percentile of a call for one id, in milliseconds."""
    seconds = []
    for label in np.random.default_rng(0).choice(ids, repeats + 1).tolist():
        start = time.perf_counter()
        call([label])
        seconds.append(time.perf_counter() - start)
    return (1000 * np.percentile(seconds[1:], [50, 99])).tolist()


def report_other_calls(log):
    log = log.assign(user="u" + log["user"].astype(str), item="i" + log["item"].astype(str))
    log = log.sample(frac=1, random_state=0)
    old, new = log[1000:], log[:1000]
    refit = measure_time(
        lambda: dh.HOALS(64).fit(dh.from_dataframe(old, context="action")), repeats=1
    )
    model, (user, item) = refit.result, old.iloc[0][:2]
    users, items = model.model_.labels["user"], model.model_.labels["item"]
    floor = {"action": {"cart": 0.05}}
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "model.zip"
        calls = {
            "recommend, one user": partial(model.recommend, user, context=BUY),
            "recommend, one cold user": partial(model.recommend, "new", context=BUY),
            "recommend, 1,000 requests with contexts": partial(model.recommend, new),
            "recommend, 1,000 users with a floor": partial(model.recommend, new, floor=floor),
            "recommend_from, a visit of 5 events": partial(
                model.recommend_from, new[:5].drop(columns="user")
            ),
            "predict, 1,000,000 rows": partial(model.predict, old[:1_000_000]),
            "explain": partial(model.explain, user, item, BUY),
            "similar_items, one": partial(model.similar_items, item),
            "similar_items, all": partial(model.similar_items, items),
            "similar_users, one": partial(model.similar_users, user),
            "likeliest_users, one item": partial(model.likeliest_users, item, context=BUY),
            "query_vectors, all": model.query_vectors,
            "update, 1,000 events": lambda: copy.copy(model).update(new),
            "forget, 100 users": lambda: copy.copy(model).forget(users[:100]),
            "save": partial(model.save, path),
            "load": partial(dh.load, path),
        }
        table = MarkdownTable("call (text ids, 3 actions, rank 64)", "ms")
        table.add_row("read and fit", 1000 * refit.seconds)
        for name, call in calls.items():
            table.add_row(name, 1000 * measure_time(call, call, budget=1).seconds)


def report_updates(logs):
    """New users, new items and 3% of the other events come late: about a tenth of the log."""
    table = MarkdownTable(
        "log", "late events", "before", "updated", "refitted", "update (s)", "refit (s)"
    )
    for name, log in logs.items():
        log = log.sample(frac=1, random_state=0)
        test, log = log[: len(log) // 10], log[len(log) // 10 :]
        draws = np.random.default_rng(0).random(len(log))
        late = (log["user"] % 20 == 0) | (log["item"] % 50 == 0) | (draws < 0.03)
        context = [column for column in ["action"] if column in log]

        def fit_hoals(rows, context=context):
            return dh.HOALS().fit(dh.from_dataframe(rows, context=context))

        before = fit_hoals(log[~late])
        copy.copy(before).update(log[late][:10])  # Compiles.
        update = measure_time(
            partial(lambda old, new: copy.copy(old).update(new), before, log[late])
        )
        refit = measure_time(partial(fit_hoals, log), repeats=1)
        pairs = log[["user", "item"]]
        quality = [
            dh.evaluate(model, test, metrics=["ndcg"], banned=pairs, sample=10_000)["ndcg"]
            for model in (before, update.result, refit.result)
        ]
        table.add_row(name, int(late.sum()), *quality, update.seconds, refit.seconds)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--users", type=int, default=100_000)
    parser.add_argument("--items", type=int, default=25_000)
    parser.add_argument("--ranks", type=int, nargs="+", default=[64, 200])
    parser.add_argument("--parts", nargs="+", default=["top", "calls", "updates"])
    args = parser.parse_args()
    print(describe_hardware("implicit"))
    log = dh.shop_log(args.users, args.items).compute()[["user", "item", "action"]]
    threadpool_limits(1, "blas")  # As `implicit` advises.

    if "top" in args.parts:
        peak, tensor = measure_peak_flops(), dh.from_dataframe(log)
        print(f"\nTop 10 for {tensor.shape[0]:,} users over {tensor.shape[1]:,} items.")
        print(f"The limit is every score's multiply-adds at the peak of {peak / 1e9:.0f} GFLOP/s.")
        columns = "daskhoals (s)", "implicit (s)", "speedup", "limit (s)", "of the limit"
        table = MarkdownTable("factors", "rank", *columns, "one user (ms)", "99th percentile")
        for rank in args.ranks:
            model = dh.HOALS(rank, n_iter=8).fit(tensor)
            compare_top_n(table, "fitted", model, peak)
            compare_top_n(table, "equal norms", equalize_item_norms(model), peak)
    if "calls" in args.parts:
        report_other_calls(log)
    if "updates" in args.parts:
        logs = {"generated": dh.shop_log(20_000, 5_000).compute()}
        if args.data:
            logs["Taobao"] = pd.read_parquet(args.data / "taobao.parquet")
            logs["MovieLens"] = pd.read_parquet(args.data / "timestamped/ml_latest_small.parquet")
        print("\nNDCG at 10 on a tenth of the events, for items new to the user.")
        report_updates(logs)


if __name__ == "__main__":
    main()
