"""Bring values to a stored type without losing anything, or say which value does not fit."""

import ast
import contextlib
import datetime
import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from dz.core import cells, dates, records
from dz.core.arrays import DictionaryArray, Values, objects
from dz.core.cells import CellKind
from dz.core.schema import Array, Field
from dz.errors import BadRowError, quoted

_MISSING = cells.MARKERS | {"", "nan"}
_BOOLS = cells.TRUTHS | {"1": True, "0": False}
_UNREADABLE = (ValueError, TypeError, LookupError, OverflowError)


class CsvNotes(msgspec.Struct):
    """What a store keeps of how its CSV source was read."""

    names: list[str]  # Of all the first file's columns.
    header: list[str]  # Its header's cells, or empty strings.
    decimals: dict[str, dict[str, str]] = msgspec.field(name="marks")  # By delimiter, and then by column.
    day_orders: dict[str, str] = msgspec.field(name="orders")


@dataclass(frozen=True)
class ValueFormat:
    """How a source of text wrote one column's values, so that new values can be read as the stored ones were.

    Attributes
    ----------
    missing
        The user's markers of a missing value, such as `"-999"`.
    decimals
        The decimal signs that the column had: none if nothing showed one, and both if its files differed.
    date_format
        The user's `strptime` format.
    day_order
        `"dmy"` or `"mdy"`, or empty if nothing showed it.
    """

    missing: tuple[str, ...] = ()
    decimals: tuple[str, ...] = ()
    date_format: str | None = None
    day_order: str = ""

    def read(self, item: Any, kind: str) -> Any:
        """An item for a column of this NumPy kind, in a form that needs no format; `None` if it is missing."""
        if kind == "O" or (kind == "M" and self.date_format and isinstance(item, int | float | np.integer)):
            item = _text(item)
        if not isinstance(item, str):
            return None if kind != "b" and item in _missing_values(self, kind) else item
        if self.missing and re.fullmatch(cells.missing_pattern(self.missing), item):
            return None
        return self._read_text(item, kind)

    def _read_text(self, text: str, kind: str) -> Any:
        if kind in "iuf":
            return self._plain_number(text)
        if kind == "M":
            return self._time(text)
        return cells.LOOSE_TRUTHS.get(text.strip().lower(), text) if kind == "b" else text

    def _plain_number(self, text: str) -> str:
        """The number as Python writes it. What is no number in this format is left as it is."""
        kind = cells.kind_of(cells.shape_of(text))
        if kind is CellKind.EITHER_POINT and not self.decimals:
            return text
        if kind is CellKind.CODE:
            return text.replace(",", ".") if self.decimals == (",",) else text
        readings = {
            re.sub(rf"[^-\w{sign}]", "", text.replace("−", "-")).replace(",", ".")
            for sign in self.decimals or ".,"
            if kind in cells.WHOLES[sign] + cells.FRACTIONS[sign]
        }
        if len(readings) > 1:
            raise ValueError
        return readings.pop() if readings else text

    def _time(self, text: str) -> np.datetime64 | str | None:
        if text in (dates.ZERO_DATE, dates.ZERO_DATE[:10]):
            return None
        found = dates.match(cells.shape_of(text).encode(), self.date_format)
        if found is None:
            return text
        data = text.encode()
        parsed = dates.read(found, lambda position: data[position] - ord("0"))
        orders = [dates.DAY_ORDERS.index(self.day_order)] if self.day_order else [0, 1]
        # This raises unless there is exactly one way to read it.
        (microseconds,) = {int(parsed.microseconds[order]) for order in orders if parsed.valid[order]}
        if parsed.nanoseconds:
            return np.datetime64(microseconds * 1000 + parsed.nanoseconds, "ns")
        return np.datetime64(microseconds, "us")


@functools.lru_cache(1024)
def _missing_values(value_format: ValueFormat, kind: str) -> tuple[Any, ...]:
    """The numbers or times that a format's markers stand for."""
    values = []
    for marker in value_format.missing:
        if kind in "iufM" and cells.kind_of(cells.shape_of(marker)) is not CellKind.CODE:
            with contextlib.suppress(*_UNREADABLE):
                values.append(_PARSERS[kind](value_format._read_text(marker, kind)))
    return tuple(value for value in values if not _is_missing(value))


