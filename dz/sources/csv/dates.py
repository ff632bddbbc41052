"""Dates and times. A pattern is matched once for each shape of cell, and NumPy reads the digits at its positions."""

import functools
import re
from typing import NamedTuple

import numpy as np

from dz.core.schema import Array
from dz.errors import ArgumentError, quoted

MONTHS = re.findall(r"\w+", "january february march april may june july august september october november december")
WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")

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


class Times(NamedTuple):
    """Cells read both ways. Those whose form leaves no choice have the same time in both."""

    micros: Array  # Of shape (2, cells): with the day first, and with the month first.
    valid: Array  # Of the same shape.
    nanos: Array


@functools.cache
def _usual() -> list[re.Pattern[bytes]]:
    return [re.compile(pattern.encode(), re.IGNORECASE) for pattern in _USUAL]


@functools.lru_cache(256)
def compile_format(form: str) -> re.Pattern[bytes]:
    """A `strptime` format as a pattern for shapes."""
    pattern = b""
    for token in re.findall(r"%-?.?|\s+|.", form.replace("%F", "%Y-%m-%d").replace("%T", "%H:%M:%S")):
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
        raise ArgumentError(f"read_csv: date_format {quoted(form)} names a part twice. Name each once.") from None


def order_of(form: str | None) -> str | None:
    """The order of day and month that a format shows, for cells such as 01/02/2026 that do not follow it exactly."""
    letters = "".join(re.findall(r"%-?([dmyY])", form or ""))
    return {"dm": "dmy", "md": "mdy"}.get(letters[:2])


def match(shape: bytes, form: str | None) -> re.Match[bytes] | None:
    """Where the parts of a date lie in cells of this shape."""
    start, stop = len(shape) - len(shape.lstrip()), len(shape.rstrip())
    if form and (found := compile_format(form).fullmatch(shape, start, stop)):
        return found
    if not 6 <= stop - start <= 80 or not _SOME_DATE.search(shape):
        return None
    return next(filter(None, (pattern.fullmatch(shape, start, stop) for pattern in _usual())), None)


def read(found: re.Match[bytes], data: Array, starts: Array) -> Times:
    """The times, in UTC, of the cells that begin at `starts` and have the shape that was matched."""
    parts = {name: text for name, text in found.groupdict().items() if text}

    def number(name: str, default: int = 0) -> Array:
        value = np.full(len(starts), 0 if name in parts else default, np.int64)
        for at in range(*found.span(name)) if name in parts else ():
            value *= 10
            value += data[starts + at] - 48
        return value

    year = number("year", 1900)
    if len(parts.get("year", b"")) == 2:
        year += np.where(year < 69, 2000, 1900)
    hour, minute, second = number("hour"), number("minute"), number("second")
    valid = (year > 0) & (hour < 24) & (minute < 60) & (second < 60)
    if "half" in parts:
        valid &= hour <= 12
        hour = hour % 12 + 12 * (parts["half"].lower() == b"p")
    if "sign" in parts:
        hours, minutes = number("zone_hour"), number("zone_minute")
        valid &= (hours < 24) & (minutes < 60)
        minute = minute + (hours * 60 + minutes) * (1 if parts["sign"] == b"-" else -1)
    fraction = number("fraction") * 10 ** (9 - len(parts.get("fraction", b"")))
    clock = ((hour * 60 + minute) * 60 + second) * 10**6 + fraction // 1000

    if "first" in parts:
        first, other = number("first"), number("other")
        ways = [_days(year, other, first), _days(year, first, other)]
    elif "ordinal" in parts:
        ways = [_days(year, number("month", 1), number("ordinal"), months=12)] * 2
    else:
        name = parts.get("name", b"jan")[:3].decode().lower()
        month = number("month", [month[:3] for month in MONTHS].index(name) + 1)
        ways = [_days(year, month, number("day", 1))] * 2
    micros = np.stack([days * 86_400_000_000 + clock for days, _ in ways])
    return Times(micros, np.stack([valid & exists for _, exists in ways]), fraction % 1000)


@functools.cache
def _month_starts() -> Array:
    return (np.arange(10_001 * 12 + 1) - 1970 * 12).astype("M8[M]").astype("M8[D]").astype(np.int64)


def _days(year: Array, month: Array, day: Array, months: int = 1) -> tuple[Array, Array]:
    """Days since 1970, and whether the day falls within `months` of the month's start."""
    index = year * 12 + month.clip(1, 12) - 1
    days = _month_starts()[index] + day - 1
    return days, (month >= 1) & (month <= 12) & (day >= 1) & (days < _month_starts()[index + months])
