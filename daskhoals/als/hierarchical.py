"""The default method: a model that all contexts share, plus a shrunk deviation per context.

The score is ``users[u] @ M(c) @ items[i]``, with ``M(c) = I + D(c)``. The deviations ``D(c)`` are
penalized and have a weighted mean of zero, so a rare or uninformative context gets the shared
model.

The first sweeps are plain ALS on the user x item matrix, and the last ones are Direct-HOALS. A
strong interaction between users and contexts can cancel out in that matrix. If ``interaction_test``
finds one, all sweeps are Direct-HOALS.
"""

import math

import numpy as np

from daskhoals.als import direct, matrix
from daskhoals.als.kernels import interaction_test
from daskhoals.als.kernels.adaptive_shrinkage import (
    MIN_NOISE_RATIO,
    compute_gradient_statistics,
    estimate_noise_ratios,
)
from daskhoals.als.kernels.conjugate_gradient import Shrinkage
from daskhoals.als.kernels.context_updates import ContextParameters
from daskhoals.als.partitioning import UserBlocks
from daskhoals.als.regularization_schedule import Schedule
from daskhoals.als.state_serialization import State
from daskhoals.als.tensor_updates import TensorUpdates
from daskhoals.als.training_loop import Stage, TrainingPlan
from daskhoals.execution.task_graph import (
    Handle,
    PerPartition,
    TaskNode,
    create_task,
    map_partitions,
)

# The fraction of the sweeps that fit the deviations. It is small, as those sweeps cost the most.
CONTEXT_SWEEP_FRACTION = 0.125
# The core's penalty relative to the mean curvature, per unit of shrinkage. Preferences without a
# strong interaction need more, because the factors have already fitted their noise.
CORE_SHRINKAGE_SCALE, PREFERENCE_SHRINKAGE_SCALE = 0.5, 1.0
# An interaction that explains more than this fraction of the variance skips plain ALS.
STRONG_INTERACTION_THRESHOLD = 0.15
# The interaction test samples a tenth of the entries, within these bounds. The lower gives it
# statistical power, and the upper limits the cost of its single task.
SAMPLE_SIZE_RANGE = (40_000, 1_000_000)


def plan_hierarchical(
    updates: TensorUpdates,
    blocks: UserBlocks,
    ranks: tuple[int, ...],
    schedule: Schedule,
    tucker: bool,
    shrinkage: float,
    noise_variance: float,
) -> TrainingPlan:
    """Return the training plan of ``method="auto"`` for a tensor with contexts."""
    n_sweeps, seed, initial_factors = schedule.n_sweeps, schedule.seed, schedule.initial_factors
    rng, tensor, weights = np.random.default_rng(seed), updates.tensor, updates.level_weights
    shapes = list(zip(tensor.shape[2:], ranks[2:]))
    has_strong_interaction = measure_interaction(updates, blocks) > STRONG_INTERACTION_THRESHOLD
    relative = CORE_SHRINKAGE_SCALE * shrinkage
    if has_strong_interaction:
        relative *= MIN_NOISE_RATIO
    elif tucker and updates.objective.has_preferences:
        relative = PREFERENCE_SHRINKAGE_SCALE * shrinkage
    absolute = relative * noise_variance * ranks[0]
    # A diagonal M(c) cannot rotate components, so CP on implicit feedback must fit the contexts
    # from the first sweep.
    always_fit_contexts = has_strong_interaction or (
        not tucker and updates.objective.has_preferences
    )
    if tucker:
        contexts = [
            _make_level_contrasts(level_weights)
            if size == rank
            else _orthonormalize_factor(rng.normal(size=(size, rank)), level_weights)[0]
            for (size, rank), level_weights in zip(shapes, weights)
        ]
        model = ContextParameters(direct.make_initial_core(ranks, rng), tuple(contexts))
    else:
        contexts = [rng.normal(0, always_fit_contexts / len(shapes), shape) for shape in shapes]
        model = center_context_factors(ContextParameters(None, tuple(contexts)), weights)

    # At full rank the core alone spans every deviation of a mode.
    learned_modes = [mode for mode, (size, rank) in enumerate(shapes) if 1 < rank < size]

    def get_shrinkages(
        users: list[Handle], gram: Handle, items: list[TaskNode], model: Handle
    ) -> dict[int | None, Shrinkage | TaskNode]:
        """Map each context mode to update, or None for the core, to its penalty."""
        if not tucker:
            return dict.fromkeys(
                range(len(shapes)),
                Shrinkage(absolute, relative if has_strong_interaction else shrinkage, 1.0),
            )
        if math.prod(ranks[2:]) == 1:
            return {}
        core: Shrinkage | TaskNode = Shrinkage(absolute, relative, frozen_count=1)
        if not has_strong_interaction:
            arguments = PerPartition(users), gram, PerPartition(items), model, updates.problem
            terms = map_partitions(
                "gradient-statistics", compute_gradient_statistics, updates.fibers, *arguments
            )
            statistics = updates.executor.tree_sum("gradient-statistics", terms)
            core = create_task(
                "gradient-statistics",
                _compute_core_shrinkage,
                statistics,
                absolute,
                relative,
                partition_index=0,
            )
        return {None: core} | dict.fromkeys(
            learned_modes, Shrinkage(relative=shrinkage, frozen_count=1)
        )

    item_unfolding = updates.unfold_items(ranks[1])
    initial_state = direct.build_initial_state(
        updates, item_unfolding, blocks.bounds, model, seed, initial_factors
    )

    def build_context_sweep(state: State) -> tuple[State, TaskNode]:
        def build_centering_task(model: Handle) -> TaskNode:
            return create_task(
                "center-contexts", center_context_factors, model, weights, partition_index=0
            )

        return direct.build_sweep(
            updates, item_unfolding, get_shrinkages, state, build_centering_task, has_one_sweep
        )

    def build_matrix_sweep(
        state: State, balance: bool = False, relaxation: float = 1.0
    ) -> tuple[State, TaskNode]:
        users, items, loss = matrix.build_sweep(
            flat_unfolding, state["users"], state["items"], balance, relaxation
        )
        return {"users": users, "items": items, "model": state["model"]}, loss

    starts_with_matrix = ranks[0] == ranks[1] and not (initial_factors or always_fit_contexts)
    matrix_sweep_count = (
        n_sweeps - math.ceil(CONTEXT_SWEEP_FRACTION * n_sweeps) if starts_with_matrix else 0
    )
    # Without context factors to update, one sweep that ends with a second core update ranks as well
    # as the converged model: the mean NDCG on validation splits of six logs is within 1%.
    has_one_sweep = schedule.stops_early and matrix_sweep_count > 0 and not learned_modes
    if matrix_sweep_count:
        flat_unfolding = matrix.unfold_flat(
            updates.executor,
            tensor,
            blocks,
            ranks[1],
            updates.objective,
            item_unfolding.uses_distributed_cg,
        )
        _, initial_state["items"] = matrix.initialize_factors(
            flat_unfolding, (seed, 0), spectral=True
        )
    elif not initial_factors:
        initial_state, _ = direct.build_sweep(updates, item_unfolding, lambda *_: {}, initial_state)
    stages = [
        Stage("shared", build_matrix_sweep, matrix_sweep_count),
        Stage(
            "contexts", build_context_sweep, 1 if has_one_sweep else n_sweeps - matrix_sweep_count
        ),
    ]
    if updates.objective.includes_missing_entries:
        stages[:1] = matrix.accelerate_stage(stages[0], schedule, is_final=False)
    bounds = {"users": blocks.bounds, "items": item_unfolding.column_bounds}
    return TrainingPlan(
        initial_state, bounds, stages, lambda state: direct.gather_decomposition(updates, state)
    )


