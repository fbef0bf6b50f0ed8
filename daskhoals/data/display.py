"""The text and HTML representations of a tensor."""

from html import escape
from typing import NamedTuple, Protocol

import pandas as pd

# The labels shown per mode and the characters shown per label, so that a mode takes about a line.
PREVIEW_LABEL_COUNT = 5
PREVIEW_LABEL_LENGTH = 30


class TensorMetadata(Protocol):
    """The attributes of a ``Tensor`` that its representations show."""

    labels: dict[str, pd.Index]
    nnz: int
    time_range: tuple[int, ...] | None

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def density(self) -> float: ...
    @property
    def npartitions(self) -> int: ...
    @property
    def implicit(self) -> bool: ...
    @property
    def value_name(self) -> str | None: ...


class ModeSummary(NamedTuple):
    """The formatted name, size and first labels of one mode."""

    mode: str
    size: str
    labels: str


def _format_title(tensor: TensorMetadata) -> str:
    shape = " x ".join(f"{size:,}" for size in tensor.shape)
    return f"Tensor {shape}, {tensor.nnz:,} cells"


def _format_details(tensor: TensorMetadata) -> str:
    feedback_type = "implicit feedback" if tensor.implicit else "explicit ratings"
    details = [
        f"{feedback_type} in {tensor.value_name!r}" if tensor.value_name else feedback_type,
        f"density {tensor.density:.2g}",
        f"{tensor.npartitions} partition{'s' * (tensor.npartitions > 1)}",
    ]
    if tensor.time_range:
        first, last = pd.to_datetime(list(tensor.time_range), unit="s")
        details.append(f"{first:%Y-%m-%d} to {last:%Y-%m-%d}")
    return ", ".join(details)


def _summarize_modes(tensor: TensorMetadata) -> list[ModeSummary]:
    rows = []
    for dim, labels in tensor.labels.items():
        preview = [
            repr(label)[:PREVIEW_LABEL_LENGTH] for label in labels[:PREVIEW_LABEL_COUNT].tolist()
        ]
        rows.append(
            ModeSummary(
                dim,
                f"{len(labels):,}",
                ", ".join(preview + ["..."] * (len(labels) > PREVIEW_LABEL_COUNT)),
            )
        )
    return rows


def format_text(tensor: TensorMetadata) -> str:
    """Format the shape, modes and properties of ``tensor`` for a terminal."""
    width = max(map(len, tensor.labels))
    modes = [
        f"  {dim:<{width}} {size:>10}  {labels}" for dim, size, labels in _summarize_modes(tensor)
    ]
    return "\n".join([f"<{_format_title(tensor)}>", *modes, f"  {_format_details(tensor)}"])


def format_html(tensor: TensorMetadata) -> str:
    """Format the same summary for a notebook, with labels and names escaped."""
    frame = pd.DataFrame(_summarize_modes(tensor), columns=["mode", "size", "labels"])
    return (
        f"<div><strong>{_format_title(tensor)}</strong>{frame.to_html(index=False, border=0)}"
        f"<small>{escape(_format_details(tensor))}</small></div>"
    )
