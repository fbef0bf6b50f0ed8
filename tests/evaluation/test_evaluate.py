"""Tests of ``evaluate`` against rankings rebuilt from ``predict``."""

import copy
import dataclasses

import numpy as np
import pandas as pd
import pytest
from scipy.stats import rankdata
from sklearn.metrics import mean_absolute_error, ndcg_score, roc_auc_score, root_mean_squared_error

import daskhoals as dh
from daskhoals.evaluation import full_ranking, pointwise_metrics, ranking_metrics
from daskhoals.model.actions import Head
from daskhoals.signals.baseline import WeightedHistory

BUY = {"action": "buy"}


def make_tensor(rows, **options):
    columns = ["user", "item", "action", "value"][: len(rows[0])]
    frame = pd.DataFrame(rows, columns=columns)
    return dh.from_dataframe(frame, context=columns[2:3], **options)


@pytest.fixture(scope="module")
def split():
    tensor = dh.from_dataframe(dh.shop_log(60, 70, 20), context="action", npartitions=3)
    return dh.data.split_cells(tensor, 0.3)


@pytest.fixture(scope="module")
def model(split):
    return dh.HOSVD(rank=(6, 6, 2)).fit(split[0])


def iterate_rankings(model, train, test, by, exclude_all=False):
    """Yield the candidates' scores and held-out values for each query."""
    train, test = train.to_pandas(), test.to_pandas()
    for key, holdout in test[test.user.isin(train.user)].groupby(by):
        key = dict(zip(by, key))
        history = train[train.user == key["user"]]
        history = (
            history
            if exclude_all or "action" not in key
            else history[history.action == key["action"]]
        )
        items = np.setdiff1d(train.item, history.item)
        values = holdout.groupby("item")[holdout.columns[-1]].sum().reindex(items, fill_value=0)
        if values.any():
            yield model.predict(pd.DataFrame({"item": items, **key})).to_numpy(), values.to_numpy()


@pytest.mark.parametrize("popular", [False, True], ids=["distinct", "tied"])
@pytest.mark.parametrize(
    ("by", "options"),
    [
        (["user", "action"], {}),
        (["user", "action"], {"exclude": "all"}),
        (["user"], {"context": {}}),
    ],
)
def test_metrics_match_scikit_learn_and_scipy(split, model, popular, by, options):
    model = dh.MostPopular().fit(split[0]) if popular else model
    lists = list(iterate_rankings(model, *split, by, "exclude" in options))

    all_metrics = dh.evaluate(model, split[1], 5, "all", unseen="skip", **options)
    top_n_metrics = dh.evaluate(model, split[1], 5, unseen="skip", **options)

    ndcg = np.mean([ndcg_score([values > 0], [scores], k=5) for scores, values in lists])
    auc = np.mean([roc_auc_score(values > 0, scores) for scores, values in lists])
    rank = sum(
        values @ (rankdata(-scores) - 1) / (len(scores) - 1) for scores, values in lists
    ) / sum(values.sum() for _, values in lists)
    assert [all_metrics["ndcg"], all_metrics["auc"], all_metrics["rank"]] == pytest.approx(
        [ndcg, auc, 100 * rank], rel=1e-3
    )
    assert dict(top_n_metrics) == pytest.approx({name: all_metrics[name] for name in top_n_metrics})


def test_metrics_match_trec_eval_on_recommendations(split, model):
    pytrec_eval = pytest.importorskip("pytrec_eval")
    holdout = split[1].select(BUY).to_pandas()
    relevance = {
        str(user): dict.fromkeys(map(str, rows.item), 1) for user, rows in holdout.groupby("user")
    }
    lists = model.recommend(holdout.user.unique(), n=10, context=BUY)
    run = {
        str(user): dict(zip(map(str, rows.item), -1.0 * rows["rank"]))
        for user, rows in lists.groupby("user")
    }
    names = {"hit_rate": "success_10", "precision": "P_10", "recall": "recall_10"}
    names |= {"ndcg": "ndcg_cut_10", "map": "map_cut_10", "mrr": "recip_rank"}
    trec = pd.DataFrame(
        pytrec_eval.RelevanceEvaluator(relevance, set(names.values())).evaluate(run)
    ).T

    result = dh.evaluate(model, split[1], context=BUY)

    np.testing.assert_allclose(result.per_user[list(names)], trec[list(names.values())], atol=1e-9)
    assert result["coverage"] == lists.item.nunique() / split[0].to_pandas().item.nunique()
    assert result.counts["users"] == len(relevance)
    assert result["ndcg"] == pytest.approx(dh.evaluate(model, split[1]).by("action").ndcg["buy"])