def value_formats(source_description: Mapping[str, Any], source_notes: Any) -> dict[str, ValueFormat]:
    """The format of each column that came from CSV, by a store's `recipe["source"]` and `sources["notes"]`."""
    if source_description["kind"] == "zip":
        return _zipped_formats(source_description["sources"], source_notes)
    if source_description["kind"] != "read_csv":
        return {}
    missing = tuple(source_description.get("missing", ()))
    given_decimal, given_dates = source_description.get("decimal"), source_description.get("date_format")
    notes = records.from_plain(source_notes, CsvNotes)
    decimals_by_delimiter = notes.decimals.values()
    all_decimals = {sign for columns in decimals_by_delimiter for sign in columns.values()}
    formats = {}
    for name in notes.names:
        own_decimals = {columns[name] for columns in decimals_by_delimiter if name in columns}
        decimals = {given_decimal} if given_decimal else own_decimals or all_decimals
        date_format = given_dates.get(name) if isinstance(given_dates, Mapping) else given_dates
        day_order = dates.order_of(date_format) or notes.day_orders.get(name, "")
        formats[name] = ValueFormat(missing, tuple(sorted(decimals)), date_format, day_order)
    return formats


def _zipped_formats(sides: Sequence[Any], side_notes: Sequence[Any]) -> dict[str, ValueFormat]:
    """Follow each side's columns through its `rename` and `drop` steps, whose arguments are stored as Python text."""
    certain: dict[str, ValueFormat | None] = {}
    possible: dict[str, set[ValueFormat | None]] = {}
    for (description, *steps), (schema, notes) in zip(sides, side_notes, strict=True):
        own = value_formats(description, notes)
        columns, by_selector = {name: own.get(name) for name, _ in schema}, False
        for step in steps:
            argument = ast.parse(step["mapping" if step["step"] == "rename" else "cols"], mode="eval").body
            if isinstance(argument, ast.Dict):
                pairs = zip(argument.keys, argument.values, strict=True)
                renamed = {_strings_in(new)[0]: columns.pop(_strings_in(old)[0], None) for old, new in pairs}
                columns |= renamed
                continue
            for item in argument.elts if isinstance(argument, ast.List) else [argument]:
                if isinstance(item, ast.Constant):
                    columns.pop(item.value, None)
                else:
                    by_selector = True
        # What a selector dropped is not stored. But no two sides keep the same name.
        if by_selector:
            for name, value_format in columns.items():
                possible.setdefault(name, set()).add(value_format)
        else:
            certain |= columns
    agreed = {name: candidates.pop() for name, candidates in possible.items() if len(candidates) == 1}
    return {name: value_format for name, value_format in (agreed | certain).items() if value_format}


def _strings_in(expression: Any) -> list[str]:
    return [str(node.value) for node in ast.walk(expression) if isinstance(node, ast.Constant)]


def coerce(
    values: Values, field: Field, place: str, *, allow_missing: bool = False, value_format: ValueFormat | None = None
) -> Values:
    """`values`, which may be an array of any Python objects, as `field.dtype`.

    With `allow_missing`, whole numbers among which some are missing come back as float64. With a `value_format`,
    text is read as its source read it, and the source's markers are missing values in whatever type they come.
    """
    markers = value_format.missing if value_format else ()
    if isinstance(values, DictionaryArray):
        if field.is_text and not markers:
            return values
        text = values.pruned()
        try:
            distinct = coerce(text.values, field, place, allow_missing=allow_missing, value_format=value_format)
        except BadRowError as error:
            raise BadRowError(str(error), int(np.argwhere(text.codes == error.row)[0][0])) from None
        return distinct.take(text.codes)
    if not isinstance(values, np.ndarray):
        if values.dtype == field.dtype:
            return values
        what = (
            f"{place} holds lists, bytes or sparse rows of {values.dtype}, which cannot be read as {field.type_name}."
        )
        raise BadRowError(f"{what} Convert it first.", 0)
    if field.is_text and not markers and set(map(type, values.flat)) == {str}:
        return DictionaryArray(np.arange(values.size).reshape(values.shape), values.reshape(-1))
    converted = _convert_array(values, field.dtype)
    if converted is not None and value_format and markers:
        converted = _with_missing(values, converted, _missing_values(value_format, field.dtype.kind))
    return _convert_items(values, field, place, allow_missing, value_format) if converted is None else converted


