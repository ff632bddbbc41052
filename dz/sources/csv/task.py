"""What one task does: parse some spans, stage their rows, and report on them."""

import itertools
import json
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from typing import Any

import numpy as np

from dz.core import table as tables
from dz.core.schema import Json
from dz.core.table import Table
from dz.errors import SourceError
from dz.sources.base import SourceState
from dz.sources.csv.cells import Cells
from dz.sources.csv.column import Evidence, Strings
from dz.sources.csv.content import Content
from dz.sources.csv.convert import Reading, complaint, convert
from dz.sources.csv.decoding import Decoded, decode
from dz.sources.csv.detect import detect, error_at
from dz.sources.csv.layout import Layout, Note
from dz.sources.csv.options import MAX_SKIPPED, Options
from dz.sources.csv.records import Fault
from dz.sources.csv.settle import UNKNOWN, Evidences, Readings, fixed_readings, guess
from dz.sources.csv.spans import Reader, Span
from dz.storage import File, Location
from dz.storage.scratch import joined, write_frames

NOTES_SHOWN = 5
_TEXT = Reading("text")
_RECOUNT_BYTES = 1 << 30  # Up to here a task that fails counts the lines before it, so as to stop the round at once.


@dataclass(frozen=True)
class Job:
    """What all tasks of a round share. With no `readings`, each piece is read as its own cells suggest."""

    options: Options
    settled: SourceState | None
    first: File
    layout: Layout  # That of the first file.
    names: list[str]
    block: int
    piece_bytes: int
    readings: Readings | None = None
    large: bool = False

    def __call__(self, spans: Sequence[Span], out: Location) -> Json:
        parser = Parser(self)
        frames = write_frames(out, _joined(table for span in spans for table in parser.tables(span)))
        return {
            "frames": frames,
            "spans": [{key: value for key, value in vars(each).items() if value} for each in parser.reports],
            # As text, this takes the client a tenth of the memory until it is needed.
            "columns": json.dumps(parser.columns_to_json(), separators=(",", ":")),
        }


@dataclass
class Report:
    """What a span held. Its lines count from 0 at `start`, which for the start of a file is `first_line`."""

    start: int = 0
    end: int = 0
    first_line: int = 0
    lines: int = 0
    rows: int = 0
    blank: bool = False
    streamed: bool = False
    fault: list[Any] | None = None
    skipped: list[list[Any]] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    note_count: int = 0
    footer: list[Note] = field(default_factory=list)  # Counted from the end of the span.
    doubts: list[Note] = field(default_factory=list)  # With their true lines.
    encodings: dict[str, int] = field(default_factory=dict)  # The first `utf8` and the first `legacy` line.
    clustered: int = 0

    def add_notes(self, notes: Sequence[Note], offset: int) -> None:
        self.notes += [(line + offset, text) for line, text in sorted(notes)[: NOTES_SHOWN - len(self.notes)]]
        self.note_count += len(notes)

    def add_decoded(self, decoded: Decoded, offset: int) -> None:
        for key, line in {"utf8": decoded.utf8, "legacy": decoded.legacy}.items():
            if line is not None:
                self.encodings.setdefault(key, line + offset)
        self.clustered += decoded.clustered


