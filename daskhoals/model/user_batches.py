"""Running a function on batches of a model's users, each of which is read where it is used."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from daskhoals.execution.factory import open_executor
from daskhoals.model.fitted_model import ITEM_CACHES, FittedModel
from daskhoals.model.user_store import UserStore

# The cached properties that do not depend on which users a model holds.
SHARED_CACHES = *ITEM_CACHES, "contexts", "action_index", "_scorers"


def detach_users(model: FittedModel) -> FittedModel:
    """Return `model` without its users, but with every sum over them."""
    store = replace(model.user_store.take_batch(np.arange(0)), features=None)
    store = replace(store, active_count=model.user_store.active_count)
    items = replace(model.items, popularity=model.popularity)
    return replace(model, user_store=store, items=items).reuse_caches(model, *SHARED_CACHES)


def attach_users(detached: FittedModel, batch: UserStore) -> FittedModel:
    """Read `batch`, and return a model that scores its users as the whole model does."""
    store = replace(batch.compacted, active_count=detached.user_store.active_count)
    _ = detached.contexts, detached._scorers
    return replace(detached, user_store=store).reuse_caches(detached, *SHARED_CACHES)


def map_user_batches(
    model: FittedModel,
    function: Callable[..., Any],
    batches: Iterable[tuple[np.ndarray, object]],
    shared: object,
    combine: Callable[[list], Any] | None = None,
) -> Any:
    """Compute ``function(batch_model, argument, shared)`` for each ``(codes, argument)``.

    The users of ``batch_model`` are the ascending `codes` of `model`. Return the list of results,
    or what `combine` reduces it to.
    """
    store, inputs = model.user_store.merged, (function, detach_users(model), shared)
    with open_executor() as executor:
        if executor.is_distributed:
            tasks = [executor.store_value((store.take_batch(c), arg)) for c, arg in batches]
            results = executor.map(_run_batch, tasks, executor.store_value(inputs))
        else:  # A batch is copied only when its task starts.
            results = executor.map(
                lambda batch: _run_batch((store.take_batch(batch[0]), batch[1]), inputs), batches
            )
        return executor.gather(executor.tree_reduce(combine, results) if combine else results)


def _run_batch(task: tuple[UserStore, object], inputs: tuple) -> Any:
    (batch, argument), (function, detached, shared) = task, inputs
    return function(attach_users(detached, batch), argument, shared)
