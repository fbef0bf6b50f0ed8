"""Random sequences of changes and requests, with the shipped constants, against a pandas log.

A small model is compacted by almost every update, and all its items are due to be solved. A large
one accumulates user segments and item patches, and its popular items are rarely due.
"""

import copy
import io
import re
import tempfile
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers.model_files import read_members
from helpers.reference_scores import assert_top_n, mask_pairs
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

import daskhoals as dh
from daskhoals.model.construction import count_statistics

HOALS = {"rank": 4, "n_iter": 2}
# The estimator, the options of the reader, and whether the tensor has attribute tables.
KINDS = {
    "times": (dh.HOALS(**HOALS), {"time": "time", "value": "amount"}, True),
    "no times": (dh.HOALS(**HOALS), {}, True),
    "ratings": (dh.HOALS(**HOALS, regularization=1.0), {"rating": "stars"}, True),
    "half_life": (dh.HOALS(**HOALS, half_life="20D"), {"time": "time"}, False),
    "ItemKNN": (dh.ItemKNN(n_neighbors=10), {"time": "time"}, False),
    "MostPopular": (dh.MostPopular(), {"value": "amount"}, False),
}
SIZES = {"small": (40, 30, 400), "large": (6000, 200, 10_000)}  # Users, items and events.
# The first example only repeats the simplest rule. Raise max_examples for a longer search.
SETTINGS = settings(
    max_examples=2,
    stateful_step_count=8,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
START, CELL = pd.Timestamp("2024-01-01", tz="UTC"), ["user", "item", "action", "device"]
UNKNOWN_USER = "unknown user"
SEEDS = st.integers(0, 2**16)


def name_users(numbers):
    return [f"user-{number:05}" for number in numbers]


def make_events(rng, count, user_count, item_count, start, duration):
    """Return events of even users and items, so that odd ones sort between them."""
    return pd.DataFrame(
        {
            "user": name_users(2 * rng.integers(user_count, size=count)),
            "item": 2 * (item_count * rng.random(count) ** 3).astype(int),
            "action": rng.choice(["view", "cart", "buy"], count, p=[0.6, 0.2, 0.2]),
            "device": "desk",
            "amount": rng.choice([1.0, 3.0, -1.0], count, p=[0.85, 0.1, 0.05]),
            "stars": rng.integers(1, 6, count).astype(float),
            "time": start + (pd.Timedelta(duration) * rng.random(count)),
        }
    )


def describe_items(items):
    return pd.DataFrame({"item": items, "brand": [f"brand {item % 7}" for item in items]})


def describe_users(users):
    return pd.DataFrame({"user": users, "segment": [f"segment {user[-2]}" for user in users]})


@cache
def fit_model(kind, size):
    (estimator, options, has_tables), (user_count, item_count, count) = KINDS[kind], SIZES[size]
    log = make_events(np.random.default_rng(0), count, user_count, item_count, START, "60D")
    log.loc[(log.index % 3 == 0) & (log["action"] == "view"), "device"] = "phone"
    tensor = dh.from_dataframe(log, context=["action", "device"], npartitions=2, **options)
    if has_tables:
        users = log["user"].unique()[::2]
        tensor = tensor.with_features(describe_items(log["item"].unique()), describe_users(users))
    return copy.copy(estimator).fit(tensor), log


def get_score_matrix(model, users, context):
    lists = model.recommend(users, 10_000, context, exclude=None)
    return lists.pivot(index="user", columns="item", values="score")


def assert_same_scores(actual, expected):
    assert all(map(pd.Index.equals, actual.axes, expected.axes))
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)


