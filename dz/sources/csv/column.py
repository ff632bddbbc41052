"""The columns of a segment: their cells as they were parsed, and the kind of each.

Nothing here may make pyarrow import pandas, as `pa.array` and `to_numpy` do, so buffers are handled directly.
"""

import functools
import itertools
import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dz.core import dates
from dz.core.arrays import DictionaryArray, code_dtype, objects
from dz.core.cells import BEFORE_NUMBER, MARKERS, CellKind, depends_on_digits, kind_of, kind_of_digits, missing_pattern
from dz.core.schema import Array
from dz.core.text import TextArray, offsets_of
from dz.sources.columns import MAX_EXACT_INTEGER
from dz.sources.csv.records import byte_table

# The markers of a missing value that a parser is told of. A column with another one is parsed as text.
NULLS = ("", "NA", "N/A", "n/a", "NaN", "nan", "null", "NULL", "None", "\\N", "?", "#N/A")

MISSING_WHOLE = np.iinfo(np.int64).min

_MAX_LETTERS = 28  # As in the longest date with the names of a weekday, a month and a zone.


def buffer_of(array: Any, dtype: Any, extra: int = 0) -> Array:
    """The values, codes or offsets of an Arrow array that starts at offset 0."""
    return np.frombuffer(array.buffers()[1], dtype, len(array) + extra) if len(array) else np.zeros(extra, dtype)


def string_array(data: Array, offsets: Array, valid: Array | None = None) -> Any:
    """An Arrow array on these bytes and int64 offsets."""
    bits = None if valid is None else pa.py_buffer(np.packbits(valid, bitorder="little"))
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, [bits, pa.py_buffer(offsets), pa.py_buffer(data)])


def text_of(array: Any) -> TextArray:
    """The strings of an Arrow array that starts at offset 0."""
    offsets = buffer_of(array, np.int32 if pa.types.is_string(array.type) else np.int64, extra=1)
    return TextArray(np.frombuffer(array.buffers()[2] or b"", np.uint8), offsets)


def by_form(forms: Mapping[int, str]) -> tuple[str, dict[str, list[int]]]:
    """The one decimal sign that a parser is told of, and the columns of each `NumberForm` that it can then read."""
    columns: dict[str, list[int]] = {}
    for index, form in forms.items():
        columns.setdefault(form, []).append(index)
    if "," not in columns:
        return ".", columns
    columns.pop(".", None)
    return ",", columns


@dataclass(frozen=True)
class NumberCells:
    """Columns that the parser read as int64 or float64 itself, by one `NumberForm`.

    `columns` are their places in a row. `values` has a line for each, where a missing one is `MISSING_WHOLE` or NaN.
    """

    columns: Sequence[int]
    values: Array
    missing_counts: Array
    form: str

    @property
    def are_whole(self) -> bool:
        return bool(self.values.dtype == np.int64)

    def missing(self, lines: Any = ...) -> Array:
        values = self.values[lines]
        return np.asarray(values == MISSING_WHOLE if self.are_whole else np.isnan(values))

    def floats(self, lines: Any = ...) -> Array:
        """These lines of `values` as float64."""
        values = self.values[lines]
        return np.where(values == MISSING_WHOLE, np.nan, values) if self.are_whole else values

    def take(self, rows: Array) -> "NumberCells":
        taken = replace(self, values=self.values.take(rows, axis=1))
        return replace(taken, missing_counts=taken.missing().sum(axis=1))

    @functools.cached_property
    def inexact(self) -> dict[int, Array]:
        """The whole numbers that float64 would change, for each line that has some."""
        found = {}
        # The absolute value of `MISSING_WHOLE` is negative.
        largest = np.abs(self.values).max(axis=1, initial=0) if self.are_whole else np.zeros(0)
        for line in np.flatnonzero(largest > MAX_EXACT_INTEGER).tolist():
            values = self.values[line]
            rounded = np.minimum(values.astype(np.float64), np.nextafter(2.0**63, 0))
            if len(changed := values[rounded.astype(np.int64) != values]):
                found[line] = changed
        return found

    def exact_part(self, is_declined: Array) -> tuple["NumberCells", list[int]]:
        """The columns that do without their text, and the places of the others, among which are those declined."""
        must_be_whole = np.full(len(self.columns), self.form == "int")
        must_be_whole[list(self.inexact)] = True
        needs_text = is_declined | (must_be_whole & (self.missing_counts > 0))
        if not needs_text.any():
            return self, []
        kept = list(itertools.compress(self.columns, ~needs_text))
        exact = NumberCells(kept, self.values[~needs_text], self.missing_counts[~needs_text], self.form)
        return exact, list(itertools.compress(self.columns, needs_text))


