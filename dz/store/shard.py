"""Zarr v3 shards as bytes. zarr-python would write them three times and read them forty times more slowly.

A shard is its chunks, each ending in its CRC32C; then a table of those checksums, in bytes that Zarr's index leaves
unclaimed; then the index and its CRC32C. The manifest holds a digest of table and index, so a reader that has fetched
only these can tell every chunk of this shard from the same chunk of any other.

The shard of a list is the same to dz. `dz.store.blocks` says what is in its chunks, and how Zarr reads them.
"""

import hashlib
import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import google_crc32c
import numpy as np
from numcodecs import VLenBytes, VLenUTF8, blosc

from dz.core import ragged
from dz.core.column_types import BYTES, DENSE, DICTIONARY, ColumnType
from dz.core.ragged import Ragged
from dz.core.schema import Array, Field
from dz.core.units import ceil_div
from dz.errors import StoreError, quoted
from dz.storage import Buffer
from dz.store import blocks, sparse
from dz.store.blocks import ABSENT
from dz.store.blocks import CHECKSUM_BYTES as CHECKSUM_BYTES
from dz.store.layout import ArraySpec, Codec, Layout, Weight

LEVEL = 5
LIST_LEVEL = 1  # Token ids shrink almost as much at this level, in two thirds of the time.
DIGEST_CHARS = 16
_LARGEST_SHARD = 1 << 40
_BLOSC_LIMIT = 1 << 30
_BLOSC_SIZES = struct.Struct("<4xi4xi")
_LZ4_BEST_RATIO = 256
_BLANK_RECORD_BYTES = 18  # With `row-lz4`: a row's offset, its length and its two sequences.
_LENGTHS = Field(np.dtype(np.uint32))

BlocksDecoder = Callable[[Sequence[memoryview], Field, Array], None]


class DamageError(Exception):
    """Bytes are not what was written. The message completes the sentence "The shard …"."""


def crc(data: Buffer | Array) -> int:
    """CRC32C without a copy: the library takes bytes and arrays, but not memory views."""
    return int(google_crc32c.value(data if isinstance(data, bytes | np.ndarray) else np.frombuffer(data, np.uint8)))


