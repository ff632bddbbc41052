"""How a store's arrays are named and cut into chunks and shards."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

from dz.core.hashing import digest
from dz.core.schema import Field, Json, Schema

CHUNK_BYTES = 256 << 10  # One chunk of every array together, decoded. It should fit a core's cache.
SHARD_BYTES = 256_000_000  # The most that one shard of every array together holds, decoded.
STORED_BYTES = 32 << 20  # What those shards should weigh in storage: a task holds them to upload them.

Codec: TypeAlias = Literal["raw", "lz4", "shuffle-lz4", "row-lz4"]

# The folder of an unfinished build. `escape` gives no split this name.
WORK = ".dz"

_UNSAFE = re.compile(r"[/\\\x00-\x1f\x7f\ud800-\udfff]|^[. ]|^_(?=_)|^z(?=arr\.json$)|[. ]$")


@dataclass(frozen=True)
class ArraySpec:
    """One Zarr array of every split. `slot` is its key in tables, and `path` its name on disk."""

    slot: str
    path: str
    field: Field
    chunk_rows: int
    codec: Codec
    record_bytes: int = 0  # With `row-lz4`: the most that one row takes.

    def to_json(self) -> Json:
        return {**vars(self), "field": self.field.to_json()}

    @staticmethod
    def from_json(data: Json) -> "ArraySpec":
        return ArraySpec(**{**data, "field": Field.from_json(data["field"])})


@dataclass(frozen=True)
class Layout:
    """Every array has the same rows in a shard. Each `chunk_rows` is a power of two that divides them."""

    shard_rows: int
    arrays: tuple[ArraySpec, ...]

    def shards(self, rows: int) -> int:
        return -(-rows // self.shard_rows)

    def to_json(self) -> Json:
        return {"shard_rows": self.shard_rows, "arrays": [array.to_json() for array in self.arrays]}

    @staticmethod
    def from_json(data: Json) -> "Layout":
        return Layout(data["shard_rows"], tuple(map(ArraySpec.from_json, data["arrays"])))


@dataclass(frozen=True)
class Weight:
    """What a row of one array weighs, decoded and stored, as a sample showed."""

    codec: Codec
    decoded: float
    stored: float
    record_bytes: int = 0


def choose(schema: Schema, names: Mapping[str, str], weights: Mapping[str, Weight]) -> Layout:
    """A layout that does not depend on the number of rows, so that it suits what is appended too."""
    decoded = max(1.0, sum(weight.decoded for weight in weights.values()))
    stored = max(1.0, sum(weight.stored for weight in weights.values()))
    # Text is only known from a sample, so it gets room to be longer.
    bound = decoded + 3 * sum(weights[slot].decoded for slot, field in schema.items() if field.is_text)
    most = max(1, int(min(SHARD_BYTES / bound, STORED_BYTES / stored)))
    base = min(1 << max(0, round(math.log2(CHUNK_BYTES / decoded))), power_of_two(most))
    # A narrow array gets longer chunks, so that it does not cost a request for each chunk of a wide one.
    longest = max(base, min(128 * base, power_of_two(most // 4)))
    # A shuffle mixes whole chunks of every array together, so among many narrow arrays they must stay short.
    if max(weight.decoded for weight in weights.values()) * 64 < decoded:
        longest = min(longest, 8 * base)
    paths = dict(zip(schema, escape(names[slot] for slot in schema), strict=True))
    arrays = []
    for slot, field in schema.items():
        rows = min(longest, max(base, power_of_two(int(CHUNK_BYTES / 4 / max(1.0, weights[slot].decoded)))))
        arrays.append(ArraySpec(slot, paths[slot], field, rows, weights[slot].codec, weights[slot].record_bytes))
    unit = max(array.chunk_rows for array in arrays)
    return Layout(most // unit * unit, tuple(arrays))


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
        while unique.casefold() in taken:
            count += 1
            unique = f"{path}~{count}"
        taken.add(unique.casefold())
        paths.append(unique)
    return paths


def shard_key(split_path: str, array: ArraySpec, shard: int) -> str:
    """Zarr's default chunk key, below the store."""
    return f"{split_path}/{array.path}/c/{shard}" + "/0" * len(array.field.shape)
