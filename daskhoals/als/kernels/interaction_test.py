"""A model-free test for an interaction between users and contexts, on a sample of users.

On one half of the sample, power iteration finds the item scores on which a user's contexts differ
most. An analysis of variance on the other half measures the fraction of the variance of those
scores that the interaction explains. The main effect of the context is excluded.
"""

from collections.abc import Sequence

import numpy as np

from daskhoals.kernels.block_construction import concatenate_blocks
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import expand_indptr, split_rows
from daskhoals.kernels.hashing import hash_integers
from daskhoals.kernels.item_lists import take_users

# The test needs only an approximate leading direction, so a few iterations suffice.
POWER_ITERATION_COUNT = 10
# Standard errors by which an effect must exceed its null expectation: the three-sigma rule.
MIN_Z_SCORE = 3


def sample_block_users(cells: Cells, sampling_interval: float) -> Cells:
    """Return a deterministic sample of about one in ``sampling_interval`` users."""
    # Sample by hash and not by stride, because IDs often follow a periodic pattern.
    hashes = hash_integers(np.arange(cells.start, cells.stop))
    return take_users(cells, np.flatnonzero(hashes <= 2.0**64 / sampling_interval))


def estimate_interaction_effect(
    samples: Sequence[Cells], item_count: int, has_preferences: bool
) -> float:
    """Return the fraction of variance that the interaction explains, or 0 if not significant."""
    cells, rng = concatenate_blocks(samples), np.random.default_rng(0)
    cells = cells._replace(values=cells.values > 0 if has_preferences else cells.values)
    is_train = rng.random(cells.n_users) < 0.5
    train, test = (
        _FiberGroups(take_users(cells, np.flatnonzero(half))) for half in (is_train, ~is_train)
    )
    if not (len(train.items) and len(test.items)):
        return 0.0
    item_weights = np.bincount(train.items, train.values**2, item_count)
    # Smoothing prevents a few rare items from dominating.
    item_weights += item_weights.sum() / item_count + 1e-30
    item_scores = rng.standard_normal(item_count)
    for _ in range(POWER_ITERATION_COUNT):
        interactions = train.compute_interactions(item_scores.take(train.items) * train.values)
        item_scores = (
            np.bincount(train.items, interactions.take(train.fibers) * train.values, item_count)
            / item_weights
        )
        item_scores = np.clip(
            item_scores / np.sqrt(item_scores**2 @ item_weights / item_weights.sum() + 1e-300),
            -1,
            1,
        )
    return test.compute_explained_fraction(item_scores.take(test.items) * test.values)


class _FiberGroups:
    """Entries grouped by fiber, and fibers grouped by user and by context."""

    def __init__(self, cells: Cells) -> None:
        self.items, self.values = cells.items.astype(np.intp), cells.values.astype(float)
        bounds, self.users = split_rows(cells.indptr, cells.contexts)
        self.sizes, self.contexts = np.diff(bounds), cells.contexts[bounds[:-1]]
        self.fibers = expand_indptr(bounds)

    def compute_interactions(self, scores: np.ndarray) -> np.ndarray:
        """Return each fiber's mean score minus the mean of its context and then of its user."""
        means = np.bincount(self.fibers, scores) / self.sizes
        for groups in (self.contexts, self.users):
            totals = np.bincount(groups, means * self.sizes)
            means -= totals[groups] / np.bincount(groups, self.sizes)[groups]
        return means

    def compute_explained_fraction(self, scores: np.ndarray) -> float:
        """Return the explained fraction of the variance of ``scores``, or 0 if insignificant."""
        means = np.bincount(self.fibers, scores) / self.sizes
        within = np.bincount(self.fibers, (scores - means[self.fibers]) ** 2)
        between = self.compute_interactions(scores) ** 2 * self.sizes
        entry_counts, between, within = (
            np.bincount(self.users, terms) for terms in (self.sizes, between, within)
        )
        # The expected between-context fraction of a user's variance if contexts were random.
        null_fraction = (np.bincount(self.users) - 1) / np.maximum(entry_counts - 1, 1)
        excess = between - null_fraction * (between + within)
        if excess.sum() <= MIN_Z_SCORE * np.sqrt(excess @ excess):
            return 0.0
        return float(excess.sum() / (scores.var() * len(scores) + 1e-30))
