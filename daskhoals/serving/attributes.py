"""Conditions on item attributes (``where`` and ``where_not``), and their caches."""

import math
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daskhoals.data.feature_types import TAGS, TIME, VECTOR, Attribute, infer_column, is_number
from daskhoals.data.ids import TEXT
from daskhoals.errors import InputError
from daskhoals.kernels.csr import CsrMatrix, build_from_pairs
from daskhoals.model.fitted_model import FittedModel
from daskhoals.model.inputs import as_ids
from daskhoals.model.type_aliases import WhereSpec
from daskhoals.validation import reject_argument

# The size limit of the cached masks and biases, which bounds their memory when requests vary.
MAX_MASK_CACHE_BYTES = 2**26
# The characters at which a string can be a list of tags. A space or a hyphen is part of a name.
TAG_SEPARATOR = re.compile(r"[|,;/\\>:+#~^\t\n\u3001\uff0c\uff1b]+| - ")


@dataclass(frozen=True, eq=False)
class AttributeIndex:
    """An inverted index of one attribute: the items that have each of its values.

    Attributes
    ----------
    declaration
        The name and the type of the attribute, to which a caller's values are converted.
    values
        The distinct values or tags. Times and durations are microseconds.
    items
        One row of item codes for each of `values`, and a last row for the items without a value.
    """

    declaration: Attribute
    values: pa.Array
    items: CsrMatrix

    @classmethod
    def from_attribute(cls, attribute: Attribute) -> AttributeIndex:
        """Index the column of `attribute`, whose row ``i`` describes the item with code ``i``."""
        field, column = attribute.field, attribute.column
        if column.null_count == len(column):
            column = pa.nulls(len(column))
        elif column.type == TEXT and (inferred := infer_column(column)).type != VECTOR:
            column = inferred  # A file of format 2 can hold Booleans and tags as strings.
        name, kind, n_items = field.name, column.type, len(column)
        declaration = Attribute(field.with_type(kind), column)
        if kind == VECTOR:
            raise InputError(
                f"The attribute {name!r} holds vectors. Choose one that holds categories, tags, "
                "Booleans, numbers or times."
            )
        items = np.arange(n_items)
        if kind == TAGS:
            items = items.repeat(pc.list_value_length(column).fill_null(0).to_numpy())
            column = column.flatten()
        elif pa.types.is_temporal(kind) or pa.types.is_null(kind):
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
        return cls(declaration, encoded.dictionary, build_from_pairs(rows, items, value_count + 1))

    @cached_property
    def rows_by_value(self) -> dict[Hashable, int]:
        """The row of `items` for each value, and for None."""
        return {value: row for row, value in enumerate([*self.values.to_pylist(), None])}

    @cached_property
    def ordered(self) -> AttributeIndex | None:
        """The index with numbers or times as `values`, parsed if they are strings, or None."""
        declaration = self.declaration
        if declaration.kind != TEXT:
            return None if declaration.kind in (TAGS, pa.bool_()) else self
        for kind in pa.float64(), TIME:
            with suppress(InputError):
                parsed = Attribute(declaration.field.with_type(kind), pa.nulls(0, kind))
                values = parsed.convert_column(self.values)
                return replace(
                    self,
                    declaration=replace(parsed, column=values),
                    values=values.cast(pa.int64()) if kind == TIME else values,
                )
        return None

    @cached_property
    def _strings_by_part(self) -> dict[str, str]:
        """For each part between two possible separators, a value that contains it."""
        return {
            part.strip(" []{}'\""): text
            for text in self.values.to_pylist()
            if TAG_SEPARATOR.search(text)
            for part in TAG_SEPARATOR.split(text)
        }

    def convert_values(self, values: Iterable[object]) -> frozenset[Hashable]:
        """Convert a caller's `values`, and reject one that occurs only inside longer strings."""
        declaration = self.declaration
        converted: set[Hashable] = set()
        for value in values:
            if declaration.separator and isinstance(value, str):
                converted.update(declaration.convert_list(value) or [None])
            elif declaration.is_text:
                converted.update(declaration.find_spellings(value))
            else:
                converted.add(declaration.convert_value(value))
        if declaration.is_text and not declaration.separator:
            for value in converted:
                if value not in self.rows_by_value and value in self._strings_by_part:
                    name, text = declaration.field.name, self._strings_by_part[value]
                    raise InputError(
                        f"No item has the {name!r} {value!r}, which occurs only inside longer "
                        f"values such as {text!r:.80}. To split them into tags, fit on "
                        f"with_features(..., tags={ {name: TAG_SEPARATOR.findall(text)[0]} })."
                    )
        return frozenset(converted)


