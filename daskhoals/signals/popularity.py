"""An item's popularity in the requested context, as an unknown user sees it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from daskhoals.model.actions import Part, Task
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.signal import ScoreTerm, Signal


@dataclass(frozen=True, eq=False)
class Popularity(Signal):
    """The fraction of the users who have the item in the context."""

    name: ClassVar[str] = "popularity"

    def list_features(self, model: FittedModel, task: Task) -> dict[str, float | None]:
        return {"fraction of users": 1.0}

    def build_term(self, model: FittedModel, parts: Sequence[Part], bias: np.ndarray) -> ScoreTerm:
        total: Any = sum(
            np.float32(part.weights[0]) * model.get_scorer(part.context, "popularity").item_bias
            for part in parts
        )
        return ScoreTerm(total)
