"""From the head of a file to its `Layout`."""

import codecs
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from dz.core import dates
from dz.core.cells import GAPS, PROOFS, Kind
from dz.errors import SourceError, listed, quoted, suggest
from dz.sources.base import SourceState
from dz.sources.csv.cells import Cells, Column
from dz.sources.csv.column import Strings
from dz.sources.csv.content import HEAD_BYTES, Content
from dz.sources.csv.decoding import decode, readable
from dz.sources.csv.dialect import LINES, detect_dialect, styled
from dz.sources.csv.footer import find_footer
from dz.sources.csv.header import find_heading, folded
from dz.sources.csv.layout import Layout, signature
from dz.sources.csv.lines import FILLER, Line, read_lines
from dz.sources.csv.options import MAX_COLUMNS, MAX_LEADING_LINES, MAX_ROW_BYTES, TAIL_BYTES, Options
from dz.sources.csv.records import Dialect, Fault, count_lines, line_ends, pieces, too_long, whole_length
from dz.sources.csv.settle import fixed_readings, guess, proven_mark
from dz.storage import File

_SEP_LINE = re.compile(rb'"?sep=([^\w\r\n"\x80-\xff])"?[ ,;\t]*(?:\r\n?|\n)', re.IGNORECASE)
_GUESS_BYTES = 16 << 10
_EVEN_LINES = 80
_SERIAL = (
    "the column {name} is read as numbers, but they may be a spreadsheet's dates. Format those cells as dates and save "
    'again, or pass types={{{name}: "float"}} to confirm.'
)


def error_at(file: File, fault: Fault) -> SourceError:
    """The error for a fault whose line counts from 1 at the start of the file."""
    column = "" if fault.column is None else f", column {quoted(fault.column)}"
    return SourceError(f"{file}, line {fault.line:,}{column}: {fault.reason}")


def detect(
    content: Content, options: Options, settled: SourceState | None, like: Layout | None = None
) -> Layout | None:
    """The layout of a file, or nothing if it is blank. Its columns get the names that they have in `like`."""
    head = content.head(HEAD_BYTES)
    # Parts of one export start alike, and are many.
    alike = like and like.header_rows and like.preamble.endswith(b"\n") and head.startswith(like.preamble)
    if like and alike and like.encoding == content.stream_encoding:
        return replace(like, doubts=[])
    known = settled.notes["header"] if settled else like.header if like else None
    try:
        layout, rows = _detect(content, head, options, known)
    except _BlankError:
        return None
    except Fault as fault:
        raise error_at(content.file, fault.after(1)) from None
    names = settled.notes["names"] if settled else like.names if like else None
    if names is not None and known is not None and not options.names:
        layout = replace(layout, names=_matched(layout, names, known, options, content.file))
    elif names is None:
        _check_options(layout.names, options, content.file)
    return _with_guesses(layout, rows, options, settled)


class _BlankError(Exception):
    pass


