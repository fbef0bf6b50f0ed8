"""Small event logs, and their expected cells computed independently of the readers."""

import dask
import numpy as np
import pandas as pd


def create_event_frame(rows, columns="user item action value"):
    """Create a DataFrame from row tuples and space-separated column names."""
    return pd.DataFrame(rows, columns=columns.split())


def make_random_log(seed=0, n_rows=600, text=False):
    """Generate events with repeated cells and zero values. ``text`` makes user IDs strings."""
    rng = np.random.default_rng(seed)
    log = pd.DataFrame(
        {
            "user": rng.integers(-5, 35, n_rows) * 3,
            "item": rng.zipf(1.4, n_rows) % 25,
            "action": rng.choice(["view", "cart", "buy"], n_rows, p=[0.6, 0.25, 0.15]),
            "value": rng.integers(0, 6, n_rows).astype(float),
            "time": 1_700_000_000 + rng.permutation(n_rows) * 5000,
        }
    )
    return log.assign(user="u" + log.user.astype(str)) if text else log


def compute_expected_cells(log, how="sum", dims=("user", "item", "action")):
    """Aggregate the values of ``log`` by ``dims`` with pandas."""
    return log.groupby(list(dims))["value"].agg(how).to_dict()


def get_cells(tensor):
    """Return ``{(user, item, *levels): value}`` after checking the blocks' canonical form."""
    blocks = dask.compute(*tensor.to_delayed())
    for block, start, stop in zip(blocks, tensor.bounds, tensor.bounds[1:]):
        assert (block.start, block.stop) == (start, stop)
        assert start < stop
        keys = list(
            zip(block.compute_row_indices().tolist(), block.contexts.tolist(), block.items.tolist())
        )
        assert keys == sorted(set(keys))
    frame = tensor.to_pandas()
    assert len(frame) == tensor.nnz
    keys = zip(*(frame[dim].tolist() for dim in tensor.dims))
    return dict(zip(keys, frame.iloc[:, len(tensor.dims)].tolist()))
