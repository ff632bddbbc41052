"""The source `read_parquet`."""

import functools
import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dz.core.rows import InMemory, Rows, Zipped
from dz.core.schema import Field, Schema
from dz.errors import listed
from dz.sources import listing
from dz.sources.arrow import possible_fields
from dz.sources.base import (
    ColumnUsage,
    Description,
    Listing,
    OpenedSource,
    Part,
    Sample,
    Source,
    SourceState,
    StageRunner,
)
from dz.sources.columns import InputTable, respell
from dz.sources.parquet_file import ParquetOptions, ParquetReader
from dz.sources.paths import FileSource, PathColumnSource, folder_values
from dz.sources.staging import TASK_INPUT_BYTES, StagedTables, count_rows, group_by_size, read_segments, stage_tables
from dz.sources.table_formats import check_live
from dz.sources.threads import map_ahead, reader_threads
from dz.sources.unify import PartStart, Segment, open_segments, sample_parts
from dz.sources.views import RenamedRows, RepeatedRows
from dz.storage import Location

_log = logging.getLogger(__name__)

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_BLOCKS_PER_TASK = 64
_FOOTERS_FOR_A_SAMPLE = 16
# Stands in the schema for a type that dz cannot hold. No selector picks a duration by its type.
_UNUSABLE = Field(np.dtype("timedelta64[s]"))


class _RowGroups(NamedTuple):
    """A block of a file: some of its row groups, or None for all."""

    part_number: int
    part: Part
    groups: Sequence[int] | None
    size: int


class _UnreadColumns(NamedTuple):
    """The columns that no step needs. They stay in the schema, since a step may name them."""

    fields: Schema = {}  # noqa: RUF012
    spellings: frozenset[str] = frozenset()
    order: Sequence[str] = ()  # Of all the columns.

    def added_to(self, rows: Rows) -> Rows:
        if not self.fields:
            return rows
        blanks = {
            name: field.column_type.from_batch(field.column_type.blank_batch(field.dtype, (1, *field.shape)))
            for name, field in self.fields.items()
        }
        rows = Zipped([rows, RepeatedRows(blanks, np.array([len(rows)]))])
        return RenamedRows(rows, {name: name for name in [*self.order, *rows.schema] if name in rows.schema})


