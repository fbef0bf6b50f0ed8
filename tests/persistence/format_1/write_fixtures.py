"""Write the format 1 fixtures, with the results that the writing version gave for each.

Run it with the package of commit 4022095 on ``PYTHONPATH``. The fixtures are never rewritten by a
later version, because they stand for files that users have saved.
"""

import json
from pathlib import Path

import numpy as np

import daskhoals as dh

OUTPUT_DIRECTORY = Path(__file__).parent
USERS = [0, 3, 17, 41, 100_000]  # The last ID is unknown to every model.
TARGET = {"action": "buy"}


def make_cases():
    events = dh.shop_log(120, 40, 12).compute()
    rng = np.random.default_rng(0)
    stars = 3 + events["item"] % 3 - events["user"] % 2 + rng.integers(-1, 1, len(events))
    events = events.assign(stars=stars)
    clicks = dh.from_dataframe(events, context="action", time="time")
    ratings = dh.from_dataframe(events, context="action", time="time", rating="stars")
    calendar = dh.from_dataframe(
        events, context=["action", "time.weekday"], time="time", timezone="Asia/Tokyo"
    )
    small = {"rank": 4, "n_iter": 4}
    automatic = {"target": TARGET, "max_trials": 0, "time_budget": 600}
    return {
        "hoals": (dh.HOALS(**small), clicks),
        "hoals_calendar": (dh.HOALS(**small), calendar),
        "hoals_matrix": (dh.HOALS(**small), dh.from_dataframe(events)),
        "hoals_direct_cp": (dh.HOALS(method="direct", decomposition="cp", **small), clicks),
        "hoals_parallel": (dh.HOALS(method="parallel", **small), clicks),
        "hoals_ratings": (dh.HOALS(**small), ratings),
        "hoals_half_life": (dh.HOALS(half_life="10D", **small), clicks),
        "hoals_no_history": (dh.HOALS(keep_history=False, **small), clicks),
        "hoals_ratings_no_history": (dh.HOALS(keep_history=False, **small), ratings),
        "most_popular": (dh.MostPopular(half_life="10D"), clicks),
        "most_popular_ratings": (dh.MostPopular(keep_history=False), ratings),
        "slice_als": (dh.SliceALS(rank=2, n_iter=4), clicks),
        "slice_svd": (dh.SliceSVD(rank=2), clicks),
        "hosvd": (dh.HOSVD(rank=3, absent="mean"), ratings),
        "cpd": (dh.CPD(rank=3, regularization=0.1, n_iter=5), clicks),
        "auto": (dh.AutoRecommender(**automatic), clicks),
        "auto_repeats": (dh.AutoRecommender(exclude=None, **automatic), clicks),
        "auto_no_history": (dh.AutoRecommender(keep_history=False, **automatic), clicks),
        "auto_ratings": (dh.AutoRecommender(**automatic), ratings),
    }, events


def record_results(model, tensor, events):
    arguments = {"users": USERS, "n": 5, "context": TARGET if len(tensor.dims) > 2 else None}
    if not model.keep_history:
        arguments["exclude"] = None
    pairs = events[["user", "item", "action"]].iloc[::200]
    results = {
        "class": type(model).__name__,
        "parameters": repr(model),
        "sweep_count": len(model.history_),
        "arguments": arguments,
        "lists": model.recommend(**arguments).to_dict("list"),
        "pairs": pairs.to_dict("list"),
        "predictions": model.predict(pairs).tolist(),
    }
    if model.keep_history:
        session = events["item"].drop_duplicates().iloc[:3].tolist()
        session = {"item": session, "action": ["view"] * 3, "stars": [5, 4, 1]}
        results["session"] = session | {"time": [str(events["time"].max())] * 3}
        results["session_lists"] = model.recommend_from(
            type(events)(results["session"]), 5, arguments["context"]
        )[["item", "score"]].to_dict("list")
    if isinstance(model, dh.AutoRecommender):
        results["leaderboard"] = model.leaderboard_.index.tolist()
        results["blend"] = model.blend_.to_dict()
    return results


if __name__ == "__main__":
    cases, events = make_cases()
    expected = {}
    for name, (estimator, tensor) in cases.items():
        estimator.fit(tensor).save(OUTPUT_DIRECTORY / f"{name}.zip")
        expected[name] = record_results(dh.load(OUTPUT_DIRECTORY / f"{name}.zip"), tensor, events)
    lines = (f"{json.dumps(name)}: {json.dumps(results)}" for name, results in expected.items())
    (OUTPUT_DIRECTORY / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
