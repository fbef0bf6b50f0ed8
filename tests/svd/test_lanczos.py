import numpy as np
import pytest

from daskhoals.svd.lanczos import find_leading_eigenvectors

SPECTRA = {
    "decaying": 1 / np.arange(1, 301),
    "nearly flat, with restarts": np.linspace(1, 0.5, 300),
    "one dominant eigenvalue": np.r_[1e7, np.linspace(2, 0, 299)],
    "multiplicity above block width": np.r_[[9.0] * 20, np.ones(280)],
    "rank deficient": np.r_[3.0, 2.0, np.zeros(298)],
    "zero": np.zeros(300),
    "size not a multiple of block width": np.linspace(5, 1, 21),
    "size below rank": np.array([2.0, 1.0, 0.5]),
    "size one": np.array([4.0]),
}


@pytest.mark.parametrize("rank", [1, 5, 12, 40])
@pytest.mark.parametrize("name", SPECTRA)
def test_leading_eigenpairs_match_known_spectrum(name, rank):
    spectrum = SPECTRA[name]
    rotation = np.linalg.qr(np.random.default_rng(1).normal(size=(len(spectrum),) * 2))[0]
    matrix = (rotation * spectrum) @ rotation.T

    values, vectors = find_leading_eigenvectors(matrix.__matmul__, len(spectrum), rank, seed=0)

    np.testing.assert_allclose(values, spectrum[:rank], rtol=1e-6, atol=1e-9)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(len(values)), atol=1e-9)
    residuals = np.linalg.norm(matrix @ vectors - vectors * values, axis=0)
    assert (residuals <= 1e-5 * values + 1e-10 * values[0]).all()
    assert (vectors.max(axis=0) >= -vectors.min(axis=0)).all()
