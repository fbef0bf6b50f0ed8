"""``forget`` leaves no attribute value of an erased user in the saved model."""

import copy

import numpy as np
import pandas as pd
import pytest
from helpers.model_files import read_members
from sklearn.utils import murmurhash3_32

import daskhoals as dh

RNG = np.random.default_rng(0)
USERS, ERASED = np.arange(200), np.arange(0, 200, 2)
PROFILES = pd.DataFrame(
    {
        "user": USERS,
        # Pairs of erased users share a salary, so interpolated quantiles equal it.
        "salary": 30_000.37 + 1000 * (USERS // 4) + 111 * (USERS % 2),
        "city": np.where(USERS % 2, np.where(USERS < 100, "Porto", "Faro"), "Zanzibar"),
        "note": np.where(USERS % 2, "likes tea", "has diabetes"),
        "vector": list(RNG.normal(size=(200, 8))),
    }
)


@pytest.fixture(scope="module")
def fitted():
    users = np.repeat(USERS[10:-10], 8)
    log = pd.DataFrame(
        {"user": users, "item": RNG.integers(10, size=len(users)) * 2 + users // 100}
    )
    tensor = dh.from_dataframe(log).with_features(users=PROFILES, text="note")
    return dh.HOALS(rank=4, n_iter=3).fit(tensor)


def list_encoder_values(model):
    encoders = model.model_.user_features.encoding.encoders
    arrays = [part for encoder in encoders for part in encoder if isinstance(part, np.ndarray)]
    return np.concatenate(arrays, axis=None)


def test_the_file_has_no_salary_category_or_word_of_the_erased_users(fitted, tmp_path):
    salaries = PROFILES["salary"][ERASED].to_numpy()
    hashes = [abs(murmurhash3_32(word)) for word in ("Zanzibar", "diabetes")]
    assert np.isin(salaries, list_encoder_values(fitted)).any()
    assert np.isin(hashes, list_encoder_values(fitted)).all()

    copy.copy(fitted).forget(ERASED).save(tmp_path / "model.zip")

    loaded, content = dh.load(tmp_path / "model.zip"), read_members(tmp_path / "model.zip")
    assert not np.isin([*salaries, *hashes], list_encoder_values(loaded)).any()
    for secret in b"Zanzibar", b"diabetes", *(salary.tobytes() for salary in salaries):
        assert secret not in content


@pytest.mark.parametrize("erased", [ERASED, USERS[100:], USERS[20:]])
def test_the_remaining_users_keep_the_lists_that_their_attributes_predict(fitted, erased):
    model = copy.copy(fitted).forget(erased)
    model.update(user_features=PROFILES[3:4].assign(user=999))
    lists = model.recommend([3, 999], 5)
    assert (lists["item"] % 2 == 0).all()
    np.testing.assert_allclose(lists["score"][:5], lists["score"][5:], atol=1e-5)


def test_an_embedding_keeps_only_the_mean_and_directions_of_the_remaining_users(fitted):
    encoder = copy.copy(fitted).forget(USERS[2:]).model_.user_features.encoding.encoders[0]
    np.testing.assert_allclose(encoder.mean, np.mean(PROFILES["vector"][:2].tolist(), 0), atol=1e-6)
    assert np.linalg.matrix_rank(encoder.components, tol=1e-4) == 1


def test_every_user_can_be_erased(fitted):
    assert set(list_encoder_values(copy.copy(fitted).forget(USERS))) <= {-1, 0, 0.5}
