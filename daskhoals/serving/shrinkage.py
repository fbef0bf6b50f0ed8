"""Shrinkage of item cosines toward 0, by how little data supports them.

The factor row of an item with one user is parallel to that user's other items, so its cosine with
them is near 1 whatever the items are.
"""

import numpy as np

from daskhoals.model.cooccurrence import WHOLE_HISTORY, compute_rows
from daskhoals.model.fitted_model import FittedModel
from daskhoals.serving.related import get_pair_index

# The constants were chosen by the shares of neighbors in the query's category, and with few users.
HALF_SUPPORT_USER_COUNT = 5  # A neighbor with this many users keeps half of its cosine.
HALF_SUPPORT_COOCCURRENCE = 0.003  # The same for the co-occurrence cosine of the two items.
NO_COOCCURRENCE_FACTOR = 0.1  # The factor of a pair without a common user.
SESSION_SECONDS = 3600.0  # Two events this far apart count half: substitutes share a session.
# A user with n items has the weight n ** -LENGTH_EXPONENT, so that long histories do not dominate.
LENGTH_EXPONENT = 0.25


class CosineShrinkage:
    """Multiplies item cosines by factors in (0, 1) that grow with their support in the history."""

    def __init__(self, model: FittedModel) -> None:
        self.index = None
        if model.cells is not None:
            index = get_pair_index(model).occurrences
            lengths = np.diff(index.histories.indptr).astype(np.float32)
            self.index = index._replace(weights=lengths[index.users] ** -LENGTH_EXPONENT)
        counts = (model.item_counts if self.index is None else self.index.user_counts).clip(1)
        self.scales = (counts**-0.5).astype(np.float32)
        self.item_factors = (counts / (counts + HALF_SUPPORT_USER_COUNT)).astype(np.float32)
        if self.index is not None:
            self.item_factors *= NO_COOCCURRENCE_FACTOR

    def shrink_cosines(self, query_items: np.ndarray, cosines: np.ndarray) -> None:
        """Shrink the (len(query_items), n_items) matrix `cosines` in place."""
        cosines *= self.item_factors
        if self.index is not None:
            window = WHOLE_HISTORY._replace(time_scale=SESSION_SECONDS)
            pairs, _ = compute_rows(query_items, self.index, window, self.scales, len(self.scales))
            rows = pairs.get_row_indices()
            cooccurrences = pairs.values * self.scales[query_items[rows]]
            support = cooccurrences / (cooccurrences + HALF_SUPPORT_COOCCURRENCE)
            cosines[rows, pairs.indices] *= 1 + support * (1 / NO_COOCCURRENCE_FACTOR - 1)
