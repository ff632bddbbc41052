"""The rounds of a build: parse all, read again what began inside a quoted cell, and again what got another type."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dz.errors import SourceError, printable, quoted, warn
from dz.rows import Concat
from dz.schema import Json
from dz.scratch import staged
from dz.sources.base import Context, Opened
from dz.sources.csv.column import Evidence
from dz.sources.csv.convert import Reading
from dz.sources.csv.detect import error_at
from dz.sources.csv.options import MAX_SKIPPED
from dz.sources.csv.records import Fault
from dz.sources.csv.settle import Decision, Evidences, Settler, fixed_readings, kept_columns
from dz.sources.csv.spans import Span, plan_tasks
from dz.sources.csv.task import NOTES_SHOWN, Job, Report, too_many_skipped
from dz.storage import File, Location

_WARNINGS_SHOWN = 10


@dataclass
class Task:
    """A finished task. Once the chain of a file's spans is whole, each span has its true start and line."""

    spans: list[Span]
    out: Location
    frames: Json
    reports: list[Report]
    columns: str


def read(files: Sequence[File], job: Job, context: Context) -> Opened:
    tasks = _chained(_run("parse", job, plan_tasks(files, job.block), context), job, context)
    warnings = _file_warnings(tasks)
    evidences: Evidences = {}
    for task in tasks:
        for delimiter, columns in json.loads(task.columns).items():
            for name, (evidence, _) in columns.items():
                evidences.setdefault(delimiter, {}).setdefault(name, Evidence()).add(Evidence.from_json(evidence))
    if not any(report.rows for task in tasks for report in task.reports) and not job.settled:
        raise no_rows(files, _skipped(tasks))
    decision = decide(evidences, job, files)
    if decision.doubts:
        raise SourceError(decision.doubts[0])

    stale = [index for index, task in enumerate(tasks) if not _is_final(task, decision)]
    final = replace(job, names=list(decision.columns), readings=decision.readings)
    for index, task in zip(stale, _run("convert", final, [tasks[i].spans for i in stale], context), strict=True):
        tasks[index] = replace(tasks[index], out=task.out, frames=task.frames)
        for report, new in zip(tasks[index].reports, task.reports, strict=True):
            report.rows, report.skipped = new.rows, new.skipped

    skipped = _skipped(tasks)
    counts = [0] * len(files)
    for span, report in _spans(tasks):
        counts[span.part] += report.rows
    if not any(counts) and not job.settled:
        raise no_rows(files, skipped)
    for messages in (warnings, decision.warnings):
        for message in messages[:_WARNINGS_SHOWN]:
            warn(message)
        if len(messages) > _WARNINGS_SHOWN:
            warn(f"There are {len(messages) - _WARNINGS_SHOWN:,} more warnings like these.")
    if skipped:
        rows = f"{len(skipped):,} bad rows were" if len(skipped) > 1 else "1 bad row was"
        warn(f"{rows} skipped, and store.skipped lists each. The first is {_described(skipped[0])}")
    schema = {name: reading.field for name, reading in decision.columns.items()}
    notes = {"names": job.layout.names, "header": job.layout.header, "marks": decision.marks, "orders": decision.orders}
    if job.settled:
        notes = job.settled.notes
    return Opened(Concat(schema, [staged(task.out, task.frames, schema) for task in tasks]), counts, skipped, notes)


def decide(evidences: Evidences, job: Job, files: Sequence[File]) -> Decision:
    """Which columns are kept, and how each is read."""
    options, settled = job.options, job.settled
    evidences = evidences or {",": {name: Evidence() for name in job.names}}
    leanings = {name: reading.mark for name, reading in job.layout.guesses.items()}
    settler = Settler(evidences, _place(files), leanings, settled.notes if settled else None)
    header = dict(zip(job.layout.names, job.layout.header, strict=True))
    optional = {name for name in job.names if name not in settled.schema} if settled else set()
    if not settled and not options.columns:
        optional = {name for name in job.names if not header[name]} - {*(options.names or ()), *(options.types or ())}
    names = kept_columns(settler.totals, job.names, frozenset(optional)) or job.names
    if settled and (new := [name for name in names if name not in settled.schema]):
        raise SourceError(
            f"{_place(files)} has values in the column {quoted(new[0])}, which was empty when the store was built. "
            'Build anew with mode="overwrite".'
        )
    return settler.decide(fixed_readings(names, options, settled))


def no_rows(files: Sequence[File], skipped: Sequence[Json]) -> SourceError:
    if skipped:
        return SourceError(f"Every row of {_place(files)} is bad. The first is {_described(skipped[0])}")
    return SourceError(
        f"{_place(files)} has a header but no rows. Check the file, or pass header=False if that is one."
    )


def _place(files: Sequence[File]) -> str:
    return str(files[0]) if len(files) == 1 else f"{files[0]} (with {len(files) - 1:,} more)"


def _described(entry: Json) -> str:
    return f"{printable(entry['file'])}, line {entry['line']:,}: {entry['reason']}"


def _run(label: str, job: Job, items: list[list[Span]], context: Context) -> list[Task]:
    if not items:
        return []
    done = context.run(label, job, items, lambda result: sum(span.get("rows", 0) for span in result["spans"]))
    return [
        Task(spans, out, result["frames"], [Report(**report) for report in result["spans"]], result["columns"])
        for spans, (out, result) in zip(items, done, strict=True)
    ]


