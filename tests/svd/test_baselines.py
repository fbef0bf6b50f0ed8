"""HOSVD and SliceSVD against dense SVDs."""

import numpy as np
import pandas as pd
import pytest
import pyttb
from helpers.dense_reference import (
    build_tensor,
    compute_relative_error,
    make_random_tensor,
    predict_dense,
)

import daskhoals as dh
from daskhoals.data import block_passes
from daskhoals.kernels.decomposition import cast_to_float32


def compute_dense_hosvd(dense, ranks):
    projected = dense
    for mode, rank in enumerate(ranks):
        unfolding = np.moveaxis(dense, mode, 0).reshape(dense.shape[mode], -1)
        basis = np.linalg.svd(unfolding, full_matrices=False)[0][:, :rank]
        projected = np.moveaxis(np.tensordot(basis @ basis.T, projected, (1, mode)), 0, mode)
    return projected


@pytest.mark.parametrize("absent", ["zero", "mean"])
@pytest.mark.parametrize(
    ("shape", "ranks"),
    [
        ((20, 15), (4, 3)),
        ((160, 130, 3), (9, 5, 2)),
        ((12, 10, 4, 3), (3, 4, 2, 2)),
        ((8, 7, 3, 4, 2), (3, 2, 2, 3, 1)),
    ],
)
def test_hosvd_matches_the_dense_algorithm(shape, ranks, absent):
    dense, mask = make_random_tensor(shape, 0.2)
    tensor, mean = build_tensor(dense, mask), dense[mask].mean() * (absent == "mean")
    model = dh.HOSVD(ranks, absent).fit(tensor)
    filled = np.where(mask, dense, mean)
    expected = compute_dense_hosvd(filled - mean, ranks) + mean
    assert compute_relative_error(predict_dense(model, tensor), expected) < 1e-4
    assert model.core_.shape == ranks
    loss = ((expected - filled) ** 2).sum() / 2
    assert model.history_["loss"].iloc[-1] == pytest.approx(loss, rel=1e-5)


def test_hosvd_matches_pyttb():
    dense, mask = make_random_tensor((14, 11, 4))
    tensor = build_tensor(dense, mask)
    peer = pyttb.tensor(dense)
    bases = [peer.nvecs(mode, rank) for mode, rank in enumerate((4, 3, 2))]
    expected = pyttb.ttensor(peer.ttm(bases, transpose=True), bases).full().data
    model = dh.HOSVD({"user": 4, "item": 3, "c0": 2}).fit(tensor)
    assert compute_relative_error(predict_dense(model, tensor), expected) < 1e-5


@pytest.mark.parametrize("shape", [(20, 15), (150, 140, 2), (12, 10, 3, 2)])
def test_slice_svd_matches_dense_svd_of_each_slice(shape):
    dense, mask = make_random_tensor(shape, 0.3)
    if len(shape) == 4:
        mask[:, :, 1, 0] = dense[:, :, 1, 0] = 0  # A combination that never occurs.
    tensor = build_tensor(dense, mask)
    left, values, right = np.linalg.svd(np.moveaxis(dense, (0, 1), (-2, -1)))
    expected = (left[..., :3] * values[..., None, :3]) @ right[..., :3, :]
    expected = np.moveaxis(expected, (-2, -1), (0, 1))
    model = dh.SliceSVD(3).fit(tensor)
    assert compute_relative_error(predict_dense(model, tensor), expected) < 1e-4
    assert model.history_["loss"].iloc[-1] == pytest.approx((values[..., 3:] ** 2).sum() / 2)


@pytest.mark.parametrize(
    "estimator", [dh.HOSVD(16), dh.HOSVD(16, "mean"), dh.SliceSVD(16)], ids=str
)
@pytest.mark.parametrize(
    "dense",
    [
        make_random_tensor((4, 3, 2), 1)[0],
        np.ones((3, 3, 2)),
        np.zeros((3, 3, 2)),
        np.ones((1, 1, 1)),
    ],
    ids=["random", "ones", "zeros", "one cell"],
)
def test_full_rank_reconstructs_tensor(estimator, dense):
    # An all-zero tensor is valid training data only as ratings.
    tensor = build_tensor(dense, kind="value" if dense.any() else "rating")
    np.testing.assert_allclose(predict_dense(estimator.fit(tensor), tensor), dense, atol=1e-5)


@pytest.mark.parametrize("estimator", [dh.HOSVD(4), dh.SliceSVD(4), dh.CPD(4)], ids=str)
def test_labels_and_slices_without_entries_score_zero(estimator):
    events = [(0, 0, "a", 1), (1, 1, "a", 2), (0, 1, "b", 3), (2, 2, "c", 9)]
    frame = pd.DataFrame(events, columns=["user", "item", "action", "day"])
    frame["day"] = pd.to_datetime(frame["day"], unit="D", origin="2024-01-01")
    tensor = dh.from_dataframe(frame, context=["action"], time="day")
    train, _ = dh.data.split_by_time(tensor, "2024-01-06")
    actual = estimator.fit(train).predict(frame.assign(user=[0, 1, 0, 0], item=[0, 1, 1, 0]))
    np.testing.assert_allclose(actual, [1, 1, 1, 0], atol=1e-3)


def test_float32_overflow_raises_input_error():
    with pytest.raises(dh.InputError, match="Scale the values down"):
        cast_to_float32(np.array([1.0, -1e39]))


def test_hosvd_indexes_only_nonempty_columns():
    labels = np.arange(70_000)
    frame = pd.DataFrame(dict.fromkeys(["user", "item", "a", "b"], labels))
    frame["x"] = np.where(labels == 69_999, 9.0, 1.0)
    model = dh.HOSVD(1).fit(dh.from_dataframe(frame, context=["a", "b"], value="x"))
    np.testing.assert_allclose(model.predict(frame.tail(2)), [0, 9], atol=1e-4)


@pytest.mark.parametrize("estimator", [dh.HOSVD((4, 3, 2, 1), "mean"), dh.SliceSVD(2)], ids=str)
def test_partitions_and_clusters_do_not_change_the_model(estimator, request, monkeypatch):
    monkeypatch.setattr(block_passes, "SINGLE_TASK_MAX_NNZ", 0)
    cells = make_random_tensor((24, 12, 3, 2), 0.3)
    one, three, many = (build_tensor(*cells, npartitions=n) for n in (1, 3, 16))
    expected = predict_dense(estimator.fit(one), one)
    assert compute_relative_error(predict_dense(estimator.fit(three), one), expected) < 1e-5
    assert compute_relative_error(predict_dense(estimator.fit(many), one), expected) < 1e-5
    request.getfixturevalue("client")
    assert compute_relative_error(predict_dense(estimator.fit(many), one), expected) < 1e-5


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (dh.HOSVD((2, 2)), "3 modes"),
        (dh.HOSVD(0), "rank"),
        (dh.HOSVD(absent="missing"), "'zero', 'mean'"),
        (dh.HOSVD(5000), "Lower the ranks"),
        (dh.SliceSVD(1.5), r"rank.*1\.5"),
        (dh.SliceSVD(2), "limit of 8,192"),
    ],
)
def test_invalid_parameter_or_size_raises_input_error(estimator, message):
    frame = pd.DataFrame(dict.fromkeys(["user", "item", "a"], np.arange(5000)))
    with pytest.raises(dh.InputError, match=message):
        estimator.fit(dh.from_dataframe(frame, context=["a"]))
