"""Conversion of a request's context from levels and weights to codes."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from numbers import Real
from typing import cast

import numpy as np
import pandas as pd

from daskhoals.data import Schema, Vocabulary
from daskhoals.data.label_encoding import MISSING, encode_combinations, find_combinations
from daskhoals.data.reindexing import get_context_columns
from daskhoals.data.schema import as_list
from daskhoals.errors import InputError
from daskhoals.kernels.combinations import match_combinations
from daskhoals.model.type_aliases import ContextSpec, ExcludeSpec

# For each context mode, (level code, weight) pairs. The tuple is empty for an omitted mode.
type Context = tuple[tuple[tuple[int, float], ...], ...]


class ContextIndex:
    """The context modes of a model: their levels, and the combinations that occur."""

    def __init__(
        self,
        schema: Schema,
        labels: Mapping[str, pd.Index],
        combinations: np.ndarray,
        counts: np.ndarray,
    ) -> None:
        self.schema, self.modes = schema, schema.context
        self.levels = [
            Vocabulary(labels[mode], mode in schema.legacy_id_modes) for mode in self.modes
        ]
        self.combinations, self.counts = combinations, counts
        self.average: Context = ((),) * len(self.modes)

    @cached_property
    def level_fractions(self) -> list[np.ndarray]:
        """For each mode, the fraction of the observed entries in each level."""
        total = max(self.counts.sum(), 1)
        return [
            (np.bincount(codes, self.counts, len(levels)) / total).astype(np.float32)
            for codes, levels in zip(self.combinations.T, self.levels)
        ]

    @cached_property
    def code_by_levels(self) -> dict[tuple[int, ...], int]:
        """The index of each combination, by its level codes."""
        return {tuple(levels): code for code, levels in enumerate(self.combinations.tolist())}

    def get_axis(self, mode: str) -> int:
        """Return the index of `mode` among the context modes, or raise ``InputError``."""
        if mode not in self.modes:
            raise InputError(
                f"{mode!r} is not a context mode. The model was fitted with {list(self.modes)}; "
                "name one of those, or fit again with it in context=."
            )
        return self.modes.index(mode)

    def parse_context(self, context: ContextSpec, default: Context | None = None) -> Context:
        """Encode ``{mode: level | [levels] | {level: weight}}``; other modes use `default`."""
        parsed = list(default or self.average)
        if not isinstance(context, Mapping | None):
            raise InputError(f"Give levels by mode, as in {{'action': 'buy'}}, not {context!r}.")
        for mode, selection in (context or {}).items():
            axis = self.get_axis(mode)
            if isinstance(selection, pd.Series):
                selection = selection.to_dict()
            if isinstance(selection, Mapping):
                weights = list(selection.items())
            else:
                weights = [
                    (level, 1.0) for level in ([None] if selection is None else as_list(selection))
                ]
            for level, weight in weights:
                if not (isinstance(weight, Real) and math.fabs(weight) < 1e15):
                    raise InputError(
                        f"The weight of {level!r} is {weight!r}. Pass a finite number."
                    )
            if not any(weight for _, weight in weights):
                raise InputError(
                    f"No level of {mode!r} has a weight. Name one, or leave {mode!r} out."
                )
            pairs = [
                (self._get_level_code(axis, level), float(weight)) for level, weight in weights
            ]
            parsed[axis] = tuple(pair for pair in pairs if pair[0] >= 0 and pair[1])
        return tuple(parsed)

    def _get_level_code(self, axis: int, level: Hashable) -> int:
        """Return the code of `level`, or raise ``InputError`` if it is invalid.

        A null, or a valid time-derived level that is not in the training data, has the code -1,
        which means the average over all levels.
        """
        mode, levels = self.modes[axis], self.levels[axis]
        code = levels.get_code(level)
        if code >= 0 or pd.isna(level) is True:
            return code
        is_derived = mode in self.schema.derived
        if is_derived and (level == MISSING or level in self.schema.get_derived_levels(mode)):
            return code
        raise InputError(
            f"{level!r} is not a level of {mode!r}. The model was fitted on "
            f"{levels.labels[:50].tolist()}{' and more' * (len(levels) > 50)}; pass one of those, "
            f"or leave {mode!r} out to average over them."
        )

    def encode_rows(self, frame: pd.DataFrame) -> np.ndarray:
        """Return (rows, modes) level codes from the context or time columns; -1 if not given."""
        codes = np.full((len(frame), len(self.modes)), -1, np.int32)
        for mode, column in get_context_columns(self.schema, frame).items():
            axis = self.get_axis(mode)
            codes[:, axis] = self.get_level_codes(axis, column)
        return codes

    def get_level_codes(self, axis: int, levels: pd.Series | pd.Index) -> np.ndarray:
        """Return the codes of `levels`, validated as in ``_get_level_code``."""
        codes = self.levels[axis].get_codes(levels)
        if (unknown := codes < 0).any():
            for level in levels[unknown].drop_duplicates().tolist():
                self._get_level_code(axis, level)
        return codes

    def find_combinations(self, levels: np.ndarray) -> np.ndarray:
        """Return the combination index of each row of level codes, or -1 if there is none."""
        return find_combinations(self.combinations, levels)

    def group_rows(
        self, levels: np.ndarray, default: Context | None = None
    ) -> Iterator[tuple[Context, np.ndarray]]:
        """Yield each distinct context in the (rows, modes) `levels`, with its row indices."""
        codes, distinct = encode_combinations(list(levels.T + 1), len(levels))
        order = np.argsort(codes, kind="stable")
        ends = np.bincount(codes, minlength=len(distinct)).cumsum().tolist()
        for level_codes, start, stop in zip((distinct - 1).tolist(), [0, *ends], ends):
            pairs = zip(level_codes, default or self.average)
            yield (
                tuple(
                    ((code, 1.0),) if code >= 0 else default_pairs for code, default_pairs in pairs
                ),
                order[start:stop],
            )

    def sum_weighted_levels(
        self, context: Context, factors: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """For each mode, sum the rows of its factor with the level weights of `context`."""
        return [
            cast(np.ndarray, sum(np.float32(weight) * factor[code] for code, weight in pairs))
            if pairs
            else fractions @ factor
            for pairs, fractions, factor in zip(context, self.level_fractions, factors)
        ]

    def compute_combination_weights(self, context: Context) -> np.ndarray:
        """Return the weight of each combination: the product of its levels' weights."""
        weights = np.ones(len(self.combinations), np.float32)
        for pairs, fractions, codes in zip(context, self.level_fractions, self.combinations.T):
            weights *= (
                sum((codes == code) * np.float32(weight) for code, weight in pairs)
                if pairs
                else fractions[codes]
            )
        return weights

    def match_combinations(self, context: Context) -> np.ndarray:
        """Return a mask of the combinations in `context`. An omitted mode matches any level."""
        codes = {axis: [code for code, _ in pairs] for axis, pairs in enumerate(context) if pairs}
        return match_combinations(self.combinations, codes)

    def get_excluded_combinations(
        self, exclude: ExcludeSpec, context: Context
    ) -> np.ndarray | None:
        """Return a mask of the combinations whose seen items are excluded, or None."""
        if exclude is None:
            return None
        if isinstance(exclude, Mapping):
            excluded_context = self.parse_context(exclude)
            occurs = all(excluded_context[self.get_axis(mode)] for mode in exclude)
            return self.match_combinations(excluded_context) & occurs
        if not (isinstance(exclude, str) and exclude in ("context", "all")):
            raise InputError(
                f"exclude is {exclude!r}. Pass 'context', 'all', None, or levels such as "
                "{'action': 'buy'}. To drop given items, pass them as banned=."
            )
        unconstrained_modes = self.modes if exclude == "all" else self.schema.derived
        return self.match_combinations(
            tuple(
                () if mode in unconstrained_modes else pairs
                for mode, pairs in zip(self.modes, context)
            )
        )


def sum_level_weights(context: Context) -> list[float]:
    """Return the total weight of each mode's levels, which is 1 for an omitted mode."""
    return [sum(weight for _, weight in pairs) if pairs else 1.0 for pairs in context]
