"""HOALS against dense NumPy oracles, which share no code with it."""

import numpy as np
import pytest
from helpers.dense_reference import build_tensor, compute_relative_error, predict_dense

import daskhoals as dh
from daskhoals.als import partitioning, slices, unfolding
from daskhoals.als.kernels import duplicate_rows

MODEL_VARIANTS = [(m, d) for m in ("auto", "direct", "parallel") for d in ("tucker", "cp")]


def make_counts(shape, seed=0, density=0.3):
    rng = np.random.default_rng(seed)
    mask = rng.random(shape) < density * rng.uniform(0.5, 1.5, shape[2:])
    return rng.integers(1, 5, shape) * mask * 1.0, mask


def make_implicit_tensor(dense, mask, npartitions=2):
    return build_tensor(dense, mask, npartitions=npartitions)


def get_factors(model):
    return [factor.values.astype(float) for factor in model.factors_.values()]


def multiply_modes(core, matrices):
    for matrix in matrices:
        core = np.tensordot(core, matrix, (0, 1))
    return core


def reconstruct_tensor(model):
    return multiply_modes(model.core_.values.astype(float), get_factors(model))


def compute_row_penalties(mask, mode, strength, exponent=0.5):
    cells = np.moveaxis(mask, mode, 0).reshape(mask.shape[mode], -1).sum(axis=1)
    return strength * cells**exponent


def compute_total_penalty(model, mask, modes, strength, exponent=0.5):
    sizes = [(factor**2).sum(axis=1) for factor in get_factors(model)]
    return sum(
        compute_row_penalties(mask, mode, strength, exponent) @ sizes[mode] for mode in modes
    )


def compute_weights_and_targets(dense, mask, implicit, alpha):
    """Each cell's weight and target."""
    return (1 + alpha * np.abs(dense), dense > 0) if implicit else (mask * 1.0, dense)


def run_exact_als(weights, targets, columns, row_penalties, column_penalties, n_sweeps):
    def solve_factor(weights, targets, fixed, ridges):
        systems = np.einsum("ri,ik,il->rkl", weights, fixed, fixed)
        systems += (ridges[:, None, None] + 1e-12) * np.eye(fixed.shape[1])
        return np.linalg.solve(systems, ((weights * targets) @ fixed)[..., None])[..., 0]

    for _ in range(n_sweeps):
        rows = solve_factor(weights, targets, columns, row_penalties)
        columns = solve_factor(weights.T, targets.T, rows, column_penalties)
    return rows, columns


@pytest.mark.parametrize("implicit", [True, False])
@pytest.mark.parametrize("exponent", [0, 0.5, 1])
@pytest.mark.parametrize("uses_distributed_cg", [False, True])
def test_matrix_fit_converges_to_fixed_point_of_exact_als(
    implicit, exponent, uses_distributed_cg, monkeypatch
):
    if uses_distributed_cg:
        monkeypatch.setattr(unfolding, "MAX_BROADCAST_BYTES", 0)
    dense, mask = make_counts((70, 15))
    dense[0, mask[0]] *= -1
    settings = {"alpha": 2, "regularization": 0.5, "reg_exponent": exponent, "tol": 0}
    model = dh.HOALS(4, method="direct", implicit=implicit, n_iter=100, **settings)
    model.fit(make_implicit_tensor(dense, mask))

    weights, targets = compute_weights_and_targets(dense, mask, implicit, 2)
    loss = (weights * (targets - reconstruct_tensor(model)) ** 2).sum()
    loss += compute_total_penalty(model, mask, (0, 1), 0.5, exponent)
    assert model.history_.loss.iloc[-1] == pytest.approx(loss, rel=1e-4)
    ridges = (compute_row_penalties(mask, mode, 0.5, exponent) for mode in (0, 1))
    rows, columns = run_exact_als(weights, targets, get_factors(model)[1], *ridges, 1)
    assert compute_relative_error(rows @ columns.T, reconstruct_tensor(model)) < 0.01
    np.testing.assert_array_equal(model.core_, np.eye(4))


