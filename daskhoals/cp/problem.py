"""The two least-squares problems that the CP solvers minimize.

A `point` is the factors stacked in mode order, a float64 array of shape ``(sum(shape), rank)``.
The loss is half the squared error plus, for each mode, half its penalty times the squared norm of
its factor.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import numpy as np

from daskhoals.cp import mttkrp
from daskhoals.cp.gramians import (
    Linearization,
    compute_pseudo_inverse,
    factorize_cholesky,
    linearize_complete,
    multiply_all_but_one,
    solve_cholesky,
)
from daskhoals.cp.mttkrp import AXES, COMBINATIONS, ITEMS, USERS, PartialSums
from daskhoals.execution.map_reduce import PartitionMapper


class CPProblem(ABC):
    """The approximation of a tensor, with `mean` subtracted from its values, by a CP model.

    Parameters
    ----------
    mapper : PartitionMapper
        The partitions of the observed entries.
    shape : sequence of int
        The size of each mode.
    combinations : (n_combinations, n_context_modes) int32
        The level codes of each context combination.
    mean : float
        The offset to subtract from the observed values.
    squared_norm : float
        The squared norm of the values after that subtraction.
    penalties : (n_modes,) array
        The L2 penalty of each mode's factor.
    """

    includes_missing_entries: bool

    def __init__(
        self,
        mapper: PartitionMapper,
        shape: Sequence[int],
        combinations: np.ndarray,
        mean: float,
        squared_norm: float,
        penalties: np.ndarray,
    ) -> None:
        self.mapper, self.shape, self.combinations = mapper, tuple(shape), combinations
        self.mean, self.squared_norm, self.penalties = mean, squared_norm, penalties
        self.offsets = list(accumulate(shape, initial=0))
        self.row_penalties = np.repeat(penalties, shape)

    @abstractmethod
    def compute_loss_and_gradient(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the loss at `point`, and its gradient with the shape of `point`."""

    @abstractmethod
    def compute_loss(self, point: np.ndarray) -> float:
        """Return the loss at `point`, at a lower cost than with the gradient."""

    @abstractmethod
    def compute_model_squared_norm(self, point: np.ndarray) -> float:
        """Return the model's squared norm over the entries in the loss."""

    @abstractmethod
    def run_sweep(self, point: np.ndarray) -> float:
        """Solve for each factor of `point` sequentially and in place, and return the loss."""

    @abstractmethod
    def build_linearization(self, point: np.ndarray, gradient: np.ndarray) -> Linearization:
        """Return the Gauss-Newton system at `point`."""

    def draw_initial_point(
        self, rank: int, seed: int, observed_mask: np.ndarray | bool = True
    ) -> np.ndarray:
        """Return a rescaled point that is uniform random in `observed_mask` and 0 elsewhere."""
        return self.rescale_point(
            np.random.default_rng(seed).random((self.offsets[-1], rank)) * observed_mask
        )

    def rescale_point(self, point: np.ndarray) -> np.ndarray:
        """Return `point` scaled so that the model has the norm of the tensor."""
        ratio = self.squared_norm / (self.compute_model_squared_norm(point) or 1.0)
        scale = ratio ** (0.5 / len(self.shape))
        # Rounding makes the result independent of the summation order.
        return point * float(np.float32(scale))

    def split_factors(self, point: np.ndarray) -> list[np.ndarray]:
        """Return a view of each mode's factor."""
        return [point[start:stop] for start, stop in pairwise(self.offsets)]

    def _gather_level_rows(self, point: np.ndarray) -> np.ndarray:
        """Return each combination's factor rows, as (n_context_modes, n_combinations, rank)."""
        return point[self.combinations.T + np.array(self.offsets[2:-1], np.intp)[:, None]]

    def _map_reduce(
        self, function: Callable[..., PartialSums], point: np.ndarray, *options: object
    ) -> PartialSums:
        """Apply a `function` of `mttkrp` to every partition, and combine the results."""
        users, items = self.split_factors(point)[:2]
        context_products = self._gather_level_rows(point).prod(axis=0)
        return PartialSums(
            *self.mapper.map_reduce(
                function, self.mapper.split_by_user(users), items, context_products, *options
            )
        )

    def _sum_by_level(self, terms: np.ndarray, context: int) -> np.ndarray:
        """Sum the per-combination `terms` by their level in the context mode `context`."""
        sums = np.zeros((self.shape[2 + context], *terms.shape[1:]))
        mttkrp.add_rows(self.combinations[:, context], terms, sums)
        return sums

    def _stack_rows(self, partial_sums: PartialSums, other_products: np.ndarray) -> np.ndarray:
        """Convert sums for the three axes to stacked rows for all modes, by the chain rule.

        For each context mode, `other_products` is the product of the other context modes' rows.
        """
        contexts = [
            self._sum_by_level(partial_sums.combinations * products, n)
            for n, products in enumerate(other_products)
        ]
        return np.concatenate([partial_sums.users, partial_sums.items, *contexts])

    def _compute_penalty(self, point: np.ndarray) -> float:
        if not self.penalties.any():
            return 0.0
        return float(np.einsum("n,nr,nr->", self.row_penalties, point, point)) / 2

    def _add_penalty_gradient(self, gradient: np.ndarray, point: np.ndarray) -> np.ndarray:
        if self.penalties.any():
            gradient += self.row_penalties[:, None] * point
        return gradient


