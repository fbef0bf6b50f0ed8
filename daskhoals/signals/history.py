"""A user's own items: how often, how recently and by which action the user took each."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import ClassVar, NamedTuple

import numpy as np

from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import CsrMatrix, look_up_values
from daskhoals.kernels.jit import compile_kernel, require_contiguous
from daskhoals.model.actions import Part, Task, sum_weights
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.scoring import Scorer
from daskhoals.model.signal import Fixed, Scope, ScoreTerm, Signal
from daskhoals.model.user_data import UserData
from daskhoals.signals.counts import Counts
from daskhoals.signals.trend import Trend

# The features of one user's cells of an item, with their default weights. Ages are relative to the
# user's latest event, except for the last.
CELL_FEATURES: dict[str, float] = {
    "held": 0.0,
    "amount": 0.0,
    "user's items": 0.0,
    "other actions": 0.0,
    "disliked": 0.0,
    "age": 0.0,
    "within an hour": 0.0,
    "within a day": 0.0,
    "within a month": 0.0,
    "visits": 0.5,
    "recent visits": 0.5,
    "age now": 0.0,
}
# The features that are also learned for each action alone.
ACTION_FEATURES = (
    "held",
    "amount",
    "user's items",
    "other actions",
    "disliked",
    "age",
    "recent visits",
)
# By how much the other signals count more for an own item. They were learned on new items, and a
# factor row fits the user's own items by construction.
SHARED_FEATURES = "own item: similarity", "own item: popularity"
RECENCY_SECONDS = 3600.0, 86_400.0, 30 * 86_400.0
MAX_AGE_SECONDS = 3650 * 86_400.0  # Also the age of an event without a time.
# The decayed visits, and the age in half-lives, are multiplied by these before ``log(1 + x)``.
RECENT_VISIT_SCALE, AGE_SCALE = 10.0, 32.0
MIN_REPEAT_VISITS = 1.5  # A cell with more visits counts as a repeat of its item.
REPEAT_PSEUDO_COUNT = 3.0  # An item's repeat rate starts from this many cells at the mean rate.


class OwnItems(NamedTuple):
    """Each user's sorted items, and rows that describe an entry in one block of the weights.

    Block 0 is for all actions together. With several actions, each has a further block.
    """

    items: CsrMatrix
    entries: np.ndarray
    blocks: np.ndarray
    features: np.ndarray


@dataclass(frozen=True, eq=False)
class History(Signal):
    """A linear function of the user's cells of the item, and of how often users return to it.

    Without `learns_similarity`, the inner products do not count for an own item. Their weight there
    depends on how closely the factors fit, so it transfers only from folds that are fitted in full.
    """

    name: ClassVar[str] = "history"
    reads_cells: ClassVar[bool] = True
    has_adjustments: ClassVar[bool] = True
    scores_own_items: ClassVar[bool] = True
    learns_similarity: bool = True

    def list_features(self, model: FittedModel, task: Task) -> dict[str, float | None]:
        if task == "cold":
            return {}
        counts = model.get_signal(Counts)
        count_names = counts.list_count_names(model) if counts else []
        defaults = CELL_FEATURES | dict.fromkeys(
            ["item's users", "item's repeats", *count_names], 0.0
        )
        features: dict[str, float | None] = {f"own item: {n}": w for n, w in defaults.items()}
        if model.get_signal(Trend):  # Its popularity tells a purchase from a cancellation.
            features["own item: item's users"] = None
        for action in model.actions.levels if len(model.actions.levels) > 1 else []:
            learned = {*ACTION_FEATURES, *count_names}
            features |= {f"own {action}: {n}": 0.0 if n in learned else None for n in defaults}
        similarity = -0.5 if self.learns_similarity else Fixed(-1)
        return features | dict(zip(SHARED_FEATURES, [similarity, -0.5]))

    def count_statistics(self, cells: Cells, scope: Scope) -> np.ndarray:
        """Count each item's positive cells, and those of them with a repeat."""
        is_counted = (cells.values > 0) & (scope.combination_actions[cells.contexts] >= 0)
        visits = cells.values if cells.visits is None else cells.visits[:, 0]
        masks = is_counted, is_counted & (visits > MIN_REPEAT_VISITS)
        return np.column_stack([np.bincount(cells.items, mask, scope.item_count) for mask in masks])

    def build_term(self, model: FittedModel, parts: Sequence[Part], bias: np.ndarray) -> ScoreTerm:
        item_features = self._get_item_features(model)
        weights = sum_weights(parts).astype(np.float32)[: -len(SHARED_FEATURES)]
        weights = weights.reshape(-1, len(CELL_FEATURES) + item_features.shape[1])
        return HistoryTerm(
            Describer.from_model(model), item_features, weights, _build_correction(model, parts)
        )

    def compute_features(
        self, model: FittedModel, part: Part, users: UserData, pairs: CsrMatrix
    ) -> np.ndarray:
        assert users.cells is not None
        own = Describer.from_model(model).describe_items(users.cells)
        rows = _append_item_features(own, self._get_item_features(model))
        numbered = pairs._replace(values=np.arange(1, len(pairs.indices) + 1))
        positions = look_up_values(numbered, own.items.get_row_indices(), own.items.indices)
        positions, width = positions.astype(np.int64), rows.shape[1]
        features = np.zeros((len(pairs.indices) + 1, len(part.weights)), np.float32)
        features[positions[own.entries, None], own.blocks[:, None] * width + np.arange(width)] = (
            rows
        )
        entries = positions[positions > 0]
        for column in range(-len(SHARED_FEATURES), 0):
            unit = part._replace(weights=np.eye(len(part.weights), dtype=np.float32)[column])
            if part.weights[column] and (scorer := _build_correction(model, [unit])):
                codes, items = pairs.get_row_indices()[entries - 1], pairs.indices[entries - 1]
                features[entries, column] = scorer.score_pairs(users, codes, items)
        return features[1:]

    def split_score(
        self, model: FittedModel, parts: Sequence[Part], user: UserData, item: int
    ) -> np.ndarray:
        assert user.cells is not None
        return (user.cells.items == item).astype(float)

    def _get_item_features(self, model: FittedModel) -> np.ndarray:
        if self.name not in model.items.cache:
            totals, repeats = model.items.statistics[self.name].T.astype(np.float32)
            mean_rate = (repeats.sum() + 1) / (totals.sum() + 2)
            rates = (repeats + REPEAT_PSEUDO_COUNT * mean_rate) / (totals + REPEAT_PSEUDO_COUNT)
            columns = [
                np.log((totals + 1) / (totals @ totals / (totals.sum() + 1) + 1)),
                np.log(rates / mean_rate),
            ]
            if counts := model.get_signal(Counts):
                columns.append(counts.get_counts(model))
            model.items.cache[self.name] = np.column_stack(columns).astype(np.float32)
        return model.items.cache[self.name]


