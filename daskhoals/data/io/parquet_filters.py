"""Hive partition values, and filters on partitions, row groups and rows."""

from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from itertools import product
from operator import and_
from typing import BinaryIO
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from daskhoals.data.label_encoding import TEXT, as_integers
from daskhoals.errors import InputError

HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
PARTITION_TYPES = (
    *(pa.int64(), pa.date32(), pa.timestamp("us"), pa.timestamp("us", "UTC")),
    *(TEXT, pa.float64(), pa.bool_()),
)
ROW_INDEX = "__row_index__"

type Predicate = tuple[str, str, object]
type Filters = Sequence[Predicate] | Sequence[Sequence[Predicate]] | pc.Expression


def get_partition_values(paths: Sequence[str]) -> list[dict[str, pa.Scalar]]:
    """Decode each path's ``key=value`` directories. A key has one type across all paths."""
    partitions = []
    for path in paths:
        pairs = [part.split("=", 1) for part in path.split("/")[:-1] if "=" in part]
        partitions.append(
            {unquote(key): None if text == HIVE_NULL else unquote(text) for key, text in pairs}
        )
    columns = {
        key: as_integers(pa.array([partition.get(key) for partition in partitions], TEXT))
        for key in set().union(*partitions)
    }
    return [{key: columns[key][i] for key in keys} for i, keys in enumerate(partitions)]


def convert_partition(
    partition: dict[str, pa.Scalar], expression: pc.Expression, stored: Sequence[pa.Field] = ()
) -> dict[str, pa.Scalar]:
    """Return the partition values that ``expression`` uses, in types that it can compare.

    A directory name has no type: ``month=09`` must match both 9 and "09". ``stored`` has the
    file's own columns.
    """
    candidates: dict[str, list[pa.Scalar]] = {}
    for key, value in partition.items():
        if key in str(expression):
            for arrow_type in PARTITION_TYPES:
                with suppress(pa.ArrowInvalid):
                    candidates.setdefault(key, []).append(value.cast(TEXT).cast(arrow_type))
    for values in product(*candidates.values()):
        fields = [*stored, *((key, value.type) for key, value in zip(candidates, values))]
        with suppress(pa.ArrowException):
            pa.Table.from_batches([], pa.schema(fields)).filter(expression)
            return dict(zip(candidates, values))
    return {key: partition[key] for key in candidates}


def create_expression(filters: Filters | None) -> pc.Expression | None:
    """Convert ``filters`` to an expression."""
    try:
        return None if filters is None else pq.filters_to_expression(filters)
    except (ValueError, TypeError, LookupError) as error:
        raise InputError(
            f"filters={filters!r} is invalid ({error}). Pass a list such as "
            "[('action', '=', 'buy')], or a pyarrow expression."
        ) from None


def may_match_partition(filters: Filters | None, partition: dict[str, pa.Scalar]) -> bool:
    """Test the predicates on partition keys, without opening the file."""
    if filters is None or isinstance(filters, pc.Expression):
        return True
    alternatives: Sequence[Sequence] = [filters] if isinstance(filters[0][0], str) else filters
    known = [[term for term in terms if term[0] in partition] for terms in alternatives]
    if not all(known):
        return True
    expression = pq.filters_to_expression(known)
    values = convert_partition(partition, expression)
    table = pa.table({key: pa.repeat(value, 1) for key, value in values.items()})
    with suppress(pa.ArrowException):  # The file can have the column, with another type.
        return len(table.filter(expression)) > 0
    return True


def select_row_groups(
    stream: pa.NativeFile | BinaryIO, expression: pc.Expression, partition: dict[str, pa.Scalar]
) -> set[int]:
    """Return the row groups whose statistics and partition values may match ``expression``."""
    import pyarrow.dataset as ds  # Slow to import, and only filters need it.

    facts = [pc.field(key) == value for key, value in partition.items() if value.is_valid]
    fragment = ds.ParquetFileFormat().make_fragment(
        stream, partition_expression=reduce(and_, facts, pc.scalar(True))
    )
    fields = [*fragment.physical_schema, *((key, value.type) for key, value in partition.items())]
    # INT96 columns get their zone later, and apply_filter reports an invalid expression.
    with suppress(pa.ArrowException):
        fragment = fragment.subset(expression, pa.schema(fields))
    return {group.id for group in fragment.row_groups}


def apply_filter(table: pa.Table, expression: pc.Expression) -> tuple[pa.Table, np.ndarray]:
    """Return the rows that match ``expression``, and their indices in ``table``."""
    try:
        table = table.append_column(ROW_INDEX, pa.array(np.arange(len(table)))).filter(expression)
    except pa.ArrowException as error:
        raise InputError(
            f"Cannot apply filters= {expression}: {str(error).splitlines()[0]} Check its column "
            "names, and that each value has its column's type."
        ) from None
    return table, table[ROW_INDEX].to_numpy()
