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
from dz.core.arrays import objects
from dz.core.rows import Rows, Zipped
from dz.core.schema import Field
from dz.errors import ArgumentError, SourceError, printable, quoted
from dz.sources.base import (
    Description,
    Listing,
    OpenedSource,
    Part,
    Sample,
    Source,
    SourceState,
    StageRunner,
    TaskOutput,
)
from dz.sources.columns import InputTable, by_column_name, check_row_counts, table_of
from dz.sources.dask_files import files_digest
from dz.sources.staging import StagedTables, read_segments, stage_tables
from dz.sources.tiles import Mosaic
from dz.sources.unify import PartStart, Segment, open_segments, sample_parts, unify
from dz.storage import Location

_PLACE = "from_dask"
_UNEQUAL = "Pass arrays that share their first axis."


def dask_source(data: Any, decode: bool) -> Source:
    dataframes = sys.modules.get("dask.dataframe")
    if dataframes is not None and isinstance(data, dataframes.DataFrame | dataframes.Series):
        return _DaskFrameSource(data, [data], decode)
    arrays: dict[str | None, Any] = {}
    if isinstance(data, da.Array):
        arrays[None] = data
    elif isinstance(data, Mapping) and data:
        for name, value in by_column_name(data.items(), _PLACE).items():
            try:
                arrays[name] = value.to_dask_array() if hasattr(value, "to_dask_array") else da.asarray(value)
            except (TypeError, ValueError, NotImplementedError) as error:
                raise ArgumentError(f"from_dask: {quoted(name)} is not an array ({printable(error)}).") from None
    else:
        raise ArgumentError(
            f"from_dask takes a Dask DataFrame, a Dask array or a mapping of arrays, found {type(data).__name__}. See "
            "also from_numpy and from_pandas."
        )
    known = {name or "x": array.shape[:1] for name, array in arrays.items() if not np.isnan(array.shape[:1]).any()}
    if known:
        check_row_counts(known, _PLACE, asked=True, remedy=_UNEQUAL)
    return _DaskArraySource([*arrays.items()], [*arrays.values()], decode)


class _DaskSource(Source):
    """One part, which is named by the token of `data` and tagged by the files that its `collections` read."""

    def __init__(self, data: Any, collections: Sequence[Any], decode: bool) -> None:
        self.data, self.collections, self.decode = data, collections, decode
        try:
            self.token = tokenize(data, ensure_deterministic=True)
        except TokenizationError:
            self.token = uuid.uuid4().hex

    def describe(self) -> Description:
        return {"kind": _PLACE, "decode": True} if self.decode else {"kind": _PLACE}

    def list(self) -> Listing:
        files = files_digest(self.collections)
        return Listing("", [Part(f"memory:{self.token}", (), files and {"files": files})])


class _DaskFrameSource(_DaskSource):
    def sample(self, parts: Sequence[Part], rows: int) -> Sample:
        partitions = self.data.to_delayed()

        def read_start(partition: Part) -> PartStart:
            length, head = dask.delayed(_frame_head)(
                partitions[partition.tag], partition.name, rows, self.decode
            ).compute()
            return PartStart([Segment.of(head, partition.name)], length)

        numbered = [Part(_partition_name(number), (), number) for number in range(len(partitions))]
        sample = sample_parts(numbered, rows, read_start, staged=True, from_lists=True)
        return sample._replace(counts=[sum(sample.counts)])

    def open(self, parts: Sequence[Part], runner: StageRunner, state: SourceState | None = None) -> OpenedSource:
        partitions = self.data.to_delayed()
        items = [dask.delayed(_tuple)(number, frame, self.decode) for number, frame in enumerate(partitions)]
        outputs = runner.compute("Computing", _stage_frame, items, returns=StagedTables)
        by_partition = read_segments(outputs, [_partition_name(number) for number in range(len(items))])
        return open_segments([[segment for segments in by_partition for segment in segments]], state, from_lists=True)


def _tuple(*items: Any) -> tuple[Any, ...]:
    return items


def _partition_name(number: int) -> str:
    return f"{_PLACE}, partition {number:,}"


def _frame_head(frame: Any, place: str, rows: int, decode: bool) -> tuple[int, InputTable]:
    from dz.sources.frames import from_frame

    return len(frame), from_frame(frame.iloc[:rows], place, decode=decode)


def _stage_frame(item: tuple[int, Any, bool], out: Location) -> StagedTables:
    number, frame, decode = item
    _, table = _frame_head(frame, _partition_name(number), len(frame), decode)
    return stage_tables(out, [(number, table)])


