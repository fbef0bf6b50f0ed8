"""Write the format 2 fixtures, with the results that the writing version gave for each.

Run it with the package of commit 6d5e5d3 on ``PYTHONPATH``. The fixtures are never rewritten by a
later version, because they stand for files that users have saved.
"""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import daskhoals as dh

OUTPUT_DIRECTORY = Path(__file__).parent
# User 500 has attributes and no events. The last ID is unknown to every model.
USERS = [0, 3, 17, 41, 500, 100_000]
TARGET = {"action": "buy"}
SMALL = {"rank": 4, "n_iter": 4}
AUTOMATIC = {"target": TARGET, "max_trials": 0, "time_budget": 600}


def make_events(user_count=120, item_count=60):
    events = dh.shop_log(user_count, item_count, 12).compute()
    rng = np.random.default_rng(0)
    stars = 3 + events["item"] % 3 - events["user"] % 2 + rng.integers(-1, 1, len(events))
    return events.assign(stars=stars).reset_index(drop=True)


def make_chains():
    """Return events in which each item has a likely successor, so that a network wins."""
    rng = np.random.default_rng(0)
    items = (rng.integers(60, size=(150, 1)) + rng.choice([1, 1, 1, 7], (150, 10)).cumsum(1)) % 60
    seconds = rng.integers(30 * 86_400, size=(150, 1)) + 86_400 * np.arange(10)
    return pd.DataFrame(
        {
            "user": np.arange(150).repeat(10),
            "item": items.ravel(),
            "action": rng.choice(["view", "cart", "buy"], 1500),
            "time": pd.Timestamp("2024-01-01") + pd.to_timedelta(seconds.ravel(), "s"),
        }
    )


def fit_models():
    events, chains = make_events(), make_chains()
    clicks = dh.from_dataframe(events, context="action", time="time")
    untimed = dh.from_dataframe(events, context="action")
    sequences = dh.from_dataframe(chains, context="action", time="time")
    catalog = dh.shop_catalog(66)  # The last six items have no events.
    profiles = pd.DataFrame({"user": [*range(120), 500], "age": np.arange(121) % 50 + 18.5})
    tables = {"items": catalog, "users": profiles.assign(region=["a", "b"] * 60 + ["a"])}
    tables["text"] = ["title"]
    ratings = dh.from_dataframe(events, context="action", time="time", rating="stars")
    calendar = dh.from_dataframe(
        events, context=["action", "time.weekday"], time="time", timezone="Asia/Tokyo"
    )
    news = pd.DataFrame({"user": [17, 900, 900], "item": [8, 8, 700], "action": "buy"})
    news = news.assign(time=events["time"].max() + pd.Timedelta("1h"))

    models = {
        "times": dh.HOALS(**SMALL).fit(clicks),
        "times_calendar": dh.HOALS(**SMALL).fit(calendar),
        "times_half_life": dh.HOALS(half_life="10D", **SMALL).fit(clicks),
        "times_no_history": dh.HOALS(keep_history=False, **SMALL).fit(clicks),
        "attributes": dh.HOALS(**SMALL).fit(untimed.with_features(**tables)),
        "attributes_times": dh.HOALS(**SMALL).fit(clicks.with_features(**tables)),
        "attributes_ratings": dh.HOALS(**SMALL).fit(ratings.with_features(**tables)),
        "updated": dh.HOALS(**SMALL).fit(clicks.with_features(items=catalog)),
        "item_knn": dh.ItemKNN(n_neighbors=10).fit(clicks),
        "user_history": dh.UserHistory().fit(clicks),
        "auto_times": dh.AutoRecommender(**AUTOMATIC).fit(clicks),
        "auto_untimed": dh.AutoRecommender(**AUTOMATIC).fit(untimed),
        "auto_no_history": dh.AutoRecommender(keep_history=False, **AUTOMATIC).fit(clicks),
        "auto_network": dh.AutoRecommender(**AUTOMATIC).fit(sequences),
        "auto_next": dh.AutoRecommender(horizon="next", **AUTOMATIC).fit(sequences),
        "auto_attributes": dh.AutoRecommender(exclude=None, **AUTOMATIC).fit(
            clicks.with_features(**tables)
        ),
    }
    models["updated"].update(news, batch_id="first")
    models["updated"].update(item_features=catalog[:1].assign(item=800))
    # The search decides which kinds of blend occur, so these two are derived from fitted ones.
    linear = models["auto_linear"] = dh.AutoRecommender(**AUTOMATIC).fit(sequences)
    linear.model_ = replace(linear.model_, reranker=replace(linear.model_.reranker, networks={}))
    neighbors = models["auto_item_knn"] = dh.AutoRecommender(**AUTOMATIC).fit(clicks)
    neighbors.model_ = models["item_knn"].model_
    return models, events


def record_results(model, events):
    arguments = {"users": USERS, "n": 5, "context": TARGET}
    if not model.keep_history:
        arguments["exclude"] = None
    pairs = events[["user", "item", "action"]].iloc[::150]
    results = {
        "class": type(model).__name__,
        "sweep_count": len(model.history_),
        "arguments": arguments,
        "lists": model.recommend(**arguments).to_dict("list"),
        "average_lists": model.recommend(**arguments | {"context": {}}).to_dict("list"),
        "pairs": pairs.to_dict("list"),
        "predictions": model.predict(pairs).tolist(),
    }
    if model.model_.item_features is not None:
        lists = model.recommend(items=range(60, 66), where={"in_stock": True}, **arguments)
        results["new_item_lists"] = lists.to_dict("list")
    if model.keep_history:
        session = events["item"].drop_duplicates().iloc[:3].tolist()
        session = {"item": session, "action": ["view"] * 3, "stars": [5, 4, 1]}
        results["session"] = session | {"time": [str(events["time"].max())] * 3}
        lists = model.recommend_from(pd.DataFrame(results["session"]), 5, TARGET)
        results["session_lists"] = lists[["item", "score"]].to_dict("list")
    if isinstance(model, dh.AutoRecommender):
        results["leaderboard"] = model.leaderboard_.index.tolist()
        results["blend"] = model.blend_.to_dict()
    return results


if __name__ == "__main__":
    models, events = fit_models()
    expected = {}
    for name, model in models.items():
        model.save(OUTPUT_DIRECTORY / f"{name}.zip")
        expected[name] = record_results(dh.load(OUTPUT_DIRECTORY / f"{name}.zip"), events)
    lines = (f"{json.dumps(name)}: {json.dumps(results)}" for name, results in expected.items())
    (OUTPUT_DIRECTORY / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
