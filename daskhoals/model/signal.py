"""The interface of a signal: one addend of the score.

A score is ``query @ item_vector + item_bias + sparse_adjustment``, and each signal adds to some of
the three. A signal is linear in its weights, which the model keeps for each kind of request.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from daskhoals.data.partitions import PartitionedCollection
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import CsrMatrix
from daskhoals.model.actions import Part, Task
from daskhoals.model.item_table import ItemArray
from daskhoals.model.user_data import UserData

if TYPE_CHECKING:
    from daskhoals.model.fitted_model import FittedModel


class Fixed(float):
    """A default weight that is not learned."""


class Scope(NamedTuple):
    """What a task on a worker needs from the model to count statistics.

    Attributes
    ----------
    item_count, action_count : int
    combination_actions : (n_combinations,) int
        The action of each combination, or -1 for one that was added after the fit.
    now : int
        The Unix time at which a cell has the age 0.
    """

    item_count: int
    action_count: int
    combination_actions: np.ndarray
    now: int


class ScoreTerm:
    """One signal in one request. It must be picklable, and must not reference the model.

    A term of this class itself adds only `item_bias`. A subclass overrides what else it adds.

    Attributes
    ----------
    item_bias : (n_items,) float32 array or None
    unknown_item_bias : float
        The bias of an item that the model does not know.
    correction : Scorer or None
        The part of its adjustments that changes the terms of other signals, by their names.
    """

    item_bias: np.ndarray | None = None
    unknown_item_bias = 0.0
    has_queries = False
    correction: Any = None

    def __init__(self, item_bias: np.ndarray | None = None) -> None:
        self.item_bias = item_bias

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"item_bias": None}  # A worker needs only the sum of all terms' biases.

    def add_queries(self, users: UserData, queries: np.ndarray) -> None:
        """Add to the (users, vector width) `queries` in place. It is called if `has_queries`."""

    def compute_offsets(self, users: UserData, codes: np.ndarray) -> np.ndarray | None:
        """Return what is added to all scores of each of the users `codes`."""
        return None

    def compute_adjustments(self, users: UserData) -> CsrMatrix | None:
        """Return a user x item matrix with sorted, distinct indices in each row."""
        return None


@dataclass(frozen=True, eq=False)
class Signal:
    """The settings of one addend. Fields must be plain values or arrays, and hold no user's data.

    A subclass sets `name`, and implements `list_features` and `build_term`.

    Attributes
    ----------
    name
        Its key in the model file and in the weights, and its ``source`` in ``explain``.
    reads_cells
        Whether its term reads the users' cells.
    has_adjustments
        Whether its term has a sparse part.
    scores_own_items
        Whether it scores only a user's own items. Its weights are then learned after the others.
    """

    name: ClassVar[str]
    reads_cells: ClassVar[bool] = False
    has_adjustments: ClassVar[bool] = False
    scores_own_items: ClassVar[bool] = False

    def list_features(self, model: FittedModel, task: Task) -> dict[str, float | None]:
        """Return each feature's default weight, as a logit. None stands for ``Fixed(0)``.

        An empty result means that the signal does not take part in `task`.
        """
        raise NotImplementedError

    def build_term(self, model: FittedModel, parts: Sequence[Part], bias: np.ndarray) -> ScoreTerm:
        """Return the term of a request. `bias` is the item bias of the signals before this one."""
        raise NotImplementedError

    def count_statistics(self, cells: Cells, scope: Scope) -> np.ndarray | None:
        """Return an array with one row per item that is additive over disjoint sets of users.

        The model keeps the total in ``items.statistics[name]``, through updates and erasures.
        """
        return None

    def decay_statistics(self, statistics: np.ndarray, seconds: int) -> np.ndarray:
        """Return `statistics` as they would be counted `seconds` later."""
        return statistics

    def build_arrays(
        self, model: FittedModel, events: PartitionedCollection
    ) -> dict[str, ItemArray]:
        """Return what the model keeps in ``items.arrays`` until the next fit, by unique names."""
        return {}

    def extend_vectors(
        self, model: FittedModel, codes: np.ndarray, vectors: np.ndarray
    ) -> np.ndarray:
        """Return the search `vectors` of the items `codes`, with any columns of this signal."""
        return vectors

    def compute_features(
        self, model: FittedModel, part: Part, users: UserData, pairs: CsrMatrix
    ) -> np.ndarray | None:
        """Return the (pairs, features) matrix, or None to derive it from `build_term`.

        `pairs` has sorted items for each of `users`. Only the columns where ``part.weights`` is
        nonzero are read. Override this only if one term for each feature is too slow.
        """
        return None

    def split_score(
        self, model: FittedModel, parts: Sequence[Part], user: UserData, item: int
    ) -> np.ndarray | dict[str, float] | None:
        """Return how its score of `item` divides among the cells of one `user`, or among sources.

        The result may be approximate: ``explain`` distributes the difference.
        """
        return None

    def get_state(self) -> dict[str, Any]:
        """Return the content of the model file. The names of the fields are part of its format."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Invert `get_state`."""
        return cls(**state)