def _convert_array(values: Array, dtype: np.dtype[Any]) -> Array | None:
    """The values by a cast; nothing if each has to be looked at."""
    kind = values.dtype.kind
    if values.dtype == dtype and kind != "O":
        return values
    if (kind in "biuf" and dtype.kind in "biufc") or (kind == dtype.kind and kind in "cmM"):
        with np.errstate(invalid="ignore", over="ignore"):
            out = values.astype(dtype)
            if dtype.kind in "fcmM" or ((out == values) & ((out < 0) == (values < 0))).all():
                return out
    return None


def _with_missing(values: Array, converted: Array, missing_values: Sequence[Any]) -> Array | None:
    """`converted` with NaN or NaT wherever `values` has one of the others; nothing if its type has neither."""
    is_missing = np.zeros(values.shape, bool)
    with np.errstate(over="ignore"):
        for value in missing_values:
            is_missing |= values == value
    if not is_missing.any():
        return converted
    if converted.dtype.kind not in "fM":
        return None
    return np.where(is_missing, np.array(None, converted.dtype), converted)


def _convert_items(
    values: Array, field: Field, place: str, allow_missing: bool, value_format: ValueFormat | None
) -> Values:
    dtype = field.dtype
    parse = _PARSERS[dtype.kind]
    items: list[Any] = []
    for item in values.flat if values.dtype.kind in "mM" else values.reshape(-1).tolist():
        try:
            value = parse(value_format.read(item, dtype.kind) if value_format else item)
            if value is None and not allow_missing:
                raise ValueError
            if value is not None and dtype.kind in "iu":
                dtype.type(value)  # Raises if it is out of range.
        except _UNREADABLE:
            raise BadRowError(
                f"{place} holds {quoted(item)}, which cannot be read as {field.type_name}. Convert or fill it first.",
                len(items) // max(1, math.prod(values.shape[1:])),
            ) from None
        items.append(value)
    return _assemble(items, field, values.shape)


def _assemble(items: list[Any], field: Field, shape: tuple[int, ...]) -> Values:
    if field.is_text:
        return DictionaryArray(np.arange(len(items)).reshape(shape), objects(items))
    out: Array = np.array(items, np.float64 if any(item is None for item in items) else field.dtype)
    return out.reshape(shape)


def _is_missing(item: Any) -> bool:
    if isinstance(item, str):
        return item.strip().lower() in _MISSING
    return item is None or type(item).__name__ == "NAType" or bool(item != item)


def _text(item: Any) -> str:
    if isinstance(item, str | bytes):
        return item.decode() if isinstance(item, bytes) else str(item)
    if _is_missing(item):
        return ""
    if isinstance(item, list | dict | tuple | set):
        raise TypeError
    return str(int(item)) if isinstance(item, float) and item.is_integer() and abs(item) <= 2**53 else str(item)


def _float(item: Any) -> float:
    return math.nan if _is_missing(item) else float(item)


def _whole(item: Any) -> int | None:
    if _is_missing(item):
        return None
    if isinstance(item, str):
        item = int(item) if item.strip().lstrip("+-").isdigit() else float(item)
    if int(item) != item:
        raise ValueError
    return int(item)


def _bool(item: Any) -> bool:
    return _BOOLS[item.strip().lower() if isinstance(item, str) else str(_whole(item))]


def parse_time(item: Any) -> np.datetime64:
    """A time in UTC from ISO text or from a date or time of Python, NumPy or pandas."""
    if _is_missing(item):
        return np.datetime64("NaT", "s")
    if isinstance(item, str):
        text = item.strip()
        if not text.endswith("Z") and "+" not in text and "-" not in text[10:] and "-" in text:
            return np.datetime64(text)
        item = datetime.datetime.fromisoformat(text)
    if hasattr(item, "to_datetime64"):
        return np.datetime64(item.to_datetime64())
    if isinstance(item, datetime.datetime) and item.tzinfo:
        item = item.astimezone(datetime.UTC).replace(tzinfo=None)
    if not isinstance(item, datetime.date | np.datetime64):
        raise TypeError
    return np.datetime64(item)


def _duration(item: Any) -> np.timedelta64:
    if _is_missing(item):
        return np.timedelta64("NaT", "s")
    if not isinstance(item, datetime.timedelta | np.timedelta64):
        raise TypeError
    return np.timedelta64(item.to_timedelta64() if hasattr(item, "to_timedelta64") else item)


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "O": _text,
    "f": _float,
    "c": complex,
    "i": _whole,
    "u": _whole,
    "b": _bool,
    "M": parse_time,
    "m": _duration,
}
