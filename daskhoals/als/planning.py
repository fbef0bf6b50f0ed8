"""The entry point of a fit: from the parameters of HOALS to an objective and a training plan."""

from typing import NamedTuple

import numpy as np

from daskhoals.als import auto_parameters, matrix
from daskhoals.als.bias_model import BiasResiduals, fit_biases
from daskhoals.als.direct import plan_direct
from daskhoals.als.hierarchical import plan_hierarchical
from daskhoals.als.parallel import CoreSolver, plan_parallel
from daskhoals.als.partitioning import UserBlocks, partition_user_blocks
from daskhoals.als.regularization_schedule import Schedule
from daskhoals.als.regularization_search import choose_shrinkage
from daskhoals.als.tensor_updates import TensorUpdates
from daskhoals.als.training_loop import TrainingPlan
from daskhoals.data import Tensor
from daskhoals.execution.executor import Executor
from daskhoals.kernels.decomposition import Decomposition
from daskhoals.kernels.objective import Objective

# Sweeps of each validation fit. Comparing penalties does not require convergence.
TRIAL_SWEEP_COUNT = 7


class HoalsConfig(NamedTuple):
    """The validated parameters of a fit.

    An ``alpha``, ``regularization`` or ``balance`` of None means ``"auto"``. ``balance`` is the
    exponent of the inverse-frequency level weights, ``shrinkage`` scales the penalty on the context
    deviations, and ``initial_factors`` is a warm start. ``stops_early`` is as in ``Schedule``.
    """

    ranks: tuple[int, ...]
    method: str
    tucker: bool
    projection: bool
    implicit: bool
    alpha: float | None
    regularization: float | None
    exponent: float
    n_sweeps: int
    seed: int
    tol: float
    log_transform: bool
    balance: float | None = 0.0
    shrinkage: float = 0.0
    initial_factors: Decomposition | None = None
    stops_early: bool = False


def plan_hoals(
    executor: Executor, tensor: Tensor, config: HoalsConfig, decompose_core: CoreSolver
) -> tuple[TrainingPlan, Objective]:
    """Return the training plan of ``config.method`` and the objective that it minimizes.

    Pass the plan to ``run_training_loop``. Planning already runs tasks: it persists the data, and
    for ratings it may fit biases and search for the regularization.
    """
    has_contexts = len(tensor.dims) > 2
    builds_design = has_contexts and config.method != "parallel"
    raw_blocks = partition_user_blocks(executor, tensor, max(config.ranks[:2]), builds_design)
    if config.method == "auto" and not config.implicit:
        return plan_ratings(executor, tensor, raw_blocks, config)
    objective = resolve_objective(executor, tensor, raw_blocks, config)
    if has_contexts and config.method == "parallel":
        model_arguments = (
            config.ranks,
            make_schedule(tensor, config),
            config.projection,
            config.tucker,
        )
        return plan_parallel(
            executor, tensor, raw_blocks, objective, *model_arguments, decompose_core
        ), objective
    blocks = raw_blocks.apply_weights(objective, tensor)
    return plan_alternating(executor, tensor, blocks, objective, config), objective


def plan_alternating(
    executor: Executor,
    tensor: Tensor,
    blocks: UserBlocks,
    objective: Objective,
    config: HoalsConfig,
    noise_variance: float = 1.0,
) -> TrainingPlan:
    """Return the matrix, direct or hierarchical plan for the weighted ``blocks``."""
    ranks, schedule = config.ranks, make_schedule(tensor, config)
    if len(tensor.dims) == 2:
        return matrix.plan_matrix(executor, tensor, blocks, objective, ranks[0], schedule)
    blocks = blocks.persist_cells(executor)
    updates = TensorUpdates(executor, tensor, blocks, objective)
    if config.method == "direct":
        return plan_direct(updates, blocks.bounds, ranks, schedule, config.tucker)
    return plan_hierarchical(
        updates, blocks, ranks, schedule, config.tucker, config.shrinkage, noise_variance
    )