@pytest.mark.parametrize("relevant", "abcd")
def test_tied_scores_give_expectation_over_random_orders(relevant):
    model = dh.MostPopular().fit(make_tensor([("v", item) for item in "abcd"] + [("u", "e")]))
    result = dh.evaluate(model, make_tensor([("u", relevant)]), k=2)
    expected = {"precision": 0.25, "recall": 0.5, "ndcg": 0.407732}
    assert {name: result[name] for name in expected} == pytest.approx(expected, abs=1e-6)


def test_constant_scores_give_random_baseline():
    model = dh.MostPopular().fit(make_tensor([("v", item) for item in range(500)]))
    result = dh.evaluate(model, make_tensor([("u", 0), ("w", 499)]), metrics="all")
    assert [result["hit_rate"], result["auc"], result["rank"]] == pytest.approx([0.02, 0.5, 50])
    assert dh.evaluate(model, make_tensor([("u", 0)]))["hit_rate"] == pytest.approx(0.02)


@pytest.mark.parametrize("context", [None, {}])
def test_repeated_test_rows_count_once(context):
    rows = [(user, item, "buy") for user, items in enumerate(["abc", "ab", "a"]) for item in items]
    model = dh.MostPopular().fit(make_tensor([*rows, (0, "a", "view")]))
    holdout = [(9, "a", "buy"), (9, "a", "buy"), (9, "b", "buy")] + [(9, "a", "view")] * (
        context == {}
    )
    result = dh.evaluate(model, make_tensor(holdout), k=3, context=context)
    assert [result["precision"], result["recall"], result["ndcg"]] == pytest.approx([2 / 3, 1, 1])
    assert max(result.values()) <= 1


def test_unseen_labels_are_counted():
    model = dh.MostPopular().fit(make_tensor([(1, "a", "buy"), (2, "a", "buy"), (2, "b", "buy")]))
    test = make_tensor(
        [("1", "b", "buy"), ("zed", "a", "buy"), ("2", "z", "buy"), ("1", "b", "gift")]
    )

    with_unseen = dh.evaluate(model, test, 1, ["hit_rate", "auc", "rank", "rmse"])
    without_unseen = dh.evaluate(model, test, 1, unseen="skip")

    assert np.isfinite(list(with_unseen.values())).all()
    assert (with_unseen["hit_rate"], without_unseen["hit_rate"]) == (0.75, 1)
    assert [with_unseen.counts[f"unseen_{mode}_rows"] for mode in ("user", "item", "level")] == [
        1,
        1,
        1,
    ]
    assert (
        with_unseen.counts["users"],
        without_unseen.counts["users"],
        without_unseen.counts["rows"],
    ) == (3, 1, 4)


def test_user_after_time_split_is_unseen():
    log = pd.DataFrame({"user": [*"uuuvvv"], "item": [*"abcadd"], "time": [1, 2, 3, 7, 8, 9]})
    train, test = dh.data.split_by_time(dh.from_dataframe(log, time="time"), 5)
    result = dh.evaluate(dh.MostPopular().fit(train), test, k=3)
    assert (result.counts["unseen_user_rows"], result.counts["unseen_item_rows"]) == (2, 1)
    assert result["recall"] == 0.5


def test_filtered_cells_count_as_excluded_not_as_misses():
    rows = [(user, item) for user, items in enumerate(["abcd", "abc", "ab", "a"]) for item in items]
    model = dh.MostPopular().fit(make_tensor(rows))
    test = make_tensor([(3, "a"), (3, "b"), (3, "d"), (3, "new")])
    pairs = pd.DataFrame({"user": [3, 3], "item": ["b", "c"]})

    def compute_recall_and_excluded_count(**options):
        result = dh.evaluate(model, test, 1, ["recall", "auc"], **options)
        assert result["recall"] == dh.evaluate(model, test, 1, **options)["recall"]
        return result["recall"], result.counts["excluded_rows"]

    assert compute_recall_and_excluded_count(exclude=None) == (1 / 4, 0)
    assert compute_recall_and_excluded_count() == (1 / 3, 1)
    assert compute_recall_and_excluded_count(items=["c", "d"]) == (0, 3)
    assert compute_recall_and_excluded_count(banned=["b", "c", "new"]) == (1, 3)
    assert (
        compute_recall_and_excluded_count(banned=pairs)
        == compute_recall_and_excluded_count(banned=dh.from_dataframe(pairs))
        == (1 / 2, 2)
    )


