import numpy as np
import pytest

from daskhoals.cp.mttkrp import add_rows


@pytest.mark.parametrize("width", [*range(1, 10), 15, 16, 31])
def test_add_rows_matches_numpy_add_at(width):
    rng = np.random.default_rng(0)
    rows, terms, out = np.array([1, 3, 1]), rng.random((3, width)), rng.random((5, width))
    expected = out.copy()
    np.add.at(expected, rows, terms)
    add_rows(rows, terms, out)
    np.testing.assert_allclose(out, expected)
