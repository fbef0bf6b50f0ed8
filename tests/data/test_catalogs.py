"""A catalog column has one type and one name, whatever table or filter a value arrives in."""

import io
from dataclasses import replace
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pytest

import daskhoals as dh
from daskhoals.data.feature_words import split_words
from daskhoals.serving.attributes import get_numeric_attribute, match_items

CATALOG = pd.DataFrame(
    {
        "item": [0, 1, 2, 3],
        "in_stock": [True, False, True, None],
        "price": np.array([19.99, 5.1, 19.99, np.nan], np.float32),
        "cost": [Decimal("1.10"), Decimal("19.99"), Decimal("3.00"), None],
        "size": pd.array([38, 40, 40, None], "Int64"),
        "added": pd.to_datetime(["2025-01-01", "2025-02-01", "2025-03-01", None]),
        "tags": [["red", "men's"], ["red"], [], None],
    }
)
FILTERS = [
    ({"in_stock": True}, [0, 2]),
    ({"In Stock": "FALSE"}, [1]),
    ({"in_stock": [1, None]}, [0, 2, 3]),
    ({"price": slice(19.99, 50)}, [0, 2]),
    ({"price": "5.1"}, [1]),
    ({"cost": slice(None, 1.1)}, [0]),
    ({"cost": np.float32(19.99)}, [1]),
    ({"cost": 1.1}, [0]),
    ({"size": 40}, [1, 2]),
    ({"size": ["38"]}, [0]),
    ({"size": slice(39, None)}, [1, 2]),
    ({"added": slice("2025-02-01", None)}, [1, 2]),
    ({"added": pd.Timestamp("2025-01-01")}, [0]),
    ({"tags": "red"}, [0, 1]),
    ({"tags": "men's"}, [0]),
    ({"tags": None}, [2, 3]),
]
CONVERSIONS = {
    "pandas": lambda frame: frame,
    "dask": lambda frame: dd.from_pandas(frame, npartitions=2),
    "polars": pl.from_pandas,
    "arrow": pa.Table.from_pandas,
    "numpy lists": lambda frame: dd.from_pandas(pa.Table.from_pandas(frame).to_pandas()),
    "widened": lambda frame: frame.astype({"price": float}),
    "csv": lambda frame: pd.read_csv(io.StringIO(frame.to_csv(index=False))),
    "csv strings": lambda frame: pd.read_csv(io.StringIO(frame.to_csv(index=False)), dtype=str),
    "arrow csv": lambda frame: pyarrow.csv.read_csv(io.BytesIO(frame.to_csv(index=False).encode())),
}


def read_events(items=range(4)):
    return dh.from_dataframe(pd.DataFrame({"user": 0, "item": items}))


def fit_catalog(separators=None, **columns):
    table = pd.DataFrame({"item": range(4)} | columns)
    return dh.MostPopular().fit(read_events().with_features(table, tags=separators))


def update_item(model, item, **values):
    return model.update(item_features=pd.DataFrame([{"item": item} | values]))


def find_items(model, **where):
    return sorted(model.recommend("new", 100, where=where)["item"])


@pytest.mark.parametrize("name", CONVERSIONS)
def test_filters_match_the_same_items_through_every_library(name):
    converted = CONVERSIONS[name](CATALOG)
    first = dh.MostPopular().fit(read_events().with_features(converted))
    updated = dh.MostPopular().fit(read_events().with_features(CATALOG.assign(item=[3, 2, 1, 0])))
    schema = updated.model_.item_features.table.schema
    updated.update(item_features=converted)

    assert updated.model_.item_features.table.schema == schema
    for model in first, updated:
        for where, expected in FILTERS:
            assert find_items(model, **where) == expected, where


