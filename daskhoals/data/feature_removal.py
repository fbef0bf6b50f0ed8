"""The inverse of ``Tensor.with_features``."""

import copy

import numpy as np

from daskhoals.data.feature_table import NO_FEATURES
from daskhoals.data.label_extension import recode_items
from daskhoals.data.sampling import select_users
from daskhoals.data.tensor import Tensor


def remove_features(tensor: Tensor) -> Tensor:
    """Return `tensor` without its attribute tables, and without the labels that they added.

    Factors are fitted on the result. They are then exactly those of a fit without tables, and rows
    without events take no time.
    """
    if not any(tensor.features):
        return tensor
    added_users, added_items = (
        None if table is None else table.is_added for table in tensor.features
    )
    tensor = copy.copy(tensor)
    tensor.features = NO_FEATURES
    if added_items is not None and added_items.any():
        mode = tensor.schema.item
        labels = tensor.labels | {mode: tensor.labels[mode][~added_items]}
        events = tensor.events.map(recode_items, np.cumsum(~added_items, dtype=np.int32) - 1)
        tensor = Tensor(tensor.schema, labels, tensor.combinations, tensor.bounds, events)
    if added_users is not None and added_users.any():
        tensor = select_users(tensor, np.flatnonzero(~added_users))
    return tensor
