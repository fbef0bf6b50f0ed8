"""Items that go with an item, from their co-occurrence in the model's stored history."""

import numpy as np
import pandas as pd

from daskhoals.kernels.block_construction import filter_cells
from daskhoals.kernels.csr import expand_indptr
from daskhoals.kernels.top_k import find_top_k_in_scores
from daskhoals.ranking.cooccurrence import WHOLE_HISTORY, OccurrenceIndex, Window, compute_rows
from daskhoals.ranking.histories import Histories, order_histories
from daskhoals.serving.inputs import get_known_codes
from daskhoals.serving.model import FittedModel
from daskhoals.serving.results import build_result_frame
from daskhoals.serving.retrieval import MAX_SCORE_MATRIX_SIZE
from daskhoals.serving.type_aliases import ContextSpec, Ids
from daskhoals.validation import check_integer

# Two events a day apart count half. On the validation periods of five logs, a day
# predicted later baskets better than ten minutes or an hour, and about as well as a week.
MIN_TIME_SCALE_SECONDS = 86_400.0
# In a log without sessions or baskets, few pairs are a day apart, and chance would decide among
# them. So the time scale spans at least this many of the short gaps between a user's items.
GAPS_PER_TIME_SCALE = 100
# A user with n items has the weight n ** -LENGTH_EXPONENT, so that long histories do not dominate.
LENGTH_EXPONENT = 0.25
# The weight of co-occurrence in any context. It fills a list where the requested context has few
# pairs. It is small because items that are viewed together are substitutes rather than complements.
OTHER_CONTEXT_WEIGHT = 0.002
# Substitutes are often viewed together and seldom bought together, so a pair's count is multiplied
# by this power of the requested context's share of the pair. On REES46, a higher power lists fewer
# substitutes, but predicts later carts less well, because users also cart alternatives.
CONTEXT_SHARE_EXPONENT = 0.4
# An index is as large as the history, so only this many contexts are cached.
MAX_CACHED_INDEXES = 8


def find_related_items(
    model: FittedModel,
    items: Ids,
    n: int,
    context: ContextSpec,
    allowed: np.ndarray | None,
) -> pd.DataFrame:
    """Return the `n` items in the mask `allowed` that co-occur most with `items`."""
    n = min(check_integer("n", n, minimum=1), model.n_items)
    parsed_context = model.contexts.parse_context(context)
    combination_mask = model.contexts.compute_combination_weights(parsed_context) > 0
    overall_index = get_occurrence_index(model)
    index = get_occurrence_index(model, combination_mask)
    if (window := model.cache.get("related_window")) is None:
        window = model.cache["related_window"] = _choose_window(overall_index.histories)
    ids, codes = get_known_codes(
        model.item_ids, model.known_items, items, model.schema.item, skip_unknown=True
    )
    scales = np.ones(model.n_items, np.float32) if allowed is None else allowed.astype(np.float32)
    chunk_size = max(MAX_SCORE_MATRIX_SIZE // model.n_items, 1)
    chunks = [
        find_top_k_in_scores(_compute_scores(chunk, index, overall_index, window, scales), n)
        for chunk in np.split(codes, range(chunk_size, len(codes), chunk_size))
    ]
    related, scores = map(np.concatenate, zip(*chunks))
    related[scores <= 0] = -1
    return build_result_frame(
        {model.schema.item: ids}, "related", model.item_ids.labels, (related, scores)
    )


def _choose_window(histories: Histories) -> Window:
    """Return the window whose time scale suits the lower quartile of the gaps within histories."""
    is_same_user = np.diff(expand_indptr(histories.indptr, np.int32)) == 0
    gaps = np.abs(np.diff(histories.times))[is_same_user] if len(histories.times) else []
    short_gap = float(np.quantile(gaps, 0.25)) if len(gaps) else 0.0
    time_scale = max(MIN_TIME_SCALE_SECONDS, GAPS_PER_TIME_SCALE * short_gap)
    return WHOLE_HISTORY._replace(time_scale=time_scale)


def _compute_scores(
    items: np.ndarray,
    index: OccurrenceIndex,
    overall_index: OccurrenceIndex,
    window: Window,
    scales: np.ndarray,
) -> np.ndarray:
    """Return the (len(items), n_items) scores in the context of `index`, 0 for unrelated items."""
    scores = np.zeros((len(items), len(scales)), np.float32)
    overall, _ = compute_rows(items, overall_index, window, scales, len(scales))
    overall_entries = overall.get_row_indices(), overall.indices
    scores[overall_entries] = overall.values
    if index is not overall_index:
        inside, _ = compute_rows(items, index, window, scales, len(scales))
        entries = inside.get_row_indices(), inside.indices
        shares = np.minimum((1 + inside.values) / (1 + scores[entries]), 1)
        scores[overall_entries] *= OTHER_CONTEXT_WEIGHT
        scores[entries] += inside.values * shares**CONTEXT_SHARE_EXPONENT
    return scores


def get_occurrence_index(
    model: FittedModel, combination_mask: np.ndarray | None = None
) -> OccurrenceIndex:
    """Return the cached index of the histories in the masked combinations, or in all of them."""
    cells = model.require_history("Finding related items")
    if combination_mask is not None and combination_mask[model.combination_counts > 0].all():
        combination_mask = None
    key = None if combination_mask is None else combination_mask.tobytes()
    indexes = model.cache.setdefault("occurrence_indexes", {})
    if (index := indexes.get(key)) is not None:
        return index
    if combination_mask is not None:
        cells = filter_cells(cells, combination_mask[cells.contexts])
    histories = order_histories(cells)
    lengths = np.diff(histories.indptr)
    weights = lengths.repeat(lengths) ** -LENGTH_EXPONENT
    if len(indexes) >= MAX_CACHED_INDEXES:
        indexes.clear()
    index = indexes[key] = OccurrenceIndex.from_histories(histories, weights, model.n_items)
    return index
