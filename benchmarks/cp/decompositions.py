"""CP-ALS and HOSVD against pyttb, GenTen and SciPy, each from the same DataFrame.

All sides of CP-ALS start from the same factors and make the same sweeps. pyttb's ``hosvd`` takes
dense tensors only, so its sparse ``nvecs`` and ``ttm`` stand in. One function finds every error.
Each side gets the better of its times with one BLAS thread and with one for each core.
"""

import contextlib
import io
import logging
import os
from functools import partial

os.environ.setdefault("OMP_PROC_BIND", "false")  # Binding would also pin the other sides' threads.

import dask.system
import numpy as np
import pandas as pd
import pygenten
import pyttb
from scipy.sparse import csr_array
from scipy.sparse.linalg import svds
from threadpoolctl import threadpool_limits

import daskhoals as dh
from benchmarks.common import MarkdownTable, create_parser, describe_hardware, measure_time

DIMS = ["user", "item", "action"]
SWEEPS = 10


def generate_log(n_users, n_items):
    return dh.shop_log(n_users, n_items, 50).compute()[DIMS].assign(value=1.0)


def read_logs(directory):
    yield "generated", generate_log(4_000, 2_000)
    if directory:
        yield "e-commerce", pd.read_parquet(directory / "hoals_ecommerce.parquet")
        yield "Taobao", pd.read_parquet(directory / "taobao.parquet").query("split == 'train'")
    else:
        yield "generated", generate_log(20_000, 10_000)


def build_coordinates(frame):
    """(cells, modes) codes, the cells' values and the shape."""
    codes, labels = zip(*(pd.factorize(frame[dim], sort=True) for dim in DIMS))
    shape = tuple(map(len, labels))
    keys, cells = np.unique(np.ravel_multi_index(codes, shape), return_inverse=True)
    return np.column_stack(np.unravel_index(keys, shape)), np.bincount(cells, frame["value"]), shape


def build_sptensor(frame):
    codes, values, shape = build_coordinates(frame)
    return pyttb.sptensor(codes, values[:, None], shape)


def fit_factors(estimator, frame):
    model = estimator.fit(dh.from_dataframe(frame, context=DIMS[2:], value="value"))
    return model, [model.factors_[dim].to_numpy() for dim in DIMS]


def fit_daskhoals_cp(frame, rank):
    return fit_factors(dh.CPD(rank, n_iter=SWEEPS, tol=0), frame)[1], None


def make_initial_factors(shape, rank):
    rng = np.random.default_rng(0)
    return pyttb.ktensor([rng.random((size, rank)) for size in shape])


def absorb_weights(model):
    first, *others = model.factor_matrices
    return [first * model.weights, *others], None


def fit_pyttb_cp(frame, rank):
    tensor = build_sptensor(frame)
    settings = {
        "init": make_initial_factors(tensor.shape, rank),
        "maxiters": SWEEPS,
        "stoptol": 0,
        "printitn": 0,
    }
    return absorb_weights(pyttb.cp_als(tensor, rank, **settings)[0])


def fit_genten_cp(frame, rank):
    tensor = build_sptensor(frame)
    settings = {
        "init": make_initial_factors(tensor.shape, rank),
        "maxiters": SWEEPS,
        "tol": 0,
        "printitn": 0,
    }
    with contextlib.redirect_stdout(io.StringIO()):
        return absorb_weights(pygenten.cp_als(tensor, rank=rank, **settings)[0])


def fit_daskhoals_hosvd(frame, rank):
    model, factors = fit_factors(dh.HOSVD((rank, rank, 2)), frame)
    return factors, model.core_.to_numpy()


def fit_pyttb_hosvd(frame, rank):
    tensor = build_sptensor(frame)
    factors = [tensor.nvecs(mode, rank).real for mode in (0, 1)]
    # nvecs misorders the vectors of a mode too short for ARPACK, so NumPy finds those.
    unfolding = tensor.to_sptenmat(np.array([2])).double().tocsr()
    factors.append(np.linalg.eigh((unfolding @ unfolding.T).toarray())[1][:, -2:])
    core = tensor.ttm(factors, transpose=True)
    return factors, core.full().data


