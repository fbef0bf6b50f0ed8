"""The value types of a Tucker or CP decomposition, independent of the solver."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from daskhoals.errors import InputError


class Biases(NamedTuple):
    """The additive terms of a model: a global mean and one bias for each label of each mode.

    Parameters
    ----------
    mean : float
        The global offset of all scores.
    users : numpy.ndarray of shape (n_users,)
        The float32 bias of each user.
    items : numpy.ndarray of shape (n_items,)
        The float32 bias of each item.
    contexts : tuple of numpy.ndarray
        For each context mode, the float32 bias of each level.

    See Also
    --------
    Decomposition : The factors to whose scores the biases are added.

    Examples
    --------
    >>> import numpy as np
    >>> from daskhoals.kernels.decomposition import Biases
    >>> biases = Biases(3.5, np.float32([0.5, -0.5]), np.float32([0.0, 0.25]), ())
    >>> float(biases.mean + biases.users[0] + biases.items[1])
    4.25
    """

    mean: float
    users: np.ndarray
    items: np.ndarray
    contexts: tuple[np.ndarray, ...]


class Decomposition(NamedTuple):
    """The factors of a Tucker, CP or matrix model.

    The score of user ``u`` and item ``i`` in context ``c`` is ``users[u] @ M(c) @ items[i]``, plus
    the biases. For a Tucker model, ``M(c)`` is the core contracted with the factor row of each
    level in ``c``. Without a core, ``M(c)`` is the diagonal matrix of the elementwise product of
    those rows. All arrays are float32, and factor rows are in the order of the tensor's labels.

    Parameters
    ----------
    users : numpy.ndarray of shape (n_users, user_rank)
        The user factor.
    items : numpy.ndarray of shape (n_items, item_rank)
        The item factor.
    contexts : tuple of numpy.ndarray, default ()
        For each context mode, a factor of shape (n_levels, context_rank).
    core : numpy.ndarray, optional
        The Tucker core, of shape ``(user_rank, item_rank, *context_ranks)``. None for a CP or
        matrix model, in which all ranks are equal.
    biases : Biases, optional
        The global mean and the bias of each label. None for a model without biases.

    Examples
    --------
    A rank-2 CP model of one user, two items and a context mode with two levels:

    >>> import numpy as np
    >>> from daskhoals.kernels.decomposition import Decomposition
    >>> model = Decomposition(
    ...     users=np.float32([[1, 2]]),
    ...     items=np.float32([[1, 0], [0, 1]]),
    ...     contexts=(np.float32([[1, 1], [3, 0.5]]),),
    ... )
    >>> (model.items @ (model.users[0] * model.contexts[0][1])).tolist()
    [3.0, 1.0]
    """

    users: np.ndarray
    items: np.ndarray
    contexts: tuple[np.ndarray, ...] = ()
    core: np.ndarray | None = None
    biases: Biases | None = None


def combine_context_rows(context_rows: Sequence[np.ndarray], tucker: bool) -> np.ndarray:
    """Return the row-wise Kronecker (`tucker`) or Hadamard product of (n, rank) arrays."""
    context_products = np.ones((1, 1), np.float32)
    for mode_rows in context_rows:
        if tucker:
            outer = context_products[:, :, None] * mode_rows[:, None, :]
            context_products = outer.reshape(len(outer), outer.shape[1] * outer.shape[2])
        else:
            context_products = context_products * mode_rows
    return context_products


def contract_core(core: np.ndarray, context_product: np.ndarray) -> np.ndarray:
    """Return the (user rank, item rank) matrix ``M(c)`` for one row of `combine_context_rows`."""
    return (core.reshape(-1, len(context_product)) @ context_product).reshape(core.shape[:2])


def compute_queries(
    user_rows: np.ndarray, context_rows: Sequence[np.ndarray], core: np.ndarray | None
) -> np.ndarray:
    """Compute ``user_rows[n] @ M(c)``, whose product with the item factor gives the scores.

    For each context mode, `context_rows` holds factor rows or weighted sums of them. The shape is
    (1, rank) if all queries have the same context, and (n, rank) otherwise.
    """
    context_products = combine_context_rows(context_rows, core is not None)
    if core is None:
        return user_rows * context_products
    if len(context_products) == 1:
        return user_rows @ contract_core(core, context_products[0])
    core_slices = core.reshape(*core.shape[:2], -1)
    queries = np.zeros((len(user_rows), core.shape[1]), np.float32)
    for index in range(core_slices.shape[2]):
        queries += (user_rows * context_products[:, index, None]) @ np.ascontiguousarray(
            core_slices[:, :, index]
        )
    return queries


def build_decomposition(
    factors: Sequence[np.ndarray], core: np.ndarray | None, mean: float | None
) -> Decomposition:
    """Build a float32 model from `factors` in mode order, with `mean` as its only bias."""
    users, items, *contexts = map(cast_to_float32, factors)
    core = None if core is None else cast_to_float32(core)
    biases = None
    if mean is not None:
        zeros = [np.zeros(len(factor), np.float32) for factor in factors]
        biases = Biases(mean, zeros[0], zeros[1], tuple(zeros[2:]))
    return Decomposition(users, items, tuple(contexts), core, biases)


def cast_to_float32(array: np.ndarray) -> np.ndarray:
    """Cast `array` to float32, or raise `InputError` if a value is NaN or would overflow."""
    max_magnitude = np.abs(array).max()
    if not max_magnitude <= np.finfo(np.float32).max:
        raise InputError(
            f"A fitted parameter of magnitude {max_magnitude:.3g} is outside the float32 range. "
            "Scale the values down."
        )
    return array.astype(np.float32)
