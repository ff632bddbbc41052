"""From the head of a file to its `FileLayout`."""

import codecs
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from dz.core import dates
from dz.core.cells import DECIMAL_PROOFS, MISSING, CellKind
from dz.errors import SourceError, listed, quoted, suggest
from dz.sources.csv.census import CellCounts
from dz.sources.csv.column import TextCells
from dz.sources.csv.convert import Conversion
from dz.sources.csv.dialect import HEAD_LINES, detect_dialect, styled
from dz.sources.csv.footer import find_footer
from dz.sources.csv.header import find_heading
from dz.sources.csv.infer import StoredColumns, fixed_conversions, guess, proven_decimal
from dz.sources.csv.layout import FileLayout, NumberForm, folded, signature
from dz.sources.csv.like_columns import like_columns
from dz.sources.csv.lines import FILLER, Line, read_lines
from dz.sources.csv.options import MAX_COLUMNS, MAX_LEADING_LINES, TAIL_BYTES, CsvOptions
from dz.sources.csv.records import Dialect, count_lines, line_ends, segments, too_long, whole_length
from dz.sources.csv.segment import ParsedSegment
from dz.sources.text_files.content import HEAD_BYTES, FileContent
from dz.sources.text_files.encoding import readable
from dz.sources.text_files.limits import MAX_ROW_BYTES
from dz.sources.text_files.problems import Excerpt, LineError, Problem
from dz.storage import File

_SEP_LINE = re.compile(rb'"?sep=([^\w\r\n"\x80-\xff])"?[ ,;\t]*(?:\r\n?|\n)', re.IGNORECASE)
_GUESS_BYTES = 16 << 10
_GUESS_ROWS = 12  # At least, where the head has them.
_DATE_NAME = re.compile(r"(?i)(?<![a-z])(date|datum|day|(time)?stamp)(?![a-z])")
_EVEN_LINES = 80


def detect(
    content: FileContent, options: CsvOptions, stored: StoredColumns | None, like: FileLayout | None = None
) -> FileLayout | None:
    """The layout of a file, or nothing if it is blank. Its columns get the names that they have in `like`."""
    head = content.head(HEAD_BYTES)
    # Parts of one export start alike, and are many.
    starts_alike = like and like.header_rows and like.preamble.endswith(b"\n") and head.startswith(like.preamble)
    if like and starts_alike and like.encoding == content.stream_encoding:
        return replace(like, doubts=[])
    earlier = stored.notes if stored else like
    try:
        found = _find_table(content, head, options, earlier.header if earlier else None)
    except LineError as error:
        raise error.problem.after(1).error(content.file) from None
    if found is None:
        return None
    layout, rows = found
    if earlier is None:
        _check_named_columns(layout.names, options, content.file)
    elif not options.names:
        layout = replace(layout, names=_matched(layout, earlier.names, earlier.header, options, content.file))
    return _with_guesses(layout, rows, options, stored)


