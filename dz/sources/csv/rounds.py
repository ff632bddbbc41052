"""The rounds of a build: parse all, read again what began inside a quoted cell, and again what got another type."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from dz.core.rows import Concat
from dz.core.schema import Json
from dz.errors import SourceError, quoted
from dz.sources.base import OpenedSource, StageRunner
from dz.sources.csv.column import Evidence
from dz.sources.csv.convert import Reading
from dz.sources.csv.detect import error_at
from dz.sources.csv.records import Fault
from dz.sources.csv.remarks import file_warnings, issue, no_rows, place, skipped_rows
from dz.sources.csv.settle import Decision, Evidences, Settler, fixed_readings, kept_columns
from dz.sources.csv.spans import Span, plan_tasks
from dz.sources.csv.task import Job, Report
from dz.storage import File, Location
from dz.storage.scratch import staged


@dataclass
class Task:
    """A finished task. Once the chain of a file's spans is whole, each span has its true start and line."""

    spans: list[Span]
    out: Location
    frames: Json
    reports: list[Report]
    columns: str


def read(files: Sequence[File], job: Job, context: StageRunner) -> OpenedSource:
    tasks = _chained(_run("Parsing", job, plan_tasks(files, job.block), context), job, context)
    warnings = file_warnings(_spans(tasks))
    evidences: Evidences = {}
    for task in tasks:
        for delimiter, columns in json.loads(task.columns).items():
            for name, (evidence, _) in columns.items():
                evidences.setdefault(delimiter, {}).setdefault(name, Evidence()).add(Evidence.from_json(evidence))
    if not any(report.rows for task in tasks for report in task.reports) and not job.settled:
        raise no_rows(files, skipped_rows(_spans(tasks)))
    decision = decide(evidences, job, files)
    if decision.doubts:
        raise SourceError(decision.doubts[0])

    stale = [index for index, task in enumerate(tasks) if not _is_final(task, decision)]
    final = replace(job, names=list(decision.columns), readings=decision.readings)
    for index, task in zip(stale, _run("Settling types", final, [tasks[i].spans for i in stale], context), strict=True):
        tasks[index] = replace(tasks[index], out=task.out, frames=task.frames)
        for report, new in zip(tasks[index].reports, task.reports, strict=True):
            report.rows, report.skipped = new.rows, new.skipped

    skipped = skipped_rows(_spans(tasks))
    counts = [0] * len(files)
    for span, report in _spans(tasks):
        counts[span.part] += report.rows
    if not any(counts) and not job.settled:
        raise no_rows(files, skipped)
    issue(warnings, decision.warnings)
    schema = {name: reading.field for name, reading in decision.columns.items()}
    notes = {"names": job.layout.names, "header": job.layout.header, "marks": decision.marks, "orders": decision.orders}
    if job.settled:
        notes = job.settled.notes
    return OpenedSource(
        Concat(schema, [staged(task.out, task.frames, schema) for task in tasks]), counts, skipped, notes
    )


def decide(evidences: Evidences, job: Job, files: Sequence[File]) -> Decision:
    """Which columns are kept, and how each is read."""
    options, settled = job.options, job.settled
    evidences = evidences or {",": {name: Evidence() for name in job.names}}
    leanings = {name: reading.mark for name, reading in job.layout.guesses.items()}
    settler = Settler(evidences, place(files), leanings, settled.notes if settled else None)
    header = dict(zip(job.layout.names, job.layout.header, strict=True))
    optional = {name for name in job.names if name not in settled.schema} if settled else set()
    if not settled and not options.columns:
        optional = {name for name in job.names if not header[name]} - {*(options.names or ()), *(options.types or ())}
    names = kept_columns(settler.totals, job.names, frozenset(optional)) or job.names
    if settled and (new := [name for name in names if name not in settled.schema]):
        raise SourceError(
            f"{place(files)} has values in the column {quoted(new[0])}, which was empty when the store was built. "
            'Build anew with mode="overwrite".'
        )
    return settler.decide(fixed_readings(names, options, settled))


def _run(label: str, job: Job, items: list[list[Span]], context: StageRunner) -> list[Task]:
    if not items:
        return []
    done = context.run(label, job, items, lambda result: sum(span.get("rows", 0) for span in result["spans"]))
    return [
        Task(spans, out, result["frames"], [Report(**report) for report in result["spans"]], result["columns"])
        for spans, (out, result) in zip(items, done, strict=True)
    ]


def _spans(tasks: Sequence[Task]) -> Iterator[tuple[Span, Report]]:
    return itertools.chain.from_iterable(zip(task.spans, task.reports, strict=True) for task in tasks)


def _chained(tasks: list[Task], job: Job, context: StageRunner) -> list[Task]:
    """The tasks, with each span starting where the one before it ended.

    One that does not is read again from there. If its neighbours keep turning out wrong too, each round takes in twice
    as many of them, so there are few rounds however the file is quoted.
    """
    for reach in (2**power for power in itertools.count()):
        slots: list[Task | Span] = []
        for _, group in itertools.groupby(tasks, lambda task: task.spans[0].part):
            slots += _links(list(group), reach)
        again = iter(_run("Parsing long cells", job, [[slot] for slot in slots if isinstance(slot, Span)], context))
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


def _is_final(task: Task, decision: Decision) -> bool:
    return all(
        Reading(*used).casts_to(decision.readings[delimiter][name])
        for delimiter, columns in json.loads(task.columns).items()
        for name, (_, readings) in columns.items()
        if name in decision.columns
        for used in readings
    )
