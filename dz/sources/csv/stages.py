"""Reading a whole input: parse every block, decide the types, and parse again the blocks that guessed another type.

A task cannot know for sure where its block's first record starts, since a quoted cell may hold line ends. So each
reports where it began and ended, and a block that does not start where the one before it ended is read again.
"""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from dz.core import records
from dz.core.garbage import without_garbage_collection
from dz.core.parsing import CsvNotes
from dz.core.rows import Concat
from dz.errors import printable
from dz.sources.base import OpenedSource, StageRunner
from dz.sources.csv.census import Census, added, are_conclusive
from dz.sources.csv.infer import TypeDecision, decide_types
from dz.sources.csv.messages import file_warnings, issue_warnings, no_rows_error, skipped_rows
from dz.sources.csv.task import BlockReport, ParseJob, ParseResult
from dz.sources.text_files.blocks import FileBlock, plan_tasks
from dz.sources.text_files.limits import MAX_SKIPPED
from dz.sources.text_files.problems import files_named
from dz.storage import File, Location
from dz.storage.scratch import staged

_log = logging.getLogger(__name__)


class FinishedTask(NamedTuple):
    """Once it is linked to the task before it, each of its blocks has its true start and line."""

    blocks: list[FileBlock]
    out: Location
    result: ParseResult


TaskOrBlocks: TypeAlias = FinishedTask | list[FileBlock]  # Finished, or still to be read.


def parse_files(files: Sequence[File], job: ParseJob, runner: StageRunner) -> OpenedSource:
    layout = job.layout
    _log.info(
        "%s: %s, %d header rows, rows from line %d, encoding %s",
        *(job.first_file, layout.dialect, layout.header_rows, layout.first_line, layout.encoding or "by block"),
    )
    _log.info("Blocks of %d bytes, parsed by %s", job.block_bytes, "the kernel" if job.use_kernel else "pyarrow")
    planned = plan_tasks(files, job.block_bytes)
    tasks = _parse("Parsing", replace(job, counts_roughly=True), planned, runner)
    censuses = added(task.result.censuses() for task in tasks)
    if not are_conclusive(censuses):
        _log.info("A column that began as text has little of it, so all of its cells have to be judged")
        tasks = _parse("Parsing again", job, planned, runner)
        censuses = added(task.result.censuses() for task in tasks)
    warnings = file_warnings(_blocks(tasks))
    _check_rows(files, job, tasks)

    decision = decide(files, job, censuses)
    if decision.doubts:
        raise decision.doubts[0]
    fields = {conversion: conversion.field for conversion in set(decision.columns.values())}
    schema = {name: fields[conversion] for name, conversion in decision.columns.items()}
    if _log.isEnabledFor(logging.INFO):
        _log.info("Column types: %s", printable(", ".join(f"{name} {field}" for name, field in schema.items())))
    final = replace(job, names=list(schema), conversions=decision.conversions)
    pending = [task if _casts_to(task.result, decision) else task.blocks for task in tasks]
    tasks = _parse("Converting", final, pending, runner)
    _check_rows(files, job, tasks)
    issue_warnings(warnings)
    issue_warnings(decision.warnings)

    counts = [0] * len(files)
    for block, report in _blocks(tasks):
        counts[block.part] += report.rows
    notes = CsvNotes(layout.names, layout.header, decision.decimals, decision.day_orders)
    rows = Concat(schema, [staged(task.out, task.result.frames, schema) for task in tasks])
    skipped = skipped_rows(_blocks(tasks))
    return OpenedSource(rows, counts, skipped, records.to_plain(job.stored.notes if job.stored else notes))


@without_garbage_collection()
def decide(files: Sequence[File], job: ParseJob, censuses: Mapping[str, Census]) -> TypeDecision:
    """The types that fit the cells of these censuses, which are by delimiter."""
    counts = {delimiter: census.by_column(job.names) for delimiter, census in censuses.items()}
    return decide_types(counts, job.names, job.layout, job.options, job.stored, files_named(files))


