"""What one task does: parse some blocks, stage their rows, and report on them."""

import itertools
import json
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from dz.core import records
from dz.core import table as tables
from dz.core.table import Table
from dz.errors import SourceError
from dz.sources.csv.blocks import BlockReader, FileBlock
from dz.sources.csv.column import CellCounts, TextCells
from dz.sources.csv.content import FileContent
from dz.sources.csv.convert import AS_TEXT, Conversion, convert, why_unreadable
from dz.sources.csv.detect import detect
from dz.sources.csv.infer import UNKNOWN, ByDelimiter, StoredColumns, fixed_conversions, guess
from dz.sources.csv.layout import FileLayout
from dz.sources.csv.options import MAX_SKIPPED, CsvOptions
from dz.sources.csv.problems import Excerpt, LineError, LineTally, Problem
from dz.sources.csv.segment import NOTES, ParsedSegment, TooManySkippedError, decode
from dz.storage import File, Location
from dz.storage.scratch import Frame, joined, write_frames


class BlockReport(msgspec.Struct, omit_defaults=True):
    """What a block held. Its lines count from 0 at `start`, which for a file's first block is `first_line`."""

    start: int = 0
    end: int = 0
    first_line: int = 0
    lines: int = 0
    rows: int = 0
    is_empty_file: bool = False
    is_streamed: bool = False  # The file cannot be cut, so its first block read all of it.
    error: Problem | None = None
    skipped: list[Problem] = []
    tallies: dict[str, LineTally] = {}
    footer: list[Excerpt] = []  # Counted from the end of the block.
    doubts: list[Problem] = []  # With their true lines.

    def add_tallies(self, tallies: Mapping[str, LineTally], offset: int) -> None:
        for topic, tally in tallies.items():
            self.tallies.setdefault(topic, LineTally()).add(tally, offset)


class ColumnReport(msgspec.Struct, omit_defaults=True):
    """The cells that a task met in one column, and the conversions that it guessed for them."""

    cells: CellCounts
    guesses: list[Conversion] = []


class ParseResult(msgspec.Struct, omit_defaults=True):
    """A task's checkpoint. It has nothing else if the task `gave_up`, having met more than its share of bad rows."""

    frames: list[Frame] = []
    blocks: list[BlockReport] = []
    columns_json: str = "{}"  # As text, this takes the client a tenth of the memory until it is needed.
    gave_up: bool = False

    def columns(self) -> ByDelimiter[ColumnReport]:
        return msgspec.convert(json.loads(self.columns_json), dict[str, dict[str, ColumnReport]], str_keys=True)

    def rows(self) -> int:
        return sum(block.rows for block in self.blocks)


@dataclass(frozen=True)
class ParseJob:
    """What all tasks of a stage share. With no `conversions`, each segment is read as its own cells suggest."""

    options: CsvOptions
    stored: StoredColumns | None
    first_file: File
    layout: FileLayout  # That of the first file.
    names: list[str]
    block_bytes: int
    segment_bytes: int
    conversions: ByDelimiter[Conversion] | None = None
    use_kernel: bool = False
    max_skipped: int = MAX_SKIPPED

    @staticmethod
    def of(
        files: Sequence[File], options: CsvOptions, stored: StoredColumns | None, block_bytes: int, segment_bytes: int
    ) -> "ParseJob":
        """The job of the first stage. The first file that is not blank names the columns."""
        for file in files:
            if layout := detect(FileContent(file, options.encoding), options, stored):
                names = list(options.columns or (stored.notes.names if stored else layout.names))
                return ParseJob(options, stored, file, layout, names, block_bytes, segment_bytes)
        what = f"{files[0]} is" if len(files) == 1 else f"{files[0]} and the {len(files) - 1:,} other files are"
        below = f" below the first {options.skip_rows:,} lines" if options.skip_rows else ""
        raise SourceError(f"{what} empty{below}, where a table was expected. Check the path, or export it again.")

    def __call__(self, blocks: Sequence[FileBlock], out: Location) -> ParseResult:
        parser = BlockParser(self)
        try:
            frames = write_frames(out, _joined(table for block in blocks for table in parser.tables(block)))
        except TooManySkippedError:
            return ParseResult(gave_up=True)
        return ParseResult(frames, parser.reports, records.to_json(parser.columns).decode())


