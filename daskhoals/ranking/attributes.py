"""Learning to predict a fitted model's factor rows from its attribute tables."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from daskhoals.data import Tensor
from daskhoals.data.feature_table import FeatureTable
from daskhoals.data.sampling import select_users
from daskhoals.execution.blas_threads import limit_blas_threads
from daskhoals.kernels.block_construction import filter_cells
from daskhoals.kernels.cells import Cells
from daskhoals.model.attribute_regression import (
    PRIOR_CELL_COUNT,
    AttributeRegression,
    fit_feature_scales,
    fit_projection,
    fit_ridge,
    join_targets,
    shrink_users,
    weight_features,
)
from daskhoals.model.construction import build_vectors
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.imputation import (
    MAX_SOURCE_COUNT,
    create_attribute_arrays,
    impute_items,
    select_sources,
)
from daskhoals.model.sharded_segment import ShardedSegment
from daskhoals.model.user_data import UserData, mark_users_without_preference
from daskhoals.model.user_store import Segment
from daskhoals.ranking.weights import get_default_weights
from daskhoals.signals.attributes import Attributes

# The sample from which the column weights are learned.
SAMPLE_CELL_COUNT = 100_000
PAIR_COUNT = 5000


def learn_attributes(model: FittedModel, tensor: Tensor | None, seed: int) -> FittedModel:
    """Return `model` with a predictor for each attribute table that has none yet.

    With the training `tensor`, the rows were just solved, and those with few events move toward
    their predictions. ``limit_exposure`` must follow, once all weights are known.
    """
    rng = np.random.default_rng(seed)
    with limit_blas_threads():
        if model.has_factors and model.item_features and not model.item_regression:
            model = _learn_item_attributes(model.compacted, tensor, rng)
        if model.has_factors and model.user_store.features and not model.user_regression:
            model = _learn_user_attributes(model.compacted, tensor is not None, rng)
    return model


def _learn_user_attributes(
    model: FittedModel, is_new_fit: bool, rng: np.random.Generator
) -> FittedModel:
    store = model.user_store
    first, features = store.first, store.features
    assert features is not None

    def get_targets(codes: np.ndarray) -> np.ndarray:
        users = first.take_users(codes)
        return join_targets(users.rows, users.biases, np.arange(len(codes)))

    regression = _fit_row_regression(features, first.counts, get_targets, rng)
    if regression and is_new_fit:
        marks_cold = None if model.predicts_ratings else model.objective.has_preferences
        shrink = partial(_shrink_rows, regression, marks_cold)
        if isinstance(first, ShardedSegment):
            tables = [features.take_rows(np.arange(*bounds)) for bounds in pairwise(first.bounds)]
            first = first.assign_values(shrink, tables)
        else:
            first = Segment(shrink(first.users, features), first.new_ids)
        model = replace(model, user_store=replace(store, segments=(first,), gram=None))
    return replace(model, user_regression=regression)


def _shrink_rows(
    regression: AttributeRegression,
    has_preferences: bool | None,
    users: UserData,
    features: FeatureTable,
) -> UserData:
    """Return `users` with shrunk rows. `has_preferences` is None if no rated user is cold."""
    biases = None if users.biases is None else users.biases.copy()
    marked = users = users._replace(rows=users.rows.copy(), biases=biases)
    if has_preferences is not None:
        marked = mark_users_without_preference(users, has_preferences)
    shrink_users(marked, features, regression, np.arange(len(users.counts)))
    return users


def _fit_row_regression(
    features: FeatureTable,
    counts: np.ndarray,
    get_targets: Callable[[np.ndarray], np.ndarray],
    rng: np.random.Generator,
) -> AttributeRegression | None:
    """Regress ``get_targets(codes)`` on equally weighted columns, if any row has cells."""
    codes = np.flatnonzero((counts > 0) & features.has_row)
    if not len(codes):
        return None
    codes = np.sort(rng.permutation(codes)[:MAX_SOURCE_COUNT])
    scales = np.ones(features.encoding.matrix.shape[1], np.float32)
    weighted = weight_features(features.encoding.matrix[codes], scales)
    projection = fit_projection(weighted, rng)
    weights = counts[codes] / (counts[codes] + PRIOR_CELL_COUNT)
    ridge = fit_ridge(weighted @ projection, get_targets(codes), weights)
    return AttributeRegression(scales, projection, *ridge)


def _learn_item_attributes(
    model: FittedModel, tensor: Tensor | None, rng: np.random.Generator
) -> FittedModel:
    features, items = model.item_features, model.items
    assert features is not None
    new_items = np.flatnonzero(items.counts == 0)
    if not model.objective.has_preferences:
        get_targets = partial(join_targets, items.factor.array, items.biases)
        regression = _fit_row_regression(features, items.counts, get_targets, rng)
        codes = new_items if tensor is None else np.arange(model.n_items)
        return impute_items(replace(model, item_regression=regression), codes).compacted
    if not len(sources := select_sources(items.counts, features.has_row)):
        return model
    pairs = _sample_pairs(_sample_cells(model, tensor, rng), rng)
    scales = fit_feature_scales(features.encoding, pairs, rng)
    # The affinity is computed from the history, so a model that keeps none has no embeddings.
    projection = np.zeros((len(scales), 0), np.float32)
    if model.keeps_history:
        projection = fit_projection(weight_features(features.encoding.matrix[sources], scales), rng)
    unused = np.zeros(0, np.float32)
    regression = AttributeRegression(scales, projection, unused, unused, unused)
    model = create_attribute_arrays(replace(model, item_regression=regression))
    model = impute_items(model, new_items).compacted
    signal = Attributes() if model.is_normalized else Attributes(is_relative=True, known_scale=0.0)
    heads = {
        (task, key): head._replace(
            weights=head.weights | {signal.name: get_default_weights(model, signal, task)}
        )
        for (task, key), head in model.heads.items()
        if task != "cold"
    }
    return build_vectors(
        replace(model, signals=(*model.signals, signal), heads=model.heads | heads)
    )


def _sample_cells(model: FittedModel, tensor: Tensor | None, rng: np.random.Generator) -> Cells:
    """Return the positive cells of random users who have at least two cells."""
    users = rng.permutation(np.flatnonzero(model.user_counts > 1))
    users = np.sort(users[: 1 + model.user_counts[users].cumsum().searchsorted(SAMPLE_CELL_COUNT)])
    cells = model.user_store.merged.gather_users(users).cells
    if cells is None and tensor is not None and len(users):
        cells = select_users(tensor, users).gather_cells()
    if cells is None:
        no_codes = np.zeros(0, np.int32)
        return Cells(0, np.zeros(1, np.int64), no_codes, no_codes, np.zeros(0, np.float32))
    return filter_cells(cells, cells.values > 0)


def _sample_pairs(cells: Cells, rng: np.random.Generator) -> np.ndarray:
    """Draw (2, n) items that share a user. A user's chance is the square root of the cell count."""
    counts = np.diff(cells.indptr)
    chances = np.sqrt(np.maximum(counts - 1, 0))
    if not chances.any():
        return np.zeros((2, 0), np.int32)
    users = rng.choice(len(counts), PAIR_COUNT, p=chances / chances.sum())
    return cells.items[cells.indptr[users] + rng.integers(counts[users], size=(2, PAIR_COUNT))]