@pytest.mark.parametrize("implicit", [True, False])
@pytest.mark.parametrize("decomposition", ["tucker", "cp"])
@pytest.mark.parametrize("shape", [(40, 9, 3), (40, 8, 3, 2, 2)])
@pytest.mark.parametrize("uses_distributed_cg", [False, True])
def test_direct_loss_matches_objective_and_decreases(
    implicit, decomposition, shape, uses_distributed_cg, monkeypatch
):
    if uses_distributed_cg:
        monkeypatch.setattr(unfolding, "MAX_BROADCAST_BYTES", 0)
    dense, mask = make_counts(shape)
    rank = 3 if decomposition == "cp" else (4, 3, *[2] * (len(shape) - 2))
    settings = {"alpha": 2, "regularization": 0.1, "n_iter": 8, "tol": 0, "implicit": implicit}
    model = dh.HOALS(rank, decomposition, "direct", **settings).fit(
        make_implicit_tensor(dense, mask)
    )

    weights, targets = compute_weights_and_targets(dense, mask, implicit, 2)
    loss = (weights * (targets - reconstruct_tensor(model)) ** 2).sum()
    loss += compute_total_penalty(model, mask, range(len(shape)), 0.1)
    if decomposition == "tucker":
        offset = model.core_.values.reshape(4, 3, -1).copy()
        offset[..., 0] -= np.eye(4, 3)
        loss += compute_row_penalties(mask, 0, 0.1).sum() / 4 * (offset**2).sum()
    assert model.history_.loss.iloc[-1] == pytest.approx(loss, rel=1e-4)
    assert (model.history_.loss.diff().dropna() < 0).all()


@pytest.mark.parametrize("shape", [(40, 9, 3), (30, 8, 3, 2)])
def test_the_default_method_solves_users_and_items_for_its_stated_objective(shape):
    dense, mask = make_counts(shape)
    mask[:, :4, 0] = mask[:, -3:, ..., 1] = False  # So that the contexts matter.
    dense *= mask
    model = dh.HOALS(3, alpha=2, regularization=0.5, balance=0.5, n_iter=60, tol=0, warm_start=True)
    for _ in range(2):  # After a warm start, every sweep solves for the contexts.
        model.fit(make_implicit_tensor(dense, mask))

    entry_weights, contexts = np.ones(shape), tuple(range(2, len(shape)))
    for mode in contexts:
        cells = mask.sum(axis=tuple(set(range(len(shape))) - {mode}), keepdims=True)
        entry_weights = entry_weights * cells**-0.5 * mask.sum() / np.sqrt(cells).sum()
    activity = (entry_weights * mask).sum(axis=1, keepdims=True)
    context_weights = activity / activity.sum(axis=contexts, keepdims=True)
    scores, (users, items, *context_factors) = reconstruct_tensor(model), get_factors(model)
    score_gradient = (
        mask * entry_weights * (1 + 2 * dense) * (scores - 1) + context_weights * scores
    )
    context_matrices = multiply_modes(
        np.moveaxis(model.core_.values, (0, 1), (-2, -1)), context_factors
    ).reshape(3, 3, -1)
    score_gradient = score_gradient.reshape(*shape[:2], -1)
    by_user = np.einsum("uic,klc,il->uk", score_gradient, context_matrices, items)
    by_item = np.einsum("uic,klc,uk->il", score_gradient, context_matrices, users)
    for mode, (gradient, factor) in enumerate([(by_user, users), (by_item, items)]):
        assert (
            compute_relative_error(
                -gradient, compute_row_penalties(mask, mode, 0.5)[:, None] * factor
            )
            < 0.03
        )
    assert np.abs(context_matrices - np.eye(3)[..., None]).max() > 0.02


