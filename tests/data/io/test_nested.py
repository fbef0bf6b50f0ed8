import json
import random
from collections import Counter

import dask
import dask.dataframe as dd
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers.event_data import get_cells

import daskhoals as dh
from daskhoals.data.reindexing import read_with_schema

SOURCES = ["json", "parquet", "pandas", "pandas_arrow", "arrow", "polars", "dask"]


@pytest.fixture(params=SOURCES)
def read_records(request, tmp_path):
    def read_records(records, **options):
        path, table = tmp_path / "log", pa.Table.from_pylist(records)
        match request.param:
            case "json":
                path.write_text("\n".join(map(json.dumps, records)))
                return dh.read_json(path, **options)
            case "parquet":
                pq.write_table(table, path)
                return dh.read_parquet(path, **options)
            case "pandas":
                table = pd.DataFrame(records)
            case "pandas_arrow":
                table = table.to_pandas(types_mapper=pd.ArrowDtype)
            case "polars":
                table = pl.from_arrow(table).lazy()
            case "dask":
                with dask.config.set({"dataframe.convert-string": False}):
                    table = dd.from_pandas(table.to_pandas(), npartitions=2)
        return dh.from_dataframe(table, **options)

    return read_records


def test_nested_fields_match_a_python_loop(read_records):
    rng = random.Random(0)
    records = [
        {
            "visitor": {"id": rng.randrange(5)},
            "name": rng.choice(["view", "buy"]),
            "items": [
                {"product": {"sku": rng.choice(["007", "a", "b"])}, "quantity": rng.randint(1, 3)}
                for _ in range(rng.randrange(4))
            ],
        }
        for _ in range(40)
    ]
    expected = Counter()
    for record in records:
        for item in record["items"]:
            key = record["visitor"]["id"], item["product"]["sku"], record["name"]
            expected[key] += item["quantity"]
    options = {"user": "visitor.ID", "item": "items.product.sku", "value": "items.quantity"}
    empty_count = sum(not record["items"] for record in records)
    with pytest.warns(UserWarning, match=f"Dropped {empty_count} rows"):
        assert get_cells(read_records(records, context="name", **options)) == expected


def test_a_list_gives_one_event_for_each_element(read_records):
    records = [{"user": 1, "item": ["a", "b"]}, {"user": 2, "item": ["b", "b"]}]
    assert get_cells(read_records(records)) == {(1, "a"): 1, (1, "b"): 1, (2, "b"): 2}


def test_invalid_selections_are_rejected(read_records):
    records = [{"user": 1, "items": [{"sku": "a"}, {"sku": "b"}], "tags": ["x", "y", "z"]}] * 2
    with pytest.raises(dh.InputError, match=r"such as 'items\.sku'"):
        read_records(records, item="items")
    with pytest.raises(dh.InputError, match="different lengths"):
        read_records(records, item="items.sku", context="tags")
    with pytest.raises(dh.InputError, match=r"items\.name"):
        read_records(records, item="items.name")


def test_lists_that_dask_converted_to_text_are_rejected():
    frame = dd.from_pandas(pd.DataFrame({"user": [1], "item": [["a", "b"]]}), npartitions=1)
    with pytest.raises(dh.InputError, match="convert-string"):
        dh.from_dataframe(frame)


def create_dask_frame(records):
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_pandas(pd.DataFrame(records), npartitions=1)


@pytest.mark.parametrize(
    "create_table", [pd.DataFrame, pa.Table.from_pylist, pl.DataFrame, create_dask_frame]
)
def test_new_events_are_read_with_the_nested_fields_of_the_fit(create_table):
    table = create_table([{"user": 1, "items": [{"sku": "a", "count": 3}], "at": {"s": 10**9}}])
    tensor = dh.from_dataframe(table, item="items.sku", value="items.count", time="at.s")
    pd.testing.assert_frame_equal(
        read_with_schema(tensor.schema, table).to_pandas(), tensor.to_pandas()
    )
