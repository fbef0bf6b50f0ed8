"""Conversions between dense arrays, tensors and models, for comparisons with NumPy."""

import numpy as np
import pandas as pd

import daskhoals as dh


def make_random_tensor(shape, density=0.5, seed=0):
    """Return a dense array and a mask of its observed entries, which covers every label.

    The values are exact in float32, and 0 where the mask is false.
    """
    rng = np.random.default_rng(seed)
    mask = rng.random(shape) < density
    mask[tuple(np.arange(max(shape)) % size for size in shape)] = True
    return rng.normal(1, 2, shape).astype(np.float32).astype(float) * mask, mask


def build_tensor(dense, mask=None, kind="value", **options):
    """Build a tensor from the entries of `dense` in `mask`. `kind` is "value" or "rating"."""
    mask = np.ones(dense.shape, bool) if mask is None else mask
    dims = ["user", "item", *(f"c{n}" for n in range(dense.ndim - 2))]
    frame = pd.DataFrame(np.argwhere(mask), columns=dims).assign(x=dense[mask])
    return dh.from_dataframe(frame, context=dims[2:], **{kind: "x"}, **options)


def reconstruct_cp(factors):
    """Return the dense array of the CP model with these `factors`."""
    operands = [part for mode, factor in enumerate(factors) for part in (factor, [mode, 50])]
    return np.einsum(*operands, list(range(len(factors))))


def make_low_rank_tensor(shape, rank, seed=0):
    """Return a random dense array of CP rank at most `rank`."""
    rng = np.random.default_rng(seed)
    return reconstruct_cp([rng.normal(size=(size, rank)) for size in shape])


def predict_dense(model, tensor):
    """Return the model's score for every entry of `tensor`, as a dense array."""
    grid = pd.MultiIndex.from_product(
        [tensor.labels[dim] for dim in tensor.dims], names=tensor.dims
    )
    return model.predict(grid.to_frame(index=False)).to_numpy(float).reshape(tensor.shape)


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
