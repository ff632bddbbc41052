"""Arrays that are stored in chunks, and so are read at a fair cost only in boxes of whole chunks."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Protocol, TypeAlias

import numpy as np

from dz.core import table as tables
from dz.core.rows import Concat, RangeRows, Rows
from dz.core.schema import Array, Json, Schema, row_bytes
from dz.core.table import Table
from dz.sources.base import StageRunner
from dz.sources.columns import Block
from dz.sources.staging import stage_blocks, staged_pieces
from dz.sources.threads import ahead
from dz.storage import Location

Box: TypeAlias = tuple[slice, ...]

# The rows of one chunk, with all their values, are a band. Bands beyond this are not read whole, but staged in tiles.
BAND_BYTES = 64 << 20
TILE_BYTES = 32 << 20


class Grid(Protocol):
    """A chunked array. It pickles small, and holds no handle."""

    @property
    def schema(self) -> Schema: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def chunks(self) -> tuple[int, ...]: ...

    def read(self, box: Box) -> Table:
        """A box of the array. Axes that it leaves out are read whole."""


class GridRows(Rows):
    """A chunked array, read in whole bands, so that a scan decodes each chunk once."""

    def __init__(self, grid: Grid) -> None:
        self.schema, self.grid = grid.schema, grid

    def __len__(self) -> int:
        return self.grid.shape[0]

    @property
    def needs_tiles(self) -> bool:
        band = min(self.grid.chunks[0], len(self)) * row_bytes(self.schema)
        return band > BAND_BYTES and self.grid.chunks[0] > 1

    def band_rows(self) -> int:
        return 1 if self.needs_tiles else self.grid.chunks[0]

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[Table]:
        usual = self.scan_rows(list(self.schema))
        band = self.band_rows()
        step = max(1, usual // band) * band
        for at in range(start - start % band, stop if start < stop else 0, step):
            table = self.grid.read((slice(max(at, start), min(at + step, stop)),))
            yield from tables.pieces({name: table[name] for name in columns}, usual)

    def take(self, indices: Array, columns: Sequence[str]) -> Table:
        if not len(indices) or self.needs_tiles:
            return super().take(indices, columns)
        order = np.argsort(indices, kind="stable")
        wanted = indices[order]

        def read(rows: Array) -> Table:
            table = self.grid.read((slice(int(rows[0]), int(rows[-1]) + 1),))
            return {name: table[name].take(rows - rows[0], 0) for name in columns}

        bands = np.split(wanted, np.flatnonzero(np.diff(wanted // self.grid.chunks[0])) + 1)
        return tables.take(tables.concat([*ahead(read, bands, min(4, len(bands)))]), np.argsort(order))


class Mosaic(RangeRows):
    """Rows whose values lie in several tiles, each of which has a box of every row.

    With `fortran`, the boxes are over a row's values as one axis, in Fortran order.
    """

    def __init__(self, schema: Schema, tiles: Sequence[tuple[Box, Rows]], fortran: tuple[int, ...] = ()) -> None:
        self.schema, self.tiles, self.fortran = schema, list(tiles), fortran

    def __len__(self) -> int:
        return len(self.tiles[0][1])

    def read(self, start: int, stop: int, columns: Sequence[str]) -> Table:
        count, axes = stop - start, len(self.fortran)
        flat = (math.prod(self.fortran),) if axes else ()
        arrays = {n: np.empty((count, *flat, *f.shape[axes:]), f.dtype) for n, f in self.project(columns).items()}
        found = ahead(lambda tile: tile[1].read(start, stop, columns), self.tiles, min(8, len(self.tiles)))
        for (box, _), table in zip(self.tiles, found, strict=True):
            for name, array in arrays.items():
                array[(slice(None), *box)] = tables.plain(table[name])
        if axes:
            for name, array in arrays.items():
                turned = array.reshape(count, *self.fortran[::-1], *array.shape[2:])
                arrays[name] = np.ascontiguousarray(np.moveaxis(turned, range(1, axes + 1), range(axes, 0, -1)))
        return {name: tables.as_values(array) for name, array in arrays.items()}

    def slice(self, start: int, stop: int) -> Rows:
        return Mosaic(self.schema, [(box, rows.slice(start, stop)) for box, rows in self.tiles], self.fortran)


def stage_grids(grids: Sequence[Grid], context: StageRunner) -> list[list[list[tuple[Box, Rows]]]]:
    """Copy arrays to scratch, decoding each chunk once. For each array, its bands; for each band, its tiles."""
    boxes = [(number, box) for number, grid in enumerate(grids) for box in _boxes(grid)]
    done = context.run("Rearranging", _stage_tile, [(grids[number], box) for number, box in boxes]) if boxes else []
    bands: list[dict[int, list[tuple[Box, Rows]]]] = [{} for _ in grids]
    for (number, box), result in zip(boxes, done, strict=True):
        ((piece,),) = staged_pieces([result], [""])
        bands[number].setdefault(box[0].start, []).append((box[1:], piece.rows))
    return [list(band.values()) for band in bands]


def from_bands(schema: Schema, bands: list[list[tuple[Box, Rows]]], fortran: tuple[int, ...] = ()) -> Rows:
    parts = [tiles[0][1] if len(tiles) == 1 and not fortran else Mosaic(schema, tiles, fortran) for tiles in bands]
    return Concat(schema, parts)


def _boxes(grid: Grid) -> Iterator[Box]:
    """Boxes of whole chunks that cover the array, each as wide as `TILE_BYTES` allows."""
    item = max(1, row_bytes(grid.schema) // math.prod(grid.shape[1:]))
    sides = [min(chunk, length) for chunk, length in zip(grid.chunks, grid.shape, strict=True)]
    for axis in reversed(range(len(sides))):
        sides[axis] = min(grid.shape[axis], sides[axis] * max(1, TILE_BYTES // (item * math.prod(sides))))
    cuts = [[slice(a, min(a + s, n)) for a in range(0, n, s)] for s, n in zip(sides, grid.shape, strict=True)]
    return itertools.product(*cuts)


def _stage_tile(item: tuple[Grid, Box], out: Location) -> Json:
    grid, box = item
    return stage_blocks(out, [(0, Block(grid.read(box)))])
