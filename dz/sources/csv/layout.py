"""What is known of a file once its head has been read: all that a task needs to parse any block of it."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

from dz.sources.csv.convert import Reading
from dz.sources.csv.header import folded
from dz.sources.csv.records import Dialect

Note = tuple[int, str]  # A line's number, and its text or a remark on it.


@dataclass(frozen=True)
class Layout:
    """Offsets are into the file's `Content`, and lines count from 1.

    Attributes
    ----------
    encoding
        That of the content; `None` for UTF-8 or else Windows-1252.
    preamble
        All bytes before the first row.
    header_rows, skip_rows
        As the options of `read_csv`.
    header
        The cells of the header, or empty strings.
    names
        The name of the column that each cell of a row belongs to.
    least
        The fewest cells that a row may have.
    sorts
        What most values of each column are, in the head.
    titles, units
        The lines above the header, and the further header rows.
    repeats
        The folded cells of all those lines and of the header. They recur where files were joined.
    guesses
        A reading of each column that fits the head.
    plain
        The columns that a parser can convert itself: `"int"`, `"whole"` if gaps are allowed, or the decimal mark.
    """

    dialect: Dialect
    encoding: str | None
    preamble: bytes
    first_line: int
    header_rows: int
    skip_rows: int
    header: list[str]
    names: list[str]
    least: int
    sorts: list[str]
    titles: list[Note]
    units: list[Note]
    doubts: list[Note]
    repeats: frozenset[tuple[str, ...]]
    guesses: Mapping[str, Reading] = field(default_factory=dict)
    plain: Mapping[str, str] = field(default_factory=dict)

    @property
    def width(self) -> int:
        return len(self.names)

    @property
    def start(self) -> int:
        return len(self.preamble)

    @functools.cached_property
    def probe(self) -> int | None:
        """A column whose name is a word, by which a repeated header is found."""
        return next((at for at, name in enumerate(self.header) if any(map(str.isalpha, name))), None)

    @functools.cached_property
    def telltales(self) -> frozenset[str]:
        """The cells that make a row worth comparing with `repeats`."""
        cells = {cell for line in self.repeats for cell in (line[0], *line[self.probe or 0 :][:1])}
        return frozenset((cells | set(map(folded, self.header))) - {""})


def signature(cells: list[str]) -> tuple[str, ...]:
    """Cells as they stand in `Layout.repeats`."""
    kept = [folded(cell) for cell in cells]
    while kept and not kept[-1]:
        kept.pop()
    return tuple(kept)
