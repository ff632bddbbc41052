"""What a cell can be, told from its shape: the cell with each digit written as 9, but for a zero that leads a number.

A column has few shapes, however many cells it has, so Python looks at shapes and NumPy at cells.
"""

import functools
import re
from enum import IntEnum

from dz.core import dates


class Kind(IntEnum):
    TEXT = 0
    EMPTY = 1
    MARK = 2  # NA, null, ?
    NAN = 3
    WHOLE = 4
    INEXACT = 5  # Whole, and changed by float64.
    CODE = 6  # 007, or more digits than int64 holds.
    REAL = 7  # 1e5, inf
    POINT = 8  # 1.5 and 1,234.5
    COMMA = 9  # 1,5 and 1.234,5
    POINT_WHOLE = 10  # 1,234,567
    COMMA_WHOLE = 11  # 1.234.567
    ADDRESS = 12  # 192.168.100.200, unless other cells show it to be a number.
    EITHER_POINT = 13  # 1.234
    EITHER_COMMA = 14  # 1,234
    STAMP = 15  # Whole, and also a date in the given format.
    DRESSED = 16  # $5, 12%, (3.5)
    BOOL = 17
    DATE = 18
    DAY_FIRST = 19
    MONTH_FIRST = 20
    EITHER_DATE = 21


GAPS = (Kind.EMPTY, Kind.MARK, Kind.NAN)
DATES = (Kind.DATE, Kind.DAY_FIRST, Kind.MONTH_FIRST, Kind.EITHER_DATE)
NUMBERS = tuple(Kind(value) for value in range(Kind.WHOLE, Kind.STAMP + 1))

# By decimal mark: the kinds that prove it, and the kinds that are whole or have a fraction under it.
PROOFS = {".": (Kind.POINT, Kind.POINT_WHOLE), ",": (Kind.COMMA, Kind.COMMA_WHOLE, Kind.ADDRESS)}
_PLAIN = (Kind.WHOLE, Kind.INEXACT, Kind.STAMP)
WHOLES = {
    ".": (*_PLAIN, Kind.POINT_WHOLE, Kind.EITHER_COMMA),
    ",": (*_PLAIN, Kind.COMMA_WHOLE, Kind.ADDRESS, Kind.EITHER_POINT),
}
FRACTIONS = {".": (Kind.REAL, Kind.POINT, Kind.EITHER_POINT), ",": (Kind.REAL, Kind.COMMA, Kind.EITHER_COMMA)}
MARKED = (*PROOFS["."], *PROOFS[","], Kind.EITHER_POINT, Kind.EITHER_COMMA)

TRUTHS = {"true": True, "false": False}
LOOSE_TRUTHS = {  # In a column that is known to be of bools.
    **dict.fromkeys(("true", "1", "1.0", "t", "y", "yes"), True),
    **dict.fromkeys(("false", "0", "0.0", "f", "n", "no"), False),
}

