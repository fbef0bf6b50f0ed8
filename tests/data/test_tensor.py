import numpy as np
import pandas as pd
import pytest
from helpers.event_data import (
    compute_expected_cells,
    create_event_frame,
    get_cells,
    make_random_log,
)

import daskhoals as dh
from daskhoals.data import cap_values, drop_rare_items, scale_values


@pytest.fixture(params=[None, "time"])
def read_options(request):
    return {"context": "action", "time": request.param, "npartitions": 4}


def test_select_and_flatten_match_the_filtered_and_regrouped_log(read_options):
    log = make_random_log()
    tensor = dh.from_dataframe(log, rating="value", **read_options)
    selected = tensor.select(action=["view", "buy"])
    assert selected.shape == (*tensor.shape[:2], 2)
    assert get_cells(selected) == pytest.approx(
        compute_expected_cells(log[log.action != "cart"], "mean")
    )
    pairs = compute_expected_cells(log, "mean", ["user", "item"])
    assert get_cells(tensor.flatten()) == pytest.approx(pairs)
    with pytest.raises(dh.InputError, match=r"'gift'.*\['buy', 'cart', 'view'\]"):
        tensor.select(action="gift")
    with pytest.raises(dh.InputError, match="'mood' is not a context mode"):
        tensor.flatten("mood")


def test_flatten_can_keep_some_modes():
    log = make_random_log()
    tensor = dh.from_dataframe(log, context=["time.weekday", "action"], value="value")
    assert get_cells(tensor.flatten("weekday")) == compute_expected_cells(log)


def test_the_papers_preprocessing_matches_pandas(read_options):
    log, limits = make_random_log(), {"view": 12, "cart": 6, "buy": 100}
    tensor = drop_rare_items(dh.from_dataframe(log, value="value", **read_options), 12)
    tensor = scale_values(cap_values(tensor, {"action": limits}))

    filtered = log[log.groupby("item").user.transform("nunique") >= 12]
    assert 0 < filtered.item.nunique() < log.item.nunique()
    cells = filtered.groupby(["user", "item", "action"], as_index=False).value.sum()
    cells["value"] = cells.value.clip(upper=cells.action.map(limits))
    cells["value"] *= 10 / cells.groupby("action").value.transform("max")
    assert get_cells(tensor) == pytest.approx(compute_expected_cells(cells), 1e-5)
    assert tensor.shape == (filtered.user.nunique(), filtered.item.nunique(), 3)


def test_empty_users_and_partitions_are_dropped():
    frame = create_event_frame(
        [(0, "x"), (1, "a"), (2, "y"), (3, "a"), (3, "z"), (4, "w")], "user item"
    )
    tensor = dh.from_dataframe(frame, npartitions=5)
    assert get_cells(drop_rare_items(tensor, 2)) == {(1, "a"): 1, (3, "a"): 1}
    for call, message in [
        (lambda: drop_rare_items(tensor, 3), "has 2 users"),
        (lambda: cap_values(tensor, -1), "positive number"),
        (lambda: cap_values(tensor, {"buy": 1}), "by mode and level"),
        (lambda: scale_values(frame), "Expected a Tensor"),
    ]:
        with pytest.raises(dh.InputError, match=message):
            call()


def test_repr_shows_shape_and_html_escapes_labels():
    frame = pd.DataFrame({"<u>": ["<script>"], "item": ["a&b"], "<i>": [1]})
    tensor = dh.from_dataframe(frame, "<u>", value="<i>")
    assert "1 x 1, 1 cells" in repr(tensor)
    html = tensor._repr_html_()
    assert "&lt;script&gt;" in html
    assert not any(raw in html for raw in ("<script>", "<u>", "<i>", "a&b"))


def test_shop_log_depends_on_seed_but_not_on_npartitions():
    logs = [
        dh.shop_log(3000, seed=seed, npartitions=n).compute().reset_index(drop=True)
        for seed, n in [(0, 1), (0, 7), (1, 1)]
    ]
    pd.testing.assert_frame_equal(logs[0], logs[1])
    assert not logs[0].equals(logs[2])
    with pytest.raises(dh.InputError, match="events_per_user"):
        dh.shop_log(10**9, events_per_user=10**5)


def test_shop_log_has_funnel_skew_and_low_rank_structure():
    log = dh.shop_log(n_actions=4).compute()
    assert len(log) / 2000 == pytest.approx(40, rel=0.1)
    pairs = {name: set(zip(rows.user, rows.item)) for name, rows in log.groupby("action")}
    assert pairs["buy"] < pairs["cart"] < pairs["view"] > pairs["wish"]
    for column in ("user", "item"):
        counts = log[column].value_counts()
        assert counts.iloc[0] > 4 * counts.median()

    def compute_fifth_eigenvalue(log):
        seen = np.zeros((2000, 500))
        seen[log.user, log.item] = 1
        return np.linalg.eigvalsh(seen.T @ seen)[-5]

    log = log.drop_duplicates(["user", "item"])
    assert compute_fifth_eigenvalue(log) > 2 * compute_fifth_eigenvalue(
        log.assign(item=log.item.sample(frac=1, random_state=0).values)
    )
