"""Co-occurrence against dense NumPy and plain loops."""

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array

import daskhoals as dh
from daskhoals.kernels.histories import MAX_HISTORY_LENGTH, count_later_cells, order_histories
from daskhoals.model import cooccurrence

ITEM_COUNT = 25


def make_events(seed):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "user": rng.integers(40, size=400),
            "item": np.arange(400) % ITEM_COUNT,
            "action": rng.choice(["view", "buy"], 400),
            "time": pd.to_datetime(1_700_000_000 + 60 * rng.permutation(400), unit="s"),
        }
    )


def read_cells(events):
    return dh.from_dataframe(events, context="action", time="time").gather_cells()


def to_dense(matrix):
    return csr_array((matrix.values, matrix.indices, matrix.indptr), (ITEM_COUNT,) * 2).toarray()


@pytest.mark.parametrize(("seed", "n_neighbors"), [(0, 1), (1, 4), (2, 10**9)])
def test_neighbors_are_the_highest_dense_cosines(seed, n_neighbors, monkeypatch):
    monkeypatch.setattr(cooccurrence, "MIN_TASK_PAIRS", 100)
    events = make_events(seed)
    matrix = pd.crosstab(events["user"], events["item"]).to_numpy() > 0
    unit_columns = matrix / np.linalg.norm(matrix, axis=0)
    expected = unit_columns.T @ unit_columns * (1 - np.eye(ITEM_COUNT))

    actual = to_dense(
        cooccurrence.compute_item_neighbors(read_cells(events), ITEM_COUNT, n_neighbors)
    )

    np.testing.assert_allclose(actual, expected * (actual > 0), rtol=1e-5)
    np.testing.assert_allclose(
        np.sort(actual)[:, -n_neighbors:], np.sort(expected)[:, -n_neighbors:], rtol=1e-5
    )
    assert (actual > 0).sum(axis=1).max() <= n_neighbors


def test_transitions_count_the_items_that_follow():
    events, step_weights = make_events(3), [1, 0, 0.25]
    expected = np.zeros((ITEM_COUNT, ITEM_COUNT))
    latest = events.sort_values("time").drop_duplicates(["user", "item"], keep="last")
    for items in latest.groupby("user")["item"].agg(list):
        for step, weight in enumerate(step_weights, 1):
            for source, target in zip(items, items[step:]):
                expected[source, target] += weight

    cells = read_cells(events)
    actual, _ = cooccurrence.compute_transitions(cells, ITEM_COUNT, ITEM_COUNT, step_weights)
    _, totals = cooccurrence.compute_transitions(cells, ITEM_COUNT, 2, step_weights)

    np.testing.assert_allclose(to_dense(actual), expected)
    np.testing.assert_allclose(totals, expected.sum(axis=1))


def test_only_the_latest_items_of_a_long_history_count():
    item_count = 50 * MAX_HISTORY_LENGTH
    events = pd.DataFrame({"user": 0, "item": np.arange(item_count), "action": "view"})
    cells = read_cells(events.assign(time=1_700_000_000 + events["item"]))

    neighbors = cooccurrence.compute_item_neighbors(cells, item_count, 3)

    expected_items = np.arange(item_count - MAX_HISTORY_LENGTH, item_count)
    np.testing.assert_array_equal(order_histories(cells).items, expected_items)
    np.testing.assert_array_equal(neighbors.get_row_indices(), expected_items.repeat(3))


def test_cells_with_equal_times_have_equal_later_counts():
    events = pd.DataFrame({"user": [0, 0, 0, 0, 1], "item": [0, 1, 2, 3, 0], "action": "view"})
    cells = read_cells(events.assign(time=1_700_000_000 + np.array([5, 9, 5, 1, 0])))
    assert count_later_cells(cells).tolist() == [1, 0, 1, 3, 0]