MARKS = frozenset(  # With the shape of #DIV/0! too.
    {"na", "n/a", "n.a.", "n.a", "<na>", "nat", "null", "(null)", "<null>", "[null]", "none", "nil", "\\n", "missing"}
    | {"?", "-", "--", "---", "–", "—", ".", "..", "...", "…", ":"}
    | {"#n/a", "#na", "#n/a n/a", "#nv", "#div/0!", "#div/9!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
)
LEADS = " \t+-"  # A zero keeps its face at the start of a cell and after these.

_SPACE = "[ \u00a0\u202f\u2009'’]"
_SPACED = rf"9\d{{0,2}}(?:{_SPACE}\d{{3}}){{1,4}}"
_COMMAS = r"9\d{0,2}(?:,\d{3}){1,4}|9\d?(?:,\d\d){1,5},\d{3}"  # The second is the Indian way.
_POINTS = r"9\d{0,2}(?:\.\d{3}){1,4}"
_POWER = r"(?:e[+-]?\d+)?"
_FORMS = {
    Kind.CODE: rf"0\d+(?:[.,]\d*)?{_POWER}",
    Kind.WHOLE: rf"\d+|{_SPACED}",
    Kind.EITHER_POINT: r"9\d{0,2}\.\d{3}",
    Kind.EITHER_COMMA: r"9\d{0,2},\d{3}",
    Kind.REAL: r"\d+e[+-]?\d+|inf|infinity",
    Kind.POINT: rf"(?:\d+\.\d*|\.\d+){_POWER}|(?:{_COMMAS}|{_SPACED})\.\d+",
    Kind.COMMA: rf"(?:\d+,\d*|,\d+){_POWER}|(?:{_POINTS}|{_SPACED}),\d+",
    Kind.POINT_WHOLE: _COMMAS,
    Kind.ADDRESS: r"9\d{0,2}(?:\.\d{3}){3}",
    Kind.COMMA_WHOLE: _POINTS,
    Kind.NAN: r"nan(?:\(\w*\))?",
}
_NUMBER = re.compile(
    "[-+−]?(?:" + "|".join(f"(?P<{kind.name}>{form})" for kind, form in _FORMS.items()) + ")", re.IGNORECASE | re.ASCII
)
_AMOUNT = r"[-+−]?\d[\d.,\s]{0,30}"
_DRESSED = re.compile(rf"-?[$€£¥₹]\s?{_AMOUNT}|{_AMOUNT}[$€£¥₹%-]|\(\$?{_AMOUNT}\)|-?\d+[.,]\d+ [^\d\s]{{1,5}}")
_LONGEST = 5000  # Far more than any float64 written in full.
_DIGITS = re.compile(rf"(?<![^{LEADS}])(0)|[0-9]")


@functools.lru_cache(4096)
def _short_kind(shape: str) -> Kind:
    text = shape.strip()
    if not text:
        return Kind.MARK if shape else Kind.EMPTY
    if found := _NUMBER.fullmatch(text):
        # +4930123456 is a telephone number.
        phone = text[0] == "+" and len(text) > 10 and text[1:].isdigit()
        return Kind.CODE if phone else Kind[str(found.lastgroup)]
    if text.lower() in MARKS:
        return Kind.MARK
    if text.lower() in TRUTHS:
        return Kind.BOOL
    return Kind.DRESSED if _DRESSED.fullmatch(text) else Kind.TEXT


def kind_of(shape: str) -> Kind:
    """The kind of cells of this shape, dates aside, and taking every run of digits to fit in float64."""
    if len(shape) > _LONGEST:
        return Kind.TEXT
    return _short_kind(shape) if len(shape) <= 64 else _short_kind.__wrapped__(shape)


def kind_of_digits(cell: bytes) -> Kind:
    """The kind of a whole number that is long enough for its value to matter."""
    text = cell.decode().strip().replace("−", "-")
    if len(text) > 20 or not -(2**63) <= int(text) < 2**63:
        return Kind.CODE
    return Kind.WHOLE if int(float(text)) == int(text) else Kind.INEXACT


@functools.lru_cache(64)
def missing_pattern(markers: tuple[str, ...]) -> str:
    """A regular expression for the cells that the user's `missing=` names. -999 stands for -999.0 too."""
    forms = []
    for marker in markers:
        is_whole = re.fullmatch(r"-?\d+(\.0)?", marker)
        forms.append(re.escape(marker.removesuffix(".0")) + r"([.,]0*)?" if is_whole else re.escape(marker))
    return rf"^[ \t]*({'|'.join(forms)})[ \t]*$"


def shape_of(cell: str) -> str:
    return _DIGITS.sub(lambda found: found[1] or "9", cell)


_NINES = str.maketrans("012345678", "9" * 9)


def sort_of(cell: str) -> str:
    """Roughly what one cell is, for finding the table: `gap`, `number`, `date`, `bool` or `text`."""
    return "text" if len(cell) > 64 else _sort_of(cell.translate(_NINES))


@functools.lru_cache(4096)
def _sort_of(shape: str) -> str:
    kind = kind_of(shape)
    if kind is Kind.TEXT:
        clock = re.fullmatch(r"9?9:99(:99(\.9+)?)?|9999-99", shape)
        return "date" if clock or dates.match(shape.encode(errors="replace"), None) else "text"
    return "gap" if kind in GAPS else "bool" if kind is Kind.BOOL else "number"