class _DaskArraySource(_DaskSource):
    """`data` lists each column's name, or None for the default, with its array."""

    def sample(self, parts: Sequence[Part], rows: int) -> Sample:
        samples = [_sample_array(name, array, rows) for name, array in self.data]
        count = min(tables.length(sample.table) for sample in samples)
        columns = (pair for sample in samples for pair in tables.cut(sample.table, 0, count).items())
        return Sample(by_column_name(columns, _PLACE), max(sample.rows for sample in samples), True, [count])

    def open(self, parts: Sequence[Part], runner: StageRunner, state: SourceState | None = None) -> OpenedSource:
        # Optimising fuses the tasks that several arrays share into each of them, and they would then run twice.
        items = [
            dask.delayed(_tuple)(name, chunk)
            for name, array in self.data
            for chunk in array.to_delayed(optimize_graph=len(self.data) == 1).flat
        ]
        outputs = iter(runner.compute("Computing", _stage_chunk, items, returns=StagedTables))
        columns = {name or "x": _assemble(name or "x", array.numblocks, outputs) for name, array in self.data}
        check_row_counts({name: (len(rows),) for name, rows in columns.items()}, _PLACE, asked=True, remedy=_UNEQUAL)
        by_column_name((pair for rows in columns.values() for pair in rows.schema.items()), _PLACE)
        return open_segments([[Segment(_PLACE, Zipped([*columns.values()]))]], state)


def _sample_array(name: str | None, array: Any, rows: int) -> Sample:
    """A band is the chunks that hold the same rows. Only as many are computed as it takes."""

    def read_start(band: Part) -> PartStart:
        chunks = array.blocks[band.tag].to_delayed()
        lengths, heads = zip(
            *dask.compute(*(dask.delayed(_chunk_head)(chunk, rows) for chunk in chunks.flat)), strict=True
        )
        head = heads[0] if len(heads) == 1 else np.block(objects(heads).reshape(chunks.shape).tolist())
        return PartStart([Segment.of(InputTable(table_of([(name, head)], _PLACE)), _PLACE)], lengths[0])

    sample = sample_parts([Part(_PLACE, (), band) for band in range(array.numblocks[0])], rows, read_start, staged=True)
    return sample if np.isnan(array.shape[0]) else sample._replace(rows=array.shape[0])


def _chunk_head(chunk: Any, rows: int) -> tuple[int, Any]:
    return len(chunk), chunk[:rows].copy()


def _stage_chunk(item: tuple[str | None, Any], out: Location) -> StagedTables:
    return stage_tables(out, [(0, InputTable(table_of([item], _PLACE)))])


def _assemble(name: str, counts: tuple[int, ...], outputs: Iterator[TaskOutput[StagedTables]]) -> Rows:
    """An array from its staged chunks, of which it has `counts` along its axes."""
    positions = list(itertools.product(*map(range, counts[1:])))
    bands = []
    for number in range(counts[0]):
        place = f"{_PLACE}, chunk {number:,} of {quoted(name)}"
        chunks = {}
        for position in positions:
            ((segment,),) = read_segments([next(outputs)], [place])
            chunks[position] = segment.rows
        bands.append(Segment(place, segment.rows if len(chunks) == 1 else _join_band(chunks, counts[1:], place)))
    rows, _ = unify(bands, None)
    return rows


def _join_band(chunks: dict[tuple[int, ...], Rows], counts: tuple[int, ...], place: str) -> Rows:
    """Chunks that hold the same rows, each placed by the shapes that they turned out to have."""
    first = next(iter(chunks.values()))
    column, axes = next(iter(first.schema)), len(counts)
    shapes = {position: rows.schema[column].shape[:axes] for position, rows in chunks.items()}
    uneven = SourceError(f"{place}: the chunks beside each other differ in shape or type. Check the graph.")
    if any(len(shape) < axes for shape in shapes.values()):
        raise uneven
    edges = []
    for axis in range(axes):
        lengths = {position[axis]: shape[axis] for position, shape in shapes.items()}
        edges.append([0, *itertools.accumulate(lengths.values())])
    boxes = []
    for position, rows in chunks.items():
        box = tuple(slice(edge[index], edge[index + 1]) for edge, index in zip(edges, position, strict=True))
        fits = len(rows) == len(first) and shapes[position] == tuple(side.stop - side.start for side in box)
        if not fits or any(field.dtype != first.schema[name].dtype for name, field in rows.schema.items()):
            raise uneven
        boxes.append((box, rows))
    shape = tuple(edge[-1] for edge in edges)
    return Mosaic({name: Field(field.dtype, shape + field.shape[axes:]) for name, field in first.schema.items()}, boxes)
