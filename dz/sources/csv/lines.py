"""The few records at the start or the end of a file that detection looks at, as Python objects."""

import functools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dz.core.cells import family_of
from dz.sources.csv.records import Dialect, Records, normalized, split
from dz.sources.text_files.encoding import readable

FILLER = " \t\0\x1a\ufeff\u00a0"  # What a blank line may hold. Old programs end a file with NULs or Ctrl-Z.

_SPACES = FILLER + "\r\n\u2009\u200b\u202f\u3000"
_NOTE = re.compile(
    r"(?:(?:data )?sources?|(?:foot)?notes?|quelle|fuente|fonte|bron|anmerkung(?:en)?|stand|legend|key|special value"
    r"|available flags|title|report|date|created|updated|downloaded|printed)\s*(?::|$)"
    r"|(?:copyright|generated|exported|extracted|last updated?|data from|end of|prepared by)\b"
    r"|©|\(c\) |\*+ ?\w+ |\(?\d+ (?:rows?|records?)\b|```|[-=_]{3,}$|\\\.$|(?:end|eof)$",
    re.IGNORECASE,
)
_HEADER_WORD = re.compile(
    r"(?<![a-z])(?:id|no|key|code|name|title|text|word|sentence|question|answer|review|comment|note|description|label"
    r"|class|category|type|tag|value|user|item|path|file(?:name)?|url|email|address|street|city|country|col(?:umn)?)s?"
    r"(?![a-z])"
)


@dataclass(frozen=True)
class Line:
    """A record that is not blank. `number` counts from 0, and `start` and `end` are offsets."""

    number: int
    start: int
    end: int
    text: str
    cells: list[str]
    after_blank: bool

    @functools.cached_property
    def families(self) -> list[str]:
        return [family_of(cell) for cell in self.cells]

    @property
    def width(self) -> int:
        return len(self.cells)

    @functools.cached_property
    def filled(self) -> int:
        return self.width - self.cells.count("")

    @functools.cached_property
    def used(self) -> int:
        """The width without the empty cells at the end."""
        return next((self.width - back for back, cell in enumerate(reversed(self.cells)) if cell), 0)

    @functools.cached_property
    def typed(self) -> int:
        """The cells that are numbers, dates or booleans."""
        return self.width - self.families.count("text") - self.families.count("missing")

    @property
    def excerpt(self) -> str:
        return self.text[:200]

    @property
    def is_comment(self) -> bool:
        return self.text.startswith("#") and self.families[0] != "missing"

    @property
    def is_prose(self) -> bool:
        first = self.cells[0]
        return self.families[0] == "text" and (len(first.split()) > 2 or ": " in first or first.endswith(":"))

    @property
    def is_note(self) -> bool:
        """Whether it starts with words that notes start with."""
        return bool(_NOTE.match(self.cells[0]))


def is_blank(cells: Sequence[str]) -> bool:
    return not "".join(cells).strip(FILLER)


def read_lines(data: bytes, dialect: Dialect, encoding: str | None, limit: int | None = None) -> list[Line]:
    """The first `limit` records that are not blank, with their cells stripped."""
    raw = Records(data, dialect)
    wanted = np.flatnonzero(~raw.empty)
    lines: list[Line] = []
    plain = normalized(data, dialect)
    records = raw if plain is data else Records(plain, dialect)
    if len(records) < len(raw) - 1:  # A CR and an LF that only padding kept apart have become one line end.
        records = raw
    previous = -1
    for index in wanted[wanted < len(records)].tolist():
        text = readable(records[index], encoding)
        cells = split(text, dialect)
        if not is_blank(cells):
            place = int(raw.lines[index]), int(raw.starts[index]), int(raw.ends[index])
            text = text if records is raw else readable(raw[index], encoding)
            lines.append(Line(*place, text, [cell.strip(_SPACES) for cell in cells], index > previous + 1))
            previous = index
            if len(lines) == limit:
                break
    return lines


def usual_width(lines: Sequence[Line]) -> int:
    """The width of the table indices these lines; 1 if none has two cells."""
    lines = [line for line in lines if not line.is_comment] or lines
    counts = Counter(line.width for line in lines if line.width > 1)
    if not counts:
        return 1
    usual = counts.most_common(1)[0][0]
    # A short table may have more lines of details around it than it has rows.
    for width in sorted((width for width in counts if width > usual and counts[width] > 1), reverse=True):
        indices = [index for index, line in enumerate(lines) if line.width == width]
        alone = all(line.width != usual for line in lines[indices[0] : indices[-1]])
        if alone and not lines[indices[0]].typed and (lines[indices[1]].typed or lines[indices[0]].after_blank):
            return width
    return usual


def body_of(lines: Sequence[Line], width: int) -> list[Line]:
    """Some lines that are very likely rows: the later half of those that have the table's width."""
    rows = [line for line in lines if line.width == width]
    rows = [line for line in rows if not line.is_comment] or rows
    rows = [line for line in rows if line.filled > 1] or rows
    return rows[len(rows) // 2 :][-max(3, min(40, 20_000 // width)) :]


def column_families(body: Sequence[Line], width: int) -> list[str]:
    """What most values of each column are; `missing` if it has none."""

    @functools.cache
    def most_common(found: tuple[str, ...]) -> str:
        counts = Counter(found)
        del counts["missing"]
        return max(counts, key=lambda family: (counts[family], family != "text"), default="missing")

    if not body:
        return ["missing"] * width
    return [most_common(found) for found in zip(*(line.families[:width] for line in body), strict=True)]


def agreement(line: Line, families: Sequence[str]) -> tuple[list[int], list[int]]:
    """Of the columns of numbers, dates or booleans: those where the line does too, and the others it fills."""
    same: list[int] = []
    other: list[int] = []
    for index, (found, family) in enumerate(zip(line.families, families, strict=False)):
        if family not in ("text", "missing") and found != "missing":
            (same if found == family else other).append(index)
    return same, other


def stands_out(top: Line, rows: Sequence[Line]) -> bool:
    """Whether a line of text is worded as headers are, or is so unlike the rows that one in 20 would be at most."""
    if "".join(top.cells).lower() in ("abcdefghijklmnopqrstuvwxyz"[: top.filled], "xyz"[: top.filled]):
        return True
    worded, chance = 0, 1.0
    for index, cell in enumerate(top.cells):
        below = [row.cells[index] for row in rows if index < row.width and row.cells[index]]
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", cell).lower()
        is_symbol = len(cell) == 1 and all(len(value) > 1 for value in below)
        worded += is_symbol or (len(words.split()) <= 3 and bool(_HEADER_WORD.search(words)))
        # A new row has a value that the others lack about as often as theirs are the only ones of their kind.
        chances = [1.0]
        for trait in (str, _style):
            counts = Counter(map(trait, below))
            if trait(cell) not in counts:
                chances.append((list(counts.values()).count(1) + 1) / (len(below) + 1))
        chance *= min(chances)
    return 2 * worded >= top.filled or chance <= 0.05


def _style(cell: str) -> tuple[bool, ...]:
    has_digit = any(map(str.isdigit, cell))
    return cell[:1].isupper(), cell.isupper(), " " in cell, has_digit, cell.replace(" ", "").isalnum()
