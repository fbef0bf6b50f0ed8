"""Higher Order ALS."""

import copy
import math
from collections.abc import Mapping, Sequence
from datetime import timedelta
from numbers import Integral
from os import PathLike
from typing import Any, Protocol

import numpy as np

from daskhoals.als import auto_parameters
from daskhoals.als.checkpoints import Checkpoint
from daskhoals.als.kernels.factors import check_finite
from daskhoals.als.planning import HoalsConfig, plan_hoals
from daskhoals.als.scratch import get_scratch_directory
from daskhoals.als.training_loop import run_training_loop
from daskhoals.cp.compression import decompose_core
from daskhoals.data import Tensor
from daskhoals.data.small_tensors import run_in_client_if_small
from daskhoals.errors import InputError
from daskhoals.estimators.base import Fit, Recommender
from daskhoals.estimators.memory import check_memory
from daskhoals.estimators.ranks import expand_ranks
from daskhoals.estimators.warm_start import build_warm_start
from daskhoals.execution.factory import open_executor
from daskhoals.execution.task_graph import get_dependencies
from daskhoals.model.fitted_model import FittedModel
from daskhoals.ranking.attributes import learn_attributes
from daskhoals.ranking.periods import sample_event_times
from daskhoals.ranking.time_signals import add_time_signals, learn_time_weights
from daskhoals.storage import locate_file
from daskhoals.urls import redact_url
from daskhoals.validation import check_choice, check_integer, check_number, is_auto

# Limits on a rank, and on the product of the context ranks (the number of core slices). The solvers
# build dense matrices of these orders, so larger values are rejected before any work starts.
MAX_RANK = 4096
MAX_CORE_SLICES = 4096
# The default limits on each context rank and on their product. They are small because the cost of
# a sweep grows with the number of core slices.
AUTO_CONTEXT_RANK = 8
AUTO_CORE_SLICES = 12
# CP, and an integer rank with an explicit method, allow more core slices: as many as keep the core
# within 4 MiB of float32, up to a fixed maximum.
TARGET_CORE_SIZE = 2**20
MAX_DEFAULT_CORE_SLICES = 512
# The peak of a local fit by method, as benchmarks.als.peak_memory measures it: copies of the user
# factor, copies of the item factor, and bytes for each cell. CP peaks like the parallel method.
PEAK_MEMORY = {"direct": (4.5, 4, 40), "auto": (7, 4.5, 45), "parallel": (8, 7.5, 60)}
# A larger n_iter asks for a converged loss, so tol="auto" then means only DEFAULT_TOL.
DEFAULT_SWEEP_COUNT = 15
DEFAULT_TOL = (
    1e-4  # Above the rounding error of a float32 loss, and far below any change in quality.
)


