"""Conversion between a tree of plain values and arrays, and JSON with named arrays.

A value of a type that JSON lacks is encoded as ``{kind: content}``. An array is replaced by its
name, which is its path in the tree. The kinds are part of the model file format.
"""

import datetime
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from daskhoals.errors import InputError
from daskhoals.persistence.array_archive import ArchiveReader
from daskhoals.urls import redact_url


def encode_value(value: Any, path: str, arrays: dict[str, np.ndarray | pd.Index]) -> Any:
    """Return the JSON form of `value`, and add its arrays to `arrays` under names from `path`."""

    def encode_all(values: Iterable, names: Iterable | None = None) -> list:
        values = list(values)
        path_names = range(len(values)) if names is None else names
        return [
            encode_value(element, f"{path}.{name}", arrays)
            for name, element in zip(path_names, values)
        ]

    if isinstance(value, datetime.timedelta | np.timedelta64):
        return {"timedelta": pd.Timedelta(value).isoformat()}
    if isinstance(value, np.generic | np.ndarray) and not value.ndim:
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, os.PathLike):
        return {"path": os.fspath(value)}
    if isinstance(value, pd.Index):
        is_string = isinstance(value.dtype, pd.StringDtype) and not value.hasnans
        if is_string or (isinstance(value.dtype, np.dtype) and value.dtype.kind in "biuf"):
            arrays[path] = value if is_string else value.to_numpy()
            return {"labels": [path, value.name]}
        return {"index": encode_all([value.tolist(), value.name])}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        arrays[path] = value
        return {"array": path}
    if isinstance(value, pd.Series):
        return {"series": encode_all([value.tolist(), value.index, str(value.dtype), value.name])}
    if isinstance(value, pd.DataFrame):
        columns = {name: column.reset_index(drop=True) for name, column in value.items()}
        return {"frame": encode_all([columns, value.index])}
    if isinstance(value, Mapping):
        path_names = [key if _is_ascii_identifier(key) else name for name, key in enumerate(value)]
        keys = encode_value(list(value), f"{path}-keys", arrays)
        return {"dict": [keys, encode_all(value.values(), path_names)]}
    if isinstance(value, tuple):
        return {"tuple": encode_all(value)}
    if isinstance(value, list | range | set | np.ndarray):
        return encode_all(value)
    if hasattr(value, "get_params") and (library_class := _get_library_class(value)):
        parameters = encode_value(_get_parameters(value, library_class), path, arrays)
        return {"estimator": [library_class.__name__, parameters]}
    raise InputError(
        f"{path.rpartition('.')[2]} is a {type(value).__name__}, which a model file cannot hold. "
        "Set it to a plain value with set_params, and save again."
    )


def _is_ascii_identifier(key: object) -> bool:
    return isinstance(key, str) and key.isascii() and key.isidentifier()


def _get_library_class(estimator: object) -> type | None:
    """Return the nearest daskhoals class of `estimator`, as which a user's subclass is saved."""
    library_classes = (
        base for base in type(estimator).__mro__ if base.__module__.startswith("daskhoals.")
    )
    return next(library_classes, None)


def _get_parameters(estimator: object, estimator_class: type) -> dict[str, Any]:
    """Return the parameters of `estimator_class`, with defaults for those a subclass omits."""
    parameters = inspect.signature(estimator_class).parameters.values()
    values = {
        parameter.name: getattr(estimator, parameter.name, parameter.default)
        for parameter in parameters
    }
    return {
        name: redact_url(value) if isinstance(value, str) else value
        for name, value in values.items()
    }


def decode_value(value: Any, reader: ArchiveReader, construct: Callable[..., Any]) -> Any:
    """Invert ``encode_value``, reading the arrays from `reader`."""
    if isinstance(value, list):
        return [decode_value(element, reader, construct) for element in value]
    if not isinstance(value, dict):
        return value

    decoders: dict[str, Callable[[Any], Any]] = {
        "timedelta": pd.Timedelta,
        "path": Path,
        "labels": lambda parts: reader.read_labels(*parts),
        "index": lambda parts: pd.Index(parts[0], name=parts[1]),
        "array": reader.read_array,
        "series": lambda parts: pd.Series(*parts),
        "frame": lambda parts: pd.DataFrame(parts[0], range(len(parts[1]))).set_axis(parts[1]),
        "dict": lambda parts: dict(zip(*parts)),
        "tuple": tuple,
        "estimator": lambda parts: construct(*parts),
    }
    ((kind, content),) = value.items()
    return decoders[kind](decode_value(content, reader, construct))
