"""Staged rows: tables written once to a scratch object, and read back by column and range.

An object is a series of frames. A frame is its columns' buffers (see `ColumnType.to_buffers`), and then a JSON header
that gives, for each column, the dtype of its first buffer and the offsets of all.
"""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dz.core import table as tables
from dz.core.column_types import type_of
from dz.core.rows import SCAN_BYTES, Concat, Rows
from dz.core.schema import Schema
from dz.core.table import Table
from dz.errors import StoreError
from dz.storage import Buffer, Location

_LEAST_FRAME_BYTES = 2 << 20
_SMALL_FRAME_BYTES = 512 << 10  # Up to here, one request for the whole frame beats one for the header and one for rows.


class Frame(NamedTuple):
    """Where one table lies in a scratch object."""

    rows: int
    start: int
    header_start: int
    end: int


class _ColumnHeader(NamedTuple):
    dtype: np.dtype[np.generic]
    offsets: list[int]  # Of each buffer, and of the last one's end.


class LostScratchError(StoreError):
    """Staged rows are gone, so the checkpoints of the tasks that wrote them are worthless."""


def stage(out: Location, parts: Iterable[Table]) -> list[Frame]:
    """Write tables to one object, joining small ones and cutting large ones. `staged` reads them back."""
    return write_frames(out, joined(parts))


def staged(out: Location, frames: Iterable[Sequence[int]], schema: Schema) -> Rows:
    """The rows of `frames`. A column that was written as another number or time type is cast to the schema's."""
    return Concat(schema, [FrameRows(out, Frame(*frame), schema) for frame in frames])


def count_rows(frames: Iterable[Frame]) -> int:
    return sum(frame.rows for frame in frames)


def write_frames(out: Location, parts: Iterable[Table]) -> list[Frame]:
    """Write each table as one frame, holding only one at a time."""
    frames: list[Frame] = []

    def buffers() -> Iterator[Buffer]:
        position = 0
        for table in parts:
            start, header = position, {}
            for name, values in table.items():
                arrays = type_of(values).to_buffers(values)
                offsets = list(itertools.accumulate((array.nbytes for array in arrays), initial=position))
                header[name] = [arrays[0].dtype.str, *offsets]
                yield from (array.reshape(-1).view(np.uint8).data for array in arrays)
                position = offsets[-1]
            text = json.dumps(header, separators=(",", ":")).encode()
            frames.append(Frame(tables.length(table), start, position, position + len(text)))
            position += len(text)
            yield text

    out.put(buffers(), sync=False)
    return frames


def joined(parts: Iterable[Table]) -> Iterator[Table]:
    """The same rows, in tables that are each worth a frame and not too large to be read at once."""
    held: list[Table] = []
    held_bytes = 0
    for table in parts:
        if tables.length(table):
            held.append(table)
            held_bytes += tables.nbytes(table)
        if held_bytes > 4 * SCAN_BYTES:
            yield from tables.split_by_bytes(tables.concat(held), 2 * SCAN_BYTES)
        elif held_bytes >= _LEAST_FRAME_BYTES:
            yield tables.concat(held)
        else:
            continue
        held, held_bytes = [], 0
    if held:
        yield tables.concat(held)


class FrameRows(Rows):
    """The rows of one frame."""

    def __init__(self, location: Location, frame: Frame, schema: Schema) -> None:
        self.schema, self.location, self.frame = schema, location, frame

    def __len__(self) -> int:
        return self.frame.rows

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[Table]:
        if start >= stop:
            return
        frame = self.frame
        if self._is_best_read_whole(stop - start, columns):
            (data,) = self._fetch([(frame.start, frame.end)])
            headers = _parse_header(data[frame.header_start - frame.start :], columns)
            ranges = self._ranges(headers, start, stop)
            buffers = [data[first - frame.start : last - frame.start] for first, last in ranges]
            yield self._table(headers, stop - start, buffers)
            return
        headers = _parse_header(self._fetch([(frame.header_start, frame.end)])[0], columns)
        step = 2 * self.scan_rows(columns)
        for first in range(start, stop, step):
            last = min(first + step, stop)
            yield self._table(headers, last - first, self._fetch(self._ranges(headers, first, last)))

    def _is_best_read_whole(self, rows: int, columns: Sequence[str]) -> bool:
        size = self.frame.end - self.frame.start
        is_small = size <= _SMALL_FRAME_BYTES or (rows == self.frame.rows and size <= SCAN_BYTES // 2)
        return is_small and (len(columns) == len(self.schema) or not self.location.is_local)

    def _fetch(self, ranges: Sequence[tuple[int, int]]) -> list[memoryview]:
        try:
            return self.location.read_ranges(ranges)
        except (FileNotFoundError, EOFError):
            raise LostScratchError(
                f"The scratch file {self.location} is missing or cut short. Run the build again, and leave its "
                "scratch folder alone while it runs."
            ) from None

    def _ranges(self, headers: dict[str, _ColumnHeader], start: int, stop: int) -> list[tuple[int, int]]:
        """For each column: these rows of its first buffer, and all of the others."""
        ranges = []
        for name, (dtype, offsets) in headers.items():
            row_bytes = dtype.itemsize * self.schema[name].size
            ranges.append((offsets[0] + start * row_bytes, offsets[0] + stop * row_bytes))
            ranges += itertools.pairwise(offsets[1:])
        return ranges

    def _table(self, headers: dict[str, _ColumnHeader], rows: int, buffers: Sequence[memoryview]) -> Table:
        table: Table = {}
        supply = iter(buffers)
        for name, (dtype, offsets) in headers.items():
            field = self.schema[name]
            per_row = np.require(np.frombuffer(next(supply), dtype), requirements="A").reshape(rows, *field.shape)
            shared = list(itertools.islice(supply, len(offsets) - 2))
            table[name] = field.column_type.from_buffers(per_row, shared, field.dtype)
        return table


def _parse_header(data: memoryview, columns: Sequence[str]) -> dict[str, _ColumnHeader]:
    header = json.loads(bytes(data))
    return {name: _ColumnHeader(np.dtype(header[name][0]), header[name][1:]) for name in columns}