@dataclass(frozen=True)
class ParquetSource(FileSource):
    locations: tuple[Location, ...]
    options: ParquetOptions
    usage: ColumnUsage | None = None

    def describe(self) -> Description:
        described: Description = {
            "kind": "read_parquet",
            "columns": self.options.columns and [*self.options.columns],
        }
        if self.options.decode:
            described["decode"] = True
        return described

    def chosen_columns(self) -> Sequence[str] | None:
        return self.options.columns

    def with_columns(self, columns: tuple[str, ...] | None) -> Source:
        return replace(self, options=replace(self.options, columns=columns))

    def for_usage(self, usage: ColumnUsage) -> Source:
        return PathColumnSource(replace(self, usage=usage), usage)

    def list(self) -> Listing:
        """Each part's tag holds the values of its `key=value` folders below the root."""
        root, matches = listing.find(self.locations, listing.PARQUET_SUFFIXES)
        files = [match.file for match in matches]
        check_live(files, self.locations)
        tags: Sequence[dict[str, Any]] = [folder_values(file.location.public_url[len(root) :]) for file in files]
        for key in {key for tag in tags for key in tag}:
            present = [tag for tag in tags if tag.get(key) is not None]
            if all(_INTEGER.fullmatch(tag[key]) for tag in present):
                for tag in present:
                    tag[key] = int(tag[key])
        parts = [Part(file.location.public_url, (file,), tag or None) for file, tag in zip(files, tags, strict=True)]
        return Listing(root, parts)

    def sample(self, parts: Sequence[Part], rows: int) -> Sample:
        unread = self._unread_columns(parts[:_FOOTERS_FOR_A_SAMPLE], None)

        def read_start(part: Part) -> PartStart:
            reader = _reader(part, replace(self.options, unread=unread.spellings))
            segments = (Segment.of(table, str(reader.file)) for table in reader.read(first_rows=max(1, rows)))
            return PartStart(segments, reader.metadata.num_rows)

        sample = sample_parts(parts, rows, read_start, staged=True, from_lists=True)
        completed = unread.added_to(InMemory(sample.table))
        return sample._replace(table=completed.read(0, len(completed), [*completed.schema]))

    def open(self, parts: Sequence[Part], runner: StageRunner, state: SourceState | None = None) -> OpenedSource:
        unread = self._unread_columns(parts, state)
        if unread.fields:
            _log.info("No step needs %s, so they are not read", listed(unread.fields))
        files = [part.files[0] for part in parts]
        blocks = [*itertools.chain.from_iterable(map_ahead(_divide, enumerate(parts), reader_threads(files)))]
        options = replace(self.options, unread=unread.spellings)
        tasks = group_by_size((block.size for block in blocks), _BLOCKS_PER_TASK)
        _log.info("Reading %d Parquet files as %d blocks, in %d tasks", len(files), len(blocks), len(tasks))
        items = [(blocks[task.start : task.stop], options) for task in tasks]
        outputs = runner.run("Reading", _stage, items, count_rows, returns=StagedTables)
        if state:
            state = replace(state, schema={n: f for n, f in state.schema.items() if n not in unread.fields})
        opened = open_segments(read_segments(outputs, [str(file) for file in files]), state, from_lists=True)
        return replace(opened, rows=unread.added_to(opened.rows))

    def _unread_columns(self, parts: Sequence[Part], state: SourceState | None) -> _UnreadColumns:
        """A column is left unread if no step needs it, whichever of its possible types it turns out to have."""
        usage = self.usage
        if usage is None:
            return _UnreadColumns()

        def is_dropped(name: str) -> bool:
            return usage.names(name) and not usage.needs(name, None)

        def read_types(part: Part) -> tuple[tuple[str, Any], ...]:
            return tuple(_reader(part, self.options).column_types(is_dropped).items())

        first_types = read_types(parts[0])
        fields_of = functools.cache(possible_fields)
        if all(usage.needs(name, field) for name, kind in first_types for field in fields_of(kind)):
            return _UnreadColumns()
        stored = state.schema if state else {}
        expected = stored or dict(first_types)
        candidates: dict[str, dict[Field | None, None]] = {name: {field: None} for name, field in stored.items()}
        spellings: dict[str, str] = {}
        threads = reader_threads([part.files[0] for part in parts])
        for types in dict.fromkeys([first_types, *map_ahead(read_types, parts[1:], threads)]):
            spelling = respell(dict(types), expected)
            for name, kind in types:
                candidates.setdefault(spelling[name], {}).update(dict.fromkeys(fields_of(kind)))
            spellings |= spelling
        unread = {
            name: next(iter(fields)) or _UNUSABLE
            for name, fields in candidates.items()
            if not any(usage.needs(name, field) for field in fields)
        }
        if len(unread) == len(candidates):
            del unread[next(iter(unread))]  # Rows need a column, even if only their paths are wanted.
        own_names = frozenset(name for name, spelled in spellings.items() if spelled in unread)
        return _UnreadColumns({n: f for n, f in unread.items() if n in stored or not state}, own_names, [*candidates])


def _reader(part: Part, options: ParquetOptions) -> ParquetReader:
    return ParquetReader(part.files[0], part.tag or {}, options)


def _divide(numbered: tuple[int, Part]) -> Sequence[_RowGroups]:
    number, part = numbered
    whole_file = _RowGroups(number, part, None, part.files[0].size)
    if whole_file.size <= TASK_INPUT_BYTES // 8:
        return [whole_file]
    metadata = _reader(part, ParquetOptions()).metadata
    sizes = [metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups)]
    blocks = [
        whole_file._replace(groups=groups, size=sum(sizes[groups.start : groups.stop]))
        for groups in group_by_size(sizes, len(sizes))
    ]
    return blocks or [whole_file]


def _stage(item: tuple[Sequence[_RowGroups], ParquetOptions], out: Location) -> StagedTables:
    blocks, options = item

    def read() -> Iterator[tuple[int, InputTable]]:
        for block in blocks:
            reader = _reader(block.part, options)
            at_once = not reader.file.location.is_local and block.size <= TASK_INPUT_BYTES
            for table in reader.read(block.groups, at_once=at_once):
                yield block.part_number, table

    return stage_tables(out, read())
