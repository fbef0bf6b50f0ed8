"""The automatic rank, alpha and level weights of the default method."""

import numpy as np
import pandas as pd
import pytest

import daskhoals as dh
from daskhoals.als import auto_parameters
from daskhoals.als.hierarchical import _make_level_contrasts
from daskhoals.kernels.unfoldings import apply_objective_weights


def make_log(history_lengths, item_count=900):
    """Users with histories of the given lengths, whose items are distinct and equally popular."""
    users = np.repeat(np.arange(len(history_lengths)), history_lengths)
    return pd.DataFrame({"user": users, "item": np.arange(len(users)) % item_count})


def compute_level_weights(counts, balance, item_count=200):
    events = make_log([1] * sum(counts), item_count)
    events["action"] = np.repeat(np.arange(len(counts)), counts)
    tensor = dh.from_dataframe(events, context="action")
    return np.array(auto_parameters.compute_inverse_frequency_weights(tensor, balance)[0])


@pytest.mark.parametrize(("history_length", "expected_rank"), [(1, 64), (2, 128), (10, 256)])
def test_rank_grows_with_the_entries_per_row(history_length, expected_rank):
    tensor = dh.from_dataframe(make_log([history_length] * 5000))
    assert auto_parameters.choose_factor_rank(tensor, True, True) == expected_rank


def test_warm_start_keeps_the_automatic_rank_when_the_log_grows():
    model = dh.HOALS(warm_start=True, n_iter=2)
    assert model.fit(dh.from_dataframe(make_log([1] * 300, 300))).rank_ == (32, 32)
    assert model.fit(dh.from_dataframe(make_log([5] * 300, 300))).rank_ == (32, 32)


@pytest.mark.parametrize(
    ("user_counts", "expected"),
    [
        ([1, 1, 0], 16),
        ([1, 1, 1, 2], 5.6),
        ([5, 7, 0], 1),
        ([1] * 9 + [71], 2),
        ([1] * 9 + [500], 1),
    ],
)
def test_short_history_multiplier(user_counts, expected):
    multiplier = auto_parameters.compute_short_history_multiplier(np.array(user_counts))
    assert multiplier == pytest.approx(expected)


@pytest.mark.parametrize("method", ["parallel", "direct", "slices"])
def test_short_histories_raise_only_the_alpha_of_the_default_method(method):
    tensor = dh.from_dataframe(make_log([1, 1, 1, 2] * 20, 10))
    expected = 1.8 / np.sqrt(10 / 80)
    assert auto_parameters.choose_alpha(tensor, method) == pytest.approx(expected)
    assert auto_parameters.choose_alpha(tensor, "auto") == pytest.approx(5.6 * expected)


def test_automatic_level_weights_are_limited_and_average_one():
    counts = [40_000, 10_000, 1_800, 4]
    weights = compute_level_weights(counts, None)
    assert np.average(weights, weights=counts) == pytest.approx(1)
    assert weights / weights[0] == pytest.approx([1, 2, 3, 1], abs=0.03)


def test_a_level_with_few_entries_per_item_gets_no_extra_weight():
    assert compute_level_weights([9000, 1000], None, 10_000) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("npartitions", [1, 3])
def test_a_context_mode_changes_neither_the_parameters_nor_the_confidence_of_a_pair(npartitions):
    events = dh.shop_log(300, 3000, 6).compute()
    tensor = dh.from_dataframe(events, context="action", npartitions=npartitions)

    def describe_fit(tensor):
        model = dh.HOALS(n_iter=1).fit(tensor)
        objective = model.model_.objective
        cells = apply_objective_weights(tensor.gather_cells(), objective, tensor.combinations)
        amounts = pd.Series(cells.values).groupby([cells.compute_row_indices(), cells.items]).sum()
        return model.rank_[0], model.alpha_, *amounts

    assert describe_fit(tensor) == pytest.approx(describe_fit(tensor.flatten()), rel=1e-5)


def test_actions_cost_no_hits_on_a_sparse_shop_log(shared_data):
    events = pd.read_parquet(shared_data / "shops/rees46_electronics.parquet")
    item_counts = events.drop_duplicates(["user", "item"]).user.value_counts().sort_index()
    events = events[events.user.isin(item_counts.index[item_counts >= 5][:3000])]
    train, test = dh.data.split_pairs(dh.from_dataframe(events, context="action"), 0.25)
    with_actions, flattened = (
        dh.evaluate(dh.HOALS().fit(tensor), test, exclude="all", unseen="skip")["recall"]
        for tensor in (train, train.flatten())
    )
    assert with_actions > 0.98 * flattened


def test_numeric_balance_is_not_limited():
    weights = compute_level_weights([400, 4], 0.5)
    assert weights[1] / weights[0] == pytest.approx(10)


@pytest.mark.parametrize("weights", [[1.0], [0.5, 0.5], [0.01, 0.7, 0.0, 0.29]])
def test_level_contrasts_are_centered_orthonormal_and_zero_for_rarer_levels(weights):
    weights = np.array(weights)
    contrasts = _make_level_contrasts(weights)[:, 1:]
    np.testing.assert_allclose(weights @ contrasts, 0, atol=1e-6)
    np.testing.assert_allclose(contrasts.T @ contrasts, np.eye(len(weights) - 1), atol=1e-6)
    by_frequency = contrasts[np.argsort(-weights, kind="stable")]
    np.testing.assert_allclose(np.tril(by_frequency, -2), 0, atol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_a_very_rare_action_ranks_as_well_as_a_frequent_one(seed):
    tensor = dh.from_dataframe(dh.shop_log(1500, 300, seed=seed), context="action")
    train, test = dh.data.leave_last_out(tensor, {"action": "buy"}, whole_pair=True)
    events, purchases = train.to_pandas(), test.select(action="buy").to_pandas()
    is_kept = (events.action != "buy") | (np.random.default_rng(seed).random(len(events)) < 0.01)
    model = dh.HOALS(rank=32, seed=seed).fit(dh.from_dataframe(events[is_kept], context="action"))

    def compute_ndcg(action):
        queries = dh.from_dataframe(purchases.assign(action=action), context="action")
        return dh.evaluate(model, queries, metrics=["ndcg"], exclude="all", unseen="skip")["ndcg"]

    assert compute_ndcg("buy") > 0.95 * compute_ndcg("view")
