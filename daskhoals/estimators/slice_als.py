"""An independent ALS factorization of each context slice (MI-ALS)."""

from daskhoals.als.slices import plan_slices
from daskhoals.als.training_loop import run_training_loop
from daskhoals.data import Tensor
from daskhoals.data.slice_stacking import count_components
from daskhoals.estimators.base import Fit, Recommender
from daskhoals.estimators.hoals import build_als_config
from daskhoals.estimators.memory import check_memory
from daskhoals.execution.factory import open_executor
from daskhoals.validation import check_integer

PEAK_BYTES_PER_CELL = 48  # Of a local fit, as benchmarks.als.peak_memory measures it.


class SliceALS(Recommender):
    """An independent ALS matrix factorization for each combination of context levels.

    Ratings are fitted by ALS-WR, and implicit feedback by confidence-weighted ALS.

    Parameters
    ----------
    rank : int, default 10
        Number of components of each slice.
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
    tol : float, default 1e-4
        Stop when the relative change of the loss in a sweep is at most `tol`. 0 runs all sweeps.
    seed : int, default 0
        Seed of the random initialization.
    keep_history : bool, default True
        Whether the model stores the users' interactions, which excluding seen items, `explain` and
        `update` require.

    Examples
    --------
    >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10).compute(), context="action")
    >>> dh.SliceALS(rank=2, n_iter=2).fit(tensor).recommend(0, n=2)["rank"].tolist()
    [1, 2]
    """

    def __init__(
        self,
        rank: int = 10,
        implicit: bool | None = None,
        alpha: float | str = "auto",
        regularization: float | str = "auto",
        reg_exponent: float = 0.5,
        n_iter: int = 15,
        tol: float = 1e-4,
        seed: int = 0,
        keep_history: bool = True,
    ) -> None:
        self.rank = rank
        self.implicit = implicit
        self.alpha = alpha
        self.regularization = regularization
        self.reg_exponent = reg_exponent
        self.n_iter = n_iter
        self.tol = tol
        self.seed = seed
        self.keep_history = keep_history

    def _factorize(self, tensor: Tensor) -> Fit:
        check_integer("rank", self.rank, minimum=1)
        config = build_als_config(self, tensor)._replace(ranks=(int(self.rank),))
        n_bytes = 16 * count_components(tensor, self.rank) * sum(tensor.shape)
        fix = "Lower the rank, or use fewer context levels."
        peak_bytes = n_bytes + PEAK_BYTES_PER_CELL * tensor.nnz
        check_memory(peak_bytes, f"SliceALS at rank {self.rank:,}", fix, client_bytes=n_bytes)
        with open_executor() as executor:
            plan, objective = plan_slices(executor, tensor, config)
            decomposition, history = run_training_loop(executor, plan, config.tol)
        return Fit(decomposition, objective, history)
