"""From a segment of a file to columns of cells.

A segment of a large input goes to the compiled kernel first, and pyarrow parses what that declines. Only if that fails
too, or gives a row that may be none, are records judged one by one, and then only the odd ones.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from dz.core.cells import family_of
from dz.core.schema import Array
from dz.sources.csv.arrow import MIN_ARROW_BLOCK, parse_with_arrow
from dz.sources.csv.column import NumberCells, ParsedColumns, TextCells
from dz.sources.csv.compiled import parse_with_kernel
from dz.sources.csv.judge import NoRow, judge
from dz.sources.csv.kernels import LIBRARY
from dz.sources.csv.layout import FileLayout, NumberForm, folded
from dz.sources.csv.lines import FILLER
from dz.sources.csv.options import CsvOptions
from dz.sources.csv.records import (
    LF,
    SPACE,
    Quotes,
    Records,
    byte_table,
    count_lines,
    find_quotes,
    join,
    line_ends,
    normalized,
    view,
)
from dz.sources.text_files.encoding import UNDECODABLE, encoding_of, to_utf8
from dz.sources.text_files.limits import MAX_SKIPPED
from dz.sources.text_files.problems import LINES_SHOWN, Excerpt, LineError, LineTally, Problem

# The topics of `ParsedSegment.tallies`, besides the name of an encoding that was chosen.
NOTES, BLANK_LINES, SWALLOWED_ROWS = "notes", "blank lines", "swallowed rows"

_STARTS_BLANK = np.zeros(256, bool)
_STARTS_BLANK[[character.encode()[0] for character in FILLER]] = True


class TooManySkippedError(LineError):
    """More rows are bad than may be skipped."""

    def __init__(self, last: Problem) -> None:
        what = f'more than {MAX_SKIPPED:,} rows are bad, the limit for on_error="skip". In this one: {last.what}'
        advice = "Mend the file, or check delimiter= and types=."
        super().__init__(Problem.of(last.line, what, advice, last.column, delimiter=..., types=...))


def decode(lines: bytes, encoding: str | None) -> tuple[bytes, dict[str, LineTally]]:
    """Whole lines as UTF-8. If an encoding had to be chosen, it is tallied with the first line that is not ASCII."""
    if lines.isascii():
        return lines, {}
    if encoding:
        return to_utf8(lines, encoding), {}
    first = int((view(lines) > 127).argmax())
    line = count_lines(lines[:first])
    chosen = encoding_of(lines)
    if chosen is None:
        what = "the text from here on is neither UTF-8 nor Windows-1252."
        raise LineError.of(line, what, 'Pass encoding=, and on_error="skip" if it is damaged.', encoding=...)
    start = max(lines.rfind(b"\n", 0, first), lines.rfind(b"\r", 0, first), first - 30) + 1
    text = lines[start : first + 30].splitlines()[0].decode(chosen, "ignore")
    return to_utf8(lines, chosen), {chosen: LineTally(1, [Excerpt(line, text)])}


class ParsedSegment:
    """Whole records as columns of cells. Lines count from 0 at the start of the segment.

    Attributes
    ----------
    numbers, texts
        The `wanted` columns: those that the parser read by their `forms`, each block with its names, and the others.
    lines
        The number of line ends.
    skipped
        The bad rows that were left out, which are at most `max_skipped`.
    tallies
        The lines that the user may have to be warned of, by topic.
    """

    def __init__(
        self,
        data: bytes,
        layout: FileLayout,
        options: CsvOptions,
        wanted: Sequence[str],
        forms: Mapping[str, NumberForm],
        *,
        use_kernel: bool = False,
        max_skipped: int = MAX_SKIPPED,
    ) -> None:
        self.layout, self.options, self.max_skipped = layout, options, max_skipped
        self.skipped: list[Problem] = []
        data, self.tallies = decode(data, layout.encoding)
        self._data = normalized(data, layout.dialect)
        self._no_rows: dict[int, NoRow | None] = {}  # By the record's index; `None` for a bad row.
        self._bare = np.empty(0, np.int64)  # The records of delimiters alone.

        index_of = {name: index for index, name in enumerate(layout.names)}
        self._wanted = sorted({0, layout.probe_column, *(index_of[name] for name in wanted if name in index_of)})
        self._forms = {index_of[name]: forms[name] for name in wanted if name in forms and name in index_of}
        parsed = self._without_other_lines(self._parse(use_kernel))
        self.rows = parsed.rows
        self._tally_lines()

        self.numbers: list[tuple[list[str], NumberCells]] = [
            ([layout.names[index] for index in cells.columns], cells) for cells in parsed.numbers if cells.columns
        ]
        found = {layout.names[index]: cells for index, cells in parsed.texts.items()}
        found |= {name: TextCells.blank(self.rows) for name in wanted if name not in index_of}
        self.texts = {name: found[name] for name in wanted if name in found}

    def skip(self, problem: Problem, still_to_come: int = 0) -> None:
        """Note a bad row, or raise if it may not be skipped along with the others that are known to be bad."""
        if self.options.on_error == "raise":
            raise LineError(problem)
        if len(self.skipped) + still_to_come >= self.max_skipped:
            raise TooManySkippedError(problem)
        self.skipped.append(problem)

    @functools.cached_property
    def row_lines(self) -> Array:
        """The line on which each row starts."""
        return np.asarray(self._records.lines[self._row_records()])

    @functools.cached_property
    def lines(self) -> int:
        return count_lines(self._data)

    @functools.cached_property
    def _quotes(self) -> Quotes:
        return find_quotes(self._data, self.layout.dialect)

    @functools.cached_property
    def _records(self) -> Records:
        return Records(self._data, self.layout.dialect, self._quotes)

    def _row_records(self) -> Array:
        """The record that each row came from."""
        is_row = ~self._records.empty | self.options.keeps_blank_lines
        is_row[list(self._no_rows)] = is_row[self._bare] = False
        return np.flatnonzero(is_row)

    def _parse(self, use_kernel: bool) -> ParsedColumns:
        data, layout = self._data, self.layout
        undecodable = [found.start() for found in UNDECODABLE.finditer(data)] if layout.encoding else []
        kernels = LIBRARY.load_if_compiled() if use_kernel and not undecodable else None
        if kernels and (columns := parse_with_kernel(kernels, data, layout, self._wanted, self._forms)):
            if columns.are_lines:  # This spares counting them.
                self.lines = columns.rows - (not data.endswith((b"\n", b"\r")))
            return columns
        parse = functools.partial(parse_with_arrow, layout=layout, options=self.options, wanted=self._wanted)
        arrow_block = max(MIN_ARROW_BLOCK, 2000 * layout.width)
        if not undecodable and not len(self._quotes.stray):
            for width in sorted({layout.width, layout.min_width}, reverse=True):
                if columns := parse(data, self._quotes, forms=self._forms, width=width, arrow_block=arrow_block):
                    return columns

        mended = self._mended(np.array(undecodable, np.int64))
        quotes = self._quotes if mended is data else find_quotes(mended, layout.dialect)
        longest = int(np.max(self._records.ends - self._records.starts, initial=0))
        is_new = mended is not data or 4 * longest > arrow_block
        for forms in [self._forms, {}] if self._forms and is_new else [{}]:
            if columns := parse(
                mended, quotes, forms=forms, width=layout.width, arrow_block=max(arrow_block, 4 * longest)
            ):
                return columns
        raise LineError.of(
            0, "the rows from here on cannot be parsed.", "Check delimiter= and quote=.", delimiter=..., quote=...
        )

    def _mended(self, undecodable: Array) -> bytes:
        """The data with each record that pyarrow would refuse or misread rewritten or left out."""
        records, data = self._records, self._data
        is_odd = (records.widths != self.layout.width) & ~records.empty
        is_odd[records.holding(np.concatenate([self._quotes.stray, undecodable]))] = True
        if not self.options.keeps_blank_lines and (is_bare := is_odd & records.bare).any():
            # They become empty lines, which pyarrow passes over.
            data = np.where(np.repeat(is_bare, records.ends - records.starts), np.uint8(LF), view(data)).tobytes()
            is_odd &= ~is_bare
            self._bare = np.flatnonzero(is_bare)
        # Counting the ragged rows is much faster than judging them, if they are too many anyway.
        starts_no_row = _STARTS_BLANK | byte_table("#" + (self.options.comment or "")[:1])
        may_be_no_row = starts_no_row[view(self._data)[records.starts]] | records.bare
        is_ragged = (records.widths < self.layout.min_width) | (records.widths > self.layout.width)
        is_ragged &= is_odd & ~may_be_no_row
        ragged_after = np.count_nonzero(is_ragged) - np.cumsum(is_ragged)
        parts, end = [], 0
        for index in np.flatnonzero(is_odd).tolist():
            parts.append(data[end : records.starts[index]])
            if cells := self._judge(index, int(ragged_after[index])):
                # After a lone CR, an LF alone would be no line of its own.
                parts.append(join(cells, self.layout.dialect).encode() + b"\r\n")
            end = records.ends[index]
        return b"".join([*parts, data[end:]]) if parts else data

    def _without_other_lines(self, columns: ParsedColumns) -> ParsedColumns:
        """Leave out the rows of the right width that are blank, comments or repeated headers."""
        is_suspect = _may_be_blank(columns)
        comment = "#" if self.options.comment is None else self.options.comment
        for index in {0, self.layout.probe_column}:
            if (cells := columns.texts.get(index)) is not None:
                is_telling = _is_among(cells, self.layout.probe_cells)
                if index == 0 and comment:
                    is_telling |= cells.byte(0) == ord(comment[0])
                if is_telling.any():
                    is_suspect |= cells.per_row(is_telling)
        if not is_suspect.any():
            return columns
        origins = self._row_records()
        # A spreadsheet may end with a million rows of delimiters, which are too many to judge.
        is_bare = self._records.bare[origins]
        is_row = ~is_bare | self.options.keeps_blank_lines
        self._bare = np.append(self._bare, origins[~is_row])
        for row in np.flatnonzero(is_suspect & ~is_bare).tolist():
            is_row[row] = self._judge(int(origins[row])) is not None
        if is_row.all():
            return columns
        return columns.take(np.flatnonzero(is_row))

    def _judge(self, index: int, ragged_after: int = 0) -> list[str] | None:
        """The cells of a record, if it is a good row."""
        record, line = self._records[index], int(self._records.lines[index])
        verdict: list[str] | NoRow | Problem
        if UNDECODABLE.search(record):
            what = f"the bytes are not valid {self.layout.encoding}."
            advice = 'Pass the right encoding=, or on_error="skip".'
            verdict = Problem.of(line, what, advice, encoding=..., on_error="skip")
        else:
            verdict = judge(record, line, self.layout, self.options, misquoted=index in self._records.misquoted)
        if isinstance(verdict, list):
            return verdict
        if isinstance(verdict, Problem):
            self.skip(verdict, ragged_after)
        self._no_rows[index] = verdict if isinstance(verdict, NoRow) else None
        return None

    def _tally_lines(self) -> None:
        is_unended = bool(self._data) and not self._data.endswith((b"\n", b"\r"))
        if self.rows == self.lines + is_unended:
            return
        found = {NOTES: [index for index, verdict in self._no_rows.items() if verdict is NoRow.NOTE]}
        if self.layout.width == 1 and self.options.skip_blank_lines is None:
            found[BLANK_LINES] = np.flatnonzero(self._records.empty).tolist()
            found[BLANK_LINES] += [index for index, verdict in self._no_rows.items() if verdict is NoRow.BLANK]
        if self.layout.width > 1 and self.options.quote is None and len(self._quotes.edges):
            found[SWALLOWED_ROWS] = self._records_of_rows()
        for topic, indices in found.items():
            if indices:
                records, shown = self._records, sorted(indices)[:LINES_SHOWN]
                first = [Excerpt(int(records.lines[i]), records[i][:200].decode(errors="ignore")) for i in shown]
                self.tallies[topic] = LineTally(len(indices), first)

    def _records_of_rows(self) -> list[int]:
        """The rows that span lines of which nearly each would be a row, if quotes were ordinary text."""
        layout, records, array = self.layout, self._records, view(self._data)
        delimiters = np.flatnonzero(array == ord(layout.dialect.separator))
        if layout.dialect.separator in ",;" and not layout.dialect.padded:
            # One that a space follows within quotes is prose.
            is_prose = array.take(delimiters + 1, mode="clip") == SPACE
            delimiters = delimiters[~(is_prose & self._quotes.encloses(delimiters))]
        ends = line_ends(self._data)
        widths = np.diff(delimiters.searchsorted(ends), prepend=0, append=len(delimiters)) + 1
        fitting_before = np.append(0, np.cumsum((widths >= max(layout.min_width, 2)) & (widths <= layout.width)))
        first_lines, stop_lines = records.lines, ends.searchsorted(records.ends - 1) + 1
        lines, fitting = stop_lines - first_lines, fitting_before[stop_lines] - fitting_before[first_lines]
        candidates = np.flatnonzero((lines > 1) & (10 * fitting >= 9 * lines)).tolist()
        return [
            index for index in candidates if index not in self._no_rows and self._has_values_of_rows(records[index])
        ]

    def _has_values_of_rows(self, record: bytes) -> bool:
        """Whether its first and last lines have numbers, dates and bools where the table does."""
        dialect, lines = self.layout.dialect, record.splitlines()
        found = [
            family_of(cell.strip(dialect.quote))
            for line in (lines[0], lines[-1])
            for cell, usual in zip(line.decode().split(dialect.separator), self.layout.families, strict=False)
            if usual not in ("text", "missing")
        ]
        return not found or ("text" not in found and 2 * found.count("missing") < len(found))


def _may_be_blank(columns: ParsedColumns) -> Array:
    """The rows in which no cell is sure to hold something."""
    if not all(cells.missing_counts.all() for cells in columns.numbers):
        return np.zeros(columns.rows, bool)
    in_numbers = (cells.missing(line) for cells in columns.numbers for line in range(len(cells.columns)))
    in_texts = (cells.per_row(_STARTS_BLANK[cells.byte(0)]) for cells in columns.texts.values())
    may_be_blank = np.ones(columns.rows, bool)
    for in_column in itertools.chain(in_numbers, in_texts):
        may_be_blank &= in_column
        if not may_be_blank.any():
            break
    return may_be_blank


def _is_among(cells: TextCells, wanted: frozenset[str]) -> Array:
    """Whether each distinct value, when folded, is one of the `wanted`. Most are ruled out without being folded."""
    initials = "".join(sorted({text[0] for text in wanted if text[0].isascii()}))
    first = cells.byte(0)
    found = byte_table(f"{initials}{initials.upper()} \t")[first] | (first > 127)
    if found.any() and ((cells.data > SPACE) & (cells.data < 128)).all():  # Then folding keeps a value's length.
        found &= np.isin(cells.values.lengths, list(set(map(len, wanted))))
    indices = np.flatnonzero(found)
    found[indices] = [folded(cells.value(index).decode()) in wanted for index in indices.tolist()]
    return np.asarray(found)
