"""The truncated higher-order SVD."""

import math
import time
from collections.abc import Callable, Mapping, Sequence

from daskhoals.data import Tensor
from daskhoals.data.block_passes import run_block_passes
from daskhoals.estimators.base import Fit, Recommender
from daskhoals.estimators.memory import check_memory
from daskhoals.estimators.ranks import expand_ranks
from daskhoals.kernels.decomposition import Decomposition
from daskhoals.kernels.objective import Objective
from daskhoals.svd.hosvd import fit_hosvd
from daskhoals.svd.lanczos import get_basis_size
from daskhoals.validation import check_choice, check_integer

# The rank of a mode for which none is given. It equals the default of the other baselines.
DEFAULT_RANK = 10

PEAK_BYTES_PER_CELL = 70  # Of a local fit, as benchmarks.als.peak_memory measures it.


class HOSVD(Recommender):
    """Truncated higher-order SVD: a Tucker model from each unfolding's singular vectors.

    Parameters
    ----------
    rank : int, tuple of int or dict, default 10
        Number of components: one for all modes, a tuple in mode order, or a dict by mode name, in
        which an omitted mode has rank 10. A rank is limited to the size of its mode.
    absent : {"zero", "mean"}, default "zero"
        Whether an unobserved entry counts as zero or as the mean of the observed entries.
    seed : int, default 0
        Seed of the iterative SVD solver. It affects the result only if singular values are equal.
    keep_history : bool, default True
        Whether the model stores the users' interactions, which excluding seen items, `explain` and
        `update` require.

    Examples
    --------
    >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10).compute(), context="action")
    >>> dh.HOSVD(rank=(4, 4, 2)).fit(tensor).core_.shape
    (4, 4, 2)
    """

    def __init__(
        self,
        rank: int | Sequence[int] | Mapping[str, int] = DEFAULT_RANK,
        absent: str = "zero",
        seed: int = 0,
        keep_history: bool = True,
    ) -> None:
        self.rank = rank
        self.absent = absent
        self.seed = seed
        self.keep_history = keep_history

    def _factorize(self, tensor: Tensor) -> Fit:
        requested_ranks = expand_ranks(self.rank, tensor, [DEFAULT_RANK] * len(tensor.shape))
        ranks = list(map(min, requested_ranks, tensor.shape))
        check_choice("absent", self.absent, ["zero", "mean"])
        check_integer("seed", self.seed)
        check_truncation(tensor, ranks)
        problem = tensor.shape, tensor.combinations, ranks, self.absent == "mean"
        return run_single_step_fit(lambda: run_block_passes(tensor, fit_hosvd, *problem, self.seed))


def run_single_step_fit(decompose: Callable[[], tuple[Decomposition, float]]) -> Fit:
    """Time `decompose`, which returns a decomposition and its loss, as a fit of one sweep."""
    start = time.perf_counter()
    decomposition, loss = decompose()
    history = [{"sweep": 1, "loss": loss, "seconds": time.perf_counter() - start}]
    return Fit(decomposition, Objective("complete"), history)


def estimate_svd_bytes(size: int, rank: int) -> int:
    """Estimate the memory needed to compute `rank` singular vectors of length `size`."""
    basis_size = get_basis_size(size, rank)
    return 8 * basis_size * (2 * size + 4 * basis_size)


def check_truncation(tensor: Tensor, ranks: Sequence[int]) -> None:
    """Raise ``InputError`` if an HOSVD at `ranks` would exceed the available memory."""
    core_bytes = 8 * math.prod(ranks[2:]) * (4 * ranks[0] * ranks[1] + 2 * len(tensor.combinations))
    n_bytes = core_bytes + max(map(estimate_svd_bytes, tensor.shape, ranks))
    peak_bytes = n_bytes + PEAK_BYTES_PER_CELL * tensor.nnz
    check_memory(
        peak_bytes, f"HOSVD at ranks {tuple(ranks)}", "Lower the ranks.", client_bytes=n_bytes
    )
