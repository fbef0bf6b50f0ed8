"""The ``rank`` parameter, checked and expanded to one rank for each mode."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from daskhoals.data import Tensor
from daskhoals.errors import InputError
from daskhoals.validation import check_integer, is_auto


def expand_ranks(rank: Any, tensor: Tensor, default: Sequence[int] = ()) -> tuple[int, ...]:
    """Return one rank per mode from an int, a sequence, ``{dim: int}`` or ``"auto"``.

    `default` supplies the ranks for ``"auto"`` and for the modes that a dict omits. An int applies
    to every mode. The rank of a context mode is limited to its number of levels.
    """
    dims = tensor.dims
    if is_auto(rank) and default:
        ranks = list(default)
    elif isinstance(rank, Mapping):
        if unknown_modes := [dim for dim in rank if dim not in dims]:
            raise InputError(
                f"rank names {unknown_modes[0]!r}, which is not a mode. Use {list(dims)}."
            )
        if not default and len(rank) < len(dims):
            raise InputError(f"rank is {rank!r}. Give a rank for each of {list(dims)}.")
        ranks = [rank[dim] if dim in rank else default[mode] for mode, dim in enumerate(dims)]
    elif isinstance(rank, list | tuple) or np.ndim(rank) == 1:
        if len(rank) != len(dims):
            raise InputError(
                f"rank has {len(rank)} entries, but the tensor has {len(dims)} modes. "
                f"Give one for each of {list(dims)}."
            )
        ranks = list(rank)
    else:
        ranks = [rank] * len(dims)
    for dim, value in zip(dims, ranks):
        check_integer(f"rank of {dim!r}", value, minimum=1)
    return tuple(map(int, [*ranks[:2], *map(min, ranks[2:], tensor.shape[2:])]))