@pytest.mark.parametrize("header", ["in_stock", "In_Stock", " IN STOCK", "inStock"])
@pytest.mark.parametrize(
    "pair", [(True, False), (1, 0), (1.0, 0.0), ("true", "false"), ("yes", "no"), ("1", "0")]
)
def test_a_sold_out_item_is_filtered(header, pair):
    model = fit_catalog(in_stock=[pair[0]] * 3 + [pair[1]])
    for value in False, 0, pair[1]:
        update_item(model, 0, **{header: value})
        assert find_items(model, in_stock=True) == [1, 2]
        assert find_items(model, in_stock=False) == [0, 3]
        update_item(model, 0, **{header: True})
        assert find_items(model, in_stock=True) == [0, 1, 2]
    assert model.model_.item_features.table.column_names == ["in_stock"]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("value", [19.99, np.float32(19.99), "19.99", Decimal("19.99")])
def test_an_update_keeps_the_matches_of_a_price(dtype, value):
    model = update_item(fit_catalog(price=np.array([19.99, 19.99, 5, 5], dtype)), 2, price=value)
    assert find_items(model, price=slice(19.99, 50)) == find_items(model, price=19.99) == [0, 1, 2]


@pytest.mark.parametrize(
    ("column", "update", "value", "expected"),
    [
        (["1", "0", "1", "0"], "True", True, [0, 1, 2]),
        (["yes", "no", "no", "Yes"], "true", True, [0, 1, 3]),
        (["true", "false", "unknown", "TRUE"], True, True, [0, 1, 3]),
        ([True, "false", 1, 0], 1, "true", [0, 1, 2]),
        (["38", "40", "XL", "38.0"], 38.0, 38, [0, 1, 3]),
        (["38", "40", "XL", "40"], "38.0", "38", [0, 1]),
        (["0", "S", "N", "S"], 0, 0, [0, 1]),
        (["7", "8", "007", "8"], 7, 7, [0, 1]),
        (["1.1", "2", "1.10", "2"], "1.10", "1.1", [0]),
        (
            ["2025-01-02 00:00:00", None, None, None],
            pd.Timestamp("2025-01-02"),
            "2025-01-02",
            [0, 1],
        ),
    ],
)
def test_a_column_of_strings_matches_other_spellings_of_a_value(column, update, value, expected):
    model = update_item(fit_catalog(value=column), 1, value=update)
    assert find_items(model, value=value) == expected


def test_a_list_is_not_stored_in_a_column_of_strings():
    with pytest.raises(dh.InputError, match="tags="):
        update_item(fit_catalog(color=list("abcd")), 0, color=["a", "b"])


def test_booleans_and_lists_that_an_old_file_stored_as_strings_are_inferred():
    model = fit_catalog()
    table = pa.table({"in_stock": ["true", "FALSE"] * 2, "tags": ["['a', 'b']", "[]"] * 2})
    table = table.cast(pa.schema(dict.fromkeys(table.column_names, pa.large_string())))
    features = replace(model.model_.item_features, table=table)
    model.model_ = replace(model.model_, items=replace(model.model_.items, features=features))
    assert find_items(model, in_stock=True, tags="b") == [0, 2]
    assert find_items(update_item(model, 0, in_stock=False), in_stock=True) == [2]


def test_whole_numbers_accept_a_fraction_and_codes_keep_their_zeros():
    model = fit_catalog(price=[1, 2, 3, 4], code=["007", "007", "012", "A"])
    update_item(model, 3, price=2.5, code=7)
    assert find_items(model, price=slice(2, 2.5)) == [1, 3]
    assert find_items(model, code="007") == find_items(model, code=7) == [0, 1, 3]


@pytest.mark.parametrize("value", [pd.Timestamp("2025-06-01 09:00"), "2025-06-01 09:00"])
def test_a_naive_time_is_in_the_zone_of_the_column(value):
    model = fit_catalog(added=pd.date_range("2025-01-01", periods=4, tz="Asia/Tokyo"))
    update_item(model, 1, added=value)
    assert find_items(model, added=value) == find_items(model, added="2025-06-01 00:00Z") == [1]


