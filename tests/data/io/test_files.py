import fsspec
import pytest
from helpers.event_data import get_cells

import daskhoals as dh


def write_files(root, *names):
    for name in names:
        with fsspec.open(f"{root}/{name}", "w", auto_mkdir=True) as stream:
            stream.write("user,item\n1,2\n")


@pytest.mark.parametrize("protocol", ["", "memory://"])
@pytest.mark.parametrize(
    ("marker", "name"),
    [
        ("_delta_log/0.json", "Delta Lake"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
    ],
)
def test_table_formats_are_rejected(tmp_path, protocol, marker, name):
    root = f"{protocol}{tmp_path}"
    write_files(f"{root}/table", marker, "data/day=1/0.parquet")
    for suffix in "", "/table", "/table/data/day=1", "/table/**/*.parquet":
        with pytest.raises(dh.InputError, match=f"{name} format.*from_dataframe"):
            dh.read_parquet(root + suffix)


@pytest.mark.parametrize("protocol", ["", "memory://"])
def test_a_glob_skips_what_a_directory_read_skips(tmp_path, protocol):
    root = f"{protocol}{tmp_path}/.cache"
    write_files(root, "a.csv", ".ipynb_checkpoints/a.csv", "_SUCCESS", "_temporary/0/a.csv")
    for suffix in "", "/*", "/**", "/**/*.csv", "/_temp*/*/a.csv":
        assert get_cells(dh.read_csv(root + suffix)) == {(1, 2): 1}


def test_linked_directories_are_read_once(tmp_path):
    write_files(tmp_path, "log/day=1/a.csv", "archive/a.csv")
    for link, target in [("day=2", "archive"), ("latest", "log/day=1"), ("day=1/parent", "log")]:
        (tmp_path / "log" / link).symlink_to(tmp_path / target)
    for pattern in "log", "log/*", "log/*/*.csv", "log/**/*.csv":
        assert get_cells(dh.read_csv(tmp_path / pattern)) == {(1, 2): 2}