@pytest.mark.parametrize("implicit", [True, False])
def test_parallel_runs_als_on_each_unfolding_and_fits_the_core(implicit):
    dense, mask = make_counts((14, 9, 4, 2), density=0.5)
    settings = {"alpha": 2, "regularization": 0.3, "n_iter": 120, "tol": 0, "implicit": implicit}
    model = dh.HOALS((3, 2, 2, 1), method="parallel", **settings).fit(
        make_implicit_tensor(dense, mask)
    )

    weights, targets = compute_weights_and_targets(dense, mask, implicit, 2)
    for mode, factor in enumerate(get_factors(model)):
        w, t, m = (
            np.moveaxis(x, mode, 0).reshape(len(factor), -1) for x in (weights, targets, mask)
        )
        _, solved_factor = run_exact_als(
            w.T, t.T, factor, compute_row_penalties(m, 1, 0.3), compute_row_penalties(m, 0, 0.3), 1
        )
        assert compute_relative_error(solved_factor, factor) < 0.01
    design = np.einsum("ap,bq,cr,ds->abcdpqrs", *get_factors(model)).reshape(dense.size, -1)
    roots = np.sqrt(weights).ravel()
    ridge = np.eye(design.shape[1]) * (0 if implicit else 0.3) ** 0.5
    padded_targets = np.r_[targets.ravel() * roots, np.zeros(len(ridge))]
    core = np.linalg.lstsq(np.vstack([design * roots[:, None], ridge]), padded_targets)[0]
    np.testing.assert_allclose(reconstruct_tensor(model).ravel(), design @ core, atol=2e-3)


@pytest.mark.parametrize("implicit", [True, False])
def test_the_projection_core_is_the_papers_formula_on_the_raw_values(implicit):
    dense, mask = make_counts((14, 9, 4))
    model = dh.HOALS((3, 3, 2), method="parallel", core="projection", implicit=implicit)
    model.set_params(regularization=0.1).fit(make_implicit_tensor(dense, mask))
    expected = multiply_modes(dense, [np.linalg.pinv(factor) for factor in get_factors(model)])
    assert compute_relative_error(model.core_.values, expected) < 1e-3


def make_low_rank_tensor(decomposition, shape, ranks, seed):
    rng = np.random.default_rng(seed)
    core = rng.normal(size=ranks)
    if decomposition == "cp":
        core = np.zeros(ranks)
        np.fill_diagonal(core, 1)
    dense = multiply_modes(core, [rng.normal(size=pair) for pair in zip(shape, ranks)])
    return dense, rng.random(shape) < 0.3


@pytest.mark.parametrize(
    ("method", "decomposition", "shape", "ranks", "n_starts"),
    [
        ("direct", "tucker", (40, 30, 6), (4, 3, 2), 1),
        ("direct", "tucker", (20, 15, 4, 3, 3), (3, 3, 2, 2, 2), 1),
        ("direct", "cp", (40, 30, 6), (3, 3, 3), 1),
        ("direct", "cp", (20, 15, 4, 3, 3), (2,) * 5, 4),
        ("parallel", "tucker", (40, 30, 6), (4, 3, 2), 3),
        ("parallel", "cp", (40, 30, 6), (3, 3, 3), 3),
    ],
)
def test_low_rank_tensor_is_recovered_from_30_percent_of_entries(
    method, decomposition, shape, ranks, n_starts
):
    """Where ALS has poor local minima, the start with the lowest training loss is evaluated."""
    dense, mask = make_low_rank_tensor(decomposition, shape, ranks, seed=0)
    tensor, settings = build_tensor(dense, mask, "rating"), {"regularization": 1e-3, "n_iter": 40}
    models = [dh.HOALS(ranks, decomposition, method, seed=s, **settings) for s in range(n_starts)]
    best = min(models, key=lambda model: model.fit(tensor).history_.loss.iloc[-1])
    assert compute_relative_error(predict_dense(best, tensor), dense) < (
        0.01 if method == "direct" else 0.05
    )


