"""The restriction of a tensor to a sample of its users."""

import numpy as np

from daskhoals.data.tensor import Tensor
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.item_lists import take_users


def select_users(tensor: Tensor, user_codes: np.ndarray) -> Tensor:
    """Keep the events of the users in the sorted ``user_codes``, renumbering those from 0."""
    mode = tensor.dims[0]
    labels = tensor.labels | {mode: tensor.labels[mode].take(user_codes)}
    bounds = user_codes.searchsorted(tensor.bounds)
    events = tensor.events.map(_select_partition_users, user_codes)
    features = tensor.features.take_rows(user_codes)
    return Tensor(tensor.schema, labels, tensor.combinations, bounds, events, features)


def _select_partition_users(events: Cells, user_codes: np.ndarray) -> Cells:
    first, last = user_codes.searchsorted([events.start, events.stop]).tolist()
    return take_users(events, user_codes[first:last] - events.start)._replace(start=first)
