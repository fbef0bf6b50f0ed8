"""Conditions on item attributes (``where``), and the caches that make them fast."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import NamedTuple, NoReturn, cast

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from daskhoals.data.feature_encoding import TAGS, VECTOR
from daskhoals.data.ids import TEXT, normalize_id
from daskhoals.errors import InputError
from daskhoals.kernels.csr import CsrMatrix, build_from_pairs
from daskhoals.serving.inputs import as_ids
from daskhoals.serving.model import FittedModel
from daskhoals.serving.type_aliases import WhereSpec
from daskhoals.validation import reject_argument

# The size limit of the cached masks and biases, which bounds their memory when requests vary.
MAX_MASK_CACHE_BYTES = 2**26


@dataclass(frozen=True, eq=False)
class AttributeIndex:
    """An inverted index of one attribute: the items that have each of its values.

    Attributes
    ----------
    name, kind
        The name and the Arrow type of the column.
    values
        The distinct values or tags. Timestamps are microseconds.
    items
        One row of item codes for each of `values`, and a last row for the items without a value.
    """

    name: str
    kind: pa.DataType
    values: pa.Array
    items: CsrMatrix

    @classmethod
    def from_column(cls, name: str, column: pa.Array) -> AttributeIndex:
        """Index `column`, in which row ``i`` describes the item with code ``i``."""
        kind, n_items = column.type, len(column)
        if kind == VECTOR:
            raise InputError(
                f"The attribute {name!r} holds vectors. Choose one that holds categories, tags, "
                "Booleans, numbers or times."
            )
        items = np.arange(n_items)
        if kind == TAGS:
            items = items.repeat(pc.list_value_length(column).fill_null(0).to_numpy())
            column = column.flatten()
        elif pa.types.is_timestamp(kind) or pa.types.is_null(kind):
            column = column.cast(pa.int64())
        elif pa.types.is_floating(kind):
            column = pc.add(column, pa.scalar(0, kind))  # Arrow encodes -0.0 and 0.0 separately.
        items = items[column.is_valid().to_numpy(zero_copy_only=False)]
        encoded = column.drop_null().dictionary_encode()
        missing_items = np.flatnonzero(np.bincount(items, minlength=n_items) == 0)
        value_count = len(encoded.dictionary)
        # An item can list a tag twice, so the pairs are deduplicated.
        keys = np.unique(encoded.indices.to_numpy().astype(np.int64) * n_items + items)
        rows, items = np.divmod(np.r_[keys, value_count * n_items + missing_items], n_items)
        return cls(name, kind, encoded.dictionary, build_from_pairs(rows, items, value_count + 1))

    @cached_property
    def rows_by_value(self) -> dict[Hashable, int]:
        """The row of `items` for each value, and for None."""
        return {value: row for row, value in enumerate([*self.values.to_pylist(), None])}

    @property
    def is_text(self) -> bool:
        return self.kind in (TEXT, TAGS)

    def convert_value(self, value: object) -> Hashable:
        """Convert a caller's `value` to the type of `values`, or to None if it is missing."""
        if self.is_text or pa.types.is_null(self.kind):
            return normalize_id(value)
        if pd.isna(value) is True:
            return None
        if pa.types.is_timestamp(self.kind):
            return self._convert_time(value)
        number = value.item() if isinstance(value, np.number | np.bool_) else value
        if self.kind == pa.bool_():
            if isinstance(number, Real) and number in (0, 1):
                return bool(number)
            self.reject_value(value, "True or False")
        # On a count, True would match only the items whose count is exactly 1.
        if not isinstance(number, Real | Decimal) or (
            isinstance(number, bool) and not self.rows_by_value.keys() <= {0, 1, None}
        ):
            self.reject_value(value, "a number, a list of numbers, or a range as in slice(1, None)")
        if self.kind == pa.float32():
            return float(np.float32(float(number)))  # The column holds 19.99 rounded like this.
        return number if isinstance(number, int) else float(number)

    def _convert_time(self, value: object) -> int:
        """Return microseconds. A time without a zone is in the zone of the column."""
        if isinstance(value, str | date | np.datetime64):
            with suppress(ValueError):
                time = pd.Timestamp(value).as_unit("us")
                if time.tzinfo is None:
                    time = time.tz_localize(self.kind.tz, True, "shift_forward")
                return int(time.asm8.astype(np.int64))
        self.reject_value(value, "a time, as in '2025-01-31'")

    def reject_value(self, value: object, expected: str) -> NoReturn:
        reject_argument(f"where[{self.name!r}]", value, expected)