def _build_correction(model: FittedModel, parts: Sequence[Part]) -> Scorer | None:
    """Return the scorer of the dense signals with the `SHARED_FEATURES` weights, or None."""
    corrections: dict[str, list[Part]] = {}
    for signal, part in product(model.signals, parts):
        factor = part.weights[-1 if isinstance(signal, Trend | Counts) else -2] / model.score_scale
        if factor and signal.name in part.head.weights and not signal.has_adjustments:
            weights = np.float32(factor) * part.head.weights[signal.name]
            corrections.setdefault(signal.name, []).append(part._replace(weights=weights))
    return model.build_scorer(corrections) if corrections else None


class Describer(NamedTuple):
    """Computes `CELL_FEATURES`. `combination_blocks` has the block of each combination's action."""

    combination_blocks: np.ndarray
    block_count: int
    now: float
    visit_rates: np.ndarray

    @classmethod
    def from_model(cls, model: FittedModel) -> Describer:
        index, rates = model.action_index, 1 / np.array(model.visit_half_lives, float)
        block_count = 1 + index.count * (index.count > 1)
        blocks = (1 + index.combination_actions).clip(0, block_count - 1)
        return cls(blocks, block_count, float(model.now), rates)

    def describe_items(self, cells: Cells) -> OwnItems:
        """Describe the distinct items of each user of `cells`."""
        size = len(cells.items) * min(self.block_count, 2)
        indptr, items = np.zeros(cells.n_users + 1, np.int64), np.empty(len(cells.items), np.int32)
        entries, blocks = np.empty((2, size), np.int64)
        features = np.zeros((size, len(CELL_FEATURES)), np.float32)
        times = np.zeros(0, np.int64) if cells.times is None else cells.times
        visits = np.zeros((0, 0), np.float32) if cells.visits is None else cells.visits
        arrays = cells.indptr, cells.contexts, cells.items, cells.values, times, visits
        count = _describe_items(
            *map(require_contiguous, (*arrays, self.combination_blocks, self.visit_rates)),
            self.block_count,
            self.now,
            (indptr, items, entries, blocks, features),
        )
        own_items = CsrMatrix(indptr, items[: indptr[-1]])
        return OwnItems(own_items, entries[:count], blocks[:count], features[:count])


