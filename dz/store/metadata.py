"""The `zarr.json` documents that let other readers open a store.

They are a few lines of JSON, written here because importing zarr-python would cost a fifth of a small build. The
tests open every kind with zarr-python, xarray and TensorStore.
"""

import json
from typing import Any, TypeAlias

import numpy as np

from dz.core.schema import Field, labels_or_references
from dz.store.layout import ArraySpec
from dz.store.shard import LEVEL, LIST_LEVEL, type_size

Document: TypeAlias = dict[str, Any]

ZSTD_LEVEL = 1
_CF_UNITS = {
    "D": "days",
    "h": "hours",
    "m": "minutes",
    "s": "seconds",
    "ms": "milliseconds",
    "us": "microseconds",
    "ns": "nanoseconds",
}
_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC = {"name": "crc32c"}


def serialise(document: Document) -> bytes:
    return json.dumps(document, allow_nan=False, separators=(",", ":")).encode()


def group_document(attributes: Document | None = None) -> Document:
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes or {}}


def array_document(spec: ArraySpec, rows: int, shard_rows: int, items: int | None = None) -> Document:
    """For a list, it describes the `items` up to the end of its last row. Each shard has a reserved range of them."""
    field, chunk_rows, first_axis = spec.field.item, spec.chunk_rows, "row"
    if spec.blocks:
        chunk_rows, first_axis = spec.blocks.items, f"{spec.path}_item"
        rows, shard_rows = items or 0, spec.blocks.items * spec.blocks.per_shard
    codecs = [_to_bytes_codec(field)]
    if spec.codec != "raw":
        shuffle = "shuffle" if spec.codec == "shuffle-lz4" else "noshuffle"
        level = LIST_LEVEL if spec.blocks else LEVEL
        blosc = {"cname": "lz4", "clevel": level, "shuffle": shuffle, "typesize": type_size(field), "blocksize": 0}
        codecs.append({"name": "blosc", "configuration": blosc})
    sharding = {
        "chunk_shape": [chunk_rows, *field.shape],
        "codecs": [*codecs, _CRC],
        "index_codecs": [_BYTES, _CRC],
        "index_location": "start" if spec.blocks else "end",
    }
    return {
        **_array_document(field, rows, shard_rows, [{"name": "sharding_indexed", "configuration": sharding}]),
        "dimension_names": [first_axis, *(f"{spec.path}_axis{axis + 1}" for axis in range(len(field.shape)))],
        "attributes": _attributes(spec),
    }


def side_array_document(field: Field, rows: int, chunk_rows: int) -> Document:
    zstd = {"name": "zstd", "configuration": {"level": ZSTD_LEVEL, "checksum": False}}
    return _array_document(field, rows, chunk_rows, [_to_bytes_codec(field), zstd, _CRC])


def _to_bytes_codec(field: Field) -> Document:
    name = {"O": "vlen-utf8", "S": "vlen-bytes"}.get(field.kind)
    return {"name": name, "configuration": {}} if name else _BYTES


def _array_document(field: Field, rows: int, rows_in_object: int, codecs: list[Document]) -> Document:
    kind = field.kind
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [rows, *field.shape],
        "data_type": {"O": "string", "S": "variable_length_bytes", "M": "int64", "m": "int64"}.get(
            kind, field.dtype.name
        ),
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [rows_in_object, *field.shape]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": {"O": "", "S": "", "b": False, "f": 0.0, "c": [0.0, 0.0]}.get(kind, 0),
        "codecs": codecs,
    }


def _attributes(spec: ArraySpec) -> Document:
    field = spec.field
    attributes = labels_or_references(field)
    if field.dtype.kind in "mM":
        unit, multiple = np.datetime_data(field.dtype)
        if unit not in _CF_UNITS or multiple != 1:
            attributes["numpy_dtype"] = str(field.dtype)
        elif field.dtype.kind == "m":
            attributes["units"] = _CF_UNITS[unit]
        else:
            attributes |= {"units": f"{_CF_UNITS[unit]} since 1970-01-01", "calendar": "proleptic_gregorian"}
    return attributes
