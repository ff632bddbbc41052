"""How many cells of each kind the columns have. Counts add up over segments and files, and decide the types."""

import itertools
import json
import zlib
from collections.abc import Hashable, Iterable, Mapping, Sequence

import msgspec

from dz.core import records
from dz.core.cells import MISSING, NUMBERS, CellKind
from dz.sources.csv.column import NumberCells
from dz.sources.csv.convert import Conversion

_PLAIN_NUMBERS = frozenset({*MISSING, *NUMBERS} - {CellKind.CODE, CellKind.DATE_DIGITS})
_PLAIN_TEXT = frozenset({*MISSING, CellKind.TEXT})


class CellCounts(msgspec.Struct, omit_defaults=True):
    """How many cells of each kind one column has, and the first of each. No count is 0."""

    by_kind: dict[CellKind, int] = {}
    examples: dict[CellKind, str] = {}
    has_nanoseconds: bool = False
    has_short_years: bool = False
    absent_from: str = ""  # A file that lacks the column.
    surplus_in: str = ""  # A file that has it, although the first does not.

    def count(self, *kinds: CellKind) -> int:
        return sum([self.by_kind.get(kind, 0) for kind in kinds])

    def example(self, *kinds: CellKind) -> str:
        return next((self.examples[kind] for kind in kinds if kind in self.examples), "")

    @property
    def total(self) -> int:
        return sum(self.by_kind.values())

    def is_conclusive(self, margin: int = 1) -> bool:
        """Whether type and warnings are the same whatever the `UNJUDGED` cells are: over a tenth is text, at least."""
        text = self.count(CellKind.TEXT)
        is_text = text > 1 and 10 * text > margin * (self.total - self.count(CellKind.EMPTY))
        return is_text or CellKind.UNJUDGED not in self.by_kind

    def pattern(self) -> Hashable:
        """Equal for columns that get the same type. Among numbers alone, or text alone, the counts do not matter."""
        kinds = frozenset(self.by_kind)
        if kinds <= _PLAIN_NUMBERS or kinds <= _PLAIN_TEXT:
            return kinds, self.has_nanoseconds
        return frozenset(self.by_kind.items()), self.has_nanoseconds, self.has_short_years

    def add(self, later: "CellCounts") -> None:
        for kind, count in later.by_kind.items():
            self.by_kind[kind] = self.by_kind.get(kind, 0) + count
        self.examples = later.examples | self.examples
        self.has_nanoseconds |= later.has_nanoseconds
        self.has_short_years |= later.has_short_years
        self.absent_from = self.absent_from or later.absent_from
        self.surplus_in = self.surplus_in or later.surplus_in


class Census(msgspec.Struct, omit_defaults=True):
    """The cells that were met in files of one delimiter, and the conversions that were guessed for their columns.

    Cells that the parser read as numbers need no examples, and may be in thousands of columns, so they are counted in
    `numbers` with no record for each column.
    """

    texts: dict[str, CellCounts] = {}
    numbers: dict[CellKind, dict[str, int]] = {}
    guesses: list[tuple[Conversion, set[str]]] = []

    def add_text(self, name: str, counts: CellCounts) -> None:
        if name not in self.texts:
            self.texts[name] = CellCounts()
        self.texts[name].add(counts)

    def add_numbers(self, names: Sequence[str], cells: NumberCells) -> None:
        present = cells.values.shape[1] - cells.missing_counts
        for line, changed in cells.inexact.items():
            present[line] -= len(changed)
            inexact = CellCounts({CellKind.INEXACT: len(changed)}, {CellKind.INEXACT: str(changed[0])})
            self.add_text(names[line], inexact)
        kind = {".": CellKind.POINT, ",": CellKind.COMMA}.get(cells.form, CellKind.WHOLE)
        self._count(kind, zip(names, present.tolist(), strict=True))
        self._count(CellKind.EMPTY, zip(names, cells.missing_counts.tolist(), strict=True))

    def _count(self, kind: CellKind, counts: Iterable[tuple[str, int]]) -> None:
        totals = self.numbers.setdefault(kind, {})
        totals |= {name: totals.get(name, 0) + count for name, count in counts if count}

    def add_guess(self, conversion: Conversion, names: Iterable[str]) -> None:
        for known, guessed_for in self.guesses:
            if known == conversion:
                guessed_for.update(names)
                return
        self.guesses.append((conversion, set(names)))

    def add(self, later: "Census") -> None:
        """Add its counts, without its guesses."""
        for name, counts in later.texts.items():
            self.add_text(name, counts)
        for kind, by_name in later.numbers.items():
            self._count(kind, by_name.items())

    def by_column(self, names: Iterable[str]) -> dict[str, CellCounts]:
        """The counts of these columns, and of any others that were met."""
        columns = {name: CellCounts() for name in (*names, *self.texts)}
        for name, counts in self.texts.items():
            columns[name].add(counts)
        for kind, by_name in self.numbers.items():
            for name, count in by_name.items():
                by_kind = columns[name].by_kind
                by_kind[kind] = by_kind.get(kind, 0) + count
        return columns

    def casts_to(self, final: Mapping[str, Conversion]) -> bool:
        """Whether the values that were staged give, by a cast, those of the columns that are kept."""
        return all(
            guess.casts_to(conversion)
            for guess, names in self.guesses
            for conversion in set(map(final.get, names))
            if conversion is not None
        )


def added(censuses: Iterable[Mapping[str, Census]]) -> dict[str, Census]:
    """The counts of some tasks together, by delimiter."""
    totals: dict[str, Census] = {}
    for by_delimiter in censuses:
        for delimiter, census in by_delimiter.items():
            totals.setdefault(delimiter, Census()).add(census)
    return totals


def are_conclusive(censuses: Mapping[str, Census]) -> bool:
    """Whether no cell that was left `UNJUDGED` can matter."""
    total = Census()
    for census in censuses.values():
        total.add(census)
    unjudged = [name for name, counts in total.texts.items() if CellKind.UNJUDGED in counts.by_kind]
    columns = total.by_column(itertools.chain(*total.numbers.values())) if unjudged else {}
    return all(columns[name].is_conclusive() for name in unjudged)


def pack(censuses: Mapping[str, Census]) -> bytes:
    """The censuses of some delimiters, in little memory: the client holds those of all tasks."""
    return zlib.compress(records.to_json(censuses), 1)


def unpack(packed: bytes) -> dict[str, Census]:
    return msgspec.convert(json.loads(zlib.decompress(packed)), dict[str, Census], str_keys=True)
