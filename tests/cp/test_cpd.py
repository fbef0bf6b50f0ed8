import numpy as np
import pandas as pd
import pytest
import pyttb
from distributed import Client, LocalCluster
from helpers.dense_reference import (
    build_tensor,
    compute_relative_error,
    make_low_rank_tensor,
    make_random_tensor,
    predict_dense,
    reconstruct_cp,
)

import daskhoals as dh
from daskhoals.cp.compression import decompose_core
from daskhoals.cp.convergence import ConvergenceMonitor
from daskhoals.data import block_passes

SOLVERS = ["als", "nls", "minf", "rbs", "compressed"]
ABSENT = ["zero", "mean", "missing"]
parametrize_solvers = pytest.mark.parametrize("solver", SOLVERS)
pytestmark = pytest.mark.filterwarnings("ignore:.*fewer cells than the rank")


@parametrize_solvers
@pytest.mark.parametrize("shape", [(12, 9), (12, 9, 5), (8, 7, 4, 3), (6, 5, 3, 3, 2)])
def test_recovers_low_rank_tensor(solver, shape):
    """One of two seeds must succeed, since the problem is not convex."""
    dense = make_low_rank_tensor(shape, 2)
    tensor = build_tensor(dense)
    models = (dh.CPD(2, solver, n_iter=200, tol=1e-14, seed=seed).fit(tensor) for seed in (0, 1))
    assert any(
        compute_relative_error(predict_dense(model, tensor), dense) < 1e-3 for model in models
    )


@parametrize_solvers
def test_completes_low_rank_tensor_from_30_percent_of_entries(solver):
    dense = make_low_rank_tensor((20, 18, 12), 2, seed=1)
    tensor = build_tensor(dense, make_random_tensor(dense.shape, 0.3)[1], "rating")
    model = dh.CPD(2, solver, "missing", n_iter=200, tol=1e-14).fit(tensor)
    assert compute_relative_error(predict_dense(model, tensor), dense) < 1e-2


@pytest.mark.parametrize("solver", ["minf", "rbs"])
def test_solvers_improve_on_zero_model_for_sparse_tensor(solver):
    tensor = dh.from_dataframe(dh.shop_log(1500, 1000, 5).compute(), context=["action"])
    zero_model_loss = (tensor.gather_cells().values ** 2).sum() / 2
    als_losses, solver_losses = (
        dh.CPD(4, s, n_iter=150).fit(tensor).history_["loss"] for s in ("als", solver)
    )
    assert zero_model_loss - solver_losses.iloc[-1] > 0.5 * (zero_model_loss - als_losses.iloc[-1])


@pytest.mark.parametrize("shape", [(6, 6), (9, 7, 2), (6, 6, 3, 2, 2)])
def test_decompose_core_is_exact_at_true_rank(shape):
    core = make_low_rank_tensor(shape, 6)
    assert compute_relative_error(reconstruct_cp(decompose_core(core, 6, n_iter=2)), core) < 1e-4


def test_core_penalty_prevents_diverging_components():
    core = np.eye(12)[:, :, None] + np.random.default_rng(0).normal(0, 0.03, (12, 12, 3))
    factors = decompose_core(core, 12, penalty=1e-3)
    assert compute_relative_error(reconstruct_cp(factors), core) < 0.1
    assert np.prod([(f**2).sum(axis=0) for f in factors], axis=0).sum() < 2 * (core**2).sum()


def test_compressed_start_is_exact_for_low_rank_tensor():
    dense = make_low_rank_tensor((15, 12, 6), 4)
    tensor = build_tensor(dense)
    model = dh.CPD(4, "compressed", n_iter=1).fit(tensor)
    assert compute_relative_error(predict_dense(model, tensor), dense) < 1e-5


@pytest.mark.parametrize("shape", [(15, 12, 4), (9, 8, 3, 4)])
def test_als_iterates_match_pyttb(shape):
    dense, mask = make_random_tensor(shape)
    tensor, rng = build_tensor(dense, mask), np.random.default_rng(3)
    start = pyttb.ktensor([rng.random((size, 3)) for size in shape])
    peer = pyttb.sptensor(np.argwhere(mask), dense[mask][:, None], shape)
    expected, _, _ = pyttb.cp_als(peer, 3, init=start, maxiters=12, stoptol=0, printitn=0)
    model = dh.CPD(3, n_iter=12, tol=0, seed=3).fit(tensor)
    assert compute_relative_error(predict_dense(model, tensor), expected.full().data) < 1e-5


