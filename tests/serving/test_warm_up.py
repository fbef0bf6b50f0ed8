import subprocess
import sys

import pandas as pd
import pytest
from sklearn.base import clone

import daskhoals as dh

LOG = dh.shop_log(60, 40, 12).compute().assign(stars=lambda frame: 1.0 + frame["item"] % 5, likes=1)
SCRIPT = """
import sys, pandas as pd, daskhoals as dh
from numba.core import event
model = dh.load(sys.argv[1], mmap=True).warm_up()
cached_names = set(vars(model.model_))
with event.install_recorder("numba:compiler_lock") as recorder:
    for context in None, {"action": "buy"}:
        model.recommend([3], context=context)
        model.recommend([-1], context=context)
        model.recommend_from(pd.DataFrame({"item": [1, 2, 5], "action": "view"}), context=context)
assert not recorder.buffer, "a kernel was compiled or loaded"
assert set(vars(model.model_)) == cached_names
"""


def test_first_requests_after_warm_up_compile_and_build_nothing(tmp_path):
    tensor = dh.from_dataframe(LOG, context="action", time="time")
    dh.HOALS(rank=8, n_iter=3).fit(tensor).save(tmp_path / "model.zip")
    subprocess.run([sys.executable, "-c", SCRIPT, tmp_path / "model.zip"], check=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "estimator",
    [dh.HOALS(4, n_iter=2, regularization=1, keep_history=keep) for keep in (True, False)]
    + [dh.MostPopular()],
    ids=repr,
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"context": ["action", "time.weekday"], "timezone": "Asia/Tokyo"},
        {"context": "action", "rating": "stars"},
        {"value": ["stars", "likes"]},
        {"rating": ["stars", "likes"]},
    ],
    ids=str,
)
def test_warm_up_accepts_any_schema_and_changes_no_result(estimator, options):
    tensor = dh.from_dataframe(LOG, **options)
    actual = clone(estimator).fit(tensor).warm_up().recommend([0, -1], exclude=None)
    expected = clone(estimator).fit(tensor).recommend([0, -1], exclude=None)
    pd.testing.assert_frame_equal(actual, expected)
