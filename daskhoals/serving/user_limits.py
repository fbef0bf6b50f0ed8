"""The rule ``max_per_user``, which limits the number of audiences that a user is in.

The result is that of one pass over all item-user pairs in descending order of score, which accepts
a pair unless its item or its user is at the limit. To bound the memory, the pairs are generated in
rounds, as in deferred acceptance (Gale and Shapley, 1962): each item with a short list proposes its
best users among those who are below the limit, or who have an accepted pair with a lower score.
"""

from collections.abc import Callable

import numpy as np

from daskhoals.kernels.csr import build_indptr
from daskhoals.kernels.jit import compile_kernel
from daskhoals.kernels.top_k import allocate_heaps
from daskhoals.serving.similarity import select_top
from daskhoals.validation import check_integer

# Each round proposes this many times more users per item than the previous one.
DEPTH_GROWTH = 4
# The maximum number of proposed pairs in a round, unless the result itself has more.
MAX_PROPOSAL_COUNT = 2**22
PAIR = np.dtype([("row", np.int32), ("user", np.int32), ("score", np.float32)])


def select_audiences(
    compute_scores: Callable[[np.ndarray], np.ndarray],
    codes: np.ndarray,
    candidates: np.ndarray,
    n: int,
    max_per_user: int | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the result of ``select_top``, with each user in at most `max_per_user` rows.

    The earlier row wins a tie, and then the lower user code.
    """
    if max_per_user is None or check_integer("max_per_user", max_per_user, 1) >= len(codes):
        return select_top(compute_scores, codes, candidates, n)
    depth = n = min(check_integer("n", n, minimum=1), len(candidates))
    accepted, lengths = np.zeros(0, PAIR), np.zeros(len(codes), np.int64)
    # The last accepted pair of each user who is at the limit.
    min_scores, last_rows = np.full(len(candidates), -np.inf, np.float32), np.zeros(len(candidates))

    def score_proposals(rows: np.ndarray) -> np.ndarray:
        scores = compute_scores(codes[rows]).astype(np.float32, copy=False)
        if len(accepted):
            loses_tie = (scores == min_scores) & (rows[:, None] > last_rows)
            scores[(scores < min_scores) | loses_tie] = -np.inf
            own_pairs = accepted[np.isin(accepted["row"], rows)]
            scores[rows.searchsorted(own_pairs["row"]), own_pairs["user"]] = -np.inf
        return scores

    while len(rows := np.flatnonzero(lengths < n)):
        depth = max(min(DEPTH_GROWTH * depth, MAX_PROPOSAL_COUNT // len(rows)), n)
        users, scores = select_top(score_proposals, rows, candidates, depth)
        if not (is_filled := users >= 0).any():
            break
        fields = [rows[is_filled.nonzero()[0]], users[is_filled], scores[is_filled]]
        pairs = np.concatenate([accepted, np.rec.fromarrays(fields, dtype=PAIR)])
        pairs = pairs[np.lexsort((pairs["user"], pairs["row"], -pairs["score"]))]
        lengths, user_counts = np.zeros_like(lengths), np.zeros(len(candidates), np.int64)
        counts = _accept_pairs(
            pairs["row"].copy(), pairs["user"].copy(), n, int(max_per_user), lengths, user_counts
        )
        accepted, last_pairs = pairs[counts > 0], pairs[counts == max_per_user]
        min_scores.fill(-np.inf)
        min_scores[last_pairs["user"]] = last_pairs["score"]
        last_rows[last_pairs["user"]] = last_pairs["row"]

    accepted = accepted[accepted["row"].argsort(kind="stable")]
    entries = accepted["row"], np.arange(len(accepted)) - build_indptr(lengths)[accepted["row"]]
    users, scores = allocate_heaps(len(codes), n)
    users[entries], scores[entries] = accepted["user"], accepted["score"]
    return users, scores


@compile_kernel
def _accept_pairs(
    rows: np.ndarray,
    users: np.ndarray,
    n: int,
    max_per_user: int,
    lengths: np.ndarray,
    user_counts: np.ndarray,
) -> np.ndarray:
    """Accept pairs in order, and count them by row in `lengths` and by user in `user_counts`.

    Return the user's count after each accepted pair, and 0 for each rejected pair.
    """
    counts = np.zeros(len(rows), np.int64)
    for pair in range(len(rows)):
        if lengths[rows[pair]] < n and user_counts[users[pair]] < max_per_user:
            lengths[rows[pair]] += 1
            user_counts[users[pair]] += 1
            counts[pair] = user_counts[users[pair]]
    return counts
