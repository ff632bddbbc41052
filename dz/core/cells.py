"""What a cell of text can be, told from its shape.

A shape is the cell with each digit written as 9, but for a zero that leads a number.
A column has few shapes, however many cells it has, so Python looks at shapes and NumPy at cells.
"""

import functools
import math
import re
from enum import IntEnum

from dz.core import dates


class CellKind(IntEnum):
    """What one cell is. Those named `EITHER` can be read two ways."""

    TEXT = 0
    EMPTY = 1
    MARKER = 2  # NA, null, ?
    NAN = 3
    WHOLE = 4
    INEXACT = 5  # Whole, and changed by float64.
    CODE = 6  # 007, an id such as 12e45678, or more digits than int64 holds.
    REAL = 7  # 1e5, inf
    POINT = 8  # 1.5 and 1,234.5
    COMMA = 9  # 1,5 and 1.234,5
    POINT_WHOLE = 10  # 1,234,567
    COMMA_WHOLE = 11  # 1.234.567
    ADDRESS = 12  # 192.168.100.200, unless other cells show it to be a number.
    EITHER_POINT = 13  # 1.234
    EITHER_COMMA = 14  # 1,234
    DATE_DIGITS = 15  # Whole, and also a date in the given format.
    AMOUNT = 16  # $5, 12%, (3.5)
    BOOL = 17
    DATE = 18
    DAY_FIRST = 19
    MONTH_FIRST = 20
    EITHER_DATE = 21
    UNJUDGED = 22  # Not empty, and among so much text that it will hardly matter what it is.


MISSING = (CellKind.EMPTY, CellKind.MARKER, CellKind.NAN)
DATES = (CellKind.DATE, CellKind.DAY_FIRST, CellKind.MONTH_FIRST, CellKind.EITHER_DATE)
NUMBERS = tuple(CellKind(value) for value in range(CellKind.WHOLE, CellKind.DATE_DIGITS + 1))

# By decimal sign: the kinds that prove it, and the kinds that are whole or have a fraction under it.
DECIMAL_PROOFS = {
    ".": (CellKind.POINT, CellKind.POINT_WHOLE),
    ",": (CellKind.COMMA, CellKind.COMMA_WHOLE, CellKind.ADDRESS),
}
_PLAIN = (CellKind.WHOLE, CellKind.INEXACT, CellKind.DATE_DIGITS)
WHOLES = {
    ".": (*_PLAIN, CellKind.POINT_WHOLE, CellKind.EITHER_COMMA),
    ",": (*_PLAIN, CellKind.COMMA_WHOLE, CellKind.ADDRESS, CellKind.EITHER_POINT),
}
FRACTIONS = {
    ".": (CellKind.REAL, CellKind.POINT, CellKind.EITHER_POINT),
    ",": (CellKind.REAL, CellKind.COMMA, CellKind.EITHER_COMMA),
}
WITH_SEPARATOR = (*DECIMAL_PROOFS["."], *DECIMAL_PROOFS[","], CellKind.EITHER_POINT, CellKind.EITHER_COMMA)

TRUTHS = {"true": True, "false": False}
LOOSE_TRUTHS = {  # In a column that is known to be of bools.
    **dict.fromkeys(("true", "1", "1.0", "t", "y", "yes"), True),
    **dict.fromkeys(("false", "0", "0.0", "f", "n", "no"), False),
}

