"""Exact top-n search for many queries, without materializing the score matrix.

Items are sorted by norm and packed in tiles. Six queries are multiplied with a tile in registers,
and a score is pushed to a query's heap only if it reaches the threshold, the n-th best score so
far. A query skips each tile whose Cauchy-Schwarz bound is below its threshold. Ties are broken by
the lower item code, so the result is independent of the batch and of the tile order.

A single query is limited by memory bandwidth. It therefore reads the int8 copy of a tile first,
and the float32 tile only if an approximate score plus its error bound reaches the threshold.
Without this filter, a single-user ``recommend`` takes 1.2 times the CPU time at 100,000 items and
rank 64.
"""

import numpy as np
from llvmlite import ir
from numba import types

from daskhoals.kernels.csr import CsrMatrix, build_empty_matrix
from daskhoals.kernels.dense import QUERY_GROUP_SIZE, TILE_WIDTH, multiply_tile
from daskhoals.kernels.jit import compile_kernel, define_intrinsic, require_contiguous
from daskhoals.kernels.mips_index import BOUND_TOLERANCE, MipsIndex, compute_row_norms
from daskhoals.kernels.simd import (
    LANES,
    CallSignature,
    CodeContext,
    Intrinsic,
    LlvmValues,
    Pointer,
    get_pointer,
    load_vector,
    prefetch_address,
    splat_scalar,
    store_vector,
    vector_type,
)

# The number of queries that reuse a tile while it is in the L1 cache: 32 full query groups.
QUERY_BATCH_SIZE = 192
PREFETCH_DISTANCE_BYTES = 2048  # One quantized tile at rank 64.
MIN_SCORE = np.finfo(np.float32).min  # The initial threshold, above an ineligible item's -inf.


def multiply_by_tiles(rows: np.ndarray, tiles: np.ndarray) -> np.ndarray:
    """Return the dot product of each row with each vector in `tiles`, including the padding.

    BLAS is not used because its rounding depends on the batch, and its threads compete with
    Dask's.
    """
    row_indices = np.minimum(np.arange(len(rows) + QUERY_GROUP_SIZE), len(rows) - 1)
    products = np.empty((len(rows), len(tiles) * TILE_WIDTH), np.float32)
    _multiply_all_rows(
        require_contiguous(rows, np.float32), row_indices, require_contiguous(tiles), products
    )
    return products


