"""The search index in the model file, which lets memory-mapped models share one copy of it.

The index is derived from the model, so it is optional: a file without a usable one still loads,
and the first request builds it.
"""

import numpy as np

from daskhoals.kernels.dense import TILE_WIDTH
from daskhoals.kernels.mips_index import MipsIndex
from daskhoals.model.fitted_model import FittedModel

# A smaller index (1 MiB of item vectors) is built in milliseconds, and is not worth sharing.
MIN_STORED_INDEX_BYTES = 2**20
# Maps a key of the model file to the attribute of ``MipsIndex``.
INDEX_KEYS = {
    "tiles": "tiles",
    "order": "order",
    "inverse_order": "inverse_order",
    "max_norms": "max_norms",
    "min_item_codes": "min_item_codes",
    "quantized_tiles": "quantized_tiles",
    "quantization_steps": "quantization_steps",
    "quantization_errors": "quantization_errors",
}


def encode_search_index(model: FittedModel) -> dict[str, np.ndarray] | None:
    """Return the arrays of the index, without the item vectors that the model already holds."""
    if model.items.vectors.base.nbytes < MIN_STORED_INDEX_BYTES:
        return None
    return {key: getattr(model.mips_index, attribute) for key, attribute in INDEX_KEYS.items()}


def restore_search_index(model: FittedModel, arrays: dict[str, np.ndarray] | None) -> None:
    """Set ``model.mips_index`` from the result of `encode_search_index`, if it fits the model."""
    if arrays is None:
        return
    fields = {attribute: arrays[key] for key, attribute in INDEX_KEYS.items()}
    index = MipsIndex(vectors=model.items.vectors.base, **fields)
    if _is_consistent(index):
        model.items.base_cache["index"] = index


def _is_consistent(index: MipsIndex) -> bool:
    """Check the shapes and codes, on which the kernels rely, and the first vector of each tile."""
    item_count, rank = index.vectors.shape
    tile_count = -(-item_count // TILE_WIDTH)
    per_tile_arrays = (
        index.max_norms,
        index.min_item_codes,
        index.quantization_steps,
        index.quantization_errors,
    )
    return (
        index.tiles.shape == index.quantized_tiles.shape == (tile_count, rank, TILE_WIDTH)
        and all(array.shape == (tile_count,) for array in per_tile_arrays)
        and np.array_equal(np.sort(index.order), np.arange(item_count))
        and np.array_equal(np.argsort(index.order), index.inverse_order)
        and np.allclose(index.tiles[:, :, 0], index.vectors[index.order[::TILE_WIDTH]], atol=1e-6)
    )
