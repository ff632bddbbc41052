"""Which delimiter a file uses, and how it pads and escapes its cells."""

import re
from dataclasses import replace
from typing import NamedTuple

from dz.core.cells import family_of
from dz.errors import printable, quoted
from dz.sources.csv.lines import Line, body_of, column_families, read_lines, usual_width
from dz.sources.csv.options import MAX_COLUMNS, MAX_LEADING_LINES, SPACES
from dz.sources.csv.records import Dialect, Records, find_quotes
from dz.sources.text_files.problems import LineError, Problem

HEAD_LINES = MAX_LEADING_LINES * 2 + 100  # So that the rows outnumber the lines above them.

_DELIMITERS = ("\t", "\x01", ";", "|", ",", "::")
_NEVER_IN_TEXT = ("\t", "\x01")


class _Candidate(NamedTuple):
    """A way to read the head. Of those with about the most `rows`, the greatest is taken."""

    well_quoted: bool
    named: bool  # Its first line of the usual width could be a header.
    rows: int
    typed: float
    tight: bool  # A comma that a space follows may be prose, and two colons may be code.
    dialect: Dialect
    lines: list[Line]

    @property
    def rank(self) -> tuple[bool, bool, int, float, bool]:
        return self.well_quoted, self.named, self.rows, self.typed, self.tight


