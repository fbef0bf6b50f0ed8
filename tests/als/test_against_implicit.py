"""On a matrix, HOALS minimizes the loss of the `implicit` package to the same value."""

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_matrix

import daskhoals as dh

AlternatingLeastSquares = pytest.importorskip("implicit.cpu.als").AlternatingLeastSquares


@pytest.mark.parametrize(("rank", "alpha", "penalty"), [(8, 1.0, 0.1), (33, 8.0, 30.0)])
def test_hoals_reaches_the_loss_of_exact_solves_within_one_percent(rank, alpha, penalty):
    log = dh.shop_log(600, 250, 30).compute()
    counts = pd.crosstab(log["user"], log["item"]).to_numpy()
    confidences = 1 + alpha * counts

    def compute_loss(users, items):
        users, items = np.asarray(users, float), np.asarray(items, float)
        errors = confidences * ((counts > 0) - users @ items.T) ** 2
        return errors.sum() + penalty * ((users**2).sum() + (items**2).sum())

    peer = AlternatingLeastSquares(
        rank, penalty, dtype=np.float64, use_cg=False, iterations=15, num_threads=1, random_state=0
    )
    peer.fit(csr_matrix(confidences * (counts > 0)), show_progress=False)
    model = dh.HOALS(rank, alpha=alpha, regularization=penalty, reg_exponent=0, n_iter=15, tol=0)
    model.fit(dh.from_dataframe(log))

    actual_loss = compute_loss(model.factors_["user"], model.factors_["item"])
    assert actual_loss < 1.01 * compute_loss(peer.user_factors, peer.item_factors)
    assert model.history_["loss"].iloc[-1] == pytest.approx(actual_loss, rel=1e-4)
