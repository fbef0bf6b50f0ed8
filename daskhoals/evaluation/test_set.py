"""Alignment of a test set with a model: its cells, and the model's codes for its labels."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from daskhoals.data import Tensor, Vocabulary
from daskhoals.data.io.dataframe import get_column_names
from daskhoals.data.reindexing import read_with_schema
from daskhoals.data.schema import as_list, has_column
from daskhoals.errors import InputError
from daskhoals.kernels.block_construction import filter_cells
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.combinations import match_combinations
from daskhoals.model.contexts import Context
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.type_aliases import ContextSpec, Table


class AlignedTestSet(NamedTuple):
    """The test cells, in the test set's codes, and the mapping to the model's codes.

    Attributes
    ----------
    test : Tensor
    cells : Cells
        The cells of the evaluated users, in every context.
    context_mask : (n_test_combinations,) bool
        The combinations that match the ``context`` argument.
    users, items : int32 arrays
        The model's code for each test set code, or -1 if the model has not seen the label.
    levels : (n_test_combinations, n_model_context_modes) int32
        The model's level codes of each combination, or -1 likewise.
    context : Context or None
        The parsed ``context`` argument, or None if each cell is evaluated in its own context.
    """

    test: Tensor
    cells: Cells
    context_mask: np.ndarray
    users: np.ndarray
    items: np.ndarray
    levels: np.ndarray
    context: Context | None


class MetricSums(NamedTuple):
    """Metric sums of shape (2, n_metrics, n), with the user and combination of each column.

    ``sums[0]`` holds numerators and ``sums[1]`` denominators. The codes are those of the test set.
    """

    users: np.ndarray
    combinations: np.ndarray
    sums: np.ndarray


def read_test_set(
    model: FittedModel, test: Tensor | Table, context: Mapping[str, object]
) -> Tensor:
    """Read `test` with the model's schema.

    A tensor may have other context modes than the model. A table may omit the modes in `context`.
    """
    schema = model.schema
    if isinstance(test, Tensor):
        return read_with_schema(
            schema._replace(implicit=test.implicit, context=test.dims[2:]), test
        )
    column_names = get_column_names(test)
    missing_modes = [
        mode for mode in context if mode in schema.id_columns and not has_column(column_names, mode)
    ]
    context_modes = tuple(mode for mode in schema.context if mode not in missing_modes)
    return read_with_schema(schema._replace(context=context_modes), test)


def look_up_codes(vocabulary: Vocabulary, labels: pd.Index) -> np.ndarray:
    """Return the code of each of `labels` in `vocabulary`, or -1 if it is absent."""
    if labels is vocabulary.labels:  # The two sides of a split share their labels.
        return np.arange(len(labels))
    return vocabulary.get_codes(labels)


def align_test_set(
    model: FittedModel,
    test: Tensor | Table,
    context: ContextSpec,
    skip_unseen: bool,
    sample: int | None,
    seed: int,
) -> tuple[AlignedTestSet, dict[str, int]]:
    """Align `test` with `model`. Also count its cells, and those with an unseen label."""
    if not isinstance(context, Mapping | None):
        raise InputError(
            f"context needs levels by mode, as in {{'action': 'buy'}}, not {context!r}."
        )
    test = read_test_set(model, test, context or {})
    modes, parsed_context = model.schema.context, None
    if context is not None:
        model_modes = [mode for mode in context if mode in modes or mode not in test.schema.context]
        parsed_context = model.contexts.parse_context({mode: context[mode] for mode in model_modes})
    context_mask, cells = _match_context(test, context or {}), test.gather_cells()
    rows, is_requested = cells.compute_row_indices(), context_mask[cells.contexts]
    if not is_requested.any():
        description = f" in {dict(context)}" if context else ""
        raise InputError(f"The test set has no rows{description}. Pass other test data or context.")
    if sample is not None:
        test_users = np.flatnonzero(np.bincount(rows[is_requested]))
        is_sampled = np.zeros(cells.n_users, bool)
        is_sampled[np.random.default_rng(seed).permutation(test_users)[:sample]] = True
        cells = filter_cells(cells, is_sampled[rows])
        rows, is_requested = cells.compute_row_indices(), context_mask[cells.contexts]

    is_known_user = model.user_flags.has_interactions | model.user_flags.is_personalized
    users = _get_seen_codes(model.user_ids, is_known_user, test.labels[test.dims[0]])
    items = _get_seen_codes(model.item_ids, model.known_items, test.labels[test.dims[1]])
    _check_known_items(model, test, items)
    levels = np.full((len(test.combinations), len(modes)), -1, np.int32)
    has_unseen_level = np.zeros(len(levels), bool)
    for axis, mode in enumerate(modes):
        if mode in test.schema.context:
            is_seen = model.contexts.level_fractions[axis] > 0
            codes = _get_seen_codes(model.contexts.levels[axis], is_seen, test.labels[mode])
            levels[:, axis] = codes[test.combinations[:, test.get_context_axis(mode)]]
            has_unseen_level |= levels[:, axis] < 0

    unseen = (users < 0)[rows], (items < 0)[cells.items], has_unseen_level[cells.contexts]
    counts = {"rows": int(is_requested.sum())}
    for name, mask in zip(("user", "item", "level"), unseen):
        counts[f"unseen_{name}_rows"] = int((mask & is_requested).sum())
    if skip_unseen:
        cells = filter_cells(cells, ~np.logical_or.reduce(unseen))
    return AlignedTestSet(test, cells, context_mask, users, items, levels, parsed_context), counts


def _check_known_items(model: FittedModel, test: Tensor, item_codes: np.ndarray) -> None:
    """Raise `InputError` if the model knows no test item, which suggests mismatched IDs."""
    has_cells = test.item_counts > 0
    if (item_codes[has_cells] < 0).all() and model.known_items.any():
        test_id = test.labels[test.dims[1]][has_cells][:1].item()
        model_id = model.item_ids.labels[model.known_items][:1].item()
        raise InputError(
            f"The model knows no item of the test set, whose IDs look like {test_id!r}, while the "
            f"model's look like {model_id!r}. Load the column {model.schema.item!r} with the same "
            "type and format on both sides, or test on items that the model was fitted on."
        )


def _get_seen_codes(vocabulary: Vocabulary, is_seen: np.ndarray, labels: pd.Index) -> np.ndarray:
    """Return the codes of `labels`, or -1 for those without training data."""
    codes = look_up_codes(vocabulary, labels)
    return np.where(np.append(is_seen, False)[codes], codes, -1).astype(np.int32)


def _match_context(test: Tensor, context: Mapping[str, object]) -> np.ndarray:
    """Return a mask of the combinations of `test` that match `context`.

    Unlike ``Tensor.matching``, this accepts level weights, and levels that the test set lacks.
    """
    level_codes = {}
    for mode, levels in context.items():
        if mode in test.schema.context and levels is not None:
            if isinstance(levels, Mapping | pd.Series):
                levels = [level for level, weight in levels.items() if weight > 0]
            codes = Vocabulary(test.labels[mode]).get_codes(as_list(levels))
            level_codes[test.get_context_axis(mode)] = codes
    return match_combinations(test.combinations, level_codes)