class Parser:
    """Turns spans into tables, and keeps the evidence of their cells and the readings that it used."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.fixed = fixed_readings(job.names, job.options, job.settled)
        self.reports: list[Report] = []
        self.evidences: Evidences = {}
        self.used: dict[str, dict[str, set[Reading]]] = {}
        self.content: Content | None = None
        self.bytes_read = 0  # Of the last span, and whether that is all of it.
        self.finished = False

    def columns_to_json(self) -> Json:
        return {
            delimiter: {
                name: [evidence.to_json(), sorted(map(astuple, self.used.get(delimiter, {}).get(name, ())))]
                for name, evidence in columns.items()
            }
            for delimiter, columns in self.evidences.items()
        }

    def tables(self, span: Span) -> Generator[Table, None, None]:
        job, report = self.job, Report()
        self.reports.append(report)
        self.bytes_read, self.finished = 0, False
        small = span.is_whole and span.file.size <= job.piece_bytes
        self.content = content = Content(span.file, job.options.encoding, whole=small)
        report.streamed = not content.seekable
        if report.streamed and span.start:
            return
        layout = job.layout if span.file == job.first else detect(content, job.options, job.settled, job.layout)
        if layout is None:
            report.blank = self.finished = True
            return
        reader = Reader(content, layout, span, job.options, job.block, job.piece_bytes)
        report.start, report.first_line = reader.start, layout.first_line
        if span.start == 0:
            report.doubts = layout.doubts
            report.add_decoded(decode(layout.preamble, layout.encoding), 1 - layout.first_line)
            report.add_notes(layout.units if job.options.header is None else [], -layout.first_line)
        try:
            for piece in reader:
                table = self._table(piece, layout, report, span.file)
                self.bytes_read += len(piece)
                del piece
                if rows := tables.length(table):
                    report.rows += rows
                    yield table
        except Fault as fault:
            self._fail(fault.after(report.lines), span, reader, report)
        report.end, self.finished = reader.end, True
        if reader.is_last and job.options.skip_footer is None:
            report.footer = list(reader.footer.notes)

    def _fail(self, fault: Fault, span: Span, reader: Reader, report: Report) -> None:
        """Raise, if the span truly starts with a record. If that is not known yet, the client decides."""
        line = span.line
        if line is None and reader.start <= _RECOUNT_BYTES + reader.layout.start:
            try:
                line = reader.true_line() if reader.start > reader.layout.start else reader.layout.first_line
            except Fault as earlier:
                raise error_at(span.file, earlier) from None
        if line is not None:
            raise error_at(span.file, fault.after(line)) from None
        report.fault = list(fault.args)

    def _table(self, piece: bytes, layout: Layout, report: Report, file: File) -> Table:
        job, delimiter = self.job, layout.dialect.delimiter
        decoded = decode(piece, layout.encoding)
        final = None if job.readings is None else job.readings[delimiter]
        surplus = [] if job.options.columns or final else [name for name in layout.names if name[0] == "\0"]
        plain = layout.plain if final is None else _agreeing(layout.plain, final)
        cells = Cells(decoded, layout, job.options, [*job.names, *surplus], plain, job.large)
        table = self._convert(cells, final) if final else self._guess(cells, layout, file)
        report.add_decoded(decoded, report.lines)
        report.add_notes(cells.notes, report.lines)
        faults = sorted(cells.faults, key=lambda fault: fault.line)
        if faults and (job.options.on_error == "raise"):
            raise faults[0]
        report.skipped += [list(fault.after(report.lines).args) for fault in faults]
        if len(report.skipped) > MAX_SKIPPED:
            raise Fault(faults[0].line, too_many_skipped(faults[0].reason), faults[0].column)
        report.lines += cells.lines
        return table

    def _guess(self, cells: Cells, layout: Layout, file: File) -> Table:
        """Read each column as its cells allow. One with a cell that does not fit is staged as text for now."""
        delimiter, present = layout.dialect.delimiter, set(layout.names)
        evidences, used = self.evidences.setdefault(delimiter, {}), self.used.setdefault(delimiter, {})
        table: Table = {}
        for name, column in cells.columns.items():
            evidence = evidences.setdefault(name, Evidence())
            evidence.add(column.evidence)
            if name not in self.fixed:
                evidence.examples.setdefault("surplus", str(file))
                continue
            if name not in present:
                evidence.add(Evidence(Counter(absent=cells.rows), {"absent": str(file)}))
            earlier = layout.guesses.get(name, UNKNOWN)
            reading = _TEXT if earlier.type == "text" else guess(column.evidence, self.fixed[name], earlier)
            values, bad = convert(column, reading := reading if reading.type else _TEXT)
            if bad is not None:
                values, _ = convert(column, reading := _TEXT)
            table[name] = values
            if cells.rows:
                used.setdefault(name, set()).add(reading)
        return table

    def _convert(self, cells: Cells, readings: Mapping[str, Reading]) -> Table:
        """Read each column as was settled. Rows that cannot be are left out, and added to the cells' faults."""
        table: Table = {}
        left_out = np.zeros(cells.rows, bool)
        for name, column in cells.columns.items():
            table[name], bad = convert(column, readings[name])
            if bad is not None and isinstance(column, Strings):
                rows = np.flatnonzero(bad & ~left_out)[: 1 if self.job.options.on_error == "raise" else MAX_SKIPPED + 1]
                for row, line in zip(rows.tolist(), cells.lines_of(rows), strict=True):
                    reason = complaint(column, row, name, readings[name], stored=self.job.settled is not None)
                    cells.faults.append(Fault(line, reason, name))
                left_out |= bad
        return tables.take(table, np.flatnonzero(~left_out)) if left_out.any() else table


def too_many_skipped(reason: str) -> str:
    return f'more than {MAX_SKIPPED:,} rows are bad, the limit for on_error="skip". In this one: {reason}'


def _agreeing(plain: Mapping[str, str], readings: Mapping[str, Reading]) -> dict[str, str]:
    """The plain columns whose values, as pyarrow converts them, are those of the settled readings."""
    agreeing = {}
    for name, how in plain.items():
        reading = readings.get(name, _TEXT)
        if how in ("int", "whole") and reading.type in ("int", "float"):
            agreeing[name] = "int" if reading.type == "int" else how
        elif reading.type == "float" and reading.mark == how:
            agreeing[name] = how
    return agreeing


def _joined(parts: Iterator[Table]) -> Iterator[Table]:
    """Join the small tables of small files, where their columns have the same types."""
    for _, alike in itertools.groupby(parts, lambda table: [values.dtype for values in table.values()]):
        yield from joined(alike)


def first_job(
    files: Sequence[File], options: Options, settled: SourceState | None, block: int, piece_bytes: int
) -> Job:
    """The job of the first round. The first file that is not blank names the columns."""
    for file in files:
        if layout := detect(Content(file, options.encoding), options, settled):
            names = list(options.columns or (settled.notes["names"] if settled else layout.names))
            return Job(options, settled, file, layout, names, block, piece_bytes)
    what = f"{files[0]} is" if len(files) == 1 else f"{files[0]} and the {len(files) - 1:,} other files are"
    below = f" below the first {options.skip_rows:,} lines" if options.skip_rows else ""
    raise SourceError(f"{what} empty{below}, where a table was expected. Check the path, or export it again.")
