"""The value of ``"auto"`` for each parameter of HOALS, derived from statistics of the tensor.

The constants are empirical defaults. No function here fits a model.
"""

import math
from weakref import WeakKeyDictionary

import numpy as np

from daskhoals.als.kernels.context_updates import count_by_level
from daskhoals.als.scratch import StoredFactor
from daskhoals.data import Tensor
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.decomposition import Decomposition
from daskhoals.kernels.objective import Objective
from daskhoals.kernels.simd import LANES
from daskhoals.kernels.unfoldings import sum_by_pair

# The maximum rank of the default method on implicit feedback, whose penalty removes unneeded
# components.
MAX_RANK = 256
# The maximum for the other methods on implicit feedback, and for the default method on ratings.
MAX_STANDARD_RANK = 64
# The maximum for ratings without a bias model, where higher ranks overfit.
MAX_RANK_WITHOUT_BIASES = 8
# Limits of entries * rank (time) and of (users + items) * rank (1 GiB of factors). Beyond either,
# the rank falls toward MAX_STANDARD_RANK.
MAX_ENTRY_RANK_PRODUCT, MAX_FACTOR_ELEMENT_COUNT = 4 * 10**9, 2**28
# The default method's maximum number of factor elements per pair. Sparse logs cannot determine
# more: on validation splits, a higher rank gained at most 2% of NDCG, which is within the noise.
MAX_FACTOR_ELEMENTS_PER_PAIR = 80
# alpha is ALPHA_SCALE / sqrt(density), clipped so that extreme densities give a usable confidence.
ALPHA_SCALE, ALPHA_RANGE = 1.8, (1.0, 64.0)
# The constants of `compute_short_history_multiplier`, from validation splits of 17 logs. The scale
# makes the multiplier 1 once the harmonic mean of the history lengths exceeds 3.3. It is also 1
# once their arithmetic mean reaches LONG_HISTORY_LENGTH, where a higher alpha lowered NDCG.
SHORT_HISTORY_SCALE, LONG_HISTORY_LENGTH = 0.7, 16
# balance="auto" weights a level by its frequency to the power -AUTO_BALANCE, up to this multiple of
# the most frequent level's weight. Larger multiples overfit the rare level's entries.
AUTO_BALANCE, MAX_LEVEL_WEIGHT_RATIO = 0.5, 3.0
# The regularization per unit of alpha. It differs by method, because each divides a user's entries
# over a different number of missing ones.
REGULARIZATION_PER_ALPHA = {"auto": 0.75, "parallel": 1.3, "direct": 0.3, "slices": 0.3}
# The multiple of the mean user row that a user with one entry gets. It decays as 1 / sqrt(entries).
MEAN_USER_PRIOR_WEIGHT = 1.2
# The regularization of ratings without a bias model, in standard deviations of the noise.
REGULARIZATION_WITHOUT_BIASES = 1.0
# A histogram bin is a float32 shifted by this many bits, which keeps three bits of its mantissa.
HISTOGRAM_BIT_SHIFT = 20

_pair_counts: WeakKeyDictionary[Tensor, tuple[np.ndarray, np.ndarray]] = WeakKeyDictionary()


