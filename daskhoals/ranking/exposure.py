"""Setting how often an item without events enters the lists, beside the items that have events."""

import math
from dataclasses import replace

import numpy as np

from daskhoals.data.label_extension import invert_codes
from daskhoals.kernels.mips_index import scale_norms
from daskhoals.model.construction import build_vectors
from daskhoals.model.contexts import Context
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.imputation import predict_item_rows
from daskhoals.serving.retrieval import Ranker
from daskhoals.signals.attributes import RARE_CELL_COUNT, Attributes, compute_reference_mean

LIST_LENGTH = 10
# An item without events is listed this often, relative to the average item with events. Each such
# entry displaces an item about which more is known, so the fraction is small.
RELATIVE_EXPOSURE = 0.2
# However many items have no events, they fill about this fraction of the lists at most.
MAX_LIST_FRACTION = 0.02
# Adding items changes no other score until their number exceeds the calibrated one by this factor.
MAX_GROWTH = 2
# The sample of users and of new items. With too few new items, other items stand in for them.
SAMPLE_USER_COUNT, SAMPLE_ITEM_COUNT, MIN_SAMPLE_ITEM_COUNT = 600, 1000, 20
# Without learned weights, the affinity has this much of the spread of the predicted rows' scores,
# plus the second constant times the fraction of the cells that rare items have.
AFFINITY_WEIGHT, RARE_AFFINITY_WEIGHT = 0.3, 5.0
MIN_SPREAD = 1e-4  # A smaller spread of cosines is rounding error.


def limit_exposure(model: FittedModel) -> FittedModel:
    """Calibrate `model` if many more items have no events than at its last calibration."""
    signal = model.get_signal(Attributes)
    new_count = np.count_nonzero(model.known_items & (model.item_counts == 0))
    if signal is None or new_count <= MAX_GROWTH * signal.calibrated_count > 0:
        return model
    users = np.flatnonzero(model.user_flags.has_positive_feedback(np.arange(model.n_users)))
    if not len(users):
        return model
    rng = np.random.default_rng(0)
    sample = ExposureSample(model, signal, rng.permutation(users)[:SAMPLE_USER_COUNT], rng)
    signal = replace(signal, calibrated_count=sample.item_count)
    # Factor scores are near 0 for an irrelevant item, so they get a gain. Scores with item biases
    # have no such origin, so they get an offset.
    if all(other.name in ("factors", signal.name) for other in model.signals):
        return build_vectors(_replace_signal(model, sample.scale_signal(signal)))
    heads = dict(model.heads)
    for (task, key), head in model.heads.items():
        if signal.name in head.weights:
            weights = head.weights[signal.name].copy()
            view = model.replace_weights(task=task)
            weights[-1] = sample.compute_offset(view, model.action_index.get_head_context(key))
            heads[task, key] = head._replace(weights=head.weights | {signal.name: weights})
    return _replace_signal(model, signal).replace_weights(heads=heads)


def _replace_signal(model: FittedModel, signal: Attributes) -> FittedModel:
    signals = (signal if isinstance(other, Attributes) else other for other in model.signals)
    return replace(model, signals=tuple(signals))


