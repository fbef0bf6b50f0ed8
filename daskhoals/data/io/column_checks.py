"""The checks that need a whole column, so that no result depends on how rows are split up.

Each batch records *examples*: for each kind of value that it has, the description of one.
"""

from collections.abc import Callable, Iterable
from functools import partial

from daskhoals.data.encoded_batch import EncodedBatch
from daskhoals.data.io.csv_numbers import check_points
from daskhoals.data.schema import Schema, as_list
from daskhoals.data.shuffle import build_tensor
from daskhoals.data.tensor import Tensor
from daskhoals.data.timestamps import check_serial_dates, merge_time_ranges, resolve_date_order
from daskhoals.errors import InputError
from daskhoals.execution.executor import Executor
from daskhoals.execution.task_graph import Handle

# What databases, spreadsheets and programs write for a missing value, in lower case.
MISSING_MARKERS = {
    *(r"\n", "null", "(null)", "nil", "none", "undefined", "(not set)", "-"),
    *("na", "<na>", "n/a", "nan", "#n/a", "#null!", "#ref!", "#value!"),
}

type ColumnSummary = tuple[dict[str, str], tuple[int, ...]]  # Examples and time extremes.


def build_checked_tensor(
    read: Callable[[Executor, Schema], list[Handle]],
    schema: Schema,
    npartitions: int | None,
    executor: Executor,
    check_examples: Callable[[dict[str, str]], None] | None = None,
    is_whole_log: bool = True,
) -> Tensor:
    """Check the columns of the batch groups that `read` returns, and build their tensor."""
    batch_groups = read(executor, schema)
    summaries = (
        executor.gather(executor.map(summarize_columns, batch_groups))
        if executor.is_distributed
        else map(summarize_columns, batch_groups)
    )
    examples, time_extremes = _merge_summaries(summaries)
    if check_examples:
        check_examples(examples)
    for name in schema.value_columns:
        check_points(name, examples)
    if is_whole_log and schema.time_format is None:
        check_serial_dates(time_extremes, schema.time)
    read_schema = schema
    if time_format := resolve_date_order(examples, schema.time):
        read_schema = schema._replace(time_format=time_format)
        batch_groups.clear()
    return build_tensor(
        partial(_take_or_read, batch_groups, read, read_schema), schema, npartitions, executor
    )


def _take_or_read(
    batch_groups: list[Handle], read: Callable, schema: Schema, executor: Executor
) -> list[Handle]:
    """Move the handles out of `batch_groups`, or read the source again if there are none."""
    handles, batch_groups[:] = list(batch_groups), []
    return handles or read(executor, schema)


def summarize_columns(batch_group: list[EncodedBatch]) -> ColumnSummary:
    """Merge the examples and the time extremes of one batch group."""
    return _merge_summaries((batch.examples or {}, batch.time_extremes) for batch in batch_group)


def _merge_summaries(summaries: Iterable[ColumnSummary]) -> ColumnSummary:
    examples: dict[str, str] = {}
    extremes: tuple[int, ...] = ()
    for batch_examples, batch_extremes in summaries:
        examples = batch_examples | examples
        extremes = merge_time_ranges([extremes, batch_extremes])
    return examples, extremes


def check_missing_markers(tensor: Tensor, na_values: object) -> None:
    """Raise ``InputError`` if the user or item IDs are numbers, except for markers such as NULL."""
    if na_values is not None and not as_list(na_values):
        return
    for dim in tensor.dims[:2]:
        labels = tensor.labels[dim]
        if labels.dtype.kind in "iufb":
            continue
        is_marker = labels.str.lower().isin(MISSING_MARKERS)
        if 0 < is_marker.sum() < len(labels) and (
            labels[~is_marker].str.fullmatch(r"-?\d+(\.0)?").all()
        ):
            markers = labels[is_marker].tolist()
            raise InputError(
                f"Column {dim!r} holds {markers[0]!r} among numeric IDs. Pass "
                f"na_values={[*as_list(na_values), *markers]} if that denotes a missing ID, or "
                "na_values=[] if it is an ID."
            )
