"""Notes and totals below the table."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from dz.errors import SourceError
from dz.sources.csv.layout import FileLayout
from dz.sources.csv.lines import Line, agreement, read_lines
from dz.sources.csv.options import TAIL_BYTES, CsvOptions
from dz.sources.csv.records import Records, count_lines, find_quotes, line_ends
from dz.sources.text_files.problems import Excerpt

_TOTAL = re.compile(
    r"(?:grand |sub)?(?:totals?|totale|totaal|sum|summe|somme|suma|(?:ins)?gesamt\w*)\s*:?", re.IGNORECASE
)
_SUMMARY = re.compile(r"(?:mean|average|avg|median|min(?:imum)?|max(?:imum)?|count|std|all)\s*:?", re.IGNORECASE)


class Footer(NamedTuple):
    """What follows the last row: its bytes, and its lines that are not blank, numbered from 0 at its start."""

    size: int
    notes: list[Excerpt]


def find_footer(tail: bytes, layout: FileLayout, options: CsvOptions, *, whole: bool) -> Footer:
    """`tail` is the last `TAIL_BYTES` below the header, which is all of it if `whole`."""
    if not whole:
        tail = tail[_first_record(tail, layout) :]
    notes = _notes(tail, layout, options.skip_footer, whole=whole)
    if not notes and options.keeps_blank_lines:
        return Footer(0, [])
    # Blank lines after the last row are no missing values.
    rows = tail[: notes[0].start] if notes else tail
    start = len(rows.rstrip(b" \r\n\0\x1a"))
    if start:
        ends = line_ends(rows[start:])
        start = start + int(ends[0]) + 1 if len(ends) else len(rows)
    first_line = count_lines(tail[:start])
    return Footer(len(tail) - start, [Excerpt(line.number - first_line, line.excerpt) for line in notes])


def _notes(tail: bytes, layout: FileLayout, skip_footer: int | None, *, whole: bool) -> list[Line]:
    if skip_footer == 0 or (skip_footer is None and _ends_with_a_row(tail, layout)):
        return []
    lines = read_lines(tail, layout.dialect, layout.encoding)
    if skip_footer is None:
        return lines[_first_note(lines, layout, whole=whole) :]
    if skip_footer >= len(lines) and not whole:
        message = f"skip_footer={skip_footer} reaches past the last {TAIL_BYTES >> 10} KiB, the limit."
        raise SourceError(message, hint={"skip_footer": ...})
    return lines[-skip_footer:]


def _ends_with_a_row(tail: bytes, layout: FileLayout) -> bool:
    """Whether the last line alone shows that there are no notes, as in most files."""
    start = Records(tail, layout.dialect).starts[-1] if tail else 0
    last = read_lines(tail[start:], layout.dialect, layout.encoding)
    if not last or any(_TOTAL.fullmatch(cell) or _SUMMARY.fullmatch(cell) for cell in last[0].cells):
        return False
    return _is_row(last[0], layout) and not _opens_notes(replace(last[0], after_blank=True), layout)


def _first_record(tail: bytes, layout: FileLayout) -> int:
    """An offset that is most likely the start of a record, in bytes that may begin anywhere."""
    ends = line_ends(tail)
    if not len(ends):
        return len(tail)
    start = int(ends[0]) + 1
    quote = layout.dialect.quote.encode()
    # A quote that comes before any has opened a cell may close one that began further up.
    first = tail.replace(quote * 2, b"  ").find(quote, start) if quote else -1
    edges = find_quotes(tail[start:], layout.dialect).edges
    if first >= 0 and not (len(edges) and start + edges[0] <= first and len(edges) % 2 == 0):
        start = first + 1 + int(Records(b"x" + tail[first + 1 :], layout.dialect).ends[0]) - 1
    return start


def _first_note(lines: Sequence[Line], layout: FileLayout, *, whole: bool) -> int:
    first = len(lines)
    for index in range(len(lines) - 1, 0, -1):
        line = lines[index]
        recurs = _fits(line, layout) and any(row.cells[0] == line.cells[0] and row.filled > 1 for row in lines[:index])
        if _is_total(line, lines[:index], layout, whole=whole) or (_opens_notes(line, layout) and not recurs):
            first = index
        elif _is_row(line, layout):
            break
    return first


def _fits(line: Line, layout: FileLayout) -> bool:
    return layout.min_width <= line.width <= layout.width


def _is_row(line: Line, layout: FileLayout) -> bool:
    same, other = agreement(line, layout.families)
    return bool(same) or (_fits(line, layout) and not other and line.filled >= min(3, layout.min_width))


def _opens_notes(line: Line, layout: FileLayout) -> bool:
    """A short or long row must stay an error, and a row with missing values a row, so a note has to look like one."""
    same, other = agreement(line, layout.families)
    if line.families[0] != "text" or (line.is_comment and layout.families[0] != "text"):
        return False
    keyed = layout.families[0] not in ("text", "missing")
    if not _fits(line, layout):
        sentence = line.width > 1 and line.text.count(", ") == line.width - 1 and not layout.dialect.padded
        if same and not (line.is_note and line.width < layout.min_width):
            return sentence and line.is_prose
        return line.is_note or (line.is_prose and (keyed or line.width == 1 or sentence)) or line.after_blank
    if layout.min_width == 1:
        return (line.is_note and (keyed or line.after_blank)) or (keyed and line.is_prose and line.after_blank)
    if line.filled == 1:
        worded = line.is_note and (line.is_prose or keyed or line.after_blank)
        return worded or (line.is_prose and (keyed or line.after_blank)) or (keyed and line.after_blank)
    return line.filled == 2 and line.is_note and (line.after_blank or (bool(other) and not same))


def _is_total(line: Line, above: Sequence[Line], layout: FileLayout, *, whole: bool) -> bool:
    at = next(index for index, cell in enumerate([*line.cells, "x"]) if cell)
    if at >= line.width or "number" not in line.families:
        return False
    if not _TOTAL.fullmatch(line.cells[at]):
        return (
            bool(_SUMMARY.fullmatch(line.cells[at])) and at < layout.width and layout.families[at] in ("number", "date")
        )
    if not _fits(line, layout) or layout.families[at] not in ("text", "missing"):
        return True
    # "Total" may be a category or a company: then it recurs, or the row is like any other and sums nothing up.
    rows = [row for row in above if row.width == line.width]
    if any(row.cells[at] == line.cells[at] for row in rows):
        return False
    return not whole or any(
        _sums_up(line, rows, index) for index, family in enumerate(line.families) if family == "number"
    )


def _sums_up(line: Line, rows: Sequence[Line], index: int) -> bool:
    for other in ",.":
        cells = [row.cells[index] for row in (line, *rows) if row.families[index] == "number"]
        try:
            total, *values = (float(re.sub(rf"[^-\d.,eE]|[{other}]", "", cell).replace(",", ".")) for cell in cells)
        except ValueError:
            continue
        if abs(sum(values) - total) <= 0.01 * abs(total):
            return True
    return False