def test_flattened_model_accepts_test_set_with_context(split):
    train, test = split
    flat = dh.MostPopular().fit(train.flatten())
    result = dh.evaluate(flat, test, context=BUY, exclude=None, banned=train.select(BUY))
    bought = train.select(BUY).to_pandas()
    expected = dh.evaluate(flat, test.select(BUY).flatten(), exclude=None, banned=bought)
    assert dict(result) == dict(expected)


def test_dataframe_is_read_with_training_schema_and_not_modified(split, model):
    frame = split[1].select(BUY).to_pandas()[["item", "user"]].astype(str)
    before, cutoffs = frame.copy(deep=True), [3, 1000]

    result = dh.evaluate(model, frame, cutoffs, ["recall", "ndcg@7"], context=BUY)

    expected = [
        dh.evaluate(model, split[1], k, context=BUY)[name]
        for k, name in [(3, "recall"), (1000, "recall"), (7, "ndcg")]
    ]
    assert dict(result) == pytest.approx(dict(zip(["recall@3", "recall@1000", "ndcg@7"], expected)))
    assert frame.equals(before) and cutoffs == [3, 1000]


def test_rating_errors_match_scikit_learn(monkeypatch):
    monkeypatch.setattr(pointwise_metrics, "PREDICTION_CHUNK_SIZE", 50)
    rng = np.random.default_rng(0)
    rows = rng.integers([0, 0, 0, 0], [30, 20, 2, 6], size=(500, 4)).tolist()
    train, test = dh.data.split_pairs(make_tensor(rows, rating="value"), 0.3)
    model, holdout = dh.HOSVD(3, absent="mean").fit(train), test.to_pandas()

    result = dh.evaluate(model, test)

    pair = holdout.value, model.predict(holdout)
    expected = {"rmse": root_mean_squared_error(*pair), "mae": mean_absolute_error(*pair)}
    assert dict(result) == pytest.approx(expected)
    thresholded = dh.evaluate(model, holdout[holdout.value >= 4], metrics="ndcg")
    assert dh.evaluate(model, test, metrics="ndcg", threshold=4)["ndcg"] == thresholded["ndcg"]


def test_zero_implicit_value_is_not_relevant():
    model = dh.MostPopular().fit(make_tensor([(0, "a", "x", 1), (0, "b", "x", 1)], value="value"))
    test = make_tensor([(1, "a", "x", 2), (1, "b", "x", 0), (2, "b", "x", -1)], value="value")
    result = dh.evaluate(model, test, k=2)
    assert (result["precision"], result.counts["users"]) == (0.5, 1)


def test_paper_protocol_matches_pandas_ranks(split):
    model = dh.MostPopular().fit(split[0])
    holdout = split[1].to_pandas()
    wide = holdout.pivot_table(holdout.columns[-1], ["user", "item"], "action", fill_value=0)

    table = dh.evaluate(model, split[1], protocol="paper").by("action")

    for action, values in wide.items():
        pairs = values.index.to_frame(index=False).assign(action=action)
        scores = model.predict(pairs).groupby(pairs.user)
        for name, ties in ("rank", "min"), ("rank_averaged", "average"):
            percentiles = (scores.rank(ties, ascending=False) - 1) / scores.transform("size")
            assert table[name][action] == pytest.approx(
                100 * np.average(percentiles, weights=values)
            )


def test_sample_selects_same_users_for_every_model(split, model):
    full = dh.evaluate(model, split[1]).per_user
    sampled = dh.evaluate(model, split[1], sample=20).per_user
    other = dh.evaluate(dh.MostPopular().fit(split[0]), split[1], sample=20).per_user
    assert len(sampled) == 20 and sampled.index.equals(other.index)
    pd.testing.assert_frame_equal(sampled, full.loc[sampled.index])
    assert not sampled.index.equals(dh.evaluate(model, split[1], sample=20, seed=1).per_user.index)


