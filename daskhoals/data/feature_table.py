"""The attributes of the users or the items, as an Arrow table that is aligned to their codes."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daskhoals.data.feature_encoding import TAGS, Encoding, fit_encoding
from daskhoals.data.ids import TEXT
from daskhoals.data.label_encoding import as_text, combine_chunks
from daskhoals.data.label_extension import invert_codes
from daskhoals.errors import InputError


@dataclass(frozen=True, eq=False)
class FeatureTable:
    """An immutable table of attributes, in which row ``i`` describes the label with code ``i``.

    Attributes
    ----------
    table
        The attributes, without the ID column. A missing value is null. A column holds Booleans,
        numbers, timestamps, strings (categories or free text), ``TAGS`` or a ``VECTOR``.
    has_row
        Boolean mask of the codes for which a row was given. All other rows are null.
    encoding
        The rows as sparse vectors, from which models learn.
    text
        The names of the columns that hold free text.
    is_added
        In a tensor, a Boolean mask of the labels that only the table has. None in a model.
    """

    table: pa.Table
    has_row: np.ndarray
    encoding: Encoding
    text: tuple[str, ...] = ()
    is_added: np.ndarray | None = None

    @classmethod
    def create_empty(cls, row_count: int) -> FeatureTable:
        """Return a table without columns, in which none of `row_count` codes has a row."""
        return cls(
            pa.table({}), np.zeros(row_count, bool), fit_encoding(pa.table({}), (), row_count)
        )

    def fit_encoders(self) -> FeatureTable:
        """Return the table with new encoders, which know all of its current columns and values."""
        return replace(self, encoding=fit_encoding(self.table, self.text, len(self.has_row)))

    def get_column(self, name: str) -> pa.Array:
        """Return the column `name`, or raise ``InputError`` if the table has none."""
        if name not in self.table.column_names:
            raise InputError(
                f"There is no attribute {name!r}. Choose from {self.table.column_names[:50]}, or "
                "add the column with with_features or update."
            )
        return combine_chunks(self.table[name])

    def take_rows(self, codes: np.ndarray) -> FeatureTable:
        """Copy the rows `codes`, renumbered from 0. The code -1 gives a null, added row."""
        has_row = np.append(self.has_row, False)[codes]
        table = (
            self.table.take(pa.array(codes, mask=~has_row)) if self.table.shape[1] else self.table
        )
        return replace(
            self,
            table=table,
            has_row=has_row,
            encoding=self.encoding.take_rows(codes),
            is_added=None if self.is_added is None else np.append(self.is_added, True)[codes],
        )

    def reindex_rows(self, codes: np.ndarray, row_count: int) -> FeatureTable:
        """Return a table of `row_count` rows, in which row ``i`` has moved to ``codes[i]``."""
        sources = invert_codes(codes, row_count)
        is_unchanged = np.array_equal(sources, np.arange(len(self.has_row)))
        return self if is_unchanged else self.take_rows(sources)

    def assign_rows(self, codes: np.ndarray, rows: pa.Table) -> FeatureTable:
        """Overwrite the columns that `rows` has, at the distinct `codes`. Keep all other values."""
        row_count = len(self.has_row)
        sources, has_row = np.arange(row_count), self.has_row.copy()
        sources[codes], has_row[codes] = row_count + np.arange(len(codes)), True
        columns = dict(zip(self.table.column_names, self.table.columns))
        for name, values in zip(rows.column_names, rows.columns):
            old = combine_chunks(columns.get(name, pa.nulls(row_count)))
            parts = _cast_to_common_type(name, old, combine_chunks(values))
            columns[name] = pa.concat_arrays(parts).take(sources)
        table, encoding = pa.table(columns), self.encoding
        if encoding.encoders and len(codes):
            encoding = encoding.append_rows(table.take(codes)).take_rows(sources)
        return replace(self, table=table, has_row=has_row, encoding=encoding)


class Features(NamedTuple):
    """The attribute tables of the first two modes, either of which can be None."""

    users: FeatureTable | None = None
    items: FeatureTable | None = None

    def take_rows(self, users: np.ndarray, items: np.ndarray | None = None) -> Features:
        """Keep the rows of the codes `users`, and of `items` unless that is None."""
        return Features(
            self.users and self.users.take_rows(users),
            self.items if items is None else self.items and self.items.take_rows(items),
        )


NO_FEATURES = Features()


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)


def _cast_to_common_type(name: str, old: pa.Array, new: pa.Array) -> list[pa.Array]:
    """Convert `new` to the type of `old`, or else both to float64, without changing a value."""
    if old.type == new.type:
        return [old, new]
    if new.null_count == len(new):
        return [old, pa.nulls(len(new), old.type)]
    if old.null_count == len(old):
        return [pa.nulls(len(old), new.type), new]
    if old.type == TEXT and not pa.types.is_nested(new.type):
        return [old, as_text(new)]
    if old.type == TAGS and not pa.types.is_nested(new.type):
        return [old, pa.array([tag and [tag] for tag in as_text(new).to_pylist()], TAGS)]
    if is_number(new.type) and old.type == pa.bool_():
        if pc.all(pc.is_in(new.drop_null().cast(pa.float64()), pa.array([0.0, 1.0]))).as_py():
            return [old, new.cast(old.type)]
    elif is_number(old.type) and is_number(new.type):
        for kind in (old.type, pa.float64())[old.type == pa.float32() :]:
            try:
                return [old.cast(kind), new.cast(kind)]
            except pa.ArrowInvalid:
                continue
    elif pa.types.is_timestamp(old.type) and pa.types.is_timestamp(new.type):
        return [old, new.cast(old.type)]
    raise InputError(
        f"The attribute {name!r} holds values such as {old.drop_null()[0].as_py()!r:.60}, but the "
        f"new table has {new.drop_null()[0].as_py()!r:.60}. Convert the column to the same type."
    )
