"""One column of a segment: its cells as they were parsed, and the kind of each.

Nothing here may make pyarrow import pandas, as `pa.array` and `to_numpy` do, so buffers are handled directly.
"""

import functools
import re
from dataclasses import dataclass
from typing import Any, TypeAlias

import msgspec
import numpy as np
import pyarrow as pa

from dz.core import dates
from dz.core.cells import BEFORE_NUMBER, MARKERS, CellKind, kind_of, kind_of_digits, missing_pattern
from dz.core.column_types import DictionaryArray, code_dtype, objects
from dz.core.schema import Array
from dz.sources.columns import MAX_EXACT_INTEGER
from dz.sources.csv.records import byte_table

# The markers of a missing value that a parser is told of. A column with another one is parsed as text.
NULLS = ("", "NA", "N/A", "n/a", "NaN", "nan", "null", "NULL", "None", "\\N", "?", "#N/A")

_MAX_LETTERS = 28  # As in the longest date with the names of a weekday, a month and a zone.
_EXAMPLE_BYTES = 40


class CellCounts(msgspec.Struct, omit_defaults=True):
    """How many cells of each kind a column has, and the first of each. It adds up over segments and files."""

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

    def add(self, later: "CellCounts") -> None:
        for kind, count in later.by_kind.items():
            self.by_kind[kind] = self.by_kind.get(kind, 0) + count
        self.examples = later.examples | self.examples
        self.has_nanoseconds |= later.has_nanoseconds
        self.has_short_years |= later.has_short_years
        self.absent_from = self.absent_from or later.absent_from
        self.surplus_in = self.surplus_in or later.surplus_in


def buffer_of(array: Any, dtype: Any, extra: int = 0) -> Array:
    """The values, codes or offsets of an Arrow array that starts at offset 0."""
    return np.frombuffer(array.buffers()[1], dtype, len(array) + extra) if len(array) else np.zeros(extra, dtype)


def string_array(data: Array, offsets: Array, valid: Array | None = None) -> Any:
    bits = None if valid is None else pa.py_buffer(np.packbits(valid, bitorder="little"))
    return pa.Array.from_buffers(pa.string(), len(offsets) - 1, [bits, pa.py_buffer(offsets), pa.py_buffer(data)])


@dataclass(frozen=True)
class NumberCells:
    """Cells that the parser read as int64 or float64 itself, by their `NumberForm`. Missing ones hold 0 or NaN."""

    values: Array
    missing: Array | None
    form: str

    def __len__(self) -> int:
        return len(self.values)

    @property
    def are_exact(self) -> bool:
        """Whether the values do without their text."""
        return self.missing is None or not (self.form == "int" or self.counts.count(CellKind.INEXACT))

    def take(self, rows: Array) -> "NumberCells":
        return NumberCells(self.values[rows], None if self.missing is None else self.missing[rows], self.form)

    @functools.cached_property
    def counts(self) -> CellCounts:
        missing = 0 if self.missing is None else int(np.count_nonzero(self.missing))
        kind = {".": CellKind.POINT, ",": CellKind.COMMA}.get(self.form, CellKind.WHOLE)
        counts = CellCounts({CellKind.EMPTY: missing, kind: len(self) - missing})
        values = self.values
        if kind is CellKind.WHOLE and max(-int(values.min(initial=0)), int(values.max(initial=0))) > MAX_EXACT_INTEGER:
            rounded = np.minimum(values.astype(np.float64), np.nextafter(2.0**63, 0))
            if len(changed := values[rounded.astype(np.int64) != values]):
                counts.by_kind[kind] -= len(changed)
                counts.add(CellCounts({CellKind.INEXACT: len(changed)}, {CellKind.INEXACT: str(changed[0])}))
        return counts


