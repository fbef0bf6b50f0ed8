"""The latency of requests with rules on REES46, and the effect of the rules on the lists."""

import time

import numpy as np
import pandas as pd

import daskhoals as dh
from benchmarks.common import MarkdownTable, create_parser, describe_hardware

WHERE = {"in_stock": True, "price": slice(10, 500)}
RULES = {
    "none": {},
    "where": {"where": WHERE},
    "where, 2 per brand": {"where": WHERE, "max_per": {"brand": 2}},
    "where, 1 per category": {"where": WHERE, "max_per": {"category_id": 1}},
    "where, 1 per category and brand": {"where": WHERE, "max_per": {"category_id": 1, "brand": 1}},
    "where_not": {"where_not": {"in_stock": False}},
    "only": {"only": "all"},
    "boost from 1 to 2": {"boost": "margin"},
    "boost 1,000 on 20 items": {"boost": "promotion"},
    "temperature=1": {"temperature": 1},
    "diversity=0.3": {"diversity": 0.3},
    "diversity=0.6": {"diversity": 0.6},
}


def measure_latencies(model, users, batch_size, repeats=5):
    """Return the mean CPU milliseconds per request under each rule: the best interleaved pass."""
    batches = users.reshape(-1, batch_size).tolist()
    best = dict.fromkeys(RULES, np.inf)
    for _ in range(repeats):
        for name, rules in RULES.items():
            start = time.process_time()
            for batch in batches:
                model.recommend(batch, **rules)
            best[name] = min(best[name], 1000 * (time.process_time() - start) / len(batches))
    return best


def fit_model(directory):
    """Return the model of the first 90% of the log, the later events, and the item table."""
    events = pd.read_parquet(directory / "shops/rees46_electronics.parquet")
    is_past = events["time"] < events["time"].quantile(0.9)
    train, later = events[is_past], events[~is_past]
    catalog = pd.read_parquet(directory / "shops/rees46_electronics_items.parquet")
    # The item table has no stock, so a random 85% of the items are in stock.
    catalog["in_stock"] = np.random.default_rng(0).random(len(catalog)) < 0.85
    tensor = dh.from_dataframe(train, context="action", time="time").with_features(items=catalog)
    model, rng = dh.HOALS(rank=64).fit(tensor), np.random.default_rng(1)
    boosts = catalog[["item"]].assign(margin=1 + rng.random(len(catalog)), promotion=1)
    boosts.loc[rng.choice(boosts.index, 20, replace=False), "promotion"] = 1000
    return model.update(item_features=boosts), later[later["user"].isin(train["user"])], catalog


def report_rules(model, later):
    users = np.random.default_rng(0).choice(later["user"].unique(), 200, replace=False)
    single, batch = (measure_latencies(model, users, size) for size in (1, len(users)))
    metrics = ["ndcg", "novelty", "diversity"]
    table = MarkdownTable("rules", "one user, ms", "ratio", "200 users, ms", "ratio", *metrics)
    for name, rules in RULES.items():
        result = dh.evaluate(model, later, metrics=metrics, context={}, **rules)
        timings = single[name], single[name] / single["none"]
        table.add_row(name, *timings, batch[name], batch[name] / batch["none"], *result.values())


def main():
    model, later, _ = fit_model(create_parser(__doc__).parse_args().data)
    print(describe_hardware())
    report_rules(model, later)


if __name__ == "__main__":
    main()