class Condition(NamedTuple):
    """A validated, hashable condition: an item has one of `values`, or a value within `bounds`."""

    attribute: AttributeIndex
    values: frozenset[Hashable] = frozenset()
    bounds: tuple[float, float] | None = None

    def find_items(self) -> np.ndarray:
        """Return the codes of the matching items, possibly with duplicates."""
        attribute = self.attribute
        if self.bounds is None:
            rows = np.array([attribute.rows_by_value.get(value, -1) for value in self.values], int)
        else:
            values = attribute.values.to_numpy()
            rows = np.flatnonzero((values >= self.bounds[0]) & (values <= self.bounds[1]))
        return attribute.items.take_rows(rows).indices


def get_attribute(model: FittedModel, name: str, parameter: str) -> AttributeIndex:
    """Return the cached index of the item attribute `name`, which `parameter` refers to."""
    if model.item_features is None:
        raise InputError(
            f"{parameter} names the attribute {name!r}, but the model has no item attributes. Fit "
            "on tensor.with_features(items=table), or call update(item_features=table)."
        )
    key = "attribute", name
    if key not in model.cache:
        model.cache[key] = AttributeIndex.from_column(name, model.item_features.get_column(name))
    return model.cache[key]


def parse_where(model: FittedModel, where: WhereSpec) -> tuple[Condition, ...]:
    """Validate `where`, and return one condition for each attribute."""
    if where is None:
        return ()
    if not isinstance(where, Mapping):
        reject_argument("where", where, "a condition for each attribute, as in {'in_stock': True}")
    return tuple(
        _parse_condition(get_attribute(model, name, "where"), condition)
        for name, condition in where.items()
    )


def _parse_condition(attribute: AttributeIndex, condition: object) -> Condition:
    if isinstance(condition, slice):
        if attribute.is_text or attribute.kind == pa.bool_() or condition.step is not None:
            attribute.reject_value(
                condition, "a value or a list. A slice is for numbers and times, and has no step"
            )
        if pa.types.is_null(attribute.kind):
            return Condition(attribute)
        low, high = map(attribute.convert_value, (condition.start, condition.stop))
        bounds = -math.inf if low is None else low, math.inf if high is None else high
        return Condition(attribute, bounds=cast(tuple[float, float], bounds))
    if isinstance(condition, Mapping) or callable(condition):
        attribute.reject_value(condition, "a value, a list of values, or a slice")
    is_list = isinstance(condition, Iterable) and not isinstance(condition, str)
    values = as_ids(condition, f"where[{attribute.name!r}]") if is_list else [condition]
    if any(isinstance(value, slice) for value in values):
        attribute.reject_value(condition, "either a list of values or one slice")
    return Condition(attribute, frozenset(map(attribute.convert_value, values)))


def match_conditions(model: FittedModel, conditions: tuple[Condition, ...]) -> np.ndarray:
    """Return the cached mask of the items that meet all `conditions`. Do not modify it."""

    def build_mask() -> np.ndarray:
        if len(conditions) > 1:
            return np.logical_and.reduce([match_conditions(model, (one,)) for one in conditions])
        mask = np.zeros(model.n_items, bool)
        mask[conditions[0].find_items()] = True
        return mask

    return get_cached_array(model, conditions, build_mask)


def match_items(model: FittedModel, where: WhereSpec) -> np.ndarray | None:
    """Return the cached mask of the items that meet `where`, or None if it has no condition."""
    conditions = parse_where(model, where)
    return match_conditions(model, conditions) if conditions else None


def get_cached_array(
    model: FittedModel, key: Hashable, build: Callable[[], np.ndarray]
) -> np.ndarray:
    """Return the result of `build`, an array of at most 4 bytes per item, cached under `key`."""
    cache = model.cache.setdefault("masks", {})
    if (array := cache.get(key)) is None:
        array = build()
        # The constant is an allowance for the key, which matters in a small catalog.
        if len(cache) * (4 * model.n_items + 2**14) > MAX_MASK_CACHE_BYTES:
            cache.clear()
        cache[key] = array
    return array
