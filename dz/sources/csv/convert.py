"""From cells to values of one type."""

import re
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pyarrow as pa

from dz.core.cells import DATES, FRACTIONS, GAPS, LOOSE_TRUTHS, NUMBERS, TRUTHS, WHOLES, Kind
from dz.core.column_types import Values
from dz.core.dates import NANOSECOND_RANGE
from dz.core.schema import TEXT, Array, Field
from dz.errors import quoted
from dz.sources.csv.column import Numbers, Strings, buffer_of, strings_of

_EXPECTED = {"int": "a whole number", "float": "a number", "bool": "true or false", "datetime": "a date"}


@dataclass(frozen=True)
class Reading:
    """How to read a column. An empty `mark` or `order` says that no cell depended on it."""

    type: str
    mark: str = ""
    order: str = ""  # "dmy" or "mdy"
    unit: str = "us"
    loose: bool = False  # The user named the type: 007 and 7.0 are whole numbers, and "yes" is true.

    @property
    def field(self) -> Field:
        dtypes = {"int": "i8", "float": "f8", "bool": "?", "datetime": f"M8[{self.unit}]"}
        return Field(np.dtype(dtypes.get(self.type, TEXT)))

    def casts_to(self, final: "Reading") -> bool:
        """Whether values that were read this way give, by a cast, those of the final reading."""
        if (self.type, final.type) != ("int", "float") and self.type != final.type:
            return False
        return self.mark in ("", final.mark) and self.order in ("", final.order) and self.unit == final.unit


def convert(column: Numbers | Strings, reading: Reading) -> tuple[Values, Array | None]:
    """The values, and a mask of the rows that cannot be read this way, if there are any."""
    if isinstance(column, Numbers):
        if reading.type == "int" or column.values.dtype.kind == "f":
            return column.values, None
        return np.where(False if column.gaps is None else column.gaps, np.nan, column.values), None
    if reading.type == "text":
        return column.text(), None
    values, good = {"bool": _bools, "datetime": _times}.get(reading.type, _numbers)(column, reading)
    bad = None if good.all() else column.per_row(~good)
    return column.per_row(values), bad if bad is not None and bad.any() else None


def _one_of(kinds: Array, wanted: tuple[Kind, ...]) -> Array:
    table = np.zeros(len(Kind), bool)
    table[list(wanted)] = True
    return table.take(kinds)


def _bools(column: Strings, reading: Reading) -> tuple[Array, Array]:
    truths = LOOSE_TRUTHS if reading.loose else TRUTHS
    found = np.array([truths.get(value.strip().lower(), 2) for value in column.strings], np.int8)
    return found == 1, found < 2


def _times(column: Strings, reading: Reading) -> tuple[Array, Array]:
    gaps = _one_of(column.kinds, GAPS)
    values, valid = np.zeros(len(gaps), np.int64), np.zeros(len(gaps), bool)
    if column.times is not None:
        way = int(reading.order == "mdy")
        values, valid = column.times.microseconds[way], column.times.valid[way]
        if reading.unit == "ns":
            valid = valid & (np.abs(values) < NANOSECOND_RANGE)
            values = values * valid * 1000 + column.times.nanoseconds
        else:
            valid = valid & (column.times.nanoseconds == 0)
    return np.where(valid, values, np.iinfo(np.int64).min).view(reading.field.dtype), valid | gaps


def _numbers(column: Strings, reading: Reading) -> tuple[Array, Array]:
    kinds, mark, whole = column.kinds, reading.mark or ".", reading.type == "int"
    good = _one_of(kinds, WHOLES[mark] if whole else WHOLES[mark] + FRACTIONS[mark])
    if not whole and not reading.loose:
        good &= kinds != Kind.INEXACT
    data, offsets = _plain_digits(column, mark)
    cast = strings_of(data, offsets, good).cast(pa.int64() if whole else pa.float64())
    # Adding 0 turns -0.0 into 0.0, which is what "-0" gives in a block that was read as whole numbers.
    values = np.where(good, buffer_of(cast, reading.field.dtype), 0 if whole else np.nan) + 0
    if reading.loose:
        for index in np.flatnonzero(~good & _one_of(kinds, (Kind.CODE, *FRACTIONS[mark]))).tolist():
            text = data[offsets[index] : offsets[index + 1]].tobytes().decode()
            if ("," if mark == "." else ".") in column.value(index).decode() and kinds[index] == Kind.CODE:
                continue
            if not whole:
                values[index], good[index] = float(text) + 0, True
            elif re.fullmatch(r"[-\d.]{1,60}([eE]-?\d\d?)?", text) and (number := Decimal(text)) == int(number):
                if good_number := -(2**63) <= number < 2**63:
                    values[index] = int(number)
                good[index] = good_number
    return values, good if whole else good | _one_of(kinds, GAPS)


def _plain_digits(column: Strings, mark: str) -> tuple[Array, Array]:
    """The values' bytes and offsets, with a decimal point and without spaces, plus signs or thousands separators."""
    table = np.zeros(256, np.uint8)
    kept = list(b"0123456789-eEinftyINFTY")
    table[kept] = kept
    table[ord(mark)] = ord(".")
    table[0x88] = ord("-")  # The middle byte of the typographic minus.
    data = table.take(column.data)
    dropped = np.flatnonzero(data == 0)
    if not len(dropped):
        return data, column.offsets
    return data[data != 0], (column.offsets - dropped.searchsorted(column.offsets)).astype(np.int32)


def complaint(column: Strings, row: int, name: str, reading: Reading, *, stored: bool) -> str:
    """Why a cell cannot be read, and the way out."""
    kind = Kind(column.per_row(column.kinds)[row])
    expected = _EXPECTED[reading.type]
    option = f'types={{{quoted(name)}: "text"}}'
    if reading.type in ("int", "float") and not (reading.loose or stored) and kind not in NUMBERS:
        expected = "a number"
    elif reading.type == "int" and reading.loose and (kind in GAPS or kind in FRACTIONS[reading.mark or "."]):
        option = f'types={{{quoted(name)}: "float"}}'
    elif kind in NUMBERS and reading.type in ("int", "float") and not stored:
        expected += f" with a decimal {'comma' if reading.mark == ',' else 'point'}"
        option = f"decimal= or {option}"
    elif reading.type == "datetime":
        if kind in DATES and column.per_row(column.kinds == Kind.DATE)[row]:
            expected += f" that datetime64[{reading.unit}] holds"
        elif kind in DATES:
            expected += f" with the {'month' if reading.order == 'mdy' else 'day'} first"
        option = f"date_format= or {option}"
    found = quoted(column.cell(row)) if column.cell(row) else "an empty cell"
    if stored:
        return (
            f'expected {expected}, as in the store, found {found}. Fix the cell, or build anew with mode="overwrite".'
        )
    return f'expected {expected}, found {found}. Fix the cell, or pass {option} or on_error="skip".'
