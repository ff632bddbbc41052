"""Dates and times in text.

A pattern is matched once for each shape of cell (see `dz.core.cells`), and the digits are then read by their position.
"""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dz.core.schema import Array
from dz.errors import ArgumentError, quoted

MONTHS = re.findall(r"\w+", "january february march april may june july august september october november december")
WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
DAY_ORDERS = ("dmy", "mdy")  # How 01/02/2026 can be read. Stores keep these words.
ZERO_DATE = "0000-00-00 00:00:00"  # How MySQL writes a missing date, with or without the time.
NANOSECOND_RANGE = (2**63 - 1) // 1000 - 1  # The microseconds from 1970 that datetime64[ns] reaches.

IntOrArray: TypeAlias = Any

_DAY_MICROSECONDS = 86_400_000_000
_SHORT_MONTHS = [month[:3] for month in MONTHS]
_NAME = "(?P<name>" + "|".join(f"{month}|{month[:3]}" for month in MONTHS) + "|sept)"
_WEEKDAY = "(?:" + "|".join(f"{day}|{day[:3]}" for day in WEEKDAYS) + ")"
_OFFSET = r"(?:Z|UTC|GMT|(?:UTC|GMT)?(?P<sign>[+-])(?P<zone_hour>\d\d?)(?::?(?P<zone_minute>\d\d))?)"
_CLOCK = r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,9}))?)?"
_TIME = rf"(?:(?:T|,? +| at ){_CLOCK}(?:(?: |\xe2\x80\xaf)?(?P<half>[ap])\.?m\.?)?(?: ?{_OFFSET})?)?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_USUAL = [
    rf"(?P<year>\d{{4}})(?P<s>[-/.])(?P<month>\d\d?)(?P=s)(?P<day>\d\d?){_TIME}",
    rf"(?P<first>\d\d?)(?P<s>[-/.])(?P<other>\d\d?)(?P=s)(?P<year>\d{{4}}){_TIME}",
    rf"(?P<first>\d\d?)/(?P<other>\d\d?)/(?P<year>\d\d){_TIME}",
    rf"(?P<first>\d\d)\.(?P<other>\d\d)\.(?P<year>\d\d){_TIME}",
    rf"(?:{_WEEKDAY},? )?{_DAY}\.?[-/ ]?{_NAME}\.?,?[-/ ]?{_YEAR}{_TIME}",
    rf"(?:{_WEEKDAY},? )?{_NAME}\.?[-/ ] ?{_DAY}(?:, ?|[-/ ]){_YEAR}{_TIME}",
    rf"(?P<year>\d{{4}})[-/ ]{_NAME}[-/ ]{_DAY}{_TIME}",
    rf"{_WEEKDAY} {_NAME} +{_DAY} {_CLOCK}(?: {_OFFSET})? (?P<year>\d{{4}})",
    rf"(?P<year>\d{{4}})(?P<month>\d\d)(?P<day>\d\d)T(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d){_OFFSET}?",
]
_SOME_DATE = re.compile(rb"\d{4}|\d\d(?:[ ,T]|\s*$)")  # A quick test that spares most text the patterns above.
_DIRECTIVES = {
    "Y": r"(?P<year>\d{4})",
    "y": r"(?P<year>\d\d)",
    "m": r"(?P<month>\d\d?)",
    "d": r"(?P<day>\d\d?)",
    "j": r"(?P<ordinal>\d{1,3})",
    "H": r"(?P<hour>\d\d?)",
    "I": r"(?P<hour>\d\d?)",
    "M": r"(?P<minute>\d\d?)",
    "S": r"(?P<second>\d\d?)",
    "f": r"(?P<fraction>\d{1,9})",
    "p": r"(?P<half>[ap])m",
    "b": _NAME,
    "B": _NAME,
    "a": _WEEKDAY,
    "A": _WEEKDAY,
    "z": _OFFSET,
    "Z": "(?:UTC|GMT)",
    "%": "%",
}


class ParsedTimes(NamedTuple):
    """Cells read in both `DAY_ORDERS`. Those whose form leaves no choice have the same time in both."""

    microseconds: Any  # Since 1970, for each order.
    valid: Any  # For each order.
    nanoseconds: IntOrArray  # Beyond the microseconds.


@functools.cache
def _usual() -> list[re.Pattern[bytes]]:
    return [re.compile(pattern.encode(), re.IGNORECASE) for pattern in _USUAL]


