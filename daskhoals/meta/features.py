"""The 324 metafeatures of Cunha, Soares and de Carvalho (2017), as one Dask graph."""

from itertools import product

import numpy as np
import pandas as pd

from daskhoals.data import Tensor
from daskhoals.data.tensor import check_tensor
from daskhoals.errors import InputError
from daskhoals.execution.executor import Executor
from daskhoals.execution.factory import open_executor
from daskhoals.execution.task_graph import TaskNode, create_task, get_item, map_partitions
from daskhoals.kernels.cells import Cells
from daskhoals.kernels.hashing import hash_indices
from daskhoals.meta import summaries
from daskhoals.meta.summaries import Coordinates
from daskhoals.validation import check_integer

USER, ITEM, CONTEXT = range(3)
# A vector is named by the two modes that it fixes, a matrix by the two that it leaves free.
KINDS = {"ui": (USER, ITEM), "uc": (USER, CONTEXT), "ic": (ITEM, CONTEXT)}
# The mode along which the vectors of two kinds of matrix are correlated.
SHARED_MODE = {
    "ui_ui": USER,
    "uc_uc": USER,
    "ic_ic": ITEM,
    "ui_uc": USER,
    "ui_ic": ITEM,
    "uc_ic": CONTEXT,
}
# The target size of a partition in the shuffle by item: 32 MB of coordinates and values.
CELLS_PER_ITEM_GROUP = 2_000_000
MAX_ITEM_GROUPS = 32  # Keeps the shuffle's task count linear in the partition count.


def _combine_names(*parts: str) -> list[str]:
    """Return the dotted names in the Cartesian product of the space-separated `parts`."""
    return [".".join(words) for words in product(*(part.split() for part in parts))]


_POST_FUNCTIONS = "mean sd skew"
_VECTOR_FUNCTIONS = "size sparsity mean mode median var max min q1 q3 sd skew kurt entropy"
_MATRIX_FUNCTIONS = " ".join(
    ["nrows ncols ratio", *_combine_names("nratings sparsity norm", _POST_FUNCTIONS)]
)
NAMES = (
    *_combine_names("vec", "ui uc ic", _VECTOR_FUNCTIONS, _POST_FUNCTIONS),
    *_combine_names("mat", "ui uc ic", _MATRIX_FUNCTIONS),
    *_combine_names(
        "vpair", "ui uc ic", "row_corr row_mi col_corr col_mi jsd", _POST_FUNCTIONS, _POST_FUNCTIONS
    ),
    *_combine_names("tensor", "nusers nitems ncontexts nratings sparsity"),
    *_combine_names("tensor", "users_items users_contexts items_contexts norm"),
    *_combine_names("mpair", " ".join(SHARED_MODE), "maxcorr", _POST_FUNCTIONS),
)