class TextCells:
    """Cells as text: `values[codes]`, or with no codes the `values` themselves."""

    def __init__(self, values: TextArray, codes: Array | None, date_format: str | None = None) -> None:
        self.values, self.codes, self.date_format = values, codes, date_format
        self.data, self.offsets = values.data, values.offsets
        # Of each value. Finding the `kinds` sets these, if there are dates.
        self.times: dates.ParsedTimes | None = None
        self.has_short_year: Array | None = None

    @staticmethod
    def blank(rows: int) -> "TextCells":
        return TextCells(TextArray(np.empty(0, np.uint8), np.zeros(2, np.int64)), np.zeros(rows, np.int8))

    @staticmethod
    def concat(columns: Sequence["TextCells"], date_format: str | None) -> "TextCells":
        """Columns of one length, end to end. Their values lie end to end too."""
        if len(columns) == 1:
            return TextCells(columns[0].values, columns[0].codes, date_format)
        values = TextArray.concat([column.values for column in columns])
        if all(column.codes is None for column in columns):
            return TextCells(values, None, date_format)
        in_order = np.arange(len(columns[0]))
        codes = np.array([in_order if column.codes is None else column.codes for column in columns], np.intp)
        codes += offsets_of(np.array([len(column.values) for column in columns]))[:-1, None]
        return TextCells(values, codes.reshape(-1), date_format)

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

    def coded(self) -> tuple[Array, TextArray]:
        """Codes, and the values that they stand for."""
        if self.codes is not None:
            return self.codes, self.values
        coded = string_array(self.data, self.offsets).dictionary_encode()
        return buffer_of(coded.indices, np.int32), text_of(coded.dictionary)

    def text(self) -> DictionaryArray:
        codes, values = self.coded()
        return DictionaryArray(codes.astype(code_dtype(len(values))), values)

    def without(self, markers: tuple[str, ...]) -> "TextCells":
        """With the cells that the user's markers name made empty."""
        import pyarrow.compute as pc

        values = pc.replace_substring_regex(string_array(self.data, self.offsets), missing_pattern(markers), "")
        return TextCells(text_of(values), self.codes, self.date_format)

    @functools.cached_property
    def kinds(self) -> Array:
        """The `CellKind` of each value."""
        kinds = np.zeros(len(self.values), np.uint8)
        unsure = np.flatnonzero(~self._surely_text())
        if not len(unsure):
            return kinds
        shapes = _shapes(self.values if len(unsure) == len(kinds) else self.values.take(unsure))
        kind_of_shape = np.zeros(len(shapes.values), np.uint8)
        # For dates and large numbers, the shape is not enough.
        by_value: dict[int, re.Match[bytes] | None] = {}
        for code, shape in enumerate(shapes.values.tolist()):
            kind_of_shape[code] = kind = kind_of(shape)
            date = dates.match(shape.encode(), self.date_format) if kind is CellKind.TEXT or self.date_format else None
            if date or depends_on_digits(shape, kind):
                by_value[code] = date
        kinds[unsure] = kind_of_shape.take(shapes.codes)
        if by_value:
            order = unsure[np.argsort(shapes.codes.astype(code_dtype(len(kind_of_shape))), kind="stable")]
            bounds = offsets_of(np.bincount(shapes.codes))
            for code, date in by_value.items():
                members = order[bounds[code] : bounds[code + 1]]
                if date:
                    kinds[members] = self._read_dates(date, members, CellKind(kind_of_shape[code]))
                else:
                    kinds[members] = [kind_of_digits(self.value(member)) for member in members.tolist()]
        return kinds

    def rough_kinds(self) -> Array:
        """For each value: `TEXT` if its start shows that, or else `EMPTY` or `UNJUDGED`."""
        kinds = np.where(self._starts_as_text(), np.uint8(CellKind.TEXT), np.uint8(CellKind.UNJUDGED))
        kinds[self.values.lengths == 0] = CellKind.EMPTY
        return kinds

    def _starts_as_text(self) -> Array:
        if self.date_format is not None:
            return np.zeros(len(self.values), bool)
        return np.asarray(_starts_only_text().take(self.byte(0).astype(np.intp) << 8 | self.byte(1)))

    def _surely_text(self) -> Array:
        """The values whose start, or whose letters, spare looking at their shape."""
        is_letter = self.data >= ord("A")
        if self.date_format is not None or not is_letter.any():
            return np.zeros(len(self.values), bool)
        is_word = self._starts_as_text()
        if len(self.data) > _MAX_LETTERS * len(self.values) // 2 and not is_word.all():
            is_word |= np.add.reduceat(np.append(is_letter, False), self.offsets[:-1], dtype=np.int32) > _MAX_LETTERS
        return is_word if is_word.all() else is_word | _are_ids(self)

    def _read_dates(self, date: re.Match[bytes], members: Array, otherwise: CellKind) -> Array:
        """Fill `times` for the values of one shape, and give their kinds."""
        if self.times is None or self.has_short_year is None:
            size = len(self.values)
            self.times = dates.ParsedTimes(np.zeros((2, size), "i8"), np.zeros((2, size), bool), np.zeros(size, "i2"))
            self.has_short_year = np.zeros(size, bool)
        starts = self.offsets[members]
        parsed = dates.read(date, lambda position: self.data[starts + position].astype(np.int64) - ord("0"))
        for order in range(len(dates.DAY_ORDERS)):
            self.times.microseconds[order, members] = parsed.microseconds[order]
            self.times.valid[order, members] = parsed.valid[order]
        microseconds, (day_first, month_first) = self.times.microseconds[:, members], self.times.valid[:, members]
        self.times.nanoseconds[members] = parsed.nanoseconds * (day_first | month_first)
        self.has_short_year[members] = "first" in date.re.groupindex and len(date["year"]) == 2
        if otherwise is CellKind.WHOLE:
            return np.where(day_first, CellKind.DATE_DIGITS, CellKind.WHOLE)
        choices = np.array([otherwise, CellKind.DAY_FIRST, CellKind.MONTH_FIRST, CellKind.EITHER_DATE])
        kinds: Array = choices[day_first + 2 * month_first]
        kinds[day_first & month_first & (microseconds[0] == microseconds[1])] = CellKind.DATE
        if date.string.startswith(b"0999-09-09"):
            zero_date = dates.ZERO_DATE[: len(date.string)].encode()
            kinds[[self.value(member) == zero_date for member in members]] = CellKind.MARKER
        return kinds


