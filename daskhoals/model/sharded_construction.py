"""Building a model whose users stay on the workers that hold their events."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from daskhoals.als.scratch import StoredFactor
from daskhoals.data import Tensor
from daskhoals.execution.factory import create_executor
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import build_indptr
from daskhoals.kernels.decomposition import Decomposition
from daskhoals.kernels.objective import Objective
from daskhoals.model.construction import build_model, summarize_events
from daskhoals.model.feature_updates import attach_feature_tables
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.sharded_segment import ShardedSegment
from daskhoals.model.user_data import UserData
from daskhoals.model.user_store import UserStore


def build_sharded_model(
    tensor: Tensor,
    events: Tensor,
    decomposition: Decomposition,
    objective: Objective,
    keep_history: bool,
    half_life: float | None,
) -> FittedModel:
    """Return the result of ``build_model`` and ``attach_feature_tables``, with one shard per block.

    `events` is ``remove_features(tensor)``, on which `decomposition` was fitted. Its user factor
    may be a ``StoredFactor``, which does not include the prior of `objective`.
    """
    factor: Any = decomposition.users
    no_rows = factor.read_rows(0, 0) if isinstance(factor, StoredFactor) else factor[:0].copy()
    model = build_model(events, decomposition._replace(users=no_rows), objective, False, half_life)
    first = model.user_store.first
    users = first.users._replace(rows=np.zeros((events.shape[0], 0), np.float32))
    model = replace(model, user_store=UserStore.from_users(users, first.new_ids))
    model = attach_feature_tables(model, tensor)

    first, table = model.user_store.first, tensor.features.users
    is_fitted = None if table is None or table.is_added is None else ~table.is_added
    row_bounds = tensor.bounds if is_fitted is None else build_indptr(is_fitted)[tensor.bounds]
    executor = create_executor(check_version=False)
    blocks = tensor.events.get_handles(executor)
    tasks = []
    for block, bounds, rows in zip(blocks, pairwise(tensor.bounds), pairwise(row_bounds)):
        source = (factor, *rows) if isinstance(factor, StoredFactor) else factor[slice(*rows)]
        arrays = first.users.biases, is_fitted
        tasks.append([block, source, *(a if a is None else a[slice(*bounds)] for a in arrays)])
    shards = executor.map(_build_shard, tasks, objective, tensor.time_range, keep_history)
    empty_users = executor.gather(executor.map(UserData.take_users, shards[:1], np.arange(0)))[0]
    segment = ShardedSegment(
        shards, tensor.bounds, first.new_ids, first.counts, empty_users, executor=executor
    )
    return replace(model, user_store=replace(model.user_store, segments=(segment,)))


def _build_shard(
    task: list, objective: Objective, time_range: tuple[int, ...] | None, keep_history: bool
) -> UserData:
    events, rows, biases, is_fitted = task
    cells: Cells = summarize_events(events, time_range, ())._replace(start=0)
    counts = np.diff(cells.indptr)
    if isinstance(rows, tuple):
        rows = StoredFactor.read_rows(*rows)
        objective.add_prior(rows, counts if is_fitted is None else counts[is_fitted])
    if is_fitted is not None:
        fitted_rows, rows = rows, np.zeros((len(counts), rows.shape[1]), np.float32)
        rows[is_fitted] = fitted_rows
    return UserData(rows, biases, counts, cells if keep_history else None)
