"""The HOALS paper's preprocessing: dropping rare items, capping values and scaling slices."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from daskhoals.data.label_encoding import encode_combinations
from daskhoals.data.schema import as_list
from daskhoals.data.tensor import Tensor, check_tensor
from daskhoals.errors import InputError
from daskhoals.kernels import block_construction
from daskhoals.kernels.cells import Cells
from daskhoals.validation import check_positive

# The largest limit or scale, so that sums stay below the float32 maximum of 3e38.
MAX_VALUE = 1e30


def drop_rare_items(tensor: Tensor, min_users: int = 5) -> Tensor:
    """Drop the items that have few users, and the users who then have no cells.

    Parameters
    ----------
    tensor : Tensor
        The tensor to transform.
    min_users : int, default 5
        The minimum number of distinct users of an item.

    Returns
    -------
    Tensor
        A tensor without the dropped labels, so its codes can differ from those of `tensor`.

    Raises
    ------
    InputError
        If `min_users` is not positive, or no item has that many users.

    Examples
    --------
    >>> import numpy as np
    >>> tensor = dh.from_sparse(np.array([[1, 8], [4, 0]]))
    >>> dh.data.drop_rare_items(tensor, min_users=2).shape
    (2, 1)
    """
    check_tensor(tensor)
    check_positive("min_users", min_users)
    item_user_counts = np.asarray(sum(tensor.map_blocks(count_item_users, tensor.shape[1])))
    item_mask = item_user_counts >= min_users
    if not item_mask.any():
        raise InputError(
            f"min_users={min_users} leaves no rows: the most popular item has "
            f"{np.max(item_user_counts)} users. Lower it."
        )
    user_mask = np.concatenate(tensor.map_blocks(mask_active_users, item_mask))
    labels = dict(tensor.labels)
    for dim, keep_mask in zip(tensor.dims, (user_mask, item_mask)):
        labels[dim] = labels[dim][keep_mask]
    users = np.flatnonzero(user_mask)
    bounds = users.searchsorted(tensor.bounds)
    events = tensor.events.map(
        filter_labels, users, block_construction.renumber_kept_codes(item_mask)
    )
    events = events.select_partitions(np.flatnonzero(np.diff(bounds)))
    features = tensor.features.take_rows(users, np.flatnonzero(item_mask))
    return Tensor(tensor.schema, labels, tensor.combinations, np.unique(bounds), events, features)


def cap_values(tensor: Tensor, limits: float | Mapping[str, Mapping[Any, float]]) -> Tensor:
    """Limit the absolute value of each cell.

    The events of a capped cell are scaled proportionally, so split by time before capping.

    Parameters
    ----------
    tensor : Tensor
        The tensor to transform.
    limits : float or mapping
        One positive limit, or limits by mode and level. The HOALS paper uses
        ``{"action": {"click": 50, "cart": 20, "buy": 10}}``.

    Returns
    -------
    Tensor
        A tensor with the same labels and the capped values.

    Raises
    ------
    InputError
        If a limit is not positive, or a mode or level is unknown.

    Examples
    --------
    >>> import numpy as np
    >>> tensor = dh.from_sparse(np.array([[1, 8], [4, 0]]))
    >>> dh.data.cap_values(tensor, 5).to_scipy().toarray().tolist()
    [[1.0, 5.0], [4.0, 0.0]]
    """
    check_tensor(tensor)
    combination_limits = np.full(len(tensor.combinations), np.inf, np.float32)
    if not isinstance(limits, Mapping):
        combination_limits[:] = check_positive("limits", limits, below=MAX_VALUE)
        limits = {}
    for mode, by_level in limits.items():
        if not isinstance(by_level, Mapping):
            raise InputError(
                f"Give limits by mode and level, as in {{'action': {{'buy': 10}}}}, not {limits!r}."
            )
        for level, limit in by_level.items():
            rows = tensor.match_combinations({mode: [level]})
            combination_limits[rows] = np.minimum(
                combination_limits[rows],
                check_positive(f"limits[{level!r}]", limit, below=MAX_VALUE),
            )
    return tensor.map_events(cap_events, combination_limits)


def scale_values(tensor: Tensor, top: float = 10, by: str | Sequence[str] | None = None) -> Tensor:
    """Scale each context slice so that its largest absolute value is `top`.

    Parameters
    ----------
    tensor : Tensor
        The tensor to transform.
    top : float, default 10
        The largest absolute value after scaling.
    by : str or sequence of str, optional
        The context modes that define the slices. The default is all modes that are not derived
        from the time.

    Returns
    -------
    Tensor
        A tensor with the same labels and the scaled values. Zeros stay zero.

    Raises
    ------
    InputError
        If `top` is not positive, or `by` names an unknown mode.

    Examples
    --------
    >>> import numpy as np
    >>> tensor = dh.from_sparse(np.array([[1, 8], [4, 0]]))
    >>> dh.data.scale_values(tensor, top=2).to_scipy().toarray().tolist()
    [[0.25, 2.0], [1.0, 0.0]]
    """
    check_tensor(tensor)
    check_positive("top", top, below=MAX_VALUE)
    schema, combination_count = tensor.schema, len(tensor.combinations)
    modes = (
        [mode for mode in schema.context if mode not in schema.derived]
        if by is None
        else as_list(by)
    )
    columns = [tensor.combinations[:, tensor.get_context_axis(mode)] for mode in modes]
    slice_codes, slice_levels = encode_combinations(columns, combination_count)
    maxima = np.max(tensor.map_blocks(find_slice_maxima, slice_codes, len(slice_levels)), axis=0)
    return tensor.map_events(scale_events, top / np.where(maxima > 0, maxima, top)[slice_codes])


def count_item_users(cells: Cells, item_count: int) -> np.ndarray:
    """Count the distinct users of each item in one partition."""
    pairs = block_construction.recode_contexts(
        cells, np.zeros(cells.contexts.max(initial=0) + 1, np.int32)
    )
    return block_construction.count_codes(
        pairs.items[block_construction.mark_cell_starts(pairs)], item_count
    )


def mask_active_users(cells: Cells, item_mask: np.ndarray) -> np.ndarray:
    """Mask the users of one partition who have a cell with an item in ``item_mask``."""
    return (
        block_construction.count_codes(
            cells.compute_row_indices()[item_mask[cells.items]], cells.n_users
        )
        > 0
    )


def filter_labels(events: Cells, users: np.ndarray, item_codes: np.ndarray) -> Cells:
    """Restrict a partition to the sorted ``users`` and the items whose new code is not -1."""
    items = block_construction.translate_codes(item_codes, events.items)
    filtered = block_construction.filter_cells(events._replace(items=items), items >= 0)
    start, stop = users.searchsorted([events.start, events.stop]).tolist()
    indptr = filtered.indptr[np.append(users[start:stop], events.stop) - events.start]
    return filtered._replace(start=start, indptr=indptr)


def cap_events(events: Cells, combination_limits: np.ndarray) -> Cells:
    """Scale the events of each cell so that it is within the limit of its context combination."""
    cells = block_construction.merge_repeated_cells(events)
    magnitudes, limits = np.abs(cells.values, dtype=np.float64), combination_limits[cells.contexts]
    scale_factors = np.divide(
        limits, magnitudes, out=np.ones(len(magnitudes)), where=magnitudes > limits
    )
    scale_factors = scale_factors[block_construction.mark_cell_starts(events).cumsum() - 1]
    return events._replace(values=(events.values * scale_factors).astype(np.float32))


def find_slice_maxima(cells: Cells, slice_codes: np.ndarray, slice_count: int) -> np.ndarray:
    """Find the largest absolute value of each slice in one partition."""
    maxima = np.zeros(slice_count, np.float32)
    np.maximum.at(maxima, slice_codes[cells.contexts], np.abs(cells.values))
    return maxima.astype(np.float64)


def scale_events(events: Cells, factors: np.ndarray) -> Cells:
    """Multiply each value by the factor of its context combination."""
    return events._replace(values=(events.values * factors[events.contexts]).astype(np.float32))
