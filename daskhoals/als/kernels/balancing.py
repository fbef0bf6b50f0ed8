"""The transformation of two factors that minimizes their penalties and keeps their product.

For any invertible ``T``, the factors ``X @ T`` and ``Y @ inv(T).T`` give the same scores. The sum
of their penalties is least when their penalty-weighted Gram matrices are equal. ALS alone
approaches that balance slowly.
"""

import numpy as np
from scipy.linalg import eigh

from daskhoals.als.kernels.factors import FactorBlock, check_finite, make_factor_block
from daskhoals.als.kernels.subspace_iteration import compute_cholesky_pair
from daskhoals.kernels.csr import CsrMatrix


def compute_penalty_gram(
    block: FactorBlock, cells: CsrMatrix | np.ndarray, exponent: float
) -> np.ndarray:
    """Return the Gram matrix of ``block`` with each row weighted by ``entry count ** exponent``.

    ``cells`` holds the rows' entries, or their counts.
    """
    if not exponent:
        return block.gram
    counts = np.diff(cells.indptr) if isinstance(cells, CsrMatrix) else cells
    roots = (np.maximum(counts, 1) ** (exponent / 2)).astype(np.float32)
    return make_factor_block(block.rows * roots[:, None], block.basis).gram


def compute_balancing_transforms(row_gram: np.ndarray, column_gram: np.ndarray) -> np.ndarray:
    """Return ``T`` and ``inv(T).T``, stacked, for two results of ``compute_penalty_gram``."""
    check_finite(row_gram + column_gram)
    if not (row_gram.any() and column_gram.any()):
        return np.stack([np.eye(len(row_gram), dtype=np.float32)] * 2)
    lower, inverse = compute_cholesky_pair(row_gram)
    coupling = lower.T @ compute_cholesky_pair(column_gram)[0]
    eigenvalues, vectors = eigh(coupling @ coupling.T, driver="evd", check_finite=False)
    # Symmetric roots are unique, whereas the signs of eigenvectors depend on rounding errors.
    roots = eigenvalues.clip(1e-14 * eigenvalues[-1]) ** 0.25
    transforms = inverse.T @ (vectors * roots) @ vectors.T, lower @ (vectors / roots) @ vectors.T
    return np.stack(transforms, dtype=np.float32)


def transform_block(block: FactorBlock, transforms: np.ndarray, side: int) -> FactorBlock:
    """Return the block times ``transforms[side]``. Only the basis changes, not the stored rows."""
    transform = transforms[side]
    basis = transform.T if block.basis is None else transform.T @ block.basis
    gram = transform.T @ block.gram.astype(np.float32) @ transform
    return FactorBlock(block.rows, gram.astype(float), basis)
