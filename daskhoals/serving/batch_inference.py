"""Recommendations for every user, as a lazy Dask DataFrame."""

import uuid
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
from dask.delayed import Delayed
from dask.task_spec import Task, TaskRef

from daskhoals.execution.blas_threads import limit_blas_threads
from daskhoals.execution.scheduler import get_blocking_client, get_thread_count
from daskhoals.execution.transfer import check_versions
from daskhoals.kernels.csr import CsrMatrix, compute_divisions
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.type_aliases import ContextSpec
from daskhoals.model.user_data import UserData
from daskhoals.serving.filters import Filters
from daskhoals.serving.lazy_scatter import LazyScatter
from daskhoals.serving.recommend import check_exclusion_history
from daskhoals.serving.results import build_result_frame
from daskhoals.serving.retrieval import Ranker
from daskhoals.validation import check_integer

# The target size of one partition's user data and results, which bounds the memory of a task.
BLOCK_BYTES = 2**24
# The minimum work for which a separate task is created, to amortize the scheduling overhead.
MIN_TASK_MULTIPLY_ADDS = 2**31


class SharedInputs(NamedTuple):
    """The inputs that all tasks have in common."""

    ranker: Ranker
    n: int
    user_name: str
    item_name: str
    items: pd.Index


class UserBatch(NamedTuple):
    """The inputs of one task: a range of users, their IDs, and their own item lists."""

    users: UserData
    ids: pd.Index
    banned: CsrMatrix | None
    candidates: CsrMatrix | None


def recommend_all(
    model: FittedModel, n: int, context: ContextSpec, filters: Filters
) -> dd.DataFrame:
    """Build a lazy DataFrame of every user's top `n` items, with one task per user range."""
    check_exclusion_history(model, filters.exclude)
    ranker = filters.make_ranker(
        model, model.contexts.parse_context(context), not model.users.is_personalized.all()
    )
    shared_inputs = SharedInputs(
        ranker,
        check_integer("n", n, minimum=1),
        model.schema.user,
        model.schema.item,
        model.item_ids.labels,
    )
    ids = model.user_ids.labels
    banned = filters.get_banned_items(model, ids)
    candidates = filters.get_candidate_items(model, ids)
    needs_cells = ranker.excluded_combinations is not None or model.scores_need_cells
    users = model.users if needs_cells else model.users._replace(cells=None)

    def build_batch(start: int, stop: int) -> UserBatch:
        # Use take, because pickling a slice of a string index would serialize all IDs.
        codes = np.arange(start, stop)
        return UserBatch(
            users.slice_range(start, stop),
            ids.take(codes),
            banned and banned.take_rows(codes),
            candidates and candidates.take_rows(codes),
        )

    bytes_per_user = 4 * users.rows.shape[1] + 32 + (24 * model.user_counts if needs_cells else 0)
    bytes_per_user = np.broadcast_to(bytes_per_user, model.n_users)
    if candidates is not None:
        bytes_per_user = bytes_per_user + 4 * np.diff(candidates.indptr)
    total_bytes = bytes_per_user.sum() + 2 * model.items.vectors.base.nbytes + 48 * model.n_items
    token = uuid.uuid4().hex
    shared_key = f"item-vectors-{token}"
    inputs = LazyScatter(int(total_bytes), root_key=shared_key)
    if inputs.is_inline and (client := get_blocking_client()):  # Otherwise the transfer checks.
        check_versions(client)
    graph: dict[Any, Task] = {shared_key: Task(shared_key, inputs.add_input(lambda: shared_inputs))}
    for index, bounds in enumerate(
        _partition_users(model, bytes_per_user + 48 * min(shared_inputs.n, model.n_items))
    ):
        key = (f"recommend-{token}", index)
        graph[key] = Task(
            key,
            _recommend_batch,
            TaskRef(shared_key),
            inputs.add_input(partial(build_batch, *bounds)),
        )
    partitions = [
        Delayed(key, {task_key: graph[task_key] for task_key in (shared_key, key)})
        for key in list(graph)[1:]
    ]
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_delayed(
            partitions,
            _recommend_batch(shared_inputs, partial(build_batch, 0, 0)),
            verify_meta=False,
        )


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


@limit_blas_threads()
def _recommend_batch(
    shared_inputs: SharedInputs, load_batch: Callable[[], UserBatch]
) -> pd.DataFrame:
    users, ids, banned, candidates = load_batch()
    top = shared_inputs.ranker.find_top_items(
        users, np.arange(len(ids)), shared_inputs.n, banned, candidates=candidates, user_ids=ids
    )
    return build_result_frame(
        {shared_inputs.user_name: ids.array},
        shared_inputs.item_name,
        shared_inputs.items,
        top,
        ~(users.is_personalized & users.has_interactions),
    )
