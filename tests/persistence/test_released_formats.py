"""Files written by released versions load whole and give the results that they gave then."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import daskhoals as dh

FIXTURE_DIRECTORY = Path(__file__).parent
EXPECTED = {
    f"{path.parent.name}/{name}": results
    for path in sorted(FIXTURE_DIRECTORY.glob("format_*/expected.json"))
    for name, results in json.loads(path.read_text()).items()
}


def assert_lists_equal(actual, expected):
    pd.testing.assert_frame_equal(
        actual[list(expected)], pd.DataFrame(expected), check_dtype=False, rtol=1e-3, atol=1e-4
    )


def read_saved_parameters(name):
    """Return the scalar constructor parameters in a fixture, read without the library."""
    with zipfile.ZipFile(FIXTURE_DIRECTORY / f"{name}.zip") as archive:
        tree = json.loads(archive.read("zarr.json"))["attributes"]["tree"]
    names, values = tree["estimator"]["estimator"][1]["dict"]
    return {key: value for key, value in zip(names, values) if not isinstance(value, dict)}


@pytest.fixture(params=["as_written", "saved_again"])
def load_fixture(request, tmp_path):
    def load_model(name):
        model = dh.load(FIXTURE_DIRECTORY / f"{name}.zip")
        if request.param == "saved_again":
            model.save(tmp_path / "model.zip")
            model = dh.load(tmp_path / "model.zip")
        return model

    return load_model


@pytest.mark.parametrize("name", EXPECTED)
def test_fixture_gives_its_recorded_results(name, load_fixture):
    model, expected = load_fixture(name), EXPECTED[name]
    assert type(model).__name__ == expected["class"]
    assert read_saved_parameters(name).items() <= model.get_params().items()
    assert len(model.history_) == expected["sweep_count"]
    assert_lists_equal(model.recommend(**expected["arguments"]), expected["lists"])
    if "average_lists" in expected:
        lists = model.recommend(**expected["arguments"] | {"context": {}})
        assert_lists_equal(lists, expected["average_lists"])
    if "new_item_lists" in expected:
        filters = {"items": range(60, 66), "where": {"in_stock": True}}
        lists = model.recommend(**expected["arguments"], **filters)
        assert_lists_equal(lists, expected["new_item_lists"])
    predictions = model.predict(pd.DataFrame(expected["pairs"]))
    np.testing.assert_allclose(predictions, expected["predictions"], rtol=1e-3, atol=1e-4)
    if "session" in expected:
        session, context = pd.DataFrame(expected["session"]), expected["arguments"]["context"]
        assert_lists_equal(model.recommend_from(session, 5, context), expected["session_lists"])
    if "leaderboard" in expected:
        assert model.leaderboard_.index.tolist() == expected["leaderboard"]
        assert model.blend_.to_dict() == expected["blend"]


@pytest.mark.parametrize("name", [name for name in EXPECTED if "session" in EXPECTED[name]])
def test_fixture_accepts_updates_and_erasure(name):
    model = dh.load(FIXTURE_DIRECTORY / f"{name}.zip")
    model.update(pd.DataFrame(EXPECTED[name]["session"]).assign(user=100_000)).forget([17])
    assert model.recommend([100_000, 17], 1)["cold"].tolist() == [False, True]