def measure_interaction(updates: TensorUpdates, blocks: UserBlocks) -> float:
    """Return the fraction of variance that the user-context interaction explains in a sample."""
    tensor, has_preferences = updates.tensor, updates.objective.has_preferences
    sampling_interval = tensor.nnz / np.clip(tensor.nnz / 10, *SAMPLE_SIZE_RANGE)
    samples = blocks.map_cells(
        "interaction-test", interaction_test.sample_block_users, sampling_interval
    ).cells
    effect = create_task(
        "interaction-test",
        interaction_test.estimate_interaction_effect,
        samples,
        tensor.shape[1],
        has_preferences,
        partition_index=0,
    )
    return updates.executor.compute(effect)


def _compute_core_shrinkage(
    statistics: tuple[np.ndarray, np.ndarray], absolute: float, relative: float
) -> Shrinkage:
    """Scale the penalty of each core slice by its noise-to-signal ratio."""
    ratios = estimate_noise_ratios(statistics)
    return Shrinkage(absolute * ratios, relative * ratios, frozen_count=1)


def center_context_factors(
    model: ContextParameters, weights: tuple[np.ndarray, ...]
) -> ContextParameters:
    """Return parameters for which the weighted mean of ``M(c)`` is the identity."""
    if model.core is None:
        means = [level_weights @ factor for factor, level_weights in zip(model.contexts, weights)]
        return ContextParameters(
            None,
            tuple(
                (factor + 1 - mean).astype(np.float32)
                for factor, mean in zip(model.contexts, means)
            ),
        )
    contexts, changes = zip(*map(_orthonormalize_factor, model.contexts, weights))
    core = model.core.reshape(len(model.core), *map(len, changes), -1)
    for axis, change in enumerate(changes, 1):
        core = np.moveaxis(np.tensordot(change, core, (1, axis)), 0, axis)
    core = np.ascontiguousarray(core.reshape(model.core.shape), np.float32)
    core[:, 0] = np.eye(len(core), core.shape[2])
    return ContextParameters(core, contexts)


def _make_level_contrasts(weights: np.ndarray) -> np.ndarray:
    """Return a centered square factor whose column k contrasts the level of k-th highest weight.

    That column is 0 for all rarer levels. Core slices are shrunk separately, so in any other basis
    a rare level would inherit an arbitrary multiple of a frequent level's deviation.
    """
    most_frequent, *others = np.argsort(-weights, kind="stable")
    contrasts = np.zeros((len(weights), len(others)))
    contrasts[others, range(len(others))] = weights[most_frequent]
    contrasts[most_frequent] = -weights[others]
    return np.c_[np.ones(len(weights)), np.linalg.qr(contrasts).Q].astype(np.float32)


def _orthonormalize_factor(
    factor: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a centered factor and the change of basis that restores ``factor`` from it.

    Its first column is 1. The others have a weighted mean of 0 before they are orthonormalized.
    """
    means, change = weights @ factor[:, 1:], np.eye(factor.shape[1])
    left, singular_values, right = np.linalg.svd(factor[:, 1:] - means, full_matrices=False)
    # Use the nearest orthonormal columns, because singular vectors have arbitrary signs.
    is_nonzero = singular_values > 1e-6 * singular_values.max(initial=0)
    change[0, 1:], change[1:, 1:] = means, (right.T * singular_values) @ right
    return np.c_[np.ones(len(factor)), (left * is_nonzero) @ right].astype(
        np.float32
    ), change.astype(np.float32)
