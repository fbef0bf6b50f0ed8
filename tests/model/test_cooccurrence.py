"""Co-occurrence against dense NumPy and plain loops."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array

import daskhoals as dh
from daskhoals.kernels.histories import (
    MAX_HISTORY_LENGTH,
    count_later_cells,
    order_events,
    order_histories,
)
from daskhoals.model import cooccurrence
from daskhoals.signals.baseline import index_cells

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


def index_events(events, item_count=ITEM_COUNT, npartitions=3):
    tensor = dh.from_dataframe(events, context="action", time="time", npartitions=npartitions)
    return cooccurrence.index_blocks(tensor.events, index_cells, item_count)


def compute_cosines(indexes, n_neighbors):
    return cooccurrence.compute_cosines(indexes, cooccurrence.WHOLE_HISTORY, n_neighbors)


def to_dense(matrix):
    return csr_array((matrix.values, matrix.indices, matrix.indptr), (ITEM_COUNT,) * 2).toarray()


@pytest.mark.parametrize(("seed", "n_neighbors"), [(0, 1), (1, 4), (2, 10**9)])
def test_neighbors_are_the_highest_dense_cosines(seed, n_neighbors, monkeypatch):
    monkeypatch.setattr(cooccurrence, "MIN_TASK_PAIRS", 100)
    events = make_events(seed)
    matrix = pd.crosstab(events["user"], events["item"]).to_numpy() > 0
    unit_columns = matrix / np.linalg.norm(matrix, axis=0)
    expected = unit_columns.T @ unit_columns * (1 - np.eye(ITEM_COUNT))

    actual = to_dense(compute_cosines(index_events(events), n_neighbors))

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

    indexes, window = index_events(events), cooccurrence.Window(np.float32(step_weights), 1)
    actual = cooccurrence.compute_transitions(indexes, window, ITEM_COUNT)
    _, totals = cooccurrence.sum_cooccurrences(indexes, window, np.ones(ITEM_COUNT, "f4"), 2)

    divisors = expected.sum(axis=1, keepdims=True) + cooccurrence.TRANSITION_DAMPING
    np.testing.assert_allclose(to_dense(actual), expected / divisors, rtol=1e-6)
    np.testing.assert_allclose(totals, expected.sum(axis=1))


@pytest.mark.parametrize("max_task_entries", [cooccurrence.MAX_TASK_ENTRIES, 500])
def test_sums_on_a_cluster_equal_the_local_ones(max_task_entries, request, monkeypatch):
    monkeypatch.setattr(cooccurrence, "MAX_TASK_ENTRIES", max_task_entries)
    # The weights are powers of 2, so the sums are exact and tie in the same way.
    events, window = make_events(4), cooccurrence.Window(np.float32([0.5, 0, 1, 0.25]), -1)
    scales = np.float32(np.arange(ITEM_COUNT) % 3)
    local = index_events(events)
    expected = [cooccurrence.sum_cooccurrences(local, window, scales, n) for n in (3, 100)]

    request.getfixturevalue("client")
    indexes = index_events(dd.from_pandas(events, npartitions=2))
    assert len(indexes.get_location()[1]) == 3
    for n_neighbors, (expected_rows, expected_totals) in zip((3, 100), expected):
        rows, totals = cooccurrence.sum_cooccurrences(indexes, window, scales, n_neighbors)
        np.testing.assert_equal(rows[:3], expected_rows[:3])
        np.testing.assert_array_equal(totals, expected_totals)


def test_events_are_ordered_by_time_without_immediate_repeats():
    events = make_events(5).assign(item=lambda rows: rows["item"] % 4)
    block = dh.from_dataframe(events, time="time", npartitions=1).events.gather_values()[0]
    ordered = events.sort_values(["user", "time"])
    ordered = ordered[ordered["item"] != ordered.groupby("user")["item"].shift()]

    histories = order_events(block)

    np.testing.assert_array_equal(histories.items, ordered["item"])
    np.testing.assert_array_equal(np.diff(histories.indptr), ordered.groupby("user").size())


def test_only_the_latest_items_of_a_long_history_count():
    item_count = 50 * MAX_HISTORY_LENGTH
    events = pd.DataFrame({"user": 0, "item": np.arange(item_count), "action": "view"})
    events["time"] = 1_700_000_000 + events["item"]

    neighbors = compute_cosines(index_events(events, item_count, 1), 3)

    expected_items = np.arange(item_count - MAX_HISTORY_LENGTH, item_count)
    np.testing.assert_array_equal(order_histories(read_cells(events)).items, expected_items)
    np.testing.assert_array_equal(neighbors.get_row_indices(), expected_items.repeat(3))


def test_cells_with_equal_times_have_equal_later_counts():
    events = pd.DataFrame({"user": [0, 0, 0, 0, 1], "item": [0, 1, 2, 3, 0], "action": "view"})
    cells = read_cells(events.assign(time=1_700_000_000 + np.array([5, 9, 5, 1, 0])))
    assert count_later_cells(cells).tolist() == [1, 0, 1, 3, 0]
