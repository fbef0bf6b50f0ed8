"""The metrics that need only the scores of held-out cells: errors and the paper's rank.

Scoring a cell costs about as much as sending it to a worker, so this runs on the client's threads.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from daskhoals.evaluation.metrics import PERCENTILE_METRICS, Metric
from daskhoals.evaluation.rank_kernels import compute_group_percentiles
from daskhoals.evaluation.test_set import AlignedTestSet, MetricSums
from daskhoals.execution.local_executor import LocalExecutor
from daskhoals.kernels.block_construction import filter_cells, group_by_code
from daskhoals.kernels.csr import locate_rows
from daskhoals.kernels.item_lists import sum_by_item
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.prediction import predict_pairs

# The number of cells predicted at a time, which bounds each thread's temporary arrays.
PREDICTION_CHUNK_SIZE = 2**18


def score_errors(
    model: FittedModel, test_set: AlignedTestSet, metrics: Sequence[Metric]
) -> Iterator[MetricSums]:
    """Yield the absolute or squared prediction error of each requested test cell."""
    cells = filter_cells(test_set.cells, test_set.context_mask[test_set.cells.contexts])
    users = cells.compute_row_indices()
    errors = _predict_cells(model, test_set, users, cells.items, cells.contexts) - cells.values
    sums = np.ones((2, len(metrics), len(errors)))
    for row, metric in enumerate(metrics):
        sums[0, row] = np.abs(errors) ** (2 if metric.kind == "rmse" else 1)
    yield MetricSums(users, cells.contexts, sums)


def score_paper_protocol(
    model: FittedModel, test_set: AlignedTestSet, metrics: Sequence[Metric]
) -> Iterator[MetricSums]:
    """Yield the weighted percentile rank of each test cell, one combination at a time.

    All of a user's held-out items are ranked, including those with no cell in that combination.
    """
    cells = test_set.cells
    pairs, users = sum_by_item(cells, cells.values), cells.compute_row_indices().astype(np.int64)
    starts, order = group_by_code(cells.contexts, len(test_set.context_mask))
    for combination in np.flatnonzero(test_set.context_mask & (np.diff(starts) > 0)):
        cell_indices = order[starts[combination] : starts[combination + 1]]
        test_users = np.unique(users[cell_indices])
        indptr, entries = locate_rows(pairs.indptr, test_users)
        rows, items = np.repeat(test_users, np.diff(indptr)), pairs.indices[entries]
        scores = _predict_cells(model, test_set, rows, items, np.full(len(rows), combination))
        pair_indices = np.searchsorted(
            rows << 32 | items, users[cell_indices] << 32 | cells.items[cell_indices]
        )
        percentiles = compute_group_percentiles(rows, scores)[:, pair_indices]
        percentiles = percentiles[[PERCENTILE_METRICS.index(metric.kind) for metric in metrics]]
        weights = np.broadcast_to(cells.values[cell_indices].clip(0), percentiles.shape)
        yield MetricSums(
            users[cell_indices],
            cells.contexts[cell_indices],
            np.array([100 * percentiles * weights, weights]),
        )


def _predict_cells(
    model: FittedModel,
    test_set: AlignedTestSet,
    users: np.ndarray,
    items: np.ndarray,
    contexts: np.ndarray,
) -> np.ndarray:
    """Predict the cells with the given test set codes, in parallel chunks."""

    def predict_chunk(start: int) -> np.ndarray:
        chunk = slice(start, start + PREDICTION_CHUNK_SIZE)
        distinct, indices = np.unique(test_set.users[users[chunk]], return_inverse=True)
        codes = np.where(distinct[indices] < 0, -1, indices), test_set.items[items[chunk]]
        levels = test_set.levels[contexts[chunk]]
        return predict_pairs(model, model.take_users(distinct), *codes, levels, test_set.context)

    return np.concatenate(
        [
            np.zeros(0),
            *LocalExecutor().map(predict_chunk, range(0, len(users), PREDICTION_CHUNK_SIZE)),
        ]
    )
