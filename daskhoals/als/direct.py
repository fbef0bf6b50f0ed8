"""Direct-HOALS (Algorithm 1 of the paper): block coordinate descent on the loss of the tensor.

The loss is a sum over users ``u``, items ``i`` and context combinations ``c``::

    sum(weight * (target - users[u] @ M(c) @ items[i])**2) + penalties

One sweep updates the core, each context factor, the users and the items, with the others fixed.
"""

import math
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace

import numpy as np

from daskhoals.als import matrix
from daskhoals.als.kernels.conjugate_gradient import Shrinkage
from daskhoals.als.kernels.context_updates import ContextParameters
from daskhoals.als.kernels.core_contraction import from_core_slices, to_core_slices
from daskhoals.als.regularization_schedule import Schedule
from daskhoals.als.scratch import collect_user_factor
from daskhoals.als.state_serialization import State, gather_factor
from daskhoals.als.tensor_updates import TensorUpdates
from daskhoals.als.training_loop import TrainingPlan
from daskhoals.als.unfolding import Unfolding
from daskhoals.execution.task_graph import Handle, TaskNode, add_terms, create_task, get_field
from daskhoals.kernels.decomposition import Decomposition
from daskhoals.kernels.objective import Objective

# The relative scale of the random part of the initial parameters. It breaks the symmetry between
# components, and keeps each ``M(c)`` near the identity.
INITIAL_NOISE_SCALE = 0.3


def build_sweep(
    updates: TensorUpdates,
    item_unfolding: Unfolding,
    get_shrinkages: Callable[..., Mapping[int | None, Shrinkage | TaskNode]],
    state: State,
    normalize_parameters: Callable[[Handle], Handle] = lambda model: model,
    is_only_sweep: bool = False,
) -> tuple[State, TaskNode]:
    """Build the tasks of one sweep, and return the next state and its loss.

    ``get_shrinkages(users, user_gram, items, model)`` maps each context mode to update, or None for
    the core, to its penalty. ``normalize_parameters`` is applied after those updates. If
    ``is_only_sweep``, they take one CG step before the users and items are solved and one after.
    """
    users, model, losses = state["users"], state["model"], []
    items, user_gram = updates.broadcast_items(state["items"]), updates.sum_user_grams(users)
    shrinkages = get_shrinkages(users, user_gram, items, model)
    for mode, shrinkage in shrinkages.items():
        model, cg_state = updates.solve_parameters(
            mode, users, user_gram, items, model, shrinkage, 1 if is_only_sweep else 0
        )
        losses.append(get_field(cg_state, "penalty"))
    model = normalize_parameters(model)
    users = updates.solve_users(items, model, users)
    item_blocks, loss = updates.solve_items(item_unfolding, users, model, state["items"])
    if is_only_sweep:
        items, user_gram = updates.broadcast_items(item_blocks), updates.sum_user_grams(users)
        for mode, shrinkage in shrinkages.items():
            model, cg_state = updates.solve_parameters(
                mode, users, user_gram, items, model, shrinkage, 1
            )
            losses.append(get_field(cg_state, "loss_change"))
        model = normalize_parameters(model)
    total_loss = create_task("loss", add_terms, loss, *losses, partition_index=0)
    return {"users": users, "items": item_blocks, "model": model}, total_loss


def build_initial_state(
    updates: TensorUpdates,
    item_unfolding: Unfolding,
    user_bounds: np.ndarray,
    model: ContextParameters,
    seed: int,
    initial_factors: Decomposition | None,
) -> State:
    """Return the state of ``initial_factors``, or else ``model``, random items and no users."""
    users: list[Handle] = [None] * len(updates.fibers)
    if initial_factors:
        model = ContextParameters(to_core_slices(initial_factors.core), initial_factors.contexts)
        users = matrix.split_factor("start", initial_factors.users, user_bounds)
    _, items = matrix.initialize_factors(
        item_unfolding, (seed, 0), (None, initial_factors and initial_factors.items)
    )
    return {
        "users": users,
        "items": items,
        "model": create_task("start", ContextParameters, *model),
    }


def gather_decomposition(updates: TensorUpdates, state: State) -> Decomposition:
    """Transfer ``state`` to the client as a ``Decomposition``."""
    core, contexts = updates.executor.compute(state["model"])
    users = collect_user_factor(updates.executor, state["users"])
    items = gather_factor(updates.executor, state["items"])
    return Decomposition(users, items, contexts, from_core_slices(core, contexts))


def make_identity_core(ranks: tuple[int, ...]) -> np.ndarray:
    """Return the core for which ``M(c)`` is the identity if the first context component is 1."""
    core = np.zeros((ranks[0], math.prod(ranks[2:]), ranks[1]), np.float32)
    core[:, 0] = np.eye(ranks[0], ranks[1])
    return core


def make_initial_core(ranks: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Return the identity core, with random further slices if the user and item ranks differ."""
    core = make_identity_core(ranks)
    # Components that the identity does not reach would otherwise remain zero.
    if ranks[0] != ranks[1]:
        core[:, 1:] = rng.normal(
            0, INITIAL_NOISE_SCALE / math.sqrt(core[0].size), core[:, 1:].shape
        )
    return core


def plan_direct(
    updates: TensorUpdates,
    user_bounds: np.ndarray,
    ranks: tuple[int, ...],
    schedule: Schedule,
    tucker: bool,
) -> TrainingPlan:
    """Return the training plan of ``method="direct"``."""
    rng, tensor = np.random.default_rng(schedule.seed), updates.tensor
    contexts = [
        rng.normal(size=shape).astype(np.float32) for shape in zip(tensor.shape[2:], ranks[2:])
    ]
    if tucker:
        for factor in contexts:
            factor[:, 0] = 1
        model = ContextParameters(make_initial_core(ranks, rng), tuple(contexts))
    else:
        model = ContextParameters(
            None, tuple(1 + np.float32(INITIAL_NOISE_SCALE) * factor for factor in contexts)
        )
    # Without a penalty, the core would absorb the scale of the factors. With a penalty toward zero
    # it can collapse, so its prior is the identity.
    compute_penalties, shrinkages = (
        updates.objective.compute_penalties,
        dict[int | None, Shrinkage](),
    )
    if tucker:
        strength = compute_penalties(tensor.user_counts).sum(dtype=float) / ranks[0]
        shrinkages[None] = Shrinkage(strength, prior=make_identity_core(ranks))
    for mode, counts in enumerate(updates.level_counts):
        shrinkages[mode] = Shrinkage(compute_penalties(counts)[:, None])
    item_unfolding = updates.unfold_items(ranks[1])

    def build_stage_sweep(
        objective: Objective, state: State, update_contexts: bool = True
    ) -> tuple[State, TaskNode]:
        stage_updates = copy(updates)
        stage_updates.objective = objective
        return build_sweep(
            stage_updates,
            replace(item_unfolding, objective=objective),
            lambda *_: shrinkages if update_contexts else {},
            state,
        )

    initial_state = build_initial_state(
        updates, item_unfolding, user_bounds, model, schedule.seed, schedule.initial_factors
    )
    # The core update requires user rows, so solve the users and items first.
    if not schedule.initial_factors:
        penalty = max(schedule.initial_regularization, updates.objective.regularization)
        initial_state, _ = build_stage_sweep(
            updates.objective._replace(regularization=penalty), initial_state, update_contexts=False
        )
    bounds = {"users": user_bounds, "items": item_unfolding.column_bounds}
    stages = schedule.build_stages("tensor", build_stage_sweep, updates.objective)
    return TrainingPlan(
        initial_state, bounds, stages, lambda state: gather_decomposition(updates, state)
    )
