"""A fixed factor in float16, against NumPy's rounding and against fits in float32."""

import numpy as np
import pytest

import daskhoals as dh
from daskhoals.als.kernels import float16
from daskhoals.als.kernels.factors import diagonalize_factor, make_factor_block
from daskhoals.als.kernels.row_solver import solve_rows
from daskhoals.kernels.csr import CsrMatrix, build_indptr
from daskhoals.kernels.objective import Objective
from daskhoals.kernels.simd import HAS_FLOAT16

pytestmark = pytest.mark.skipif(not HAS_FLOAT16, reason="the processor cannot convert float16")


def draw_rows(row_count, rank, scale=1.0):
    return (scale * np.random.default_rng(0).normal(size=(row_count, rank))).astype(np.float32)


@pytest.mark.parametrize("rank", [3, 16, 40])
def test_the_fixed_factor_is_rounded_as_numpy_does(rank, monkeypatch):
    monkeypatch.setattr(float16, "MIN_ELEMENT_COUNT", 0)
    monkeypatch.setattr(float16, "CHUNK_ELEMENT_COUNT", 100)
    blocks = list(map(make_factor_block, np.split(draw_rows(90, rank), [0, 37])))
    actual = diagonalize_factor(blocks, allows_float16=True).matrix
    assert actual.dtype == np.float16
    np.testing.assert_allclose(actual, diagonalize_factor(blocks).matrix, rtol=2**-11, atol=1e-6)


@pytest.mark.parametrize("scale", [0, 1e-5, 1e5])
def test_a_factor_outside_the_range_stays_float32(scale, monkeypatch):
    monkeypatch.setattr(float16, "MIN_ELEMENT_COUNT", 0)
    blocks = [make_factor_block(draw_rows(50, 4, scale))]
    assert diagonalize_factor(blocks, allows_float16=True).matrix.dtype == np.float32


@pytest.mark.parametrize("rank", [5, 16, 48])
def test_the_solver_reads_float16_as_its_float32_values(rank):
    fixed, counts = draw_rows(60, rank).astype(np.float16), [0, 1, 4, 5, 17, 60]
    columns = np.concatenate([np.arange(60 - count, 60, dtype=np.int32) for count in counts])
    cells = CsrMatrix(build_indptr(counts), columns, np.ones(len(columns), np.float32))
    actual, expected = (
        solve_rows(
            cells, matrix, np.full(rank, 99), draw_rows(6, rank), Objective("implicit", 3, 1)
        )
        for matrix in (fixed, fixed.astype(np.float32))
    )
    np.testing.assert_allclose(actual.rows, expected.rows, atol=1e-5)
    assert actual.loss == pytest.approx(expected.loss, rel=1e-5)


@pytest.mark.parametrize("method", ["auto", "parallel", "direct"])
@pytest.mark.parametrize("implicit", [True, False])
def test_only_implicit_fits_are_rounded_and_barely_change(method, implicit, monkeypatch):
    log = dh.shop_log(200, 80, 20).compute()
    tensor = dh.from_dataframe(log, context="action")
    model = dh.HOALS(8, method=method, implicit=implicit, regularization=3, n_iter=5, tol=0)
    expected, expected_loss = model.fit(tensor).predict(log), model.history_["loss"]
    monkeypatch.setattr(float16, "MIN_ELEMENT_COUNT", 0)
    actual = model.fit(tensor).predict(log)
    assert np.array_equal(actual, expected) != implicit
    assert np.linalg.norm(actual - expected) < 2e-3 * np.linalg.norm(expected)
    np.testing.assert_allclose(model.history_["loss"], expected_loss, rtol=2e-4)