@pytest.mark.parametrize("backend", ["threads", "cluster"])
def test_tasks_and_batches_do_not_change_the_result(split, model, backend, request, monkeypatch):
    test = pd.concat(
        [split[1].to_pandas(), pd.DataFrame({"user": [-1], "item": 3, "action": "buy"})]
    )
    test, options = test.iloc[:, :3], {"metrics": "all", "banned": split[0].select(BUY)}
    expected = dh.evaluate(model, test, **options)
    for module, limit, size in (
        (full_ranking, "MAX_TASK_QUERIES", 25),
        (ranking_metrics, "MAX_LIST_ENTRIES", 100),
        (ranking_metrics, "MAX_SCORE_ENTRIES", 200),
    ):
        monkeypatch.setattr(module, limit, size)
    if backend == "cluster":
        request.getfixturevalue("client")

    result = dh.evaluate(model, test, **options)

    pd.testing.assert_frame_equal(result.per_user, expected.per_user)
    assert (result["coverage"], result.counts) == (expected["coverage"], expected.counts)


def test_metrics_with_a_sparse_signal_match_predictions_on_cluster(split, model, client):
    adjusted, signal = copy.copy(model), WeightedHistory(recency=0, n_neighbors=None)
    head = Head({"factors": np.float32([0.5]), signal.name: np.float32([1])})
    adjusted.model_ = dataclasses.replace(
        model.model_, signals=(*model.model_.signals, signal), heads={("period", ()): head}
    )
    lists = iterate_rankings(adjusted, *split, ["user", "action"])
    expected = np.mean([ndcg_score([values > 0], [scores], k=10) for scores, values in lists])
    for metrics in "ndcg", "all":
        result = dh.evaluate(adjusted, split[1], metrics=metrics, unseen="skip")
        assert result["ndcg"] == pytest.approx(expected)
    assert expected > dh.evaluate(model, split[1])["ndcg"]


@pytest.mark.parametrize("exclude", ["context", "all", BUY, None], ids=str)
def test_multi_context_search_matches_separate_searches(exclude, monkeypatch):
    log = dh.shop_log(40, 70, 30).compute()
    options = {"context": ["action", "time.weekday"], "time": "time"}
    train, test = dh.data.split_cells(dh.from_dataframe(log, **options), 0.3)
    model = dh.HOSVD((6, 6, 2, 3)).fit(train).forget([0, 1])
    options = {"metrics": "all", "exclude": exclude, "banned": log.iloc[::9, :2]}

    monkeypatch.setattr(full_ranking, "MAX_SEPARATE_CONTEXTS", 1)
    combined = dh.evaluate(model, test, **options)
    monkeypatch.setattr(full_ranking, "MAX_SEPARATE_CONTEXTS", 100)
    separate = dh.evaluate(model, test, **options)

    assert separate.counts["unseen_user_rows"]
    assert combined.counts == separate.counts
    pd.testing.assert_frame_equal(combined.by(), separate.by())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "k is 0"),
        ({"k": []}, "k is"),
        ({"metrics": "f1"}, "not a metric"),
        ({"metrics": []}, "not a metric"),
        ({"metrics": "auc@5"}, "cutoff"),
        ({"metrics": "ndcg", "protocol": "paper"}, "not a metric"),
        ({"protocol": "sampled"}, "'catalogue', 'paper'"),
        ({"protocol": "paper", "items": [1]}, "Omit banned"),
        ({"context": "buy"}, "levels by mode"),
        ({"context": {"action": "gift"}}, "not a level"),
        ({"context": {"mood": "sad"}}, "not a context mode"),
        ({"exclude": "seen"}, "exclude is"),
        ({"unseen": True}, "unseen is"),
        ({"sample": 0.5}, "sample is"),
        ({"threshold": "high"}, "threshold is"),
        ({"threshold": 1e6}, "No test cell"),
        ({"items": []}, "No test cell"),
    ],
)
def test_invalid_options_raise_input_error(split, model, options, message):
    with pytest.raises(dh.InputError, match=message):
        dh.evaluate(model, split[1], **options)


def test_invalid_models_and_test_sets_raise_input_error(split, model):
    with pytest.raises(dh.InputError, match="exclude=None"):
        dh.evaluate(model, split[0])
    with pytest.raises(dh.InputError, match="keep_history"):
        dh.evaluate(dh.MostPopular(keep_history=False).fit(split[0]), split[1])
    with pytest.raises(dh.InputError, match="fitted estimator"):
        dh.evaluate(split[1], model)
    with pytest.raises(dh.InputError, match="fit"):
        dh.evaluate(dh.MostPopular(), split[1])
    with pytest.raises(dh.InputError, match="action"):
        dh.evaluate(model, pd.DataFrame({"user": [1], "item": [2]}))
    with pytest.raises(dh.InputError):
        dh.evaluate(model, "test.csv")
