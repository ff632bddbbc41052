"""From a file's encoding to UTF-8. A file that names none is UTF-8, or else Windows-1252, but never both."""

import codecs
import re
from typing import NamedTuple

import numpy as np

from dz.sources.csv.records import count_lines, view

# What stands in the result for a byte that could not be decoded: a lone surrogate, which valid UTF-8 never holds.
DAMAGE = re.compile(rb"\xed[\xb2\xb3]")

_VALID_LINE = re.compile(r"(?<![^\r\n])[\0-\t\v\f\x0e-\x7f]*+[^\r\n\udc80-\udcff]++(?![^\r\n])")


class Decoded(NamedTuple):
    data: bytes
    damaged: bool = False
    utf8: int | None = None  # The first line that is valid UTF-8 and not ASCII.
    legacy: int | None = None  # The first line that is not valid UTF-8.
    clustered: int = 0  # Above 0 if most bytes beyond ASCII come in long runs, as in no Western language.


def decode(data: bytes, encoding: str | None) -> Decoded:
    """Whole lines as UTF-8, without the byte order marks that joining files leaves at their starts."""
    if data.isascii():
        return Decoded(data)
    if encoding not in (None, "utf-8"):
        return Decoded(*_recoded(data, str(encoding)))
    try:
        data.decode()
    except UnicodeDecodeError as error:
        if encoding:
            return Decoded(*_recoded(_unmarked(data), encoding))
        text = data.decode(errors="surrogateescape")
        valid = _VALID_LINE.search(text)
        legacy = count_lines(data[: error.start])
        if valid:
            line = count_lines(text[: valid.start()].encode(errors="replace"))
            return Decoded(_unmarked(text.encode(errors="replace")), False, line, legacy)
        high = view(data) > 127
        in_runs = np.count_nonzero(high[3:] & high[2:-1] & high[1:-2] & high[:-3])
        return Decoded(*_recoded(data, "cp1252"), None, legacy, int(5 * in_runs - np.count_nonzero(high)))
    first = int((view(data) > 127).argmax())
    return Decoded(_unmarked(data), False, None if encoding else count_lines(data[:first]))


def readable(data: bytes, encoding: str | None) -> str:
    """A line as text, for detection, which must not fail."""
    try:
        return data.decode(encoding or "utf-8")
    except UnicodeDecodeError:
        return data.decode(encoding or "cp1252", "replace")


def _recoded(data: bytes, encoding: str) -> tuple[bytes, bool]:
    try:
        return data.decode(encoding).encode(), False
    except UnicodeDecodeError:
        return data.decode(encoding, "surrogateescape").encode(errors="surrogatepass"), True


def _unmarked(data: bytes) -> bytes:
    return re.sub(rb"(?<![^\r\n])(?:\xef\xbb\xbf)+", b"", data) if codecs.BOM_UTF8 in data else data