@dataclass(eq=False)
class HistoryTerm(ScoreTerm):
    """`weights` has a row for each block. The scores of `correction` are added to own items."""

    describer: Describer
    item_features: np.ndarray
    weights: np.ndarray
    correction: Scorer | None

    def compute_adjustments(self, users: UserData) -> CsrMatrix:
        assert users.cells is not None
        own = self.describer.describe_items(users.cells)
        rows = _append_item_features(own, self.item_features)
        values = np.einsum("nf,nf->n", rows, self.weights.take(own.blocks, axis=0))
        totals = np.bincount(own.entries, values, len(own.items.indices))
        if self.correction is not None:
            totals = totals + self.correction.score_rows(users, own.items)
        return own.items._replace(values=totals.astype(np.float32))


def _append_item_features(own: OwnItems, item_features: np.ndarray) -> np.ndarray:
    """An item's features count only where the user holds it."""
    rows = item_features.take(own.items.indices.take(own.entries), axis=0)
    return np.concatenate([own.features, rows * own.features[:, :1]], axis=1)


@compile_kernel
def _describe_items(
    cell_indptr: np.ndarray,
    contexts: np.ndarray,
    cell_items: np.ndarray,
    values: np.ndarray,
    times: np.ndarray,
    visits: np.ndarray,
    combination_blocks: np.ndarray,
    rates: np.ndarray,
    block_count: int,
    now: float,
    result: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray],
) -> int:
    """Fill the arrays of ``OwnItems``, and return the number of rows."""
    indptr, items, entries, blocks, features = result
    row_count, block_rows = 0, np.empty(block_count, np.int64)
    row_times, held_counts = np.empty(len(entries)), np.empty(block_count)
    for user in range(len(cell_indptr) - 1):
        start, stop, entry = cell_indptr[user], cell_indptr[user + 1], indptr[user] - 1
        first_row, user_time = row_count, -1e30
        # Column 1 first sums the amounts, and columns 9 and 10 the visits.
        for cell in start + np.argsort(cell_items[start:stop]):
            if entry < indptr[user] or items[entry] != cell_items[cell]:
                entry += 1
                items[entry], block_rows[:] = cell_items[cell], -1
            time = float(times[cell]) if len(times) else 0.0
            user_time, action_block = max(user_time, time), combination_blocks[contexts[cell]]
            for block in range(0, action_block + 1, max(action_block, 1)):
                if block_rows[block] < 0:
                    block_rows[block], entries[row_count], blocks[row_count] = (
                        row_count,
                        entry,
                        block,
                    )
                    row_times[row_count] = time
                    row_count += 1
                row = block_rows[block]
                row_times[row] = max(row_times[row], time)
                features[row, 1] += values[cell]
                for column in range(visits.shape[1]):
                    decay = np.exp2(-min(max(now - time, 0.0) * rates[column], 60.0))
                    features[row, 9 + column] += visits[cell, column] * decay
        indptr[user + 1] = entry + 1

        held_counts[:], merged_row, has_other_actions = 0, 0, False
        for row in range(first_row, row_count):
            merged_row = row if blocks[row] == 0 else merged_row
            held_counts[blocks[row]] += features[row, 1] > 0
            features[merged_row, 3] += blocks[row] > 0 and features[row, 1] > 0
        for block in range(block_count):
            held_counts[block] = np.log1p(held_counts[block])
        for row in range(first_row, row_count):
            row_features, amount = features[row], features[row, 1]
            has_other_actions = row_features[3] > 1 if blocks[row] == 0 else has_other_actions
            if amount <= 0:
                row_features[:] = 0
                row_features[4] = amount < 0
                continue
            row_features[0], row_features[1] = 1, np.log1p(amount)
            row_features[2], row_features[3] = held_counts[blocks[row]], has_other_actions
            if len(times):
                age = np.float32(min(user_time - row_times[row], MAX_AGE_SECONDS))
                row_features[5] = np.log(1 + age / np.float32(RECENCY_SECONDS[0]))
                for index in range(len(RECENCY_SECONDS)):
                    exponent = age / np.float32(RECENCY_SECONDS[index])
                    row_features[6 + index] = np.exp(-exponent) if exponent < 30 else 0
            if visits.shape[1]:
                row_features[9] = np.log(max(row_features[9], np.float32(1)))
                row_features[10] = np.log(1 + row_features[10] * np.float32(RECENT_VISIT_SCALE))
                age = np.float32(min(max(now - row_times[row], 0.0), MAX_AGE_SECONDS))
                row_features[11] = np.log(1 + age * np.float32(AGE_SCALE * rates[-1]))
    return row_count
