import copy

import numpy as np
import pandas as pd
import pytest
from helpers.reference_scores import (
    RandomRecommender,
    as_tensor,
    assert_top_n,
    compute_context_scores,
    compute_dense_scores,
    make_events,
    mask_pairs,
)

import daskhoals as dh

LOG = make_events()
USERS = list(range(30))
BUY = {"action": "buy"}


@pytest.fixture(scope="module", params=["tucker", "cp with biases"])
def model(request):
    tucker = request.param == "tucker"
    return RandomRecommender(tucker, not tucker).fit(
        as_tensor(LOG, rating=None if tucker else "stars")
    )


@pytest.mark.parametrize(
    ("context", "exclude", "seen_query"),
    [
        (None, None, "user < 0"),
        (None, "context", "user >= 0"),
        (BUY, "context", "action == 'buy'"),
        (BUY | {"device": "desk"}, "context", "action == 'buy' and device == 'desk'"),
        ({"action": {"buy": 1, "cart": 0.3, "view": 0}}, "context", "action != 'view'"),
        ({"action": {"buy": 1, "view": -1}, "device": {"desk": 2}}, "all", "user >= 0"),
        (BUY, {"action": ["cart", "view"], "device": "phone"}, "action!='buy' and device=='phone'"),
    ],
)
def test_lists_match_the_dense_tensor(model, context, exclude, seen_query):
    lists = model.recommend(USERS, 7, context, exclude)
    assert list(lists) == ["user", "item", "score", "rank", "cold"]
    assert_top_n(
        lists, mask_pairs(compute_context_scores(model, LOG, context), LOG.query(seen_query)), 7
    )
    np.testing.assert_allclose(model.predict(lists, context), lists["score"], atol=1e-4)


def test_allowed_banned_and_floor_apply_together(model):
    allowed = [f"i{code:03}" for code in range(0, 70, 2)]
    pairs = make_events(seed=1)[["user", "item"]]
    context = BUY | {"device": "desk"}
    score_matrix = mask_pairs(compute_context_scores(model, LOG, context), pairs)[allowed]
    for action, minimum in ("cart", 0.5), ("view", -1):
        score_matrix = score_matrix.where(
            compute_context_scores(model, LOG, context | {"action": action}) >= minimum
        )
    options = {
        "context": context,
        "exclude": None,
        "items": [*allowed, "unknown"],
        "banned": pd.concat([pairs, pd.DataFrame({"user": [99, 0], "item": ["i000", "no"]})]),
        "floor": {"action": {"cart": 0.5, "view": -1}},
    }
    lists = model.recommend(USERS, 5, **options)
    assert len(lists) > 30
    assert_top_n(lists, score_matrix, 5)
    pd.testing.assert_frame_equal(model.recommend_all(5, **options).compute(), lists, atol=1e-4)


def test_request_frame_sets_the_context_per_row(model):
    requests = pd.DataFrame(
        {"user": [3, 3, 99, 1, 3], "action": ["buy", "view", "buy", None, "buy"]}
    )
    before = requests.copy()
    lists = model.recommend(requests, 4, {"device": "desk"})
    single_results = [
        model.recommend(
            user, 4, {"device": "desk"} | ({} if pd.isna(action) else {"action": action})
        )
        for user, action in requests.to_numpy()
    ]
    expected = pd.concat(single_results, ignore_index=True)
    pd.testing.assert_frame_equal(lists.drop(columns="action"), expected, atol=1e-4)
    assert lists["action"][::4].tolist()[:3] == ["buy", "view", "buy"]
    pd.testing.assert_frame_equal(requests, before)


def test_predict_keeps_the_index_and_matches_every_cell(model):
    frame = LOG.set_axis(np.arange(len(LOG))[::-1] // 2)
    codes = [pd.factorize(LOG[dim], sort=True)[0] for dim in model.factors_]
    scores = model.predict(frame.rename(columns=str.upper))
    assert scores.index.equals(frame.index)
    np.testing.assert_allclose(scores, compute_dense_scores(model)[tuple(codes)], atol=1e-4)


def test_multithreaded_request_returns_the_correct_list_per_user(model):
    users = np.random.default_rng(0).integers(-1, 30, 4000)
    expected_by_user = model.recommend([*USERS, -1], 1).set_index("user")
    lists = model.recommend(users, 1)
    assert lists["item"].tolist() == expected_by_user["item"][users].tolist()
    assert (lists["cold"] == (users < 0)).all()


def test_result_is_a_regular_dataframe(model):
    timestamps = pd.date_range("2024-01-01", periods=2, tz="UTC")
    lists = model.recommend(
        pd.DataFrame({"user": timestamps, "action": pd.Categorical(["buy"] * 2)})
    )
    pd.testing.assert_frame_equal(lists, pd.DataFrame(dict(lists.items())))
    lists.loc[0, "item"], lists.columns.name = "changed", "changed"
    again = model.recommend(pd.DataFrame({"user": timestamps, "action": "buy"}))
    assert "changed" not in [*again["item"], again.columns.name]


def test_a_users_scores_do_not_depend_on_the_batch(model):
    single_results = pd.concat([model.recommend(user) for user in USERS], ignore_index=True)
    pd.testing.assert_frame_equal(single_results, model.recommend(USERS), check_exact=True)


def test_empty_request_returns_an_empty_frame(model):
    for lists in (
        model.recommend([]),
        model.recommend(LOG[:0]),
        model.recommend([1], items=[]),
        model.predict(LOG[:0]),
    ):
        assert len(lists) == 0


def test_arguments_are_not_mutated(model):
    arguments = [[2, 1], 3, {"action": {"buy": 1}}, {"action": ["buy"]}, ["i001"], ["i002", "i001"]]
    before = copy.deepcopy(arguments)
    model.recommend(*arguments)
    assert arguments == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": {"action": "gift"}}, r"'gift'.*\['buy', 'cart', 'view'\]"),
        ({"context": {"mood": "sad"}}, r"'mood'.*\['action', 'device'\]"),
        ({"context": "buy"}, "by mode"),
        ({"context": {"action": {"buy": np.nan}}}, "finite"),
        ({"context": {"action": {"buy": 0}}}, "weight"),
        ({"context": {"action": [["buy"]]}}, "level"),
        ({"exclude": "seen"}, "'context', 'all'"),
        ({"exclude": ["i001"]}, "banned="),
        ({"exclude": {"action": "gift"}}, "'gift'"),
        ({"n": 0}, "at least 1"),
        ({"n": 2.5}, "2.5"),
        ({"floor": {"action": 7}}, "by mode and level"),
        ({"floor": {"action": {"buy": "7"}}}, "number"),
        ({"banned": pd.DataFrame({"item": ["i001"]})}, "no column 'user'"),
        ({"banned": [(1, "i001")]}, "flat list"),
        ({"users": pd.DataFrame({"user": [1], "action": ["gift"]})}, "'gift'"),
        ({"users": None}, "list of ids"),
    ],
)
def test_invalid_request_raises_input_error(model, options, message):
    with pytest.raises(dh.InputError, match=message):
        model.recommend(**{"users": [1]} | options)


def test_without_history_only_exclusion_raises():
    tensor = as_tensor(LOG, npartitions=3)
    with_history, without_history = (
        RandomRecommender(keep_history=keep).fit(tensor) for keep in (True, False)
    )
    with pytest.raises(dh.InputError, match="exclude=None"):
        without_history.recommend([1])
    lists = [
        model.recommend([1, 99], context=BUY, exclude=None)
        for model in (with_history, without_history)
    ]
    pd.testing.assert_frame_equal(*lists)
