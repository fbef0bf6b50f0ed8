"""The items of each validation query on which weights are learned."""

from typing import NamedTuple

import numpy as np

from daskhoals.kernels.block_construction import filter_cells
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import CsrMatrix, build_from_pairs, look_up_values, mark_run_boundaries
from daskhoals.kernels.item_lists import sum_by_item, take_users
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.user_data import UserData
from daskhoals.serving.retrieval import Ranker
from daskhoals.serving.searches import PairSearch

# A query's candidates are the best and some random ones of the new items, and of the user's own.
# Without random ones, the weights could promote items of a kind that they were never tested on.
BEST_COUNT, RANDOM_COUNT, OWN_COUNT, RANDOM_OWN_COUNT = 40, 10, 30, 30
COLD_BEST_COUNT = 200  # All unknown users share one list.


class Queries(NamedTuple):
    """Some users, and the cells that each took next, whose values are their relevance."""

    users: UserData
    future: Cells


class Candidates(NamedTuple):
    """The users who have a relevant candidate, and their candidates.

    Relevant items that are no candidates are left out, because the order of the top items is what
    a list shows.

    Attributes
    ----------
    users
    pairs
        Each user's sorted candidates, with their relevance as values.
    is_own
        Mask of the entries of `pairs` that the user has in the history.
    relevant_counts : (2, n_users) int array
        The number of relevant items that are new to each user, and of all. None for the one list
        of all unknown users.
    """

    users: UserData
    pairs: CsrMatrix
    is_own: np.ndarray
    relevant_counts: np.ndarray | None

    def select_lists(self, own_items: bool) -> tuple[UserData, CsrMatrix]:
        """Return the lists with a relevant item, whose values are the weights of such items."""
        users, is_listed = self.pairs.get_row_indices(), ~self.is_own | own_items
        targets = self.pairs.values * is_listed
        if self.relevant_counts is not None:
            # An own item counts once for each visit. The probability of any visit is near 1 for a
            # user's best items, so it could not order them.
            targets = targets if own_items else targets.clip(0, 1)
            # A query with many relevant items counts more, but far less than in proportion.
            targets = targets / np.sqrt(self.relevant_counts[int(own_items)].clip(1))[users]
            targets /= np.sqrt(np.bincount(users, targets).clip(1))[users]
        is_used = np.bincount(users, targets, self.pairs.n_rows) > 0
        entries, codes = np.flatnonzero(is_listed & is_used[users]), np.flatnonzero(is_used)
        indptr = np.append(entries.searchsorted(self.pairs.indptr[codes]), len(entries))
        pairs = CsrMatrix(indptr, self.pairs.indices[entries], targets[entries])
        return self.users.take_users(codes), pairs


def select_candidates(model: FittedModel, queries: Queries, action: int) -> Candidates:
    """Select by the current weights of `model`, for the `queries` that take an item by `action`."""
    users, future = queries
    is_action = model.action_index.combination_actions == action
    future = filter_cells(future, is_action[future.contexts] & model.known_items[future.items])
    codes = np.flatnonzero(np.diff(future.indptr))
    users, future = users.take_users(codes), take_users(future, codes)
    users = users._replace(has_preference=np.ones(len(codes), bool))
    assert users.cells is not None
    own = sum_by_item(users.cells, np.ones(len(users.cells.items)))
    relevant, codes = sum_by_item(future, future.values), np.arange(len(codes))

    context = model.action_index.get_context(action)
    ranker, own_scorer = (
        Ranker.from_model(model, context, "all", cold=False),
        model.get_scorer(context),
    )
    own_names = {signal.name for signal in model.signals if signal.scores_own_items}
    scorer, own_scorer = (
        own_scorer.select_terms(
            {n: t for n, t in own_scorer.terms.items() if (n in own_names) == flag}
        )
        for flag in (False, True)
    )
    count = COLD_BEST_COUNT if model.task == "cold" else BEST_COUNT
    sources = [ranker._replace(scorers=([scorer], [])).find_top_items(users, codes, count)[0]]
    known_items, rng = np.flatnonzero(model.known_items), np.random.default_rng(0)
    sources.append(rng.choice(known_items, (len(codes), RANDOM_COUNT)))
    if scores := own_scorer.compute_adjustments(users, codes):
        draws = rng.random(len(scores.values), np.float32)
        for values, count in (scores.values, OWN_COUNT), (draws, RANDOM_OWN_COUNT):
            search = PairSearch.from_pairs(
                scores.get_row_indices(), scores.indices, values, len(codes)
            )
            sources.append(search.find_top_items(None, count, None)[0])
    matrix = np.hstack(sources)
    keys = np.sort((codes[:, None] << 32 | matrix)[matrix >= 0])
    rows, items = np.divmod(keys[mark_run_boundaries(keys)[:-1]], 2**32)

    relevance = look_up_values(relevant, rows, items)
    is_used = np.bincount(rows, relevance, len(codes)) > 0
    rows, items, relevance = (array[is_used[rows]] for array in (rows, items, relevance))
    pairs = build_from_pairs(is_used.cumsum()[rows] - 1, items, int(is_used.sum()))
    relevant_rows = relevant.get_row_indices()
    is_new = look_up_values(own, relevant_rows, relevant.indices) == 0
    counts = np.stack([np.bincount(relevant_rows, is_new, len(codes)), np.diff(relevant.indptr)])
    return Candidates(
        users.take_users(np.flatnonzero(is_used)),
        pairs._replace(values=relevance),
        look_up_values(own, rows, items) > 0,
        None if model.task == "cold" else counts[:, is_used],
    )
