"""Staged rows: tables written once to a scratch object, and read back by column and range.

An object is a series of frames. A frame is its columns' buffers (see `ColumnType.to_buffers`), then a `_FrameHeader` as
JSON, and then that header's CRC32C. Scratch is not synced, so a machine that crashes may leave a file of the right size
with other bytes in it. The buffers are therefore read in pages, whose checksums the header holds.
"""

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from dz.core import table as tables
from dz.core.column_types import type_of
from dz.core.garbage import without_garbage_collection
from dz.core.rows import SCAN_BYTES, Concat, Rows, Sliced, table_bytes
from dz.core.schema import Array, Schema
from dz.core.table import Table
from dz.errors import StoreError
from dz.storage import Buffer, Location

_LEAST_FRAME_BYTES = 2 << 20
_SMALL_FRAME_BYTES = 512 << 10  # Up to here, one request for the whole frame beats one for the header and one for rows.
_PAGE_BYTES = 64 << 10
_ALIGNMENT = 16  # Of each buffer in its frame: the size of the largest dtype.
_CRC_BYTES = 4


class Frame(NamedTuple):
    """Where one table lies in a scratch object."""

    rows: int
    start: int
    header_start: int
    end: int


class _FrameHeader(NamedTuple):
    """Plain lists, which a table of thousands of columns reads several times faster than a record for each."""

    entry_types: list[tuple[str, Sequence[int]]]  # The dtype and the shape that a row has in a column's first buffer.
    columns: dict[str, list[int]]  # The index of its entry type, and then the start and the size of each buffer.
    checksums: list[int]  # Of each page.


class LostScratchError(StoreError):
    """Staged rows are gone or damaged, so the checkpoint of the task that wrote them is worthless.

    `url` is that of the scratch object, if it is known.
    """

    url: str | None = None

    @staticmethod
    def of(location: Location, problem: str) -> "LostScratchError":
        error = LostScratchError(
            f"The scratch file {location} is {problem}. Run the build again, and leave its scratch folder alone "
            "while it runs."
        )
        error.url = location.url
        return error


def stage(out: Location, parts: Iterable[Table]) -> list[Frame]:
    """Write tables to one object, joining small ones and cutting large ones. `staged` reads them back."""
    return write_frames(out, joined(parts))


def staged(out: Location, frames: Iterable[Sequence[int]], schema: Schema) -> Rows:
    """The rows of `frames`. A column that was written as another number or time type is cast to the schema's."""
    return StagedRows(out, np.array(list(frames), np.int64).reshape(-1, len(Frame._fields)), schema)


def count_rows(frames: Iterable[Frame]) -> int:
    return sum(frame.rows for frame in frames)


def write_frames(out: Location, parts: Iterable[Table]) -> list[Frame]:
    """Write each table as one frame, holding only one at a time."""
    frames: list[Frame] = []

    def buffers() -> Iterator[Buffer]:
        position = 0
        for table in parts:
            body, header = _frame_body(table)
            text = json.dumps(header, separators=(",", ":")).encode()
            header_start = position + sum(map(len, body))
            end = header_start + len(text) + _CRC_BYTES
            frames.append(Frame(tables.length(table), position, header_start, end))
            position = end
            yield from (piece.data for piece in body)
            yield text + _crc_bytes(text)
            del table, body

    out.put(buffers(), sync=False)
    return frames


def _frame_body(table: Table) -> tuple[list[Array], _FrameHeader]:
    """A table's bytes, in pieces. Small buffers are copied into one piece, and a large one is a piece by itself."""
    entry_types: dict[tuple[np.dtype[Any], tuple[int, ...]], int] = {}
    columns: dict[str, list[int]] = {}
    pieces: list[Array] = []
    small: list[bytes] = []
    position = 0
    for name, values in table.items():
        arrays = type_of(values).to_buffers(values)
        columns[name] = column = [entry_types.setdefault((arrays[0].dtype, arrays[0].shape[1:]), len(entry_types))]
        for array in arrays:
            size = array.nbytes
            column += (position, size)
            if size < _PAGE_BYTES:
                small.append(array.tobytes())
            else:
                pieces += (np.frombuffer(b"".join(small), np.uint8), array.reshape(-1).view(np.uint8))
                small = []
            padding = -size % _ALIGNMENT
            small.append(bytes(padding))
            position += size + padding
    pieces.append(np.frombuffer(b"".join(small), np.uint8))
    stored_types: list[tuple[str, Sequence[int]]] = [(dtype.str, shape) for dtype, shape in entry_types]
    return pieces, _FrameHeader(stored_types, columns, _page_checksums(pieces))


