"""The CP decomposition and its five solvers."""

import math
import warnings

import numpy as np

from daskhoals.cp.fitting import DEFAULT_ITERATIONS, CPConfig, fit_cp
from daskhoals.cp.lbfgs import LBFGS_HISTORY_SIZE
from daskhoals.data import Tensor
from daskhoals.errors import InputError
from daskhoals.estimators.base import Fit, Recommender
from daskhoals.estimators.hosvd import check_truncation
from daskhoals.estimators.memory import check_memory
from daskhoals.kernels.objective import Objective
from daskhoals.svd.hosvd import truncate_tensor
from daskhoals.validation import check_choice, check_integer, check_number

# The size limit of the dense HOSVD core that solver="compressed" decomposes. It bounds the cost of
# that step, which grows as rank ** order.
MAX_CORE_CELLS = 2_000_000

PEAK_BYTES_PER_CELL = 22  # Of a local fit, as benchmarks.als.peak_memory measures it.

# Least squares with n entries per unknown inflates the noise variance of a prediction by about
# n / (n - 1). From five entries on, that is at most a quarter.
MIN_ENTRIES_PER_COMPONENT = 5


class CPD(Recommender):
    """CP decomposition: a sum of rank-one tensors, fitted to the values by least squares.

    It minimizes ``(sum of squared errors + regularization * sum of squared factors) / 2``. With
    regularization and the default solver, this is CP-ALS-R.

    Parameters
    ----------
    rank : int, default 10
        Number of components.
    solver : {"als", "nls", "minf", "rbs", "compressed"}, default "als"
        Alternating least squares, Gauss-Newton, L-BFGS, Gauss-Newton on randomly sampled blocks, or
        Gauss-Newton initialized from a decomposition of the HOSVD core.
    absent : {"zero", "mean", "missing"}, optional
        Whether an unobserved entry counts as zero, counts as the mean of the observed entries, or
        is omitted from the loss. The default is ``"zero"`` for implicit feedback. For ratings it is
        ``"missing"`` if every user and item has at least ``5 * rank`` entries, which determines
        their factors, and otherwise ``"mean"``, which keeps predictions near the rating scale.
    regularization : float, default 0
        Strength of the L2 penalty. Without one, ``absent="missing"`` overfits sparse ratings.
    n_iter : int, optional
        Maximum number of iterations. Defaults to 500 for ``"als"`` and ``"minf"``, 200 for
        ``"nls"`` and ``"compressed"``, and 1,000 for ``"rbs"``.
    tol : float, default 1e-8
        Stop when an iteration reduces the loss by at most this fraction of the loss of an all-zero
        model. ``"rbs"`` first halves its step radius several times. With 0, all iterations run.
    seed : int, default 0
        Seed of the initialization and of the block sampling.
    keep_history : bool, default True
        Whether the model stores the users' interactions, which excluding seen items, `explain` and
        `update` require.

    Examples
    --------
    >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10).compute(), context="action")
    >>> dh.CPD(rank=2, n_iter=3).fit(tensor).factors_["item"].shape
    (30, 2)
    """

    def __init__(
        self,
        rank: int = 10,
        solver: str = "als",
        absent: str | None = None,
        regularization: float = 0,
        n_iter: int | None = None,
        tol: float = 1e-8,
        seed: int = 0,
        keep_history: bool = True,
    ) -> None:
        self.rank = rank
        self.solver = solver
        self.absent = absent
        self.regularization = regularization
        self.n_iter = n_iter
        self.tol = tol
        self.seed = seed
        self.keep_history = keep_history

    def _factorize(self, tensor: Tensor) -> Fit:
        check_integer("rank", self.rank, minimum=1)
        check_choice("solver", self.solver, list(DEFAULT_ITERATIONS))
        check_choice("absent", self.absent, [None, "zero", "mean", "missing"])
        check_number("regularization", self.regularization)
        if self.n_iter is not None:
            check_integer("n_iter", self.n_iter, minimum=1)
        check_number("tol", self.tol)
        check_integer("seed", self.seed)
        rank, penalty = int(self.rank), float(self.regularization)
        absent = self.absent or _choose_default_absent(tensor, rank)
        if absent == "missing" and not penalty:
            self._warn_if_underdetermined(tensor)
        self._check_size(tensor, rank, absent)
        n_iter = self.n_iter or DEFAULT_ITERATIONS[self.solver]
        config = CPConfig(
            rank, self.solver, absent, penalty, n_iter, self.tol, self.seed, truncate_tensor
        )
        decomposition, history = fit_cp(tensor, config)
        objective = Objective(
            "observed" if absent == "missing" else "complete", regularization=penalty
        )
        return Fit(decomposition, objective, history)

    def _warn_if_underdetermined(self, tensor: Tensor) -> None:
        if row_count := _count_short_rows(tensor, self.rank):
            warnings.warn(
                f"{row_count:,} users and items have fewer cells than the rank ({self.rank}), so "
                'with absent="missing" and no penalty their other scores are arbitrary. Set '
                "regularization, or leave absent at its default.",
                stacklevel=5,
            )

    def _check_size(self, tensor: Tensor, rank: int, absent: str) -> None:
        """Raise ``InputError`` if the fit would exceed the memory or the core size limit."""
        order = len(tensor.shape)
        row_count = sum(tensor.shape) + len(tensor.combinations) * (order - 2)
        copy_count = {"als": 4, "minf": 2 * LBFGS_HISTORY_SIZE + 12, "rbs": 4}.get(self.solver, 12)
        if absent == "missing" and self.solver not in ("minf", "rbs"):
            copy_count += 3 * rank  # One Gram matrix for each row.
        float_count = row_count * rank * copy_count + (4 * order * rank) ** 2
        peak_bytes = 8 * float_count + PEAK_BYTES_PER_CELL * tensor.nnz
        fix = "Lower the rank, or fit HOALS."
        check_memory(peak_bytes, f"CPD at rank {rank:,}", fix, client_bytes=8 * float_count)
        if self.solver == "compressed":
            ranks = [min(rank, size) for size in tensor.shape]
            if math.prod(ranks) > MAX_CORE_CELLS:
                raise InputError(
                    f'solver="compressed" would decompose a core of {math.prod(ranks):,} cells, '
                    f'over the limit of {MAX_CORE_CELLS:,}. Lower the rank, or use solver="nls".'
                )
            check_truncation(tensor, ranks)


def _choose_default_absent(tensor: Tensor, rank: int) -> str:
    if tensor.implicit:
        return "zero"
    return "mean" if _count_short_rows(tensor, MIN_ENTRIES_PER_COMPONENT * rank) else "missing"


def _count_short_rows(tensor: Tensor, min_count: int) -> int:
    """Count the users and items that have some entries, but fewer than `min_count`."""
    counts = np.concatenate([tensor.user_counts, tensor.item_counts])
    return int(np.count_nonzero((counts > 0) & (counts < min_count)))