def _detect(content: Content, head: bytes, options: Options, known: Sequence[str] | None) -> tuple[Layout, bytes]:
    """The layout without guesses, and some first rows."""
    head, whole, start = _enough(content, head, options.skip_rows or 0)
    encoding, quote = content.stream_encoding, '"' if options.quote is None else options.quote
    delimiter = options.delimiter
    if (hint := _SEP_LINE.match(head, len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8))) is not None:
        delimiter, start = hint[1].decode() if delimiter is None else delimiter, max(start, hint.end())
    skipped = count_lines(head[:start])
    data = head[start:] if whole else head[start : line_ends(head)[-1] + 1]
    try:
        doubts: list[str] = []
        if even := _even_start(data):
            data, whole = even, False
        if delimiter is None:
            dialect, doubts = detect_dialect(data, encoding, quote, options.decimal)
        else:
            dialect = styled(data, Dialect(delimiter, quote))
        lines = _whole_lines(content, start, data, dialect, options, whole=whole)
        if not lines:
            raise _BlankError
        if lines[0].width > MAX_COLUMNS:
            raise _too_wide().after(lines[0].number)
        heading = find_heading(lines, options, known)
    except Fault as fault:
        raise fault.after(skipped) from None

    top = lines[heading.first]
    headers = lines[heading.first : heading.first + heading.rows]
    end = start + (headers[-1].end if headers else top.start)
    preamble = head[:end] if end <= len(head) else content.head(end)
    if len(heading.names) > MAX_COLUMNS:
        raise _too_wide().after(skipped + top.number)
    names = _unique(heading.names)
    if options.names:
        if not heading.least <= len(options.names) <= len(names):
            reason = f"names= has {len(options.names):,} names, but rows have {len(names):,} cells. Name each column."
            raise Fault(skipped + top.number, reason)
        names = _unique([*options.names, *[""] * (len(names) - len(options.names))])
    above = enumerate(head[:start].removeprefix(codecs.BOM_UTF8).splitlines()[:MAX_LEADING_LINES], 1)
    titles = [(number, readable(text[:200], encoding)) for number, text in above if text.strip()]
    titles += [(skipped + line.number + 1, line.text[:200]) for line in lines[: heading.first]]
    # A title that could be a row must not take rows like it away, and a header of numbers may be a row's values too.
    repeats = [line for line in lines[: heading.first + heading.rows] if "text" in line.sorts or line.width == 1]
    layout = Layout(
        dialect=dialect,
        encoding=encoding,
        preamble=preamble,
        first_line=count_lines(preamble) + 1,
        header_rows=heading.rows,
        skip_rows=skipped + top.number,
        header=heading.names,
        names=names,
        least=max(heading.least, len(options.names or ())),
        sorts=heading.sorts,
        titles=titles,
        units=[(skipped + line.number + 1, line.text[:200]) for line in headers[1:]],
        doubts=[(skipped + at + 1, text) for at, text in [*((lines[0].number, d) for d in doubts), *heading.doubts]],
        repeats=frozenset(signature(line.cells) for line in repeats if headers) - {()},
    )
    rows = data[end - start :]
    if whole:
        footer = find_footer(rows[-TAIL_BYTES:], layout, options, whole=len(rows) <= TAIL_BYTES)
        rows = rows[: len(rows) - footer.size]
        if len(rows) <= _GUESS_BYTES:
            return layout, rows
    return layout, rows[: whole_length(rows[:_GUESS_BYTES], dialect) or whole_length(rows, dialect)]


def _enough(content: Content, head: bytes, skip_rows: int) -> tuple[bytes, bool, int]:
    """A head with lines enough to judge by, whether it is the whole file, and the offset after `skip_rows` lines."""
    size = HEAD_BYTES
    while True:
        whole = len(head) < size
        ends = line_ends(head)
        start = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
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
            raise Fault(
                0, f"no table starts in the first {MAX_ROW_BYTES >> 20} MiB, the limit. Check the file and skip_rows=."
            )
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


def _too_wide() -> Fault:
    return Fault(
        0,
        f"the row has more than {MAX_COLUMNS:,} columns, the limit. Check delimiter=, or store so wide a table as an "
        "array and use dz.read_npy.",
    )


def _whole_lines(
    content: Content, start: int, data: bytes, dialect: Dialect, options: Options, *, whole: bool
) -> list[Line]:
    """The lines of the records that are complete. The first is completed from the file, or raises."""
    length = whole_length(data, dialect, final=whole)
    if not length and data:
        data = next(pieces([content.head(start + MAX_ROW_BYTES + HEAD_BYTES)[start:]], dialect))
        length = len(data)
    lines = read_lines(data[:length], dialect, content.stream_encoding, LINES)
    if options.comment:
        lines = [line for line in lines if not line.text.startswith(options.comment)]
    if not lines and data[length:].strip(FILLER.encode() + b"\r\n"):
        raise Fault(
            count_lines(data[:length]), 'a quote opens a cell here and is not closed. Mend it, or pass quote="".'
        )
    if not lines and not whole:
        raise Fault(0, f"no table starts in the first {len(data) >> 10:,} KiB. Pass skip_rows=.")
    return lines[: -options.skip_footer] or lines if whole and options.skip_footer else lines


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


