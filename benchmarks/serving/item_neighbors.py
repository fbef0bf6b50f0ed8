"""The quality of ``similar_items`` and ``related_items`` on real logs, with sample lists."""

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

import daskhoals as dh
from benchmarks.common import MarkdownTable, create_parser
from benchmarks.evaluation.logs import PERIODS, load_period
from benchmarks.evaluation.tasks import LIST_LENGTH

BASKET_TASKS = [
    ("rees46_electronics", "buy"),
    ("rees46_electronics", "cart"),
    ("rees46_electronics", "view"),
    ("complete_journey", None),
    ("online_retail", None),
    ("amazon_grocery", None),
]
MAX_BASKETS = 5000


def report_similar_items(directory, rank):
    """Judge the ten neighbors of REES46's 200 products with the most users."""
    events = pd.read_parquet(directory / "shops/rees46_electronics.parquet")
    catalog = pd.read_parquet(directory / "shops/rees46_electronics_items.parquet").set_index(
        "item"
    )
    model = dh.HOALS(rank=rank).fit(dh.from_dataframe(events, context="action", time="time"))
    user_counts, categories = events.groupby("item")["user"].nunique(), catalog["category_id"]
    table = MarkdownTable("shrink", "at most two users", "same category")
    for shrink in False, True:
        lists = model.similar_items(user_counts.nlargest(200).index, shrink=shrink)
        is_same = lists["item"].map(categories) == lists["similar"].map(categories)
        table.add_row(str(shrink), (lists["similar"].map(user_counts) <= 2).mean(), is_same.mean())

    names = catalog["category_code"].astype("str").str.split(".").str[-1].fillna("unnamed")
    cpus = user_counts[names == "cpu"].nlargest(4).index
    table = MarkdownTable("CPU", "similar", "carted together")
    for cpu in cpus:
        similar = model.similar_items(cpu, 5)["similar"]
        related = model.related_items(cpu, 5, {"action": "cart"})["related"]
        table.add_row(str(cpu), *(", ".join(names[items]) for items in (similar, related)))


def find_baskets(events):
    """Return the distinct (basket, item) pairs. A basket is one user's events of one day."""
    baskets = events.groupby(["user", events["time"].dt.floor("D")]).ngroup()
    return pd.DataFrame({"basket": baskets, "item": events["item"]}).drop_duplicates()


def list_by_raw_counts(groups, items, queries):
    """Return the items that occur in the most groups together with each of `queries`."""
    shape = groups.max() + 1, max(items.max(), queries.max()) + 1
    matrix = csr_array((np.ones(len(items)), (groups, items)), shape).sign()
    counts = (matrix[:, queries].T @ matrix).tocoo()
    lists = pd.DataFrame({"item": queries[counts.row], "related": counts.col, "score": counts.data})
    lists = lists.query("item != related").sort_values("score", ascending=False, kind="stable")
    return lists.groupby("item").head(LIST_LENGTH)


def report_related_items(directory, period):
    """Predict the rest of each later basket from one of its items, drawn at random.

    Each cell has the NDCG, and the mean number of hits in a list.
    """
    table = MarkdownTable(
        "log", "action", "baskets", "counts by user", "counts by basket", "related_items"
    )
    for log, action in BASKET_TASKS:
        if (log, period) == ("online_retail", "validation"):
            continue  # This log is held out from tuning.
        train, later = load_period(directory, log, period)
        tensor = dh.from_dataframe(train, context=["action"] if action else [], time="time")
        if action:
            train, later = (side[side["action"] == action] for side in (train, later))
        pairs = find_baskets(later).sample(frac=1, random_state=0)
        pairs = pairs[pairs.duplicated("basket", keep=False)]
        queries = pairs.drop_duplicates("basket").sample(frac=1, random_state=0)[:MAX_BASKETS]
        rest = pairs[pairs.duplicated("basket") & pairs["basket"].isin(queries["basket"])]
        items, train_baskets = queries["item"].unique(), find_baskets(train)
        model = dh.MostPopular().fit(tensor)  # related_items reads only the history.
        candidates = [
            list_by_raw_counts(train["user"], train["item"], items),
            list_by_raw_counts(train_baskets["basket"], train_baskets["item"], items),
            model.related_items(items, LIST_LENGTH, action and {"action": action}),
        ]
        scores = []
        for lists in candidates:
            lists = queries.merge(lists)[["basket", "related", "score"]]
            result = dh.evaluate(
                lists.set_axis(["user", "item", "score"], axis=1),
                rest.rename(columns={"basket": "user"}),
                LIST_LENGTH,
                ["ndcg", "precision"],
            )
            scores.append(f"{result['ndcg']:.3f} ({LIST_LENGTH * result['precision']:.2f})")
        table.add_row(log, action or "all", len(queries), *scores)


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--rank", type=int, help="the rank of HOALS; by default, automatic")
    parser.add_argument("--period", choices=PERIODS, default="test")
    args = parser.parse_args()
    if args.data is None:
        parser.error("this benchmark needs --data")
    report_related_items(args.data, args.period)
    report_similar_items(args.data, args.rank or "auto")
