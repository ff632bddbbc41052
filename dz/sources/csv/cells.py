"""From a piece of a file to columns of cells.

A piece of a `large` input goes to dz's own kernel first, and pyarrow parses what that declines. Only if that fails too,
or leaves a row that may be none, are records looked at one by one, and then only the odd ones.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from dz.core import compiled
from dz.core.cells import sort_of
from dz.core.schema import Array
from dz.errors import quoted
from dz.sources.csv.column import NULLS, Numbers, Strings, buffer_of
from dz.sources.csv.decoding import DAMAGE, Decoded
from dz.sources.csv.header import folded
from dz.sources.csv.layout import Layout, Note, signature
from dz.sources.csv.lines import FILLER, is_blank
from dz.sources.csv.options import MAX_COLUMNS, Options
from dz.sources.csv.records import (
    LF,
    SCAN_STEP,
    Fault,
    Quotes,
    Records,
    among,
    count_lines,
    find_quotes,
    join,
    normalized,
    split,
    view,
)
from dz.sources.settle import EXACT

_ARROW_BLOCK = 1 << 20
_PADDING = np.zeros(256, bool)
_PADDING[[character.encode()[0] for character in FILLER]] = True

Column = Numbers | Strings


class Verdict(NamedTuple):
    """What becomes of an odd record: `keep` as this text, `blank`, `note`, or for a reason `bad` or `fatal`."""

    action: str
    text: str = ""


class Cells:
    """The wanted columns of a piece, by name. Lines count from 0 at the start of the piece.

    Attributes
    ----------
    lines
        The line ends in the piece.
    faults
        Rows that were left out because they are malformed.
    notes
        Comments and repeated headers that were left out.
    """

    def __init__(
        self,
        piece: Decoded,
        layout: Layout,
        options: Options,
        wanted: Sequence[str],
        plain: Mapping[str, str],
        large: bool = False,
    ) -> None:
        self.layout, self.options = layout, options
        self.faults: list[Fault] = []
        self.notes: list[Note] = []
        self._data = normalized(piece.data, layout.dialect)
        self._damage = np.array([m.start() for m in DAMAGE.finditer(self._data)] if piece.damaged else [], np.int64)
        self._dropped: list[int] = []
        places = {name: at for at, name in enumerate(layout.names)}
        self._places = sorted({0, layout.probe or 0, *(places[name] for name in wanted if name in places)})
        self._plain = {at: plain[layout.names[at]] for at in self._places if layout.names[at] in plain}

        columns, lines = None, None
        if large and not piece.damaged and compiled.ready("dz.sources.csv.kernels.table"):
            from dz.sources.csv.regular import read_regular

            columns, lines = read_regular(self._data, layout, options, self._places, self._plain) or (None, None)
        self.lines = count_lines(self._data) if lines is None else lines
        if columns is None and not piece.damaged and not len(self._quotes.stray):
            columns = self._parse(self._data, self._plain, max(_ARROW_BLOCK, 2000 * layout.width))
        if columns is None:
            data = self._mended()
            block = max(_ARROW_BLOCK, 4 * int(np.max(self._records.ends - self._records.starts, initial=0)))
            retry = self._plain and (data is not self._data or block > _ARROW_BLOCK)
            columns = (self._parse(data, self._plain, block) if retry else None) or self._parse(data, {}, block)
        if columns is None:
            raise Fault(0, "the rows from here on cannot be parsed. Check delimiter= and quote=.")
        columns = self._without_odd_rows(columns)
        self.rows = _length(columns[0])
        self.columns: dict[str, Column] = {}
        for name in wanted:
            column = columns[places[name]] if name in places else Strings.blank(self.rows)
            if options.missing and isinstance(column, Strings):
                column = column.without(options.missing)
            self.columns[name] = column

    def lines_of(self, rows: Array) -> list[int]:
        return list(self._records.lines[self._kept()[rows]].tolist())

    @functools.cached_property
    def _quotes(self) -> Quotes:
        return find_quotes(self._data, self.layout.dialect)

    @functools.cached_property
    def _records(self) -> Records:
        return Records(self._data, self.layout.dialect, self._quotes)

    def _kept(self) -> Array:
        """The record that each row came from."""
        kept = ~self._records.empty
        kept[self._dropped] = False
        return np.flatnonzero(kept)

    def _parse(self, data: bytes, plain: Mapping[int, str], block: int) -> dict[int, Column] | None:
        """The columns, or nothing if a row has another width or a plain column holds something else."""
        layout, dialect = self.layout, self.layout.dialect
        mark = "," if "," in plain.values() else "."
        quotes = self._quotes if data is self._data else find_quotes(data, dialect)
        doubtful = _misleading(data, quotes, layout, mark) if plain else set()
        plain = {at: how for at, how in plain.items() if at not in doubtful and how in ("int", "whole", mark)}
        types = {str(at): self._arrow_type(at, plain.get(at)) for at in self._places}
        quoted_cells = bool(len(quotes.edges))
        if quoted_cells and b"\r" in data:
            block = len(data)  # pyarrow drops the LF of a quoted CRLF that two of its blocks share.
        names = [str(at) for at in range(layout.width)]
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(data or b"\n"),
                pyarrow.csv.ReadOptions(use_threads=False, block_size=min(block, len(data)) + 2, column_names=names),
                pyarrow.csv.ParseOptions(
                    delimiter=dialect.sign, quote_char=dialect.quote or False, newlines_in_values=quoted_cells
                ),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False,
                    column_types=types,
                    null_values=NULLS,
                    decimal_point=mark,
                    include_columns=list(types),
                ),
            )
        except pa.ArrowInvalid:
            return None
        columns: dict[int, Column] = {}
        for at, chunks in zip(self._places, table.columns, strict=True):
            form = self.options.format_of(layout.names[at])
            column = _numbers(chunks, plain[at]) if at in plain else _strings(chunks, form)
            if column is None:
                return self._parse(data, {other: how for other, how in plain.items() if other != at}, block)
            columns[at] = column
        return columns

    def _arrow_type(self, at: int, plain: str | None) -> Any:
        if plain:
            return pa.int64() if plain in ("int", "whole") else pa.float64()
        distinct = self.layout.sorts[at] == "number" and at not in (0, self.layout.probe)
        return pa.string() if distinct else pa.dictionary(pa.int32(), pa.string())

    def _mended(self) -> bytes:
        """The data with each record that pyarrow would refuse or misread rewritten or left out."""
        records = self._records
        widths = records.widths
        odd = (widths != self.layout.width) & ~records.empty
        odd[records.holding(np.concatenate([self._quotes.stray, self._damage]))] = True
        data = self._data
        if (bare := odd & records.is_bare(widths)).any():
            # They become empty lines, which pyarrow passes over.
            blanked = np.where(np.repeat(bare, records.ends - records.starts), np.uint8(LF), view(data))
            data, odd = blanked.tobytes(), odd & ~bare
            self._dropped += np.flatnonzero(bare).tolist()
        parts, at = [], 0
        for index in np.flatnonzero(odd).tolist():
            verdict = self._judge(index)
            parts.append(data[at : records.starts[index]])
            if verdict.action == "keep":
                parts.append(verdict.text.encode() + b"\n")
            elif verdict.action == "bad" and self.options.on_error == "raise":
                raise self.faults[-1]
            at = records.ends[index]
        return b"".join([*parts, data[at:]]) if parts else data

    def _without_odd_rows(self, columns: dict[int, Column]) -> dict[int, Column]:
        """Leave out the rows of the right width that are blank, comments or repeated headers."""
        suspects = _blanks(columns[0])
        for column in list(columns.values())[1:]:
            if not suspects.any():
                break
            suspects = suspects & _blanks(column)
        comment = "#" if self.options.comment is None else self.options.comment
        for at in {0, self.layout.probe or 0}:
            if isinstance(column := columns[at], Strings):
                flagged = _telling(column, self.layout.telltales)
                if at == 0 and comment:
                    flagged |= column.byte(0) == ord(comment[0])
                suspects = suspects | column.per_row(flagged) if flagged.any() else suspects
        if not suspects.any():
            return columns
        origins = self._kept()
        # A spreadsheet may end with a million rows of delimiters.
        keep = ~self._records.is_bare(self._records.widths)[origins]
        self._dropped += origins[~keep].tolist()
        for row in np.flatnonzero(suspects & keep).tolist():
            keep[row] = self._judge(int(origins[row])).action == "keep"
        if self.faults and self.options.on_error == "raise":
            raise self.faults[0]
        return columns if keep.all() else {at: column.take(np.flatnonzero(keep)) for at, column in columns.items()}

    def _judge(self, index: int) -> Verdict:
        records = self._records
        record, line = records[index], int(records.lines[index])
        if len(self._damage) and DAMAGE.search(record):
            encoding = self.layout.encoding or "UTF-8 or Windows-1252"
            verdict = Verdict(
                "bad", f'the bytes are not valid {encoding}. Pass the right encoding=, or on_error="skip".'
            )
        else:
            first, last = self._quotes.stray.searchsorted([records.starts[index], records.ends[index]])
            verdict = judge(record.decode(), self.layout, self.options, misquoted=bool(first < last))
        if verdict.action == "fatal":
            raise Fault(line, verdict.text)
        if verdict.action == "bad":
            self.faults.append(Fault(line, verdict.text))
        elif verdict.action == "note":
            self.notes.append((line, record[:200].decode(errors="ignore")))
        if verdict.action != "keep":
            self._dropped.append(index)
        return verdict


def judge(record: str, layout: Layout, options: Options, *, misquoted: bool) -> Verdict:
    """Decide on one record. The verdict depends on nothing around it, so not on where blocks are cut."""
    dialect = layout.dialect
    cells = split(record, dialect)
    if len(cells) > MAX_COLUMNS:
        return Verdict(
            "bad", f"the row has more than {MAX_COLUMNS:,} cells, the limit. Fix the row, or check delimiter=."
        )
    fits = layout.least <= len(cells) <= layout.width
    lines = record.count("\n") + record.count("\r") - record.count("\r\n")
    if is_blank(cells) and not (layout.width == 1 and record.startswith(dialect.quote or "\n")):
        return Verdict("blank")
    if not lines and _is_comment(record, cells, layout, options.comment):
        return Verdict("blank" if options.comment else "note")
    found = signature(cells)
    if found in layout.repeats and (layout.width > 1 or layout.sorts[0] != "text"):
        return Verdict("note")
    if layout.probe is not None and layout.width > 1 and sorted(found) == sorted(signature(layout.header)):
        return Verdict("fatal", "the header comes again in another order. Read the files that were joined one by one.")
    if misquoted and not _is_harmless(cells, record, dialect.quote, lines, fits):
        reach = f" that runs on for {lines:,} more line{'s' * (lines > 1)}" if lines else ""
        return Verdict(
            "bad",
            f"text follows the closing quote of a cell{reach}, in {quoted(record)}. Write a quote within quotes "
            'twice, or pass quote="" if quotes are ordinary text in this file, or on_error="skip".',
        )
    if not fits:
        reach = f" It runs on for {lines:,} more line{'s' * (lines > 1)} because of a quote." if lines else ""
        return Verdict(
            "bad",
            f"expected {layout.width:,} cell{'s' * (layout.width > 1)}, found {len(cells):,}, in {quoted(record)}."
            f'{reach} Fix the row, or pass on_error="skip"; if it is no row, pass skip_rows= or skip_footer=.',
        )
    return Verdict("keep", join(cells + [""] * (layout.width - len(cells)), dialect))


def _is_comment(record: str, cells: list[str], layout: Layout, comment: str | None) -> bool:
    if comment is not None:
        return bool(comment) and record.startswith(comment)
    if not record.startswith("#") or sort_of(cells[0]) == "gap":
        return False
    # Above a column of text, "#ff0000,red" and "#1,Ann" are rows.
    remark = record.startswith(("# ", "##")) or record == "#"
    return layout.sorts[0] not in ("text", "gap") or (remark and layout.width > 1 and len(cells) < layout.least)


def _is_harmless(cells: list[str], record: str, quote: str, lines: int, fits: bool) -> bool:
    """Whether cells such as `"Big" Jim` can be kept as typed, since their quotes enclose no delimiter or line end."""
    typed = [cell for cell in cells if cell.startswith(quote)]  # If there are none, only spaces follow the quotes.
    return not typed or (fits and not lines and f"\\{quote}" not in record and all(c.count(quote) > 1 for c in typed))


def _misleading(data: bytes, quotes: Quotes, layout: Layout, mark: str) -> set[int]:
    """The columns with a cell such as 007, 0x1F or +4930123456, which pyarrow would take for a number."""
    array, sign = view(data), ord(layout.dialect.sign)
    starts_cell = among(f"\r\n \t\"'{layout.dialect.sign}")
    found = [np.flatnonzero(array[:1] == ord("0"))]
    for at in range(0, len(array), SCAN_STEP):
        step = array[at : at + SCAN_STEP + 2]
        before = step[:-2] < ord(".")
        if sign > ord("."):
            before |= step[:-2] == sign
        if mark == "," and sign != ord(","):
            before &= step[:-2] != ord(",")
        before &= step[1:-1] == ord("0")
        before &= step[2:] >= ord("0")
        if before.any():
            found.append(np.flatnonzero(before) + (at + 1))
    hits = np.concatenate(found)
    hits = hits[among("0123456789xX")[array.take(hits + 1, mode="clip")]]
    hits -= (hits > 0) & among("+-")[array[hits - 1]]
    if b"+" in data:
        pluses = np.flatnonzero(array == ord("+"))
        for ahead in range(1, 11):
            pluses = pluses[array.take(pluses + ahead, mode="clip") - np.uint8(ord("0")) < 10]
        hits = np.append(hits, pluses)
    hits = hits[(hits == 0) | starts_cell[array[hits - 1]]]
    if not len(hits) or layout.width == 1:
        return set(range(min(len(hits), 1)))
    # If the rows are even, as they must be for pyarrow, the delimiters before a cell tell its column.
    signs = quotes.outside(np.flatnonzero(array == sign))
    columns = set(np.flatnonzero(np.bincount(signs.searchsorted(hits) % (layout.width - 1))).tolist())
    return columns | {layout.width - 1} if 0 in columns else columns


def _numbers(chunks: Any, how: str) -> Numbers | None:
    """The column, or nothing if its text is needed to read it exactly."""
    whole = how in ("int", "whole")
    values = np.empty(len(chunks), np.int64 if whole else np.float64)
    gaps = np.zeros(len(chunks), bool) if chunks.null_count else None
    at = 0
    for chunk in chunks.chunks:
        rows = slice(at, at := at + len(chunk))
        # Adding 0 turns -0.0 into 0.0, as `convert` does.
        np.add(buffer_of(chunk, values.dtype), 0, out=values[rows])
        if gaps is not None and chunk.null_count:
            bits = np.frombuffer(chunk.buffers()[0], np.uint8)
            gaps[rows] = np.unpackbits(~bits, count=len(chunk), bitorder="little")
    if gaps is not None:
        values[gaps] = 0
    if not whole and not -EXACT < values.min(initial=0) <= values.max(initial=0) < EXACT:
        return None
    if gaps is not None and not whole:
        values[gaps] = np.nan
    numbers = Numbers(values, gaps, "" if whole else how)
    return numbers if numbers.fits(how) else None


def _strings(chunks: Any, form: str | None) -> Strings:
    if not len(chunks):
        return Strings.blank(0)
    array = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
    if pa.types.is_dictionary(array.type):
        return Strings(array.dictionary, buffer_of(array, np.int32), form)
    return Strings(array, None, form)


def _length(column: Column) -> int:
    return len(column.values if isinstance(column, Numbers) or column.codes is None else column.codes)


def _blanks(column: Column) -> Array:
    """The rows whose cell may be blank."""
    if isinstance(column, Numbers):
        return np.zeros(len(column.values), bool) if column.gaps is None else column.gaps
    return column.per_row(_PADDING[column.byte(0)])


def _telling(column: Strings, telltales: frozenset[str]) -> Array:
    """The values that may be among the `telltales`. Most are ruled out by their first byte."""
    initials = {cell[0] for cell in telltales if cell[0].isascii()}
    first = column.byte(0)
    flagged = among("".join(sorted(initials | set(map(str.upper, initials)))) + " \t")[first] | (first > 127)
    indices = np.flatnonzero(flagged)
    flagged[indices] = [folded(column.strings[index]) in telltales for index in indices.tolist()]
    return np.asarray(flagged)