def _matched(layout: Layout, names: Sequence[str], header: Sequence[str], options: Options, file: File) -> list[str]:
    """This file's columns under the names of the first file. Unnamed ones are paired in order."""
    named = [name for name, cell in zip(names, header, strict=True) if cell]
    unnamed = [name for name, cell in zip(names, header, strict=True) if not cell]
    own = {name for name, cell in zip(layout.names, layout.header, strict=True) if cell}
    exact = own & set(named)
    free = {folded(name): name for name in named if name not in exact}
    spare, matched, extra = iter(unnamed), [], []
    for at, name in enumerate(layout.names):
        match = next(spare, None) if name not in own else name if name in exact else free.pop(folded(name), None)
        matched.append(match or f"\0{at}")
        if match is None and name in own:
            extra.append(name)
    present = set(matched)
    lacking = [name for name in options.columns or named if name not in present]
    if lacking or (extra and not options.columns):
        if named and not own:
            raise SourceError(
                f"{file} has no header, unlike the other files, whose columns are {listed(named)}. Add one to it, or "
                "pass names= to name the columns of all files by their place."
            )
        problems = [f"lacks {listed(lacking)}"] * bool(lacking) + [f"has {listed(extra)} besides"] * bool(extra)
        raise SourceError(
            f"{file} does not have the columns of the other files: it {' and '.join(problems)}. Mend its header, or "
            "pass columns= to name the ones that all files have."
        )
    return matched


def _check_options(names: Sequence[str], options: Options, file: File) -> None:
    formats = options.date_format if isinstance(options.date_format, Mapping) else ()
    known = set(names)
    for option, given in {"columns": options.columns, "types": options.types, "date_format": formats}.items():
        for name in given or ():
            if name not in known:
                raise SourceError(f"{file} has no column {quoted(name)}, which {option}= names. {suggest(name, names)}")


def _with_guesses(layout: Layout, rows: bytes, options: Options, settled: SourceState | None) -> Layout:
    wanted = list(options.columns or layout.names)
    try:
        cells = Cells(decode(rows, layout.encoding), layout, replace(options, on_error="skip"), wanted, {})
    except Fault:
        return layout  # The task that parses these rows reports it.
    guesses, plain, doubts = {}, {}, list(layout.doubts)
    for name, fixed in fixed_readings(wanted, options, settled).items():
        evidence = cells.columns[name].evidence
        guesses[name] = reading = guess(evidence, fixed)
        if not fixed.type and reading.type in ("int", "float") and _has_serial_dates(name, cells.columns[name]):
            doubts.append((layout.first_line, _SERIAL.format(name=quoted(name))))
        form = options.format_of(name)
        stamped = form and any(dates.match(b"9" * size, form) for size in range(1, 21))
        if reading.type not in ("int", "float") or options.missing or stamped:
            continue
        mark = fixed.mark or proven_mark(evidence)
        if evidence.count(Kind.WHOLE, Kind.INEXACT, *GAPS) == evidence.total and fixed.type != "float":
            plain[name] = "int" if fixed.type else "whole"
        # Unless the head proves the mark, the cells that could prove it have to be looked at.
        elif mark and reading.type == "float" and evidence.count(PROOFS[mark][0]):
            plain[name] = mark
    return replace(layout, guesses=guesses, plain=plain, doubts=doubts)


def _has_serial_dates(name: str, column: Column) -> bool:
    """Whether a column that is named like a date holds only day numbers that a spreadsheet gives to recent years."""
    if not isinstance(column, Strings) or not re.search(r"(?i)(?<![a-z])(date|datum|day|(time)?stamp)(?![a-z])", name):
        return False
    return all(re.fullmatch(r"((3[6-9]|4\d)\d{3}([.,]\d+)?)?", cell) for cell in column.strings)
