"""Dask arrays and DataFrames. Each chunk is staged by a task of the user's own graph, so no shape is taken on trust."""

import itertools
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.tokenize import TokenizationError, tokenize

from dz.core import table as tables
from dz.core.column_types import objects
from dz.core.rows import Rows
from dz.core.schema import Field, Json
from dz.errors import ArgumentError, SourceError, quoted
from dz.sources.base import Listing, OpenedSource, Part, Sample, Source, SourceState, StageRunner, TaskOutput
from dz.sources.columns import Block, by_name, table_of, with_rows
from dz.sources.raw import side_by_side
from dz.sources.settle import Piece, conformed, opened, piece_of, sampled, settle
from dz.sources.staging import stage_blocks, staged_pieces
from dz.sources.tiles import Mosaic
from dz.storage import Location

_PLACE = "from_dask"
_UNEQUAL = "Pass arrays that share their first axis."


def dask_source(data: Any) -> Source:
    frames = sys.modules.get("dask.dataframe")
    if frames is not None and isinstance(data, frames.DataFrame | frames.Series):
        return _FrameSource(data)
    if isinstance(data, da.Array):
        return _ArraySource({None: data})
    if not isinstance(data, Mapping) or not data:
        raise ArgumentError(
            f"from_dask takes a Dask DataFrame, a Dask array or a mapping of arrays, found {type(data).__name__}. See "
            "also from_numpy and from_pandas."
        )
    arrays: dict[str | None, Any] = {}
    for name, value in by_name(data.items(), _PLACE).items():
        arrays[name] = value.to_dask_array() if hasattr(value, "to_dask_array") else da.asarray(value)
    return _ArraySource(arrays)


class _DaskSource(Source):
    def __init__(self, data: Any) -> None:
        self.data = data
        try:
            self.token = tokenize(data, ensure_deterministic=True)
        except TokenizationError:
            self.token = uuid.uuid4().hex

    def describe(self) -> dict[str, Json]:
        return {"kind": _PLACE}

    def list(self) -> Listing:
        return Listing("", [Part(f"memory:{self.token}")])