def _find_table(
    content: FileContent, head: bytes, options: CsvOptions, known_header: Sequence[str] | None
) -> tuple[FileLayout, bytes] | None:
    """The layout without guesses, and some first rows."""
    head, whole, start = _ample_head(content, head, options.skip_rows or 0)
    encoding, quote = content.stream_encoding, '"' if options.quote is None else options.quote
    delimiter = options.delimiter
    if sep_line := _SEP_LINE.match(head, _bom_length(head)):
        delimiter = sep_line[1].decode() if delimiter is None else delimiter
        start = max(start, sep_line.end())
    skipped = count_lines(head[:start])
    data = head[start:] if whole else head[start : line_ends(head)[-1] + 1]
    if even := _even_start(data):
        data, whole = even, False
    try:
        if delimiter is None:
            dialect, doubts = detect_dialect(data, encoding, quote, options.decimal)
        else:
            dialect, doubts = styled(data, Dialect(delimiter, quote)), []
        lines = _whole_lines(content, start, data, dialect, options, whole=whole)
        if not lines:
            return None
        _check_width(lines[0].width, lines[0])
        heading = find_heading(lines, options, known_header)
        top = lines[heading.first]
        _check_width(len(heading.names), top)
        names = _column_names(heading.names, heading.min_width, options.names, top)
    except LineError as error:
        raise error.after(skipped) from None

    headers = lines[heading.first : heading.first + heading.rows]
    if headers:
        end = start + headers[-1].end
    else:
        end = start if options.keeps_blank_lines and not heading.first else start + top.start
    preamble = head[:end] if end <= len(head) else content.head(end)
    above = enumerate(head[_bom_length(head) : start].splitlines()[:MAX_LEADING_LINES], 1)
    titles = [Excerpt(line, readable(text, encoding)[:200]) for line, text in above if text.strip()]
    doubts = [doubt.after(lines[0].number) for doubt in doubts] + heading.doubts
    # A title that could be a row must not take rows like it away, and a header of numbers may be a row's values too.
    repeats = [line for line in lines[: heading.first + heading.rows] if "text" in line.families or line.width == 1]
    layout = FileLayout(
        dialect=dialect,
        encoding=encoding,
        preamble=preamble,
        first_line=count_lines(preamble) + 1,
        header_rows=heading.rows,
        skip_rows=skipped + top.number if headers else count_lines(preamble),
        header=heading.names,
        names=names,
        min_width=max(heading.min_width, len(options.names or ())),
        families=heading.families,
        titles=titles + [Excerpt(skipped + line.number + 1, line.excerpt) for line in lines[: heading.first]],
        units=[Excerpt(skipped + line.number + 1, line.excerpt) for line in headers[1:]],
        doubts=[doubt.after(skipped + 1) for doubt in doubts],
        repeats=frozenset(signature(line.cells) for line in repeats if headers) - {()},
    )
    rows = data[end - start :]
    guess_bytes = max(_GUESS_BYTES, lines[: heading.first + heading.rows + _GUESS_ROWS][-1].end - (end - start))
    if whole:
        footer = find_footer(rows[-TAIL_BYTES:], layout, options, whole=len(rows) <= TAIL_BYTES)
        rows = rows[: len(rows) - footer.size]
        if len(rows) <= guess_bytes:
            return layout, rows
    return layout, rows[: whole_length(rows[:guess_bytes], dialect) or whole_length(rows, dialect)]


def _bom_length(head: bytes) -> int:
    return len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0


def _ample_head(content: FileContent, head: bytes, skip_rows: int) -> tuple[bytes, bool, int]:
    """A head with lines enough to judge by, whether it is the whole file, and the offset after `skip_rows` lines."""
    size = HEAD_BYTES
    while True:
        whole = len(head) < size
        ends = line_ends(head)
        start = _bom_length(head)
        if skip_rows:
            start = int(ends[skip_rows - 1]) + 1 if skip_rows <= len(ends) else len(head)
        for line in np.flatnonzero(np.diff(ends, prepend=-1, append=len(head) - 1) > MAX_ROW_BYTES):
            raise too_long(b"", Dialect(",")).after(int(line))
        if whole:
            return head, True, start
        lines = len(re.findall(rb"(?m)^[^#\s,;].*|\r[^#\s,;]|^[ \t,;]+[^\s,;]", head[start : start + (4 << 20)]))
        complete = len(ends) - skip_rows
        ample = (size >= 1 << 20 and complete > (2 if lines else 10_000)) or (size > MAX_ROW_BYTES and complete > 0)
        if lines > 20 or ample:
            return head, False, start
        if size > MAX_ROW_BYTES:
            what = f"no table starts in the first {MAX_ROW_BYTES >> 20} MiB, the limit."
            raise LineError.of(0, what, "Check the file and skip_rows=.", skip_rows=...)
        size = min(4 * size, MAX_ROW_BYTES + HEAD_BYTES)
        head = content.head(size)