class HOALS(Recommender):
    """Higher Order ALS: a Tucker or CP decomposition of a sparse tensor.

    The score is ``user_row @ M(context) @ item_row``, where the matrix ``M(context)`` is the core
    contracted with the context factors. Implicit feedback is fitted as confidence-weighted
    preferences of 0 and 1 over all entries. Ratings are fitted on the observed entries only.

    Parameters
    ----------
    rank : int, tuple of int, dict or "auto", default "auto"
        Number of components: a tuple in mode order, or a dict by mode name. An int is the rank of
        the users and items, and the maximum rank of each context mode. CP has one rank for all
        modes. ``"auto"`` chooses the ranks from the data.
    decomposition : {"tucker", "cp"}, default "tucker"
        Form of the model.
    method : {"auto", "parallel", "direct"}, default "auto"
        ``"parallel"`` factorizes each unfolding independently and then fits the core. ``"direct"``
        minimizes the loss of the whole tensor. ``"auto"`` shrinks each context toward a shared
        model, and adds a global mean and biases for ratings.
    core : {"fit", "projection"}, default "fit"
        Whether the core is fitted to the loss, or is the projection of the tensor onto the factors
        with unobserved entries as 0. ``"projection"`` implies ``method="parallel"``.
    implicit : bool, optional
        Whether the values are implicit feedback or ratings. Defaults to ``tensor.implicit``.
    alpha : float or "auto", default "auto"
        Confidence scale for implicit feedback: an observed entry has the weight ``1 + alpha *
        abs(value)``. ``"auto"`` chooses it from the data.
    regularization : float or "auto", default "auto"
        Strength of the L2 penalty on the factors. ``"auto"`` chooses it from the data.
    reg_exponent : float, default 0.5
        The penalty of a factor row is ``regularization * entry_count ** reg_exponent``, where
        ``entry_count`` is the number of its observed entries. At most 2.
    n_iter : int, default 15
        Maximum number of sweeps. A sweep updates every factor once.
    tol : float or "auto", default "auto"
        Stop when the relative change of the loss in a sweep is at most `tol`. 0 runs all sweeps.
        ``"auto"`` is 1e-4. On implicit feedback with the default `method` and `regularization`
        and at most 15 sweeps, it stops earlier, once more sweeps would not improve the ranking.
    seed : int, default 0
        Seed of the random initialization.
    amounts : {"auto", "log", "raw"}, default "auto"
        Whether implicit feedback values are log-transformed. ``"auto"`` means ``"log"`` if `alpha`
        is ``"auto"``, and ``"raw"`` otherwise.
    balance : float or "auto", default "auto"
        With ``method="auto"``, an implicit entry is weighted by ``level_frequency ** -balance``, so
        rare levels such as purchases count more. Between 0 and 1. ``"auto"`` is 0.5, but limits
        the ratio of two weights to 3, and to less for a level with few entries.
    shrinkage : float, default 1.0
        With ``method="auto"``, the strength of the shrinkage of each context toward the shared
        model.
    half_life : str or timedelta, optional
        Age at which the weight of an event is halved, such as ``"30D"``. The tensor must have a
        time column. By default, weights do not decay.
    warm_start : bool, default False
        Whether to initialize the factors from the previous fit of this estimator, matched by label.
        An automatic user and item rank then keeps its previous value.
    checkpoint : str or path-like, optional
        Local path or fsspec URL of a file in which progress is saved during the fit. An interrupted
        fit resumes from it when the same call is repeated. It is deleted when the fit finishes.
    keep_history : bool, default True
        Whether the model stores the users' interactions, which excluding seen items, `explain` and
        `update` require.
    use_time : bool, default True
        Whether scores also follow item trends, item neighbors and each user's own and latest items,
        with weights learned on the last periods of the log. It applies to ``method="auto"`` on
        implicit feedback with a time column, and does not change the factors.

    Examples
    --------
    >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10).compute(), context="action")
    >>> model = dh.HOALS(rank=4, n_iter=2).fit(tensor)
    >>> model.recommend(0, n=3, context={"action": "buy"})["rank"].tolist()
    [1, 2, 3]
    """

    def __init__(
        self,
        rank: int | Sequence[int] | Mapping[str, int] | str = "auto",
        decomposition: str = "tucker",
        method: str = "auto",
        core: str = "fit",
        implicit: bool | None = None,
        alpha: float | str = "auto",
        regularization: float | str = "auto",
        reg_exponent: float = 0.5,
        n_iter: int = DEFAULT_SWEEP_COUNT,
        tol: float | str = "auto",
        seed: int = 0,
        amounts: str = "auto",
        balance: float | str = "auto",
        shrinkage: float = 1.0,
        half_life: str | timedelta | None = None,
        warm_start: bool = False,
        checkpoint: str | PathLike[str] | None = None,
        keep_history: bool = True,
        use_time: bool = True,
    ) -> None:
        self.rank = rank
        self.decomposition = decomposition
        self.method = method
        self.core = core
        self.implicit = implicit
        self.alpha = alpha
        self.regularization = regularization
        self.reg_exponent = reg_exponent
        self.n_iter = n_iter
        self.tol = tol
        self.seed = seed
        self.amounts = amounts
        self.balance = balance
        self.shrinkage = shrinkage
        self.half_life = half_life
        self.warm_start = warm_start
        self.checkpoint = checkpoint
        self.keep_history = keep_history
        self.use_time = use_time

    @property
    def rank_(self) -> tuple[int, ...]:
        """The fitted rank of each mode, in mode order."""
        users, items, contexts, *_ = self._model.shared
        return tuple(factor.shape[1] for factor in (users, items, *contexts))

    @property
    def alpha_(self) -> float:
        """The confidence scale of the fitted model, with ``"auto"`` resolved."""
        return self._model.objective.alpha

    @property
    def regularization_(self) -> float:
        """The regularization strength of the fitted model, with ``"auto"`` resolved."""
        return self._model.objective.regularization

    def task_graph(self, tensor: Tensor) -> dict[tuple[str, int], list[tuple[str, int]]]:
        """Return the task graph of one sweep, without fitting the estimator.

        Parameters
        ----------
        tensor : Tensor
            Training data.

        Returns
        -------
        dict
            Maps each task, as ``(name, number)``, to the list of its dependencies.

        Raises
        ------
        InputError
            If a parameter is invalid, or the fit would exceed the available memory.

        Examples
        --------
        >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10).compute(), context="action")
        >>> graph = dh.HOALS(rank=4, method="parallel").task_graph(tensor)
        >>> any(name.startswith("user-unfolding") for name, _ in graph)
        True
        """
        config = self._build_config(tensor)
        with open_executor() as executor:
            plan, _ = plan_hoals(executor, tensor, config, decompose_core)
            return get_dependencies(
                plan.stages[-1].build_next_sweep(executor.persist(plan.start), [])
            )

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        displayed = copy.copy(self)
        if isinstance(getattr(self, "checkpoint", None), str):
            displayed.checkpoint = redact_url(str(self.checkpoint))
        return super(HOALS, displayed).__repr__(N_CHAR_MAX)

    def _factorize(self, tensor: Tensor) -> Fit:
        config, checkpoint = self._build_config(tensor), None
        if self.checkpoint is not None:
            settings = config._asdict() | {
                "known": bool(config.initial_factors),
            }
            checkpoint = Checkpoint(self.checkpoint, tensor, settings)
        with open_executor() as executor:
            plan, objective = plan_hoals(executor, tensor, config, decompose_core)
            decomposition, history = run_training_loop(executor, plan, config.tol, checkpoint)
        if decomposition.core is not None:
            check_finite(decomposition.core)
        if config.method == "auto" and config.implicit and config.regularization is None:
            objective = auto_parameters.add_mean_user_prior(
                decomposition, objective, tensor.user_counts
            )
        return Fit(decomposition, objective, history)

    def _extend_model(self, model: FittedModel, tensor: Tensor) -> FittedModel:
        is_default_method = self.method == "auto" and self.core == "fit"
        has_timed_feedback = model.objective.has_preferences and tensor.time_range
        with run_in_client_if_small(tensor) as tensor:
            uses_time = self.use_time and is_default_method and has_timed_feedback
            times = sample_event_times(tensor) if uses_time else np.zeros(0)
            if len(times) and times[0] < times[-1]:
                model = learn_attributes(
                    add_time_signals(model, tensor, times), tensor, int(self.seed)
                )
                model = learn_time_weights(model, tensor, times, int(self.seed))
            else:
                model = learn_attributes(model, tensor, int(self.seed))
        if self.checkpoint is not None:  # Only now, so that a failure above can still resume.
            locate_file(self.checkpoint).delete_file()
        return model

    def _learn_attributes(self, model: FittedModel) -> FittedModel:
        return learn_attributes(model, None, int(self.seed))

    def _build_config(self, tensor: Tensor) -> HoalsConfig:
        """Validate all parameters, and resolve the ranks and the warm start for `tensor`."""
        check_choice("decomposition", self.decomposition, ["tucker", "cp"])
        check_choice("method", self.method, ["auto", "parallel", "direct"])
        check_choice("core", self.core, ["fit", "projection"])
        check_choice("warm_start", self.warm_start, [True, False])
        check_choice("use_time", self.use_time, [True, False])
        check_choice("amounts", self.amounts, ["auto", "log", "raw"])
        check_number("balance", self.balance, maximum=1, auto=True)
        check_number("shrinkage", self.shrinkage)
        if not isinstance(self.checkpoint, str | PathLike | None):
            raise InputError(f"checkpoint is {self.checkpoint!r}. Pass a file's path, or None.")
        if self.core == "projection" and self.method == "direct":
            raise InputError('core="projection" is part of method="parallel". Pass that method.')
        config = build_als_config(self, tensor)._replace(
            method="parallel" if self.core == "projection" else self.method,
            tucker=self.decomposition == "tucker",
            projection=self.core == "projection",
            log_transform=is_auto(self.alpha) if is_auto(self.amounts) else self.amounts == "log",
            balance=None if is_auto(self.balance) else float(self.balance),
            shrinkage=float(self.shrinkage),
        )
        is_automatic = (
            config.method == "auto" and config.regularization is None and is_auto(self.tol)
        )
        config = config._replace(
            ranks=self._resolve_ranks(tensor, config),
            stops_early=is_automatic and config.implicit and config.n_sweeps <= DEFAULT_SWEEP_COUNT,
        )
        check_size(tensor, config)
        if self.warm_start and hasattr(self, "model_"):
            config = config._replace(initial_factors=build_warm_start(self.model_, tensor, config))
        return config

    def _resolve_ranks(self, tensor: Tensor, config: HoalsConfig) -> tuple[int, ...]:
        """Return one rank per mode, with defaults for those that ``self.rank`` does not specify."""
        rank: Any = self.rank
        factor_rank = auto_parameters.choose_factor_rank(
            tensor, config.implicit, config.method == "auto"
        )
        if self.warm_start and hasattr(self, "model_"):
            factor_rank = self.rank_[0]  # The automatic rank would change as the log grows.
        if not config.tucker and (isinstance(rank, Mapping | list | tuple) or np.ndim(rank) == 1):
            given_ranks = list(rank.values() if isinstance(rank, Mapping) else rank)
            expand_ranks(rank, tensor, [factor_rank] * len(tensor.dims))
            if len(set(given_ranks)) > 1:
                raise InputError(
                    f"rank is {rank!r}, but CP has one rank for all modes. Pass an int."
                )
            rank = given_ranks[0] if given_ranks else "auto"
        if isinstance(rank, Integral):
            check_integer("rank", rank, minimum=1)
            factor_rank = int(rank)
        if not config.tucker and config.method != "parallel":
            return (expand_ranks(rank, tensor, [factor_rank] * len(tensor.dims))[0],) * len(
                tensor.dims
            )
        max_context_rank, slice_count = min(factor_rank, AUTO_CONTEXT_RANK), AUTO_CORE_SLICES
        if not config.tucker or (config.method != "auto" and isinstance(rank, Integral)):
            max_context_rank, slice_count = (
                factor_rank,
                min(max(TARGET_CORE_SIZE // factor_rank**2, slice_count), MAX_DEFAULT_CORE_SLICES),
            )
        default_ranks = [
            factor_rank,
            factor_rank,
            *auto_parameters.choose_context_ranks(tensor, max_context_rank, slice_count),
        ]
        ranks = expand_ranks("auto" if isinstance(rank, Integral) else rank, tensor, default_ranks)
        if isinstance(rank, Mapping):  # A rank for only the users or the items applies to both.
            named_ranks = [int(rank[dim]) for dim in tensor.dims[:2] if dim in rank]
            ranks = (*named_ranks * 2, *ranks[2:]) if len(named_ranks) == 1 else ranks
        # A matrix factorization has no core, so both factors have the smaller rank.
        return ranks if len(ranks) > 2 else (min(ranks),) * 2


class AlsParameters(Protocol):
    """The parameters that ``HOALS`` and ``SliceALS`` have in common."""

    implicit: bool | None
    alpha: float | str
    regularization: float | str
    reg_exponent: float
    n_iter: int
    tol: float | str
    seed: int


def build_als_config(estimator: AlsParameters, tensor: Tensor) -> HoalsConfig:
    """Validate the parameters that all ALS estimators have, and return them as a config."""
    check_choice("implicit", estimator.implicit, [None, True, False])
    check_number("alpha", estimator.alpha, auto=True)
    check_number("regularization", estimator.regularization, auto=True)
    check_number("reg_exponent", estimator.reg_exponent, maximum=2)
    check_integer("n_iter", estimator.n_iter, minimum=1)
    check_number("tol", estimator.tol, auto=True)
    check_integer("seed", estimator.seed)
    return HoalsConfig(
        ranks=(),
        method="slices",
        tucker=True,
        projection=False,
        implicit=tensor.implicit if estimator.implicit is None else bool(estimator.implicit),
        alpha=None if is_auto(estimator.alpha) else float(estimator.alpha),
        regularization=None
        if is_auto(estimator.regularization)
        else float(estimator.regularization),
        exponent=float(estimator.reg_exponent),
        n_sweeps=int(estimator.n_iter),
        seed=int(estimator.seed),
        tol=DEFAULT_TOL if is_auto(estimator.tol) else float(estimator.tol),
        log_transform=is_auto(estimator.alpha),
    )


def check_size(tensor: Tensor, config: HoalsConfig) -> None:
    """Raise ``InputError`` if the ranks exceed their limits or the available memory."""
    ranks, has_core = config.ranks, config.tucker or config.method == "parallel"
    slice_count = math.prod(ranks[2:]) if has_core else 1
    if max(ranks) > MAX_RANK:
        raise InputError(f"rank is {max(ranks):,}, over the limit of {MAX_RANK:,}. Lower it.")
    if slice_count > MAX_CORE_SLICES:
        raise InputError(
            f"The context ranks {list(ranks[2:])} multiply to {slice_count:,}, over the limit of "
            f'{MAX_CORE_SLICES:,}. Lower them, or pass decomposition="cp".'
        )
    user_bytes, item_bytes, *context_bytes = (4 * n * rank for n, rank in zip(tensor.shape, ranks))
    core_bytes = sum(context_bytes) + 32 * ranks[0] * ranks[1] * slice_count
    core_bytes += 12 * len(tensor.combinations) * (slice_count if has_core else ranks[0])
    method = config.method if config.tucker else "parallel"
    user_copies, item_copies, cell_bytes = PEAK_MEMORY[method]
    stores_users = get_scratch_directory() and (config.tucker or config.method != "parallel")
    check_memory(
        user_copies * user_bytes + item_copies * item_bytes + core_bytes + cell_bytes * tensor.nnz,
        f"A model of rank {ranks}",
        "Lower the rank, or fit on a cluster with output_directory=.",
        client_bytes=2 * (user_bytes * (not stores_users) + item_bytes + core_bytes),
    )
