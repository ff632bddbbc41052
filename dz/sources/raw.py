"""Arrays that lie uncompressed at a known offset, read by range."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from dz.core.rows import SCAN_BYTES, Concat, RangeRows, Rows, Zipped
from dz.core.schema import Array, Schema
from dz.core.table import Table
from dz.sources.columns import schema_for, split_members, values_of

_ALIGNMENT = 64


class Readable(Protocol):
    def read_into(self, targets: Sequence[tuple[int, memoryview]]) -> None: ...


def _allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Array, memoryview]:
    """A new array that frameworks can take without a copy, and its bytes."""
    size = math.prod(shape) * dtype.itemsize
    spare = np.empty(size + _ALIGNMENT, np.uint8)
    skip = -spare.ctypes.data % _ALIGNMENT
    return np.ndarray(shape, dtype, spare, skip), spare.data[skip : skip + size]


class RawRows(RangeRows):
    """An array in C order. `name` is that of its column, or None for the default."""

    def __init__(
        self, file: Readable, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...], name: str | None, place: str
    ) -> None:
        self.schema = schema_for(name, dtype, shape[1:], place)
        self.file, self.offset, self.dtype, self.shape, self.name, self.place = file, offset, dtype, shape, name, place
        self.stride = math.prod(shape[1:]) * dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def scan_rows(self, columns: Sequence[str]) -> int:
        return max(1, SCAN_BYTES // max(1, self.stride))

    def read(self, start: int, stop: int, columns: Sequence[str]) -> Table:
        array, view = _allocate((stop - start, *self.shape[1:]), self.dtype)
        if len(view):
            self.file.read_into([(self.offset + start * self.stride, view)])
        return self.columns(array, columns)

    def take(self, indices: Array, columns: Sequence[str]) -> Table:
        array, view = _allocate((len(indices), *self.shape[1:]), self.dtype)
        self.gather(indices, np.arange(len(indices)), view)
        return self.columns(array, columns)

    def gather(self, indices: Array, positions: Array, view: memoryview) -> None:
        """Read each row straight to its position in `view`, neighbours together."""
        if not len(indices) or not self.stride:
            return
        indices = indices.astype(np.int64, copy=False)
        starts = np.flatnonzero(np.r_[True, (np.diff(indices) != 1) | (np.diff(positions) != 1)])
        sizes = np.diff(starts, append=len(indices)) * self.stride
        offsets, places = self.offset + indices[starts] * self.stride, positions[starts] * self.stride
        runs = sorted(zip(offsets.tolist(), places.tolist(), sizes.tolist(), strict=True))
        self.file.read_into([(offset, view[at : at + size]) for offset, at, size in runs])

    def columns(self, array: Array, columns: Sequence[str]) -> Table:
        members = dict(zip(self.schema, (member for _, member in split_members(self.name, array)), strict=True))
        return {
            name: values_of(np.require(members[name], requirements=["C", "A"]), name, self.place) for name in columns
        }


class FortranRows(RawRows):
    """An array in Fortran order: a range of rows is one read for each value of a row."""

    def read(self, start: int, stop: int, columns: Sequence[str]) -> Table:
        flat = self.read_lines(start, stop, 0, math.prod(self.shape[1:]))
        return self.columns(flat.reshape((stop - start, *self.shape[1:]), order="F"), columns)

    def read_lines(self, start: int, stop: int, first: int, last: int) -> Array:
        """The values from `first` to `last`, counted in the file's order, of a range of rows."""
        array, view = _allocate((last - first, stop - start), self.dtype)
        item, line = self.dtype.itemsize, len(self) * self.dtype.itemsize
        at, size = self.offset + first * line + start * item, (stop - start) * item
        if size == line:
            self.file.read_into([(at, view)])
        elif size:
            self.file.read_into([(at + n * line, view[n * size : (n + 1) * size]) for n in range(last - first)])
        return array.T

    def take(self, indices: Array, columns: Sequence[str]) -> Table:
        return Rows.take(self, indices, columns)


class _RawConcat(Concat):
    """Arrays of one type, end to end. Rows from several files still go straight into one result."""

    def __init__(self, parts: Sequence[RawRows]) -> None:
        super().__init__(parts[0].schema, parts)
        self.arrays = list(parts)

    def take(self, indices: Array, columns: Sequence[str]) -> Table:
        first = self.arrays[0]
        array, view = _allocate((len(indices), *first.shape[1:]), first.dtype)
        owners = self.bounds.searchsorted(indices, "right") - 1
        for owner in np.unique(owners).tolist():
            positions = np.flatnonzero(owners == owner)
            self.arrays[owner].gather(indices[positions] - self.bounds[owner], positions, view)
        return first.columns(array, columns)


def gathering(rows: Rows) -> Rows:
    """The same rows. Where they are files of plain arrays, `take` then copies nothing."""
    if not isinstance(rows, Concat) or len(rows.parts) < 2:
        return rows
    files = [part.parts if isinstance(part, Zipped) else [part] for part in rows.parts]
    arrays = [[array for array in file if type(array) is RawRows] for file in files]
    layouts = {tuple((a.name, a.dtype, a.shape[1:]) for a in file) for file in arrays}
    if arrays != files or len(layouts) > 1:
        return rows
    return side_by_side([_RawConcat(column) for column in zip(*arrays, strict=True)], rows.schema)


def side_by_side(parts: Sequence[Rows], schema: Schema | None = None) -> Rows:
    """Rows of one length as one, with the columns in the order of `schema`."""
    rows = parts[0] if len(parts) == 1 else Zipped(parts)
    if schema is not None:
        rows.schema = schema
    return rows
