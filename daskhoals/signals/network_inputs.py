"""The candidates of the network, and their inputs.

A user's candidates are the user's own items, their neighbors in the item graphs, the trending
items, and the best items of the next-item model.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from daskhoals.data.partitions import PartitionedCollection
from daskhoals.kernels.block_construction import NO_TIME, merge_repeated_cells
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import CsrMatrix
from daskhoals.kernels.histories import order_histories
from daskhoals.kernels.propagation import ItemGraphs
from daskhoals.kernels.recency import compute_recency_shares, compute_recency_weights
from daskhoals.kernels.top_k import find_top_k_in_scores
from daskhoals.model.construction import add_statistics, reduce_blocks
from daskhoals.model.cooccurrence import Window, compute_cosines, compute_transitions, index_blocks
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.item_table import ItemArray
from daskhoals.model.signal import Scope
from daskhoals.signals.baseline import index_cells
from daskhoals.signals.counts import Counts, sample_cell_times
from daskhoals.signals.history import MAX_AGE_SECONDS
from daskhoals.signals.sequence_model import WINDOW_LENGTH, SequenceModel, recode_histories
from daskhoals.signals.trend import Trend, compute_trend_features

# Saved networks depend on every constant of this module, and on the order of the features.

EDGES_PER_ITEM = 100  # With 300, the validation loss on Taobao was no lower.
# Two items co-occur if they are within this many steps in a history, which bounds the cost of
# heavy users. A transition counts less with each of up to five steps.
COOCCURRENCE_STEPS, TRANSITION_WEIGHTS = 100, 0.7 ** np.arange(5, dtype=np.float32)
# The number of candidates from each source, beside the user's own items.
NEIGHBOR_COUNT, TRENDING_COUNT, NEXT_ITEM_COUNT = 80, 20, 80
# For each graph, the exponents of the recency weights of its channels. With the exponent 3, the
# last item has most of the weight.
SIMILAR_EXPONENTS, FOLLOWING_EXPONENTS, PRECEDING_EXPONENTS = (1, 3), (1, 3), (2,)
RECENCY_EXPONENTS = np.array([*SIMILAR_EXPONENTS, *FOLLOWING_EXPONENTS, *PRECEDING_EXPONENTS])
# A signal enters as log(1 + signal / scale), where the scale is that of a weak signal: a sum of
# cosines, or a weighted mean of cosines or of transition probabilities.
SUM_SCALE, MEAN_SCALE = 0.02, 0.003
MIN_LOG_PROBABILITY = -15.0  # Also that of an item that the next-item model lacks.
INTERVAL_COUNT = 32  # The log is divided into this many intervals, with equal numbers of cells.
TRENDING_COLUMN = 2  # Of the trend counts: the half-life in which 3% of the events arrived.


class NextItemModel(NamedTuple):
    """A ``SequenceModel`` and the ID of the item in each of its rows."""

    items: pd.Index
    parameters: SequenceModel


class Candidates(NamedTuple):
    """The candidates of some users, with a row of `features` for each entry of `items`.

    `cell_entries` has the entry of each cell's own item.
    """

    items: CsrMatrix
    features: np.ndarray
    cell_entries: np.ndarray


class TimeFeatures(NamedTuple):
    """The state behind the features that depend on the time.

    Attributes
    ----------
    now : int
        The Unix time of the model's latest event.
    time_unit : float
        The shortest half-life of the trends, in seconds.
    interval_starts : (INTERVAL_COUNT - 1,) int64
    interval_counts : (n_items, INTERVAL_COUNT) float32
        The logarithm of each item's count in and around each interval.
    """

    now: int
    time_unit: float
    interval_starts: np.ndarray
    interval_counts: np.ndarray


class SequenceFeatures(NamedTuple):
    """A next-item model, with the row of each item code (or -1) and the item code of each row."""

    parameters: SequenceModel
    item_rows: np.ndarray
    row_items: np.ndarray

    @classmethod
    def from_model(cls, next_item: NextItemModel, model: FittedModel) -> SequenceFeatures:
        """Match the rows of `next_item` to the item codes of `model`."""
        row_items = model.item_ids.get_codes(next_item.items)
        item_rows = np.full(model.n_items + 1, -1, np.int32)
        item_rows[row_items] = np.arange(len(row_items))
        return cls(next_item.parameters, item_rows[:-1], row_items)

    def predict_next_items(self, cells: Cells) -> tuple[np.ndarray, np.ndarray]:
        """Return each user's best unseen items, and the log-probability of every row.

        The probabilities of a user's unseen items sum to 1. The last column is for row -1.
        """
        histories = recode_histories(order_histories(cells, 2 * WINDOW_LENGTH), self.item_rows)
        logits = self.parameters.compute_next_logits(histories)
        rows = self.item_rows[cells.items]
        unseen_logits = logits.copy()
        unseen_logits[cells.compute_row_indices()[rows >= 0], rows[rows >= 0]] = -np.inf
        top_rows, top_logits = find_top_k_in_scores(unseen_logits, NEXT_ITEM_COUNT)
        highest = np.where(top_rows[:, :1] >= 0, top_logits[:, :1], 0)
        unseen_logits -= highest
        odds = np.exp(unseen_logits.clip(2 * MIN_LOG_PROBABILITY, out=unseen_logits))
        logits -= highest + np.log(odds.sum(axis=1, keepdims=True))
        log_probabilities = np.pad(logits, ((0, 0), (0, 1)), constant_values=MIN_LOG_PROBABILITY)
        return np.where(top_rows >= 0, self.row_items[top_rows], -1), log_probabilities


class CandidateSource(NamedTuple):
    """Selects and describes the candidates of any users' cells. It holds no user data.

    Attributes
    ----------
    combination_actions : (n_combinations,) int
        The action of each context combination, or -1 for one that was added after the fit.
    action_count : int
    graphs : ItemGraphs
        Similar items and, with times, the items that follow and that precede an item.
    item_features : (n_items, n_item_features) float32
    trending_items : (at most TRENDING_COUNT,) int32
    """

    combination_actions: np.ndarray
    action_count: int
    graphs: ItemGraphs
    item_features: np.ndarray
    trending_items: np.ndarray
    times: TimeFeatures | None
    sequences: SequenceFeatures | None = None

    @classmethod
    def from_model(cls, model: FittedModel, next_item: NextItemModel | None) -> CandidateSource:
        """Read the result of `build_input_arrays` from `model`."""
        arrays, counts, times = model.items.arrays, model.get_signal(Counts), None
        assert counts is not None
        if "interval_counts" in arrays:
            time_unit, *starts = arrays["network_times"]
            times = TimeFeatures(model.now, time_unit, np.array(starts), arrays["interval_counts"])
        return cls(
            model.action_index.combination_actions,
            model.action_index.count,
            arrays["network_graphs"],
            np.hstack([counts.get_counts(model), arrays["network_inputs"]]),
            np.flatnonzero(arrays["is_trending"]).astype(np.int32),
            times,
            next_item and SequenceFeatures.from_model(next_item, model),
        )

    @property
    def channel_graphs(self) -> list[int]:
        """The graph of each channel."""
        exponents = SIMILAR_EXPONENTS, FOLLOWING_EXPONENTS, PRECEDING_EXPONENTS
        graphs = [graph for graph, group in enumerate(exponents) for _ in group]
        return [0] * self.action_count + graphs * (self.times is not None)

    def compute_channel_weights(self, cells: Cells) -> np.ndarray:
        """Return each cell's weight in each channel: one per action, then those by recency."""
        actions = self.combination_actions[cells.contexts]
        weights = (actions[:, None] == np.arange(self.action_count)) & (cells.values[:, None] > 0)
        if self.times is None:
            return weights.astype(np.float32)
        recency = compute_recency_shares(cells, RECENCY_EXPONENTS)
        return np.hstack([weights, recency], dtype=np.float32)

    def compute_candidates(self, cells: Cells) -> Candidates:
        """Return the candidates of the users of `cells`. The first feature is always 1."""
        required_items = np.tile(self.trending_items, (cells.n_users, 1))
        if self.sequences is not None:
            next_items, log_probabilities = self.sequences.predict_next_items(cells)
            required_items = np.hstack([required_items, next_items])
        weights = self.compute_channel_weights(cells)
        items, signals, cell_entries = self.graphs.propagate_weights(
            cells, weights, self.channel_graphs, NEIGHBOR_COUNT, required_items
        )
        users = items.get_row_indices()
        scales = np.where(np.arange(weights.shape[1]) < self.action_count, SUM_SCALE, MEAN_SCALE)
        blocks = [
            np.ones((len(users), 1), np.float32),
            np.log1p(signals / scales.astype(np.float32)),
            self.item_features.take(items.indices, axis=0),
            *self._describe_amounts(cells, cell_entries, users),
        ]
        if self.times is not None:
            blocks.append(_describe_times(self.times, cells, cell_entries, users, items.indices))
        if self.sequences is not None:
            values = log_probabilities[users, self.sequences.item_rows[items.indices]]
            blocks.append(values.clip(MIN_LOG_PROBABILITY, 0)[:, None])
        return Candidates(items, np.hstack(blocks, dtype=np.float32), cell_entries)

    def _describe_amounts(
        self, cells: Cells, cell_entries: np.ndarray, users: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each candidate, features of its own amounts and of its user's activity."""
        actions, action_count = self.combination_actions[cells.contexts], self.action_count
        is_known = actions >= 0
        entries, slots = np.unique(cell_entries[is_known], return_inverse=True)
        keys, size = slots * action_count + actions[is_known], len(entries) * action_count
        amounts = np.bincount(keys, cells.values[is_known], size).reshape(-1, action_count)
        seen_features = np.zeros((len(users), 2 * action_count + 1), np.float32)
        seen_features[entries] = np.hstack(
            [amounts > 0, np.log1p(amounts.clip(0)), (amounts < 0).any(axis=1, keepdims=True)]
        )
        # The last column counts the repeated items, which tells habits from one-time purchases.
        masks = [*(amounts > 0).T, (amounts > 1).any(axis=1)]
        counts = np.stack([np.bincount(users[entries], mask, cells.n_users) for mask in masks], 1)
        return seen_features, np.log1p(counts, dtype=np.float32)[users]

    def compute_link_shares(self, cells: Cells, item: int) -> np.ndarray:
        """Return how much each of one user's cells links to `item`. The sum is 1 or 0.

        The cells of `item` itself have all of the share if there are any. Otherwise, each channel
        with a signal counts equally. The next-item model counts as one more, by recency.
        """
        if (is_same_item := cells.items == item).any():
            return is_same_item / is_same_item.sum()
        links = self.compute_channel_weights(cells) * self.graphs.get_edge_weights(
            cells.items, item, self.channel_graphs
        )
        if self.sequences is not None:
            links = np.column_stack([links, compute_recency_weights(cells)])
        shares = (links / links.sum(axis=0).clip(1e-30)).sum(axis=1)
        return shares / max(shares.sum(), 1e-30)


def _describe_times(
    times: TimeFeatures,
    cells: Cells,
    cell_entries: np.ndarray,
    users: np.ndarray,
    items: np.ndarray,
) -> np.ndarray:
    """Return the recency of each candidate and its user, and its count in the user's interval."""
    user_times = find_latest_times(cells, cells.compute_row_indices(), cells.n_users)
    idle_seconds = (times.now - user_times.astype(float)).clip(0, MAX_AGE_SECONDS)
    intervals = np.searchsorted(times.interval_starts, user_times, side="right")
    entries, slots = np.unique(cell_entries, return_inverse=True)
    ages = user_times[users[entries]].astype(float) - find_latest_times(cells, slots, len(entries))
    ages = np.minimum(ages, MAX_AGE_SECONDS).astype(np.float32)
    recency = np.zeros(len(entries), np.float32)
    np.maximum.at(recency, slots, compute_recency_weights(cells))

    features = np.zeros((len(users), 5), np.float32)
    features[:, 0] = np.log1p(idle_seconds / times.time_unit)[users]
    features[:, 1] = times.interval_counts[items, intervals[users]]
    features[entries, 2] = recency
    features[entries, 3] = np.log1p(ages / 60)
    features[entries, 4] = np.log1p((ages + idle_seconds[users[entries]]) / times.time_unit)
    return features


def find_latest_times(cells: Cells, cell_groups: np.ndarray, group_count: int) -> np.ndarray:
    """Return the latest time in each group of cells, or ``NO_TIME`` for an empty group."""
    assert cells.times is not None
    latest_times = np.full(group_count, NO_TIME)
    np.maximum.at(latest_times, cell_groups, cells.times)
    return latest_times


def build_input_arrays(model: FittedModel, events: PartitionedCollection) -> dict[str, ItemArray]:
    """Count the graphs and the inputs that describe an item alone."""
    counts, trend, starts = model.get_signal(Counts), None, np.zeros(0, np.int64)
    assert counts is not None
    if model.schema.time is not None:
        times = sample_cell_times(model, events)
        times = np.append(times[times != NO_TIME], model.now)
        user_counts = np.concatenate([*events.map(_count_user_cells).gather_values(), [1]])
        trend = Trend.from_log(times, model.now, user_counts)
        starts = np.quantile(times, np.arange(1, INTERVAL_COUNT) / INTERVAL_COUNT, method="lower")
    sums = reduce_blocks(events, _sum_block, add_statistics, model.scope, trend, starts)
    # An item's mean amount is high if its users come back to it.
    inputs = [(sums["amounts"] + np.log(2)) / (model.item_counts + 1)]
    popularity, scale = model.item_counts, np.float32(counts.get_scale(model))
    arrays: dict[str, ItemArray] = {"network_graphs": _build_graphs(model, events)}
    if trend is not None:
        trend_counts = (scale * sums["trends"][:, 0].T).astype(np.float32)
        inputs.append(compute_trend_features(trend_counts).T)
        popularity = trend_counts[TRENDING_COLUMN]
        # A cell counts half in the two adjacent intervals.
        padded = np.pad(sums["intervals"].astype(np.float32), ((0, 0), (1, 1)), "edge")
        smoothed = padded[:, 1:-1] + (padded[:, :-2] + padded[:, 2:]) / 2
        arrays["interval_counts"] = np.log1p(smoothed * scale)
        arrays["network_times"] = (trend.half_lives[0], *starts.tolist())
    is_trending = np.zeros(model.n_items, bool)
    is_trending[np.argsort(-popularity, kind="stable")[:TRENDING_COUNT]] = True
    return arrays | {
        "network_inputs": np.column_stack(inputs).astype(np.float32),
        "is_trending": is_trending & (popularity > 0),
    }


def _count_user_cells(events: Cells) -> np.ndarray:
    return np.diff(merge_repeated_cells(events).indptr)


def _sum_block(
    events: Cells, scope: Scope, trend: Trend | None, starts: np.ndarray
) -> dict[str, np.ndarray]:
    cells = merge_repeated_cells(events)
    amounts = np.bincount(cells.items, np.log1p(cells.values.clip(0)), scope.item_count)
    sums: dict[str, np.ndarray] = {"amounts": amounts}
    if trend is not None and cells.times is not None:
        keys = cells.items * np.int64(INTERVAL_COUNT) + starts.searchsorted(cells.times, "right")
        intervals = np.bincount(keys, minlength=scope.item_count * INTERVAL_COUNT)
        sums["intervals"] = intervals.reshape(-1, INTERVAL_COUNT)
        sums["trends"] = trend.count_statistics(cells, scope)
    return sums


def _build_graphs(model: FittedModel, events: PartitionedCollection) -> ItemGraphs:
    """Return the cosine neighbors and, with times, the transition probabilities both ways."""
    indexes = index_blocks(events, index_cells, model.n_items)
    window = Window(np.ones(2 * COOCCURRENCE_STEPS + 1, np.float32), -COOCCURRENCE_STEPS)
    matrices = [compute_cosines(indexes, window, EDGES_PER_ITEM)]
    if model.schema.time is not None:
        backward = Window(TRANSITION_WEIGHTS[::-1], -len(TRANSITION_WEIGHTS))
        for window in Window(TRANSITION_WEIGHTS, 1), backward:
            matrices.append(compute_transitions(indexes, window, EDGES_PER_ITEM))
    return ItemGraphs.from_matrices(matrices)
