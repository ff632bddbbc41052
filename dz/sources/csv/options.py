"""What the user said about a CSV input, check_options, and the limits that every input must keep."""

import codecs
import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from dz.core.arguments import check_flag
from dz.core.dates import compile_format
from dz.errors import ArgumentError, listed, quoted, suggest

MAX_COLUMNS = 100_000
MAX_LEADING_LINES = 1_000  # Titles and notes that are looked through for the table.
TAIL_BYTES = 32 << 10  # The end of a file that is looked through for notes.

TYPES = ("int", "float", "bool", "text", "datetime")
SPACES = " "  # As a delimiter, this stands for any run of spaces and tabs.

_ALIASES = {"int64": "int", "float64": "float", "str": "text", "string": "text", "date": "datetime"}


@dataclass(frozen=True)
class CsvOptions:
    """The arguments of `read_csv` that change the rows. `None` means "detect"."""

    columns: tuple[str, ...] | None = None
    types: Mapping[str, str] | None = None
    delimiter: str | None = None
    header: int | None = None  # The number of header rows.
    names: tuple[str, ...] | None = None
    skip_rows: int | None = None
    encoding: str | None = None
    decimal: str | None = None
    missing: tuple[str, ...] | None = None
    date_format: str | Mapping[str, str] | None = None
    skip_footer: int | None = None
    quote: str | None = None
    comment: str | None = None
    skip_blank_lines: bool | None = None
    on_error: str = "raise"

    @property
    def keeps_blank_lines(self) -> bool:
        return self.skip_blank_lines is False

    def given(self) -> dict[str, Any]:
        """Those that are not left to detection. Stores keep this, and later builds compare it."""
        given = {key: value for key, value in dataclasses.asdict(self).items() if value is not None}
        return {key: list(value) if isinstance(value, tuple) else value for key, value in given.items()}

    def format_of(self, column: str) -> str | None:
        return self.date_format.get(column) if isinstance(self.date_format, Mapping) else self.date_format


def check_options(**given: Any) -> CsvOptions:
    """The options from a caller's arguments, or an `ArgumentError`."""
    checks: dict[str, Callable[[str, Any], Any]] = {
        "columns": _names,
        "types": _types,
        "delimiter": _delimiter,
        "header": _header,
        "names": _names,
        "skip_rows": _count,
        "encoding": _encoding,
        "decimal": lambda name, value: _one_of(name, value, (".", ",")),
        "missing": _missing,
        "date_format": _date_format,
        "skip_footer": _count,
        "quote": lambda name, value: _one_of(name, value, ('"', "'", "")),
        "comment": _comment,
        "skip_blank_lines": lambda name, value: check_flag(value, name),
        "on_error": lambda name, value: _one_of(name, value, ("raise", "skip")),
    }
    for name in given.keys() - checks.keys():
        raise ArgumentError(f"There is no CSV option {quoted(name)}. {suggest(name, checks)}")
    return CsvOptions(**{name: checks[name](name, value) for name, value in given.items() if value is not None})


def _refuse(name: str, value: object, expected: str) -> ArgumentError:
    return ArgumentError(f"read_csv: {name}={value!r:.200} cannot work. Pass {expected}.")


def _one_of(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise _refuse(name, value, f"one of {listed(choices)}")
    return value


def _names(name: str, value: Any) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not names or not all(isinstance(item, str) and item and item[0] != "\0" for item in names):
        raise _refuse(name, value, "a list of column names")
    if len(set(names)) < len(names):
        raise _refuse(name, value, "each name once")
    return tuple(map(str, names))


def _types(name: str, value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping) or not all(isinstance(column, str) for column in value):
        raise _refuse(name, value, 'a mapping from column name to type, such as {"zip": "text"}')
    types = {}
    for column, given in value.items():
        word = str(getattr(given, "__name__", given))
        types[column] = _ALIASES.get(word, word)
        if types[column] not in TYPES:
            raise ArgumentError(f"read_csv: {quoted(word)} is no type for {quoted(column)}. {suggest(word, TYPES)}")
    return types


def _delimiter(name: str, value: Any) -> str:
    value = {r"\s+": SPACES, r"\t": "\t"}.get(value, value) if isinstance(value, str) else value
    sign = r"""[^\w"'\r\n\0\x80-\U0010ffff]"""
    # Several signs with a backslash are most likely a regular expression.
    if not isinstance(value, str) or not re.fullmatch(rf"{sign}?|(?:(?!\\){sign}){{2,8}}", value):
        expected = 'ASCII signs, such as ";", "\\t" or "::", " " for runs of spaces, or "" for one column'
        raise _refuse(name, value, expected)
    return value


def _count(name: str, value: Any, expected: str = "a count") -> int:
    if not hasattr(value, "__index__") or value < 0:
        raise _refuse(name, value, expected)
    return int(value)


def _header(name: str, value: Any) -> int:
    rows = _count(name, value, "True, False or the number of header rows")
    # As in pandas, header=0 says that the first row is one.
    return rows if value is False else max(rows, 1)


def _encoding(name: str, value: Any) -> str:
    try:
        "".encode(value)
        return codecs.lookup(value).name.replace("utf-8-sig", "utf-8")
    except (LookupError, TypeError, ValueError):
        raise _refuse(name, value, 'the name of a text encoding, such as "utf-8" or "cp1252"') from None


def _missing(name: str, value: Any) -> tuple[str, ...]:
    markers = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if isinstance(value, Mapping) or not all(isinstance(marker, str | int | float) for marker in markers):
        raise _refuse(name, value, 'the cells that stand for no value, such as ["-999", "unknown"]')
    return tuple(sorted({str(marker).strip() for marker in markers}))


def _date_format(name: str, value: Any) -> str | dict[str, str]:
    formats = value.values() if isinstance(value, Mapping) else [value]
    if not all(isinstance(item, str) and "%" in item for item in formats):
        raise _refuse(name, value, 'a strptime format such as "%d/%m/%Y", or a mapping from column name to one')
    for item in formats:
        compile_format(item)
    return dict(value) if isinstance(value, Mapping) else str(value)


def _comment(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value.isascii() or set(value) & set('"\r\n'):
        raise _refuse(name, value, 'what comment lines start with, such as "#", or "" if there are none')
    return value