def plan_ratings(
    executor: Executor, tensor: Tensor, raw_blocks: UserBlocks, config: HoalsConfig
) -> tuple[TrainingPlan, Objective]:
    """Plan the default method on ratings: fit biases, then factorize their residuals."""
    objective = Objective("observed", exponent=config.exponent, per_pair=len(tensor.dims) > 2)

    def make_objective(ratings: BiasResiduals, penalty: float) -> Objective:
        scaled = auto_parameters.rescale_regularization(
            penalty * ratings.noise_std, tensor, config.exponent
        )
        return objective._replace(regularization=scaled)

    def plan_trial(
        executor: Executor, train: BiasResiduals, penalty: float, shrinkage_multiplier: float
    ) -> TrainingPlan:
        trial_config = config._replace(n_sweeps=TRIAL_SWEEP_COUNT, initial_factors=None)
        trial_config = trial_config._replace(shrinkage=config.shrinkage * shrinkage_multiplier)
        arguments = tensor, train.blocks, make_objective(train, penalty)
        return plan_alternating(executor, *arguments, trial_config, train.noise_std**2)

    if config.regularization is None:
        penalty, shrinkage_multiplier = choose_shrinkage(
            executor, tensor, raw_blocks, objective, config.seed, plan_trial
        )
        config = config._replace(shrinkage=config.shrinkage * shrinkage_multiplier)
    ratings = fit_biases(executor, tensor, raw_blocks.apply_weights(objective, tensor))
    if config.regularization is None:
        objective = make_objective(ratings, penalty)
    else:
        objective = objective._replace(regularization=config.regularization)

    def attach_biases(fitted: Decomposition) -> Decomposition:
        users = np.concatenate(executor.compute(ratings.user_biases))
        return fitted._replace(biases=ratings.estimate.biases._replace(users=users))

    plan = plan_alternating(
        executor, tensor, ratings.blocks, objective, config, ratings.noise_std**2
    )
    user_damping, item_damping, *_ = ratings.estimate.dampings
    return plan.map_result(attach_biases), objective._replace(
        bias_damping=(user_damping, item_damping)
    )


def make_schedule(tensor: Tensor, config: HoalsConfig) -> Schedule:
    """Return the schedule, which anneals the regularization if it was given for ratings."""
    initial_regularization = 0.0
    if not config.implicit and config.regularization is not None:
        initial_regularization = auto_parameters.rescale_regularization(
            auto_parameters.compute_value_std(tensor), tensor, config.exponent
        )
    return Schedule(
        config.n_sweeps,
        config.seed,
        config.initial_factors,
        initial_regularization,
        config.stops_early,
    )


def resolve_objective(
    executor: Executor, tensor: Tensor, raw_blocks: UserBlocks, config: HoalsConfig
) -> Objective:
    """Return the objective of a model without biases, with each ``"auto"`` value resolved."""
    penalty, exponent = config.regularization, config.exponent
    if not config.implicit:
        objective = Objective("observed", exponent=exponent)
        if penalty is None:
            noise_std = fit_biases(
                executor, tensor, raw_blocks.apply_weights(objective, tensor)
            ).noise_std
            penalty = auto_parameters.rescale_regularization(
                auto_parameters.REGULARIZATION_WITHOUT_BIASES * noise_std, tensor, exponent
            )
        return objective._replace(regularization=penalty)
    is_hierarchical = config.method == "auto" and len(tensor.dims) > 2
    alpha = config.alpha
    if alpha is None:
        alpha = auto_parameters.choose_alpha(tensor, config.method)
    if penalty is None:
        penalty = auto_parameters.choose_implicit_regularization(
            tensor, alpha, exponent, config.method
        )
    per_pair, log_scale = is_hierarchical and config.log_transform, 0.0
    if config.log_transform:
        log_scale = auto_parameters.estimate_upper_quartile(tensor, per_pair)
    return Objective(
        "shares" if is_hierarchical else "implicit",
        alpha,
        penalty,
        exponent,
        log_scale,
        per_pair=per_pair,
        level_weights=auto_parameters.compute_inverse_frequency_weights(tensor, config.balance)
        if is_hierarchical
        else (),
    )
