"""Staged rows: tables written once to a scratch object, and read back by column and range.

An object is a series of frames. A frame is its columns' raw bytes and then a JSON header that locates them. A text
column is its codes, the offsets of its distinct values, and those values in UTF-8.
"""

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from dz.core import table as tables
from dz.core.column_types import DictionaryArray, Values, code_dtype, objects
from dz.core.rows import SCAN_BYTES, Concat, Rows
from dz.core.schema import Array, Json, Schema
from dz.core.table import Table
from dz.errors import StoreError
from dz.storage import Buffer, Location

# A frame's row count, first byte, header's first byte, and end.
Frame: TypeAlias = Sequence[int]

_LEAST_FRAME = 2 << 20
_SMALL_FRAME = 512 << 10


def stage(out: Location, parts: Iterable[Table]) -> list[Frame]:
    """Write tables to one object, joining small ones. The result is JSON, and `staged` reads it back."""
    return write_frames(out, joined(parts))


def staged(out: Location, frames: Iterable[Frame], schema: Schema) -> Rows:
    """The rows of `frames`. A column that was written as another number or time type is cast to the schema's."""
    return Concat(schema, [FrameRows(out, frame, schema) for frame in frames])


def write_frames(out: Location, parts: Iterable[Table]) -> list[Frame]:
    """Write each table as one frame, holding only one at a time."""
    frames: list[Frame] = []

    def buffers() -> Iterator[Buffer]:
        at = 0
        for table in parts:
            start, header = at, {}
            for name, values in table.items():
                dtype, arrays = _flatten(values)
                offsets = list(itertools.accumulate((array.nbytes for array in arrays), initial=at))
                header[name] = [dtype, *offsets]
                yield from (array.data for array in arrays)
                at = offsets[-1]
            text = json.dumps(header, separators=(",", ":")).encode()
            frames.append([tables.length(table), start, at, at + len(text)])
            at += len(text)
            yield text

    out.put(buffers(), sync=False)
    return frames


def joined(parts: Iterable[Table]) -> Iterator[Table]:
    """The same rows, with small tables put together so that each is worth a frame."""
    held: list[Table] = []
    size = 0
    for table in parts:
        if tables.length(table):
            held.append(table)
            size += tables.nbytes(table)
        if size >= _LEAST_FRAME:
            yield tables.concat(held)
            held, size = [], 0
    if held:
        yield tables.concat(held)


def _flatten(values: Values) -> tuple[str, list[Array]]:
    if not isinstance(values, DictionaryArray):
        return values.dtype.str, [_bytes_of(values)]
    values = values.pruned() if len(values.values) > values.codes.size else values
    encoded = [value.encode("utf-8", "surrogatepass") for value in values.values.tolist()]
    codes = values.codes.astype(code_dtype(len(encoded)), copy=False)
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    return codes.dtype.str, [_bytes_of(codes), _bytes_of(offsets), np.frombuffer(b"".join(encoded), np.uint8)]


def _bytes_of(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class FrameRows(Rows):
    """The rows of one frame."""

    def __init__(self, location: Location, frame: Frame, schema: Schema) -> None:
        self.schema, self.location, self.frame = schema, location, frame

    def __len__(self) -> int:
        return int(self.frame[0])

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[Table]:
        if start >= stop:
            return
        rows, first, header_at, end = map(int, self.frame)
        whole = end - first <= _SMALL_FRAME or (stop - start == rows and end - first <= SCAN_BYTES // 2)
        if whole and (len(columns) == len(self.schema) or not self.location.is_local):
            (data,) = self._fetch([(first, end)])
            header = json.loads(bytes(data[header_at - first :]))
            ranges = self._ranges(header, start, stop, columns)
            yield self._build(header, stop - start, columns, [data[a - first : b - first] for a, b in ranges])
            return
        header = json.loads(bytes(self._fetch([(header_at, end)])[0]))
        step = 2 * self.scan_rows(columns)
        for at in range(start, stop, step):
            until = min(at + step, stop)
            yield self._build(header, until - at, columns, self._fetch(self._ranges(header, at, until, columns)))

    def _fetch(self, ranges: Sequence[tuple[int, int]]) -> list[memoryview]:
        try:
            return self.location.read_ranges(ranges)
        except (FileNotFoundError, EOFError):
            raise LostScratchError(
                f"The scratch file {self.location} is missing or cut short. Run the build again, and leave its "
                "scratch folder alone while it runs."
            ) from None

    def _ranges(self, header: Json, start: int, stop: int, columns: Sequence[str]) -> list[tuple[int, int]]:
        ranges = []
        for name in columns:
            dtype, *offsets = header[name]
            width = np.dtype(dtype).itemsize * self.schema[name].size
            ranges.append((offsets[0] + start * width, offsets[0] + stop * width))
            if len(offsets) > 2:
                ranges.append((offsets[1], offsets[3]))
        return ranges

    def _build(self, header: Json, rows: int, columns: Sequence[str], buffers: Sequence[memoryview]) -> Table:
        table: Table = {}
        supply = iter(buffers)
        for name in columns:
            dtype, *offsets = header[name]
            field = self.schema[name]
            array = np.require(np.frombuffer(next(supply), dtype), requirements="A").reshape(rows, *field.shape)
            if len(offsets) > 2:
                table[name] = _text(array, next(supply), offsets[2] - offsets[1])
            else:
                table[name] = array.astype(field.dtype, copy=False)
        return table


class LostScratchError(StoreError):
    """Staged rows are gone, so the receipts of the rounds that wrote them are worthless."""


def _text(codes: Array, dictionary: memoryview, split: int) -> DictionaryArray:
    offsets = np.frombuffer(dictionary[:split], np.int64)
    starts, stops = offsets[:-1], offsets[1:]
    if len(starts) > math.prod(codes.shape):
        used, inverse = np.unique(codes, return_inverse=True)
        starts, stops, codes = starts[used], stops[used], inverse.reshape(codes.shape).astype(codes.dtype)
    data = bytes(dictionary[split:])
    spans = zip(starts.tolist(), stops.tolist(), strict=True)
    if data.isascii():
        text = data.decode()
        return DictionaryArray(codes, objects([text[a:b] for a, b in spans]))
    return DictionaryArray(codes, objects([data[a:b].decode("utf-8", "surrogatepass") for a, b in spans]))
