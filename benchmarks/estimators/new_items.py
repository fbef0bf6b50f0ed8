"""Measure what item attributes give new items, and what they cost known items and the fit.

A random 15% of the items lose all their events, and are ranked among themselves for the users of
the other items. The baseline is the cosine between an item's TF-IDF vector, over the same columns
except the price, and the sum of the vectors of the user's items, in the better of two encodings.
Known items are tested on a random tenth of the remaining user-item pairs, or on the last tenth
of the log for the time-aware model.

    python -m benchmarks.estimators.new_items --data DIRECTORY
"""

import time
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import normalize

import daskhoals as dh
from benchmarks.common import MarkdownTable, create_parser, describe_hardware

NEW_ITEM_FRACTION = 0.15
TEST_USER_COUNT = 4000


class Case(NamedTuple):
    log: str
    text: list[str]
    categories: list[str]
    numbers: list[str]
    min_user_items: int = 1


REES46_CATEGORIES = ["category_id", "category_code", "brand"]
CASES = {
    "deskdrop": Case("deskdrop", ["title", "text"], ["author", "language"], []),
    "online_retail": Case("online_retail", ["description"], [], []),
    "rees46": Case("rees46_electronics", [], REES46_CATEGORIES, [], 3),
    "rees46_with_price": Case("rees46_electronics", [], REES46_CATEGORIES, ["price"], 3),
}


def read_case(directory, case):
    """Return the events and the attributes of the items that have both."""
    events = pd.read_parquet(directory / "shops" / f"{case.log}.parquet").query(
        "action != 'cancel'"
    )
    items = pd.read_parquet(directory / "shops" / f"{case.log}_items.parquet")
    events = events[events.groupby("user")["item"].transform("nunique") >= case.min_user_items]
    events = events[events["item"].isin(items["item"])]
    items = items[items["item"].isin(events["item"])].reset_index(drop=True)
    return events, items[["item", *case.text, *case.categories, *case.numbers]]


def encode_baselines(items, case):
    """Return TF-IDF vectors of all columns as one document, and of each column at equal weight."""
    documents = [items[name].fillna("") for name in case.text]
    for name in case.categories:
        codes = pd.factorize(items[name])[0].tolist()
        documents.append(pd.Series([f"{name}_{code}" * (code >= 0) for code in codes]))
    vectorizer = TfidfVectorizer(stop_words="english", sublinear_tf=True)
    blocks = sparse.hstack(list(map(vectorizer.fit_transform, documents)), "csr")
    return vectorizer.fit_transform(map(" ".join, zip(*documents))), normalize(blocks)


def recommend_by_profile(train, items, vectors, users, is_new):
    """Return the baseline's top 10 new items for `users`, with ties broken at random."""
    pairs = train.loc[train["user"].isin(users), ["user", "item"]].drop_duplicates()
    codes = (
        pd.Index(users).get_indexer(pairs["user"]),
        pd.Index(items["item"]).get_indexer(pairs["item"]),
    )
    histories = sparse.csr_array((np.ones(len(pairs)), codes), (len(users), len(items)))
    scores = (histories @ vectors @ vectors[is_new].T).toarray()
    scores += 1e-9 * np.random.default_rng(0).random(scores.shape)
    top = np.argpartition(-scores, 10, axis=1)[:, :10]
    columns = {
        "user": np.repeat(users, 10),
        "item": items["item"][is_new].to_numpy()[top.ravel()],
        "score": np.take_along_axis(scores, top, axis=1).ravel(),
    }
    return pd.DataFrame(columns)


def sample_test_pairs(events, train, rng):
    """Return the distinct user-item pairs in `events` of a sample of the training users."""
    pairs = events.loc[events["user"].isin(train["user"]), ["user", "item"]].drop_duplicates()
    return pairs[pairs["user"].isin(rng.permutation(pairs["user"].unique())[:TEST_USER_COUNT])]


def compute_ndcg(model, pairs, **options):
    test = dh.from_dataframe(pairs)
    return dh.evaluate(model, test, 10, "ndcg", context={}, exclude="all", **options)["ndcg"]


def measure_cpu_seconds(call):
    start = time.process_time()
    return call(), time.process_time() - start


def run_case(events, items, case, is_timed, seed):
    """Return one row of the table."""
    rng = np.random.default_rng(seed)
    is_new = rng.random(len(items)) < NEW_ITEM_FRACTION
    new_items = items["item"][is_new]
    known = events[~events["item"].isin(new_items)]
    if is_timed:
        is_test = known["time"] > known["time"].quantile(0.9)
    else:
        pair_codes = known.groupby(["user", "item"]).ngroup().to_numpy()
        is_test = rng.random(pair_codes.max() + 1)[pair_codes] < 0.1
    train = known[~is_test]
    new_pairs = sample_test_pairs(events[events["item"].isin(new_items)], train, rng)
    known_pairs = sample_test_pairs(known[is_test & known["item"].isin(train["item"])], train, rng)

    tensor = dh.from_dataframe(train, context="action", time="time" if is_timed else None)
    described, encoding_seconds = measure_cpu_seconds(
        lambda: tensor.with_features(items, text=case.text)
    )
    plain, plain_seconds = measure_cpu_seconds(lambda: dh.HOALS().fit(tensor))
    model, seconds = measure_cpu_seconds(lambda: dh.HOALS().fit(described))

    users, new_test = new_pairs["user"].unique(), dh.from_dataframe(new_pairs)
    baseline = max(
        dh.evaluate(
            recommend_by_profile(train, items, vectors, users, is_new), new_test, 10, "ndcg"
        )["ndcg"]
        for vectors in encode_baselines(items, case)
    )
    new_ndcg = compute_ndcg(model, new_pairs, items=new_items)
    plain_ndcg = compute_ndcg(plain, known_pairs)
    lists = model.recommend(known_pairs["user"].unique(), exclude="all")
    return (
        baseline,
        new_ndcg,
        f"{new_ndcg / baseline:.2f}",
        f"{compute_ndcg(model, known_pairs, items=train['item'].unique()) / plain_ndcg:.3f}",
        f"{compute_ndcg(model, known_pairs) / plain_ndcg:.3f}",
        f"{lists['item'].isin(new_items).mean():.1%}",
        encoding_seconds,
        plain_seconds,
        f"{seconds / plain_seconds:.2f}",
    )


def warm_up():
    """Load the kernels and import the encoders, so that no measured call includes that."""
    tensor = dh.from_dataframe(dh.shop_log(300, 100), context="action", time="time")
    dh.HOALS().fit(tensor.with_features(dh.shop_catalog(100), text="title"))


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument(
        "--models", nargs="+", choices=["plain", "timed"], default=["plain", "timed"]
    )
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.data is None:
        parser.error("this benchmark needs --data")
    print(describe_hardware())
    warm_up()
    table = MarkdownTable(
        *("log", "model", "baseline", "HOALS", "ratio", "known items", "with new items listed"),
        *("new in lists", "with_features s", "fit s", "fit ratio"),
    )
    for name in arguments.cases:
        events, items = read_case(arguments.data, CASES[name])
        for model in arguments.models:
            row = run_case(events, items, CASES[name], model == "timed", arguments.seed)
            table.add_row(name, model, *row)


if __name__ == "__main__":
    main()
