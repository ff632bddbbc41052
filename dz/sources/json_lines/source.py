"""The source `read_json`."""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec

from dz.core import records
from dz.errors import SourceError, listed, quoted, warn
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
from dz.sources.columns import InputTable
from dz.sources.json_lines import lines
from dz.sources.json_lines.parser import (
    MAX_KEYS,
    JsonOptions,
    JsonParser,
    check_columns,
    too_many_keys,
    too_many_skipped,
)
from dz.sources.json_lines.value_types import ValueTypes
from dz.sources.listing import list_parts
from dz.sources.paths import FileSource
from dz.sources.staging import StagedTables, read_segments, stage_tables
from dz.sources.text_files.blocks import FileBlock, default_block_bytes, plan_tasks
from dz.sources.text_files.content import COMPRESSED_SUFFIXES
from dz.sources.text_files.limits import MAX_SKIPPED
from dz.sources.text_files.problems import LineError, Problem, files_named, first_skipped
from dz.sources.unify import SAMPLE_BYTES, Segment, open_segments, unify
from dz.storage import File, Location

_log = logging.getLogger(__name__)

SUFFIXES = [f".{kind}{packed}" for kind in ("jsonl", "ndjson", "json") for packed in ("", *COMPRESSED_SUFFIXES)]
_CHUNK_BYTES = 8 << 20
_HEAD_CHUNK_BYTES = 128 << 10
_HEAD_LINES = 2000
_HEAD_FILES = 50
_FIRST_ROUND_TASKS = 64
_TYPES_NOTE = "value_types"


class _BlockLines(msgspec.Struct, omit_defaults=True):
    """How many lines a block has, and the bad ones, which count from 0 at its start."""

    count: int
    skipped: list[Problem] = []
    error: Problem | None = None


class _ParsedBlocks(msgspec.Struct):
    """A task's checkpoint. It has `types` only if it met something new, and ends with the first block that failed."""

    staged: StagedTables
    blocks: list[_BlockLines]
    types: ValueTypes | None


class _FirstChunks(NamedTuple):
    """The first chunks of an input with the number of each one's file, their types, and an estimate of all rows."""

    chunks: list[tuple[int, bytes]]
    types: ValueTypes
    rows: int
    is_all: bool