class BlockParser:
    """Turns blocks into tables, and keeps a report of each block and of each column."""

    def __init__(self, job: ParseJob) -> None:
        self.job = job
        self.reports: list[BlockReport] = []
        self.columns: ByDelimiter[ColumnReport] = {}
        self.reader: BlockReader | None = None  # Of the block that is being read, until it is done.
        self._fixed = fixed_conversions(job.names, job.options, job.stored)
        self._skipped = 0

    def tables(self, block: FileBlock) -> Generator[Table, None, None]:
        job, file = self.job, block.file
        is_small = block.start == 0 and file.size <= min(block.stop, job.segment_bytes)
        content = FileContent(file, job.options.encoding, whole=is_small)
        report = BlockReport(is_streamed=not content.seekable)
        self.reports.append(report)
        if report.is_streamed and block.start:
            return
        layout = job.layout if file == job.first_file else detect(content, job.options, job.stored, job.layout)
        if layout is None:
            report.is_empty_file = True
            return
        self.reader = reader = BlockReader(content, layout, block, job.options, job.block_bytes, job.segment_bytes)
        report.start, report.first_line = reader.start, layout.first_line
        if block.start == 0:
            _report_preamble(report, content, layout, job.options)
        try:
            for data in reader:
                table = self._table(data, layout, report, file)
                del data
                if rows := tables.length(table):
                    report.rows += rows
                    yield table
        except LineError as error:
            if isinstance(error, TooManySkippedError) and job.max_skipped < MAX_SKIPPED:
                raise
            # Until the block is known to start with a record, the fault may be its own. The client decides then.
            report.error = error.problem.after(report.lines)
            if line := layout.first_line if block.start == 0 else block.line:
                raise report.error.after(line).error(file) from None
        report.end, self.reader = reader.end, None
        if reader.is_last and job.options.skip_footer is None:
            report.footer = reader.footer.notes

    def _table(self, data: bytes, layout: FileLayout, report: BlockReport, file: File) -> Table:
        job, forms, wanted = self.job, layout.number_forms, self.job.names
        final = None if job.conversions is None else job.conversions[layout.dialect.delimiter]
        if final is not None:
            forms = {name: form for name, form in forms.items() if final.get(name, AS_TEXT).takes(form)}
            forms |= {name: "int" for name in forms if final[name].type == "int"}
        elif not job.options.columns:
            wanted = [*wanted, *(name for name in layout.names if name.startswith("\0"))]
        room = job.max_skipped - self._skipped
        segment = ParsedSegment(data, layout, job.options, wanted, forms, use_kernel=job.use_kernel, max_skipped=room)
        table = self._guess(segment, file) if final is None else self._convert(segment, final)
        report.add_tallies(segment.tallies, report.lines)
        report.skipped += [problem.after(report.lines) for problem in sorted(segment.skipped, key=lambda p: p.line)]
        report.lines += segment.lines
        self._skipped += len(segment.skipped)
        return table

    def _guess(self, segment: ParsedSegment, file: File) -> Table:
        """Read each column as its cells allow. One with a cell that does not fit is staged as text for now."""
        layout = segment.layout
        reports, present = self.columns.setdefault(layout.dialect.delimiter, {}), set(layout.names)
        table: Table = {}
        for name, cells in segment.columns.items():
            report = reports.setdefault(name, ColumnReport(CellCounts()))
            report.cells.add(cells.counts)
            if name not in self._fixed:
                report.cells.add(CellCounts(surplus_in=str(file)))
                continue
            if name not in present and segment.rows:
                report.cells.add(CellCounts(absent_from=str(file)))
            earlier = layout.guesses.get(name, UNKNOWN)
            conversion = AS_TEXT if earlier.type == "text" else guess(cells.counts, self._fixed[name], earlier)
            if not conversion.type:
                conversion = AS_TEXT
            table[name], bad_rows = convert(cells, conversion)
            if len(bad_rows):
                conversion = AS_TEXT
                table[name], _ = convert(cells, conversion)
            if segment.rows and conversion not in report.guesses:
                report.guesses.append(conversion)
        return table

    def _convert(self, segment: ParsedSegment, conversions: Mapping[str, Conversion]) -> Table:
        """Read each column as was decided, and skip the rows that cannot be."""
        table: Table = {}
        # For each row, the first column in which it is bad.
        culprits = np.full(segment.rows, -1)
        names = list(segment.columns)
        for index, (name, cells) in enumerate(segment.columns.items()):
            table[name], bad_rows = convert(cells, conversions[name])
            culprits[bad_rows[culprits[bad_rows] < 0]] = index
        bad_rows = np.flatnonzero(culprits >= 0)
        for number, row in enumerate(bad_rows.tolist(), 1):
            name = names[culprits[row]]
            if isinstance(cells := segment.columns[name], TextCells):
                problem = why_unreadable(cells, row, name, conversions[name], in_store=self.job.stored is not None)
                segment.skip(problem.after(int(segment.row_lines[row])), still_to_come=len(bad_rows) - number)
        return tables.take(table, np.flatnonzero(culprits < 0)) if len(bad_rows) else table


def _report_preamble(report: BlockReport, content: FileContent, layout: FileLayout, options: CsvOptions) -> None:
    report.doubts = [*content.doubts, *layout.doubts]
    try:
        _, tallies = decode(layout.preamble, layout.encoding)
    except LineError as error:
        raise error.problem.after(1).error(content.file) from None
    report.add_tallies(tallies, 1 - layout.first_line)
    if layout.units and options.header is None:
        report.add_tallies({NOTES: LineTally.of(layout.units)}, -layout.first_line)


def _joined(parts: Iterator[Table]) -> Iterator[Table]:
    """Join the small tables of small files, where their columns have the same types."""
    for _, alike in itertools.groupby(parts, lambda table: [values.dtype for values in table.values()]):
        yield from joined(alike)
