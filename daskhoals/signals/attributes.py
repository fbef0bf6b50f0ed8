"""A user's affinity to an item's attributes, and the scores of items without events."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from daskhoals.kernels.mips_index import compute_row_norms
from daskhoals.kernels.patched_rows import PatchedRows
from daskhoals.model.actions import Part, Task, sum_weights
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.signal import ScoreTerm, Signal
from daskhoals.model.user_data import UserData

# The bias of a new item is relative to the mean bias of this many items with the most events, so it
# follows the context and the trends.
REFERENCE_ITEM_COUNT = 100
# With this many cells, a new item has half of its own vector, and an item of the fit no
# longer counts as rare.
RARE_CELL_COUNT = 10


@dataclass(frozen=True, eq=False)
class Attributes(Signal):
    """The cosine between an item's attribute embedding and the sum of those of the user's items.

    An item that had attributes before its first event is *new* until the next fit. Its vector moves
    from the predicted row to its own as events arrive, and its bias has a lower bound, so events
    can only raise it. It reads the arrays that ``model.imputation`` writes.

    Attributes
    ----------
    is_relative
        Whether the cosine is multiplied by the norm of the query, in place of a learned weight.
    gain
        The norm of a typical predicted row in the search vectors.
    new_scale, rare_scale, known_scale
        The factor of the embedding for a new item, for a rare item over its number of cells, and
        for any item.
    calibrated_count
        The number of items without events for which `gain` or the offset was calibrated.
    """

    name: ClassVar[str] = "attributes"
    reads_cells: ClassVar[bool] = True
    is_relative: bool = False
    gain: float = 1.0
    new_scale: float = 0.0
    rare_scale: float = 0.0
    known_scale: float = 1.0
    calibrated_count: float = 0.0

    def list_features(self, model: FittedModel, task: Task) -> dict[str, float | None]:
        features = {"affinity": None if self.is_relative else 1.0, "offset of new items": None}
        return {} if task == "cold" else features

    def extend_vectors(
        self, model: FittedModel, codes: np.ndarray, vectors: np.ndarray
    ) -> np.ndarray:
        arrays, rank = model.items.arrays, model.items.rank
        counts, is_new = model.item_counts[codes].astype(np.float32), arrays["is_new"][codes]
        fractions = is_new * RARE_CELL_COUNT / (RARE_CELL_COUNT + counts)
        is_rare = ~is_new & (counts <= RARE_CELL_COUNT)
        scales = (
            self.known_scale
            + self.new_scale * fractions
            + self.rare_scale * is_rare / counts.clip(1)
        )
        embeddings = arrays["embeddings"].take(codes) * scales[:, None]
        vectors = np.hstack([vectors, embeddings], dtype=np.float32)
        rows, own_fractions = np.flatnonzero(is_new), 1 - fractions[is_new, None]
        predicted = np.float32(self.gain) * arrays["predicted_rows"].take(codes[rows])
        # The predicted row fades more slowly than the own one grows, so no event lowers a score.
        vectors[rows, :rank] *= own_fractions
        vectors[rows, :rank] += (1 - own_fractions**2) * predicted
        return vectors

    def build_term(self, model: FittedModel, parts: Sequence[Part], bias: np.ndarray) -> ScoreTerm:
        weight, offset = sum_weights(parts).tolist()
        term = AttributeTerm(
            model.items.arrays["embeddings"], model.items.rank, weight, self.is_relative
        )
        if (is_new := model.items.arrays["is_new"]).any():
            gaps = compute_reference_mean(model, bias) + offset - bias[is_new]
            # Logits add as odds do, so that each event raises the item above the bound.
            scale = model.score_scale
            raised = scale * np.logaddexp(gaps / scale, 0) if model.is_normalized else gaps.clip(0)
            term.item_bias = np.zeros_like(bias)
            term.item_bias[is_new] = np.where(model.item_counts[is_new] > 0, raised, gaps)
        return term


def compute_reference_mean(model: FittedModel, values: np.ndarray) -> float:
    """Return the mean of `values` over the items with the most cells."""
    if "reference_items" not in model.items.cache:
        count = min(REFERENCE_ITEM_COUNT, max(np.count_nonzero(model.item_counts), 1))
        model.items.cache["reference_items"] = np.argsort(-model.item_counts, kind="stable")[:count]
    return float(values[model.items.cache["reference_items"]].mean())


class AttributeTerm(ScoreTerm):
    """Sets the last columns of the queries to the direction of the user's items' embeddings."""

    has_queries = True

    def __init__(self, embeddings: PatchedRows, rank: int, weight: float, relative: bool) -> None:
        self.embeddings, self.rank, self.weight, self.relative = embeddings, rank, weight, relative

    def add_queries(self, users: UserData, queries: np.ndarray) -> None:
        if users.cells is not None and (width := self.embeddings.shape[1]):
            profiles = self.embeddings.sum_directions(users.cells, users.cells.values > 0, width)
            profiles *= (
                self.weight + self.relative * compute_row_norms(queries[:, : self.rank])[:, None]
            )
            queries[:, -width:] += profiles