@functools.lru_cache(256)
def compile_format(date_format: str) -> re.Pattern[bytes]:
    """A `strptime` format as a pattern for shapes."""
    pattern = b""
    for token in re.findall(r"%-?.?|\s+|.", date_format.replace("%F", "%Y-%m-%d").replace("%T", "%H:%M:%S")):
        if not token.startswith("%"):
            pattern += rb"\s+" if token.isspace() else rb"\d" if token in "0123456789" else re.escape(token.encode())
        elif len(token) > 1 and token[-1] in _DIRECTIVES:
            pattern += _DIRECTIVES[token[-1]].encode()
        else:
            known = " ".join(f"%{letter}" for letter in _DIRECTIVES)
            raise ArgumentError(f"read_csv: date_format has {quoted(token)}. It may use {known}.")
    try:
        return re.compile(pattern, re.IGNORECASE)
    except re.error:
        raise ArgumentError(
            f"read_csv: date_format {quoted(date_format)} names a part twice. Name each once."
        ) from None


def order_of(date_format: str | None) -> str | None:
    """The order of day and month that a format shows, for cells such as 01/02/2026 that do not follow it exactly."""
    letters = "".join(re.findall(r"%-?([dmyY])", date_format or ""))
    return {"dm": "dmy", "md": "mdy"}.get(letters[:2])


def match(shape: bytes, date_format: str | None) -> re.Match[bytes] | None:
    """Where the parts of a date lie in cells of this shape."""
    start, stop = len(shape) - len(shape.lstrip()), len(shape.rstrip())
    if date_format and (found := compile_format(date_format).fullmatch(shape, start, stop)):
        return found
    if not 6 <= stop - start <= 80 or not _SOME_DATE.search(shape):
        return None
    return next(filter(None, (pattern.fullmatch(shape, start, stop) for pattern in _usual())), None)


def read(found: re.Match[bytes], digit_at: Callable[[int], IntOrArray]) -> ParsedTimes:
    """The times, in UTC, of cells that have the shape that was matched.

    `digit_at(position)` gives the digit there: an array for many cells, or an `int` for one, which is much faster.
    """
    parts = {name: text for name, text in found.groupdict().items() if text}

    def number(part: str, default: int = 0) -> IntOrArray:
        if part not in parts:
            return default
        value = 0
        for position in range(*found.span(part)):
            value = value * 10 + digit_at(position)
        return value

    year = number("year", 1900)
    if len(parts.get("year", b"")) == 2:
        year = year + 1900 + 100 * (year < 69)
    hour, minute, second = number("hour"), number("minute"), number("second")
    valid = (year > 0) & (hour < 24) & (minute < 60) & (second < 60)
    if "half" in parts:
        valid = valid & (hour <= 12)
        hour = hour % 12 + 12 * (parts["half"].lower() == b"p")
    if "sign" in parts:
        hours, minutes = number("zone_hour"), number("zone_minute")
        valid = valid & (hours < 24) & (minutes < 60)
        minute = minute + (hours * 60 + minutes) * (1 if parts["sign"] == b"-" else -1)
    nanoseconds = number("fraction") * 10 ** (9 - len(parts.get("fraction", b"")))
    clock = ((hour * 60 + minute) * 60 + second) * 10**6 + nanoseconds // 1000

    if "first" in parts:
        first, other = number("first"), number("other")
        day_first, month_first = _days(year, other, first), _days(year, first, other)
    elif "ordinal" in parts:
        day_first = month_first = _days(year, number("month", 1), number("ordinal"), months=12)
    else:
        name = parts.get("name", b"jan")[:3].decode().lower()
        month = number("month", _SHORT_MONTHS.index(name) + 1)
        day_first = month_first = _days(year, month, number("day", 1))
    return ParsedTimes(
        microseconds=[days * _DAY_MICROSECONDS + clock for days, _ in (day_first, month_first)],
        valid=[valid & exists for _, exists in (day_first, month_first)],
        nanoseconds=nanoseconds % 1000,
    )


@functools.cache
def _month_starts() -> Array:
    """The days from 1970 to the start of each month since the year 0."""
    return (np.arange(10_001 * 12 + 1) - 1970 * 12).astype("M8[M]").astype("M8[D]").astype(np.int64)


def _days(year: IntOrArray, month: IntOrArray, day: IntOrArray, months: int = 1) -> tuple[IntOrArray, IntOrArray]:
    """Days since 1970, and whether the day falls within `months` of the month's start."""
    index = year * 12 + (month - 1) % 12
    days = _month_starts()[index] + day - 1
    return days, (month >= 1) & (month <= 12) & (day >= 1) & (days < _month_starts()[index + months])
