"""From cells to values of one type."""

import re
from decimal import Decimal

import msgspec
import numpy as np
import pyarrow as pa

from dz.core.cells import DATES, FRACTIONS, LOOSE_TRUTHS, MISSING, NUMBERS, TRUTHS, WHOLES, CellKind
from dz.core.dates import NANOSECOND_RANGE
from dz.core.schema import TEXT, Array, Field
from dz.errors import quoted
from dz.sources.csv.column import TextCells, buffer_of, string_array
from dz.sources.text_files.problems import Problem

_EXPECTED = {"int": "a whole number", "float": "a number", "bool": "true or false", "datetime": "a date"}


class Conversion(msgspec.Struct, frozen=True, omit_defaults=True):
    """How to read a column. An empty `decimal` or `day_order` says that no cell depended on it."""

    type: str
    decimal: str = ""
    day_order: str = ""
    unit: str = "us"
    loose: bool = False  # The user named the type: 007 and 7.0 are whole numbers, and "yes" is true.

    @property
    def field(self) -> Field:
        dtypes = {"int": "i8", "float": "f8", "bool": "?", "datetime": f"M8[{self.unit}]"}
        return Field(np.dtype(dtypes.get(self.type, TEXT)))

    def casts_to(self, final: "Conversion") -> bool:
        """Whether values that were read this way give, by a cast, those of the final conversion."""
        if (self.type, final.type) != ("int", "float") and self.type != final.type:
            return False
        return (
            self.decimal in ("", final.decimal) and self.day_order in ("", final.day_order) and self.unit == final.unit
        )

    def takes(self, form: str) -> bool:
        """Whether the numbers that a parser makes by this `NumberForm` are right for it."""
        if form in (".", ","):
            return self.type == "float" and self.decimal == form
        return self.type in ("int", "float")


AS_TEXT = Conversion("text")


def convert(cells: TextCells, conversion: Conversion) -> tuple[Array, Array]:
    """Each of the cells' `values` as a number, bool or time, and whether it can be read this way."""
    return {"bool": _bools, "datetime": _times}.get(conversion.type, _numbers)(cells, conversion)


def _one_of(kinds: Array, wanted: tuple[CellKind, ...]) -> Array:
    table = np.zeros(len(CellKind), bool)
    table[list(wanted)] = True
    return table.take(kinds)


def _bools(cells: TextCells, conversion: Conversion) -> tuple[Array, Array]:
    truths = LOOSE_TRUTHS if conversion.loose else TRUTHS
    found = np.array([truths.get(value.strip().lower(), -1) for value in cells.values.tolist()], np.int8)
    return found == 1, found >= 0


def _times(cells: TextCells, conversion: Conversion) -> tuple[Array, Array]:
    missing = _one_of(cells.kinds, MISSING)
    values, valid = np.zeros(len(missing), np.int64), np.zeros(len(missing), bool)
    if cells.times is not None:
        order = int(conversion.day_order == "mdy")
        values, valid = cells.times.microseconds[order], cells.times.valid[order]
        if conversion.unit == "ns":
            valid = valid & (np.abs(values) < NANOSECOND_RANGE)
            values = values * valid * 1000 + cells.times.nanoseconds
        else:
            valid = valid & (cells.times.nanoseconds == 0)
    not_a_time = np.iinfo(np.int64).min
    return np.where(valid, values, not_a_time).view(conversion.field.dtype), valid | missing


def _numbers(cells: TextCells, conversion: Conversion) -> tuple[Array, Array]:
    kinds, decimal, is_whole = cells.kinds, conversion.decimal or ".", conversion.type == "int"
    good = _one_of(kinds, WHOLES[decimal] if is_whole else WHOLES[decimal] + FRACTIONS[decimal])
    if not is_whole and not conversion.loose:
        good &= kinds != CellKind.INEXACT
    data, offsets = _plain_digits(cells, decimal)
    cast = string_array(data, offsets, good).cast(pa.int64() if is_whole else pa.float64())
    # Adding 0 turns -0.0 into 0.0, which is what "-0" gives in a segment that was read as whole numbers.
    values = np.where(good, buffer_of(cast, conversion.field.dtype), 0 if is_whole else np.nan) + 0
    if conversion.loose:
        other_sign = b"," if decimal == "." else b"."
        for index in np.flatnonzero(~good & _one_of(kinds, (CellKind.CODE, *FRACTIONS[decimal]))).tolist():
            if kinds[index] == CellKind.CODE and other_sign in cells.value(index):
                continue
            text = data[offsets[index] : offsets[index + 1]].tobytes().decode()
            number = _exact_integer(text) if is_whole else float(text) + 0
            if number is not None:
                values[index], good[index] = number, True
    return values, good if is_whole else good | _one_of(kinds, MISSING)


def _exact_integer(text: str) -> int | None:
    """The int64 that text such as 007, 7.0 or 1e3 stands for."""
    if not re.fullmatch(r"[-\d.]{1,60}([eE]-?\d\d?)?", text):
        return None
    number = Decimal(text)
    return int(number) if number == int(number) and -(2**63) <= number < 2**63 else None


def _plain_digits(cells: TextCells, decimal: str) -> tuple[Array, Array]:
    """The values' bytes and offsets, with a decimal point and without spaces, plus signs or thousands separators."""
    table = np.zeros(256, np.uint8)
    kept = list(b"0123456789-eEinftyINFTY")
    table[kept] = kept
    table[ord(decimal)] = ord(".")
    table[0x88] = ord("-")  # The middle byte of the typographic minus.
    data = table.take(cells.data)
    dropped = np.flatnonzero(data == 0)
    if not len(dropped):
        return data, cells.offsets
    return data[data != 0], cells.offsets - dropped.searchsorted(cells.offsets)


def why_unreadable(cells: TextCells, row: int, name: str, conversion: Conversion, *, in_store: bool) -> Problem:
    """What is wrong with a cell that `convert` could not read. `in_store` says that a store has fixed its type."""
    index = cells.index_of(row)
    kind, cell = CellKind(cells.kinds[index]), cells.value(index).decode()
    expected, other_type, other_option = _EXPECTED[conversion.type], "text", None
    is_number = conversion.type in ("int", "float")
    if is_number and kind not in NUMBERS and not (conversion.loose or in_store):
        expected = "a number"
    elif conversion.type == "int" and conversion.loose and kind in MISSING + FRACTIONS[conversion.decimal or "."]:
        other_type = "float"
    elif is_number and kind in NUMBERS and not in_store:
        expected += f" with a decimal {'comma' if conversion.decimal == ',' else 'point'}"
        other_option = "decimal"
    elif conversion.type == "datetime":
        if kind is CellKind.DATE:
            expected += f" that datetime64[{conversion.unit}] holds"
        elif kind in DATES:
            expected += f" with the {'month' if conversion.day_order == 'mdy' else 'day'} first"
        other_option = "date_format"
    found = quoted(cell) if cell else "an empty cell"
    if in_store:
        what = f"expected {expected}, as in the store, found {found}."
        return Problem.of(0, what, 'Fix the cell, or build anew with mode="overwrite".', name, mode="overwrite")
    first_choice = f"{other_option}= or " if other_option else ""
    advice = f'Fix the cell, or pass {first_choice}types={{{quoted(name)}: "{other_type}"}} or on_error="skip".'
    hint = {other_option: ...} if other_option else {}
    what = f"expected {expected}, found {found}."
    return Problem.of(0, what, advice, name, **hint, types={name: other_type}, on_error="skip")
