"""The leading eigenvectors of a Gram matrix that is available only as a linear operator.

ARPACK multiplies one vector at a time, and each product would cost a pass over the tensor and a
round trip to the cluster. Block Lanczos multiplies several vectors per pass.
"""

from collections.abc import Callable

import numpy as np

BLOCK_WIDTH = 8  # Vectors per pass. A row of 8 float64 values is one cache line.
RESIDUAL_TOLERANCE = 1e-6  # Relative to the eigenvalue; near the precision of the float32 model.
# Below this fraction of the largest eigenvalue, a value is treated as float64 rounding error.
ZERO_EIGENVALUE_RATIO = 1e-12
# This limit is reached only if the eigenvalues around index `rank` are almost equal. Any choice
# among their eigenvectors then gives almost the same approximation error.
MAX_RESTARTS = 50


def get_basis_size(size: int, rank: int, width: int = BLOCK_WIDTH) -> int:
    """Return the number of basis vectors of length `size` that block Lanczos stores."""
    basis_size = rank + max(2 * rank, 12 * width)
    return size if size < basis_size + width else basis_size


def find_leading_eigenvectors(
    operator: Callable[[np.ndarray], np.ndarray], size: int, rank: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the ``min(rank, size)`` largest eigenvalues, descending, and the eigenvector columns.

    `operator` multiplies the matrix with an array of shape (size, n). The sign of each eigenvector
    is chosen so that its element of largest magnitude is positive.
    """
    rank, rng = min(rank, size), np.random.default_rng(seed)
    eigenvalues, vectors = _run_block_lanczos(operator, size, rank, min(BLOCK_WIDTH, size), rng)
    # Block Lanczos finds a multiplicity of at most the block width. If an eigenvalue other than
    # the last reaches that limit, copies may be missing, so it runs again with a wider block.
    is_repeated = np.isclose(
        eigenvalues[: 1 - BLOCK_WIDTH],
        eigenvalues[BLOCK_WIDTH - 1 :],
        rtol=RESIDUAL_TOLERANCE,
        atol=0,
    )
    threshold = max(
        eigenvalues[-1] * (1 + RESIDUAL_TOLERANCE), eigenvalues[0] * ZERO_EIGENVALUE_RATIO
    )
    if (is_repeated & (eigenvalues[BLOCK_WIDTH - 1 :] > threshold)).any():
        eigenvalues, vectors = _run_block_lanczos(operator, size, rank, rank, rng)
    signs = np.sign(vectors[np.arange(rank), np.abs(vectors).argmax(axis=1)])
    return eigenvalues, np.ascontiguousarray(vectors.T * signs)


def _run_block_lanczos(
    operator: Callable[[np.ndarray], np.ndarray],
    size: int,
    rank: int,
    width: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Run block Lanczos with full reorthogonalization and thick restarts. Vectors are rows."""
    capacity = get_basis_size(size, rank, width)
    basis, projected = np.empty((capacity, size)), np.zeros((capacity, capacity))
    block = _orthonormalize_block(rng.standard_normal((width, size)), basis[:0])
    basis_count, restarts, next_check = 0, 0, rank
    while True:
        block_rows = slice(basis_count, basis_count + len(block))
        basis[block_rows], basis_count = block, block_rows.stop
        active_basis = basis[:basis_count]
        block_product = operator(np.ascontiguousarray(block.T)).T
        # Only the lower triangle is filled, since eigh reads no more.
        projected[block_rows, :basis_count] = block_product @ active_basis.T
        block_product = block_product - projected[block_rows, :basis_count] @ active_basis
        is_full = capacity < size and basis_count + width > capacity
        if basis_count >= next_check or basis_count == size or is_full:
            eigenvalues, ritz_vectors = np.linalg.eigh(projected[:basis_count, :basis_count])
            eigenvalues = eigenvalues[::-1].clip(0)
            ritz_vectors = np.ascontiguousarray(ritz_vectors[:, ::-1].T)
            block_coefficients = ritz_vectors[:rank, block_rows]
            squared_residuals = (
                (block_coefficients @ (block_product @ block_product.T)) * block_coefficients
            ).sum(axis=1)
            tolerances = (
                RESIDUAL_TOLERANCE * eigenvalues[:rank] + ZERO_EIGENVALUE_RATIO * eigenvalues[0]
            )
            if (
                basis_count == size
                or restarts == MAX_RESTARTS
                or (squared_residuals <= tolerances**2).all()
            ):
                return eigenvalues[:rank], ritz_vectors[:rank] @ active_basis
            next_check = basis_count + rank // 4
        block = _compute_next_block(block_product, active_basis, projected.diagonal().max(), rng)
        if is_full:
            basis_count = rank + (capacity - rank) // 3
            basis[:basis_count] = ritz_vectors[:basis_count] @ active_basis
            projected[:] = 0.0
            projected[:basis_count, :basis_count] = np.diag(eigenvalues[:basis_count])
            restarts, next_check = restarts + 1, basis_count + rank // 4


def _compute_next_block(
    block_product: np.ndarray, active_basis: np.ndarray, scale: float, rng: np.random.Generator
) -> np.ndarray:
    """Orthonormalize the residual `block_product`, replacing deflated directions by random ones."""
    remaining_dimension = active_basis.shape[1] - len(active_basis)
    directions, singular_values, _ = np.linalg.svd(block_product.T, full_matrices=False)
    block = directions.T[:remaining_dimension]
    is_deflated = singular_values[:remaining_dimension] <= ZERO_EIGENVALUE_RATIO * scale
    if is_deflated.any():
        block[is_deflated] = rng.standard_normal((is_deflated.sum(), block.shape[1]))
        block = _orthonormalize_block(block, active_basis)
    return _orthonormalize_block(block, active_basis)


def _orthonormalize_block(block: np.ndarray, active_basis: np.ndarray) -> np.ndarray:
    """Return orthonormal rows that span the part of `block` orthogonal to `active_basis`."""
    return np.linalg.qr((block - (block @ active_basis.T) @ active_basis).T)[0].T
