"""Each group's last rows, which a store with a step on series keeps so that an append can go on from them.

They lie inside the folder of a split's first array, where other Zarr readers do not look. An object is a series of
frames. A frame is its columns' buffers (see `ColumnType.to_buffers`), and then a JSON header that gives, for each
column, the dtype of its first buffer and the offsets of all. This is part of the store's format, unlike scratch frames.
"""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence

import google_crc32c
import numpy as np

from dz.core import table as tables
from dz.core.column_types import type_of
from dz.core.rows import Concat, RangeRows, Rows
from dz.core.schema import Schema
from dz.core.table import Table
from dz.errors import CorruptStoreError
from dz.storage import Location
from dz.storage.scratch import Frame
from dz.store.manifest import HistoryRecord

FOLDER = "tails"
_READ_BYTES = 16 << 20


def write(location: Location, parts: Iterable[Table]) -> tuple[int, list[Frame]]:
    """Write each table as a frame. Returns the object's checksum, and the frames."""
    frames: list[Frame] = []
    total = 0

    def encoded() -> Iterator[bytes]:
        nonlocal total
        for table in parts:
            start = position = frames[-1].end if frames else 0
            header, buffers = {}, []
            for name, values in table.items():
                arrays = type_of(values).to_buffers(values)
                offsets = list(itertools.accumulate((array.nbytes for array in arrays), initial=position))
                header[name], position = [arrays[0].dtype.str, *offsets], offsets[-1]
                buffers += [array.tobytes() for array in arrays]
            data = b"".join([*buffers, json.dumps(header, separators=(",", ":")).encode()])
            frames.append(Frame(tables.length(table), start, position, start + len(data)))
            total = google_crc32c.extend(total, data)
            yield data

    location.put(encoded())
    return total, frames


def read(store: Location, record: HistoryRecord, schema: Schema) -> Rows:
    verify(store, record)
    return Concat(schema, [_HistoryFrameRows(store / record.path, frame, schema) for frame in record.frames])


class _HistoryFrameRows(RangeRows):
    def __init__(self, location: Location, frame: Frame, schema: Schema) -> None:
        self.schema, self.location, self.frame = schema, location, frame

    def __len__(self) -> int:
        return self.frame.rows

    def read(self, start: int, stop: int, columns: Sequence[str]) -> Table:
        header = json.loads(self.location.read(self.frame.header_start, self.frame.end))
        ranges = []
        for name in columns:
            first, *ends = header[name][1:]
            row_bytes = (ends[0] - first) // len(self)
            ranges += [(first + start * row_bytes, first + stop * row_bytes), *itertools.pairwise(ends)]
        buffers, table = iter(self.location.read_ranges(ranges)), Table()
        for name, no_rows in tables.empty(self.project(columns)).items():
            (dtype, _, *ends), field = header[name], self.schema[name]
            own, *shared = itertools.islice(buffers, len(ends))
            entry_shape = field.column_type.to_buffers(no_rows)[0].shape[1:]
            per_row = np.frombuffer(own, dtype).reshape(stop - start, *entry_shape)
            table[name] = field.column_type.from_buffers(per_row, shared, field.dtype)
        return table


def _checksum(location: Location, size: int) -> int:
    total = 0
    for start in range(0, size, _READ_BYTES):
        total = google_crc32c.extend(total, location.read(start, min(start + _READ_BYTES, size)))
    return total


def verify(store: Location, history: HistoryRecord) -> None:
    try:
        sound = bool(history.frames) and _checksum(store / history.path, history.frames[-1].end) == history.checksum
    except FileNotFoundError:
        sound = False
    if not sound:
        raise CorruptStoreError(
            f"{store / history.path}, from which an append continues the series, is missing or damaged. Restore it, "
            'or build the store again with mode="overwrite".',
            hint={"mode": "overwrite"},
        )