@pytest.mark.parametrize(("method", "decomposition"), MODEL_VARIANTS)
@pytest.mark.parametrize("implicit", [True, False])
def test_partitions_and_blocks_do_not_change_the_model(
    method, decomposition, implicit, monkeypatch
):
    dense, mask = make_counts((30, 12, 3, 2))
    model = dh.HOALS(3, decomposition, method, implicit=implicit, regularization=0.3, n_iter=6)
    expected = reconstruct_tensor(model.fit(make_implicit_tensor(dense, mask, 1)))
    monkeypatch.setattr(partitioning, "MAX_BLOCK_BYTES", 400)
    actual = reconstruct_tensor(model.fit(make_implicit_tensor(dense, mask, 3)))
    np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.parametrize("implicit", [True, False])
@pytest.mark.parametrize("slice_count", [3, slices.MIN_BATCHED_SLICE_COUNT])
def test_slice_als_is_als_on_each_slice(implicit, slice_count):
    dense, mask = make_counts((25, 12, slice_count), density=0.5)
    model = dh.SliceALS(2, implicit, alpha=2, regularization=0.3, n_iter=150, tol=0)
    tensor = make_implicit_tensor(dense, mask)
    scores = predict_dense(model.fit(tensor), tensor)
    for level in range(slice_count):
        observed, items = mask[..., level], get_factors(model)[1][:, 2 * level : 2 * level + 2]
        ridges = (compute_row_penalties(observed, mode, 0.3) for mode in (0, 1))
        rows, columns = run_exact_als(
            *compute_weights_and_targets(dense[..., level], observed, implicit, 2),
            items,
            *ridges,
            1,
        )
        np.testing.assert_allclose(scores[..., level], rows @ columns.T, atol=0.02)


@pytest.mark.parametrize("implicit", [True, False])
def test_batched_slices_report_their_loss_and_do_not_depend_on_the_batches(implicit, monkeypatch):
    dense, mask = make_counts((25, 12, 10))
    model = dh.SliceALS(2, implicit, alpha=2, regularization=0.3, n_iter=5, tol=0)
    tensor = make_implicit_tensor(dense, mask, 1)
    scores = predict_dense(model.fit(tensor), tensor)
    weights, targets = compute_weights_and_targets(dense, mask, implicit, 2)
    loss = (weights * (targets - scores) ** 2).sum()
    for mode, factor in enumerate(get_factors(model)[:2]):
        squared_norms = (factor.reshape(len(factor), 10, 2) ** 2).sum(axis=2)
        loss += 0.3 * (np.sqrt(mask.sum(axis=1 - mode)) * squared_norms).sum()
    assert model.history_.loss.iloc[-1] == pytest.approx(loss, rel=1e-4)

    monkeypatch.setattr(slices, "MAX_BATCH_WORK", 2 * mask.sum(axis=(0, 1)).max())
    model.fit(make_implicit_tensor(dense, mask, 3))
    np.testing.assert_allclose(predict_dense(model, tensor), scores, atol=2e-3)


@pytest.mark.parametrize("implicit", [True, False])
def test_merging_duplicate_rows_does_not_change_a_context_factor(implicit, monkeypatch):
    dense, mask = make_counts((40, 12, 4))
    settings = {"alpha": 2, "regularization": 0.3, "n_iter": 8, "tol": 0, "implicit": implicit}
    model = dh.HOALS((3, 3, 2), method="parallel", **settings)
    tensor = make_implicit_tensor(dense, mask, 3)
    actual, losses = get_factors(model.fit(tensor))[2], model.history_.loss
    monkeypatch.setattr(duplicate_rows, "MAX_DISTINCT_ROW_COUNT", 10)
    np.testing.assert_allclose(actual, get_factors(model.fit(tensor))[2], atol=5e-3)
    np.testing.assert_allclose(losses, model.history_.loss, rtol=1e-4)
