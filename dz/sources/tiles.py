"""Arrays that cannot be read by range: in whole chunks where that is cheap, and otherwise through scratch.

A *band* is the rows of one chunk, with all their values. A *tile* is a box of an array that is staged as a whole.
"""

import collections
import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import replace
from typing import NamedTuple, Protocol, TypeAlias, cast

import numpy as np

from dz.core import table as tables
from dz.core.rows import SCAN_BYTES, Concat, RangeRows, Rows
from dz.core.schema import Array, Schema, row_bytes
from dz.core.table import Table
from dz.sources.base import StageRunner
from dz.sources.columns import InputTable
from dz.sources.staging import StagedTables, count_rows, group_by_size, read_segments, stage_tables
from dz.sources.threads import map_ahead
from dz.storage import Location
from dz.storage.scratch import joined

_log = logging.getLogger(__name__)

# A range on each of an array's first axes. Axes that it leaves out are whole.
Box: TypeAlias = tuple[slice, ...]

BAND_BYTES = 64 << 20  # An array with larger bands is staged.
TILE_BYTES = 32 << 20
# The size of text is known only once it has been read, so one read takes no more rows than this, or one chunk's.
_MOST_UNMEASURED_ROWS = 1024
_COPIES_PER_TASK = 256


class TileCopy(NamedTuple):
    """Tiles that one task must stage together. `read` gives a table for each box, and pickles small."""

    read: Callable[[Sequence[Box]], Iterable[Table]]
    boxes: Sequence[Box]
    nbytes: int


class InputArray(Sized):
    """An array in a file, in any format. By default it is `Rows` itself, and is read in place."""

    def tile_copies(self) -> Sequence[TileCopy]:
        """What a build stages, which is nothing if rows can be read in place at a fair cost."""
        return []

    def rows_in_place(self, count: int) -> Rows:
        """At least the first `count` rows. An array that needs staging may stop at the size of a sample."""
        return cast(Rows, self)


class ChunkedArray(Protocol):
    """An array that is decoded in chunks. It pickles small, and holds no handle."""

    schema: Schema
    shape: tuple[int, ...]
    chunks: tuple[int, ...]
    item_bytes: int | None  # None if values vary in size.

    def read(self, box: Box) -> Table: ...


