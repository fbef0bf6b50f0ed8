"""Every ID that a reader accepts is found again, at any request size, and matches no other."""

import logging
import uuid
from datetime import date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import daskhoals as dh
from daskhoals.persistence import migrations, model_format

ID_COUNT = 160  # Half of them exceed the size from which lookups are vectorized.
EPOCH = datetime(2020, 1, 1)
# Each case maps distinct integers below 250 to distinct IDs, and names the column's dtype.
ID_TYPES = {
    "int8": (lambda n: n - 125, "int8"),
    "int64": (lambda n: 2**62 + n, "int64"),
    "nullable": (lambda n: 2**62 + n, "Int64"),
    "uint64": (lambda n: 2**64 - 1 - n, "uint64"),
    "big_int": (lambda n: 2**70 + n, object),
    "float32": (lambda n: np.float32(n / 10), "float32"),
    "float64": (lambda n: n / 4, "float64"),
    "text": (lambda n: "0" * (n % 3) + str(n // 3), "str"),
    "bytes": (lambda n: b"%03d" % n if n % 2 else (b"%03d" % (n + 1)).hex().encode(), object),
    "binary": (lambda n: bytes([n, 0]) if n % 2 else b"%02x00" % (n + 1), object),
    "digest": (lambda n: np.random.default_rng(n).bytes(16), object),
    "uuid": (lambda n: uuid.UUID(int=n), object),
    "decimal": (lambda n: Decimal(n) / 4, object),
    "whole_decimal": (lambda n: Decimal(f"{n}.00"), object),
    "date": (lambda n: EPOCH.date() + timedelta(n), object),
    "datetime": (lambda n: EPOCH + timedelta(hours=12 * n), "datetime64[us]"),
    "nanoseconds": (lambda n: pd.Timestamp(n, tz="Asia/Tokyo"), None),
    "duration": (lambda n: timedelta(hours=n), "timedelta64[ns]"),
    "period": (lambda n: pd.Period("2020-01", "M") + n, None),
    "interval": (lambda n: pd.Interval(n, n + 1), "category"),
    "category": (lambda n: b"u%d" % n, "category"),
    "tuple": (lambda n: (n // 2, n % 2), object),
    "mixed": (lambda n: [n, n + 0.5, uuid.UUID(int=n), Decimal(n), b"%d" % n][n % 5], object),
}


def fit_users(users):
    return dh.MostPopular().fit(dh.from_dataframe(pd.DataFrame({"user": users, "item": "a"})))


def get_users(model):
    return model.model_.labels["user"].tolist()


def read_users(tmp_path, *files):
    for index, users in enumerate(files):
        (tmp_path / f"{index}.csv").write_text("user,item\n" + "".join(f"{u},a\n" for u in users))
    return dh.read_csv(tmp_path / "*.csv").labels["user"].tolist()


@pytest.mark.parametrize("name", ID_TYPES)
def test_an_accepted_id_is_found_again_and_matches_no_other(name):
    make_id, dtype = ID_TYPES[name]
    rng = np.random.default_rng(list(ID_TYPES).index(name))
    ids = [make_id(int(number)) for number in rng.permutation(250)[:ID_COUNT]]
    column, known_count = pd.Series(ids, dtype=dtype), ID_COUNT // 2
    # User i has item i alone, which identifies the user's code without any ID lookup.
    log = pd.DataFrame({"user": column, "item": range(ID_COUNT)})[:known_count]
    tensor = dh.from_dataframe(log)
    expected = [*np.argsort(tensor.gather_cells().items), *[-1] * known_count]

    containers = [ids, column, column.to_numpy(), pd.Index(column, tupleize_cols=False)]
    if name not in ("big_int", "mixed", "tuple", "period", "interval"):
        containers.append(pa.array(column))
        if name != "uuid":
            containers.append(pl.from_arrow(containers[-1]))
    model = dh.MostPopular().fit(tensor)
    vocabulary = model.model_.user_ids
    assert [vocabulary.get_code(value) for value in ids] == expected
    assert vocabulary.get_codes(ids).tolist() == vocabulary.get_codes(column).tolist() == expected
    for container in containers:
        for start, stop in (0, ID_COUNT), (known_count - 2, known_count + 2):
            lists = model.recommend(container[start:stop], n=1)
            assert lists["cold"].tolist() == [code < 0 for code in expected[start:stop]]

    labels = get_users(model)
    assert get_users(model.update(log[:3])) == labels
    assert model.recommend(ids[:1], banned=log[:1], items=[0], exclude=None).empty
    erased = labels[expected[0]]
    assert get_users(model.forget(ids[:1])) == [label for label in labels if label != erased]


@pytest.mark.parametrize("repeats", [1, 100])
@pytest.mark.parametrize(
    ("users", "requested", "expected"),
    [
        ([17, 3137], [b"17", Decimal("17.0"), np.float32(17), bytearray(b"17")], [0, 0, 0, 0]),
        ([17, 8001], [b"\x80\x01", b"\x17"], [-1, -1]),
        ([1.5, 2.0], [Decimal("1.50"), Decimal("2.00")], [0, 1]),
        ([False, True], [True, 1, 0.5], [1, -1, -1]),
        (
            [date(2020, 1, 1)],
            [EPOCH, np.datetime64("2020-01-01"), EPOCH.replace(hour=1)],
            [0, 0, -1],
        ),
        ([EPOCH], [EPOCH.date()], [0]),
    ],
)
def test_equal_ids_of_different_types_match(users, requested, expected, repeats):
    vocabulary = fit_users(users).model_.user_ids
    assert vocabulary.get_codes(requested * repeats).tolist() == expected * repeats


@pytest.mark.parametrize("users", [[17, 3137], ["17", "3137"]])
def test_forget_matches_bytes_to_the_equal_string_id(users, tmp_path):
    fit_users(users).forget([b"17"]).save(tmp_path / "model")
    with pytest.warns(UserWarning, match="erased no user"):
        assert get_users(dh.load(tmp_path / "model").forget([b"17"])) == users[1:]


def test_text_and_binary_parquet_files_have_the_same_users(tmp_path):
    for name, users in ("text", ["é", "17"]), ("binary", ["é".encode(), b"17"]):
        pq.write_table(pa.table({"user": users, "item": [1, 2]}), tmp_path / f"{name}.parquet")
    assert dh.read_parquet(tmp_path).labels["user"].tolist() == ["17", "é"]


def test_polars_objects_are_read_by_value():
    users = pl.Series([uuid.UUID(int=1), uuid.UUID(int=1)], dtype=pl.Object)
    tensor = dh.from_dataframe(pl.DataFrame({"user": users, "item": [1, 2]}))
    assert tensor.labels["user"].tolist() == [str(uuid.UUID(int=1))]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ([["101.0", "102.0"]], [101, 102]),
        ([["101.0", "9.0"], ["101", "7"]], [7, 9, 101]),
        ([["101.0"], ["2.5"]], [2.5, 101.0]),
        ([["2.0"], ["beta", "2"]], ["2", "2.0", "beta"]),
        ([["1.1", "1.10"]], ["1.1", "1.10"]),
    ],
)
@pytest.mark.parametrize("on_cluster", [False, True])
def test_csv_floats_are_numbers_if_the_whole_column_is(
    files, expected, on_cluster, tmp_path, request
):
    if on_cluster:
        request.getfixturevalue("client")
    assert read_users(tmp_path, *files) == expected


def test_csv_context_with_missing_values_equals_its_frame(tmp_path):
    frame = pd.DataFrame({"user": [1, 2], "item": [1, 2], "shop": [3, None]})
    frame.to_csv(tmp_path / "log.csv", index=False)
    labels = dh.read_csv(tmp_path / "log.csv", context="shop").labels["shop"]
    assert labels.equals(dh.from_dataframe(frame, context="shop").labels["shop"])


@pytest.mark.parametrize("rounded", ["9.78031E+12", "1.2345678901234568e+18", "9007199254740992.0"])
def test_rounded_csv_ids_are_rejected(rounded, tmp_path):
    with pytest.raises(dh.InputError, match=r"(line|row) \d.*rounded"):
        read_users(tmp_path, ["7", rounded])


@pytest.mark.parametrize("repeats", [1, 100])
def test_rounded_floats_and_masks_are_rejected_in_requests(repeats):
    model = fit_users([1234567890123456789, 1])
    for call in model.forget, model.recommend:
        for ids in [1234567890123456789.0] * repeats, np.full(repeats, 2**24, np.float32):
            with pytest.raises(dh.InputError, match="cannot tell ids apart"):
                call(ids)
        with pytest.raises(dh.InputError, match="Boolean mask"):
            call([True] * repeats)
    for name in "items", "banned":
        with pytest.raises(dh.InputError, match="Boolean mask"):
            model.recommend(1, **{name: np.array([True, False] * repeats)})


def test_forget_logs_a_count_and_no_id(caplog):
    model = fit_users(["alice", "bob"])
    with caplog.at_level(logging.INFO, "daskhoals"):
        model.forget(["alice", "carol"])
        with pytest.warns(UserWarning, match="erased no user") as caught:
            model.forget("carol")
    assert caplog.messages[0] == "forget: erasing 1 users, of 2 IDs passed."
    assert caught[0].filename == __file__
    assert not any(name in caplog.text + str(caught[0].message) for name in ("alice", "carol"))


def test_evaluate_rejects_a_test_set_with_no_known_item():
    model = dh.MostPopular().fit(dh.from_dataframe(pd.DataFrame({"user": [1], "item": [102]})))
    with pytest.raises(dh.InputError, match=r"'0102'.* 102\b"):
        dh.evaluate(model, pd.DataFrame({"user": [1], "item": ["0102"]}))


@pytest.mark.parametrize(
    ("labels", "ids"),
    [
        (["3137", "3138"], [b"17", b"18"]),
        (["00ff", "7531"], [b"\x00\xff", b"u1"]),
        (["1.50", "7.00"], [Decimal("1.50"), Decimal("7.00")]),
        (["1.50", "7.25"], [Decimal("1.5"), Decimal("7.25")]),
        (
            ["{'left': 0, 'right': 2}", "{'left': 2, 'right': 6}"],
            list(pd.IntervalIndex.from_breaks([0, 2, 6])),
        ),
        (["17", "3137"], [b"17", b"3137"]),
    ],
)
def test_labels_of_version_0_1_stay_addressable(labels, ids, tmp_path):
    model = fit_users(labels)
    tree = model_format.to_tree(model.model_)
    del tree["schema"]["legacy_id_modes"]
    migrations.migrate_tree(file_tree := {"model": tree | {"blend": None}}, 1)
    model.model_ = model_format.from_tree(file_tree["model"])
    model.save(tmp_path / "model")
    model = dh.load(tmp_path / "model")
    assert model.model_.user_ids.get_codes(ids * 50).tolist() == [0, 1] * 50
    assert get_users(model.update(pd.DataFrame({"user": ids, "item": "b"}))) == labels
    assert get_users(model.forget(ids[:1])) == labels[1:]