def _even_start(data: bytes) -> bytes:
    """The first lines alone, if they are so plainly a table that looking at more would only take time."""
    *lines, _ = data.split(b"\n", _EVEN_LINES)
    for sign in (b",", b";", b"\t", b"|") if len(lines) == _EVEN_LINES and len(data) > _GUESS_BYTES else ():
        counts = {line.count(sign) for line in lines}
        padded = any(line.rstrip(b"\r").endswith(sign) or line.count(b'"') % 2 for line in lines)
        if len(counts) == 1 and min(counts) > 1 and not padded:
            return b"\n".join([*lines, b""])
    return b""


def _check_width(width: int, line: Line) -> None:
    if width > MAX_COLUMNS:
        what = f"the row has more than {MAX_COLUMNS:,} columns, the limit."
        advice = "Check delimiter=, or store so wide a table as an array and use dz.read_npy."
        raise LineError.of(line.number, what, advice, delimiter=...)


def _whole_lines(
    content: FileContent, start: int, data: bytes, dialect: Dialect, options: CsvOptions, *, whole: bool
) -> list[Line]:
    """The lines of the records that are complete. The first is completed from the file, or raises."""
    length = whole_length(data, dialect, final=whole)
    if not length and data:
        data = next(segments([content.head(start + MAX_ROW_BYTES + HEAD_BYTES)[start:]], dialect))
        length = len(data)
    lines = read_lines(data[:length], dialect, content.stream_encoding, HEAD_LINES)
    if options.comment:
        lines = [line for line in lines if not line.text.startswith(options.comment)]
    if not lines and data[length:].strip(FILLER.encode() + b"\r\n"):
        what = "a quote opens a cell here and is not closed."
        raise LineError.of(count_lines(data[:length]), what, 'Mend it, or pass quote="".', quote="")
    if not lines and not whole:
        what = f"no table starts in the first {len(data) >> 10:,} KiB."
        raise LineError.of(0, what, "Pass skip_rows=.", skip_rows=...)
    if whole and options.skip_footer:
        return lines[: -options.skip_footer] or lines
    return lines


def _column_names(header: list[str], min_width: int, given: Sequence[str] | None, top: Line) -> list[str]:
    if not given:
        return _unique(header)
    if not min_width <= len(given) <= len(header):
        what = f"names= has {len(given):,} names, but rows have {len(header):,} cells."
        raise LineError.of(top.number, what, "Name each column.", names=...)
    return _unique([*given, *[""] * (len(header) - len(given))])


def _unique(header: Sequence[str]) -> list[str]:
    """A column with no name is called by its place, and a second `a` is `a_2`."""
    taken, names = set(header), []
    counts: dict[str, int] = {}
    for at, cell in enumerate(header):
        name = base = cell or f"column_{at}"
        if not cell or cell in counts:
            while name in taken:
                counts[base] = counts.get(base, 1) + 1
                name = f"{base}_{counts[base]}"
        counts.setdefault(base, 1)
        taken.add(name)
        names.append(name)
    return names


def _matched(
    layout: FileLayout, names: Sequence[str], header: Sequence[str], options: CsvOptions, file: File
) -> list[str]:
    """This file's columns under the names of the first file. Unnamed ones are paired in order.

    One that has no partner gets a name that starts with NUL, which no user can give.
    """
    named = [name for name, cell in zip(names, header, strict=True) if cell]
    unnamed = [name for name, cell in zip(names, header, strict=True) if not cell]
    own = {name for name, cell in zip(layout.names, layout.header, strict=True) if cell}
    exact = own & set(named)
    free = {folded(name): name for name in named if name not in exact}
    spare, matched, extra = iter(unnamed), [], []
    for at, name in enumerate(layout.names):
        if name in exact:
            match: str | None = name
        elif name in own:
            match = free.pop(folded(name), None)
        else:
            match = next(spare, None)
        matched.append(match or f"\0{at}")
        if match is None and name in own:
            extra.append(name)
    present = set(matched)
    lacking = [name for name in options.columns or named if name not in present]
    if lacking or (extra and not options.columns):
        if named and not own:
            raise SourceError(
                f"{file} has no header, unlike the other files, whose columns are {listed(named)}. Add one to it, or "
                "pass names= to name the columns of all files by their place.",
                hint={"names": ...},
            )
        problems = [f"lacks {listed(lacking)}"] if lacking else []
        if extra:
            problems.append(f"has {listed(extra)} besides")
        raise SourceError(
            f"{file} does not have the columns of the other files: it {' and '.join(problems)}. Mend its header, or "
            "pass columns= to name the ones that all files have.",
            hint={"columns": ...},
        )
    return matched