class CompleteProblem(CPProblem):
    """Missing entries are 0. The factors' Gram matrices account for them implicitly."""

    includes_missing_entries = True

    def compute_loss_and_gradient(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        partial_sums = self._map_reduce(mttkrp.compute_mttkrp, point, self.mean, AXES)
        grams, factors = self._compute_grams(point), self.split_factors(point)
        gradient = self._stack_rows(
            partial_sums, multiply_all_but_one(self._gather_level_rows(point))
        )
        for mode_gradient, factor, gramian in zip(
            self.split_factors(gradient), factors, multiply_all_but_one(grams)
        ):
            np.subtract(factor @ gramian, mode_gradient, out=mode_gradient)
        loss = self._compute_loss_from_grams(
            point, grams, np.vdot(factors[USERS], partial_sums.users)
        )
        return loss, self._add_penalty_gradient(gradient, point)

    def compute_loss(self, point: np.ndarray) -> float:
        products = self._map_reduce(mttkrp.compute_mttkrp, point, self.mean, (USERS,)).users
        return self._compute_loss_from_grams(
            point, self._compute_grams(point), np.vdot(self.split_factors(point)[USERS], products)
        )

    def compute_model_squared_norm(self, point: np.ndarray) -> float:
        return float(self._compute_grams(point).prod(axis=0).sum())

    def run_sweep(self, point: np.ndarray) -> float:
        grams, identity = self._compute_grams(point), np.eye(point.shape[1])
        for mode, factor in enumerate(self.split_factors(point)):
            if mode in AXES:  # The pass for the first context mode is reused for the others.
                partial_sums = self._map_reduce(mttkrp.compute_mttkrp, point, self.mean, (mode,))
                products = sums = partial_sums.get_axis(mode)
            if mode >= COMBINATIONS:
                other_products = multiply_all_but_one(self._gather_level_rows(point))[mode - 2]
                products = self._sum_by_level(sums * other_products, mode - 2)
            grams[mode] = 1.0
            inverse = compute_pseudo_inverse(grams.prod(axis=0) + self.penalties[mode] * identity)
            np.matmul(products, inverse, out=factor)
            grams[mode] = factor.T @ factor
        return self._compute_loss_from_grams(point, grams, np.vdot(factor, products))

    def build_linearization(self, point: np.ndarray, gradient: np.ndarray) -> Linearization:
        return linearize_complete(
            self.split_factors(point), self.split_factors(gradient), self.penalties
        )

    def _compute_grams(self, point: np.ndarray) -> np.ndarray:
        return np.array([factor.T @ factor for factor in self.split_factors(point)])

    def _compute_loss_from_grams(
        self, point: np.ndarray, grams: np.ndarray, inner_product: float
    ) -> float:
        """Return the loss, given the `inner_product` of the model and the tensor."""
        error = self.squared_norm - 2 * inner_product + grams.prod(axis=0).sum()
        return max(float(error), 0.0) / 2 + self._compute_penalty(point)


class ObservedProblem(CPProblem):
    """Missing entries are not in the loss, so each row has a separate Gramian."""

    includes_missing_entries = False

    def compute_loss_and_gradient(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        partial_sums = self._map_reduce(mttkrp.compute_error_mttkrp, point, self.mean, AXES)
        gradient = self._stack_rows(
            partial_sums, multiply_all_but_one(self._gather_level_rows(point))
        )
        loss = partial_sums.squared_norm / 2 + self._compute_penalty(point)
        return loss, self._add_penalty_gradient(gradient, point)

    def compute_loss(self, point: np.ndarray) -> float:
        partial_sums = self._map_reduce(mttkrp.compute_error_mttkrp, point, self.mean, ())
        return partial_sums.squared_norm / 2 + self._compute_penalty(point)

    def compute_model_squared_norm(self, point: np.ndarray) -> float:
        return self._map_reduce(mttkrp.compute_model_squared_norm, point).squared_norm

    def run_sweep(self, point: np.ndarray) -> float:
        for mode, factor in enumerate(self.split_factors(point)):
            if mode in AXES:
                partial_sums = self._map_reduce(mttkrp.compute_mttkrp, point, self.mean, (mode,))
                products = sums = partial_sums.get_axis(mode)
                partial_sums = self._map_reduce(mttkrp.compute_row_gramians, point, (mode,))
                gramians = axis_gramians = partial_sums.get_axis(mode)
            if mode >= COMBINATIONS:
                other_products = multiply_all_but_one(self._gather_level_rows(point))[mode - 2]
                products = self._sum_by_level(sums * other_products, mode - 2)
                gramians = self._sum_by_level(
                    axis_gramians * _compute_outer_products(other_products), mode - 2
                )
            factor[:] = solve_cholesky(factorize_cholesky(gramians, self.penalties[mode]), products)
        return self.compute_loss(point)

    def build_linearization(self, point: np.ndarray, gradient: np.ndarray) -> Linearization:
        level_rows, factors = self._gather_level_rows(point), self.split_factors(point)
        context_products, other_products = level_rows.prod(axis=0), multiply_all_but_one(level_rows)
        gramians = self._stack_rows(
            self._map_reduce(mttkrp.compute_row_gramians, point, AXES),
            _compute_outer_products(other_products),
        )
        lower = factorize_cholesky(gramians, self.row_penalties)

        def expand_step(flat: np.ndarray) -> np.ndarray:
            return flat.reshape(point.shape)

        def matvec(flat: np.ndarray) -> np.ndarray:
            step = expand_step(flat)
            steps = self.split_factors(step)
            context_step = (self._gather_level_rows(step) * other_products).sum(axis=0)
            shared_arguments = factors[ITEMS], steps[ITEMS], context_products, context_step
            user_arguments = self.mapper.split_by_user(factors[USERS], steps[USERS])
            sums = self.mapper.map_reduce(
                mttkrp.multiply_gauss_newton, user_arguments, *shared_arguments
            )
            product = self._stack_rows(PartialSums(*sums), other_products)
            return self._add_penalty_gradient(product, step).ravel()

        return Linearization(
            gradient.ravel(),
            matvec,
            lambda flat: solve_cholesky(lower, expand_step(flat)).ravel(),
            expand_step,
        )


def _compute_outer_products(vectors: np.ndarray) -> np.ndarray:
    return vectors[..., :, None] * vectors[..., None, :]
