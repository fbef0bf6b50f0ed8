"""The factors and the core as xarray objects."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from daskhoals.model.fitted_model import FittedModel

if TYPE_CHECKING:
    import xarray as xr

# A CP core with more entries (256 MiB of float32) is returned as a sparse array.
MAX_DENSE_CORE_SIZE = 2**26


def label_factors(model: FittedModel) -> dict[str, "xr.DataArray"]:
    """Return each mode's factor as a read-only, labeled array."""
    import xarray as xr

    if "factors" not in model.cache:
        users, items, contexts, *_ = model.decomposition
        model.cache["factors"] = {
            dim: xr.DataArray(
                _make_read_only_view(factor),
                {dim: model.labels[dim]},
                (dim, _get_component_dim(dim)),
                dim,
            )
            for dim, factor in zip(model.dims, (users, items, *contexts))
        }
    return dict(model.cache["factors"])


def label_core(model: FittedModel) -> "xr.DataArray":
    """Return the core as a labeled array. For CP, build the superdiagonal core of ones."""
    import xarray as xr

    values: Any = model.shared.core
    rank, order = model.shared.users.shape[1], len(model.dims)
    if values is not None:
        values = _make_read_only_view(values)
    elif math.prod([rank] * order) <= MAX_DENSE_CORE_SIZE:
        values = np.zeros((rank,) * order, np.float32)
        values[(np.arange(rank),) * order] = 1
    else:
        import sparse

        diagonal = np.tile(np.arange(rank), (order, 1))
        ones = np.ones(rank, np.float32)
        values = sparse.COO(diagonal, ones, (rank,) * order, has_duplicates=False, sorted=True)
    return xr.DataArray(values, dims=[_get_component_dim(dim) for dim in model.dims], name="core")


def _get_component_dim(dim: str) -> str:
    """Name the dimension that a factor and the core share, over which ``xr.dot`` contracts."""
    return f"{dim}_component"


def _make_read_only_view(array: np.ndarray) -> np.ndarray:
    """Return a read-only view, because a write would leave the model's caches stale."""
    view = array.view()
    view.flags.writeable = False
    return view
