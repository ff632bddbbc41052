"""Arrays whose values lie one after another at a known offset, read by range."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from dz.core.rows import SCAN_BYTES, Concat, RangeRows, Rows, Zipped
from dz.core.schema import Array
from dz.core.table import Table
from dz.sources.columns import schema_for, split_members, values_of
from dz.sources.tiles import InputArray

_ALIGNMENT = 64


class RangeReader(Protocol):
    def read_into(self, targets: Sequence[tuple[int, memoryview]]) -> None:
        """Fill each buffer from its offset. The offsets ascend."""


def _allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Array, memoryview]:
    """A new array that frameworks can take without a copy, and its bytes."""
    size = math.prod(shape) * dtype.itemsize
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    skip = -buffer.ctypes.data % _ALIGNMENT
    return np.ndarray(shape, dtype, buffer, skip), buffer.data[skip : skip + size]


class RawRows(RangeRows, InputArray):
    """An array in C order. `name` is that of its column, or None for the default."""

    def __init__(
        self, file: RangeReader, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...], name: str | None, place: str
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
        return self.to_table(array, columns)

    def take(self, indices: Array, columns: Sequence[str]) -> Table:
        array, view = _allocate((len(indices), *self.shape[1:]), self.dtype)
        self.gather_into(view, np.arange(len(indices)), indices)
        return self.to_table(array, columns)

    def gather_into(self, view: memoryview, positions: Array, indices: Array) -> None:
        """Read each row straight to its position in `view`, neighbours together."""
        if not len(indices) or not self.stride:
            return
        indices = indices.astype(np.int64, copy=False)
        starts = np.flatnonzero(np.r_[True, (np.diff(indices) != 1) | (np.diff(positions) != 1)])
        sizes = np.diff(starts, append=len(indices)) * self.stride
        file_offsets = self.offset + indices[starts] * self.stride
        view_offsets = positions[starts] * self.stride
        ranges = sorted(zip(file_offsets.tolist(), view_offsets.tolist(), sizes.tolist(), strict=True))
        self.file.read_into([(offset, view[at : at + size]) for offset, at, size in ranges])

    def to_table(self, array: Array, columns: Sequence[str]) -> Table:
        members = dict(zip(self.schema, (member for _, member in split_members(self.name, array)), strict=True))
        return {
            name: values_of(np.require(members[name], requirements=["C", "A"]), name, self.place) for name in columns
        }


class FortranRows(RawRows):
    """An array in Fortran order. The file has a *line* for each value of a row, which holds that value of all rows."""

    def read(self, start: int, stop: int, columns: Sequence[str]) -> Table:
        return self.read_box((slice(start, stop), *(slice(0, length) for length in self.shape[1:])), columns)

    def read_box(self, box: Sequence[slice], columns: Sequence[str] = ()) -> Table:
        """A range on every axis, which together must cover consecutive lines."""
        sides = tuple(side.stop - side.start for side in box)
        array, view = _allocate(sides[::-1], self.dtype)
        if len(view):
            first_value = int(np.ravel_multi_index([side.start for side in box], self.shape, order="F"))
            start = self.offset + first_value * self.dtype.itemsize
            line_bytes = len(self) * self.dtype.itemsize
            size = len(view) if sides[0] == len(self) else sides[0] * self.dtype.itemsize
            lines = range(len(view) // size)
            self.file.read_into([(start + line * line_bytes, view[line * size : (line + 1) * size]) for line in lines])
        return self.to_table(array.T, columns or [*self.schema])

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
            self.arrays[owner].gather_into(view, positions, indices[positions] - self.bounds[owner])
        return first.to_table(array, columns)


def gathering(rows: Rows) -> Rows:
    """The same rows. Where they are files of plain arrays, `take` then copies nothing."""
    if not isinstance(rows, Concat) or len(rows.parts) < 2:
        return rows
    files = [part.parts if isinstance(part, Zipped) else [part] for part in rows.parts]
    arrays = [[array for array in file if type(array) is RawRows] for file in files]
    layouts = {tuple((array.name, array.dtype, array.shape[1:]) for array in file) for file in arrays}
    if arrays != files or len(layouts) > 1:
        return rows
    return side_by_side([_RawConcat(column) for column in zip(*arrays, strict=True)])


def side_by_side(parts: Sequence[Rows]) -> Rows:
    """Rows of one length as one."""
    return parts[0] if len(parts) == 1 else Zipped(parts)
