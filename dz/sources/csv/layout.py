"""What is known of a file once its head has been read: all that a task needs to parse any block of it."""

import functools
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from dz.sources.csv.convert import Conversion
from dz.sources.csv.records import Dialect
from dz.sources.text_files.problems import Excerpt, Problem

# Numbers that a parser can convert itself: whole, whole or missing, or fractions with this decimal sign.
NumberForm: TypeAlias = Literal["int", "int or missing", ".", ","]


@dataclass(frozen=True)
class FileLayout:
    """Where a file's table is and how it is written. Lines count from 1."""

    dialect: Dialect
    encoding: str | None  # Of the `FileContent`; `None` if each segment has to show it.
    preamble: bytes  # All that comes before the first row.
    first_line: int  # Of the first row.
    header_rows: int
    skip_rows: int
    header: list[str]  # Its cells, or empty strings.
    names: list[str]  # The column that each cell of a row belongs to.
    min_width: int  # The fewest cells that a row may have.
    families: list[str]  # The `family_of` most cells of each column, in the head.
    titles: list[Excerpt] = field(default_factory=list)  # The lines above the header.
    units: list[Excerpt] = field(default_factory=list)  # The header's rows after the first.
    doubts: list[Problem] = field(default_factory=list)
    repeats: frozenset[tuple[str, ...]] = frozenset()  # The `signature`s of all those lines, which joined files repeat.
    guesses: Mapping[str, Conversion] = field(default_factory=dict)  # What fits each column in the head.
    number_forms: Mapping[str, NumberForm] = field(default_factory=dict)

    @property
    def width(self) -> int:
        return len(self.names)

    @property
    def start(self) -> int:
        return len(self.preamble)

    @functools.cached_property
    def probe_column(self) -> int:
        """A column whose name is a word, if there is one. A repeated header is looked for here and in the first."""
        return next((index for index, name in enumerate(self.header) if any(map(str.isalpha, name))), 0)

    @functools.cached_property
    def probe_cells(self) -> frozenset[str]:
        """The cells of those two columns that make a row worth comparing with `repeats`."""
        cells = {cell for line in self.repeats for cell in (line[0], *line[self.probe_column :][:1])}
        return frozenset((cells | set(map(folded, self.header))) - {""})

    @functools.cached_property
    def sorted_header(self) -> list[str] | None:
        """What the sorted `signature` of the header is in any order of the columns; nothing if a row may have it."""
        is_telling = self.width > 1 and any(map(str.isalpha, self.header[self.probe_column]))
        return sorted(signature(self.header)) if is_telling else None


def folded(name: str) -> str:
    """A name as it is compared between files."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def signature(cells: Sequence[str]) -> tuple[str, ...]:
    """A line's cells, folded and without the empty ones at its end."""
    kept = [folded(cell) for cell in cells]
    while kept and not kept[-1]:
        kept.pop()
    return tuple(kept)
