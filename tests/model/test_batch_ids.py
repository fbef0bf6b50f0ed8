"""Retries of an update with a ``batch_id``."""

import uuid

import numpy as np
import pandas as pd
import pytest

import daskhoals as dh
from daskhoals.model import batch_ids

EVENT = pd.DataFrame({"user": [1], "item": ["a"]})


@pytest.fixture
def model():
    log = pd.DataFrame({"user": [1, 2, 2], "item": ["a", "a", "b"]})
    return dh.MostPopular().fit(dh.from_dataframe(log))


def count_events(model):
    return model.model_.cells.values.sum()


@pytest.mark.parametrize(
    ("batch_id", "retry_id"),
    [(0, "0"), ("a", "a"), ((3, 7), (np.int64(3), 7)), (uuid.UUID(int=1), uuid.UUID(int=1))],
)
def test_a_retry_counts_once_across_save_and_load(model, batch_id, retry_id, tmp_path):
    model.update(EVENT, batch_id=batch_id).update(EVENT, batch_id=retry_id)
    assert count_events(model) == 4
    model.update(EVENT, batch_id="other").update(EVENT).save(tmp_path / "model.zip")
    assert count_events(dh.load(tmp_path / "model.zip").update(EVENT, batch_id=retry_id)) == 6


def test_a_retry_does_not_restore_an_erased_user(model):
    model.update(EVENT, batch_id=1).forget(1).update(EVENT, batch_id=1)
    assert model.model_.labels["user"].tolist() == [2]


def test_a_failed_batch_is_not_recorded(model):
    with pytest.raises(dh.InputError, match="no column"):
        model.update(EVENT[["user"]], batch_id=1)
    assert count_events(model.update(EVENT, batch_id=1)) == 4


def test_only_the_latest_batches_are_remembered(model, monkeypatch):
    monkeypatch.setattr(batch_ids, "MAX_BATCH_COUNT", 3)
    for batch_id in 0, 1, 2, 3, 1, 0:
        model.update(EVENT, batch_id=batch_id)
    assert (count_events(model), len(model.model_.batch_digests)) == (8, 3)


@pytest.mark.parametrize("batch_id", ["", float("nan"), True, [1], (), (1, None), object()])
def test_an_invalid_batch_id_is_refused(model, batch_id):
    with pytest.raises(dh.InputError, match="batch_id is"):
        model.update(EVENT, batch_id=batch_id)
