import gzip
import json

import pandas as pd
import pytest
from helpers.event_data import get_cells

import daskhoals as dh
from daskhoals.data.io import json_lines

ROW = '{"user": 1, "item": "a"}\n'


@pytest.fixture
def read_content(tmp_path):
    def read_content(content, **options):
        path = tmp_path / "log.jsonl.gz"
        path.write_bytes(gzip.compress(content.encode(errors="surrogateescape")))
        return dh.read_json(path, **options)

    return read_content


def test_arrow_reads_an_export_whose_other_fields_change_type(read_content, monkeypatch):
    monkeypatch.setattr(json_lines, "select_object_field", None)  # The line-by-line parser.
    records = [
        {"userId": "007", "at": "2024-03-01T10:00:00Z", "properties": {"sku": 5, "size": size}}
        for size in [42, "XL", ["a"]] * 50
    ]
    records[-1]["context"] = {"device": "phone"}
    tensor = read_content(
        "\ufeff" + "\r\n\r\n".join(map(json.dumps, records)),
        user="userId",
        item="properties.sku",
        context=["context.device", "at.hour"],
        time="at",
        timezone="Europe/Paris",
    )
    assert get_cells(tensor) == {("007", 5, "(missing)", 11): 149, ("007", 5, "phone", 11): 1}


@pytest.mark.parametrize(
    ("last_user", "expected"),
    [('"1"', ["1"]), ("1.0", ["1"]), (2**64 - 1, ["1", str(2**64 - 1)]), ("[2, 3]", [1, 2, 3])],
)
def test_ids_that_change_type_are_kept_exactly(read_content, last_user, expected):
    tensor = read_content(ROW * 200 + f'{{"user": {last_user}, "item": "a"}}')
    assert tensor.labels["user"].tolist() == expected


def test_files_equal_the_frame_that_wrote_them(tmp_path):
    log = dh.shop_log(20, 10, 5).compute()
    log[::2].to_json(tmp_path / "0.json", orient="records", lines=True, date_format="iso")
    log[1::2].to_json(tmp_path / "1.json", orient="records", lines=True, date_format="iso")
    (tmp_path / "2.json").touch()
    options = {"context": "action", "time": "time"}
    pd.testing.assert_frame_equal(
        dh.read_json(tmp_path, **options).to_pandas(), dh.from_dataframe(log, **options).to_pandas()
    )


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (ROW * 200 + '\n{"user": 2, "it', {}, "Line 202 .*not a JSON object"),
        (f"[{ROW.strip()}]", {}, "Line 1 .*one object on each line"),
        (ROW + '\n{"user": 1, "item": "a", "n": "many"}', {"value": "n"}, "'many' in line 3 "),
        (ROW, {"context": "device"}, r"No line has a value for 'device'.*\['user', 'item'\]"),
        (ROW + '{"user": "NULL", "item": "a"}', {}, "na_values="),
        (ROW.replace('"a"', '"\udce9"'), {}, "encoding="),
        (ROW, {"user": 0}, "pass names"),
        ("\n", {}, "no rows"),
    ],
    ids=lambda value: "",
)
def test_error_message_names_the_fix(read_content, content, options, message):
    with pytest.raises(dh.InputError, match=message):
        read_content(content, **options)


def test_na_values_are_missing(read_content):
    with pytest.warns(UserWarning, match="Dropped 2 rows"):
        tensor = read_content(ROW + '{"user": 0, "item": "b"}\n{"item": "c"}', na_values=["0"])
    assert get_cells(tensor) == {(1, "a"): 1}
