"""The scores of the decomposition: its factors and its biases."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from daskhoals.kernels.mips_index import compute_row_norms, invert_norms, scale_norms, to_tiles
from daskhoals.kernels.top_k import multiply_by_tiles
from daskhoals.model.actions import Head, Part, Task
from daskhoals.model.cold_scores import compute_bias_coefficients
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.signal import ScoreTerm, Signal
from daskhoals.model.user_data import UserData
from daskhoals.signals.popularity import Popularity


@dataclass(frozen=True, eq=False)
class Factors(Signal):
    """``user_row @ M(context) @ item_row``.

    With `is_normalized`, it is divided by the norms of both rows, and has one weight for light
    users and one for heavy users.
    """

    name: ClassVar[str] = "factors"
    is_normalized: bool = False

    def list_features(self, model: FittedModel, task: Task) -> dict[str, float | None]:
        if not self.is_normalized:
            return {"score": 1.0}
        return {} if task == "cold" else {"light user": 2.0, "heavy user": 5.0}

    def extend_vectors(
        self, model: FittedModel, codes: np.ndarray, vectors: np.ndarray
    ) -> np.ndarray:
        return scale_norms(vectors) if self.is_normalized else vectors

    def build_term(self, model: FittedModel, parts: Sequence[Part], bias: np.ndarray) -> ScoreTerm:
        matrices: Any = 0
        for part in parts:
            matrix = model.compute_context_matrix(model.get_context_vectors(part.context))
            matrices = matrices + np.multiply.outer(part.weights.astype(np.float32), matrix)
        return FactorTerm(matrices)

    def split_score(
        self, model: FittedModel, parts: Sequence[Part], user: UserData, item: int
    ) -> np.ndarray:
        assert user.cells is not None
        contributions: Any = 0
        for part in parts:
            weight = part.weights[0]
            if self.is_normalized:
                weight += (part.weights[1] - weight) * user.compute_activities()[0, 0]
            vectors = model.get_context_vectors(part.context)
            terms = model.fold_in.compute_contributions(user.cells, user.rows[0], item, vectors)
            contributions = contributions + weight * terms
        # An item's search vector is its factor row times a factor.
        vector_norm = np.linalg.norm(model.items.vectors[item][: model.items.rank])
        norms = [model.items.norms[item], np.linalg.norm(user.rows) if self.is_normalized else 1]
        return contributions * vector_norm * invert_norms(np.array(norms, float)).prod()


class FactorTerm(ScoreTerm):
    """Maps user rows to queries by `matrices`, each of shape (user rank, item rank) or a diagonal.

    Of two matrices, the first is for light users and the second for heavy ones.
    """

    has_queries = True

    def __init__(self, matrices: np.ndarray) -> None:
        self.count, self.rank, self.is_diagonal = (
            len(matrices),
            matrices.shape[-1],
            matrices.ndim == 2,
        )
        self.matrices = matrices
        if not self.is_diagonal:
            columns = np.concatenate(matrices.swapaxes(1, 2))
            self.matrices = to_tiles(columns, np.arange(len(columns)))

    def add_queries(self, users: UserData, queries: np.ndarray) -> None:
        if self.is_diagonal:
            products = users.rows[:, None] * self.matrices
        else:
            products = multiply_by_tiles(users.rows, self.matrices)[:, : self.count * self.rank]
            products = products.reshape(len(products), self.count, self.rank)
        light = products[:, 0]
        if self.count == 2:
            light += users.compute_activities() * (products[:, 1] - light)
            light *= invert_norms(compute_row_norms(users.rows))[:, None]
        queries[:, : self.rank] += light


@dataclass(frozen=True, eq=False)
class Bias(Signal):
    """The global mean, and the biases of the user, the item and the context levels."""

    name: ClassVar[str] = "bias"

    def list_features(self, model: FittedModel, task: Task) -> dict[str, float | None]:
        return {"biases": 1.0}

    def build_term(self, model: FittedModel, parts: Sequence[Part], bias: np.ndarray) -> ScoreTerm:
        weight, base = np.sum(
            [part.weights * compute_bias_coefficients(model, part.context) for part in parts], 0
        ).tolist()
        assert model.items.biases is not None
        term = BiasTerm((weight * model.items.biases + base).astype(np.float32))
        term.user_weight, term.unknown_item_bias = weight, base
        return term


class BiasTerm(ScoreTerm):
    """Adds `user_weight` times the user's bias."""

    user_weight = 0.0

    def compute_offsets(self, users: UserData, codes: np.ndarray) -> np.ndarray | None:
        return None if users.biases is None else users.biases[codes] * np.float32(self.user_weight)


def add_decomposition_signals(model: FittedModel) -> FittedModel:
    """Let `model` score by its factors and biases alone, or by popularity if it has no factors."""
    signals: list[Signal] = [Factors()] if model.has_factors else [Popularity()]
    if model.has_factors and model.shared.biases is not None:
        signals.append(Bias())
    head = Head({signal.name: np.ones(1, np.float32) for signal in signals})
    return replace(model, signals=tuple(signals), heads={("period", ()): head})
