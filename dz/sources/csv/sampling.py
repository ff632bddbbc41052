"""The first rows of an input, at once."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from dz.core import table as tables
from dz.core.table import Table
from dz.errors import SourceError, warn
from dz.sources.base import Sample
from dz.sources.csv.options import Options
from dz.sources.csv.remarks import file_warnings, issue, no_rows, skipped_rows
from dz.sources.csv.rounds import decide
from dz.sources.csv.settle import Decision
from dz.sources.csv.spans import Span
from dz.sources.csv.task import Job, Parser, first_job
from dz.storage import File

_PIECE_BYTES = 256 << 10
_MOST_BYTES = 24 << 20
_MOST_FILES = 50


def sample(files: Sequence[File], options: Options, rows: int) -> Sample:
    job = first_job(files, options, None, _PIECE_BYTES, _PIECE_BYTES)
    decision, estimate, whole = _survey(files, job, rows)
    if whole and decision.doubts:
        raise SourceError(decision.doubts[0])
    for doubt in decision.doubts[:1]:
        warn(f"{doubt} Only the first rows were read, so a later one may still decide.")
    # A build may find that stray cells in the first rows are part of a column of text, so here they do not raise.
    lenient = options if whole else replace(options, on_error="skip")
    parser = Parser(replace(job, options=lenient, names=list(decision.columns), readings=decision.readings))
    parts = list(_first_tables(parser, files, rows))
    spans = [(Span(n, files[n], 0, 0, line=report.first_line), report) for n, report in enumerate(parser.reports)]
    if not parts:
        raise no_rows(files, skipped_rows(spans))
    issue(file_warnings(spans), decision.warnings if whole else [], skipped_rows(spans))
    return Sample(tables.cut(tables.concat(parts), 0, rows), estimate, True)


def _survey(files: Sequence[File], job: Job, rows: int) -> tuple[Decision, int, bool]:
    """What the first rows suggest, an estimate of all rows, and whether those rows are all."""
    parser = Parser(job)
    count = sum(map(tables.length, _first_tables(parser, files, rows)))
    if not count:
        raise no_rows(files, [])
    started = len(parser.reports)
    used = sum(file.size for file in files[:started])
    if not parser.finished and parser.content:
        content = parser.content
        used += (parser.bytes_read if content.seekable else content.consumed) - content.file.size
    estimate = round(count * sum(file.size for file in files) / max(used, 1))
    return decide(parser.evidences, job, files), max(estimate, count), parser.finished and started == len(files)


def _first_tables(parser: Parser, files: Sequence[File], rows: int) -> Iterator[Table]:
    """Tables until there are rows enough, and one more so that a small input is seen to end."""
    count = size = 0
    for part, file in enumerate(files):
        with contextlib.closing(parser.tables(Span(part, file, 0, file.size))) as supply:
            for table in supply:
                yield table
                enough = count >= rows
                count, size = count + tables.length(table), size + tables.nbytes(table)
                if enough or size > _MOST_BYTES:
                    return
        if count and part >= _MOST_FILES:
            return