class ChunkEncoding(ABC):
    """Zarr's array-to-bytes codec for one column type. Rows go in and come out as batches hold them."""

    @abstractmethod
    def item_bytes(self, dtype: np.dtype[Any]) -> int:
        """The size of the items whose bytes Blosc may shuffle."""

    @abstractmethod
    def to_bytes(self, rows: Array) -> Array:
        """A flat uint8 array, which may be a view of `rows`."""

    @abstractmethod
    def from_bytes(self, data: Buffer, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
        """The rows, which may be a view of `data`. Raises `ValueError` if the bytes are not rows of this shape."""


class _DenseEncoding(ChunkEncoding):
    def item_bytes(self, dtype: np.dtype[Any]) -> int:
        return int(dtype.itemsize)

    def to_bytes(self, rows: Array) -> Array:
        return np.ascontiguousarray(rows).reshape(-1).view(np.uint8)

    def from_bytes(self, data: Buffer, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
        return np.frombuffer(data, dtype).reshape(shape)


class _StringEncoding(ChunkEncoding):
    """The number of strings, and then the length and the bytes of each."""

    def __init__(self, codec: VLenUTF8 | VLenBytes) -> None:
        self.codec = codec

    def item_bytes(self, dtype: np.dtype[Any]) -> int:
        return 1

    def to_bytes(self, rows: Array) -> Array:
        try:
            return np.frombuffer(self.codec.encode(rows.reshape(-1).copy()), np.uint8)
        except UnicodeEncodeError as error:
            problem = f"The text {quoted(error.object)} is not valid Unicode, so Zarr cannot hold it."
            raise StoreError(f"{problem} Mend it with map, or drop its column.", hint={"drop": ...}) from None

    def from_bytes(self, data: Buffer, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
        # numcodecs allocates whatever number it reads, and gives a `SystemError` for a negative length.
        if int.from_bytes(data[:4], "little") != math.prod(shape):
            raise ValueError("another number of strings")
        try:
            rows: Array = self.codec.decode(data)
        except SystemError:
            raise ValueError("a string of negative length") from None
        return rows.reshape(shape)


_ENCODINGS: dict[ColumnType[Any], ChunkEncoding] = {
    DENSE: _DenseEncoding(),
    DICTIONARY: _StringEncoding(VLenUTF8()),
    BYTES: _StringEncoding(VLenBytes()),
}


def flatten(rows: Array, field: Field | None = None) -> Array:
    """The bytes of a chunk of these rows, before they are compressed. Without `field`, objects are text."""
    return _ENCODINGS[(field or Field(rows.dtype)).column_type].to_bytes(rows)


def rows_checksum(rows: Array | Ragged, field: Field) -> int:
    """What the manifest keeps of the rows of a chunk that is not full."""
    if isinstance(rows, Ragged):
        return crc(np.concatenate([flatten(rows.lengths), flatten(rows.values, field.item)]))
    return crc(flatten(rows, field))


def unflatten(data: Buffer, field: Field, rows: int) -> Array:
    """The rows that `flatten` was given. They may be a view of `data`, read-only and unaligned."""
    return _ENCODINGS[field.column_type].from_bytes(data, field.dtype, (rows, *field.shape))


def type_size(field: Field) -> int:
    """Blosc's `typesize`."""
    return _ENCODINGS[field.column_type].item_bytes(field.dtype)


def compress(data: Array, codec: Codec, field: Field, level: int = LEVEL) -> Buffer:
    """Flat bytes as a chunk, less its checksum. A raw chunk is a view of `data`."""
    if codec == "raw":
        return data.data
    # One block, since Blosc's own threads would order several differently from run to run.
    return bytes(blosc.compress(data, b"lz4", level, int(codec == "shuffle-lz4"), len(data), type_size(field)))


def encode_lists(rows: Ragged, spec: ArraySpec) -> bytes:
    """A chunk of a list's rows, less its checksum."""
    field, block_items = spec.field.item, _block_items(spec)
    bodies = [compress(flatten(rows.lengths.astype(_LENGTHS.dtype)), "shuffle-lz4", _LENGTHS)]
    for start in range(0, len(rows.values), block_items):
        items = rows.values[start : start + block_items]
        if missing := block_items - len(items):
            items = np.concatenate([items, field.column_type.blank_batch(field.dtype, (missing, *field.shape))])
        bodies.append(compress(flatten(items, field), spec.codec, field, LIST_LEVEL))
    return blocks.join(bodies)


def list_lengths(body: Buffer, spec: ArraySpec) -> Array:
    """The length of each row of what `encode_lists` gave."""
    return _decode_block(blocks.split(body)[0], _LENGTHS, spec.chunk_rows)


def _block_items(spec: ArraySpec) -> int:
    return spec.blocks.items if spec.blocks else spec.chunk_rows


def choose_codec(rows: Array | Ragged, field: Field) -> Weight:
    """Choose a codec from some rows. LZ4 is slow on data that it barely shrinks, so that is stored raw."""
    if isinstance(rows, Ragged):
        item = choose_codec(rows.values, field.item)
        decoded = _LENGTHS.row_bytes + item.decoded * len(rows.values) / max(1, len(rows))
        # Blocks are padded, and only a compressed one stores none of that.
        return Weight("lz4" if item.codec == "raw" else item.codec, decoded, decoded * item.stored / item.decoded)
    if field.row_bytes > _BLOSC_LIMIT:
        return Weight("raw", field.row_bytes, field.row_bytes)
    flat = flatten(rows, field)
    decoded = len(flat) / len(rows) if len(rows) else field.row_bytes
    flat = flat[: 256 << 10]
    if len(flat) < 4096:
        return Weight("lz4", decoded, decoded)
    plain, shuffled = (len(compress(flat, codec, field)) / len(flat) for codec in ("lz4", "shuffle-lz4"))
    if shuffled < 0.5 and plain > max(0.1, 1.5 * shuffled):
        return Weight("shuffle-lz4", decoded, decoded * shuffled)
    return Weight("lz4", decoded, decoded * plain) if plain < 0.5 else Weight("raw", decoded, decoded)


def decode(chunk: Buffer, spec: ArraySpec, out: Array | None = None) -> Array:
    """All `chunk_rows` rows of a checked chunk, with any padding.

    They are decoded into the contiguous `out` if it is given. Otherwise those of a raw chunk are a view of it, which
    is read-only and may be unaligned. A list gives a `Ragged` of its own, and takes no `out`.
    """
    if spec.blocks:
        return decode_lists(chunk, spec)  # type: ignore[return-value]
    body = memoryview(chunk)[:-CHECKSUM_BYTES]
    if spec.codec != "raw":
        return _decode_block(body, spec.field, spec.chunk_rows, out)
    return _written_to(out, unflatten(body, spec.field, spec.chunk_rows))


def _decode_block(body: Buffer, field: Field, rows: int, out: Array | None = None) -> Array:
    if field.dtype.hasobject:
        return _written_to(out, unflatten(blosc.decompress(body), field, rows))
    out = np.empty((rows, *field.shape), field.dtype) if out is None else out
    blosc.decompress(body, out.reshape(-1).view(np.uint8))
    return out


def _written_to(out: Array | None, rows: Array) -> Array:
    if out is None:
        return rows
    out[...] = rows
    return out


def decode_blocks(stored: Sequence[memoryview], field: Field, out: Array) -> None:
    """Fill `out` with the items of some blocks of a list, each of which ends in its checksum."""
    for block, own in zip(stored, np.split(out, len(stored)), strict=True):
        _decode_block(block[:-CHECKSUM_BYTES], field, len(own), own)


def decode_lists(chunk: Buffer, spec: ArraySpec, decode_blocks: BlocksDecoder = decode_blocks) -> Ragged:
    """As `decode`. The loader has a faster way to decode blocks."""
    field, block_items, body = spec.field.item, _block_items(spec), memoryview(chunk)[:-CHECKSUM_BYTES]
    lengths, *stored = (body[offset : offset + size] for offset, size in blocks.ranges(body))
    items = np.empty((len(stored) * block_items, *field.shape), field.dtype)
    rows = ragged.of_lengths(items, _decode_block(lengths[:-CHECKSUM_BYTES], _LENGTHS, spec.chunk_rows))
    total = int(rows.offsets[-1])
    if ceil_div(total, block_items) != len(stored):
        raise ValueError("lengths that do not add up to its items")
    if stored:
        decode_blocks(stored, field, items)
    # A few short rows must not keep a block of padding alive.
    rows.values = items[:total].copy() if 4 * total < 3 * len(items) else items[:total]
    return rows


def check_last_chunk(chunk: Buffer, spec: ArraySpec, rows: int, checksum: int | None) -> None:
    """Check a chunk that is not full against the manifest's checksum of its `rows` rows.

    An append rewrites that chunk, so the manifest does not vouch for its bytes, and they are decoded with care.
    """
    try:
        body = memoryview(chunk)[:-CHECKSUM_BYTES]
        if spec.blocks:
            lengths, *bodies = blocks.split(body)
            _check_blosc_header(lengths, _LENGTHS, spec.chunk_rows)
            for block in bodies:
                _check_blosc_header(block, spec.field.item, spec.blocks.items)
        elif spec.codec != "raw":
            _check_blosc_header(body, spec.field, spec.chunk_rows)
        values = decode(chunk, spec)[:rows]
        sound = rows_checksum(values, spec.field) == checksum
        if sound and spec.record_bytes:
            # The loader decodes such a chunk row by row, which not every Blosc frame of the same rows allows.
            sparse.inflate(sparse.spread([chunk], spec.chunk_rows, spec.record_bytes)[0], np.arange(rows), values)
            sound = crc(flatten(values)) == checksum
    except (ValueError, IndexError, RuntimeError, struct.error):
        sound = False
    if not sound:
        raise DamageError("is not the one that was written: it is stale, or from another store")


def _check_blosc_header(body: memoryview, field: Field, rows: int) -> None:
    """Blosc believes the sizes in its header, and reads or allocates as much as they say."""
    decoded_bytes, stored_bytes = _BLOSC_SIZES.unpack_from(body)
    if field.column_type.fixed_size:
        plausible = decoded_bytes == rows * field.row_bytes
    else:
        plausible = 0 < decoded_bytes <= _LZ4_BEST_RATIO * len(body)
    if stored_bytes != len(body) or not plausible:
        raise ValueError("a Blosc header with other sizes")


def index_bytes(slots: int) -> int:
    """The length of the checksums and the index of a shard that has room for `slots` chunks."""
    return 20 * slots + 4


def estimate_split_bytes(layout: Layout, weights: Mapping[str, Weight], rows: int) -> float:
    """What the shards of a split weigh. In a small one, that is mostly their indexes and each last chunk's padding."""
    total = rows * sum(weight.stored for weight in weights.values())
    for spec in layout.arrays:
        index = index_bytes(layout.shard_rows // spec.chunk_rows)
        if spec.blocks:
            index += blocks.index_bytes(spec.blocks.per_shard)
        total += layout.shards(rows) * index + (-rows % spec.chunk_rows) * _blank_row_bytes(spec)
    return total


def _blank_row_bytes(spec: ArraySpec) -> float:
    field = spec.field if spec.field.column_type.fixed_size else _LENGTHS
    if spec.codec == "raw":
        return field.row_bytes
    return field.row_bytes / _LZ4_BEST_RATIO + (_BLANK_RECORD_BYTES if spec.record_bytes else 0)


@dataclass(frozen=True)
class ShardIndex:
    """The end of a shard: each chunk's offset and length in `ranges`, and its checksum."""

    ranges: Array
    checksums: Array

    @staticmethod
    def parse(data: Buffer, slots: int) -> "ShardIndex":
        if len(data) != index_bytes(slots):
            raise DamageError("is cut short" if len(data) else "is empty")
        view = memoryview(data)
        if crc(view[4 * slots : -4]) != int.from_bytes(view[-4:], "little"):
            raise DamageError("has a damaged index, or is cut short")
        index = ShardIndex(
            np.frombuffer(view[4 * slots : -4], "<u8").reshape(slots, 2), np.frombuffer(view[: 4 * slots], "<u4")
        )
        if index.checksums[index.ranges[:, 0] == ABSENT].any():
            raise DamageError("has a damaged table of checksums")
        return index

    def digest(self, chunks: int) -> str:
        """Of the first `chunks` chunks, which an append leaves as they are."""
        data = self.ranges[:chunks].tobytes() + self.checksums[:chunks].tobytes()
        return hashlib.blake2b(data, digest_size=DIGEST_CHARS // 2).hexdigest()

    def byte_range(self, first: int, last: int) -> tuple[int, int]:
        """The bytes that hold the chunks from `first` up to `last`."""
        start, (offset, length) = self.ranges.item(first, 0), self.ranges[last - 1].tolist()
        if ABSENT in (start, offset) or not start <= offset <= offset + length < _LARGEST_SHARD:
            raise DamageError("lacks a chunk")
        return start, offset + length

    def checked_chunks(self, data: Buffer, first: int, last: int) -> list[memoryview]:
        """Cut the bytes of `byte_range(first, last)` into chunks, and check each."""
        view, flat, base = memoryview(data), np.frombuffer(data, np.uint8), self.ranges.item(first, 0)
        bounds = [(offset - base, offset - base + length) for offset, length in self.ranges[first:last].tolist()]
        chunks, wanted = [view[start:stop] for start, stop in bounds], self.checksums[first:last]
        checksum = google_crc32c.value
        if (
            not all(0 <= start <= stop - CHECKSUM_BYTES and stop <= len(flat) for start, stop in bounds)
            or b"".join([chunk[-CHECKSUM_BYTES:] for chunk in chunks]) != wanted.tobytes()
            or [checksum(flat[start : stop - CHECKSUM_BYTES]) for start, stop in bounds] != wanted.tolist()
        ):
            raise DamageError("has a chunk that fails its checksum")
        return chunks


class ShardEncoder:
    """Lays chunks end to end, and makes the index that describes them. The first lies at `start`."""

    def __init__(self, slots: int, start: int = 0) -> None:
        self.slots, self.start = slots, start
        self.lengths: list[int] = []
        self.checksums: list[int] = []

    def add(self, body: Buffer) -> bytes:
        """Note a chunk, and return the checksum that must follow it."""
        checksum = crc(body)
        self.lengths.append(len(body) + CHECKSUM_BYTES)
        self.checksums.append(checksum)
        return checksum.to_bytes(4, "little")

    def finish(self) -> bytes:
        count = len(self.lengths)
        index = np.full((self.slots, 2), ABSENT, "<u8")
        index[:count, 1] = self.lengths
        index[:count, 0] = self.start + np.cumsum(index[:count, 1]) - index[:count, 1]
        checksums = np.zeros(self.slots, "<u4")
        checksums[:count] = self.checksums
        data = index.tobytes()
        return checksums.tobytes() + data + crc(data).to_bytes(4, "little")