class _FrameSource(_DaskSource):
    def sample(self, parts: Sequence[Part], rows: int) -> Sample:
        partitions, lengths = self.data.to_delayed(), []

        def pieces() -> Iterator[Piece]:
            for number, partition in enumerate(partitions):
                length, block = dask.delayed(_frame_head)(partition, number, rows).compute()
                lengths.append(length)
                yield piece_of(block, _partition(number))

        table = sampled(pieces(), rows)
        return Sample(table, sum(lengths) * len(partitions) // len(lengths), True)

    def open(self, parts: Sequence[Part], context: StageRunner, settled: SourceState | None = None) -> OpenedSource:
        partitions = self.data.to_delayed()
        items = [dask.delayed(_pair)(number, partition) for number, partition in enumerate(partitions)]
        places = [*map(_partition, range(len(items)))]
        pieces = staged_pieces(context.compute("Computing", _stage_frame, items), places)
        return opened([[piece for partition in pieces for piece in partition]], settled)


def _pair(first: Any, second: Any) -> tuple[Any, Any]:
    return first, second


def _partition(number: int) -> str:
    return f"{_PLACE}, partition {number:,}"


def _frame_block(frame: Any, number: int) -> Block:
    from dz.sources.frames import from_frame

    return from_frame(frame, _partition(number))


def _frame_head(frame: Any, number: int, rows: int) -> tuple[int, Block]:
    return len(frame), _frame_block(frame.iloc[:rows], number)


def _stage_frame(item: tuple[int, Any], out: Location) -> Json:
    number, frame = item
    return stage_blocks(out, [(number, _frame_block(frame, number))])


class _ArraySource(_DaskSource):
    """`data` maps each column's name, or None for the default, to its array."""

    def __init__(self, data: dict[str | None, Any]) -> None:
        known = {name or "x": array.shape[:1] for name, array in data.items() if not np.isnan(array.shape[:1]).any()}
        if known:
            with_rows(known, _PLACE, asked=True, way_out=_UNEQUAL)
        super().__init__([*data.items()])

    def sample(self, parts: Sequence[Part], rows: int) -> Sample:
        heads, estimates = [], []
        for name, array in self.data:
            lengths: list[int] = []
            heads.append(sampled(_bands(name, array, rows, lengths), rows))
            guess = sum(lengths) * array.numblocks[0] // len(lengths)
            estimates.append(guess if np.isnan(array.shape[0]) else array.shape[0])
        count = min(map(tables.length, heads))
        table = by_name((pair for head in heads for pair in tables.cut(head, 0, count).items()), _PLACE)
        return Sample(table, max(estimates), True)

    def open(self, parts: Sequence[Part], context: StageRunner, settled: SourceState | None = None) -> OpenedSource:
        # Optimising fuses the tasks that several arrays share into each of them, and they would then run twice.
        items = [
            dask.delayed(_pair)(name, chunk)
            for name, array in self.data
            for chunk in array.to_delayed(optimize_graph=len(self.data) == 1).flat
        ]
        done = iter(context.compute("Computing", _stage_chunk, items))
        columns = {name or "x": _assemble(name or "x", array.numblocks, done) for name, array in self.data}
        with_rows({name: (len(rows),) for name, rows in columns.items()}, _PLACE, asked=True, way_out=_UNEQUAL)
        by_name((pair for rows in columns.values() for pair in rows.schema.items()), _PLACE)
        return opened([[Piece(_PLACE, side_by_side([*columns.values()]))]], settled)


def _bands(name: str | None, array: Any, rows: int, lengths: list[int]) -> Iterator[Piece]:
    """The first rows of each band of chunks, computed only when asked for."""
    for number in range(array.numblocks[0]):
        chunks = array.blocks[number].to_delayed()
        heads = dask.compute(*(dask.delayed(_chunk_head)(chunk, rows) for chunk in chunks.flat))
        lengths.append(heads[0][0])
        grid = objects(head for _, head in heads).reshape(chunks.shape)
        band = heads[0][1] if len(heads) == 1 else np.block(grid.tolist())
        yield piece_of(Block(table_of([(name, band)], _PLACE)), _PLACE)


def _chunk_head(chunk: Any, rows: int) -> tuple[int, Any]:
    return len(chunk), chunk[:rows].copy()


def _stage_chunk(item: tuple[str | None, Any], out: Location) -> Json:
    return stage_blocks(out, [(0, Block(table_of([item], _PLACE)))])


def _assemble(name: str, counts: tuple[int, ...], done: Iterator[TaskOutput]) -> Rows:
    """An array from its staged chunks, each placed by the shapes that they turned out to have."""
    bands = []
    for number in range(counts[0]):
        place = f"{_PLACE}, chunk {number:,} of {quoted(name)}"
        positions = list(itertools.product(*map(range, counts[1:])))
        chunks = {position: staged_pieces([next(done)], [place])[0][0].rows for position in positions}
        bands.append(Piece(place, chunks[positions[0]] if len(chunks) == 1 else _band(chunks, counts[1:], place)))
    return conformed(bands, settle(bands, None)[0])


def _band(chunks: dict[tuple[int, ...], Rows], counts: tuple[int, ...], place: str) -> Rows:
    first = next(iter(chunks.values()))
    column = next(iter(first.schema))
    shapes = {position: rows.schema[column].shape[: len(counts)] for position, rows in chunks.items()}
    uneven = SourceError(
        f"{place}: the chunks beside each other do not fit together in shape or type. Check the graph."
    )
    if any(len(shape) < len(counts) for shape in shapes.values()):
        raise uneven
    edges = []
    for axis, count in enumerate(counts):
        along = (tuple(n if a == axis else 0 for a in range(len(counts))) for n in range(count))
        edges.append([0, *itertools.accumulate(shapes[position][axis] for position in along)])
    boxes = []
    for position, rows in chunks.items():
        box = tuple(slice(edge[n], edge[n + 1]) for edge, n in zip(edges, position, strict=True))
        same_types = all(field.dtype == first.schema[name].dtype for name, field in rows.schema.items())
        if len(rows) != len(first) or shapes[position] != tuple(s.stop - s.start for s in box) or not same_types:
            raise uneven
        boxes.append((box, rows))
    whole = tuple(edge[-1] for edge in edges)
    return Mosaic({name: Field(f.dtype, whole + f.shape[len(counts) :]) for name, f in first.schema.items()}, boxes)
