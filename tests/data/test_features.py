"""Attribute tables: reading them, aligning them to codes, and keeping them in splits and models."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import daskhoals as dh
from daskhoals.data.sampling import select_users

EVENTS = pd.DataFrame(
    {
        "user": [2, 2, 10, 10, 30, 30, 30],
        "item": [2, 10, 2, 30, 2, 10, 30],
        "action": ["view", "buy", "view", "buy", "view", "view", "buy"],
        "time": pd.date_range("2024-01-01", periods=7),
    }
)
CATALOG = pd.DataFrame(
    {
        "item": [30, 5, 2],
        "brand": ["Acme", "", "Zenith"],
        "in_stock": [True, None, False],
        "price": [1.5, np.nan, 3.0],
        "category_id": [2**62 + 1, 7, 7],
        "tags": [["red", "wool"], None, []],
        "title": ["red hat", "blue hat", None],
    }
)
EXPECTED = {
    2: ["Zenith", False, 3.0, 7, [], None],
    5: [None, None, None, 7, None, "blue hat"],
    30: ["Acme", True, 1.5, 2**62 + 1, ["red", "wool"], "red hat"],
}


def read_events():
    return dh.from_dataframe(EVENTS, context="action", time="time", npartitions=2)


def get_rows(features, labels):
    rows = zip(labels, features.table.to_pylist(), features.has_row)
    return {label: list(row.values()) for label, row, has_row in rows if has_row}


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame,
        lambda frame: frame.set_index("item"),
        lambda frame: frame.astype({"item": "str", "brand": "category"}),
        lambda frame: frame.astype({"item": float}),
        lambda frame: pa.Table.from_pandas(frame),
        lambda frame: pl.from_pandas(frame).lazy(),
        lambda frame: dd.from_pandas(
            pa.Table.from_pandas(frame).to_pandas(types_mapper=pd.ArrowDtype), npartitions=2
        ),
    ],
)
def test_every_table_type_gives_the_same_rows(convert):
    tensor = read_events().with_features(items=convert(CATALOG), text="title")
    assert tensor.labels["item"].tolist() == [2, 5, 10, 30]
    assert get_rows(tensor.item_features, tensor.labels["item"]) == EXPECTED
    assert tensor.item_features.text == ("title",)


@pytest.mark.parametrize("new_ids", [[1, 11, 99], ["guest", "11", "1"]])
def test_new_labels_keep_the_events(new_ids):
    ids = [2, *new_ids]
    tensor = read_events().with_features(
        items=pd.DataFrame({"item": ids, "size": range(4)}),
        users=pd.DataFrame({"user": ids, "age": range(4)}),
    )
    actual, expected = (
        sorted(source.to_pandas().astype(str).to_numpy().tolist())
        for source in (tensor, read_events())
    )
    assert actual == expected
    assert tensor.shape == (6, 6, 2)
    rows = get_rows(tensor.features.users, tensor.labels["user"].astype(str))
    assert rows == {str(label): [age] for age, label in enumerate(ids)}


@pytest.mark.parametrize(
    "transform",
    [
        lambda tensor: tensor.select(action="buy"),
        lambda tensor: tensor.flatten(),
        lambda tensor: tensor.decayed("1D"),
        lambda tensor: tensor.between("2024-01-02", "2024-01-05"),
        lambda tensor: dh.data.split_by_time(tensor)[0],
        lambda tensor: dh.data.leave_last_out(tensor)[0],
        lambda tensor: dh.data.drop_rare_items(tensor, 2),
        lambda tensor: select_users(tensor, np.array([0, 2])),
    ],
)
def test_splits_and_selections_keep_the_tables(transform):
    users = pd.DataFrame({"user": [2, 30], "age": [20, 60]})
    tensor = transform(read_events().with_features(CATALOG, users))
    labels = tensor.labels["item"]
    expected = {label: row for label, row in EXPECTED.items() if label in labels}
    assert get_rows(tensor.item_features, labels) == expected
    assert get_rows(tensor.features.users, tensor.labels["user"]) == {2: [20], 30: [60]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs a table"),
        ({"items": [1, 2]}, "not a list"),
        ({"items": CATALOG.rename(columns={"item": "sku"})}, "no column or index named 'item'"),
        ({"items": CATALOG.assign(item=[2, "2", 5.0])}, "several rows for the 'item' '2'"),
        ({"items": CATALOG.assign(item=[2, None, 5])}, "Row 1 of items has no 'item'"),
        ({"items": CATALOG[["item", "brand", "brand"]]}, "several columns named 'brand'"),
        ({"items": CATALOG, "text": ["price"]}, "'price', which is not a column of strings"),
        ({"items": pa.table({"item": [2], "size": [{"a": 1}]})}, "separate column"),
    ],
)
def test_invalid_tables_are_rejected(arguments, message):
    with pytest.raises(dh.InputError, match=message):
        read_events().with_features(**arguments)


@pytest.mark.parametrize("keep_history", [True, False])
def test_update_changes_only_the_given_values_and_is_saved(keep_history, tmp_path):
    tensor = read_events().with_features(CATALOG)
    model = dh.MostPopular(keep_history=keep_history).fit(tensor)
    before = model.recommend(2, exclude=None)
    model.update(item_features=pd.DataFrame({"item": [2, 3], "in_stock": [1, 0], "price": [4, 5]}))
    model.save(tmp_path / "model.zip")
    loaded = dh.load(tmp_path / "model.zip")
    assert get_rows(loaded.model_.item_features, loaded.model_.labels["item"]) == EXPECTED | {
        2: ["Zenith", True, 4.0, 7, [], None],
        3: [None, False, 5.0, None, None, None],
    }
    pd.testing.assert_frame_equal(loaded.recommend(2, exclude=None), before)


def test_a_failed_update_changes_nothing():
    model = dh.MostPopular().fit(read_events().with_features(CATALOG))
    before = model.model_
    with pytest.raises(dh.InputError, match="'price' holds values such as"):
        model.update(item_features=pd.DataFrame({"item": [3], "price": ["cheap"]}))
    with pytest.raises(dh.InputError):
        model.update(pd.DataFrame({"user": [1]}), item_features=CATALOG.assign(item=[7, 8, 9]))
    assert model.model_ is before


def test_events_keep_the_tables_aligned_and_forget_erases_a_row():
    users = pd.DataFrame({"user": [2, 30], "city": ["Porto", "Braga"]})
    model = dh.MostPopular().fit(read_events().with_features(CATALOG, users))
    model.update(EVENTS.assign(user=1, item=1))
    fitted = model.forget(2).model_
    assert get_rows(fitted.item_features, fitted.labels["item"]) == EXPECTED
    assert get_rows(fitted.user_features, fitted.labels["user"]) == {30: ["Braga"]}
    assert b"Porto" not in fitted.user_features.get_column("city").buffers()[2].to_pybytes()
