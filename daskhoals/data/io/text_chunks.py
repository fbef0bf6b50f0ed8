"""Stream a text file as chunks of whole lines."""

import io
import re
from collections.abc import Generator
from typing import NamedTuple

from daskhoals.data.io.files import File, open_decompressed
from daskhoals.errors import InputError

MAX_LINE_LENGTH = 2 << 20
BLOCK_LENGTH = 1 << 20  # At most MAX_LINE_LENGTH, so that every longer line crosses a block's end.
CHUNK_BLOCK_COUNT = 8  # Smaller chunks repeat more labels; larger ones balance threads less well.
LINE = re.compile(r"[^\r\n]*+(?:\r\n?|\n)")


class Chunk(NamedTuple):
    """Text that ends with a line break. Undecodable bytes are surrogates."""

    text: str
    first_line: int


def count_lines(text: str) -> int:
    """Count the line breaks in `text`, which can be LF, CRLF or CR."""
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)


def read_chunks(file: File, encoding: str, skip: int = 0) -> Generator[Chunk]:
    """Yield the text of `file` after its first `skip` lines, without a byte-order mark."""
    with open_decompressed(file) as stream:
        reader = io.TextIOWrapper(stream, encoding, "surrogateescape", newline="")
        blocks: list[str] = []
        first_line = next_line = 1
        while block := reader.read(0 if next_line <= skip else BLOCK_LENGTH) + reader.readline(
            MAX_LINE_LENGTH + 1
        ):
            last_line_start = max(block.rfind("\n", 0, -2), block.rfind("\r", 0, -2)) + 1
            if len(block) - last_line_start > MAX_LINE_LENGTH:
                raise create_line_error(
                    file,
                    next_line + count_lines(block[:last_line_start]),
                    block[last_line_start:],
                    f"is longer than {MAX_LINE_LENGTH >> 20} MB. The file must be text with one "
                    "event on each line.",
                )
            if next_line <= skip:
                first_line = next_line = next_line + 1
                continue
            block = block.removeprefix("\ufeff")
            blocks.append(block if block.endswith(("\n", "\r")) else block + "\n")
            next_line += count_lines(blocks[-1])
            if len(blocks) == CHUNK_BLOCK_COUNT:
                yield Chunk("".join(blocks), first_line)
                blocks, first_line = [], next_line
        if blocks:
            yield Chunk("".join(blocks), first_line)


def create_line_error(file: File, line: int, text: str, problem: str) -> InputError:
    """Create the error for the line with the number `line`, at which `text` starts."""
    return InputError(f"Line {line} of {file!r}, {text[:200].splitlines()[0]!r}, {problem}")


def check_encoding(encoding: object) -> None:
    """Raise ``InputError`` unless `encoding` names a text codec."""
    try:
        io.TextIOWrapper(io.BytesIO(), str(encoding))
    except LookupError:
        raise InputError(
            f"encoding={encoding!r} must name a Python text codec, such as 'utf-8' or 'cp1252'."
        ) from None
