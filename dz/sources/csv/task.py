"""What one task does: parse some blocks, stage their rows, and report on them."""

import collections
import itertools
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np

from dz.core import table as tables
from dz.core.arrays import Values
from dz.core.garbage import without_garbage_collection
from dz.core.schema import Array
from dz.core.table import Table
from dz.errors import SourceError
from dz.sources.csv.block_reader import BlockReader
from dz.sources.csv.census import CellCounts, Census, pack, unpack
from dz.sources.csv.column import TextCells
from dz.sources.csv.convert import AS_TEXT, Conversion, why_unreadable
from dz.sources.csv.detect import detect
from dz.sources.csv.infer import UNKNOWN, ByDelimiter, StoredColumns, fixed_conversions, guess_each
from dz.sources.csv.layout import FileLayout
from dz.sources.csv.like_columns import LikeColumns, like_columns
from dz.sources.csv.options import CsvOptions
from dz.sources.csv.segment import NOTES, ParsedSegment, TooManySkippedError, decode
from dz.sources.text_files.blocks import FileBlock
from dz.sources.text_files.content import FileContent
from dz.sources.text_files.limits import MAX_SKIPPED
from dz.sources.text_files.problems import Excerpt, LineError, LineTally, Problem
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


class ParseResult(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """A task's checkpoint. It has nothing else if the task `gave_up`, having met more than its share of bad rows.

    One that another release left, with other fields, is refused, so its task runs again.
    """

    frames: list[Frame] = []
    blocks: list[BlockReport] = []
    packed_censuses: bytes = b""
    gave_up: bool = False

    def censuses(self) -> dict[str, Census]:
        """By delimiter."""
        return unpack(self.packed_censuses)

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
    counts_roughly: bool = False  # In the columns that the head of a file shows to be text.
    max_skipped: int = MAX_SKIPPED

    @staticmethod
    @without_garbage_collection()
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
        return ParseResult(frames, parser.reports, pack(parser.censuses))


class BlockParser:
    """Turns blocks into tables, and keeps a report of each block and a census for each delimiter."""

    def __init__(self, job: ParseJob) -> None:
        self.job = job
        self.reports: list[BlockReport] = []
        self.censuses: dict[str, Census] = {}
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
            surplus = [name for name in layout.names if name.startswith("\0")]
            wanted = [*wanted, *surplus]
            if surplus:
                forms = {name: form for name, form in forms.items() if name in self._fixed}
        room = job.max_skipped - self._skipped
        segment = ParsedSegment(data, layout, job.options, wanted, forms, use_kernel=job.use_kernel, max_skipped=room)
        table = self._guess(segment, file) if final is None else self._convert(segment, final)
        report.add_tallies(segment.tallies, report.lines)
        report.skipped += [problem.after(report.lines) for problem in sorted(segment.skipped, key=lambda p: p.line)]
        report.lines += segment.lines
        self._skipped += len(segment.skipped)
        return {name: table[name] for name in job.names}

    def _guess(self, segment: ParsedSegment, file: File) -> Table:
        """Read each column as its cells allow, and count them."""
        layout, options = segment.layout, self.job.options
        census = self.censuses.setdefault(layout.dialect.delimiter, Census())
        table: Table = {}
        guesses: dict[Conversion, list[str]] = collections.defaultdict(list)
        for names, cells in segment.numbers:
            census.add_numbers(names, cells)
            table |= zip(names, cells.values, strict=True)
            if not cells.are_whole:
                guesses[Conversion("float", cells.form)] += names
                continue
            has_missing = cells.missing_counts > 0
            floats = list(itertools.compress(names, has_missing))
            table |= zip(floats, cells.floats(has_missing), strict=True)
            guesses[Conversion("float")] += floats
            guesses[Conversion("int")] += itertools.compress(names, ~has_missing)

        def likeness(name: str) -> tuple[Conversion | None, Conversion]:
            return self._fixed.get(name), layout.guesses.get(name, UNKNOWN)

        present = set(layout.names)
        for columns in like_columns(segment.texts, options, likeness):
            fixed, earlier = likeness(columns.names[0])
            counts = columns.rough_counts() if self.job.counts_roughly and earlier.type == "text" else columns.counts()
            for name, own_counts in zip(columns.names, counts, strict=True):
                if fixed is None:
                    own_counts.surplus_in = str(file)
                elif name not in present and segment.rows:
                    own_counts.absent_from = str(file)
                census.add_text(name, own_counts)
            if fixed is not None:
                for name, conversion, values in _read_as_guessed(columns, counts, fixed, earlier):
                    table[name] = values
                    guesses[conversion].append(name)
        if segment.rows:
            for conversion, names in guesses.items():
                census.add_guess(conversion, names)
        return table

    def _convert(self, segment: ParsedSegment, conversions: Mapping[str, Conversion]) -> Table:
        """Read each column as was decided, and skip the rows that cannot be."""
        table: Table = {}
        for names, cells in segment.numbers:
            table |= zip(names, cells.values if cells.form == "int" else cells.floats(), strict=True)
        faulty: dict[str, _FaultyColumn] = {}
        for columns in like_columns(segment.texts, self.job.options, conversions.__getitem__):
            conversion = conversions[columns.names[0]]
            if conversion.type == "text":
                table |= {name: columns.text(index) for index, name in enumerate(columns.names)}
                continue
            values, is_bad = columns.convert(conversion)
            table |= zip(columns.names, values, strict=True)
            for index in np.flatnonzero(is_bad.any(axis=1)).tolist():
                faulty[columns.names[index]] = _FaultyColumn(columns.cells, index * columns.rows, is_bad[index])
        if not faulty:
            return table
        names = [name for name in segment.texts if name in faulty]
        is_bad = np.array([faulty[name].is_bad for name in names])
        is_bad_row, first_bad_columns = is_bad.any(axis=0), is_bad.argmax(axis=0)
        bad_rows = np.flatnonzero(is_bad_row).tolist()
        for number, row in enumerate(bad_rows, 1):
            name = names[first_bad_columns[row]]
            text, first, _ = faulty[name]
            problem = why_unreadable(text, first + row, name, conversions[name], in_store=self.job.stored is not None)
            segment.skip(problem.after(int(segment.row_lines[row])), still_to_come=len(bad_rows) - number)
        return tables.take(table, np.flatnonzero(~is_bad_row))


class _FaultyColumn(NamedTuple):
    """A column with cells that cannot be read. It lies in `cells` from `first` on."""

    cells: TextCells
    first: int
    is_bad: Array


def _read_as_guessed(
    columns: LikeColumns, counts: Sequence[CellCounts], fixed: Conversion, earlier: Conversion
) -> Iterator[tuple[str, Conversion, Values]]:
    """Each column's name, conversion and values. One with a cell that does not fit its guess is text for now."""
    guesses = [AS_TEXT] * len(counts) if earlier.type == "text" else guess_each(counts, fixed, earlier)
    converted: dict[Conversion, tuple[Array, Array]] = {}
    for conversion in set(guesses):
        if conversion.type not in ("", "text"):
            values, is_bad = columns.convert(conversion)
            converted[conversion] = values, np.asarray(is_bad.any(axis=1))
    for index, (name, conversion) in enumerate(zip(columns.names, guesses, strict=True)):
        if conversion in converted:
            values, has_bad_cell = converted[conversion]
            if not has_bad_cell[index]:
                yield name, conversion, values[index]
                continue
        yield name, AS_TEXT, columns.text(index)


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
