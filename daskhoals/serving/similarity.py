"""Nearest neighbors of items, users and context levels."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import pandas as pd

from daskhoals.data import Vocabulary
from daskhoals.errors import InputError
from daskhoals.execution.blas_threads import limit_blas_threads
from daskhoals.execution.local_executor import LocalExecutor
from daskhoals.kernels.mips_index import compute_row_norms
from daskhoals.kernels.top_k import find_top_k_in_scores
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.inputs import build_id_mask, get_known_codes
from daskhoals.model.type_aliases import IdArray, Ids
from daskhoals.serving.results import build_result_frame
from daskhoals.serving.retrieval import MAX_SCORE_MATRIX_SIZE
from daskhoals.serving.shrinkage import CosineShrinkage
from daskhoals.validation import check_choice, check_integer

# Factor rows per partial Gram matrix. The partial results are summed in float64, which avoids a
# float64 copy of the whole factor.
GRAM_CHUNK_ROWS = 2**16


def find_similar_users(
    model: FittedModel, ids: Ids, n: int, among: Ids | None, banned: Ids | None
) -> pd.DataFrame:
    """Find similar users by the cosine of their factor rows."""
    _require_factors(model)
    name, vocabulary, is_known = model.schema.user, model.user_ids, model.users.has_interactions
    queries = get_known_codes(vocabulary, is_known, ids, name, skip_unknown=True)
    candidates = build_candidate_mask(vocabulary, is_known, among)
    if banned is not None:
        candidates = candidates & ~build_id_mask(vocabulary, banned, "banned")
    return _find_neighbors(name, vocabulary, queries, candidates, *_get_rows(model, 0), n)


def find_similar_items(
    model: FittedModel, ids: Ids, n: int, allowed: np.ndarray | None, shrink: bool
) -> pd.DataFrame:
    """Find similar items in the mask `allowed`, by the cosine of their factor rows."""
    _require_factors(model)
    check_choice("shrink", shrink, [True, False])
    name, vocabulary = model.schema.item, model.item_ids
    queries = get_known_codes(vocabulary, model.known_items, ids, name, skip_unknown=True)
    candidates = model.known_items if allowed is None else model.known_items & allowed
    if shrink and "shrinkage" not in model.cache:
        model.cache["shrinkage"] = CosineShrinkage(model)
    shrinkage = model.cache["shrinkage"] if shrink else None
    return _find_neighbors(
        name, vocabulary, queries, candidates, *_get_rows(model, 1), n, shrinkage
    )


def _get_rows(model: FittedModel, mode: Literal[0, 1]) -> tuple[np.ndarray, np.ndarray]:
    """Return the user factor (`mode` 0) or item factor (`mode` 1), and its cached row norms."""
    vectors = model.items.factor.array if mode else model.decomposition.users
    if ("norms", mode) not in model.cache:
        model.cache["norms", mode] = compute_row_norms(vectors)
    return vectors, model.cache["norms", mode]


def find_similar_levels(model: FittedModel, mode: str, levels: Ids | None, n: int) -> pd.DataFrame:
    """Find similar levels of `mode` by the cosine of their user x item slices."""
    _require_factors(model)
    axis = model.contexts.get_axis(mode)
    vocabulary, has_interactions = (
        model.contexts.levels[axis],
        model.contexts.level_fractions[axis] > 0,
    )
    vectors = _compute_level_vectors(model, axis)
    levels = vocabulary.labels[has_interactions] if levels is None else levels
    queries = get_known_codes(vocabulary, has_interactions, levels, mode)
    return _find_neighbors(
        mode, vocabulary, queries, has_interactions, vectors, compute_row_norms(vectors), n
    )


def _require_factors(model: FittedModel) -> None:
    if not model.has_factors:
        raise InputError("This model has no factors to compare. Fit HOALS to find what is similar.")


def _find_neighbors(
    name: str,
    vocabulary: Vocabulary,
    queries: tuple[IdArray, np.ndarray],
    candidates: np.ndarray,
    vectors: np.ndarray,
    norms: np.ndarray,
    n: int,
    shrinkage: CosineShrinkage | None = None,
) -> pd.DataFrame:
    """Return the `n` `candidates` with the highest cosine to each of the `queries` (IDs, codes)."""
    id_column, codes = queries
    scales = np.divide(1, norms, out=np.zeros_like(norms), where=norms > 1e-30)

    def compute_cosines(query_codes: np.ndarray) -> np.ndarray:
        score_matrix = (vectors[query_codes] * scales[query_codes, None]) @ vectors.T
        score_matrix *= scales
        if shrinkage is not None:
            shrinkage.shrink_cosines(query_codes, score_matrix)
        score_matrix[np.arange(len(query_codes)), query_codes] = -np.inf
        return score_matrix

    neighbors, scores = select_top(compute_cosines, codes, candidates, n)
    return build_result_frame(
        {name: id_column}, "similar", vocabulary.labels, (neighbors, scores.clip(-1, 1))
    )


def build_candidate_mask(
    vocabulary: Vocabulary, has_interactions: np.ndarray, among: Ids | None
) -> np.ndarray:
    return (
        has_interactions
        if among is None
        else has_interactions & build_id_mask(vocabulary, among, "among")
    )


def select_top(
    compute_scores: Callable[[np.ndarray], np.ndarray],
    codes: np.ndarray,
    candidates: np.ndarray,
    n: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the top `n` candidates and scores for each of `codes`, computed in chunks."""
    n = max(min(check_integer("n", n, minimum=1), int(np.count_nonzero(candidates))), 1)
    ineligible_indices, chunk_size = (
        np.flatnonzero(~candidates),
        max(MAX_SCORE_MATRIX_SIZE // max(len(candidates), 1), 1),
    )

    def search_chunk(start: int) -> tuple[np.ndarray, np.ndarray]:
        score_matrix = compute_scores(codes[start : start + chunk_size])
        score_matrix[:, ineligible_indices] = -np.inf
        return find_top_k_in_scores(score_matrix, n)

    if len(codes) <= chunk_size:
        return search_chunk(0)
    with limit_blas_threads():
        top_codes, scores = zip(
            *LocalExecutor().map(search_chunk, range(0, len(codes), chunk_size))
        )
    return np.concatenate(top_codes), np.concatenate(scores)


def _compute_level_vectors(model: FittedModel, axis: int) -> np.ndarray:
    """Return vectors whose inner products equal those of the levels' user x item slices.

    The other modes are averaged. The rows of the context factor cannot be compared directly,
    because a change of basis alters their angles without altering any score.
    """
    users, items, contexts, core, _ = model.decomposition
    user_gram, item_gram = _compute_gram(users), _compute_gram(items)
    vectors, matrices = model.get_context_vectors(model.contexts.average), []
    for unit_vector in np.eye(contexts[axis].shape[1], dtype=np.float32):
        vectors[axis] = unit_vector[None]
        matrices.append(model.compute_context_matrix(vectors))
    stack = np.array(matrices, np.float64)
    weighted = stack @ (user_gram * item_gram) if core is None else user_gram @ stack @ item_gram
    eigenvalues, eigenvectors = np.linalg.eigh(
        stack.reshape(len(stack), -1) @ weighted.reshape(len(stack), -1).T
    )
    return (contexts[axis] @ (eigenvectors * np.sqrt(eigenvalues.clip(0)))).astype(np.float32)


def _compute_gram(factor: np.ndarray) -> np.ndarray:
    blocks = (
        factor[start : start + GRAM_CHUNK_ROWS] for start in range(0, len(factor), GRAM_CHUNK_ROWS)
    )
    return sum((block.T @ block for block in blocks), np.zeros((factor.shape[1],) * 2))
