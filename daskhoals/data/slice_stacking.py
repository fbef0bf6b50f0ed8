"""The representation of independent models of a tensor's slices as one CP decomposition."""

from collections.abc import Sequence

import numpy as np

from daskhoals.data.tensor import Tensor
from daskhoals.errors import InputError
from daskhoals.kernels.decomposition import Decomposition

# Every score is a dot product over the components of all slices, so this bounds its cost.
MAX_COMPONENTS = 8192


def count_components(tensor: Tensor, rank: int) -> int:
    """Return the stacked model's rank, or raise ``InputError`` above ``MAX_COMPONENTS``."""
    slice_count = len(tensor.combinations)
    if slice_count * rank > MAX_COMPONENTS:
        raise InputError(
            f"{slice_count:,} slices (combinations of {list(tensor.dims[2:])}) at rank {rank:,} "
            f"make {slice_count * rank:,} components, over the limit of {MAX_COMPONENTS:,}. Lower "
            f"the rank, use fewer context levels, or fit HOALS, which shares factors between "
            f"slices."
        )
    return slice_count * rank


def stack_slices(tensor: Tensor, pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> Decomposition:
    """Stack one (user factor, item factor) pair per context combination into a CP model.

    The pairs can have different ranks, and their columns are concatenated. A context factor is 1
    where the slice of a component has that level, so each combination selects only the
    components of its slice. A combination that never occurs has the score 0.
    """
    users, items = (np.hstack(factors, dtype=np.float32) for factors in zip(*pairs))
    levels = np.repeat(tensor.combinations, [pair[0].shape[1] for pair in pairs], axis=0)
    contexts = tuple(
        (np.arange(size)[:, None] == component_levels).astype(np.float32)
        for size, component_levels in zip(tensor.shape[2:], levels.T)
    )
    return Decomposition(users, items, contexts)