class ExposureSample:
    """Compares the scores of a sample of new items with the lists of `users` without such items."""

    def __init__(
        self, model: FittedModel, signal: Attributes, users: np.ndarray, rng: np.random.Generator
    ) -> None:
        assert model.item_features is not None
        self.model, self.signal, self.users = model, signal, model.take_users(users)
        self.codes, has_row = np.arange(len(users)), model.item_features.has_row
        new_items = np.flatnonzero(has_row & (model.item_counts == 0))
        items = new_items if len(new_items) >= MIN_SAMPLE_ITEM_COUNT else np.flatnonzero(has_row)
        self.items = rng.permutation(items)[:SAMPLE_ITEM_COUNT]
        self.rows = predict_item_rows(model, self.items)
        self.embeddings = model.items.arrays["embeddings"].take(self.items)
        # Below this number of new items, RELATIVE_EXPOSURE is the tighter limit.
        min_count = np.count_nonzero(model.item_counts) * MAX_LIST_FRACTION / RELATIVE_EXPOSURE
        self.item_count = float(max(len(new_items), min_count))
        self.entries_per_list = LIST_LENGTH * len(self.items) / self.item_count
        self.entry_count = max(round(MAX_LIST_FRACTION * self.entries_per_list * len(users)), 1)

    def compute_offset(self, model: FittedModel, context: Context) -> float:
        """Return the offset that gives the new items `entry_count` entries in the lists."""
        signal, (row_scores, affinities) = self.signal, self._score_items(model, context)
        scores = signal.gain * row_scores + (signal.known_scale + signal.new_scale) * affinities
        bias = compute_reference_mean(model, model.get_scorer(context).item_bias)
        margins = self._select_top(scores) + bias - self._find_thresholds(model, context)[:, None]
        return -_find_largest(margins, self.entry_count, 0.0)

    def scale_signal(self, signal: Attributes) -> Attributes:
        """Return `signal` with the gain that gives `entry_count` entries, up to the longest row."""
        model, context, counts = self.model, self.model.contexts.average, self.model.item_counts
        row_scores, affinities = self._score_items(model, context)
        row_spread, spread = (
            float(scores.std(axis=1).mean()) for scores in (row_scores, affinities)
        )
        rare_fraction = counts[counts <= RARE_CELL_COUNT].sum() / counts.sum()
        weight = AFFINITY_WEIGHT + RARE_AFFINITY_WEIGHT * float(rare_fraction)
        weight *= row_spread / spread if spread > MIN_SPREAD * np.abs(affinities).max() else 0.0
        thresholds = self._find_thresholds(model, context)
        scores = self._select_top(row_scores + weight * affinities).clip(0)
        ratios = scores[thresholds > 0] / thresholds[thresholds > 0, None]
        limit = 1 / max(float(model.items.norms.max()), 1e-20)
        gain = 1 / max(_find_largest(ratios, self.entry_count, limit), limit)
        scale = gain * weight
        return replace(
            signal, gain=gain, new_scale=scale, rare_scale=scale * self._correlate_rows()
        )

    def _score_items(self, model: FittedModel, context: Context) -> tuple[np.ndarray, np.ndarray]:
        """Return the products of the users' queries with the predicted rows, and the embeddings."""
        queries = model.get_scorer(context).compute_queries(self.users, self.codes)
        profiles = queries[:, queries.shape[1] - self.embeddings.shape[1] :]
        return queries[:, : self.rows.shape[1]] @ self.rows.T, profiles @ self.embeddings.T

    def _select_top(self, scores: np.ndarray) -> np.ndarray:
        """Return each user's best `scores`, for half a list at most."""
        if (cells := self.users.cells) is not None:  # A row was fitted to the user's own items.
            columns = invert_codes(self.items, self.model.n_items)[cells.items]
            scores[cells.compute_row_indices()[columns >= 0], columns[columns >= 0]] = -np.inf
        count = min(math.ceil(self.entries_per_list / 2), len(self.items))
        return np.partition(scores, -count, axis=1)[:, -count:]

    def _find_thresholds(self, model: FittedModel, context: Context) -> np.ndarray:
        """Return the score that an item needs to enter each user's list."""
        exclude = "context" if model.keeps_history else None
        ranker = Ranker.from_model(model, context, exclude, model.item_counts > 0, cold=False)
        items, scores = ranker.find_top_items(self.users, self.codes, LIST_LENGTH)
        return np.where(items >= 0, scores, np.inf).min(axis=1)

    def _correlate_rows(self) -> float:
        """Return the correlation of predicted and fitted directions, less what chance can give."""
        model = self.model
        codes = np.flatnonzero(model.item_counts)
        codes = codes[:: len(codes) // SAMPLE_ITEM_COUNT + 1]
        directions = map(
            scale_norms, (predict_item_rows(model, codes), model.items.factor.take(codes))
        )
        left, right = (units - units.mean(axis=0) for units in directions)
        products = np.einsum("nk,nk->n", left, right)
        lower_bound = products.sum() - 2 * np.linalg.norm(products - products.mean())
        return max(float(lower_bound / (np.linalg.norm(left) * np.linalg.norm(right) + 1e-6)), 0.0)


def _find_largest(values: np.ndarray, rank: int, default: float) -> float:
    """Return the finite value of `rank` in descending order, or `default` if there is none."""
    values = values[np.isfinite(values)]
    index = max(len(values) - rank, 0)
    return float(np.partition(values, index)[index]) if len(values) else default
