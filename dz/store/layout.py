"""How a store's arrays are named and cut into chunks and shards."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, NotRequired, TypeAlias, TypedDict

import numpy as np

from dz.core.hashing import digest
from dz.core.schema import Field, FieldRecord, Schema
from dz.core.units import ceil_div

CHUNK_BYTES = 256 << 10  # One chunk of every array together, decoded. It should fit a core's cache.
SHARD_BYTES = 256_000_000  # The most that one shard of every array together holds, decoded.
STORED_BYTES = 32 << 20  # What those shards should weigh in storage: a task holds them to upload them.
VARYING_BYTES = 64_000_000  # The most, decoded, of values that vary in size, which leaves room for longer ones later.
BLOCK_BYTES = 64 << 10  # One Zarr chunk of a list's items.
_LEAST_RESERVED_BYTES = 256 << 20
_RESERVE = 8  # The items of a list have so many times the room that they are expected to need in a shard.

Codec: TypeAlias = Literal["raw", "lz4", "shuffle-lz4", "row-lz4"]

ROOT = "zarr.json"  # The name of every Zarr document, and so of the store's root.
# The folders of an unfinished build and of the side arrays. `escape` gives no split these names.
WORK = ".dz"
SIDE_ARRAYS = ".tables"

# In a store that leaves a `RowMapping` to its reader: the bool array that marks where each of its rows starts.
ROW_STARTS = "\0window_start"

_SPANS = Field(np.dtype(np.int64), (2,), ["start", "length"])
_UNSAFE = re.compile(r"[/\\\x00-\x1f\x7f\ud800-\udfff]|^[. ]|^_(?=_)|^z(?=arr\.json$)|[. ]$")


class Blocks(NamedTuple):
    """How Zarr sees a list's items: in blocks of `items` each, of which every shard has room for `per_shard`."""

    items: int
    per_shard: int


class ArraySpecRecord(TypedDict):
    """An `ArraySpec` as a store keeps it."""

    slot: str
    path: str
    field: FieldRecord
    chunk_rows: int
    codec: Codec
    record_bytes: int
    blocks: NotRequired[tuple[int, int]]


class LayoutRecord(TypedDict):
    """A `Layout` as a store keeps it."""

    shard_rows: int
    arrays: list[ArraySpecRecord]


@dataclass(frozen=True)
class ArraySpec:
    """One Zarr array of every split. `slot` is its key in tables, and `path` its name on disk."""

    slot: str
    path: str
    field: Field
    chunk_rows: int
    codec: Codec
    record_bytes: int = 0  # With `row-lz4`: the most that one row takes.
    blocks: Blocks | None = None  # For a list.

    def to_json(self) -> ArraySpecRecord:
        record = ArraySpecRecord(
            slot=self.slot,
            path=self.path,
            field=self.field.to_json(lazy=True),
            chunk_rows=self.chunk_rows,
            codec=self.codec,
            record_bytes=self.record_bytes,
        )
        if self.blocks:
            record["blocks"] = self.blocks
        return record

    @staticmethod
    def from_json(record: ArraySpecRecord) -> "ArraySpec":
        field = Field.from_json(record["field"])
        blocks = Blocks(*record["blocks"]) if "blocks" in record else None
        return ArraySpec(
            record["slot"], record["path"], field, record["chunk_rows"], record["codec"], record["record_bytes"], blocks
        )


@dataclass(frozen=True)
class Layout:
    """Every array has the same rows in a shard. Each `chunk_rows` is a power of two that divides them."""

    shard_rows: int
    arrays: tuple[ArraySpec, ...]

    def shards(self, rows: int) -> int:
        return ceil_div(rows, self.shard_rows)

    def to_json(self) -> LayoutRecord:
        return LayoutRecord(shard_rows=self.shard_rows, arrays=[array.to_json() for array in self.arrays])

    @staticmethod
    def from_json(record: LayoutRecord) -> "Layout":
        return Layout(record["shard_rows"], tuple(map(ArraySpec.from_json, record["arrays"])))


@dataclass(frozen=True)
class Weight:
    """The codec of one array, and the bytes of a row before and after it."""

    codec: Codec
    decoded: float
    stored: float
    record_bytes: int = 0

    def scaled(self, factor: float) -> "Weight":
        return Weight(self.codec, self.decoded * factor, self.stored * factor, self.record_bytes)