def _check_rows(files: Sequence[File], job: ParseJob, tasks: Sequence[FinishedTask]) -> None:
    if not job.stored and not any(task.result.rows() for task in tasks):
        raise no_rows_error(files, skipped_rows(_blocks(tasks)))


def _blocks(tasks: Iterable[FinishedTask]) -> Iterator[tuple[FileBlock, BlockReport]]:
    for task in tasks:
        yield from zip(task.blocks, task.result.blocks, strict=True)


def _casts_to(result: ParseResult, decision: TypeDecision) -> bool:
    return all(census.casts_to(decision.conversions[delimiter]) for delimiter, census in result.censuses().items())


def _parse(label: str, job: ParseJob, entries: Sequence[TaskOrBlocks], runner: StageRunner) -> list[FinishedTask]:
    """Read the blocks that are still to be read, and again until each starts where the one before it ended.

    At first a task may skip only its share of `MAX_SKIPPED`. Those that give up are read again a few at a time and in
    order, so that an input with millions of bad rows is refused early.
    """
    job = replace(job, max_skipped=max(MAX_SKIPPED // len(entries), 100))
    reach = 1  # It doubles, so that there are few stages whatever the file holds.
    while pending := [entry for entry in entries if isinstance(entry, list)]:
        _log.debug("%s: %d tasks", label, len(pending))
        done = iter(runner.run(label, job, pending, ParseResult.rows, returns=ParseResult))
        tasks = [FinishedTask(entry, *next(done)) if isinstance(entry, list) else entry for entry in entries]
        gave_up = [index for index, task in enumerate(tasks) if task.result.gave_up]
        complete = gave_up[0] if gave_up else len(tasks)
        linked: list[TaskOrBlocks] = []
        for _, of_file in itertools.groupby(tasks[:complete], lambda task: task.blocks[0].part):
            linked += _link(list(of_file), reach)
        if gave_up and all(isinstance(entry, FinishedTask) for entry in linked):
            skipped_rows(_blocks(_finished(linked)))  # Raises if these alone have too many.
        retried = set(gave_up[:reach])
        entries = linked + [task.blocks if i in retried else task for i, task in enumerate(tasks) if i >= complete]
        label, job, reach = "Parsing again", replace(job, max_skipped=MAX_SKIPPED), 2 * reach
    return _finished(entries)


def _finished(entries: Iterable[TaskOrBlocks]) -> list[FinishedTask]:
    return [entry for entry in entries if isinstance(entry, FinishedTask)]


def _link(tasks: list[FinishedTask], reach: int) -> list[TaskOrBlocks]:
    """The tasks of one file, with a block to read in place of `reach` of them wherever one does not link up."""
    first, reports = tasks[0], tasks[0].result.blocks
    if len(tasks) == 1 or reports[0].is_streamed or reports[0].is_empty_file:
        blocks = [block._replace(line=report.first_line) for block, report in _blocks([first])]
        return [first._replace(blocks=blocks)]
    entries: list[TaskOrBlocks] = []
    end: int | None = reports[0].start
    line: int | None = reports[0].first_line  # Known as long as all before has linked up.
    index = 0
    while index < len(tasks):
        task = tasks[index]
        ((block, report),) = _blocks([task])
        index += 1
        if end is not None and report.start != end:
            is_covered = end >= block.stop  # By a long cell that began in an earlier block.
            if not is_covered:
                index = min(index - 1 + reach, len(tasks))
                stop = tasks[index - 1].blocks[0].stop
                entries.append([FileBlock(block.part, block.file, end, stop, starts_record=True, line=line)])
                end = line = None
            continue
        if line is not None:
            if report.error:
                raise report.error.after(line).error(block.file)
            if block.start:  # The block at offset 0 stays there, since that is what makes it report on the header.
                block = block._replace(start=report.start, starts_record=True)
            task = task._replace(blocks=[block._replace(line=line)])
            line += report.lines
        entries.append(task)
        end = None if report.error else report.end
    return entries
