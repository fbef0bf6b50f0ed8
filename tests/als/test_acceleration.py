"""The spectral start, balancing, over-relaxation and early stopping of implicit ALS."""

import numpy as np
import pytest
from helpers.dense_reference import build_tensor

import daskhoals as dh
from daskhoals.als import matrix, spectral_initialization, unfolding
from daskhoals.als.kernels import balancing
from daskhoals.als.kernels.factors import make_factor_block
from daskhoals.execution.factory import open_executor
from daskhoals.kernels.csr import build_from_pairs
from daskhoals.kernels.objective import Objective

SETTINGS = {"alpha": 8, "regularization": 10, "reg_exponent": 0, "tol": 0}


@pytest.fixture(scope="module")
def log():
    return dh.shop_log(600, 200, 30).compute()


def test_the_spectral_start_spans_the_leading_singular_subspace(monkeypatch):
    monkeypatch.setattr(spectral_initialization, "ITERATION_COUNT", 40)
    rng = np.random.default_rng(0)
    mask = rng.random((90, 60)) < 0.05 + 0.6 * np.kron(np.eye(3), np.ones((30, 20)))
    values = mask * rng.choice(np.float32([-1, 1, 1, 1, 5]), mask.shape)
    blocks = [
        build_from_pairs(*part.nonzero(), len(part))._replace(values=part[part != 0])
        for part in np.split(values, 3)
    ]
    with open_executor() as executor:
        flat = unfolding.build_unfolding(executor, "test", blocks, 60, 3, Objective("implicit"))
        start = executor.compute(spectral_initialization.initialize_spectrally(flat, [0]))
    column_scales = mask.sum(axis=0) ** 0.25
    scaled = (values > 0) / mask.sum(axis=1, keepdims=True) ** 0.25 / column_scales
    expected = np.linalg.svd(scaled)[2][:3].T
    factor = np.concatenate([block.rows for block in start])
    actual = np.linalg.qr(factor / column_scales[:, None])[0]
    np.testing.assert_allclose(actual @ actual.T, expected @ expected.T, atol=1e-4)


@pytest.mark.parametrize("row_count", [40, 3])
def test_balancing_keeps_the_scores_and_reaches_the_least_penalty(row_count):
    """The least penalty is twice a nuclear norm. With 3 rows, a Gram matrix is singular."""
    rng = np.random.default_rng(0)
    factors = [rng.standard_normal((size, 5), np.float32) for size in (row_count, 20)]
    factors[0] *= np.float32([1, 2, 4, 8, 16])
    counts = [rng.integers(1, 50, len(factor)) for factor in factors]
    blocks = list(map(make_factor_block, factors))
    grams = [balancing.compute_penalty_gram(*pair, 0.5) for pair in zip(blocks, counts)]
    transforms = balancing.compute_balancing_transforms(*grams)
    users, items = (
        balancing.transform_block(block, transforms, side).change_basis()
        for side, block in enumerate(blocks)
    )
    scores = factors[0] @ factors[1].T
    np.testing.assert_allclose(users @ items.T, scores, atol=1e-3)
    penalty = np.sqrt(counts[0]) @ users**2 + np.sqrt(counts[1]) @ items**2
    nuclear_norm = np.linalg.norm(scores * np.outer(*counts) ** 0.25, "nuc")
    assert penalty.sum() == pytest.approx(2 * nuclear_norm, rel=5e-3)


@pytest.mark.parametrize("uses_distributed_cg", [False, True])
def test_over_relaxed_sweeps_report_their_loss_and_lower_it(uses_distributed_cg, monkeypatch):
    if uses_distributed_cg:
        monkeypatch.setattr(unfolding, "MAX_BROADCAST_BYTES", 0)
    dense = np.random.default_rng(0).poisson(0.3, (100, 20)).astype(float)
    model = dh.HOALS(4, alpha=8, n_iter=15).fit(build_tensor(dense, dense > 0, npartitions=3))
    assert len(model.history_) < 15  # The last sweep was over-relaxed.
    users, items = (factor.values.astype(float) for factor in model.factors_.values())
    user_roots, item_roots = (np.sqrt((dense > 0).sum(axis=axis)) for axis in (1, 0))
    users -= np.array(model.model_.objective.prior) / user_roots[:, None]
    loss = ((1 + 8 * dense) * ((dense > 0) - users @ items.T) ** 2).sum()
    loss += model.regularization_ * (user_roots @ users**2 + item_roots @ items**2).sum()
    assert model.history_.loss.iloc[-1] == pytest.approx(loss, rel=1e-4)
    assert model.history_.loss.is_monotonic_decreasing


def test_five_sweeps_beat_ten_plain_sweeps_from_a_random_start(log, monkeypatch):
    tensor = dh.from_dataframe(log[["user", "item"]])
    accelerated = dh.HOALS(32, n_iter=5, **SETTINGS).fit(tensor).history_.loss.iloc[-1]
    monkeypatch.setattr(matrix, "RELAXATIONS", (1.0,))
    monkeypatch.setattr(matrix, "supports_spectral_initialization", lambda _: False)
    assert accelerated < dh.HOALS(32, n_iter=10, **SETTINGS).fit(tensor).history_.loss.iloc[-1]


def test_only_the_automatic_tolerance_of_the_default_model_stops_early(log):
    tensor = dh.from_dataframe(log, context="action")

    def count_sweeps(**parameters):
        return dh.HOALS(16, **parameters).fit(tensor).history_.stage.value_counts()

    default = count_sweeps()
    for parameters in [{"tol": 1e-4}, {"n_iter": 16}, {"regularization": 3.0}]:
        assert count_sweeps(**parameters)["shared"] > default["shared"]
