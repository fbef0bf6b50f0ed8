"""Recommendations for every user, as a lazy Dask DataFrame."""

import uuid
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
from dask.delayed import Delayed
from dask.sizeof import sizeof
from dask.task_spec import Task

from daskhoals.execution.blas_threads import limit_blas_threads
from daskhoals.execution.factory import create_executor
from daskhoals.execution.scheduler import get_blocking_client, get_thread_count
from daskhoals.kernels.csr import CsrMatrix, compute_divisions
from daskhoals.kernels.patched_rows import PatchedRows
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.item_table import ItemTable
from daskhoals.model.type_aliases import ContextSpec
from daskhoals.model.user_batches import attach_users, detach_users
from daskhoals.model.user_store import UserStore
from daskhoals.serving.filters import Filters
from daskhoals.serving.recommend import check_exclusion_history
from daskhoals.serving.results import build_result_frame
from daskhoals.serving.retrieval import Ranker
from daskhoals.validation import check_integer

# The target size of one partition's user data and results, which bounds the memory of a task.
BLOCK_BYTES = 2**24
# The minimum work for which a separate task is created, to amortize the scheduling overhead.
MIN_TASK_MULTIPLY_ADDS = 2**31
# Smaller inputs are embedded in the graph, and larger ones are sent to an open client one by one.
# Dask warns about a graph from 10 MB.
MAX_EMBEDDED_BYTES = 8_000_000
CELL_BYTES, ID_BYTES = 24, 32  # Estimates for a cell, and for a user's ID and count.


class SharedInputs(NamedTuple):
    """The inputs that all tasks have in common. `model` has no users."""

    model: FittedModel
    ranker: Ranker
    n: int


class UserBatch(NamedTuple):
    """The inputs of one task: a range of users, and their own item lists."""

    users: UserStore
    banned: CsrMatrix | None
    candidates: CsrMatrix | None


class _Constant:
    """A task that returns `value`, which Dask neither traverses nor hashes."""

    def __init__(self, value: object) -> None:
        self.value, self.key = value, f"recommend-input-{uuid.uuid4().hex}"

    def __call__(self) -> object:
        return self.value

    def __dask_tokenize__(self) -> str:
        return self.key


def recommend_all(
    model: FittedModel, n: int, context: ContextSpec, filters: Filters
) -> dd.DataFrame:
    """Build a lazy DataFrame of every user's top `n` items, with one task per user range."""
    check_exclusion_history(model, filters.exclude)
    store = model.user_store.merged
    has_cold_users = store.first.is_sharded or not model.users.is_personalized.all()
    ranker = filters.make_ranker(model, model.contexts.parse_context(context), has_cold_users)
    shared_inputs = SharedInputs(detach_users(model), ranker, check_integer("n", n, minimum=1))
    banned = filters.get_banned_items(model, model.user_ids.labels)
    candidates = filters.get_candidate_items(model, model.user_ids.labels)

    def build_batch(start: int, stop: int) -> UserBatch:
        codes = np.arange(start, stop)
        lists = (pairs and pairs.take_rows(codes) for pairs in (banned, candidates))
        return UserBatch(store.take_batch(codes), *lists)

    sizes = model.user_counts * (CELL_BYTES * model.keeps_history)
    sizes += 4 * model.shared.users.shape[1] + ID_BYTES
    input_bytes = ID_BYTES * model.n_users if store.first.is_sharded else sizes.sum()
    input_bytes += _estimate_item_bytes(shared_inputs.model.items)
    if candidates is not None:
        sizes += 4 * np.diff(candidates.indptr)
    sizes += 48 * min(shared_inputs.n, model.n_items)
    ranges = _partition_users(model, sizes)
    del sizes
    add_input: Callable[[object], object] = _embed_value
    if get_blocking_client():
        executor = create_executor()
        add_input = executor.store_value if input_bytes > MAX_EMBEDDED_BYTES else add_input
    shared, recommend = add_input(shared_inputs), dask.delayed(_recommend_batch, pure=False)
    partitions = [recommend(shared, add_input(build_batch(*bounds))) for bounds in ranges]
    with dask.config.set({"dataframe.convert-string": False}):
        meta = _recommend_batch(shared_inputs, build_batch(0, 0))
        return dd.from_delayed(partitions, meta, verify_meta=False)


def _estimate_item_bytes(items: ItemTable) -> int:
    """Return the approximate size of `items`, with their search index and a ranker's arrays."""
    arrays = [
        array.base if isinstance(array, PatchedRows) else array for array in items.arrays.values()
    ]
    byte_count = sizeof([arrays, items.statistics, items.popularity]) + 48 * len(items)
    byte_count += 4 * items.vectors.base.nbytes
    return byte_count + (items.features.table.nbytes if items.features else 0)


def _embed_value(value: object) -> Delayed:
    constant = _Constant(value)
    return Delayed(constant.key, {constant.key: Task(constant.key, constant)})


def _partition_users(model: FittedModel, bytes_per_user: np.ndarray) -> Iterator[tuple[int, int]]:
    """Split the users into (start, stop) ranges of similar size in bytes."""
    multiply_add_count = model.n_users * model.n_items * (model.items.vectors.shape[1] + 8)
    partition_count = max(
        bytes_per_user.sum() // BLOCK_BYTES + 1,
        min(multiply_add_count // MIN_TASK_MULTIPLY_ADDS, 2 * get_thread_count()),
    )
    bounds = (
        compute_divisions(bytes_per_user, partition_count).tolist() if model.n_users else [0, 0]
    )
    return pairwise(bounds)


def _recommend_batch(shared_inputs: SharedInputs, batch: UserBatch) -> pd.DataFrame:
    with limit_blas_threads():
        model = attach_users(shared_inputs.model, batch.users)
        users, ids = model.users, model.user_ids.labels
        top = shared_inputs.ranker.find_top_items(
            users,
            np.arange(len(ids)),
            shared_inputs.n,
            batch.banned,
            candidates=batch.candidates,
            user_ids=ids,
        )
    return build_result_frame(
        {model.schema.user: ids.array},
        model.schema.item,
        model.item_ids.labels,
        top,
        ~(users.is_personalized & users.has_interactions),
    )