class ModelMachine(RuleBasedStateMachine):
    """Applies each change to a model and to its log, and then compares the two."""

    def __init__(self, kind, size):
        super().__init__()
        model, self.log = fit_model(kind, size)
        self.model, self.kind, self.size = copy.copy(model), kind, size
        self.users = set(self.log["user"].tolist())
        self.changed_users, self.has_brands = self.log["user"][:2].tolist(), KINDS[kind][2]
        self.directory = tempfile.TemporaryDirectory()

    def teardown(self):
        self.directory.cleanup()

    @rule(
        seed=SEEDS,
        counts=st.lists(st.sampled_from([1, 3, 30, 600]), min_size=1, max_size=3),
        changes=st.sets(st.sampled_from(["user", "item", "action", "device", "combination"])),
    )
    def add_events(self, seed, counts, changes):
        rng = np.random.default_rng(seed)
        for count in counts:
            start = self.log["time"].max() - pd.Timedelta("1h")
            events = make_events(rng, count, *SIZES[self.size][:2], start, "3h")
            values = {
                "user": name_users([2 * rng.integers(50) + 1])[0],
                "item": 2 * rng.integers(50) + 1,
                "action": rng.choice(["add", "share"]),
                "device": rng.choice(["car", "watch"]),
            }
            for column in sorted(changes & set(values)):
                events.loc[rng.integers(count), column] = values[column]
            if "combination" in changes:
                events.loc[0, ["action", "device"]] = "buy", "phone"
            self.model.update(events)
            self.log = pd.concat([self.log, events], ignore_index=True)
            self.users |= set(events["user"])
            self.changed_users = [events["user"].iloc[0], *self.changed_users[:1]]
        self.check_model(rng)

    @rule(seed=SEEDS, count=st.sampled_from([1, 5, 60]), has_users=st.booleans())
    def assign_attributes(self, seed, count, has_users):
        rng = np.random.default_rng(seed)
        items = describe_items(rng.choice(2 * SIZES[self.size][1], count, replace=False))
        users = describe_users(name_users(rng.choice(100, count, replace=False)))
        self.model.update(item_features=items, user_features=users if has_users else None)
        self.has_brands = True
        if has_users:
            self.users |= set(users["user"])
            self.changed_users = [users["user"][0], *self.changed_users[:1]]
        self.check_model(rng)

    @rule(seed=SEEDS, count=st.sampled_from([0, 3]))
    def forget_users(self, seed, count):
        rng = np.random.default_rng(seed)
        users = {
            self.changed_users[0],
            *self.log["user"].sample(count, random_state=rng),
        } & self.users
        self.model.forget(sorted(users))
        self.log = self.log[~self.log["user"].isin(users)]
        self.users -= users
        self.check_model(rng)
        self.model.save(file := io.BytesIO())
        content = read_members(file)
        stored_users = {match.decode() for match in re.findall(rb"user-\d{5}", content)}
        assert stored_users == self.users

    @rule(seed=SEEDS, mmap=st.booleans())
    def save_and_load(self, seed, mmap):
        users, context = self.draw_request(np.random.default_rng(seed))
        self.model.save(path := Path(self.directory.name) / "model.zip")
        loaded = dh.load(path, mmap=mmap)
        assert_same_scores(*(get_score_matrix(m, users, context) for m in (loaded, self.model)))
        assert loaded.summary() == self.model.summary()
        self.model = loaded

    @rule(seed=SEEDS)
    def warm_up(self, seed):
        users, context = self.draw_request(np.random.default_rng(seed))
        expected = get_score_matrix(self.model, users, context)
        assert_same_scores(get_score_matrix(self.model.warm_up(), users, context), expected)

    @rule()
    def recommend_for_unknown_user(self):
        assert self.model.recommend(UNKNOWN_USER, 3)["cold"].tolist() == [True] * 3

    def draw_request(self, rng):
        user = self.log["user"].iloc[rng.integers(len(self.log))]
        users = sorted({*self.changed_users, user, UNKNOWN_USER})
        action, device = self.log[["action", "device"]].iloc[rng.choice([-1, 0, 1, 2])]
        contexts = [None, {"action": action}, {"action": action, "device": device}]
        return users, [*contexts, {"action": {"buy": 1, "view": 0.3}}][rng.integers(4)]

    def check_model(self, rng):
        self.check_counts()
        users, context = self.draw_request(rng)
        scores = get_score_matrix(self.model, users, context)
        assert np.isfinite(scores).all(axis=None)
        assert set(scores) >= set(self.log["item"].unique())
        compacted = copy.copy(self.model)
        compacted.model_ = self.model.model_.compacted
        assert_same_scores(get_score_matrix(compacted, users, context), scores)
        self.check_scores(scores, context, rng)
        self.check_other_requests(compacted, scores, context, rng)

    def check_counts(self):
        model, cells = self.model.model_, self.log.drop_duplicates(CELL)
        summary = self.model.summary()
        assert (summary["user_count"], summary["cell_count"]) == (len(self.users), len(cells))
        assert model.user_ids.labels.tolist() == sorted(self.users)
        for mode, counts in ("user", model.user_counts), ("item", model.item_counts):
            expected = cells[mode].value_counts().reindex(model.labels[mode], fill_value=0)
            np.testing.assert_array_equal(counts, expected)
        for mode in CELL[2:]:
            assert model.levels[mode].tolist() == sorted(cells[mode].unique())
        recounted = count_statistics(model.cells, model.signals, model.scope)
        for name, statistics in model.items.statistics.items():
            np.testing.assert_allclose(statistics, recounted[name], rtol=1e-3, atol=1e-5)
        if self.kind == "MostPopular":
            views = self.log.query("action == 'view' and device == 'desk'")
            is_positive = views.groupby(["item", "user"])["amount"].sum() > 0
            expected = is_positive.groupby("item").sum() / cells["user"].nunique()
            context = {"action": "view", "device": "desk"}
            actual = get_score_matrix(self.model, [UNKNOWN_USER], context).iloc[0]
            np.testing.assert_allclose(actual, expected.reindex(actual.index).fillna(0), atol=1e-6)

    def check_scores(self, scores, context, rng):
        """Compare the full ranking `scores` with every other way to compute a score."""
        model, users = self.model, scores.index.tolist()
        own_items = self.log[self.log["user"].isin(users)]
        unseen = mask_pairs(scores, own_items[["user", "item"]].drop_duplicates())
        assert_top_n(model.recommend(users, 5, context, exclude="all"), unseen, 5)
        user = self.changed_users[0]
        assert_top_n(model.recommend(user, 5, context, exclude=None), scores.loc[[user]], 5)

        fitted = model.model_
        user_data, codes = fitted.get_users(users)
        is_cold = user_data.is_cold(codes)
        scorer = fitted.get_scorer(fitted.contexts.parse_context(context))
        dense = scorer.compute_score_matrix(user_data, codes[~is_cold])[:, fitted.known_items]
        np.testing.assert_allclose(dense, scores[~is_cold], rtol=1e-3, atol=1e-4)

        # For ratings, a cold user's list is by popularity, and a prediction is a rating.
        pairs = (scores[~is_cold] if fitted.predicts_ratings else scores).stack()
        predicted = model.predict(pairs.index.to_frame(index=False), context)
        np.testing.assert_allclose(predicted, pairs, rtol=1e-3, atol=1e-4)
        for index in rng.permutation(len(pairs))[:2]:
            total = model.explain(*pairs.index[index], context)["contribution"].sum()
            assert total == pytest.approx(pairs.iloc[index], rel=1e-3, abs=1e-4)

    def check_other_requests(self, compacted, scores, context, rng):
        """Make two of the other requests, whose scores must not depend on the compaction."""
        users, item, events = scores.index.tolist(), self.log["item"].iloc[-1], self.log[-3:]
        known_user = events["user"].iloc[0]
        requests = [
            lambda m: m.recommend_from(events, 5, context),
            lambda m: m.recommend_from(events[-1:].drop(columns="user"), 5, context),
            lambda m: m.recommend_from(events[:1].assign(action="cart", device="phone"), 5),
            lambda m: m.recommend(users, 5, context, only="all", exclude=None),
            lambda m: m.likeliest_users(item, 5, context),
            lambda m: m.related_items(item, 5),
            lambda m: m.item_vectors(context or {}),
            lambda m: m.query_vectors([known_user], context),
        ]
        if self.model.model_.has_factors:
            requests.append(lambda m: m.similar_items(item, 5))
        if self.has_brands:
            requests.append(lambda m: m.recommend(users, 5, context, max_per={"brand": 1}))
        if self.size == "small":
            requests.append(lambda m: m.recommend_all(2, context).compute())
        for index in rng.permutation(len(requests))[:2]:
            actual, expected = (
                requests[index](model).select_dtypes("floating").reset_index(drop=True)
                for model in (self.model, compacted)
            )
            assert_same_scores(actual, expected)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("kind", KINDS)
