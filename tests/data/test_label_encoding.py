import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers.event_data import (
    compute_expected_cells,
    create_event_frame,
    get_cells,
    make_random_log,
)

import daskhoals as dh
from daskhoals.data import Vocabulary, reindexing
from daskhoals.data.ids import get_text_offsets
from daskhoals.data.label_encoding import get_text_bytes
from daskhoals.data.string_factorize import factorize_strings
from daskhoals.kernels import block_construction


@pytest.mark.parametrize("seed", range(3))
def test_factorize_strings_matches_dict(seed):
    rng = np.random.default_rng(seed)
    # Long shared prefixes and trailing zero bytes are what a digest could confuse.
    strings = [
        "p" * rng.integers(30) + "".join(["\0", "a", "é"][i] for i in rng.integers(3, size=size))
        for size in rng.integers(6, size=6000)
    ]
    strings += ["x", ""]
    column = pa.array(["skipped", *strings], pa.large_string())[1:]
    codes, first_rows = factorize_strings(get_text_offsets(column), get_text_bytes(column))
    numbers = {}
    assert codes.tolist() == [numbers.setdefault(string, len(numbers)) for string in strings]
    assert [strings[row] for row in first_rows] == list(numbers)


@pytest.mark.parametrize("largest", [5, 2**27 - 1, 2**31 - 1])
def test_events_are_sorted_whether_or_not_their_codes_fit_one_key(largest):
    rng = np.random.default_rng(0)
    users = rng.integers(3, 9, 200).astype(np.int32)
    contexts, items = rng.choice([0, 1, largest], (2, 200)).astype(np.int32)
    values = np.arange(200, dtype=np.float32)
    cells = block_construction.sort_events_into_block(
        [block_construction.Events(users, contexts, items, values)], 2, 10
    )
    actual = list(zip(cells.compute_row_indices() + 2, cells.contexts, cells.items, cells.values))
    assert [row[:3] for row in actual] == sorted(zip(users, contexts, items))
    assert set(actual) == set(zip(users, contexts, items, values))


@pytest.mark.parametrize("repeats", [1, 100])
@pytest.mark.parametrize(
    ("labels", "ids", "codes"),
    [
        ([7, 12], ["7", "007", "x", "12", ""], [0, -1, -1, 1, -1]),
        ([7, 12], [12, 8, 2**62], [1, -1, -1]),
        ([7, 12], [7.0, 7.5, np.nan], [0, -1, -1]),
        ([7, 12], [7, "12", None, 2**70], [0, 1, -1, -1]),
        ([2**53, 2**53 + 1], [2**53 + 1, None], [1, -1]),
        (["007", "7"], [7, 8], [1, -1]),
        (["(missing)", "a"], [None, "", "a"], [0, 0, 1]),
        ([False, True], [True], [1]),
    ],
)
def test_ids_match_by_canonical_string(labels, ids, codes, repeats):
    assert Vocabulary(pd.Index(labels)).get_codes(ids * repeats).tolist() == codes * repeats


def test_merging_new_events_equals_reading_them_all():
    log = make_random_log()
    added = create_event_frame([(-99, 1, "buy", 2.0), (0, -1, "add", 1.0), (0, 1, "view", 5.0)])
    old = dh.from_dataframe(log, context="action", rating="value")
    new = reindexing.read_with_schema(old.schema, added.astype({"user": str}))
    merged = reindexing.merge_labels(old.labels, old.combinations, new)
    sources = [(old.gather_cells(), merged.old), (new.gather_cells(), merged.new)]
    cells = reindexing.merge_cells(sources, len(merged.labels["user"]))

    combined = dh.from_dataframe(pd.concat([log, added]), context="action", rating="value")
    assert all(merged.labels[dim].equals(combined.labels[dim]) for dim in combined.dims)
    for actual, expected in zip(cells[:6], combined.gather_cells()):
        np.testing.assert_allclose(actual, expected, 1e-6)


def test_new_events_are_read_with_the_old_bins_and_may_lack_amounts():
    log = make_random_log()
    old = dh.from_dataframe(log, context="time.bins(4)", value="value")
    late = log.nlargest(3, "time").drop(columns="value").assign(bin=3, value=1)
    new = reindexing.read_with_schema(old.schema, late.drop(columns=["bin", "value"]))
    assert get_cells(new) == compute_expected_cells(late, dims=old.dims)
    assert list(reindexing.get_context_columns(old.schema, late[["time"]])["bin"]) == [3] * 3
    with pytest.raises(dh.InputError, match="same options"):
        reindexing.read_with_schema(old.schema, dh.from_dataframe(log))