@dataclass(frozen=True)
class JsonSource(FileSource):
    locations: tuple[Location, ...]
    options: JsonOptions
    block_size: int | None = None

    def describe(self) -> Description:
        columns = self.options.columns
        return {"kind": "read_json", "columns": columns and [*columns], "on_error": self.options.on_error}

    def chosen_columns(self) -> Sequence[str] | None:
        return self.options.columns

    def with_columns(self, columns: tuple[str, ...] | None) -> Source:
        return replace(self, options=replace(self.options, columns=columns))

    def tuning(self) -> object:
        return self.block_size

    def list(self) -> Listing:
        return list_parts(self.locations, SUFFIXES)

    def sample(self, parts: Sequence[Part], rows: int) -> Sample:
        files = [part.files[0] for part in parts]
        head = _read_head(files, self.options, ValueTypes(), max(rows, _HEAD_LINES))
        parser, segments, counts = JsonParser(head.types, self.options), [], [0] * len(files)
        skipped = []
        for part, own_chunks in itertools.groupby(head.chunks, lambda pair: pair[0]):
            parser.begin_block()
            for _, chunk in own_chunks:
                for table in parser.tables(chunk, files[part]):
                    segments.append(Segment.of(table, str(files[part])))
                    counts[part] += len(segments[-1].rows)
            skipped += [_skipped_entry(files[part], problem.after(1)) for problem in parser.skipped]
        place = files_named(files) if head.is_all else f"the start of {files_named(files)}"
        _check_result(head.types, self.options, place, skipped)
        if skipped:
            warn(f"Bad lines were left out of the sample, {len(skipped):,} in all. {first_skipped(skipped)}")
        joined, _ = unify(segments, None, from_lists=True)
        ends = [min(end, rows) for end in itertools.accumulate(counts, initial=0)]
        first_rows = joined.read(0, ends[-1], [*joined.schema])
        estimate = len(joined) if head.is_all else head.rows
        return Sample(first_rows, estimate, True, [stop - start for start, stop in itertools.pairwise(ends)])

    def open(self, parts: Sequence[Part], runner: StageRunner, state: SourceState | None = None) -> OpenedSource:
        files = [part.files[0] for part in parts]
        stored = records.from_plain(state.notes[_TYPES_NOTE], ValueTypes) if state else ValueTypes()
        first_types = _read_head(files, self.options, stored, _HEAD_LINES).types
        total_bytes, is_local = sum(file.size for file in files), files[0].location.is_local
        tasks = plan_tasks(files, self.block_size or default_block_bytes(total_bytes, 1, is_local))
        job = _JsonJob(self.options, first_types, max(min(_CHUNK_BYTES, runner.task_bytes // 8), 64 << 10))
        outputs, types, skipped = _run("Parsing", job, tasks, runner)
        if not state:
            _check_result(types, self.options, files_named(files), skipped)
        if types.arrow_type() != first_types.arrow_type():
            _log.info("Later lines have other keys or types than the first, so the input is parsed again")
            outputs, types, skipped = _run("Parsing again", replace(job, types=types), tasks, runner)
        opened = open_segments(read_segments(outputs, [*map(str, files)]), state, from_lists=True)
        notes = state.notes if state else {**opened.notes, _TYPES_NOTE: records.to_plain(types)}
        return replace(opened, skipped=skipped, notes=notes)


@dataclass(frozen=True)
class _JsonJob:
    """What all tasks of a pass share."""

    options: JsonOptions
    types: ValueTypes
    chunk_bytes: int

    def __call__(self, blocks: Sequence[FileBlock], out: Location) -> _ParsedBlocks:
        parser = JsonParser(self.types, self.options)
        reports: list[_BlockLines] = []

        def read() -> Iterator[tuple[int, InputTable]]:
            for block in blocks:
                parser.begin_block()
                try:
                    for chunk in lines.chunks(
                        lines.open_content(block.file), block.start, block.stop, self.chunk_bytes
                    ):
                        yield from ((block.part, table) for table in parser.tables(chunk, block.file))
                except LineError as error:
                    reports.append(_BlockLines(parser.line, parser.skipped, error.problem))
                    return
                reports.append(_BlockLines(parser.line, parser.skipped))

        staged = stage_tables(out, read())
        return _ParsedBlocks(staged, reports, None if parser.types == self.types else parser.types)


def _run(
    label: str, job: _JsonJob, tasks: Sequence[Sequence[FileBlock]], runner: StageRunner
) -> tuple[list[TaskOutput[StagedTables]], ValueTypes, list[dict[str, Any]]]:
    """What the tasks staged, the types of all lines, and the entries of `Store.skipped`.

    A line's number is known only once the blocks before it are done. So tasks run in growing rounds, and bad input is
    refused without a look at all of it.
    """
    outputs: list[TaskOutput[StagedTables]] = []
    skipped: list[dict[str, Any]] = []
    types, line = job.types.copy(), 1
    while pending := tasks[len(outputs) : max(_FIRST_ROUND_TASKS, 32 * len(outputs))]:
        done = runner.run(label, job, pending, lambda result: result.staged.rows, returns=_ParsedBlocks)
        for blocks, (out, result) in zip(pending, done, strict=True):
            outputs.append(TaskOutput(out, result.staged))
            for block, report in zip(blocks, result.blocks, strict=False):
                line = line if block.start else 1
                if len(report.skipped) > (room := MAX_SKIPPED - len(skipped)):
                    raise too_many_skipped(report.skipped[room]).after(line).error(block.file)
                if report.error:
                    raise report.error.after(line).error(block.file)
                skipped += [_skipped_entry(block.file, problem.after(line)) for problem in report.skipped]
                line += report.count
            if result.types:
                types.add(result.types)
                if types.count_members() > MAX_KEYS:
                    raise too_many_keys(line - 1).error(blocks[-1].file)
    return outputs, types, skipped


def _read_head(files: Sequence[File], options: JsonOptions, known: ValueTypes, count: int) -> _FirstChunks:
    """At least `count` lines, unless they are large or in many files."""
    parser = JsonParser(known, options)
    parser.is_outdated = True  # Only the types are wanted.
    chunks: list[tuple[int, bytes]] = []
    line_count = text_bytes = file_bytes = 0
    for part, file in enumerate(files):
        content = lines.open_content(file)
        parser.begin_block()
        own_bytes = 0
        try:
            with contextlib.closing(lines.chunks(content, 0, file.size, _HEAD_CHUNK_BYTES)) as supply:
                for chunk in supply:
                    if line_count >= count or text_bytes >= SAMPLE_BYTES // 2 or (line_count and part >= _HEAD_FILES):
                        file_bytes += own_bytes if content.seekable or not own_bytes else content.streamed_bytes
                        estimate = line_count * sum(file.size for file in files) // max(1, file_bytes)
                        return _FirstChunks(chunks, parser.types, max(line_count, estimate), is_all=False)
                    list(parser.tables(chunk, file))
                    chunks.append((part, chunk))
                    line_count += chunk.count(b"\n")
                    text_bytes, own_bytes = text_bytes + len(chunk), own_bytes + len(chunk)
        except LineError as error:
            raise error.problem.after(1).error(file) from None
        file_bytes += file.size
    return _FirstChunks(chunks, parser.types, line_count, is_all=True)


def _skipped_entry(file: File, problem: Problem) -> dict[str, Any]:
    return {"file": file.location.public_url, "line": problem.line, "reason": problem.what}


def _check_result(types: ValueTypes, options: JsonOptions, place: str, skipped: Sequence[dict[str, Any]]) -> None:
    """Raise if there are no rows or columns, and warn of the columns that had to become text."""
    if skipped and not types.kinds:
        raise SourceError(f"Every line of {place} is bad. {first_skipped(skipped)}")
    if not types.kinds:
        raise SourceError(f"There are no lines in {place}. Check the path, or export it again.")
    check_columns(types, options, place)
    if mixed := {".".join(path): leaf for path, leaf in types.leaves() if leaf.is_mixed}:
        name, leaf = next(iter(mixed.items()))
        warn(
            f"No type holds all values of {listed(mixed)} in {place}: {quoted(name)} has {' and '.join(leaf.kinds)}. "
            "They are read as text, and what is not text as its JSON. Mend the values, or pass columns= without them.",
            hint={"columns": ...},
        )
