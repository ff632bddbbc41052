"""Bring values to a stored type without losing anything, or say which value does not fit."""

import datetime
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dz.core.column_types import DictionaryArray, Values, objects
from dz.core.schema import Array, Field
from dz.errors import BadRowError, quoted

_MISSING = {"", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "?", "-", "\\n"}
_BOOLS = {"true": True, "false": False, "1": True, "0": False}


def coerce(values: Values, field: Field, place: str, *, gaps: bool = False) -> Values:
    """`values`, which may be an array of any Python objects, as `field.dtype`.

    With `gaps`, whole numbers among which some are missing come back as float64.
    """
    if isinstance(values, DictionaryArray):
        if field.is_text:
            return values
        text = values.pruned()
        try:
            return np.take(coerce(text.values, field, place, gaps=gaps), text.codes)  # type: ignore[arg-type]
        except BadRowError as error:
            raise BadRowError(str(error), int(np.argwhere(text.codes == error.row)[0][0])) from None
    dtype, kind = field.dtype, values.dtype.kind
    if values.dtype == dtype and not field.is_text:
        return values
    if (kind in "biuf" and dtype.kind in "biufc") or (kind == dtype.kind and kind in "cmM"):
        with np.errstate(invalid="ignore", over="ignore"):
            out = values.astype(dtype)
            if dtype.kind in "fcmM" or ((out == values) & ((out < 0) == (values < 0))).all():
                return out
    parse = _PARSERS[dtype.kind]
    items: list[Any] = []
    for item in values.flat if kind in "mM" else values.reshape(-1).tolist():
        try:
            items.append(parse(item))
            if dtype.kind in "iu" and items[-1] is not None:
                dtype.type(items[-1])
            elif items[-1] is None and not gaps:
                raise ValueError
        except (ValueError, TypeError, LookupError, OverflowError):
            raise BadRowError(
                f"{place} holds {quoted(item)}, which cannot be read as {field.type_name}. Convert or fill it first.",
                len(items) // max(1, math.prod(values.shape[1:])),
            ) from None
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
