"""A small neural network that adds to the scores of a few candidates for each user."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np

from daskhoals.data.partitions import PartitionedCollection
from daskhoals.execution.blas_threads import limit_blas_threads
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.csr import CsrMatrix, stack_rows
from daskhoals.kernels.item_lists import slice_users
from daskhoals.model.actions import Part, Task, sum_weights
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.item_table import ItemArray
from daskhoals.model.signal import ScoreTerm, Signal
from daskhoals.model.user_data import UserData
from daskhoals.signals.network_inputs import CandidateSource, NextItemModel, build_input_arrays
from daskhoals.signals.sequence_model import SequenceModel

# The features of this many users take a few megabytes, so they stay in the CPU cache.
USERS_PER_CHUNK = 128


class Network(NamedTuple):
    """The function ``x @ linear + relu(x @ hidden + hidden_biases) @ output``, in float32."""

    linear: np.ndarray
    hidden: np.ndarray
    hidden_biases: np.ndarray
    output: np.ndarray

    def compute_activations(self, features: np.ndarray) -> np.ndarray:
        """Return the hidden layer for `features` of shape (n_rows, n_features)."""
        activations = features @ self.hidden
        activations += self.hidden_biases
        return np.maximum(activations, 0, out=activations)

    def predict(self, features: np.ndarray) -> np.ndarray:
        """Return a score for each row of `features`."""
        return features @ self.linear + self.compute_activations(features) @ self.output


def add_networks(networks: Sequence[Network], weights: Sequence[float]) -> Network:
    """Return one network whose output is the weighted sum of the outputs of `networks`."""
    pairs = [(network, np.float32(weight)) for network, weight in zip(networks, weights)]
    return Network(
        np.sum([weight * network.linear for network, weight in pairs], axis=0),
        np.hstack([network.hidden for network in networks]),
        np.concatenate([network.hidden_biases for network in networks]),
        np.concatenate([weight * network.output for network, weight in pairs]),
    )


@dataclass(frozen=True, eq=False)
class NetworkSignal(Signal):
    """Each of `networks` is a feature. They read the `Counts` signal, which the model must have.

    `next_item` is the next-item model, whose probabilities are one of their inputs.
    """

    name: ClassVar[str] = "network"
    reads_cells: ClassVar[bool] = True
    has_adjustments: ClassVar[bool] = True
    networks: tuple[Network, ...] = ()
    next_item: NextItemModel | None = None

    def list_features(self, model: FittedModel, task: Task) -> dict[str, float | None]:
        return dict.fromkeys(f"network {index}" for index in range(len(self.networks)))

    def build_arrays(
        self, model: FittedModel, events: PartitionedCollection
    ) -> dict[str, ItemArray]:
        return build_input_arrays(model, events)

    def get_source(self, model: FittedModel) -> CandidateSource:
        """Return the cached source of the candidates and their inputs."""
        if (key := (self.name, id(self.next_item))) not in model.cache:
            model.cache[key] = CandidateSource.from_model(model, self.next_item)
        return model.cache[key]

    def build_term(self, model: FittedModel, parts: Sequence[Part], bias: np.ndarray) -> ScoreTerm:
        weights = sum_weights(parts)
        if not len(used := np.flatnonzero(weights)):
            return ScoreTerm()
        network = add_networks([self.networks[index] for index in used], weights[used].tolist())
        return NetworkTerm(self.get_source(model), network)

    def split_score(
        self, model: FittedModel, parts: Sequence[Part], user: UserData, item: int
    ) -> np.ndarray:
        assert user.cells is not None
        return self.get_source(model).compute_link_shares(user.cells, item)

    def get_state(self) -> dict[str, Any]:
        next_item = self.next_item and (self.next_item.items, tuple(self.next_item.parameters))
        return {"networks": list(map(tuple, self.networks)), "next_item": next_item}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> NetworkSignal:
        next_item = None
        if state["next_item"] is not None:
            items, arrays = state["next_item"]
            next_item = NextItemModel(items, SequenceModel(*arrays))
            if len(items) != len(next_item.parameters.embeddings):  # The kernels check no bounds.
                raise ValueError("its next-item model has inconsistent shapes")
        return cls(tuple(Network(*arrays) for arrays in state["networks"]), next_item)


class NetworkTerm(ScoreTerm):
    """Scores the candidates of `source` by `network`."""

    def __init__(self, source: CandidateSource, network: Network) -> None:
        self.source, self.network = source, network

    def compute_adjustments(self, users: UserData) -> CsrMatrix:
        cells = users.cells
        assert cells is not None
        bounds = pairwise([*range(0, max(cells.n_users, 1), USERS_PER_CHUNK), cells.n_users])
        with limit_blas_threads() if cells.n_users > 1 else nullcontext():
            return stack_rows([self._score_chunk(slice_users(cells, *ends)) for ends in bounds])

    def _score_chunk(self, cells: Cells) -> CsrMatrix:
        items, features, _ = self.source.compute_candidates(cells)
        return items._replace(values=self.network.predict(features))