class TextCells:
    """Cells as text: `values[codes]`, or with no codes the `values` themselves, which are an Arrow array."""

    def __init__(self, values: Any, codes: Array | None, date_format: str | None = None) -> None:
        self.values, self.codes, self.date_format = values, codes, date_format
        self.offsets = buffer_of(values, np.int32, extra=1)
        size = int(self.offsets[-1])
        self.data = np.frombuffer(values.buffers()[2], np.uint8, size) if size else np.empty(0, np.uint8)
        self.times: dates.ParsedTimes | None = None  # Of each value. Finding the `kinds` sets it, and the next.
        self._has_short_years = False

    @staticmethod
    def blank(rows: int) -> "TextCells":
        return TextCells(string_array(np.empty(0, np.uint8), np.zeros(2, np.int32)), np.zeros(rows, np.int8))

    def __len__(self) -> int:
        return len(self.values if self.codes is None else self.codes)

    def take(self, rows: Array) -> "TextCells":
        return TextCells(self.values, rows if self.codes is None else self.codes[rows], self.date_format)

    def per_row(self, per_value: Array) -> Array:
        return per_value if self.codes is None else per_value.take(self.codes)

    def index_of(self, row: int) -> int:
        """Which value a row has."""
        return row if self.codes is None else int(self.codes[row])

    def value(self, index: int) -> bytes:
        return self.data[self.offsets[index] : self.offsets[index + 1]].tobytes()

    def byte(self, position: int) -> Array:
        """The byte at this position of each value, or 0 if it is shorter."""
        if not len(self.data):
            return np.zeros(len(self.values), np.uint8)
        offsets = self.offsets[:-1] + position
        return np.asarray(self.data.take(offsets, mode="clip") * (offsets < self.offsets[1:]))

    @functools.cached_property
    def strings(self) -> list[str]:
        return list(self.values.to_pylist())

    def text(self) -> DictionaryArray:
        if self.codes is None:
            coded = self.values.dictionary_encode()
            return TextCells(coded.dictionary, buffer_of(coded.indices, np.int32)).text()
        return DictionaryArray(self.codes.astype(code_dtype(len(self.values))), objects(self.strings))

    def without(self, markers: tuple[str, ...]) -> "TextCells":
        """With the cells that the user's markers name made empty."""
        import pyarrow.compute as pc

        values = pc.replace_substring_regex(self.values, missing_pattern(markers), "")
        return TextCells(values, self.codes, self.date_format)

    @functools.cached_property
    def kinds(self) -> Array:
        """The `CellKind` of each value."""
        is_word = self._surely_text()
        if is_word.all():
            return np.zeros(len(self.values), np.uint8)
        shapes = self._shapes()
        kind_of_shape = np.zeros(len(shapes.values), np.uint8)
        # For dates and long whole numbers, the shape is not enough.
        by_value: dict[int, re.Match[bytes] | None] = {}
        for code in np.flatnonzero(np.bincount(shapes.codes[~is_word])).tolist():
            shape = shapes.values[code]
            kind_of_shape[code] = kind = kind_of(shape)
            date = dates.match(shape.encode(), self.date_format) if kind is CellKind.TEXT or self.date_format else None
            if date or (kind is CellKind.WHOLE and len(shape) > 15 and shape.strip().lstrip("+-−").isdigit()):
                by_value[code] = date
        kinds = kind_of_shape.take(shapes.codes)
        if by_value:
            order = np.argsort(shapes.codes.astype(code_dtype(len(shapes.values))), kind="stable")
            bounds = np.append(0, np.cumsum(np.bincount(shapes.codes)))
            for code, date in by_value.items():
                members = order[bounds[code] : bounds[code + 1]]
                if date:
                    kinds[members] = self._read_dates(date, members, CellKind(kind_of_shape[code]))
                else:
                    kinds[members] = [kind_of_digits(self.value(member)) for member in members.tolist()]
        return kinds

    def _surely_text(self) -> Array:
        """The values whose start, or whose many letters, spare looking at their shape."""
        if self.date_format is not None:
            return np.zeros(len(self.values), bool)
        is_word: Array = _starts_only_text()[self.byte(0), self.byte(1)]
        if len(self.data) > _MAX_LETTERS * len(self.values) // 2 and not is_word.all():
            letters = np.append(self.data >= ord("A"), False)
            is_word |= np.add.reduceat(letters, self.offsets[:-1], dtype=np.int32) > _MAX_LETTERS
        return is_word

    def _shapes(self) -> DictionaryArray:
        """The `shape_of` each value."""
        is_leading = np.append(True, byte_table(BEFORE_NUMBER).take(self.data))
        is_leading[self.offsets] = True
        is_digit = self.data - np.uint8(ord("0")) < 10
        is_leading_zero = (self.data == ord("0")) & is_leading[:-1]
        shapes = string_array(np.where(is_digit & ~is_leading_zero, np.uint8(ord("9")), self.data), self.offsets)
        # Coding them in pyarrow costs the import of its compute module, which a clean file never needs.
        if len(shapes) < 2048:
            return DictionaryArray.encode(objects(shapes.to_pylist()))
        return TextCells(shapes, None).text()

    def _read_dates(self, date: re.Match[bytes], members: Array, otherwise: CellKind) -> Array:
        """Fill `times` for the values of one shape, and give their kinds."""
        if self.times is None:
            size = len(self.values)
            self.times = dates.ParsedTimes(np.zeros((2, size), "i8"), np.zeros((2, size), bool), np.zeros(size, "i2"))
        starts = self.offsets[members].astype(np.int64)
        parsed = dates.read(date, lambda position: self.data[starts + position].astype(np.int64) - ord("0"))
        for order in range(len(dates.DAY_ORDERS)):
            self.times.microseconds[order, members] = parsed.microseconds[order]
            self.times.valid[order, members] = parsed.valid[order]
        microseconds, (day_first, month_first) = self.times.microseconds[:, members], self.times.valid[:, members]
        self.times.nanoseconds[members] = parsed.nanoseconds * (day_first | month_first)
        if "first" in date.re.groupindex and len(date["year"]) == 2:
            self._has_short_years |= bool(self._uses[members].any())
        if otherwise is CellKind.WHOLE:
            return np.where(day_first, CellKind.DATE_DIGITS, CellKind.WHOLE)
        choices = np.array([otherwise, CellKind.DAY_FIRST, CellKind.MONTH_FIRST, CellKind.EITHER_DATE])
        kinds: Array = choices[day_first + 2 * month_first]
        kinds[day_first & month_first & (microseconds[0] == microseconds[1])] = CellKind.DATE
        if date.string.startswith(b"0999-09-09"):
            zero_date = dates.ZERO_DATE[: len(date.string)].encode()
            kinds[[self.value(member) == zero_date for member in members]] = CellKind.MARKER
        return kinds

    @functools.cached_property
    def _uses(self) -> Array:
        """How many rows have each value."""
        size = len(self.values)
        return np.ones(size, np.int64) if self.codes is None else np.bincount(self.codes, minlength=size)

    @functools.cached_property
    def counts(self) -> CellCounts:
        if len(self) and not self.kinds.any():
            return CellCounts({CellKind.TEXT: len(self)}, {CellKind.TEXT: self._example(self.index_of(0))})
        counts = CellCounts(has_short_years=self._has_short_years)
        by_kind = np.bincount(self.kinds, self._uses)
        for kind in map(CellKind, np.flatnonzero(by_kind).tolist()):
            counts.by_kind[kind] = int(by_kind[kind])
            counts.examples[kind] = self._example(int(((self.kinds == kind) & (self._uses > 0)).argmax()))
        if self.times is not None:
            counts.has_nanoseconds = bool(self._uses[self.times.nanoseconds > 0].any())
        return counts

    def _example(self, index: int) -> str:
        return self.value(index)[:_EXAMPLE_BYTES].decode(errors="ignore")


Cells: TypeAlias = NumberCells | TextCells


@functools.cache
def _starts_only_text() -> Array:
    """By a cell's first two bytes, whether it can only be text."""
    table = np.zeros((256, 256), bool)
    table[byte_table("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ")] = True
    for word in (*MARKERS, *dates.MONTHS, *dates.WEEKDAYS, "true", "false", "inf", "nan"):
        if word[0].isalpha():
            table[np.ix_(byte_table(word[0] + word[0].upper()), byte_table(word[1] + word[1].upper()))] = False
    return table
