"""Columns of text cells that are judged and converted together, so that the cost follows cells and not columns."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import numpy as np

from dz.core.arrays import DictionaryArray
from dz.core.cells import CellKind
from dz.core.schema import Array
from dz.core.text import TextArray, offsets_of
from dz.sources.csv.census import CellCounts
from dz.sources.csv.column import TextCells
from dz.sources.csv.convert import Conversion, convert
from dz.sources.csv.options import CsvOptions

JOINED_CELLS = 1 << 15  # Enough to repay the calls that it takes to judge them.
_EXAMPLE_BYTES = 40
_KINDS = tuple(CellKind)


class LikeColumns:
    """Columns of one segment whose `cells` lie end to end. The cells that `missing=` names are empty."""

    def __init__(self, names: Sequence[str], columns: Sequence[TextCells], options: CsvOptions) -> None:
        self.names, self.rows, self._columns = names, len(columns[0]), columns
        cells = TextCells.concat(columns, options.format_of(names[0]))
        self.cells = cells.without(options.missing) if options.missing else cells
        self._is_as_parsed = self.cells is cells

    @functools.cached_property
    def _first_values(self) -> list[int]:
        return list(offsets_of(np.array([len(column.values) for column in self._columns])).tolist())

    def column(self, index: int) -> TextCells:
        if self._is_as_parsed:
            return self._columns[index]
        offsets = self.cells.offsets[self._first_values[index] : self._first_values[index + 1] + 1]
        return TextCells(TextArray(self.cells.data, offsets), self._columns[index].codes)

    def text(self, index: int) -> DictionaryArray:
        return self.column(index).text()

    def convert(self, conversion: Conversion) -> tuple[Array, Array]:
        """A line for each column: its values as numbers, bools or times, and which rows cannot be read this way."""
        values, is_good = convert(self.cells, conversion)
        shape = len(self.names), self.rows
        return self._by_column(values), np.zeros(shape, bool) if is_good.all() else self._by_column(~is_good)

    def counts(self) -> list[CellCounts]:
        """Of each column."""
        counts, cells = self._counts(self.cells.kinds), self.cells
        if cells.times is not None and cells.has_short_year is not None:
            for index in np.flatnonzero(self._by_column(cells.times.nanoseconds > 0).any(axis=1)):
                counts[index].has_nanoseconds = True
            for index in np.flatnonzero(self._by_column(cells.has_short_year).any(axis=1)):
                counts[index].has_short_years = True
        return counts

    def rough_counts(self) -> list[CellCounts]:
        """As `counts`, but cells stay `UNJUDGED` where the starts of enough others show that the column is text."""
        counts = self._counts(self.cells.rough_kinds())
        # Twice the share that the whole input needs, which leaves room for its other segments.
        return counts if all(own.is_conclusive(margin=2) for own in counts) else self.counts()

    def _counts(self, kind_of_value: Array) -> list[CellCounts]:
        counts = [CellCounts() for _ in self.names]
        if not self.rows:
            return counts
        present = np.flatnonzero(np.bincount(kind_of_value))
        # If all values are of one kind, a column's first cell stands for the others.
        kinds = self._by_column(kind_of_value) if len(present) > 1 else np.full((len(counts), 1), present[0])
        for kind in (_KINDS[value] for value in present):
            is_kind = kinds == kind.value
            totals = np.array([np.count_nonzero(line) for line in is_kind]) * (self.rows // kinds.shape[1])
            indices = np.flatnonzero(totals)
            examples = self._examples(indices * self.rows + is_kind.argmax(axis=1)[indices])
            for index, total, example in zip(indices.tolist(), totals[indices].tolist(), examples, strict=True):
                counts[index].by_kind[kind], counts[index].examples[kind] = total, example
        return counts

    def _by_column(self, per_value: Array) -> Array:
        return self.cells.per_row(per_value).reshape(len(self.names), self.rows)

    def _examples(self, positions: Array) -> list[str]:
        """The start of each of these cells."""
        cells = self.cells
        indices = positions if cells.codes is None else cells.codes[positions].astype(np.intp)
        starts = cells.offsets[indices]
        stops, data = np.minimum(cells.offsets[indices + 1], starts + _EXAMPLE_BYTES), cells.data.data
        spans = zip(starts.tolist(), stops.tolist(), strict=True)
        return [str(data[start:stop], "utf-8", "ignore") for start, stop in spans]


def like_columns(
    columns: Mapping[str, TextCells], options: CsvOptions, likeness: Callable[[str], Hashable]
) -> Iterator[LikeColumns]:
    """The columns in groups of about `JOINED_CELLS`, each of one date format and one `likeness` of their names."""
    groups: dict[Hashable, list[str]] = {}
    for name in columns:
        date_format = options.format_of(name) if options.date_format else None
        groups.setdefault((likeness(name), date_format), []).append(name)
    for names in groups.values():
        step = max(1, JOINED_CELLS // max(1, len(columns[names[0]])))
        for start in range(0, len(names), step):
            some = names[start : start + step]
            yield LikeColumns(some, [columns[name] for name in some], options)