def test_random_changes_and_requests_agree_with_the_log(kind, size):
    @seed(zlib.crc32(f"{kind} {size}".encode()))
    def create_machine():
        return ModelMachine(kind, size)

    run_state_machine_as_test(create_machine, settings=SETTINGS)


def test_one_event_on_a_popular_item_of_a_large_model_with_times():
    log = make_events(np.random.default_rng(0), 180_000, 20_000, 1000, START, "60D")
    model = dh.HOALS(**HOALS).fit(dh.from_dataframe(log, context="action", time="time"))
    assert model.summary()["cell_count"] > 150_000
    model.warm_up()
    rows = [model.model_.items.factor[0]]
    for user in name_users([1, 3, 5]):
        model.update(log[:1].assign(user=user, item=0, time=log["time"].max()))
        rows.append(model.model_.items.factor[0])
        scores = get_score_matrix(model, [user, UNKNOWN_USER], None)
        assert_top_n(model.recommend([user, UNKNOWN_USER], 10, exclude=None), scores, 10)
    # The item is due at most once, so at least two of the updates solve no item.
    assert len(np.unique(rows, axis=0)) <= 2


@pytest.mark.parametrize(
    ("kind", "mode", "is_in_fit"),
    [("times", "action", True), ("times", "device", False), ("ratings", "action", True)],
)
def test_a_level_of_an_erased_user_is_not_in_the_file(kind, mode, is_in_fit, tmp_path):
    (estimator, options, _), log = KINDS[kind], fit_model(kind, "small")[1]
    private = log[:3].assign(**{"user": "erased user", mode: "private level"})
    events = pd.concat([log, private]) if is_in_fit else log
    model = copy.copy(estimator).fit(dh.from_dataframe(events, context=CELL[2:], **options))
    model.update(private).save(path := tmp_path / "model.zip")
    assert b"private level" in read_members(path)

    model.forget("erased user").save(path)

    assert b"private level" not in read_members(path)
    assert "private level" not in str(model.summary())
    users = [*log["user"][:3], UNKNOWN_USER]
    assert_same_scores(*(get_score_matrix(m, users, None) for m in (dh.load(path), model)))
