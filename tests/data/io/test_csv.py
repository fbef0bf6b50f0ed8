import bz2
import csv
import gzip
import io
import json
import lzma
import random
import tempfile
import zipfile
from collections import Counter

import fsspec
import pandas as pd
import pytest
from helpers.event_data import get_cells

import daskhoals as dh
from daskhoals.data.io import text_chunks

PLAIN = 'user,item,action,value\nu1,007,view,1.5\nu1,café,buy,2\nu2,"a,b",view,3\n'
CELLS = {("u1", "007", "view"): 1.5, ("u1", "café", "buy"): 2, ("u2", "a,b", "view"): 3}
HEADER, BODY = PLAIN.split("\n", 1)
ROWS = "".join(f"{user},1,view,1\n" for user in range(1, 50_001))


def replace_separator(sep):
    return PLAIN.replace(",", sep).replace(f'"a{sep}b"', '"a,b"')


@pytest.fixture
def read_content(tmp_path):
    def read_content(content, name="log.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return dh.read_csv(path, **{"context": "action", "value": "value"} | options)

    return read_content


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("content", "options"),
    [
        *((replace_separator(sep), {}) for sep in [",", ";", "\t", "|", ", "]),
        *((replace_separator(sep), {"sep": sep}) for sep in ["::", " "]),
        ("\ufeff" + PLAIN, {}),
        (PLAIN.replace("\n", "\r\n"), {}),
        (PLAIN.rstrip(), {}),
        ("USER, Item ,Action,VALUE\n" + BODY, {}),
        (PLAIN.replace("\nu2", "\n\n,,,\nu2") + "\n\n", {}),
        (PLAIN.replace("\nu2", f"\n{HEADER}\nu2"), {}),
        ("March events\n\n" + PLAIN, {}),
        ("sep=;\n" + replace_separator(";"), {}),
        ("March events,,,\n" + PLAIN, {"skip": 1}),
        (BODY, {"names": ["user", "item", "action", "value"]}),
        (BODY, {"header": False, "user": 0, "item": 1, "context": 2, "value": 3}),
        ("a,b,c,d\n" + BODY, {"header": 0, "names": ["user", "item", "action", "value"]}),
        (replace_separator(";").replace("1.5", "1,5"), {"decimal": ","}),
        (PLAIN.encode("latin-1"), {"encoding": "latin1"}),
        (PLAIN.encode("utf-16"), {"encoding": "utf-16"}),
        (gzip.compress(PLAIN.encode(), mtime=0), {"name": "log.csv.gz"}),
        (bz2.compress(PLAIN.encode()), {"name": "log.csv.bz2"}),
        (PLAIN, {"name": "log[1].csv"}),
        (lzma.compress(PLAIN.encode()), {"name": "log.csv.xz"}),
        ("Report,,,\nMarch,2024,,\n,,,\n" + PLAIN, {}),
        (PLAIN.replace("\n", "\r", 1).replace("\n", "\r\n", 1), {}),
        (PLAIN.replace("\nu2", "\n   \n\t\nu2"), {}),
        (PLAIN.replace("\nu2", '\n\ufeff"USER", Item ,Action,VALUE\nu2'), {}),
        (PLAIN.replace('"', "'"), {"quotechar": "'"}),
        (PLAIN.replace("\n", ",\udce9\n").encode(errors="surrogateescape"), {}),
        (PLAIN.replace('"a,b"', ' "a,b" '), {}),
        (PLAIN.encode("cp500"), {"encoding": "cp500"}),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else "",
)
def test_common_csv_dialects_are_read(read_content, content, options):
    assert get_cells(read_content(content, **options)) == CELLS


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (replace_separator("::"), {}, "sep="),
        *(
            (f"{row}\n{PLAIN}", {}, "above its header.*skip=")
            for row in ["u,a,,1", ",a,view,1", "u,a,view,"]
        ),
        ("x" * (9 << 20) + "\n" + PLAIN, {"skip": 1}, "Line 1 .*longer than 2 MB"),
        ('{"user": 1, "item": 2}\n', {}, "dh.read_json"),
        (PLAIN, {"escapechar": '"'}, "escapechar="),
        (BODY + PLAIN, {}, "above its header.*skip="),
        ("user,item\n" + "1,2\n" * 1500 + PLAIN, {}, "no column 'action'"),
        ("user,item\n" + "1,2\n" * 1500 + PLAIN, {"context": (), "value": None}, "Line 1502 "),
        (PLAIN + "item,user,action,value\n", {}, "Line 5 .*header that differs"),
        (PLAIN + "day,User,Item,shop\n", {}, "Line 5 .*header that differs"),
        (PLAIN + " " * (3 << 20) + "\n" + BODY, {}, "Line 5 .*longer than 2 MB"),
        (PLAIN + "3 rows exported", {}, "Line 5 .*'3 rows exported'"),
        (PLAIN + '1,"a" b,view,1', {}, "Line 5 .*quotechar=None"),
        (PLAIN + "1," + "x" * (3 << 20) + ",view,1\n", {}, "Line 5 .*longer than 2 MB"),
        (PLAIN.replace("1.5", '"1,250"'), {}, "thousands=',' .* 1250.*decimal=',' .* 1.250"),
        (PLAIN.replace("1.5", '"1,25"'), {"thousands": ","}, "'1,25' in line 2"),
        (PLAIN, {"thousands": ",", "decimal": ","}, "must be one of"),
        (PLAIN.encode("utf-16"), {}, "encoding="),
        (PLAIN.encode() + b"1,\x81,view,1\n", {"encoding": "cp1252"}, "line 5 .*not cp1252"),
        (BODY, {}, "header=False"),
        (BODY, {"user": 0, "item": 1, "context": 2, "value": 3}, "header=True or header=False"),
        (BODY, {"names": ["user", "item"]}, "2 names"),
        (PLAIN.encode("latin-1"), {}, "encoding="),
        (PLAIN, {"encoding": "base64"}, "encoding="),
        (replace_separator(";").replace("1.5", "1,5"), {}, "'1,5' in line 2.*decimal=','"),
        (replace_separator(";"), {"decimal": ","}, "'1.5' in line 2"),
        (replace_separator(";").replace("1.5", "1.500"), {}, "thousands='.'"),
        (PLAIN.replace(",2", ",five"), {}, "'value' holds 'five' in line 3"),
        (PLAIN.replace(",2", ",-inf"), {}, "'value' holds -inf in line 3"),
        (PLAIN.replace(",2", ",2,9"), {}, "Line 3 .*not have 4 fields"),
        (PLAIN.replace(",2", ""), {}, "Line 3 .*not have 4 fields"),
        ("1,2\n3,4,5\n6,7,8\n", {"names": ["user", "item", "action"], "value": None}, "3 names"),
        (PLAIN + ROWS + "1,2\n", {}, "Line 50005 .*'1,2'"),
        (PLAIN + ROWS + '1,"2,view,1\n3,4,view,1\n', {}, "Line 50005 .*not closed"),
        (gzip.compress((PLAIN + ROWS).encode())[:-99], {"name": "cut.csv.gz"}, "is complete"),
        (HEADER + "\n", {}, "no rows"),
        ("", {}, "no rows"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_error_message_names_the_fix(read_content, content, options, message):
    with pytest.raises(dh.InputError, match=message):
        read_content(content, **options)


@pytest.mark.parametrize(
    ("items", "labels"),
    [
        (["007", "7", "07"], ["007", "07", "7"]),
        (["7", "12", "0", "-5"], [-5, 0, 7, 12]),
        *(([odd, "7"], sorted([odd, "7"])) for odd in ["1:", "12345678/", "x12345678", "1é"]),
        ([str(10**n - 1) for n in range(17)], [10**n - 1 for n in range(17)]),
        (["1234567890123456", "12345678", "123456789"], [12345678, 123456789, 1234567890123456]),
        (["9007199254740993", "9007199254740992"], [9007199254740992, 9007199254740993]),
        *(([odd, "7"], sorted([odd, "7"])) for odd in ["+7", "0x7", "-0", "9" * 20]),
    ],
)
def test_ids_become_integers_only_if_lossless(read_content, items, labels):
    tensor = read_content(HEADER + "".join(f"\nu,{item},buy,1" for item in items))
    assert tensor.labels["item"].tolist() == labels


@pytest.mark.parametrize("chunk_bytes", [1 << 16, 1 << 20])
def test_string_id_in_a_later_chunk_makes_all_ids_strings(read_content, monkeypatch, chunk_bytes):
    monkeypatch.setattr(text_chunks, "BLOCK_LENGTH", chunk_bytes // 8)
    users = read_content(f'{HEADER}\n{ROWS}"x9",1,view,1\n').labels["user"]
    assert users.tolist() == sorted([*map(str, range(1, 50_001)), "x9"])


def test_options_resolve_ambiguous_input(read_content):
    content = "user;item;action;value;day\nu;a;NA;1.500;45352\nu;b;buy;2;45352.5\n"
    assert list(get_cells(read_content(content, decimal=".")).values()) == [1.5, 2]
    assert (
        get_cells(read_content(content, decimal=",", na_values="NA"))["u", "a", "(missing)"] == 1500
    )
    with pytest.raises(dh.InputError, match="time_format='excel'"):
        read_content(content, value=None, time="day")
    times = read_content(content, value=None, time="day", time_format="excel").to_pandas().day
    assert times.tolist() == [pd.Timestamp("2024-03-01T00Z"), pd.Timestamp("2024-03-01T12Z")]


def test_globs_directories_and_fsspec_urls_are_read(tmp_path):
    directory = tmp_path / "user=nobody"
    directory.mkdir()
    files = {"a.csv": "user,item\n1,7\n", "b.csv": "item;user\n07;2\n", "c.csv": "", "_OK": "x"}
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for name, content in files.items():
            (directory / name).write_text(content)
            archive.writestr(name, content)
            fsspec.filesystem("memory").pipe(f"{tmp_path}/{name}", content.encode())
    for path in (
        directory,
        directory / "*.csv",
        [directory / "b.csv", *[directory / "a.csv"] * 20],
        f"memory://{tmp_path}/*.csv",
        f"zip://*.csv::{tmp_path}/all.zip",
    ):
        assert get_cells(dh.read_csv(path)) == {(1, "7"): 1, (2, "07"): 1}
    with pytest.raises(dh.InputError, match="zip://"):
        dh.read_csv(tmp_path / "all.zip")
    with pytest.raises(dh.InputError, match="No file matches"):
        dh.read_csv(directory / "*.tsv")


@pytest.mark.parametrize(
    ("name", "sep", "options"),
    [
        ("depaulmovie_ratings.txt", ",", {"context": ["Time", "Location"], "rating": "rating"}),
        ("hoals_smallEcommerce.csv", ";", {"value": ["nPPview", "nATC", "nConv"]}),
        ("ml_latest_small_ratings.csv", ",", {"rating": "rating", "time": "timestamp"}),
        ("movietweetings_ratings.dat", "::", {"sep": "::", "header": False, "rating": 2}),
        ("taobao_buy_test.txt", "\t", {"header": False}),
        ("xmarket_in_5core.txt", " ", {"sep": " ", "rating": "rate", "time": "date"}),
    ],
)
def test_real_files_load_with_every_id_as_written(shared_data, name, sep, options):
    path = shared_data / "raw" / name
    lines = path.read_text().replace('"', "").splitlines()[options.get("header", True) :]
    cells = get_cells(dh.read_csv(path, 0, 1, **options))
    assert {(str(key[0]), str(key[1])) for key in cells} == {
        tuple(line.split(sep)[:2]) for line in lines
    }


def test_stray_quotes_never_merge_rows(read_content):
    content = 'user\titem\n1\t"Heroes\n2\tb\n3\tc\n4\t12"\n'
    options = {"context": (), "value": None}
    with pytest.raises(dh.InputError, match=r"Line 2 .*quotechar=None.*multiline=True"):
        read_content(content, **options)
    cells = get_cells(read_content(content, quotechar=None, **options))
    assert list(cells) == [(1, '"Heroes'), (2, "b"), (3, "c"), (4, '12"')]
    assert read_content(content, multiline=True, **options).nnz == 1
    assert read_content('user,item,review\n1,2,"Good.\nShort, cheap, fun."\n', **options).nnz == 1


@pytest.mark.parametrize(
    ("field", "escapechar", "expected"),
    [
        (r'"12\""', "\\", '12"'),
        (r'"a \"b\", c"', "\\", 'a "b", c'),
        (r'"a\",b"', "\\", 'a",b'),
        (r'"AC\\DC, live"', "\\", r"AC\DC, live"),
        (r"a\b", "\\", r"a\b"),
        (r'"C:\dir\"', None, "C:\\dir\\"),
        (r'"AC\\DC, live"', None, r"AC\\DC, live"),
        ('"12"""', None, '12"'),
    ],
)
def test_escapechar_selects_the_escape(read_content, field, escapechar, expected):
    content = f"{HEADER}\n" + f"1,{field},buy,1\n" * 3
    assert get_cells(read_content(content, escapechar=escapechar)) == {(1, expected, "buy"): 3}
    if escapechar and '"' in expected:
        with pytest.raises(dh.InputError, match=r"Line 2 .*escapechar="):
            read_content(content)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("1,250.5", {"thousands": ","}),
        ("1.250,5", {"thousands": "."}),
        ("1\xa0250,5", {"thousands": " ", "decimal": ","}),
        ("1'250.5", {"thousands": "'"}),
    ],
)
def test_thousands_separators(read_content, text, options):
    tensor = read_content(f'{HEADER}\n1,1,buy,"{text}"\n1,2,buy,30\n', **options)
    assert list(get_cells(tensor).values()) == [1250.5, 30]


def test_any_codec_is_streamed_without_temporary_files(read_content, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    content = gzip.compress(f"{HEADER}\n1,5 €,buy,1\n".encode("cp1252"))
    assert get_cells(read_content(content, "log.csv.gz", encoding="cp1252")) == {
        (1, "5 €", "buy"): 1
    }


def test_a_row_with_only_unused_fields_is_a_counted_drop(read_content):
    with pytest.warns(UserWarning, match="Dropped 1 rows"):
        read_content("user,item,note\n1,2,a\n,,b\n,,\n", context=(), value=None)


@pytest.mark.parametrize("seed", range(12))
def test_random_files_match_the_csv_module_at_any_chunk_size(read_content, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(text_chunks, "BLOCK_LENGTH", rng.choice([1, 8, 40, 1 << 20]))
    separator, stream, expected = rng.choice(",;\t|"), io.StringIO(newline=""), Counter()
    stream.write(HEADER.replace(",", separator) + "\n")
    for _ in range(40):
        item = "x" + "".join(rng.choices('ab é€",;\t\r\n', k=rng.randrange(12))) + "y"
        row = rng.randrange(10 ** rng.randrange(1, 18)), item, "buy"
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        ending = rng.choice(["\n", "\r\n", "\r"])
        csv.writer(stream, delimiter=separator, quoting=quoting, lineterminator=ending).writerow(
            [*row, 2]
        )
        expected[row] += 2
    content = stream.getvalue()
    assert get_cells(read_content(content, multiline=True)) == expected
    with pytest.raises(dh.InputError, match=f"Line {len(content.splitlines()) + 1} "):
        read_content(content + "footer", multiline=True)


def test_carriage_returns_end_lines_across_chunks(read_content, monkeypatch):
    monkeypatch.setattr(text_chunks, "BLOCK_LENGTH", 1 << 13)
    monkeypatch.setattr(text_chunks, "MAX_LINE_LENGTH", 1 << 13)
    assert read_content(HEADER + "\n" + ROWS.replace("\n", "\r")).nnz == 50_000


@pytest.mark.parametrize("marker", [r"\N", "NULL", "#N/A", "None"])
def test_a_missing_marker_among_integer_ids_needs_na_values(read_content, marker):
    content = f"{HEADER}\n1,a,buy,1\n{marker},b,buy,1\n"
    with pytest.raises(dh.InputError, match=r"among numeric IDs.*na_values="):
        read_content(content)
    with pytest.warns(UserWarning, match="Dropped 1 rows"):
        assert get_cells(read_content(content, na_values=marker)) == {(1, "a", "buy"): 1}
    assert read_content(content, na_values=[]).shape[0] == 2
    assert marker in read_content(content.replace("\n1,", "\nann,")).labels["user"]


def test_rows_that_resemble_errors_are_read(read_content):
    stream = io.StringIO()
    payload = json.dumps({"size": '27"', "tags": ["a", "b"], "name": 'TV 27", black'}, indent=2)
    rows = [["user", "item", "x", "y"], [1, "a", "user", "item"], [2, "b", "c", payload]]
    csv.writer(stream).writerows(rows)
    tensor = read_content(stream.getvalue(), context="y", value=None)
    assert get_cells(tensor) == {(1, "a", "item"): 1, (2, "b", payload): 1}


def test_line_numbers_count_blank_lines_headers_and_quoted_line_breaks(read_content):
    content = f'Title\n{HEADER}\n\n1,"a\nb",buy,1\n,,,\n{HEADER}\n2,c,buy,many\n'
    with pytest.raises(dh.InputError, match="'many' in line 8 "):
        read_content(content)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (["1,a,1.500", "2,b,3"], {"value": "x"}, "thousands="),
        (["1,a,1", "NULL,b,1"], {}, "na_values="),
        (["1,a,45352.5", "2,b,0"], {"time": "x"}, "time_format='excel'"),
        (["1,a,25/03/2024", "2,b,03/25/2024"], {"time": "x"}, "time_format="),
        (["1,a,01/03/2024", "2,b,2024-03-25"], {"time": "x"}, "time_format="),
        (["1,a,1.70929E+12", "2,b,1709290000123"], {"time": "x"}, "line 2 .*rounded"),
        (['1,"AC\\\\DC, live",1', '2,"a \\"b\\"",1'], {}, "escapechar="),
        (["1,a,1.500", "2,b,3", "3,c,0.5"], {"value": "x"}, None),
        (["1,a,01.03.2024", "2,b,25.03.2024"], {"time": "x"}, None),
        (["1,a,03/01/2024", "2,b,03/25/2024"], {"time": "x"}, None),
    ],
)
def test_checks_do_not_depend_on_the_split_into_files(tmp_path, rows, options, message):
    (tmp_path / "all.csv").write_text("\n".join(["user,item,x", *rows]))
    for index, row in enumerate(rows):
        (tmp_path / f"part{index}.csv").write_text(f"user,item,x\n{row}")
    paths = tmp_path / "all.csv", tmp_path / "part*.csv"
    if message is None:
        pd.testing.assert_frame_equal(*(dh.read_csv(path, **options).to_pandas() for path in paths))
        return
    for path in paths:
        with pytest.raises(dh.InputError, match=message):
            dh.read_csv(path, **options)


@pytest.mark.parametrize(("codec", "extension"), [(bz2, "bz2"), (lzma, "xz"), (gzip, "gz")])
def test_a_corrupt_second_stream_is_an_error(read_content, codec, extension):
    first, second = codec.compress(PLAIN.encode()), codec.compress(b"u3,x,view,1\n")
    assert read_content(first + second, f"log.csv.{extension}").nnz == 4
    with pytest.raises(dh.InputError, match="is complete"):
        read_content(first + b"?" + second[1:], f"log.csv.{extension}")


@pytest.mark.parametrize("seed", range(6))
def test_random_spark_files_give_the_values_that_were_written(read_content, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(text_chunks, "BLOCK_LENGTH", rng.choice([1, 40, 1 << 20]))
    separator = rng.choice([",", "::", "¦", " "])
    items = ["x" + "".join(rng.choices('a\\"\n:,¦ ', k=6)) + "y" for _ in range(30)]
    escaped = [item.replace("\\", "\\\\").replace('"', '\\"') for item in items]
    rows = [HEADER.split(","), *(["1", f'"{item}"', "buy", "1"] for item in escaped), [""] * 4]
    content = "\n".join(map(separator.join, rows))
    tensor = read_content(content, sep=separator, escapechar="\\", multiline=True)
    assert get_cells(tensor) == Counter((1, item, "buy") for item in items)
