"""Implicit ALS by other libraries on one objective, and that objective's loss.

A stored cell is a 1 with confidence ``1 + ALPHA * value``, an absent cell is a 0 with confidence
1, and every row has the penalty ``PENALTY``.
"""

import dask.system
import implicit.cpu.als
import irspack
import numba
import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix

ALPHA, PENALTY = 8.0, 30.0
THREADS = dask.system.CPU_COUNT
# The same objective as HOALS parameters.
OBJECTIVE = {"alpha": ALPHA, "regularization": PENALTY, "reg_exponent": 0, "tol": 0}


def get_values(frame):
    return frame["value"].to_numpy("float32") if "value" in frame else np.ones(len(frame), "f4")


def build_flat_matrix(frame):
    """Users x items in sorted order, with repeats summed."""
    users, items = (pd.factorize(frame[dim], sort=True)[0] for dim in ("user", "item"))
    return csr_matrix((get_values(frame), (users, items)))


def build_unfoldings(frame):
    """The three unfoldings, over their occupied columns alone."""
    codes = [pd.factorize(frame[dim], sort=True)[0] for dim in ("user", "item", "action")]
    for mode, rows in enumerate(codes):
        first, second = codes[:mode] + codes[mode + 1 :]
        columns = pd.factorize(first * (second.max() + 1) + second)[0]
        yield csr_matrix((get_values(frame), (rows, columns)))


def compute_confidences(matrix):
    return csr_matrix((1 + ALPHA * matrix.data, matrix.indices, matrix.indptr), matrix.shape)


def fit_implicit(matrix, rank, sweeps):
    model = implicit.cpu.als.AlternatingLeastSquares(
        rank, PENALTY, iterations=sweeps, num_threads=THREADS, random_state=0
    )
    model.fit(compute_confidences(matrix), show_progress=False)
    return model.user_factors, model.item_factors


def fit_irspack(matrix, rank, sweeps):
    same_loss = {"alpha0": 1.0, "reg": PENALTY, "nu": 0.0, "loss_type": "ORIGINAL"}
    model = irspack.IALSRecommender(
        ALPHA * matrix, rank, n_threads=THREADS, train_epochs=sweeps, **same_loss
    )
    model.start_learning()
    for _ in range(sweeps):  # As `learn` does, without its progress bar.
        model.run_epoch()
    return model.get_user_embedding(), model.get_item_embedding()


PEERS = {"implicit": fit_implicit, "irspack": fit_irspack}


def compute_loss(matrix, rows, columns=None, penalty=PENALTY, exponent=0):
    """``columns`` defaults to the optimal factor; a row's penalty scales as ``nnz ** exponent``."""
    rows = np.ascontiguousarray(rows, float)
    ridges = [penalty * matrix.getnnz(axis).astype(float) ** exponent for axis in (1, 0)]
    if columns is None:
        transposed = matrix.T.tocsr()
        columns = _solve_exact_rows(
            transposed.indptr, transposed.indices, transposed.data, rows, ridges[1]
        )
    columns = np.ascontiguousarray(columns, float)
    observed_loss = _compute_observed_loss(
        matrix.indptr, matrix.indices, matrix.data, rows, columns
    )
    shrinkage = ridges[0] @ (rows**2).sum(axis=1) + ridges[1] @ (columns**2).sum(axis=1)
    return observed_loss + np.vdot(rows.T @ rows, columns.T @ columns) + shrinkage


@numba.njit
def _solve_exact_rows(indptr, indices, values, fixed, ridges):
    """Exact. ``fixed`` is whitened, so that a short row is a system in one unknown a cell."""
    eigenvalues, basis = np.linalg.eigh(fixed.T @ fixed)
    fixed = fixed @ basis
    solved = np.empty((len(ridges), len(eigenvalues)))
    for row in range(len(solved)):
        cells = slice(indptr[row], indptr[row + 1])
        roots, scale = np.sqrt(ALPHA * values[cells]), 1 / np.sqrt(eigenvalues + ridges[row])
        design = fixed[indices[cells]] * scale * roots.reshape(-1, 1)
        targets = roots + 1 / roots
        if len(roots) < len(scale):
            solution = np.linalg.solve(design @ design.T + np.eye(len(roots)), targets) @ design
        else:
            solution = np.linalg.solve(design.T @ design + np.eye(len(scale)), targets @ design)
        solved[row] = solution * scale
    return solved @ basis.T


@numba.njit(fastmath=True)
def _compute_observed_loss(indptr, indices, values, rows, columns):
    total = 0.0
    for row in range(len(rows)):
        for cell in range(indptr[row], indptr[row + 1]):
            score = 0.0
            for component in range(rows.shape[1]):
                score += rows[row, component] * columns[indices[cell], component]
            total += (1 + ALPHA * values[cell]) * (1 - score) ** 2 - score**2
    return total
