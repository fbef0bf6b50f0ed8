"""Conversion between attribute tables and the nested dicts of the model file."""

from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from daskhoals.data.feature_encoding import (
    ColumnEncoder,
    Encoding,
    NumberEncoder,
    TokenEncoder,
    VectorEncoder,
)
from daskhoals.data.feature_table import FeatureTable

# The names of the encoders and of their fields, in field order, are part of the file format.
ENCODER_TYPES: dict[str, type] = {
    "tokens": TokenEncoder,
    "number": NumberEncoder,
    "vector": VectorEncoder,
}
ENCODER_KEYS: dict[type, tuple[str, ...]] = {
    TokenEncoder: ("column", "is_text", "tokens", "idf"),
    NumberEncoder: ("column", "values", "quantiles"),
    VectorEncoder: ("columns", "mean", "components"),
}


def encode_feature_table(features: FeatureTable | None) -> dict[str, Any] | None:
    """Convert `features` to plain values, with its columns as the bytes of an Arrow IPC stream."""
    if features is None:
        return None
    sink, matrix = pa.BufferOutputStream(), features.encoding.matrix
    with pa.ipc.new_stream(sink, features.table.schema) as writer:
        writer.write_table(features.table)
    return {
        "table": np.frombuffer(sink.getvalue(), np.uint8),
        "has_row": features.has_row,
        "text": features.text,
        "encoders": [_encode_encoder(encoder) for encoder in features.encoding.encoders],
        "bounds": features.encoding.bounds,
        "matrix": {"values": matrix.data, "indices": matrix.indices, "indptr": matrix.indptr},
    }


def decode_feature_table(tree: dict[str, Any] | None) -> FeatureTable | None:
    """Invert `encode_feature_table`. Raise ``ValueError`` if the table is inconsistent."""
    if tree is None:
        return None
    table = pa.ipc.open_stream(pa.py_buffer(tree["table"])).read_all()
    table.validate()
    if table.num_columns and table.num_rows != len(tree["has_row"]):
        raise ValueError("an attribute table has the wrong number of rows")
    arrays = tuple(tree["matrix"][key] for key in ("values", "indices", "indptr"))
    matrix = sparse.csr_array(arrays, (len(tree["has_row"]), tree["bounds"][-1]))
    matrix.check_format()
    encoders = tuple(
        _decode_encoder(encoder, ENCODER_TYPES[encoder["kind"]]) for encoder in tree["encoders"]
    )
    encoding = Encoding(encoders, tree["bounds"], matrix)
    return FeatureTable(table, tree["has_row"], encoding, tree["text"])


def _encode_encoder(encoder: ColumnEncoder) -> dict[str, Any]:
    kind = next(
        kind for kind, encoder_type in ENCODER_TYPES.items() if type(encoder) is encoder_type
    )
    return {"kind": kind} | dict(zip(ENCODER_KEYS[type(encoder)], encoder))


def _decode_encoder(tree: dict[str, Any], encoder_type: type) -> ColumnEncoder:
    return encoder_type(*(tree[key] for key in ENCODER_KEYS[encoder_type]))