def count_pairs(tensor: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of (user, item) pairs of each user and of each item.

    The default method derives its parameters from these, because a view, a cart and a purchase of
    one item relate no more items to each other than the view alone.
    """
    if len(tensor.combinations) == 1:
        return tensor.user_counts, tensor.item_counts
    if tensor not in _pair_counts:
        users, items = zip(*tensor.map_blocks(_count_block_pairs, tensor.shape[1]))
        _pair_counts[tensor] = np.concatenate(users), np.sum(items, axis=0)
    return _pair_counts[tensor]


def choose_factor_rank(tensor: Tensor, implicit: bool, is_hierarchical: bool) -> int:
    """Return the user and item rank: a multiple of ``LANES``, unless it is smaller."""
    active_counts = np.count_nonzero(tensor.user_counts), np.count_nonzero(tensor.item_counts)
    max_rank = MAX_STANDARD_RANK if implicit or is_hierarchical else MAX_RANK_WITHOUT_BIASES
    if implicit and is_hierarchical:
        rank_limit = min(
            MAX_ENTRY_RANK_PRODUCT // tensor.nnz, MAX_FACTOR_ELEMENT_COUNT // sum(tensor.shape[:2])
        )
        pair_count = int(count_pairs(tensor)[0].sum())
        supported_rank = MAX_FACTOR_ELEMENTS_PER_PAIR * pair_count // int(sum(active_counts))
        max_rank = min(max(rank_limit, max_rank), supported_rank, MAX_RANK)
    rank = min(max(int(min(active_counts)) // 3, 4), max_rank)
    return rank if rank < LANES else rank - rank % LANES


def choose_context_ranks(tensor: Tensor, max_rank: int, max_product: int) -> list[int]:
    """Return near-equal ranks of at most ``max_rank`` whose product is at most ``max_product``.

    Logged modes take precedence over those derived from the time, and short modes over long ones.
    """
    sizes, is_derived = tensor.shape[2:], [dim in tensor.schema.derived for dim in tensor.dims[2:]]
    ranks = [1] * len(sizes)
    order = sorted(range(len(sizes)), key=lambda mode: (is_derived[mode], sizes[mode]))
    for rank in range(2, max_rank + 1):
        for mode in order:
            if rank <= sizes[mode] and math.prod(ranks) // ranks[mode] * rank <= max_product:
                ranks[mode] = rank
    return ranks


def choose_alpha(tensor: Tensor, method: str) -> float:
    """Return an alpha that grows with sparsity, measured at the item of an average entry.

    For the default ``method``, it also grows as the users' histories get shorter.
    """
    user_counts, item_counts = tensor.user_counts, tensor.item_counts
    if method == "auto":
        user_counts, item_counts = count_pairs(tensor)
    counts = item_counts.astype(float)
    density = counts @ counts / counts.sum() / np.count_nonzero(user_counts)
    alpha = float(np.clip(ALPHA_SCALE / math.sqrt(density), *ALPHA_RANGE))
    if method == "auto":
        alpha *= compute_short_history_multiplier(user_counts)
    return alpha


def compute_short_history_multiplier(user_counts: np.ndarray) -> float:
    """Return a number from 1 to ``LONG_HISTORY_LENGTH`` that is high if most users have one entry.

    Only a user's entries after the first relate items to each other. The multiplier is inversely
    proportional to their fraction of a history, averaged over the users. Its upper bound is lower
    if the other users have long histories, because those then determine the item factor.
    """
    counts = user_counts[user_counts > 0]
    upper_bound = LONG_HISTORY_LENGTH / counts.mean()
    later_fraction = 1 - np.mean(1 / counts)
    multiplier = SHORT_HISTORY_SCALE / max(later_fraction, SHORT_HISTORY_SCALE / upper_bound)
    return max(float(multiplier), 1.0)


def choose_implicit_regularization(
    tensor: Tensor, alpha: float, exponent: float, method: str
) -> float:
    """Return the regularization of ``method`` for implicit feedback."""
    ratio = REGULARIZATION_PER_ALPHA[method if len(tensor.dims) > 2 else "auto"]
    if method == "auto":  # A row's penalty counts entries, but only pairs add to its confidence.
        ratio *= (int(count_pairs(tensor)[0].sum()) / tensor.nnz) ** exponent
    return rescale_regularization(ratio * max(alpha, 1), tensor, exponent)


def add_mean_user_prior(
    fitted: Decomposition, objective: Objective, counts: np.ndarray
) -> Objective:
    """Add a multiple of the mean user row to each user in place, and record it in the objective.

    For users with few entries, popularity predicts better than their solved row alone. The
    multiple is higher in a log of short histories, whose mean row is small.
    """
    users: np.ndarray | StoredFactor = fitted.users
    sums = users.column_sums if isinstance(users, StoredFactor) else users.sum(axis=0, dtype=float)
    mean = sums / np.count_nonzero(counts)
    weight = MEAN_USER_PRIOR_WEIGHT * math.sqrt(compute_short_history_multiplier(counts))
    objective = objective._replace(prior=tuple((weight * mean).tolist()))
    if not isinstance(users, StoredFactor):  # Its rows get the prior when they are read.
        objective.add_prior(users, counts)
    return objective


def rescale_regularization(regularization: float, tensor: Tensor, exponent: float) -> float:
    """Convert ``regularization`` from exponent 0.5 so that an average row keeps its penalty."""
    rows = math.sqrt(np.count_nonzero(tensor.user_counts) * np.count_nonzero(tensor.item_counts))
    return regularization * (tensor.nnz / rows) ** (0.5 - exponent)


def compute_value_std(tensor: Tensor) -> float:
    """Return the standard deviation of the observed values."""
    mean, mean_square = np.sum(tensor.map_blocks(_sum_values_and_squares), axis=0) / tensor.nnz
    return math.sqrt(max(mean_square - mean**2, 0))


def estimate_upper_quartile(tensor: Tensor, per_pair: bool = False) -> float:
    """Estimate the upper quartile of the nonzero absolute values from a logarithmic histogram.

    With ``per_pair``, the values of each (user, item) pair are summed first.
    """
    counts = np.sum(tensor.map_blocks(_compute_histogram, per_pair), axis=0)[1:].cumsum()
    if not counts[-1]:
        return 1.0
    return float(
        np.int32(1 + counts.searchsorted(0.75 * counts[-1]) << HISTOGRAM_BIT_SHIFT).view(np.float32)
    )


def compute_inverse_frequency_weights(
    tensor: Tensor, balance: float | None
) -> tuple[tuple[float, ...], ...]:
    """Return level weights proportional to ``count**-balance`` that average 1 over the entries.

    A ``balance`` of None means ``"auto"``, which limits the weights of rare levels. A level with
    one entry per item gets half of its increase, because sparser entries would be overfitted.
    """
    level_weights, item_count = [], np.count_nonzero(tensor.item_counts)
    for counts in count_by_level(tensor.combinations, tensor.combination_counts, tensor.shape[2:]):
        if balance is None:
            ratios = (counts.max() / np.maximum(counts, 1)) ** AUTO_BALANCE
            increases = np.minimum(ratios, MAX_LEVEL_WEIGHT_RATIO) - 1
            weights = 1 + increases * (counts / np.hypot(counts, item_count)) ** 2
        else:
            weights = np.maximum(counts, 1) ** -balance
        level_weights.append(tuple((weights * counts.sum() / (weights @ counts)).tolist()))
    return tuple(level_weights)


def _sum_values_and_squares(cells: Cells) -> tuple[float, float]:
    values = cells.values.astype(float)
    return values.sum(), values @ values


def _count_block_pairs(cells: Cells, item_count: int) -> tuple[np.ndarray, np.ndarray]:
    fractions = 1 / sum_by_pair(cells, np.ones_like(cells.values))
    users = np.bincount(cells.compute_row_indices(), fractions, cells.n_users)
    items = np.bincount(cells.items, fractions, item_count)
    return users.round().astype(np.int64), items.round().astype(np.int64)


def _compute_histogram(cells: Cells, per_pair: bool) -> np.ndarray:
    magnitudes, weights = np.abs(cells.values), None
    if per_pair:
        weights = 1 / sum_by_pair(cells, np.ones_like(magnitudes))
        magnitudes = sum_by_pair(cells, magnitudes)
    bins = magnitudes.view(np.int32) >> HISTOGRAM_BIT_SHIFT
    return np.bincount(bins, weights, 2 ** (31 - HISTOGRAM_BIT_SHIFT)).round()
