import numpy as np
import pandas as pd
import pytest
from scipy.sparse.linalg import svds

import daskhoals as dh
from daskhoals.estimators.base import Fit, Recommender
from daskhoals.kernels.decomposition import Decomposition
from daskhoals.kernels.objective import Objective


class PureSVD(Recommender):
    def __init__(self, rank=8):
        self.rank = rank

    def _factorize(self, tensor):
        users, weights, items = svds(tensor.to_scipy(), self.rank, rng=0)
        contexts = tuple(np.ones((size, self.rank), np.float32) for size in tensor.shape[2:])
        return Fit(Decomposition(users * weights, items.T, contexts), Objective("complete"), [])


@pytest.fixture(scope="module")
def tensor():
    return dh.from_dataframe(dh.shop_log(60, 30), context="action")


def test_a_subclass_of_recommender_loads_and_serves(tensor, tmp_path):
    model, path = PureSVD().fit(tensor), tmp_path / "model.zip"
    model.save(path)
    dh.load(path).save(path)
    loaded = dh.load(path)
    assert type(loaded) is Recommender
    event = pd.DataFrame({"user": [1000], "item": [3], "action": ["buy"]})
    for _ in range(2):
        pd.testing.assert_frame_equal(loaded.recommend([1, 1000]), model.recommend([1, 1000]))
        loaded.update(event), model.update(event)
    with pytest.raises(NotImplementedError, match="your subclass"):
        loaded.fit(tensor)


def test_a_subclass_may_leave_parameters_of_its_base_unset(tensor, tmp_path):
    class Popular(dh.MostPopular):
        def __init__(self):
            pass

    Popular().fit(tensor).save(tmp_path / "model.zip")
    assert dh.load(tmp_path / "model.zip").get_params() == dh.MostPopular().get_params()