class ParsedColumns(NamedTuple):
    """What a parser makes of a segment. The `texts` are by their place in a row."""

    rows: int
    numbers: list[NumberCells]
    texts: dict[int, TextCells]
    are_lines: bool = False  # Whether each row is known to be one line, and each line a row.

    def take(self, rows: Array) -> "ParsedColumns":
        texts = {index: cells.take(rows) for index, cells in self.texts.items()}
        return ParsedColumns(len(rows), [cells.take(rows) for cells in self.numbers], texts)


def _shapes(values: TextArray) -> DictionaryArray:
    """The `shape_of` each value."""
    data = values.data
    is_leading = np.append(True, byte_table(BEFORE_NUMBER).take(data))
    is_leading[values.offsets] = True
    is_digit = data - np.uint8(ord("0")) < 10
    is_leading_zero = (data == ord("0")) & is_leading[:-1]
    shapes = TextArray(np.where(is_digit & ~is_leading_zero, np.uint8(ord("9")), data), values.offsets)
    # Coding them in pyarrow costs the import of its compute module, which a clean file never needs.
    if len(shapes) < 2048:
        return DictionaryArray.encode(objects(shapes.tolist()))
    return TextCells(shapes, None).text()


@functools.cache
def _starts_only_text() -> Array:
    """By a cell's first two bytes, whether it can only be text."""
    table = np.zeros((256, 256), bool)
    table[byte_table(string.ascii_letters)] = True
    for word in (*MARKERS, *dates.MONTHS, *dates.WEEKDAYS, "true", "false", "inf", "nan"):
        if word[0].isalpha():
            table[np.ix_(byte_table(word[0] + word[0].upper()), byte_table(word[1] + word[1].upper()))] = False
    return table


# What each byte adds to a value's weight: an e 1, any other letter 2, a digit `_DIGIT`, and all else but - and _ more.
_DIGIT, _OTHER_SIGN = 1 << 10, 1 << 20
_LONGEST_ID = 256  # Up to here, no part of a weight runs over into the next.
_WEIGHTS = np.full(256, _OTHER_SIGN, np.uint32)
_WEIGHTS[list(string.ascii_letters.encode())] = 2
_WEIGHTS[list(b"eE")], _WEIGHTS[list(string.digits.encode())], _WEIGHTS[list(b"-_")] = 1, _DIGIT, 0
_MONTH_STARTS = np.array([int.from_bytes(month[:3].encode(), "big") for month in dates.MONTHS])


def _are_ids(cells: TextCells) -> Array:
    """The values such as 4caa2e3e, whose letters and digits are neither number nor date. Few of them share a shape."""
    data, offsets, lengths = cells.data, cells.offsets, cells.values.lengths
    byte_weights = np.zeros(len(data) + 1, np.uint32)
    _WEIGHTS.take(data, out=byte_weights[:-1], mode="wrap")
    weights = np.add.reduceat(byte_weights, offsets[:-1], dtype=np.uint32)
    has_letters = weights & (_DIGIT - 2) > 0  # A single e may be that of 1e5.
    are_ids = has_letters & (weights > _DIGIT) & (weights < _OTHER_SIGN) & (lengths > 0) & (lengths <= _LONGEST_ID)
    if lengths.max() >= len("20260131T120000"):
        are_ids &= cells.byte(8) | 0x20 != ord("t")
    lower = data | 0x20
    is_letter = lower >= ord("a")
    starts = np.flatnonzero(is_letter[:-2] & is_letter[1:-1] & is_letter[2:])
    first, second, third = (lower[starts + index].astype(np.int64) for index in range(3))
    words = first << 16 | second << 8 | third
    month_starts = starts[(words == _MONTH_STARTS[:, None]).any(axis=0)]
    are_ids[offsets.searchsorted(month_starts, "right") - 1] = False
    return np.asarray(are_ids)