def test_durations_keep_their_meaning_in_any_unit():
    model = fit_catalog(length=pd.to_timedelta([1, 2, 3, 4], "h").as_unit("s"))
    update_item(model, 3, length=pd.Timedelta("1h").as_unit("ns"))
    assert find_items(model, length=slice(None, "90min")) == [0, 3]


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ([True, False] * 2, "maybe"),
        ([True, False] * 2, 2),
        ([0, 1, 5, 9], True),
        ([1.5, 2, 3, 4], "1,5"),
        (["in stock", "sold out"] * 2, True),
        (pd.date_range("2025-01-01", periods=4), "01/02/2025"),
    ],
)
def test_updates_and_filters_reject_the_same_values(column, value):
    model = fit_catalog(value=column)
    for call in lambda: update_item(model, 0, value=value), lambda: find_items(model, value=value):
        with pytest.raises(dh.InputError, match=f"'value' holds .* {value!r} cannot be converted"):
            call()


def test_the_separator_of_tags_applies_to_updates_of_a_loaded_model(tmp_path):
    genres = ["Drama|Comedy", "Drama | War", "", None]
    fit_catalog({"Genres": "|"}, genres=genres).save(tmp_path / "model.zip")
    model = dh.load(tmp_path / "model.zip")
    update_item(update_item(model, 2, genres="War|Comedy|"), 3, genres=["Comedy"])
    assert find_items(model, genres="Comedy") == [0, 2, 3]
    assert find_items(model, genres="War") == [1, 2]
    assert find_items(update_item(model, 1, genres=""), genres=None) == [1]


@pytest.mark.parametrize("separator", ["|", ",", ";", ">", "/"])
def test_a_value_that_occurs_only_inside_longer_ones_names_the_option(separator):
    model = fit_catalog(genres=[f"Drama{separator} Comedy", "War", "War", "Women"])
    with pytest.raises(dh.InputError, match=rf"tags=\{{'genres': '\{separator}'\}}"):
        find_items(model, genres="Comedy")
    assert find_items(model, genres=["men", "Horror"]) == []


@pytest.mark.parametrize("tags", ["genres", {"genres": ""}, {"color": "|"}])
def test_invalid_tags_are_rejected(tags):
    with pytest.raises(dh.InputError, match=r"^tags "):
        fit_catalog(tags, genres=list("abcd"))


def test_the_rows_of_one_id_merge_unless_they_conflict():
    variants = pd.DataFrame(
        {
            "item": [1, 0, 1, 0, 1],
            "brand": ["Acme", "", None, "Zenith", "Acme"],
            "price": [np.nan, 2, 3, np.nan, np.nan],
            "tags": [["a", "b"], None, ["b", "a"], None, []],
        }
    )
    assert read_events([0, 1]).with_features(variants).item_features.table.to_pylist() == [
        {"brand": "Zenith", "price": 2, "tags": None},
        {"brand": "Acme", "price": 3, "tags": ["b", "a"]},
    ]
    with pytest.raises(dh.InputError, match=r"'item' 1, .* of 'price': 4\.0 and 3\.0"):
        read_events().with_features(variants.assign(price=[4, 2, 3, 2, None]))


BARCODES = [f"{'0' if number < 80 else '4'}{12000 + number}" for number in range(100)]
SKUS = [f"Sku{number}" for number in range(100)]


@pytest.mark.parametrize(
    ("known", "altered"),
    [
        (BARCODES, list(map(int, BARCODES))),
        (list(map(int, BARCODES)), BARCODES),
        (SKUS, [f"{sku} " for sku in SKUS[:3]] + SKUS[3:]),
        (SKUS, [sku.upper() for sku in SKUS[:50]] + SKUS[50:]),
        (SKUS, list(range(100))),
    ],
)
def test_altered_ids_are_an_error_that_shows_one_of_each_side(known, altered):
    tensor, table = read_events(known), pd.DataFrame({"item": altered, "price": 1})
    message = f"the table has {altered[0]!r}, and the events have {known[0]!r}"
    with pytest.raises(dh.InputError, match=message):
        tensor.with_features(table)
    with pytest.raises(dh.InputError, match=message):
        dh.MostPopular().fit(tensor).update(item_features=table)