def choose(schema: Schema, names: Mapping[str, str], weights: Mapping[str, Weight]) -> Layout:
    """A layout that does not depend on the number of rows, so that it suits what is appended too.

    Where rows vary in size, `weights` are those of the stretch in which they are largest.
    """
    lists = [slot for slot, field in schema.items() if field.is_list]
    schema = schema | {spans_slot(slot): _SPANS for slot in lists}
    names = {**names, **{spans_slot(slot): f"{names[slot]}.spans" for slot in lists}}
    weights = {**weights, **{spans_slot(slot): Weight("shuffle-lz4", _SPANS.row_bytes, 4) for slot in lists}}
    decoded = max(1.0, sum(weight.decoded for weight in weights.values()))
    stored = max(1.0, sum(weight.stored for weight in weights.values()))
    varying = max(1.0, sum(weights[slot].decoded for slot, field in schema.items() if not field.column_type.fixed_size))
    most_rows = max(1, int(min(SHARD_BYTES / decoded, STORED_BYTES / stored, VARYING_BYTES / varying)))
    shortest_chunk = min(1 << max(0, round(math.log2(CHUNK_BYTES / decoded))), power_of_two(most_rows))
    # A narrow array gets longer chunks, so that it does not cost a request for each chunk of a wide one.
    longest_chunk = max(shortest_chunk, min(128 * shortest_chunk, power_of_two(most_rows // 4)))
    # A shuffle mixes whole chunks of every array together, so among many narrow arrays they must stay short.
    if max(weight.decoded for weight in weights.values()) * 64 < decoded:
        longest_chunk = min(longest_chunk, 8 * shortest_chunk)
    paths = dict(zip(schema, escape(names[slot] for slot in schema), strict=True))
    arrays = []
    for slot, field in schema.items():
        weight = weights[slot]
        own_chunk = power_of_two(int(CHUNK_BYTES / 4 / max(1.0, weight.decoded)))
        chunk_rows = min(longest_chunk, max(shortest_chunk, own_chunk))
        arrays.append(ArraySpec(slot, paths[slot], field, chunk_rows, weight.codec, weight.record_bytes))
    multiple = max(array.chunk_rows for array in arrays)
    shard_rows = most_rows // multiple * multiple
    return Layout(shard_rows, tuple(_with_blocks(array, shard_rows, weights[array.slot]) for array in arrays))


def _with_blocks(array: ArraySpec, shard_rows: int, weight: Weight) -> ArraySpec:
    if not array.field.is_list:
        return array
    item_bytes = array.field.size * array.field.dtype.itemsize
    items = max(1, BLOCK_BYTES // item_bytes)
    reserved_bytes = max(_LEAST_RESERVED_BYTES, int(_RESERVE * weight.decoded * shard_rows))
    # Each chunk of rows begins a new block.
    per_shard = ceil_div(reserved_bytes, items * item_bytes) + shard_rows // array.chunk_rows
    return replace(array, blocks=Blocks(items, per_shard))


def spans_slot(slot: str) -> str:
    """The slot of the array that tells other readers where each row of a list starts, and its length."""
    return f"{slot}\0spans"


def power_of_two(at_most: int) -> int:
    return 1 << max(0, at_most.bit_length() - 1)


def escape(names: Iterable[str]) -> list[str]:
    """Names that Zarr and every filesystem can hold side by side, changed only where they must be."""
    taken: set[str] = set()
    paths = []
    for name in names:
        path = _UNSAFE.sub(lambda found: f"%{ord(found[0]):02X}", name) or "%"
        if len(path.encode()) > 200:
            path = f"{path[:40]}~{digest(name)[:12]}"
        unique, count = path, 1
        while _folded(unique) in taken:
            count += 1
            unique = f"{path}~{count}"
        taken.add(_folded(unique))
        paths.append(unique)
    return paths


def _folded(name: str) -> str:
    """Names that are equal in this form are one name on macOS."""
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", name).casefold())


def shard_key(split_path: str, array: ArraySpec, shard: int) -> str:
    """Zarr's default chunk key, below the store."""
    return f"{split_path}/{array.path}/c/{shard}" + "/0" * len(array.field.item.shape)