def metafeatures(
    tensor: Tensor, *, max_slices: int | None = 100, max_vectors: int | None = 32, seed: int = 0
) -> pd.Series:
    """Compute the 324 metafeatures of Cunha, Soares and de Carvalho (2017).

    With several context modes, each combination of levels that occurs is one context. With none,
    there is a single context. The result does not depend on the tensor's partitioning.

    Parameters
    ----------
    tensor : Tensor
        The tensor to describe.
    max_slices : int or None, default 100
        The number of slices of each mode that are sampled for the pairwise features. None uses all
        of them, which takes quadratic time.
    max_vectors : int or None, default 32
        The number of rows, and of columns, that are sampled from each slice. None uses all.
    seed : int, default 0
        The random seed of the samples.

    Returns
    -------
    pandas.Series
        324 finite values, indexed by name.

    Raises
    ------
    InputError
        If `tensor` is not a nonempty tensor, or another argument is out of range.

    Examples
    --------
    >>> tensor = dh.from_dataframe(dh.shop_log(60, 30, 10), context="action")
    >>> features = dh.meta.metafeatures(tensor)
    >>> len(features), int(features["tensor.ncontexts"])
    (324, 3)
    """
    check_tensor(tensor)
    if not tensor.nnz:
        raise InputError("The tensor has no cells to describe. Pass one that contains events.")
    check_integer("seed", seed)
    for name, limit in {"max_slices": max_slices, "max_vectors": max_vectors}.items():
        if limit is not None:
            check_integer(name, limit, minimum=1)

    if len(tensor.dims) == 3:  # A level without cells still counts towards the shape.
        levels, n_contexts = tensor.combinations[:, 0], tensor.shape[2]
    else:
        n_contexts = len(tensor.combinations)
        levels = np.arange(n_contexts, dtype=np.int32)
    context_counts = np.bincount(levels, tensor.combination_counts, n_contexts)
    counts = (tensor.user_counts, tensor.item_counts, context_counts)
    shape = tuple(len(count) for count in counts)
    samples = {
        kind: _sample_matrices(counts, _get_third_mode(*modes), max_slices, seed)
        for kind, modes in KINDS.items()
    }
    n_groups = min(-(-tensor.nnz // CELLS_PER_ITEM_GROUP), MAX_ITEM_GROUPS, tensor.npartitions)

    with open_executor() as executor:
        partitions = map_partitions("coordinates", _to_coordinates, tensor.get_partitions(), levels)
        sketch = create_task(
            "values", summaries.sketch_values, map_partitions("values", _sketch_values, partitions)
        )
        by_item = _group_by_item(executor, partitions, n_groups)
        sampled = {
            (kind, mode): _sample_vectors(
                partitions,
                _get_third_mode(*modes),
                samples[kind],
                mode,
                shape,
                sketch,
                max_vectors,
                seed,
            )
            for kind, modes in KINDS.items()
            for mode in modes
        }
        results = executor.compute(
            {
                "vec": [
                    map_partitions(
                        "vectors",
                        summaries.compute_vector_moments,
                        grouped,
                        free_mode,
                        shape[free_mode],
                        sketch,
                    )
                    for free_mode, grouped in (
                        (CONTEXT, partitions),
                        (ITEM, partitions),
                        (USER, by_item),
                    )
                ],
                "squares": [
                    map_partitions("norms", _compute_squared_norms, grouped, mode)
                    for mode, grouped in ((USER, partitions), (ITEM, by_item), (CONTEXT, by_item))
                ],
                "vpair": [
                    create_task(
                        "vector-pairs",
                        summaries.describe_vector_pairs,
                        *(sampled[kind, mode] for mode in modes),
                    )
                    for kind, modes in KINDS.items()
                ],
                "mpair": [_plan_matrix_pairs(sampled, pair) for pair in SHARED_MODE],
            }
        )

    squared_norms = [np.bincount(*map(np.concatenate, zip(*sums))) for sums in results["squares"]]
    values = [
        *(summaries.merge_moments(np.stack(moments)) for moments in results["vec"]),
        *(_describe_matrices(kind, counts, squared_norms) for kind in KINDS),
        *results["vpair"],
        _describe_tensor(shape, tensor.nnz, squared_norms[CONTEXT].sum()),
        *results["mpair"],
    ]
    return pd.Series(np.concatenate([np.ravel(group) for group in values]), list(NAMES))


def _to_coordinates(block: Cells, levels: np.ndarray) -> Coordinates:
    """Convert `block` to coordinates. `levels` maps each combination to its context index."""
    indices = [block.compute_row_indices() + block.start, block.items, levels[block.contexts]]
    return Coordinates(np.array(indices, np.int32), block.values)


def _sketch_values(cells: Coordinates) -> np.ndarray:
    return summaries.sketch_values([cells.values])


def _compute_squared_norms(cells: Coordinates, mode: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of `mode` that occur, and the sum of squared values of each."""
    first = cells.indices[mode].min(initial=np.iinfo(np.int32).max)
    indices = cells.indices[mode] - first
    occurring = np.flatnonzero(np.bincount(indices))
    return occurring + first, np.bincount(indices, cells.values.astype(np.float64) ** 2)[occurring]


def _group_by_item(executor: Executor, partitions: list[TaskNode], n_groups: int) -> list[TaskNode]:
    """Shuffle the cells into `n_groups` partitions, each of which holds complete items."""
    split_partitions = map_partitions("by-item", _split_by_item, partitions, n_groups)
    return [
        create_task(
            "by-item",
            summaries.concatenate_cells,
            [get_item(node, partition_index) for node in split_partitions],
            partition_index=partition_index,
        )
        for partition_index in range(n_groups)
    ]


def _split_by_item(cells: Coordinates, n_groups: int) -> list[Coordinates]:
    """Split `cells` by item index modulo `n_groups`."""
    groups = cells.indices[ITEM] % n_groups
    return [cells.take_cells(np.flatnonzero(groups == group)) for group in range(n_groups)]


def _sample_matrices(
    counts: tuple[np.ndarray, ...], fixed_mode: int, limit: int | None, seed: int
) -> np.ndarray:
    """Return the sorted indices of at most `limit` nonempty slices of `fixed_mode`."""
    nonempty = np.flatnonzero(counts[fixed_mode])
    return np.sort(nonempty[np.argsort(hash_indices(fixed_mode, nonempty, seed))[:limit]])


def _sample_vectors(
    partitions: list[TaskNode],
    fixed_mode: int,
    matrices: np.ndarray,
    mode: int,
    shape: tuple[int, ...],
    sketch: TaskNode,
    limit: int | None,
    seed: int,
) -> TaskNode:
    """Build the tasks that sample vectors, by index of `mode`, from the slices `matrices`."""
    settings = (fixed_mode, matrices, mode, limit if limit and limit < shape[mode] else None, seed)
    local = map_partitions("sample", summaries.sample_vectors, partitions, *settings)
    gathered = create_task("sample", summaries.concatenate_cells, local)
    merged = create_task("sample", summaries.sample_vectors, gathered, *settings)
    length = shape[_get_third_mode(fixed_mode, mode)]
    return create_task("sample", summaries.to_vectors, merged, fixed_mode, mode, length, sketch)


def _plan_matrix_pairs(sampled: dict[tuple[str, int], TaskNode], pair: str) -> TaskNode:
    """Build the task that correlates the two kinds of matrices named in `pair`."""
    left, right = pair.split("_")
    vectors = [sampled[kind, sum(KINDS[kind]) - SHARED_MODE[pair]] for kind in (left, right)]
    return create_task("matrix-pairs", summaries.describe_matrix_pairs, *vectors, left == right)


def _get_third_mode(mode: int, other: int) -> int:
    return USER + ITEM + CONTEXT - mode - other


def _describe_matrices(
    kind: str, counts: tuple[np.ndarray, ...], squared_norms: list[np.ndarray]
) -> np.ndarray:
    """Return the ``mat`` features of the matrices of one `kind`."""
    n_rows, n_columns = (len(counts[mode]) for mode in KINDS[kind])
    fixed_mode = _get_third_mode(*KINDS[kind])
    nonempty = np.flatnonzero(counts[fixed_mode])
    sizes = counts[fixed_mode][nonempty]
    functions = (
        sizes,
        1 - sizes / float(n_rows * n_columns),
        np.sqrt(squared_norms[fixed_mode][nonempty]),
    )
    statistics = map(summaries.apply_post_functions, functions)
    return np.concatenate([[n_rows, n_columns, n_rows / n_columns], *statistics])


def _describe_tensor(shape: tuple[int, ...], nnz: int, squared_norm: float) -> np.ndarray:
    """Return the ``tensor`` features."""
    n_users, n_items, n_contexts = map(float, shape)
    ratios = (n_users / n_items, n_users / n_contexts, n_items / n_contexts)
    return np.array(
        [*shape, nnz, 1 - nnz / (n_users * n_items * n_contexts), *ratios, np.sqrt(squared_norm)]
    )
