"""Both forms of the products with ``M(c)`` against dense NumPy."""

import numpy as np
import pytest

from daskhoals.als.kernels import core_contraction
from daskhoals.kernels.csr import build_from_pairs


@pytest.mark.parametrize("is_explicit", [True, False])
def test_products_and_adjoints_match_dense_matrices(is_explicit, monkeypatch):
    monkeypatch.setattr(core_contraction, "is_explicit_form_cheaper", lambda *_: is_explicit)
    rng = np.random.default_rng(0)
    users, combinations = np.nonzero(rng.random((30, 6)) < [0.5, 0, 0.1, 1, 0.3, 0.3])
    fiber_index = build_from_pairs(users, combinations, 31)
    rows, vectors, core, fiber_rows = (
        rng.standard_normal(shape, np.float32)
        for shape in [(31, 5), (6, 4), (5, 4, 19), (len(users), 19)]
    )
    operator = core_contraction.ContextOperator(vectors, core)
    row_selector, vector_selector = np.eye(31)[users], np.eye(6)[combinations]
    adjoint_arguments = fiber_rows, fiber_index, operator
    for actual, expected in [
        (
            core_contraction.apply_context_matrices(rows, fiber_index, operator),
            np.einsum("fk,fr,krl->fl", rows[users], vectors[combinations], core),
        ),
        (
            core_contraction.apply_row_adjoint(*adjoint_arguments),
            row_selector.T @ np.einsum("fl,fr,krl->fk", fiber_rows, vectors[combinations], core),
        ),
        (
            core_contraction.apply_core_adjoint(*adjoint_arguments, rows),
            np.einsum("fk,fr,fl->krl", rows[users], vectors[combinations], fiber_rows),
        ),
        (
            core_contraction.apply_context_adjoint(*adjoint_arguments, rows),
            vector_selector.T @ np.einsum("fk,krl,fl->fr", rows[users], core, fiber_rows),
        ),
    ]:
        np.testing.assert_allclose(actual, expected, atol=1e-3)
