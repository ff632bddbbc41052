"""Checks that a manifest's sections agree, before any of them decides what is read or allocated.

The manifest's checksum finds damage. These find what a program that rewrote it got wrong, and raise `ValueError`.
"""

from typing import TYPE_CHECKING

import numpy as np

from dz.core import table as tables
from dz.core.schema import Schema, bare
from dz.core.units import ceil_div
from dz.steps.op import run_ops
from dz.store import sparse
from dz.store.layout import ROW_STARTS, Layout, escape
from dz.store.shard import DIGEST_CHARS

if TYPE_CHECKING:
    from dz.store.manifest import Reading, SplitRecord

_MOST_BYTES = 1 << 60


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def check_layout(layout: Layout) -> None:
    _require(bool(layout.arrays), "there are no arrays")
    for array in layout.arrays:
        chunks, rest = divmod(layout.shard_rows, array.chunk_rows)
        _require(array.chunk_rows > 0 and 0 < chunks < 1 << 24 and not rest, "chunks do not divide a shard")
        _require(escape([array.path]) == [array.path], "an array has no folder of its own")
        field = array.field
        _require(min(field.item.shape, default=1) > 0 and field.dtype.kind in "biufcmMO", "an array has no type")
        _require(not field.is_sparse and field.is_list == (array.blocks is not None), "an array has no layout")
        _require(array.blocks is None or 0 < min(array.blocks) <= max(array.blocks) < 1 << 24, "a list has no room")
        least, most = (1, sparse.LARGEST_ROW - 1) if array.codec == "row-lz4" else (0, 0)
        _require(least <= array.record_bytes <= most, "records do not fit the codec")


def check_splits(splits: "tuple[SplitRecord, ...]", layout: Layout) -> None:
    _require([split.path for split in splits] == escape(split.name for split in splits), "a split has another's folder")
    flags = next((array for array in layout.arrays if array.slot == ROW_STARTS), None)
    for split in splits:
        digest_chars = [layout.shards(split.rows) * DIGEST_CHARS] * len(layout.arrays)
        _require(
            split.rows > 0 and [len(array.digests) for array in split.arrays] == digest_chars, "shards are missing"
        )
        _require(all(0 < array.nbytes < _MOST_BYTES for array in split.arrays), "an array has no size")
        _require((flags is None) == (split.start_counts is None), "starts are counted without their flags")
        if flags and split.start_counts is not None:
            _require(len(split.start_counts) == ceil_div(split.rows, flags.chunk_rows), "starts are not counted")
            _require(all(0 <= count <= flags.chunk_rows for count in split.start_counts), "too many rows start")


def check_reading(reading: "Reading", layout: Layout, fields: Schema) -> None:
    """Check the fields' types, by evaluating them on an empty table."""
    schema = {array.slot: bare(array.field) for array in layout.arrays}
    table = tables.empty(schema)
    _require((reading.mapping is not None) == (ROW_STARTS in schema), "a mapping has no flags")
    if mapping := reading.mapping:
        mapping.check_stored()
        schema = mapping.writes()
        table = mapping.gather(table, np.zeros(0, np.intp), schema)
    table = run_ops(reading.ops, table)
    _require(reading.exprs.keys() == fields.keys(), "a field is not made")
    for name, expr in reading.exprs.items():
        _require(all(tables.field_of(table[slot]) == field for slot, field in expr.slots().items()), "a slot differs")
        _require(tables.field_of(expr.evaluate(table)) == bare(fields[name]), "a field differs")
