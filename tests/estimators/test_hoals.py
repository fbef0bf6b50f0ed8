"""The parameters of HOALS, and degenerate inputs."""

import numpy as np
import pandas as pd
import pytest
from helpers.dense_reference import predict_dense

import daskhoals as dh

every_form = pytest.mark.parametrize(
    ("method", "decomposition"),
    [(m, d) for m in ("auto", "direct", "parallel") for d in ("tucker", "cp")],
)
every_feedback = pytest.mark.parametrize("role", ["value", "rating"])


def make_full_grid(shape, values=1.0):
    return pd.DataFrame(np.argwhere(np.ones(shape)), columns=["user", "item", "c"]).assign(x=values)


@pytest.fixture(scope="module")
def log():
    return dh.shop_log(200, 80, 25).compute()


@pytest.fixture(scope="module")
def tensor(log):
    return dh.from_dataframe(log, context=["action", "time.weekday"], time="time")


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"rank": 0}, "rank"),
        ({"rank": 2.5}, "rank"),
        ({"rank": (4, 4)}, "rank"),
        ({"rank": {"shop": 2}}, "shop"),
        ({"rank": 5000}, "limit"),
        ({"rank": (4, 3, 2, 2), "decomposition": "cp"}, "one rank"),
        ({"decomposition": "svd"}, "tucker"),
        ({"method": "sgd"}, "parallel"),
        ({"method": "direct", "core": "projection"}, "parallel"),
        ({"alpha": -1}, "alpha"),
        ({"alpha": float("nan")}, "alpha"),
        ({"regularization": "high"}, "regularization"),
        ({"reg_exponent": 3}, "0 to 2"),
        ({"n_iter": 0}, "n_iter"),
        ({"tol": -1}, "tol"),
        ({"seed": "x"}, "seed"),
        ({"implicit": "yes"}, "implicit"),
        ({"balance": 2}, "0 to 1"),
        ({"half_life": "soon"}, "half_life"),
    ],
    ids=str,
)
def test_bad_parameters_are_rejected_before_any_sweep(tensor, parameters, message, monkeypatch):
    monkeypatch.delattr("daskhoals.estimators.hoals.run_training_loop")
    with pytest.raises(dh.InputError, match=message):
        dh.HOALS(**parameters).fit(tensor)


@pytest.mark.parametrize(
    ("rank", "expected"),
    [
        ((6, 5, 2, 3), (6, 5, 2, 3)),
        ({"user": 6, "action": 1, "weekday": 4}, (6, 6, 1, 4)),
        (2, (2, 2, 2, 2)),
    ],
)
def test_each_mode_gets_its_rank(tensor, rank, expected):
    model = dh.HOALS(rank, n_iter=2).fit(tensor)
    assert model.rank_ == model.core_.shape == expected


@every_form
@every_feedback
@pytest.mark.parametrize("n_rows", [1, 5])
def test_fit_succeeds_on_a_tiny_log(method, decomposition, role, n_rows):
    frame = make_full_grid((3, 3, 2), np.arange(18) % 5 + 1)[::4][:n_rows]
    model = dh.HOALS(method=method, decomposition=decomposition)
    model.fit(dh.from_dataframe(frame, context="c", **{role: "x"}))
    assert (model.predict(frame) > 0).all()


@every_form
@every_feedback
@pytest.mark.parametrize(("shape", "rank", "penalty"), [((4, 3, 2), 16, "auto"), ((3, 3, 2), 2, 0)])
def test_degenerate_systems_stay_finite(method, decomposition, role, shape, rank, penalty):
    tensor = dh.from_dataframe(make_full_grid(shape), context="c", **{role: "x"})
    model = dh.HOALS(rank, decomposition, method, regularization=penalty).fit(tensor)
    scores = predict_dense(model, tensor)
    assert ((scores > 0) & (scores < 1.5)).all()


def test_a_tensor_of_more_than_2_to_the_64_cells_is_fitted():
    frame = pd.DataFrame(dict.fromkeys(["user", "item", "a", "b"], np.arange(70_000)))
    tensor = dh.from_dataframe(frame, context=["a", "b"])
    for method in ("auto", "direct", "parallel"):
        model = dh.HOALS(2, method=method, n_iter=2).fit(tensor)
        assert np.isfinite(model.predict(frame[:100])).all()


def test_a_negative_amount_is_a_dislike_with_the_confidence_of_its_size():
    frame = make_full_grid((4, 4, 1), np.r_[-5, np.ones(15)]).drop(columns="c")

    def predict_first_cell(rows):
        model = dh.HOALS(1, alpha=2, regularization=0.1).fit(dh.from_dataframe(rows, value="x"))
        return model.predict(frame[:1])[0]

    assert (
        predict_first_cell(frame)
        < predict_first_cell(frame.replace({"x": {-5: -1}}))
        < predict_first_cell(frame[1:]) - 0.05
    )


def test_tol_stops_early_and_zero_runs_every_sweep(tensor):
    lengths = [len(dh.HOALS(4, n_iter=40, tol=tol).fit(tensor).history_) for tol in (1e-2, 0)]
    assert lengths[0] < 20 < lengths[1] == 40


def test_500_sweeps_on_200_rows_stay_finite(log):
    model = dh.HOALS(4, n_iter=500, tol=0).fit(dh.from_dataframe(log[:200], context="action"))
    assert np.isfinite(model.history_.loss).sum() == 500


@every_form
def test_a_warm_start_begins_near_the_last_loss(tensor, method, decomposition):
    model = dh.HOALS(4, decomposition, method, n_iter=12, warm_start=True)
    cold = model.fit(tensor).history_.loss
    warm = model.set_params(n_iter=2).fit(tensor).history_.loss
    assert warm.iloc[-1] < cold.iloc[1]
    with pytest.raises(dh.InputError, match="warm_start"):
        model.set_params(rank=5).fit(tensor)


def test_half_life_favors_recent_preferences():
    """Users had items 0 to 4 long ago, twice over, and items 5 to 9 lately."""
    frame = make_full_grid((30, 10, 1)).sample(frac=0.6, random_state=0)
    frame["time"] = pd.to_datetime(np.where(frame.item < 5, "2020-01-01", "2024-01-01"))
    tensor = dh.from_dataframe(pd.concat([frame, frame[frame.item < 5]]), time="time")

    def old_share(**options):
        lists = (
            dh.HOALS(1, use_time=False, **options).fit(tensor).recommend(range(30), 3, exclude=None)
        )
        return (lists.item < 5).mean()

    assert old_share(half_life="90D") < 0.2 < 0.7 < old_share()