def _spans(tasks: Sequence[Task]) -> Iterator[tuple[Span, Report]]:
    return itertools.chain.from_iterable(zip(task.spans, task.reports, strict=True) for task in tasks)


def _chained(tasks: list[Task], job: Job, context: Context) -> list[Task]:
    """The tasks, with each span starting where the one before it ended.

    One that does not is read again from there. If its neighbours keep turning out wrong too, each round takes in twice
    as many of them, so there are few rounds however the file is quoted.
    """
    for reach in (2**power for power in itertools.count()):
        slots: list[Task | Span] = []
        for _, group in itertools.groupby(tasks, lambda task: task.spans[0].part):
            slots += _links(list(group), reach)
        again = iter(_run("parse again", job, [[slot] for slot in slots if isinstance(slot, Span)], context))
        tasks = [next(again) if isinstance(slot, Span) else slot for slot in slots]
        if not any(isinstance(slot, Span) for slot in slots):
            break
    return tasks


def _links(tasks: list[Task], reach: int) -> list[Task | Span]:
    """The tasks of one file, with a span to read in place of those that do not link up."""
    first = tasks[0]
    if len(tasks) == 1 or first.reports[0].streamed or first.reports[0].blank:
        first.spans = [
            span._replace(line=each.first_line) for span, each in zip(first.spans, first.reports, strict=True)
        ]
        return [first]
    slots: list[Task | Span] = []
    end: int | None = first.reports[0].start
    line: int | None = first.reports[0].first_line  # Known as long as all before has linked up.
    index = 0
    while index < len(tasks):
        task = tasks[index]
        (span,), (report,) = task.spans, task.reports
        index += 1
        if end is not None and report.start != end:
            if end < span.stop and (report.start < end or report.end > end):
                index = min(index - 1 + reach, len(tasks))
                slots.append(Span(span.part, span.file, end, tasks[index - 1].spans[0].stop, True, line))
                end = line = None
            continue
        if line is not None:
            if report.fault:
                raise error_at(span.file, Fault(*report.fault).after(line))
            # Only the span at offset 0 reports on the header.
            task.spans = [span._replace(start=span.start and report.start, exact=span.start > 0, line=line)]
            line += report.lines
        slots.append(task)
        end = None if report.fault else report.end
    return slots


def _skipped(tasks: Sequence[Task]) -> list[dict[str, Any]]:
    entries = []
    for span, report in _spans(tasks):
        for offset, reason, column in report.skipped:
            line = (span.line or 0) + offset
            if len(entries) == MAX_SKIPPED:
                raise error_at(span.file, Fault(line, too_many_skipped(reason), column))
            found = reason.rpartition(" Fix the ")[0] or reason
            where = "" if column is None else f"column {quoted(column)}: "
            entries.append({"file": span.file.location.public_url, "line": line, "reason": where + found})
    return entries


def _file_warnings(tasks: Sequence[Task]) -> list[str]:
    """What was left out of each file, or guessed. A file in two encodings raises."""
    warnings = []
    for file, group in itertools.groupby(_spans(tasks), lambda pair: (pair[0].part, pair[0].file)):
        notes, count, clustered, footer = [], 0, 0, []
        encodings: dict[str, int] = {}
        for span, report in group:
            line = span.line or 0
            if report.blank:
                warnings.append(f"{file[1]} is empty, so no rows come from it.")
            warnings += [f"{file[1]}, line {at:,}: {text}" for at, text in report.doubts]
            notes += [(line + at, text) for at, text in report.notes]
            footer = [(line + report.lines + at, text) for at, text in report.footer] or footer
            encodings = {key: line + at for key, at in report.encodings.items()} | encodings
            count, clustered = count + report.note_count, clustered + report.clustered
        if len(encodings) > 1:
            reason = (
                f"the bytes are not valid UTF-8, although line {encodings['utf8']:,} is UTF-8. Mend the line, or pass "
                'encoding="cp1252", or encoding="utf-8" with on_error="skip".'
            )
            raise error_at(file[1], Fault(encodings["legacy"], reason))
        if clustered > 0:
            warnings.append(
                f"{file[1]}, line {encodings['legacy']:,}: this is not UTF-8 and was read as Windows-1252, but it does "
                'not look like it. Pass encoding=, such as "cp1251", "gbk" or "shift_jis".'
            )
        if notes:
            warnings.append(
                f"{file[1]}: left out as units, comments or repeated headers: {_lines(notes, count)}. If they are "
                'rows, pass header=True and comment="".'
            )
        if footer:
            warnings.append(
                f"{file[1]}: left out as notes or totals below the table: {_lines(footer, len(footer))}. Pass "
                f"skip_footer={len(footer)} to confirm, or skip_footer=0 if they are rows."
            )
    return warnings


def _lines(notes: Sequence[tuple[int, str]], count: int) -> str:
    shown = ", ".join(f"line {line:,} {quoted(text, 60)}" for line, text in notes[:NOTES_SHOWN])
    return shown + (f" and {count - NOTES_SHOWN:,} more" if count > NOTES_SHOWN else "")


def _is_final(task: Task, decision: Decision) -> bool:
    return all(
        Reading(*used).casts_to(decision.readings[delimiter][name])
        for delimiter, columns in json.loads(task.columns).items()
        for name, (_, readings) in columns.items()
        if name in decision.columns
        for used in readings
    )