def _page_checksums(pieces: Iterable[Array]) -> list[int]:
    """The CRC32C of each page of some bytes."""
    checksums: list[int] = []
    room = 0
    for piece in pieces:
        start = 0
        while start < len(piece):
            if not room:
                checksums.append(0)
                room = _PAGE_BYTES
            part = piece[start : start + room]
            checksums[-1] = google_crc32c.extend(checksums[-1], part)
            start += len(part)
            room -= len(part)
    return checksums


def _crc_bytes(data: bytes) -> bytes:
    return int(google_crc32c.value(data)).to_bytes(_CRC_BYTES, "little")


def _large_frame_bytes(columns: int) -> int:
    """Above this, a frame is not read at once."""
    return max(4 * SCAN_BYTES, 2 * table_bytes(columns))


def joined(parts: Iterable[Table]) -> Iterator[Table]:
    """The same rows, in tables that are each worth a frame and not too large to be read at once."""
    held: list[Table] = []
    held_bytes = 0
    for table in parts:
        if tables.length(table):
            held.append(table)
            held_bytes += tables.nbytes(table)
        if held_bytes > (large := _large_frame_bytes(len(table))):
            yield from tables.split_by_bytes(tables.concat(held), large // 2)
        elif held_bytes >= _LEAST_FRAME_BYTES:
            yield tables.concat(held)
        else:
            continue
        held, held_bytes = [], 0
    if held:
        yield tables.concat(held)


class StagedRows(Rows):
    """The rows of some frames of one object. `frames` has a row for each, since a client may hold a million."""

    def __init__(self, location: Location, frames: Array, schema: Schema) -> None:
        self.schema, self.location, self.frames = schema, location, frames
        self.ends = frames[:, 0].cumsum()

    def __len__(self) -> int:
        return int(self.ends[-1]) if len(self.ends) else 0

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[Table]:
        return self._by_frame().scan(start, stop, columns)

    def take(self, indices: Array, columns: Sequence[str]) -> Table:
        return self._by_frame().take(indices, columns)

    def slice(self, start: int, stop: int) -> Rows:
        if (start, stop) == (0, len(self)):
            return self
        first, last = int(self.ends.searchsorted(start, "right")), int(self.ends.searchsorted(stop))
        before = int(self.ends[first - 1]) if first else 0
        return Sliced(
            StagedRows(self.location, self.frames[first : last + 1], self.schema), start - before, stop - before
        )

    def _by_frame(self) -> Rows:
        frames = map(Frame._make, self.frames.tolist())
        return Concat(self.schema, [FrameRows(self.location, frame, self.schema) for frame in frames])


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
        body_bytes = frame.header_start - frame.start
        if self._is_best_read_whole(stop - start, columns):
            data = self._fetch([(frame.start, frame.end)])
            header = self._header(data[body_bytes:])
            self._check(data[:body_bytes], header.checksums)
            yield self._table(header, columns, stop - start, data, self._ranges(header, columns, start, stop))
            return
        header = self._header(self._fetch([(frame.header_start, frame.end)]))
        table_rows = stop - start if body_bytes <= SCAN_BYTES else 2 * self.scan_rows(columns)
        # The pages of a wide table hold whole columns, so to read it in steps is to read all of it each time.
        step = table_rows if body_bytes > _large_frame_bytes(len(header.columns)) else stop - start
        for first in range(start, stop, step):
            last = min(first + step, stop)
            data, ranges = self._fetch_pages(header, self._ranges(header, columns, first, last))
            table = self._table(header, columns, last - first, data, ranges)
            del data
            yield from tables.split_by_rows(table, table_rows) if last - first > table_rows else [table]

    def _is_best_read_whole(self, rows: int, columns: Sequence[str]) -> bool:
        size = self.frame.end - self.frame.start
        is_small = size <= _SMALL_FRAME_BYTES or (rows == self.frame.rows and size <= SCAN_BYTES // 2)
        return is_small and (len(columns) == len(self.schema) or not self.location.is_local)

    def _fetch(self, ranges: Sequence[Sequence[int]]) -> Array:
        """These ranges of the object, end to end."""
        offsets = list(itertools.accumulate((stop - start for start, stop in ranges), initial=0))
        data = np.empty(offsets[-1], np.uint8)
        buffers = (data[first:last].data for first, last in itertools.pairwise(offsets))
        try:
            self.location.read_into([(start, buffer) for (start, _), buffer in zip(ranges, buffers, strict=True)])
        except (FileNotFoundError, EOFError):
            raise LostScratchError.of(self.location, "missing or cut short") from None
        return data

    def _header(self, data: Array) -> _FrameHeader:
        text = data[:-_CRC_BYTES].tobytes()
        if _crc_bytes(text) != data[-_CRC_BYTES:].tobytes():
            raise LostScratchError.of(self.location, "damaged")
        with without_garbage_collection():
            return _FrameHeader(*json.loads(text))

    def _check(self, pages: Array, checksums: list[int]) -> None:
        if _page_checksums([pages]) != checksums:
            raise LostScratchError.of(self.location, "damaged")

    @staticmethod
    def _ranges(header: _FrameHeader, columns: Sequence[str], start: int, stop: int) -> Array:
        """The start and the size of these rows in each column's first buffer, and of all of its others."""
        entry_bytes = [np.dtype(dtype).itemsize * math.prod(shape) for dtype, shape in header.entry_types]
        ranges: list[int] = []
        for name in columns:
            entry_type, first, _, *shared = header.columns[name]
            ranges += (first + start * entry_bytes[entry_type], (stop - start) * entry_bytes[entry_type], *shared)
        return np.array(ranges, np.int64).reshape(-1, 2)

    def _fetch_pages(self, header: _FrameHeader, ranges: Array) -> tuple[Array, Array]:
        """The pages that hold these ranges of the frame, checked and end to end, and where the ranges lie in them."""
        frame, page_count = self.frame, len(header.checksums)
        starts, sizes = ranges.T
        first_pages = starts // _PAGE_BYTES
        stop_pages = np.where(sizes > 0, (starts + sizes - 1) // _PAGE_BYTES + 1, first_pages)
        opened, closed = (np.bincount(pages, minlength=page_count + 1) for pages in (first_pages, stop_pages))
        is_wanted = np.cumsum(opened - closed) > 0
        run_edges = np.flatnonzero(np.diff(is_wanted, prepend=False))
        runs = np.minimum(frame.start + run_edges * _PAGE_BYTES, frame.header_start).reshape(-1, 2)
        data = self._fetch(runs.tolist())
        self._check(data, list(itertools.compress(header.checksums, is_wanted)))
        skipped_bytes = np.cumsum(~is_wanted) * _PAGE_BYTES
        return data, np.stack([np.maximum(starts - skipped_bytes[first_pages], 0), sizes], axis=1)

    def _table(self, header: _FrameHeader, columns: Sequence[str], rows: int, data: Array, ranges: Array) -> Table:
        """The columns whose buffers are these `ranges` of `data`.

        What may outlive the rest is copied, lest it keep all of `data` alive: a small share of it, or a small column
        of varying size, which its reader holds until the other parts have come.
        """
        entry_types = [(np.dtype(dtype), (rows, *shape)) for dtype, shape in header.entry_types]
        is_small_share = 2 * int(ranges[:, 1].sum()) < len(data)
        starts = iter(ranges[:, 0].tolist())
        table: Table = {}
        for name in columns:
            field, column = self.schema[name], header.columns[name]
            dtype, shape = entry_types[column[0]]
            per_row: Array = np.ndarray(shape, dtype, data, next(starts))
            shared: list[memoryview] = []
            for size in column[4::2]:
                start = next(starts)
                buffer = data[start : start + size]
                shared.append((buffer.copy() if 2 * size < len(data) else buffer).data)
            if is_small_share or shared:
                per_row = per_row.copy()
            table[name] = field.column_type.from_buffers(per_row, shared, field.dtype)
        return table