class GridRows(Rows, InputArray):
    """A chunked array, read in whole bands, so that a scan decodes each chunk once."""

    def __init__(self, grid: ChunkedArray) -> None:
        self.schema, self.grid = grid.schema, grid

    def __len__(self) -> int:
        return self.grid.shape[0]

    @property
    def has_large_bands(self) -> bool:
        band_bytes = min(self.grid.chunks[0], len(self)) * row_bytes(self.schema)
        return band_bytes > BAND_BYTES and self.grid.chunks[0] > 1

    def band_rows(self) -> int:
        return 1 if self.has_large_bands else self.grid.chunks[0]

    def tile_copies(self) -> Sequence[TileCopy]:
        if not self.has_large_bands:
            return []
        grid = self.grid
        item_bytes = max(grid.item_bytes or 1, row_bytes(self.schema) // math.prod(grid.shape[1:]))
        return copy_each(grid.read, tile_boxes(grid.shape, grid.chunks, item_bytes, range(len(grid.shape))[::-1]))

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[Table]:
        read = ({name: table[name] for name in columns} for table in self._read_bands(start, stop))
        for table in read if self.grid.item_bytes else joined(read):
            yield from tables.split_by_bytes(table, SCAN_BYTES)

    def _read_bands(self, start: int, stop: int) -> Iterator[Table]:
        band_rows, item_bytes = self.band_rows(), self.grid.item_bytes
        wanted_rows = SCAN_BYTES // max(1, item_bytes * math.prod(self.grid.shape[1:])) if item_bytes else 1
        while start < stop:
            bands = max(1, wanted_rows // band_rows)
            end = min(stop, (start // band_rows + bands) * band_rows)
            table = self.grid.read((slice(start, end),))
            yield table
            if not item_bytes:
                rows_that_fit = (end - start) * SCAN_BYTES // tables.nbytes(table)
                wanted_rows = min(rows_that_fit, 4 * (end - start), _MOST_UNMEASURED_ROWS)
            start = end

    def take(self, indices: Array, columns: Sequence[str]) -> Table:
        if not len(indices) or self.has_large_bands:
            return super().take(indices, columns)
        order = np.argsort(indices, kind="stable")
        ascending = indices[order]

        def take_from_band(rows: Array) -> Table:
            table = self.grid.read((slice(int(rows[0]), int(rows[-1]) + 1),))
            return {name: table[name].take(rows - rows[0], 0) for name in columns}

        bands = np.split(ascending, np.flatnonzero(np.diff(ascending // self.grid.chunks[0])) + 1)
        taken = tables.concat([*map_ahead(take_from_band, bands, min(4, len(bands)))])
        return tables.take(taken, np.argsort(order))


class Mosaic(RangeRows):
    """Rows whose values lie in several tiles, each of which has a box of every row."""

    def __init__(self, schema: Schema, tiles: Sequence[tuple[Box, Rows]]) -> None:
        self.schema, self.tiles = schema, list(tiles)

    def __len__(self) -> int:
        return len(self.tiles[0][1])

    def read(self, start: int, stop: int, columns: Sequence[str]) -> Table:
        fields = self.project(columns)
        arrays = {name: np.empty((stop - start, *field.shape), field.dtype) for name, field in fields.items()}
        read = map_ahead(lambda tile: tile[1].read(start, stop, columns), self.tiles, min(8, len(self.tiles)))
        for (box, _), table in zip(self.tiles, read, strict=True):
            for name, array in arrays.items():
                array[:, *box] = tables.plain(table[name])
        return {name: fields[name].column_type.from_batch(array) for name, array in arrays.items()}

    def slice(self, start: int, stop: int) -> Rows:
        return Mosaic(self.schema, [(box, rows.slice(start, stop)) for box, rows in self.tiles])


def tile_boxes(shape: Sequence[int], chunks: Sequence[int], item_bytes: int, axes: Sequence[int]) -> list[Box]:
    """Boxes of whole chunks that cover an array, grown to `TILE_BYTES` along each of `axes` in turn.

    They are listed with the first of `axes` varying fastest. So for chunks of one value, and the axes in a file's own
    order, each box is the next stretch of that file.
    """
    sides = [min(chunk, length) for chunk, length in zip(chunks, shape, strict=True)]
    for axis in axes:
        sides[axis] *= max(1, TILE_BYTES // (item_bytes * math.prod(sides)))
        sides[axis] = min(sides[axis], shape[axis])
    cuts = [
        [slice(start, min(start + side, length)) for start in range(0, length, side)]
        for side, length in zip(sides, shape, strict=True)
    ]
    return sorted(itertools.product(*cuts), key=lambda box: [box[axis].start for axis in reversed(axes)])


def copy_each(read: Callable[[Box], Table], boxes: Sequence[Box]) -> list[TileCopy]:
    """For tiles that can be read in any order, and so by many tasks at once."""
    return [TileCopy(functools.partial(map, read), [box], TILE_BYTES) for box in boxes]


def stage_arrays(arrays: Sequence[InputArray], runner: StageRunner) -> list[Rows]:
    """Each array as rows. What cannot be read in place is copied to scratch, once."""
    copies = [(number, copy) for number, array in enumerate(arrays) for copy in array.tile_copies()]
    tiles: dict[int, list[tuple[Box, Rows]]] = collections.defaultdict(list)
    if copies:
        groups = group_by_size((copy.nbytes for _, copy in copies), _COPIES_PER_TASK)
        items = [[copies[index][1] for index in group] for group in groups]
        outputs = runner.run("Reading", _stage_tiles, items, count_rows, returns=StagedTables)
        for group, output in zip(groups, outputs, strict=True):
            owners = [(number, box) for number, copy in copies[group.start : group.stop] for box in copy.boxes]
            for (number, box), (segment,) in zip(owners, read_segments([output], [""] * len(owners)), strict=True):
                tiles[number].append((box, segment.rows))
        _log.info("Staged %d of %d arrays, which cannot be read a few rows at a time", len(tiles), len(arrays))
    return [
        _assemble(tiles[number]) if number in tiles else array.rows_in_place(len(array))
        for number, array in enumerate(arrays)
    ]


def _stage_tiles(copies: Sequence[TileCopy], out: Location) -> StagedTables:
    tiles = (InputTable(table) for copy in copies for table in copy.read(copy.boxes))
    return stage_tables(out, enumerate(tiles))


def _assemble(tiles: Sequence[tuple[Box, Rows]]) -> Rows:
    last_box, last_rows = tiles[-1]
    row_shape = tuple(side.stop for side in last_box[1:])
    schema = {
        name: replace(field, shape=row_shape + field.shape[len(row_shape) :])
        for name, field in last_rows.schema.items()
    }
    bands = collections.defaultdict(list)
    for box, rows in tiles:
        bands[box[0].start].append((box[1:], rows))
    return Concat(schema, [band[0][1] if len(band) == 1 else Mosaic(schema, band) for band in bands.values()])