def styled(data: bytes, dialect: Dialect) -> Dialect:
    """With the padding and the escapes that the bytes show."""
    if dialect.quote == '"' and b'\\"' in data:
        escaped = replace(dialect, escaped=True)
        with_escapes, without = find_quotes(data, escaped), find_quotes(data, dialect)
        if len(with_escapes.edges) and len(without.stray) > len(with_escapes.stray) == 0:
            dialect = escaped
    sign = dialect.separator.encode()
    if len(dialect.delimiter) != 1 or dialect.delimiter == SPACES or not (sign + b" " in data or b" " + sign in data):
        return dialect
    padded = replace(dialect, padded=True)
    records = Records(data, padded)
    some = [records[index] for index in range(len(records))[-400:] if sign in records[index]]
    rows = [re.sub(rb'"[^"]*"', b'"', row) for row in some if not row.startswith(b"#")]
    rows = rows[len(rows) // 2 :]
    text, escaped_sign = b"\n".join(row[:2000] for row in rows[:40]), re.escape(sign)
    # Columns that are aligned leave no space beside their widest cells, so one bare delimiter proves nothing.
    tight = len(re.findall(rb'(?<! )%s[^ "\n%s]' % ((escaped_sign,) * 2), text))
    spaced = len(re.findall(rb"[^ \n%s] +%s|%s +[^ \n%s]" % ((escaped_sign,) * 4), text))
    return padded if spaced > 4 * tight else dialect


def detect_dialect(data: bytes, encoding: str | None, quote: str, decimal: str | None) -> tuple[Dialect, list[Problem]]:
    """The dialect of whole lines from the head of a file, and any doubt about it."""
    found = [_candidate(data, Dialect(sign, quote), encoding) for sign in _DELIMITERS if sign.encode() in data]
    candidates = [candidate for candidate in found if candidate]
    # A sign inside text leaves no numbers in any line, which must not pass for a header.
    numeric = max((each.rows for each in candidates if each.typed), default=0)
    candidates = [each if each.typed or each.rows > numeric else each._replace(named=False) for each in candidates]
    most = max((candidate.rows for candidate in candidates), default=0)
    contenders = [each for each in candidates if each.rows >= max(0.7 * most - 1, min(most, 2))]
    ranked = sorted(contenders, key=lambda each: each.rank, reverse=True)
    best = ranked[0] if ranked else None
    words = False
    if b" " in data and (best is None or not (best.named or best.typed == 1) or _is_half_spaced(best)):
        spaces = _candidate(data, Dialect(SPACES, quote), encoding)
        if spaces and spaces.lines[0].width > MAX_COLUMNS and not best:
            return spaces.dialect, []
        if spaces and _is_spaced_table(spaces) and (not best or _outdoes(spaces, best)):
            return spaces.dialect, []
        words = spaces is not None and spaces.rows == len(spaces.lines) > 1 and not spaces.typed
    single = Dialect("", quote)
    if best is None:
        advice = 'Pass delimiter=" " if it has several, or delimiter="" to confirm.'
        return single, _doubt("this was taken to name one column.", advice) if words else []
    if len(ranked) > 1 and ranked[1].rank == best.rank and best.dialect.delimiter not in _NEVER_IN_TEXT:
        signs = [candidate.dialect.delimiter for candidate in ranked[:2]]
        what = f"{quoted(signs[0])} and {quoted(signs[1])} both divide these lines evenly."
        raise LineError.of(best.lines[0].number, what, "Pass delimiter= to say which is meant.", delimiter=...)
    return _or_one_column(best, single, decimal)


def _doubt(what: str, advice: str) -> list[Problem]:
    return [Problem.of(0, what, advice, delimiter=...)]


def _candidate(data: bytes, dialect: Dialect, encoding: str | None) -> _Candidate | None:
    dialect = styled(data, dialect)
    lines = read_lines(data, dialect, encoding, HEAD_LINES)
    plain = [line for line in lines if not line.is_comment] or lines
    width = usual_width(lines)
    even = [index for index, line in enumerate(plain) if line.width == width]
    if width == 1 or not even:
        return None
    # A sign that turns up in a few lines of text, and not in the first, divides nothing.
    first, span = even[0], even[-1] - even[0] + 1
    divided = sum(line.width > 1 for line in plain[first : first + span])
    if first and plain[0].width == 1 and (divided < 0.7 * span or 2 * span < len(plain) - first or len(even) < 2):
        return None
    if first and len(even) < 2 and len(plain) > 4 * divided + 2:
        return None
    above = plain[max(first - 1, 0)]
    uneven = first > 0 and abs(above.width - width) == 1 and above.width > 1 and not above.typed and not above.is_prose
    body = body_of(lines, width)
    typed = sum(line.typed for line in body) / max(1, sum(line.filled for line in body))
    # Two colons also stand in std::vector and fe80::1.
    if dialect.delimiter == "::" and (len(even) < max(0.9 * span, len(plain) / 2) or (width == 2 and typed < 1)):
        return None
    cells = (cell for line in (plain[first], *body) for cell in line.cells)
    misquoted = dialect.quote and any(cell.startswith(dialect.quote) != cell.endswith(dialect.quote) for cell in cells)
    stray = bool(misquoted) or (len(find_quotes(data, dialect).stray) > len(even) // 2)
    # Text seldom holds a tab, so one in every row is the delimiter.
    stray |= dialect.delimiter not in "\t " and all("\t" in "".join(line.cells) for line in (plain[first], *body))
    top = zip(plain[first].cells, plain[first].families, strict=True)
    named = uneven or all(family in ("text", "missing") or re.fullmatch(r"(19|20)\d\d", cell) for cell, family in top)
    tight = not dialect.padded and dialect.delimiter != "::"
    return _Candidate(not stray, named, len(even) + uneven, typed, tight, dialect, plain)


def _outdoes(spaces: _Candidate, best: _Candidate) -> bool:
    """Spaces inside cells are common, so they replace a delimiter only if that leaves the numbers unread."""
    decimal_commas = best.dialect.delimiter == "," and spaces.typed == 1
    return spaces.typed > best.typed and (not best.typed or decimal_commas or _is_half_spaced(best))


def _is_half_spaced(candidate: _Candidate) -> bool:
    """Whether tabs divide only some columns, and runs of spaces the rest."""
    return candidate.dialect.delimiter == "\t" and all(
        re.search(r"\d  +\d", line.text) for line in candidate.lines[-3:]
    )


def _is_spaced_table(candidate: _Candidate) -> bool:
    """Whether spaces divide columns here, and not the words of names, dates or sentences."""
    lines = candidate.lines
    width = usual_width(lines)
    body = body_of(lines, width)
    first = next(index for index, line in enumerate(lines) if line.width == width)
    if candidate.rows < 0.8 * (len(lines) - first - 2) or any(family_of(line.text) == "date" for line in body):
        return False
    if any(family_of(line.text) == "number" for line in body) or candidate.rows < 2:
        # 100 200 is two numbers, unless it stands under one name or even numbers such as 50.
        return candidate.typed == 1 and (not lines[first].typed or candidate.rows == len(lines))
    under_a_name = first and lines[first - 1].width == 1 and not lines[first].after_blank
    if under_a_name and (lines[first].typed or not candidate.typed):
        return candidate.typed == 1
    aligned = all("  " in line.text.strip() for line in body) or '" "' in lines[first].text
    even = width > 2 and candidate.rows == len(lines) > 2
    return aligned or even or any(family not in ("text", "missing") for family in column_families(body, width))


def _or_one_column(best: _Candidate, single: Dialect, decimal: str | None) -> tuple[Dialect, list[Problem]]:
    """A lone name right above lines such as `12,5` or `Smith, John` heads one column: it is no title."""
    top, rest = best.lines[0], best.lines[1:]
    if top.width > 1 and not (decimal == "," == best.dialect.delimiter):
        return best.dialect, []
    numbers = best.dialect.delimiter == "," and all(family_of(line.text) in ("number", "missing") for line in rest)
    if top.width > 1 or top.typed:
        return single if numbers and family_of(top.text) == "number" else best.dialect, []
    if not rest or rest[0].after_blank or (top.is_prose and not numbers):
        return best.dialect, []
    sign = best.dialect.delimiter
    if numbers or (best.dialect.padded and all(family_of(line.text) == "date" for line in rest)):
        sure = decimal or not numbers or any(line.width == 1 for line in rest)
        doubt = _doubt("this was taken to name one column of numbers.", 'Pass delimiter="," if it is a title.')
        return single, [] if sure else doubt
    if best.typed == 0:
        if (best.dialect.padded and sign in ",;") or (
            rest[0].width == 1 and not rest[0].is_prose and not any(line.after_blank for line in rest)
        ):
            return single, _doubt(
                "this was taken to name one column.", f'Pass delimiter="{printable(sign)}" if it is a title.'
            )
        return best.dialect, _doubt("this was taken for a title.", 'Pass delimiter="" if it names the only column.')
    return best.dialect, []