@parametrize_solvers
@pytest.mark.parametrize("absent", ABSENT)
def test_history_matches_dense_loss(solver, absent):
    dense, mask = make_random_tensor((14, 11, 3))
    tensor = build_tensor(dense, mask)
    model = dh.CPD(3, solver, absent, regularization=0.5, n_iter=12, tol=0).fit(tensor)
    filled = np.where(mask, dense, dense[mask].mean() * (absent == "mean"))
    errors = (predict_dense(model, tensor) - filled)[mask | (absent != "missing")]
    penalty = 0.5 * sum(float((model.factors_[dim] ** 2).sum()) for dim in tensor.dims)
    losses = model.history_["loss"].to_numpy()
    assert losses[-1] == pytest.approx(((errors**2).sum() + penalty) / 2, rel=1e-5)
    assert model.history_["sweep"].iloc[-1] == 12
    assert solver == "rbs" or (np.diff(losses) <= 1e-9 * losses[0]).all()


@pytest.mark.parametrize("absent", ABSENT)
def test_solvers_converge_to_same_regularized_minimum(absent):
    dense = make_low_rank_tensor((12, 10, 4), 2) + 1
    tensor = build_tensor(dense, make_random_tensor(dense.shape, 0.8)[1])
    losses = [
        dh.CPD(2, solver, absent, regularization=1, tol=1e-10).fit(tensor).history_["loss"].iloc[-1]
        for solver in ("als", "nls", "minf", "compressed")
    ]
    np.testing.assert_allclose(losses, losses[0], rtol=1e-4)


@pytest.mark.parametrize("solver", ["als", "nls", "minf", "compressed"])
def test_larger_tolerance_takes_fewer_iterations(solver):
    tensor = build_tensor(*make_random_tensor((14, 11, 3)))
    loose, tight = (len(dh.CPD(3, solver, tol=t).fit(tensor).history_) for t in (1e-2, 1e-9))
    assert loose <= tight and loose < 20


def test_block_sampling_stops_near_the_loss_of_all_iterations():
    tensor = build_tensor(*make_random_tensor((60, 50, 3), 0.3))
    stopped, complete = (
        dh.CPD(3, "rbs", n_iter=600, tol=tol).fit(tensor).history_.iloc[-1] for tol in (1e-8, 0)
    )
    assert stopped["sweep"] < complete["sweep"] == 600
    assert stopped["loss"] == pytest.approx(complete["loss"], rel=0.01)


@pytest.mark.parametrize(
    ("kind", "shape", "absent"),
    [
        ("value", (8, 7, 2), "zero"),
        ("rating", (8, 4, 2), "mean"),
        ("rating", (20, 20, 3), "missing"),
    ],
)
def test_default_absent_depends_on_tensor_kind_and_density(kind, shape, absent):
    tensor = build_tensor(*make_random_tensor(shape), kind)
    actual, expected = (dh.CPD(2, absent=a, n_iter=3).fit(tensor) for a in (None, absent))
    np.testing.assert_array_equal(predict_dense(actual, tensor), predict_dense(expected, tensor))


@parametrize_solvers
@pytest.mark.parametrize("absent", ABSENT)
@pytest.mark.parametrize(
    ("dense", "rank"),
    [
        (make_random_tensor((4, 3, 2), 1)[0], 16),
        (np.ones((3, 3, 2)), 2),
        (np.zeros((3, 3, 2)), 2),
        (np.full((1, 1, 1), 5.0), 3),
    ],
    ids=["rank above every mode", "ones", "zeros", "one cell"],
)
def test_degenerate_systems_are_fitted(solver, absent, dense, rank):
    # An all-zero tensor is valid training data only as ratings.
    tensor = build_tensor(dense, kind="value" if dense.any() else "rating")
    model = dh.CPD(rank, solver, absent, n_iter=60).fit(tensor)
    np.testing.assert_allclose(predict_dense(model, tensor), dense, atol=0.02)


@parametrize_solvers
@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_fit_is_scale_invariant(solver, scale):
    dense = make_low_rank_tensor((7, 6, 4), 2) * scale
    tensor = build_tensor(dense)
    model = dh.CPD(2, solver, n_iter=150).fit(tensor)
    assert compute_relative_error(predict_dense(model, tensor), dense) < 1e-2


@pytest.mark.parametrize("solver", ["als", "nls", "rbs"])
def test_fits_tensor_whose_size_overflows_int64(solver):
    frame = pd.DataFrame(dict.fromkeys(["user", "item", "a", "b"], np.arange(70_000)))
    model = dh.CPD(2, solver, n_iter=2).fit(dh.from_dataframe(frame, context=["a", "b"]))
    assert np.isfinite(model.predict(frame.head())).all()
    assert 0 < model.history_["loss"].iloc[-1] <= 70_000


@pytest.mark.parametrize(("solver", "absent"), list(zip(SOLVERS, ["mean", "missing"] * 3)))
def test_partitions_do_not_change_the_model(solver, absent, monkeypatch):
    monkeypatch.setattr(block_passes, "SINGLE_TASK_MAX_NNZ", 0)
    cells, estimator = make_random_tensor((30, 12, 3, 2), 0.3), dh.CPD(3, solver, absent, n_iter=5)
    tensors = [build_tensor(*cells, npartitions=n) for n in (1, 3, 10)]
    one, *others = (predict_dense(estimator.fit(tensor), tensor) for tensor in tensors)
    for scores in others:
        assert compute_relative_error(scores, one) < 1e-4


