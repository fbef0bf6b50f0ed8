"""An independent truncated SVD of each context slice (MI-SVD)."""

from daskhoals.data import Tensor
from daskhoals.data.slice_stacking import count_components
from daskhoals.estimators.base import Fit, Recommender
from daskhoals.estimators.hosvd import estimate_svd_bytes, run_single_step_fit
from daskhoals.estimators.memory import check_memory
from daskhoals.svd.slices import fit_slice_svd
from daskhoals.validation import check_integer

PEAK_BYTES_PER_CELL = 30  # Of a local fit, as benchmarks.als.peak_memory measures it.


class SliceSVD(Recommender):
    """An independent truncated SVD for each combination of context levels.

    Unobserved entries count as zero.

    Parameters
    ----------
    rank : int, default 10
        Maximum number of components of each slice. A slice of lower rank has fewer.
    seed : int, default 0
        Seed of the iterative SVD solver. It affects the result only if singular values are equal.
    keep_history : bool, default True
        Whether the model stores the users' interactions, which excluding seen items, `explain` and
        `update` require.

    Examples
    --------
    >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10).compute(), context="action")
    >>> dh.SliceSVD(rank=2).fit(tensor).recommend(0, n=2)["rank"].tolist()
    [1, 2]
    """

    def __init__(self, rank: int = 10, seed: int = 0, keep_history: bool = True) -> None:
        self.rank = rank
        self.seed = seed
        self.keep_history = keep_history

    def _factorize(self, tensor: Tensor) -> Fit:
        check_integer("rank", self.rank, minimum=1)
        check_integer("seed", self.seed)
        rank = min(int(self.rank), *tensor.shape[:2])
        n_bytes = 16 * count_components(tensor, rank) * sum(tensor.shape)
        n_bytes += estimate_svd_bytes(tensor.shape[1], rank)
        fix = "Lower the rank, or use fewer context levels."
        peak_bytes = n_bytes + PEAK_BYTES_PER_CELL * tensor.nnz
        check_memory(peak_bytes, f"SliceSVD at rank {rank:,}", fix, client_bytes=n_bytes)
        return run_single_step_fit(lambda: fit_slice_svd(tensor, rank, self.seed))
