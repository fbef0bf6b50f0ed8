"""The reader and the solver of short sessions, against the general path of ``recommend_from``."""

import warnings
from functools import cache

import numpy as np
import pandas as pd
import pytest

import daskhoals as dh
from daskhoals.als.kernels import fold_in as fold_in_solver
from daskhoals.serving import fold_in
from daskhoals.serving.session import read_session

CASES = {
    "matrix": ({}, {"value": "amount"}),
    "time_aware": ({}, {"context": ["action", "time.weekend"], "time": "time"}),
    "ordered_rows": ({}, {"context": "action", "time": "time"}),
    "decayed_cp": (
        {"half_life": "20D", "decomposition": "cp", "use_time": False},
        {"context": ["action", "time.bins(3)"], "time": "time", "timezone": "Asia/Tokyo"},
    ),
    "ratings": ({}, {"context": "action", "rating": "amount"}),
}
VARIANTS = {
    "known_user": lambda rows: rows.assign(user=3),
    "text_ids": lambda rows: rows.assign(user="new", item=rows["item"].astype(str)),
    "unknown_items": lambda rows: rows.assign(item=rows["item"] + 25),
    "no_known_item": lambda rows: rows.assign(item=-5),
    "no_time": lambda rows: rows.assign(user=3).drop(columns="time"),
    "no_amount": lambda rows: rows.drop(columns="amount"),
    "naive_times": lambda rows: rows.assign(time=rows["time"].dt.tz_localize(None)),
    "later_text_times": lambda rows: rows.assign(user=3, time="2024-08-03 20:00"),
    "outlier_times": lambda rows: rows.assign(time=pd.Timestamp("2190-01-01")),
    "ambiguous_times": lambda rows: rows.assign(time=20240101),
    "invalid_times": lambda rows: rows.assign(time="soon"),
    "negative_amounts": lambda rows: rows.assign(amount=-1),
    "infinite_amounts": lambda rows: rows.assign(amount=np.inf),
    "missing_item": lambda rows: rows.assign(item=rows["item"].where(rows.index > 0)),
    "mixed_items": lambda rows: rows.assign(item=[1, "2"] * (len(rows) // 2)),
    "unknown_level": lambda rows: rows.assign(action="typo"),
    "other_case": lambda rows: rows.rename(columns={"amount": "Amount", "time": "Time"}),
    "columns": lambda rows: rows.to_dict("list"),
    "records": lambda rows: rows.to_dict("records"),
    "item_ids": lambda rows: rows["item"].tolist(),
}


@cache
def make_log():
    log = dh.shop_log(150, 40, 12).compute().reset_index(drop=True)
    return log.assign(amount=np.random.default_rng(0).integers(1, 6, len(log)))


def record_outcome(model, events):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result, messages = model.recommend_from(events, n=5), []
        except dh.InputError as error:
            result, messages = pd.DataFrame(), [str(error)]
    return result, messages + [str(warning.message) for warning in caught]


@pytest.mark.parametrize("case", CASES)
def test_results_warnings_and_errors_equal_those_of_the_general_path(case, monkeypatch):
    parameters, options = CASES[case]
    model = dh.HOALS(rank=6, n_iter=3, **parameters).fit(dh.from_dataframe(make_log(), **options))
    rows = make_log().drop(columns="user").take([5, 90, 5, 400, 31, 700]).reset_index(drop=True)
    assert read_session(model.model_, rows, True) is not None
    for name, make_events in VARIANTS.items():
        result, messages = record_outcome(model, make_events(rows))
        with monkeypatch.context() as patch:
            patch.setattr(fold_in, "read_session", lambda *_: None)
            patch.setattr(fold_in_solver, "MAX_SINGLE_USER_NNZ", 0)
            expected, expected_messages = record_outcome(model, make_events(rows))
        assert messages == expected_messages, name
        pd.testing.assert_frame_equal(result, expected, rtol=1e-3, atol=1e-5, obj=name)


def test_rows_without_times_are_in_chronological_order():
    model = dh.HOALS(rank=6, n_iter=3).fit(dh.from_dataframe(make_log(), time="time"))
    items = [4, 20, 9]
    timed = pd.DataFrame({"item": items, "time": pd.date_range("2024-08-01", periods=3, freq="s")})
    pd.testing.assert_frame_equal(model.recommend_from(items), model.recommend_from(timed))
    assert not model.recommend_from(items).equals(model.recommend_from(items[::-1]))
