"""What HDF5 and Zarr have in common: parts that are named arrays of one length, most of them in chunks."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dz.core.rows import Rows
from dz.errors import quoted
from dz.sources import tiles
from dz.sources.base import OpenedSource, Part, Sample, Source, SourceState, StageRunner
from dz.sources.columns import by_name
from dz.sources.raw import side_by_side
from dz.sources.settle import Piece, opened, sampled
from dz.sources.threads import ahead, readers


class Arrays(NamedTuple):
    place: str
    rows: list[Rows]
    warnings: tuple[str, ...] = ()

    @property
    def needs_tiles(self) -> bool:
        return any(isinstance(rows, tiles.GridRows) and rows.needs_tiles for rows in self.rows)

    def piece(self) -> Piece:
        by_name((pair for rows in self.rows for pair in rows.schema.items()), self.place)
        return Piece(self.place, side_by_side(self.rows), warnings=self.warnings)


class ChunkedSource(Source):
    @abstractmethod
    def arrays(self, part: Part) -> Arrays:
        """A part's arrays, from their metadata."""

    def all_arrays(self, parts: Sequence[Part]) -> list[Arrays]:
        return list(ahead(self.arrays, parts, readers([part.files[0] for part in parts])))

    def sample(self, parts: Sequence[Part], rows: int) -> Sample:
        seen: list[Arrays] = []

        def pieces() -> Iterator[Piece]:
            for part in parts:
                seen.append(self.arrays(part))
                yield seen[-1].piece()

        table = sampled(pieces(), rows)
        sizes = [sum(file.size for file in part.files) for part in parts]
        count = sum(len(arrays.rows[0]) for arrays in seen) * sum(sizes) // sum(sizes[: len(seen)])
        return Sample(table, count, any(arrays.needs_tiles for arrays in seen))

    def open(self, parts: Sequence[Part], context: StageRunner, settled: SourceState | None = None) -> OpenedSource:
        found = self.all_arrays(parts)
        wide = [
            (arrays.rows, number, rows.grid)
            for arrays in found
            for number, rows in enumerate(arrays.rows)
            if isinstance(rows, tiles.GridRows) and rows.needs_tiles
        ]
        for (owner, number, grid), bands in zip(wide, tiles.stage_grids([w[2] for w in wide], context), strict=True):
            owner[number] = tiles.from_bands(grid.schema, bands)
        return opened([[arrays.piece()] for arrays in found], settled)


def packing_warnings(attributes: Mapping[str, Any], place: object) -> list[str]:
    """netCDF and xarray store some floats as scaled integers, and say so only in attributes."""
    return [
        f"{place}: {quoted(name)} has a scale_factor or an add_offset, which dz does not apply. Apply it with map, or "
        "open the data with xarray and pass it to dz.from_dask."
        for name, known in attributes.items()
        if "scale_factor" in known or "add_offset" in known
    ]