@pytest.mark.parametrize(("solver", "absent"), list(zip(SOLVERS, ["missing", *ABSENT, "missing"])))
def test_distributed_fit_matches_local_fit(solver, absent, request, monkeypatch):
    monkeypatch.setattr(block_passes, "SINGLE_TASK_MAX_NNZ", 0)
    monkeypatch.setattr("daskhoals.execution.transfer.LARGE_ARGUMENT_BYTES", 500)
    cells, estimator = make_random_tensor((30, 12, 3)), dh.CPD(3, solver, absent, n_iter=2)
    tensor = build_tensor(*cells, npartitions=3)
    expected = predict_dense(estimator.fit(tensor), tensor)
    request.getfixturevalue("client")
    assert compute_relative_error(predict_dense(estimator.fit(tensor), tensor), expected) < 1e-5


def test_ill_conditioned_small_fit_is_bitwise_reproducible(request):
    cells, estimator = make_random_tensor((30, 12, 3), 0.1), dh.CPD(3, "nls", n_iter=40)
    one, three = (build_tensor(*cells, "rating", npartitions=n) for n in (1, 3))
    expected = predict_dense(estimator.fit(one), one)
    request.getfixturevalue("client")
    np.testing.assert_array_equal(predict_dense(estimator.fit(three), one), expected)


def test_worker_failure_preserves_model_and_leaks_no_tasks(monkeypatch):
    monkeypatch.setattr(block_passes, "SINGLE_TASK_MAX_NNZ", 0)
    monkeypatch.setattr("daskhoals.execution.transfer.LARGE_ARGUMENT_BYTES", 500)
    tensor = build_tensor(*make_random_tensor((30, 12, 3)), npartitions=3)
    estimator = dh.CPD(3, n_iter=8, tol=0)
    expected, record_loss, task_counts = (
        predict_dense(estimator.fit(tensor), tensor),
        ConvergenceMonitor.record_loss,
        [],
    )
    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}

    def record_and_close_worker(monitor, loss):
        record_loss(monitor, loss)
        task_counts.append(len(cluster.scheduler.tasks))
        if monitor.iteration == 2:
            cluster.sync(cluster.workers[0].close)

    monkeypatch.setattr(ConvergenceMonitor, "record_loss", record_and_close_worker)
    with LocalCluster(n_workers=3, processes=False, **loopback) as cluster, Client(cluster):
        estimator.fit(tensor)
        assert len(cluster.scheduler.workers) == 2
    assert compute_relative_error(predict_dense(estimator, tensor), expected) < 1e-5
    assert max(task_counts) <= 20  # The blocks and one pass; 24 passes of 3 tasks were run.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 0}, "rank"),
        ({"rank": (2, 2, 2)}, "rank"),
        ({"rank": 10**7}, "Lower the rank"),
        ({"solver": "sgd"}, "'compressed'"),
        ({"absent": "nan"}, "'missing'"),
        ({"absent": ""}, "'missing'"),
        ({"regularization": -1}, "regularization"),
        ({"n_iter": 0}, "n_iter"),
        ({"tol": float("nan")}, "tol"),
        ({"seed": None}, "seed"),
    ],
)
def test_invalid_parameter_raises_input_error(options, message):
    with pytest.raises(dh.InputError, match=message):
        dh.CPD(**options).fit(build_tensor(np.ones((3, 3, 2))))


def test_warning_counts_underdetermined_rows():
    with pytest.warns(UserWarning, match="5 users and items .* Set regularization"):
        dh.CPD(3, absent="missing", n_iter=1).fit(build_tensor(np.ones((5, 2)), kind="rating"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("regularization", [0, 10])
@pytest.mark.parametrize("density", [0.01, 0.1, 0.3, 0.9])
def test_default_rating_error_is_bounded_at_any_density(density, regularization):
    rng = np.random.default_rng(0)
    ratings = rng.integers(1, 6, (60, 40, 2)).astype(float)
    observed_mask = rng.random(ratings.shape) < density
    observed_mask[np.arange(60), np.arange(60) % 40, 0] = True  # Every label occurs.
    tensor = build_tensor(ratings, observed_mask, "rating")
    model = dh.CPD(regularization=regularization, n_iter=20).fit(tensor)
    errors = (predict_dense(model, tensor) - ratings)[~observed_mask]
    assert np.sqrt(np.mean(errors**2)) < 1.3 * ratings.std()


def test_oversized_core_raises_input_error():
    contexts = list("abcde")
    frame = pd.DataFrame(dict.fromkeys(["user", "item", *contexts], np.arange(10)))
    with pytest.raises(dh.InputError, match="10,000,000 cells"):
        dh.CPD(10, "compressed").fit(dh.from_dataframe(frame, context=contexts))
