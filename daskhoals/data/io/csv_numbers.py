"""Remove thousands separators and decimal commas from the numbers of a CSV file."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from daskhoals.data.io.parsing import RowDescriber
from daskhoals.errors import InputError

SPACES = " \xa0\u202f"  # Spreadsheets group digits with no-break spaces.
SAMPLE_ROWS = 1000  # Most columns prove unambiguous within this many values.


def normalize_numbers(
    name: str,
    text: pa.Array,
    decimal: str | None,
    thousands: str | None,
    describe_row: RowDescriber,
    examples: dict[str, str],
) -> pa.Array:
    """Return the numbers of column ``name`` with a decimal point and no thousands separator.

    The values that ``check_points`` needs are added to ``examples``.
    """
    if pa.types.is_integer(text.type):
        if text.null_count < len(text):
            examples[f"integer:{name}"] = ""
        return text
    if decimal is None and thousands is None:
        _check_no_comma(name, text, describe_row)
        _add_point_examples(name, text, describe_row, examples)
        return text
    decimal = decimal or ("," if thousands == "." else ".")
    thousands = thousands or ("." if decimal == "," else None)
    if thousands is None:
        _check_no_comma(name, text, describe_row)
        return text
    marks = SPACES if thousands == " " else thousands
    forbidden = marks + ("," if decimal == "." else ".")
    pattern = rf"^[^{forbidden}]*$|{_get_grouped_pattern(marks)}({re.escape(decimal)}\d*)?$"
    if (row := pc.index(pc.match_substring_regex(text, pattern), False).as_py()) >= 0:
        raise InputError(
            f"Column {name!r} holds {text[row].as_py()!r} in {describe_row(row)}, which does not "
            f"match decimal={decimal!r} and thousands={thousands!r}. Correct the value or the "
            f"options."
        )
    for mark in marks:
        text = pc.replace_substring(text, mark, "")
    return pc.replace_substring(text, decimal, ".")


def _get_grouped_pattern(marks: str) -> str:
    """Match digits in groups of three, or in the Indian groups of two and three."""
    return rf"^[+-]?[1-9]\d?\d?(([{marks}]\d{{3}})*|([{marks}]\d\d)*)[{marks}]\d{{3}}"


def _check_no_comma(name: str, text: pa.Array, describe_row: RowDescriber) -> None:
    if ord(",") not in bytes(text.buffers()[2] or b""):
        return
    if (row := pc.index(pc.match_substring(text, ","), True).as_py()) < 0:
        return
    value = text[row].as_py()
    readings = []
    if re.fullmatch(_get_grouped_pattern(",") + r"(\.\d*)?", value):
        readings.append(f"thousands=',' to read it as {value.replace(',', '')}")
    if re.fullmatch(r"[+-]?[\d.]*,\d+", value):
        readings.append(f"decimal=',' to read it as {value.replace('.', '').replace(',', '.')}")
    if readings:
        raise InputError(
            f"Column {name!r} holds {value!r} in {describe_row(row)}. Pass "
            f"{', or '.join(readings)}."
        )


def _add_point_examples(
    name: str, text: pa.Array, describe_row: RowDescriber, examples: dict[str, str]
) -> None:
    if not (_may_group_with_points(text[:SAMPLE_ROWS]) and _may_group_with_points(text)):
        examples[f"fraction:{name}"] = ""
        return
    if pc.match_substring_regex(text, r"^[+-]?\d+$").true_count:
        examples[f"integer:{name}"] = ""
    if (row := pc.index(pc.match_substring(text, "."), True).as_py()) >= 0:
        examples[f"grouped:{name}"] = f"{text[row].as_py()!r} in {describe_row(row)}"


def check_points(name: str, examples: dict[str, str]) -> None:
    """Raise ``InputError`` if column ``name`` has only integers and numbers such as 1.500."""
    grouped = examples.get(f"grouped:{name}")
    if grouped and f"integer:{name}" in examples and f"fraction:{name}" not in examples:
        raise InputError(
            f"Column {name!r} holds {grouped}, among integers. Pass decimal='.' if that is a "
            "fraction, or thousands='.' if it is an integer."
        )


def _may_group_with_points(text: pa.Array) -> bool:
    with_point = text.filter(pc.match_substring(text, "."))
    return not pc.match_substring_regex(with_point, _get_grouped_pattern(".") + "$").false_count