def test_ids_that_are_only_similar_stay_distinct():
    table = pd.DataFrame({"item": ["7", "007", "AB", "new"], "price": 1})
    assert read_events(["7", "ab", "cd"]).with_features(table).shape[1] == 6


@pytest.mark.parametrize("new_id", ["GIFT", 2.5])
def test_an_update_never_changes_the_type_of_known_ids(new_id):
    model = fit_catalog(price=[1, 2, 3, 4])
    for arguments in (
        {"events": pd.DataFrame({"user": 0, "item": [new_id]})},
        {"events": pd.DataFrame({"user": [new_id], "item": 1})},
        {"item_features": pd.DataFrame({"item": [1, new_id]})},
        {"user_features": pd.DataFrame({"user": [0, new_id]})},
    ):
        with pytest.raises(dh.InputError, match=f"{new_id!r}, but the model's IDs are numbers"):
            model.update(**arguments)
    model.update(pd.DataFrame({"user": ["5"], "item": ["7"]}))
    assert update_item(model, "8", price=1).model_.labels["item"].tolist() == [0, 1, 2, 3, 7, 8]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A red T-shirt", ["red", "shirt"]),
        ("सूती कमीज़, चाय।", ["सूती", "कमीज़", "चाय"]),
        ("সুতির শাড়ি", ["সুতির", "শাড়ি"]),
        ("பருத்தி சட்டை", ["பருத்தி", "சட்டை"]),
        ("새 옷 가방", ["새", "옷", "가방"]),
        ("红茶USB", ["红", "茶", "usb"]),
        ("เสื้อ", ["เสื้", "สื้อ"]),
        ("Cafe\u0301 à İzmir™", ["café", "izmir"]),
    ],
)
def test_words_are_split_in_every_script(text, expected):
    assert split_words(text) == expected


@pytest.mark.parametrize(
    "words", ["tea tie toy", "कील काल कुल", "চাল চুল চিল", "பால் பல் புல்", "옷 책 차", "ข้าว เสื้อ หมวก"]
)
def test_titles_are_similar_only_if_they_share_a_word(words):
    groups = np.arange(12) % 3
    table = pd.DataFrame({"item": range(12), "title": np.array(words.split())[groups]})
    matrix = read_events().with_features(table, text="title").item_features.encoding.matrix
    np.testing.assert_allclose((matrix @ matrix.T).toarray(), groups == groups[:, None], atol=1e-6)


@pytest.mark.parametrize(
    ("where", "where_not", "expected"),
    [
        (None, {"in_stock": False}, [0, 2, 3]),
        (None, {"in_stock": [False, None]}, [0, 2]),
        (None, {"in_stock": False, "tags": "men's"}, [2, 3]),
        (None, {"size": []}, [0, 1, 2, 3]),
        ({"size": 40}, {"price": slice(10, None)}, [1]),
        ({"size": 40}, {"size": 40}, []),
    ],
)
def test_where_not_drops_the_items_that_match_any_condition(where, where_not, expected):
    model = fit_catalog(**CATALOG).model_
    assert np.flatnonzero(match_items(model, where, where_not)).tolist() == expected


def test_a_numeric_attribute_is_an_array_by_code():
    model = fit_catalog(**CATALOG, margin=["2", None, "0.5", "2.0"], empty=None).model_
    for name, expected in [
        ("size", [38, 40, 40, np.nan]),
        ("margin", [2, np.nan, 0.5, 2]),
        ("empty", [np.nan] * 4),
    ]:
        np.testing.assert_array_equal(get_numeric_attribute(model, name, "boost"), expected)
    for name in "tags", "added", "in_stock":
        with pytest.raises(dh.InputError, match=f"boost names the attribute '{name}'"):
            get_numeric_attribute(model, name, "boost")
