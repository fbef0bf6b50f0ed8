"""Everything in a model that is indexed by item."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from daskhoals.als.kernels.fold_in import compute_gram
from daskhoals.data import Vocabulary
from daskhoals.data.feature_table import FeatureTable
from daskhoals.data.label_extension import ExtendedLabels
from daskhoals.kernels.block_construction import translate_codes
from daskhoals.kernels.csr import CsrMatrix
from daskhoals.kernels.mips_index import MipsIndex, build_mips_index, compute_row_norms
from daskhoals.kernels.patched_index import PatchedIndex
from daskhoals.kernels.patched_rows import PatchedRows
from daskhoals.kernels.propagation import ItemGraphs

# Every update copies and indexes the patches, so one with over this fraction of the items is merged
# into its base. That amortizes to a constant time for each changed item.
MAX_PATCHED_FRACTION = 0.0625

# An array with a row for each item, or a tuple of numbers that describe such arrays.
type ItemArray = np.ndarray | PatchedRows | ItemGraphs | tuple[float, ...]


@dataclass(frozen=True, eq=False, repr=False)
class ItemTable:
    """The immutable item side of a model. Codes are in the order of the sorted IDs.

    A change never copies or writes the large arrays, so a memory-mapped model stays shared.

    Attributes
    ----------
    ids
    counts
        The number of cells of each item.
    factor, biases
        The items' part of the decomposition. `biases` may be None.
    search_vectors
        The vectors that queries are multiplied by, or None if they are `factor`.
    features
        The attributes, or None.
    popularity
        The result of ``count_popularity``, or None until an update or a request needs it.
    statistics
        By signal, the result of its ``count_statistics`` over all users.
    arrays
        By name, the results of the signals' ``build_arrays``.
    base_cache
        What is derived from the bases of `factor` and `vectors`. Patched tables share it.
    """

    ids: Vocabulary
    counts: np.ndarray
    factor: PatchedRows
    biases: np.ndarray | None = None
    search_vectors: PatchedRows | None = None
    features: FeatureTable | None = None
    popularity: CsrMatrix | None = None
    statistics: dict[str, np.ndarray] = field(default_factory=dict)
    arrays: dict[str, Any] = field(default_factory=dict)
    base_cache: dict[str, Any] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return {part.name: getattr(self, part.name) for part in fields(self)} | {"base_cache": {}}

    def __len__(self) -> int:
        return len(self.counts)

    @property
    def rank(self) -> int:
        return self.factor.shape[1]

    @property
    def vectors(self) -> PatchedRows:
        """The vectors that queries are multiplied by. Their first columns match `factor`."""
        return self.factor if self.search_vectors is None else self.search_vectors

    @cached_property
    def cache(self) -> dict[Any, Any]:
        """Values that are derived from this table, which models with other weights share."""
        return {}

    @cached_property
    def gram(self) -> np.ndarray:
        """The Gram matrix of `factor`."""
        base, patch, sources = self.factor.base, self.factor.patch, self.factor.sources
        if "gram" not in self.base_cache:
            self.base_cache["gram"] = compute_gram(base)
        if not len(patch):
            return self.base_cache["gram"]
        is_replaced = np.ones(len(base), bool)
        is_replaced[sources[sources >= 0]] = False
        return self.base_cache["gram"] + compute_gram(patch) - compute_gram(base[is_replaced])

    @cached_property
    def norms(self) -> np.ndarray:
        """The norm of each row of `factor`."""
        if "norms" not in self.base_cache:
            self.base_cache["norms"] = compute_row_norms(self.factor.base)
        patch_norms = compute_row_norms(self.factor.patch)
        return np.concatenate([self.base_cache["norms"], patch_norms[::-1]])[self.factor.sources]

    def get_index(self, priority: np.ndarray, by_priority: bool) -> MipsIndex | PatchedIndex:
        """Return the search index of `vectors`. The arguments are those of ``build_mips_index``."""
        vectors = self.vectors
        if "index" not in self.base_cache:
            base_priority, in_base = np.zeros(len(vectors.base)), vectors.sources >= 0
            base_priority[vectors.sources[in_base]] = priority[in_base]
            index = build_mips_index(vectors.base, base_priority, by_priority=by_priority)
            self.base_cache["index"] = index
        index = self.base_cache["index"]
        return PatchedIndex.from_base(index, vectors) if len(vectors.patch) else index

    def add_items(self, extended: ExtendedLabels) -> ItemTable:
        """Move the table to the extended codes. The new items have zeros."""
        codes, item_count = extended.label_codes, len(extended.labels)

        def reindex_rows(rows: Any) -> Any:
            if isinstance(rows, np.ndarray):
                return extended.reindex_rows(rows)
            is_constant = rows is None or type(rows) is tuple  # ItemGraphs subclasses tuple.
            return rows if is_constant else rows.reindex_rows(codes, item_count)

        popularity = self.popularity
        if popularity is not None:
            popularity = popularity._replace(indices=translate_codes(codes, popularity.indices))
        names = "counts", "factor", "biases", "search_vectors", "features"
        return replace(
            self,
            ids=Vocabulary(extended.labels, self.ids.legacy),
            popularity=popularity,
            statistics={name: reindex_rows(rows) for name, rows in self.statistics.items()},
            arrays={name: reindex_rows(rows) for name, rows in self.arrays.items()},
            **{name: reindex_rows(getattr(self, name)) for name in names},
        )

    def merge_patches(self, max_fraction: float = MAX_PATCHED_FRACTION) -> ItemTable:
        """Return an equal table, which has no patches if they exceed `max_fraction` of it."""
        if max(len(self.factor.patch), len(self.vectors.patch)) <= max_fraction * len(self):
            return self

        def merge_rows(rows: Any) -> Any:
            return rows.merge_patch() if isinstance(rows, PatchedRows) else rows

        return replace(
            self,
            factor=merge_rows(self.factor),
            search_vectors=merge_rows(self.search_vectors),
            arrays={name: merge_rows(rows) for name, rows in self.arrays.items()},
            base_cache={},
        )