def fit_scipy_hosvd(frame, rank):
    codes, values, shape = build_coordinates(frame)
    factors = []
    for mode in range(3):
        one, other = (axis for axis in range(3) if axis != mode)
        columns = pd.factorize(codes[:, one] * shape[other] + codes[:, other])[0]
        unfolding = csr_array((values, (codes[:, mode], columns)))
        if mode < 2:
            factors.append(svds(unfolding, rank, tol=1e-3, return_singular_vectors="u", rng=0)[0])
        else:
            factors.append(np.linalg.eigh((unfolding @ unfolding.T).toarray())[1][:, -2:])
    return factors, project_tensor(codes, values, factors)


def project_tensor(codes, values, factors):
    """The tensor multiplied by the transpose of every factor."""
    users, items, actions = factors
    stacked = (codes[:, 2] * len(users) + codes[:, 0], codes[:, 1])
    slices = csr_array((values, stacked), (len(actions) * len(users), len(items))) @ items
    return np.einsum("ars,at->rst", users.T @ slices.reshape(len(actions), len(users), -1), actions)


def compute_relative_error(frame, factors, core):
    codes, values, _ = build_coordinates(frame)
    factors = [np.asarray(factor, float) for factor in factors]
    if core is None:
        core = np.einsum("rs,st->rst", *[np.eye(factors[0].shape[1])] * 2)
    grams = [factor.T @ factor for factor in factors]
    size = np.vdot(core, np.einsum("rst,ra,sb,tc->abc", core, *grams, optimize=True))
    overlap = np.vdot(core, project_tensor(codes, values, factors))
    return np.sqrt(1 + (size - 2 * overlap) / (values @ values))


WORKLOADS = {
    "CP-ALS": {"daskhoals": fit_daskhoals_cp, "pyttb": fit_pyttb_cp, "GenTen": fit_genten_cp},
    "HOSVD": {"daskhoals": fit_daskhoals_hosvd, "pyttb": fit_pyttb_hosvd, "SciPy": fit_scipy_hosvd},
}


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[10, 32])
    parser.add_argument("--work", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--pyttb-cells", type=int, default=500_000, help="pyttb takes minutes on larger logs"
    )
    args = parser.parse_args()
    logging.disable(logging.WARNING)  # pyttb logs each copy that GenTen asks of it.
    print(describe_hardware("pyttb", "pygenten", "scipy"))
    tiny, frames = generate_log(200, 100), list(read_logs(args.data))
    for work in args.work:
        libraries = WORKLOADS[work]
        first = measure_time(partial(libraries["daskhoals"], tiny, 3), repeats=1).seconds
        print(f"\n{work}: the first call, with imports and any compilation, took {first:.1f} s.")
        peers = list(libraries)[1:]
        seconds = [f"{library} (s)" for library in libraries]
        table = MarkdownTable("log", "rows", "rank", *seconds, *(f"x {p}" for p in peers), "errors")
        for name, frame in frames:
            for rank in args.ranks:
                table.add_row(
                    name,
                    len(frame),
                    rank,
                    *compare_libraries(libraries, frame, rank, tiny, args.pyttb_cells),
                )


def compare_libraries(libraries, frame, rank, tiny, pyttb_cells):
    def time_library(fit):
        timings = []
        for threads in {1, dask.system.CPU_COUNT}:
            with threadpool_limits(threads, "blas"):
                timings.append(
                    measure_time(lambda: fit(frame, rank), lambda: fit(tiny, 3), budget=0.5)
                )
        return min(timings, key=lambda timing: timing.seconds)

    runs = {
        s: time_library(fit)
        for s, fit in libraries.items()
        if s != "pyttb" or len(frame) <= pyttb_cells
    }
    seconds = [runs[library].seconds if library in runs else "" for library in libraries]
    ratios = [peer and peer / seconds[0] for peer in seconds[1:]]
    errors = " / ".join(
        f"{compute_relative_error(frame, *run.result):.5f}" for run in runs.values()
    )
    return *seconds, *ratios, errors


if __name__ == "__main__":
    main()