def find_top_k(
    queries: np.ndarray,
    index: MipsIndex,
    bias: np.ndarray,
    n: int,
    excluded: CsrMatrix | None = None,
    adjustments: CsrMatrix | None = None,
    eligible_mask: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Find each query's `n` items with the highest ``query @ vector + bias + adjustment``.

    Parameters
    ----------
    queries : (n_queries, rank) array
        With rank 0, the score consists of the bias and the adjustments.
    index : MipsIndex
        The item vectors.
    bias : (n_tiles, TILE_WIDTH) float32
        The result of ``index.to_tile_order``, with -inf for an ineligible item.
    n : int
        The maximum number of items per query.
    excluded : CsrMatrix, optional
        The items to exclude for each query, in any order. Duplicates are allowed.
    adjustments : CsrMatrix, optional
        Distinct items for each query, with the values to add to their scores.
    eligible_mask : (n_queries, n_items) bool, optional
        False for further items to exclude.

    Returns
    -------
    items, scores : (n_queries, n) arrays
        Sorted by descending score. `items` is padded with -1 if fewer than `n` are eligible.
    """
    items, scores = allocate_heaps(len(queries), n)
    empty_matrix = build_empty_matrix(len(queries))
    excluded, adjustments = excluded or empty_matrix, adjustments or empty_matrix
    _search_tiles(
        require_contiguous(queries, np.float32),
        compute_row_norms(queries) * np.float32(1 + BOUND_TOLERANCE),
        *map(require_contiguous, index),
        require_contiguous(bias),
        *map(require_contiguous, (excluded.indptr, excluded.indices)),
        *map(require_contiguous, (adjustments.indptr, adjustments.indices, adjustments.values)),
        np.empty((0, 0), bool) if eligible_mask is None else eligible_mask,
        items,
        scores,
    )
    return items, scores


def find_top_k_in_scores(score_matrix: np.ndarray, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the result of `find_top_k` for dense scores, where -inf marks an ineligible item."""
    items, scores = allocate_heaps(len(score_matrix), n)
    _select_top_scores(require_contiguous(score_matrix, np.float32), items, scores)
    return items, scores


def allocate_heaps(n_queries: int, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the items and scores of one min-heap per query, filled with placeholders."""
    return np.full((n_queries, n), -1, np.int32), np.full((n_queries, n), MIN_SCORE, np.float32)


@define_intrinsic
def _compare_to_threshold(_: object, vector: types.Type, threshold: types.Type) -> Intrinsic:
    """Return a bit mask of the lanes where ``vector >= threshold``."""

    def generate_code(
        context: CodeContext, builder: ir.IRBuilder, _: CallSignature, args: LlvmValues
    ) -> ir.Value:
        bits = builder.bitcast(builder.fcmp_ordered(">=", *args), ir.IntType(LANES))
        return builder.zext(bits, ir.IntType(64))

    return types.int64(vector_type, vector_type), generate_code


@define_intrinsic
def _load_int8_vector(_: object, pointer: types.Type, offset: types.Type) -> Intrinsic:
    """Load `LANES` int8 values from ``pointer + offset`` and convert them to float32."""

    def generate_code(
        context: CodeContext, builder: ir.IRBuilder, _: CallSignature, args: LlvmValues
    ) -> ir.Value:
        llvm_type = ir.VectorType(ir.IntType(8), LANES)
        address = builder.bitcast(builder.gep(args[0], [args[1]]), llvm_type.as_pointer())
        int8_vector = builder.load(address, align=1, typ=llvm_type)
        return builder.sitofp(int8_vector, ir.VectorType(ir.FloatType(), LANES))

    return vector_type(pointer, types.intp), generate_code


@define_intrinsic
def _count_trailing_zeros(_: object, bits: types.Type) -> Intrinsic:
    """Return the index of the lowest set bit."""

    def generate_code(
        context: CodeContext, builder: ir.IRBuilder, _: CallSignature, args: LlvmValues
    ) -> ir.Value:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.int64), generate_code


@compile_kernel
def _replace_root(
    items: Pointer[int], scores: Pointer[float], root: int, size: int, item: int, score: float
) -> None:
    """Replace the worst entry, the root of the min-heap at offset `root`, and sift down."""
    node = np.int64(0)
    while 2 * node + 1 < size:
        left = root + 2 * node + 1
        right = left + np.int64(2 * node + 2 < size)
        is_tied = scores[right] == scores[left]
        is_right_worse = (scores[right] < scores[left]) | (is_tied & (items[right] > items[left]))
        child = 2 * node + 1 + np.int64(is_right_worse)
        child_score, child_item = scores[root + child], items[root + child]
        if child_score > score or (child_score == score and child_item < item):
            break
        items[root + node], scores[root + node] = child_item, child_score
        node = child
    items[root + node], scores[root + node] = item, score


@compile_kernel
def push_if_better(
    items: Pointer[int], scores: Pointer[float], root: int, n: int, item: int, score: float
) -> None:
    """Insert `item` into the heap at offset `root` if it ranks above the worst entry."""
    if score > scores[root] or (score == scores[root] and item < items[root]):
        _replace_root(items, scores, root, n, item, score)


@compile_kernel
def sort_heap(items: Pointer[int], scores: Pointer[float], root: int, n: int) -> None:
    """Sort the heap at offset `root` in place, by descending score."""
    for size in range(n - 1, 0, -1):
        item, score = np.int64(items[root + size]), scores[root + size]
        items[root + size], scores[root + size] = items[root], scores[root]
        _replace_root(items, scores, root, size, item, score)


@compile_kernel
def _select_top_scores(
    score_matrix: np.ndarray, top_items: np.ndarray, top_scores: np.ndarray
) -> None:
    """Fill the heaps from the rows of `score_matrix`, and sort them."""
    items, scores, n = get_pointer(top_items), get_pointer(top_scores), top_items.shape[1]
    for row in range(len(score_matrix)):
        threshold = scores[row * n]
        for item in range(score_matrix.shape[1]):
            if score_matrix[row, item] > threshold:
                _replace_root(items, scores, row * n, n, item, score_matrix[row, item])
                threshold = scores[row * n]
        sort_heap(items, scores, row * n, n)


@compile_kernel
def _multiply_query_group(
    queries: Pointer[float],
    rank: int,
    rows: Pointer[int],
    group: int,
    tiles: Pointer[float],
    start: int,
    out: Pointer[float],
) -> None:
    """Write the products of the query group at ``rows[group:]`` with one tile to `out`."""
    r0, r1, r2 = rows[group] * rank, rows[group + 1] * rank, rows[group + 2] * rank
    r3, r4, r5 = rows[group + 3] * rank, rows[group + 4] * rank, rows[group + 5] * rank
    sums = multiply_tile(queries, (r0, r1, r2, r3, r4, r5), np.int64(1), rank, tiles, start)
    for index in range(2 * QUERY_GROUP_SIZE):
        store_vector(out, index * LANES, sums[index])


@compile_kernel
def _multiply_all_rows(
    factor: np.ndarray, rows: np.ndarray, tiles: np.ndarray, out: np.ndarray
) -> None:
    """Fill `out` with the products of ``factor[rows]`` and all tiles, one group at a time."""
    rank, sums = factor.shape[1], np.empty(QUERY_GROUP_SIZE * TILE_WIDTH, np.float32)
    for group in range(0, len(out), QUERY_GROUP_SIZE):
        for tile in range(len(tiles)):
            start = tile * rank * TILE_WIDTH
            _multiply_query_group(
                get_pointer(factor),
                rank,
                get_pointer(rows),
                group,
                get_pointer(tiles),
                start,
                get_pointer(sums),
            )
            for half in range(2 * min(QUERY_GROUP_SIZE, len(out) - group)):
                offset = (group + half // 2) * out.shape[1] + tile * TILE_WIDTH + half % 2 * LANES
                store_vector(get_pointer(out), offset, load_vector(get_pointer(sums), half * LANES))


@compile_kernel
def _search_tiles(
    queries: np.ndarray,
    query_norms: np.ndarray,
    vectors: np.ndarray,
    tiles: np.ndarray,
    order: np.ndarray,
    inverse_order: np.ndarray,
    max_norms: np.ndarray,
    min_item_codes: np.ndarray,
    quantized_tiles: np.ndarray,
    quantization_steps: np.ndarray,
    quantization_errors: np.ndarray,
    bias: np.ndarray,
    excluded_indptr: np.ndarray,
    excluded_items: np.ndarray,
    adjustment_indptr: np.ndarray,
    adjusted_items: np.ndarray,
    adjustments: np.ndarray,
    eligible_mask: np.ndarray,
    top_items: np.ndarray,
    top_scores: np.ndarray,
) -> None:
    """Fill the heaps `top_items` and `top_scores` for `find_top_k`, and sort them.

    The parameters from `vectors` to `quantization_errors` are the fields of `MipsIndex`. The loop
    is one function so that its arrays are not reference-counted for each tile.
    """
    items, scores, n = get_pointer(top_items), get_pointer(top_scores), top_items.shape[1]
    (n_queries, rank), n_tiles = queries.shape, len(tiles)
    # For each tile and query of a batch, one bit per item that is excluded or already scored.
    skip_masks = np.empty((n_tiles, min(QUERY_BATCH_SIZE, n_queries)), np.uint32)
    active_queries = np.empty(QUERY_BATCH_SIZE + QUERY_GROUP_SIZE, np.int64)
    products = np.empty(QUERY_GROUP_SIZE * TILE_WIDTH, np.float32)
    thresholds, max_biases = np.empty(QUERY_BATCH_SIZE, np.float32), np.empty(n_tiles, np.float32)
    for tile in range(n_tiles):
        max_bias = bias[tile, 0]
        for lane in range(TILE_WIDTH):
            max_bias = max(max_bias, bias[tile, lane])
        max_biases[tile] = max_bias

    for batch_start in range(0, n_queries, QUERY_BATCH_SIZE):
        batch_size = min(QUERY_BATCH_SIZE, n_queries - batch_start)
        skip_masks.fill(0)
        for slot in range(batch_size):
            query = batch_start + slot
            for entry in range(excluded_indptr[query], excluded_indptr[query + 1]):
                position = np.uint32(inverse_order[excluded_items[entry]])
                skip_masks[position // TILE_WIDTH, slot] |= 1 << position % TILE_WIDTH
            # The tile bounds exclude the adjustments, so adjusted items are scored individually.
            for entry in range(adjustment_indptr[query], adjustment_indptr[query + 1]):
                item = np.int64(adjusted_items[entry])
                tile, lane = inverse_order[item] // TILE_WIDTH, inverse_order[item] % TILE_WIDTH
                if not skip_masks[tile, slot] >> lane & 1 and (
                    not len(eligible_mask) or eligible_mask[query, item]
                ):
                    skip_masks[tile, slot] |= 1 << lane
                    score = np.float32(0)
                    for k in range(rank):
                        score += queries[query, k] * vectors[item, k]
                    push_if_better(
                        items,
                        scores,
                        query * n,
                        n,
                        item,
                        score + adjustments[entry] + bias[tile, lane],
                    )
            thresholds[slot] = scores[query * n]

        for tile in range(n_tiles):
            # Select the queries whose threshold this tile can reach, and pad the last group.
            n_active = 0
            for slot in range(batch_size):
                active_queries[n_active] = batch_start + slot
                bound = query_norms[batch_start + slot] * max_norms[tile] + max_biases[tile]
                if bound == thresholds[slot]:  # Popularity scores have many ties.
                    n_active += min_item_codes[tile] < items[(batch_start + slot) * n]
                n_active += bound > thresholds[slot]
            for slot in range(n_active, n_active + QUERY_GROUP_SIZE):
                active_queries[slot] = batch_start
            low_bias = load_vector(get_pointer(bias), tile * TILE_WIDTH)
            high_bias = load_vector(get_pointer(bias), tile * TILE_WIDTH + LANES)
            start, products_pointer = tile * tiles.shape[1] * TILE_WIDTH, get_pointer(products)
            if n_active and batch_size == 1:  # Filter with the quantized tile.
                quantized = get_pointer(quantized_tiles)
                low_scores = splat_scalar(np.float32(0))
                high_scores = splat_scalar(np.float32(0))
                for k in range(rank):
                    element = splat_scalar(queries[batch_start, k])
                    position = start + k * TILE_WIDTH
                    prefetch_address(quantized, position + PREFETCH_DISTANCE_BYTES)
                    low_scores = low_scores + element * _load_int8_vector(quantized, position)
                    high_scores = high_scores + element * _load_int8_vector(
                        quantized, position + LANES
                    )
                step = splat_scalar(quantization_steps[tile])
                error = splat_scalar(quantization_errors[tile] * query_norms[batch_start])
                low_scores = low_scores * step + error + low_bias
                high_scores = high_scores * step + error + high_bias
                threshold = splat_scalar(thresholds[0])
                low_hits = _compare_to_threshold(low_scores, threshold)
                if not low_hits | _compare_to_threshold(high_scores, threshold):
                    continue
            for group in range(0, n_active, QUERY_GROUP_SIZE):
                _multiply_query_group(
                    get_pointer(queries),
                    rank,
                    get_pointer(active_queries),
                    group,
                    get_pointer(tiles),
                    start,
                    products_pointer,
                )
                for member in range(min(QUERY_GROUP_SIZE, n_active - group)):
                    query = active_queries[group + member]
                    threshold = splat_scalar(thresholds[query - batch_start])
                    offset = member * TILE_WIDTH
                    low_scores = load_vector(products_pointer, offset) + low_bias
                    high_scores = load_vector(products_pointer, offset + LANES) + high_bias
                    hit_mask = _compare_to_threshold(low_scores, threshold)
                    hit_mask |= _compare_to_threshold(high_scores, threshold) << LANES
                    if not hit_mask:
                        continue
                    hit_mask &= ~np.int64(skip_masks[tile, query - batch_start])
                    while hit_mask:
                        lane = _count_trailing_zeros(hit_mask)
                        hit_mask &= hit_mask - 1
                        item = np.int64(order[tile * TILE_WIDTH + lane])
                        if not len(eligible_mask) or eligible_mask[query, item]:
                            score = products[offset + lane] + bias[tile, lane]
                            push_if_better(items, scores, query * n, n, item, score)
                    thresholds[query - batch_start] = scores[query * n]

        for query in range(batch_start, batch_start + batch_size):
            sort_heap(items, scores, query * n, n)