MARKERS = frozenset(  # With the shape of #DIV/0! too.
    {"na", "n/a", "n.a.", "n.a", "<na>", "nat", "null", "(null)", "<null>", "[null]", "none", "nil", "\\n", "missing"}
    | {"?", "-", "--", "---", "–", "—", ".", "..", "...", "…", ":"}
    | {"#n/a", "#na", "#n/a n/a", "#nv", "#div/0!", "#div/9!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
)
BEFORE_NUMBER = " \t+-"  # A zero stays in a shape at the start of a cell and after these.

_SPACE = "[ \u00a0\u202f\u2009'’]"
_SPACED = rf"9\d{{0,2}}(?:{_SPACE}\d{{3}}){{1,4}}"
_COMMAS = r"9\d{0,2}(?:,\d{3}){1,4}|9\d?(?:,\d\d){1,5},\d{3}"  # The second is the Indian way.
_POINTS = r"9\d{0,2}(?:\.\d{3}){1,4}"
_POWER = r"(?:e[+-]?\d+)?"
_FORMS = {
    CellKind.CODE: rf"0\d+(?:[.,]\d*)?{_POWER}",
    CellKind.WHOLE: rf"\d+|{_SPACED}",
    CellKind.EITHER_POINT: r"9\d{0,2}\.\d{3}",
    CellKind.EITHER_COMMA: r"9\d{0,2},\d{3}",
    CellKind.REAL: r"\d+e[+-]?\d+|inf|infinity",
    CellKind.POINT: rf"(?:\d+\.\d*|\.\d+){_POWER}|(?:{_COMMAS}|{_SPACED})\.\d+",
    CellKind.COMMA: rf"(?:\d+,\d*|,\d+){_POWER}|(?:{_POINTS}|{_SPACED}),\d+",
    CellKind.POINT_WHOLE: _COMMAS,
    CellKind.ADDRESS: r"9\d{0,2}(?:\.\d{3}){3}",
    CellKind.COMMA_WHOLE: _POINTS,
    CellKind.NAN: r"nan(?:\(\w*\))?",
}
_NUMBER = re.compile(
    "[-+−]?(?:" + "|".join(f"(?P<{kind.name}>{form})" for kind, form in _FORMS.items()) + ")", re.IGNORECASE | re.ASCII
)
_AMOUNT = r"[-+−]?\d[\d.,\s]{0,30}"
_WITH_UNIT = re.compile(rf"-?[$€£¥₹]\s?{_AMOUNT}|{_AMOUNT}[$€£¥₹%-]|\(\$?{_AMOUNT}\)|-?\d+[.,]\d+ [^\d\s]{{1,5}}")
_ID_OR_POWER = re.compile(r"\d+[eE]\d{4,}|\d{3,}[eE]\d{3}", re.ASCII)  # No program writes a number so.
_LONGEST = 5000  # Far more than any float64 written in full.
_DIGITS = re.compile(rf"(?<![^{BEFORE_NUMBER}])(0)|[0-9]")


@functools.lru_cache(4096)
def _short_kind(shape: str) -> CellKind:
    text = shape.strip()
    if not text:
        return CellKind.MARKER if shape else CellKind.EMPTY
    if found := _NUMBER.fullmatch(text):
        # +4930123456 is a telephone number.
        phone = text[0] == "+" and len(text) > 10 and text[1:].isdigit()
        return CellKind.CODE if phone else CellKind[str(found.lastgroup)]
    if text.lower() in MARKERS:
        return CellKind.MARKER
    if text.lower() in TRUTHS:
        return CellKind.BOOL
    return CellKind.AMOUNT if _WITH_UNIT.fullmatch(text) else CellKind.TEXT


def kind_of(shape: str) -> CellKind:
    """The kind of cells of this shape, dates aside, and taking every run of digits to fit in float64."""
    if len(shape) > _LONGEST:
        return CellKind.TEXT
    return _short_kind(shape) if len(shape) <= 64 else _short_kind.__wrapped__(shape)


def depends_on_digits(shape: str, kind: CellKind) -> bool:
    """Whether cells of this shape and `kind_of` may be too large for their type, which `kind_of_digits` tells."""
    if kind is CellKind.WHOLE:
        return len(shape) > 15 and shape.strip().lstrip("+-−").isdigit()
    return kind is CellKind.REAL and bool(_ID_OR_POWER.fullmatch(shape))


def kind_of_digits(cell: bytes) -> CellKind:
    """The kind of a cell that `depends_on_digits`."""
    if b"e" in cell.lower():
        return CellKind.CODE if float(cell) == math.inf else CellKind.REAL
    text = cell.decode().strip().replace("−", "-")
    if len(text) > 20 or not -(2**63) <= int(text) < 2**63:
        return CellKind.CODE
    return CellKind.WHOLE if int(float(text)) == int(text) else CellKind.INEXACT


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


def family_of(cell: str) -> str:
    """Roughly what one cell is, for finding the table: `missing`, `number`, `date`, `bool` or `text`."""
    return "text" if len(cell) > 64 else _family_of_shape(cell.translate(_NINES))


@functools.lru_cache(4096)
def _family_of_shape(shape: str) -> str:
    kind = kind_of(shape)
    if kind is CellKind.TEXT:
        clock = re.fullmatch(r"9?9:99(:99(\.9+)?)?|9999-99", shape)
        return "date" if clock or dates.match(shape.encode(errors="replace"), None) else "text"
    return "missing" if kind in MISSING else "bool" if kind is CellKind.BOOL else "number"