def _check_named_columns(names: Sequence[str], options: CsvOptions, file: File) -> None:
    formats = options.date_format if isinstance(options.date_format, Mapping) else ()
    known = set(names)
    for option, given in {"columns": options.columns, "types": options.types, "date_format": formats}.items():
        for name in given or ():
            if name not in known:
                message = f"{file} has no column {quoted(name)}, which {option}= names. {suggest(name, names)}"
                raise SourceError(message, hint={option: ...})


def _with_guesses(layout: FileLayout, rows: bytes, options: CsvOptions, stored: StoredColumns | None) -> FileLayout:
    """The layout with what the first rows suggest of each column."""
    wanted = list(options.columns or layout.names)
    try:
        segment = ParsedSegment(rows, layout, replace(options, on_error="skip"), wanted, {})
    except LineError:
        return layout  # The task that parses these rows reports it.
    fixed = fixed_conversions(wanted, options, stored)
    guesses: dict[str, Conversion] = {}
    forms: dict[str, NumberForm] = {}
    serial_dates = set()
    for columns in like_columns(segment.texts, options, fixed.__getitem__):
        shared, date_format = fixed[columns.names[0]], columns.cells.date_format
        digits_may_be_dates = date_format and any(dates.match(b"9" * size, date_format) for size in range(1, 21))
        by_pattern: dict[Hashable, tuple[Conversion, NumberForm | None]] = {}
        for index, (name, counts) in enumerate(zip(columns.names, columns.counts(), strict=True)):
            if (pattern := counts.pattern()) not in by_pattern:
                conversion = guess(counts, shared)
                by_pattern[pattern] = conversion, _number_form(counts, shared, conversion)
            guesses[name], form = by_pattern[pattern]
            if form and not (options.missing or digits_may_be_dates):
                forms[name] = form
            may_be_dates = not shared.type and guesses[name].type in ("int", "float") and _DATE_NAME.search(name)
            if may_be_dates and _are_serial_dates(columns.column(index)):
                serial_dates.add(name)
    doubts = [_serial_dates_doubt(name, layout) for name in wanted if name in serial_dates]
    return replace(layout, guesses=guesses, number_forms=forms, doubts=[*layout.doubts, *doubts])


def _number_form(counts: CellCounts, fixed: Conversion, conversion: Conversion) -> NumberForm | None:
    """How a parser can read a column itself, whose first cells are these."""
    if conversion.type not in ("int", "float"):
        return None
    if counts.count(CellKind.WHOLE, CellKind.INEXACT, *MISSING) == counts.total and fixed.type != "float":
        return "int" if fixed.type else "int or missing"
    # Unless the head proves the decimal sign, the cells that could prove it have to be looked at.
    decimal = fixed.decimal or proven_decimal(counts)
    if decimal and conversion.type == "float" and counts.count(DECIMAL_PROOFS[decimal][0]):
        return "," if decimal == "," else "."
    return None


def _are_serial_dates(cells: TextCells) -> bool:
    """Whether a column holds only day numbers that a spreadsheet gives to recent years."""
    return all(re.fullmatch(r"((3[6-9]|4\d)\d{3}([.,]\d+)?)?", cell) for cell in cells.values.tolist())


def _serial_dates_doubt(name: str, layout: FileLayout) -> Problem:
    what = f"the column {quoted(name)} is read as numbers, but they may be a spreadsheet's dates."
    advice = f'Format those cells as dates and save again, or pass types={{{quoted(name)}: "float"}} to confirm.'
    return Problem.of(layout.first_line, what, advice, types={name: "float"})
