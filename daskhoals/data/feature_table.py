"""The attributes of the users or the items, as an Arrow table that is aligned to their codes."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from daskhoals.data.feature_encoding import Encoding, VectorEncoder, fit_encoding
from daskhoals.data.feature_types import SEPARATOR_KEY, TAGS, Attribute, find_name, infer_column
from daskhoals.data.ids import TEXT
from daskhoals.data.label_encoding import combine_chunks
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
        Its field is the declaration to which all later values are converted.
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

    def get_attribute(self, name: str) -> Attribute:
        """Return the attribute that `name` refers to, or raise ``InputError`` if there is none."""
        if (declared_name := find_name(self.table.column_names, name)) is None:
            raise InputError(
                f"There is no attribute {name!r}. Choose from {self.table.column_names[:50]}, or "
                "add the column with with_features or update."
            )
        return Attribute(self.table.field(declared_name), combine_chunks(self.table[declared_name]))

    def get_column(self, name: str) -> pa.Array:
        """Return the values of the attribute `name`."""
        return self.get_attribute(name).column

    def declare_tags(self, name: str, separator: str) -> FeatureTable:
        """Split the strings of the attribute `name` at `separator`, now and in later tables."""
        old = self.get_attribute(name)
        field = pa.field(old.field.name, TAGS, metadata={SEPARATOR_KEY: separator})
        column = Attribute(field, pa.nulls(0, TAGS)).convert_column(old.column)
        table = self.table.set_column(self.table.column_names.index(field.name), field, column)
        return replace(self, table=table, text=tuple(n for n in self.text if n != field.name))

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
        names = self.table.column_names
        fields, columns = dict(zip(names, self.table.schema)), dict(zip(names, self.table.columns))
        for name, values in zip(rows.column_names, rows.columns):
            name = find_name(names, name) or name
            old, new = self._convert_column(name, combine_chunks(values))
            fields[name] = fields.get(name, pa.field(name, new.type)).with_type(new.type)
            columns[name] = pa.concat_arrays([old, new]).take(sources)
        table = pa.table(list(columns.values()), schema=pa.schema(fields.values()))
        encoding = self.encoding
        if encoding.encoders and len(codes):
            encoding = encoding.append_rows(table.take(codes)).take_rows(sources)
        return replace(self, table=table, has_row=has_row, encoding=encoding)

    def _convert_column(self, name: str, values: pa.Array) -> tuple[pa.Array, pa.Array]:
        """Return the current column `name` and the new `values`, both in the declared type."""
        if not self._is_declared(name):
            values = infer_column(values)
            return pa.nulls(len(self.has_row), values.type), values
        attribute = self.get_attribute(name)
        if name in self.text and attribute.kind != TEXT:  # The column has had no value yet.
            attribute = Attribute(pa.field(name, TEXT), pa.nulls(len(self.has_row), TEXT))
        values = attribute.convert_column(values)
        try:
            return attribute.column.cast(values.type), values
        except pa.ArrowInvalid:
            raise InputError(
                f"The attribute {name!r} holds integers that a float cannot represent, but the new "
                f"table has floats, in {values.drop_null()[:3].to_pylist()}. Pass integers."
            ) from None

    def _is_declared(self, name: str) -> bool:
        """Return whether a value, an option or an encoder has fixed the type of column `name`."""
        if name not in self.table.column_names:
            return False
        return (
            self.table[name].null_count < len(self.has_row)
            or name in self.text
            or bool(self.table.field(name).metadata)
            or any(
                name
                in (encoder.columns if isinstance(encoder, VectorEncoder) else [encoder.column])
                for encoder in self.encoding.encoders
            )
        )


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