class Condition(NamedTuple):
    """A validated, hashable condition: an item has one of `values`, or a value within `bounds`.

    If `is_negated`, the items that do not match meet the condition.
    """

    attribute: AttributeIndex
    values: frozenset[Hashable] = frozenset()
    bounds: tuple[float, float] | None = None
    is_negated: bool = False

    def find_items(self) -> np.ndarray:
        """Return the codes of the matching items, possibly with duplicates."""
        attribute = self.attribute
        if self.bounds is None:
            rows = np.array([attribute.rows_by_value.get(value, -1) for value in self.values], int)
        else:
            values = attribute.values.to_numpy(zero_copy_only=False)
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
        model.cache[key] = AttributeIndex.from_attribute(model.item_features.get_attribute(name))
    return model.cache[key]


def get_numeric_attribute(model: FittedModel, name: str, parameter: str) -> np.ndarray:
    """Return the cached, read-only float64 values of `name` by item code, with NaN if missing."""
    key = "numeric_attribute", name
    if key not in model.cache:
        attribute = get_attribute(model, name, parameter)
        index = attribute.ordered
        if index is None or (len(index.values) and not is_number(index.declaration.kind)):
            raise InputError(
                f"{parameter} names the attribute {name!r}, which holds values such as "
                f"{attribute.declaration.column.drop_null()[0].as_py()!r:.60}. Choose one that "
                "holds numbers."
            )
        values = np.append(index.values.to_numpy(zero_copy_only=False).astype(float), np.nan)
        numbers = np.empty(model.n_items)
        numbers[index.items.indices] = values.repeat(np.diff(index.items.indptr))
        numbers.flags.writeable = False
        model.cache[key] = numbers
    return model.cache[key]


def parse_where(
    model: FittedModel, where: WhereSpec, where_not: WhereSpec = None
) -> tuple[Condition, ...]:
    """Validate `where` and `where_not`, and return one condition for each of their attributes."""
    conditions = []
    for parameter, specification in ("where", where), ("where_not", where_not):
        if specification is None:
            continue
        if not isinstance(specification, Mapping):
            expected = "a condition for each attribute, as in {'in_stock': True}"
            reject_argument(parameter, specification, expected)
        for name, value in specification.items():
            attribute = get_attribute(model, name, parameter)
            condition = _parse_condition(attribute, value, f"{parameter}[{name!r}]")
            conditions.append(condition._replace(is_negated=parameter == "where_not"))
    return tuple(conditions)


def _parse_condition(attribute: AttributeIndex, condition: object, argument: str) -> Condition:
    """Parse the `condition` on one attribute. `argument` names it in error messages."""
    if isinstance(condition, slice):
        if attribute.ordered is None or condition.step is not None:
            expected = "a value or a list. A slice is for numbers and times, and has no step"
            reject_argument(argument, condition, expected)
        attribute = attribute.ordered
        if not len(attribute.values):
            return Condition(attribute)
        low, high = map(attribute.declaration.convert_value, (condition.start, condition.stop))
        bounds = -math.inf if low is None else low, math.inf if high is None else high
        return Condition(attribute, bounds=cast(tuple[float, float], bounds))
    if isinstance(condition, Mapping) or callable(condition):
        reject_argument(argument, condition, "a value, a list of values, or a slice")
    is_list = isinstance(condition, Iterable) and not isinstance(condition, str)
    values = as_ids(condition, argument) if is_list else [condition]
    if any(isinstance(value, slice) for value in values):
        reject_argument(argument, condition, "either a list of values or one slice")
    return Condition(attribute, attribute.convert_values(values))


def match_conditions(model: FittedModel, conditions: tuple[Condition, ...]) -> np.ndarray:
    """Return the cached mask of the items that meet all `conditions`. Do not modify it."""

    def build_mask() -> np.ndarray:
        if len(conditions) > 1:
            return np.logical_and.reduce([match_conditions(model, (one,)) for one in conditions])
        mask = np.zeros(model.n_items, bool)
        mask[conditions[0].find_items()] = True
        return ~mask if conditions[0].is_negated else mask

    return get_cached_array(model, conditions, build_mask)


def match_items(
    model: FittedModel, where: WhereSpec, where_not: WhereSpec = None
) -> np.ndarray | None:
    """Return the cached mask of the items that both filters allow, or None without a condition."""
    conditions = parse_where(model, where, where_not)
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
